"""Patches of the decompositions whose results differ from eager's."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._inductor import decomposition
from torch._prims_common import suggest_memory_format
from torch.fx.experimental.symbolic_shapes import guard_or_false

from .. import target
from ..fx_passes.nodes import is_expanded
from .registry import register_patch

aten = torch.ops.aten
_INTERPOLATIONS = (
    *(f"{kind}{rank}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
)


def _set_decomposition(operator: torch._ops.OpOverload, decompose: Callable[..., Any]) -> None:
    decomposition.decompositions[operator] = decompose
    decomposition.fast_random_decomps.cache_clear()


def _prepend_decomposition(operator: torch._ops.OpOverload, decompose: Callable[..., Any]) -> None:
    """Try `decompose` before Inductor's decomposition, if any, when the first operand is on one of our devices.

    `decompose` declines by returning `NotImplemented`.
    """
    original_fn = decomposition.decompositions.get(operator, lambda *args, **kwargs: NotImplemented)

    def dispatch(x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = decompose(x, *args, **kwargs) if target.is_supported_device(x.device) else NotImplemented
        return original_fn(x, *args, **kwargs) if result is NotImplemented else result

    _set_decomposition(operator, dispatch)


@register_patch()
def patch_addmm() -> None:
    """With K = 1, Inductor multiplies the bias by `beta`, so a NaN survives `beta=0`. Our lowering handles K = 1."""
    original_fn = decomposition.decompositions[aten.addmm.default]

    def addmm(bias: Tensor, *args: Any, **kwargs: Any) -> Any:
        if 0 in (kwargs.get("alpha", 1), kwargs.get("beta", 1)) and target.is_supported_device(bias.device):
            return NotImplemented
        return original_fn(bias, *args, **kwargs)

    _set_decomposition(aten.addmm.default, addmm)


@register_patch()
def patch_cat_strides() -> None:
    """Inductor decomposes a `cat` of one tensor into a clone with that tensor's strides. A later reshape would copy."""
    original_fn = decomposition.decompositions[aten.cat.default]

    def cat(tensors: list[Tensor], *args: Any, **kwargs: Any) -> Any:
        result = original_fn(tensors, *args, **kwargs)
        if result is NotImplemented or not target.is_supported_device(result.device):
            return result
        formats = set(map(suggest_memory_format, tensors))
        return result.contiguous(memory_format=formats.pop() if len(formats) == 1 else torch.contiguous_format)

    _set_decomposition(aten.cat.default, cat)


@register_patch()
def patch_max_pool_backward() -> None:
    """Inductor decomposes it into atomic additions to an fp32 copy. `fx_passes.pooling` needs the operator itself."""
    operator = aten.max_pool2d_with_indices_backward.default
    original_fn = decomposition.decompositions.get(operator, lambda *args: NotImplemented)

    def compute_gradient(grad: Tensor, *args: Any) -> Any:
        return NotImplemented if target.is_supported_device(grad.device) else original_fn(grad, *args)

    _set_decomposition(operator, compute_gradient)


@register_patch()
def patch_index_fill() -> None:
    """Its decomposition passes the value to `index_copy`, which unlike `index_fill` takes no CPU scalar."""

    def index_fill(x: Tensor, dim: int, index: Tensor, value: Tensor) -> Any:
        return NotImplemented if value.device == x.device else x.index_fill(dim, index, value.to(x.device))

    _prepend_decomposition(aten.index_fill.int_Tensor, index_fill)


@register_patch()
def patch_expanded_scatters() -> None:
    """torch 2.11 gives `slice_scatter` of an expanded tensor its zero strides, which zeroes the gradient of a sum."""

    def scatter(operator: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        return operator(x.contiguous(), *args, **kwargs) if is_expanded(x) else NotImplemented

    for operator in (aten.slice_scatter.default, aten.select_scatter.default, aten.diagonal_scatter.default):
        _prepend_decomposition(operator, functools.partial(scatter, operator))


def _get_interpolation_options(name: str, scales: Sequence[float]) -> list[Any]:
    return list(scales) if "nearest" in name else [False, *scales]  # `align_corners` is False


@torch.library.custom_op("npu_inductor::interpolate", mutates_args=())
def _interpolate(x: Tensor, name: str, size: Sequence[int], scales: Sequence[float]) -> Tensor:
    """Call the library's operator `name`, which tracing would otherwise decompose."""
    result = getattr(aten, name).default(x, size, *_get_interpolation_options(name, scales))
    return result.contiguous(memory_format=suggest_memory_format(x))


@torch.library.custom_op("npu_inductor::interpolate_backward", mutates_args=())
def _interpolate_backward(grad: Tensor, name: str, input_shape: Sequence[int], scales: Sequence[float]) -> Tensor:
    operator = getattr(aten, f"{name}_backward").default
    return operator(grad, grad.shape[2:], input_shape, *_get_interpolation_options(name, scales)).contiguous()


@_interpolate.register_fake
def _allocate_result(x: Tensor, _name: str, size: Sequence[int], _scales: Sequence[float]) -> Tensor:
    return torch.empty((*x.shape[:2], *size), dtype=x.dtype, device=x.device, memory_format=suggest_memory_format(x))


def _save_arguments(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, name, _, scales = inputs
    ctx.arguments = name, x.shape, scales


_interpolate_backward.register_fake(lambda grad, name, input_shape, scales: grad.new_empty(input_shape))
_interpolate.register_autograd(
    lambda ctx, grad: (_interpolate_backward(grad, *ctx.arguments), None, None, None), setup_context=_save_arguments
)


@register_patch()
def patch_interpolation() -> None:
    """Where a fractional `scale_factor` leaves a size unchanged or doubles it, eager may ignore the factor.

    Whether it does depends on the device's kernel, the mode, the layout and the direction, so the library runs these.
    """

    def interpolate(name: str, original_fn: Callable[..., Tensor], x: Tensor, size: Any, *options: Any) -> Tensor:
        *align_corners, scales = options
        if target.is_supported_device(x.device) and scales and size is None and not any(align_corners):
            special_factors = (1, 2) if "nearest" in name else (1,)
            sizes = [torch.sym_int(length * scale) for length, scale in zip(x.shape[2:], scales, strict=True)]
            for length, new_length, scale in zip(x.shape[2:], sizes, scales):
                factor = math.floor(scale)
                if scale != factor and factor in special_factors and guard_or_false(new_length == length * factor):
                    return _interpolate(x, name, sizes, scales)
        return original_fn(x, size, *options)

    for name in _INTERPOLATIONS:
        operator = getattr(aten, name).vec
        for key in (torch._C.DispatchKey.Autograd, torch._C.DispatchKey.CompositeImplicitAutograd):
            operator.py_kernels[key] = functools.partial(interpolate, name, operator.py_kernels[key])
        operator._dispatch_cache.clear()
