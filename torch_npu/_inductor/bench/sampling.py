"""The samplers of language models, as transformers and serving engines write them."""

import math

import torch
from torch import Tensor

from .workloads import FP32, Workload, randn

VOCABULARY_SIZE = 151_936  # of Qwen3


def mask_top_k(logits: Tensor, k: int) -> Tensor:
    return logits.masked_fill(logits < logits.topk(k).values[..., -1:], -math.inf)


def mask_top_p(logits: Tensor, p: float) -> Tensor:
    ascending, indices = logits.sort(stable=True)
    is_removed = ascending.softmax(-1).cumsum(-1) <= 1 - p
    is_removed[..., -1:] = False
    return logits.masked_fill(is_removed.scatter(-1, indices, is_removed), -math.inf)


def draw_by_exponential(probabilities: Tensor) -> Tensor:
    return (probabilities / torch.empty_like(probabilities).exponential_()).argmax(-1, keepdim=True)


def sample_from_top_k(logits: Tensor, k: int, p: float, temperature: float, noise: Tensor | None = None) -> Tensor:
    """`noise` has `k` exponential samples for each row, which make the result reproducible."""
    values, indices = (logits.float() / temperature).topk(k)
    probabilities = values.softmax(-1)
    probabilities = probabilities.masked_fill(probabilities.cumsum(-1) - probabilities > p, 0)
    slots = torch.multinomial(probabilities, 1) if noise is None else (probabilities / noise).argmax(-1, keepdim=True)
    return indices.gather(-1, slots)


def sample_by_masking(logits: Tensor, k: int, p: float, temperature: float) -> Tensor:
    return torch.multinomial(mask_top_p(mask_top_k(logits.float() / temperature, k), p).softmax(-1), 1)


def _create_workload(name: str, batch_size: int, k: int) -> Workload:
    def sample(logits: Tensor, noise: Tensor) -> Tensor:
        return sample_from_top_k(logits, k, 0.9, 0.8, noise)

    def create_inputs(device: str) -> tuple[Tensor, ...]:
        """The logits are float32, so that no two tie: the order of ties differs from eager's."""
        (logits,) = randn((batch_size, VOCABULARY_SIZE), dtype=FP32, scale=2)(device)
        return logits, torch.empty(batch_size, k, device=device).exponential_()

    return Workload("sampling", name, sample, create_inputs)


SAMPLING_WORKLOADS = [
    *(_create_workload(f"sample_batch_{batch_size}", batch_size, 50) for batch_size in (1, 16, 128)),
    _create_workload("sample_top_256", 16, 256),
]
