"""Traces `score_mod`, its joint graph and `mask_mod` into the tile IR."""

import math
import operator
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import sympy
import torch
from torch._inductor import ir as inductor_ir
from torch._inductor.exc import SubgraphLoweringException
from torch._inductor.kernel.flex.common import create_placeholder
from torch._inductor.subgraph_lowering import PointwiseSubgraphLowering
from torch._inductor.virtualized import OpsWrapper, V

from ...codegen import pipeline
from ...codegen.ir import indexing, ops, sizes
from ...codegen.ir.nodes import Address, Buffer, Const, Index, Kernel, Op, Store, Value, walk
from ...codegen.passes import legalize
from ...codegen.tracing import Tracer
from ...target.chips import Chip
from . import paging
from .problem import IterationSpace, Mods, Scaled, Tensor, UnsupportedAttention

INDEX_PARAMETERS = ("flex_batch", "flex_head", "flex_query", "flex_key")
_SCORE, _GRAD_SCORE = "flex_score", "flex_grad_score"
SCORE_PARAMETERS = (_SCORE, *INDEX_PARAMETERS)
_MAX_HOISTED_FACTOR = 2.0**16  # hoisting a larger factor could overflow the remaining expression
_MAX_TANH_GAIN = 2.0**11
_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "neg": operator.neg}


@dataclass(frozen=True)
class GradientTerm:
    """`value` is added to the gradient of captured tensor `capture`, at `indices`."""

    capture: int
    indices: Sequence[Any]
    value: Any


@dataclass(frozen=True)
class Graphs:
    """The user's pointwise functions, lowered by Inductor."""

    score: Any
    mask: Any
    gradient: Any = None
    terms: Sequence[GradientTerm] = ()


def _lower_subgraph(
    module: torch.fx.GraphModule, names: Sequence[str], captured: Sequence[Any], device: torch.device
) -> Any:
    dtypes = (torch.int32 if name in INDEX_PARAMETERS else torch.float32 for name in names)
    placeholders = [create_placeholder(name, dtype, device) for name, dtype in zip(names, dtypes, strict=True)]
    lowering = PointwiseSubgraphLowering(module, root_graph_lowering=V.graph)
    with V.set_graph_handler(lowering):
        lowering.run(*placeholders, *captured)
    outputs = lowering.graph_outputs
    return outputs if isinstance(outputs, list | tuple) else [outputs]


def _is_scatter(node: torch.fx.Node) -> bool:
    return node.target is torch.ops.flex_lib.zeros_and_scatter.default


def _find_terms(node: torch.fx.Node, indices: tuple[Any, ...] = ()) -> Iterator[list[Any]]:
    """Yield `[value, *indices]` for each scatter in `node`, a captured tensor's gradient, which is their sum."""
    if _is_scatter(node):
        _, inner_indices, value = node.args
        yield from _find_terms(value, (*indices, *inner_indices))  # type: ignore[arg-type,misc]
    elif node.target is torch.ops.aten.add.Tensor and node.meta["val"].dim():
        for side in node.args:
            yield from _find_terms(side, indices)  # type: ignore[arg-type]
    else:
        yield [node, *indices]


def _remove_scatters(joint: torch.fx.GraphModule) -> tuple[torch.fx.GraphModule, list[tuple[int, int]]]:
    """Return the joint graph with scalar outputs, and each term's captured tensor index and output count."""
    graph = torch.fx.Graph()
    outputs: Any = graph.graph_copy(joint.graph, {})
    gradients = enumerate(outputs[1 + len(INDEX_PARAMETERS) :])
    terms = [(capture, term) for capture, node in gradients if node is not None for term in _find_terms(node)]
    graph.output([outputs[0], *(node for _, term in terms for node in term)])
    graph.eliminate_dead_code()
    return torch.fx.GraphModule(joint, graph), [(capture, len(term)) for capture, term in terms]


def lower_mods(
    score: inductor_ir.Subgraph,
    mask: inductor_ir.Subgraph,
    joint: inductor_ir.Subgraph | None,
    captured: tuple[Sequence[Any], Sequence[Any]],
    device: torch.device,
    source_line: str,
) -> Graphs:
    try:
        (lowered_score,) = _lower_subgraph(score.graph_module, SCORE_PARAMETERS, captured[0], device)
        (lowered_mask,) = _lower_subgraph(mask.graph_module, INDEX_PARAMETERS, captured[1], device)
        if joint is None:
            return Graphs(lowered_score, lowered_mask)
        module, lengths = _remove_scatters(joint.graph_module)
        gradient, *rest = _lower_subgraph(module, (*SCORE_PARAMETERS, _GRAD_SCORE), captured[0], device)
    except SubgraphLoweringException as error:
        cause = f"score_mod and mask_mod may only compute on single elements ({str(error).splitlines()[0]})"
        raise UnsupportedAttention(source_line, cause) from error
    terms = []
    for capture, length in lengths:
        (value, *indices), rest = rest[:length], rest[length:]
        if len(indices) != len(captured[0][capture].get_size()) or value.get_size():
            raise UnsupportedAttention(source_line, "a captured tensor with a gradient needs an index per dimension")
        terms.append(GradientTerm(capture, indices, value))
    return Graphs(lowered_score, lowered_mask, gradient, terms)


def to_expression(value: Value) -> sympy.Expr | None:
    """Return `value` as an expression of axes and sizes, or None if it is not integer arithmetic on indices."""
    if value.dtype not in (torch.int32, torch.int64):
        return None
    if isinstance(value, Const | Index):
        return sympy.Integer(value.value) if isinstance(value, Const) else value.expr
    if not ops.is_op(value, "cast", *_ARITHMETIC):
        return None
    assert isinstance(value, Op)
    args = [to_expression(arg) for arg in value.args]
    if any(arg is None for arg in args):
        return None
    return args[0] if value.name == "cast" else sympy.expand(_ARITHMETIC[value.name](*args))  # type: ignore[operator]


def depends_on(value: Value, *sources: Value) -> bool:
    return any(node in sources for node in walk([value]))


class _ModTracer(Tracer):
    def __init__(self, chip: Chip, space: IterationSpace, scale: Value, key_block_size: int | None) -> None:
        super().__init__(chip, operators=("higher_order.flex_attention",))
        self.space, self.key_block_size = space, key_block_size
        positions = (ops.index(position, torch.int32) for position in (*space.query_index, space.key))
        self.placeholders = dict(zip(INDEX_PARAMETERS, positions, strict=True))
        self.placeholders |= {_SCORE: ops.mul(space.qk_product, scale), _GRAD_SCORE: space.grad_score}

    def trace_value(self, lowered: Any) -> Value:
        return OpsWrapper._unwrap(lowered.make_loader()([sympy.S.Zero] * len(lowered.get_size())))

    def load(self, name: str, index: sympy.Expr) -> Value:
        return self.placeholders[name] if name in self.placeholders else super().load(name, index)

    def floordiv(self, a: Value, b: Value) -> Value:
        return paging.get_page_index(a, b, self.space, self.key_block_size) or self._default("floordiv", (a, b), {})

    def remainder(self, a: Value, b: Value) -> Value:
        page_index = paging.get_page_index(a, b, self.space, self.key_block_size)
        return ops.sub(a, ops.mul(page_index, b)) if page_index else self._default("remainder", (a, b), {})

    def to_dtype(self, x: Value, dtype: torch.dtype, *args: Any, **kwargs: Any) -> Value:
        # The graphs were traced with scores of the inputs' type, but eager keeps them in fp32.
        if dtype in ops.HALF_TYPES and depends_on(x, self.space.qk_product, self.space.grad_score):
            dtype = torch.float32
        return super().to_dtype(x, dtype, *args, **kwargs)

    def indirect_indexing(self, x: Value, size: sympy.Expr, check: bool = True, wrap_neg: bool = True) -> sympy.Expr:
        """Return an affine index if `x` is arithmetic on the axes and is provably in bounds."""
        index = to_expression(x)
        bounds = None if index is None else sizes.get_index_range(index)
        if bounds and sizes.guard_leq(-bounds[0], 0) and sizes.guard_leq(bounds[1] - size, -1):
            return index
        return super().indirect_indexing(x, size, check, wrap_neg)

    def add_term(self, term: GradientTerm, target: Tensor) -> None:
        indices = zip(term.indices, target.sizes, target.strides, strict=True)
        offsets = (self.indirect_indexing(self.trace_value(i), n, check=False) * stride for i, n, stride in indices)
        address = self.build_address(sum(offsets) + target.offset)
        value = ops.cast(self.trace_value(term.value), torch.float32)
        self.stores.append(Store(target.buffer, address, value, address.axes | value.axes, atomic=True))


def _can_hoist(factor: float) -> bool:
    return 1 / _MAX_HOISTED_FACTOR <= abs(factor) <= _MAX_HOISTED_FACTOR


def _split_factor(value: Value) -> Scaled:
    if isinstance(value, Op) and value.name == "mul" and isinstance(factor := value.args[1], Const):
        return Scaled(value.args[0], factor.value) if _can_hoist(factor.value) else Scaled(value, 1.0)
    return Scaled(value, 1.0)


def _split_positive_factor(value: Value) -> Scaled:
    """A maximum can be taken before a factor only if that is positive."""
    return _split_factor(value) if _split_factor(value).factor > 0 else Scaled(value, 1.0)


def _hoist_factors(value: Value, space: IterationSpace) -> Value | None:
    """Hoist and combine constant factors, so that each costs no separate pass over the scores."""
    if not ops.is_op(value, "mul", "div") or not depends_on(value, space.qk_product, space.grad_score):
        return None
    a, b = value.inputs
    (left, first), (right, second) = _split_factor(a), _split_factor(b)
    if isinstance(b, Const) and _can_hoist(b.value):
        factor = first * b.value if ops.is_op(value, "mul") else first / b.value
        return ops.mul(left, 1.0 if math.isclose(factor, 1, rel_tol=1e-12) else factor) if _can_hoist(factor) else None
    if ops.is_op(value, "mul") and a.axes == b.axes and _can_hoist(first * second):
        return ops.mul(ops.mul(left, right), first * second)
    return None


def _find_amplified_tanhs(value: Value, gain: float = 1.0) -> Iterator[Value]:
    """Yield each tanh whose absolute error grows by more than `_MAX_TANH_GAIN` on its way to `value`."""
    if ops.is_op(value, "tanh"):
        yield from [value] * (gain > _MAX_TANH_GAIN)
    elif ops.is_op(value, "mul", "div") and isinstance(factor := value.inputs[1], Const):
        scale = abs(factor.value) if ops.is_op(value, "mul") else 1 / (abs(factor.value) or math.nan)
        gain = math.inf if math.isnan(scale) else gain * scale
    elif not ops.is_op(value, "add", "sub", "neg", "where", "maximum", "minimum"):
        yield from (node for node in walk([value]) if ops.is_op(node, "tanh"))
        return
    for operand in value.inputs:
        yield from _find_amplified_tanhs(operand, gain)


def _rewrite_tanh(value: Value, candidates: Container[Value], gain: float) -> Value | None:
    """Rewrite a tanh with `exp`, for an absolute error of 2^-23. Ascend's accurate tanh takes most of UB.

    The division computes `gain` times the tanh at no cost. The reciprocal remains, for a later factor to cancel.
    """
    if value not in candidates:
        return None
    argument, factor = _split_factor(value.inputs[0])
    denominator = ops.add(ops.exp(ops.mul(argument, 2 * factor)), 1.0)
    return ops.mul(ops.add(ops.div(-2 * gain, denominator), gain), 1 / gain)


def _hoist_subtracted_factors(value: Value, space: IterationSpace) -> Value | None:
    """As `_hoist_factors`, and rewrite `c - x * f` as `(x - c / f) * -f`. Ascend cannot subtract from a scalar."""
    if ops.is_op(value, "sub") and isinstance(constant := value.inputs[0], Const) and value.dtype == torch.float32:
        term, factor = _split_factor(value.inputs[1])
        if _can_hoist(constant.value) and depends_on(term, space.qk_product):
            return ops.mul(ops.add(term, -constant.value / factor), -factor)
    return _hoist_factors(value, space)


def _legalize(values: Sequence[Value], stores: Sequence[Store], chip: Chip) -> tuple[list[Value], tuple[Store, ...]]:
    """Run the passes and the verifier, on a kernel that stores each of `values`."""
    results = [Store(Buffer(f"result{i}", x.dtype), Address(sympy.S.Zero), x, x.axes) for i, x in enumerate(values)]
    passes = pipeline.get_value_passes(allow_scalar_axes=False)
    kernel = pipeline.run_passes(Kernel((*results, *stores)), chip, passes)
    return [store.value for store in kernel.stores[: len(values)]], kernel.stores[len(values) :]


def trace_mods(
    graphs: Graphs,
    space: IterationSpace,
    dtype: torch.dtype,
    scale: Any,
    gradients: Mapping[int, Tensor],
    chip: Chip,
    key_block_size: int | None,
) -> Mods:
    """Return the legalized mods. `gradients` are the zeroed buffers for the captured tensors' gradients."""
    factor = indexing.to_value(scale, {}) if isinstance(scale, sympy.Expr) else ops.const(scale, torch.float32)
    tracer = _ModTracer(chip, space, factor, key_block_size if chip.is_ascend else None)
    gradient: Value = ops.const(0, torch.float32)
    with V.set_ops_handler(tracer):
        score, mask = tracer.trace_value(graphs.score), ops.cast(tracer.trace_value(graphs.mask), torch.bool)
        if graphs.gradient is not None:
            gradient = ops.mul(tracer.trace_value(graphs.gradient), factor)
        for term in graphs.terms:
            tracer.add_term(term, gradients[term.capture])
    is_half = dtype in ops.HALF_TYPES
    has_score_mod = score is not tracer.placeholders[_SCORE]

    score, gradient = (
        legalize.rewrite_value(ops.cast(value, torch.float32), partial(_hoist_factors, space=space))
        for value in (score, gradient)
    )
    tanhs = {value for value in walk([score]) if ops.is_op(value, "tanh") and depends_on(value, space.qk_product)}
    tanhs.difference_update(_find_amplified_tanhs(score))
    scaled = _split_positive_factor(score)
    is_small = is_half and (scaled.value is space.qk_product or ops.is_op(scaled.value, "tanh"))
    if is_half and chip.exponential == "exp" and tanhs:
        # The gradient of the scores is rounded before its factor applies, and fp16 lacks the range for a gain.
        gain = scaled.factor if scaled.value in tanhs and dtype == torch.bfloat16 else 1.0
        for rule in (
            partial(_rewrite_tanh, candidates=tanhs, gain=gain),
            partial(_hoist_subtracted_factors, space=space),
        ):
            score, gradient = (legalize.rewrite_value(value, rule) for value in (score, gradient))
        scaled = _split_positive_factor(score)
    scaled_grad = _split_factor(gradient)
    values = [scaled.value, scaled_grad.value, mask]
    values = [legalize.rewrite_value(value, partial(paging.narrow_comparison, space=space)) for value in values]
    (score, gradient, mask), stores = _legalize(values, tracer.stores, chip)
    return Mods(
        Scaled(score, scaled.factor), Scaled(gradient, scaled_grad.factor), mask, stores, has_score_mod, is_small
    )
