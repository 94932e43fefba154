"""Joins narrow matmuls that share their left operand, such as the down projections of LoRA, so that it is read once."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_symbols

from .. import target
from ..codegen.planning.cost_model import LAUNCH_SECONDS
from . import memory
from .builder import GraphBuilder
from .nodes import get_example, get_hint

aten = torch.ops.aten
MIN_SPEEDUP = 1.5


def _estimate_seconds(x: torch.Tensor, column_count: int) -> float:
    chip, (m, k) = target.get_chip(x.device), map(get_hint, x.shape)
    memory_seconds = (m * k + (m + k) * column_count) * x.element_size() / chip.memory_bandwidth
    return LAUNCH_SECONDS + max(2 * m * k * column_count / chip.cube_flops, memory_seconds)


def _should_join(x: torch.Tensor, widths: Sequence[int]) -> bool:
    """The cost includes the concatenation of the weights, and a contiguous copy of each result."""
    copied_bytes = 2 * sum(map(get_hint, x.shape)) * sum(widths) * x.element_size()
    copy_seconds = 2 * LAUNCH_SECONDS + copied_bytes / target.get_chip(x.device).memory_bandwidth
    joined_seconds = _estimate_seconds(x, sum(widths)) + copy_seconds
    return sum(_estimate_seconds(x, width) for width in widths) >= MIN_SPEEDUP * joined_seconds


def _is_available(weight: Node) -> bool:
    """Return whether `weight` is a graph input, or a view or a cast of one, so that it can be read at any time."""
    base = memory.get_view_base(weight)
    if base.target is torch.ops.prims.convert_element_type.default:
        return _is_available(base.args[0])
    return memory.is_graph_input(base) and not free_symbols(get_example(weight))


def _move_before(node: Node, position: Node) -> None:
    if node > position:
        for source in node.all_input_nodes:
            _move_before(source, position)
        position.prepend(node)


def _join(x: Node, matmuls: Sequence[Node], widths: Sequence[int]) -> None:
    graph, first = x.graph, matmuls[0]
    for matmul in matmuls:
        _move_before(matmul.args[1], first)
    builder = GraphBuilder(graph, first)
    with graph.inserting_before(first):
        weights = [builder.move_dimension(matmul.args[1], 0, 1) for matmul in matmuls]
        product = builder.call(
            aten.mm.default, x, builder.move_dimension(builder.call(aten.cat.default, weights), 0, 1)
        )
        for matmul, bounds in zip(matmuls, itertools.pairwise([0, *itertools.accumulate(widths)])):
            columns = builder.call(aten.slice.Tensor, product, 1, *bounds)
            matmul.replace_all_uses_with(
                builder.call(aten.clone.default, columns, memory_format=torch.contiguous_format)
            )
    for matmul in matmuls:
        graph.erase_node(matmul)


def join_matmuls(graph: Graph) -> None:
    groups: dict[object, list[Node]] = defaultdict(list)
    for node in graph.find_nodes(op="call_function", target=aten.mm.default):
        if target.is_supported_node(node) and _is_available(node.args[1]):
            x = node.args[0]
            # Each `linear` flattens its input separately.
            is_flattened = x.target in (aten.view.default, aten.reshape.default)
            groups[x.args[0] if is_flattened else x, get_example(node.args[1]).shape[0]].append(node)
    for matmuls in groups.values():
        matmuls.sort(key=lambda node: get_example(node).shape[1])
        x, widths = get_example(matmuls[0].args[0]), [get_example(node).shape[1] for node in matmuls]
        # The wide matmuls, which come last, gain nothing.
        count = next((count for count in range(len(matmuls), 1, -1) if _should_join(x, widths[:count])), 0)
        if joined := sorted(matmuls[:count]):
            _join(joined[0].args[0], joined, [get_example(node).shape[1] for node in joined])
