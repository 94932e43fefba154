"""Rewrites the counting and sorting of integers with which a mixture of experts orders its tokens."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from ..vendor_ops import bind_arguments
from .inlining import Inliner
from .nodes import get_example

aten, prims = torch.ops.aten, torch.ops.prims
MAX_BIN_COUNT = 1024  # a generated histogram compares each element with each bin
_MAX_EXACT_FLOAT = 2**24
_MAX_DIVIDED_INDEX = 2**20  # a float32 quotient then has an error far below 0.5 / divisor
_INDEX_DTYPES = (torch.int32, torch.int64)
_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.reshape.default, aten.clone.default)
_SORTS = (aten.sort.default, aten.sort.stable)


def _is_result(node: Node, operators: tuple[Any, ...], index: int) -> bool:
    return getattr(node.args[0] if node.args else None, "target", None) in operators and node.args[1:] == (index,)


def _is_index_tensor(node: Node) -> bool:
    value = get_example(node)
    return value.device.type == "npu" and value.dtype in _INDEX_DTYPES


def _is_expert_index(node: Node) -> bool:
    """Return whether `node` holds the indices of a `topk` or a sort, all of which float32 represents exactly."""
    while node.target in _RESHAPES or (node.target is prims.convert_element_type.default and _is_index_tensor(node)):
        node = node.args[0]
    if not _is_result(node, (aten.topk.default, *_SORTS), 1):
        return False
    arguments = bind_arguments(node.args[0].target, node.args[0].args, node.args[0].kwargs)
    scores = get_example(arguments["self"])
    return scores.dim() > 0 and statically_known_true(scores.shape[arguments["dim"]] <= _MAX_EXACT_FLOAT)


def _find_unsorted_values(node: Node) -> Node:
    """Return a node with the values of `node`, in any order and as any integer dtype, that needs no sort."""
    source = node
    if source.target is prims.convert_element_type.default:
        source = source.args[0]
    if _is_result(source, _SORTS, 0) and _is_expert_index(unsorted := source.args[0].args[0]):
        return unsorted
    return node


def _count_values(values: Tensor, first: int, bin_count: int, is_cumulative: bool, dtype: torch.dtype) -> Tensor:
    """Count the elements that equal each integer from `first` on or, if `is_cumulative`, lie from `first` to it."""
    bins = torch.arange(first, first + bin_count, device=values.device, dtype=torch.int32).unsqueeze(1)
    values = values.flatten().clamp(first - 1, first + bin_count).int()
    is_counted = (values >= first) & (values <= bins) if is_cumulative else values == bins
    return is_counted.sum(1, dtype=torch.int32).to(dtype)


def _replace_histogram(histogram: Node, inliner: Inliner) -> None:
    """Generate a `histc` that has one bin for each integer, and a `cumsum` of it, as one reduction each."""
    values, bin_count, first, last = bind_arguments(aten.histc.default, histogram.args, histogram.kwargs).values()
    if not all(isinstance(x, int) and abs(x) < _MAX_EXACT_FLOAT for x in (bin_count, first, last)):
        return
    if not _is_index_tensor(values) or not 1 < bin_count <= MAX_BIN_COUNT or last - first + 1 != bin_count:
        return
    arguments = _find_unsorted_values(values), first, bin_count
    for user in list(histogram.users):
        if user.target is aten.cumsum.default and _is_index_tensor(user):
            inliner.replace(user, _count_values, (*arguments, True, get_example(user).dtype))
    inliner.replace(histogram, _count_values, (*arguments, False, get_example(histogram).dtype))


def _sort_as_floats(operator: Any, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    sorted_values, indices = operator(values.int().float(), *args, **kwargs)
    return sorted_values.int().to(values.dtype), indices


def _divide_indices(indices: Tensor, divisor: int) -> Tensor:
    """Return `indices // divisor`. The offset keeps the quotient away from integers, so rounding cannot change it."""
    return ((indices.int().float() + 0.5) / divisor).int().long()


def _replace_index_divisions(sort: Node, inliner: Inliner) -> None:
    """The token of a sorted row is its index divided by k, and an integer division is a scalar loop on Ascend."""
    for indices in [result for result in sort.users if _is_result(result, _SORTS, 1)]:
        for user in list(indices.users):
            is_floor_division = user.target is aten.div.Tensor_mode and user.kwargs.get("rounding_mode") == "floor"
            if is_floor_division and isinstance(divisor := user.args[1], int) and 0 < divisor <= _MAX_DIVIDED_INDEX:
                if guard_or_false(get_example(indices).numel() <= _MAX_DIVIDED_INDEX):
                    inliner.replace(user, _divide_indices, (indices, divisor))


def rewrite_expert_routing(graph: Graph, is_excluded: Callable[[Node], bool]) -> None:
    inliner = Inliner()
    for node in graph.find_nodes(op="call_function", target=aten.histc.default):
        if not is_excluded(node):
            _replace_histogram(node, inliner)
    for operator in _SORTS:  # int64 keys would go to the library, which sorts them on the device's control CPU
        for node in graph.find_nodes(op="call_function", target=operator):
            if _is_index_tensor(node.args[0]) and _is_expert_index(node.args[0]) and not is_excluded(node):
                _replace_index_divisions(node, inliner)
                inliner.replace(node, _sort_as_floats, (operator, *node.args), node.kwargs)
