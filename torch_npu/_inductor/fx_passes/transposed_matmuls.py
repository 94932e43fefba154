"""Exchanges the operands of a batched matmul whose result is only used transposed, as in the gradient of `x @ x.mT`."""

import torch
from torch.fx import Graph, Node

from .. import target
from .builder import GraphBuilder
from .nodes import get_example, get_hint, has_shape

aten = torch.ops.aten
_RESHAPES = (aten.view.default, aten.reshape.default, aten._unsafe_view.default)


def _get_only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _is_added_to_rows(transposed: Node) -> bool:
    """Return whether the only user of `transposed` adds it to a tensor whose last dimension is contiguous."""
    user = _get_only_user(transposed)
    if user is None or user.target is not aten.add.Tensor or len(user.all_input_nodes) != 2:
        return False
    (other,) = (node for node in user.all_input_nodes if node is not transposed)
    example = get_example(other)
    return (
        torch.is_tensor(example)
        and has_shape(other, get_example(transposed).shape)
        and get_hint(example.stride(-1)) == 1
    )


def _find_transposition(matmul: Node) -> Node | None:
    """Return the node that exchanges the last two dimensions of the result of `matmul`, if it has no other use."""
    source, shape = matmul, get_example(matmul).shape
    while (user := _get_only_user(source)) and user.target in _RESHAPES:
        if not has_shape(source := user, [*get_example(user).shape[:-2], *shape[-2:]]):
            return None
    if user is None or user.target is not aten.permute.default:
        return None
    rank = get_example(user).ndim
    return user if [dim % rank for dim in user.args[1]] == [*range(rank - 2), rank - 1, rank - 2] else None


def transpose_matmuls(graph: Graph) -> None:
    """On Ascend, a kernel that reads one operand by rows and another by columns transposes or gathers its tiles."""
    for matmul in filter(target.is_supported_node, graph.find_nodes(op="call_function", target=aten.bmm.default)):
        transposed = _find_transposition(matmul) if target.get_chip(get_example(matmul).device).is_ascend else None
        if transposed is None or not _is_added_to_rows(transposed):
            continue
        builder, example = GraphBuilder(graph, matmul), get_example(transposed)
        if not builder.can_compute(example.shape):
            continue
        with graph.inserting_before(matmul):
            operands = (builder.move_dimension(operand, 2, 1) for operand in reversed(matmul.args))
            product = builder.reshape(builder.call(aten.bmm.default, *operands), example.shape)
            transposed.replace_all_uses_with(builder.restore_memory_order(product, example))
        while transposed is not matmul:
            transposed, unused = transposed.args[0], transposed
            graph.erase_node(unused)
        graph.erase_node(matmul)
