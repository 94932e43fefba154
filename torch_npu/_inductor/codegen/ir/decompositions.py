"""Functions composed from the IR's operations."""

import math
from collections.abc import Callable

import torch

from . import ops
from .nodes import Const, Value
from .ops import abs_, add, and_, cast, div, exp, ge, gt, lt, mul, ne, neg, op, sub, where, xor


def _bitcast_to_int(x: Value) -> Value:
    return ops.bitcast(x, torch.int64 if x.dtype == torch.float64 else torch.int32)


def signbit(x: Value) -> Value:
    return lt(_bitcast_to_int(x) if x.dtype.is_floating_point else x, 0)


def copysign(x: Value, sign: Value) -> Value:
    return where(signbit(sign), mul(abs_(x), -1), abs_(x))


def sign(x: Value) -> Value:
    return x if x.dtype == torch.bool else sub(cast(gt(x, 0), x.dtype), cast(lt(x, 0), x.dtype))


def c_remainder(a: Value, b: Value) -> Value:
    return op("fmod" if a.dtype.is_floating_point or b.dtype.is_floating_point else "rem", a, b)


def _is_rounded_up(remainder: Value, divisor: Value) -> Value:
    """Return whether the truncating division that left `remainder` rounded a negative quotient up."""
    if isinstance(divisor, Const):
        return lt(remainder, 0) if divisor.value > 0 else gt(remainder, 0)
    return and_(ne(remainder, 0), xor(lt(remainder, 0), lt(divisor, 0)))


def remainder(a: Value, b: Value) -> Value:
    truncated = c_remainder(a, b)
    return where(_is_rounded_up(truncated, b), add(truncated, b), truncated)


def truncdiv(a: Value, b: Value) -> Value:
    if a.dtype.is_floating_point or b.dtype.is_floating_point:
        return op("trunc", op("div_rn", a, b))
    return op("truncdiv", a, b)


def floordiv(a: Value, b: Value) -> Value:
    if a.dtype.is_floating_point or b.dtype.is_floating_point:
        return op("floor", op("div_rn", a, b))
    quotient = op("truncdiv", a, b)
    return where(_is_rounded_up(op("rem", a, b), b), sub(quotient, 1), quotient)


def _create_shift(name: str) -> Callable[[Value, Value], Value]:
    def shift(x: Value, count: Value) -> Value:
        """As in eager, shift out all bits if `count` is negative or at least the bit width."""
        bit_width = x.dtype.itemsize * 8
        fill = op("shr", x, bit_width - 1) if name == "shr" and x.dtype.is_signed else 0
        return where(and_(ge(count, 0), lt(count, bit_width)), op(name, x, and_(count, bit_width - 1)), fill)

    return shift


def power(base: Value, exponent: Value) -> Value:
    if base.dtype.is_floating_point or exponent.dtype.is_floating_point:
        return op("pow", base, exponent)
    result: Value = ops.const(1, base.dtype)
    square = base
    for bit in range(exponent.dtype.itemsize * 8 - exponent.dtype.is_signed):
        result = where(ne(and_(op("shr", exponent, bit), 1), 0), mul(result, square), result)
        square = mul(square, square)
    return where(and_(lt(exponent, 0), ne(abs_(base), 1)), 0, result)


def _create_rounding_op(name: str) -> Callable[[Value], Value]:
    return lambda x: op(name, x) if x.dtype.is_floating_point else x


def _create_logical_op(name: str) -> Callable[..., Value]:
    return lambda *args: op(name, *(cast(arg, torch.bool) for arg in args))


_IR_OP_NAMES = {
    "truediv": "div",
    "int_truediv": "div_rn",
    "mul_rn": "mul",
    "and_": "and",
    "or_": "or",
    "bitwise_and": "and",
    "bitwise_or": "or",
    "bitwise_xor": "xor",
    "bitwise_not": "not",
    "lshift": "shl",
    "rshift": "shr",
}
# Inductor's pointwise operations that are not in `ops.SIGNATURES`.
DECOMPOSITIONS: dict[str, Callable[..., Value]] = {
    **{inductor_name: (lambda *args, name=ir_name: op(name, *args)) for inductor_name, ir_name in _IR_OP_NAMES.items()},
    **{f"logical_{name}": _create_logical_op(name) for name in ("and", "or", "xor", "not")},
    **{name: _create_rounding_op(name) for name in ("floor", "ceil", "trunc", "round")},
    "identity": lambda x: x,
    "reciprocal": lambda x: div(1.0, x),
    "square": lambda x: mul(x, x),
    "sigmoid": lambda x: div(1.0, add(exp(neg(x)), 1.0)),
    "relu": lambda x: ops.maximum(x, 0),
    "fma": lambda a, b, c: add(mul(a, b), c),
    "isnan": ops.isnan,
    "isinf": ops.isinf,
    "sign": sign,
    "signbit": signbit,
    "copysign": copysign,
    "mod": c_remainder,
    "fmod": c_remainder,
    "remainder": remainder,
    "truncdiv": truncdiv,
    "floordiv": floordiv,
    "bitwise_left_shift": _create_shift("shl"),
    "bitwise_right_shift": _create_shift("shr"),
    "pow": power,
}


def polynomial(x: Value, *coefficients: float) -> Value:
    """Evaluate a polynomial in `x` by Horner's rule. `coefficients` starts with the constant term."""
    result: Value = ops.const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = add(mul(result, x), coefficient)
    return result


# A minimax fit of log2(erfc(x)) / x. It keeps decreasing beyond the fitted range, 0 to 4.
_ERFC_COEFFICIENTS = (
    *(-1.62790859, -0.918416381, -0.148481622, 0.0282536875),
    *(-7.74637447e-4, -1.48943672e-3, 4.45506099e-4, -4.53584071e-5),
)


def one_plus_erf(x: Value) -> Value:
    """Return `1 + erf(x)` within 1e-7, the fp32 resolution near 1, in half the instructions of a GPU's erf."""
    magnitude = abs_(x)
    tail = op("exp2", mul(polynomial(magnitude, *_ERFC_COEFFICIENTS), magnitude))
    return where(lt(x, 0), tail, sub(2.0, tail))


def gelu(x: Value, is_rounded: bool) -> Value:
    """Return `max(x, 0) - |x| * P(X > |x|)`. The probability is within 1e-7, or within 7e-7 if `is_rounded`.

    `is_rounded` means that the result is rounded to a half type, whose resolution is 700 times coarser.
    """
    magnitude = abs_(ops.minimum(x, 16.0))  # the product below must be 0 at +inf
    if is_rounded:
        coefficients = [-0.797861038, -0.318409769, -0.0363126303, 0.00506044115, -0.000348562777]
    else:
        coefficients = [c * math.log(2) * 0.5 ** (n / 2) for n, c in enumerate(_ERFC_COEFFICIENTS, 1)]
    return sub(ops.maximum(x, 0.0), mul(exp(polynomial(magnitude, -math.log(2), *coefficients)), magnitude))
