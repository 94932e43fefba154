"""Heuristics for GPUs: many programs with one small tile each. benchmarks/plan_overrides.py measures the constants."""

import math
from collections import Counter

from ...target.chips import KB, GpuChip
from ..ir import sizes
from ..ir.analysis import get_access_bytes, get_memory_order, has_aligned_rows
from ..ir.nodes import Axis, Kernel, Reduce
from ..ir.reductions import get_simple_kind
from .cost_model import LAUNCH_SECONDS
from .footprint import Footprint
from .plan import (
    AlignmentPeel,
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
from .tiling import MAX_TILE_RANK, TilePlanner

MAX_SPLIT_TILE = 2048
MIN_PROGRAM_BYTES = KB  # below this traffic per program, fewer programs are faster
MIN_CORE_OCCUPANCY = 1.5  # programs per core below which a single-pass reduction is split


class GpuTilePlanner(TilePlanner):
    """Grows the tiles from 1 in steps."""

    chip: GpuChip

    def __init__(self, kernel: Kernel, chip: GpuChip, overrides: PlanOverrides) -> None:
        super().__init__(kernel, chip, overrides)
        self.footprint = Footprint(kernel, self.axis_order)
        self.large_accesses = [
            x for x in self.accesses if get_access_bytes(x) * 8 >= get_access_bytes(self.accesses[0])
        ]
        self.is_outer_reduction = bool(self.analysis.serial_axes) and self.axis_order[-1] in self.grid_axes
        self.is_persistent_reduction = False

    def _order_axes(self) -> tuple[Axis, ...]:
        """Triton assigns warps to the last dimension, then from the first. They should not share a reduction."""
        order = self.analysis.axis_order
        if self.scans:
            return order
        return (*sorted(order[:-1], key=lambda axis: axis in self.analysis.serial_axes), *order[-1:])

    @property
    def program_count(self) -> int:
        return count_tiles(self.tiles, self.grid_axes)

    def _count_tile_elements(self, tiles: Tiles) -> int:
        return max(math.prod(tiles[axis] for axis in axes) for axes in self.analysis.tile_axis_sets)

    def _has_online_softmax(self) -> bool:
        return any(isinstance(op, Reduce) and op.kind == "softmax" for op in self.analysis.axis_ops)

    @property
    def _row_length(self) -> int:
        return sizes.count_elements(self.analysis.reduction_axes)

    def _rereads_rows(self) -> bool:
        is_other = self.is_persistent_reduction or self.is_outer_reduction or self.scans or self.analysis.cross_row_axes
        return self.analysis.pass_count > 1 and not is_other

    def _uses_one_warp_per_row(self) -> bool:
        """Return whether a multi-pass reduction has at least 8 rows per core, of at most 2,048 elements."""
        has_many_rows = sizes.count_elements(self.grid_axes) >= 8 * self.chip.vector_cores
        return self._rereads_rows() and has_many_rows and self._row_length <= 2048

    def _get_max_tile_elements(self) -> int:
        analysis, is_outer = self.analysis, self.is_outer_reduction
        if not analysis.serial_axes:
            innermost_axes = {order[0] for access in self.accesses if len(order := get_memory_order(access)) > 1}
            return 8192 if len(innermost_axes) > 1 else max(2048 // self.footprint.min_itemsize, 1024)
        if analysis.cross_row_axes:
            return 4096 if self.is_persistent_reduction or analysis.pass_count == 1 else 2048
        if is_outer and not self.scans and analysis.pass_count == 1:
            return 2048
        if self.split_indices:
            return 4096 if is_outer else 2048
        if self.is_persistent_reduction and not is_outer:
            return 2048
        if self._uses_one_warp_per_row():
            return 256
        if analysis.pass_count > 1 and not self.scans:
            # With few concurrent programs, their rows are still in L2 for the next pass.
            return 8192 if is_outer else min(max(next_power_of_two(self._row_length), 2048), 16384)
        return 2048 if self.scans and not is_outer else 4096

    def _fits(self, tiles: Tiles) -> bool:
        scale = self.overrides.scale
        has_long_rows = self._rereads_rows() and self._row_length > 65536  # L2 holds only a few of them
        max_elements = max(self._get_max_tile_elements() * scale, self._count_tile_elements(self.tiles))
        return (
            self._get_tile_rank(tiles) <= MAX_TILE_RANK
            and self.footprint.estimate_bytes(tiles) <= self.chip.register_bytes * max(scale, 2 if has_long_rows else 1)
            and self._count_tile_elements(tiles) <= max_elements
        )

    def _fits_persistent_reduction(self, tiles: Tiles, saves_a_pass: bool) -> bool:
        row, limit = self.analysis.reduction_axes, 16384 if saves_a_pass else 4096
        # A row of several axes is padded along each. Half-empty registers are still cheaper than a second pass.
        is_padded = saves_a_pass and self.axis_order[-1] in row and len(row) > 1
        padding = 2 if is_padded and limit // 2 < self._row_length <= limit else 1
        max_elements, register_factor = (
            (65536, 4) if self.overrides.persistent_reduction else (limit * padding, 2 * padding)
        )
        fits_registers = self.footprint.estimate_bytes(tiles) <= self.chip.register_bytes * register_factor
        return self._count_tile_elements(tiles) <= max_elements and fits_registers

    def _select_contiguous_bytes(self) -> int:
        burst_bytes = self.chip.burst_bytes
        if not self.is_outer_reduction:
            return burst_bytes
        if self.analysis.pass_count > 1:
            return burst_bytes // 2  # so that more of the columns stay in L2
        if not self.scans:
            # With few rows, each thread reduces whole columns instead of exchanging partial results.
            row_count = next_power_of_two(sizes.count_elements(self.analysis.serial_axes))
            return min(max(32 * KB // row_count, burst_bytes), 2 * KB)
        return burst_bytes * (2 if all(get_simple_kind(scan.combine) for scan in self.scans) else 1)

    def _should_grow_serial_tile(self, axis: Axis) -> bool:
        """A GPU computes all lanes of a tile, and doubling a small odd number of tiles would mask many."""
        has_odd_count = count_tiles(self.tiles, [axis]) in (3, 5, 7, 9)
        return not (has_odd_count and not self.scans and self._count_tile_elements(self.tiles) >= 2048)

    def _count_threads(self) -> int:
        analysis, element_count = self.analysis, self._count_tile_elements(self.tiles)
        is_other = self.is_outer_reduction or self.scans or analysis.cross_row_axes or self.split_indices
        if self.is_persistent_reduction and not is_other:
            # Fewer warps per row synchronize less. Loads that are not vectorized spread a row over more warps.
            last_axis = self.axis_order[-1]
            is_vectorized = all(
                get_memory_order(x)[:1] == [last_axis] and has_aligned_rows(x) for x in self.large_accesses
            )
            store_count = max(Counter(store.buffer for store in self.kernel.stores).values())
            per_thread = 64 if not is_vectorized and self._row_length <= 128 else 32
            return next_power_of_two(store_count) * element_count // per_thread
        if self._uses_one_warp_per_row():
            return 32
        is_cross_row = analysis.cross_row_axes and self.is_persistent_reduction
        is_inner = not self.is_outer_reduction and not is_cross_row and element_count <= 4096
        per_thread = 64 if not analysis.serial_axes else 16 if is_inner else 32
        return min(max(element_count // per_thread, 128), element_count // 2)

    def _select_num_warps(self) -> int:
        thread_count, has_loops = self._count_threads(), bool(self._get_loop_axes())
        concurrent_programs = (2 if self.analysis.serial_axes else 8) * self.chip.vector_cores
        if self.program_count <= concurrent_programs and not has_loops:  # latency-bound
            thread_count = max(thread_count, min(self._count_tile_elements(self.tiles), 256))
        if self.is_outer_reduction and not (self.scans or has_loops):
            # Warps that share a column exchange it through shared memory, which is slower than loading a wide tile.
            vector_count = self.tiles[self.axis_order[-1]] * self.footprint.min_itemsize // 16
            thread_count = min(thread_count, vector_count) if vector_count >= 32 else thread_count
        # Each thread's share of the live values must fit in its registers.
        thread_count = max(thread_count, next_power_of_two(self.footprint.estimate_bytes(self.tiles) // 1024))
        return self.overrides.num_warps or min(max(thread_count // 32, 1), 16)

    def _select_num_stages(self, loop_axes: tuple[Axis, ...]) -> int | None:
        """With too few programs to hide memory latency, each prefetches."""
        if self.overrides.num_stages or not loop_axes:
            return self.overrides.num_stages
        has_few_programs = self.program_count <= 4 * self.chip.vector_cores
        tile_bytes = sum(math.prod(self.tiles[a] for a in x.axes) * x.dtype.itemsize for x in self.kernel.loads)
        has_long_rows = self.analysis.cross_row_axes and loop_axes[-1] in self.analysis.reduction_axes
        is_long_loop = count_tiles(self.tiles, loop_axes[-1:]) > 2
        return 3 if has_few_programs and is_long_loop and tile_bytes <= 32 * KB and not has_long_rows else None

    def _select_thread_run_lengths(self) -> Tiles:
        """Triton assigns rows to threads round-robin, which is the worst order for a scan along the rows."""
        if len(self.analysis.scan_axes) != 1 or not self.overrides.interleaves_scan:
            return {}
        (axis,) = self.analysis.scan_axes
        inner_axes = self.axis_order[self.axis_order.index(axis) + 1 :]
        width = math.prod(self.tiles[inner] for inner in inner_axes if inner in self.grid_axes)
        vector_width = min(16 // self.footprint.min_itemsize, self.tiles[self.axis_order[-1]])
        run_count = max(32 * self._select_num_warps() * vector_width // width, 2)
        return {axis: self.tiles[axis] // run_count} if width > 1 and self.tiles[axis] > run_count else {}

    def _select_alignment_peel(self, loop_axes: tuple[Axis, ...]) -> AlignmentPeel | None:
        """A GPU loads 16 bytes at a time only from an aligned address, and only if no mask divides them."""
        largest = self.accesses[0]
        if self.scans or not loop_axes or has_aligned_rows(largest):
            return None
        axis, address = loop_axes[-1], largest.address
        is_contiguous = address.is_strided and address.affine.strides.get(axis) == 1
        is_one_row = all(self.tiles[other] == 1 for other in largest.axes - {axis})
        if not (is_contiguous and is_one_row and get_extent(axis) >= 2 * self.tiles[axis]):
            return None
        min_itemsize = min(access.buffer.dtype.itemsize for access in self.accesses if access.address == address)
        return AlignmentPeel(axis, address.index - axis, 16 // min_itemsize)

    def create_plan(self) -> Plan:
        if self.axis_order:
            self._try_persistent_reduction()
            self._ensure_coalescing(self._select_contiguous_bytes())
            self._shrink_columns()
            self._grow_serial_tiles()
            if self.is_outer_reduction or not self._get_loop_axes() or self._count_tile_elements(self.tiles) < 2048:
                self._grow_grid_tiles()
        analysis, loop_axes, per_lane = self.analysis, self._get_loop_axes(), self.overrides.accumulates_per_lane
        return Plan(
            self.axis_order,
            self.tiles,
            self.grid_axes,
            loop_axes,
            self._describe(),
            max_programs=self.chip.vector_cores if self.overrides.persistent_grid else None,
            accumulates_per_lane=(self.is_outer_reduction or not self._has_online_softmax())
            if per_lane is None
            else per_lane,
            num_stages=self._select_num_stages(loop_axes),
            thread_run_lengths=self._select_thread_run_lengths(),
            uses_eviction_policy=analysis.pass_count > 1 and not analysis.reduction_axes.isdisjoint(loop_axes),
            hoists_loads=True,
            alignment_peel=self._select_alignment_peel(loop_axes),
            footprint_bytes=self.footprint.estimate_bytes(self.tiles),
            compile_options={"num_warps": self._select_num_warps()},
        )

    def _get_programs_per_core(self) -> int:
        if self.analysis.needs_persistent_reduction:  # each split stores a row of partial results
            return 2 if self._row_length > 512 else 4
        return 4 if self.is_outer_reduction else 8

    def _select_split_count(self, programs_per_core: float) -> int:
        return int(self.chip.vector_cores * programs_per_core) // self.program_count

    def _get_split_tile(self, axis: Axis, tile: int) -> tuple[int, int]:
        return min(tile, MAX_SPLIT_TILE), min(tile, MAX_SPLIT_TILE)

    def _round_split_count(self, count: float) -> int:
        return round(count)

    # Steps that grow or shrink the tiles.

    def _double_tile(self, axis: Axis, limit: float = math.inf) -> bool:
        tile = min(2 * self.tiles[axis], self._get_max_tile(axis))
        if tile <= self.tiles[axis] or self.tiles[axis] >= limit or not self._fits({**self.tiles, axis: tile}):
            return False
        self.tiles[axis] = tile
        return True

    def _get_min_column_tile(self) -> int:
        contiguous_bytes = self.overrides.contiguous_bytes or self.chip.burst_bytes // 4
        return max(contiguous_bytes // self.footprint.min_itemsize, 1)

    def _try_persistent_reduction(self) -> None:
        """Hold each row in one tile, so that it is read once for any number of passes."""
        analysis, last_axis = self.analysis, self.axis_order[-1]
        row = analysis.reduction_axes
        tiles = {**self.tiles, **{axis: self._get_max_tile(axis) for axis in row}}
        if not row or not all(fits_in_one_tile(axis, tiles[axis]) for axis in row):
            return
        is_required = analysis.needs_persistent_reduction
        is_useless = analysis.pass_count == 1 and last_axis not in row
        if not is_required and (self.overrides.persistent_reduction is False or is_useless):
            return
        if last_axis not in row:
            tiles[last_axis] = min(self._get_max_tile(last_axis), self._get_min_column_tile())
        fits = self._fits_persistent_reduction(tiles, saves_a_pass=analysis.pass_count > 1 or is_required)
        if fits or analysis.uses_row_results_across_rows:
            self.tiles, self.is_persistent_reduction = tiles, fits

    def _ensure_coalescing(self, contiguous_bytes: int) -> None:
        """Grow the tiles until each large access covers `contiguous_bytes` at a time."""
        limits: dict[Axis, int] = {}
        for access in self.large_accesses:
            remaining = (self.overrides.contiguous_bytes or contiguous_bytes) // access.buffer.dtype.itemsize
            for axis in get_memory_order(access):
                limits[axis] = max(limits.get(axis, 1), remaining)
                if (remaining := remaining // get_extent(axis)) <= 1:
                    break
        while sum(self._double_tile(axis, limit) for axis, limit in limits.items()):
            pass

    def _shrink_columns(self) -> None:
        """Shrink an outer reduction's innermost tile until there are enough programs, unless a split is cheaper."""
        if self.is_outer_reduction and (self.scans or self.analysis.pass_count > 1 or not self._is_split_profitable()):
            axis, min_tile = self.axis_order[-1], self._get_min_column_tile()
            while self.program_count < 0.8 * self.chip.vector_cores and self.tiles[axis] >= 2 * min_tile:
                self.tiles[axis] = next_power_of_two(self.tiles[axis]) // 2

    def _grow_serial_tiles(self) -> None:
        for axis in reversed(self.axis_order):
            while axis not in self.grid_axes and self._should_grow_serial_tile(axis) and self._double_tile(axis):
                pass

    def _grow_grid_tiles(self) -> None:
        def has_too_many_programs() -> bool:
            count = self.program_count
            return count >= 2 * self.chip.vector_cores or self.total_bytes < MIN_PROGRAM_BYTES * count

        for axis in reversed(self.grid_axes):
            while has_too_many_programs() and self._double_tile(axis):
                pass

    # Splitting a reduction or a scan among programs.

    def _is_split_profitable(self) -> bool:
        """Return whether one program's traffic takes longer than two launches."""
        core_bandwidth = self.chip.memory_bandwidth / self.chip.vector_cores
        return self.total_bytes / self.program_count / core_bandwidth > 2 * LAUNCH_SECONDS

    def select_splits(self, plan: Plan) -> dict[Axis, Split]:
        analysis, core_count = self.analysis, self.chip.vector_cores
        if (programs_per_core := self.overrides.programs_per_core) is None:
            programs_per_core = self._get_programs_per_core()
            rereads_input = bool(self.scans) or analysis.pass_count > 1
            min_programs = core_count * (0.6 if rereads_input else MIN_CORE_OCCUPANCY)
            if analysis.cross_row_axes:
                min_programs = max(min_programs, core_count * programs_per_core / 2)
            if self.program_count >= min_programs or not (self._is_split_profitable() or self._may_need_split_later()):
                return {}
        candidates = self._get_splittable_axes(plan.loop_axes, plan.tiles)
        splits, remaining = {}, self._select_split_count(programs_per_core)
        for axis in candidates:
            tile, granularity = self._get_split_tile(axis, plan.tiles[axis])
            may_grow = axis.size.free_symbols and axis is candidates[-1]
            if (count := remaining if may_grow else min(remaining, -(-get_extent(axis) // tile))) > 1:
                splits[axis] = create_split(axis, granularity, count)
                remaining = self._round_split_count(remaining / splits[axis].count)
        return splits

    def fits_persistent_reduction(self) -> bool:
        self._try_persistent_reduction()
        return self.is_persistent_reduction
