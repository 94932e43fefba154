"""Patches that make the private format of an input known, guarded and cached (see `runtime/formats.py`)."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

from torch._dynamo import guards
from torch._functorch._aot_autograd import autograd_cache
from torch._guards import Guard, TracingContext
from torch._inductor import codecache, compile_fx
from torch._inductor import lowering as inductor_lowering
from torch._subclasses.fake_tensor import FakeTensorConverter
from torch.fx import GraphModule

from .. import lowering
from ..fx_passes.private_formats import LIBRARY_MATMULS
from ..reasons import Reason, ReasonCode
from ..runtime import formats
from .registry import register_patch, wrap_attribute

# The names in Dynamo's graph of the functions that may decompose into a matmul.
_MATMUL_PATTERN = re.compile(r"linear|matmul|mm\b|einsum|tensordot|attention|encoder_layer", re.IGNORECASE)
_LIBRARY_REASON = Reason(ReasonCode.FASTER_IN_LIBRARY, "an operand has a private format, such as FRACTAL_NZ")


@register_patch()
def patch_fake_formats() -> None:
    """A fake tensor has no format. On its storage, the format also reaches its views and the backward graph."""

    @wrap_attribute(FakeTensorConverter, "from_real_tensor")
    def create_fake(
        original_fn: Callable[..., Any], converter: Any, mode: Any, t: Any, *args: Any, **kwargs: Any
    ) -> Any:
        fake = original_fn(converter, mode, t, *args, **kwargs)
        if formats.is_private(t):
            formats.record_format(fake, formats.get_format(t))
        return fake


@register_patch()
def patch_format_cache_keys() -> None:
    """The keys of the graph caches describe an input by its dtype, shape and strides only."""

    def extend_key(
        original_fn: Callable[..., Any], module: Any, inputs: Sequence[Any], *args: Any, **kwargs: Any
    ) -> Any:
        key, debug_lines = original_fn(module, inputs, *args, **kwargs)
        private_formats = [(index, formats.get_format(x)) for index, x in enumerate(inputs) if formats.is_private(x)]
        return key + codecache.sha256_hash(repr(private_formats).encode())[:16] * bool(private_formats), debug_lines

    wrap_attribute(autograd_cache, "autograd_cache_key")(extend_key)
    wrap_attribute(codecache, "compiled_fx_graph_hash")(extend_key)


def _has_matmul(gm: GraphModule) -> bool:
    graphs = (module.graph for module in gm.modules() if isinstance(module, GraphModule))
    calls = (node for graph in graphs for node in graph.nodes if node.op.startswith("call_"))
    return any(_MATMUL_PATTERN.search(getattr(call.target, "__name__", str(call.target))) for call in calls)


def _is_matrix(value: object) -> bool:
    return formats.has_format(value) and value.dim() > 1


def _guard_format(builder: guards.GuardBuilder, guard: Guard) -> None:
    check = formats.create_format_check(value := builder.get(guard))
    description = guards.get_verbose_code_parts(f"npu format of {guard.name} == {formats.get_format(value)}", guard)
    builder.get_guard_manager(guard).add_lambda_guard(check, description, guard.user_stack)


@register_patch()
def patch_format_guards() -> None:
    """Dynamo would reuse the code for a plain weight after a cast to FRACTAL_NZ, and convert it on each step."""

    @wrap_attribute(compile_fx, "compile_fx")
    def compile_graph(original_fn: Callable[..., Any], model_: GraphModule, *args: Any, **kwargs: Any) -> Any:
        if TracingContext.try_get() is not None and isinstance(model_, GraphModule):
            has_matmul = _has_matmul(model_)  # an optimizer's step has hundreds of inputs, and needs no guard
            for node in model_.graph.find_nodes(op="placeholder"):
                value, source = node.meta.get("example_value"), getattr(node, "_dynamo_source", None)
                if source is not None and (formats.is_private(value) or (has_matmul and _is_matrix(value))):
                    guards.install_guard(source.make_guard(_guard_format))
        return original_fn(model_, *args, **kwargs)


@register_patch()
def patch_library_matmuls() -> None:
    """Inductor would call the opaque copy of a matmul through Python, and report it as an unknown operator."""
    for operator, opaque_copy in LIBRARY_MATMULS.items():
        lower = functools.partial(lowering._lower_to_fallback, operator, _LIBRARY_REASON)
        inductor_lowering.register_lowering(opaque_copy, type_promotion_kind=None)(lower)
        inductor_lowering.fallbacks.add(opaque_copy)
        inductor_lowering.add_layout_constraint(opaque_copy, None)
