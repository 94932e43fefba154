"""The lowerings of max pooling's window offsets and of its gradient.

Inductor unrolls a general `argmax` over a small window. Its conditions all stay live, and the Ascend compiler's memory
planner then takes minutes. It also selects the padding of a window that holds only `-inf`.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor import lowering as inductor_lowering
from torch._inductor.virtualized import ops
from torch.utils._sympy.functions import FloorDiv, Max, ModularIndexing

from .. import target
from ..codegen.ir import sizes
from ..codegen.ir.ops import lowest
from ..fx_passes.pooling import max_pool_backward
from .padding import remove_padding

MAX_UNROLLED_WINDOW = 24  # elements; Inductor makes a reduction of a larger window

_MAX_POOL = torch.ops.prims._low_memory_max_pool_with_offsets.default


def _lower_max_pool(x: ir.TensorBox, *arguments: Any) -> tuple[ir.TensorBox, ir.TensorBox]:
    values, offsets = inductor_lowering.lowerings[_MAX_POOL](x, *arguments)
    rank = len(arguments[0])
    window, strides, paddings, dilations, _ = inductor_lowering.max_pool_checks(
        x, *arguments[:4], rank, assert_fallback=False
    )
    is_padded = any(paddings) or any(arguments[4:]) or any(dilation > 1 for dilation in dilations)
    fill = lowest(x.get_dtype()).value
    load_input = inductor_lowering.constant_boundary_condition(x, fill, dim=rank) if is_padded else x.make_loader()
    load_offset = offsets.make_loader()

    def find_maximum(index: Sequence[sympy.Expr]) -> Any:
        starts = [position * stride - padding for position, stride, padding in zip(index[-rank:], strides, paddings)]
        window_offsets = (range(0, size * dilation, dilation) for size, dilation in zip(window, dilations))
        running_max, *others = (
            load_input([*index[:-rank], *map(sympy.Add, starts, steps)]) for steps in itertools.product(*window_offsets)
        )
        offset = zero = ops.constant(0, torch.int32)
        for candidate, value in enumerate(others, 1):
            is_better = ops.logical_or(ops.gt(value, running_max), ops.isnan(value))
            offset = ops.maximum(offset, ops.where(is_better, ops.constant(candidate, torch.int32), zero))
            running_max = ops.maximum(running_max, value)
        return offset

    def compute_offset(index: Sequence[sympy.Expr]) -> Any:
        offset = find_maximum(index) if math.prod(window) <= MAX_UNROLLED_WINDOW else load_offset(index)
        first_valid = sympy.S.Zero
        for position, size, stride, padding, dilation in zip(index[-rank:], window, strides, paddings, dilations):
            skipped = Max(FloorDiv(padding - position * stride + dilation - 1, dilation), 0) if padding else 0
            first_valid = first_valid * size + skipped
        offset = ops.maximum(ops.to_dtype(offset, torch.int32), ops.index_expr(first_valid, torch.int32))
        return ops.to_dtype(offset, torch.int8)

    shape = list(offsets.get_size())
    offsets = ir.Pointwise.create(device=x.get_device(), dtype=torch.int8, inner_fn=compute_offset, ranges=shape)
    offsets.realize()  # first, so that the kernel computes each running maximum where the offset needs it
    return values, offsets


def _find_covering_windows(size: int, stride: int, padding: int, dilation: int) -> dict[int, dict[int, int]]:
    """Return `positions[shift][phase]`: where window `q + shift` holds the input element `q * stride + phase`."""
    positions: dict[int, dict[int, int]] = {}
    for position in range(size):
        quotient, phase = divmod(position * dilation - padding, stride)
        positions.setdefault(-quotient, {})[phase] = position
    return positions


def _list_phase_conditions(phase_index: sympy.Expr, positions: dict[int, int], stride: int) -> list[Any]:
    """Return the conditions under which `phase_index` is within the range of the phases in `positions`."""
    phase, start, end = (ops.index_expr(x, torch.int64) for x in (phase_index, min(positions), max(positions) + 1))
    return [ops.ge(phase, start)] * (min(positions) > 0) + [ops.lt(phase, end)] * (max(positions) + 1 < stride)


@inductor_lowering.register_lowering(max_pool_backward, type_promotion_kind=None)
def _lower_max_pool_backward(grad: ir.TensorBox, offsets: ir.TensorBox, *arguments: Any) -> ir.TensorBox:
    """Sum, for each input element, the gradients of the windows that selected it. Every index is affine."""
    window, input_size, strides, paddings, dilations = arguments
    coverings = list(map(_find_covering_windows, window, strides, paddings, dilations))
    load_grad, load_offset, output_size = grad.make_loader(), offsets.make_loader(), grad.get_size()[-2:]
    unrolls_phases = target.get_chip(grad.get_device_or_error()).is_ascend
    quotient_counts = list(map(sizes.ceil_div, input_size, strides))

    def compute_offset_term(phase_index: sympy.Expr, positions: dict[int, int], scale: int) -> Any:
        phase = ops.index_expr(phase_index, torch.int32)
        term = ops.constant(-math.prod(window), torch.int32)  # no offset is negative
        for candidate, position in positions.items():
            is_candidate = ops.eq(phase, ops.constant(candidate, torch.int32))
            term = ops.where(is_candidate, ops.constant(position * scale, torch.int32), term)
        return term

    def sum_windows(index: Sequence[sympy.Expr]) -> Any:
        phases = [ModularIndexing(position, 1, stride) for position, stride in zip(index[-2:], strides)]
        total = zero = ops.constant(0, torch.float32)
        for shifts in itertools.product(*coverings):
            source = [FloorDiv(*pair) + shift for pair, shift in zip(zip(index[-2:], strides), shifts)]
            positions = [covering[shift] for covering, shift in zip(coverings, shifts)]
            expected = ops.add(*map(compute_offset_term, phases, positions, (window[1], 1)))
            # With the phases in the masks, the kernel is unrolled over them, and each keeps only its own windows.
            ranges = map(_list_phase_conditions, phases, positions, strides) if unrolls_phases else ()
            conditions = [*itertools.chain(*ranges)]
            for position, shift, count, size in zip(source, shifts, quotient_counts, output_size):
                position = ops.index_expr(position, torch.int64)
                if shift < 0:
                    conditions.append(ops.ge(position, ops.index_expr(0, torch.int64)))
                if not sizes.is_statically_true(count + shift <= size):
                    conditions.append(ops.lt(position, ops.index_expr(size, torch.int64)))
            loads = (functools.partial(load, [*index[:-2], *source]) for load in (load_offset, load_grad))
            mask = functools.reduce(ops.and_, conditions) if conditions else None
            offset, value = (load() if mask is None else ops.masked(mask, load, 0) for load in loads)
            total = ops.add(total, ops.where(ops.eq(ops.to_dtype(offset, torch.int32), expected), value, zero))
        return total

    shape = [*grad.get_size()[:-2], *(count * stride for count, stride in zip(quotient_counts, strides))]
    result = ir.Pointwise.create(device=grad.get_device(), dtype=grad.get_dtype(), inner_fn=sum_windows, ranges=shape)
    if math.prod(map(len, coverings)) > 1:  # too expensive to repeat in each consumer
        result.realize()
    return remove_padding(result, [*shape[:-2], *input_size])


LOWERINGS: dict[Any, Callable[..., Any]] = {_MAX_POOL: _lower_max_pool}
