"""Splits a reduction or a scan among programs, as a sequence of kernels.

Each split stores its partial state, and the next kernel combines the splits in a fixed order. So the result is
deterministic, and no program waits for another.
"""

import dataclasses
from collections.abc import Mapping

import sympy
import torch
from torch.utils._sympy.functions import Max

from ..ir import axes, ops, sizes
from ..ir.analysis import find_dependents
from ..ir.indexing import build_contiguous_index
from ..ir.members import get_member_values
from ..ir.nodes import Address, Axis, AxisOp, Dot, Kernel, Load, Reduce, Scan, Store, Value
from ..ir.reductions import MONOIDS, get_simple_kind
from ..launch import LaunchSequence
from .plan import Plan, Split


def _create_split_axis(axis: Axis, split: Split) -> Axis:
    if get_member_values(axis.size):  # a shorter member of a combo kernel has fewer splits, not smaller ones
        size = sympy.Integer(sizes.get_hint(split.size))
        return Axis(axis.size, Axis(sizes.ceil_div(Max(axis.size, 1), size)), size)
    return Axis(axis.size, Axis(split.count), split.size)


class _Splitter:
    def __init__(self, kernel: Kernel, plan: Plan, splits: Mapping[Axis, Split], sequence: LaunchSequence) -> None:
        replacements = {axis: _create_split_axis(axis, split) for axis, split in splits.items()}
        self.kernel, self.sequence = axes.substitute(kernel, replacements), sequence
        self.split_axes = frozenset(replacements.values())
        # For each split index, an axis of the same size that the combining kernel reduces over.
        self.combine_axes = {
            axis.split_index: Axis(axis.split_index.size) for axis in replacements.values() if axis.split_index
        }
        # Each program's partial results are contiguous.
        order = sorted(plan.axis_order, key=lambda axis: (axis not in splits and plan.tiles[axis] > 1, axis in splits))
        self.scratch_order = [replacements[axis].split_index if axis in splits else axis for axis in order]

    def _store_partial(self, partial: Value, stores: list[Store]) -> Value:
        """Append a store of one split's result to `stores`, and return a load of every split's."""
        if not partial.axes:
            return partial
        index, length = build_contiguous_index([axis for axis in self.scratch_order if axis in partial.axes])
        buffer = self.sequence.add_scratch(partial.dtype, length)
        stores.append(Store(buffer, Address(index), partial, partial.axes))
        return Load(partial.dtype, buffer, Address(index.xreplace(self.combine_axes)))

    def _combine_preceding(self, scan: Scan, totals: tuple[Value, ...]) -> tuple[Value, ...]:
        """Return the combination of the `totals` of the splits before the current one."""
        ((split_index, combine_axis),) = self.combine_axes.items()
        current, other = ops.index(split_index, torch.int32), ops.index(combine_axis, torch.int32)
        over = frozenset([combine_axis])
        if kind := get_simple_kind(scan.combine):
            preceding = ops.where(ops.lt(other, current), totals[0], MONOIDS[kind].identity(totals)[0])
            return (Reduce(preceding.dtype, kind, (preceding,), over),)
        prefixes = Scan(totals[0].dtype, scan.combine, totals, (combine_axis,)).items()
        selected = [ops.where(ops.eq(ops.add(other, 1), current), prefix, 0) for prefix in prefixes]
        return tuple(Reduce(item.dtype, "sum", (item,), over) for item in selected)

    def _combine_splits(self, op: AxisOp, stores: list[Store]) -> dict[Value, Value]:
        """Return the replacements for the items of `op` in the next kernel."""
        over = frozenset(self.combine_axes.values())
        if isinstance(op, Dot):
            return {op: Reduce(op.dtype, "sum", (self._store_partial(op, stores),), over)}
        if isinstance(op, Reduce):
            partials = tuple(self._store_partial(item, stores) for item in op.items())
            return dict(zip(op.items(), Reduce(op.dtype, op.kind, partials, over).items(), strict=True))
        assert isinstance(op, Scan)
        kind = get_simple_kind(op.combine)
        totals = Reduce(op.dtype, kind, op.args, op.over) if kind else dataclasses.replace(op, is_total=True)
        prefix = self._combine_preceding(op, tuple(self._store_partial(item, stores) for item in totals.items()))
        return dict(zip(op.items(), dataclasses.replace(op, prefix=prefix).items(), strict=True))

    def _find_uncombined_ops(self) -> list[AxisOp]:
        split_ops = (
            value for value in self.kernel.values if isinstance(value, AxisOp) and value.over & self.split_axes
        )
        return [op for op in split_ops if not (isinstance(op, Scan) and op.prefix)]

    def _restrict_to_first_split(self, store: Store) -> Store:
        if store.axes & self.split_axes:
            return store
        is_first = [ops.eq(ops.index(split_index, torch.int32), 0) for split_index in self.combine_axes]
        mask = ops.all_of([store.mask or ops.TRUE, *is_first])
        return dataclasses.replace(store, mask=mask, axes=store.axes.union(self.combine_axes))

    def build_stages(self) -> list[Kernel]:
        stages = []
        while uncombined := self._find_uncombined_ops():
            dependents = find_dependents(self.kernel, uncombined)
            stores = [s for s in self.kernel.stores if s.axes & self.split_axes and dependents.isdisjoint(s.inputs)]
            remaining = Kernel(tuple(store for store in self.kernel.stores if store not in stores))
            replacements: dict[Value, Value] = {}
            for op in uncombined:
                if op not in replacements and dependents.isdisjoint(op.inputs):
                    replacements |= self._combine_splits(op, stores)
            stages.append(Kernel(tuple(stores)))
            self.kernel = remaining.transform(replace=replacements)
        if any(store.axes & self.split_axes for store in self.kernel.stores):
            self.kernel = Kernel(tuple(map(self._restrict_to_first_split, self.kernel.stores)))
        return [*stages, self.kernel]


def split_kernel(kernel: Kernel, plan: Plan, splits: Mapping[Axis, Split], sequence: LaunchSequence) -> list[Kernel]:
    """Return the kernels that compute `kernel` with `splits`. Their scratch buffers are added to `sequence`."""
    return _Splitter(kernel, plan, splits, sequence).build_stages()
