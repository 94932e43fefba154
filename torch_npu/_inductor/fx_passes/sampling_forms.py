"""Draws from a categorical distribution, in operators that compile to few kernels. Each returns a column of indices.

Counts and indices are float32, whose arithmetic every chip vectorizes, so a row has at most `MAX_ROW_LENGTH` elements.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

MAX_ROW_LENGTH = 2**24
_MIN_NOISE = 2.0**-25  # half of the resolution of `torch.rand`
_INVALID_WEIGHTS = "multinomial: a row of probabilities has NaN, infinity or a negative element, or its sum is 0"


@torch.library.custom_op("npu_inductor::assert_elements", mutates_args=())
def assert_elements(x: Tensor, condition: Tensor, message: str) -> Tensor:
    """Return `x` if `condition`, which has its shape, is true everywhere. A kernel checks it with no reduction."""
    torch._assert_async(condition.all(), message)
    return x.clone()


def _compute_topk_with_ties(x: Tensor, k: int, block_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return `x.topk(k)`, and how many elements of each block equal the last value. The blocks end with the row."""
    values, indices = x.topk(k)
    return values, indices, _to_blocks(x == values[..., -1:], block_size).sum(-1, dtype=torch.float32)


topk_with_ties = torch.library.custom_op("npu_inductor::topk_with_ties", _compute_topk_with_ties, mutates_args=())


@topk_with_ties.register_fake
def _allocate_results(x: Tensor, k: int, block_size: int) -> tuple[Tensor, Tensor, Tensor]:
    *rows, length = x.shape
    tie_counts = x.new_empty(*rows, length // block_size, dtype=torch.float32)
    return x.new_empty(*rows, k), x.new_empty(*rows, k, dtype=torch.int64), tie_counts


assert_elements.register_fake(lambda x, condition, message: torch.empty_like(x))


class TopP(NamedTuple):
    """The filter that removes the least likely elements, in the order of a stable ascending sort."""

    max_removed_mass: float
    min_kept_count: int


def _to_blocks(x: Tensor, block_size: int) -> Tensor:
    return x[..., x.shape[-1] % block_size :].unflatten(-1, (-1, block_size))


def _gather_block(blocks: Tensor, index: Tensor) -> Tensor:
    return blocks.gather(-2, index.long()[..., None].expand(*index.shape, blocks.shape[-1])).squeeze(-2)


def _sum_rows(x: Tensor) -> Tensor:
    return x.float().sum(-1, keepdim=True)


def _divide_by_noise(weights: Tensor) -> Tensor:
    """Divide by positive exponential samples. An element is then the largest with a probability of its weight."""
    uniform = torch.rand(weights.shape, dtype=torch.float32, device=weights.device)
    return weights / uniform.clamp(min=_MIN_NOISE).log().neg().clamp(min=_MIN_NOISE)


def _draw_fraction(like: Tensor) -> Tensor:
    """Return one uniform sample from [0, 1) for each row of `like`."""
    return torch.rand(*like.shape[:-1], 1, dtype=torch.float32, device=like.device)


def _draw_index(weights: Tensor) -> Tensor:
    """Invert the cumulative distribution, with an int32 result. No rounding can select an element of weight 0."""
    length = weights.shape[-1]
    indices = torch.arange(length, device=weights.device, dtype=torch.int32).float()
    is_reached = indices >= _sum_rows(weights.cumsum(-1) <= _draw_fraction(weights) * _sum_rows(weights))
    first_reached = indices.where(is_reached & (weights > 0), math.inf).amin(-1, keepdim=True)
    return first_reached.minimum(indices.where(weights > 0, 0).amax(-1, keepdim=True)).int()


def _check_weights(indices: Tensor, weights: Tensor, is_multinomial: bool) -> Tensor:
    """`multinomial` rejects invalid weights. A softmax makes them all NaN, of which `argmax` returns the first."""
    is_valid = _sum_rows(weights.where((weights >= 0) & (weights < math.inf), math.nan)) > 0
    if is_multinomial:
        return assert_elements(indices.int(), is_valid.expand_as(indices), _INVALID_WEIGHTS).long()
    return indices.int().where(is_valid, 0).long()


def _to_weights(logits: Tensor) -> Tensor:
    return (logits.float() - logits.float().amax(-1, keepdim=True)).exp()


def draw_without_replacement(probabilities: Tensor, sample_count: int) -> Tensor:
    weights = probabilities.float()
    indices = _draw_index(weights) if sample_count == 1 else _divide_by_noise(weights).topk(sample_count).indices
    return _check_weights(indices, weights, is_multinomial=True)


def draw_by_blocks(x: Tensor, block_size: int, are_logits: bool, is_multinomial: bool) -> Tensor:
    """Draw a block by its total weight and then an element of it, so that no scan covers the row."""
    blocks = _to_blocks(x, block_size).float()
    if are_logits:
        maxima = blocks.amax(-1)
        sums = (blocks - maxima.clamp(min=torch.finfo(torch.float32).min)[..., None]).exp().sum(-1)
        block_weights = sums * _to_weights(maxima)
    else:
        block_weights = blocks.where(blocks >= 0, math.nan).sum(-1)
    block = _draw_index(block_weights)
    # It is recomputed from `x`, since a second user of `blocks` could make that a buffer.
    elements = _gather_block(_to_blocks(x, block_size), block).float()
    index = block * block_size + _draw_index(_to_weights(elements) if are_logits else elements)
    return _check_weights(index, block_weights, is_multinomial)


def _find_flag(flags: Tensor, rank: Tensor) -> Tensor:
    """Return the index of the true element that `rank` others precede."""
    return _sum_rows(flags.float().cumsum(-1) <= rank)


def _find_tie(x: Tensor, threshold: Tensor, rank: Tensor, block_ties: Tensor, block_size: int) -> Tensor:
    """Return the index of the element equal to `threshold` that `rank` others in the blocks precede."""
    is_before = block_ties.cumsum(-1) <= rank
    block = _sum_rows(is_before).clamp(max=block_ties.shape[-1] - 1)
    flags = _gather_block(_to_blocks(x == threshold, block_size), block.int())
    column = _find_flag(flags, rank - _sum_rows(block_ties.where(is_before, 0))).clamp(max=block_size - 1)
    return x.shape[-1] % block_size + block * block_size + column


def _apply_top_p(
    weights: Tensor, ranks: Tensor, tie_count: Tensor, tie_weight: Tensor, top_p: TopP
) -> tuple[Tensor, Tensor]:
    """Return the descending `weights` above the threshold with the removed ones as 0, and the number of kept ties."""
    total = _sum_rows(weights) + tie_count * tie_weight
    max_removed_weight = total * top_p.max_removed_mass
    is_removed = (total - (weights.cumsum(-1) - weights) <= max_removed_weight) & (ranks >= top_p.min_kept_count)
    min_tie_count = (top_p.min_kept_count - _sum_rows(weights > 0)).clamp(min=0).minimum(tie_count)
    removed_tie_count = (max_removed_weight / tie_weight).floor().where(tie_weight > 0, tie_count)
    return weights.where(~is_removed, 0), (tie_count - removed_tie_count).maximum(min_tie_count)


def _search_and_count_ties(x: Tensor, k: int, block_size: int, is_fused: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    """Unless `is_fused`, counting takes a second pass over `x`."""
    if block_size == 1:
        values, indices = x.topk(k)
        return values, indices, None
    return (topk_with_ties if is_fused else _compute_topk_with_ties)(x, k, block_size)


def draw_above_threshold(
    x: Tensor, k: int, block_size: int, is_fused: bool, top_p: TopP | None, is_multinomial: bool
) -> Tensor:
    """Draw from the softmax of the elements that are at least the `k`-th largest, and that pass `top_p`.

    Any number of elements may tie with the threshold. The last of `k` slots stands for all of them. They are counted
    for each block of `block_size`, and in the head before the first block. With `block_size=1`, the row is all head.
    """
    length = x.shape[-1]
    values, indices, block_ties = _search_and_count_ties(x, k, block_size, is_fused)
    threshold, ranks = values[..., -1:], torch.arange(k, device=x.device, dtype=torch.int32)
    head = x[..., : length if block_ties is None else length % block_size] == threshold
    head_tie_count = _sum_rows(head)
    tie_count = head_tie_count if block_ties is None else head_tie_count + _sum_rows(block_ties)

    all_weights = _to_weights(values)
    weights, tie_weight, kept_tie_count = all_weights.where(values > threshold, 0), all_weights[..., -1:], tie_count
    if top_p:
        weights, kept_tie_count = _apply_top_p(weights, ranks, tie_count, tie_weight, top_p)
    slot = _draw_index(weights.where(ranks < k - 1, kept_tie_count * tie_weight))
    if top_p:  # of equal elements, it keeps those with the highest indices
        value = values.gather(-1, slot.long())
        equal_indices = indices.int().float().where(values == value, -1).sort(descending=True).values
        index = equal_indices.gather(-1, (slot - _sum_rows(values > value).int()).long())
    else:
        index = indices.int().gather(-1, slot.long()).float()

    tie_rank = (tie_count - 1 - (_draw_fraction(slot) * kept_tie_count).floor()).maximum(tie_count - kept_tie_count)
    tie_index = _find_flag(head, tie_rank) if head.shape[-1] else head_tie_count
    if block_ties is not None:
        in_blocks = _find_tie(x, threshold, tie_rank - head_tie_count, block_ties, block_size)
        tie_index = tie_index.where(tie_rank < head_tie_count, in_blocks)
    return _check_weights(index.where(slot < k - 1, tie_index), all_weights, is_multinomial)
