"""The checks and handlers of the graph patterns for nearest upsampling, prefix counts and a scaled softmax."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._inductor.pattern_matcher import Match
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_false
from torch.utils._python_dispatch import _disable_current_modes

from .. import target
from ..codegen.ir.sizes import INT32_MAX
from .nodes import get_example, insert_call

aten, prims = torch.ops.aten, torch.ops.prims
_CAST = prims.convert_element_type.default
_INDEX_ARITHMETIC = (prims.iota.default, _CAST, aten.add.Tensor, aten.mul.Tensor, aten.unsqueeze.default)


def _evaluate_constant(node: Any) -> Any:
    """Return the value of `node` if it depends only on an `arange` of a static length, and otherwise None."""
    if not isinstance(node, Node):
        return node
    if node.target not in _INDEX_ARITHMETIC or any(isinstance(value, Node) for value in node.kwargs.values()):
        return None
    args = [_evaluate_constant(arg) for arg in node.args]
    kwargs = {**node.kwargs, "device": torch.device("cpu")} if "device" in node.kwargs else node.kwargs
    return None if any(arg is None for arg in args) else node.target(*args, **kwargs)


def get_scale_factors(match: Match) -> list[int]:
    """Return the scale factor of each dimension, or [] if the indices are not those of a nearest upsampling."""
    if not target.is_supported_node(match.args[0]):
        return []
    shape, indices = match.args[0].meta["val"].shape, match.args[1]
    first_indexed_dim = sum(index is None for index in indices)
    if len(indices) != len(shape) or None in indices[first_indexed_dim:]:
        return []
    factors = [1] * first_indexed_dim
    with _disable_current_modes():
        for dim in range(first_indexed_dim, len(shape)):
            index, size = _evaluate_constant(indices[dim]), shape[dim]
            if index is None or not isinstance(size, int) or not 0 < size <= index.numel():
                return []
            factors.append(index.numel() // size)
            expected = torch.arange(size, device="cpu").repeat_interleave(factors[-1])
            if not torch.equal(index, expected.view(-1, *[1] * (len(shape) - 1 - dim))):
                return []
    return factors


def _interleave_sizes(shape: Sequence[Any], factors: Sequence[int]) -> list[Any]:
    return [size for pair in zip(shape, factors, strict=True) for size in pair]


def rewrite_upsampling(match: Match, x: Node, _indices: Any) -> None:
    factors = get_scale_factors(match)

    def upsample(x: torch.Tensor) -> torch.Tensor:
        expanded = x.view(_interleave_sizes(x.shape, [1] * x.ndim)).expand(_interleave_sizes(x.shape, factors))
        return expanded.clone(memory_format=torch.contiguous_format).view([n * k for n, k in zip(x.shape, factors)])

    match.replace_by_example(upsample, [x])


def rewrite_upsampling_backward(match: Match, x: Node, _indices: Any, values: Node) -> None:
    factors = get_scale_factors(match)

    def add_windows(x: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        values = values.to(x.device)  # it may be a CPU scalar
        values = values.expand([n * k for n, k in zip(x.shape, factors)]).reshape(_interleave_sizes(x.shape, factors))
        return x + values.sum(list(range(1, values.ndim, 2)), dtype=x.dtype)

    match.replace_by_example(add_windows, [x, values])


def is_prefix_count(match: Match) -> bool:
    """Return whether an int64 `cumsum` counts booleans, so that it fits in int32."""
    x, result = match.args[0], get_example(match.output_node())
    if not target.is_supported_node(x) or result.dtype != torch.int64:
        return False
    source = x.args[0] if x.target is _CAST else x
    return get_example(source).dtype == torch.bool and guard_or_false(result.numel() <= INT32_MAX)


def rewrite_prefix_count(match: Match, x: Node, dim: int, **_: Any) -> None:
    """Store the counts as int32. Their consumers inline the cast, and so need no int64 arithmetic."""
    match.replace_by_example(lambda x: x.cumsum(dim, dtype=torch.int32).long(), [x])


def round_scaled_logits(difference: Node) -> None:
    """In `difference`, which is `x * c - max(x * c)`, a fused multiply-add would leave a residual that overflows `exp`.

    Inductor's rewrite takes up to two more reductions and hides the softmax. Adding zero rounds the product too.
    """
    scaled, row_max = difference.args
    if get_example(scaled).is_floating_point():
        with difference.graph.inserting_after(scaled):
            rounded = insert_call(difference.graph, aten.add.Tensor, scaled, 0.0)
        rounded.meta = scaled.meta | rounded.meta
        for user in (difference, row_max):
            user.replace_input_with(scaled, rounded)
