"""Reference forms of the attention operators. They compute one sequence at a time, in float32.

A layout names the dimensions: batch (B), sequence (S), head (N), head size (D), all heads (H = N * D), and the
tokens of all sequences (T).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .registry import define, require, require_floats

_LAYOUTS = ("BSH", "SBH", "BSND", "BNSD", "TND")
_STATISTIC_COPIES = 8  # the vendor stores each row's maximum and sum as 32 bytes
type Lengths = Sequence[int] | None


def _get_head_size(query: Tensor, layout: str, head_count: int) -> int:
    require(layout in _LAYOUTS, f"input_layout to be one of {_LAYOUTS}, but got {layout!r}")
    require(query.dim() == len(layout), f"{len(layout)} dimensions for {layout}, but the shape is {tuple(query.shape)}")
    return query.shape[-1] // head_count if "H" in layout else query.shape[-1]


def _split_sequences(x: Tensor, layout: str, head_count: int, ends: Lengths) -> list[Tensor]:
    """Return an (N, S, D) view of each sequence. `ends` are the cumulative lengths, which only TND needs."""
    if layout == "TND":
        require(ends, "the cumulative lengths of the sequences with input_layout='TND'")
        assert ends is not None
        return [x[start:end].transpose(0, 1) for start, end in zip([0, *ends], ends)]
    if "H" in layout:
        x, layout = x.unflatten(-1, (head_count, -1)), layout.replace("H", "ND")
    return list(x.permute([layout.index(name) for name in "BNSD"]))


def _count_key_heads(query: Tensor, key: Tensor, layout: str, head_count: int) -> int:
    head_size = _get_head_size(query, layout, head_count)
    return key.shape[-1] // head_size if "H" in layout else key.shape[layout.index("N")]


def _repeat_heads(x: Tensor, head_count: int) -> Tensor:
    return x.float().repeat_interleave(head_count // x.shape[0], 0)


@dataclass(frozen=True)
class _Scores:
    """Computes the masked scores of one sequence. Without `mask`, the vendor ignores the last three fields."""

    scale: float
    mask: Tensor | None  # true where a key is hidden
    sparse_mode: int
    pre_tokens: int
    next_tokens: int

    def _find_hidden_keys(self, mask: Tensor, batch_index: int, query_count: int, key_count: int) -> Tensor:
        require(0 <= self.sparse_mode <= 4, f"a sparse_mode from 0 to 4, but got {self.sparse_mode}")
        distance = torch.arange(key_count, device=mask.device) - torch.arange(query_count, device=mask.device)[:, None]
        if self.sparse_mode >= 3:  # the last query is aligned with the last key
            distance = distance - (key_count - query_count)
        is_outside_band = (distance > self.next_tokens) | (distance < -self.pre_tokens)
        if self.sparse_mode >= 2:  # `mask` is a fixed triangle
            return is_outside_band if self.sparse_mode == 4 else distance > 0
        if mask.dim() > 2:
            mask = mask[batch_index if len(mask) > 1 else 0]
        is_hidden = mask[..., :query_count, :key_count].bool()
        return is_hidden | is_outside_band if self.sparse_mode == 0 else is_hidden

    def compute(self, batch_index: int, query: Tensor, key: Tensor) -> Tensor:
        scores = query.float() @ _repeat_heads(key, len(query)).mT * self.scale
        if self.mask is None:
            return scores
        return scores.masked_fill(self._find_hidden_keys(self.mask, batch_index, *scores.shape[1:]), -torch.inf)


def _compute_probabilities(scores: Tensor) -> Tensor:
    """A query with no visible key has zero probabilities."""
    return scores.softmax(-1).masked_fill((scores == -torch.inf).all(-1, keepdim=True), 0)


def _allocate_training_results(
    query: Tensor, key: Tensor, value: Tensor, head_num: int, input_layout: str, **_: Any
) -> tuple[Any, ...]:
    require_floats(query, key, value)
    group_size = head_num // _count_key_heads(query, key, input_layout, head_num)
    result = query.new_empty((*query.shape[:-1], value.shape[-1] * (group_size if "H" in input_layout else 1)))
    if input_layout == "TND":
        row_shape: tuple[int, ...] = (query.shape[0], head_num)
    else:
        row_shape = (query.shape[input_layout.index("B")], head_num, query.shape[input_layout.index("S")])
    statistics = [query.new_empty((*row_shape, _STATISTIC_COPIES), dtype=torch.float32) for _ in range(2)]
    return result, *statistics, query.new_empty(0), 0, 0, 0


def _differentiate(grad: Tensor, _results: Any, scale: float, **arguments: Any) -> dict[str, Tensor]:
    gradients = torch.ops.npu.npu_fusion_attention_grad(dy=grad, scale_value=scale, **arguments)
    return dict(zip(("query", "key", "value"), gradients))


@define(
    "npu_fusion_attention(Tensor query, Tensor key, Tensor value, int head_num, str input_layout, Tensor? pse=None,"
    " Tensor? padding_mask=None, Tensor? atten_mask=None, float scale=1.0, float keep_prob=1.0,"
    " int pre_tockens=2147483647, int next_tockens=2147483647, int inner_precise=0, int[]? prefix=None,"
    " int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None, int sparse_mode=0, bool gen_mask_parallel=True,"
    " bool sync=False) -> (Tensor, Tensor, Tensor, Tensor, int, int, int)",
    backward=_differentiate,
    allocate=_allocate_training_results,
)
def fusion_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    atten_mask: Tensor | None,
    scale: float,
    pre_tockens: int,
    next_tockens: int,
    actual_seq_qlen: Lengths,
    actual_seq_kvlen: Lengths,
    sparse_mode: int,
) -> tuple[Any, ...]:
    results = _allocate_training_results(query, key, value, head_num, input_layout)
    key_head_count = _count_key_heads(query, key, input_layout, head_num)
    statistics_layout = "TND" if input_layout == "TND" else "BNSD"
    sequences = zip(
        *(_split_sequences(x, input_layout, head_num, actual_seq_qlen) for x in (query, results[0].zero_())),
        *(_split_sequences(x, input_layout, key_head_count, actual_seq_kvlen) for x in (key, value)),
        *(_split_sequences(x.zero_(), statistics_layout, head_num, actual_seq_qlen) for x in results[1:3]),
        strict=True,
    )
    masked_scores = _Scores(scale, atten_mask, sparse_mode, pre_tockens, next_tockens)
    for batch_index, (q, result, k, v, row_max, row_sum) in enumerate(sequences):
        if (scores := masked_scores.compute(batch_index, q, k)).numel():
            result.copy_(_compute_probabilities(scores) @ _repeat_heads(v, head_num))
            row_max.copy_(scores.amax(-1, keepdim=True))
            row_sum.copy_((scores - row_max[..., :1]).exp().sum(-1, keepdim=True))
    return results


def _allocate_gradients(query: Tensor, key: Tensor, value: Tensor, **_: Any) -> tuple[Any, ...]:
    return *(x.new_empty(x.shape) for x in (query, key, value)), None, query.new_empty(0, dtype=torch.float32)


@define(
    "npu_fusion_attention_grad(Tensor query, Tensor key, Tensor value, Tensor dy, int head_num, str input_layout, *,"
    " Tensor? atten_mask=None, float scale_value=1.0, int pre_tockens=2147483647, int next_tockens=2147483647,"
    " int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None, int sparse_mode=0)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    allocate=_allocate_gradients,
)
def fusion_attention_backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dy: Tensor,
    head_num: int,
    input_layout: str,
    atten_mask: Tensor | None,
    scale_value: float,
    pre_tockens: int,
    next_tockens: int,
    actual_seq_qlen: Lengths,
    actual_seq_kvlen: Lengths,
    sparse_mode: int,
) -> tuple[Any, ...]:
    results = _allocate_gradients(query, key, value)
    grad_query, grad_key, grad_value = (x.zero_() for x in results[:3])
    key_head_count = _count_key_heads(query, key, input_layout, head_num)
    sequences = zip(
        *(_split_sequences(x, input_layout, head_num, actual_seq_qlen) for x in (query, dy, grad_query)),
        *(
            _split_sequences(x, input_layout, key_head_count, actual_seq_kvlen)
            for x in (key, value, grad_key, grad_value)
        ),
        strict=True,
    )
    masked_scores = _Scores(scale_value, atten_mask, sparse_mode, pre_tockens, next_tockens)
    for batch_index, (q, grad, grad_q, k, v, grad_k, grad_v) in enumerate(sequences):
        probabilities = _compute_probabilities(masked_scores.compute(batch_index, q, k))
        weighted = probabilities * (grad.float() @ _repeat_heads(v, head_num).mT)
        grad_scores = (weighted - probabilities * weighted.sum(-1, keepdim=True)) * scale_value
        grad_q.copy_(grad_scores @ _repeat_heads(k, head_num))
        grad_k.copy_((grad_scores.mT @ q.float()).unflatten(0, (key_head_count, -1)).sum(1))
        grad_v.copy_((probabilities.mT @ grad.float()).unflatten(0, (key_head_count, -1)).sum(1))
    return results


def _get_length(lengths: Lengths, batch_index: int) -> int | None:
    """A single length applies to every sequence."""
    return lengths[batch_index if len(lengths) > 1 else 0] if lengths else None


def _gather_sequences(cache: Tensor, block_table: Tensor, head_count: int, lengths: Lengths) -> list[Tensor]:
    """Return each sequence of a paged cache as (N, S, D). A block of `cache` is (S, H) or (N, S, D)."""
    require(lengths and cache.dim() in (3, 4), "actual_seq_lengths_kv and a 3-d or 4-d cache with block_table")
    blocks = cache.unflatten(-1, (head_count, -1)) if cache.dim() == 3 else cache.transpose(1, 2)
    sequences = []
    for batch_index, block_indices in enumerate(block_table):
        length = _get_length(lengths, batch_index) or 0
        block_count = -(-length // blocks.shape[1])
        require(block_count <= len(block_indices), f"{block_count} columns in block_table for the length {length}")
        sequences.append(blocks[block_indices[:block_count].long()].flatten(0, 1)[:length].transpose(0, 1))
    return sequences


def _allocate_inference_results(query: Tensor, key: Tensor, value: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
    require_floats(query, key, value)
    require(key.shape == value.shape, f"one shape for key and value, but got {key.shape} and {value.shape}")
    return query.new_empty(query.shape), query.new_empty(0, dtype=torch.float32)


@define(
    "npu_fused_infer_attention_score(Tensor query, Tensor key, Tensor value, *, Tensor? pse_shift=None,"
    " Tensor? atten_mask=None, SymInt[]? actual_seq_lengths=None, SymInt[]? actual_seq_lengths_kv=None,"
    " Tensor? block_table=None, int num_heads=1, float scale=1.0, int pre_tokens=2147483647,"
    " int next_tokens=2147483647, str input_layout='BSH', int num_key_value_heads=0, int sparse_mode=0,"
    " int block_size=0, bool softmax_lse_flag=False) -> (Tensor, Tensor)",
    allocate=_allocate_inference_results,
)
def infer_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    atten_mask: Tensor | None,
    actual_seq_lengths: Lengths,
    actual_seq_lengths_kv: Lengths,
    block_table: Tensor | None,
    num_heads: int,
    scale: float,
    pre_tokens: int,
    next_tokens: int,
    input_layout: str,
    num_key_value_heads: int,
    sparse_mode: int,
    block_size: int,
) -> tuple[Tensor, Tensor]:
    results = _allocate_inference_results(query, key, value)
    _get_head_size(query, input_layout, num_heads)
    key_head_count, is_packed = num_key_value_heads or num_heads, input_layout == "TND"
    if block_table is None:
        keys, values = (_split_sequences(x, input_layout, key_head_count, actual_seq_lengths_kv) for x in (key, value))
    else:
        require(block_size == key.shape[-2], f"block_size={key.shape[-2]} for this cache, but got {block_size}")
        keys, values = (_gather_sequences(x, block_table, key_head_count, actual_seq_lengths_kv) for x in (key, value))
    if atten_mask is not None and not is_packed and query.shape[input_layout.index("S")] == 1:
        atten_mask, sparse_mode = atten_mask.reshape(len(atten_mask), -1, 1, atten_mask.shape[-1]), 1
    masked_scores = _Scores(scale, atten_mask, sparse_mode, pre_tokens, next_tokens)
    query_sequences = (
        _split_sequences(x, input_layout, num_heads, actual_seq_lengths) for x in (query, results[0].zero_())
    )
    for batch_index, (q, result, k, v) in enumerate(zip(*query_sequences, keys, values, strict=True)):
        if not is_packed:
            q, result = (x[:, : _get_length(actual_seq_lengths, batch_index)] for x in (q, result))
            k, v = (x[:, : _get_length(actual_seq_lengths_kv, batch_index)] for x in (k, v))
        result.copy_(_compute_probabilities(masked_scores.compute(batch_index, q, k)) @ _repeat_heads(v, num_heads))
    return results
