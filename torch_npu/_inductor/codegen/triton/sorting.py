"""Emits the sorts and takes of a sort kernel.

Triton's sorts take no payload, so each key is packed with its index. The packed keys are distinct, which makes the
result stable and independent of how the hardware orders equal values or NaN.
"""

import math

import torch

from ...target.chips import Chip
from ..ir import ops
from ..ir.nodes import Axis, Kernel, Value
from ..ir.sorting import ArgSort, Take, get_batch_axes, to_sort_key
from ..planning.plan import Plan
from ..planning.sort_algorithms import select_group_size, should_extract_maxima
from .ascend_idioms import EXTENSION
from .dialects import Dims
from .emitter import Emitter
from .printer import TileReduction, Variable
from .signature import Signature

DIGIT_BITS = 16
MAX_HOISTED_ELEMENTS = 512  # of a tile of constants that may stay in UB during the whole kernel
_MIN_NORMAL_BITS = 1 << 23  # Ascend sorts floats; from here on, their bits are those of normal positive numbers


def _create_dim(printer: Emitter, length: int) -> Axis:
    """Return a new innermost dimension of `length` lanes."""
    printer.add_dims(len(printer.axis_order), axis := Axis(length), tiles=[length])
    return axis


def _emit_tile(printer: Emitter, text: str, dims: Dims, dtype: torch.dtype) -> Value:
    return printer.to_value(printer.emit_assignment(text, dims), dtype)


def _print_reshaped(printer: Emitter, value: Value, dims: Dims, shape: list[int]) -> str:
    tile = printer.broadcast_to(value, dims)
    return tile if printer.get_shape(dims) == shape else f"tl.reshape({tile}, {shape})"


def _reshape(printer: Emitter, value: Value, source_dims: Dims, dims: Dims) -> Value:
    return _emit_tile(printer, _print_reshaped(printer, value, source_dims, printer.get_shape(dims)), dims, value.dtype)


def _emit_lanes(printer: Emitter, axis: Axis) -> Value:
    """The Ascend compiler would keep whatever is computed from a long range in UB, unless it depends on the loop."""
    text = printer.print_lane_indices(axis)
    if printer.chip.is_ascend and printer.tiles[axis] > MAX_HOISTED_ELEMENTS:
        text += f" + tl.where({printer.loop_variable} < 0, 1, 0)"
    return _emit_tile(printer, text, (axis,), torch.int32)


def _emit_take(printer: Emitter, operand: Value, along: Dims, index: Value) -> Value:
    """Gather from all rows as from one, since Ascend would take an instruction for each row."""
    outer_dims = tuple(axis for axis in printer.emit(operand).dims if axis not in along)
    stride = math.prod(printer.get_shape(along))
    for axis in reversed(outer_dims):
        index, stride = ops.add(index, ops.mul(_emit_lanes(printer, axis), stride)), stride * printer.tiles[axis]
    shape = printer.get_shape(dims := printer.emit(index).dims)
    source = _print_reshaped(printer, operand, (*outer_dims, *along), [stride])
    text = f"tl.gather({source}, {_print_reshaped(printer, index, dims, [math.prod(shape)])}, 0)"
    return _emit_tile(printer, text if len(dims) == 1 else f"tl.reshape({text}, {shape})", dims, operand.dtype)


def _extract_low_bits(printer: Emitter, x: Value, bit_count: int) -> Value:
    """On Ascend, a bit mask is a tile of constants that stays in UB, which only a short tile can afford."""
    if printer.chip.is_ascend and printer.tiles[printer.emit(x).dims[-1]] > MAX_HOISTED_ELEMENTS:
        return ops.sub(x, ops.mul(ops.op("shr", x, bit_count), 1 << bit_count))
    return ops.and_(x, (1 << bit_count) - 1)


class _RowSorter:
    """Emits one `ArgSort`. Each tile has the dimensions `rows`, and one more that the methods take as `axis`."""

    def __init__(self, printer: Emitter, sort: ArgSort) -> None:
        self.printer, self.sort = printer, sort
        self.rows = printer.get_dims(sort.operand.axes - sort.over)
        self.count = printer.tiles[sort.rank]
        self.is_short_key = sort.key_dtype.itemsize == 2

    def emit_indices(self) -> Value:
        printer, sort = self.printer, self.sort
        axis = _create_dim(printer, math.prod(printer.get_shape(sort.along)))
        elements = _reshape(printer, sort.operand, (*self.rows, *sort.along), (*self.rows, axis))
        if should_extract_maxima(sort, math.prod(printer.get_shape(self.rows)), printer.chip):
            return self._extract_maxima(elements, axis)
        return self._select_largest(elements, axis, sort.length, is_flattened=len(sort.along) > 1)

    def _extract_maxima(self, elements: Value, axis: Axis) -> Value:
        """Find and remove the maximum once for each rank, in a transposed tile: no reduction then crosses lanes."""
        printer, rank, tile = self.printer, self.sort.rank, self.printer.tiles[axis]
        keys = self._to_keys(
            elements, _emit_lanes(printer, axis), self.sort.length if self.sort.length < tile else None
        )
        outer_rank, (row,) = _create_dim(printer, self.count), self.rows
        lane = _create_dim(printer, printer.tiles[row])
        keys = _emit_tile(printer, f"tl.trans({printer.broadcast_to(keys, (row, axis))})", (axis, lane), torch.int32)
        positions, ranks = _emit_lanes(printer, axis), _emit_lanes(printer, outer_rank)
        indices: Value = ops.const(0, torch.int32)
        for step in range(int(rank.size)):
            is_maximum = ops.eq(keys, TileReduction(torch.int32, "max", keys, frozenset([axis])))
            index = TileReduction(torch.int32, "min", ops.where(is_maximum, positions, tile), frozenset([axis]))
            keys = ops.where(ops.eq(positions, index), ops.lowest(torch.int32), keys)
            indices = ops.where(ops.eq(ranks, step), index, indices)
        return _emit_tile(
            printer, f"tl.trans({printer.broadcast_to(indices, (outer_rank, lane))})", (row, rank), torch.int32
        )

    def _to_keys(self, elements: Value, indices: Value, length: int | None) -> Value:
        """Return the keys of `elements`. Those whose `indices` are `length` or more get the lowest."""
        keys = to_sort_key(elements, self.sort.key_dtype)
        lowest_key = torch.iinfo(torch.int16 if self.is_short_key else torch.int32).min
        return keys if length is None else ops.where(ops.lt(indices, length), keys, lowest_key)

    def _hide_blocks(self, x: Value, axis: Axis) -> Value:
        """Return a copy of `x`. The Ascend compiler would give its users the shape of the blocks, and may then fail."""
        printer = self.printer
        return _emit_take(printer, x, (axis,), _emit_lanes(printer, axis)) if printer.chip.is_ascend else x

    def _select_largest(self, elements: Value, axis: Axis, length: int | None, is_flattened: bool = False) -> Value:
        """Return, along the axis of ranks, the indices of the largest among the first `length` elements."""
        printer, rows, rank, tile = self.printer, self.rows, self.sort.rank, self.printer.tiles[axis]
        length = length if length is not None and length < tile else None
        if self.sort.is_stable or (group_size := select_group_size(tile, self.count)) == 1:
            elements = self._hide_blocks(elements, axis) if is_flattened else elements
            keys = self._to_keys(elements, _emit_lanes(printer, axis), length)
            return self._sort_by_digits(keys, axis) if printer.chip.is_ascend else self._sort_by_network(keys, axis)
        # A group is a column of a matrix, so its maximum needs no reduction across lanes. Floats stay floats until
        # they are few, because their keys would take several times the memory of the row.
        member, group = _create_dim(printer, group_size), _create_dim(printer, tile // group_size)
        if length is not None:
            lanes = _emit_tile(printer, printer.print_lane_indices(axis), (axis,), torch.int32)  # it becomes a slice
            lowest = ops.lowest(elements.dtype if elements.dtype.is_floating_point else self.sort.key_dtype)
            elements = ops.where(ops.lt(lanes, length), elements, lowest)
        matrix = _reshape(printer, elements, (*rows, axis), (*rows, member, group))
        maxima = TileReduction(matrix.dtype, "max", matrix, frozenset([member]))
        groups = self._select_largest(self._hide_blocks(maxima, group) if is_flattened else maxima, group, length)
        # With a reshape of a matrix of indices, the Ascend compiler would build later ranges with a scalar loop.
        lanes = _emit_lanes(printer, candidate := _create_dim(printer, group_size * self.count))
        first_members = _emit_take(printer, groups, (rank,), ops.op("shr", lanes, group_size.bit_length() - 1))
        indices = ops.add(
            first_members, ops.mul(_extract_low_bits(printer, lanes, group_size.bit_length() - 1), tile // group_size)
        )
        keys = self._to_keys(_emit_take(printer, elements, (axis,), indices), indices, length)
        return _emit_take(printer, indices, (candidate,), self._select_largest(keys, candidate, None))

    def _pack(self, keys: Value, axis: Axis) -> Value:
        """Append the reversed index to `keys`, so that the lower index of two equal keys has the higher rank."""
        last_index = self.printer.tiles[axis] - 1
        reversed_lanes = ops.sub(last_index, _emit_lanes(self.printer, axis))
        return ops.add(ops.mul(keys, 1 << last_index.bit_length()), reversed_lanes)

    def _unpack_indices(self, packed: Value, axis: Axis) -> Value:
        last_index = self.printer.tiles[axis] - 1
        return ops.sub(
            last_index, _extract_low_bits(self.printer, ops.cast(packed, torch.int32), last_index.bit_length())
        )

    def _sort_by_network(self, keys: Value, axis: Axis) -> Value:
        """Sort with Triton's bitonic network, which drops the lower half of the remaining elements at each merge."""
        printer, dims = self.printer, (*self.rows, axis)
        packed = self._pack(keys if self.is_short_key else ops.cast(keys, torch.int64), axis)
        tile = printer.broadcast_to(packed, dims)
        text = (
            f"tl.topk({tile}, {self.count})"
            if self.count < printer.tiles[axis]
            else f"tl.sort({tile}, descending=True)"
        )
        return self._unpack_indices(_emit_tile(printer, text, (*self.rows, self.sort.rank), packed.dtype), axis)

    def _sort_digits(self, digits: Value, axis: Axis, minimum: int) -> Value:
        """Return the packed `digits`, which start at `minimum`, in descending order. One sort orders all rows."""
        printer, dims = self.printer, (*self.rows, axis)
        index_bits, shape = (printer.tiles[axis] - 1).bit_length(), printer.get_shape(dims)
        packed = ops.add(self._pack(digits, axis), _MIN_NORMAL_BITS - (minimum << index_bits))
        for row in self.rows:  # there is at most one
            reversed_rows = ops.sub(printer.tiles[row] - 1, _emit_lanes(printer, row))
            packed = ops.add(packed, ops.mul(reversed_rows, 1 << DIGIT_BITS + index_bits))
        assert math.prod(shape[:-1]) << DIGIT_BITS + index_bits <= 1 << 30, f"the keys of {shape} exceed 30 bits"
        floats = f"{_print_reshaped(printer, packed, dims, [math.prod(shape)])}.to(tl.float32, bitcast=True)"
        text = f"{EXTENSION}.sort({floats}, descending=True).to(tl.int32, bitcast=True)"
        return _emit_tile(printer, f"tl.reshape({text}, {shape})" if self.rows else text, dims, torch.int32)

    def _sort_by_digits(self, keys: Value, axis: Axis) -> Value:
        """Sort with Ascend's instructions, by the low digit of `keys` and then by the high one."""
        printer, order, min_signed_digit = self.printer, None, -(1 << DIGIT_BITS - 1)
        if not self.is_short_key:
            order = self._unpack_indices(self._sort_digits(_extract_low_bits(printer, keys, DIGIT_BITS), axis, 0), axis)
            keys = ops.op("shr", _emit_take(printer, keys, (axis,), order), DIGIT_BITS)
        packed, rank = self._sort_digits(keys, axis, min_signed_digit), self.sort.rank
        if self.count == printer.tiles[axis]:
            packed = _reshape(printer, packed, (*self.rows, axis), (*self.rows, rank))
        else:
            ranks, tile = _emit_lanes(printer, rank), printer.tiles[axis]
            packed = _emit_take(printer, packed, (axis,), ranks if self.count < tile else ops.minimum(ranks, tile - 1))
        indices = self._unpack_indices(packed, axis)
        return indices if order is None else _emit_take(printer, order, (axis,), indices)


class SortEmitter(Emitter):
    def __init__(self, kernel: Kernel, plan: Plan, chip: Chip, signature: Signature) -> None:
        super().__init__(kernel, plan, chip, signature)
        self.interleaved = None

    def _get_role(self, axis: Axis) -> str:
        return "parallel" if axis in get_batch_axes(self.kernel) else "reduce"

    def emit_definition(self, value: Value) -> Variable:
        match value:
            case ArgSort():
                return self.emit(_RowSorter(self, value).emit_indices())
            case Take():
                return self.emit(_emit_take(self, value.operand, value.along, value.index))
        return super().emit_definition(value)
