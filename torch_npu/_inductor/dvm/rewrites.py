"""Rewrites a kernel in terms of the operations that DVM has."""

import math

import sympy
import torch

from ..codegen.ir import ops
from ..codegen.ir.nodes import Kernel, Op, Reduce, Value
from ..codegen.passes import legalize, unroll_concat
from ..codegen.passes.value_ranges import ValueRanges
from .functions import DECOMPOSITIONS


def _expand_welford(welford: Reduce) -> Value:
    """Return the two-pass form, which is as numerically stable as Welford's algorithm."""
    x, over = welford.args[0], welford.over
    count = ops.cast(ops.index(math.prod((axis.size for axis in over), start=sympy.S.One)), x.dtype)
    mean = ops.div(Reduce(x.dtype, "sum", (x,), over), count)
    deviation = ops.sub(x, mean)
    return (mean, Reduce(x.dtype, "sum", (ops.mul(deviation, deviation),), over), count)[welford.item]


def _rewrite_reduction(reduce: Reduce) -> Value | None:
    if reduce.kind == "welford":
        return _expand_welford(reduce)
    arg = reduce.args[0]
    if reduce.kind in ("max", "min") and ops.is_op(arg, "cast") and arg.inputs[0].dtype == torch.bool:  # any and all
        float_reduction = Reduce(torch.float32, reduce.kind, (ops.cast(arg.inputs[0], torch.float32),), reduce.over)
        return ops.cast(float_reduction, reduce.dtype)
    return None


def _rewrite_value(value: Value) -> Value | None:
    if isinstance(value, Reduce):
        return _rewrite_reduction(value)
    if not isinstance(value, Op):
        return None
    args = value.args
    if value.name in DECOMPOSITIONS:
        return legalize.rewrite_value(DECOMPOSITIONS[value.name](*args), _rewrite_value, args)
    if value.name == "ne" and args[0].dtype.is_floating_point:  # so that NaN differs from everything
        return ops.not_(ops.eq(*args))
    if value.name == "xor" and value.dtype == torch.bool:
        return ops.and_(ops.or_(*args), ops.not_(ops.and_(*args)))
    return None


def legalize_for_dvm(kernel: Kernel) -> Kernel:
    if any(load.mask for load in kernel.loads):
        kernel = unroll_concat.unroll_concat(kernel)
    if any(value.dtype == torch.int64 for value in kernel.values):
        kernel = kernel.transform(ValueRanges())
    return kernel.transform(_rewrite_value)
