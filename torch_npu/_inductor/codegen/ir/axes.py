"""Substitutes, splits and merges a kernel's axes without changing its result."""

import functools
import itertools
from collections.abc import Iterator, Mapping

import sympy

from . import indexing, sizes
from .nodes import Affine, Axes, Axis, Index, IndexMap, Kernel, Reduce, Scan, to_affine
from .sorting import get_sorted_axes


def create_substitution(mapping: Mapping[Axis, sympy.Expr]) -> IndexMap:
    @functools.cache
    def map_index(expr: sympy.Expr) -> sympy.Expr:
        replaced = expr.xreplace(mapping)
        return expr if replaced is expr else indexing.normalize(replaced)

    return map_index


def substitute(kernel: Kernel, mapping: Mapping[Axis, sympy.Expr]) -> Kernel:
    return kernel.transform(map_index=create_substitution(mapping)) if mapping else kernel


def split_axis(axis: Axis, inner_size: sympy.Expr) -> sympy.Expr:
    """Return `axis` as an expression of a new outer axis and a new inner axis of `inner_size`."""
    return Axis(sizes.divide_exactly(axis.size, inner_size)) * inner_size + Axis(inner_size)


def get_scan_axes(kernel: Kernel) -> Axes:
    return frozenset(axis for value in kernel.values if isinstance(value, Scan) for axis in value.along)


def get_contracted_axes(kernel: Kernel) -> Axes:
    return frozenset(axis for dot in kernel.dots for axis in dot.along)


def get_grouped_axes(kernel: Kernel) -> Axes:
    return frozenset(group.row for group in kernel.group_indices)


def _get_fixed_axes(kernel: Kernel) -> Axes:
    return get_contracted_axes(kernel) | get_grouped_axes(kernel) | get_sorted_axes(kernel)


def _get_indices(kernel: Kernel) -> Iterator[Affine]:
    yield from (access.address.affine for access in kernel.accesses)
    yield from (to_affine(value.expr) for value in kernel.values if isinstance(value, Index))


def _can_merge_axes(outer: Axis, inner: Axis, kernel: Kernel, indices: list[Affine]) -> bool:
    for _, strides, non_affine in indices:
        outer_stride, inner_stride = (strides.get(axis, sympy.S.Zero) for axis in (outer, inner))
        if not sizes.is_statically_equal(outer_stride, inner_stride * inner.size):
            return False
        if non_affine.has(outer, inner):
            merged = non_affine.xreplace({inner: sympy.Dummy(integer=True, nonnegative=True) - outer * inner.size})
            if sympy.expand(merged).has(outer):
                return False
    scans = [value.along for value in kernel.values if isinstance(value, Scan)]
    if any(outer in along and (outer, inner) not in itertools.pairwise(along) for along in scans):
        return False
    axis_sets = [value.over for value in kernel.values if isinstance(value, Reduce | Scan)]
    axis_sets += [store.axes for store in kernel.stores]
    return all((outer in axes) == (inner in axes) for axes in axis_sets)


def _merge_axes(kernel: Kernel) -> Kernel:
    """Merge each pair of axes that the kernel uses only as `outer * inner.size + inner`."""
    while True:
        indices, fixed_axes = list(_get_indices(kernel)), _get_fixed_axes(kernel)
        pairs = itertools.permutations([axis for axis in kernel.axes if axis not in fixed_axes], 2)
        pair = next((pair for pair in pairs if _can_merge_axes(*pair, kernel, indices)), None)
        if pair is None:
            return kernel
        outer, inner = pair
        kernel = substitute(kernel, {outer: sympy.S.Zero, inner: Axis(outer.size * inner.size)})


def _find_axis_split(kernel: Kernel) -> tuple[Axis, sympy.Expr] | None:
    non_affine_terms = (index.non_affine for index in _get_indices(kernel) if index.non_affine != 0)
    splits = (split for terms in non_affine_terms for split in indexing.find_axis_splits(terms))
    return next((split for split in splits if split[0] not in _get_fixed_axes(kernel)), None)


def canonicalize_axes(kernel: Kernel) -> Kernel:
    """Split axes where that makes an index affine, and merge all others that can be merged."""
    kernel = _merge_axes(kernel)
    if not _find_axis_split(kernel):
        return kernel
    while split := _find_axis_split(kernel):
        kernel = substitute(kernel, {split[0]: split_axis(*split)})
    merged = _merge_axes(kernel)
    return kernel if _find_axis_split(merged) else merged
