"""Emits the scan of one tile, in a form that the chip's compiler vectorizes."""

import math
from dataclasses import dataclass

import torch

from ...target.chips import AscendChip
from ..ir import ops
from ..ir.nodes import Axis, Function, Value, apply_function
from ..ir.reductions import MONOIDS, State, get_simple_kind
from ..planning.vector_costs import plan_row_scan
from .ascend_idioms import print_slice
from .dialects import Dims
from .printer import Printer, TileReduction, Variable


@dataclass(frozen=True)
class Carry:
    """The prefix of all elements before the tile."""

    state: State
    is_absent: Value  # true in the first tile of a scan that has no known identity

    def apply_to(self, combine: Function, state: State) -> State:
        return _select_state(self.is_absent, state, apply_function(combine, *self.state, *state))


def _select_state(condition: Value, a: State, b: State) -> State:
    return tuple(ops.where(condition, x, y) for x, y in zip(a, b, strict=True))


def _emit_state(printer: Printer, texts: list[str], like: State, dims: Dims) -> State:
    """Assign each of `texts` to a variable, and return those as values with the types of `like`."""
    return tuple(
        printer.to_value(printer.emit_assignment(text, dims), x.dtype) for text, x in zip(texts, like, strict=True)
    )


def _emit_lane_indices(printer: Printer, axis: Axis) -> Value:
    variable = printer.emit_assignment(printer.print_lane_indices(axis), (axis,), printer.scopes[0])
    return printer.to_value(variable, torch.int32)


def _extract_last_slice(printer: Printer, value: Value, axis: Axis) -> Value:
    variable = printer.emit(value)
    shape, position = printer.get_shape(variable.dims), variable.dims.index(axis)
    offsets = [length - 1 if i == position else 0 for i, length in enumerate(shape)]
    text = print_slice(variable.text, shape, offsets, [length - offset for length, offset in zip(shape, offsets)])
    dims = tuple(dim for dim in variable.dims if dim is not axis)
    return _emit_state(printer, [f"tl.reshape({text}, {printer.get_shape(dims)})"], (value,), dims)[0]


def extract_lane(printer: Printer, state: State, axis: Axis, lane: Value | None = None) -> State:
    """Return the elements of `state` at `lane` along `axis`, by default the last."""
    if printer.tiles[axis] == 1:
        return state
    if lane is None and printer.chip.supports_slices and all(axis in printer.emit(x).dims[:-1] for x in state):
        return tuple(_extract_last_slice(printer, x, axis) for x in state)
    is_selected = ops.eq(_emit_lane_indices(printer, axis), lane or printer.tiles[axis] - 1)
    return tuple(TileReduction(x.dtype, "sum", ops.where(is_selected, x, 0), frozenset([axis])) for x in state)


def emit_scan_with_carry(
    printer: Printer,
    combine: Function,
    state: State,
    axis: Axis,
    dims: Dims,
    carry: Carry | None,
    last_lane: Value | None,
) -> tuple[State, State]:
    """Return the prefixes, and the next tile's carry, which is the prefix at `last_lane`."""
    if run_length := _get_run_length(printer, combine, axis, dims):
        state, total = _emit_scan_by_runs(printer, combine, state, axis, dims, carry, run_length)
        return state, extract_lane(printer, state, axis, last_lane) if last_lane else total
    state = emit_tile_scan(printer, combine, state, axis, dims)
    if carry:
        texts = [printer.broadcast_to(x, dims) for x in carry.apply_to(combine, state)]
        state = _emit_state(printer, texts, state, dims)
    return state, extract_lane(printer, state, axis, last_lane)


def _get_run_length(printer: Printer, combine: Function, axis: Axis, dims: Dims) -> int | None:
    """Return the number of consecutive elements that are scanned sequentially, or None to scan `axis` directly."""
    if isinstance(printer.chip, AscendChip) and axis in dims[-1:]:
        row_scan = plan_row_scan(combine, tuple(printer.get_shape(dims)), printer.chip)
        return row_scan.run_length if printer.reshapes_reductions else None
    return printer.thread_run_lengths.get(axis)


def emit_tile_scan(printer: Printer, combine: Function, state: State, axis: Axis, dims: Dims) -> State:
    """Return the inclusive prefixes of `state` along `axis`. Every item has all of `dims`."""
    if axis not in dims:
        return state
    if printer.chip.is_ascend and (run_length := _get_run_length(printer, combine, axis, dims)):
        return _emit_scan_by_runs(printer, combine, state, axis, dims, None, run_length)[0]
    chip, position, kind = printer.chip, dims.index(axis), get_simple_kind(combine)
    tiles = [printer.broadcast_to(item, dims) for item in state]
    if kind in ("sum", "prod"):
        if chip.supports_last_axis_scan or axis is not dims[-1]:
            return _emit_state(printer, [f"tl.cum{kind}({tiles[0]}, {position})"], state, dims)
    elif chip.supports_custom_scan:
        names = [printer.new_variable_name() for _ in state]
        operands = tiles[0] if len(tiles) == 1 else f"({', '.join(tiles)})"
        helper = printer.define_helper(combine, "scan")
        printer.emit_line(f"{', '.join(names)} = tl.associative_scan({operands}, {position}, {helper})")
        variables = (Variable(name, dims, printer.scope) for name in names)
        return tuple(printer.to_value(variable, x.dtype) for variable, x in zip(variables, state, strict=True))
    return _emit_doubling_scan(printer, combine, state, axis, dims)


def _shift_lanes(printer: Printer, state: State, lane: Value, distance: int, dims: Dims, position: int) -> State:
    """Return the elements `distance` lanes earlier along dimension `position`. The first lanes are arbitrary."""
    shape = printer.get_shape(dims)
    # Ascend gathers from each row separately, so it is faster to shift all rows as one.
    is_flat = printer.chip.is_ascend and len(dims) > 1 and shape[-1] % 8 == 0
    if is_flat:
        text = f"tl.maximum(tl.arange(0, {math.prod(shape)}) - {distance}, 0)"
        indices = printer.emit_assignment(text, (), printer.scopes[0]).text
    else:
        indices = printer.emit_assignment(
            printer.broadcast_to(ops.maximum(ops.sub(lane, distance), 0), dims), dims
        ).text

    def gather(x: Value) -> Value:
        if x.dtype == torch.int64 and not printer.chip.supports_int64_tile_gather:
            words = x, ops.op("shr", x, 32)
            low, high = (ops.cast(gather(ops.cast(word, torch.int32)), torch.int64) for word in words)
            return ops.or_(ops.op("shl", high, 32), ops.and_(low, 0xFFFFFFFF))
        tile = printer.broadcast_to(x, dims)
        if is_flat:
            text = f"tl.reshape(tl.gather(tl.reshape({tile}, [{math.prod(shape)}]), {indices}, 0), {shape})"
        else:
            text = f"tl.gather({tile}, {indices}, {position})"
        return _emit_state(printer, [text], (x,), dims)[0]

    return tuple(map(gather, state))


def _emit_doubling_scan(printer: Printer, combine: Function, state: State, axis: Axis, dims: Dims) -> State:
    """Combine each element with the one 1, 2, 4, ... lanes earlier. Ascend gathers along the last dimension only."""
    order = (*(dim for dim in dims if dim is not axis), axis)
    lane, distance = _emit_lane_indices(printer, axis), 1
    while distance < printer.tiles[axis]:
        earlier = _shift_lanes(printer, state, lane, distance, order, len(order) - 1)
        state = _select_state(ops.ge(lane, distance), apply_function(combine, *earlier, *state), state)
        distance *= 2
    return state


def _emit_scan_by_runs(
    printer: Printer, combine: Function, state: State, axis: Axis, dims: Dims, carry: Carry | None, run_length: int
) -> tuple[State, State]:
    """Scan runs of consecutive elements sequentially, and then their totals. Return the prefixes and the last one.

    On a GPU, each thread holds a run. On Ascend, the tile is transposed so that each vector lane holds one.
    """
    run_count, position = printer.tiles[axis] // run_length, dims.index(axis)
    step_axis, run_axis, transposes = Axis(run_length), Axis(run_count), printer.chip.is_ascend
    printer.add_dims(printer.axis_order.index(axis), step_axis, run_axis, tiles=(run_length, run_count))
    run_dims = lane_dims = printer.get_dims([*dims[:position], run_axis, *dims[position + 1 :]])
    if transposes:  # all runs become one dimension, because the compiler's library would loop over each other one
        lane_dims = (Axis(lane_count := math.prod(printer.get_shape(run_dims))),)
        printer.add_dims(len(printer.axis_order), *lane_dims, tiles=[lane_count])
    split_dims = printer.get_dims([step_axis, *lane_dims])

    def reshape(items: State, source_dims: Dims, target_dims: Dims) -> State:
        if source_dims == target_dims:
            return items
        texts = [f"tl.reshape({printer.broadcast_to(x, source_dims)}, {printer.get_shape(target_dims)})" for x in items]
        return _emit_state(printer, texts, items, target_dims)

    memory_dims = (*lane_dims, step_axis) if transposes else split_dims  # the order of the elements along `axis`
    local_prefixes = emit_tile_scan(printer, combine, reshape(state, dims, memory_dims), step_axis, split_dims)
    run_totals = reshape(extract_lane(printer, local_prefixes, step_axis), lane_dims, run_dims)
    run_prefixes = emit_tile_scan(printer, combine, run_totals, run_axis, run_dims)
    run_prefixes = carry.apply_to(combine, run_prefixes) if carry else run_prefixes
    run_carry = carry
    if run_count > 1:
        lane = _emit_lane_indices(printer, run_axis)
        preceding, is_first = _shift_lanes(printer, run_prefixes, lane, 1, run_dims, position), ops.eq(lane, 0)
        if transposes and not carry and (kind := get_simple_kind(combine)):  # it saves a selection of the whole tile
            carry = Carry(MONOIDS[kind].identity(state), ops.FALSE)
        run_carry = Carry(preceding, is_first)
        if carry:
            run_carry = Carry(_select_state(is_first, carry.state, preceding), ops.and_(is_first, carry.is_absent))
    prefixes = local_prefixes
    if run_carry:
        prefixes = Carry(reshape(run_carry.state, run_dims, lane_dims), run_carry.is_absent).apply_to(combine, prefixes)
    prefixes = reshape(prefixes, memory_dims, dims)
    return prefixes, extract_lane(printer, run_prefixes, run_axis)
