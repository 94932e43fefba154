"""Patches of Inductor's passes."""

from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch._inductor import compile_fx, lowering
from torch._inductor.fx_passes import joint_graph, post_grad, pre_grad
from torch._inductor.scheduler import Scheduler
from torch.fx import GraphModule, Node

from .. import target
from ..fx_passes import chunked_loss, constant_masks, copies, matmul_joining, scatter_add, transposed_matmuls
from ..fx_passes.nodes import get_forward_metadata, is_on_target_device
from .registry import register_patch, wrap_attribute


@register_patch()
def patch_copy_removal() -> None:
    """`remove_noop_ops` removes a copy of a tensor that is mutated later, and one that prevents two results aliasing.

    It has no hook, but skips a node whose example arguments are reported as unavailable.
    """

    @wrap_attribute(post_grad, "get_fake_args_kwargs")
    def get_example_arguments(original_fn: Callable[..., Any], node: Node, *args: Any, **kwargs: Any) -> Any:
        is_copy = node.target in post_grad.noop_registry
        if is_copy and target.is_supported_node(node) and copies.is_observable_copy(node):
            return False, (), {}
        return original_fn(node, *args, **kwargs)


@register_patch()
def patch_written_back_results() -> None:
    """`y = x.index_put(...); x.copy_(y); return y` is computed in the memory of `x`, and would return `x` itself.

    Only AOTAutograd's metadata distinguishes it from a function that returns `x`, so this precedes the cache lookup.
    """

    @wrap_attribute(compile_fx, "_compile_fx_inner")
    def compile_graph(original_fn: Callable[..., Any], gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
        metadata = get_forward_metadata()
        if metadata is not None and not kwargs.get("is_backward"):
            copies.copy_written_back_results(gm, metadata)
        return original_fn(gm, *args, **kwargs)


@register_patch()
def patch_saved_inputs() -> None:
    """The partitioner saves an input to recompute `y.sin()` for the backward pass, even if `y` is then mutated."""

    @wrap_attribute(compile_fx, "partition_fn")
    def partition(original_fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        forward, backward = original_fn(*args, **kwargs)
        copies.copy_saved_mutated_inputs(forward, backward, kwargs["num_fwd_outputs"])
        return forward, backward


@register_patch()
def patch_graph_rewrites() -> None:
    """Inductor's hooks for pre-grad, joint and post-grad graphs belong to users."""

    @wrap_attribute(compile_fx, "pre_grad_passes")
    def run_pre_grad_passes(original_fn: Callable[..., Any], gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
        if constant_masks.remove_constant_masks(gm.graph):
            gm.recompile()
        return original_fn(gm, *args, **kwargs)

    @wrap_attribute(compile_fx, "min_cut_rematerialization_partition")
    def partition(original_fn: Callable[..., Any], gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
        chunked_loss.chunk_losses(gm.graph)
        return original_fn(gm, *args, **kwargs)

    @wrap_attribute(compile_fx, "post_grad_passes")
    def run_post_grad_passes(original_fn: Callable[..., Any], gm: GraphModule, is_inference: bool) -> Any:
        if is_inference:
            chunked_loss.chunk_losses(gm.graph)
        matmul_joining.join_matmuls(gm.graph)
        transposed_matmuls.transpose_matmuls(gm.graph)
        scatter_add.rewrite_scatter_adds(gm.graph)
        return original_fn(gm, is_inference)


@register_patch()
def patch_identity_removal() -> None:
    """Constant folding replaces `x * 1` by `x` even if that is returned or mutated, and `x + 0` even for `-0.0`."""

    @wrap_attribute(joint_graph, "remove_no_ops")
    def remove_identities(original_fn: Callable[..., None], gm: GraphModule, *args: Any, **kwargs: Any) -> None:
        find_nodes = gm.graph.find_nodes

        def find_other_nodes(**query: Any) -> list[Node]:
            return [
                node for node in find_nodes(**query) if node.op != "call_function" or not target.is_supported_node(node)
            ]

        with mock.patch.object(gm.graph, "find_nodes", find_other_nodes):
            original_fn(gm, *args, **kwargs)
        if copies.replace_identities_with_copies(gm.graph):
            post_grad.remove_noop_ops(gm.graph)


@register_patch()
def patch_zero_product_folding() -> None:
    """torch 2.11 folds a floating-point `x * 0` to zeros, which loses NaN, infinities and the sign."""

    @wrap_attribute(joint_graph.UniformValueConstantFolder, "_add_peephole_patterns")
    def fold_zero_products(original_fn: Callable[..., None], constant_folder: Any) -> None:
        original_fn(constant_folder)
        for node in filter(target.is_supported_node, list(constant_folder.node_replacements)):
            if node.meta["val"].is_floating_point() or node.meta["val"].is_complex():
                del constant_folder.node_replacements[node]


@register_patch()
def patch_cat_sinking() -> None:
    """Moving `tanh` or `relu` before a `cat` ignores type promotion and `view(dtype)`. We fuse them in any order."""

    @wrap_attribute(pre_grad, "sink_cat_after_pointwise")
    def sink_cats(original_fn: Callable[..., GraphModule], gm: GraphModule) -> GraphModule:
        cats = gm.graph.find_nodes(op="call_function", target=torch.cat)
        return gm if any(map(is_on_target_device, cats)) else original_fn(gm)


@register_patch()
def patch_inplace_padding() -> None:
    """Padding a matmul operand in place fails on a negative pad. A positive one needs padded strides, which we lack."""

    @wrap_attribute(lowering, "inplace_constant_pad_nd")
    def pad_in_place(original_fn: Callable[..., Any], x: Any, *args: Any, **kwargs: Any) -> Any:
        return None if target.is_supported_device(x.get_device()) else original_fn(x, *args, **kwargs)


@register_patch()
def patch_combo_kernels() -> None:
    """With `combo_kernels=True`, the scheduler groups nodes for a generator that only its own Triton backend has."""

    @wrap_attribute(Scheduler, "create_combo_kernel_nodes")
    def create_combo_kernels(original_fn: Callable[..., None], scheduler: Scheduler, *args: Any, **kwargs: Any) -> None:
        if not any(target.is_supported_device(node.get_device()) for node in scheduler.nodes):
            original_fn(scheduler, *args, **kwargs)
