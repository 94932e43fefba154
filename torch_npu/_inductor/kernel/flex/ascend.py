"""Attention heuristics for Ascend: one program per cube core, with tiles that fit in UB, L1 and L0C."""

import dataclasses
from typing import Any

import sympy
import torch

from ... import target
from ...codegen.ir import sizes
from ...codegen.ir.nodes import Index, Load, Op, Value, walk
from ...target.chips import AscendChip
from .planner import MAX_MASK_BYTES, MIN_TILE, AttentionPlanner, MaskMode, Plan, halve_larger_tile

_STORED_MASK_COST = 4  # vector operations to load a mask and convert it to predicates
_COMPILE_OPTIONS = (
    "sync_solver",
    "disable_tightly_coupled_buffer_reuse",
    "multibuffer",
    "unit_flag",
    "enable_ubuf_saving",
    "enable_hivm_auto_cv_balance",
    "set_workspace_multibuffer",
    "tile_mix_vector_loop",
    "tile_mix_cube_loop",
)
_BACKEND_OPTIONS = {"default": {}, "dvm": {"sync_solver": True, "disable_tightly_coupled_buffer_reuse": True}}
_L1_TILE_COUNT = {"forward": 8, "dq": 16, "dkv": 16}  # the loop tiles that are live at once
_MAX_ACCUMULATOR_ELEMENTS = 128 * 128  # the scores need the rest of L0C
# The compiler packs the bool tiles of several steps into one array. With fewer scores, some would be misaligned.
_MIN_WORKSPACE_SCORES = 16 * 32


class AscendAttentionPlanner(AttentionPlanner):
    chip: AscendChip
    programs_per_core = 1
    single_buffer_options = {"multibuffer": False}
    ub_bytes_per_score = {"forward": 16, "dq": 16, "dkv": 40}  # without the mods; measured with the offline compiler

    def _get_max_mask_programs(self) -> int | None:
        return self.chip.vector_cores

    def _estimate_vector_cost(self, root: Value, scalar_cost: int = 64) -> int:
        """Return the vector operations per score. An operation that becomes a scalar loop counts as `scalar_cost`."""
        score_axes = {self.space.query, self.space.key}

        def is_scalar_loop(value: Value) -> bool:
            if isinstance(value, Load):
                return not value.address.is_strided
            is_arithmetic = isinstance(value, Op) and value.name != "cast"
            operands = value.inputs if is_arithmetic else [value] * isinstance(value, Index)
            return not self.chip.supports_int64_vectors and any(x.dtype == torch.int64 for x in operands)

        def get_cost(value: Value) -> int:
            if not score_axes <= value.axes:  # an operation on a row or a column matters only as a scalar loop
                return scalar_cost // 16 if score_axes & value.axes and is_scalar_loop(value) else 0
            if is_scalar_loop(value):
                return scalar_cost
            if isinstance(value, Load | Index):
                return _STORED_MASK_COST if isinstance(value, Load) else 3
            return 1 + sum(bool(arg.axes) and not score_axes <= arg.axes for arg in value.inputs)  # with broadcasts

        return sum(get_cost(value) for value in walk([root]) if isinstance(value, Op | Load | Index))

    def _estimate_inline_mask_cost(self) -> int:
        return self._estimate_vector_cost(self.attention.mods.mask)

    def _estimate_ub_bytes_per_score(self, stores_mask: bool) -> int:
        """The compiler reuses buffers, so a short mask needs no extra buffer and a long mod needs only a few."""
        mods = self.attention.mods
        score_cost, mask_cost = (self._estimate_vector_cost(x, scalar_cost=16) for x in (mods.score.value, mods.mask))
        mask_bytes = 0 if stores_mask else 2 * min(max(mask_cost - 8, 0), 8)
        return self.ub_bytes_per_score[self.role] + 3 * min(score_cost, 12) + mask_bytes

    def _select_tiles(self, stores_mask: bool) -> tuple[int, int]:
        """Return the rows and columns of a tile of scores, for which a cube core's vector cores must have room."""
        accumulator_width = self.max_head_dim * (2 if self.role == "dkv" else 1)
        l1_row_bytes = _L1_TILE_COUNT[self.role] * self.max_head_dim * self.attention.dtype.itemsize
        grid_tile = max(min(self.max_grid_tile, 128, _MAX_ACCUMULATOR_ELEMENTS // accumulator_width), MIN_TILE)
        loop_tile = max(min(self.max_loop_tile, 256, self.chip.l1_bytes // l1_row_bytes), MIN_TILE)
        score_bytes = self._estimate_ub_bytes_per_score(stores_mask)
        # Each of a cube core's two vector cores takes half of the rows.
        while max(grid_tile, loop_tile) > MIN_TILE and grid_tile // 2 * loop_tile * score_bytes > self.chip.ub_bytes:
            grid_tile, loop_tile = halve_larger_tile(grid_tile, loop_tile)
        return grid_tile, loop_tile

    def _select_auto_mask_mode(self) -> MaskMode:
        mods, is_dvm = self.attention.mods, target.get_backend() == "dvm"
        if self.mask_slot_bytes > MAX_MASK_BYTES:
            return MaskMode(False, f"mask-in, because slot_bytes={self.mask_slot_bytes} > {MAX_MASK_BYTES}")
        if is_dvm and not mods.has_score_mod:
            return MaskMode(True, "mask-out, because backend=dvm and there is no score_mod")
        inline_tiles, tiles = self._select_tiles(stores_mask=False), self._select_tiles(stores_mask=True)
        if inline_tiles != tiles:
            return MaskMode(True, f"mask-out, because mask_mod in UB would shrink tiles from {tiles} to {inline_tiles}")
        if is_dvm:
            return MaskMode(False, "mask-in, because backend=dvm and there is a score_mod")
        mask_count = sizes.get_hint(sympy.prod(self.mask_outer_shape[:2]))
        heads_per_mask = sizes.get_hint(self.space.batch.size * self.space.head_count) // mask_count
        inline_cost = self._estimate_inline_mask_cost()
        stored_cost = inline_cost / heads_per_mask + _STORED_MASK_COST
        suffix = f"vector operations per score with {heads_per_mask=}"
        if stored_cost < inline_cost:
            return MaskMode(True, f"mask-out, because {stored_cost=:.3g} < {inline_cost=} {suffix}")
        return MaskMode(False, f"mask-in, because {inline_cost=} <= {stored_cost=:.3g} {suffix}")

    def _get_compile_options(self) -> dict[str, Any]:
        user_options = {
            name: value for name in _COMPILE_OPTIONS if (value := self.attention.get_option(name)) is not None
        }
        return {**_BACKEND_OPTIONS[target.get_backend()], **user_options}

    def _create_base_plan(self, mask_mode: MaskMode) -> Plan:
        options = self._get_compile_options()
        if self.chip.dot_requires_workspace:
            # The compiler would halve the vector work by columns, and write packed masks at misaligned UB addresses.
            options.setdefault("tile_mix_vector_loop", 1)
        tiles = self._select_tiles(mask_mode.is_stored)
        return Plan(*tiles, mask_mode.reason, max_programs=self.chip.cube_cores, options=options)

    def create_plans(self, mask_mode: MaskMode) -> list[Plan]:
        min_scores = _MIN_WORKSPACE_SCORES if self.chip.dot_requires_workspace else 0
        return [
            dataclasses.replace(plan, loop_tile=max(plan.loop_tile, min_scores // plan.grid_tile))
            for plan in super().create_plans(mask_mode)
        ]
