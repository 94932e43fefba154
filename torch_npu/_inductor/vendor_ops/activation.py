"""Activations and gated linear units. They compute in float32."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .registry import (
    Fusion,
    convert_like,
    define,
    differentiate,
    require,
    require_floats,
    split_halves,
    split_interleaved,
)

_FAST_GELU_SLOPE = 1.702


def _to_float32(x: Tensor) -> Tensor:
    require_floats(x)
    return x.float()


def _check_approximation(approximate: str) -> str:
    require(approximate in ("none", "tanh"), f"approximate to be 'none' or 'tanh', but got {approximate!r}")
    return approximate


def _compute_silu_derivative(x: Tensor) -> Tensor:
    sigmoid = x.sigmoid()
    return sigmoid * (1 + x * (1 - sigmoid))


def _differentiate_gelu(grad: Tensor, _results: Any, input: Tensor, approximate: str) -> dict[str, Tensor]:
    return {"input": torch.ops.npu.npu_gelu_backward(grad, input, approximate=approximate)}


@define("npu_gelu(Tensor input, *, str approximate='none') -> Tensor", Fusion.EPILOGUE, _differentiate_gelu)
def gelu(input: Tensor, approximate: str) -> Tensor:
    return convert_like(F.gelu(_to_float32(input), approximate=_check_approximation(approximate)), input)


@define("npu_gelu_backward(Tensor grad_output, Tensor input, *, str approximate='none') -> Tensor", Fusion.EPILOGUE)
def gelu_backward(grad_output: Tensor, input: Tensor, approximate: str) -> Tensor:
    operands = _to_float32(grad_output), _to_float32(input)
    return convert_like(torch.ops.aten.gelu_backward(*operands, approximate=_check_approximation(approximate)), input)


def _differentiate_fast_gelu(grad: Tensor, _results: Any, input: Tensor) -> dict[str, Tensor]:
    return {"input": torch.ops.npu.npu_fast_gelu_backward(grad, input)}


@define("fast_gelu(Tensor input) -> Tensor", Fusion.EPILOGUE, _differentiate_fast_gelu)
@define("npu_fast_gelu(Tensor input) -> Tensor", Fusion.EPILOGUE, _differentiate_fast_gelu)
def fast_gelu(input: Tensor) -> Tensor:
    x = _to_float32(input)
    return convert_like(x * (x * _FAST_GELU_SLOPE).sigmoid(), input)


@define("npu_fast_gelu_backward(Tensor grad, Tensor input) -> Tensor", Fusion.EPILOGUE)
def fast_gelu_backward(grad: Tensor, input: Tensor) -> Tensor:
    return convert_like(_to_float32(grad) * _compute_silu_derivative(_to_float32(input) * _FAST_GELU_SLOPE), input)


def _differentiate_silu(grad: Tensor, results: Any, input: Tensor) -> dict[str, Tensor]:
    return {"input": torch.ops.npu.npu_silu_backward(grad, input, results[0])}


@define("npu_silu(Tensor input) -> Tensor", Fusion.EPILOGUE, _differentiate_silu)
def silu(input: Tensor) -> Tensor:
    return convert_like(F.silu(_to_float32(input)), input)


@define("npu_silu_backward(Tensor grad_output, Tensor x0, Tensor x1) -> Tensor", Fusion.EPILOGUE)
def silu_backward(grad_output: Tensor, x0: Tensor, x1: Tensor) -> Tensor:
    """`x0` is the input. The derivative does not need `x1`, the result."""
    return convert_like(_to_float32(grad_output) * _compute_silu_derivative(_to_float32(x0)), grad_output)


def _differentiate_swiglu(grad: Tensor, _results: Any, input: Tensor, dim: int) -> dict[str, Tensor]:
    return {"input": torch.ops.npu.npu_swiglu_backward(grad, input, dim)}


@define("npu_swiglu(Tensor input, int dim=-1) -> Tensor", Fusion.KERNEL, _differentiate_swiglu)
def swiglu(input: Tensor, dim: int) -> Tensor:
    gate, value = map(_to_float32, split_halves(input, dim))
    return (F.silu(gate) * value).to(input.dtype).contiguous()


@define("npu_swiglu_backward(Tensor grad_output, Tensor input, int dim=-1) -> Tensor", Fusion.KERNEL)
def swiglu_backward(grad_output: Tensor, input: Tensor, dim: int) -> Tensor:
    grad, gate, value = map(_to_float32, (grad_output, *split_halves(input, dim)))
    halves = grad * value * _compute_silu_derivative(gate), grad * F.silu(gate)
    return convert_like(torch.cat([half.to(input.dtype) for half in halves], dim), input)


@define(
    "npu_clipped_swiglu(Tensor x, *, Tensor? group_index=None, int dim=-1, float alpha=1.702, float limit=7.0,"
    " float bias=1.0, bool interleaved=True) -> Tensor",
    Fusion.KERNEL,
)
def clipped_swiglu(x: Tensor, dim: int, alpha: float, limit: float, bias: float, interleaved: bool) -> Tensor:
    # The documentation interleaves the flattened trailing dimensions, which is ambiguous for any other `dim`.
    require(not interleaved or dim in (-1, x.dim() - 1), f"dim=-1 with interleaved=True, but got dim={dim}")
    gate, value = map(_to_float32, (split_interleaved if interleaved else split_halves)(x, dim))
    gate = gate.clamp(max=limit)
    return (gate * (gate * alpha).sigmoid() * (value.clamp(-limit, limit) + bias)).to(x.dtype).contiguous()


@define("npu_gelu_mul(Tensor input, *, str approximate='none') -> Tensor", Fusion.KERNEL)
def gelu_mul(input: Tensor, approximate: str) -> Tensor:
    gate, value = map(_to_float32, split_halves(input, -1))
    return (gelu(gate, approximate) * value).to(input.dtype).contiguous()


@define(
    "npu_geglu(Tensor input, int dim=-1, int approximate=1, bool activate_left=False) -> (Tensor, Tensor)",
    Fusion.KERNEL,
    differentiate("npu_geglu", "input"),
)
def geglu(input: Tensor, dim: int, approximate: int, activate_left: bool) -> tuple[Tensor, Tensor]:
    require(approximate in (0, 1), f"approximate to be 0 or 1, but got {approximate}")
    left, right = map(_to_float32, split_halves(input, dim))
    gate, value = (left, right) if activate_left else (right, left)
    activated = gelu(gate, "tanh" if approximate else "none")
    return (activated * value).to(input.dtype).contiguous(), activated.to(input.dtype).contiguous()
