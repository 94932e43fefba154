"""What all targets share in the planning of pointwise work, reductions and scans."""

import abc
import math

from ...target.chips import Chip
from ..ir import sizes
from ..ir.analysis import analyze, get_access_bytes, get_memory_order
from ..ir.nodes import Axes, Axis, Kernel, Scan
from .cost_model import LAUNCH_SECONDS
from .plan import (
    Plan,
    PlanOverrides,
    Split,
    Tiles,
    count_tiles,
    fits_in_one_tile,
    get_extent,
    next_power_of_two,
)

MAX_TILE_RANK = 4
MIN_DYNAMIC_TILE = 64  # of the innermost axis, whose size may grow


class TilePlanner(abc.ABC):
    """The constraints on a kernel's tiles. A subclass selects `tiles`."""

    def __init__(self, kernel: Kernel, chip: Chip, overrides: PlanOverrides) -> None:
        self.kernel, self.chip, self.overrides = kernel, chip, overrides
        self.analysis = analysis = analyze(kernel)
        self.split_indices = [axis.split_index for axis in kernel.axes if axis.split_index is not None]
        self.scans = [op for op in analysis.axis_ops if isinstance(op, Scan)]
        self.axis_order = tuple(sorted(self._order_axes(), key=lambda axis: axis not in self.split_indices))
        self.grid_axes = tuple(axis for axis in self.axis_order if axis not in analysis.serial_axes)
        self.accesses = sorted(kernel.accesses, key=get_access_bytes, reverse=True)
        self.total_bytes = sum(map(get_access_bytes, self.accesses))
        self.tiles: Tiles = dict.fromkeys(self.axis_order, 1)
        self.scalar_axes = {*self.split_indices, *self._find_scalar_axes()}

    @abc.abstractmethod
    def create_plan(self) -> Plan: ...

    @abc.abstractmethod
    def select_splits(self, plan: Plan) -> dict[Axis, Split]: ...

    @abc.abstractmethod
    def fits_persistent_reduction(self) -> bool:
        """Return whether one tile can hold a row."""

    def _order_axes(self) -> tuple[Axis, ...]:
        return self.analysis.axis_order

    def _find_scalar_axes(self) -> set[Axis]:
        """Return the axes whose tiles must be 1."""
        axes = {axis for store in self.kernel.stores for axis in store.axes - store.address.axes}
        for scan in self.scans:
            axes.update(scan.along[:-1])
        return axes

    # Queries about tiles.

    def _get_max_tile(self, axis: Axis) -> int:
        if axis in self.scalar_axes:
            return 1
        if (axis.split_size if axis.split_size is not None else axis.size).free_symbols:
            return next_power_of_two(max(get_extent(axis), MIN_DYNAMIC_TILE if axis is self.axis_order[-1] else 2))
        return self._round_tile(axis)

    def _round_tile(self, axis: Axis) -> int:
        """Return the tile that holds all of an axis of static size."""
        return next_power_of_two(get_extent(axis))

    def _get_tile_rank(self, tiles: Tiles) -> int:
        return max(sum(tiles[axis] > 1 for axis in axes) for axes in self.analysis.tile_axis_sets)

    def _is_contiguous_axis(self, axis: Axis) -> bool:
        return any(get_memory_order(access)[:1] == [axis] for access in self.accesses)

    def _sort_loop_axes(self, axes: Axes) -> tuple[Axis, ...]:
        """Return `axes` in the order of their loops, outermost first."""
        scan_axes = [axis for scan in self.scans for axis in scan.along]

        def get_nesting_depth(axis: Axis) -> tuple[bool, int]:
            return axis not in self.analysis.cross_row_axes, scan_axes.index(axis) if axis in scan_axes else -1

        return tuple(sorted((axis for axis in self.axis_order if axis in axes), key=get_nesting_depth))

    def _get_loop_axes(self) -> tuple[Axis, ...]:
        serial_axes = self._sort_loop_axes(self.analysis.serial_axes)
        return tuple(axis for axis in serial_axes if not fits_in_one_tile(axis, self.tiles[axis]))

    def _describe(self) -> str:
        if not self.analysis.reduction_axes:
            return "pointwise"
        if not self.analysis.reduction_axes.intersection(self._get_loop_axes()):
            return "persistent reduction: each row fits in one tile and is read once"
        return "looped reduction: each program iterates over the tiles of its rows"

    def _get_splittable_axes(self, loop_axes: tuple[Axis, ...], tiles: Tiles) -> list[Axis]:
        """Return those of `loop_axes` that can be split among programs, the one with the most tiles first."""
        allowed = self.analysis.cross_row_axes or (self.analysis.scan_axes[:1] if self.scans else loop_axes)
        return sorted((axis for axis in loop_axes if axis in allowed), key=lambda axis: -count_tiles(tiles, [axis]))

    def _may_need_split_later(self) -> bool:
        """Return whether a dynamic reduction size may grow while the number of programs cannot."""
        axes = self.analysis.cross_row_axes or self.analysis.reduction_axes
        has_static_grid = not any(axis.size.free_symbols for axis in self.grid_axes)
        return has_static_grid and any(axis.size.free_symbols for axis in axes) and sizes.count_elements(axes) >= 1024


def has_enough_rows(kernel: Kernel, chip: Chip) -> bool:
    """Return whether the rows of a cross-row reduction occupy every core, or are too small for that to matter."""
    analysis = analyze(kernel)
    row_count = math.prod(map(get_extent, outer_axes := analysis.iteration_axes - analysis.reduction_axes))
    if (last_axis := analysis.axis_order[-1]) in outer_axes:  # contiguous elements go to the same program
        row_count //= min(get_extent(last_axis), chip.burst_bytes // 4)
    row_seconds = sum(map(get_access_bytes, kernel.accesses)) / row_count / (chip.memory_bandwidth / chip.vector_cores)
    return row_count >= chip.vector_cores or row_seconds <= 2 * LAUNCH_SECONDS
