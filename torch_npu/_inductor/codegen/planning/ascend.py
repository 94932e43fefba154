"""Heuristics for Ascend, and its matmul planner."""

import dataclasses
from collections import Counter

from ...reasons import Reason, ReasonCode
from ...target.chips import AscendChip
from ..ir import sizes
from ..ir.analysis import get_dot_sides, is_tensor_view
from ..ir.nodes import Address, Kernel, Op, Reduce, Store
from ..passes.legalize import legalize_operations
from ..passes.vector_arithmetic import simplify_arithmetic
from .ascend_cost import CYCLES_PER_SECOND
from .ascend_tiling import AscendTilePlanner
from .chain import ChainPlanner
from .cost_model import CostModel
from .footprint import UbFootprint, UbLayout
from .matmul import MIN_ITERATION_SECONDS, MIN_TILE, MatmulPlanner
from .plan import Plan, PlanOverrides, Tiles, count_tiles, get_extent, next_power_of_two
from .tiling import TilePlanner
from .vector_costs import LANE_COUNT, get_operation_cost

TYPICAL_TILE_ELEMENTS = 8192
REDUCTION_CYCLES = 3  # per repeat
PROLOGUE_SLOWDOWN = 6  # each computed operand tile reaches the cube through global memory, with no overlap
CHAIN_UB_BYTES = 6  # per accumulator, on each of two vector cores
LOAD_WAIT_ELEMENTS = 10_000  # an epilogue could compute this many results while it waits for its loads


class AscendCostModel(CostModel):
    chip: AscendChip
    unhidden_fraction = 0.0  # the cube and the vector units are separate cores

    def _get_float32_dot_flops(self) -> float:
        return self.chip.cube_flops / 4

    def estimate_vector_seconds(self, kernel: Kernel) -> float:
        chip = self.chip
        kernel = legalize_operations(simplify_arithmetic(kernel), chip)
        cycles = 0.0
        for value in kernel.values:
            if isinstance(value, Op):
                tile_cycles = get_operation_cost(value, chip).get_cycles(TYPICAL_TILE_ELEMENTS)
                cycles += tile_cycles * sizes.count_elements(value.axes) / TYPICAL_TILE_ELEMENTS
            elif isinstance(value, Reduce):
                cycles += REDUCTION_CYCLES * sizes.count_elements(value.axes | value.over) / LANE_COUNT
        return cycles / CYCLES_PER_SECOND / chip.vector_cores


class AscendMatmulPlanner(MatmulPlanner):
    chip: AscendChip
    tile_exponent = 0.75  # the loads into L1 then take longer than the products

    def __init__(self, kernel: Kernel, chip: AscendChip, overrides: PlanOverrides, cost_model: CostModel) -> None:
        super().__init__(kernel, chip, overrides, cost_model)
        kernel = legalize_operations(simplify_arithmetic(kernel), chip)
        self.footprint = UbFootprint(kernel, self.axis_order, chip)
        self.uses_workspace = chip.dot_requires_workspace
        if self.uses_workspace and self.prologue_seconds:
            self.slowdown = PROLOGUE_SLOWDOWN
        # The compiler halves the epilogue's tile again, but fails to if one value has many users.
        use_counts = Counter(x for value in kernel.values for x in set(value.inputs) if self.m in x.axes)
        self.subtile_count = 2 if self.uses_workspace and max(use_counts.values()) <= 3 else 1

    def _estimate_ub_bytes(self, tiles: Tiles) -> int:
        # Each of a cube core's two vector cores takes half of the rows, unless they are reduced.
        row_count = tiles[self.m] // (1 if self.m in self.analysis.reduction_axes else 2 * self.subtile_count)
        layout = UbLayout(has_double_buffers=not self.uses_workspace, accumulates_per_lane=not self.uses_workspace)
        return self.footprint.estimate_bytes({**tiles, self.m: row_count}, layout)

    def _combine_seconds(self, tiles: Tiles, dot_seconds: float) -> float:
        """The vector cores wait for the loads of each tile, which a larger tile amortizes."""
        slowdown = 1 + self.uses_workspace * LOAD_WAIT_ELEMENTS / self._count_accumulators(tiles)
        return self.cost_model.overlap(dot_seconds, self.epilogue_seconds * slowdown)

    def _fits(self, tiles: Tiles) -> bool:
        chip, scale = self.chip, self.overrides.scale
        return (
            4 * self._count_accumulators(tiles) <= chip.l0c_bytes * min(scale, 1)
            and self._get_operand_tile_bytes(tiles, 2) <= chip.l1_bytes * scale
            and self._estimate_ub_bytes(tiles) <= chip.ub_bytes * scale
        )

    def _get_k_tile_candidates(self) -> list[int]:
        # With all of K in one tile, one operand stays in L1 along a reduced row.
        whole = (
            [max(next_power_of_two(max(map(get_extent, self.k_axes))), MIN_TILE)]
            if self.analysis.reduction_axes
            else []
        )
        return super()._get_k_tile_candidates() + whole

    def create_plan(self) -> Plan:
        plan = self._create_base_plan(persistent_grid=True, swizzles=True)
        return dataclasses.replace(plan, footprint_bytes=self._estimate_ub_bytes(plan.tiles))


class AscendChainPlanner(ChainPlanner):
    chip: AscendChip

    def _fits(self, tiles: Tiles) -> bool:
        chip, scale = self.chip, self.overrides.scale
        return (
            4 * self._count_accumulators(tiles) <= chip.l0c_bytes * min(scale, 1)
            and 2 * self._get_operand_tile_bytes(tiles) <= chip.l1_bytes * scale
            and CHAIN_UB_BYTES * self._count_accumulators(tiles) <= chip.ub_bytes * scale
        )

    def _estimate_waiting_seconds(self, tiles: Tiles) -> float:
        wave_count = -(-count_tiles(tiles, self.grid_axes) // self.chip.cube_cores)
        iteration_count = count_tiles(tiles, self.chain.first.along) + count_tiles(tiles, [self.n])
        return wave_count * iteration_count * MIN_ITERATION_SECONDS

    def create_plan(self) -> Plan:
        return self._create_base_plan(max_programs=self.chip.cube_cores)


class AscendHeuristics:
    def __init__(self, chip: AscendChip) -> None:
        self.chip, self.cost_model = chip, AscendCostModel(chip)

    def create_tile_planner(self, kernel: Kernel, overrides: PlanOverrides) -> TilePlanner:
        return AscendTilePlanner(kernel, self.chip, overrides)

    def create_matmul_planner(self, kernel: Kernel, overrides: PlanOverrides) -> MatmulPlanner:
        return AscendMatmulPlanner(kernel, self.chip, overrides, self.cost_model)

    def create_chain_planner(self, kernel: Kernel, overrides: PlanOverrides) -> ChainPlanner:
        return AscendChainPlanner(kernel, self.chip, overrides, self.cost_model)

    def get_template_rejection_reason(self, kernel: Kernel) -> Reason | None:
        if all(get_dot_sides(kernel.dots[0])) and any(len(dot.along) > 1 for dot in kernel.dots):
            message = "an operand is unpacked or scaled in groups, which is faster in a separate kernel"
            return Reason(ReasonCode.TEMPLATE_UNSUPPORTED, message)
        for load in kernel.dot_operands:
            if not is_tensor_view(dataclasses.replace(load, address=Address(load.address.index))):
                return Reason(ReasonCode.TEMPLATE_UNSUPPORTED, f"operand {load.buffer.name} has a negative stride")
        batch_axes = kernel.dots[0].axes.difference(*get_dot_sides(kernel.dots[0]))  # their tiles are 1
        for access in kernel.accesses:
            strides = list(access.address.affine.strides.values())
            matrix_strides = [x for axis, x in access.address.affine.strides.items() if axis not in batch_axes]
            if isinstance(access, Store) and any(sizes.get_hint(stride) < 0 for stride in matrix_strides):
                return Reason(ReasonCode.TEMPLATE_UNSUPPORTED, f"result {access.buffer.name} has a negative stride")
            strides = matrix_strides if len(matrix_strides) > 1 else strides
            is_strided = access.address.is_strided or (kernel.group_indices and access in kernel.dot_operands)
            if not is_strided or (strides and 1 not in strides):
                message = f"{access.buffer.name} needs a gather or a strided copy (strides {strides})"
                return Reason(ReasonCode.TEMPLATE_UNSUPPORTED, f"{message}, which Ascend lacks in a matmul kernel")
        return None
