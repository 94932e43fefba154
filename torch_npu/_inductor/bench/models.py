"""The sizes of published models, and specifications of random input tensors."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

from .workloads import BF16, Inputs


@dataclass(frozen=True)
class Model:
    name: str
    hidden_size: int
    ffn_size: int
    head_count: int
    kv_head_count: int
    head_dim: int
    vocab_size: int


LLAMA = Model("llama3_8b", 4096, 14336, 32, 8, 128, 128256)
LLAMA_1B = Model("llama3.2_1b", 2048, 8192, 32, 8, 64, 128256)
GLM = Model("glm4_9b", 4096, 13696, 32, 2, 128, 151552)
QWEN = Model("qwen2_0.5b", 896, 4864, 14, 2, 64, 151936)
QWEN3 = Model("qwen3_4b", 2560, 9728, 32, 8, 128, 151936)
PHI = Model("phi3_mini", 3072, 8192, 32, 32, 96, 32064)
GEMMA = Model("gemma2_2b", 2304, 9216, 8, 4, 256, 256000)
GPT2 = Model("gpt2", 768, 3072, 12, 12, 64, 50257)
BERT = Model("bert_base", 768, 3072, 12, 12, 64, 30522)
BERT_LARGE = Model("bert_large", 1024, 4096, 16, 16, 64, 30522)
WHISPER = Model("whisper_large", 1280, 5120, 20, 20, 64, 51865)
DIT = Model("dit_xl", 1152, 4608, 16, 16, 72, 0)
QWEN_MOE = Model("qwen3_30b_a3b", 2048, 768, 32, 4, 128, 151936)
MAMBA = Model("mamba2_370m", 1024, 2048, 32, 1, 64, 50288)


@dataclass(frozen=True)
class Stage:
    """One resolution of an image model."""

    name: str
    channels: int
    resolution: int


RESNET = (Stage("resnet50_1", 256, 56), Stage("resnet50_3", 1024, 14), Stage("resnet50_4", 2048, 7))
UNET = (Stage("sd_unet_1", 320, 64), Stage("sd_unet_2", 640, 32), Stage("sd_unet_3", 1280, 16))
CONVNEXT = (Stage("convnext_t_1", 96, 56), Stage("convnext_t_3", 384, 14))
SWIN = (Stage("swin_t_1", 96, 56), Stage("swin_t_2", 192, 28))
EFFICIENTNET = (Stage("efficientnet_b0_2", 144, 56), Stage("efficientnet_b0_5", 672, 14))


class DynamicSize(int):
    """A size that the compiler may not specialize on."""


class Normal:
    """A normally distributed tensor. In training it requires a gradient, unless it is `frozen`."""

    def __init__(self, *shape: int, dtype: torch.dtype = BF16, scale: float = 1.0, frozen: bool = False) -> None:
        self.shape, self.dtype, self.scale, self.frozen = shape, dtype, scale, frozen

    def build(self, device: str, training: bool) -> torch.Tensor:
        tensor = torch.randn(self.shape, dtype=self.dtype, device=device).mul_(self.scale)
        return tensor.requires_grad_(training and not self.frozen)


class Integers:
    def __init__(self, *shape: int, high: int) -> None:
        self.shape, self.high = shape, high

    def build(self, device: str, training: bool) -> torch.Tensor:
        return torch.randint(self.high, self.shape, device=device)


def create_weight_spec(out_features: int, in_features: int, frozen: bool = False) -> Normal:
    return Normal(out_features, in_features, scale=in_features**-0.5, frozen=frozen)


def create_input_factory(specs: tuple[Any, ...], training: bool) -> Inputs:
    def build(spec: Normal | Integers, device: str) -> torch.Tensor:
        tensor = spec.build(device, training)
        for dim, size in enumerate(spec.shape):
            if isinstance(size, DynamicSize):
                torch._dynamo.maybe_mark_dynamic(tensor, dim)
        return tensor

    return lambda device: pytree.tree_map(lambda spec: build(spec, device), specs)
