"""The size limits of DVM's tiling, derived from its bytecode. Sizes are integers or sympy expressions."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import sympy

from .listing import LOADS, STORES, Instruction, Listing

MAX_TENSOR_BYTES = 2**31  # strides are 32-bit byte counts, and wrap silently
MAX_BROADCAST_GROUPS = 4  # alternating groups of broadcast and non-broadcast dimensions
_MAX_DIVISOR_RATIO = 7
_ROW_ALIGNMENT = 32  # elements, at most
_USABLE_UB_BYTES = 180_000
_SCRATCH_TILE_COUNT = 8  # for broadcasts and comparisons


def get_span(shape: Sequence[Any], strides: Sequence[Any]) -> Any:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))


def count_broadcast_groups(shape: Sequence[int], full_shape: Sequence[int]) -> int:
    return len(list(itertools.groupby(size == 1 for size, full_size in zip(shape, full_shape) if full_size != 1)))


def estimate_min_tile(listing: Listing) -> int:
    """Return a lower bound on the number of elements in a tile of `listing`."""
    live: set[Instruction] = set()
    max_live = 0
    for instruction in reversed(listing.instructions):
        live.update(instruction.tensors)
        max_live = max(max_live, len(live))
        live.discard(instruction)
    tile_count = 2 * len(listing.find_all(*LOADS, *STORES)) + max_live + _SCRATCH_TILE_COUNT
    return _USABLE_UB_BYTES // (tile_count * max(4, *(x.dtype.itemsize for x in listing.instructions)))


def find_indivisible_extents(shape: Sequence[Any]) -> Iterator[Any]:
    """Yield the element counts that must fit in one tile if a kernel of this shape reduces.

    DVM splits every dimension but the first at a divisor. If the best divisor leaves a tile less than an eighth full,
    it runs the body and the remainder in parallel instead, and then they race on the reduction's result.
    """
    inner_size = sympy.S.One
    for i, size in enumerate(map(sympy.sympify, shape[:0:-1])):
        if size.is_Integer:
            divisor_pairs = itertools.pairwise(sympy.divisors(size))
            yield from (inner_size * b for a, b in divisor_pairs if b > _MAX_DIVISOR_RATIO * a)
        else:
            yield inner_size * size
        inner_size *= size if i else size + (-size % _ROW_ALIGNMENT if size.is_Integer else _ROW_ALIGNMENT)
