"""A software pipeline that overlaps a cube core with its two vector cores, on chips where they share only memory.

A grid tile's loop steps are divided into chunks. Each chunk passes through four stages, which exchange their tiles
through double buffers in global memory, small enough to stay in L2:

1. cube: the `products` of each step, such as the scores;
2. vector: the elementwise work, which gives the left operands of the next stage;
3. cube: the `accumulators`, which stay in L0C for the whole chunk;
4. vector: the sum over the tile's chunks, and the results.

An iteration runs stages 1 and 2 of one chunk, and stages 3 and 4 of the previous one, which may be another tile's.
Stages 1 to 3 each set a flag for the next stage. No other flag is needed: a core writes a buffer for chunk n + 2 only
after it has waited for a flag that the other core set after reading that buffer for chunk n.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import sympy
import torch
from torch.utils._sympy.functions import Min

from ...codegen.ir import ops, sizes
from ...codegen.ir.nodes import Assert, Axis, Value, walk
from ...codegen.planning.plan import count_tiles
from ...codegen.triton.grid import Grid, print_expression
from .emitter import ApplyMask, AttentionEmitter, MaskBranch, StepRange, divide, merge_steps, modulo
from .planner import VECTOR_CORES_PER_CUBE

_EXTENSION = "tl.extra.cann.extension"
_FLAGS = ('"cube", "vector", 0', '"vector", "cube", 1', '"cube", "vector", 2')  # sender, receiver and number
_FP32 = torch.float32


class Product(NamedTuple):
    """The tile `name` is the product of two tensors' tiles: one along the grid axis and one along the loop axis."""

    name: str
    grid_tensor: str
    loop_tensor: str
    head_dim: Axis


class Accumulator(NamedTuple):
    """`name` sums the products of the tiles `operand`, from stage 2, and those of `loop_tensor`."""

    name: str
    operand: str
    loop_tensor: str
    head_dim: Axis


class _Chunk(NamedTuple):
    """The names of the scalar variables that describe a chunk."""

    tile: str = "tile"
    member: str = "member"  # the index into the flattened axes of `get_summed_axes`
    begin: str = "chunk_begin"
    end: str = "chunk_end"
    buffer: str = "buffer"  # the half of a program's double buffers, numbered over all programs
    preceding_count: str = "preceding_count"  # 0 only for a tile's first chunk
    following_count: str = "following_count"  # 0 only for a tile's last chunk


_CURRENT = _Chunk()
_PREVIOUS = _Chunk(*(f"previous_{name}" for name in _CURRENT))


def _ceil_divide(a: Value, b: ops.Operand) -> Value:
    return divide(ops.sub(ops.add(a, b), 1), b)


class PipelinedEmitter(AttentionEmitter):
    chunk: _Chunk  # of the current stage
    chunk_range: StepRange
    step_ranges: tuple[StepRange, StepRange | None]
    step_in_chunk: Value
    first_row: str  # of the current subtile, in its grid tile

    @property
    def products(self) -> Sequence[Product]:
        raise NotImplementedError

    @property
    def accumulators(self) -> Sequence[Accumulator]:
        raise NotImplementedError

    @property
    def statistics(self) -> Mapping[str, float]:
        """The tiles with one element per row that stage 2 passes to stage 4, and their values before any chunk."""
        return {}

    def emit_elementwise(self) -> None:
        """Emit stage 2 for one subtile, which stores the operands and the `statistics`."""
        raise NotImplementedError

    def combine_chunks(self, earlier: dict[str, Value], current: dict[str, Value]) -> dict[str, Value]:
        """Return the accumulators and statistics of the tile's chunks so far."""
        return {name: ops.add(earlier[name], value) for name, value in current.items()}

    def store_results(self) -> None:
        raise NotImplementedError

    # Variables and scratch buffers.

    def bind_axis(self, axis: Axis, name: str, start: str | None, end: Value | None) -> None:
        # Triton would carry a variable out of a nested block that assigns it again.
        super().bind_axis(axis, name if start is None else self.new_variable_name(name), start, end)

    def _get_scalar(self, name: str) -> Value:
        return self.get_variable(name, self.index_type)

    def _print_pointers(self, name: str, dtype: torch.dtype, columns: Sequence[Axis], index: str, count: int) -> str:
        """Return the current rows of tile `index` in the scratch buffer `name`, which has `count` tiles a program."""
        assert self.spec.scratch and self.plan.max_programs
        width = math.prod(self.get_shape(tuple(columns)))
        tile_length = self.plan.grid_tile * width
        tensor = self.spec.scratch(name, dtype, self.plan.max_programs * count * tile_length)
        self.written.append(tensor)
        rows = f"({self.first_row} + {self.print_lane_indices(self.row_axis)})"
        lanes = f"{rows}[:, None] * {width} + tl.arange(0, {width})[None, :]" if columns else rows
        return f"{self.signature.get_pointer_name(tensor.buffer)} + ({index} * {tile_length} + {lanes})"

    def _print_step_pointers(self, name: str, dtype: torch.dtype) -> str:
        assert self.plan.pipeline
        step_count = self.plan.pipeline.chunk_steps
        index = f"({self.chunk.buffer} * {step_count} + {self.print_operand(self.step_in_chunk)})"
        return self._print_pointers(name, dtype, [self.loop_axis], index, 2 * step_count)

    def _print_chunk_pointers(self, name: str, columns: Sequence[Axis]) -> str:
        return self._print_pointers(name, _FP32, columns, self.chunk.buffer, 2)

    def _print_total_pointers(self, name: str, columns: Sequence[Axis]) -> str:
        return self._print_pointers(f"total_{name}", _FP32, columns, "tl.program_id(0)", 1)

    def load_step_tile(self, name: str, dtype: torch.dtype = _FP32) -> Value:
        """Return the current step's tile `name`, which the preceding stage has stored."""
        self.emit_line(f"{name} = tl.load({self._print_step_pointers(name, dtype)})")
        return self.get_variable(name, dtype, (self.row_axis, self.loop_axis))

    def store_step_tile(self, name: str, value: Value, dtype: torch.dtype) -> None:
        tile = self.broadcast_to(ops.cast(value, dtype), (self.row_axis, self.loop_axis))
        self.emit_line(f"tl.store({self._print_step_pointers(name, dtype)}, {tile})")

    def store_statistic(self, name: str, value: Value) -> None:
        self.emit_line(
            f"tl.store({self._print_chunk_pointers(name, [])}, {self.broadcast_to(value, (self.row_axis,))})"
        )

    # A chunk's steps.

    @contextlib.contextmanager
    def _emit_chunk_loop(self) -> Iterator[Value]:
        """Emit one loop over the chunk's partial and full blocks, so that its double buffers never drain."""
        begin, end = self.chunk_range.begin, self.chunk_range.end
        with self.emit_loop(begin, end, partial(self.get_merged_start, *self.step_ranges)) as step:
            self.step_in_chunk = ops.sub(step, begin)
            yield step

    def _apply_step_mask(self, step: Value, value: Value, fill: float) -> Value:
        """A select makes the scalar unit wait for the vector unit, so only the steps that need a mask branch to one."""
        masked: StepRange | None = self.step_ranges[0]
        branches: list[MaskBranch] = []
        if masked and self.spec.stored_mask:
            stored, masked = self.split_at_slots(masked)
            branches.append((ops.lt(step, stored.end), partial(self.apply_stored_mask, step)))
        if masked and self.mods.mask is not ops.TRUE:
            branches.append((ops.lt(step, masked.end), partial(self.apply_mask, self.mods.mask)))
        if end := self.ends[self.loop_axis]:
            is_clipped = ops.gt(ops.add(self.starts[self.loop_axis], self.plan.loop_tile), end)
            branches.append((is_clipped, partial(self.apply_mask, ops.TRUE)))
        return self.apply_first_mask(branches, value, fill) if branches else value

    def emit_block_loop(self, emit_step: Callable[[ApplyMask], None]) -> None:
        with self._emit_chunk_loop() as step:
            emit_step(partial(self._apply_step_mask, step))

    def _bind_member(self, chunk: _Chunk) -> None:
        self.bind_grid_tile(chunk.tile)
        remaining = self._get_scalar(chunk.member)
        for axis in reversed(self.get_summed_axes()):
            count = self.to_index(axis.size or 1)
            outer = divide(remaining, count)
            self.bind_tile(axis, self.to_index(0) if axis.size == 1 else ops.sub(remaining, ops.mul(outer, count)))
            remaining = outer
        self.step_ranges = self.get_step_ranges()

    # The stages.

    @contextlib.contextmanager
    def _emit_stage(self, number: int, chunk: _Chunk, condition: str) -> Iterator[None]:
        self.emit_line(f"# Stage {number}, on the {'cube core' if number % 2 else 'vector cores'}.")
        with self.emit_block(f"if {condition}:"):
            self.chunk, self.first_row = chunk, "0"
            self._bind_member(chunk)
            self.chunk_range = StepRange(None, self._get_scalar(chunk.begin), self._get_scalar(chunk.end))
            if number > 1:
                self.emit_line(f"{_EXTENSION}.sync_block_wait({_FLAGS[number - 2]})")
            yield
            if number <= len(_FLAGS):
                self.emit_line(f"{_EXTENSION}.sync_block_set({_FLAGS[number - 1]})")

    @contextlib.contextmanager
    def _emit_subtile_loop(self) -> Iterator[None]:
        """Emit a loop over the tile's rows, whose iterations alternate between the vector cores."""
        assert self.plan.pipeline
        axis, tiles, row_count = self.row_axis, self.tiles, self.plan.pipeline.subtile_rows
        start, end, count = self.starts[axis], self.ends[axis], self.to_index(tiles[axis] // row_count)
        if end:
            count = ops.minimum(count, _ceil_divide(ops.sub(end, start), row_count))
        bounds = f"vector_core, {self.print_operand(ops.cast(count, torch.int32))}, {VECTOR_CORES_PER_CUBE}"
        with self.emit_block(f"for subtile in range({bounds}):", tiles[axis] // row_count):
            self.tiles = {**tiles, axis: row_count}
            offset = ops.cast(ops.mul(self.get_variable("subtile", torch.int32), row_count), self.index_type)
            self.first_row = self.print_operand(offset)
            self.bind_axis(axis, self.axis_names[axis], self.emit(ops.add(start, offset)).text, end)
            yield
        self.tiles = tiles

    def _restrict_assertions(self) -> contextlib.AbstractContextManager[None]:
        """Keep the mods' index checks off the cube core, which would read their conditions without a flag."""
        mods = self.mods
        indices = [index for store in mods.captured_gradients for index, _ in store.address.gathers]
        values = [mods.score.value, mods.gradient.value, mods.mask, *(x.value for x in mods.captured_gradients)]
        if not any(isinstance(value, Assert) for value in walk([*values, *indices])):
            return contextlib.nullcontext()  # a scope doubles the time of Triton's front end
        return self.emit_block(f'with {_EXTENSION}.scope(core_mode="vector"):')

    def _emit_products(self) -> None:
        rows = [self.load_tile(product.grid_tensor) for product in self.products]
        with self._emit_chunk_loop():
            for (name, _, loop_tensor, head_dim), lhs in zip(self.products, rows, strict=True):
                product = self.emit_dot(name, lhs, self.load_tile(loop_tensor), head_dim, self.loop_axis)
                self.store_step_tile(name, product, _FP32)

    def _emit_accumulators(self) -> None:
        with self.emit_block(f"if {self.chunk.begin} < {self.chunk.end}:"):
            for name, *_, head_dim in self.accumulators:
                self.assign(name, ops.const(0, _FP32), (self.row_axis, head_dim))
            with self._emit_chunk_loop():
                for name, operand, loop_tensor, head_dim in self.accumulators:
                    lhs, rhs = self.load_step_tile(operand, self.attention.dtype), self.load_tile(loop_tensor)
                    self.emit_dot(name, lhs, rhs, self.loop_axis, head_dim, accumulates=True)
            for name, *_, head_dim in self.accumulators:
                self.emit_line(f"tl.store({self._print_chunk_pointers(name, [head_dim])}, {name})")

    @property
    def _result_columns(self) -> dict[str, list[Axis]]:
        return {x.name: [x.head_dim] for x in self.accumulators} | {name: [] for name in self.statistics}

    def _load_chunk_results(self) -> None:
        for name, axes in self._result_columns.items():
            masking = f", {self.chunk.begin} < {self.chunk.end}, other=0" if axes else ""  # stage 3 skips an empty one
            self.emit_line(f"{name} = tl.load({self._print_chunk_pointers(name, axes)}{masking})")

    def _store_totals(self) -> None:
        for name, axes in self._result_columns.items():
            self.emit_line(f"tl.store({self._print_total_pointers(name, axes)}, {name})")

    def _add_totals(self) -> None:
        """Add the totals of the tile's earlier chunks to this one's results, and store the sums."""
        columns = self._result_columns

        def get_variables(prefix: str) -> dict[str, Value]:
            return {name: self.get_variable(prefix + name, _FP32, (self.row_axis, *x)) for name, x in columns.items()}

        for name, axes in columns.items():
            initial = self.print_operand(ops.const(self.statistics.get(name, 0), _FP32))
            masking = f"{self.chunk.preceding_count} > 0, other={initial}"
            self.emit_line(f"total_{name} = tl.load({self._print_total_pointers(name, axes)}, {masking})")
        combined = self.combine_chunks(get_variables("total_"), get_variables(""))
        for name, variable in [(name, self.emit(value)) for name, value in combined.items()]:
            self.emit_line(f"{name} = {variable.text}")
        for comparison, store in ((">", self._store_totals), ("==", self.store_results)):
            with self.emit_block(f"if {self.chunk.following_count} {comparison} 0:"):
                store()

    def _emit_results(self) -> None:
        """No branch returns a tile, because the compiler may copy it out element by element."""
        other_count = f"{self.chunk.preceding_count} + {self.chunk.following_count}"
        for comparison, emit_case in (("==", self.store_results), (">", self._add_totals)):
            with self.emit_block(f"if {other_count} {comparison} 0:"), self._emit_subtile_loop():
                self._load_chunk_results()
                emit_case()

    def _emit_stages(self, has_chunk: str) -> None:
        has_previous = f"{_PREVIOUS.tile} >= 0"
        with self._emit_stage(1, _CURRENT, has_chunk):
            self._emit_products()
        with self._emit_stage(3, _PREVIOUS, has_previous):
            self._emit_accumulators()
        with self._emit_stage(2, _CURRENT, has_chunk), self._restrict_assertions(), self._emit_subtile_loop():
            self.emit_elementwise()
        with self._emit_stage(4, _PREVIOUS, has_previous):
            self._emit_results()
        for previous, current in zip(_PREVIOUS, _CURRENT, strict=True):
            self.emit_line(f"{previous} = {current}")
        self.emit_line(f"{_CURRENT.buffer} = {_CURRENT.buffer} ^ 1")

    # The loop over all chunks.

    def _emit_chunk(self, has_chunk: Value) -> None:
        """Emit one iteration. A member's chunks have equal sizes, and an empty block list has one chunk."""
        assert self.plan.pipeline and self.plan.max_programs
        variables = dict(self.variables)
        self._bind_member(_CURRENT)
        steps = self.select_steps(merge_steps(*self.step_ranges))
        first_step = self.assign("first_step", steps.begin)
        step_count = self.assign("step_count", ops.sub(steps.end, steps.begin))
        # Each stage binds the axes again, for its own chunk.
        self.variables = variables | {x: self.variables[x] for x in (first_step, step_count)}
        position, member, chunk = map(self._get_scalar, ("position", _CURRENT.member, "chunk"))
        chunk_count = ops.maximum(_ceil_divide(step_count, self.plan.pipeline.chunk_steps), 1)
        chunk_steps = _ceil_divide(step_count, chunk_count)
        for name, index in ((_CURRENT.begin, chunk), (_CURRENT.end, ops.add(chunk, 1))):
            self.assign(name, ops.add(first_step, ops.minimum(ops.mul(index, chunk_steps), step_count)))
        last_member = self.to_index(sympy.prod([axis.size for axis in self.get_summed_axes()]) - 1)
        remaining_chunks = ops.sub(ops.sub(chunk_count, 1), chunk)
        self.assign(_CURRENT.preceding_count, ops.add(member, chunk))
        following_count = self.assign(_CURRENT.following_count, ops.add(ops.sub(last_member, member), remaining_chunks))
        self._emit_stages(self.print_operand(has_chunk))

        continues_tile, continues_member = ops.and_(has_chunk, ops.gt(following_count, 0)), ops.gt(remaining_chunks, 0)
        next_member = ops.where(continues_member, member, ops.add(member, 1))
        self.assign("position", ops.where(continues_tile, position, ops.add(position, self.plan.max_programs)))
        self.assign(_CURRENT.member, ops.where(continues_tile, next_member, 0))
        self.assign("chunk", ops.where(continues_member, ops.add(chunk, 1), 0))

    def _select_tile(self, position: Value, tile_count: sympy.Expr) -> Value:
        """Return the tile at `position` in an order that balances the cores' work, as under a causal mask.

        A group of heads advances along the grid axis together, so that a wave's tiles have similar lengths. Odd waves
        and odd groups are reversed. Consecutive chunks then have similar lengths too, and no stage waits for long.
        """
        assert self.plan.pipeline and (core_count := self.plan.max_programs)
        axis_tile_count = self.count_axis_tiles(self.grid_axis)
        if axis_tile_count in (0, 1):
            return position

        def reverse_if(condition: Value, index: Value, count: Value) -> Value:
            return ops.where(condition, ops.sub(ops.sub(count, 1), index), index)

        def is_odd(index: Value) -> Value:
            return ops.eq(modulo(index, 2), 1)

        total, length = self.to_index(tile_count), self.to_index(axis_tile_count)
        wave = divide(position, core_count)
        is_reversed = ops.and_(is_odd(wave), ops.lt(wave, divide(total, core_count)))
        core = reverse_if(is_reversed, modulo(position, core_count), self.to_index(core_count))
        position = ops.add(ops.mul(wave, core_count), core)
        group = divide(position, ops.mul(length, self.plan.pipeline.concurrent_heads))
        group_start = ops.mul(group, ops.mul(length, self.plan.pipeline.concurrent_heads))
        head_count = ops.minimum(divide(ops.sub(total, group_start), length), self.plan.pipeline.concurrent_heads)
        row = divide(ops.sub(position, group_start), head_count)
        head = ops.sub(ops.sub(position, group_start), ops.mul(row, head_count))
        return ops.add(ops.add(group_start, ops.mul(head, length)), reverse_if(is_odd(group), row, length))

    def emit_tiles(self, tile_count: sympy.Expr, size: sympy.Expr) -> None:
        assert (max_programs := self.plan.max_programs)
        hint = sizes.get_hint(tile_count)
        self.scope.execution_count = program_count = min(hint, max_programs)
        self.launch_grid = Grid(Min(size, max_programs), program_count, True, size, max_programs, subkernel_texts={})
        self.emit_line(f"vector_core = {_EXTENSION}.sub_vec_id().to(tl.int32)")
        self.emit_line(f"position = tl.program_id(0){'.to(tl.int64)' * (self.index_type == torch.int64)}")
        self.emit_line(f"{_CURRENT.buffer} = position * 2")
        for name, value in {_CURRENT.member: 0, "chunk": 0, **dict.fromkeys(_PREVIOUS, -1)}.items():
            self.assign(name, self.to_index(value))
        # One loop covers tiles, members and chunks, because Triton's front end takes twice as long for each level.
        # Its last iteration has no tile, and only finishes the previous chunk.
        trip_count = hint / max(program_count, 1) * count_tiles(self.tiles, self.get_summed_axes())
        with self.emit_block(f"while position < {print_expression(size + max_programs)}:", trip_count):
            position = self._get_scalar("position")
            has_chunk = ops.lt(position, self.to_index(tile_count))
            self.emit(has_chunk)
            self.assign(_CURRENT.tile, self._select_tile(ops.where(has_chunk, position, 0), tile_count))
            self._emit_chunk(has_chunk)
