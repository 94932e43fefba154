"""Patches for `mode="reduce-overhead"`, which uses the graph trees of the vendor's torch_npu."""

import importlib.util
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import sympy
import torch
from torch._inductor import config as inductor_config
from torch._inductor import cudagraph_trees, ir
from torch._inductor.scheduler import BaseSchedulerNode, Scheduler
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from ..runtime import formats, host_arguments
from ..vendor_ops import bind_arguments
from .registry import register_patch, wrap_attribute


def _import_graph_trees() -> Any:
    return importlib.import_module("torch_npu.npu._graph_tree")


def _get_handler(call: ir.IRNode | None) -> Any:
    """Return the vendor's handler for a call with host arguments, such as sequence lengths, or None."""
    from torch_npu.npu._npugraph_handlers.npugraph_handler import _NPU_GRAPH_OP_HANDLERS

    if not isinstance(call, ir.FallbackKernel):
        return None
    handler = _NPU_GRAPH_OP_HANDLERS.get(call.op_overload.__name__)
    should_handle = getattr(handler, "should_handle", lambda *_: True)
    return handler if should_handle(call.op_overload, call.fx_node.args, call.fx_node.kwargs) else None


def _get_host_arguments(call: ir.FallbackKernel) -> dict[str, Any] | None:
    """Return the host arguments of `call`, or None unless they are lists of integers that a replay can update."""
    operator = call.op_overload
    names = [name for *_, name in getattr(_get_handler(call), "UPDATE_SPECS", {}).get(operator.__name__, ())]
    types = {parameter.name: str(parameter.type) for parameter in operator._schema.arguments}
    if not names or any("List[int]" not in types.get(name, "") for name in names):
        return None
    if importlib.util.find_spec("torch_npu.npu._aclgraph_update_plan") is None:  # not in every release
        return None
    args, kwargs = call.unflatten_args(call.inputs, call.constant_args)
    arguments = bind_arguments(operator, args, kwargs)
    sizes = [size for name in names for size in arguments[name] or () if isinstance(size, sympy.Expr)]
    return None if any(map(free_unbacked_symbols, sizes)) else {name: arguments[name] for name in names}


def _is_on_cpu(name: str) -> bool:
    buffer = V.graph.try_get_buffer(name)
    return buffer is not None and ir.get_device_type(buffer.get_device()) == "cpu"


def _is_private_input(name: str) -> bool:
    if name not in V.graph.graph_inputs:
        return False
    return formats.is_private(V.graph.example_inputs[V.graph.graph_input_names.index(name)])


def _get_partition_reason(node: BaseSchedulerNode) -> str | None:
    """Return why a captured graph cannot contain `node`, or None."""
    # A captured graph cannot take a call's tuple of results, so they stay with the call.
    call = node.node.inputs[0] if isinstance(node.node, ir.MultiOutput) else node.node
    if _get_handler(call) is not None and _get_host_arguments(call) is None:
        return "operators that read host values"
    read_names = [read.name for read in node.read_writes.reads]
    if any(map(_is_on_cpu, read_names)):  # a replay would reuse the captured value
        return "operators that read CPU tensors"
    is_cast = getattr(call, "op_overload", None) is torch.ops.npu_inductor.format_cast.default
    if is_cast or (not node.is_extern() and any(map(_is_private_input, read_names))):
        return "format conversions"
    return None


@register_patch()
def patch_graph_partitioning() -> None:
    """Inductor excludes every node that is not on a GPU from the captured graph."""

    @wrap_attribute(Scheduler, "should_partition")
    def should_partition(
        original_fn: Callable[..., Any], scheduler: Scheduler, node: BaseSchedulerNode, *args: Any, **kwargs: Any
    ) -> Any:
        if not inductor_config.triton.cudagraphs or ir.get_device_type(node.get_device()) != "npu":
            return original_fn(scheduler, node, *args, **kwargs)
        with mock.patch.object(node, "is_gpu", lambda: True):
            return _get_partition_reason(node) or original_fn(scheduler, node, *args, **kwargs)


def _count_names(code: str) -> Counter[str]:
    """Inductor assigns each symbol of a partition to itself, which is not a use."""
    return Counter(re.findall(r"\w+", re.sub(r"(?m)^ *(\w+) = \1$", "", code)))


def _print_host_arguments(calls: Sequence[ir.FallbackKernel], partition_code: str) -> str:
    """Return the statement that attaches a `HostArguments` to the function in `partition_code`."""
    header = re.search(r"def (\w+)\(args\):\s+([\w, ]+?),? = args\n", partition_code)
    assert header is not None, f"the partition does not start by unpacking its inputs:\n{partition_code}"
    function_name, input_names = header[1], header[2].split(", ")
    print_value = V.graph.wrapper_code.val_to_arg_str
    entries = []
    for call in calls:
        arguments = (f"{name}={print_value(value)}" for name, value in (_get_host_arguments(call) or {}).items())
        entries.append(f"({call.op_overload.__name__!r}, dict({', '.join(arguments)}))")
    updates = f"[{', '.join(entries)}]"
    host_counts, total_counts = _count_names(updates), _count_names(partition_code)
    symbol_indices = {name: index for index, name in enumerate(input_names) if name in host_counts}
    # The printed code has every use of a symbol, in sizes, launch grids and results too. One occurrence unpacks it.
    hidden_indices = [index for name, index in symbol_indices.items() if total_counts[name] == host_counts[name] + 1]
    symbols = ", ".join(f"args[{index}]" for index in symbol_indices.values())
    compute_updates = f"lambda args: (lambda {', '.join(symbol_indices)}: {updates})({symbols})"
    return f"{function_name}.host_arguments = HostArguments({compute_updates}, {hidden_indices})"


@register_patch()
def patch_host_arguments() -> None:
    """The vendor's graph trees need a plan to update the host arguments of a captured attention operator."""

    @wrap_attribute(Scheduler, "_codegen_partition_wrapper")
    def write_partition(original_fn: Callable[..., None], scheduler: Scheduler, partition: Any, *args: Any) -> None:
        calls = [node.node for node in partition if _get_handler(node.node) is not None]
        definitions = V.graph.wrapper_code.subgraph_definitions
        previous_length = len(definitions.getvalue()) if calls else 0
        original_fn(scheduler, partition, *args)
        if calls:
            statement = _print_host_arguments(calls, definitions.getvalue()[previous_length:])
            definitions.writelines(["", f"from {host_arguments.__name__} import HostArguments", statement])

    @wrap_attribute(_import_graph_trees(), "npugraphify_impl")
    def capture(original_fn: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(model, "host_arguments"):
            return original_fn(model, *args, **kwargs)
        return model.host_arguments.capture(model, lambda function: original_fn(function, *args, **kwargs))


@register_patch()
def patch_graph_reset() -> None:
    """`torch.compiler.reset` disables PyTorch's cached tensors but keeps the vendor's graphs, which still use them."""

    @wrap_attribute(cudagraph_trees, "reset_cudagraph_trees")
    def reset_graphs(original_fn: Callable[[], None]) -> None:
        _import_graph_trees().reset_npugraph_trees()
        original_fn()
