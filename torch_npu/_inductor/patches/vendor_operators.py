"""Patches for graphs that call the vendor's operators, on a device or on the emulator."""

import contextvars
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch._inductor import compile_fx, ir
from torch._inductor.fx_passes import reinplace
from torch._inductor.graph import GraphLowering
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.fx import Graph, GraphModule, Node

from .. import lowering
from ..fx_passes.disjoint_inputs import find_disjoint_aliases
from ..fx_passes.expert_routing import rewrite_expert_routing
from ..fx_passes.int8_weights import route_int8_weights
from ..fx_passes.nodes import is_on_target_device
from ..fx_passes.private_formats import avoid_format_conversions
from ..fx_passes.sampling import rewrite_draws
from ..fx_passes.vendor_fusion import find_consumers, inline_vendor_operators
from ..fx_passes.vendor_matmuls import route_matmuls
from ..runtime.inplace_operators import define_wrappers
from .registry import register_patch, wrap_attribute

_LOWERED_NAMESPACES = ("aten", "prims", "higher_order", "npu_inductor")
# Other backends in the process, such as the vendor's graph engine, need the functional variants.
_is_compiling = contextvars.ContextVar("is_compiling", default=False)


@register_patch()
def patch_inplace_operators() -> None:
    """Functionalization replaces an in-place vendor operator by a variant that copies, and has no hook."""
    inplace_operators = define_wrappers()
    for operator in inplace_operators:  # a pass over Dynamo's graph would remove a call whose results are unused
        torch.fx.node.has_side_effect(operator)
        torch.fx.node.has_side_effect(operator.overloadpacket)

    @wrap_attribute(compile_fx, "compile_fx")
    def compile_graph(original_fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        token = _is_compiling.set(True)
        try:
            return original_fn(*args, **kwargs)
        finally:
            _is_compiling.reset(token)

    @wrap_attribute(FunctionalTensorMode, "__torch_dispatch__")
    def dispatch(
        original_fn: Callable[..., Any], mode: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func not in inplace_operators or not _is_compiling.get():
            return original_fn(mode, func, types, args, kwargs)
        with mode:
            return inplace_operators[func].call_wrapper(*args, **(kwargs or {}))


@register_patch()
def patch_disjoint_inputs() -> None:
    """Of two mutated arguments with one storage, Inductor copies the second, even if they do not overlap."""

    @wrap_attribute(reinplace, "reinplace_inplaceable_ops_core")
    def reinplace_operators(original_fn: Callable[..., None], graph: Graph, **kwargs: Any) -> None:
        roots, get_storage = find_disjoint_aliases(graph), reinplace.get_node_storage
        with mock.patch.object(reinplace, "get_node_storage", lambda node: roots.get(node) or get_storage(node)):
            original_fn(graph, **kwargs)


def _is_in_fallback_list(node: Node) -> bool:
    return lowering._is_in_fallback_list(node.target, node)


@register_patch()
def patch_joint_graph() -> None:
    """A decomposition cannot see its neighbors, and the hooks that run before partitioning belong to users."""

    @wrap_attribute(compile_fx, "joint_graph_passes")
    def run_passes(original_fn: Callable[..., GraphModule], gm: GraphModule, *args: Any, **kwargs: Any) -> GraphModule:
        targets = [node.target for node in gm.graph.nodes]
        rewrite_expert_routing(gm.graph, _is_in_fallback_list)
        rewrite_draws(gm.graph, _is_in_fallback_list)
        route_matmuls(gm.graph, lowering.is_generated, _is_in_fallback_list)
        route_int8_weights(gm.graph, _is_in_fallback_list)
        inline_vendor_operators(gm.graph, lowering.is_generated, _is_in_fallback_list)
        avoid_format_conversions(gm.graph, lowering.is_generated)
        if [node.target for node in gm.graph.nodes] != targets:
            gm.graph.eliminate_dead_code()
            gm.recompile()
        return original_fn(gm, *args, **kwargs)


@register_patch()
def patch_shared_operands() -> None:
    """Inductor stores a pointwise result once for each custom operator that reads it, such as each int8 projection."""

    @wrap_attribute(GraphLowering, "run_node")
    def run_node(original_fn: Callable[..., Any], graph: GraphLowering, node: Node) -> Any:
        result = original_fn(graph, node)
        if isinstance(result, ir.TensorBox) and isinstance(result.data, ir.StorageBox) and is_on_target_device(node):
            if (
                sum(
                    getattr(user.target, "namespace", "aten") not in _LOWERED_NAMESPACES
                    for user in find_consumers(node)
                )
                > 1
            ):
                result.realize()
        return result
