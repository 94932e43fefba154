"""Whole layers in plain PyTorch, at published models' sizes."""

import functools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils import _pytree as pytree

from . import models
from .fragments import Case, compute_decay_matrix, create_rotary_specs, rotate_pairs
from .models import Integers, Model, Normal, create_weight_spec
from .workloads import FP32, Workload, rms_norm, rotate, swiglu

type Weights = dict[str, Tensor]
STATE_SIZE, CHUNK_SIZE, CONV_WIDTH = 128, 128, 4  # of Mamba-2


def _split_heads(x: Tensor, m: Model) -> Tensor:
    return x.unflatten(-1, (-1, m.head_dim)).transpose(1, 2)


def _compute_attention(q: Tensor, k: Tensor, v: Tensor, cache: tuple[Tensor, ...]) -> Tensor:
    if not cache:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2).flatten(2)
    keys, values, free_slots = cache
    position = keys.shape[2] - 1 - free_slots
    keys.index_copy_(2, position, k)
    values.index_copy_(2, position, v)
    visible = torch.arange(keys.shape[2], device=q.device) <= position
    grouped = q.reshape(q.shape[0], keys.shape[1], -1, q.shape[-1])  # the query heads of a group are its rows
    return F.scaled_dot_product_attention(grouped, keys, values, visible[None, None, None]).reshape(q.shape[0], 1, -1)


def _create_cache_specs(m: Model, batch: int, length: int) -> tuple[Normal | Integers, ...]:
    shape = batch, m.kv_head_count, length, m.head_dim
    return (Normal(*shape), Normal(*shape), Integers(1, high=length // 8)) if length else ()


def build_llama_layer(m: Model, batch: int, length: int, cached: int = 0) -> Case:
    def fn(x: Tensor, w: Weights, cos: Tensor, sin: Tensor, *cache: Tensor) -> Tensor:
        hidden = rms_norm(x, w["input_norm"])
        q, k, v = (_split_heads(F.linear(hidden, w[name]), m) for name in "qkv")
        x = x + F.linear(_compute_attention(rotate(q, cos, sin), rotate(k, cos, sin), v, cache), w["out"])
        return x + F.linear(swiglu(rms_norm(x, w["mlp_norm"]), w["gate"], w["up"]), w["down"])

    weights = {
        "input_norm": Normal(m.hidden_size),
        "q": create_weight_spec(m.head_count * m.head_dim, m.hidden_size),
        "k": create_weight_spec(m.kv_head_count * m.head_dim, m.hidden_size),
        "v": create_weight_spec(m.kv_head_count * m.head_dim, m.hidden_size),
        "out": create_weight_spec(m.hidden_size, m.head_count * m.head_dim),
        "mlp_norm": Normal(m.hidden_size),
        "gate": create_weight_spec(m.ffn_size, m.hidden_size),
        "up": create_weight_spec(m.ffn_size, m.hidden_size),
        "down": create_weight_spec(m.hidden_size, m.ffn_size),
    }
    rotary, cache = create_rotary_specs(length, m.head_dim), _create_cache_specs(m, batch, cached)
    return fn, (Normal(batch, length, m.hidden_size), weights, *rotary, *cache)


def build_glm_layer(m: Model, batch: int, length: int, cached: int = 0) -> Case:
    widths = [count * m.head_dim for count in (m.head_count, m.kv_head_count, m.kv_head_count)]

    def fn(x: Tensor, w: Weights, cos: Tensor, sin: Tensor, *cache: Tensor) -> Tensor:
        qkv = F.linear(rms_norm(x, w["input_norm"]), w["qkv"], w["qkv_bias"])
        q, k, v = (_split_heads(projection, m) for projection in qkv.split(widths, -1))
        x = x + F.linear(_compute_attention(rotate_pairs(q, cos, sin), rotate_pairs(k, cos, sin), v, cache), w["out"])
        gate, up = F.linear(rms_norm(x, w["mlp_norm"]), w["gate_up"]).chunk(2, -1)
        return x + F.linear(F.silu(gate) * up, w["down"])

    weights = {
        "input_norm": Normal(m.hidden_size),
        "qkv": create_weight_spec(sum(widths), m.hidden_size),
        "qkv_bias": Normal(sum(widths), scale=0.1),
        "out": create_weight_spec(m.hidden_size, widths[0]),
        "mlp_norm": Normal(m.hidden_size),
        "gate_up": create_weight_spec(2 * m.ffn_size, m.hidden_size),
        "down": create_weight_spec(m.hidden_size, m.ffn_size),
    }
    rotary, cache = create_rotary_specs(length, m.head_dim // 4), _create_cache_specs(m, batch, cached)
    return fn, (Normal(batch, length, m.hidden_size), weights, *rotary, *cache)


def build_bert_layer(m: Model, batch: int, length: int) -> Case:
    """Build a layer without dropout, so that it is deterministic, and without a key bias, whose gradient is 0."""

    def fn(x: Tensor, w: Weights, padding: Tensor) -> Tensor:
        def linear(x: Tensor, name: str) -> Tensor:
            return F.linear(x, w[name], w.get(f"{name}_bias"))

        def norm(x: Tensor, name: str) -> Tensor:
            return F.layer_norm(x, (m.hidden_size,), w[name], w[f"{name}_bias"])

        q, k, v = (_split_heads(linear(x, name), m) for name in "qkv")
        attended = F.scaled_dot_product_attention(q, k, v, padding[:, None, None] > 0).transpose(1, 2).flatten(2)
        x = norm(x + linear(attended, "out"), "mlp_norm")
        return norm(x + linear(F.gelu(linear(x, "up")), "down"), "out_norm")

    weights = {name: create_weight_spec(m.hidden_size, m.hidden_size) for name in ("q", "k", "v", "out")}
    weights["up"] = create_weight_spec(m.ffn_size, m.hidden_size)
    weights["down"] = create_weight_spec(m.hidden_size, m.ffn_size)
    weights |= {"mlp_norm": Normal(m.hidden_size), "out_norm": Normal(m.hidden_size)}
    weights |= {f"{name}_bias": Normal(spec.shape[0], scale=0.1) for name, spec in weights.items() if name != "k"}
    return fn, (Normal(batch, length, m.hidden_size), weights, Integers(batch, length, high=10))


def _scan_state_space(x: Tensor, rates: Tensor, b_matrix: Tensor, c_matrix: Tensor) -> Tensor:
    """Compute Mamba-2's recurrence by chunks. `x` is [batch, head, chunk, position, feature]; heads share B and C."""
    cumulative_rates = rates.cumsum(-1)
    intra_chunk = ((c_matrix @ b_matrix.mT) * compute_decay_matrix(rates)).to(x.dtype) @ x
    chunk_states = (x * (cumulative_rates[..., -1:] - cumulative_rates).exp()[..., None].to(x.dtype)).mT @ b_matrix
    states = compute_decay_matrix(cumulative_rates[..., -1]).to(x.dtype) @ chunk_states.flatten(-2)
    initial_states = F.pad(states, (0, 0, 1, -1)).unflatten(-1, chunk_states.shape[-2:])
    return intra_chunk + (c_matrix @ initial_states.mT) * cumulative_rates.exp()[..., None].to(x.dtype)


def build_mamba_block(m: Model, batch: int, length: int) -> Case:
    conv_channels = m.ffn_size + 2 * STATE_SIZE

    def fn(x: Tensor, w: Weights) -> Tensor:
        projected = F.linear(rms_norm(x, w["input_norm"]), w["in"])
        gate, signal, steps = projected.split([m.ffn_size, conv_channels, m.head_count], -1)
        signal = F.conv1d(signal.mT, w["conv"], w["conv_bias"], padding=CONV_WIDTH - 1, groups=conv_channels)
        signal = F.silu(signal[..., :length]).mT.unflatten(1, (-1, CHUNK_SIZE))
        values, b_matrix, c_matrix = signal.split([m.ffn_size, STATE_SIZE, STATE_SIZE], -1)
        values = values.unflatten(-1, (m.head_count, -1)).permute(0, 3, 1, 2, 4)
        steps = F.softplus(steps.float() + w["step_bias"] - 3).mT.unflatten(-1, (-1, CHUNK_SIZE))
        rates = -steps * w["log_rate"].exp()[:, None, None]
        y = _scan_state_space(values * steps[..., None].to(x.dtype), rates, b_matrix[:, None], c_matrix[:, None])
        y = (y + values * w["skip"][:, None, None, None]).permute(0, 2, 3, 1, 4).reshape(gate.shape)
        return x + F.linear(rms_norm(y * F.silu(gate), w["out_norm"]), w["out"])

    weights = {
        "input_norm": Normal(m.hidden_size),
        "in": create_weight_spec(m.ffn_size + conv_channels + m.head_count, m.hidden_size),
        "conv": Normal(conv_channels, 1, CONV_WIDTH, scale=0.5),
        "conv_bias": Normal(conv_channels, scale=0.1),
        "step_bias": Normal(m.head_count, dtype=FP32),
        "log_rate": Normal(m.head_count, dtype=FP32),
        "skip": Normal(m.head_count),
        "out_norm": Normal(m.ffn_size),
        "out": create_weight_spec(m.hidden_size, m.ffn_size),
    }
    return fn, (Normal(batch, length, m.hidden_size), weights)


def create_step_workload(name: str, layer: Callable[[int, int], Case], batch: int, length: int) -> Workload:
    fn, specs = layer(batch, length)
    training = name.endswith("_train")
    weight_elements = sum(math.prod(spec.shape) for spec in pytree.tree_leaves(specs[1]) if len(spec.shape) == 2)
    flops = 2 * batch * length * weight_elements * (3 if training else 1)  # of the linear layers only
    return Workload("step", name, fn, models.create_input_factory(specs, training), flops, training)


def _create_decoder_workloads(name: str, layer: Callable[..., Case], m: Model) -> list[Workload]:
    return [
        create_step_workload(f"{name}_prefill", functools.partial(layer, m), 1, 2048),
        create_step_workload(f"{name}_decode", functools.partial(layer, m, cached=2048), 16, 1),
        create_step_workload(f"{name}_train", functools.partial(layer, m), 2, 2048),
    ]


STEP_WORKLOADS = [
    *_create_decoder_workloads("llama", build_llama_layer, models.LLAMA),
    *_create_decoder_workloads("glm", build_glm_layer, models.GLM),
    create_step_workload("bert_infer", functools.partial(build_bert_layer, models.BERT), 32, 512),
    create_step_workload("bert_train", functools.partial(build_bert_layer, models.BERT), 32, 512),
    create_step_workload("mamba_prefill", functools.partial(build_mamba_block, models.MAMBA), 4, 2048),
    create_step_workload("mamba_train", functools.partial(build_mamba_block, models.MAMBA), 4, 2048),
]
