"""Builds the fused replacement for a match of one of Inductor's attention patterns.

A pattern fixes the operators and their connections, but not their dimensions, shapes, types or constants. Inductor's
replacement assumes the usual ones. This one is derived from the matched forward nodes, which determine the backward.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.utils import counters
from torch._guards import detect_fake_mode
from torch._inductor.pattern_matcher import Match, fwd_only, joint_fwd_bwd
from torch.fx import GraphModule, Node

from ..codegen.ir.ops import is_lossless_cast
from .nodes import get_example, get_uniform_value, has_shape

aten, prims = torch.ops.aten, torch.ops.prims
_CAST = prims.convert_element_type.default
_VIEWS = (aten.view.default, aten._unsafe_view.default)
_MULTIPLICATIONS = (aten.mul.Tensor, aten.mul.Scalar)
_SCALINGS = (*_MULTIPLICATIONS, aten.div.Tensor)
_REDUCTIONS = (aten.amax.default, aten.sum.dim_IntList, aten.any.dim)
# A score at or below this has a weight of zero beside any ordinary score, so filling with it is masking.
MAX_MASK_FILL_VALUE = torch.finfo(torch.float16).min
_OPERAND_NAMES = ("query", "key", "value")


class _NotAttention(Exception):
    """The matched nodes compute something that `scaled_dot_product_attention` does not."""


def _require(condition: Any) -> None:
    if not condition:
        raise _NotAttention


def _get_scale(node: Node) -> float:
    """Return the constant by which a `mul` or `div` node multiplies its first argument."""
    value = get_uniform_value(node.args[1])
    _require(value and math.isfinite(value) and has_shape(node, get_example(node.args[0]).shape))
    return value if node.target in _MULTIPLICATIONS else 1 / value


def _keeps_matrices(node: Node) -> bool:
    """Return whether a view changes the batch dimensions only."""
    shape = get_example(node).shape
    return len(shape) > 2 and has_shape(node.args[0], (*get_example(node.args[0]).shape[:-2], *shape[-2:]))


def _skip_expand(node: Node) -> Node:
    return node.args[0] if node.target is aten.expand.default else node


@dataclass
class _Attention:
    """The arguments of one attention, as nodes of the matched graph."""

    query: Node
    transposed_key: Node
    value: Node
    scale: float = 1.0
    dropout_p: float = 0.0
    bias: Node | None = None
    condition: Node | None = None  # selects between the scores and `fill_value`
    fills_where_true: bool = False
    fill_value: float = -math.inf
    is_safe_softmax: bool = False  # a row of `-inf` gives zeros instead of NaN
    folded_nodes: list[Node] = field(default_factory=list)  # scalings of the operands that are part of `scale`

    def parse_operand(self, node: Node, source: Node, may_scale: bool) -> None:
        """Account for the nodes that derive the matmul operand `node` from the pattern's argument `source`."""
        while node is not source:
            if node.target in _SCALINGS and may_scale:
                self.scale *= _get_scale(node)
                self.folded_nodes.append(node)
            else:
                _require(node.target in (*_VIEWS, aten.permute.default, aten.expand.default, aten.clone.default))
            node = node.args[0]

    def parse_step(self, node: Node, steps: list[Node]) -> None:
        """Account for `node`, one of the `steps` that derive the weights from the product of query and key."""
        dtype, rank = get_example(self.query).dtype, get_example(node).ndim
        is_before_softmax = all(step.target is not aten.exp.default for step in steps[: steps.index(node)])
        if node.target in _VIEWS:
            _require(_keeps_matrices(node))
        elif node.target is aten.expand.default:
            _require(has_shape(node, get_example(node.args[0]).shape))
        elif node.target is _CAST:
            _require(is_lossless_cast(node.args[1], dtype))
        elif node.target in _REDUCTIONS:
            _require(node.args[1] in (-1, rank - 1, [-1], [rank - 1]))
        elif node.target is aten.eq.Scalar:
            _require(node.args[1] == -math.inf)
        elif is_before_softmax and node.target in _SCALINGS:
            _require(self.bias is None and self.condition is None)
            self.scale *= _get_scale(node)
        elif is_before_softmax and node.target in (aten.add.Tensor, aten.where.self):
            self._parse_mask(node, steps)
        elif node.target is aten.where.self:
            _require(get_uniform_value(node.args[1]) == 0)
            self.is_safe_softmax = True
        elif node.target is aten.mul.Tensor:
            self._parse_dropout(node, steps)
        else:
            softmax_operators = (aten.sub.Tensor, aten.exp.default, aten.div.Tensor, aten.logical_not.default)
            _require(node.target in (*softmax_operators, aten.clone.default))

    def _parse_mask(self, node: Node, steps: list[Node]) -> None:
        query = get_example(self.query)
        _require(has_shape(node, (*query.shape[:-1], get_example(self.transposed_key).shape[-1])))
        if node.target is aten.add.Tensor:
            _require(self.bias is None and node.args[0] in steps and isinstance(node.args[1], Node))
            self.bias = _skip_expand(node.args[1])
            bias = get_example(self.bias)
            _require(isinstance(bias, torch.Tensor) and bias.device == query.device)
            _require(is_lossless_cast(query.dtype, bias.dtype))
        else:
            _require(self.bias is None and self.condition is None)
            self.condition, self.fills_where_true = _skip_expand(node.args[0]), node.args[2] in steps
            self.fill_value = get_uniform_value(node.args[1 if self.fills_where_true else 2])
            _require(self.fill_value is not None and self.fill_value <= MAX_MASK_FILL_VALUE)

    def _parse_dropout(self, node: Node, steps: list[Node]) -> None:
        if node.args[0] in steps:
            _require(math.isclose(_get_scale(node) * (1 - self.dropout_p), 1))
        else:
            _require(node.args[0].target is aten.gt.Scalar and len(node.users) == 1)
            sample, self.dropout_p = node.args[0].args
            _require(isinstance(self.dropout_p, float) and has_shape(sample, get_example(node).shape))

    def compute(self, query: Tensor, transposed_key: Tensor, value: Tensor, masks: dict[Node, Tensor]) -> Tensor:
        key, value = (x.reshape(*query.shape[:-2], *x.shape[-2:]) for x in (transposed_key, value))
        mask = None
        if self.condition is not None:
            mask = ~masks[self.condition] if self.fills_where_true else masks[self.condition]
            # Equal fill values give uniform weights, as a query of zeros does, and `-inf` gives NaN.
            is_filled_row = ~mask.any(-1, keepdim=True)
            query = query.masked_fill(is_filled_row, math.nan if self.fill_value == -math.inf else 0)
        if self.bias is not None:
            bias = masks[self.bias].to(query.dtype)
            mask = bias if mask is None else bias.where(mask, bias + self.fill_value)
            if not self.is_safe_softmax:
                mask = mask.masked_fill((mask == -math.inf).all(-1, keepdim=True), math.nan)
        elif mask is not None:
            mask = mask | is_filled_row
        # The library's fused kernels take four dimensions, of which the last is contiguous.
        operands = [x if x.stride(-1) == 1 else x.contiguous() for x in (query, key.mT, value)]
        operands = [x[None] if x.ndim == 3 else x for x in operands]
        mask = None if mask is None else mask[(None,) * (2 - mask.ndim)]
        return aten.scaled_dot_product_attention(*operands, mask, self.dropout_p, scale=self.scale)


def _get_operand(node: Node, match: Match) -> Node:
    """Return a `bmm` operand as it was before its batch dimensions were flattened."""
    return node.args[0] if node in match.nodes and node.target in _VIEWS and _keeps_matrices(node) else node


def _get_ancestors(node: Node, match: Match) -> set[Node]:
    """Return `node` and the matched nodes that it is computed from."""
    ancestors = [node]
    for ancestor in ancestors:
        ancestors += [
            source for source in ancestor.all_input_nodes if source in match.nodes and source not in ancestors
        ]
    return set(ancestors)


def _parse_attention(match: Match) -> _Attention:
    result = match.output_nodes()[0]
    forward_nodes = sorted(_get_ancestors(result, match))
    products = [node for node in forward_nodes if node.target is aten.bmm.default]
    _require(len(products) == 2)
    scores, weighted_sum = products
    _require(result is weighted_sum or (result.target in _VIEWS and result.args[0] is weighted_sum))
    operands = [_get_operand(node, match) for node in (*scores.args, weighted_sum.args[1])]
    attention = _Attention(*operands)
    for name, operand in zip(_OPERAND_NAMES, operands):
        attention.parse_operand(operand, match.kwargs[name], may_scale=name != "value")
        _require(get_example(operand).dtype == get_example(result).dtype and get_example(operand).is_floating_point())
    steps = [scores]
    for node in forward_nodes:
        if node < weighted_sum and any(source in steps for source in node.all_input_nodes):
            steps.append(node)
    for node in steps[1:]:
        attention.parse_step(node, steps)
    return attention


def _trace(function: Callable[..., Any], inputs: list[Node], is_training: bool) -> GraphModule:
    examples = list(get_example(inputs))
    with detect_fake_mode(examples):
        for index, example in enumerate(examples):
            if isinstance(example, Tensor):
                examples[index] = example.new_empty_strided(example.shape, example.stride()).detach()
                examples[index].requires_grad_(is_training and index < len(_OPERAND_NAMES))
        return (joint_fwd_bwd if is_training else fwd_only)(function, examples)


def build_replacement(match: Match) -> tuple[GraphModule, list[Node]] | None:
    """Return the graph that replaces `match` and its input nodes, or None if `match` is not an attention."""
    try:
        attention = _parse_attention(match)
    except _NotAttention:
        return None
    sources = [match.kwargs[name] for name in _OPERAND_NAMES]
    tangents = [match.kwargs[name] for name in sorted(match.kwargs) if name.startswith("tangents_")]
    # Some patterns also return the permuted key and value.
    result, *other_results = (
        node
        for node in match.output_nodes()
        if node is not None and not any(user in _get_ancestors(node, match) for x in tangents for user in x.users)
    )
    arguments = (source for node in sorted(_get_ancestors(result, match)) for source in node.all_input_nodes)
    sizes = [node for node in arguments if isinstance(get_example(node), torch.SymInt)]
    other_inputs = [node for node in dict.fromkeys([attention.condition, attention.bias, *sizes]) if node is not None]

    def compute_results(*values: Any) -> tuple[Tensor, ...]:
        other_values = dict(zip(other_inputs, values[len(sources) :], strict=True))

        def evaluate(index: int, node: Node) -> Any:
            """One node can be several of the `sources`, each with its own gradient, so `index` selects among them."""
            if node is sources[index] or node in other_values:
                return values[index] if node is sources[index] else other_values[node]
            if node.target is aten.clone.default or node in attention.folded_nodes:
                return evaluate(index, node.args[0])
            operator = aten.reshape.default if node.target in _VIEWS else node.target
            return operator(*torch.fx.map_arg(node.args, functools.partial(evaluate, index)))

        operands = enumerate((attention.query, attention.transposed_key, attention.value))
        query, transposed_key, value = (evaluate(index, node) for index, node in operands)
        output = attention.compute(query, transposed_key, value, other_values)
        if result.target in _VIEWS:
            output = output.reshape(torch.fx.map_arg(result.args[1], other_values.__getitem__))
        else:
            output = output.flatten(0, -3)
        return output, *(evaluate(index, node) for index, node in enumerate(other_results, 1))

    replacement = _trace(compute_results, [*sources, *other_inputs], is_training=bool(tangents))
    # A joint graph ends with one gradient per input, and ours has other inputs than the pattern.
    output_node, result_count = replacement.graph.output_node(), len(match.output_nodes())
    output_node.update_arg(0, [*output_node.args[0], *[None] * result_count][:result_count])
    counters["inductor"]["fuse_attention"] += 1
    return replacement, [*sources, *other_inputs, *tangents]
