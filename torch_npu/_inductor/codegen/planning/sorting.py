"""Plans a sort kernel: whole rows in each tile, and as many rows as keep every core busy."""

import math

from ...reasons import Reason, ReasonCode
from ...target.chips import KB, AscendChip, Chip
from ..ir import sizes
from ..ir.analysis import analyze, get_memory_order
from ..ir.nodes import Axis, Kernel, Load, Store
from ..ir.sorting import ArgSort, get_batch_axes
from .ascend_tiling import COMPILE_OPTIONS
from .footprint import Footprint
from .plan import Plan, PlanOverrides, Split, Tiles, count_tiles, get_extent, next_power_of_two
from .sort_algorithms import (
    MAX_UB_UTILIZATION,
    SortFootprint,
    get_block_count_tile,
    get_row_tile,
    list_sorted_lengths,
    should_extract_maxima,
)

MAX_GPU_TILE_BYTES = 512 * KB
# The elements of all rows of a tile. More rows would amortize nothing, and an Ascend sort would take more merges.
MAX_ASCEND_TILE_ELEMENTS, MAX_EXTRACTION_TILE_ELEMENTS, MAX_GPU_TILE_ELEMENTS = 2048, 8192, 1024


class SortPlanner:
    def __init__(self, kernel: Kernel, chip: Chip, overrides: PlanOverrides) -> None:
        self.kernel, self.chip, self.overrides = kernel, chip, overrides
        self.sorts = [value for value in kernel.values if isinstance(value, ArgSort)]
        batch_axes, order = get_batch_axes(kernel), analyze(kernel).axis_order
        self.grid_axes = tuple(axis for axis in order if axis in batch_axes)
        outer_axes = {axis for sort in self.sorts for axis in sort.along[:-1]}
        self.row_axes = tuple(sorted((x for x in order if x not in batch_axes), key=lambda x: x not in outer_axes))
        self.axis_order = (*self.grid_axes, *self.row_axes)
        self.row_tiles = dict.fromkeys(self.grid_axes, 1) | {x: get_row_tile(int(x.size), chip) for x in self.row_axes}
        self.row_tiles |= {axis: get_block_count_tile(int(axis.size), chip) for axis in outer_axes}

    def _get_tiles(self, row_count: int) -> Tiles:
        return self.row_tiles | dict.fromkeys(self.grid_axes[-1:], row_count)

    def _count_sorted_elements(self) -> int:
        """Return the length of the longest sort of one row."""
        shapes = [
            (math.prod(map(self.row_tiles.__getitem__, x.along)), self.row_tiles[x.rank], x.is_stable)
            for x in self.sorts
        ]
        return max((length for shape in shapes for length in list_sorted_lengths(*shape)), default=0)

    def _estimate_bytes(self, row_count: int) -> int:
        tiles = self._get_tiles(row_count)
        if not isinstance(self.chip, AscendChip):
            return Footprint(self.kernel, self.axis_order).estimate_bytes(tiles)
        return SortFootprint(self.kernel, self.axis_order, self.chip).estimate_peak_bytes(tiles)

    def _fits(self, row_count: int, scale: float = 1) -> bool:
        limit = self.chip.ub_bytes * MAX_UB_UTILIZATION if isinstance(self.chip, AscendChip) else MAX_GPU_TILE_BYTES
        return self._estimate_bytes(row_count) <= limit * scale

    def _is_contiguous(self, access: Load | Store, axes: tuple[Axis, ...]) -> bool:
        """Return whether the last of `axes` in `access` is contiguous. Ascend pads the elements of any other copy."""
        last_axis = next((axis for axis in reversed(axes) if axis in access.axes), None)
        is_innermost = get_memory_order(access)[:1] == [last_axis]
        return last_axis is None or (is_innermost and access.address.affine.strides[last_axis] == 1)

    def get_fusion_rejection_reason(self) -> Reason | None:
        for access in self.kernel.accesses if self.chip.is_ascend else ():
            if not self._is_contiguous(access, self.row_axes):
                message = f"a sort needs contiguous rows, and those of {access.buffer.name} are not"
                return Reason(ReasonCode.INCOMPATIBLE_ACCESS, message)
        if not self._fits(1):
            message = f"a sort needs whole rows on the chip, and they take {self._estimate_bytes(1)} bytes"
            return Reason(ReasonCode.KERNEL_TOO_LARGE, message)
        return None

    def _get_max_tile_elements(self, row_count: int) -> int:
        if all(should_extract_maxima(sort, row_count, self.chip) for sort in self.sorts):
            return MAX_EXTRACTION_TILE_ELEMENTS
        return MAX_ASCEND_TILE_ELEMENTS if self.chip.is_ascend else MAX_GPU_TILE_ELEMENTS

    def _select_row_count(self) -> int:
        """Return the number of rows of a tile: as many as still leave a tile for each core."""
        chip, tiled_axes = self.chip, (*self.grid_axes[-1:], *self.row_axes)
        is_dense = all(x.address.is_strided and self._is_contiguous(x, tiled_axes) for x in self.kernel.accesses)
        if not self.grid_axes or (chip.is_ascend and not is_dense):
            return 1
        rows = [value.axes for value in self.kernel.values] + [sort.over for sort in self.sorts]
        longest_row = max(math.prod(self.row_tiles[axis] for axis in row) for row in rows)
        program_count = chip.vector_cores * (1 if chip.is_ascend else 8)
        rows_per_program = -(-sizes.count_elements(self.grid_axes) // program_count)
        row_count = next_power_of_two(min(rows_per_program, get_extent(self.grid_axes[-1])))
        while row_count > 1 and (
            row_count * longest_row > self._get_max_tile_elements(row_count)
            or not self._fits(row_count, self.overrides.scale)
        ):
            row_count //= 2
        return row_count

    def _select_num_warps(self, tiles: Tiles, row_count: int) -> int:
        """With few programs, the latency of a sort matters, and each thread takes few elements."""
        has_few_programs = count_tiles(tiles, self.grid_axes) <= 2 * self.chip.vector_cores
        sort_threads = row_count * self._count_sorted_elements() // (2 if has_few_programs else 8)
        load_threads = max(math.prod(tiles[axis] for axis in value.axes) for value in self.kernel.values) // 32
        return self.overrides.num_warps or min(max(sort_threads // 32, load_threads // 32, 1), 16)

    def create_plan(self) -> Plan:
        tiles = self._get_tiles(row_count := self._select_row_count())
        is_ascend = self.chip.is_ascend
        return Plan(
            self.axis_order,
            tiles,
            self.grid_axes,
            (),
            "sort: each program keeps whole rows on the chip",
            max_programs=self.chip.vector_cores if is_ascend else None,
            hoists_loads=not is_ascend,
            reshapes_reductions=isinstance(self.chip, AscendChip) and self.chip.supports_group_sums,
            footprint_bytes=self._estimate_bytes(row_count),
            compile_options=COMPILE_OPTIONS | {"multibuffer": False}
            if is_ascend
            else {"num_warps": self._select_num_warps(tiles, row_count)},
        )

    def select_splits(self, plan: Plan) -> dict[Axis, Split]:
        return {}
