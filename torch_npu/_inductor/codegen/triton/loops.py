"""Emits the loops over one axis: their bounds, their peeled iterations, and the loads that they prefetch."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import sympy
import torch

from ...target.chips import Chip
from ..ir import ops, sizes
from ..ir.nodes import Address, Axis, Index, Load, Value, get_axes
from ..planning.plan import AlignmentPeel, Plan, count_tiles
from .ascend_idioms import print_copy
from .printer import Printer, Variable
from .signature import Signature, get_triton_type


class Prefetch(NamedTuple):
    """A load that is issued one iteration early."""

    tile: Variable  # carried by the loop
    next_load: str  # the expression that loads the next iteration's tile


class LoopEmitter(Printer):
    def __init__(self, plan: Plan, chip: Chip, signature: Signature) -> None:
        super().__init__(chip, plan.axis_order, plan.tiles, signature)
        self.plan = plan
        self.names: dict[Axis, str] = {}
        self.pending_loop_axes = list(plan.loop_axes)  # those whose loops do not enclose the current scope
        self.tile_starts: dict[Axis, Value] = {}
        self.loop_variable = ""  # of the innermost enclosing loop; it is never negative
        self.prefetches: dict[Load, Prefetch] = {}

    # Prefetching. The scalar unit issues instructions in order, and waits for the vector unit at each selection and
    # at each reduction to a scalar. A load that follows in program order would not overlap any arithmetic.

    def emit_first_prefetch(self, loads: Sequence[Load], bind_axes: Callable[[], None]) -> list[Variable]:
        """Before a loop, load the tiles at the position that `bind_axes` defines."""
        if not loads:
            return []
        with self.emit_inline_block(execution_count=0):
            bind_axes()
            printed = [self.print_load(load) for load in loads]
        return [self.emit_assignment(text, dims, name=self.new_variable_name("next")) for text, dims, _ in printed]

    def prepare_prefetches(
        self, loads: Sequence[Load], tiles: Sequence[Variable], bind_axes: Callable[[], None]
    ) -> None:
        """At the top of a loop's body, define the addresses of the next iteration."""
        if loads:
            with self.emit_inline_block(self.scope.execution_count):
                bind_axes()
                for load, tile in zip(loads, tiles, strict=True):
                    self.prefetches[load] = Prefetch(
                        Variable(tile.text, tile.dims, self.scopes[-2]), self.print_load(load)[0]
                    )

    def _emit_prefetched_load(self, load: Load) -> Variable:
        """Move the current tile out of its buffer, and start to load the next one into it."""
        tile, next_load = self.prefetches.pop(load)
        self.count_traffic(load, tile.dims, tile.scope)
        if (variable := self.convert_loaded_tile(load, tile)) is tile:
            if load.dtype in ops.HALF_TYPES:
                widened = self.emit_assignment(f"{tile.text}.to(tl.float32)", tile.dims, tile.scope)
                self.bind(ops.widen(load), widened)
                variable = Variable(f"{widened.text}.to({get_triton_type(load.dtype)})", tile.dims, tile.scope)
            else:
                copy = print_copy(tile.text) if load.dtype == torch.float32 else tile.text
                variable = self.emit_assignment(copy, tile.dims, tile.scope)
        self.emit_line(f"{tile.text} = {next_load}", tile.scope)
        return variable

    def emit_definition(self, value: Value) -> Variable:
        if isinstance(value, Load) and value in self.prefetches:
            return self._emit_prefetched_load(value)
        return super().emit_definition(value)

    # Loops.

    def _to_index(self, expr: sympy.Expr | int) -> Value:
        return ops.index(expr, self.index_type)

    def get_loop_start(self, axis: Axis) -> Value:
        """Return the first index of `axis` that this program covers."""
        if axis.split_index is None:
            return self._to_index(0)
        return ops.mul(self._to_index(axis.split_index), self._to_index(axis.split_size))

    def get_loop_stop(self, axis: Axis) -> Value:
        size = self._to_index(axis.size)
        if axis.split_index is None:
            return size
        return ops.minimum(ops.add(self.get_loop_start(axis), self._to_index(axis.split_size)), size)

    def _print_loop_header(self, axis: Axis, start: str, stop: str, is_pipelined: bool = True) -> str:
        bounds = f"{start}, {stop}, {self.tiles[axis]}"
        if is_pipelined and self.plan.num_stages and axis is self.plan.loop_axes[-1]:
            return f"for {self.names[axis]}_start in tl.range({bounds}, num_stages={self.plan.num_stages}):"
        return f"for {self.names[axis]}_start in range({bounds}):"

    def emit_loop_bodies(self, axis: Axis, prefetched: Sequence[Load], peels_tail: bool) -> Iterator[None]:
        """Yield inside each of the loops that cover `axis`. With `peels_tail`, only the last of them has a mask."""
        peel = self.plan.alignment_peel
        if peel and axis is peel.axis and get_axes(peel.row_offset).isdisjoint(self.pending_loop_axes):
            yield from self._emit_aligned_loop_bodies(peel)
            return
        start, stop, end = "0", self.print_size(axis.size), self.get_axis_end(axis)
        if axis.split_size is not None:
            start, stop = self.emit(self.get_loop_start(axis)).text, self.emit(self.get_loop_stop(axis)).text
            end = end if sizes.is_multiple(axis.split_size, self.tiles[axis]) else self.get_loop_stop(axis)
        elif self.index_type == torch.int64:
            start = "tl.full([], 0, tl.int64)"
        trip_count, tile = count_tiles(self.tiles, [axis]), self.tiles[axis]
        if not (peels_tail and end):
            yield from self._emit_loop_body(axis, start, stop, end, trip_count, prefetched)
            return
        middle = self.emit_assignment(f"{stop} - ({stop} - {start}) % {tile}", ()).text
        # The prefetch before the loop needs the mask if the loop may be empty.
        has_full_tile = axis.split_size is None and sizes.is_statically_true(axis.size >= tile)
        yield from self._emit_loop_body(
            axis, start, middle, None, trip_count - 1, prefetched, None if has_full_tile else end
        )
        tail_start = middle if axis.split_size is None else f"tl.maximum({middle}, {start})"
        yield from self._emit_loop_body(axis, tail_start, stop, end, 1, ())

    def _emit_loop_body(
        self,
        axis: Axis,
        start: str,
        stop: str,
        end: Value | None,
        trip_count: int,
        prefetched: Sequence[Load],
        first_end: Value | None = None,
    ) -> Iterator[None]:
        name = self.names[axis]
        first = start if axis.split_size is None else f"tl.where({start} < {self.print_size(axis.size)}, {start}, 0)"
        first_start = None if first == "0" else first
        tiles = self.emit_first_prefetch(
            prefetched, lambda: self.bind_axis(axis, f"{name}_first", first_start, end or first_end)
        )
        with self.emit_block(self._print_loop_header(axis, start, stop), trip_count):
            following = f"{name}_start + {self.tiles[axis]}"  # the last iteration loads its own tile again
            next_start = f"tl.where({following} < {stop}, {following}, {name}_start)"
            self.prepare_prefetches(prefetched, tiles, lambda: self.bind_axis(axis, f"{name}_next", next_start, end))
            self.bind_axis(axis, name, f"{name}_start", end)
            self.tile_starts[axis] = self.to_value(Variable(f"{name}_start", (), self.scope), self.index_type)
            enclosing_variable, self.loop_variable = self.loop_variable, f"{name}_start"
            yield
            self.loop_variable = enclosing_variable

    def _emit_aligned_loop_bodies(self, peel: AlignmentPeel) -> Iterator[None]:
        """First the full, aligned tiles without a mask. Then the remainder, which wraps to the start of the row."""
        axis, position = peel.axis, Index(self.index_type, peel.axis)
        name, start, stop = self.names[axis], self.get_loop_start(axis), self.get_loop_stop(axis)
        length = ops.maximum(ops.sub(stop, start), 0)
        head_length = ops.and_(ops.neg(ops.add(self._to_index(peel.row_offset), start)), peel.multiple - 1)
        aligned_start = ops.add(start, ops.minimum(head_length, length))
        aligned_length = ops.and_(ops.sub(length, ops.sub(aligned_start, start)), -self.tiles[axis])
        bounds = aligned_start, ops.add(aligned_start, aligned_length), ops.add(aligned_start, length)
        first, middle, last = (self.emit(bound).text for bound in bounds)
        with self.emit_block(self._print_loop_header(axis, first, middle), count_tiles(self.tiles, [axis]) - 1):
            self.bind_axis(axis, name, f"{name}_start", None)
            self.address_alignments = {Address(peel.row_offset + axis): peel.multiple}
            yield
            self.address_alignments = {}
        with self.emit_block(self._print_loop_header(axis, middle, last, is_pipelined=False)):
            self.bind_axis(axis, name, f"{name}_start", None)
            unwrapped = self.to_value(self.variables[position], self.index_type)
            self.bounds_masks[axis] = ops.lt(unwrapped, bounds[-1])
            self.bind(position, self.emit(ops.where(ops.lt(unwrapped, stop), unwrapped, ops.sub(unwrapped, length))))
            yield
