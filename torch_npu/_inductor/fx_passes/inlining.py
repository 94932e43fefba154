"""Replaces a node by the operators that a Python function calls."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._inductor.decomposition import select_decomp_table
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from .nodes import get_example

# The metadata that describes a node's value. The rest, such as its source line and its partition, is inherited.
_VALUE_METADATA = ("val", "tensor_meta", "example_value", "eager_input_vals", "unbacked_bindings")


def _describe_value(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return repr((value.dtype, value.device, value.shape, value.stride(), value.storage_offset()))
    return repr(value)


class Inliner:
    """Traces each function once for all calls with the same shapes and constants."""

    def __init__(self) -> None:
        self._graphs: dict[tuple[Any, ...], Graph] = {}

    def _trace(self, function: Callable[..., Any], arguments: Any, fake_mode: Any) -> tuple[Graph, list[Node]]:
        leaves, structure = pytree.tree_flatten(arguments)
        inputs = [leaf for leaf in leaves if isinstance(leaf, Node)]

        def call_function(*values: Any) -> list[Any]:
            remaining = iter(values)
            args, kwargs = structure.unflatten([next(remaining) if isinstance(x, Node) else x for x in leaves])
            return pytree.tree_leaves(function(*args, **kwargs))

        key = function, str(structure), *(_describe_value(get_example(leaf)) for leaf in leaves)
        if key not in self._graphs:
            with fake_mode, enable_python_dispatcher(), torch.no_grad(), torch._C._DisableAutocast():
                # The tracer would merge two inputs that are one object.
                values = [x.detach() if isinstance(x, torch.Tensor) else x for x in get_example(inputs)]
                self._graphs[key] = make_fx(call_function, select_decomp_table())(*values).graph
        return self._graphs[key], inputs

    def replace(
        self,
        node: Node,
        function: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        """Replace `node` by `function(*args, **kwargs)`. If `function` raises, the graph is unchanged."""
        graph, fake_mode = node.graph, detect_fake_mode(pytree.tree_leaves(get_example(node)))
        traced, inputs = self._trace(function, (list(args), dict(kwargs or {})), fake_mode)
        inherited = {name: value for name, value in node.meta.items() if name not in _VALUE_METADATA}
        copies = dict(zip(traced.find_nodes(op="placeholder"), inputs, strict=True))
        with graph.inserting_before(node), fake_mode, enable_python_dispatcher(), torch._C._DisableAutocast():
            for source in traced.nodes:
                if source.op == "call_function":
                    copy = copies[source] = graph.node_copy(source, copies.__getitem__)
                    copy.meta = {**inherited, "val": copy.target(*get_example(copy.args), **get_example(copy.kwargs))}
                    if "eager_input_vals" in source.meta:  # Inductor gives a fallback's operands these strides
                        copy.meta["eager_input_vals"] = get_example((copy.args, copy.kwargs))
        results = [copies[result] for result in traced.output_node().args[0]]
        if isinstance(get_example(node), torch.Tensor):
            node.replace_all_uses_with(results[0])
        for user in list(node.users):
            assert user.target is operator.getitem, f"{user} uses the tuple of results of {node}"
            user.replace_all_uses_with(results[user.args[1]])
            graph.erase_node(user)
        graph.erase_node(node)
