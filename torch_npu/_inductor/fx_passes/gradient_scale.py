"""Finds the scalar gradient that a part of a backward pass is linear in."""

from collections.abc import Collection, Iterable

import torch
from torch.fx import Graph, Node

from .nodes import get_example, get_uniform_value
from .row_layout import RESHAPES, is_equal

aten, prims = torch.ops.aten, torch.ops.prims

# The positions of the arguments in which each operator is jointly linear.
_LINEAR_ARGUMENTS = {
    **dict.fromkeys(RESHAPES, (0,)),
    **dict.fromkeys((aten.expand.default, aten.permute.default, aten.slice.Tensor, aten.select.int), (0,)),
    **dict.fromkeys((aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim), (0,)),
    **dict.fromkeys((aten.neg.default, aten.div.Tensor, aten.div.Scalar, aten.mul.Scalar), (0,)),
    **dict.fromkeys((prims.convert_element_type.default, aten.gather.default, aten.cumsum.default), (0,)),
    **dict.fromkeys((aten.add.Tensor, aten.sub.Tensor, aten.slice_scatter.default), (0, 1)),
    **dict.fromkeys((aten.scatter.src, aten.scatter_add.default), (0, 3)),
    aten.select_scatter.default: (0, 1),
    aten.where.self: (1, 2),
}
_PRODUCTS = (aten.mul.Tensor, aten.mm.default)
# The range of fp16 is too small for gradients that are computed without the user's loss scale.
_RESCALABLE_DTYPES = (torch.bfloat16, torch.float32, torch.float64)


def find_tangent_dependents(graph: Graph) -> set[Node]:
    """Return the nodes of a joint graph that depend on the gradient of an output."""
    dependents = {node for node in graph.find_nodes(op="placeholder") if "tangents" in node.target}
    for node in graph.nodes if dependents else ():
        if not dependents.isdisjoint(node.all_input_nodes):
            dependents.add(node)
    return dependents


def is_scalar(node: Node) -> bool:
    return isinstance(example := get_example(node), torch.Tensor) and is_equal(example.numel(), 1)


def _is_linear(node: Node, dependents: Collection[Node]) -> bool:
    if getattr(get_example(node), "dtype", None) not in _RESCALABLE_DTYPES:
        return False
    positions = {index for index, arg in enumerate(node.args) if isinstance(arg, Node) and arg in dependents}
    if node.target in _PRODUCTS:
        return len(positions) == 1
    linear_positions = set(_LINEAR_ARGUMENTS.get(node.target, ()))
    has_no_offset = all(get_uniform_value(node.args[index]) == 0 for index in linear_positions - positions)
    return bool(positions) and positions <= linear_positions and has_no_offset


def find_scalar_factor(gradients: Iterable[Node], dependents: Collection[Node]) -> tuple[Node, set[Node]] | None:
    """Return the last scalar on all paths from the tangents to `gradients`, and the nodes after it on those paths.

    Return None if there is no such scalar, or if `gradients` are not provably proportional to it.
    """
    frontier, scaled = set(gradients), set[Node]()
    while True:
        node = max(frontier)  # the last in the graph
        frontier.remove(node)
        if scaled and not frontier and is_scalar(node):
            return node, scaled
        if not _is_linear(node, dependents):
            return None
        scaled.add(node)
        frontier.update(source for source in node.all_input_nodes if source in dependents)
