"""The roles of a kernel's axes, and their order in a tile."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cached_property, lru_cache
from typing import NamedTuple

import sympy
import torch

from ...target.chips import AscendChip, Chip
from . import ops, sizes
from .axes import get_contracted_axes
from .nodes import (
    NO_AXES,
    Assert,
    Axes,
    Axis,
    AxisOp,
    Const,
    Dot,
    GroupIndex,
    Kernel,
    Load,
    Reduce,
    Scan,
    Store,
    Value,
    walk,
)


def get_access_bytes(access: Load | Store) -> int:
    """Return the number of bytes that `access` reads or writes, at the size hints."""
    groups = (x for x in walk(index for index, _ in access.address.gathers) if isinstance(x, GroupIndex))
    group_count = math.prod(map(count_active_groups, groups))
    return group_count * sizes.count_elements(access.address.axes) * access.buffer.dtype.itemsize


def count_active_groups(group: GroupIndex) -> int:
    """Return the largest number of groups that are not empty."""
    return min(group.count, max(sizes.get_hint(group.row.size), 1))


def get_memory_order(access: Load | Store) -> list[Axis]:
    """Return the axes that have a stride in `access`, smallest stride first."""
    strides = access.address.affine.strides
    return sorted(strides, key=lambda axis: (abs(sizes.get_hint(strides[axis])), axis.dummy_index))


def is_tensor_view(load: Load) -> bool:
    """Return whether a PyTorch view describes `load`: it has no mask, no gather and no negative stride."""
    strides = load.address.affine.strides.values()
    return (
        load.address.is_strided and not load.mask and all(sizes.is_statically_true(stride >= 0) for stride in strides)
    )


def is_rounded(store: Store) -> bool:
    """Return whether `store` writes the result of a cast to a half type."""
    return store.buffer.dtype in ops.HALF_TYPES and not isinstance(store.value, Load | Const)


def get_reversed_axis(access: Load | Store, chip: Chip) -> Axis | None:
    """Return the axis of stride -1 along which `access` is copied in ascending order, and reversed on the chip.

    On Ascend, a copy with that stride moves one element at a time, and makes a later gather or reshape wrong.
    """
    if not chip.is_ascend or (access.buffer.dtype == torch.int64 and not chip.supports_int64_tile_gather):
        return None
    axis = next((axis for axis, stride in access.address.affine.strides.items() if stride == -1), None)
    is_plain = access.address.is_strided and not (access.mask and axis in access.mask.axes)
    return axis if is_plain and get_memory_order(access)[:1] == [axis] else None


def has_padded_elements(access: Load | Store, axis: Axis, chip: Chip) -> bool:
    """Return whether each element takes 32 bytes on the chip, if `axis` is the last dimension that `access` copies.

    The padding spreads to the values around the access, and a gather, a slice or a reshape of those is wrong.
    """
    if not (isinstance(chip, AscendChip) and chip.strided_element_bytes) or axis is get_reversed_axis(access, chip):
        return False
    stride = access.address.affine.strides.get(axis, sympy.S.One)
    is_masked_load = isinstance(access, Load) and access.mask is not None and axis in access.mask.axes
    return not stride.is_Integer or stride < 0 or (stride > 1 and is_masked_load)


def may_stay_padded(access: Load | Store, axis: Axis, chip: Chip) -> bool:
    """Return whether `access` is a strided load that keeps its padding if it has a mask and its tile is reshaped."""
    is_strided = access.address.affine.strides.get(axis, sympy.S.One) not in (1, -1)
    return isinstance(chip, AscendChip) and bool(chip.strided_element_bytes) and isinstance(access, Load) and is_strided


def has_aligned_rows(access: Load | Store, merged_axes: Axes = NO_AXES) -> bool:
    """Return whether each row of `access` starts and ends on a multiple of 16 bytes. A row may span `merged_axes`."""
    offset, strides, _ = access.address.affine
    run_length, outer_strides = sympy.S.One, []
    for axis in get_memory_order(access):
        if sizes.is_statically_equal(strides[axis], run_length) and (run_length == 1 or axis in merged_axes):
            run_length *= axis.size
        else:
            outer_strides.append(strides[axis])
    lengths = [offset, *outer_strides, *([run_length] if 1 in strides.values() else [])]
    return all(sizes.is_multiple(n, 16 // access.buffer.dtype.itemsize if n.is_Integer else 16) for n in lengths)


def get_dot_sides(dot: Dot) -> tuple[Axes, Axes]:
    """Return the axes that can be the rows of a result tile, and those that can be its columns."""
    return dot.axes - dot.rhs.axes, dot.axes - dot.lhs.axes


class Chain(NamedTuple):
    """Two dots, of which `second` contracts an axis of the result of `first`."""

    first: Dot
    second: Dot
    inner_axis: Axis  # that axis; one tile holds it
    outer_axis: Axis  # the axis of `second` that `first` lacks
    shared_axes: Axes  # those of both results that can be the other dimension of their tiles


def find_chain(kernel: Kernel) -> Chain | None:
    if len(kernel.dots) != 2:
        return None
    first, second = kernel.dots
    outer_axes = second.axes - first.axes
    if first not in walk(second.inputs) or first.axes - second.axes != second.over:
        return None
    if len(second.along) != 1 or len(outer_axes) != 1:
        return None
    (inner_axis,), (outer_axis,) = second.along, outer_axes

    def get_opposite_side(dot: Dot, axis: Axis) -> Axes:
        rows, columns = get_dot_sides(dot)
        return columns if axis in rows else rows if axis in columns else NO_AXES

    shared_axes = get_opposite_side(first, inner_axis) & get_opposite_side(second, outer_axis)
    return Chain(first, second, inner_axis, outer_axis, shared_axes) if shared_axes else None


def get_prologues(kernel: Kernel) -> list[Value]:
    """Return the operands of dots that are computed from loads."""
    operands = dict.fromkeys(operand for dot in kernel.dots for operand in dot.inputs)
    return [operand for operand in operands if not isinstance(operand, Load) and Kernel.get_loads([operand])]


def is_decompression(value: Value) -> bool:
    """Return whether the loads of `value` have fewer bytes than it has, as those of a quantized weight do."""
    loaded_bytes = sum(map(get_access_bytes, Kernel.get_loads([value])))
    return loaded_bytes < sizes.count_elements(value.axes) * value.dtype.itemsize


def has_library_call(dot: Dot) -> bool:
    """Return whether `torch.mm` or one of its variants can compute `dot`."""
    return dot.dtype.is_floating_point and not any(isinstance(value, GroupIndex) for value in walk([dot]))


def find_dependents(kernel: Kernel, sources: Iterable[Value]) -> set[Value]:
    """Return `sources` and the values of `kernel` that depend on them."""
    dependents = set(sources)
    for value in kernel.values:
        if not dependents.isdisjoint(value.inputs):
            dependents.add(value)
    return dependents


class ReductionAnalysis:
    """The roles and the order of a kernel's axes. `analyze` returns a cached instance.

    A row is the set of points of `reduction_axes`, which one program reduces or scans. A kernel may also
    reduce across rows, as a norm's weight gradient does. Those reductions run over `cross_row_axes`, once for
    each point of the other axes, and only a later launch can use their results.
    """

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.axis_ops = [value for value in kernel.values if isinstance(value, Reduce | Scan)]
        self.contracted_axes = get_contracted_axes(kernel)
        split_axes = (axis for axis in kernel.axes if axis.split_index is not None)
        # One program iterates over these axes.
        self.serial_axes = self.contracted_axes.union(split_axes, *(op.over for op in self.axis_ops))
        self.iteration_axes = frozenset(kernel.axes) - self.contracted_axes

    @cached_property
    def axis_order(self) -> tuple[Axis, ...]:
        """All axes, outermost first, by a vote of the accesses' strides that is weighted by their bytes."""
        votes: dict[tuple[Axis, Axis], int] = {}
        for access in self.kernel.accesses:
            strides = {axis: abs(sizes.get_hint(stride)) for axis, stride in access.address.effective_strides.items()}
            weight = get_access_bytes(access) + isinstance(access, Store)
            for inner, outer in itertools.permutations(strides, 2):
                if strides[inner] < strides[outer]:
                    votes[inner, outer] = votes.get((inner, outer), 0) + weight

        def count_outer_axes(axis: Axis) -> int:
            return sum(votes.get((axis, other), 0) > votes.get((other, axis), 0) for other in self.kernel.axes)

        return tuple(sorted(self.kernel.axes, key=count_outer_axes))

    @cached_property
    def parallel_axes(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.axis_order if axis not in self.serial_axes)

    @cached_property
    def tile_axis_sets(self) -> set[Axes]:
        """The axes of each value, of each store, and of the operand of each reduction."""
        axis_sets = {value.axes for value in self.kernel.values} | {store.axes for store in self.kernel.stores}
        return axis_sets | {op.axes | op.over for op in self.axis_ops}

    @cached_property
    def prefetchable_loads(self) -> set[Load]:
        """The loads whose address and mask depend only on positions, and which have at least one element.

        Indices are excluded: if a loop carries them, the Ascend compiler gathers and scatters element by element.
        """
        kernel = self.kernel
        indices = kernel.get_loads(index for access in kernel.accesses for index, _ in access.address.gathers)
        return {
            load
            for load in kernel.loads
            if load.address.is_strided and load not in indices
            if not any(isinstance(value, Load | AxisOp | Assert) for value in walk(load.inputs))
            if all(sizes.is_statically_true(axis.size > 0) for axis in load.axes)
        }

    @cached_property
    def largest_axes(self) -> Axes:
        return max(sorted(self.tile_axis_sets, key=len, reverse=True), key=sizes.count_elements)

    @cached_property
    def related_axes(self) -> dict[Axis, Axes]:
        """For each axis, those that share a tile with it. Loops over unrelated axes follow each other."""
        return {axis: NO_AXES.union(*(x for x in self.tile_axis_sets if axis in x)) for axis in self.kernel.axes}

    @cached_property
    def scan_axes(self) -> tuple[Axis, ...]:
        """The axes of the largest scan, outermost first. A tile spans the last one only."""
        scans = [op for op in self.axis_ops if isinstance(op, Scan)]
        return max((scan.along for scan in scans), key=sizes.count_elements, default=())

    @cached_property
    def reduction_axes(self) -> Axes:
        axis_sets = list(dict.fromkeys(op.over for op in self.axis_ops))
        if len(axis_sets) <= 1:
            return axis_sets[0] if axis_sets else NO_AXES
        axis_sets.sort(key=lambda over: (self.axis_order[-1] not in over, len(over)))
        return next((over for over in axis_sets if self._is_valid_row(over)), max(axis_sets, key=sizes.count_elements))

    @cached_property
    def cross_row_axes(self) -> Axes:
        outer_axes = self.iteration_axes - self.reduction_axes
        return NO_AXES.union(*(op.over & outer_axes for op in self.axis_ops if op.over != self.reduction_axes))

    @cached_property
    def needs_persistent_reduction(self) -> bool:
        """Whether a cross-row reduction has one result for each element of a row."""
        return any(
            op.over != self.reduction_axes and op.over <= self.cross_row_axes and op.axes & self.reduction_axes
            for op in self.axis_ops
        )

    @cached_property
    def uses_row_results_across_rows(self) -> bool:
        """Whether such a reduction also depends on a reduction along the row, so that no loop can tile the row."""
        row_dependents = find_dependents(self.kernel, (op for op in self.axis_ops if op.over == self.reduction_axes))
        return self.needs_persistent_reduction and any(
            op in row_dependents for op in self.axis_ops if op.over != self.reduction_axes
        )

    @cached_property
    def pass_count(self) -> int:
        """The number of times that a row is read if it does not fit in one tile."""
        passes: dict[Value, int] = {}
        for value in self.kernel.values:
            is_row_reduction = isinstance(value, Reduce) and value.over == self.reduction_axes
            passes[value] = max((passes[arg] for arg in value.inputs), default=0) + is_row_reduction
        store_passes = (
            max(map(passes.__getitem__, s.inputs)) + bool(s.axes & self.reduction_axes) for s in self.kernel.stores
        )
        return max(1, *store_passes)

    def _is_valid_row(self, reduction_axes: Axes) -> bool:
        """Return whether one kernel can compute all reductions and stores with rows along `reduction_axes`."""
        outer_axes = self.iteration_axes - reduction_axes
        cross_row_ops = [op for op in self.axis_ops if op.over != reduction_axes]
        batch_axes = outer_axes.difference(*(op.over for op in cross_row_ops))
        valid_axis_sets = (outer_axes, self.iteration_axes)
        if any(isinstance(op, Scan) or op.over | batch_axes not in valid_axis_sets for op in cross_row_ops):
            return False
        if batch_axes and cross_row_ops and not any(op.axes & reduction_axes for op in cross_row_ops):
            return False  # it would save no traffic, and would reduce parallelism
        cross_row_dependents = find_dependents(self.kernel, cross_row_ops)
        if any(not cross_row_dependents.isdisjoint(op.inputs) for op in self.axis_ops):
            return False
        cross_row_result_axes = (batch_axes, batch_axes | reduction_axes)
        for store in self.kernel.stores:
            if cross_row_dependents.isdisjoint(store.inputs):
                if not (outer_axes <= store.axes and store.axes - outer_axes in (NO_AXES, reduction_axes)):
                    return False
            elif store.axes not in cross_row_result_axes or self._uses_row_result(store, cross_row_ops):
                return False
        return True

    def _uses_row_result(self, store: Store, cross_row_ops: list[Reduce | Scan]) -> bool:
        epilogue = walk(store.inputs, stop=cross_row_ops.__contains__)
        return any(value in self.axis_ops and value not in cross_row_ops for value in epilogue)

    @property
    def is_single_kernel(self) -> bool:
        """Whether one launch can perform all stores without computing a value twice."""
        if chain := find_chain(self.kernel):
            first_axes, inner_axes = chain.first.axes, chain.second.over
            stored_axes = (first_axes, first_axes - inner_axes, chain.second.axes)
            has_row_reductions = all(
                isinstance(op, Reduce) and op.over == inner_axes and op.axes <= first_axes for op in self.axis_ops
            )
            return has_row_reductions and all(store.axes in stored_axes for store in self.kernel.stores)
        if any(store.axes & self.contracted_axes for store in self.kernel.stores):
            return False
        dots_span_all_axes = all(dot.axes == self.iteration_axes for dot in self.kernel.dots)
        return dots_span_all_axes and self._is_valid_row(self.reduction_axes)


@lru_cache(256)
def analyze(kernel: Kernel) -> ReductionAnalysis:
    return ReductionAnalysis(kernel)


@lru_cache(64)
def list_passes(kernel: Kernel) -> list[list[Value]]:
    """Return the values that each pass over a looped row computes, inputs first."""
    row, depths, roots = analyze(kernel).reduction_axes, dict[Value, int](), defaultdict[int, list[Value]](list)
    reductions = {value for value in kernel.values if isinstance(value, Reduce) and value.over == row}
    for value in kernel.values:
        depths[value] = max((depths[arg] + (arg in reductions) for arg in value.inputs), default=0)
        if value in reductions:
            roots[depths[value]].append(value)
    for store in kernel.stores:
        roots[max(depths[x] + (x in reductions) for x in store.inputs)] += store.inputs

    def list_values(depth: int) -> list[Value]:
        earlier = {value for value in reductions if depths[value] < depth}
        return [value for value in walk(roots[depth], stop=earlier.__contains__) if value not in earlier]

    return list(map(list_values, sorted(roots)))


@lru_cache(64)
def count_evaluations(kernel: Kernel) -> Counter[Value]:
    """Return in how many passes over a looped row each value is computed."""
    row, counts = analyze(kernel).reduction_axes, Counter(value for values in list_passes(kernel) for value in values)
    return Counter({value: counts[value] if value.axes & row else 1 for value in kernel.values})
