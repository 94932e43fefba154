"""Decides which copies a program can observe, and turns arithmetic identities into copies."""

import math
from typing import Any

import torch
from torch._functorch._aot_autograd.schemas import OutputType, ViewAndMutationMeta
from torch.fx import Graph, GraphModule, Node

from .. import target
from . import memory
from .nodes import get_example, get_uniform_value, has_shape, insert_call

aten = torch.ops.aten
# The right operand that leaves every value unchanged. `-0.0 + 0.0` is `0.0`, so an addition needs `-0.0`.
_IDENTITY_OPERANDS = {aten.add.Tensor: -0.0, aten.sub.Tensor: 0.0, aten.mul.Tensor: 1.0, aten.div.Tensor: 1.0}


def _is_returned(node: Node) -> bool:
    return any(user.op == "output" for user in memory.get_alias_users(node))


def _is_mutated_input(node: Node) -> bool:
    """Mutations that autograd must see are applied after the graph has run, so only the metadata shows them."""
    if node.op != "placeholder":
        return False
    users = (user for user in node.users if isinstance(user.target, torch._ops.OpOverload))
    if any(user.target._schema.is_mutable and user.args[0] is node for user in users):
        return True
    descriptions = node.graph.output_node().meta.get("desc") or ()
    return any(getattr(output, "mutated_input", False) == node.meta.get("desc") for output in descriptions)


def is_observable_copy(copy: Node) -> bool:
    """Return whether replacing `copy`, which has the values of one operand, by that operand could change a result."""
    if memory.is_view(copy) or not copy.all_input_nodes:
        return False
    source = copy.args[1] if copy.target in (aten.copy.default, aten.slice_scatter.default) else copy.all_input_nodes[0]
    base, allocation = memory.get_view_base(source), memory.get_allocation(source)
    if _is_mutated_input(base):
        return True
    if _is_returned(copy) and not memory.is_written_back(copy):
        if memory.is_graph_input(base) or _is_returned(allocation) or memory.is_written_back(allocation):
            return True
    users = memory.get_alias_users(copy)
    if any(user.target is aten.as_strided.default for user in users) and source is not base:
        return True  # a storage offset would count from the start of `base`
    calls = set(filter(memory.is_functionalized_call, users))
    return bool(calls) and not calls.isdisjoint(memory.get_alias_users(allocation))


def _is_identity(node: Node, source: Any, operand: Any) -> bool:
    value, identity = get_uniform_value(operand), _IDENTITY_OPERANDS[node.target]
    result, example = get_example((node, source))
    if value != identity or node.kwargs or not isinstance(example, torch.Tensor) or result.is_complex():
        return False
    if result.is_floating_point() and math.copysign(1, value) != math.copysign(1, identity):
        return False
    return (result.dtype, result.device) == (example.dtype, example.device) and has_shape(source, result.shape)


def replace_identities_with_copies(graph: Graph) -> bool:
    """Replace `x * 1` and the like by a copy of `x`. Return whether the graph has changed."""
    has_changed = False
    for node in [node for node in graph.nodes if node.target in _IDENTITY_OPERANDS and target.is_supported_node(node)]:
        is_commutative = node.target in (aten.add.Tensor, aten.mul.Tensor)
        for source, operand in (node.args, node.args[::-1]) if is_commutative else (node.args,):
            if _is_identity(node, source, operand):
                with graph.inserting_before(node):
                    copy = insert_call(graph, aten.clone.default, source)
                copy.meta = node.meta
                node.replace_all_uses_with(copy)
                graph.erase_node(node)
                has_changed = True
                break
    return has_changed


def copy_written_back_results(gm: GraphModule, metadata: ViewAndMutationMeta) -> None:
    """Copy each result of a forward graph that has its own storage in eager, but is also the new value of an input.

    Inductor computes such a value in the memory of the input, and would return the input.
    """
    if not any(map(target.is_supported_node, gm.graph.find_nodes(op="call_function", target=aten.copy_.default))):
        return
    results = gm.graph.output_node().args[0]
    for index, info in enumerate(metadata.output_info, len(metadata.mutated_inp_runtime_indices)):
        result = results[index]
        if info.output_type in (OutputType.non_alias, OutputType.unsafe_view_alias) and isinstance(result, Node):
            if target.is_supported_node(result) and memory.is_written_back(memory.get_view_base(result)):
                _copy_result(gm, index)


def copy_saved_mutated_inputs(forward: GraphModule, backward: GraphModule, result_count: int) -> None:
    """Save a copy instead of each input that `forward` mutates. Its first `result_count` outputs are not saved."""
    mutated_by_backward = {node.name for node in backward.graph.nodes if _is_mutated_input(node)}
    for index, saved in enumerate(forward.graph.output_node().args[0][result_count:], result_count):
        if target.is_supported_node(saved) and _is_mutated_input(base := memory.get_view_base(saved)):
            if base.name not in mutated_by_backward:
                _copy_result(forward, index)


def _copy_result(gm: GraphModule, index: int) -> None:
    """Replace the output at `index` by a copy, taken before any input is mutated."""
    output = gm.graph.output_node()
    results = list(output.args[0])
    result = insertion_point = results[index]
    while insertion_point.op == "placeholder" or insertion_point is result:
        insertion_point = insertion_point.next
    with gm.graph.inserting_before(insertion_point):
        results[index] = insert_call(gm.graph, aten.clone.default, result)
    output.update_arg(0, tuple(results))
    gm.recompile()
