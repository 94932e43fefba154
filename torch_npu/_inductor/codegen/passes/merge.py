"""Merges two kernels into one, by mapping their axes to common axes."""

import dataclasses
import itertools
from collections.abc import Container, Iterator

import sympy

from ...reasons import Reason, ReasonCode
from ..ir import axes, ops, sizes
from ..ir.analysis import analyze, find_chain, get_access_bytes, get_memory_order
from ..ir.nodes import Address, Axis, Kernel, Load, Store, Value, get_axes, get_mapped_axes
from ..ir.sorting import get_sorted_axes, is_sort_kernel, is_valid_sort_kernel
from .forward_rows import list_row_axis_pairs, load_whole_rows

Access = Load | Store


class FusionError(Exception):
    """Two kernels cannot be merged."""

    def __init__(self, code: ReasonCode, message: str) -> None:
        super().__init__(message)
        self.reason = Reason(code, message)


@dataclasses.dataclass
class _Alignment:
    """For each of two kernels, a mapping from its axes to expressions of common axes. `side` selects the kernel."""

    axis_mappings: tuple[dict[Axis, sympy.Expr], dict[Axis, sympy.Expr]]
    irreversible_axes: tuple[set[Axis], set[Axis]]
    unsplittable_axes: set[Axis]

    def copy(self) -> "_Alignment":
        (a, b), (axes_a, axes_b) = self.axis_mappings, self.irreversible_axes
        return _Alignment((dict(a), dict(b)), (set(axes_a), set(axes_b)), set(self.unsplittable_axes))

    def map_index(self, side: int, expr: sympy.Expr) -> sympy.Expr:
        return axes.create_substitution(self.axis_mappings[side])(expr)

    def get_common_axes(self, side: int) -> set[Axis]:
        return {axis for expr in self.axis_mappings[side].values() for axis in get_axes(expr)}

    def substitute(self, axis: Axis, expr: sympy.Expr) -> None:
        for mapping, irreversible in zip(self.axis_mappings, self.irreversible_axes, strict=True):
            mapping.update({key: sympy.expand(mapped.xreplace({axis: expr})) for key, mapped in mapping.items()})
            if axis in irreversible:
                irreversible.update(get_axes(expr))
        if axis in self.unsplittable_axes:
            self.unsplittable_axes.update(get_axes(expr))

    def unify_axes(self, a: Axis, b: Axis, is_reversed: bool = False) -> bool:
        """Map `a` and `b` to one axis, or split the larger so that a later call can. Return whether either applied."""
        if a in self.get_common_axes(1) or b in self.get_common_axes(0):
            return False
        if sizes.is_statically_equal(a.size, b.size):
            if not is_reversed:
                self.substitute(b, a)
            elif b not in self.irreversible_axes[1]:
                self.substitute(b, a.size - 1 - a)
            elif a not in self.irreversible_axes[0]:
                self.substitute(a, b.size - 1 - b)
            else:
                return False
            return True
        for larger, smaller in ((a, b), (b, a)):
            if larger not in self.unsplittable_axes and sizes.divide_exactly(larger.size, smaller.size) is not None:
                self.substitute(larger, axes.split_axis(larger, smaller.size))
                return True
        return False

    def match_accesses(self, first: Access, second: Access) -> bool:
        """Unify axes until `first` and `second` access the same element at every point. Return whether they do."""
        if not (first.address.is_strided and second.address.is_strided):
            return False
        while True:
            a, b = (Address(self.map_index(side, access.address.index)) for side, access in enumerate((first, second)))
            if sizes.is_statically_equal(a.index, b.index):
                return True
            orders = (get_memory_order(Load(first.buffer.dtype, first.buffer, address)) for address in (a, b))
            for x, y in zip(*orders, strict=False):
                strides = a.affine.strides[x], b.affine.strides[y]
                is_reversed = not sizes.is_statically_equal(*strides)
                if is_reversed and not sizes.is_statically_equal(strides[0], -strides[1]):
                    return False
                if x is not y:
                    if not self.unify_axes(x, y, is_reversed):
                        return False
                    break
            else:
                return False

    def match_remaining_axes(self, axis_orders: tuple[tuple[Axis, ...], ...], excluded_axes: frozenset[Axis]) -> None:
        """Unify the axes that no access has matched. Any pairing is correct, since no value is forwarded along them."""
        while True:
            unmatched = []
            for side, axis_order in enumerate(axis_orders):
                exprs = [self.axis_mappings[side][axis] for axis in reversed(axis_order) if axis not in excluded_axes]
                order = (a for expr in exprs for a in reversed(get_mapped_axes(expr)))
                unmatched.append([axis for axis in order if axis not in self.get_common_axes(1 - side)])
            pairs = sorted(itertools.product(*unmatched), key=lambda pair: pair[0].size != pair[1].size)
            counts = [sympy.prod(axis.size for axis in side) for side in unmatched]
            if not pairs or not sizes.is_statically_equal(*counts) or not self.unify_axes(pairs[0][0], pairs[0][1]):
                return


def _find_shared_loads(first: Kernel, second: Kernel) -> Iterator[tuple[Load, Load]]:
    operands = {*first.dot_operands, *second.dot_operands}
    for a, b in itertools.product(sorted(first.loads, key=get_access_bytes, reverse=True), second.loads):
        if a.buffer == b.buffer and (a in operands) == (b in operands):
            yield a, b


def _align_axes(
    first: Kernel, second: Kernel, store_load_pairs: list[tuple[Store, Load]], as_operand: bool
) -> tuple[Kernel, Kernel]:
    kernels = (first, second)
    irreversible = [
        set(kernel.axes if kernel.dots else axes.get_scan_axes(kernel) | get_sorted_axes(kernel)) for kernel in kernels
    ]
    contracted_axes = axes.get_contracted_axes(first) | axes.get_contracted_axes(second)
    unsplittable = {axis for kernel in kernels for axis in axes.get_scan_axes(kernel) | axes.get_grouped_axes(kernel)}
    unsplittable |= get_sorted_axes(first) | get_sorted_axes(second)
    is_prologue = as_operand and not first.dots
    alignment = _Alignment(
        ({axis: axis for axis in first.axes}, {axis: axis for axis in second.axes}),
        (irreversible[0], irreversible[1]),
        unsplittable if is_prologue else unsplittable | contracted_axes,
    )
    for store, load in store_load_pairs:
        if not alignment.match_accesses(store, load):
            message = f"no mapping of axes matches the store and the load of {load.buffer.name}"
            raise FusionError(ReasonCode.INCOMPATIBLE_ACCESS, message)
    is_chain = as_operand and first.dots  # its two dots may read one buffer along axes of different loops
    for a, b in () if is_chain else _find_shared_loads(first, second):
        if alignment.get_common_axes(0) == alignment.get_common_axes(1):
            break
        if (candidate := alignment.copy()).match_accesses(a, b):
            alignment = candidate
    for x, y in list_row_axis_pairs(first, second):
        if isinstance(x := alignment.map_index(0, x), Axis) and isinstance(y := alignment.map_index(1, y), Axis):
            alignment.unify_axes(x, y)
    if alignment.get_common_axes(0) != alignment.get_common_axes(1):
        alignment.match_remaining_axes(tuple(analyze(kernel).axis_order for kernel in kernels), contracted_axes)
    first, second = (
        axes.substitute(kernel, {axis: expr for axis, expr in mapping.items() if expr is not axis})
        for kernel, mapping in zip(kernels, alignment.axis_mappings, strict=True)
    )
    return first, second


def _print_buffers(pairs: list[tuple[Store, Load]]) -> str:
    return ", ".join(dict.fromkeys(store.buffer.name for store, _ in pairs))


def _is_dense_store(store: Store) -> bool:
    """Return whether `store` unconditionally overwrites one element of a strided view at each point."""
    return store.mask is None and not store.atomic and store.address.is_strided and store.address.axes == store.axes


def _check_inplace_updates(kernel: Kernel) -> None:
    """Raise `FusionError` unless each element that is updated in place is read once, by the lane that writes it."""
    analysis = analyze(kernel)
    operands = kernel.dot_operands
    for store in kernel.stores:
        other_accesses = [access for access in kernel.accesses if access.buffer == store.buffer and access is not store]
        if not other_accesses:
            continue
        is_same_element = all(access.address == store.address and access not in operands for access in other_accesses)
        is_single_pass = not analysis.cross_row_axes and all(s.axes == store.axes for s in kernel.stores)
        is_elementwise = _is_dense_store(store) and store.axes == frozenset(analysis.parallel_axes)
        if not (is_same_element and is_single_pass and is_elementwise):
            message = f"{store.buffer.name} is updated in place, and another lane reads it"
            raise FusionError(ReasonCode.INPLACE_HAZARD, message)


def _forward_stores(kernel: Kernel, forwarded: dict[Load, Value], rounded_buffers: Container[str]) -> Kernel:
    """Replace the loads in `forwarded`. A half value stays in fp32, unless its buffer is in `rounded_buffers`."""
    replace: dict[Value, Value] = {load: ops.cast(value, load.dtype) for load, value in forwarded.items()}
    replace |= {ops.widen(load): value for load, value in forwarded.items() if load.buffer.name not in rounded_buffers}
    return kernel.transform(ops.fold_constants, replace=replace) if replace else kernel


def merge_kernels(
    first: Kernel, second: Kernel, as_operand: bool = False, rounded_buffers: Container[str] = ()
) -> Kernel:
    """Return a kernel that is equivalent to `first` followed by `second`, or raise `FusionError`.

    With `as_operand`, the result of `first` is an operand of a dot. It is not stored, unless `first` has a dot too.
    `rounded_buffers` names the buffers whose loads must return the stored value, not the computed fp32 value.
    """
    second = load_whole_rows(first, second) if is_sort_kernel(first) else second
    stores = {store.buffer: store for store in first.stores}
    store_load_pairs = [(stores[load.buffer], load) for load in second.loads if load.buffer in stores]
    operands = second.dot_operands
    if any((load in operands) != as_operand for _, load in store_load_pairs):
        message = f"the matmul operand {_print_buffers(store_load_pairs)} must be complete before the matmul starts"
        raise FusionError(ReasonCode.MATMUL_OPERAND, message)
    if not all(_is_dense_store(store) for store, _ in store_load_pairs):
        message = f"the scatter into {_print_buffers(store_load_pairs)} must be complete before the buffer is read"
        raise FusionError(ReasonCode.SCATTER_DEPENDENCY, message)
    first, second = _align_axes(first, second, store_load_pairs, as_operand)

    stores = {store.buffer: store for store in first.stores}
    # A masked load is always followed by a `where`, so its mask is not needed here.
    forwarded = {v: stores[v.buffer].value for v in second.loads if v.buffer in stores}
    second = _forward_stores(second, forwarded, rounded_buffers)
    overwritten = {(store.buffer, store.address) for store in second.stores if _is_dense_store(store)}
    live_stores = [s for s in first.stores if not (_is_dense_store(s) and (s.buffer, s.address) in overwritten)]
    kernel = Kernel(second.stores if as_operand and not first.dots else (*live_stores, *second.stores))

    if len(kernel.dots) > 2:
        raise FusionError(ReasonCode.KERNEL_TOO_LARGE, f"matmul_count={len(kernel.dots)} exceeds 2")
    is_valid = is_valid_sort_kernel(kernel) if is_sort_kernel(kernel) else analyze(kernel).is_single_kernel
    if not is_valid or (as_operand and first.dots and not find_chain(kernel)):
        shapes = " and ".join(str([axis.size for axis in analyze(x).axis_order]) for x in (first, second))
        raise FusionError(ReasonCode.INCOMPATIBLE_AXES, f"incompatible iteration spaces or reductions: {shapes}")
    _check_inplace_updates(kernel)
    return axes.canonicalize_axes(kernel)
