"""Selects how `sort` or `topk` runs: on whole rows, on selected blocks of them, or in the library."""

import math
from collections.abc import Sequence

import sympy
import torch

from ...reasons import Reason, ReasonCode
from ...target.chips import AscendChip, Chip
from ..ir import sizes
from .cost_model import LAUNCH_SECONDS
from .sort_algorithms import (
    MAX_UB_UTILIZATION,
    MIN_GROUPED_LENGTH,
    estimate_row_bytes,
    get_block_count_tile,
    get_row_tile,
    list_sorted_lengths,
)

BLOCK_SIZES = (16, 32, 64, 128, 256, 512, 1024)
MAX_WHOLE_ROW_LENGTH = 8192  # a longer row leaves no memory for fused operators, and is read faster by all cores
MIN_ELEMENT_BYTES = 16  # of UB: the buffers of a long tile leave gaps that the compiler cannot reuse
TIE_COUNT_BYTES = 48  # of UB per block or candidate, in the fused kernel that counts ties
MAX_GPU_ROW_LENGTH = 16384
MAX_GPU_SORTED_LENGTH = 1024  # a longer bitonic network compiles for minutes, and does more work than a radix sort
# On a 910B. The library's are a fit to the published times that docs/sampling.md cites, for rows of 4,096 or more.
LIBRARY_START_SECONDS, LIBRARY_ELEMENT_SECONDS = 9e-6, 0.04e-9
MIN_LIBRARY_LENGTH = 512  # its rate is assumed to hold from this row length on
DIGIT_SECONDS = 0.07e-9  # per element, for each 16 bits of a generated sort's keys
MAX_SLOWDOWN = 2  # by these estimates, which are that uncertain, and which ignore the traffic that fusion saves


def needs_stable_order(length: int, k: int, dtype: torch.dtype) -> bool:
    """Return whether equal elements keep their order. In a long row of floats, a faster search ignores it."""
    return length <= max(MIN_GROUPED_LENGTH, k) or not dtype.is_floating_point


def _fits_on_chip(length: int, tile: int, k: int, is_stable: bool, descending: bool, chip: Chip) -> bool:
    count = get_row_tile(k, chip)
    if isinstance(chip, AscendChip):
        byte_count = max(estimate_row_bytes(length, tile, count, is_stable, descending), MIN_ELEMENT_BYTES * tile)
        return byte_count <= chip.ub_bytes * MAX_UB_UTILIZATION
    return tile <= MAX_GPU_ROW_LENGTH and max(list_sorted_lengths(tile, count, is_stable)) <= MAX_GPU_SORTED_LENGTH


def _do_blocks_fit(length: int, k: int, block_size: int, descending: bool, chip: Chip) -> bool:
    """Return whether the extremes of all blocks fit on the chip, and then the selected blocks."""
    block_count, head_length = divmod(length, block_size)
    selected_count = k + bool(head_length)
    tile = get_block_count_tile(selected_count, chip) * block_size
    return (
        block_count > selected_count
        and _fits_on_chip(block_count, get_row_tile(block_count, chip), selected_count, False, descending, chip)
        and _fits_on_chip(k * block_size + head_length, tile, k, False, descending, chip)
    )


def _get_library_reason(shape: Sequence[sympy.Expr], k: int, dtype: torch.dtype, chip: Chip) -> Reason | None:
    """Ascend's library sorts keys with their indices at once, whereas a generated sort takes one pass per 16 bits."""
    length, row_count = int(shape[-1]), math.prod(map(sizes.get_hint, shape[:-1]))
    if not chip.is_ascend or length < MIN_LIBRARY_LENGTH:
        return None
    lengths = list_sorted_lengths(
        get_row_tile(length, chip), get_row_tile(k, chip), needs_stable_order(length, k, dtype)
    )
    seconds = row_count * sum(lengths) * (2 if dtype.itemsize == 4 else 1) * DIGIT_SECONDS
    library_seconds = LIBRARY_START_SECONDS + row_count * length * LIBRARY_ELEMENT_SECONDS + 2 * LAUNCH_SECONDS
    if seconds <= MAX_SLOWDOWN * library_seconds:
        return None
    message = f"estimated {1e6 * seconds:.0f} us generated, and {1e6 * library_seconds:.0f} us in the library"
    return Reason(ReasonCode.FASTER_IN_LIBRARY, message)


def select_search(length: int, k: int, dtype: torch.dtype, descending: bool, chip: Chip) -> int | None:
    """Return the size of the blocks in which to search a row, 1 for the whole row, or None if neither fits."""
    is_stable = needs_stable_order(length, k, dtype)
    if length <= MAX_WHOLE_ROW_LENGTH and _fits_on_chip(
        length, get_row_tile(length, chip), k, is_stable, descending, chip
    ):
        return 1
    block_sizes = [x for x in BLOCK_SIZES if dtype.is_floating_point and _do_blocks_fit(length, k, x, descending, chip)]
    return min(block_sizes, key=lambda size: max(length // size, k * size), default=None)


def can_count_ties_on_chip(length: int, k: int, block_size: int, chip: Chip) -> bool:
    """Return whether one kernel can hold a search of blocks, a count for each block, and the scans of those counts."""
    return (
        not isinstance(chip, AscendChip) or max(length // block_size, k * block_size) * TIE_COUNT_BYTES <= chip.ub_bytes
    )


def select_block_size(
    shape: Sequence[sympy.Expr], k: sympy.Expr, dtype: torch.dtype, descending: bool, chip: Chip
) -> int | Reason:
    """Return `select_search` for the last dimension of `shape`, or why the library should run instead."""
    if dtype.itemsize > 4:
        return Reason(ReasonCode.UNSUPPORTED_DTYPE, f"generated sorts have keys of at most 32 bits, not {dtype}")
    if not (shape[-1].is_Integer and k.is_Integer):
        message = f"a generated sort needs static sizes, but row_length={shape[-1]} and k={k}"
        return Reason(ReasonCode.UNSUPPORTED_ARGUMENTS, message)
    if (block_size := select_search(int(shape[-1]), int(k), dtype, descending, chip)) is None:
        message = f"row_length={shape[-1]} with k={k} does not fit on the chip, even as selected blocks"
        return Reason(ReasonCode.FASTER_IN_LIBRARY, message)
    return (block_size == 1 and _get_library_reason(shape, int(k), dtype, chip)) or block_size
