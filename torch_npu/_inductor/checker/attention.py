"""The reference for FlexAttention: the dense score matrix, with autograd for the gradients."""

import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from .evaluator import Evaluator

type View = tuple[str, Sequence[int], Sequence[int], int]  # a buffer, sizes, strides and an offset
LOG2_E = math.log2(math.e)  # PyTorch's attention operators keep logarithms in base 2


def _get_view(memory: Tensor, view: View) -> Tensor:
    _, sizes, strides, offset = view
    return memory.as_strided(sizes, strides, memory.storage_offset() + offset)


def _is_block_listed(counts: Tensor, indices: Tensor, row: Tensor, column: Tensor) -> Tensor:
    """Return, for each score, whether its block (`row`, `column`) is in a BlockMask's list."""
    padding_index = int(column.max()) + 1
    in_use = torch.arange(indices.shape[-1]) < counts[..., None]
    blocks = torch.zeros([*indices.shape[:-1], padding_index + 1], dtype=torch.bool)
    blocks.scatter_(-1, indices.long().where(in_use, padding_index).clamp(0, padding_index), True)
    return blocks[..., row[0, 0], column[0, 0]]


def run_attention(
    r: Evaluator,
    views: Mapping[str, View],
    dtype: torch.dtype,
    scale: float,
    score_mod: Callable[..., Tensor],
    mask_mod: Callable[..., Tensor],
    block_sizes: tuple[int, int],
    block_lists: Sequence[View],
    captured_gradients: Sequence[tuple[View, View]],
) -> None:
    """`block_lists` are the counts and indices of the partial blocks, then of the full ones."""
    tensors = {name: _get_view(r.memory[view[0]], view) for name, view in views.items()}
    lists = [_get_view(r.memory[view[0]], view) for view in block_lists]
    backward = "dq" in tensors
    q, k, v = (tensors[name].clone().requires_grad_(backward) for name in "qkv")
    for (name, *_), _ in captured_gradients:
        r.memory[name] = r.memory[name].detach().clone().requires_grad_()
    batch_size, head_count, query_length, _ = q.shape
    positions = [axis.int() for axis in r.create_axes([batch_size, head_count, query_length, k.shape[2]], [])]

    mask = mask_mod(*positions).bool()
    if lists:
        block = positions[2] // block_sizes[0], positions[3] // block_sizes[1]
        partial, *full = (_is_block_listed(*pair, *block) for pair in zip(lists[::2], lists[1::2]))
        mask = mask & partial | full[0] if full else mask & partial
    with torch.enable_grad():
        keys, values = (x.repeat_interleave(head_count // x.shape[1], 1) for x in (k, v))
        products = (q @ keys.mT * scale).where(mask, 0)  # score_mod's derivative may be NaN at a masked score
        scores = score_mod(products, *positions).to(q.dtype).expand(products.shape).where(mask, -math.inf)
        row_max = scores.detach().amax(-1, keepdim=True)
        is_masked_row = row_max == -math.inf
        weights = (scores - row_max.masked_fill(is_masked_row, 0)).exp()
        row_sum = weights.sum(-1, keepdim=True).masked_fill(is_masked_row, 1)
        out, lse = r.cast(weights, dtype) @ values / row_sum, (row_max + row_sum.log())[..., 0] * LOG2_E
    results = {"out": out, "lse": lse, "max_scores": row_max[..., 0] * LOG2_E}
    if backward:
        roots = {name: results[name[1:]] for name in ("dout", "dlse") if name in tensors}
        leaves = [q, k, v, *(r.memory[captured[0]] for captured, _ in captured_gradients)]
        grad_outputs = [tensors[name] for name in roots]
        dq, dk, dv, *grads = torch.autograd.grad(list(roots.values()), leaves, grad_outputs, materialize_grads=True)
        results = {"dq": dq, "dk": dk, "dv": dv}
        for (captured, target), gradient in zip(captured_gradients, grads):
            _get_view(r.memory[target[0]], target).add_(_get_view(gradient, captured))
    for name in results.keys() & tensors.keys():
        tensors[name].copy_(results[name].detach())
