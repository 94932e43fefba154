"""Inserts operator calls whose arguments may be symbolic sizes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node, Proxy
from torch.fx.experimental.symbolic_shapes import free_symbols, has_free_unbacked_symbols, statically_known_true, sym_eq
from torch.fx.proxy import GraphAppendingTracer
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from .nodes import get_example, get_hint, insert_call

aten, prims = torch.ops.aten, torch.ops.prims
_PROVENANCE_KEYS = ("original_aten", "stack_trace", "custom")


class _SizeTracer(GraphAppendingTracer):
    def create_node(self, kind: str, target: Any, args: Any, kwargs: Any, *_args: Any, **_kwargs: Any) -> Node:
        node = self.graph.call_function(target, args, kwargs)
        node.meta["val"] = target(*get_example(args))
        return node


class GraphBuilder:
    """Inserts calls at the insertion point of `graph`. They take the operator and source line of `origin`."""

    def __init__(self, graph: Graph, origin: Node) -> None:
        self.graph, self.origin = graph, origin
        tracer = _SizeTracer(graph)
        inputs = {node: get_example(node) for node in graph.find_nodes(op="placeholder")}
        self.symbols = {
            size.node.expr: Proxy(node, tracer) for node, size in inputs.items() if isinstance(size, torch.SymInt)
        }

    def can_compute(self, sizes: Sequence[Any]) -> bool:
        """Return whether `sizes` depend only on the graph's size arguments, and have hints."""
        return not has_free_unbacked_symbols(sizes) and free_symbols(sizes) <= self.symbols.keys()

    def compute_size(self, size: Any) -> Any:
        """Return a symbolic `size` as an integer or a node, and any other argument unchanged."""
        if not isinstance(size, torch.SymInt):
            return size
        expr = size.node.expr
        return int(expr) if expr.is_number else sympy_interp(PythonReferenceAnalysis, self.symbols, expr).node

    def call(self, operator: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        args, kwargs = torch.fx.node.map_aggregate((args, kwargs), self.compute_size)
        node = insert_call(self.graph, operator, *args, **kwargs)
        node.meta |= {key: self.origin.meta[key] for key in _PROVENANCE_KEYS if key in self.origin.meta}
        return node

    def reshape(self, x: Node, shape: Sequence[Any]) -> Node:
        return self.call(aten.reshape.default, x, list(shape))

    def cast(self, x: Node, dtype: torch.dtype) -> Node:
        return x if get_example(x).dtype == dtype else self.call(prims.convert_element_type.default, x, dtype)

    def full(self, shape: Sequence[Any], value: Any, dtype: torch.dtype, device: torch.device) -> Node:
        return self.call(aten.full.default, list(shape), value, dtype=dtype, device=device)

    def move_dimension(self, x: Node, source: int, destination: int) -> Node:
        order = [dim for dim in range(get_example(x).ndim) if dim != source]
        order.insert(destination, source)
        return x if source == destination else self.call(aten.permute.default, x, order)

    def restore_memory_order(self, x: Node, example: torch.Tensor) -> Node:
        """Return `x` with the dense strides of `example`, which later views of a replaced node may rely on."""
        if statically_known_true(sym_eq(get_example(x).stride(), example.stride())):
            return x
        order = sorted(range(example.ndim), key=lambda dim: -get_hint(example.stride(dim)))
        x = self.call(aten.permute.default, x, order)
        x = self.call(aten.clone.default, x, memory_format=torch.contiguous_format)
        return self.call(aten.permute.default, x, [order.index(dim) for dim in range(example.ndim)])
