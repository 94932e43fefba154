"""The GPU's cost model and matmul planner."""

import dataclasses
import math

import torch

from ...reasons import Reason
from ...target.chips import GpuChip
from ..ir import sizes
from ..ir.analysis import get_access_bytes, has_aligned_rows
from ..ir.nodes import Kernel, Op, Reduce
from .chain import ChainPlanner
from .cost_model import CostModel
from .gpu import GpuTilePlanner
from .matmul import MIN_ITERATION_SECONDS, MatmulPlanner
from .plan import Plan, PlanOverrides, Tiles, count_tiles
from .tiling import TilePlanner

PROGRAM_START_SECONDS = 1.5e-6  # until a program's first operands arrive
MAX_CONCURRENT_TILE_ELEMENTS = 8192  # the largest result tile of which a multiprocessor runs several at once
MAX_PROLOGUE_TILE_ELEMENTS = 16384  # it is computed in registers
CONCURRENT_CHAIN_COUNT = 3  # programs of chained matmuls on one multiprocessor
MAX_SHARED_MEMORY_UTILIZATION = 0.85
# Vector operations per element, for the functions that take more than one.
_OPERATION_COUNTS = {"erf": 20, "tanh": 16, "exp": 4, "log": 8, "div": 4, "pow": 40, "log1p": 20, "sin": 24, "cos": 24}


def allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


class GpuCostModel(CostModel):
    chip: GpuChip
    unhidden_fraction = 0.4

    def _get_float32_dot_flops(self) -> float:
        return self.chip.cube_flops / 2 if allows_tf32() else 1.6 * self.chip.vector_flops

    def estimate_vector_seconds(self, kernel: Kernel) -> float:
        operation_count = 0
        for value in kernel.values:
            if isinstance(value, Op):
                operation_count += _OPERATION_COUNTS.get(value.name, 1) * sizes.count_elements(value.axes)
            elif isinstance(value, Reduce):
                operation_count += sizes.count_elements(value.axes | value.over)
        return operation_count / self.chip.vector_flops


class GpuMatmulPlanner(MatmulPlanner):
    chip: GpuChip

    def __init__(self, kernel: Kernel, chip: GpuChip, overrides: PlanOverrides, cost_model: CostModel) -> None:
        super().__init__(kernel, chip, overrides, cost_model)
        operands = (operand for dot in kernel.dots for operand in dot.inputs)
        largest_loads = {max(Kernel.get_loads([x]), key=get_access_bytes, default=None) for x in operands}
        # Triton prefetches operands only from rows that are aligned to 16 bytes.
        self.slowdown = 1 if all(has_aligned_rows(x, self.analysis.contracted_axes) for x in largest_loads if x) else 3

    def _fits_shared_memory(self, tiles: Tiles, stage_count: int, scale: float = 1) -> bool:
        limit = self.chip.shared_memory_bytes * MAX_SHARED_MEMORY_UTILIZATION * scale
        return self._get_operand_tile_bytes(tiles, stage_count) <= limit

    def _fits(self, tiles: Tiles) -> bool:
        scale, accumulator_bytes = self.overrides.scale, 4 * self._count_accumulators(tiles)
        # The largest tiles leave no registers for another tile of inputs or of partial sums.
        needs_second_tile = self.m in self.analysis.reduction_axes or any(
            {self.m, self.n} <= x.axes for x in self.kernel.loads
        )
        limit = self.chip.accumulator_bytes * min(scale, 0.5 if needs_second_tile else 1)
        if any(math.prod(tiles[axis] for axis in x.axes) > MAX_PROLOGUE_TILE_ELEMENTS for x in self.prologue_seconds):
            return False
        return accumulator_bytes <= limit and self._fits_shared_memory(tiles, 3, scale)

    def _runs_concurrently(self, tiles: Tiles) -> bool:
        return self._count_accumulators(tiles) <= MAX_CONCURRENT_TILE_ELEMENTS

    def _combine_seconds(self, tiles: Tiles, dot_seconds: float) -> float:
        """A program's start and epilogue overlap only with the dots of another program on its multiprocessor."""
        if self._runs_concurrently(tiles):
            return super()._combine_seconds(tiles, dot_seconds)
        start_seconds = PROGRAM_START_SECONDS * count_tiles(tiles, self.grid_axes) / self.chip.cube_cores
        return dot_seconds + self.epilogue_seconds + start_seconds

    def _get_occupancy(self, tiles: Tiles, program_count: int, core_utilization: float) -> float:
        return (
            min(1.0, program_count / (3 * self.chip.cube_cores)) if self._runs_concurrently(tiles) else core_utilization
        )

    def create_plan(self) -> Plan:
        # If the operands stay in L2 anyway, the plain order is better, since it writes the result sequentially.
        swizzles = sum(self.operand_bytes.values()) > self.chip.l2_bytes // 4
        plan = self._create_base_plan(persistent_grid=False, swizzles=swizzles)
        tiles = plan.tiles
        stage_count = max((count for count in (2, 3) if self._fits_shared_memory(tiles, count)), default=1)
        # A group of four warps takes 64 rows. A reduced row should stay within one warp.
        is_large = self._count_accumulators(tiles) >= MAX_CONCURRENT_TILE_ELEMENTS
        warp_count = 8 if is_large and (tiles[self.m] > 64 or not self.analysis.reduction_axes) else 4
        options = {
            "num_warps": self.overrides.num_warps or warp_count,
            "num_stages": self.overrides.num_stages or stage_count,
        }
        return dataclasses.replace(plan, hoists_loads=True, flattens_loops=True, compile_options=options)


class GpuChainPlanner(ChainPlanner):
    chip: GpuChip

    def _fits(self, tiles: Tiles) -> bool:
        chip, scale = self.chip, self.overrides.scale
        fits_registers = 4 * self._count_accumulators(tiles) <= chip.accumulator_bytes * min(scale, 1) / 2
        return fits_registers and 3 * self._get_operand_tile_bytes(tiles) <= chip.shared_memory_bytes * scale / 2

    def _estimate_waiting_seconds(self, tiles: Tiles) -> float:
        iteration_count = count_tiles(tiles, self.chain.first.along) + count_tiles(tiles, [self.n])
        wave_count = -(-count_tiles(tiles, self.grid_axes) // (CONCURRENT_CHAIN_COUNT * self.chip.cube_cores))
        return wave_count * (PROGRAM_START_SECONDS + iteration_count * MIN_ITERATION_SECONDS)

    def create_plan(self) -> Plan:
        plan = self._create_base_plan(max_programs=None)
        warp_count = 8 if plan.tiles[self.m] > 64 else 4
        return dataclasses.replace(plan, compile_options={"num_warps": warp_count, "num_stages": 3})


class GpuHeuristics:
    def __init__(self, chip: GpuChip) -> None:
        self.chip, self.cost_model = chip, GpuCostModel(chip)

    def create_tile_planner(self, kernel: Kernel, overrides: PlanOverrides) -> TilePlanner:
        return GpuTilePlanner(kernel, self.chip, overrides)

    def create_matmul_planner(self, kernel: Kernel, overrides: PlanOverrides) -> MatmulPlanner:
        return GpuMatmulPlanner(kernel, self.chip, overrides, self.cost_model)

    def create_chain_planner(self, kernel: Kernel, overrides: PlanOverrides) -> ChainPlanner:
        return GpuChainPlanner(kernel, self.chip, overrides, self.cost_model)

    def get_template_rejection_reason(self, kernel: Kernel) -> Reason | None:
        return None
