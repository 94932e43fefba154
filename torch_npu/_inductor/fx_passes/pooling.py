"""Computes max pooling's gradient from the window offsets, so that neither its input nor int64 indices are saved."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch._inductor import inductor_prims
from torch._inductor.pattern_matcher import Match
from torch._prims_common import suggest_memory_format

from .builder import GraphBuilder
from .nodes import get_example

aten = torch.ops.aten
MAX_WINDOW_ELEMENTS = 25  # an input element is compared with at most this many offsets
_OFFSETS_TO_INDICES = inductor_prims._low_memory_max_pool_offsets_to_indices


@torch.library.custom_op("npu_inductor::max_pool_backward", mutates_args=())
def _compute_gradient(
    grad: Tensor,
    offsets: Tensor,
    window: Sequence[int],
    input_size: Sequence[int],
    strides: Sequence[int],
    paddings: Sequence[int],
    dilations: Sequence[int],
) -> Tensor:
    indices = _OFFSETS_TO_INDICES(offsets, window, input_size, strides, paddings, dilations)
    sums = grad.new_zeros((*grad.shape[:-2], math.prod(input_size))).scatter_add(
        -1, indices.flatten(-2), grad.flatten(-2)
    )
    return _allocate_gradient(grad, offsets, window, input_size).copy_(sums.unflatten(-1, input_size))


@_compute_gradient.register_fake
def _allocate_gradient(grad: Tensor, offsets: Tensor, _window: object, input_size: Sequence[int], *_: object) -> Tensor:
    shape, memory_format = (*grad.shape[:-2], *input_size), suggest_memory_format(offsets)
    return torch.empty(shape, dtype=grad.dtype, device=grad.device, memory_format=memory_format)


max_pool_backward = torch.ops.npu_inductor.max_pool_backward.default


def has_window_offsets(match: Match) -> bool:
    if (indices := match.args[-1]).target is not _OFFSETS_TO_INDICES:
        return False
    _, window, _, *options = indices.args
    is_static = all(isinstance(size, int) for sizes in (window, *options) for size in sizes)
    return is_static and math.prod(window) <= MAX_WINDOW_ELEMENTS


def rewrite_max_pool_backward(match: Match, grad: torch.fx.Node, *args: torch.fx.Node) -> None:
    node = match.output_node()
    with node.graph.inserting_before(node):
        builder = GraphBuilder(node.graph, node)
        gradient = builder.restore_memory_order(
            builder.call(max_pool_backward, grad, *args[-1].args), get_example(node)
        )
    node.replace_all_uses_with(gradient)
    match.erase_nodes()
