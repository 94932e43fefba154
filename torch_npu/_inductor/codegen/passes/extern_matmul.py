"""Replaces the dots of a fused kernel by calls of the device's matmul library."""

import itertools
from collections.abc import Callable, Sequence

import sympy
import torch

from ...target.chips import Chip
from ..ir import ops, sizes
from ..ir.analysis import analyze, find_dependents, get_access_bytes, get_memory_order, has_library_call, is_tensor_view
from ..ir.indexing import build_contiguous_index
from ..ir.nodes import Address, Axis, Buffer, Const, Dot, Index, Kernel, Load, ScaledDot, Store, Value, walk
from ..launch import Argument, ExternLaunch, LaunchSequence, Scalar, TensorView
from .unroll_concat import unroll_axis

MAX_FIELD_COUNT = 8
MIN_REORDERING_RATIO = 4  # between the sizes of two operands

type AxisGroup = tuple[Axis, ...]  # axes that form one dimension of a tensor, outermost first
type Step = Kernel | ExternLaunch


def _get_stride(address: Address, axis: Axis) -> sympy.Expr:
    return address.affine.strides.get(axis, sympy.S.Zero)


def _can_merge(outer: Axis, inner: Axis, address: Address) -> bool:
    return sizes.is_statically_equal(_get_stride(address, outer), _get_stride(address, inner) * inner.size)


def _is_one_dimension(group: AxisGroup, address: Address) -> bool:
    return all(_can_merge(*pair, address) for pair in itertools.pairwise(group))


def group_axes(order: Sequence[Axis], addresses: Sequence[Address]) -> list[AxisGroup]:
    """Merge the axes that fusion has split, wherever all of `addresses` allow it."""
    groups: list[AxisGroup] = [(axis,) for axis in order]
    while True:
        pairs = itertools.permutations(groups, 2)
        pair = next((p for p in pairs if all(_can_merge(p[0][-1], p[1][0], address) for address in addresses)), None)
        if pair is None:
            return groups
        groups = [pair[0] + pair[1] if group is pair[1] else group for group in groups if group is not pair[0]]


def create_view(buffer: Buffer, address: Address, dimensions: Sequence[AxisGroup]) -> TensorView:
    shape = tuple(sympy.prod((axis.size for axis in group), sympy.S.One) for group in dimensions)
    strides = [_get_stride(address, group[-1]) if group else None for group in dimensions]
    # A dimension of length 1 takes the stride that a contiguous tensor would have.
    for i in reversed(range(len(strides))):
        if strides[i] is None:
            strides[i] = sympy.S.One if i + 1 == len(strides) else strides[i + 1] * shape[i + 1]
    return TensorView(buffer, shape, tuple(strides), address.affine.offset)


def get_matmul_dimensions(
    dot: Dot, lhs: Load, rhs: Load, order: Sequence[Axis]
) -> tuple[list[AxisGroup], AxisGroup, AxisGroup]:
    """Return the batch dimensions, the rows and the columns of `dot`."""
    groups = group_axes([axis for axis in order if axis in dot.axes], (lhs.address, rhs.address))
    rows = next((group for group in reversed(groups) if group[0] not in rhs.axes), ())
    columns = next((group for group in reversed(groups) if group[0] not in lhs.axes), ())
    return [group for group in groups if group not in (rows, columns)], rows, columns


def find_scaled_dot(dot: Dot, kernel: Kernel) -> ScaledDot | None:
    return next((value for value in kernel.values if isinstance(value, ScaledDot) and value.dot is dot), None)


def _is_accumulation(store: Store, value: Value, kernel: Kernel) -> bool:
    """Return whether `kernel` reads the buffer of `store` only as the bias of `value`, at the stored address."""
    bias = ops.cast(value.bias, store.buffer.dtype) if isinstance(value, ScaledDot) else None
    loads = [load for load in kernel.loads if load.buffer == store.buffer]
    return len(kernel.stores) == 1 and not store.atomic and loads == [bias] and loads[0].address == store.address


def _find_direct_store(value: Value, dtype: torch.dtype, kernel: Kernel) -> Store | None:
    """Return the store that writes `value` unchanged, if there is one."""
    for store in kernel.stores:
        is_plain = not store.mask and store.address.is_strided
        is_plain &= store.buffer not in kernel.mutated_buffers or _is_accumulation(store, value, kernel)
        is_same = store.buffer.dtype == dtype and ops.cast(store.value, dtype) is ops.cast(value, dtype)
        if is_plain and is_same and store.axes == value.axes:
            return store
    return None


def _find_reusable_store(kernel: Kernel, dtype: torch.dtype, index: sympy.Expr) -> Store | None:
    """Return the only store of a pointwise epilogue, if its buffer can hold the product until it is overwritten."""
    store, *others = kernel.stores
    is_pointwise = not (others or store.mask or kernel.mutated_buffers or analyze(kernel).axis_ops)
    return store if is_pointwise and store.buffer.dtype == dtype and store.address == Address(index) else None


def _find_cuts(dot: Dot, kernel: Kernel) -> list[Value]:
    """Return the pointwise values through which the stores get all that they need of `dot`, the best to store first."""
    reduced = find_dependents(kernel, analyze(kernel).axis_ops)
    candidates = find_dependents(kernel, [dot]) - reduced - {dot}
    stored = [value for store in kernel.stores for value in store.inputs]

    def is_cut(value: Value) -> bool:
        dots = {x for x in walk([value]) if isinstance(x, Dot)}
        return value.dtype != torch.bool and dots.isdisjoint(walk(stored, stop=lambda x: x is value))

    cuts = [x for x in reversed(kernel.values) if x in candidates and x.axes == dot.axes and is_cut(x)]
    return sorted(cuts, key=lambda x: x.dtype.itemsize / sum(isinstance(other, Dot) for other in walk([x])))


def _to_argument(scale: Value) -> Argument:
    if isinstance(scale, Const):
        return float(scale.value)
    (size,) = (value for value in walk([scale]) if isinstance(value, Index))
    return Scalar(size.expr)


class _Extractor:
    def __init__(self, sequence: LaunchSequence, chip: Chip, supports_template: Callable[[Kernel], bool]) -> None:
        self.sequence, self.chip, self.supports_template = sequence, chip, supports_template
        self.steps: list[Step] = []
        self.field_axes: set[Axis] = set()  # each selects among the fields of a packed element

    def _store_contiguously(self, value: Value, order: Sequence[Axis]) -> Load:
        index, length = build_contiguous_index(order)
        buffer = self.sequence.add_scratch(value.dtype, length)
        kernel = Kernel((Store(buffer, Address(index), value, frozenset(order)),))
        field_axis = next((axis for axis in order if axis in self.field_axes), None)
        self.steps.append(kernel if field_axis is None else unroll_axis(kernel, field_axis, 1))
        return Load(value.dtype, buffer, Address(index))

    def _realize(self, operand: Value, order: Sequence[Axis], contracted: AxisGroup = ()) -> Load:
        """Return a load of `operand` that a view describes, with `contracted` as one dimension.

        A copy keeps the memory order of its largest source.
        """
        if isinstance(operand, Load) and is_tensor_view(operand) and _is_one_dimension(contracted, operand.address):
            return operand
        source = max(Kernel.get_loads([operand]), key=get_access_bytes, default=None)
        inner_axes = get_memory_order(source)[::-1] if source else []
        order = [*(axis for axis in order if axis in operand.axes and axis not in inner_axes), *inner_axes]
        if len(contracted) > 1:
            position = max((i for i, axis in enumerate(order) if axis in contracted), default=0)
            before, after = ([x for x in axes if x not in contracted] for axes in (order[:position], order[position:]))
            order = [*before, *contracted, *after]
        return self._store_contiguously(operand, order)

    def _order_contraction(self, dot: Dot) -> AxisGroup:
        """Without an instruction that interleaves, the fields of a packed weight are unpacked into separate ranges.

        The other operand is then copied in that order, so this requires it to be the smaller one.
        """
        smaller, larger = sorted(dot.inputs, key=lambda operand: sizes.count_elements(operand.axes))
        packed = max(Kernel.get_loads([larger]), key=get_access_bytes, default=None)
        if self.chip.supports_interleaving or packed is None or len(dot.along) == 1:
            return dot.along
        if sizes.count_elements(smaller.axes) * MIN_REORDERING_RATIO > sizes.count_elements(larger.axes):
            return dot.along
        field_axes = [x for x in dot.along if x not in packed.axes and x.size.is_Integer and x.size <= MAX_FIELD_COUNT]
        self.field_axes.update(field_axes)
        return tuple(sorted(dot.along, key=lambda axis: axis not in field_axes))

    def _create_bias_view(self, bias: Value, dimensions: Sequence[AxisGroup]) -> TensorView:
        """Return the bias as a tensor that broadcasts to `dimensions`. A row has one dimension."""
        order = [axis for group in dimensions for axis in group]
        load = self._realize(bias, order)
        if not all(_is_one_dimension(group, load.address) for group in dimensions):
            load = self._store_contiguously(bias, order)
        return create_view(
            load.buffer, load.address, dimensions if load.axes - set(dimensions[-1]) else dimensions[-1:]
        )

    def _add_launch(self, operator: str, inputs: Sequence[TensorView], output: TensorView, **scales: Value) -> None:
        one = ops.const(1, torch.float32)
        keywords = {name: _to_argument(scale) for name, scale in scales.items() if scale is not one}
        reads = [view.buffer for view in inputs if view is not output]
        arguments = (*inputs, output)
        self.steps.append(
            ExternLaunch(operator=operator, arguments=arguments, keywords=keywords, reads=reads, writes=[output.buffer])
        )

    def _extract_as_template(self, dot: Dot, kernel: Kernel) -> Kernel:
        """Compute `dot`, which the library cannot, by a template with as much of the pointwise epilogue as it takes."""
        axis_order = analyze(kernel).axis_order
        order = sorted((axis for axis in axis_order if axis in dot.axes), key=lambda axis: axis not in dot.lhs.axes)
        for value in _find_cuts(dot, kernel):
            store = Store(Buffer("cut", value.dtype), Address(build_contiguous_index(order)[0]), value, value.axes)
            if self.supports_template(Kernel((store,))):
                return kernel.transform(ops.fold_constants, replace={value: self._store_contiguously(value, order)})
        lhs, rhs = (
            x if isinstance(x, Load) and x.address.gathers else self._realize(x, axis_order) for x in dot.inputs
        )
        product = ops.cast(Dot(dot.dtype, lhs, rhs, dot.along), dot.storage_type)
        result = self._store_contiguously(product, order)
        return kernel.transform(ops.fold_constants, replace={dot: ops.widen(result)})

    def extract(self, dot: Dot, kernel: Kernel) -> Kernel:
        """Append the steps that compute `dot`, and return the rest of `kernel`."""
        if not has_library_call(dot):
            return self._extract_as_template(dot, kernel)
        dtype, axis_order, contracted = dot.lhs.dtype, analyze(kernel).axis_order, self._order_contraction(dot)
        lhs, rhs = (self._realize(operand, axis_order, contracted) for operand in dot.inputs)
        scaled = find_scaled_dot(dot, kernel)
        if (
            scaled
            and dtype == torch.float32
            and len(scaled.bias.axes) > 1
            and not _find_direct_store(scaled, dtype, kernel)
        ):
            # An fp32 product loses nothing in memory, and the epilogue saves the library a pass over the bias.
            kernel, scaled = kernel.transform(replace={scaled: ops.expand_scaled_dot(scaled) or scaled}), None
        product = scaled or dot
        direct_store = _find_direct_store(product, dtype, kernel)
        order = get_memory_order(direct_store)[::-1] if direct_store else axis_order
        batch, rows, columns = get_matmul_dimensions(dot, lhs, rhs, order)

        dimensions = (*batch, rows, columns)
        index, length = build_contiguous_index([axis for group in dimensions for axis in group])
        if direct_store and not sizes.is_statically_equal(
            direct_store.address.index - direct_store.address.affine.offset, index
        ):
            direct_store = None
        if store := direct_store or _find_reusable_store(kernel, dtype, index):
            result = Load(dtype, store.buffer, store.address)
        else:
            result = Load(dtype, self.sequence.add_scratch(dtype, length), Address(index))
        output = create_view(result.buffer, result.address, dimensions)
        operands = [
            create_view(lhs.buffer, lhs.address, (*batch, rows, contracted)),
            create_view(rhs.buffer, rhs.address, (*batch, contracted, columns)),
        ]
        if scaled is None:
            self._add_launch(("mm", "bmm", "matmul")[min(len(batch), 2)], operands, output)
        else:
            # With beta=0, the library does not read the bias, so the output serves as that argument.
            has_bias = scaled.beta is not ops.const(0, torch.float32)
            bias = self._create_bias_view(ops.cast(scaled.bias, dtype), dimensions) if has_bias else output
            self._add_launch(
                "baddbmm" if batch else "addmm", [bias, *operands], output, alpha=scaled.alpha, beta=scaled.beta
            )
        rest = Kernel(tuple(store for store in kernel.stores if store is not direct_store))
        return rest.transform(ops.fold_constants, replace={product: ops.widen(result)})


def extract_extern_matmuls(
    kernel: Kernel, sequence: LaunchSequence, chip: Chip, supports_template: Callable[[Kernel], bool]
) -> list[Step]:
    """Return the library calls, with the kernels before and after them. Scratch buffers are added to `sequence`."""
    extractor = _Extractor(sequence, chip, supports_template)
    while kernel.dots:
        kernel = extractor.extract(kernel.dots[0], kernel)
    return [*extractor.steps, kernel] if kernel.stores else extractor.steps


def get_epilogue(kernel: Kernel) -> Kernel:
    """Return `kernel` as it would be if the results of its dots were in memory."""
    loads: dict[Value, Value] = {}
    for i, dot in enumerate(kernel.dots):
        index, _ = build_contiguous_index([axis for axis in analyze(kernel).axis_order if axis in dot.axes])
        load = Load(dot.storage_type, Buffer(f"product{i}", dot.storage_type), Address(index))
        loads[find_scaled_dot(dot, kernel) or dot] = ops.widen(load)
    return kernel.transform(replace=loads) if loads else kernel
