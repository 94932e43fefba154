"""The nodes of `sort` and `topk`, and the axes of a kernel that has them.

Such a *sort kernel* has no loops. Its batch axes are divided among the programs, and each other axis fits in one tile.
So its reductions and scans may run along different axes, such as a row of logits and the row of its largest elements.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import sympy
import torch

from . import ops
from .nodes import NO_AXES, Axes, Axis, AxisOp, IndexMap, Kernel, Value, ValueMap, get_mapped_axes


def _map_axis(axis: Axis, map_index: IndexMap) -> Axis:
    (mapped_axis,) = get_mapped_axes(map_index(axis))
    return mapped_axis


@dataclass(frozen=True, eq=False, repr=False)
class ArgSort(AxisOp):
    """For each index of `rank`, the linear index along `along` of the element with that rank in descending order.

    Only the first `length` elements take part. `operand` is int32, or float32 with NaN as the largest value. If
    `key_dtype` has 16 bits, it represents every element. Unless `is_stable`, the order of equal elements is arbitrary,
    and an integer operand must exceed the minimum of `key_dtype`.
    """

    operand: Value
    key_dtype: torch.dtype
    along: tuple[Axis, ...]
    length: int
    rank: Axis
    is_stable: bool

    @property
    def inputs(self) -> tuple[Value, ...]:
        return (self.operand,)

    @property
    def over(self) -> Axes:
        return frozenset(self.along)

    @cached_property
    def axes(self) -> Axes:
        return self.operand.axes - self.over | {self.rank}

    def map(self, map_value: ValueMap, map_index: IndexMap) -> Value:
        *along, rank = (_map_axis(axis, map_index) for axis in (*self.along, self.rank))
        return ArgSort(
            self.dtype, map_value(self.operand), self.key_dtype, (*along,), self.length, rank, self.is_stable
        )


@dataclass(frozen=True, eq=False, repr=False)
class Take(AxisOp):
    """The element of the 32-bit `operand` at the linear `index` along `along`, which must be inside the tile."""

    operand: Value
    along: tuple[Axis, ...]
    index: Value

    @property
    def inputs(self) -> tuple[Value, ...]:
        return self.operand, self.index

    @property
    def over(self) -> Axes:
        return frozenset(self.along)

    @cached_property
    def axes(self) -> Axes:
        return self.operand.axes - self.over | self.index.axes

    def map(self, map_value: ValueMap, map_index: IndexMap) -> Value:
        along = tuple(_map_axis(axis, map_index) for axis in self.along)
        return Take(self.dtype, map_value(self.operand), along, map_value(self.index))


def take(operand: Value, along: Sequence[Axis], index: Value) -> Value:
    """Return a `Take` of an operand of at most 32 bits."""
    widened = ops.cast(operand, torch.float32 if operand.dtype.is_floating_point else torch.int32)
    return ops.cast(Take(widened.dtype, widened, tuple(along), index), operand.dtype)


def to_sort_key(x: Value, key_dtype: torch.dtype) -> Value:
    """Return an int32 with the order of `x` and as many significant bits as `key_dtype`. Zeros tie, as do NaNs."""
    if not x.dtype.is_floating_point:
        return x
    if key_dtype == torch.float16:
        bits = ops.cast(ops.bitcast(ops.cast(x, key_dtype), torch.int16), torch.int32)
        magnitude = ops.minimum(ops.and_(bits, 0x7FFF), 0x7C01)
    elif key_dtype == torch.bfloat16:
        magnitude = ops.minimum(ops.op("shr", ops.bitcast(ops.abs_(x), torch.int32), 16), 0x7F81)
    else:
        magnitude = ops.minimum(ops.bitcast(ops.abs_(x), torch.int32), 0x7F800001)
    return ops.where(ops.lt(x, 0.0), ops.mul(magnitude, -1), magnitude)


class SortOptions(NamedTuple):
    """The constant operands of the reduction "sort" in a loop body. They follow the element and the rank."""

    length: int
    descending: bool
    is_stable: bool
    returns_indices: bool


def trace_sort(dtype: torch.dtype, along: Sequence[Axis], element: Value, rank: Value, *constants: Any) -> Value:
    """Return the element with `rank` among the elements of type `dtype` along `along`, or its index."""
    options, (rank_axis,) = SortOptions(*constants), rank.axes
    if dtype.is_floating_point:
        operand = element = ops.widen(ops.cast(element, dtype))
    else:
        operand = ops.cast(element, torch.int32)
    node = ArgSort(torch.int32, operand, dtype, tuple(along), options.length, rank_axis, options.is_stable)
    if not dtype.is_floating_point or not options.descending:
        key = to_sort_key(operand, dtype)
        key = key if options.descending else ops.sub(-1, key)
        node = dataclasses.replace(node, operand=key, key_dtype=torch.int32 if dtype.itemsize == 4 else torch.int16)
    return node if options.returns_indices else take(element, along, node)


@lru_cache(256)
def get_sorted_axes(kernel: Kernel) -> Axes:
    """Return the axes of the sorts and takes of `kernel`. They cannot be split, merged or reversed."""
    nodes = [value for value in kernel.values if isinstance(value, ArgSort | Take)]
    return NO_AXES.union(*(x.over for x in nodes), (x.rank for x in nodes if isinstance(x, ArgSort)))


def is_sort_kernel(kernel: Kernel) -> bool:
    return bool(get_sorted_axes(kernel))


def get_batch_axes(kernel: Kernel) -> Axes:
    """Return the axes along which the programs of a sort kernel are independent."""
    stored_axes = frozenset.intersection(*(store.axes for store in kernel.stores))
    return stored_axes.difference(get_sorted_axes(kernel), *(x.over for x in kernel.values if isinstance(x, AxisOp)))


def is_valid_sort_kernel(kernel: Kernel) -> bool:
    """Return whether each program can sort its own rows, and compute the rest of `kernel` from whole rows."""
    batch_axes, sorts = get_batch_axes(kernel), [value for value in kernel.values if isinstance(value, ArgSort)]
    if kernel.dots or kernel.mutated_buffers or any(sort.axes - {sort.rank} != batch_axes for sort in sorts):
        return False
    if not all(store.address.is_strided and store.address.axes == store.axes for store in kernel.stores):
        return False
    axis_sets = [x.axes for x in kernel.stores] + [x.axes for x in kernel.values]
    axis_sets += [x.over for x in kernel.values if isinstance(x, AxisOp)]
    rows = {axes - batch_axes for axes in axis_sets}
    is_static = all(isinstance(axis.size, sympy.Integer) for row in rows for axis in row)
    return is_static and all(len(row) <= 1 or any(row == sort.over for sort in sorts) for row in rows)
