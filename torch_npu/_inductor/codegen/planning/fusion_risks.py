"""Finds the merged kernels that may be slower than their parts."""

from collections import Counter

from ..ir import sizes
from ..ir.analysis import analyze, count_evaluations, get_access_bytes
from ..ir.nodes import Buffer, Kernel, Load, Store

MIN_COSTED_BYTES = 1 << 16  # of an access for which a fusion is worth three plans
MIN_VECTOR_LENGTH = 8
MIN_WINDOW_LOADS = 4


def has_noncontiguous_rows(merged: Kernel) -> bool:
    """Return whether a reduction or a scan meets a large access that is not contiguous along its tiles' last axis."""
    if merged.dots or not analyze(merged).axis_ops:
        return False
    last_axis = analyze(merged).axis_order[-1]

    def is_contiguous(access: Load | Store) -> bool:
        strides = access.address.affine.strides
        if last_axis not in strides:
            return bool({1, -1} & set(strides.values()))
        return strides[last_axis] in (1, -1) and sizes.get_hint(last_axis.size) >= MIN_VECTOR_LENGTH

    return not all(is_contiguous(x) for x in merged.accesses if get_access_bytes(x) >= MIN_COSTED_BYTES)


def _find_repeated_windows(kernel: Kernel) -> set[Buffer]:
    if analyze(kernel).pass_count == 1:
        return set()
    evaluation_counts = count_evaluations(kernel)
    load_counts = Counter(load.buffer for load in kernel.loads if evaluation_counts[load] > 1)
    return {buffer for buffer, count in load_counts.items() if count >= MIN_WINDOW_LOADS}


def find_recomputed_windows(first: Kernel, second: Kernel, merged: Kernel) -> set[Buffer]:
    """Return the buffers of which `merged`, unlike its parts, reads a window in several passes over a looped row."""
    buffers = set() if merged.dots else _find_repeated_windows(merged)
    return buffers and buffers - _find_repeated_windows(first) - _find_repeated_windows(second)


def scatters_disjoint_slices(first: Kernel, second: Kernel) -> bool:
    """Return whether a kernel scatters, and they read no buffer from the same offset. Merging saves no traffic."""
    if not any(store.address.gathers for store in (*first.stores, *second.stores)):
        return False
    first_starts, second_starts = ({(x.buffer, x.address.affine.offset) for x in y.loads} for y in (first, second))
    return first_starts.isdisjoint(second_starts)
