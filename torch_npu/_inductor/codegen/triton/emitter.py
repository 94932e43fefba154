"""Emits a planned kernel: its loops, and the accumulators and stores inside them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence

import sympy
import torch

from ...runtime.source import TritonSource
from ...target.chips import Chip
from ..ir import ops, sizes
from ..ir.analysis import analyze
from ..ir.axes import get_grouped_axes
from ..ir.nodes import (
    Axes,
    Axis,
    AxisOp,
    Const,
    Dot,
    Kernel,
    Load,
    Op,
    Param,
    Reduce,
    Scan,
    Store,
    Value,
    transform,
    walk,
)
from ..ir.reductions import MONOIDS, State, TileReducer, get_combine_function, get_simple_kind
from ..planning.interleaving import InterleavedAccesses, find_interleaved_accesses
from ..planning.plan import Plan, count_tiles, fits_in_one_tile
from .ascend_idioms import print_copy, print_interleaving
from .dialects import Dims
from .grid import Grid, bind_grid_axes, count_axis_tiles, emit_tile_loop, print_next_tile
from .groups import emit_grouped_tile_loop
from .loops import LoopEmitter
from .module import AxisLabel, build_source
from .printer import TileReduction, Variable
from .scan import Carry, emit_scan_with_carry, emit_tile_scan, extract_lane
from .signature import Signature, get_triton_type

type LoopRoot = AxisOp | Store  # what a loop is emitted for

_NAME_PREFIXES = {"dot": "k", "scan": "s", "reduce": "r", "split": "p", "parallel": "x"}


def _get_first_item(op: AxisOp) -> AxisOp:
    """All items of a reduction or a scan share the accumulators, which are keyed by the first."""
    return op.items()[0] if isinstance(op, Reduce | Scan) else op


def _get_prefix_scan(scan: Scan) -> Scan:
    return dataclasses.replace(scan, is_total=False).items()[0]


def _get_stored_product(store: Store) -> Dot | None:
    """Return the dot that `store` writes, if only operations that the compiler may cancel lie between them."""
    value = store.value
    while ops.is_op(value, "cast", "neg", "add", "sub", "mul", "div"):
        if len(operands := [x for x in value.inputs if not isinstance(x, Const)]) != 1:
            break
        (value,) = operands
    return value if isinstance(value, Dot) else None


class Emitter(LoopEmitter):
    def __init__(self, kernel: Kernel, plan: Plan, chip: Chip, signature: Signature) -> None:
        super().__init__(plan, chip, signature)
        assert all(axis.split_index is None for axis in plan.grid_axes), "a split axis must be a loop axis"
        self.kernel, self.analysis = kernel, analyze(kernel)
        self.reshapes_reductions, self.double_buffers_stores = plan.reshapes_reductions, plan.prefetches
        self.zero_padded_axes, self.thread_run_lengths = self.analysis.contracted_axes, plan.thread_run_lengths
        roles = list(map(self._get_role, plan.axis_order))
        self.labels = {
            axis: AxisLabel(f"{_NAME_PREFIXES[role]}{roles[:i].count(role)}", role)
            for i, (axis, role) in enumerate(zip(plan.axis_order, roles))
        }
        self.names = {axis: label.name for axis, label in self.labels.items()}
        self.accumulators: dict[AxisOp, tuple[Variable, ...]] = {}  # of the enclosing loops; for a scan, its carry
        is_vectorized = self.get_dims(plan.axis_order[-1:])
        self.interleaved = find_interleaved_accesses(kernel, plan.axis_order, chip) if is_vectorized else None
        if pairs := self.interleaved:
            self.add_dims(len(self.axis_order), pairs.combined_axis, tiles=[2 * self.tiles[pairs.axis]])
        for axis in plan.axis_order:  # so that every plan has the same scalar parameters
            self.print_size(axis.size)
            self.print_size(axis.split_size if axis.split_size is not None else axis.size)

    def _get_role(self, axis: Axis) -> str:
        if axis in self.analysis.contracted_axes:
            return "dot"
        if any(axis in op.over for op in self.analysis.axis_ops if isinstance(op, Scan)):
            return "scan"
        if axis in self.analysis.serial_axes:
            return "reduce"
        return "split" if any(other.split_index is axis for other in self.axis_order) else "parallel"

    def emit_source(self) -> TritonSource:
        plan = self.plan
        if (axis := plan.speculative_axis) is None:
            grid = self._emit_program()
        else:
            size, tile = self.print_size(axis.size), self.tiles[axis]
            self.plan = dataclasses.replace(plan, loop_axes=tuple(x for x in plan.loop_axes if x is not axis))
            with self.emit_block(f"if {size} <= {tile}:"):
                grid = self._emit_program()
            self.plan = dataclasses.replace(plan, prefetches=False)
            with self.emit_block(f"if {size} > {tile}:", trip_count=0):
                self._emit_program()
        return build_source(
            self,
            grid,
            self.labels,
            plan.description,
            values=self.kernel.values,
            mutated=self.kernel.mutated_buffers,
            options=plan.compile_options,
            metadata={
                "planned_ub_bytes": plan.footprint_bytes,
                "uses_cube": bool(self.kernel.dots),
                "estimated_us": plan.estimated_seconds and 1e6 * plan.estimated_seconds,
            },
        )

    def _emit_program(self) -> Grid:
        plan, roots = self.plan, list[LoopRoot](self.kernel.stores)
        self.pending_loop_axes = list(plan.loop_axes)
        grouped_axes = get_grouped_axes(self.kernel)
        tiled_axes = [x for x in plan.grid_axes if x in grouped_axes or not fits_in_one_tile(x, self.tiles[x])]
        for axis in plan.axis_order:
            if axis not in tiled_axes and axis not in plan.loop_axes:
                self.bind_axis(axis, self.names[axis], None, self.get_axis_end(axis))
        if grouped_axes:
            with emit_grouped_tile_loop(self, self.kernel.group_indices[0], tiled_axes) as grid:
                self._schedule_loops(roots)
            return grid
        tile_count = sympy.prod((count_axis_tiles(self, axis) for axis in tiled_axes), sympy.S.One)
        keywords = f", num_stages={plan.num_stages}" if plan.num_stages and not plan.loop_axes else ""
        keywords += ", flatten=True" * plan.flattens_loops

        def bind_tile(suffix: str, tile_index: str) -> None:
            self.emit_line(f"tile{suffix} = {tile_index}")
            names = {axis: name + suffix for axis, name in self.names.items()}
            bind_grid_axes(self, plan, tiled_axes, names, f"tile{suffix}")

        is_persistent = plan.max_programs and not (tile_count.is_Integer and tile_count <= plan.max_programs)
        loads = self._find_prefetched_loads(roots, tiled_axes) if is_persistent and not plan.loop_axes else []
        first_tile = f"tl.program_id(0).to({get_triton_type(self.index_type)})"
        tiles = self.emit_first_prefetch(loads, lambda: bind_tile("_first", first_tile))
        with emit_tile_loop(self, tile_count, count_tiles(self.tiles, tiled_axes), plan.max_programs, keywords) as grid:
            next_tile = print_next_tile(tile_count, plan.max_programs)
            self.loop_variable = "tile" if grid.is_persistent else "tl.program_id(0)"
            self.prepare_prefetches(loads, tiles, lambda: bind_tile("_next", next_tile))
            bind_grid_axes(self, plan, tiled_axes, self.names)
            self._schedule_loops(roots)
        return grid

    def _find_prefetched_loads(self, roots: Sequence[LoopRoot], axes: Sequence[Axis]) -> list[Load]:
        """Return the loads to prefetch in an innermost loop over `axes`."""
        if not self.plan.prefetches:
            return []
        loads = (value for value in self._find_unemitted_inputs(roots) if isinstance(value, Load))
        return [
            load
            for load in loads
            if not load.axes.isdisjoint(axes) and self.get_dims(load.axes) and load in self.analysis.prefetchable_loads
            if not (self.interleaved and load in self.interleaved)
        ]

    # Interleaved accesses.

    def bind_axis(self, axis: Axis, name: str, start: str | None, end: Value | None) -> None:
        super().bind_axis(axis, name, start, end)
        if self.interleaved and axis is self.interleaved.axis:
            combined_end = end and Op(end.dtype, "add", (end, end))
            super().bind_axis(
                self.interleaved.combined_axis, f"{name}_combined", start and f"2 * ({start})", combined_end
            )

    def _emit_interleaved_load(self, pairs: InterleavedAccesses, even: Load) -> None:
        combined, dims = self.emit(pairs.combine(even)), self.get_dims(even.axes)
        names = self.new_variable_name(), self.new_variable_name()
        is_bool = even.dtype == torch.bool  # the Ascend compiler does not split masks
        matrix = f"tl.reshape({combined.text}{'.to(tl.int32)' * is_bool}, {[*self.get_shape(dims), 2]})"
        self.emit_line(f"{', '.join(names)} = tl.split({matrix})", combined.scope)
        for load, name in zip((even, pairs.loads[even]), names, strict=True):
            variable = Variable(name, dims, combined.scope)
            self.bind(load, self.emit_hoisted(f"{name} != 0", [variable], dims) if is_bool else variable)

    def _emit_interleaved_store(self, pairs: InterleavedAccesses, even: Store) -> None:
        combined, dtype = pairs.combine(even), ops.get_compute_type(even.buffer.dtype)
        dtype = torch.int32 if dtype.itemsize < 4 else dtype
        stores, dims = (even, pairs.stores[even]), self.get_dims(combined.axes)
        tiles = [self.broadcast_to(ops.cast(store.value, dtype), self.get_dims(even.axes)) for store in stores]
        if self.chip.supports_interleaving or dtype == torch.int64:  # the selection of int64 would be wrong
            text = f"tl.reshape(tl.join({', '.join(tiles)}), {self.get_shape(dims)})"
        else:
            text = print_interleaving(tiles[0], tiles[1], self.get_shape(dims))
        joined = self.emit_assignment(text, dims)
        self.emit_store(dataclasses.replace(combined, value=self.to_value(joined, dtype)))

    # Loop scheduling. All roots whose prerequisites are available share one loop.

    def _accumulates_in_loop(self, value: Value) -> bool:
        is_prefix_scan = isinstance(value, Scan) and not value.is_total
        return isinstance(value, AxisOp) and not is_prefix_scan and not value.over.isdisjoint(self.plan.loop_axes)

    def _get_next_loop_axis(self, root: LoopRoot) -> Axis | None:
        axes = root.axes if isinstance(root, Store) else root.axes | root.over
        return next((axis for axis in self.pending_loop_axes if axis in axes), None)

    def _find_unemitted_inputs(self, roots: Sequence[LoopRoot]) -> Iterator[Value]:
        values = walk((value for root in roots for value in root.inputs), stop=self.variables.__contains__)
        return (value for value in values if value not in self.variables)

    def _find_prerequisites(self, roots: Sequence[LoopRoot]) -> list[LoopRoot]:
        """Return the accumulations that `roots` depend on, and whose results belong to the current scope."""
        values = filter(self._accumulates_in_loop, self._find_unemitted_inputs(roots))
        local = (x for x in values if isinstance(x, AxisOp) and x.axes.isdisjoint(self.pending_loop_axes))
        return list(dict.fromkeys(map(_get_first_item, local)))

    def _schedule_loops(self, roots: list[LoopRoot]) -> None:
        while roots:
            prerequisites = self._find_prerequisites(roots)
            ready = [root for root in prerequisites + roots if not self._find_prerequisites([root])]
            if batch := [root for root in ready if self._get_next_loop_axis(root) is None]:
                if self.plan.hoists_loads:
                    self._hoist_loads(batch)
                for root in batch:
                    self._emit_update(root)
            else:
                axis = self._get_next_loop_axis(ready[0])
                assert axis is not None
                batch = [root for root in ready if self._get_next_loop_axis(root) is axis]
                self._emit_loop(axis, batch, [x for x in batch if x in prerequisites and isinstance(x, AxisOp)])
            roots = [root for root in roots if root not in batch]

    def _hoist_loads(self, roots: list[LoopRoot]) -> None:
        """Triton moves no load above a store or a reduction, so their latencies would add up."""
        for load in [value for value in self._find_unemitted_inputs(roots) if isinstance(value, Load)]:
            if not any(isinstance(value, AxisOp) for value in walk([load])):
                self.emit(load)

    def _emit_loop(self, axis: Axis, roots: list[LoopRoot], accumulations: list[AxisOp]) -> None:
        """`accumulations` are the roots that start and end with this loop."""
        scans = [
            x for x in (*self._find_unemitted_inputs(roots), *accumulations) if isinstance(x, Scan) and axis in x.along
        ]
        carried_scans = [scan for scan in dict.fromkeys(map(_get_prefix_scan, scans)) if scan not in self.accumulators]
        for op in (*carried_scans, *(op for op in accumulations if not isinstance(op, Scan))):
            self.accumulators[op] = tuple(
                self.emit_assignment(text, dims, name=self.new_variable_name("acc"))
                for text, dims in self._print_initial_state(op)
            )
        is_outermost = len(self.pending_loop_axes) == len(self.plan.loop_axes)
        if self.plan.uses_eviction_policy and axis in self.analysis.reduction_axes and is_outermost:
            is_last_pass = any(isinstance(root, Store) for root in roots)
            self.load_keywords = f', eviction_policy="evict_{"first" if is_last_pass else "last"}"'
        position = self.pending_loop_axes.index(axis)
        del self.pending_loop_axes[position]
        is_innermost = self.analysis.related_axes[axis].isdisjoint(self.pending_loop_axes)
        prefetched = self._find_prefetched_loads(roots, [axis]) if is_innermost else []
        peels_tail = is_innermost and self.plan.peels_tail and any(isinstance(root, Reduce) for root in roots)
        for _ in self.emit_loop_bodies(axis, prefetched, peels_tail):
            self._schedule_loops(roots)
        self.pending_loop_axes.insert(position, axis)
        if is_outermost:
            self.load_keywords = ""
        for op in accumulations:
            self._finalize_accumulator(op)
        for scan in carried_scans:
            del self.accumulators[scan]

    # Accumulators: their initial values, their updates and their results.

    def _accumulates_per_lane(self, op: Reduce) -> bool:
        is_per_column = op.over <= self.analysis.cross_row_axes and not op.axes.isdisjoint(self.analysis.reduction_axes)
        return self.plan.accumulates_per_lane and (self.plan.accumulates_columns_per_lane or not is_per_column)

    def _print_initial_state(self, op: AxisOp) -> list[tuple[str, Dims]]:
        dims = self.get_dims(op.axes)
        if isinstance(op, Dot):
            return [(self.broadcast_to(ops.const(0, op.dtype), dims), dims)]
        if isinstance(op, Scan):
            dims, kind = self.get_dims(op.axes - op.over), get_simple_kind(op.combine)
            empty = MONOIDS[kind].identity(op.args) if kind else tuple(ops.const(0, x.dtype) for x in op.args)
            texts = [self.broadcast_to(item, dims) for item in op.prefix or empty]
            # A slice would give the carry a run-time stride, and so every tile of the loop padded elements.
            copies = op.prefix and dims and kind == "prod" and self.chip.supports_slices
            return [(print_copy(text) if copies else text, dims) for text in texts]
        assert isinstance(op, Reduce)
        shapes = [self.get_dims(op.axes | op.over) if self._accumulates_per_lane(op) else dims] * len(op.args)
        if op.kind == "welford" and isinstance(op.args[2], Const):  # the counts differ only along partial tiles
            looped = op.over.intersection(self.plan.loop_axes)
            partial_axes = [a for a in looped if self.get_axis_end(a) or a.split_index or self.plan.alignment_peel]
            shapes[2] = self.get_dims(partial_axes) if self._accumulates_per_lane(op) else ()
        identity = MONOIDS[op.kind].identity(op.args)
        return [(self._print_filled_tile(item, shape), shape) for item, shape in zip(identity, shapes, strict=True)]

    def _print_filled_tile(self, item: Const, dims: Dims) -> str:
        """The Ascend compiler keeps a tile of constants in UB for the whole kernel, so hide the constant from it."""
        if not (
            self.dialect.hoists_constant_tiles
            and item.dtype == torch.float32
            and math.prod(self.get_shape(dims)) >= 1024
        ):
            return self.broadcast_to(item, dims)
        scalar = f"tl.where({self.loop_variable} < 0, 2.0, {self.print_operand(item)})"
        return f"tl.full({self.get_shape(dims)}, {scalar}, tl.float32)"

    def _read_accumulators(self, op: Reduce | Scan) -> State:
        current = (dataclasses.replace(variable, scope=self.scope) for variable in self.accumulators[op])
        return tuple(self.to_value(variable, arg.dtype) for variable, arg in zip(current, op.args, strict=True))

    def _write_accumulators(self, op: AxisOp, state: State) -> None:
        variables = self.accumulators[op]
        texts = [self.broadcast_to(item, variable.dims) for item, variable in zip(state, variables, strict=True)]
        self.emit_line(f"{', '.join(variable.text for variable in variables)} = {', '.join(texts)}")

    def _copy_repeated_product(self, store: Store) -> Store:
        """The cube stores an unchanged product itself, and the Ascend compiler fails if it has two such stores."""
        product = _get_stored_product(store)
        if not (self.chip.is_ascend and product):
            return store
        if store is next(x for x in self.kernel.stores if _get_stored_product(x) is product):
            return store
        tile = self.emit(product)
        copy = self.to_value(self.emit_assignment(print_copy(tile.text), tile.dims), product.dtype)
        return dataclasses.replace(store, value=transform([store.value], replace={product: copy})[store.value])

    def _emit_update(self, root: LoopRoot) -> None:
        """Emit what `root` does for the current tile."""
        match root:
            case Store():
                for load in self.kernel.loads:  # a later store may need the value that this one overwrites
                    if load.buffer == root.buffer and load.address == root.address:
                        self.emit(load)
                if not (self.interleaved and root in self.interleaved):
                    self.emit_store(self._copy_repeated_product(root))
                elif root in self.interleaved.stores:
                    self._emit_interleaved_store(self.interleaved, root)
            case Dot():
                (accumulator,) = self.accumulators[root]
                self.emit_line(f"{accumulator.text} = {self._print_tile_dot(root, accumulator.text)}")
            case Scan():
                self.emit(_get_prefix_scan(root))
            case Reduce():
                monoid, old = MONOIDS[root.kind], self._read_accumulators(root)
                if self._accumulates_per_lane(root):
                    # Lanes that are out of bounds in every iteration are masked once, after the loop.
                    mask = self.get_bounds_mask(root.over.intersection(self.plan.loop_axes))
                    if self.dialect.masks_operands:
                        masked = (ops.where(mask, x, identity) for x, identity in zip(root.args, monoid.identity(old)))
                        new = monoid.combine(old, tuple(masked))
                    else:
                        new = tuple(ops.where(mask, a, b) for a, b in zip(monoid.combine(old, root.args), old))
                elif monoid.accumulate_tile:
                    new = monoid.accumulate_tile(
                        old, root.args, self._create_reducer(root, self.get_bounds_mask(root.over))
                    )
                else:
                    new = monoid.combine(old, self._reduce_tile(root, root.args, self.get_bounds_mask(root.over)))
                self._write_accumulators(root, new)

    def _finalize_accumulator(self, op: AxisOp) -> None:
        if not isinstance(op, Reduce | Scan):
            self.bind(op, *self.accumulators.pop(op))
            return
        state = self._read_accumulators(_get_prefix_scan(op) if isinstance(op, Scan) else op)
        if isinstance(op, Reduce):
            if self._accumulates_per_lane(op):
                state = self._reduce_tile(op, state, self.get_bounds_mask(op.over.difference(self.plan.loop_axes)))
            del self.accumulators[op]
        for item, result in zip(op.items(), state, strict=True):
            if item in self.kernel.values:
                variable = self.emit(result)
                is_stored_directly = isinstance(result, Param) and any(x.value is item for x in self.kernel.stores)
                if (
                    self.dialect.has_slow_loop_results
                    and is_stored_directly
                    and variable.dims
                    and item.dtype.itemsize == 4
                ):
                    variable = self.emit_assignment(print_copy(variable.text), variable.dims)
                self.bind(item, variable)

    # Reductions, dots and scans of one tile.

    def _create_reducer(self, op: Reduce, mask: Value) -> TileReducer:
        def reduce_simple(kind: str, value: Value) -> Value:
            if kind == "sum" and isinstance(value, Const) and op.over.isdisjoint(self.plan.loop_axes):
                return ops.mul(ops.cast(ops.index(sympy.prod(axis.size for axis in op.over)), value.dtype), value)
            return self._reduce_lanes(kind, ops.where(mask, value, MONOIDS[kind].identity((value,))[0]), op.over)

        return reduce_simple

    def _reduce_tile(self, op: Reduce, state: State, mask: Value) -> State:
        if not self.get_dims(op.over) and op.kind != "softmax":
            return state
        return MONOIDS[op.kind].reduce_tile(state, self._create_reducer(op, mask))

    def _reduce_lanes(self, kind: str, value: Value, over: Axes) -> Value:
        if kind not in ("prod", "xor") or self.chip.supports_product_reduction:
            return TileReduction(value.dtype, kind, value, over) if self.get_dims(over) else value
        for axis in self.get_dims(over):  # the last element of a scan
            dims = self.get_dims([*self.emit(value).dims, axis])
            prefixes = emit_tile_scan(self, get_combine_function(kind, value.dtype), (value,), axis, dims)
            (value,) = extract_lane(self, prefixes, axis)
        return value

    def _print_tile_dot(self, dot: Dot, accumulator: str | None) -> str:
        contracted = self.get_dims(dot.over)

        def print_operand(operand: Value, before: Dims, after: Dims) -> str:
            if not (isinstance(operand, Load) and dot.over <= operand.axes):  # a load is already zero-padded
                is_rounded = ops.is_op(operand, "cast") and operand.inputs[0].dtype == torch.float32
                unrounded = operand.inputs[0] if is_rounded else operand
                operand = ops.cast(ops.where(self.get_bounds_mask(dot.over), unrounded, 0), operand.dtype)
            tile = self.broadcast_to(operand, (*before, *contracted, *after))
            shape = [*self.get_shape(before), math.prod(self.get_shape(contracted)), *self.get_shape(after)]
            return tile if len(contracted) == 1 else f"tl.reshape({tile}, {shape})"

        rows, columns = (self.get_dims(operand.axes - dot.over) for operand in dot.inputs)
        text = self.print_dot(
            print_operand(dot.lhs, rows, ()), print_operand(dot.rhs, (), columns), accumulator, dot.lhs.dtype
        )
        return text if dot.dtype.is_floating_point else f"{text.removesuffix(')')}, out_dtype=tl.int32)"

    def _emit_scan(self, scan: Scan) -> State:
        carry = None
        if scan in self.accumulators:
            looped = [axis for axis in scan.along if axis in self.plan.loop_axes]
            is_first = (ops.eq(self.tile_starts[a], 0 if scan.prefix else self.get_loop_start(a)) for a in looped)
            is_absent = ops.FALSE if get_simple_kind(scan.combine) else ops.all_of(is_first)
            carry = Carry(self._read_accumulators(scan), is_absent)
        axis, dims, last_lane = scan.along[-1], self.get_dims(scan.axes), self._get_last_lane(scan)
        prefixes, next_carry = emit_scan_with_carry(self, scan.combine, scan.args, axis, dims, carry, last_lane)
        if carry:
            self._write_accumulators(scan, next_carry)
        return prefixes

    def _get_last_lane(self, scan: Scan) -> Value | None:
        """Return the last valid lane of a partial tile, if an outer axis or a later split uses its carry."""
        *outer_axes, axis = scan.along
        has_partial_splits = axis.split_size is not None and not sizes.is_multiple(axis.split_size, self.tiles[axis])
        if not (outer_axes or has_partial_splits):
            return None
        remaining = ops.sub(self.get_loop_stop(axis), self.tile_starts[axis] if axis in self.plan.loop_axes else 0)
        return ops.cast(ops.sub(ops.minimum(remaining, self.tiles[axis]), 1), torch.int32)

    def emits_own_inputs(self, value: Value) -> bool:
        return super().emits_own_inputs(value) or isinstance(value, AxisOp)

    def emit_definition(self, value: Value) -> Variable:
        match value:
            case Load() if (pairs := self.interleaved) and value in pairs:
                self._emit_interleaved_load(pairs, next(pair[0] for pair in pairs.loads.items() if value in pair))
                return self.variables[value]
            case Dot():
                return self.emit_assignment(self._print_tile_dot(value, None), self.get_dims(value.axes))
            case Reduce():
                assert not self._accumulates_in_loop(value), "a looped reduction was used before its loop"
                return self.emit(self._reduce_tile(value, value.args, self.get_bounds_mask(value.over))[value.item])
            case Scan():
                for item, result in zip(value.items(), self._emit_scan(_get_prefix_scan(value)), strict=True):
                    self.bind(item, self.emit(result))
                return self.variables[value]
        return super().emit_definition(value)
