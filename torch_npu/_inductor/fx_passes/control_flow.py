"""Passes the Python integers of `while_loop` and `cond` as CPU tensors, which are all that Inductor can lower."""

from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from .nodes import get_example, insert_call, is_on_target_device

aten, higher_order = torch.ops.aten, torch.ops.higher_order


def _box_integer(graph: Graph, value: Any) -> Node:
    return insert_call(graph, aten.full.default, [], value, dtype=torch.int64, device=torch.device("cpu"))


def _unbox_integer(node: Node, example: torch.Tensor) -> None:
    """Make `node`, an integer, a tensor like `example`. Its users get the same symbol from an `item()` call."""
    integer = node.meta["val"]
    if isinstance(integer, int):  # both branches return the same constant
        node.replace_all_uses_with(integer)
        node.graph.erase_node(node)
        return
    insertion_point = node.next
    while insertion_point.op == "placeholder":
        insertion_point = insertion_point.next
    with node.graph.inserting_before(insertion_point):
        item = node.graph.call_function(aten._local_scalar_dense.default, (node,))
    node.replace_all_uses_with(item, lambda user: user is not item)
    item.meta.update(val=integer, unbacked_bindings={integer.node.expr: ()})
    node.meta.pop("unbacked_bindings", None)
    node.meta["val"], node.type = example.clone(), None


def _box_element(node: Node, argument_index: int, element_index: int) -> Node:
    """Box one integer in the list that is the argument of `node` at `argument_index`."""
    elements = list(node.args[argument_index])
    with node.graph.inserting_before(node):
        elements[element_index] = _box_integer(node.graph, elements[element_index])
    node.update_arg(argument_index, tuple(elements))
    return elements[element_index]


def _box_result(gm: GraphModule, node: Node, index: int) -> None:
    is_loop = node.target is higher_order.while_loop
    subgraphs = [getattr(gm, source.target) for source in node.all_input_nodes if source.op == "get_attr"]
    subgraphs = [subgraph for subgraph in subgraphs if isinstance(subgraph, GraphModule)]
    for subgraph in subgraphs[1:] if is_loop else subgraphs:
        example = get_example(_box_element(subgraph.graph.output_node(), 0, index))
    if is_loop:
        _box_element(node, 2, index)
        for subgraph in subgraphs:
            _unbox_integer(subgraph.graph.find_nodes(op="placeholder")[index], example)
    results = list(node.meta["val"])
    bindings = node.meta.get("unbacked_bindings") or {}
    node.meta["unbacked_bindings"] = {symbol: path for symbol, path in bindings.items() if path[0].idx != index}
    results[index] = example.clone()
    node.meta["val"] = tuple(results)
    for user in [user for user in node.users if user.args[1] == index]:
        _unbox_integer(user, example)
    for module in (gm, *subgraphs):
        module.recompile()


def box_integer_results(gm: GraphModule) -> None:
    for node in list(gm.graph.nodes):
        if node.target in (higher_order.while_loop, higher_order.cond):
            if any(map(is_on_target_device, (node, *node.all_input_nodes))):
                for index, result in enumerate(node.meta["val"]):
                    if isinstance(result, int | torch.SymInt):
                        _box_result(gm, node, index)
