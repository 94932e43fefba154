"""Conversions between floats and 8-bit integers."""

import torch
from torch import Tensor

from .registry import DTYPE_CODES, FLOAT_DTYPES, Fusion, convert_like, define, require, require_floats

# `torch.qint8` and `torch.quint8` select plain integer results too.
_QUANTIZED_DTYPES = {0: torch.uint8, 1: torch.int8, 12: torch.int8, 13: torch.uint8}
_INT8_MAX = 127


def round_and_saturate(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Round half to even, and clamp to the range of `dtype`. NaN becomes 0."""
    limits = torch.iinfo(dtype)
    return torch.where(x != x, 0, x.round().clamp(limits.min, limits.max))


def _align_parameter(name: str, parameter: Tensor, x: Tensor, dim: int) -> Tensor:
    """Return `parameter`, which has one element or one for each index of `dim`, in a shape that broadcasts to `x`."""
    require(-x.dim() <= dim < x.dim(), f"axis to be a dimension of the shape {tuple(x.shape)}, but got {dim}")
    is_vector = parameter.dim() == 1 or (parameter.dim() == x.dim() and parameter.shape[dim] == parameter.numel())
    has_valid_size = is_vector and (parameter.numel() == 1 or parameter.numel() == x.shape[dim])
    require(has_valid_size, f"{name} to have 1 or {x.shape[dim]} elements, but its shape is {tuple(parameter.shape)}")
    return parameter.float().reshape(parameter.numel(), *[1] * (x.dim() - 1 - dim % x.dim()))


@define(
    "npu_quantize(Tensor input, Tensor scales, Tensor? zero_points, int dtype, int axis=1, bool div_mode=True)"
    " -> Tensor",
    Fusion.KERNEL,
)
def quantize(
    input: Tensor, scales: Tensor, zero_points: Tensor | None, dtype: int, axis: int, div_mode: bool
) -> Tensor:
    require_floats(input, scales)
    require(dtype in _QUANTIZED_DTYPES, f"an 8-bit integer dtype, but got the code {dtype}")
    if not div_mode:
        require(axis >= -2, f"axis >= -2 with div_mode=False, but got {axis}")
        axis = -2 if axis == -2 else -1
    scales = _align_parameter("scales", scales, input, axis)
    result = input.float() / scales if div_mode else input.float() * scales
    if zero_points is not None:
        result = result + _align_parameter("zero_points", zero_points, input, axis)
    return convert_like(round_and_saturate(result, _QUANTIZED_DTYPES[dtype]), input, _QUANTIZED_DTYPES[dtype])


@define(
    "npu_dynamic_quant(Tensor input, *, Tensor? smooth_scales=None, Tensor? group_index=None, int? dst_type=None)"
    " -> (Tensor, Tensor)",
    Fusion.KERNEL,
)
def dynamic_quant(input: Tensor, smooth_scales: Tensor | None, dst_type: int | None) -> tuple[Tensor, Tensor]:
    require_floats(input)
    require(dst_type is None or DTYPE_CODES.get(dst_type) == torch.int8, f"dst_type=torch.int8, but got {dst_type}")
    require(input.dim() > 1 and input.shape[-1] > 0, f"rows that are not empty, but the shape is {tuple(input.shape)}")
    x = input.float()
    if smooth_scales is not None:
        x = x * _align_parameter("smooth_scales", smooth_scales, input, -1)
    scale = x.abs().amax(-1, keepdim=True) / _INT8_MAX
    return convert_like(round_and_saturate(x / scale, torch.int8), input, torch.int8), scale.squeeze(-1).contiguous()


@define(
    "npu_anti_quant(Tensor x, Tensor scale, *, Tensor? offset=None, int? dst_dtype=None, int? src_dtype=None)"
    " -> Tensor",
    Fusion.KERNEL,
)
def anti_quant(x: Tensor, scale: Tensor, offset: Tensor | None, dst_dtype: int | None, src_dtype: int | None) -> Tensor:
    dtype = torch.float16 if dst_dtype is None else DTYPE_CODES.get(dst_dtype)
    require(dtype in FLOAT_DTYPES, f"a floating-point dst_dtype, but got the code {dst_dtype}")
    require(x.dtype == torch.int8 and (src_dtype is None or DTYPE_CODES.get(src_dtype) == x.dtype), "an int8 tensor")
    shifted = x.float() if offset is None else x.float() + _align_parameter("offset", offset, x, -1)
    return convert_like(shifted * _align_parameter("scale", scale, x, -1), x, dtype)
