"""The base emitter of the attention kernels: the grid, the loops over a block mask's lists, and masking."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import sympy
import torch

from ...codegen.ir import ops, sizes
from ...codegen.ir.nodes import Axis, Load, Op, Store, Value, to_affine, transform, walk
from ...codegen.planning.plan import count_tiles
from ...codegen.triton.grid import Grid, emit_tile_loop
from ...codegen.triton.module import AxisLabel, build_source
from ...codegen.triton.printer import Printer, Scope, Variable
from ...codegen.triton.signature import Signature
from ...runtime.source import TritonSource
from ...target.chips import Chip
from . import mods
from .descriptors import Descriptors
from .planner import Plan, Role, pad_size
from .problem import Attention, BlockList, BlockTraversal, Scratch, Tensor

type ApplyMask = Callable[[Value, float], Value]  # returns a tile whose masked elements are the fill value
type MaskBranch = tuple[Value, ApplyMask]


def divide(a: Value, b: ops.Operand) -> Value:
    return ops.op("truncdiv", a, b)


def modulo(a: Value, b: int) -> Value:
    return ops.const(0, a.dtype) if b == 1 else ops.sub(a, ops.mul(divide(a, b), b))


@dataclass(frozen=True)
class KernelSpec:
    """What one kernel computes, independent of its plan."""

    attention: Attention
    traversal: BlockTraversal
    stored_mask: Tensor | None = None  # -1 or 0 by batch, head, slot, grid index and index in the block
    scratch: Scratch | None = None  # for a pipelined kernel
    split_axis: Axis | None = None  # its size is the number of splits of the loop axis


@dataclass(frozen=True)
class StepRange:
    """The loop steps from `begin` to `end`, exclusive, over a block list. A block takes one step per tile."""

    blocks: BlockList | None
    begin: Value
    end: Value


def merge_steps(masked: StepRange, full: StepRange | None) -> StepRange:
    return StepRange(None, masked.begin, ops.add(masked.end, full.end) if full else masked.end)


class AttentionEmitter(Printer):
    role: Role
    summary: str
    launch_grid: Grid

    def __init__(
        self, spec: KernelSpec, plan: Plan, chip: Chip, signature: Signature, descriptors: Descriptors
    ) -> None:
        self.spec, self.plan, self.descriptors = spec, plan, descriptors
        self.attention, self.traversal = spec.attention, spec.traversal
        space = self.space = spec.attention.space
        self.tensors, self.mods = spec.attention.tensors, spec.attention.mods
        self.grid_axis, self.loop_axis = spec.traversal.grid_axis, spec.traversal.loop_axis
        self.row_axis = space.group if plan.packs_heads else self.grid_axis
        self.split_axes = [spec.split_axis] if spec.split_axis else []
        tiles = {axis: pad_size(axis.size) for axis in (space.qk_head_dim, space.v_head_dim)}
        axis_order = (*space[:3], *self.split_axes, self.grid_axis, self.loop_axis, *tiles)
        tiles |= {self.row_axis: plan.grid_tile, self.loop_axis: plan.loop_tile}
        super().__init__(chip, axis_order, dict.fromkeys(axis_order, 1) | tiles, signature)
        self.zero_padded_axes = frozenset(axis_order)
        self.axis_names = dict(zip((*space, spec.split_axis), (*space._fields, "split"), strict=True))
        self.starts: dict[Axis, Value] = {}
        self.ends: dict[Axis, Value | None] = {}  # None if every tile is full
        self.tile_shapes: dict[Tensor, list[int]] = {}
        self.written: list[Store | Tensor] = []
        self.qk_products: set[Value] = set()  # one per loop
        self.branch_scope: Scope | None = None

    def get_outer_grid_axes(self) -> Sequence[Axis]:
        """Return the axes that the grid covers in addition to `grid_axis`, outermost first."""
        raise NotImplementedError

    def get_summed_axes(self) -> Sequence[Axis]:
        """Return the batch and head axes over which a program sums its results, outermost first."""
        return ()

    def emit_body(self) -> None:
        """Emit the computation of one grid tile."""
        raise NotImplementedError

    # Scalars, variables and memory.

    def to_index(self, expr: sympy.Expr | int) -> Value:
        return ops.index(expr, self.index_type)

    def get_variable(self, name: str, dtype: torch.dtype, axes: Iterable[Axis] = ()) -> Value:
        """Return the current value of the variable `name`."""
        return self.to_value(Variable(name, self.get_dims(axes), self.scope), dtype)

    def assign(self, name: str, value: Value, axes: Iterable[Axis] = ()) -> Value:
        self.emit_line(f"{name} = {self.broadcast_to(value, self.get_dims(axes))}")
        return self.get_variable(name, value.dtype, axes)

    def emit_dot(
        self, name: str, lhs: Value, rhs: Value, k_axis: Axis, n_axis: Axis, accumulates: bool = False
    ) -> Value:
        """Emit `name = lhs @ rhs`, contracting `k_axis`. If `accumulates`, add the product to `name`."""
        lhs, rhs = (ops.cast(side, self.attention.dtype) for side in (lhs, rhs))
        operands = self.broadcast_to(lhs, (self.row_axis, k_axis)), self.broadcast_to(rhs, (k_axis, n_axis))
        self.emit_line(f"{name} = {self.print_dot(*operands, name if accumulates else None, lhs.dtype)}")
        return self.get_variable(name, torch.float32, (self.row_axis, n_axis))

    def _get_descriptor_access(self, tensor: Tensor, indices: Sequence[sympy.Expr]) -> tuple[str, str] | None:
        """Return the descriptor's name and the tile's offsets, or None if the access cannot use a descriptor."""
        if not (self.plan.uses_descriptors and len(indices) == 4 and self.descriptors.can_describe(tensor)):
            return None
        *outer, sequence, head_dim = indices
        self.tile_shapes[tensor] = [1, 1, *self.get_shape((sequence, head_dim))]
        offsets = [*map(self.to_index, outer), self.starts[sequence], self.to_index(0)]
        operands = (self.print_operand(ops.cast(x, torch.int32)) for x in offsets)
        return self.descriptors.get_name(tensor), f"[{', '.join(operands)}]"

    def _get_indices(self, name: str) -> tuple[sympy.Expr, ...]:
        """Return the indices of the current tile in tensor `name`. A statistic has one element per query."""
        space, row = self.space, self.space.query_index
        if name in ("k", "dk", "v", "dv"):
            row = (*self.tensors["k"].broadcast_indices(space.batch), space.kv_head, space.key)
        if name in ("q", "dq", "k", "dk"):
            return *row, space.qk_head_dim
        return (*row, space.v_head_dim) if name in ("v", "dv", "out", "dout") else row

    def load_tile(self, name: str) -> Value:
        tensor, indices = self.tensors[name], self._get_indices(name)
        if access := self._get_descriptor_access(tensor, indices):
            axes = indices[-2:]
            self.emit_line(f"{name} = {access[0]}.load({access[1]}).reshape({self.get_shape(axes)})")
            return self.get_variable(name, tensor.buffer.dtype, axes)
        value = tensor.load(*indices)
        self.emit(value)
        return value

    def store_tile(self, name: str, value: Value) -> None:
        tensor, indices = self.tensors[name], (*self.split_axes, *self._get_indices(name))
        self.written.append(tensor)
        if access := self._get_descriptor_access(tensor, indices):
            tile = self.broadcast_to(ops.cast(value, tensor.buffer.dtype), indices[-2:])
            self.emit_line(f"{access[0]}.store({access[1]}, {tile}.reshape({self.tile_shapes[tensor]}))")
            return
        address = tensor.get_address(*indices)
        self.emit_store(Store(tensor.buffer, address, value, address.axes))

    def apply_mod(self, value: Value, qk_product: Value, grad_score: Value | None = None) -> Value:
        """Return `value`, an expression from a mod, with its placeholders replaced by the current tile's values."""
        self.qk_products.add(qk_product)
        tiles: dict[Value, Value] = {self.space.qk_product: qk_product, self.space.grad_score: grad_score or qk_product}
        return transform([value], replace=tiles)[value]

    def get_innermost_scope(self, variables: Iterable[Variable]) -> Scope:
        scope = super().get_innermost_scope(variables)
        return self.branch_scope if self.branch_scope and scope.depth == self.branch_scope.depth - 1 else scope

    def print_expression(self, value: Op, operands: list[str]) -> str:
        can_approximate = self.attention.on_gpu and self.attention.dtype in ops.HALF_TYPES and value.name == "tanh"
        if can_approximate and value.dtype == torch.float32 and mods.depends_on(value, *self.qk_products):
            # One instruction, whose error is at most that of eager's rounding of the scores to a half type.
            return f'tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [{operands[0]}], tl.float32, True, 1)'
        return super().print_expression(value, operands)

    # The grid.

    def bind_tile(self, axis: Axis, start: Value, block_end: Value | None = None) -> None:
        end = None if sizes.is_multiple(axis.size, self.tiles[axis]) else self.to_index(axis.size)
        if block_end:
            end = ops.minimum(block_end, self.to_index(axis.size))
        self.starts[axis], self.ends[axis] = start, end
        self.bind_axis(axis, self.axis_names[axis], self.emit(start).text, end)
        if axis is self.space.key and self.chip.is_ascend:
            self.bind(self.space.key_tile_start, self.emit(ops.cast(start, torch.int32)))

    def _count_tiles_per_block(self, axis: Axis, block: int) -> int:
        return -(-min(block, int(axis.size) if axis.size.is_Integer else block) // self.tiles[axis])

    def _crosses_blocks(self, axis: Axis, block: int | None) -> bool:
        """Return whether a tile of `axis` would cross a block boundary."""
        return block is not None and block % self.tiles[axis] != 0

    def _fills_last_block(self, axis: Axis, block: int) -> bool:
        """Return whether every step of the last block starts inside `axis`."""
        return sizes.is_multiple(axis.size, block) or bool(axis.size.is_Integer and axis.size < block)

    def count_axis_tiles(self, axis: Axis) -> sympy.Expr:
        block = self.traversal.grid_block_size
        if axis is self.grid_axis and block and self._crosses_blocks(axis, block):
            return sizes.ceil_div(axis.size, block) * self._count_tiles_per_block(axis, block)
        return sizes.ceil_div(axis.size, self.tiles[axis])

    def _bind_grid_axis(self, tile_index: Value) -> None:
        block, tile = self.traversal.grid_block_size, self.tiles[self.grid_axis]
        if block and self._crosses_blocks(self.grid_axis, block):
            count = self._count_tiles_per_block(self.grid_axis, block)
            start = ops.mul(divide(tile_index, count), block)
            offset = ops.mul(modulo(tile_index, count), tile)
            self.bind_tile(self.grid_axis, ops.add(start, offset), ops.add(start, block))
        else:
            self.bind_tile(self.grid_axis, ops.mul(tile_index, tile))

    def bind_grid_tile(self, name: str, rotates: bool = False) -> None:
        """Bind the grid's axes to the tile whose number is in the variable `name`."""
        remaining = self.get_variable(name, self.index_type) if self.launch_grid.size != 1 else self.to_index(0)
        tile_indices = {}
        for axis in (self.grid_axis, *reversed(self.get_outer_grid_axes())):
            count = self.to_index(self.count_axis_tiles(axis) or 1)
            outer = divide(remaining, count)
            tile_indices[axis] = self.to_index(0) if outer is remaining else ops.sub(remaining, ops.mul(outer, count))
            if axis is self.grid_axis and rotates:  # so that each core gets long rows and short ones
                tile_indices[axis] = ops.op("rem", ops.add(tile_indices[axis], outer), count)
            elif axis is self.space.query:  # late queries usually attend to the most keys, so they start first
                tile_indices[axis] = ops.sub(ops.sub(count, 1), tile_indices[axis])
            remaining = outer
        for axis in self.get_outer_grid_axes():
            self.bind_tile(axis, ops.mul(tile_indices[axis], self.tiles[axis]))
        self._bind_grid_axis(tile_indices[self.grid_axis])

    def emit_kernel(self) -> None:
        tile_count = sympy.prod(self.count_axis_tiles(axis) for axis in (*self.get_outer_grid_axes(), self.grid_axis))
        size = self.signature.get_size(tile_count)
        for axis in (self.space.qk_head_dim, self.space.v_head_dim):
            end = None if axis.size == self.tiles[axis] else self.to_index(axis.size)
            self.bind_axis(axis, self.axis_names[axis], None, end)
        self.emit_tiles(tile_count, size)

    def emit_tiles(self, tile_count: sympy.Expr, size: sympy.Expr) -> None:
        """Emit one program's share of `tile_count` grid tiles. `size` is that count in terms of the parameters."""
        with emit_tile_loop(self, size, sizes.get_hint(tile_count), self.plan.max_programs) as self.launch_grid:
            self.bind_grid_tile("tile", rotates=self.launch_grid.is_persistent)
            self.emit_body()

    @contextlib.contextmanager
    def emit_axis_loop(self, axis: Axis) -> Iterator[None]:
        """Emit a loop over `axis`, which is a batch or head axis."""
        if axis.size == 1:
            self.bind_tile(axis, self.to_index(0))
            yield
            return
        name, size = f"{self.axis_names[axis]}_index", self.emit(self.to_index(axis.size))
        with self.emit_block(f"for {name} in range(0, {size.text}):", sizes.get_hint(axis.size)):
            self.bind_tile(axis, self.get_variable(name, self.index_type))
            yield

    # Block lists.

    def _load_block_list(self, tensor: Tensor, slot: Value | None = None, mask: Value | None = None) -> Value:
        assert self.traversal.grid_block_size
        outer_indices = tensor.broadcast_indices(self.space.batch, self.space.head)
        address = tensor.get_address(*outer_indices, *[0] * (len(tensor.sizes) - 2), shift=slot)
        row = (divide(self.starts[self.grid_axis], self.traversal.grid_block_size), tensor.strides[2])
        address = dataclasses.replace(address, gathers=(row, *address.gathers))
        return ops.cast(Load(tensor.buffer.dtype, tensor.buffer, address, mask), self.index_type)

    @property
    def _steps_per_block(self) -> int:
        assert self.traversal.loop_block_size
        return self._count_tiles_per_block(self.loop_axis, self.traversal.loop_block_size)

    def _get_offset_in_block(self, step: Value) -> Value:
        return ops.mul(modulo(step, self._steps_per_block), self.plan.loop_tile)

    def _get_step_start(self, steps: StepRange, step: Value, mask: Value | None = None) -> Value:
        """Return the index along `loop_axis` at which `step` starts."""
        if steps.blocks is None:
            return ops.mul(step, self.plan.loop_tile)
        assert self.traversal.loop_block_size
        block = self._load_block_list(steps.blocks.indices, divide(step, self._steps_per_block), mask)
        return ops.add(ops.mul(block, self.traversal.loop_block_size), self._get_offset_in_block(step))

    def get_step_range(self, blocks: BlockList) -> StepRange:
        block_count = self._load_block_list(blocks.counts)
        return StepRange(blocks, self.to_index(0), ops.mul(block_count, self._steps_per_block))

    def _compute_bound(self, expr: sympy.Expr, start: Value, is_upper: bool) -> Value | None:
        """Return the upper or lower bound of `expr` over the score tile at `start`, or None if it is not affine."""
        offset, strides, non_affine = to_affine(expr)
        if non_affine != 0 or not all(stride.is_Integer for stride in strides.values()):
            return None
        bound = ops.index(offset)
        for axis, stride in strides.items():
            index = ops.cast(start if axis is self.loop_axis else self.starts[axis], torch.int64)
            index = ops.add(index, (self.tiles[axis] - 1) * bool((stride > 0) == is_upper))
            bound = ops.add(bound, ops.mul(index, int(stride)))
        return bound

    def _may_be_true(self, condition: Value, start: Value) -> Value:
        """Return a scalar that is false only if `condition` is false on the whole tile of scores at `start`."""
        if not isinstance(condition, Op):
            return ops.TRUE
        if condition.name in ("and", "or"):
            return ops.op(condition.name, *(self._may_be_true(arg, start) for arg in condition.args))
        operands = [mods.to_expression(arg) for arg in condition.args]
        if condition.name not in ("lt", "le", "gt", "ge") or None in operands:
            return ops.TRUE
        bound = self._compute_bound(sympy.expand(operands[0] - operands[1]), start, condition.name in ("gt", "ge"))  # type: ignore[operator]
        return ops.op(condition.name, bound, 0) if bound else ops.TRUE

    def _trim_masked_steps(self, steps: StepRange) -> StepRange:
        """Return `steps` without the provably masked tiles at either end, as at the edges of a sliding window."""
        assert self.traversal.grid_block_size
        if self._steps_per_block == 1 or self.plan.grid_tile >= self.traversal.grid_block_size:
            return steps
        has_steps = ops.gt(steps.end, 0)

        def count_masked(candidates: Iterable[Value]) -> Value:
            count, all_masked = self.to_index(0), has_steps
            for step in candidates:
                start = self._get_step_start(steps, step, has_steps)
                all_masked = ops.and_(all_masked, ops.not_(self._may_be_true(self.mods.mask, start)))
                count = ops.add(count, ops.cast(all_masked, count.dtype))
            return count

        distances = range(min(self._steps_per_block - 1, 3))
        begin = count_masked(self.to_index(i) for i in distances)
        end = ops.sub(steps.end, count_masked(ops.sub(steps.end, i + 1) for i in distances))
        return StepRange(steps.blocks, begin, ops.maximum(end, begin))

    def select_steps(self, steps: StepRange) -> StepRange:
        """Return the subrange of `steps` that this program's split covers."""
        if (split_axis := self.spec.split_axis) is None:
            return steps
        length, index = ops.sub(steps.end, steps.begin), self.starts[split_axis]
        begin, end = (divide(ops.mul(length, i), int(split_axis.size)) for i in (index, ops.add(index, 1)))
        return dataclasses.replace(steps, begin=ops.add(steps.begin, begin), end=ops.add(steps.begin, end))

    # Loops.

    @contextlib.contextmanager
    def emit_loop(self, begin: Value, end: Value, get_start: Callable[[Value, Value | None], Value]) -> Iterator[Value]:
        """Emit a loop. `get_start(step, exists)` returns a step's start index; `exists` masks its loads."""
        index_type, block = self.index_type, self.traversal.loop_block_size
        prefetches = self.plan.prefetches_block_index and block is not None
        if prefetches:  # a load whose address waits for another load would be pipelined only half as deep
            self.assign("next_start", get_start(begin, ops.lt(begin, end)))
        trip_count = count_tiles(self.tiles, [self.loop_axis]) / (2 if self.traversal.full else 1)
        with self.emit_block(f"for step in range({self.print_operand(begin)}, {self.print_operand(end)}):", trip_count):
            step = self.get_variable("step", index_type)
            start = self.get_variable("next_start", index_type) if prefetches else get_start(step, None)
            start = self.assign("start", start)
            if block and self._crosses_blocks(self.loop_axis, block):
                self.bind_tile(self.loop_axis, start, ops.mul(ops.add(divide(start, block), 1), block))
            elif block and not self._fills_last_block(self.loop_axis, block):
                self.bind_tile(self.loop_axis, start, self.to_index(self.loop_axis.size))
            else:
                self.bind_tile(self.loop_axis, start)
            if prefetches:
                self.assign("next_start", get_start(ops.add(step, 1), ops.lt(ops.add(step, 1), end)))
            yield step

    def emit_step_loop(self, steps: StepRange) -> contextlib.AbstractContextManager[Value]:
        return self.emit_loop(steps.begin, steps.end, partial(self._get_step_start, steps))

    def apply_mask(self, mask: Value, value: Value, fill: float) -> Value:
        return ops.where(ops.and_(mask, self.bounds_masks[self.loop_axis]), value, fill)

    def apply_stored_mask(self, step: Value, value: Value, fill: float) -> Value:
        """The load gives zeros outside the bounds, so they need no other mask."""
        bits = self.load_stored_mask(step)
        if fill != 0:
            return ops.where(ops.ne(bits, 0), value, fill)
        return ops.bitcast(ops.and_(ops.bitcast(value, torch.int32), ops.cast(bits, torch.int32)), value.dtype)

    def apply_first_mask(self, branches: Sequence[MaskBranch], value: Value, fill: float) -> Value:
        """Return `value` under the mask of the first branch whose scalar condition holds, if any."""
        name, axes = self.new_variable_name("masked"), (self.row_axis, self.loop_axis)
        unmasked = self.assign(name, value, axes)
        conditions = [self.print_operand(condition) for condition, _ in branches]
        for index, (_, apply_mask) in enumerate(branches):
            with self.emit_block(f"{'elif' if index else 'if'} {conditions[index]}:"):
                self.branch_scope = self.scope
                self.assign(name, apply_mask(unmasked, fill), axes)
                self.branch_scope = None
        return self.get_variable(name, value.dtype, axes)

    def _apply_mask_if(self, is_partial: Value, value: Value, fill: float) -> Value:
        in_bounds = self.apply_mask(ops.TRUE, value, fill)
        return self.apply_first_mask([(is_partial, partial(ops.where, self.mods.mask))], in_bounds, fill)

    def get_merged_start(self, masked: StepRange, full: StepRange | None, step: Value, exists: Value | None) -> Value:
        """Return the start index of `step`, in a loop over the partial blocks and then the full ones."""
        if full is None:
            return self._get_step_start(masked, step, exists)
        is_partial = ops.lt(step, masked.end)
        is_full = ops.and_(ops.not_(is_partial), exists or ops.TRUE)
        partial_start = self._get_step_start(masked, step, is_partial)
        return ops.where(is_partial, partial_start, self._get_step_start(full, ops.sub(step, masked.end), is_full))

    def load_stored_mask(self, step: Value) -> Load:
        """Return the load of the mask-out buffer's tile for `step`."""
        assert (tensor := self.spec.stored_mask)
        outer_indices = tensor.broadcast_indices(self.space.batch, self.space.head)
        slot_start = ops.mul(divide(step, self._steps_per_block), self.to_index(tensor.strides[2]))
        shift = ops.sub(ops.add(slot_start, self._get_offset_in_block(step)), self.starts[self.loop_axis])
        return tensor.load(*outer_indices, 0, self.grid_axis, self.loop_axis, shift=shift)

    def split_at_slots(self, steps: StepRange) -> tuple[StepRange, StepRange | None]:
        """Return the steps whose masks are stored, and those beyond the mask-out buffer's slots, if any."""
        assert self.spec.stored_mask and steps.blocks
        slot_count = self.spec.stored_mask.sizes[2]
        if sizes.is_statically_true(steps.blocks.indices.sizes[-1] <= slot_count):
            return steps, None
        limit = self.to_index(slot_count * self._steps_per_block)
        stored = dataclasses.replace(steps, end=ops.minimum(steps.end, limit))
        return stored, dataclasses.replace(steps, begin=ops.maximum(steps.begin, limit))

    def get_step_ranges(self) -> tuple[StepRange, StepRange | None]:
        """Return the current grid tile's steps that need `mask_mod`, and those over full blocks."""
        if self.traversal.partial is None:
            return StepRange(None, self.to_index(0), self.to_index(self.count_axis_tiles(self.loop_axis))), None
        masked, full = self._trim_masked_steps(self.get_step_range(self.traversal.partial)), self.traversal.full
        return masked, full and self.get_step_range(full)

    def emit_block_loop(self, emit_step: Callable[[ApplyMask], None]) -> None:
        """Emit the loops over the listed tiles of `loop_axis`. `emit_step` emits the body of each loop."""
        masked: StepRange | None
        (masked, full), mask = self.get_step_ranges(), self.mods.mask
        if self.plan.merges_loops and full:
            merged = self.select_steps(merge_steps(masked, full))
            with self.emit_loop(merged.begin, merged.end, partial(self.get_merged_start, masked, full)) as index:
                emit_step(partial(self._apply_mask_if, ops.lt(index, masked.end)))
            return
        masked = self.select_steps(masked)
        if self.spec.stored_mask:
            stored, masked = self.split_at_slots(masked)
            with self.emit_step_loop(stored) as index:
                emit_step(partial(self.apply_stored_mask, index))
        for steps, condition in ((masked, mask), (full and self.select_steps(full), ops.TRUE)):
            if steps:
                with self.emit_step_loop(steps):
                    emit_step(partial(self.apply_mask, condition))

    # The module.

    def create_source(self) -> TritonSource:
        """Return the module. Every candidate must be emitted first, because they share their parameters."""
        roles = {self.loop_axis: "reduce", self.space.qk_head_dim: "dot", self.space.v_head_dim: "dot"}
        return build_source(
            self,
            self.launch_grid,
            {axis: AxisLabel(self.axis_names[axis], roles.get(axis, "parallel")) for axis in self.axis_order},
            self.plan.reason,
            values=walk([self.mods.mask, self.mods.score.value]),
            mutated=[store.buffer for store in self.written if isinstance(store, Store)],
            options=self.plan.options,
            metadata={"uses_cube": self.role != "mask"},
            summary=[self.summary],
            extra_parameter_types=self.descriptors.get_parameter_types(self.tile_shapes),
        )
