"""Attention heuristics for NVIDIA GPUs: one program per tile, with tiles from a table of measured configurations."""

from typing import NamedTuple

import torch

from ...codegen.ir import ops, sizes
from ...codegen.ir.nodes import Load, walk
from ...target.chips import GpuChip
from .planner import AttentionPlanner, MaskMode, Plan, Role

MIN_DESCRIPTOR_SCORES = 1 << 26  # with fewer scores, the host time to create descriptors exceeds the kernel time


class _Config(NamedTuple):
    grid_tile: int
    loop_tile: int
    num_warps: int
    num_stages: int


# The key is the maximum number of bytes in a row of the widest operand.
_CONFIGS: dict[Role, dict[int, _Config]] = {
    "forward": {256: _Config(64, 64, 4, 3), 512: _Config(64, 32, 4, 2)},
    "dq": {256: _Config(64, 64, 4, 2), 512: _Config(64, 32, 4, 2)},
    "dkv": {256: _Config(64, 64, 4, 2), 512: _Config(32, 32, 4, 2)},
}
_SMALL_CONFIG = _Config(32, 16, 8, 2)  # for fp32 and wider rows, where larger tiles spill registers


class GpuAttentionPlanner(AttentionPlanner):
    chip: GpuChip
    programs_per_core = 2
    single_buffer_options = {"num_stages": 1}

    def _select_auto_mask_mode(self) -> MaskMode:
        return MaskMode(False, "mask-in, because a GPU evaluates mask_mod faster than it loads a stored mask")

    def _select_config(self) -> _Config:
        row_bytes = self.max_head_dim * self.attention.dtype.itemsize
        configs = (config for max_bytes, config in _CONFIGS[self.role].items() if row_bytes <= max_bytes)
        return _SMALL_CONFIG if self.attention.dtype == torch.float32 else next(configs, _SMALL_CONFIG)

    def _should_use_descriptors(self) -> bool:
        is_supported = self.attention.on_gpu and self.chip.supports_tma and self.attention.dtype in ops.HALF_TYPES
        is_large = sizes.count_elements(self.space[:5]) >= MIN_DESCRIPTOR_SCORES
        return is_supported and self.max_grid_tile >= 64 and self.attention.get_option("USE_TMA", is_large)

    def _create_base_plan(self, mask_mode: MaskMode) -> Plan:
        config, mods = self._select_config(), self.attention.mods
        grid_tile = min(config.grid_tile, self.max_grid_tile)
        num_warps = self.attention.get_option("num_warps", config.num_warps if grid_tile == config.grid_tile else 4)
        mask_has_loads = any(isinstance(value, Load) for value in walk([mods.mask]))
        return Plan(
            grid_tile,
            min(config.loop_tile, self.max_loop_tile),
            mask_mode.reason,
            merges_loops=not (mask_mode.is_stored or mask_has_loads or mods.has_score_mod),
            prefetches_block_index=True,
            uses_descriptors=self._should_use_descriptors(),
            options={"num_warps": num_warps, "num_stages": self.attention.get_option("num_stages", config.num_stages)},
        )
