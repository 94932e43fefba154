"""Attention heuristics for the pipeline of 910B and A3. The cube's tiles need not fit in UB, only their subtiles."""

import dataclasses
import functools
import importlib.util

from ...codegen.ir import sizes
from ...errors import InvalidSetting
from ...target.chips import AscendChip, Chip
from .ascend import AscendAttentionPlanner
from .planner import MIN_TILE, VECTOR_CORES_PER_CUBE, AttentionPlanner, MaskMode, Pipeline, Plan, halve_larger_tile
from .problem import Attention

_MAX_SCORE_ELEMENTS = 128 * 128  # L0C holds two such tiles
_MAX_RESULT_ELEMENTS = 64 * 128  # of all accumulators in a subtile
_MIN_SUBTILE_ROWS = 8  # so that a row statistic fills a block of UB
_MAX_CHUNK_STEPS = 16  # so that the stages overlap even if a core has only one tile
_MAX_CHUNK_ASPECT_RATIO = 32  # with few rows, memory is the limit, and the vector stage must not interrupt the loads
_L2_FRACTION = 1 / 3  # for the scratch buffers, and again for the loop tensors of the concurrent heads
_SELECT_COST = 4  # in vector operations, with the loads that wait for it; a stored mask needs no select
_MIN_MASKED_SCORES = 1 << 22  # with fewer, a select costs less than the launch of a mask kernel
_PRODUCT_COUNT = {"forward": 1, "dq": 2, "dkv": 2}
_ACCUMULATOR_COUNT = {"forward": 1, "dq": 1, "dkv": 2}


@functools.cache
def _has_ascend_extension() -> bool:
    """The emulator also runs on upstream Triton, which lacks cross-core flags."""
    return importlib.util.find_spec("triton.language.extra.cann") is not None


def should_pipeline(attention: Attention, chip: Chip) -> bool:
    if (is_enabled := attention.get_option("PIPELINE", True)) not in (True, False):
        raise InvalidSetting("PIPELINE", is_enabled, ("True", "False"))
    return is_enabled and isinstance(chip, AscendChip) and chip.dot_requires_workspace and _has_ascend_extension()


class PipelinedAttentionPlanner(AscendAttentionPlanner):
    ub_bytes_per_score = {"forward": 28, "dq": 32, "dkv": 32}

    @property
    def _accumulator_width(self) -> int:
        return _ACCUMULATOR_COUNT[self.role] * self.max_head_dim

    def _estimate_inline_mask_cost(self) -> int:
        row_count = sizes.count_elements([*self.space[:3], self.traversal.grid_axis])
        is_large = row_count * (self.traversal.loop_block_size or 0) >= _MIN_MASKED_SCORES
        return super()._estimate_inline_mask_cost() + _SELECT_COST * is_large

    def _select_cube_tiles(self) -> tuple[int, int]:
        max_rows = self.chip.l0c_bytes // (4 * self._accumulator_width)
        grid_tile = max(min(self.max_grid_tile, 128, max_rows), MIN_TILE)
        loop_tile = min(self.max_loop_tile, 256, _MAX_SCORE_ELEMENTS // grid_tile)
        l1_row_bytes = 2 * _PRODUCT_COUNT[self.role] * self.max_head_dim * self.attention.dtype.itemsize
        while max(grid_tile, loop_tile) > MIN_TILE and (grid_tile + loop_tile) * l1_row_bytes > self.chip.l1_bytes:
            grid_tile, loop_tile = halve_larger_tile(grid_tile, loop_tile)
        return grid_tile, loop_tile

    def _select_subtile_rows(self, grid_tile: int, loop_tile: int, stores_mask: bool) -> int:
        row_count = min(grid_tile // VECTOR_CORES_PER_CUBE, _MAX_RESULT_ELEMENTS // self._accumulator_width)
        row_bytes = loop_tile * self._estimate_ub_bytes_per_score(stores_mask)
        while row_count * row_bytes > self.chip.ub_bytes:
            row_count //= 2
        return max(row_count, _MIN_SUBTILE_ROWS)

    def _select_tiles(self, stores_mask: bool) -> tuple[int, int]:
        grid_tile, loop_tile = self._select_cube_tiles()
        return VECTOR_CORES_PER_CUBE * self._select_subtile_rows(grid_tile, loop_tile, stores_mask), loop_tile

    def _create_base_plan(self, mask_mode: MaskMode) -> Plan:
        return Plan(*self._select_cube_tiles(), mask_mode.reason, max_programs=self.chip.cube_cores)

    def _select_chunk_steps(self, plan: Plan) -> int:
        score_bytes = 4 * _PRODUCT_COUNT[self.role] + _ACCUMULATOR_COUNT[self.role] * self.attention.dtype.itemsize
        step_bytes = 2 * self.chip.cube_cores * plan.grid_tile * plan.loop_tile * score_bytes
        max_steps = min(_MAX_CHUNK_STEPS, _MAX_CHUNK_ASPECT_RATIO * plan.grid_tile // plan.loop_tile)
        step_count = max(min(int(self.chip.l2_bytes * _L2_FRACTION / step_bytes), max_steps), 1)
        length = self.traversal.loop_axis.size
        return min(step_count, -(-int(length) // plan.loop_tile) or 1) if length.is_Integer else step_count

    def _select_concurrent_heads(self) -> int:
        space, length = self.space, max(sizes.get_hint(self.traversal.loop_axis.size), 1)
        head_bytes = 2 * length * self.max_head_dim * self.attention.dtype.itemsize
        head_count = self.chip.l2_bytes * _L2_FRACTION / head_bytes
        group_size = max(int(space.group.size), 1)  # the heads of a group share keys, but not queries
        head_count = head_count / group_size if self.role == "dkv" else head_count * group_size
        return max(min(int(head_count), self.chip.cube_cores), 1)

    def _get_pipeline_options(self, plan: Plan) -> dict[str, object]:
        # Two products alternate in L0C by themselves, and a large accumulator leaves no room for a second buffer.
        accumulator_bytes = 4 * plan.grid_tile * self._accumulator_width
        doubles_l0c = _PRODUCT_COUNT[self.role] == 1 and 2 * accumulator_bytes <= self.chip.l0c_bytes
        buffer_counts = ("gm", 1), ("l1", 2), ("l0c", 2 if doubles_l0c else 1), ("ub", 2)
        options = {"disable_auto_inject_block_sync": True, "multibuffer_mode": buffer_counts}
        return {**options, **self._get_compile_options(), **plan.options}

    def create_plans(self, mask_mode: MaskMode) -> list[Plan]:
        """After an overflow, which is most likely UB's, the subtile shrinks before the cube's tiles do."""
        first, *smaller = AttentionPlanner.create_plans(self, mask_mode)
        row_count = self._select_subtile_rows(first.grid_tile, first.loop_tile, mask_mode.is_stored)
        candidates = [(first, row_count >> i) for i in range((row_count // _MIN_SUBTILE_ROWS).bit_length())]
        candidates += [(plan, _MIN_SUBTILE_ROWS) for plan in smaller]
        chunk_steps, head_count = self._select_chunk_steps(first), self._select_concurrent_heads()
        return [
            dataclasses.replace(
                plan,
                reason=f"{plan.reason}; pipelined with {subtile_rows=} and {chunk_steps=}",
                pipeline=Pipeline(subtile_rows, chunk_steps, head_count),
                options=self._get_pipeline_options(plan),
            )
            for plan, subtile_rows in candidates
        ]
