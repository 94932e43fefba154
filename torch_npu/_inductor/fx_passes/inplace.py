"""Copies the operands that Inductor would otherwise overwrite while their values are live."""

import torch
from torch._inductor.fx_passes import reinplace
from torch.fx import Graph, Node
from torch.utils import _pytree as pytree

from .. import target
from .memory import UPDATES, get_aliases, get_allocation, get_view_base, is_functionalized_call
from .nodes import insert_call, is_expanded

aten = torch.ops.aten


def _outlives_input(update: Node) -> bool:
    """Return whether `update` updates a graph input that is overwritten while the result of `update` is live."""
    allocation = get_allocation(update)
    if allocation.op == "call_function" or allocation is not update.args[0]:
        return False
    results = get_aliases(update)
    overwrites = (user for user in allocation.users if user.target is aten.copy_.default and user.args[0] is allocation)
    return any(
        overwrite.args[1] not in results and any(user > overwrite for result in results for user in result.users)
        for overwrite in overwrites
    )


def _may_update(user: Node, source: Node) -> bool:
    return is_functionalized_call(user) or (user.target in UPDATES and source in pytree.tree_leaves(user.args[0]))


def _is_updated_after(cat: Node, node: Node) -> bool:
    """Return whether the memory of `node`, or of a later `cat` that may contain it, may be updated after `cat`."""
    pending, visited = [node], {node}
    while pending:
        for alias in get_aliases(pending.pop()):
            for user in (user for user in alias.users if user > cat):
                if _may_update(user, alias):
                    return True
                if user.target is aten.cat.default and user not in visited:
                    visited.add(user)
                    pending.append(user)
    return False


def _must_copy_cat_input(cat: Node, cat_input: Node) -> bool:
    """Inductor stores `cat_input` inside `cat`, and then updates either without checking the readers of the other."""
    aliases = get_aliases(allocation := get_allocation(cat_input))
    is_shared = any(user is not cat and user not in aliases for alias in aliases for user in alias.users)
    return _is_updated_after(cat, allocation) or (is_shared and _is_updated_after(cat, cat))


def _copy_argument(user: Node, source: Node, index: int = 0) -> None:
    """Replace `source` by a copy within the argument of `user` at `index`."""
    with user.graph.inserting_before(user):
        copy = insert_call(user.graph, aten.clone.default, source)
    user.update_arg(index, torch.fx.map_arg(user.args[index], lambda node: copy if node is source else node))


def copy_unsafe_inplace_operands(graph: Graph) -> None:
    for node in filter(target.is_supported_node, list(graph.nodes)):
        if node.target is aten.cat.default:
            for cat_input in [source for source in node.all_input_nodes if _must_copy_cat_input(node, source)]:
                _copy_argument(node, cat_input)
        elif node.target in reinplace.inplaceable_ops:
            # torch 2.11 would update an expanded tensor in place, where several elements share an address.
            if _outlives_input(node) or is_expanded(node.args[0].meta["val"]):
                _copy_argument(node, node.args[0])
            elif node.target is reinplace._generalized_scatter:
                if get_view_base(node.args[1]) is get_view_base(node.args[0]):  # it would read what it has written
                    _copy_argument(node, node.args[1], 1)
