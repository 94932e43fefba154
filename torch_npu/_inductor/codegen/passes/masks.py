"""Keeps masked accesses inside their tensors on Ascend.

The Ascend compiler restricts a copy only by scalar conditions and by ranges of one axis. For any other condition it
accesses every lane and selects afterwards, so the address of a disabled lane must be valid too.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, cast

import sympy
import torch
from torch.utils._sympy.functions import Max, Min

from ...target.chips import Chip
from ..ir import ops, sizes
from ..ir.analysis import get_memory_order
from ..ir.buffers import get_buffer_length
from ..ir.nodes import NO_AXES, Address, Axes, Axis, Const, Index, Kernel, Load, Op, Store, Value
from .legalize import rewrite_kernel
from .value_ranges import to_range_condition


class RangeCondition(NamedTuple):
    """`axis < limit` or `axis >= limit`. It is a range for the compiler if the axes of `limit` have tiles of 1."""

    comparison: str
    axis: Axis
    limit: Value


def parse_range(condition: Value) -> RangeCondition | None:
    if not (isinstance(condition, Op) and condition.name in ("lt", "ge")):
        return None
    index, limit = condition.args
    if ops.is_op(index, "cast") and index.dtype == torch.int64:
        (index,) = index.inputs
    if isinstance(index, Index) and isinstance(index.expr, Axis) and index.expr not in limit.axes:
        return RangeCondition(condition.name, index.expr, limit)
    return None


def get_scalar_axes(kernel: Kernel) -> Axes:
    """Return the axes that need tiles of 1 for the masks of `kernel` to be ranges."""
    ranges = (parse_range(condition) for load in kernel.loads for condition in ops.get_conjuncts(load.mask or ops.TRUE))
    return NO_AXES.union(*(axis_range.limit.axes for axis_range in ranges if axis_range))


def _is_host_value(value: Value) -> bool:
    return isinstance(value, Const | Index) and not value.axes


def _get_bounds(axis: Axis, ranges: Sequence[RangeCondition]) -> tuple[sympy.Expr, sympy.Expr]:
    """Return the first and the last index of `axis` that `ranges` enable."""
    limits = {"ge": [sympy.S.Zero], "lt": [axis.size]}
    for comparison, bounded_axis, limit in ranges:
        if bounded_axis is axis:
            limits[comparison].append(
                limit.expr if isinstance(limit, Index) else sympy.Integer(cast(Const, limit).value)
            )
    return Max(*limits["ge"]), Min(*limits["lt"]) - 1


def _get_offset_range(
    strides: dict[Axis, sympy.Expr], ranges: Sequence[RangeCondition]
) -> tuple[sympy.Expr, sympy.Expr]:
    """Return the minimum and the maximum of `sum(stride * axis)` over the lanes that `ranges` enable."""
    low = high = sympy.S.Zero
    for axis, stride in strides.items():
        first, last = (stride * bound for bound in _get_bounds(axis, ranges))
        is_ascending, is_descending = sizes.is_statically_true(stride >= 0), sizes.is_statically_true(stride <= 0)
        low += first if is_ascending else last if is_descending else Min(first, last)
        high += last if is_ascending else first if is_descending else Max(first, last)
    return sympy.expand(low), sympy.expand(high)


def _clamp_address(access: Load | Store) -> tuple[Address, Value, Value]:
    """Return an address that is valid in every lane, the mask that the compiler honors, and the rest of the mask."""
    address, conditions = access.address, list(ops.get_conjuncts(access.mask or ops.TRUE))
    parsed = {condition: parse_range(condition) for condition in conditions}
    static = {
        condition: axis_range
        for condition, axis_range in parsed.items()
        if axis_range and _is_host_value(axis_range.limit)
    }
    ranges = list(static.values())
    honored = ops.all_of(condition for condition in conditions if condition in static or not condition.axes)
    ignored = ops.all_of(condition for condition in conditions if condition.axes and condition not in static)
    if ignored is ops.TRUE:
        return address, honored, ignored
    offset, strides, _ = address.affine
    length = get_buffer_length(access.buffer)
    if not address.gathers:
        low, high = _get_offset_range(strides, ranges)
        if sizes.is_statically_true(offset + low >= 0) and sizes.is_statically_true(offset + high < length):
            return address, honored, ignored

    # A disabled lane keeps only the axes that `ignored` does not restrict, counted from the start of the buffer.
    free_strides = {axis: stride for axis, stride in strides.items() if axis not in ignored.axes}
    start, _ = _get_offset_range(free_strides, ranges)
    terms = [*address.gathers, (ops.index(offset + start), sympy.S.One)]
    terms += [(Index(torch.int64, axis), stride) for axis, stride in strides.items() if axis not in free_strides]
    gathers = tuple((ops.where(ignored, value, 0), stride) for value, stride in terms if value is not ops.index(0))
    if not sizes.is_statically_true(length > 0):
        honored = ops.and_(honored, ops.gt(ops.index(length), 0))
    index = sum((axis * stride for axis, stride in free_strides.items()), -start)
    return Address(sympy.expand(index), gathers), honored, ignored


def _to_sliding_window(load: Load) -> Load | None:
    """Return `load` masked by ranges of its longest axis, or None. The window's axes then become loops."""
    assert load.mask is not None
    conditions = [to_range_condition(condition, allow_other_axes=True) for condition in ops.get_conjuncts(load.mask)]
    if not load.address.is_strided or not all(parse_range(condition) or not condition.axes for condition in conditions):
        return None
    windowed = dataclasses.replace(load, mask=ops.all_of(conditions))
    ranged_axes = {parsed.axis for condition in conditions if (parsed := parse_range(condition))}
    window_axes = {axis for c in conditions if (parsed := parse_range(c)) for axis in parsed.limit.axes}
    return windowed if ranged_axes.isdisjoint(window_axes) else None


def _clamp_load(value: Value, allow_scalar_axes: bool) -> Value | None:
    if not isinstance(value, Load) or value.mask is None:
        return None
    address, honored, ignored = _clamp_address(value)
    if ignored is ops.TRUE:
        return None
    gathers_elements = address != value.address and not ignored.axes.isdisjoint(get_memory_order(value)[:1])
    if allow_scalar_axes and gathers_elements and (windowed := _to_sliding_window(value)):
        return windowed
    return ops.fold_constants(Load(value.dtype, value.buffer, address, honored))


def _unmask_atomic(store: Store) -> Store:
    """Add the identity in disabled lanes. The compiler would serialize a masked atomic behind a lock."""
    if not store.atomic or store.mask is None:
        return store
    address, honored, ignored = _clamp_address(store)
    value = ops.where(ignored, store.value, -0.0 if store.value.dtype.is_floating_point else 0)
    return dataclasses.replace(store, address=address, value=value, mask=honored)


def clamp_addresses(kernel: Kernel, chip: Chip, allow_scalar_axes: bool) -> Kernel:
    """Reduce each mask to the conditions that the compiler honors, and make the other disabled lanes' addresses valid.

    With `allow_scalar_axes`, the planner applies `get_scalar_axes`.
    """
    if chip.honors_all_masks:
        return kernel
    kernel = Kernel(tuple(map(_unmask_atomic, kernel.stores)))
    return rewrite_kernel(kernel, lambda value: _clamp_load(value, allow_scalar_axes))
