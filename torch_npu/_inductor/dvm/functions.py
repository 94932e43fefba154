"""Decompositions of functions that DVM lacks, accurate to float32. Any other function falls back to Triton."""

import math
from collections.abc import Callable

from ..codegen.ir import ops
from ..codegen.ir.accurate_functions import ACCURATE_DECOMPOSITIONS
from ..codegen.ir.decompositions import polynomial
from ..codegen.ir.nodes import Value
from ..codegen.ir.ops import abs_, div, exp, log, lt, mul, sqrt, sub, where

# Least-squares fits at Chebyshev points, constant term first.
# erf(x) / x in terms of x * x, for |x| < 1:
_ERF_SMALL = (1.12837917, -0.376126269, 0.112835975, -0.0268543295, 0.00518931281, -0.000801885901, 7.88250042e-05)
# log(erfc(x)) from 1 to 4, where erf rounds to 1:
_LOG_ERFC = (-0.000638099733, -1.1258474, -0.64027339, -0.101196698, 0.0208925673, -0.0027030658, 0.00016056437)


def _erf(x: Value) -> Value:
    tail = sub(1.0, exp(polynomial(ops.minimum(abs_(x), 4.0), *_LOG_ERFC)))
    clamped = ops.minimum(ops.maximum(x, -1.0), 1.0)
    return mul(clamped, where(lt(abs_(x), 1.0), polynomial(mul(x, x), *_ERF_SMALL), tail))


# DVM has instructions for the first two. The others need integer operations on bits, which it lacks.
_EXCLUDED = ("round", "trunc", "atan", "atan2", "fmod")
DECOMPOSITIONS: dict[str, Callable[..., Value]] = {
    **{name: decompose for name, decompose in ACCURATE_DECOMPOSITIONS.items() if name not in _EXCLUDED},
    "erf": _erf,
    "log2": lambda x: mul(log(x), 1 / math.log(2)),
    "rsqrt": lambda x: div(1.0, sqrt(x)),
    "neg": lambda x: mul(x, -1),
}
