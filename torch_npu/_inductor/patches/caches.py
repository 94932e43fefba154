"""Patches of the graph caches and the code cache."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch._functorch._aot_autograd import autograd_cache
from torch._guards import TracingContext
from torch._inductor import codecache
from torch._inductor.output_code import CompiledFxGraph
from torch.utils._sympy.symbol import SymT, symbol_is_type

from .. import target
from ..fx_passes.nodes import is_on_target_device
from ..runtime import cache
from .registry import register_patch, wrap_attribute

_FLOAT_GUARDS_SEPARATOR = "_floats_"


def _compute_digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:24]


def _hash_float_guards() -> str:
    """Return a digest of everything that the current compilation has assumed about its Python float arguments."""
    context = TracingContext.try_get()
    shape_env = context and context.fake_mode and context.fake_mode.shape_env
    conditions = [guard.expr for guard in shape_env.guards] if shape_env else []
    float_conditions = {
        sympy.srepr(condition)
        for condition in conditions
        if any(symbol_is_type(symbol, SymT.FLOAT) for symbol in condition.free_symbols)
    }
    return _compute_digest(sorted(float_conditions))


def _hash_autocast_state() -> str:
    """The key of torch 2.11 records whether autocast is enabled, but not its type."""
    device_types = (torch._C._get_privateuse1_backend_name(), "cuda")
    return _compute_digest(
        [torch.is_autocast_enabled(name) and torch.get_autocast_dtype(name) for name in device_types]
    )


def _extend_key(original_fn: Callable[..., Any], module: Any, inputs: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    key, debug_lines = original_fn(module, inputs, *args, **kwargs)
    gm = module.gm if isinstance(module, torch._dynamo.utils.GmWrapper) else module
    has_target_input = any(
        isinstance(value, torch.Tensor) and target.is_supported_device(value.device) for value in inputs
    )
    if has_target_input or any(map(is_on_target_device, gm.graph.nodes)):
        key += _hash_autocast_state() + _FLOAT_GUARDS_SEPARATOR + _hash_float_guards()
    return key, debug_lines


def _save_if_key_is_complete(original_fn: Callable[..., None], key: str, *args: Any, **kwargs: Any) -> None:
    _, separator, float_digest = key.partition(_FLOAT_GUARDS_SEPARATOR)
    if not separator or float_digest == _hash_float_guards():
        original_fn(key, *args, **kwargs)


@register_patch()
def patch_cache_keys() -> None:
    """A cache entry keeps only the guards on integers, so one that depends on a float would hit for any value.

    The guards on floats that exist before the lookup become part of the key. If compiling adds more, the result is
    not saved: a hit would skip the stage that installs them. Inductor's cache still holds the kernels in that case,
    because its key is computed after AOTAutograd has run.
    """
    wrap_attribute(autograd_cache, "autograd_cache_key")(_extend_key)
    wrap_attribute(autograd_cache.AOTAutogradCache, "save")(_save_if_key_is_complete)
    wrap_attribute(codecache, "compiled_fx_graph_hash")(_extend_key)
    wrap_attribute(codecache.FxGraphCache, "_save_graph")(_save_if_key_is_complete)


@register_patch()
def patch_module_writes() -> None:
    """Inductor writes a generated module only if its file is absent, so a truncated file would never be replaced."""

    @wrap_attribute(codecache.PyCodeCache, "write")
    def write(original_fn: Callable[..., tuple[str, str]], source_code: str, extra: str = "") -> tuple[str, str]:
        key, path = original_fn(source_code, extra)
        cache.repair_truncated_file(path, source_code)
        return key, path

    @wrap_attribute(CompiledFxGraph, "write_to_disk")
    def write_to_disk(original_fn: Callable[..., str], graph: CompiledFxGraph) -> str:
        path = original_fn(graph)
        cache.repair_truncated_file(path, graph.source_code)
        return path
