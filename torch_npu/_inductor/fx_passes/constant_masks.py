"""Replaces a constant attention mask by `is_causal=True`, or by no mask, in Dynamo's graph.

Under a compilation, `transformers` builds its causal mask from `arange`. With an explicit mask, the library's attention
cannot skip the masked blocks.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from .nodes import get_example, is_on_target_device

MAX_EVALUATED_ELEMENTS = 1 << 27
_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
# The functions and methods of PyTorch that are evaluated. They are deterministic, and equal on every device.
_PURE_OPERATORS = {
    *("arange", "ones", "zeros", "full", "new_ones", "new_zeros", "tril", "triu", "cat", "diff", "cumsum"),
    *("getitem", "unsqueeze", "expand", "view", "reshape", "contiguous", "clone", "to", "bool", "long"),
    *("add", "sub", "eq", "ne", "lt", "le", "gt", "ge", "and_", "or_", "invert", "__and__", "__or__", "__eq__"),
    *("logical_and", "logical_or", "logical_not", "where", "masked_fill"),
}


def _is_pure(node: Node) -> bool:
    if node.op == "call_method":
        return node.target in _PURE_OPERATORS
    is_builtin = getattr(node.target, "__module__", None) in ("torch", "_operator")
    return node.op == "call_function" and is_builtin and node.target.__name__ in _PURE_OPERATORS


def _is_immutable(node: Node) -> bool:
    """A mutation increments the version of the example value, except by a kernel or subgraph that Dynamo wraps."""
    example = get_example(node)
    if not isinstance(example, torch.Tensor) or free_symbols(example) or example.numel() > MAX_EVALUATED_ELEMENTS:
        return False
    is_wrapped = any(isinstance(user.target, torch._ops.HigherOrderOperator) for user in node.users)
    return not (is_wrapped or example.is_inference() or example._version)


def _evaluate(mask: Node) -> torch.Tensor | None:
    """Return the value of `mask` on the CPU, or None if it depends on an input."""
    pending, ancestors = [mask], set()
    while pending:
        if (node := pending.pop()) not in ancestors:
            if not (_is_pure(node) and _is_immutable(node)):
                return None
            ancestors.add(node)
            pending += node.all_input_nodes
    values: dict[Node, Any] = {}

    def move_to_cpu(argument: Any) -> Any:
        return torch.device("cpu") if isinstance(argument, torch.device | str) else argument

    for node in sorted(ancestors):
        args, kwargs = pytree.tree_map(move_to_cpu, map_arg((node.args, node.kwargs), values.__getitem__))
        if not node.all_input_nodes:
            kwargs = {**kwargs, "device": "cpu", "dtype": get_example(node).dtype}
        function = getattr(torch.Tensor, node.target) if node.op == "call_method" else node.target
        values[node] = function(*args, **kwargs)
    return values[mask]


def _classify(mask: Node) -> str | None:
    """Return "causal", "unmasked", or None."""
    with _disable_current_modes():
        value = _evaluate(mask)
        if value is None or value.ndim < 2:
            return None
        if value.dtype != torch.bool:
            if not ((value == 0) | (value == -math.inf)).all():
                return None
            value = value == 0
        if value.all():
            return "unmasked"
        causal = torch.ones(value.shape[-2:], dtype=torch.bool, device="cpu").tril()
        return "causal" if value.shape[-2] == value.shape[-1] and (value == causal).all() else None


def remove_constant_masks(graph: Graph) -> bool:
    """Return whether `graph` has changed. An unused mask is removed later, as dead code."""
    kinds: dict[Node, str | None] = {}
    for node in graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
        arguments = dict(zip(_PARAMETERS, node.args)) | node.kwargs
        mask = arguments.get("attn_mask")
        if isinstance(mask, Node) and not arguments.get("is_causal") and is_on_target_device(node):
            if kind := kinds[mask] if mask in kinds else kinds.setdefault(mask, _classify(mask)):
                arguments |= {"attn_mask": None, "is_causal": kind == "causal"}
                node.args, node.kwargs = tuple(arguments.pop(name) for name in _PARAMETERS[:3]), arguments
    return any(kinds.values())
