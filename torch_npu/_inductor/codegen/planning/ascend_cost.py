"""Estimates the cycles of a kernel without dots on Ascend, for any tiles. The planner searches for their minimum.

A core runs three pipes concurrently: loads, vector instructions and stores. The estimate is the time of the slowest
pipe plus the time in which loads overlap nothing, or the time of the shared memory system if that is longer.
test/golden/test_golden_instructions.py compares it with the simulator.
"""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch

from ...target.chips import AscendChip
from ..ir import ops, sizes
from ..ir.analysis import (
    analyze,
    count_evaluations,
    get_access_bytes,
    get_memory_order,
    get_reversed_axis,
)
from ..ir.nodes import (
    NO_AXES,
    Axes,
    Axis,
    Const,
    Index,
    Kernel,
    Load,
    Op,
    Param,
    Reduce,
    Scan,
    Store,
    Value,
    WordBuffer,
    walk,
)
from ..ir.reductions import MONOIDS
from . import vector_costs
from .interleaving import find_interleaved_accesses
from .plan import Tiles, get_extent
from .vector_costs import BINARY, FREE, LANE_COUNT, SCALAR_ELEMENT_CYCLES, STALL_CYCLES, UNARY, OperationCost

CYCLES_PER_SECOND = 1.8e9
LOAD_LATENCY = 400
COPY_BYTES_PER_CYCLE = 56  # of one core
MIN_BURST_CYCLES, MIN_COPY_CYCLES = 8, 30
EXTRACTION_CYCLES = 14  # for one element of a strided copy
ROW_SELECTION_CYCLES = 80  # for a comparison and a selection in one row of an unaligned tile
PROGRAM_START_CYCLES = 72  # programs start one after another
SCALAR_ACCESS_CYCLES = 150  # for one element of global memory
SCALAR_FUNCTION_CYCLES = 100  # for a function of a scalar, which goes through the vector unit
# What each burst costs the shared memory system in addition to its length, and more if it ends inside a line.
BURST_OVERHEAD_BYTES, MISALIGNMENT_OVERHEAD_BYTES = 12, 48
MAX_L2_UTILIZATION = 0.75
# The fraction of the faster of memory and the cores that is added, so that a plan with more slack is preferred.
SLACK_WEIGHT = 0.1
MIN_PEELED_TRIP_COUNT = 3
PREFETCH_SLOWDOWN = 1.04  # with single buffers, more instructions wait for a buffer that is reused

_SCALAR_UNIT_OPERATIONS = {"add", "sub", "mul", "div", "neg", "where", "cast", "bitcast", "checked", *ops.COMPARISONS}


class Schedule(NamedTuple):
    """Everything about a plan's loops that does not depend on the order of its axes."""

    tiles: Tiles
    loop_axes: tuple[Axis, ...]  # outermost first
    trip_counts: Mapping[Axis, int]  # of `loop_axes`
    program_count: int  # before they are distributed over the cores


class Buffering(NamedTuple):
    prefetches: bool
    accumulates_per_lane: bool


class _Shape(NamedTuple):
    """The tile of the values with one set of axes."""

    dims: tuple[Axis, ...]
    element_count: int  # with padded rows
    execution_count: float  # on the slowest core


class _Copy(NamedTuple):
    """The properties of one or more accesses that do not depend on the tiles."""

    axes: Axes
    order: tuple[Axis, ...]  # by stride, smallest first
    strides: tuple[int, ...]
    gather_axes: Axes
    itemsize: int
    is_load: bool
    is_prefetchable: bool
    is_interleaved: bool
    is_reversed: bool  # on the chip


def _get_tile_cost(value: Op, chip: AscendChip) -> OperationCost:
    cost = vector_costs.get_operation_cost(value, chip)
    return UNARY if cost == BINARY and not all(arg.axes for arg in value.args) else cost


def _get_range_limit(value: Op) -> Value | None:
    """If `value` compares a position with a limit, or selects by such a comparison, return the limit."""
    condition = value.args[0] if value.name == "where" else value
    if not ops.is_op(condition, *ops.COMPARISONS):
        return None
    position, limit = condition.inputs
    is_position = isinstance(position, Index) and isinstance(position.expr, Axis)
    return limit if is_position and position.axes.isdisjoint(limit.axes) else None


class _Workload:
    """A kernel's operations and accesses, summed over those with equal axes."""

    def __init__(self, kernel: Kernel, axis_order: tuple[Axis, ...], chip: AscendChip, counts: Counter[Value]) -> None:
        self.chip, self.prefetchable_loads = chip, analyze(kernel).prefetchable_loads
        # By the axes of the result, and of the operand with the fewest.
        self.operations: dict[tuple[Axes, Axes], OperationCost] = defaultdict(lambda: FREE)
        self.scalar_functions: Counter[Axes] = Counter()
        # The comparisons of a position with a limit, and the selections on them, by their axes and the limit's.
        self.range_operations: dict[tuple[Axes, Axes], OperationCost] = defaultdict(lambda: FREE)
        for value in kernel.values:
            if isinstance(value, Op) and (limit := _get_range_limit(value)):
                key = value.axes, limit.axes
                self.range_operations[key] = self.range_operations[key].add(_get_tile_cost(value, chip), counts[value])
            elif isinstance(value, Op) and value.axes:
                operand_axes = min((arg.axes for arg in value.args if arg.axes), key=len)
                cost = _get_tile_cost(value, chip)
                self.operations[value.axes, operand_axes] = self.operations[value.axes, operand_axes].add(
                    cost, counts[value]
                )
                is_function = value.name not in _SCALAR_UNIT_OPERATIONS and value.dtype.is_floating_point
                self.scalar_functions[value.axes] += counts[value] * is_function
            elif isinstance(value, Index) and value.axes:
                key = value.axes, value.axes
                self.operations[key] = self.operations[key].add(UNARY, len(value.axes) * counts[value])
        interleaved = find_interleaved_accesses(kernel, axis_order, chip) or ()
        self.copies: Counter[_Copy] = Counter()
        for access in kernel.accesses:
            self.copies[self._describe(access, access in interleaved)] += (
                counts[access] if isinstance(access, Load) else 1
            )

    def _describe(self, access: Load | Store, is_interleaved: bool) -> _Copy:
        order, is_load = get_memory_order(access), isinstance(access, Load)
        reversed_axis = get_reversed_axis(access, self.chip)
        return _Copy(
            access.axes,
            tuple(order),
            tuple(
                1 if axis is reversed_axis else sizes.get_hint(access.address.affine.strides[axis]) for axis in order
            ),
            frozenset(axis for index, _ in access.address.gathers for axis in index.axes),
            access.buffer.dtype.itemsize,
            is_load,
            access in self.prefetchable_loads and not is_interleaved,
            is_interleaved,
            reversed_axis is not None,
        )


class TileCostModel:
    def __init__(self, kernel: Kernel, axis_order: tuple[Axis, ...], chip: AscendChip) -> None:
        self.kernel, self.axis_order, self.chip, self.analysis = kernel, axis_order, chip, analyze(kernel)
        self.extents = {axis: get_extent(axis) for axis in axis_order}
        self.persistent = self.looped = _Workload(kernel, axis_order, chip, Counter(kernel.values))
        if self.analysis.pass_count > 1:
            self.looped = _Workload(kernel, axis_order, chip, count_evaluations(kernel))
        self.axis_ops = list(dict.fromkeys(op.items()[0] for op in self.analysis.axis_ops))
        self.combination_costs = {op: self._get_combination_cost(op) for op in self.axis_ops}
        self.split_factor = math.prod(self.extents[axis.split_index] for axis in axis_order if axis.split_index)
        # Two operands are in different banks if their distance is an odd multiple of 256 bytes. The compiler allocates
        # buffers end to end, so that is likely if the buffers of the narrowest type have such a size.
        self.bank_elements = LANE_COUNT * (2 if any(x.buffer.dtype.itemsize == 2 for x in kernel.accesses) else 1)
        # If their pointers may alias, a load waits for the preceding store. A cast pointer may alias any other.
        self.has_aliases = bool(kernel.mutated_buffers) or any(type(x.buffer) is WordBuffer for x in kernel.accesses)
        self.memory_bytes_per_cycle = chip.memory_bandwidth / CYCLES_PER_SECOND
        self.total_bytes = sum(get_access_bytes(access) for access in kernel.accesses)
        self.ordered_axes: dict[Axes, tuple[Axis, ...]] = {}

    def _get_combination_cost(self, op: Reduce | Scan) -> OperationCost:
        if isinstance(op, Scan):
            return vector_costs.get_total_cost(op.combine.results, self.chip)
        # Welford's counts are scalars, unless a mask makes them differ between lanes.
        old = tuple(Param(x.dtype, f"a{i}", NO_AXES if i == 2 else op.over) for i, x in enumerate(op.args))
        new = tuple(x if isinstance(x, Const) else Param(x.dtype, f"b{i}", op.over) for i, x in enumerate(op.args))
        values = (x for x in walk(MONOIDS[op.kind].combine(old, new)) if isinstance(x, Op) and x.axes)
        return functools.reduce(OperationCost.add, (_get_tile_cost(x, self.chip) for x in values), FREE)

    def estimate(self, schedule: Schedule) -> "TileEstimate":
        return TileEstimate(self, schedule)


class TileEstimate:
    """The cycles of the slowest core under one schedule."""

    def __init__(self, model: TileCostModel, schedule: Schedule) -> None:
        self.model, self.schedule, self.tiles, chip = model, schedule, schedule.tiles, model.chip
        self.wave_count = -(-schedule.program_count // chip.vector_cores)
        self.execution_counts: dict[Axis, float] = {}  # of a value for which this is the innermost loop axis
        self.iteration_count = self.trip_count = self.wave_count  # of the loop whose body is executed most often
        self.main_axis: Axis | None = None
        for depth, axis in enumerate(schedule.loop_axes):
            enclosing = model.analysis.related_axes[axis].intersection(schedule.loop_axes[: depth + 1])
            self.execution_counts[axis] = count = self.wave_count * math.prod(
                schedule.trip_counts[x] for x in enclosing
            )
            if count >= self.iteration_count:
                self.iteration_count, self.trip_count, self.main_axis = count, schedule.trip_counts[axis], axis
        self.shapes: dict[Axes, _Shape] = {}
        self.vector_cycles = self.load_cycles = self.store_cycles = self.memory_bytes = 0.0
        self.unprefetched_cycles = self.drain_cycles = 0.0
        self.stalled_iterations = self.masked_iterations = 0.0  # those whose loads the scalar unit issues late
        if model.has_aliases:
            self.stalled_iterations = self.iteration_count
        for store in model.kernel.stores:
            if store.buffer.dtype == torch.bool:  # a selection converts the mask to bytes
                self.vector_cycles += self._estimate_row_selections(store.axes, 32)
        self.has_looped_row = not model.analysis.reduction_axes.isdisjoint(schedule.loop_axes)
        workload = model.looped if self.has_looped_row else model.persistent
        self._add_operations(workload)
        for copy, copy_count in workload.copies.items():
            self._add_copy(copy, copy_count)
        for op in model.axis_ops:
            if isinstance(op, Scan):
                self._add_scan(op)

    def _get_shape(self, axes: Axes) -> _Shape:
        if (shape := self.shapes.get(axes)) is None:
            model, tiles = self.model, self.tiles
            if (ordered := model.ordered_axes.get(axes)) is None:
                ordered = model.ordered_axes[axes] = tuple(axis for axis in model.axis_order if axis in axes)
            dims = tuple(axis for axis in ordered if tiles[axis] > 1)
            element_count, execution_count = -(-tiles[dims[-1]] // 8) * 8 if dims else 1, 1.0
            for axis in dims[:-1]:
                element_count *= tiles[axis]
            for axis in ordered:
                if tiles[axis] < model.extents[axis]:
                    execution_count = max(execution_count, self.execution_counts.get(axis, self.wave_count))
            shape = self.shapes[axes] = _Shape(dims, element_count, execution_count)
        return shape

    def _add_operations(self, workload: _Workload) -> None:
        bank_elements = self.model.bank_elements  # the small buffers of a reduction would shift the others
        for (axes, operand_axes), cost in workload.operations.items():
            dims, element_count, execution_count = self._get_shape(axes)
            if not dims:
                self.vector_cycles += 2 * cost.instruction_count * execution_count
                continue
            if (operand_dims := self._get_shape(operand_axes).dims) != dims:
                cost, element_count = self._adjust_for_broadcast(cost, dims, operand_dims, element_count)
            staggers_banks = not self.model.axis_ops and len(dims) == 1 and element_count / bank_elements % 2 == 1
            self.vector_cycles += execution_count * cost.get_cycles(element_count, 0.6 if staggers_banks else 1)
            if cost.stall_count:
                if operand_dims == dims or dims[-1] not in operand_dims:  # otherwise all rows share one mask
                    self.vector_cycles += cost.stall_count * self._estimate_row_selections(axes, 8)
                self.stalled_iterations = max(self.stalled_iterations, execution_count)
        for (axes, limit_axes), cost in workload.range_operations.items():
            _, element_count, execution_count = self._get_shape(axes)
            if self._get_shape(limit_axes).dims:  # each operand is broadcast first
                cost = cost.add(UNARY, cost.instruction_count)
                self.stalled_iterations = max(self.stalled_iterations, execution_count * bool(cost.stall_count))
            else:  # the compiler copies a slice
                cost = FREE.add(UNARY, cost.stall_count)
            self.vector_cycles += execution_count * cost.get_cycles(element_count)
        for axes, count in workload.scalar_functions.items():
            if count and not (shape := self._get_shape(axes)).dims:
                self.vector_cycles += shape.execution_count * count * SCALAR_FUNCTION_CYCLES
                self.stalled_iterations = max(self.stalled_iterations, shape.execution_count)

    def _estimate_row_selections(self, axes: Axes, alignment: int) -> float:
        """Return the extra cycles of a selection. In a tile with unaligned rows, each row has a mask of its own."""
        dims, _, execution_count = self._get_shape(axes)
        if len(dims) < 2 or self.tiles[dims[-1]] % alignment == 0:
            return 0
        return execution_count * math.prod(self.tiles[axis] for axis in dims[:-1]) * ROW_SELECTION_CYCLES

    def _adjust_for_broadcast(
        self, cost: OperationCost, dims: tuple[Axis, ...], operand_dims: tuple[Axis, ...], element_count: int
    ) -> tuple[OperationCost, int]:
        """Return the cost and the padded size of operations with an operand that has only `operand_dims`."""
        if not operand_dims:
            return cost._replace(conflict_count=0), element_count
        # There is one instruction for each row, or one for each 64 columns if those are fewer.
        width = self.tiles[dims[-1]]
        row_count, column_count = math.prod(self.tiles[axis] for axis in dims[:-1]), -(-width // LANE_COUNT)
        is_per_row, is_row_constant = row_count <= column_count, dims[-1] not in operand_dims
        conflict_probability = (0 if is_per_row else 0.55) if is_row_constant else is_per_row
        instruction_count = cost.instruction_count * (1 + is_row_constant + 0.05 * min(row_count, column_count))
        cost = cost._replace(
            instruction_count=instruction_count, conflict_count=cost.conflict_count * conflict_probability
        )
        return cost, row_count * column_count * LANE_COUNT if width > 8 else element_count

    def _get_partial_fraction(self, axis: Axis) -> float:
        """Return the fraction of the slowest core's tiles that end beyond `axis`."""
        extent, tile = self.model.extents[axis], self.tiles[axis]
        if extent % tile == 0:
            return 0
        count = -(-extent // tile)
        if axis in self.execution_counts:
            return 1 / count
        core_count = self.model.chip.vector_cores
        wave_count = -(-self.schedule.program_count // core_count)  # the last tile is in the last wave
        return max(math.gcd(count, core_count) / count, 1 / wave_count)

    def _get_bursts(self, copy: _Copy, dims: tuple[Axis, ...]) -> tuple[int, int, int]:
        """Return the elements per burst, the bursts per copy instruction and the instructions of one tile."""
        tiles, extents = self.tiles, self.model.extents
        remaining = [
            (axis, stride)
            for axis, stride in zip(copy.order, copy.strides)
            if axis in dims and axis not in copy.gather_axes
        ]
        length, next_stride = 1, 2 if copy.is_interleaved else 1
        while remaining and remaining[0][1] == next_stride:
            axis, stride = remaining.pop(0)
            length *= tiles[axis]
            is_dense = tiles[axis] == extents[axis] and not copy.is_reversed and length * copy.itemsize % 32 == 0
            next_stride = stride * tiles[axis] if is_dense else 0
        burst_count = tiles[remaining[0][0]] if remaining and remaining[0][1] > 0 else 1
        return length, burst_count, math.prod(tiles[axis] for axis in dims) // (length * burst_count)

    def _add_copy(self, copy: _Copy, count: int) -> None:
        model, chip = self.model, self.model.chip
        dims, element_count, execution_count = self._get_shape(copy.axes)
        length, burst_count, instruction_count = self._get_bursts(copy, dims)
        # Only a 1-D tile of indices gives one copy per row. If that tile is partial, it must be the first dimension.
        index_dims = copy.gather_axes.intersection(dims)
        if len(index_dims) > 1 or any(axis is not dims[0] and self.is_masked(axis) for axis in index_dims):
            length, burst_count, instruction_count = 1, 1, element_count
        burst_bytes, execution_count = length * copy.itemsize, execution_count * count
        cycles = instruction_count * max(
            burst_count * max(burst_bytes / COPY_BYTES_PER_CYCLE, MIN_BURST_CYCLES), MIN_COPY_CYCLES
        )
        tensor_bytes = copy.itemsize * math.prod(model.extents[axis] for axis in copy.axes)
        overhead_bytes = BURST_OVERHEAD_BYTES + MISALIGNMENT_OVERHEAD_BYTES * (
            burst_bytes > chip.burst_bytes and burst_bytes % chip.burst_bytes > 0
        )
        self.memory_bytes += (
            tensor_bytes * (1 + overhead_bytes / max(burst_bytes, 32)) * self._count_memory_reads(copy, count)
        )
        if not dims:
            self.vector_cycles += execution_count * SCALAR_ACCESS_CYCLES
            return
        if copy.is_reversed:
            row_count = element_count // self.tiles[dims[-1]]
            self.vector_cycles += execution_count * OperationCost(3 + row_count, 15).get_cycles(element_count)
        memory_dims = [axis for axis in reversed(copy.order) if axis in dims]
        if copy.is_interleaved:
            self.vector_cycles += execution_count * OperationCost(1, 28).get_cycles(element_count)
        elif length == 1 and not copy.gather_axes:  # each element is extracted from its block, after the whole copy
            self.vector_cycles += execution_count * element_count * (EXTRACTION_CYCLES + MIN_BURST_CYCLES)
        elif len(memory_dims) == len(dims) and tuple(memory_dims) != dims:
            is_aligned = self.tiles[dims[-1]] % 16 == 0 and self.tiles[memory_dims[-1]] % 16 == 0
            rate = copy.itemsize / 4 if memory_dims[-1] is dims[-1] else copy.itemsize / 2 * (1 if is_aligned else 4)
            self.vector_cycles += execution_count * OperationCost(2, rate).get_cycles(element_count)
        elif copy.is_load and copy.itemsize == 4:
            self.drain_cycles += execution_count * UNARY.get_cycles(element_count)
        if (
            length == 1
            and not copy.gather_axes
            and copy.is_load
            and (len(dims) > 1 or (copy.is_prefetchable and self.tiles[model.axis_order[-1]] % 8))
            and copy.axes < model.analysis.largest_axes
        ):
            # The compiler keeps the padding of each element, and broadcasts such a tile with a scalar loop.
            whole = self._get_shape(model.analysis.largest_axes)
            self.vector_cycles += (
                whole.execution_count * whole.element_count * SCALAR_ELEMENT_CYCLES * (whole.dims != dims)
            )
        if copy.gather_axes.intersection(dims):  # the scalar unit reads each index
            self.vector_cycles += execution_count * instruction_count * MIN_COPY_CYCLES * (length == 1)
            self.stalled_iterations = max(self.stalled_iterations, execution_count / count)
        if not copy.is_load:
            self.store_cycles += execution_count * cycles
            if copy.itemsize != 2:  # without a second buffer, the next iteration waits for the store
                self.unprefetched_cycles += 0.8 * execution_count * cycles
            return
        self.load_cycles += execution_count * cycles
        if not copy.is_prefetchable or execution_count < self.iteration_count:
            self.unprefetched_cycles += execution_count * (cycles + LOAD_LATENCY / 2)
        # The vector unit fills a partial tile before it is loaded.
        partial_count = execution_count / count * min(sum(map(self._get_partial_fraction, dims)), 1)
        self.masked_iterations = max(self.masked_iterations, partial_count)
        self.vector_cycles += count * partial_count * OperationCost(1, copy.itemsize / 4).get_cycles(element_count)

    def _count_memory_reads(self, copy: _Copy, count: int) -> float:
        """Return how many of `count` accesses go to memory. L2 serves a later pass if it holds every core's rows."""
        model = self.model
        first_count = model.persistent.copies[copy]
        if count == first_count:
            return count
        row = model.analysis.reduction_axes
        row_bytes = model.total_bytes / math.prod(
            model.extents[a] / self.tiles[a] for a in model.axis_order if a not in row
        )
        fits = row_bytes * model.chip.vector_cores <= MAX_L2_UTILIZATION * 2 * model.chip.l2_bytes
        return first_count if fits else count

    def _add_scan(self, op: Scan) -> None:
        axis, chip = op.along[-1], self.model.chip
        dims, element_count, execution_count = self._get_shape(op.axes | op.over)
        is_carried = not op.over.isdisjoint(self.schedule.loop_axes)
        cycles = self.model.combination_costs[op].get_cycles(element_count) * is_carried
        if axis in dims[-1:]:
            shape = tuple(self.tiles[dim] for dim in dims)
            row_scan = vector_costs.plan_row_scan(op.combine, shape, chip)
            cycles += row_scan.cycles
            if row_scan.run_length != shape[-1]:
                self.stalled_iterations = max(self.stalled_iterations, execution_count)
        elif axis in dims:
            step_count = self.tiles[axis]
            cycles += vector_costs.estimate_outer_scan_cycles(step_count, element_count // step_count)
        if self.model.combination_costs[op].stall_count:
            self.stalled_iterations = max(self.stalled_iterations, execution_count)
        self.vector_cycles += execution_count * cycles

    def _estimate_tile_reduction(self, op: Reduce, dims: tuple[Axis, ...]) -> float:
        shape, cycles = [self.tiles[axis] for axis in dims], 0.0
        for axis in [axis for axis in dims if axis in op.over]:
            position = dims.index(axis)
            if axis is dims[-1]:
                uses_groups = self.model.chip.supports_group_sums and vector_costs.is_group_sum(
                    op.kind, op.dtype, shape
                )
                cycles += vector_costs.estimate_reduction_cycles(math.prod(shape[:-1]), shape[-1], True, uses_groups)
                if op.args[-1].dtype == torch.int32 and not vector_costs.is_transposed_reduction(torch.int32, shape):
                    cycles += math.prod(shape[:-1]) * vector_costs.INTEGER_ROW_CYCLES
            else:
                width = math.prod(shape[position + 1 :])
                cycles += math.prod(shape[:position]) * vector_costs.estimate_reduction_cycles(
                    shape[position], width, False, False
                )
            dims = dims[:position] + dims[position + 1 :]
            del shape[position]
        return (cycles + STALL_CYCLES * (not dims)) * min(len(op.args), 2)

    @property
    def peels_tail(self) -> bool:
        """Whether the innermost loop reduces a partial tile, and enough full ones to repay a second body."""
        axis = self.main_axis
        is_reduced = any(isinstance(op, Reduce) and axis in op.over for op in self.model.axis_ops)
        return axis is not None and is_reduced and self.trip_count >= MIN_PEELED_TRIP_COUNT and self.is_masked(axis)

    def is_masked(self, axis: Axis) -> bool:
        tile = self.tiles[axis]
        return any(
            size is not None and (not size.is_Integer or int(size) % tile) for size in (axis.size, axis.split_size)
        )

    def _estimate_reductions(self, accumulates_per_lane: bool) -> tuple[float, float]:
        """Return the vector cycles of all reductions, and in how many iterations they stall the scalar unit."""
        cycles = stalled_iterations = 0.0
        for op in self.model.axis_ops:
            if not isinstance(op, Reduce):
                continue
            dims, element_count, execution_count = self._get_shape(op.axes | op.over)
            result, combination = self._get_shape(op.axes), self.model.combination_costs[op]
            is_looped = not op.over.isdisjoint(self.schedule.loop_axes)
            is_per_column = (
                op.over <= self.model.analysis.cross_row_axes and op.axes & self.model.analysis.reduction_axes
            )
            reduction_count = execution_count
            # The compiler copies such a tile element by element.
            copy_cycles = element_count * SCALAR_ELEMENT_CYCLES * (len(dims) > 1 and self.tiles[dims[-1]] % 8 > 0)
            if is_looped and accumulates_per_lane and not is_per_column:
                cycles += result.execution_count * copy_cycles
                reduction_count = result.execution_count
                has_lane_counts = op.kind == "welford" and any(map(self.is_masked, op.over.intersection(dims)))
                cycles += execution_count * combination.get_cycles(element_count) * (2.2 if has_lane_counts else 1)
                cycles += reduction_count * len(op.args) * UNARY.get_cycles(element_count)
                stalled_iterations = max(stalled_iterations, execution_count * bool(combination.stall_count))
            elif is_looped:
                step_cycles = combination.get_cycles(result.element_count) * (
                    1 if result.dims or len(op.args) == 1 else 2
                )
                cycles += execution_count * step_cycles
            if len(op.args) > 1:  # the pointwise part of the tile's reduction
                cycles += reduction_count * _TILE_REDUCTION_COSTS[op.kind].get_cycles(element_count)
            cycles += reduction_count * self._estimate_tile_reduction(op, dims)
            if dims and (not result.dims or op.kind in ("argmax", "argmin")):
                stalled_iterations = max(stalled_iterations, reduction_count)
            for axis in dims:
                if axis in op.over and self.is_masked(axis):
                    is_peeled = self.peels_tail and axis is self.main_axis
                    rate = 2 if axis in (dims[0], dims[-1]) else 14
                    mask_cycles = len(op.args) * OperationCost(2, rate).get_cycles(element_count)
                    mask_cycles += copy_cycles * (len(dims) > 2)
                    cycles += execution_count * mask_cycles / (self.trip_count if is_peeled else 1)
        return cycles, stalled_iterations

    def get_cycles(self, buffering: Buffering) -> float:
        model, iteration_count = self.model, self.iteration_count
        reduction_cycles, stalled_iterations = self._estimate_reductions(buffering.accumulates_per_lane)
        vector_cycles, load_cycles = self.vector_cycles + reduction_cycles, self.load_cycles
        pass_count = model.analysis.pass_count if self.has_looped_row else 1
        load_wait = load_cycles / iteration_count + LOAD_LATENCY * pass_count  # for the tiles of one iteration
        if buffering.prefetches:
            vector_cycles = (vector_cycles + self.drain_cycles) * PREFETCH_SLOWDOWN
            load_cycles = (load_wait * iteration_count) * (1 + 1 / self.trip_count)
            # A loop's first load overlaps nothing, and waits for the repeated last load of the loop before it.
            exposed_cycles = 2 * load_wait * iteration_count / self.trip_count + self.unprefetched_cycles
        else:
            late_count = max(self.stalled_iterations, stalled_iterations) * 0.8 + self.masked_iterations
            exposed_cycles = load_wait * min(late_count + 1, iteration_count)
            load_cycles = max(load_cycles, load_wait * iteration_count / 2)
        core_cycles = (
            max(vector_cycles + exposed_cycles, load_cycles, self.store_cycles) + self.store_cycles / iteration_count
        )
        memory_cycles = self.memory_bytes / model.memory_bytes_per_cycle
        start_cycles = PROGRAM_START_CYCLES * min(self.schedule.program_count, model.chip.vector_cores)
        return start_cycles + max(core_cycles, memory_cycles) + SLACK_WEIGHT * min(core_cycles, memory_cycles)


_TILE_REDUCTION_COSTS = {
    "welford": OperationCost(3, 2, 1),
    "softmax": OperationCost(2, 3),
    **dict.fromkeys(("argmax", "argmin"), OperationCost(6, 6, 2, 1)),
}
