"""Patches that keep Inductor's arithmetic equal to eager's on our devices."""

from collections.abc import Callable, Sequence
from typing import Any

from torch._inductor import compile_fx
from torch._inductor.index_propagation import IndexPropagation, IndexPropVar
from torch._inductor.virtualized import V
from torch.fx import GraphModule

from .. import lowering, target
from ..codegen.index_propagation import is_exact
from ..fx_passes.half_rounding import HalfRounding
from .registry import register_patch, wrap_attribute


@register_patch()
def patch_index_propagation() -> None:
    """Inductor evaluates operations on indices in sympy, which neither wraps nor rounds."""

    @wrap_attribute(IndexPropagation, "__init__")
    def initialize(original_fn: Callable[..., None], self: Any, inner: Any, iter_ranges: Any, *args: Any) -> None:
        original_fn(self, inner, iter_ranges, *args)
        self.loop_ranges = iter_ranges

    @wrap_attribute(IndexPropagation, "propagate_sympy")
    def propagate_sympy(original_fn: Callable[..., Any], self: Any, name: str, args: Sequence[Any], kwargs: Any) -> Any:
        result = original_fn(self, name, args, kwargs)
        operands = [arg.value for arg in args if isinstance(arg, IndexPropVar)]
        if not (operands and result.is_symbolic and any(map(target.is_supported_device, V.graph.device_types))):
            return result
        return result if is_exact(self, name, operands, result.value) else self.fallback(name, args, kwargs)


@register_patch()
def patch_half_rounding() -> None:
    """Inductor has no hook between partitioning and the cache lookup, and its post-grad hooks belong to users."""
    rounding = HalfRounding(lowering.is_generated)

    @wrap_attribute(compile_fx, "partition_fn")
    def partition(original_fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        forward, backward = original_fn(*args, **kwargs)
        rounding.round_partitions(forward.graph, backward.graph)
        forward.recompile()
        backward.recompile()
        return forward, backward

    @wrap_attribute(compile_fx, "post_grad_passes")
    def run_passes(original_fn: Callable[..., Any], gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
        rounding.round_graph(gm.graph)
        return original_fn(gm, *args, **kwargs)
