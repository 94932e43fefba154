"""Plans a kernel without dots for Ascend: one program per core, which loops over the tiles with the lowest cost."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import sympy

from ...target.chips import AscendChip
from ..ir import ops
from ..ir.analysis import (
    get_access_bytes,
    get_memory_order,
    get_reversed_axis,
    has_padded_elements,
    is_rounded,
    may_stay_padded,
)
from ..ir.nodes import Axis, Kernel, Load, Reduce, Value
from ..ir.reductions import get_simple_kind
from ..passes.masks import get_scalar_axes
from .ascend_cost import CYCLES_PER_SECOND, Buffering, Schedule, TileCostModel, TileEstimate
from .columns import order_columns_first
from .cost_model import LAUNCH_SECONDS
from .footprint import UB_ROW_ALIGNMENT, UbFootprint, UbLayout
from .plan import Plan, PlanOverrides, Split, Tiles, count_tiles, create_split, fits_in_one_tile, get_extent
from .tiling import MAX_TILE_RANK, TilePlanner
from .vector_costs import LANE_COUNT, TRANSPOSE_ALIGNMENT

MAX_SCAN_TILE_RANK = 3  # the compiler's libraries have no scan of more dimensions
MAX_UB_UTILIZATION = 0.98
MAX_SPLIT_WAVES = 5
BEAM_WIDTH = 2
PADDED_ROW_LENGTHS = range(9, 512)
REFINEMENT_FACTORS = (0.6, 0.8, 1.0, 1.2, 1.4, 1.6, 1.85)
LAUNCH_CYCLES = LAUNCH_SECONDS * CYCLES_PER_SECOND
# Other loop structures are searched only if the estimate exceeds the memory's time by this factor, and by a launch.
MAX_SLOWDOWN = 1.15

# This pass would change the layouts that the planner selects, and its transposition can produce invalid IR.
COMPILE_OPTIONS = {"enable_graph_optimize": False}


class _Structure(NamedTuple):
    """The choices that precede the search for tiles."""

    parallel_loop_axis: Axis | None = None  # looped over inside a program, so that values without it are hoisted
    is_split: bool = False


class _Candidate(NamedTuple):
    cycles: float
    tiles: Tiles
    buffering: Buffering
    structure: _Structure
    estimate: TileEstimate


def _round_up(length: float, multiple: int) -> int:
    return math.ceil(length / multiple) * multiple


def _is_folded_to_load(value: Value) -> bool:
    """Return whether the compiler may simplify `value`, which is rounded to a half type, to a load of that type."""
    while ops.is_op(value, "cast") or (ops.is_op(value, "add") and value.inputs[1] is ops.const(0, value.dtype)):
        value = value.inputs[0]
    return isinstance(value, Load) and value.dtype in ops.HALF_TYPES


@functools.lru_cache(1024)
def _list_divisors(length: int) -> list[int]:
    return sympy.divisors(length)


@functools.lru_cache(4096)
def _divide_tiles(tile_counts: tuple[int, ...], program_count: int, core_count: int) -> tuple[int, ...]:
    """Return the number of splits of each axis that leaves the busiest core the fewest tiles."""

    def divide(total: int, last: int, evenly: bool) -> tuple[int, ...]:
        counts = [1] * len(tile_counts)
        for i in [*(i for i in range(len(counts)) if i != last), last]:
            counts[i] = math.gcd(tile_counts[i], total) if evenly and i != last else max(min(tile_counts[i], total), 1)
            total //= counts[i]
        return tuple(counts)

    def count_tiles_per_core(counts: tuple[int, ...]) -> float:
        wave_count = -(-program_count * math.prod(counts) // core_count)
        tiles_per_program = math.prod(-(-n // count) for n, count in zip(tile_counts, counts))
        return (
            wave_count * (tiles_per_program + 2) * 1.01 ** sum(count > 1 for count in counts)
        )  # 2 to start and to end

    totals = [max(wave_count * core_count // program_count, 1) for wave_count in range(1, MAX_SPLIT_WAVES + 1)]
    options = (
        divide(total, last, evenly) for total in totals for last in range(len(tile_counts)) for evenly in (True, False)
    )
    return min(options, key=count_tiles_per_core, default=())


class AscendTilePlanner(TilePlanner):
    chip: AscendChip

    def __init__(self, kernel: Kernel, chip: AscendChip, overrides: PlanOverrides) -> None:
        super().__init__(kernel, chip, overrides)
        self.extents = {axis: get_extent(axis) for axis in self.axis_order}
        self.footprint = UbFootprint(kernel, self.axis_order, chip)
        self.aligned_axes = self._find_aligned_axes()
        self.max_tiles = {axis: self._get_max_tile(axis) for axis in self.axis_order}
        self.loop_order = self._sort_loop_axes(self.analysis.serial_axes)
        self.contiguous_axes = {axis for axis in self.axis_order if self._is_contiguous_axis(axis)}
        self.max_tile_rank = MAX_SCAN_TILE_RANK if self.scans else MAX_TILE_RANK
        if self.footprint.strided_axes and any(ops.is_op(x, "cast") and x.dtype.itemsize == 1 for x in kernel.values):
            self.max_tile_rank = 2  # with the padding of its elements, the compiler would drop a broadcast
        is_reversed = any(get_reversed_axis(access, chip) is not None for access in kernel.accesses)
        has_product = any(isinstance(op, Reduce) and op.kind in ("prod", "xor") for op in self.analysis.axis_ops)
        self.rearranges_lanes = bool(self.scans or is_reversed or has_product or self.footprint.interleaved)
        # For each access, its axes by stride, and whether it is padded if that one is its last dimension.
        self.paddings = [
            [(axis, has_padded_elements(x, axis, chip)) for axis in get_memory_order(x)]
            for x in kernel.accesses
            if x not in self.footprint.interleaved
        ]
        # The compiler scatters a tile that a loop carries element by element, and crashes on a double buffer for it.
        self.allows_prefetching = not any(
            store.address.gathers or (is_rounded(store) and _is_folded_to_load(store.value)) for store in kernel.stores
        )
        self.best: _Candidate | None = None

    @functools.cached_property
    def cost_model(self) -> TileCostModel:
        return TileCostModel(self.kernel, self.axis_order, self.chip)

    def _order_axes(self) -> tuple[Axis, ...]:
        """The order of outer axes matters little to whole rows, but much to a tensor with one element per row."""
        order = order_columns_first(self.kernel, self.analysis.axis_order)
        per_row = [
            x for x in self.kernel.accesses if len(x.axes) > 1 and x.address.is_strided and order[-1] not in x.axes
        ]
        if (
            self.scans
            or not per_row
            or any(get_memory_order(x)[:1] != [order[-1]] for x in self.kernel.accesses if order[-1] in x.axes)
        ):
            return order
        inner = get_memory_order(max(per_row, key=get_access_bytes))[:1]
        return (*(axis for axis in order[:-1] if axis not in inner), *inner, order[-1])

    def _find_scalar_axes(self) -> set[Axis]:
        axes = super()._find_scalar_axes()
        # A mask that differs between rows is not a range, and would make a store read memory first.
        axes.update(*(store.mask.axes for store in self.kernel.stores if store.mask and store.address.gathers))
        if len(axes) > 1:
            axes -= set(self.axis_order[-1:]) - self.analysis.serial_axes
        for scan in self.scans:
            innermost = next(axis for axis in reversed(self.axis_order) if axis in scan.axes | scan.over)
            if get_simple_kind(scan.combine) not in ("sum", "prod") and innermost is not scan.along[-1]:
                axes.add(scan.along[-1])  # the scan is then a loop over vectors of the inner axes
        return axes | get_scalar_axes(self.kernel)

    def _find_aligned_axes(self) -> set[Axis]:
        """Return the axes whose tiles must be 1 or multiples of `TRANSPOSE_ALIGNMENT`."""
        axes: set[Axis] = set()
        for access in self.kernel.accesses:
            if not (order := [axis for axis in get_memory_order(access) if axis not in self.split_indices]):
                continue
            if (last_axis := max(order, key=self.axis_order.index)) is not order[0]:
                axes.update([last_axis, order[0]] if len(self.axis_order) > 2 else [last_axis])
            # A gather of rows is one copy per row only if the row is a multiple of 32 bytes.
            if access.address.gathers and access.address.affine.strides[order[0]] == 1:
                axes.add(order[0])
        return axes

    def _get_max_tile(self, axis: Axis) -> int:
        return self._align_tile(axis, super()._get_max_tile(axis))

    def _align_tile(self, axis: Axis, tile: int) -> int:
        if tile > 8 and axis is self.axis_order[-1] and any(axis is scan.along[-1] for scan in self.scans):
            return _round_up(tile, TRANSPOSE_ALIGNMENT if tile <= 2 * LANE_COUNT else 2 * LANE_COUNT)  # whole runs
        return _round_up(tile, TRANSPOSE_ALIGNMENT) if tile > 1 and axis in self.aligned_axes else tile

    def _grow_tile(self, tiles: Tiles, axis: Axis) -> Tiles:
        """Double the tile of `axis`, or about double it if the result then divides a reduced axis."""
        tile = 2 * tiles[axis]
        if tile >= 4 * LANE_COUNT and axis in self.analysis.serial_axes and axis.size.is_Integer and not self.scans:
            divisors = (x for x in _list_divisors(self.extents[axis]) if 0.65 * tile < x < 1.35 * tile and x % 16 == 0)
            tile = min(divisors, key=lambda x: abs(x - tile), default=_round_up(tile, LANE_COUNT))
        return {**tiles, axis: min(self._align_tile(axis, tile), self.max_tiles[axis])}

    def _round_tile(self, axis: Axis) -> int:
        return get_extent(axis)

    def _get_row_tiles(self) -> Tiles | None:
        """Return the smallest tiles that hold a whole row at the hinted sizes."""
        row = self.analysis.reduction_axes
        tiles = {axis: self.max_tiles[axis] if axis in row else 1 for axis in self.axis_order}
        if (axis := self._get_speculative_axis()) is not None:
            tiles[axis] = min(_round_up(self.extents[axis], LANE_COUNT), tiles[axis])
        is_whole = all(fits_in_one_tile(x, tiles[x]) or (x is axis and tiles[x] >= self.extents[x]) for x in row)
        return tiles if row and is_whole else None

    def _get_speculative_axis(self) -> Axis | None:
        """Return the row's axis if a pass is saved when its dynamic size fits one tile."""
        analysis, dynamic_axes = (
            self.analysis,
            [axis for axis in self.analysis.reduction_axes if axis.size.free_symbols],
        )
        is_useful = analysis.pass_count > 1 and not analysis.needs_persistent_reduction and self.overrides.speculates
        return dynamic_axes[0] if is_useful and len(dynamic_axes) == 1 and not dynamic_axes[0].split_index else None

    def fits_persistent_reduction(self) -> bool:
        tiles = self._get_row_tiles()
        return tiles is not None and self._fits(tiles, Buffering(prefetches=True, accumulates_per_lane=False), ())

    def _estimate_ub_bytes(
        self, tiles: Tiles, buffering: Buffering, loop_axes: tuple[Axis, ...], body_count: int = 1
    ) -> int:
        has_looped_row = not self.analysis.reduction_axes.isdisjoint(loop_axes)
        per_lane = buffering.accumulates_per_lane and bool(loop_axes)
        return self.footprint.estimate_bytes(
            tiles, UbLayout(not buffering.prefetches, per_lane, has_looped_row, body_count)
        )

    def _fits(self, tiles: Tiles, buffering: Buffering, loop_axes: tuple[Axis, ...], body_count: int = 1) -> bool:
        limit = self.chip.ub_bytes * MAX_UB_UTILIZATION * self.overrides.scale
        return self._estimate_ub_bytes(tiles, buffering, loop_axes, body_count) <= limit

    def _has_padded_elements(self, tiles: Tiles) -> bool:
        return any(next((is_padded for axis, is_padded in axes if tiles[axis] > 1), False) for axes in self.paddings)

    def _can_reshape(self, tiles: Tiles) -> bool:
        for load in self.kernel.loads:
            last_axis = next((axis for axis in get_memory_order(load) if tiles[axis] > 1), None)
            if self.rearranges_lanes and last_axis is not None and may_stay_padded(load, last_axis, self.chip):
                return False
        return self.chip.supports_group_sums and not self._has_padded_elements(tiles)

    # The cost of one choice of tiles.

    def _select_split_counts(self, tiles: Tiles, program_count: int) -> dict[Axis, int]:
        """Return the number of splits of each axis with which the programs occupy all cores."""
        axes = self._get_splittable_axes(self._get_serial_loop_axes(tiles), tiles)
        # A dynamic axis may grow, so it can have more splits than tiles.
        tile_counts = tuple(
            max(count_tiles(tiles, [x]), self.chip.vector_cores * bool(x.size.free_symbols)) for x in axes
        )
        counts = _divide_tiles(
            tile_counts, program_count, int(self.chip.vector_cores * (self.overrides.programs_per_core or 1))
        )
        return {axis: count for axis, count in zip(axes, counts) if count > 1}

    def _get_serial_loop_axes(self, tiles: Tiles) -> tuple[Axis, ...]:
        """Return the axes that are looped over at the hinted sizes."""
        speculative_axis = self._get_speculative_axis()
        return tuple(
            axis
            for axis in self.loop_order
            if tiles[axis] < self.extents[axis]
            or axis.split_index
            or (axis.size.free_symbols and axis is not speculative_axis)
        )

    def _create_schedule(self, tiles: Tiles, structure: _Structure) -> Schedule:
        trip_counts = {axis: -(-extent // tiles[axis]) for axis, extent in self.extents.items()}
        loop_axes = self._get_serial_loop_axes(tiles)
        if structure.parallel_loop_axis is not None and trip_counts[structure.parallel_loop_axis] > 1:
            loop_axes = (structure.parallel_loop_axis, *loop_axes)
        program_count = math.prod(trip_counts[axis] for axis in self.grid_axes if axis not in loop_axes)
        if structure.is_split:
            for axis, count in self._select_split_counts(tiles, program_count).items():
                trip_counts[axis] = -(-trip_counts[axis] // count)
                program_count *= -(-self.extents[axis] // (trip_counts[axis] * tiles[axis]))
        return Schedule(tiles, loop_axes, trip_counts, program_count)

    def _list_bufferings(self, loop_axes: tuple[Axis, ...]) -> list[Buffering]:
        overrides = self.overrides
        can_prefetch = self.chip.benefits_from_prefetching and overrides.prefetches is not False
        prefetch_options = [True] if overrides.prefetches else [False, True] if can_prefetch else [False]
        prefetch_options = prefetch_options if self.allows_prefetching else [False]
        reductions = [
            op for op in self.analysis.axis_ops if isinstance(op, Reduce) and not op.over.isdisjoint(loop_axes)
        ]
        lane_options = [True, False] if reductions else [False]
        lane_options = lane_options if overrides.accumulates_per_lane is None else [overrides.accumulates_per_lane]
        return [Buffering(prefetches, per_lane) for prefetches in prefetch_options for per_lane in lane_options]

    def _count_bodies(self, estimate: TileEstimate) -> int:
        """Return how often the kernel's loads are printed. Each copy of a load has double buffers of its own."""
        axis = self._get_speculative_axis()
        if axis is not None and axis not in estimate.schedule.loop_axes:
            return 1 + self.analysis.pass_count
        return 1 + estimate.peels_tail

    def _evaluate(self, tiles: Tiles, structure: _Structure, must_fit: bool = True) -> _Candidate | None:
        if must_fit and self._get_tile_rank(tiles) > self.max_tile_rank:
            return None
        if must_fit and self.rearranges_lanes and self._has_padded_elements(tiles):
            return None
        schedule = self._create_schedule(tiles, structure)
        bufferings = self._list_bufferings(schedule.loop_axes)
        fitting = [x for x in bufferings if self._fits(tiles, x, schedule.loop_axes)]
        if must_fit and not fitting:
            return None
        estimate = self.cost_model.estimate(schedule)
        if (body_count := self._count_bodies(estimate)) > 1:
            fitting = [x for x in fitting if self._fits(tiles, x, schedule.loop_axes, body_count)]
        if must_fit and not fitting:
            return None
        cycles, buffering = min((estimate.get_cycles(x), x) for x in fitting or bufferings[-1:])
        if structure.is_split:  # each pass becomes a launch, and a scan takes one more for its totals
            stage_count = self.analysis.pass_count + bool(self.scans) if not self.analysis.cross_row_axes else 1
            load_cycles = sum(map(get_access_bytes, self.kernel.loads)) / self.cost_model.memory_bytes_per_cycle
            memory_cycles = (
                estimate.memory_bytes / self.cost_model.memory_bytes_per_cycle + (stage_count - 1) * load_cycles
            )
            totals_cycles = load_cycles if all(get_simple_kind(scan.combine) for scan in self.scans) else cycles
            cycles = max(cycles + totals_cycles * bool(self.scans), memory_cycles)
            cycles += 2 * LAUNCH_CYCLES * max(stage_count - 1, 1)  # on the device, and on the host
        return _Candidate(cycles, tiles, buffering, structure, estimate)

    # The search.

    def _search_by_doubling(self, first: _Candidate, axes: list[Axis]) -> _Candidate:
        """Double one tile at a time, and keep the best few candidates of each size."""
        best, beam = first, [first]
        while beam:
            grown = (
                self._grow_tile(candidate.tiles, axis)
                for candidate in beam
                for axis in axes
                if candidate.tiles[axis] < self.max_tiles[axis]
            )
            unique = {tuple(tiles.values()): tiles for tiles in grown}.values()
            candidates = filter(None, (self._evaluate(tiles, first.structure) for tiles in unique))
            beam = sorted(candidates, key=lambda candidate: candidate.cycles)[:BEAM_WIDTH]
            best = min([best, *beam[:1]], key=lambda candidate: candidate.cycles)
        return best

    def _list_nearby_tiles(self, axis: Axis, tile: int) -> set[int]:
        """Return tiles that divide `axis` evenly, or that avoid bank conflicts."""
        extent, lengths = self.extents[axis], set[int]()
        is_last = axis is self.axis_order[-1] or axis in self.contiguous_axes
        alignment = max(UB_ROW_ALIGNMENT // self.footprint.min_itemsize, 16) if is_last else 8 if tile > 16 else 1
        for factor in REFINEMENT_FACTORS:
            balanced = extent / math.ceil(extent / (tile * factor))
            lengths.add(_round_up(balanced, LANE_COUNT if balanced > 8 * LANE_COUNT else alignment))
        if tile > 8 * LANE_COUNT:
            unit = self.cost_model.bank_elements
            lengths |= {length // (2 * unit) * 2 * unit + unit for length in lengths}
        divisors = (
            x for x in _list_divisors(extent) if tile / 2 < x < 2 * tile and x % (alignment if is_last else 1) == 0
        )
        lengths.update(divisors if not axis.size.free_symbols else ())
        return {min(self._align_tile(axis, length), self.max_tiles[axis]) for length in lengths} - {tile}

    def _refine(self, best: _Candidate, axes: list[Axis]) -> _Candidate:
        """Replace one tile at a time by a nearby one. A shorter tile may leave room to double another."""
        for axis in [*reversed(axes), *axes[1:2]]:
            start = best
            for tile in sorted(self._list_nearby_tiles(axis, start.tiles[axis])):
                options = [{**start.tiles, axis: tile}]
                if tile < start.tiles[axis]:
                    others = (x for x in axes if x is not axis and start.tiles[x] < self.max_tiles[x])
                    options += [self._grow_tile(options[0], x) for x in others]
                candidates = filter(None, (self._evaluate(tiles, best.structure) for tiles in options))
                best = min([best, *candidates], key=lambda candidate: candidate.cycles)
        return best

    def _search(self, structure: _Structure) -> Iterator[_Candidate]:
        analysis, starts = self.analysis, []
        row_tiles, is_required = self._get_row_tiles(), analysis.needs_persistent_reduction
        if row_tiles and (is_required or self.overrides.persistent_reduction is not False):
            if start := self._evaluate(row_tiles, structure, must_fit=not analysis.uses_row_results_across_rows):
                starts.append((start, [axis for axis in self.axis_order if axis not in analysis.reduction_axes]))
        if not (starts and (is_required or self.overrides.persistent_reduction)):
            start = self._evaluate(dict.fromkeys(self.axis_order, 1), structure, must_fit=False)
            assert start is not None
            starts.append((start, list(self.axis_order)))
        for start, axes in starts:
            best = self._search_by_doubling(start, axes)
            yield best if self._is_fast(best, slowdown=0) else self._refine(best, axes)
            if self._is_fast(best):
                return
        if len(axes) == len(self.axis_order) > 1:
            yield from self._search_last_axis_first(best)

    def _search_last_axis_first(self, best: _Candidate) -> Iterator[_Candidate]:
        """From tiles of 1, an outer axis may gain most at first, and take UB that the last axis would use better."""
        axes = list(self.axis_order)
        if best.tiles[axes[-1]] == self.max_tiles[axes[-1]] or self._get_tile_rank(best.tiles) < 2:
            return
        first_tile = min(self.max_tiles[axes[-1]], LANE_COUNT)
        if not (start := self._evaluate(dict.fromkeys(axes, 1) | {axes[-1]: first_tile}, best.structure)):
            return
        if best.tiles[axes[-1]] < first_tile:
            yield self._refine(self._search_by_doubling(start, axes), axes)
        elif self.analysis.pass_count > 1:
            yield self._refine(self._search_by_doubling(start, axes[-1:]), axes[-1:])

    def _search_padded_rows(self, best: _Candidate) -> Iterator[_Candidate]:
        """If a whole short row does not end on a block of UB, search again with a masked row that does."""
        if self._is_fast(best) or len(self.axis_order) < 2:
            return
        max_tile = self.max_tiles[axis := self.axis_order[-1]]
        padded_tile = _round_up(max_tile, max(UB_ROW_ALIGNMENT // self.footprint.min_itemsize, 16))
        if max_tile in PADDED_ROW_LENGTHS and max_tile < padded_tile:
            self.max_tiles[axis] = padded_tile
            yield from self._search(best.structure)
            self.max_tiles[axis] = max_tile

    def _is_fast(self, candidate: _Candidate, slowdown: float = MAX_SLOWDOWN) -> bool:
        return candidate.cycles <= slowdown * self.total_bytes / self.cost_model.memory_bytes_per_cycle + LAUNCH_CYCLES

    def _list_parallel_loop_axes(self) -> list[Axis]:
        """Return the parallel axes that some loads lack, the innermost first."""
        if self.analysis.cross_row_axes or self.split_indices or self.overrides.loops_over_parallel_axis is False:
            return []
        axes = (axis for axis in reversed(self.grid_axes) if axis not in self.scalar_axes)
        return [axis for axis in axes if any(load.axes and axis not in load.axes for load in self.kernel.loads)][:2]

    def _select_best(self) -> _Candidate:
        def search(structure: _Structure) -> _Candidate:
            best = min(self._search(structure), key=lambda candidate: candidate.cycles)
            return min([best, *self._search_padded_rows(best)], key=lambda candidate: candidate.cycles)

        loop_structures = [_Structure(axis) for axis in self._list_parallel_loop_axes()]
        best = search(
            loop_structures[0] if self.overrides.loops_over_parallel_axis and loop_structures else _Structure()
        )
        may_split = bool(self.analysis.serial_axes) and not self.split_indices and self.overrides.programs_per_core != 0
        has_idle_cores = best.estimate.schedule.program_count < 4 * self.chip.vector_cores
        must_split = self.overrides.programs_per_core or (
            self._may_need_split_later() and best.estimate.schedule.program_count < self.chip.vector_cores / 2
        )
        # Without a split, the programs of an outer reduction may have to share each row in short bursts.
        is_outer = self.axis_order[-1:] != () and self.axis_order[-1] not in self.analysis.serial_axes
        if may_split and (must_split or ((has_idle_cores or is_outer) and not self._is_fast(best))):
            split = search(_Structure(is_split=True))
            best = split if must_split or split.cycles < best.cycles else best
        for structure in loop_structures:
            if not self._is_fast(best):
                best = min(best, search(structure), key=lambda candidate: candidate.cycles)
        return best

    def create_plan(self) -> Plan:
        self.best = best = self._select_best()
        self.tiles, schedule = best.tiles, best.estimate.schedule
        loop_axes = self._get_loop_axes()
        if (parallel_axis := best.structure.parallel_loop_axis) in schedule.loop_axes:
            loop_axes = (parallel_axis, *loop_axes)
        speculative_axis = self._get_speculative_axis()
        return Plan(
            self.axis_order,
            self.tiles,
            tuple(axis for axis in self.grid_axes if axis not in loop_axes),
            loop_axes,
            self._describe(),
            max_programs=self.chip.vector_cores,
            accumulates_per_lane=best.buffering.accumulates_per_lane,
            accumulates_columns_per_lane=False,  # one result per column is already a tile wide
            num_stages=self.overrides.num_stages,
            prefetches=best.buffering.prefetches,
            peels_tail=best.estimate.peels_tail,
            reshapes_reductions=self._can_reshape(self.tiles),
            speculative_axis=speculative_axis if speculative_axis in set(loop_axes) - set(schedule.loop_axes) else None,
            estimated_seconds=best.cycles / CYCLES_PER_SECOND,
            footprint_bytes=self._estimate_ub_bytes(
                self.tiles, best.buffering, schedule.loop_axes, self._count_bodies(best.estimate)
            ),
            compile_options=COMPILE_OPTIONS | ({"multibuffer": False} if best.buffering.prefetches else {}),
        )

    def select_splits(self, plan: Plan) -> dict[Axis, Split]:
        if self.best is None or not self.best.structure.is_split:
            return {}
        counts = self._select_split_counts(plan.tiles, plan.tile_count)
        return {axis: create_split(axis, plan.tiles[axis], count) for axis, count in counts.items()}
