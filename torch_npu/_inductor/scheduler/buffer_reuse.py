"""Writes a kernel's result over an input that nothing reads afterwards, which lowers the peak memory."""

import torch
from torch._inductor import config as inductor_config
from torch._inductor import ir
from torch._inductor.codegen.wrapper import can_match_buffer_size
from torch._inductor.scheduler import BaseSchedulerNode
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .. import config, target
from ..codegen.ir.analysis import analyze, get_access_bytes
from ..codegen.ir.nodes import Kernel, Load, Scan, Store, walk

MIN_REUSED_BYTES = 4 << 20


def _is_last_read(kernel: Kernel, load: Load, store: Store) -> bool:
    """Return whether every use of an element of `load` precedes its overwriting by `store`, under any plan."""
    accesses = [access for access in kernel.accesses if access.buffer in (load.buffer, store.buffer)]
    is_same_element = load.address == store.address and load.axes == store.axes and store.address.is_strided
    if len(accesses) > 2 or not is_same_element or load.mask or store.mask or load in kernel.dot_operands:
        return False
    axis_ops, ancestors = analyze(kernel).axis_ops, set(walk(store.inputs))
    if load not in ancestors or any(isinstance(op, Scan) for op in axis_ops):
        return False
    if not axis_ops:
        return all(other.axes == store.axes for other in kernel.stores)
    # Each loop over a row loads it again, so only the loops that `store` waits for may need it.
    other_inputs = (value for other in kernel.stores if other is not store for value in other.inputs)
    earlier_ops = ancestors.intersection(axis_ops)
    has_later_use = load in walk(other_inputs, stop=earlier_ops.__contains__)
    return not has_later_use and store.axes == analyze(kernel).iteration_axes


def _owns_storage(name: str) -> bool:
    """Return whether the graph input `name` starts a storage that no other input shares."""
    examples = {node.name: node.meta.get("val") for node in V.graph.graph.find_nodes(op="placeholder")}
    tensor = examples.pop(name, None)
    if tensor is None or not statically_known_true(tensor.storage_offset() == 0):
        return False
    return not any(torch.is_tensor(other) and torch._C._is_alias_of(tensor, other) for other in examples.values())


def _get_dead_buffer(name: str, node: BaseSchedulerNode) -> ir.Buffer | None:
    """Return the buffer `name` if `node` is its last user, and it has its own memory."""
    scheduler = node.scheduler
    if name not in node.last_usage or name in V.graph.mutated_buffers or name in V.graph.get_output_names():
        return None
    if (buffer := scheduler.name_to_donated_buffer.get(name)) is None:
        buffer = scheduler.name_to_buf.get(name)
        if buffer is None or not isinstance(buffer.node, ir.ComputedBuffer):  # a library may return any format
            return None
    elif not _owns_storage(name):
        return None
    users = (user.node for user in buffer.users if isinstance(user.node, BaseSchedulerNode))
    has_alias = any(name in output.get_aliases() for user in users for output in user.get_outputs())
    is_plain = type(buffer.node.get_output_spec()) is ir.FixedLayout
    return buffer.node if is_plain and not has_alias and V.graph.wrapper_code.can_reuse(buffer.node) else None


def reuse_input_buffers(kernel: Kernel, node: BaseSchedulerNode) -> Kernel:
    """Allocate results of `node` in dead inputs, and return `kernel` updating them in place. Precedes `mark_run`."""
    has_streams = any(getattr(node.scheduler, "node_to_stream", {}).values())  # after torch 2.11
    if not inductor_config.inplace_buffers or config.check_accuracy or has_streams or target.get_backend() == "dvm":
        return kernel
    for name in [store.buffer.name for store in kernel.stores if get_access_bytes(store) >= MIN_REUSED_BYTES]:
        result = V.graph.name_to_buffer[name] if name in node.get_buffer_names() else None
        if result is None or type(result.get_output_spec()) is not ir.FixedLayout:
            continue
        store = next(store for store in kernel.stores if store.buffer.name == name)
        for load in kernel.loads:
            source = _get_dead_buffer(load.buffer.name, node)
            if source and can_match_buffer_size(source, result) and _is_last_read(kernel, load, store):
                V.graph.wrapper_code.codegen_inplace_reuse(source, result)
                kernel = kernel.transform(replace={load: Load(load.dtype, store.buffer, load.address)})
                break
    return kernel
