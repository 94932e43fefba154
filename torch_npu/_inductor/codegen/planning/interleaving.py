"""Finds accesses to the even and the odd elements of a row, which one contiguous copy can serve."""

import dataclasses

import sympy

from ...target.chips import Chip
from ..ir import ops
from ..ir.analysis import analyze, get_memory_order, has_padded_elements, may_stay_padded
from ..ir.nodes import Address, Axis, AxisOp, Index, Kernel, Load, Store, Value, walk
from ..passes.masks import parse_range


def _has_stride_two(access: Load | Store, axis: Axis) -> bool:
    is_innermost = access.address.affine.strides.get(axis) == 2 and get_memory_order(access)[0] is axis
    return is_innermost and access.address.is_strided


def _get_conditions(access: Load | Store) -> set[Value]:
    return set(ops.get_conjuncts(access.mask or ops.TRUE))


def _match_pairs[Access: (Load, Store)](accesses: tuple[Access, ...], axis: Axis) -> dict[Access, Access]:
    """Map each even access to the odd access that follows it in memory."""

    def is_plain(access: Access) -> bool:
        return not (access.mask and axis in access.mask.axes) and not getattr(access, "atomic", False)

    unmatched = {(x.buffer, x.address.index, x.mask): x for x in accesses if _has_stride_two(x, axis) and is_plain(x)}
    pairs = {}
    for buffer, index, mask in sorted(unmatched, key=lambda key: key[1].as_coeff_Add()[0]):
        if (buffer, index, mask) in unmatched and (buffer, index + 1, mask) in unmatched:
            pairs[unmatched.pop((buffer, index, mask))] = unmatched.pop((buffer, index + 1, mask))
    return pairs


def _is_range_of(condition: Value, axis: Axis) -> bool:
    bound = parse_range(condition)
    return bound is not None and bound.axis is axis and not bound.limit.axes


def _pair_window_edges(loads: tuple[Load, ...], pairs: dict[Load, Load], axis: Axis) -> dict[Load, Load]:
    """Pair the other loads of a window of stride 2, which padding may mask along `axis`, with an unused neighbor.

    The neighbor is inside the tensor, because another load reads it under no further condition.
    """
    strided = [load for load in loads if _has_stride_two(load, axis)]
    paired, edges = {*pairs, *pairs.values()}, dict[Load, Load]()
    for load in strided:
        conditions = _get_conditions(load)
        if load in paired or not all(_is_range_of(x, axis) for x in conditions if axis in x.axes):
            continue
        for other in (x for x in strided if x.buffer == load.buffer and _get_conditions(x) <= conditions):
            distance = other.address.index - load.address.index
            neighbor = Load(load.dtype, load.buffer, other.address, load.mask)
            if distance in (1, -1) and neighbor not in paired:
                edges |= {load: neighbor} if distance == 1 else {neighbor: load}
                paired |= {load, neighbor}
                break
    return edges


@dataclasses.dataclass(frozen=True)
class InterleavedAccesses:
    """`loads` and `stores` map each even access along `axis` to its odd one. `combined_axis` covers both."""

    axis: Axis
    combined_axis: Axis
    loads: dict[Load, Load]
    stores: dict[Store, Store]

    def __contains__(self, access: Load | Store) -> bool:
        return any(access in side for pairs in (self.loads, self.stores) for side in (pairs, pairs.values()))

    def _scale_condition(self, condition: Value) -> Value:
        if self.axis not in condition.axes or not (bound := parse_range(condition)):
            return condition
        limit = ops.mul(bound.limit, 2)
        return ops.op(bound.comparison, Index(limit.dtype, self.combined_axis), limit)

    def combine[Access: (Load, Store)](self, even: Access) -> Access:
        """Return the contiguous access to the elements of `even` and of its odd access."""
        address = Address(sympy.expand(even.address.index - 2 * self.axis + self.combined_axis))
        if isinstance(even, Load):
            mask = even.mask
            if mask and self.axis in mask.axes:
                mask = ops.all_of(map(self._scale_condition, ops.get_conjuncts(mask)))
            return Load(even.dtype, even.buffer, address, mask)
        return dataclasses.replace(even, address=address, axes=even.axes - {self.axis} | {self.combined_axis})


def find_interleaved_accesses(kernel: Kernel, axis_order: tuple[Axis, ...], chip: Chip) -> InterleavedAccesses | None:
    analysis = analyze(kernel)
    if not axis_order or kernel.dots or analysis.scan_axes or (analysis.axis_ops and not chip.is_ascend):
        return None
    axis = axis_order[-1]
    loads = _match_pairs(kernel.loads, axis)
    if not chip.supports_interleaving:
        loads |= _pair_window_edges(kernel.loads, loads, axis)
    unpaired = set(kernel.accesses).difference(loads, loads.values())
    if any(has_padded_elements(access, axis, chip) for access in unpaired):
        return None

    def get_reductions(store: Store) -> set[Value]:
        return {value for value in walk(store.inputs) if isinstance(value, AxisOp)}

    # Two stores are in the same loop if they depend on the same reductions.
    stores = {a: b for a, b in _match_pairs(kernel.stores, axis).items() if get_reductions(a) == get_reductions(b)}
    unpaired_loads = (load for load in kernel.loads if load not in (*loads, *loads.values()))
    if stores and any(may_stay_padded(load, axis, chip) for load in unpaired_loads):
        return None
    return InterleavedAccesses(axis, Axis(2 * axis.size), loads, stores) if loads or stores else None
