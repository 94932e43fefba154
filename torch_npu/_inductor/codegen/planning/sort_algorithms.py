"""The algorithms that find the largest elements of a tile's rows, and the memory that they need on Ascend."""

import math
from collections import Counter
from collections.abc import Mapping

from ...target.chips import Chip
from ..ir import ops
from ..ir.nodes import Axis, Const, Op, Scan, Value
from ..ir.sorting import ArgSort, Take
from .footprint import UbFootprint
from .plan import next_power_of_two
from .vector_costs import TRANSPOSE_ALIGNMENT

ROW_ALIGNMENT = 8  # in elements of 32 bits
RUN_LENGTH = 32  # Ascend sorts a multiple of this, and pads any other tile with the scalar unit
MIN_GROUPED_LENGTH = 1024  # a shorter row is sorted faster at once
MAX_EXTRACTED_COUNT = 8
MAX_UB_UTILIZATION = 0.85  # a kernel with one row per tile has no smaller plan to retry with
# Per element, from the offline compiler's memory plans.
SORT_SCRATCH_BYTES = 40  # the routine's records, and the keys and indices of both digits
SORT_CONSTANT_BYTES, CANDIDATE_CONSTANT_BYTES = 8, 4  # ranges and bit masks, which are hoisted out of all loops
EXTRACTION_SCRATCH_BYTES = 28
ASCENDING_KEY_BYTES = 28  # an ascending search converts the whole row to integer keys


def get_row_tile(length: int, chip: Chip) -> int:
    """Return the tile that holds a row of `length` elements. A long row can be divided into aligned groups."""
    if not chip.is_ascend:
        return next_power_of_two(length)
    multiple = next(x for x, limit in ((8, 8), (16, 16), (32, 128), (128, 1024), (256, math.inf)) if length <= limit)
    return -(-length // multiple) * multiple


def get_block_count_tile(block_count: int, chip: Chip) -> int:
    """Return the tile that holds `block_count` gathered blocks of a row."""
    return -(-block_count // ROW_ALIGNMENT) * ROW_ALIGNMENT if chip.is_ascend else next_power_of_two(block_count)


def select_group_size(length: int, count: int) -> int:
    """Return how many of `length` elements form a group in the search for the `count` largest, or 1 to sort them all.

    The largest elements lie in the `count` groups with the largest maxima, so two shorter sorts find them.
    """
    group_sizes = [x for x in (2, 4, 8, 16) if length % (x * ROW_ALIGNMENT) == 0 and length // x + x * count <= length]
    if length <= MIN_GROUPED_LENGTH or not group_sizes:
        return 1
    return min(group_sizes, key=lambda size: length // size + size * count + 128 * (length // size % RUN_LENGTH > 0))


def list_sorted_lengths(length: int, count: int, is_stable: bool) -> list[int]:
    """Return the length of each sort that finding the `count` largest of `length` elements takes."""
    if is_stable or (group_size := select_group_size(length, count)) == 1:
        return [length]
    return [n for part in (length // group_size, count * group_size) for n in list_sorted_lengths(part, count, False)]


def should_extract_maxima(sort: ArgSort, row_count: int, chip: Chip) -> bool:
    """Return whether to remove one maximum at a time from a tile of `row_count` rows, with one row in each lane."""
    has_spare_key = sort.operand.dtype.is_floating_point or sort.key_dtype.itemsize == 2  # for a removed element
    is_small = sort.rank.size <= MAX_EXTRACTED_COUNT and sort.length <= MIN_GROUPED_LENGTH
    return chip.is_ascend and has_spare_key and bool(is_small) and row_count % TRANSPOSE_ALIGNMENT == 0


def _count_search_bytes(length: int, count: int, is_stable: bool) -> int:
    """Return the peak of the bytes that the search of one row needs, besides the row."""
    if is_stable or (group_size := select_group_size(length, count)) == 1:
        return SORT_SCRATCH_BYTES * length
    group_count, candidate_count = length // group_size, count * group_size
    return max(
        4 * group_count + max(4 * length, _count_search_bytes(group_count, count, is_stable)),
        8 * candidate_count + max(12 * candidate_count, _count_search_bytes(candidate_count, count, is_stable)),
    )


def _list_constant_tiles(length: int, count: int, is_stable: bool) -> set[tuple[int, int]]:
    """Return the length and the bytes per element of each group of constants that the search of one row uses."""
    if is_stable or (group_size := select_group_size(length, count)) == 1:
        return {(length, SORT_CONSTANT_BYTES)}
    parts = (_list_constant_tiles(part, count, False) for part in (length // group_size, count * group_size))
    return {(count * group_size, CANDIDATE_CONSTANT_BYTES)}.union(*parts)


def estimate_row_bytes(length: int, tile: int, count: int, is_stable: bool, descending: bool) -> int:
    """Return the UB that a kernel needs to find the first `count` of the `length` elements in a `tile`."""
    constant_bytes = sum(map(math.prod, _list_constant_tiles(tile, count, is_stable))) + 4 * count
    row_count = 1 + (length < tile) + (not descending)  # the row, a masked copy, and its keys
    search_bytes = 4 * row_count * tile + _count_search_bytes(tile, count, is_stable)
    return max(search_bytes, ASCENDING_KEY_BYTES * tile * (not descending)) + constant_bytes


def _get_tile_shape(sort: ArgSort, tiles: Mapping[Axis, int]) -> tuple[int, int]:
    """Return the number of rows of the operand's tile, and their length."""
    return math.prod(tiles[x] for x in sort.axes - {sort.rank}), math.prod(tiles[x] for x in sort.along)


class SortFootprint(UbFootprint):
    """A sort kernel has no loop over a row, so values with different axes take turns in the same memory."""

    def _count_scratch_bytes(self, value: Value, tiles: Mapping[Axis, int]) -> int:
        if isinstance(value, Take):  # the indices in the flat tile, and their byte offsets
            return self._sum_bytes({value.axes: 8}, tiles)
        if not isinstance(value, ArgSort):
            axes = value.axes.union(*(operand.axes for operand in value.inputs))
            return self._sum_bytes({axes: self._get_scratch_bytes(value)}, tiles)
        row_count, length = _get_tile_shape(value, tiles)
        if should_extract_maxima(value, row_count, self.chip):
            return row_count * length * EXTRACTION_SCRATCH_BYTES
        masking_bytes = 4 * length * (value.length < length)
        return row_count * (masking_bytes + _count_search_bytes(length, tiles[value.rank], value.is_stable))

    def _count_sort_constant_bytes(self, tiles: Mapping[Axis, int]) -> int:
        constant_tiles, row_count = set[tuple[int, int]](), 1
        for sort in (value for value in self.kernel.values if isinstance(value, ArgSort)):
            row_count, length = _get_tile_shape(sort, tiles)
            if not should_extract_maxima(sort, row_count, self.chip):
                constant_tiles |= _list_constant_tiles(length, tiles[sort.rank], sort.is_stable)
        return row_count * sum(map(math.prod, constant_tiles))

    def estimate_peak_bytes(self, tiles: Mapping[Axis, int]) -> int:
        values = [value for value in self.kernel.values if not isinstance(value, Const)]
        use_counts = Counter(operand for value in values for operand in set(value.inputs))
        value_bytes = {value: self._sum_bytes({value.axes: value.dtype.itemsize}, tiles) for value in values}
        peak_bytes = live_bytes = 0
        for value in values:
            peak_bytes = max(peak_bytes, live_bytes + self._count_scratch_bytes(value, tiles))
            use_counts.subtract(set(value.inputs))
            dead_bytes = sum(value_bytes.get(operand, 0) for operand in set(value.inputs) if not use_counts[operand])
            # Only a pointwise operation on one type overwrites its operand.
            is_in_place = isinstance(value, Op) and value.name != "cast"
            peak_bytes = max(peak_bytes, live_bytes + value_bytes[value] - dead_bytes * is_in_place)
            live_bytes += value_bytes[value] - dead_bytes
        # The compiler hoists indices and constant tiles out of the loop over tiles.
        readers = (x for x in values if ops.is_op(x, "where", "and", *ops.COMPARISONS) or isinstance(x, Scan))
        constants = {
            (x.axes, arg) for x in readers for arg in x.inputs if isinstance(arg, Const) or isinstance(x, Scan)
        }
        return (
            peak_bytes
            + self._count_sort_constant_bytes(tiles)
            + sum(self._sum_bytes({axes: 4}, tiles) for axes, _ in constants)
        )
