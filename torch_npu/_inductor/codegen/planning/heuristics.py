"""Selects a target's heuristics."""

from typing import Protocol

from ...reasons import Reason
from ...target.chips import AscendChip, Chip, GpuChip
from ..ir.analysis import find_chain
from ..ir.nodes import Kernel
from ..ir.sorting import is_sort_kernel
from .ascend import AscendHeuristics
from .chain import ChainPlanner
from .cost_model import CostModel
from .gpu_matmul import GpuHeuristics
from .matmul import MatmulPlanner
from .plan import Planner, PlanOverrides
from .sorting import SortPlanner
from .tiling import TilePlanner


class Heuristics(Protocol):
    @property
    def cost_model(self) -> CostModel: ...

    def create_tile_planner(self, kernel: Kernel, overrides: PlanOverrides) -> TilePlanner: ...

    def create_matmul_planner(self, kernel: Kernel, overrides: PlanOverrides) -> MatmulPlanner: ...

    def create_chain_planner(self, kernel: Kernel, overrides: PlanOverrides) -> ChainPlanner: ...

    def get_template_rejection_reason(self, kernel: Kernel) -> Reason | None:
        """Return why this target's compiler cannot take `kernel`, which has dots, or None."""


def get_heuristics(chip: Chip) -> Heuristics:
    if isinstance(chip, AscendChip):
        return AscendHeuristics(chip)
    assert isinstance(chip, GpuChip)
    return GpuHeuristics(chip)


def create_planner(kernel: Kernel, chip: Chip, overrides: PlanOverrides) -> Planner:
    if is_sort_kernel(kernel):
        return SortPlanner(kernel, chip, overrides)
    heuristics = get_heuristics(chip)
    if find_chain(kernel):
        return heuristics.create_chain_planner(kernel, overrides)
    return (heuristics.create_matmul_planner if kernel.dots else heuristics.create_tile_planner)(kernel, overrides)
