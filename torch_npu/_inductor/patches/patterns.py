"""Patches of Inductor's graph patterns."""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._inductor import pattern_matcher
from torch._inductor.fx_passes import apply_gumbel_max_trick, fuse_attention, joint_graph, post_grad, pre_grad
from torch._inductor.pattern_matcher import Arg, CallFunction, Match, PatternEntry, PatternMatcherPass
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .. import lowering
from ..codegen.ir.ops import is_lossless_cast
from ..fx_passes import attention, pooling, rewrites
from ..fx_passes.nodes import get_example, is_on_target_device
from .registry import register_patch, replace_attribute, wrap_attribute

aten = torch.ops.aten
_PASSES = (*joint_graph.pass_patterns, *post_grad.pass_patterns, pre_grad.apply_gumbel_max_trick_pass)


def _get_entries(passes: Iterable[PatternMatcherPass]) -> list[PatternEntry]:
    """Return the distinct entries of `passes`. An entry is registered once for each operator that it can match."""
    entries = (entry for graph_pass in passes for entry in itertools.chain(*graph_pass.patterns.values()))
    return list({id(entry): entry for entry in entries}.values())


def _is_target_match(match: Match) -> bool:
    return any(is_on_target_device(node) for node in match.output_nodes() if node is not None)


def _mark_patched(entry: PatternEntry, patch_name: str) -> bool:
    """Record `patch_name` on `entry`, and return whether it is new. Inductor adds entries during compilations."""
    patch_names = vars(entry).setdefault("npu_patches", set())
    is_new = patch_name not in patch_names
    patch_names.add(patch_name)
    return is_new


def _ignores_alpha(match: Match) -> bool:
    return "alpha" not in match.kwargs and any(node.kwargs.get("alpha", 1) != 1 for node in match.nodes)


@register_patch()
def patch_pattern_checks() -> None:
    """A pattern ignores the keywords that it does not list, so `add(a @ b, c, alpha=2)` would lose its `alpha`.

    The patterns of `randperm`, which only save a bounds check, raise on `x[randperm(n)]` in torch 2.11.
    """

    def check_match(original_fn: Callable[[Match], bool], match: Match) -> bool:
        is_unsafe = _ignores_alpha(match) or any(node.target is aten.randperm.default for node in match.nodes)
        return not (is_unsafe and _is_target_match(match)) and original_fn(match)

    def apply_pass(graph_pass: PatternMatcherPass, original_fn: Callable[..., int], *args: Any, **kwargs: Any) -> int:
        for entry in _get_entries([graph_pass]):
            if _mark_patched(entry, "checks"):
                wrap_attribute(entry, "extra_check")(check_match)
        return original_fn(*args, **kwargs)

    for graph_pass in _PASSES:
        wrap_attribute(graph_pass, "apply")(functools.partial(apply_pass, graph_pass))


def _is_lossless_cast(match: Match) -> bool:
    source = get_example(match.kwargs["arg"])
    return source is not None and is_lossless_cast(match.kwargs["dtype1"], source.dtype)


def _has_row_bias(match: Match) -> bool:
    """The library's `addmm` takes no CPU scalar, and copies a matrix, whose addition can fuse with its consumer."""
    bias = match.kwargs["inp"]
    if not isinstance(bias, torch.fx.Node) or not is_on_target_device(bias):
        return False
    return get_example(bias).ndim < 2 or statically_known_true(get_example(bias).shape[0] == 1)


def _normalizes_last_dimension(match: Match) -> bool:
    node = match.kwargs["softmax"]
    if getattr(node, "target", None) is not torch.nn.functional.softmax:
        return False
    dim = pattern_matcher.get_arg_value(node, 1, "dim")
    return dim in (-1, get_example(node).ndim - 1)


def _reject_match(_match: Match) -> bool:
    return False


# The condition under which each of Inductor's handlers may run on our devices.
_HANDLER_CONDITIONS: dict[str, Callable[[Match], bool]] = {
    "pointless_convert": _is_lossless_cast,
    "addmm": _has_row_bias,
    apply_gumbel_max_trick.apply_gumbel_max_trick.__name__: _normalizes_last_dimension,
    # It multiplies the bias by a `beta` of zero, which propagates a NaN. Our lowering fuses the bias anyway.
    "unfuse_bias_add_to_pointwise": _reject_match,
    # It bypasses our lowering of matmuls, which fuses two products.
    "mm_plus_mm": _reject_match,
    # It computes in float64, and does not round the fill value to its type.
    "pointless_cumsum_replacement": _reject_match,
    # It rounds integers to float32 and drops the bounds check. Our lowering makes the same selection.
    "scatter_upon_const_tensor": _reject_match,
    # They return their operands, which then alias a result or are mutated instead of it.
    "splitwithsizes_cat_replace": _reject_match,
    "cat_splitwithsizes_replace": _reject_match,
}


def _find_entries(handler_name: str) -> list[PatternEntry]:
    entries = [
        entry for entry in _get_entries(_PASSES) if hasattr(entry, "handler") and entry.handler.__name__ == handler_name
    ]
    if not entries:
        raise LookupError(f"Inductor in torch {torch.__version__} has no pattern with the handler {handler_name!r}")
    return entries


@register_patch()
def patch_pattern_handlers() -> None:
    """Some patterns change the result under conditions that they do not check: see `_HANDLER_CONDITIONS`."""

    def check_match(condition: Callable[[Match], bool], original_fn: Callable[[Match], bool], match: Match) -> bool:
        return (not _is_target_match(match) or condition(match)) and original_fn(match)

    def rewrite_softmax(original_fn: Callable[..., None], match: Match, /, *args: Any, **kwargs: Any) -> None:
        if not _is_target_match(match):
            return original_fn(match, *args, **kwargs)
        rewrites.round_scaled_logits(match.output_node())

    for handler_name, condition in _HANDLER_CONDITIONS.items():
        for entry in _find_entries(handler_name):
            wrap_attribute(entry, "extra_check")(functools.partial(check_match, condition))
    for entry in _find_entries("mul_softmax_pattern") + _find_entries("div_softmax_pattern"):
        wrap_attribute(entry, "handler")(rewrite_softmax)


@register_patch()
def patch_attention_patterns() -> None:
    """The attention patterns ignore dimensions, permutations, casts and constants, and change fully masked rows.

    For our devices they only find the nodes, from which `fx_passes.attention` derives the replacement.
    """
    has_supported_types = fuse_attention._sfdp_params_check

    def check_match(original_fn: Callable[[Match], bool], match: Match) -> bool:
        if not _is_target_match(match):
            return original_fn(match)
        if not has_supported_types(match):
            return False
        if (replacement := attention.build_replacement(match)) is not None:
            replace_attribute(match, "replacement_graph", replacement[0])
            replace_attribute(match, "args", replacement[1])
        return replacement is not None

    def normalize_args(original_fn: Callable[..., list[Any]], *inputs: Any, **kwargs: Any) -> list[Any]:
        return list(inputs) or original_fn(**kwargs)

    @wrap_attribute(joint_graph, "lazy_init")
    def register_patterns(original_fn: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        original_fn(*args, **kwargs)
        records = pattern_matcher._known_precompiled_patterns  # tuples in torch 2.11, dataclasses later
        precompiled = [record if isinstance(record, tuple) else vars(record).values() for record in records]
        pattern_ids = {id(pattern) for search_fn, *_, pattern in precompiled if "_sfdp_" in search_fn.__name__}
        entries = [entry for entry in _get_entries([joint_graph.patterns]) if id(entry.pattern) in pattern_ids]
        if not entries:
            raise LookupError(f"Inductor in torch {torch.__version__} has no attention pattern named _sfdp_*")
        for entry in entries:
            if _mark_patched(entry, "attention"):
                wrap_attribute(entry, "extra_check")(check_match)
                wrap_attribute(entry, "normalize_args")(normalize_args)


@register_patch()
def patch_pattern_tables() -> None:
    """Inductor has no per-device table of patterns, so ours go into its global tables and check the device."""
    register = pattern_matcher.register_graph_pattern
    # These run on the joint graph, because after partitioning the indices are inputs of the backward graph.
    gather = CallFunction(aten._unsafe_index.Tensor, Arg(), Arg())
    scatter = CallFunction([aten._unsafe_index_put.default, aten.index_put.default], Arg(), Arg(), Arg(), True)
    for call, handler in ((gather, rewrites.rewrite_upsampling), (scatter, rewrites.rewrite_upsampling_backward)):
        register(call, lambda match: bool(rewrites.get_scale_factors(match)), pass_dict=joint_graph.patterns)(handler)
    cumsum_call = pattern_matcher.CallFunctionVarArgs(aten.cumsum.default)
    register(cumsum_call, rewrites.is_prefix_count, pass_dict=joint_graph.patterns)(rewrites.rewrite_prefix_count)

    def is_generated_pooling(match: Match) -> bool:
        return lowering.is_generated(match.output_node()) and pooling.has_window_offsets(match)

    pooling_call = pattern_matcher.CallFunctionVarArgs(aten.max_pool2d_with_indices_backward.default)
    register(pooling_call, is_generated_pooling, pass_dict=joint_graph.patterns)(pooling.rewrite_max_pool_backward)
