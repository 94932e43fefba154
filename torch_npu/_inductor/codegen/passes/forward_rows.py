"""Lets a kernel that holds whole rows forward a stored row to a load of another element of that row."""

import functools
import itertools

import sympy
import torch

from ..ir import ops, sizes
from ..ir.buffers import get_buffer_length
from ..ir.nodes import Address, Axis, Const, Kernel, Load, Reduce, Store, Value, get_axes
from ..ir.sorting import ArgSort, get_batch_axes, is_sort_kernel, take
from .masks import parse_range
from .value_ranges import ValueRanges, to_range_condition


def _get_row_axis(access: Load | Store, kernel: Kernel) -> Axis | None:
    """Return the axis of the rows of `access`, if they are contiguous and make up its whole buffer."""
    row_axes, address = access.axes - get_batch_axes(kernel), access.address
    if len(row_axes) != 1 or not address.is_strided or address.affine.strides.get(*row_axes) != 1:
        return None
    element_count = sympy.prod(axis.size for axis in access.axes)
    return next(iter(row_axes)) if sizes.is_statically_equal(get_buffer_length(access.buffer), element_count) else None


def _split_index(load: Load, length: sympy.Expr) -> tuple[sympy.Expr, sympy.Expr]:
    """Return the terms of the index of `load` that select a row of `length` elements, and the other terms."""
    strides = load.address.affine.strides
    row_start = sum((s * a for a, s in strides.items() if sizes.divide_exactly(s, length) is not None), sympy.S.Zero)
    return row_start, sympy.expand(load.address.index - row_start)


def _restrict_to_mask(column: sympy.Expr, mask: Value | None) -> sympy.Expr:
    """Return `column` in terms of axes that cover only the ranges that `mask` enables."""
    conditions = [parse_range(to_range_condition(x)) for x in ops.get_conjuncts(mask or ops.TRUE)]
    for axis in get_axes(column):
        limits = [
            (x.comparison, int(x.limit.value)) for x in conditions if x and x.axis is axis and type(x.limit) is Const
        ]
        start = max([0, *(limit for comparison, limit in limits if comparison == "ge")])
        stop = sympy.Min(axis.size, *(limit for comparison, limit in limits if comparison == "lt"))
        column = sympy.expand(column.xreplace({axis: start + Axis(stop - start)}))
    return column


def _is_inside_row(load: Load, column: sympy.Expr, length: sympy.Expr) -> bool:
    bounds = sizes.get_index_range(_restrict_to_mask(column, load.mask))
    if bounds is None:
        return False
    low, high = bounds
    for index, stride in load.address.gathers:
        if not (stride.is_Integer and stride > 0):
            return False
        first, last = ValueRanges().get_range(index)
        low, high = low + stride * first, high + stride * last
    return sizes.is_statically_true(low >= 0) and sizes.is_statically_true(high < length)


def _select_element(row: Value, axis: Axis, index: Value) -> Value:
    """Return the element of `row` at `index`, which is constant along the row. The maximum keeps NaN and -0.0."""
    widened = ops.cast(row, torch.float32 if row.dtype.is_floating_point else torch.int32)
    selected = ops.where(ops.eq(ops.index(axis, torch.int32), index), widened, ops.lowest(widened.dtype))
    return ops.cast(Reduce(widened.dtype, "max", (selected,), frozenset([axis])), row.dtype)


def _rewrite_load(load: Load, axis: Axis) -> Value | None:
    """Return `load` as a selection from a load of a whole row along `axis`, or None."""
    row_start, column = _split_index(load, axis.size)
    if load.dtype.itemsize > 4 or not _is_inside_row(load, column, axis.size):
        return None
    terms = [ops.mul(ops.cast(index, torch.int32), int(stride)) for index, stride in load.address.gathers]
    index = functools.reduce(ops.add, terms, ops.index(column, torch.int32))
    row = Load(load.dtype, load.buffer, Address(row_start + axis))
    if index.axes <= get_axes(row_start):
        return _select_element(row, axis, index)
    # A disabled lane, or one beyond its axis, may have any index.
    return take(row, [axis], ops.minimum(ops.maximum(index, 0), int(axis.size) - 1))


def load_whole_rows(producer: Kernel, consumer: Kernel) -> Kernel:
    """Rewrite the slices, shifts and gathers that `consumer` reads within the rows that a sort kernel accesses."""
    row_axes = {x.buffer: axis for x in producer.accesses if (axis := _get_row_axis(x, producer)) is not None}
    consumer_axes: dict[Axis, Axis] = {}  # by the producer's axis

    def is_whole_row(load: Load, axis: Axis) -> bool:
        column = _split_index(load, axis.size)[1]
        return isinstance(column, Axis) and column.size == axis.size and not load.address.gathers

    for load in consumer.loads:
        if (axis := row_axes.get(load.buffer)) is not None and is_whole_row(load, axis):
            consumer_axes.setdefault(axis, _split_index(load, axis.size)[1])

    def rewrite(value: Value) -> Value | None:
        if not isinstance(value, Load) or (axis := row_axes.get(value.buffer)) is None:
            return None
        consumer_axis = consumer_axes.setdefault(axis, Axis(axis.size))
        is_direct = is_whole_row(value, axis) and consumer_axis in value.address.axes
        return None if is_direct else _rewrite_load(value, consumer_axis)

    return consumer.transform(rewrite)


def list_row_axis_pairs(first: Kernel, second: Kernel) -> list[tuple[Axis, Axis]]:
    """If `first` is a sort kernel, return the pairs of equally long axes that should become one, the best first.

    The values and the indices of a sort are two kernels, which share their sort only if all their axes are paired.
    """
    if not is_sort_kernel(first):
        return []
    sorts = ([value for value in kernel.values if isinstance(value, ArgSort)] for kernel in (first, second))
    pairs = [
        pair
        for a, b in itertools.product(*sorts)
        if (len(a.along), a.length) == (len(b.along), b.length)
        for pair in zip((*a.along, a.rank), (*b.along, b.rank), strict=True)
    ]
    for x, y in itertools.product(first.loads, second.loads):
        if x.buffer == y.buffer and x.address.gathers and y.address.gathers:
            strides = itertools.product(x.address.affine.strides.items(), y.address.affine.strides.items())
            pairs += [(a, b) for (a, stride), (b, other_stride) in strides if stride == other_stride]
    pairs += itertools.product((axis for axis in first.axes if axis not in get_batch_axes(first)), second.axes)
    return [(a, b) for a, b in pairs if a.size == b.size]
