"""Tiles and loop order for a kernel that has dots, as far as all targets share them."""

import abc
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ...target.chips import Chip
from ..ir import sizes
from ..ir.analysis import analyze, count_active_groups, get_access_bytes, get_dot_sides, get_prologues
from ..ir.nodes import Axes, Axis, Dot, Kernel, Value
from .cost_model import LAUNCH_SECONDS, CostModel
from .plan import (
    Plan,
    PlanOverrides,
    Split,
    Tiles,
    count_tiles,
    create_split,
    fits_in_one_tile,
    get_extent,
    next_power_of_two,
)

MIN_TILE = 16
MIN_K_TILE_BYTES = 32
SWIZZLE_GROUP_SIZE = 8
MIN_ITERATION_SECONDS = 0.25e-6  # of a program's loop


class TileShape(NamedTuple):
    m: int
    n: int
    k: int


def list_tile_sizes(axes: Sequence[Axis], max_tile: int) -> list[int]:
    """Return the candidates for the product of the tiles of `axes`."""
    is_dynamic = any(axis.size.free_symbols for axis in axes)
    limit = max(next_power_of_two(math.prod(map(get_extent, axes))), MIN_TILE * (4 if is_dynamic else 1))
    return [tile for tile in (512, 256, 128, 64, 32, 16) if tile <= min(limit, max_tile)]


def distribute_k_tile(dot: Dot, k_tile: int) -> Tiles:
    """Return tiles for the contracted axes of `dot` whose product is about `k_tile`, filling the inner axes first."""
    (outermost, *inner_axes), tiles = dot.along, {}
    minimum = max(MIN_TILE, MIN_K_TILE_BYTES // dot.lhs.dtype.itemsize)
    remaining = max(k_tile, minimum)
    for axis in reversed(inner_axes):
        tiles[axis] = min(remaining, next_power_of_two(get_extent(axis)))
        remaining, minimum = remaining // tiles[axis], minimum // tiles[axis]
    return tiles | {outermost: min(remaining, max(next_power_of_two(get_extent(outermost)), minimum))}


class MatmulPlanner(abc.ABC):
    """Selects the tile shape with the lowest estimated time."""

    slowdown: float = 1  # of the whole kernel
    tile_exponent = 0.35  # of the size of a small tile, in the rate of the matrix unit
    uses_workspace = False  # whether each result makes a round trip through L2

    def __init__(self, kernel: Kernel, chip: Chip, overrides: PlanOverrides, cost_model: CostModel) -> None:
        self.kernel, self.chip, self.overrides, self.cost_model = kernel, chip, overrides, cost_model
        self.analysis = analysis = analyze(kernel)
        split_indices = {axis.split_index for axis in kernel.axes}
        self.m, self.n = (self._select_tiled_axis(side - split_indices) for side in get_dot_sides(kernel.dots[0]))
        contractions = {axis: dot.along for dot in kernel.dots for axis in dot.along}
        self.contractions = list(dict.fromkeys(contractions[x] for x in analysis.axis_order if x in contractions))
        self.main_contraction = max(self.contractions, key=sizes.count_elements)
        self.k_axes = [axis for contraction in self.contractions for axis in contraction]
        # The groups of rows are planned as a batch of matmuls of the mean size.
        self.group_count = math.prod(map(count_active_groups, kernel.group_indices))
        self.row_count = -(-get_extent(self.m) // self.group_count)
        batch_axes = [axis for axis in analysis.axis_order if axis not in (self.m, self.n, *self.k_axes)]
        self.axis_order = (*batch_axes, self.m, *self.k_axes, self.n)
        self.grid_axes = tuple(axis for axis in self.axis_order if axis not in analysis.serial_axes)
        self.operand_bytes = {load: get_access_bytes(load) for load in kernel.dot_operands}
        self.dot_seconds = cost_model.estimate_dot_seconds(kernel.dots)
        self.memory_seconds = cost_model.estimate_memory_seconds(kernel.accesses)
        epilogue_memory_seconds = self.memory_seconds - cost_model.estimate_memory_seconds(kernel.dot_operands)
        self.prologue_seconds = {x: cost_model.estimate_value_seconds(x) for x in get_prologues(kernel)}
        vector_seconds = cost_model.estimate_vector_seconds(kernel) - sum(self.prologue_seconds.values())
        self.epilogue_seconds = max(vector_seconds, epilogue_memory_seconds)

    @abc.abstractmethod
    def create_plan(self) -> Plan: ...

    @abc.abstractmethod
    def _fits(self, tiles: Tiles) -> bool: ...

    def _select_tiled_axis(self, axes: Axes) -> Axis:
        """Return the innermost of `axes` that fills a tile. The others become batch axes."""
        ordered = [axis for axis in reversed(self.analysis.axis_order) if axis in axes]
        return max(ordered, key=lambda axis: min(get_extent(axis), 64))

    def _to_tiles(self, shape: TileShape) -> Tiles:
        tiles = {**dict.fromkeys(self.axis_order, 1), self.m: shape.m, self.n: shape.n}
        for dot in sorted(self.kernel.dots, key=lambda dot: -dot.lhs.dtype.itemsize):
            tiles |= distribute_k_tile(dot, shape.k)
        return tiles

    def _count_tiles(self, tiles: Tiles, axes: Iterable[Axis]) -> int:
        """Return the number of tiles along `axes` in one group of rows."""
        return math.prod(-(-(self.row_count if x is self.m else get_extent(x)) // tiles[x]) for x in axes)

    def _count_accumulators(self, tiles: Tiles) -> int:
        return tiles[self.m] * tiles[self.n] * len(self.kernel.dots)

    def _get_operand_tile_bytes(self, tiles: Tiles, stage_count: int) -> int:
        """Return the on-chip bytes of the operands. One that changes in a loop has `stage_count` buffers."""
        looped = {axis for axis in self.analysis.serial_axes if tiles[axis] < get_extent(axis)}
        computed_bytes = sum(
            math.prod(tiles[axis] for axis in x.axes) * x.dtype.itemsize for x in self.prologue_seconds
        )
        return computed_bytes + sum(
            math.prod(tiles[axis] for axis in load.axes)
            * load.dtype.itemsize
            * (stage_count if load.axes & looped or not looped else 1)
            for load in self.kernel.dot_operands
        )

    def _count_passes(self, tiles: Tiles) -> int:
        is_persistent = all(fits_in_one_tile(axis, tiles[axis]) for axis in self.analysis.reduction_axes)
        return 1 if is_persistent else self.analysis.pass_count

    def _get_splittable_axis(self, tiles: Tiles) -> Axis | None:
        """Return the reduction axis of the epilogue if it has one, and otherwise K."""
        axes = list(self.analysis.reduction_axes or self.k_axes[:1])
        is_forbidden = any(axis.split_index for axis in self.axis_order) or self.overrides.programs_per_core == 0
        is_possible = len(axes) == len(self.contractions) == 1 and self._count_passes(tiles) == 1
        return axes[0] if is_possible and not is_forbidden and not self.kernel.group_indices else None

    def _count_reads(self, tiles: Tiles, operand: Value) -> int:
        """An operand is read once per tile of the other side, unless it stays on chip along a reduced row."""
        holds_k = all(tiles[k] >= get_extent(k) for k in self.k_axes)
        repeated_axes = self.analysis.iteration_axes - (self.analysis.reduction_axes if holds_k else frozenset())
        return self._count_tiles(tiles, repeated_axes - operand.axes)

    def _combine_seconds(self, tiles: Tiles, dot_seconds: float) -> float:
        """Return the time of the dots and the epilogue together."""
        return self.cost_model.overlap(dot_seconds, self.epilogue_seconds)

    def _get_occupancy(self, tiles: Tiles, program_count: int, core_utilization: float) -> float:
        return core_utilization

    def estimate_time(self, tiles: Tiles) -> tuple[float, int]:
        """Return the estimated seconds with the best number of splits, and that number."""
        chip, main_axes = self.chip, (self.m, self.n, *self.main_contraction)
        padded_count = (
            self.group_count * self._count_tiles(tiles, main_axes) * math.prod(map(tiles.__getitem__, main_axes))
        )
        padding = padded_count / math.prod(map(get_extent, main_axes))
        result_bytes = 4 * sum(math.prod(map(get_extent, dot.axes)) for dot in self.kernel.dots)
        l2_bytes = sum(size * self._count_reads(tiles, load) for load, size in self.operand_bytes.items())
        l2_bytes += 2 * result_bytes * self.uses_workspace
        # With small tiles, the matrix unit waits for operands.
        tile_efficiency = min(
            1.0, (self._count_accumulators(tiles) / chip.full_rate_tile_elements) ** self.tile_exponent
        )
        dot_seconds = self.dot_seconds * padding / (chip.template_efficiency * tile_efficiency)
        dot_seconds += sum(seconds * self._count_reads(tiles, x) for x, seconds in self.prologue_seconds.items())
        work_seconds = max(self._combine_seconds(tiles, dot_seconds), l2_bytes / chip.l2_bandwidth)
        work_seconds *= self._count_passes(tiles)
        tile_count = self.group_count * self._count_tiles(tiles, self.grid_axes)
        split_axis = self._get_splittable_axis(tiles)

        def estimate_seconds(split_count: int) -> float:
            program_count = tile_count * split_count
            utilization = program_count / (-(-program_count // chip.cube_cores) * chip.cube_cores)
            bounds = (
                work_seconds / self._get_occupancy(tiles, program_count, utilization),
                self.memory_seconds / min(1.0, 1.5 * utilization),
                MIN_ITERATION_SECONDS * count_tiles(tiles, self.analysis.serial_axes) / split_count,
            )
            seconds = max(bounds) * self.slowdown + LAUNCH_SECONDS
            partial_seconds = 0 if self.analysis.reduction_axes else 2 * split_count * result_bytes / chip.l2_bandwidth
            return seconds if split_count == 1 else 1.05 * seconds + partial_seconds + LAUNCH_SECONDS

        max_count = min(count_tiles(tiles, [split_axis]) // 2, chip.cube_cores) if split_axis is not None else 1
        counts = {1, *(wave_count * chip.cube_cores // tile_count for wave_count in (1, 2, 4, 8, 16))}
        return min((estimate_seconds(count), count) for count in {max(min(count, max_count), 1) for count in counts})

    def _get_k_tile_candidates(self) -> list[int]:
        burst_count = 2 if self.row_count <= 32 else 1  # with few rows, the other operand streams from memory
        largest_load = max(self.operand_bytes, key=self.operand_bytes.__getitem__, default=None)
        itemsize = min(x.dtype.itemsize for x in (self.kernel.dots[0].lhs, largest_load) if x)
        max_tile = burst_count * self.chip.burst_bytes // itemsize
        return list_tile_sizes(self.main_contraction, min(max_tile, 512 if itemsize == 1 else 256))

    def select_tiles(self) -> Tiles:
        if self.overrides.matmul_tile:
            return self._to_tiles(TileShape(*self.overrides.matmul_tile))
        max_rows = 128 if self.group_count == 1 else min(128, max(next_power_of_two(2 * self.row_count), MIN_TILE))
        lengths = list_tile_sizes([self.m], max_rows), list_tile_sizes([self.n], 256)
        shapes = itertools.starmap(TileShape, itertools.product(*lengths, set(self._get_k_tile_candidates())))
        candidates = list(filter(self._fits, map(self._to_tiles, shapes)))

        def get_rank(tiles: Tiles) -> tuple[float, int]:
            return round(math.log(self.estimate_time(tiles)[0]), 2), -math.prod(tiles[k] for k in self.main_contraction)

        return min(candidates or [self._to_tiles(TileShape(MIN_TILE, MIN_TILE, MIN_TILE))], key=get_rank)

    def _create_base_plan(self, persistent_grid: bool, swizzles: bool) -> Plan:
        tiles = self.select_tiles()
        serial_axes = [axis for axis in self.axis_order if axis in self.analysis.reduction_axes] + self.k_axes
        if self.kernel.group_indices:  # each target has one way to find a tile's group
            swizzles = False
        elif self.overrides.persistent_grid is not None:
            persistent_grid = self.overrides.persistent_grid
        order = "persistent grid" if persistent_grid else "one tile per program"
        return Plan(
            self.axis_order,
            tiles,
            self.grid_axes,
            tuple(axis for axis in serial_axes if not fits_in_one_tile(axis, tiles[axis])),
            f"matmul template, {order}",
            max_programs=self.chip.cube_cores if persistent_grid else None,
            swizzle_group_size=SWIZZLE_GROUP_SIZE if swizzles and self.grid_axes[-2:] == (self.m, self.n) else None,
            accumulates_per_lane=False,
        )

    def select_splits(self, plan: Plan) -> dict[Axis, Split]:
        axis, (_, count) = self._get_splittable_axis(plan.tiles), self.estimate_time(plan.tiles)
        return {axis: create_split(axis, plan.tiles[axis], count)} if axis is not None and count > 1 else {}
