"""The mechanics of planning an attention kernel that all targets share. Subclasses supply the heuristics."""

import abc
import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import sympy

from ...codegen.ir import ops, sizes
from ...codegen.planning.plan import next_power_of_two
from ...errors import InvalidSetting
from ...target.chips import MB, Chip
from .problem import Attention, BlockTraversal, UnsupportedAttention

Role = Literal["forward", "dq", "dkv", "mask"]

MIN_TILE = 16
VECTOR_CORES_PER_CUBE = 2
MAX_MASK_BYTES = 16 * MB  # limits the slots per row of blocks in a mask-out buffer
MIN_KEYS_PER_SPLIT = 256
MAX_SPLIT_QUERY_LENGTH = 128

# PyTorch's names for the grid tile and the loop tile.
_TILE_OPTIONS = {"forward": ("BLOCK_M", "BLOCK_N"), "dq": ("BLOCK_M2", "BLOCK_N2"), "dkv": ("BLOCK_N1", "BLOCK_M1")}


class Pipeline(NamedTuple):
    """The sizes of a kernel whose cube and vector stages overlap; see `pipeline.py`."""

    subtile_rows: int  # the rows of a grid tile that a vector core takes at a time
    chunk_steps: int  # the maximum number of loop steps that a stage passes to the next at once
    concurrent_heads: int  # the heads whose tiles are interleaved across the cores


@dataclass(frozen=True)
class Plan:
    grid_tile: int
    loop_tile: int
    reason: str
    packs_heads: bool = False  # a tile's rows are the heads of a group, for one query
    max_programs: int | None = None  # if set, each program loops over grid tiles
    merges_loops: bool = False  # partial and full blocks share a loop, with the mask in a branch
    prefetches_block_index: bool = False  # each step loads the block index of the next step
    uses_descriptors: bool = False
    pipeline: Pipeline | None = None
    options: Mapping[str, Any] = field(default_factory=dict)  # for the compiler


class MaskMode(NamedTuple):
    is_stored: bool  # mask-out: a separate kernel evaluates `mask_mod`
    reason: str


def pad_size(size: Any) -> int:
    return max(next_power_of_two(sizes.get_hint(size)), MIN_TILE)


def halve_larger_tile(grid_tile: int, loop_tile: int) -> tuple[int, int]:
    return (grid_tile, loop_tile // 2) if loop_tile >= grid_tile else (grid_tile // 2, loop_tile)


def get_mask_variation(attention: Attention, traversal: BlockTraversal) -> tuple[bool, bool]:
    """Return whether the mask differs between batches, and whether it differs between heads."""
    space, mask_axes = attention.space, attention.mods.mask.axes
    by_head = traversal.varies_along(1) or not mask_axes.isdisjoint((space.kv_head, space.group))
    return traversal.varies_along(0) or space.batch in mask_axes, by_head


def _get_max_tile(length: sympy.Expr, block_size: int | None) -> int:
    padded_length = pad_size(length) if length.is_Integer else max(pad_size(length), 64)
    if block_size is None:
        return padded_length
    divisor = block_size & -block_size
    return min(padded_length, divisor if divisor >= 64 else pad_size(block_size))


class AttentionPlanner(abc.ABC):
    programs_per_core: int  # the occupancy that splitting the keys aims for
    single_buffer_options: Mapping[str, Any]  # the compile options that disable multi-buffering

    def __init__(self, attention: Attention, role: Role, traversal: BlockTraversal, chip: Chip) -> None:
        self.attention, self.role, self.traversal, self.chip = attention, role, traversal, chip
        space = self.space = attention.space
        self.max_grid_tile = _get_max_tile(traversal.grid_axis.size, traversal.grid_block_size)
        self.max_loop_tile = _get_max_tile(traversal.loop_axis.size, traversal.loop_block_size)
        self.max_head_dim = max(pad_size(space.qk_head_dim.size), pad_size(space.v_head_dim.size))

    @abc.abstractmethod
    def _select_auto_mask_mode(self) -> MaskMode: ...

    @abc.abstractmethod
    def _create_base_plan(self, mask_mode: MaskMode) -> Plan:
        """Return the target's plan, before head packing and the user's tile options apply."""

    def _get_max_mask_programs(self) -> int | None:
        return None

    def _get_tile_option(self, name: str, default: int) -> int:
        tile = self.attention.get_option(name, default)
        if not isinstance(tile, int) or tile < MIN_TILE or tile != next_power_of_two(tile):
            cause = f"{name} is {tile!r}, expected a power of two >= {MIN_TILE}"
            raise UnsupportedAttention(self.attention.source_line, cause)
        return tile

    @property
    def mask_outer_shape(self) -> tuple[sympy.Expr, ...]:
        """The batch, head and sequence sizes of a mask-out buffer."""
        space, one = self.space, sympy.S.One
        by_batch, by_head = get_mask_variation(self.attention, self.traversal)
        return (
            space.batch.size if by_batch else one,
            space.head_count if by_head else one,
            self.traversal.grid_axis.size,
        )

    @property
    def mask_slot_bytes(self) -> int:
        return max(sizes.get_hint(sympy.prod(self.mask_outer_shape) * self.traversal.loop_block_size), 1)

    def select_mask_slot_count(self) -> int:
        """Return how many partial blocks per row a mask-out buffer holds. The attention kernel masks the others."""
        assert self.traversal.partial
        max_count = sizes.get_hint(self.traversal.partial.indices.sizes[-1])
        if all(get_mask_variation(self.attention, self.traversal)):  # with every slot, it would be B x H x S x S
            max_count //= 4
        return max(min(max_count, MAX_MASK_BYTES // self.mask_slot_bytes), 1)

    def select_mask_mode(self) -> MaskMode:
        mode = self.attention.get_option("MASK_MODE", "auto")
        if mode not in ("auto", "in", "out"):
            raise InvalidSetting("MASK_MODE", mode, ("auto", "in", "out"))
        if self.attention.mods.mask is ops.TRUE or self.traversal.partial is None:
            return MaskMode(False, "no mask")
        if mode != "auto":
            return MaskMode(mode == "out", f"mask-{mode}, because MASK_MODE={mode!r}")
        return self._select_auto_mask_mode()

    def _should_pack_heads(self) -> bool:
        query_length = self.space.query.size
        is_short = query_length.is_Integer and query_length < self.space.group.size and query_length < MIN_TILE
        return self.role == "forward" and bool(is_short) and not self.traversal.varies_along(1)

    def _generate_candidates(self, plan: Plan) -> Iterator[Plan]:
        yield plan
        while max(plan.grid_tile, plan.loop_tile) > MIN_TILE:
            grid_tile, loop_tile = halve_larger_tile(plan.grid_tile, plan.loop_tile)
            yield (plan := dataclasses.replace(plan, grid_tile=grid_tile, loop_tile=loop_tile))
        yield dataclasses.replace(plan, options={**plan.options, **self.single_buffer_options})

    def create_plans(self, mask_mode: MaskMode) -> list[Plan]:
        """Return the preferred plan, then smaller ones to try if the compiler reports an overflow."""
        plan = self._create_base_plan(mask_mode)
        if self._should_pack_heads():
            plan = dataclasses.replace(plan, grid_tile=min(pad_size(self.space.group.size), 64), packs_heads=True)
        grid_tile, loop_tile = map(self._get_tile_option, _TILE_OPTIONS[self.role], (plan.grid_tile, plan.loop_tile))
        # A descriptor clips a tile at the end of the tensor, but not at the end of a block.
        divides_block = (self.traversal.grid_block_size or grid_tile) % grid_tile == 0
        uses_descriptors = plan.uses_descriptors and not plan.packs_heads and divides_block
        plan = dataclasses.replace(plan, grid_tile=grid_tile, loop_tile=loop_tile, uses_descriptors=uses_descriptors)
        return list(self._generate_candidates(plan))

    def create_mask_plans(self) -> list[Plan]:
        tiles = min(self.max_grid_tile, 32), min(self.max_loop_tile, 128)
        plan = Plan(*tiles, "mask_mod on the partial blocks only", max_programs=self._get_max_mask_programs())
        return list(self._generate_candidates(plan))

    def select_split_count(self, plan: Plan) -> int:
        """Return the number of programs among which each query's keys are split."""
        space, tile = self.space, plan.grid_tile
        query_length, group_size = sizes.get_hint(space.query.size), int(space.group.size)
        if query_length > MAX_SPLIT_QUERY_LENGTH:
            return 1
        tile_count = (
            query_length * -(-group_size // tile) if plan.packs_heads else group_size * -(-query_length // tile)
        )
        program_count = max(sizes.count_elements([space.batch, space.kv_head]) * tile_count, 1)
        split_count = self.chip.cube_cores * self.programs_per_core // program_count
        return max(min(split_count, sizes.get_hint(space.key.size) // MIN_KEYS_PER_SPLIT), 1)
