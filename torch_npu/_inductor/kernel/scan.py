"""Lowerings of `cummax`, `cummin` and `logcumsumexp`.

Inductor's `cummax` and `cummin` fall back on long rows and compute indices in int64, and its
`logcumsumexp` takes a logarithm in every step.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor import lowering as inductor_lowering
from torch._inductor.runtime.hints import ReductionHint
from torch._inductor.virtualized import ops

from .. import target
from ..codegen.ir import sizes
from ..codegen.ir.ops import get_compute_type


class _UnsplitScan(ir.Scan):
    @classmethod
    def num_splits(cls, *args: Any, **kwargs: Any) -> tuple[ReductionHint, int]:
        return ReductionHint.DEFAULT, 1


def _lower_cummax_or_cummin(comparison: str, x: ir.TensorBox, dim: int) -> tuple[ir.TensorBox, ir.TensorBox] | None:
    if not (shape := list(x.get_size())):
        return None
    dim %= len(shape)
    index_dtype = torch.int32 if sizes.guard_leq(sympy.sympify(shape[dim]), sizes.INT32_MAX) else torch.int64

    def combine(earlier: Sequence[Any], later: Sequence[Any]) -> tuple[Any, ...]:
        # As in eager, the last of equal values or of several NaNs is selected.
        selects_later = ops.logical_or(getattr(ops, comparison)(later[0], earlier[0]), ops.isnan(later[0]))
        return tuple(ops.where(selects_later, new, old) for new, old in zip(later, earlier, strict=True))

    loaders = (x.make_loader(), lambda index: ops.index_expr(index[dim], index_dtype))
    values, indices = _UnsplitScan.create(
        x.get_device_or_error(), (x.get_dtype(), index_dtype), loaders, shape, dim, combine
    )
    assert values is not None and indices is not None
    return values, inductor_lowering.to_dtype(indices, torch.int64)


def _lower_logcumsumexp(x: ir.TensorBox, dim: int) -> ir.TensorBox | None:
    """Scan the running maximum and the sum of exponentials relative to it."""
    if not (shape := list(x.get_size())):
        return None
    dtype = get_compute_type(x.get_dtype())

    def combine_by_rescaling(earlier: Sequence[Any], later: Sequence[Any]) -> tuple[Any, ...]:
        """It has no selection, for which the scalar unit of an Ascend core would wait."""
        running_max, limit = ops.maximum(earlier[0], later[0]), torch.finfo(dtype).max
        shift = ops.maximum(ops.minimum(running_max, ops.constant(limit, dtype)), ops.constant(-limit, dtype))
        return running_max, ops.add(*(ops.mul(total, ops.exp(ops.sub(x, shift))) for x, total in (earlier, later)))

    def combine_by_selection(earlier: Sequence[Any], later: Sequence[Any]) -> tuple[Any, ...]:
        """It takes one exponential instead of two."""
        zero = ops.constant(0, dtype)
        # The difference of equal infinities must be 0, not NaN.
        difference = ops.where(ops.eq(earlier[0], later[0]), zero, ops.sub(earlier[0], later[0]))
        is_earlier_larger = ops.gt(difference, zero)
        larger = ops.where(is_earlier_larger, earlier[1], later[1])
        smaller = ops.where(is_earlier_larger, later[1], earlier[1])
        return ops.maximum(earlier[0], later[0]), larger + smaller * ops.exp(-ops.abs(difference))

    loaders = (inductor_lowering.to_dtype(x, dtype).make_loader(), lambda index: ops.constant(1, dtype))
    device = x.get_device_or_error()
    combine = combine_by_rescaling if target.get_chip(device).is_ascend else combine_by_selection
    running_max, running_sum = _UnsplitScan.create(device, (dtype, dtype), loaders, shape, dim % len(shape), combine)
    log_sum = inductor_lowering.lowerings[torch.ops.aten.log.default](running_sum)
    result = inductor_lowering.to_dtype(inductor_lowering.add(running_max, log_sum), x.get_dtype())
    result.realize()
    return result


LOWERINGS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.logcumsumexp.default: _lower_logcumsumexp,
    torch.ops.aten.cummax.default: partial(_lower_cummax_or_cummin, "ge"),
    torch.ops.aten.cummin.default: partial(_lower_cummax_or_cummin, "le"),
}
