"""Patches that keep Inductor from sharing or laying out memory in ways that a program can distinguish from eager."""

from collections.abc import Callable
from typing import Any

from torch._inductor import ir
from torch._inductor.fx_passes import reinplace
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._ordered_set import OrderedSet

from ..fx_passes.inplace import copy_unsafe_inplace_operands
from ..fx_passes.output_views import has_observable_strides
from .registry import register_patch, wrap_attribute


@register_patch()
def patch_reinplacing() -> None:
    """Inductor runs an update in place even if that overwrites a value that is still live."""

    @wrap_attribute(reinplace, "reinplace_inplaceable_ops_core")
    def reinplace_operators(original_fn: Callable[..., None], graph: Graph, **kwargs: Any) -> None:
        copy_unsafe_inplace_operands(graph)
        original_fn(graph, **kwargs)


@register_patch()
def patch_view_base_strides() -> None:
    """Inductor may give the base of a returned view any stride order, or store it inside a `cat`.

    But such a view must not alias another result, and AOTAutograd applies the strides of a view of a mutated input to
    the input itself.
    """

    @wrap_attribute(GraphLowering, "run_node")
    def run_node(original_fn: Callable[..., Any], graph: GraphLowering, node: Node) -> Any:
        result = original_fn(graph, node)
        if not has_observable_strides(node, graph.user_visible_output_strides):
            return result
        if free_unbacked_symbols(strides := node.meta["val"].stride()):
            return result
        with ir.IRNode.current_origins(OrderedSet([node])), graph.set_current_node(node), V.set_current_node(node):
            result.realize()
            return ir.ExternKernel.require_exact_strides(result, strides)
