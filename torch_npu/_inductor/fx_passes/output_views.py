"""Keeps eager's strides in the views that a graph returns."""

from collections.abc import Container
from typing import Any

import torch
from torch._functorch._aot_autograd.schemas import OutputType
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from .. import target
from .memory import get_aliases, get_allocation, is_view
from .nodes import get_forward_metadata, insert_call

aten = torch.ops.aten


def has_observable_strides(node: Node, outputs: Container[Node]) -> bool:
    """Return whether `node` allocates memory that has a view among `outputs`, or an `as_strided` view."""
    if node.op != "call_function" or get_allocation(node) is not node or not target.is_supported_node(node):
        return False
    return any(view in outputs or view.target is aten.as_strided.default for view in get_aliases(node)[1:])


def _find_view_chain(roots: Container[Node], result: Any) -> list[Node]:
    """Return the views that lead from one of `roots` to `result`, in order, or [] if there is no such chain."""
    views: list[Node] = []
    while result not in roots:
        if not (isinstance(result, Node) and is_view(result)):
            return []
        views.insert(0, result)
        result = result.args[0]
    return views


def _replay_views(views: list[Node], source: Node) -> Node:
    for view in views:
        source = insert_call(source.graph, view.target, source, *view.args[1:], **view.kwargs)
    return source


def rebase_views_of_mutated_inputs(gm: GraphModule) -> None:
    """Return views of each mutated input itself, instead of views of its new value, which may have other strides.

    Under dynamic shapes, AOTAutograd applies the strides of a returned view to the input.
    """
    if (metadata := get_forward_metadata()) is None:
        return
    inputs, output = gm.graph.find_nodes(op="placeholder"), gm.graph.output_node()
    results = list(output.args[0])
    # A new value is either returned, before the user's results, or copied into its input.
    mutated_indices = metadata.mutated_inp_runtime_indices
    updates = [(inputs[index], value) for index, value in zip(mutated_indices, results)]
    updates += [node.args[:2] for node in gm.graph.find_nodes(op="call_function", target=aten.copy_.default)]
    bases = {
        value: base
        for base, value in updates
        if target.is_supported_node(base)
        and not statically_known_true(sym_eq(value.meta["val"].stride(), base.meta["val"].stride()))
    }
    for index, info in enumerate(metadata.output_info if bases else (), len(mutated_indices)):
        if info.output_type is OutputType.alias_of_input and (views := _find_view_chain(bases, results[index])):
            with gm.graph.inserting_before(output):
                results[index] = _replay_views(views, bases[views[0].args[0]])  # only its strides and offset are read
            output.update_arg(0, tuple(results))
            if strides := output.meta.get("original_output_strides"):
                strides[index] = results[index].meta["val"].stride()
            gm.recompile()
