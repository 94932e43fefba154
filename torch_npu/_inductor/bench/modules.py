"""The modules of `library_steps` that `transformers` and `timm` do not provide."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class LoraLinear(nn.Module):
    def __init__(self, base: nn.Linear, rank: int) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False, dtype=base.weight.dtype)
        self.up = nn.Linear(rank, base.out_features, bias=False, dtype=base.weight.dtype)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.up(self.down(x)) * 2.0


def add_lora_adapters(model: nn.Module, rank: int) -> nn.Module:
    """Freeze `model`, and add a trainable adapter to each of its projections."""
    for module in list(model.requires_grad_(False).modules()):
        for name, child in module.named_children():
            if name.endswith("_proj"):
                setattr(module, name, LoraLinear(child, rank))
    return model


class DiffusionBlock(nn.Module):
    """A transformer block whose norms and residual gates are modulated by a condition, as in DiT."""

    def __init__(self, width: int, attention: nn.Module, mlp: nn.Module) -> None:
        super().__init__()
        self.branches = nn.ModuleList([attention, mlp])
        self.modulation = nn.Linear(width, 6 * width)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        modulations = self.modulation(F.silu(condition))[:, None].chunk(6, -1)
        for index, branch in enumerate(self.branches):
            shift, scale, gate = modulations[3 * index : 3 * index + 3]
            x = x + gate * branch(F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale) + shift)
        return x


def _build_mlp(*widths: int) -> nn.Sequential:
    return nn.Sequential(*(layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())))


class Recommender(nn.Module):
    """Embedding tables, their pairwise dot products and two MLPs, as in DLRM."""

    def __init__(self, dense_count: int, table_count: int, row_count: int, width: int) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(row_count, width) for _ in range(table_count))
        self.bottom = _build_mlp(dense_count, 512, 256, width)
        pairs = [row * (table_count + 1) + column for row in range(table_count + 1) for column in range(row)]
        self.register_buffer("pairs", torch.tensor(pairs))
        self.top = _build_mlp(width + len(pairs), 1024, 1024, 512, 256, 1)[:-1]

    def forward(self, dense: Tensor, ids: Tensor) -> Tensor:
        dense = self.bottom(dense)
        features = torch.stack([dense, *(table(ids[:, index]) for index, table in enumerate(self.tables))], 1)
        products = (features @ features.mT).flatten(1)[:, self.pairs] / features.shape[-1]
        return self.top(torch.cat([dense, products], 1)).squeeze(1)
