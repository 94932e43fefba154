"""A matmul and its epilogue as one mix kernel.

The lowering is the default backend's: a matmul is a `Dot` value, a `ScaledDot` applies `alpha`, `beta` and the bias,
and with K = 1 it is a multiplication.
"""

from dataclasses import dataclass

import torch
from torch._inductor import config as inductor_config

from ..codegen.ir import ops
from ..codegen.ir.analysis import get_memory_order
from ..codegen.ir.indexing import build_contiguous_index
from ..codegen.ir.nodes import Dot, Kernel, Load, Reduce, ScaledDot, Scan, Value, walk
from ..codegen.launch import TensorView
from ..codegen.passes import extern_matmul
from ..codegen.passes.extern_matmul import AxisGroup
from ..reasons import Reason
from ..target.chips import Chip
from .emitter import DvmEmitter, EmittedKernel, check_kernel, create_view, get_unsupported_reason, is_contiguous
from .rewrites import legalize_for_dvm
from .runtime import is_950
from .verifier import DTYPE, EPILOGUE, UnsupportedDvmKernel, require


@dataclass(frozen=True)
class DvmTemplateBuffer:
    """A matmul for the cube cores, and its epilogue for the vector cores. The operands are in memory order."""

    dot: Dot
    lhs: TensorView
    rhs: TensorView
    transpose_lhs: bool
    transpose_rhs: bool
    bias: TensorView | None  # a row that the cube cores add; any other bias is part of the epilogue
    result: Value  # what the cube cores compute: `dot`, or its sum with `bias`
    epilogue: Kernel  # its stores are functions of `result`
    dimensions: tuple[AxisGroup, ...]  # of `result`: the batch dimensions, M and N

    def emit(self, chip: Chip) -> EmittedKernel:
        emitter = DvmEmitter(self.epilogue, self.dimensions, chip)
        lhs, rhs, *bias = (emitter.emit_load(view) for view in (self.lhs, self.rhs, self.bias) if view is not None)
        product = emitter.builder.matmul(lhs, rhs, self.transpose_lhs, self.transpose_rhs, *bias)
        return emitter.emit({self.result: product})


def _create_operand(load: Load, dimensions: list[AxisGroup]) -> tuple[TensorView, bool]:
    """Return the operand's view in memory order, and whether that view is transposed."""
    view = create_view(load, dimensions)
    is_column = view.shape[-1] == 1  # DVM would pad each of its elements
    if not is_column and is_contiguous(view.shape, view.strides):
        return view, False
    shape, strides = ((*items[:-2], items[-1], items[-2]) for items in (view.shape, view.strides))
    return TensorView(view.buffer, shape, strides, view.offset), True


def _get_row_bias(scaled: ScaledDot, dtype: torch.dtype, columns: AxisGroup) -> TensorView | None:
    """Return the bias if it is a contiguous row and `alpha` and `beta` are 1."""
    bias, one = ops.cast(scaled.bias, dtype), ops.const(1, torch.float32)
    if not (isinstance(bias, Load) and scaled.alpha is one and scaled.beta is one):
        return None
    is_row = bias.address.index - bias.address.affine.offset == build_contiguous_index(columns)[0]
    return extern_matmul.create_view(bias.buffer, bias.address, [columns]) if is_row else None


def create_template_buffer(kernel: Kernel, chip: Chip) -> DvmTemplateBuffer:
    """Split `kernel` into a matmul and a pointwise epilogue, or raise `UnsupportedDvmKernel`."""
    require(len(kernel.dots) == 1, EPILOGUE, f"the kernel has {len(kernel.dots)} matmuls, expected 1")
    is_pointwise = not any(isinstance(value, Reduce | Scan) for value in kernel.values)
    require(is_pointwise, EPILOGUE, "the epilogue has a reduction or a scan")
    kernel = legalize_for_dvm(kernel)
    (dot,) = kernel.dots
    scaled = extern_matmul.find_scaled_dot(dot, kernel)
    kernel = kernel.transform(ops.expand_scaled_dot)
    lhs, rhs = dot.inputs
    if not (isinstance(lhs, Load) and isinstance(rhs, Load)):
        raise UnsupportedDvmKernel(EPILOGUE, "a matmul operand is computed, and DVM does not support prologue fusion")
    for store in kernel.stores:
        require(store.axes == dot.axes, EPILOGUE, f"the axes of {store.buffer.name} differ from the matmul's")
    check_kernel(kernel)
    batch, rows, columns = extern_matmul.get_matmul_dimensions(dot, lhs, rhs, get_memory_order(kernel.stores[0])[::-1])
    a, transpose_a = _create_operand(lhs, [*batch, rows, dot.along])
    b, transpose_b = _create_operand(rhs, [*batch, dot.along, columns])
    result: Value = dot
    is_float16 = dot.lhs.dtype == torch.float16
    # Before 950, DVM converts a bfloat16 bias in an extra launch, so the epilogue adds it instead.
    bias = _get_row_bias(scaled, dot.lhs.dtype, columns) if scaled and (is_float16 or is_950(chip)) else None
    if scaled and bias:
        result = ops.expand_scaled_dot(scaled) or scaled
    elif scaled:
        require(not is_float16, DTYPE, "a float16 product could overflow before alpha and the bias apply")
    return DvmTemplateBuffer(dot, a, b, transpose_a, transpose_b, bias, result, kernel, (*batch, rows, columns))


def emit_mix_kernel(kernel: Kernel, chip: Chip) -> EmittedKernel:
    return create_template_buffer(kernel, chip).emit(chip)


@dataclass(frozen=True)
class FusionDecision:
    """True if there is no `reason` to reject the fusion."""

    reason: Reason | None

    def __bool__(self) -> bool:
        return self.reason is None


def can_fuse_dvm_epilogue(first: Kernel, second: Kernel, merged: Kernel, chip: Chip) -> FusionDecision:
    """Return whether `merged`, which is `first` followed by `second`, forms a `DvmTemplateBuffer` that DVM accepts."""
    if not inductor_config.epilogue_fusion:
        return FusionDecision(Reason(EPILOGUE, "config.epilogue_fusion is False"))
    written = {store.buffer for store in first.stores}
    has_independent_store = any(set(merged.dots).isdisjoint(walk(store.inputs)) for store in merged.stores)
    if has_independent_store or written.isdisjoint(load.buffer for load in second.loads):
        return FusionDecision(Reason(EPILOGUE, "DVM does not support horizontal fusion with a matmul"))
    return FusionDecision(get_unsupported_reason(emit_mix_kernel, merged, chip))
