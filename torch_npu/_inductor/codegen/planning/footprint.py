"""Estimates of the on-chip memory that a tile needs: registers on a GPU, UB on Ascend."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import torch

from ...target.chips import AscendChip
from ..ir import ops
from ..ir.analysis import analyze, count_evaluations, get_memory_order, get_reversed_axis, is_rounded, list_passes
from ..ir.nodes import NO_AXES, Axes, Axis, AxisOp, Const, Kernel, Load, Op, Reduce, Scan, Store, Value, walk
from ..ir.reductions import get_simple_kind
from .interleaving import find_interleaved_accesses

UB_ROW_ALIGNMENT = 32  # bytes

# The fp32 scratch tiles of the Ascend compiler's routines, measured with the offline compiler.
_SCRATCH_TILE_COUNTS = {
    **dict.fromkeys(("div", "div_rn", "log2", "rsqrt"), 1),
    **dict.fromkeys(("xor", "lt", "le", "gt", "ge"), 2),
    "erf": 3,
    **dict.fromkeys(("sin", "cos", "pow", "truncdiv"), 6),
}
_REDUCTION_SCRATCH_BYTES = {"prod": 44, "xor": 44, "argmax": 18, "argmin": 18, "softmax": 6, "welford": 10}


class Footprint:
    """The peak size of the live values. `element_bytes` has it per tile element, for each set of axes."""

    def __init__(self, kernel: Kernel, axis_order: tuple[Axis, ...]) -> None:
        self.kernel, self.axis_order = kernel, axis_order
        self.min_itemsize = min(access.buffer.dtype.itemsize for access in kernel.accesses)

    @cached_property
    def element_bytes(self) -> Counter[Axes]:
        return self._compute_peak_bytes(self.kernel.values, lambda value: value.dtype.itemsize)

    def _get_scratch_bytes(self, value: Value) -> int:
        """Return the bytes per element that `value` needs only while it is computed."""
        return 0

    def _get_accumulated_bytes(self, value: Value) -> int:
        """Return the bytes per element of the operand that is live beside a reduction's accumulator."""
        return 0

    def _is_hoisted(self, operand: Value, user: Value) -> bool:
        """Return whether `operand` stays live after its last use, for the next iteration of a loop."""
        return False

    def _pad_row(self, length: int) -> int:
        return length

    def _compute_peak_bytes(
        self,
        values: Sequence[Value],
        get_bytes: Callable[[Value], int],
        accumulates_per_lane: bool = True,
        cross_row_axes: Axes = NO_AXES,
    ) -> Counter[Axes]:
        """A result reuses the memory of an operand whose last use it is."""
        kernel = self.kernel
        use_counts = Counter(operand for value in values for operand in set(value.inputs))
        dot_operands = set(walk(operand for dot in kernel.dots for operand in dot.inputs))
        allocated = {value for value in values if not isinstance(value, Const) and get_bytes(value)} - dot_operands
        live: Counter[Axes] = Counter()
        peak: Counter[Axes] = Counter()
        accumulators: Counter[Axes] = Counter()
        for value in values:
            axes = value.axes | value.over if isinstance(value, Reduce) else value.axes
            operand_bytes = live[axes]
            for operand in allocated.intersection(value.inputs):
                use_counts[operand] -= not self._is_hoisted(operand, value)
                live[operand.axes] -= get_bytes(operand) * (use_counts[operand] == 0)
            if value in allocated:
                is_per_column = isinstance(value, Reduce) and value.over <= cross_row_axes and value.axes
                if axes == value.axes or (accumulates_per_lane and not is_per_column):
                    live[axes] += get_bytes(value) if axes == value.axes else value.dtype.itemsize  # an accumulator
                    operand_bytes = live[axes] + (axes != value.axes) * self._get_accumulated_bytes(value)
                peak[axes] = max(peak[axes], operand_bytes + self._get_scratch_bytes(value))
                if axes != value.axes:
                    live[value.axes] += get_bytes(value)
                    if is_per_column:  # its accumulator is live during the whole loop
                        accumulators[value.axes] += get_bytes(value)
                        live[value.axes] -= get_bytes(value)
        return peak + accumulators

    def _sum_bytes(self, element_bytes: Mapping[Axes, int], tiles: Mapping[Axis, int]) -> int:
        total = 0
        for axes, size in element_bytes.items():
            shape = [tiles[axis] for axis in self.axis_order if axis in axes and tiles[axis] > 1]
            total += size * math.prod([*shape[:-1], *map(self._pad_row, shape[-1:])])
        return total

    def estimate_bytes(self, tiles: Mapping[Axis, int]) -> int:
        return self._sum_bytes(self.element_bytes, tiles)


class UbLayout(NamedTuple):
    """The choices of a plan that change how many buffers the compiler allocates."""

    # Without double buffers, each load has one buffer, which is copied or converted before the next prefetch.
    has_double_buffers: bool = True
    accumulates_per_lane: bool = True
    has_looped_row: bool = False  # each pass over it has its own double buffers
    body_count: int = 1  # so has each copy of a loop's body


class UbFootprint(Footprint):
    """Adds the buffers of copies, the scratch of the compiler's routines, and the padding of rows."""

    def __init__(self, kernel: Kernel, axis_order: tuple[Axis, ...], chip: AscendChip) -> None:
        super().__init__(kernel, axis_order)
        self.chip = chip
        self.interleaved = find_interleaved_accesses(kernel, axis_order, chip) or ()
        self.copies = [access for access in kernel.accesses if access not in kernel.dot_operands]
        self.strided_axes = {
            get_memory_order(access)[0]
            for access in self.copies
            if self._is_strided(access) and access.address.is_strided
        }
        self.stored_values = {store.value for store in kernel.stores if is_rounded(store)}
        self.layouts: dict[UbLayout, list[dict[Axes, int]]] = {}

    def _get_last_axis(self, axes: Collection[Axis]) -> Axis | None:
        return next((axis for axis in reversed(self.axis_order) if axis in axes), None)

    def _is_strided(self, access: Load | Store) -> bool:
        order = get_memory_order(access)
        if self._is_reversed(access):
            return False
        return bool(order) and access.address.affine.strides[order[0]] != 1 and access not in self.interleaved

    def _is_reversed(self, access: Load | Store) -> bool:
        return get_reversed_axis(access, self.chip) is not None

    def is_transposed(self, access: Load | Store) -> bool:
        """Return whether the contiguous axis of `access` is not the last dimension of its tile."""
        order = get_memory_order(access)
        return bool(order) and order[0] is not self._get_last_axis(order)

    def _get_copy_bytes(self, access: Load | Store, layout: UbLayout) -> int:
        is_strided, itemsize = self._is_strided(access), access.buffer.dtype.itemsize
        buffer_count = 1
        if isinstance(access, Store):
            needs_tile = is_strided or access.value.axes != access.axes  # a broadcast value has no tile of its own
            buffer_count = (
                2 * min(layout.body_count, 2) if layout.has_double_buffers else 2 * is_rounded(access) or needs_tile
            )
        elif layout.has_double_buffers:
            buffer_count = (
                2 * layout.body_count * (count_evaluations(self.kernel)[access] if layout.has_looped_row else 1)
            )
        if self._is_reversed(access):  # the result, the indices and their byte offsets
            return (buffer_count + 1) * itemsize + 12
        is_rearranged = is_strided or self.is_transposed(access) or access in self.interleaved
        return max(
            (buffer_count + 2 * is_rearranged) * itemsize, buffer_count * is_strided * self.chip.strided_element_bytes
        )

    def _get_value_bytes(self, value: Value, layout: UbLayout) -> int:
        if value in self.stored_values and not layout.has_double_buffers:
            return 0
        if isinstance(value, Load) and (layout.has_double_buffers or value.dtype != torch.float32):
            return 0  # it lives in its copy's buffer
        # The compiler keeps the padding of a strided copy in the values that it computes from it.
        is_padded = self._get_last_axis(value.axes) in self.strided_axes
        return max(value.dtype.itemsize, self.chip.strided_element_bytes * is_padded)

    def _get_accumulated_bytes(self, value: Value) -> int:
        return value.dtype.itemsize - 2  # the scratch of the final reduction can replace it

    def _is_hoisted(self, operand: Value, user: Value) -> bool:
        return not isinstance(user, AxisOp) and operand.axes < user.axes

    def _get_scratch_bytes(self, value: Value) -> int:
        if isinstance(value, Scan):
            is_simple = get_simple_kind(value.combine) in ("sum", "prod")
            if value.along[-1] is not self._get_last_axis(value.axes | value.over):
                return 4 * len(value.args)
            return 8 if is_simple else 20 * len(value.args)
        if isinstance(value, Reduce):
            return _REDUCTION_SCRATCH_BYTES.get(value.kind, 2)
        if ops.is_op(value, "cast") and not isinstance(source := value.inputs[0], Load):
            return 4 * (source.dtype.itemsize < value.dtype.itemsize)  # it cannot overwrite its source
        if not isinstance(value, Op) or (value.name in ops.COMPARISONS and value.args[0].dtype.is_floating_point):
            return 0
        # Arithmetic reads a broadcast operand in place. Other instructions need a whole tile of it.
        operands = value.args[1:] if value.name == "where" else [arg for arg in value.args if arg.axes]
        is_arithmetic = value.name in ("add", "sub", "mul", "div") and value.dtype == torch.float32
        broadcast_count = 0 if is_arithmetic else sum(operand.axes != value.axes for operand in operands)
        return 4 * (_SCRATCH_TILE_COUNTS.get(value.name, 0) + broadcast_count)

    def _pad_row(self, length: int) -> int:
        lane_count = UB_ROW_ALIGNMENT // self.min_itemsize
        return -(-length // lane_count) * lane_count

    def _group_by_loop(self, element_bytes: Counter[Axes]) -> list[dict[Axes, int]]:
        """Separate the tiles of the main loop from those of a loop before it, such as one that combines splits."""
        analysis = analyze(self.kernel)
        main_axes = analysis.serial_axes & analysis.largest_axes
        other_axes = analysis.serial_axes - main_axes
        if not other_axes or self.kernel.dots:
            return [element_bytes]
        groups: list[dict[Axes, int]] = [{}, {}, {}]
        for axes, size in element_bytes.items():
            groups[1 if axes & other_axes else 2 if axes & main_axes else 0][axes] = size
        return groups

    def estimate_bytes(self, tiles: Mapping[Axis, int], layout: UbLayout = UbLayout()) -> int:  # noqa: B008
        if layout not in self.layouts:
            kernel, element_bytes = self.kernel, Counter[Axes]()
            get_bytes, cross_row_axes = partial(self._get_value_bytes, layout=layout), analyze(kernel).cross_row_axes
            for values in list_passes(kernel) if layout.has_looped_row else [kernel.values]:
                element_bytes |= self._compute_peak_bytes(
                    values, get_bytes, layout.accumulates_per_lane, cross_row_axes
                )
            for access in self.copies:
                element_bytes[access.axes] += self._get_copy_bytes(access, layout)
            for scan in {op.items()[0] for op in analyze(kernel).axis_ops if isinstance(op, Scan)}:
                element_bytes[scan.axes - scan.over] += 8 * len(scan.args)  # the carry, and its initial value
            if layout.accumulates_per_lane and not layout.has_double_buffers:
                element_bytes[analyze(kernel).largest_axes] += 2
            # A constant that a comparison, a selection or a division reads is a tile for the whole kernel.
            readers = (x for x in kernel.values if ops.is_op(x, "where", "div", *ops.COMPARISONS))
            for axes, _ in {(x.axes, arg) for x in readers for arg in x.inputs if isinstance(arg, Const)}:
                element_bytes[axes] += 2
            if layout.body_count > 1:  # the masks of a partial tile take a tile of constants and a copy
                element_bytes[analyze(self.kernel).iteration_axes] += 8
            self.layouts[layout] = self._group_by_loop(element_bytes)
        groups = self.layouts[layout]
        if len(groups) == 1:
            return self._sum_bytes(groups[0], tiles)
        shared_bytes, *loop_bytes = (self._sum_bytes(group, tiles) for group in groups)
        return shared_bytes + max(loop_bytes)
