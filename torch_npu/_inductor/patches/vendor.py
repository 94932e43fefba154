"""Patches that apply only inside the vendor's torch_npu: for its operators and its own patches."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch._functorch import partitioners
from torch._inductor import decomposition
from torch._subclasses.fake_tensor import UnsupportedOperatorException, is_fake
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .. import config, target
from ..dvm import runtime as dvm_runtime
from ..vendor_ops.registry import DTYPE_CODES
from .registry import register_patch, wrap_attribute

aten = torch.ops.aten


@register_patch()
def patch_vendor_decompositions() -> None:
    """Inductor cannot lower these operators. Decomposed before partitioning, they fuse like standard ones."""
    npu = torch.ops.npu
    decomposition.decompositions.update(
        {
            npu.npu_dtype_cast.default: _cast_by_code,
            npu._npu_dtype_cast.default: _cast,
            npu.npu_dtype_cast_backward.default: _cast_by_code,
            npu._npu_dtype_cast_backward.default: _cast,
            aten.matmul_backward.default: decompose_matmul_backward,
        }
    )
    decomposition.fast_random_decomps.cache_clear()


def _cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor.to(dtype, copy=True)


def _cast_by_code(tensor: torch.Tensor, dtype: Any, *dtype_codes: int | None, **named_dtype_codes: int | None) -> Any:
    dtype = DTYPE_CODES.get(dtype, dtype)
    has_storage_dtype = any(code is not None for code in (*dtype_codes, *named_dtype_codes.values()))
    if has_storage_dtype or dtype not in DTYPE_CODES.values():
        return NotImplemented
    return _cast(tensor, dtype)


def decompose_matmul_backward(grad: torch.Tensor, left: torch.Tensor, right: torch.Tensor, output_mask: Any) -> Any:
    """The vendor differentiates `matmul` as one operator. As matrix products, its results can take epilogues."""
    if grad.device.type != "npu":
        return NotImplemented
    a, b = left, right
    if right.dim() == 1:
        b, grad = right.unsqueeze(-1), grad.unsqueeze(-1)
    if left.dim() == 1:
        a, grad = left.unsqueeze(0), grad.unsqueeze(-2)
    grad_left = _multiply_like(a, grad, b.mT).sum_to_size(a.shape).reshape(left.shape) if output_mask[0] else None
    if b.dim() == 2:  # one product sums over the batch too
        a, grad = a.flatten(0, -2), grad.flatten(0, -2)
    grad_right = _multiply_like(b, a.mT, grad).sum_to_size(b.shape).reshape(right.shape) if output_mask[1] else None
    return grad_left, grad_right


def _multiply_like(operand: torch.Tensor, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """Return `x @ y`, transposed in memory if `operand` is. Autograd copies a gradient that has other strides."""
    transposed = statically_known_true(operand.stride(-2) == 1) and not statically_known_true(operand.stride(-1) == 1)
    return (y.mT @ x.mT).mT if transposed else x @ y


@register_patch()
def patch_format_cast() -> None:
    """`npu_format_cast` has no meta function, and its gradient is that of the operator that its kernel calls."""
    npu = torch.ops.npu
    operator = npu.npu_format_cast.default

    def trace_cast(tensor: torch.Tensor, acl_format: int, **dtype_codes: int | None) -> torch.Tensor:
        if any(code is not None for code in dtype_codes.values()):
            raise UnsupportedOperatorException(operator)  # the graph breaks
        return npu._npu_format_cast.default(tensor, acl_format)

    def dispatch_autograd(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if is_fake(tensor):
            return trace_cast(tensor, *args, **kwargs)
        return operator._op_dk(torch._C.DispatchKey.AutogradPrivateUse1, tensor, *args, **kwargs)

    torch.library.register_fake(operator, trace_cast)
    operator.py_impl(torch._C.DispatchKey.AutogradPrivateUse1)(dispatch_autograd)


@register_patch()
def patch_chip_flag() -> None:
    """The graph capture of torch-npu 2.15 reads `config.is_ascend950`. As a property it is outside the cache key."""
    config_class: Any = type(config)
    config_class.is_ascend950 = property(lambda _: dvm_runtime.is_950(target.get_chip("npu")))


@register_patch()
def patch_foreach_device_query() -> None:
    """torch_npu queries the device for support of foreach operators, in a call that Dynamo cannot trace.

    The graph would break inside Adam's step, whose second half then fails to compile.
    """
    torch.compiler.assume_constant_result(import_module("torch.optim.optimizer")._get_foreach_kernels_supported_devices)


@register_patch(">=2.13")
def patch_graphsafe_rng() -> None:
    """With torch_npu, checkpointing passes generators into the graph, but Inductor accepts only CUDA's and XPU's."""

    @wrap_attribute(partitioners, "supports_graphsafe_rng")
    def supports_graphsafe_rng(original_fn: Callable[[torch.device], bool], device: torch.device) -> bool:
        return device.type != "npu" and original_fn(device)
