"""Tiles and loops for two chained matmuls, whose intermediate result stays in one tile per program."""

import abc
import itertools
import math
from collections.abc import Iterable

from ...target.chips import Chip
from ..ir import sizes
from ..ir.analysis import analyze, find_chain, get_access_bytes, get_dot_sides
from ..ir.nodes import Axis, Kernel
from .cost_model import LAUNCH_SECONDS, CostModel
from .matmul import MIN_TILE, TileShape, distribute_k_tile, list_tile_sizes
from .plan import Plan, PlanOverrides, Split, Tiles, count_tiles, fits_in_one_tile, get_extent, next_power_of_two

MAX_INNER_SIZE = 256


def has_small_inner_axis(kernel: Kernel) -> bool:
    """Return whether one tile holds the inner axis of the chain in `kernel` at every size."""
    chain = find_chain(kernel)
    return chain is not None and sizes.is_statically_true(chain.inner_axis.size <= MAX_INNER_SIZE)


class ChainPlanner(abc.ABC):
    """A program computes one tile of the first product, and then loops over the tiles of the second."""

    def __init__(self, kernel: Kernel, chip: Chip, overrides: PlanOverrides, cost_model: CostModel) -> None:
        chain, order = find_chain(kernel), analyze(kernel).axis_order
        assert chain is not None
        self.kernel, self.chain, self.chip, self.overrides = kernel, chain, chip, overrides
        self.cost_model = cost_model
        self.m = max((axis for axis in reversed(order) if axis in chain.shared_axes), key=get_extent)
        self.inner, self.n = chain.inner_axis, chain.outer_axis
        # The rows of each result precede its columns.
        first_axes = [self.m, *chain.first.along, self.inner][:: 1 if self.m in get_dot_sides(chain.first)[0] else -1]
        tiled_axes = [*first_axes, self.n] if self.m in get_dot_sides(chain.second)[0] else [self.n, *first_axes]
        batch_axes = [axis for axis in order if axis not in tiled_axes]
        self.axis_order, self.grid_axes = (*batch_axes, *tiled_axes), (*batch_axes, self.m)
        self.dot_seconds = cost_model.estimate_dot_seconds(kernel.dots) / chip.template_efficiency
        self.vector_seconds = cost_model.estimate_vector_seconds(kernel)
        self.memory_seconds = cost_model.estimate_memory_seconds(kernel.accesses)

    @abc.abstractmethod
    def _fits(self, tiles: Tiles) -> bool: ...

    @abc.abstractmethod
    def _estimate_waiting_seconds(self, tiles: Tiles) -> float:
        """Return the time that the slowest core waits for loads and for its other units."""

    @abc.abstractmethod
    def create_plan(self) -> Plan: ...

    def _count_elements(self, tiles: Tiles, axes: Iterable[Axis]) -> int:
        return math.prod(tiles[axis] for axis in axes)

    def _count_accumulators(self, tiles: Tiles) -> int:
        return tiles[self.m] * (tiles[self.inner] + tiles[self.n])

    def _get_operand_tile_bytes(self, tiles: Tiles) -> int:
        return sum(
            self._count_elements(tiles, x.axes) * x.dtype.itemsize for dot in self.kernel.dots for x in dot.inputs
        )

    def estimate_seconds(self, tiles: Tiles) -> float:
        chip, program_count = self.chip, count_tiles(tiles, self.grid_axes)
        utilization = program_count / (-(-program_count // chip.cube_cores) * chip.cube_cores)
        l2_bytes = sum(
            get_access_bytes(load) * count_tiles(tiles, set(self.grid_axes) - load.axes) for load in self.kernel.loads
        )
        tile_efficiency = min(1.0, math.sqrt(self._count_accumulators(tiles) / chip.full_rate_tile_elements))
        compute_seconds = self.cost_model.overlap(self.dot_seconds / tile_efficiency, self.vector_seconds)
        work_seconds = max(compute_seconds * tiles[self.inner] / get_extent(self.inner), l2_bytes / chip.l2_bandwidth)
        core_seconds = work_seconds / utilization + self._estimate_waiting_seconds(tiles)
        return max(core_seconds, self.memory_seconds / min(1.0, 1.5 * utilization)) + LAUNCH_SECONDS

    def _to_tiles(self, shape: TileShape) -> Tiles:
        inner_size = get_extent(self.inner) if self.inner.size.is_Integer else MAX_INNER_SIZE
        return {
            **dict.fromkeys(self.axis_order, 1),
            **distribute_k_tile(self.chain.first, shape.k),
            **{self.m: shape.m, self.n: shape.n, self.inner: max(next_power_of_two(inner_size), MIN_TILE)},
        }

    def select_tiles(self) -> Tiles | None:
        """Return None if no tiles fit on the chip."""
        lengths = ([self.m], 128), ([self.n], 256), (self.chain.first.along, 256)
        shapes = itertools.starmap(TileShape, itertools.product(*itertools.starmap(list_tile_sizes, lengths)))
        return min(filter(self._fits, map(self._to_tiles, shapes)), key=self.estimate_seconds, default=None)

    def _create_base_plan(self, max_programs: int | None) -> Plan:
        tiles = self.select_tiles() or self._to_tiles(TileShape(MIN_TILE, MIN_TILE, MIN_TILE))
        loop_axes = tuple(x for x in (*self.chain.first.along, self.n) if not fits_in_one_tile(x, tiles[x]))
        return Plan(
            self.axis_order,
            tiles,
            self.grid_axes,
            loop_axes,
            "chained matmuls",
            max_programs,
            accumulates_per_lane=False,
        )

    def select_splits(self, plan: Plan) -> dict[Axis, Split]:
        return {}
