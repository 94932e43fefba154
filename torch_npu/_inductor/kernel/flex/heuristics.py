"""Selects a target's attention heuristics."""

from ...target.chips import Chip
from .ascend import AscendAttentionPlanner
from .ascend_pipelined import PipelinedAttentionPlanner, should_pipeline
from .gpu import GpuAttentionPlanner
from .planner import AttentionPlanner, Role
from .problem import Attention, BlockTraversal


def create_planner(attention: Attention, role: Role, traversal: BlockTraversal, chip: Chip) -> AttentionPlanner:
    if should_pipeline(attention, chip):
        return PipelinedAttentionPlanner(attention, role, traversal, chip)
    return (AscendAttentionPlanner if chip.is_ascend else GpuAttentionPlanner)(attention, role, traversal, chip)
