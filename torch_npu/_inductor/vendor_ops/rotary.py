"""Rotary position embeddings. They compute in float32."""

from typing import Any

import torch
from torch import Tensor

from .registry import (
    Fusion,
    convert_like,
    define,
    require,
    require_broadcast,
    require_floats,
    split_halves,
    split_interleaved,
)


def _rotate(x: Tensor, rotary_mode: str) -> Tensor:
    """Rotate each pair `(a, b)` of the last dimension to `(-b, a)`."""
    require(rotary_mode in ("half", "interleave"), f"rotary_mode to be 'half' or 'interleave', but got {rotary_mode!r}")
    if rotary_mode == "half":
        first, second = split_halves(x, -1)
        return torch.cat((-second, first), -1)
    first, second = split_interleaved(x, -1)
    return torch.stack((-second, first), -1).flatten(-2)


def _embed(x: Tensor, cos: Tensor, sin: Tensor, rotary_mode: str) -> Tensor:
    require_floats(x, cos, sin)
    require_broadcast("cos", cos, x)
    require_broadcast("sin", sin, x)
    return x.float() * cos.float() + _rotate(x.float(), rotary_mode) * sin.float()


def _differentiate(grad: Tensor, _results: Any, input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str) -> Any:
    return dict(zip(("input", "r1", "r2"), torch.ops.npu.npu_rotary_mul_backward(grad, input, r1, r2, rotary_mode)))


@define(
    "npu_rotary_mul(Tensor input, Tensor r1, Tensor r2, str rotary_mode='half', Tensor? rotate=None) -> Tensor",
    Fusion.KERNEL,
    _differentiate,
)
def rotary_mul(input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str) -> Tensor:
    return _embed(input, r1, r2, rotary_mode).to(input.dtype).contiguous()


@define(
    "npu_rotary_mul_backward(Tensor grad, Tensor input, Tensor r1, Tensor r2, str rotary_mode='half')"
    " -> (Tensor, Tensor, Tensor)",
    Fusion.KERNEL,
)
def rotary_mul_backward(grad: Tensor, input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str) -> tuple[Tensor, ...]:
    require_floats(grad, input, r1, r2)
    grad, x = grad.float(), input.float()
    grad_input = grad * r1.float() - _rotate(grad * r2.float(), rotary_mode)
    grad_cos, grad_sin = (grad * x).sum_to_size(r1.shape), (grad * _rotate(x, rotary_mode)).sum_to_size(r2.shape)
    pairs = (grad_input, input), (grad_cos, r1), (grad_sin, r2)
    return tuple(convert_like(gradient, operand, input.dtype) for gradient, operand in pairs)


@define("npu_interleave_rope(Tensor x, Tensor cos, Tensor sin) -> Tensor", Fusion.KERNEL)
def interleave_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return convert_like(_embed(torch.cat(split_interleaved(x, -1), -1), cos, sin, "half"), x)


@define(
    "npu_apply_rotary_pos_emb(Tensor query, Tensor key, Tensor cos, Tensor sin, str layout='BSND',"
    " str rotary_mode='half') -> (Tensor, Tensor)",
    allocate=lambda query, key, **_: (torch.empty_like(query), torch.empty_like(key)),
)
def apply_rotary_pos_emb(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, layout: str, rotary_mode: str) -> Any:
    """Update `query` and `key` in place, although the schema does not say so. Every `layout` broadcasts alike."""
    return tuple(x.copy_(_embed(x, cos, sin, rotary_mode)) for x in (query, key))
