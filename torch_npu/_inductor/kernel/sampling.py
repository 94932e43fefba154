"""Lowers the two operators of `fx_passes/sampling_forms.py`."""

from typing import Any

import torch
from torch._inductor import ir
from torch._inductor import lowering as inductor_lowering
from torch._inductor.virtualized import ops

from ..fx_passes import sampling_forms  # noqa: F401  # it defines the operators
from .sorting import BlockSearch, Index, create_buffer, create_reduction, prepare_rows, sort_rows

_operators = torch.ops.npu_inductor


@inductor_lowering.register_lowering(_operators.assert_elements.default, type_promotion_kind=None)
def _lower_assert_elements(x: ir.TensorBox, condition: ir.TensorBox, message: str) -> ir.TensorBox:
    load, load_condition = x.make_loader(), condition.make_loader()

    def load_checked(index: Index) -> Any:
        is_valid = ops.device_assert_async(load_condition(index), message)
        return ops.where(is_valid, load(index), ops.constant(0, x.get_dtype()))

    return create_buffer(x, x.get_dtype(), x.get_size(), load_checked)


def _count_ties(x: ir.TensorBox, search: BlockSearch) -> ir.TensorBox:
    """Return how many elements of each block equal the threshold, which is the last value, without reading `x` again.

    If the maximum of a block is the threshold, the first pass has counted them. A block with a larger maximum is among
    the candidates, and the prefix count of such blocks is its position among them in the order of the row.
    """
    size, maxima, k = search.block_size, search.extremes, search.values.get_size()[-1]
    load_maximum, load_value = maxima.make_loader(), search.values.make_loader()
    load_block, load_block_maximum = search.blocks.make_loader(), search.block_extremes.make_loader()
    count_bits, block_count = size.bit_length(), search.blocks.get_size()[-1]

    def load_threshold(index: Index) -> Any:
        return load_value([*index[:-1], k - 1])

    def count_equal(like: ir.TensorBox, load_element: Any, load_other: Any) -> Any:
        def compare(index: Index, column: Index) -> Any:
            is_equal = ops.eq(load_element(index[:-1], [index[-1], *column]), load_other(index))
            return ops.to_dtype(is_equal, torch.float32)

        return create_reduction(x, "sum", torch.float32, like.get_size(), [size], compare).make_loader()

    load_maximum_count = count_equal(maxima, search.load_element, load_maximum)
    load_candidate_count = count_equal(search.blocks, search.load_candidate, load_threshold)

    def pack_count(index: Index) -> Any:
        block = ops.mul(load_block(index), ops.constant(1 << count_bits, torch.int32))
        packed = ops.add(block, ops.to_dtype(load_candidate_count(index), torch.int32))
        is_above = ops.gt(load_block_maximum(index), load_threshold(index))
        return ops.where(is_above, packed, ops.constant(torch.iinfo(torch.int32).max, torch.int32))

    def is_block_above(index: Index) -> Any:
        return ops.gt(load_maximum(index), load_threshold(index))

    packed_counts = create_buffer(x, torch.int32, search.blocks.get_size(), pack_count)
    load_packed = sort_rows(packed_counts, int(block_count), descending=False, is_stable=True)[0].make_loader()
    flags = create_buffer(x, torch.float32, maxima.get_size(), lambda i: ops.to_dtype(is_block_above(i), torch.float32))
    load_prefix_count = inductor_lowering.cumsum(flags, len(flags.get_size()) - 1).make_loader()

    def select_count(index: Index) -> Any:
        position = ops.sub(ops.to_dtype(load_prefix_count(index), torch.int32), ops.constant(1, torch.int32))
        packed = load_packed([*index[:-1], ops.indirect_indexing(position, block_count, False, wrap_neg=False)])
        count = ops.to_dtype(ops.bitwise_and(packed, ops.constant((1 << count_bits) - 1, torch.int32)), torch.float32)
        is_tie = ops.eq(load_maximum(index), load_threshold(index))
        other_count = ops.where(is_tie, load_maximum_count(index), ops.constant(0, torch.float32))
        return ops.where(is_block_above(index), count, other_count)

    return create_buffer(x, torch.float32, maxima.get_size(), select_count)


@inductor_lowering.register_lowering(_operators.topk_with_ties.default, type_promotion_kind=None)
def _lower_topk_with_ties(x: ir.TensorBox, k: int, block_size: int) -> tuple[ir.TensorBox, ...]:
    search = BlockSearch(prepare_rows(x), k, descending=True, block_size=block_size)
    return search.values, inductor_lowering.to_dtype(search.indices, torch.int64), _count_ties(x, search)
