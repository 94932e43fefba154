"""Translates the tile IR to a listing of DVM instructions.

DVM instructions take whole tensors. Every value has the same rank, with size 1 in the dimensions that it does not
depend on, so broadcasts need no instruction.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import sympy
import torch
from torch._inductor.virtualized import V

from ..codegen.ir import ops, sizes
from ..codegen.ir.analysis import analyze, get_memory_order
from ..codegen.ir.nodes import Axes, Const, HostScalar, Index, Kernel, Load, Op, Reduce, Scan, Store, Value, walk
from ..codegen.ir.sorting import is_sort_kernel
from ..codegen.ir.verifier import verify
from ..codegen.launch import Argument, Scalar, TensorView
from ..codegen.passes import extern_matmul
from ..codegen.passes.extern_matmul import AxisGroup
from ..reasons import Reason
from ..target.chips import Chip
from . import tiling, verifier
from .listing import DYNAMIC, LOADS, REDUCTIONS, Instruction, KernelKind, Listing
from .rewrites import legalize_for_dvm
from .runtime import is_950
from .verifier import EPILOGUE, LAYOUT, OPERATION, POINTWISE, SIZE, Size, UnsupportedDvmKernel, Verifier, require

_DVM_OP_NAMES = {
    **dict(zip(ops.COMPARISONS, ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"))),
    **{name: f"logical_{name}" for name in ("and", "or", "not")},
}
_ONE = sympy.S.One


def _get_base_argument(view: TensorView) -> Argument:
    """Return an argument of which DVM uses only the address.

    It must be contiguous even if the instruction has strides, or the binding would substitute a packed copy.
    """
    node = V.graph.try_get_buffer(view.buffer.name)
    if view.offset == 0 and (node is None or is_contiguous(node.get_size(), node.get_stride())):
        return view.buffer
    return TensorView(view.buffer, (_ONE,), (_ONE,), view.offset)


@dataclass(frozen=True)
class EmittedKernel:
    kernel: Kernel
    listing: Listing
    arguments: tuple[Argument, ...]


def is_contiguous(shape: Sequence[sympy.Expr], strides: Sequence[sympy.Expr]) -> bool:
    count = _ONE
    for size, stride in zip(shape[::-1], strides[::-1]):
        if size != 1 and not sizes.is_statically_equal(stride, count):
            return False
        count *= size
    return True


def _to_static_sizes(sizes: Sequence[sympy.Expr]) -> list[int]:
    return [int(size) if size.is_Integer else DYNAMIC for size in sizes]


def check_kernel(kernel: Kernel) -> None:
    """Verify the IR, and reject what no DVM instruction expresses. `Verifier` checks the instructions."""
    verify(kernel)
    require(not any(isinstance(value, Scan) for value in kernel.values), OPERATION, "DVM does not support scan")
    require(not is_sort_kernel(kernel), OPERATION, "DVM does not support sort")
    for access in kernel.accesses:
        name, address = access.buffer.name, access.address
        is_scatter = isinstance(access, Store) and (access.atomic or address.axes != access.axes)
        require(address.is_strided and not is_scatter, OPERATION, f"DVM does not support gather or scatter ({name})")
        require(access.mask is None, OPERATION, f"DVM does not support masked access ({name})")
        for stride in address.affine.strides.values():
            if not sizes.is_statically_true(stride > 0):
                raise UnsupportedDvmKernel(LAYOUT, f"{name} has stride {stride}, expected a positive stride")
    for axis in kernel.axes:
        if not sizes.is_statically_true(axis.size >= 1):
            raise UnsupportedDvmKernel(SIZE, f"size {axis.size} may be 0, expected a positive size")
    reductions = {value.kind for value in kernel.values if isinstance(value, Reduce)}
    if torch.are_deterministic_algorithms_enabled():
        require("sum" not in reductions, OPERATION, "deterministic algorithms are enabled, and DVM's sum uses atomics")
    # DVM may clear an output, keep a matmul's result in it, or compute it more than once.
    is_pointwise = not reductions and not kernel.dots and all(x.axes == frozenset(kernel.axes) for x in kernel.stores)
    for store in (store for store in kernel.stores if store.buffer in kernel.mutated_buffers):
        name = store.buffer.name
        require(is_pointwise, OPERATION, f"{name} is updated in place, which requires a pointwise kernel")
        loads = {load for load in kernel.loads if load.buffer == store.buffer and load.address == store.address}
        require(loads <= set(walk([store.value])), OPERATION, f"DVM cannot order the store to {name} after its loads")


def _get_shape(axes: Axes, dimensions: Sequence[AxisGroup]) -> list[sympy.Expr]:
    for group in dimensions:
        if not (axes.issuperset(group) or axes.isdisjoint(group)):
            shape = [axis.size for axis in group]
            raise UnsupportedDvmKernel(EPILOGUE, f"epilogue broadcasts within a matmul dimension of shape {shape}")
    return [sympy.prod((axis.size for axis in group if axis in axes), _ONE) for group in dimensions]


def create_view(access: Load | Store, dimensions: Sequence[AxisGroup]) -> TensorView:
    """Return the view that `access` covers, with one dimension for each group of axes in `dimensions`."""
    address = access.address
    shape = _get_shape(address.axes, dimensions)
    groups = [group if address.axes.issuperset(group) else () for group in dimensions]
    if any(len(group) > 1 and extern_matmul.group_axes(group, [address]) != [group] for group in groups):
        raise UnsupportedDvmKernel(LAYOUT, f"{access.buffer.name} is not contiguous in the mix kernel's shape {shape}")
    return extern_matmul.create_view(access.buffer, address, groups)


class DvmEmitter:
    """Emits `kernel`, which `check_kernel` has accepted. `dimensions` holds the axes of each DVM dimension."""

    def __init__(self, kernel: Kernel, dimensions: Sequence[AxisGroup], chip: Chip) -> None:
        self.kernel, self.dimensions = kernel, dimensions
        self.builder = Verifier(self._select_kind(), self._is_dynamic(), is_950(chip))
        self.arguments: dict[Instruction, Argument] = {}
        self._scalars: dict[Scalar, Instruction] = {}
        self._results: dict[Value, Any] = {}  # instructions or Python numbers
        self._stored: set[Instruction] = set()
        self._products: dict[Value, Instruction] = {}

    @cached_property
    def _stages(self) -> dict[Value, int]:
        """For each value, how many reductions have to finish before it can start."""
        stages: dict[Value, int] = {}
        for value in self.kernel.values:
            stages[value] = max((stages[arg] + isinstance(arg, Reduce) for arg in value.inputs), default=0)
        return stages

    def _get_stage(self, store: Store) -> int:
        value = store.value
        first = next(other for other in self.kernel.stores if other.value is value)
        is_direct = store is first and store.axes == value.axes and store.buffer.dtype == value.dtype
        return self._stages[value] + (isinstance(value, Reduce) and not is_direct)

    def _select_kind(self) -> KernelKind:
        return "mix" if self.kernel.dots else "spec" if any(map(self._get_stage, self.kernel.stores)) else "vector"

    def _is_dynamic(self) -> bool:
        strides = (stride for access in self.kernel.accesses for stride in access.address.affine.strides.values())
        expressions = itertools.chain(strides, (axis.size for axis in self.kernel.axes))
        has_scalars = any(isinstance(value, Index | HostScalar) for value in self.kernel.values)
        return has_scalars or not all(expression.is_Integer for expression in expressions)

    def _emit_scalar(self, scalar: Scalar) -> Instruction:
        if scalar not in self._scalars:
            self._scalars[scalar] = self.builder.scalar(torch.float32 if scalar.converts_to_float else torch.int64)
            self.arguments[self._scalars[scalar]] = scalar
        return self._scalars[scalar]

    def _emit_sizes(self, expressions: Sequence[sympy.Expr]) -> list[Size]:
        return [int(size) if size.is_Integer else self._emit_scalar(Scalar(size, False)) for size in expressions]

    def emit_load(self, view: TensorView) -> Instruction:
        shape, dtype = _to_static_sizes(view.shape), view.buffer.dtype
        if is_contiguous(view.shape, view.strides):
            loaded = self.builder.load(shape, dtype)
        else:
            loaded = self.builder.view_load(shape, _to_static_sizes(view.strides), dtype)
        # A dynamic kernel reads its sizes and strides from the tensor.
        self.arguments[loaded] = view if self.builder.listing.dynamic else _get_base_argument(view)
        return loaded

    def _to_tensor(self, value: Value, axes: Axes) -> Instruction:
        """Return `value` as a tensor. A scalar is expanded to a tensor with `axes`."""
        result = self._results[value]
        if isinstance(result, Instruction) and not result.is_scalar:
            return result
        return self.builder.full(result, self._emit_sizes(_get_shape(axes, self.dimensions)), value.dtype)

    def _broadcast_to(self, value: Value, axes: Axes) -> Instruction:
        tensor, shape = self._to_tensor(value, axes), _get_shape(axes, self.dimensions)
        has_shape = list(tensor.shape) == _to_static_sizes(shape)
        return tensor if has_shape else self.builder.broadcast(tensor, self._emit_sizes(shape))

    def _emit_cast(self, tensor: Instruction, dtype: torch.dtype) -> Instruction:
        if tensor.dtype == dtype:
            return tensor
        if torch.float32 not in (tensor.dtype, dtype) and (tensor.dtype in ops.HALF_TYPES or dtype in ops.HALF_TYPES):
            tensor = self.builder.cast(tensor, torch.float32)
        return self.builder.cast(tensor, dtype)

    def _get_host_scalar(self, value: Value) -> Scalar | None:
        source = value.inputs[0] if ops.is_op(value, "cast") and value.dtype == torch.float32 else value
        if not isinstance(source, Index | HostScalar):
            return None
        require(not source.axes, OPERATION, "DVM does not support index expressions")
        return Scalar(source.expr if isinstance(source, Index) else source.buffer, value.dtype.is_floating_point)

    def _emit_op(self, op: Op) -> Instruction:
        if op.name == "cast":
            return self._emit_cast(self._to_tensor(op.args[0], op.axes), op.dtype)
        if op.name == "where":
            return self.builder.select(*[self._to_tensor(arg, op.axes) for arg in op.args])
        name = _DVM_OP_NAMES.get(op.name, op.name)
        require(name in POINTWISE, OPERATION, f"DVM does not support {op.name}")
        operands = [self._results[arg] for arg in op.args]
        if not any(isinstance(operand, Instruction) and not operand.is_scalar for operand in operands):
            operands[0] = self._to_tensor(op.args[0], op.axes)
        return self.builder.pointwise(name, *operands)

    def _emit_value(self, value: Value) -> Any:
        if isinstance(value, Const):
            return value.value
        if value in self._products:
            return self._emit_cast(self._products[value], value.dtype)
        if scalar := self._get_host_scalar(value):
            return self._emit_scalar(scalar)
        if isinstance(value, Load):
            return self.emit_load(create_view(value, self.dimensions))
        if isinstance(value, Op):
            return self._emit_op(value)
        assert isinstance(value, Reduce), value
        require(value.kind in REDUCTIONS, OPERATION, f"DVM does not support the {value.kind} reduction")
        reduced = [i for i, group in enumerate(self.dimensions) if value.over.issuperset(group)]
        operand = self._broadcast_to(value.args[0], value.axes | value.over)
        return self.builder.reduce(value.kind, operand, reduced, keepdims=True)

    def _emit_with_inputs(self, root: Value) -> None:
        def is_leaf(value: Value) -> bool:
            return value in self._results or value in self._products or bool(self._get_host_scalar(value))

        for value in walk([root], stop=is_leaf):
            if value not in self._results:
                self._results[value] = self._emit_value(value)

    def _emit_store(self, store: Store) -> None:
        value, dtype = store.value, store.buffer.dtype
        if ops.is_op(value, "cast") and value.inputs[0].dtype == dtype and value.axes == store.axes:
            value = ops.cast(value, dtype)  # a half type that was widened only to be stored
        tensor = self._products.get(value)
        if tensor is None or tensor.dtype != dtype:
            self._emit_with_inputs(value)
            tensor = self._emit_cast(self._broadcast_to(value, store.axes), dtype)
        if tensor in self._stored:
            tensor = self.builder.copy(tensor)
        self._stored.add(tensor)
        view = create_view(store, self.dimensions)
        if is_contiguous(view.shape, view.strides):
            stored = self.builder.store(tensor)
        else:
            stored = self.builder.view_store(tensor, self._emit_sizes(view.strides))
        self.arguments[stored] = _get_base_argument(view)

    def _begin_next_stage(self) -> None:
        self.builder.spec_next()
        # If rows do not fit in UB, values that a later stage uses are spilled. Reloading an input is cheaper.
        for value, result in list(self._results.items()):
            if ops.is_op(value, "cast") and isinstance(result, Instruction) and result.name == "cast":
                if result.args[0].name in LOADS:
                    del self._results[value]

    def _guard_sizes(self, listing: Listing) -> None:
        """Guard the size limits. If a later call exceeds one, the graph recompiles and the kernel uses Triton."""
        for access in self.kernel.accesses:
            view = create_view(access, self.dimensions)
            span = sympy.expand(tiling.get_span(view.shape, view.strides))
            verifier.check_span(span, access.buffer.dtype, sizes.guard_leq)
        full_shape = _get_shape(frozenset(self.kernel.axes), self.dimensions)
        verifier.check_reduction_tiling(listing, full_shape, sizes.guard_leq)

    def emit(self, products: dict[Value, Instruction] | None = None) -> EmittedKernel:
        """Emit the stores. `products` maps each value that a matmul computes to its instruction."""
        self._products = products or {}
        reductions = [value for value in self.kernel.values if isinstance(value, Reduce)]
        for stage in range(max(map(self._get_stage, self.kernel.stores)) + 1):
            if stage:
                self._begin_next_stage()
            for reduction in reductions:
                if self._stages[reduction] == stage:
                    self._emit_with_inputs(reduction)
            for store in self.kernel.stores:
                if self._get_stage(store) == stage:
                    self._emit_store(store)
        listing = self.builder.finish()
        if listing.dynamic and not self.kernel.dots:
            self._guard_sizes(listing)
        return EmittedKernel(self.kernel, listing, tuple(self.arguments[parameter] for parameter in listing.parameters))


def emit_vector_kernel(kernel: Kernel, chip: Chip) -> EmittedKernel:
    """Emit a vector or spec kernel. Raise `UnsupportedDvmKernel` if DVM cannot compute `kernel`."""
    kernel = legalize_for_dvm(kernel)
    check_kernel(kernel)
    # DVM's views are limited, so the preferred axis order may be illegal where one tensor's memory order is legal.
    full_rank = (access for access in kernel.accesses if len(access.address.affine.strides) == len(kernel.axes))
    errors = []
    for order in dict.fromkeys([analyze(kernel).axis_order, *(tuple(get_memory_order(x)[::-1]) for x in full_rank)]):
        try:
            return DvmEmitter(kernel, [(axis,) for axis in order] or [()], chip).emit()
        except UnsupportedDvmKernel as error:
            errors.append(error)
    raise errors[0]


def get_unsupported_reason(emit: Callable[[Kernel, Chip], EmittedKernel], kernel: Kernel, chip: Chip) -> Reason | None:
    """Return why `emit` rejects `kernel`, or None if it succeeds."""
    try:
        emit(kernel, chip)
    except UnsupportedDvmKernel as error:
        return error.reason
    return None
