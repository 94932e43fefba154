"""Reference forms of the operators that write a cache in place."""

import torch
from torch import Tensor

from .registry import define, require


@define(
    "npu_scatter_pa_kv_cache(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache,"
    " Tensor slot_mapping, *, str? cache_mode='PA_NZ') -> ()",
    allocate=lambda **_: None,
)
def scatter_paged_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor, cache_mode: str | None
) -> None:
    """A negative slot marks a padding token, which is not written."""
    require(cache_mode in (None, "Norm", "PA_NZ"), f"cache_mode to be 'Norm' or 'PA_NZ', but got {cache_mode!r}")
    is_written = slot_mapping >= 0
    slots = slot_mapping[is_written].long()
    for rows, cache in (key, key_cache), (value, value_cache):
        require(rows.dim() == 3 and cache.dim() == 4, "a 3-d key and value, and 4-d caches")
        blocks = cache.transpose(1, 2) if cache_mode == "PA_NZ" else cache  # the block and the token come first
        block_size = blocks.shape[1]
        blocks[slots // block_size, slots % block_size] = rows[is_written].reshape(len(slots), *blocks.shape[2:])


@define(
    "npu_scatter_nd_update_(Tensor(a!) input, Tensor indices, Tensor updates) -> Tensor(a!)",
    allocate=lambda input, **_: input,
)
def scatter_nd_(input: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return input.index_put_(indices.long().unbind(-1), updates)


@define(
    "npu_scatter_nd_update(Tensor input, Tensor indices, Tensor updates) -> Tensor",
    allocate=lambda input, **_: torch.empty_like(input),
)
def scatter_nd(input: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return scatter_nd_(input.clone(), indices, updates)


@define(
    "scatter_update_(Tensor(a!) input, Tensor indices, Tensor updates, int axis) -> Tensor(a!)",
    allocate=lambda input, **_: input,
)
def scatter_update_(input: Tensor, indices: Tensor, updates: Tensor, axis: int) -> Tensor:
    """Write `updates[i]` into `input[i]`, starting at `indices[i]` along `axis`."""
    axis %= input.dim()
    require(indices.dim() == 1 and axis, "1-d indices, and an axis other than the first")
    for batch_index, start in enumerate(indices.tolist()):
        input[batch_index].narrow(axis - 1, start, updates.shape[axis]).copy_(updates[batch_index])
    return input


@define(
    "scatter_update(Tensor input, Tensor indices, Tensor updates, int axis) -> Tensor",
    allocate=lambda input, **_: torch.empty_like(input),
)
def scatter_update(input: Tensor, indices: Tensor, updates: Tensor, axis: int) -> Tensor:
    return scatter_update_(input.clone(), indices, updates, axis)
