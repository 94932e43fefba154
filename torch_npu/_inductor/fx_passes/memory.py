"""Alias analysis. It follows the edges of the graph, because example storages are stale after a node is removed."""

import operator

import torch
from torch._inductor.fx_passes import reinplace
from torch.fx import Node

aten = torch.ops.aten
# Operators that Inductor may run in the memory of their first argument.
UPDATES = {
    *reinplace.inplaceable_ops,
    *(entry.inplace_op for entry in reinplace.inplaceable_ops.values()),
    *reinplace._SCATTER_OP_TO_VIEW,
}


def is_view(node: Node) -> bool:
    """Return whether `node` is a view of its first argument, or one result of a list of views."""
    call = node.args[0] if node.target is operator.getitem else node
    return getattr(call.target, "is_view", False)


def is_functionalized_call(node: Node) -> bool:
    """Return whether `node` calls a custom operator or a user's kernel that mutates arguments."""
    names = ("auto_functionalized", "auto_functionalized_v2", "triton_kernel_wrapper_functional")
    return isinstance(node.target, torch._ops.HigherOrderOperator) and node.target.name() in names


def _may_alias_first_argument(node: Node) -> bool:
    return (is_view(node) or node.target in UPDATES) and isinstance(node.args[0], Node)


def get_view_base(node: Node) -> Node:
    """Return the tensor that `node` is a view of, or `node` itself."""
    while is_view(node):
        node = node.args[0]
    return node


def get_allocation(node: Node) -> Node:
    """Return the node that allocates the memory of `node`, if every update runs in place."""
    while _may_alias_first_argument(node):
        node = node.args[0]
    return node


def get_aliases(node: Node) -> list[Node]:
    """Return `node`, its views, and the updates that may run in its memory."""
    aliases = [node]
    for alias in aliases:
        aliases += [user for user in alias.users if _may_alias_first_argument(user) and user.args[0] is alias]
    return aliases


def get_alias_users(node: Node) -> list[Node]:
    return [user for alias in get_aliases(node) for user in alias.users]


def is_graph_input(node: Node) -> bool:
    return node.op in ("placeholder", "get_attr")


def is_written_back(node: Node) -> bool:
    """Return whether an alias of `node` is the new value of a mutated graph input."""
    aliases = get_aliases(node)
    return any(user.target is aten.copy_.default and user.args[1] in aliases for user in get_alias_users(node))
