"""Expressions that steer the Ascend compiler to the instructions that we want."""

import math
from collections.abc import Callable

import torch

from ..planning.vector_costs import LANE_COUNT
from .signature import get_triton_type

EXTENSION = "tl.extra.cann.extension"  # the module of the operations that only Ascend's Triton has


def print_copy(tile: str) -> str:
    """Return a copy of a 32-bit `tile` that the compiler cannot remove. Every grid has one dimension."""
    return f"{tile} * tl.num_programs(1)"


def print_saturating_cast(tile: str, dtype: torch.dtype) -> str:
    """Cast `tile` to 8 bits. If its type is an integer, the compiler makes a preceding right shift a logical one."""
    return f'{EXTENSION}.cast({tile}.to(tl.float32), {get_triton_type(dtype)}, overflow_mode="saturate")'


def print_slice(tile: str, shape: list[int], offsets: list[int], lengths: list[int]) -> str:
    """Return a slice of `tile`, with an additional first dimension of size 1.

    The reshape keeps the compiler from slicing the operands of `tile` instead, which repeats work and fails on masks.
    """
    ranges = f"{[0, *offsets]}, {[1, *lengths]}, {[1] * (len(shape) + 1)}"
    return f"{EXTENSION}.extract_slice(tl.reshape({tile}, {[1, *shape]}), {ranges})"


def print_group_sum(tile: str, shape: list[int], assign: Callable[[str], str]) -> str:
    """Sum short rows with Ascend's instruction for groups of 8. Copies keep the compiler from merging the sums."""
    row_count, width = math.prod(shape[:-1]), shape[-1]
    tile = f"tl.reshape({tile}, {[row_count, width]})"
    while width > 8 and width != LANE_COUNT:
        if width > LANE_COUNT and width % (2 * LANE_COUNT):
            folded = f"tl.sum(tl.reshape({tile}, {[row_count, width // LANE_COUNT, LANE_COUNT]}), 1)"
            tile, width = print_copy(folded), LANE_COUNT
        else:
            name, width = assign(tile), width // 2
            halves = (print_slice(name, [row_count, 2 * width], [0, i], [row_count, width]) for i in (0, width))
            tile = f"tl.reshape({' + '.join(halves)}, {[row_count, width]})"
    if width == LANE_COUNT:
        groups = print_copy(f"tl.sum(tl.reshape({tile}, [{row_count * 8}, 8]), 1)")
        tile = f"tl.reshape({groups}, [{row_count}, 8])"
    return f"tl.reshape(tl.sum({tile}, 1), {shape[:-1]})"


def print_interleaving(even: str, odd: str, shape: list[int]) -> str:
    """Return the tile of `shape` whose last dimension alternates between `even` and `odd`."""
    is_dense = shape[-1] % 16 == 0  # a gather takes an instruction for each row, so treat dense rows as one
    gather_shape = [math.prod(shape)] if is_dense else shape
    lanes = f"tl.arange(0, {gather_shape[-1]})[{'None, ' * (len(gather_shape) - 1)}:]"
    indices, source_shape = (
        f"tl.broadcast_to({lanes} >> 1, {gather_shape})",
        [*gather_shape[:-1], gather_shape[-1] // 2],
    )
    even, odd = (f"tl.gather(tl.reshape({x}, {source_shape}), {indices}, {len(source_shape) - 1})" for x in (even, odd))
    return f"tl.reshape(tl.where(({lanes} & 1) == 0, {even}, {odd}), {shape})"


def print_transposed_reduction(tile: str, shape: list[int], reduce: Callable[[str, int], str]) -> str:
    """Reduce the rows of an integer tile. The compiler's library would finish each row with the scalar unit."""
    row_count, width = math.prod(shape[:-1]), shape[-1]
    if width > LANE_COUNT and width % LANE_COUNT == 0:
        tile = reduce(f"tl.reshape({tile}, {[row_count, width // LANE_COUNT, LANE_COUNT]})", 1)
    else:
        tile = f"tl.reshape({tile}, {[row_count, width]})"
    return f"tl.reshape({reduce(print_copy(f'tl.trans({tile})'), 0)}, {shape[:-1]})"


def print_folded_reduction(tile: str, length: int, reduce: Callable[[str, int], str]) -> str:
    """Reduce a 1-D tile as a matrix. For an extremum, the library would take one dependent instruction per repeat."""
    width = math.gcd(length, LANE_COUNT)
    return reduce(reduce(f"tl.reshape({tile}, [{length // width}, {width}])", 0), 0)
