"""A plan: how a kernel's axes are tiled, looped over and distributed among programs."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import sympy

from ..ir import sizes
from ..ir.nodes import Axis

type Tiles = dict[Axis, int]


class Split(NamedTuple):
    """An axis is divided among `count` programs, each of which covers `size` indices."""

    count: int  # type: ignore[assignment]
    size: sympy.Expr


def next_power_of_two(n: int) -> int:
    """Return the smallest power of two that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()


def get_extent(axis: Axis) -> int:
    """Return the number of indices of `axis` that one program covers at most, at the hinted sizes."""
    return max(sizes.get_hint(axis.size if axis.split_size is None else axis.split_size), 1)


def count_tiles(tiles: Mapping[Axis, int], axes: Iterable[Axis]) -> int:
    return math.prod(-(-get_extent(axis) // tiles[axis]) for axis in axes)


def fits_in_one_tile(axis: Axis, tile: int) -> bool:
    """Return whether one tile holds `axis` at every size."""
    return axis.split_index is None and sizes.is_statically_true(axis.size <= tile)


def create_split(axis: Axis, tile: int, count: int) -> Split:
    """Divide `axis` into about `count` splits, each a multiple of `tile`."""
    size = sizes.ceil_div(axis.size, count * tile) * tile
    return Split(-(-int(axis.size) // int(size)) if size.is_Integer else count, size)


@dataclass(frozen=True)
class PlanOverrides:
    """Replacements for the planner's choices. `max-autotune` times several, and a retry lowers `scale`."""

    scale: float = 1.0  # of the tile's size
    contiguous_bytes: int | None = None  # that a tile should cover
    persistent_reduction: bool | None = None
    programs_per_core: float | None = None  # that a split should reach; 0 forbids splitting
    num_warps: int | None = None
    num_stages: int | None = None
    accumulates_per_lane: bool | None = None
    prefetches: bool | None = None
    loops_over_parallel_axis: bool | None = None
    speculates: bool = True  # see `Plan.speculative_axis`
    persistent_grid: bool | None = None
    interleaves_scan: bool = True
    matmul_tile: tuple[int, int, int] | None = None  # M, N, K


class AlignmentPeel(NamedTuple):
    """The loop along `axis` starts where `row_offset + axis` is a multiple of `multiple`, and does both ends last."""

    axis: Axis
    row_offset: sympy.Expr
    multiple: int


@dataclass(frozen=True)
class Plan:
    axis_order: tuple[Axis, ...]  # a tile's dimensions, outermost first
    tiles: Tiles
    grid_axes: tuple[Axis, ...]  # tiled among programs, slowest first
    loop_axes: tuple[Axis, ...]  # looped over inside a program, outermost first
    description: str
    max_programs: int | None = None  # if set, the grid is persistent: each program loops over tiles
    # The last two grid axes are traversed along diagonals, in groups of this many rows of tiles.
    swizzle_group_size: int | None = None
    accumulates_per_lane: bool = True  # a loop accumulates whole tiles, and reduces across lanes once after it
    accumulates_columns_per_lane: bool = True  # the same, for a cross-row reduction that keeps the row's axes
    num_stages: int | None = None  # iterations of the innermost loop whose loads are in flight at once
    # For a scan axis, the number of consecutive elements that one GPU thread holds.
    thread_run_lengths: Tiles = field(default_factory=dict)
    uses_eviction_policy: bool = False  # ask L2 to keep what a later pass reads again
    hoists_loads: bool = False  # emit all loads before the first store or reduction
    flattens_loops: bool = False  # pipeline across the persistent loop and the loop inside it
    alignment_peel: AlignmentPeel | None = None
    prefetches: bool = False  # the innermost loop issues each load one iteration early
    peels_tail: bool = False  # the innermost loop accumulates full tiles without a mask, and a partial one after them
    reshapes_reductions: bool = False  # into the forms of `ascend_idioms.py`, and a scanned row into runs
    # A looped axis of dynamic size, for which the kernel also has a branch without the loop.
    speculative_axis: Axis | None = None
    estimated_seconds: float | None = None  # if the planner has a cost model
    footprint_bytes: int = 0  # estimated
    compile_options: dict[str, Any] = field(default_factory=dict)

    @property
    def tile_count(self) -> int:
        return count_tiles(self.tiles, self.grid_axes)


class Planner(Protocol):
    def create_plan(self) -> Plan: ...

    def select_splits(self, plan: Plan) -> dict[Axis, Split]:
        """Return the axes to split among programs, if `plan` leaves many cores idle."""
