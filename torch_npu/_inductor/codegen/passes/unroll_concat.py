"""Unrolls the axis along which a `cat`, a `stack` or a strided scatter selects its inputs.

Inductor selects among the inputs with masks. With one copy of the kernel per segment of the axis, the masks are
constants, and loads that the segments share are done once. A reduction along the axis combines the segments first.
"""

import dataclasses
import functools
from collections.abc import Iterator

import sympy

from ..ir import axes, ops, sizes
from ..ir.analysis import ReductionAnalysis, analyze
from ..ir.nodes import Axes, Axis, Const, Index, Kernel, Op, Reduce, Value, get_axes, walk
from ..ir.reductions import MONOIDS
from .value_ranges import ValueRanges, to_range_condition

MAX_SEGMENTS = 4  # of one axis
MAX_STORES = 16
MAX_VALUES = 160  # the Ascend compiler's time is superlinear in the size of a kernel
MAX_ROW_LENGTH = 4096  # a longer row may need an online softmax, whose pattern does not match after unrolling
MIN_ROW_SEGMENT_LENGTH = 16


def _find_mask_comparisons(kernel: Kernel) -> Iterator[Op]:
    """Yield the comparisons of indices that the masks of loads depend on."""
    for value in walk(load.mask for load in kernel.loads if load.mask):
        if isinstance(value, Op) and value.name in ops.COMPARISONS:
            if all(isinstance(v, Index | Const | Op) for v in walk([value])):
                yield value


def _get_segment_lengths(kernel: Kernel, serial_axes: Axes) -> dict[Axis, int]:
    """Return, for each axis in a mask, the largest segment length within which the masks are constant."""
    lengths: dict[Axis, int] = {}
    for comparison in _find_mask_comparisons(kernel):
        if len(comparison.axes) > 1 and comparison.axes & serial_axes:  # the padding of a sliding window
            continue
        index, limit = to_range_condition(comparison).inputs
        for axis in sorted(comparison.axes, key=lambda axis: axis.dummy_index):
            if not axis.size.is_Integer:
                continue
            is_range = isinstance(index, Index) and index.expr is axis and comparison.name not in ("eq", "ne")
            boundary = int(limit.value) if is_range and isinstance(limit, Const) else 1
            lengths[axis] = sympy.igcd(lengths.get(axis, axis.size), boundary)
    return lengths


def unroll_axis(kernel: Kernel, axis: Axis, length: int) -> Kernel:
    segment_axis = Axis(length) if length > 1 else sympy.S.Zero
    shifts = [axes.create_substitution({axis: segment_axis + start}) for start in range(0, axis.size, length)]
    mappings: list[dict[Value, Value]] = [{} for _ in shifts]
    for value in kernel.values:
        clones = [value.map(mapping.__getitem__, shift) for mapping, shift in zip(mappings, shifts, strict=True)]
        if isinstance(value, Reduce) and axis in value.over:
            state = functools.reduce(MONOIDS[value.kind].combine, (clone.inputs for clone in clones))
            over = value.over - {axis} | get_axes(segment_axis)
            clones = [dataclasses.replace(value, args=state, over=over)] * len(shifts)
        for mapping, clone in zip(mappings, clones, strict=True):
            mapping[value] = clone
    copies = (
        Kernel(tuple(store.map(mapping.__getitem__, shift) for store in kernel.stores))
        for mapping, shift in zip(mappings, shifts, strict=True)
    )
    stores = dict.fromkeys(store for copy in copies for store in copy.transform(ValueRanges(narrow=False)).stores)
    return axes.canonicalize_axes(Kernel(tuple(stores)))


def _can_unroll(axis: Axis, length: int, analysis: ReductionAnalysis) -> bool:
    if axis not in analysis.serial_axes:
        return True
    is_short_row = axis in analysis.reduction_axes and sizes.count_elements(analysis.reduction_axes) <= MAX_ROW_LENGTH
    return is_short_row and length >= MIN_ROW_SEGMENT_LENGTH and not analysis.scan_axes


def unroll_concat(kernel: Kernel, unrolls_reduced_pairs: bool = False) -> Kernel:
    while not kernel.dots:
        analysis = analyze(kernel)
        max_segments = min(MAX_SEGMENTS, MAX_STORES // len(kernel.stores))
        # A last axis of two would leave most of a vector idle. Unrolled, it is the even and the odd elements.
        is_row_of_pairs = unrolls_reduced_pairs and len(analysis.reduction_axes) > 1 and not analysis.scan_axes
        last_axes = analysis.axis_order[1:][-1:] if is_row_of_pairs or not analysis.serial_axes else ()
        pair_axes = {axis: 1 for axis in last_axes if axis.size == 2}
        lengths = (_get_segment_lengths(kernel, analysis.serial_axes) | pair_axes).items()
        candidates = [
            (axis, n)
            for axis, n in lengths
            if (axis in pair_axes or _can_unroll(axis, n, analysis)) and 1 < axis.size // n <= max_segments
        ]
        if not candidates:
            break
        unrolled = unroll_axis(kernel, *min(candidates, key=lambda candidate: candidate[1]))
        if len(unrolled.values) > max(MAX_VALUES, len(kernel.values)):
            break
        kernel = unrolled
    return kernel
