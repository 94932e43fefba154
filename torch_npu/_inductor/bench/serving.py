"""Layers of quantized and mixture-of-experts inference, and chained matmuls, in plain PyTorch."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .models import LLAMA, QWEN_MOE
from .workloads import BF16, FP32, Workload, randn

INT4_GROUP_SIZE = 128
EXPERT_COUNT, EXPERTS_PER_TOKEN = 128, 8  # of Qwen3-30B-A3B


def _create_bytes(device: str, *shape: int) -> Tensor:
    return torch.randint(-127, 128, shape, dtype=torch.int8, device=device)


def _create_scales(device: str, *shape: int, dtype: torch.dtype = FP32) -> Tensor:
    return torch.rand(shape, device=device, dtype=dtype).add_(1).mul_(2e-4)


def _quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    scales = x.abs().amax(-1, keepdim=True).float().clamp(min=1e-6) / 127
    return (x / scales).round().to(torch.int8), scales


def _multiply_int8(x: Tensor, row_scales: Tensor, weight: Tensor, column_scales: Tensor) -> Tensor:
    return (torch._int_mm(x, weight.t()) * row_scales * column_scales).to(BF16)


def int8_mlp(x: Tensor, gate: tuple[Tensor, Tensor], up: tuple[Tensor, Tensor], down: tuple[Tensor, Tensor]) -> Tensor:
    quantized = _quantize_rows(x)
    hidden = F.silu(_multiply_int8(*quantized, *gate)) * _multiply_int8(*quantized, *up)
    return x + _multiply_int8(*_quantize_rows(hidden), *down)


def _create_int8_mlp(name: str, token_count: int) -> Workload:
    hidden, ffn = LLAMA.hidden_size, LLAMA.ffn_size

    def create_inputs(device: str) -> tuple[object, ...]:
        shapes = (ffn, hidden), (ffn, hidden), (hidden, ffn)
        weights = ((_create_bytes(device, *shape), _create_scales(device, shape[0])) for shape in shapes)
        return *randn((token_count, hidden))(device), *weights

    # An int8 product takes half the time of one in a half type. Rounding moves some activations by one step.
    return Workload("serving", name, int8_mlp, create_inputs, 3 * token_count * hidden * ffn, tolerance_factor=4)


def int8_weight_linear(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    return F.linear(x, weight.to(x.dtype) * scales)


def int4_linear(x: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
    values = torch.stack([packed & 15, packed >> 4], -1).view(*scales.shape, -1)
    return F.linear(x, ((values.to(x.dtype) - 8) * scales[..., None]).flatten(1))


def _create_quantized_linear(name: str, fn: Callable[..., Tensor], token_count: int) -> Workload:
    n, k, is_int4 = LLAMA.ffn_size, LLAMA.hidden_size, fn is int4_linear

    def create_inputs(device: str) -> tuple[Tensor, ...]:
        weight = _create_bytes(device, n, k // 2).view(torch.uint8) if is_int4 else _create_bytes(device, n, k)
        scales = _create_scales(device, n, k // INT4_GROUP_SIZE if is_int4 else 1, dtype=BF16)
        return *randn((token_count, k))(device), weight, scales

    return Workload("serving", name, fn, create_inputs, 2 * token_count * n * k)


def apply_experts(x: Tensor, router_logits: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    weights, experts = router_logits.softmax(-1).topk(EXPERTS_PER_TOKEN)
    sorted_experts, order = experts.flatten().sort()
    bins = torch.arange(len(down), device=x.device)
    offsets = (sorted_experts <= bins[:, None]).sum(1, dtype=torch.int32)
    gate, up = torch._grouped_mm(x[order // EXPERTS_PER_TOKEN], gate_up.mT, offsets).chunk(2, -1)
    rows = torch._grouped_mm(F.silu(gate) * up, down.mT, offsets)[order.argsort()]
    weights = weights / weights.sum(-1, keepdim=True)
    return (rows.view(*weights.shape, -1) * weights[..., None]).sum(1).to(x.dtype)


def _create_experts(name: str, token_count: int) -> Workload:
    hidden, ffn = QWEN_MOE.hidden_size, QWEN_MOE.ffn_size

    def create_inputs(device: str) -> tuple[Tensor, ...]:
        weights = randn((EXPERT_COUNT, 2 * ffn, hidden), (EXPERT_COUNT, hidden, ffn), scale=0.02)(device)
        logits = randn((token_count, EXPERT_COUNT), dtype=FP32)(device)
        return *randn((token_count, hidden))(device), *logits, *weights

    flop_count = 6 * token_count * EXPERTS_PER_TOKEN * hidden * ffn
    return Workload("serving", name, apply_experts, create_inputs, flop_count, is_whole_model=True)


SERVING_WORKLOADS = [
    _create_int8_mlp("int8_mlp_decode", 32),
    _create_int8_mlp("int8_mlp_prefill", 2048),
    _create_quantized_linear("int8_weight_decode", int8_weight_linear, 16),
    _create_quantized_linear("int4_decode", int4_linear, 16),
    _create_quantized_linear("int4_one_token", int4_linear, 1),
    _create_experts("experts_decode", 64),
    Workload(
        "chain",
        "lora_update",
        lambda x, down, up, base: base + 2 * F.linear(F.linear(x, down), up),
        randn((4096, 4096), (16, 4096), (4096, 16), (4096, 4096), scale=0.1),
    ),
    Workload(
        "chain",
        "linear_attention_chunks",
        lambda q, k, v, decay: (q @ k.mT * decay).tril() @ v,
        randn(*[(2048, 64, 128)] * 3, (64, 64), scale=0.3),
    ),
]
