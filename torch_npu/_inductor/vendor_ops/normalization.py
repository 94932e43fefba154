"""Norms and softmax. They compute in float32."""

from typing import Any

import torch
from torch import Tensor

from .registry import Fusion, convert_like, define, require, require_broadcast, require_floats

# The vendor's tests define a masked score as this value, so a fully masked row is uniform.
_MASKED_SCORE = -10000.0


def _get_normalized_dims(x: Tensor, gamma: Tensor) -> list[int]:
    require_floats(x, gamma)
    first_dim = x.dim() - gamma.dim()
    is_suffix = gamma.dim() and first_dim >= 0 and x.shape[first_dim:] == gamma.shape
    require(is_suffix, f"gamma to have the last sizes of {tuple(x.shape)}, but its shape is {tuple(gamma.shape)}")
    return list(range(first_dim, x.dim()))


def _normalize(x: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """Return the float32 result of an RMS norm, and the reciprocal of the root mean square."""
    dims, x = _get_normalized_dims(x, weight), x.float()
    rstd = ((x * x).mean(dims, keepdim=True) + epsilon).rsqrt()
    return x * rstd * weight.float(), rstd.contiguous()


def _add(x1: Tensor, x2: Tensor) -> Tensor:
    require_floats(x1, x2)
    require(x1.shape == x2.shape and x1.dtype == x2.dtype, "x1 and x2 to have the same shape and dtype")
    return convert_like(x1.float() + x2.float(), x1)


def _differentiate_rms_norm(grad: Tensor, results: Any, input: Tensor, gamma: Tensor, **_: Any) -> dict[str, Tensor]:
    return dict(zip(("input", "gamma"), torch.ops.npu.npu_rms_norm_backward(grad, input, gamma, results[1])))


@define(
    "npu_rms_norm(Tensor input, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)",
    Fusion.KERNEL,
    _differentiate_rms_norm,
)
def rms_norm(input: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    result, rstd = _normalize(input, gamma, epsilon)
    return convert_like(result, input), rstd


@define("npu_rms_norm_backward(Tensor dy, Tensor input, Tensor gamma, Tensor rstd) -> (Tensor, Tensor)", Fusion.KERNEL)
def rms_norm_backward(dy: Tensor, input: Tensor, gamma: Tensor, rstd: Tensor) -> tuple[Tensor, Tensor]:
    dims = _get_normalized_dims(input, gamma)
    require(rstd.shape == (*input.shape[: dims[0]], *[1] * len(dims)), "rstd to have the shape of npu_rms_norm's")
    normalized, weighted = input.float() * rstd, dy.float() * gamma.float()
    grad_input = (weighted - normalized * (weighted * normalized).mean(dims, keepdim=True)) * rstd
    grad_gamma = (dy.float() * normalized).sum_to_size(gamma.shape)
    return convert_like(grad_input, input), convert_like(grad_gamma, gamma, torch.float32)


@define("npu_gemma_rms_norm(Tensor input, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)", Fusion.KERNEL)
def gemma_rms_norm(input: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    require_floats(gamma)
    return rms_norm(input, gamma.float() + 1, epsilon)


@define(
    "npu_add_rms_norm(Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor, Tensor)",
    Fusion.KERNEL,
)
def add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    total = _add(x1, x2)
    return *rms_norm(total, gamma, epsilon), total


def _differentiate_softmax(grad: Tensor, results: Any, mask: Tensor, scale: float, **_: Any) -> dict[str, Tensor]:
    return {"x": torch.ops.npu.npu_scaled_masked_softmax_backward(grad, results[0], mask, scale, False)}


@define(
    "npu_scaled_masked_softmax(Tensor x, Tensor mask, Scalar scale=1, bool fixed_triu_mask=False) -> Tensor",
    Fusion.KERNEL,
    _differentiate_softmax,
)
def scaled_masked_softmax(x: Tensor, mask: Tensor, scale: float) -> Tensor:
    require_floats(x)
    require(mask.dtype == torch.bool, f"a bool mask, but got {mask.dtype}")
    require_broadcast("mask", mask, x)
    return convert_like((x.float() * scale).masked_fill(mask, _MASKED_SCORE).softmax(-1), x)


@define(
    "npu_scaled_masked_softmax_backward(Tensor y_grad, Tensor y, Tensor mask, Scalar scale, bool fixed_triu_mask)"
    " -> Tensor",
    Fusion.KERNEL,
)
def scaled_masked_softmax_backward(
    y_grad: Tensor, y: Tensor, mask: Tensor, scale: float, fixed_triu_mask: bool
) -> Tensor:
    require(not fixed_triu_mask and mask.dtype == torch.bool, "fixed_triu_mask=False and a bool mask")
    require_broadcast("mask", mask, y)
    grad, probabilities = y_grad.float(), y.float()
    grad_scores = probabilities * (grad - (grad * probabilities).sum(-1, keepdim=True))
    return convert_like(grad_scores.masked_fill(mask, 0) * scale, y_grad)
