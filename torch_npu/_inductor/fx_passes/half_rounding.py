"""Inserts eager's roundings to fp16 and bf16 where a program could observe their absence.

Kernels compute half types in fp32. An intermediate value is rounded as in eager if a discontinuous function (a
comparison, a classification, a cast to an integer) depends on it, or if another kernel reads or recomputes it.
"""

import operator
from collections.abc import Callable, Iterable

import torch
from torch._inductor import inductor_prims
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph, Node
from torch.utils import _pytree as pytree

from .. import target
from ..codegen.ir.ops import HALF_TYPES

aten, prims = torch.ops.aten, torch.ops.prims
type NodePredicate = Callable[[Node], bool]

_CONVERT = prims.convert_element_type.default
# Discontinuous, although their results are floats or they run in the library.
_DISCONTINUOUS = {
    *("sign", "sgn", "floor", "ceil", "round", "trunc", "fmod", "remainder", "floor_divide", "copysign", "nextafter"),
    *("sort", "topk", "kthvalue", "median", "mode", "searchsorted", "bucketize", "nonzero", "histc"),
}
# Continuous, although PyTorch decomposes them into a comparison and a selection.
_CONTINUOUS = {
    *("logsumexp", "logaddexp", "logaddexp2", "_safe_softmax", "log_sigmoid_forward", "softplus", "mish"),
    *("elu", "celu", "selu", "leaky_relu", "_prelu_kernel", "huber_loss", "smooth_l1_loss", "lerp"),
}
# Pointwise operators that return a value that their type represents.
_EXACT = {"clone", "where", "neg", "abs", "relu", "maximum", "minimum", "convert_element_type"}
_MATMULS = {"mm", "bmm", "addmm", "baddbmm"}
_MEMORY_READERS = {*_MATMULS, "convolution", "convolution_backward", "copy_", "run_after"}
# Other operators whose result a kernel holds in fp32.
_INEXACT = {"sum", "mean", "prod", "var", "cumsum", "cumprod", "avg_pool2d", "avg_pool3d", "_adaptive_avg_pool2d"}
_CONSTANTS = {"full", "scalar_tensor"}
_INEXACT |= {"constant_pad_nd", "fma", *_CONSTANTS, *_MATMULS}


def _get_name(operator: object) -> str:
    return operator.overloadpacket.__name__ if isinstance(operator, torch._ops.OpOverload) else ""


def _get_dtypes(node: Node) -> list[torch.dtype]:
    return [leaf.dtype for leaf in pytree.tree_leaves(node.meta.get("val")) if isinstance(leaf, torch.Tensor)]


def _is_view(node: Node) -> bool:
    return node.target is operator.getitem or getattr(node.target, "is_view", False)


def _is_inexact(node: Node) -> bool:
    """Return whether `node` has a half type, and a kernel would hold its value with more precision."""
    name = _get_name(node.target)
    if not name or not target.is_supported_node(node) or node.meta["val"].dtype not in HALF_TYPES:
        return False
    return name in _INEXACT or (torch.Tag.pointwise in node.target.tags and name not in _EXACT)


class HalfRounding:
    """`is_generated` returns whether a node becomes generated code, instead of a fallback."""

    def __init__(self, is_generated: NodePredicate) -> None:
        self.is_generated = is_generated

    def _can_inline_inputs(self, node: Node) -> bool:
        """Return whether `node` may compute its inputs in its own kernel, instead of reading them from memory."""
        reads_memory = _get_name(node.target) in _MEMORY_READERS
        return _is_view(node) or (self.is_generated(node) and not reads_memory)

    def _is_stored(self, node: Node) -> bool:
        return any(
            self._is_stored(user) if _is_view(user) else not self._can_inline_inputs(user) for user in node.users
        )

    def _is_discontinuous(self, node: Node) -> bool:
        if _get_name(node.meta.get("original_aten")) in _CONTINUOUS:
            return False
        if _get_name(node.target) in _DISCONTINUOUS or node.kwargs.get("rounding_mode"):
            return True
        returns_integers = not all(dtype.is_floating_point for dtype in _get_dtypes(node))
        return returns_integers and self._can_inline_inputs(node)

    def _find_dependencies(self, roots: Iterable[Node]) -> set[Node]:
        """Return `roots`, and the floats that they depend on, up to those that are read from memory."""
        pending, dependencies = list(roots), set()
        while pending:
            node = pending.pop()
            if node not in dependencies and any(dtype.is_floating_point for dtype in _get_dtypes(node)):
                dependencies.add(node)
                pending += node.all_input_nodes if self._can_inline_inputs(node) else ()
        return dependencies

    def _find_observed(self, graph: Graph) -> set[Node]:
        observers = filter(self._is_discontinuous, graph.nodes)
        return self._find_dependencies(source for node in observers for source in node.all_input_nodes)

    def _round(self, graph: Graph, nodes: set[Node]) -> None:
        for node in [node for node in graph.nodes if node in nodes and _is_inexact(node) and self.is_generated(node)]:
            users = [user for user in node.users if self._can_inline_inputs(user) and not _is_rounding(user, node)]
            if users := [user for user in users if not (_is_view(user) and self._is_stored(user))]:
                widened = _insert_after(node, _CONVERT, torch.float32)
                rounded = _insert_after(widened, _CONVERT, node.meta["val"].dtype)
                for user in users:
                    user.replace_input_with(node, rounded)

    def round_graph(self, graph: Graph) -> None:
        """Round the values that a discontinuous function depends on, and those both stored and inlined."""
        stored = {node for node in graph.nodes if _is_inexact(node) and self._is_stored(node)}
        constants = {node for node in graph.nodes if _get_name(node.target) in _CONSTANTS}  # they round at no cost
        self._round(graph, self._find_observed(graph) | stored | constants)
        for node in graph.nodes:
            _round_compared_scalar(node)
        for node in graph.find_nodes(op="call_function", target=inductor_prims.random):
            _keep_below_one(node)

    def round_partitions(self, forward: Graph, backward: Graph) -> None:
        """Round the values that `backward` recomputes or observes. A node has the same name in both graphs."""
        observed = {node.name for node in self._find_observed(backward)}
        recomputed = {node.name for node in forward.nodes} & {n.name for n in backward.nodes if n.op == "call_function"}
        observed_forward = self._find_dependencies(node for node in forward.nodes if node.name in observed)
        self._round(forward, observed_forward | {node for node in forward.nodes if node.name in recomputed})
        self._round(backward, {node for node in backward.nodes if node.name in recomputed})


def _round_compared_scalar(node: Node) -> None:
    """Eager compares a half tensor with a scalar in the tensor's type, but torch 2.11's lowering does so in fp32."""
    if _get_name(node.target) in ("eq", "ne", "lt", "le", "gt", "ge") and target.is_supported_node(node):
        tensor, scalar = node.args
        if isinstance(scalar, int | float) and (dtype := tensor.meta["val"].dtype) in HALF_TYPES:
            with unset_fake_temporarily():
                node.update_arg(1, torch.tensor(scalar, dtype=dtype, device="cpu").item())


def _is_rounding(user: Node, source: Node) -> bool:
    """Return whether `user` only widens `source` for a conversion back to its type."""
    narrows = (cast.target is _CONVERT and cast.args[1] == source.meta["val"].dtype for cast in user.users)
    return user.target is _CONVERT and all(narrows)


def _insert_after(source: Node, function: torch._ops.OpOverload, argument: object) -> Node:
    with source.graph.inserting_after(source), source.meta["val"].fake_mode:
        node = source.graph.call_function(function, (source, argument))
        node.meta = {key: source.meta[key] for key in ("original_aten", "stack_trace", "custom") if key in source.meta}
        node.meta["val"] = function(source.meta["val"], argument)
    return node


def _keep_below_one(sample: Node) -> None:
    """Inductor draws a half-type `rand` in fp32, and the conversion would round the largest samples up to 1."""
    conversions = [user for user in sample.users if user.target is _CONVERT and user.args[1] in HALF_TYPES]
    if target.is_supported_node(sample) and sample.args[2] == "rand" and len(conversions) == len(sample.users) == 1:
        # The largest sample then rounds down to the largest number below 1.
        scale = 1 - torch.finfo(conversions[0].args[1]).eps / 4
        conversions[0].replace_input_with(sample, _insert_after(sample, aten.mul.Tensor, scale))
