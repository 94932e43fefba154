"""Functions that query and create FX nodes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import TracingContext, detect_fake_mode
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true, sym_eq
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from .. import target

# The key in `Node.meta` of an `addmm` that may overwrite its first argument.
ACCUMULATES_IN_PLACE = "npu_accumulates_in_place"


def get_example(argument: Any) -> Any:
    """Return `argument` with each node replaced by its example value."""
    return torch.fx.map_arg(argument, lambda node: node.meta.get("val", node.meta.get("example_value")))


def get_forward_metadata() -> Any:
    """Return AOTAutograd's metadata about the inputs and outputs of the graph being compiled, or None."""
    context = TracingContext.try_get()
    return None if context is None else context.fw_metadata


def is_on_target_device(node: Node) -> bool:
    """Return whether any result of `node` is on a device that this backend compiles. Accepts Dynamo's nodes too."""
    results = pytree.tree_leaves(get_example(node))
    return any(isinstance(result, torch.Tensor) and target.is_supported_device(result.device) for result in results)


def get_uniform_value(operand: Any) -> Any:
    """Return `operand` if it is a real number, its fill value if it is an `aten.full` of one, and otherwise None."""
    if isinstance(operand, Node) and operand.target is torch.ops.aten.full.default:
        value, dtype = operand.args[1], get_example(operand).dtype
        if isinstance(value, int | float):
            with _disable_current_modes():
                operand = torch.full((), value, dtype=dtype, device="cpu").item()
    return operand if isinstance(operand, int | float) else None


def get_hint(size: Any) -> int:
    """Return the value of `size` in the first call, or 0 if it depends on data. Adds no guard."""
    return (size.node.hint or 0) if isinstance(size, torch.SymInt) else size


def has_shape(node: Node, shape: Sequence[Any]) -> bool:
    """Return whether the result of `node` has `shape` at every size. Adds no guard."""
    return statically_known_true(sym_eq(tuple(get_example(node).shape), tuple(shape)))


def is_expanded(tensor: torch.Tensor) -> bool:
    """Return whether several elements of `tensor` share an address because of a zero stride."""
    dimensions = zip(tensor.shape, tensor.stride(), strict=True)
    has_zero_stride = any(
        statically_known_true(stride == 0) and guard_or_false(size > 1) for size, stride in dimensions
    )
    return has_zero_stride and guard_or_false(tensor.numel() > 0)


def _get_fake_mode(graph: Graph) -> Any:
    return detect_fake_mode([get_example(node) for node in graph.find_nodes(op="placeholder")])


def insert_call(graph: Graph, operator: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
    """Add a call with its example value at the insertion point of `graph`."""
    node = graph.call_function(operator, args, kwargs)
    example_args, example_kwargs = get_example((args, kwargs))
    with detect_fake_mode(example_args) or _get_fake_mode(graph), enable_python_dispatcher():
        node.meta["val"] = operator(*example_args, **example_kwargs)
    return node
