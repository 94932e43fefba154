"""Computes `any` and `all` in floating point. The Ascend compiler finishes an integer row with the scalar unit."""

import math

import torch

from ..ir import ops
from ..ir.nodes import Kernel, Reduce, Value


def _find_row_maximum(condition: Value, reduction: Reduce, kernel: Kernel) -> Reduce | None:
    """If `condition` is `x != -inf`, return the maximum of `x` over the axes of `reduction`, if `kernel` has it."""
    if not (ops.is_op(condition, "not") and ops.is_op(comparison := condition.inputs[0], "eq")):
        return None
    x, limit = comparison.inputs
    maximum = Reduce(x.dtype, "max", (x,), reduction.over)
    return maximum if limit is ops.const(-math.inf, torch.float32) and maximum in kernel.values else None


def rewrite_boolean_reductions(kernel: Kernel) -> Kernel:
    """A softmax's test for a fully masked row needs no reduction of its own."""

    def rewrite(value: Value) -> Value | None:
        if not (ops.is_op(value, "gt", "ne") and value.inputs[1] is ops.const(0, torch.int32)):
            return None
        reduction = value.inputs[0]
        if not isinstance(reduction, Reduce) or reduction.kind != ("max" if ops.is_op(value, "gt") else "min"):
            return None
        if not (
            ops.is_op(reduction.args[0], "cast") and (condition := reduction.args[0].inputs[0]).dtype == torch.bool
        ):
            return None
        if reduction.kind == "max" and (maximum := _find_row_maximum(condition, reduction, kernel)):
            return ops.not_(ops.eq(maximum, -math.inf))
        # Over an empty axis, the maximum is -inf and the minimum is inf.
        return ops.gt(Reduce(torch.float32, reduction.kind, (ops.where(condition, 1.0, 0.0),), reduction.over), 0.0)

    return kernel.transform(rewrite)
