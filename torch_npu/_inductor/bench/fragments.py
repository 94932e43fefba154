"""The subgraphs between the large matmuls of real models. Each builder returns a function and its input specs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import models
from .models import Integers, Model, Normal, Stage, create_weight_spec
from .workloads import FP32, rms_norm, rotate

type Case = tuple[Callable[..., Any], tuple[Any, ...]]
type Builder = Callable[[Any, int, int], Case]  # from a model, a batch size and a sequence length


@dataclass(frozen=True)
class Fragment:
    build: Builder
    sources: Sequence[Model | Stage]
    supports_training: bool
    batch: int  # the usual sizes
    length: int


FRAGMENTS: list[Fragment] = []
_DECODERS = (models.LLAMA, models.GLM, models.QWEN, models.QWEN3, models.PHI)
_LAYER_NORM_MODELS = (models.GPT2, models.BERT, models.BERT_LARGE, models.WHISPER)
_ENCODERS = (models.BERT, models.BERT_LARGE)


def register_fragment(
    *sources: Model | Stage, supports_training: bool = True, batch: int = 2, length: int = 2048
) -> Callable[[Builder], Builder]:
    def register(build: Builder) -> Builder:
        FRAGMENTS.append(Fragment(build, sources, supports_training, batch, length))
        return build

    return register


# Norms.


@register_fragment(*_DECODERS)
def add_rms_norm(m: Model, b: int, s: int) -> Case:
    def fn(x: Tensor, residual: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        hidden = x + residual
        return rms_norm(hidden, scale), hidden

    return fn, (Normal(b, s, m.hidden_size), Normal(b, s, m.hidden_size), Normal(m.hidden_size))


@register_fragment(models.GEMMA)
def sandwich_norm(m: Model, b: int, s: int) -> Case:
    def norm(x: Tensor, scale: Tensor) -> Tensor:
        return rms_norm(x.float(), 1 + scale.float()).type_as(x)

    def fn(x: Tensor, residual: Tensor, post_scale: Tensor, pre_scale: Tensor) -> tuple[Tensor, Tensor]:
        hidden = residual + norm(x, post_scale)
        return norm(hidden, pre_scale), hidden

    return fn, (Normal(b, s, m.hidden_size), Normal(b, s, m.hidden_size), Normal(m.hidden_size), Normal(m.hidden_size))


@register_fragment(*_LAYER_NORM_MODELS, batch=16, length=512)
def add_layer_norm(m: Model, b: int, s: int) -> Case:
    def fn(x: Tensor, residual: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
        return F.layer_norm(x + residual, (m.hidden_size,), scale, bias)

    return fn, (Normal(b, s, m.hidden_size), Normal(b, s, m.hidden_size), Normal(m.hidden_size), Normal(m.hidden_size))


@register_fragment(models.DIT, batch=16, length=256)
def modulated_norm(m: Model, b: int, s: int) -> Case:
    def fn(x: Tensor, update: Tensor, modulation: Tensor) -> tuple[Tensor, Tensor]:
        gate, shift, scale = modulation[:, None].chunk(3, -1)
        x = x + gate * update
        return F.layer_norm(x, (m.hidden_size,)) * (1 + scale) + shift, x

    return fn, (Normal(b, s, m.hidden_size), Normal(b, s, m.hidden_size), Normal(b, 3 * m.hidden_size))


@register_fragment(models.MAMBA)
def gated_norm(m: Model, b: int, s: int) -> Case:
    def fn(x: Tensor, gate: Tensor, scale: Tensor) -> Tensor:
        return rms_norm(x * F.silu(gate), scale)

    return fn, (Normal(b, s, m.ffn_size), Normal(b, s, m.ffn_size), Normal(m.ffn_size))


# Activations.


@register_fragment(*_DECODERS)
def silu_and_mul(m: Model, b: int, s: int) -> Case:
    def fn(gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, -1)
        return F.silu(gate) * up

    return fn, (Normal(b, s, 2 * m.ffn_size),)


@register_fragment(models.GEMMA)
def geglu(m: Model, b: int, s: int) -> Case:
    return lambda gate, up: F.gelu(gate, approximate="tanh") * up, (Normal(b, s, m.ffn_size), Normal(b, s, m.ffn_size))


@register_fragment(models.GPT2, batch=8, length=1024)
def bias_gelu(m: Model, b: int, s: int) -> Case:
    def fn(x: Tensor, bias: Tensor) -> Tensor:
        x = x + bias
        return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))

    return fn, (Normal(b, s, m.ffn_size), Normal(m.ffn_size))


# Attention inputs and scores.


def rotate_pairs(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply GLM's rotary embedding, which rotates adjacent pairs in the first half of each head."""
    rotary, passthrough = x.chunk(2, -1)
    even, odd = rotary[..., 0::2], rotary[..., 1::2]
    rotated = torch.stack((even * cos - odd * sin, odd * cos + even * sin), -1)
    return torch.cat((rotated.flatten(-2), passthrough), -1)


def create_rotary_specs(length: int, count: int) -> tuple[Normal, Normal]:
    return Normal(length, count, scale=0.7, frozen=True), Normal(length, count, scale=0.7, frozen=True)


@register_fragment(models.LLAMA, models.QWEN, models.PHI, models.GEMMA)
def rotary_qk(m: Model, b: int, s: int) -> Case:
    def fn(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return rotate(q.transpose(1, 2), cos, sin), rotate(k.transpose(1, 2), cos, sin)

    qk = Normal(b, s, m.head_count, m.head_dim), Normal(b, s, m.kv_head_count, m.head_dim)
    return fn, (*qk, *create_rotary_specs(s, m.head_dim))


@register_fragment(models.GLM)
def rotary_pairs(m: Model, b: int, s: int) -> Case:
    def fn(q: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return rotate_pairs(q.transpose(1, 2), cos, sin)

    return fn, (Normal(b, s, m.head_count, m.head_dim), *create_rotary_specs(s, m.head_dim // 4))


@register_fragment(models.QWEN3, models.QWEN_MOE)
def norm_and_rotary(m: Model, b: int, s: int) -> Case:
    def fn(q: Tensor, scale: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return rotate(rms_norm(q, scale).transpose(1, 2), cos, sin)

    return fn, (Normal(b, s, m.head_count, m.head_dim), Normal(m.head_dim), *create_rotary_specs(s, m.head_dim))


@register_fragment(models.LLAMA, models.GLM, models.QWEN)
def repeat_kv(m: Model, b: int, s: int) -> Case:
    def fn(k: Tensor) -> Tensor:
        return k.transpose(1, 2)[:, :, None].expand(-1, -1, m.head_count // m.kv_head_count, -1, -1).flatten(1, 2)

    return fn, (Normal(b, s, m.kv_head_count, m.head_dim),)


@register_fragment(*_LAYER_NORM_MODELS, batch=8, length=512)
def masked_softmax(m: Model, b: int, s: int) -> Case:
    def fn(scores: Tensor, padding: Tensor) -> Tensor:
        scores = (scores * m.head_dim**-0.5).masked_fill(padding[:, None, None] == 0, torch.finfo(scores.dtype).min)
        return scores.softmax(-1, dtype=torch.float32).to(scores.dtype)

    return fn, (Normal(b, m.head_count, s, s, scale=8), Integers(b, s, high=10))


@register_fragment(models.GPT2, batch=8, length=1024)
def split_heads(m: Model, b: int, s: int) -> Case:
    def fn(qkv: Tensor, bias: Tensor) -> list[Tensor]:
        return [x.unflatten(-1, (m.head_count, -1)).transpose(1, 2).contiguous() for x in (qkv + bias).chunk(3, -1)]

    return fn, (Normal(b, s, 3 * m.hidden_size), Normal(3 * m.hidden_size))


# Embeddings, losses and sampling.


@register_fragment(*_ENCODERS, batch=16, length=512)
def embeddings(m: Model, b: int, s: int) -> Case:
    def fn(tokens: Tensor, word_embeddings: Tensor, positions: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
        return F.layer_norm(F.embedding(tokens, word_embeddings) + positions, (m.hidden_size,), scale, bias)

    tables = Normal(m.vocab_size, m.hidden_size), Normal(s, m.hidden_size)
    return fn, (Integers(b, s, high=m.vocab_size), *tables, Normal(m.hidden_size), Normal(m.hidden_size))


@register_fragment(*_ENCODERS, batch=32, length=512)
def mean_pooling(m: Model, b: int, s: int) -> Case:
    def fn(hidden: Tensor, padding: Tensor) -> Tensor:
        keep = (padding > 0)[..., None].to(hidden.dtype)
        return F.normalize((hidden * keep).sum(1) / keep.sum(1).clamp(min=1), dim=-1)

    return fn, (Normal(b, s, m.hidden_size), Integers(b, s, high=10))


@register_fragment(models.GPT2, models.PHI, models.QWEN, batch=1, length=256)
def next_token_loss(m: Model, b: int, s: int) -> Case:
    def fn(logits: Tensor, tokens: Tensor) -> Tensor:
        labels = F.pad(tokens, (0, 1), value=-100)[:, 1:]
        return F.cross_entropy(logits.float().flatten(0, 1), labels.flatten())

    return fn, (Normal(b, s, m.vocab_size), Integers(b, s, high=m.vocab_size))


@register_fragment(models.GEMMA, batch=1, length=128)
def capped_log_probs(m: Model, b: int, s: int) -> Case:
    def fn(logits: Tensor, tokens: Tensor) -> Tensor:
        return (30 * torch.tanh(logits.float() / 30)).log_softmax(-1).gather(-1, tokens)

    return fn, (Normal(b, s, m.vocab_size, scale=4), Integers(b, s, 1, high=m.vocab_size))


@register_fragment(models.BERT, models.GPT2, batch=2, length=256)
def distillation_loss(m: Model, b: int, s: int) -> Case:
    def fn(student: Tensor, teacher: Tensor) -> Tensor:
        log_probs, target_probs = (student.float() / 2).log_softmax(-1), (teacher.float() / 2).softmax(-1)
        return F.kl_div(log_probs, target_probs, reduction="batchmean")

    return fn, (Normal(b, s, m.vocab_size), Normal(b, s, m.vocab_size, frozen=True))


@register_fragment(*_DECODERS, supports_training=False, batch=32)
def greedy_sampling(m: Model, b: int, s: int) -> Case:
    def fn(logits: Tensor) -> tuple[Tensor, Tensor]:
        return logits.argmax(-1), (logits.float() / 0.7).log_softmax(-1)

    return fn, (Normal(b, m.vocab_size, scale=4),)


@register_fragment(models.LLAMA, supports_training=False, batch=16)
def position_ids(m: Model, b: int, s: int) -> Case:
    def fn(padding: Tensor) -> Tensor:
        keep = (padding > 0).long()
        return (keep.cumsum(-1) - 1).masked_fill(keep == 0, 1)

    return fn, (Integers(b, s, high=10),)


# Experts, state spaces, small matmuls and optimizers.


@register_fragment(models.QWEN_MOE)
def route_to_experts(m: Model, b: int, s: int) -> Case:
    def fn(logits: Tensor) -> Tensor:
        expert_weights = logits.softmax(-1).topk(8).values
        return expert_weights / expert_weights.sum(-1, keepdim=True)

    return fn, (Normal(b, s, 128, dtype=FP32),)


@register_fragment(models.QWEN_MOE, length=1024)
def combine_experts(m: Model, b: int, s: int) -> Case:
    def fn(outputs: Tensor, expert_weights: Tensor, residual: Tensor) -> Tensor:
        return residual + (outputs * expert_weights[..., None]).sum(2)

    return fn, (Normal(b, s, 8, m.hidden_size), Normal(b, s, 8), Normal(b, s, m.hidden_size))


def compute_decay_matrix(rates: Tensor) -> Tensor:
    """Return a matrix whose element [i, j] is the decay from position j to i, or 0 if i < j."""
    total = rates.cumsum(-1)
    is_causal = torch.ones(rates.shape[-1], rates.shape[-1], dtype=torch.bool, device=rates.device).tril()
    return (total[..., :, None] - total[..., None, :]).masked_fill(~is_causal, float("-inf")).exp()


@register_fragment(models.MAMBA, batch=8)
def chunk_decay(m: Model, b: int, s: int) -> Case:
    return lambda steps: compute_decay_matrix(-0.1 * F.softplus(steps)), (Normal(b, m.head_count, 256, dtype=FP32),)


@register_fragment(*_DECODERS)
def lora_update(m: Model, b: int, s: int) -> Case:
    def fn(x: Tensor, base: Tensor, down: Tensor, up: Tensor) -> Tensor:
        return base + F.linear(F.linear(x, down), up) * 2

    weights = create_weight_spec(16, m.hidden_size), create_weight_spec(m.hidden_size, 16)
    return fn, (Normal(b, s, m.hidden_size), Normal(b, s, m.hidden_size), *weights)


@register_fragment(*_LAYER_NORM_MODELS, batch=8, length=512)
def feed_forward(m: Model, b: int, s: int) -> Case:
    def fn(x: Tensor, up: Tensor, up_bias: Tensor, down: Tensor, down_bias: Tensor) -> Tensor:
        return x + F.linear(F.gelu(F.linear(x, up, up_bias)), down, down_bias)

    up, down = create_weight_spec(m.ffn_size, m.hidden_size), create_weight_spec(m.hidden_size, m.ffn_size)
    weights = up, Normal(m.ffn_size), down, Normal(m.hidden_size)
    return fn, (Normal(b, s, m.hidden_size), *weights)


@register_fragment(*_DECODERS, supports_training=False)
def scale_per_token(m: Model, b: int, s: int) -> Case:
    def fn(x: Tensor) -> tuple[Tensor, Tensor]:
        scale = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-8) / 448
        return (x.float() / scale).clamp(-448, 448).to(x.dtype), scale

    return fn, (Normal(b, s, m.hidden_size),)


@register_fragment(*_DECODERS, supports_training=False, batch=1)
def adamw_update(m: Model, b: int, s: int) -> Case:
    def fn(parameter: Tensor, grad: Tensor, mean: Tensor, deviation: Tensor) -> tuple[Tensor, ...]:
        grad = grad * (grad.norm() + 1e-6).reciprocal().clamp(max=1)
        mean, variance = mean.lerp(grad, 0.1), 0.999 * deviation.square() + 0.001 * grad.square()
        return parameter * (1 - 1e-5) - 1e-3 * mean / (variance.sqrt() + 1e-8), mean, variance

    return fn, tuple(Normal(b, s, m.hidden_size, dtype=FP32) for _ in range(4))


# Images. They have no sequence length.


def create_image_spec(m: Stage, batch: int) -> Normal:
    return Normal(batch, m.channels, m.resolution, m.resolution)


@register_fragment(*models.RESNET, batch=32)
def batch_norm_add_relu(m: Stage, b: int, s: int) -> Case:
    def fn(x: Tensor, shortcut: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
        return (F.batch_norm(x, None, None, scale, bias, training=True) + shortcut).relu()

    return fn, (create_image_spec(m, b), create_image_spec(m, b), Normal(m.channels), Normal(m.channels))


@register_fragment(*models.RESNET, batch=32)
def relu_and_pool(m: Stage, b: int, s: int) -> Case:
    return lambda x: F.adaptive_avg_pool2d(x.relu(), 1).flatten(1), (create_image_spec(m, b),)


@register_fragment(*models.UNET, batch=8)
def group_norm_silu(m: Stage, b: int, s: int) -> Case:
    def fn(x: Tensor, time: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
        return F.silu(F.group_norm(x + time[..., None, None], 32, scale, bias))

    return fn, (create_image_spec(m, b), Normal(b, m.channels), Normal(m.channels), Normal(m.channels))


@register_fragment(*models.UNET, batch=2)
def join_and_upsample(m: Stage, b: int, s: int) -> Case:
    specs = create_image_spec(m, b), create_image_spec(m, b)
    return lambda x, skip: F.interpolate(torch.cat((x, skip), 1), scale_factor=2.0), specs


@register_fragment(*models.CONVNEXT, batch=64)
def channel_norm(m: Stage, b: int, s: int) -> Case:
    def fn(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
        return F.layer_norm(x.permute(0, 2, 3, 1), (m.channels,), scale, bias)

    return fn, (create_image_spec(m, b), Normal(m.channels), Normal(m.channels))


@register_fragment(*models.EFFICIENTNET, batch=32)
def squeeze_and_excite(m: Stage, b: int, s: int) -> Case:
    def fn(x: Tensor, down: Tensor, up: Tensor) -> Tensor:
        x = F.silu(x)
        return x * F.linear(F.silu(F.linear(x.mean((2, 3)), down)), up).sigmoid()[..., None, None]

    weights = create_weight_spec(m.channels // 24, m.channels), create_weight_spec(m.channels, m.channels // 24)
    return fn, (create_image_spec(m, b), *weights)


@register_fragment(*models.SWIN, batch=64)
def shifted_windows(m: Stage, b: int, s: int) -> Case:
    def fn(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
        x = F.layer_norm(x, (m.channels,), scale, bias).roll((-3, -3), (1, 2))
        return x.unflatten(2, (-1, 7)).unflatten(1, (-1, 7)).transpose(2, 3).reshape(-1, 49, m.channels)

    return fn, (Normal(b, m.resolution, m.resolution, m.channels), Normal(m.channels), Normal(m.channels))
