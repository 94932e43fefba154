"""Decides which of Inductor's nodes share a kernel.

Inductor's fusion rounds compare merged loops, and so miss a scan or a softmax along an outer axis, a
flip, a permuted store and a norm's two gradients. Here a fusion is legal if `merge_kernels`
can build the kernel, and that same kernel is compiled.
"""

import bisect
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field

from torch._inductor.ir import ComputedBuffer
from torch._inductor.scheduler import BaseSchedulerNode, Scheduler, SchedulerNode
from torch._inductor.virtualized import V
from torch.utils._ordered_set import OrderedSet

from .. import target
from ..codegen.ir import axes, ops
from ..codegen.ir.analysis import get_access_bytes, is_decompression, is_tensor_view
from ..codegen.ir.buffers import get_graph_buffer
from ..codegen.ir.nodes import Buffer, Const, Index, Kernel, Load
from ..codegen.launch import Backend
from ..codegen.passes.merge import FusionError, merge_kernels
from ..codegen.planning.fusion_risks import scatters_disjoint_slices
from ..codegen.tracing import remove_unrelated_masks, trace_node
from ..logs import fusion_log
from ..reasons import Reason
from ..target.chips import Chip

MAX_GROUP_NODES = 64
MAX_NEAR_SIBLING_DISTANCE, MAX_SIBLING_DISTANCE = 12, 64  # in nodes
_UNPACKING_OPERATIONS = ("bitcast", "and", "or", "xor", "shl", "shr", "where", *ops.COMPARISONS)
_DEQUANTIZING_OPERATIONS = ("cast", "add", "sub", "mul", *_UNPACKING_OPERATIONS)


@dataclass(eq=False)
class FusionGroup:
    nodes: list[BaseSchedulerNode]
    kernel: Kernel
    chip: Chip
    members: int = 0  # a bitset of indices in the schedule
    reasons: list[Reason] = field(default_factory=list)

    def get_live_kernel(self, removed_buffers: Container[str]) -> Kernel:
        """Return the kernel without its stores to `removed_buffers`."""
        stores = tuple(store for store in self.kernel.stores if store.buffer.name not in removed_buffers)
        return axes.canonicalize_axes(Kernel(stores)) if len(stores) < len(self.kernel.stores) else self.kernel


def _iterate_set_bits(bitset: int) -> Iterator[int]:
    while bitset:
        lowest_bit = bitset & -bitset
        yield lowest_bit.bit_length() - 1
        bitset ^= lowest_bit


def _is_fusible_node(node: BaseSchedulerNode) -> bool:
    return (
        isinstance(node, SchedulerNode)
        and isinstance(node.node, ComputedBuffer)
        and target.is_supported_device(node.get_device())
    )


def _create_group(node: BaseSchedulerNode, rounded_buffers: set[str]) -> FusionGroup:
    assert isinstance(node.node, ComputedBuffer)
    chip = target.get_chip(node.node.get_device_or_error())
    kernel, rounded = trace_node(node.node, chip)
    rounded_buffers |= rounded
    return FusionGroup([node], axes.canonicalize_axes(kernel), chip)


def _is_conversion(kernel: Kernel) -> bool:
    """Return whether `kernel` only casts, scales or dequantizes a tensor, and so may be repeated per matmul tile."""
    if len(kernel.stores) != 1 or not kernel.loads or not all(map(is_tensor_view, kernel.loads)):
        return False
    computed = [value for value in kernel.values if not isinstance(value, Load | Const)]
    if is_decompression(ops.cast(kernel.stores[0].value, kernel.stores[0].buffer.dtype)):
        has_integers = not max(kernel.loads, key=get_access_bytes).dtype.is_floating_point
        if has_integers and all(isinstance(x, Index) or ops.is_op(x, *_DEQUANTIZING_OPERATIONS) for x in computed):
            return True
    return len(kernel.loads) <= 2 and all(ops.is_op(value, "cast", "mul") for value in computed)


class Fuser:
    def __init__(self, scheduler: Scheduler, nodes: Sequence[BaseSchedulerNode], backend: Backend) -> None:
        self.scheduler, self.nodes, self.backend = scheduler, nodes, backend
        fusible_nodes = {i: node for i, node in enumerate(nodes) if _is_fusible_node(node)}
        outputs = (buffer for node in fusible_nodes.values() for buffer in node.get_outputs())
        # All readers of a buffer must see the same value, and some may be in another kernel.
        self.rounded_buffers = {get_graph_buffer(buffer.get_name()).name for buffer in outputs if len(buffer.users) > 1}
        self.groups = {i: _create_group(node, self.rounded_buffers) for i, node in fusible_nodes.items()}
        for i, group in self.groups.items():
            group.members = 1 << i
        producers = {name: i for i, node in enumerate(nodes) for name in node.get_buffer_names()}
        self.parents = [{producers[d.name] for d in node.unmet_dependencies if d.name in producers} for node in nodes]
        # For each node, bitsets of the nodes that must run before and after its group.
        self.ancestors, self.descendants = [0] * len(nodes), [0] * len(nodes)
        for i, parents in enumerate(self.parents):
            for parent in parents:
                self.ancestors[i] |= self.ancestors[parent] | 1 << parent
        for i in reversed(range(len(nodes))):
            for parent in self.parents[i]:
                self.descendants[parent] |= self.descendants[i] | 1 << i
        self.attempted_pairs: set[tuple[FusionGroup, FusionGroup, bool]] = set()

    def _find_candidate_pairs(self) -> list[tuple[int, int]]:
        """Return the pairs of nodes that access a common buffer, in descending order of shared bytes."""
        buffers = [buffer for node in self.nodes for buffer in node.get_outputs() if buffer.get_aliases()]
        aliased = {name for buffer in buffers for name in (buffer.get_name(), *buffer.get_aliases())}
        node_bytes: dict[int, dict[Buffer, int]] = {}
        users: dict[Buffer, list[int]] = defaultdict(list)
        for i, group in self.groups.items():
            is_mutation = any(output.get_mutations() for output in self.nodes[i].get_outputs())
            if is_mutation and any(store.buffer.name in aliased for store in group.kernel.stores):
                continue  # an alias of the buffer would hide a hazard
            if not V.graph.no_fuse_buffer_names.isdisjoint(self.nodes[i].get_buffer_names()):
                continue
            node_bytes[i] = {access.buffer: get_access_bytes(access) for access in group.kernel.accesses}
            for buffer in node_bytes[i] if not group.kernel.dots else ():
                users[buffer].append(i)

        def count_shared_bytes(pair: tuple[int, int]) -> int:
            a, b = node_bytes[pair[0]], node_bytes[pair[1]]
            return sum(min(a[buffer], b[buffer]) for buffer in a.keys() & b.keys())

        pairs = {(p, i) for i in node_bytes for p in self.parents[i] if p in node_bytes and count_shared_bytes((p, i))}
        for node_indices in users.values():
            for rank, a in enumerate(node_indices):
                for b in node_indices[rank + 1 : bisect.bisect_right(node_indices, a + MAX_SIBLING_DISTANCE)]:
                    # Fusing distant nodes extends the lifetimes of buffers, so it must save more traffic.
                    factor = 8 if b - a <= MAX_NEAR_SIBLING_DISTANCE else 3
                    if scatters_disjoint_slices(self.groups[a].kernel, self.groups[b].kernel):
                        continue
                    if count_shared_bytes((a, b)) * factor >= min(sum(node_bytes[i].values()) for i in (a, b)):
                        pairs.add((a, b))
        return sorted(pairs, key=lambda pair: (-count_shared_bytes(pair), pair[1] - pair[0], pair))

    def _is_same_device_and_stream(self, a: BaseSchedulerNode, b: BaseSchedulerNode) -> bool:
        streams = getattr(self.scheduler, "node_to_stream", {})  # after torch 2.11
        return a.get_device() == b.get_device() and streams.get(a) == streams.get(b)

    def _is_only_consumer(self, first: FusionGroup, second: FusionGroup) -> bool:
        names = OrderedSet(node.get_name() for node in (*first.nodes, *second.nodes))
        outputs = (name for node in first.nodes for name in node.get_buffer_names())
        return all(self.scheduler.can_buffer_be_removed_through_fusion(name, names) for name in outputs)  # type: ignore[arg-type]

    def _try_fuse(self, i: int, j: int, as_operand: bool) -> bool:
        if self.ancestors[i] & self.groups[j].members:
            i, j = j, i
        first, second = self.groups[i], self.groups[j]
        if first is second or (first, second, as_operand) in self.attempted_pairs:
            return False
        self.attempted_pairs.add((first, second, as_operand))
        members = first.members | second.members
        if self.descendants[i] & self.ancestors[j] & ~members or members.bit_count() > MAX_GROUP_NODES:
            return False
        if not self._is_same_device_and_stream(first.nodes[0], second.nodes[0]):
            return False
        producer = remove_unrelated_masks(first.kernel) if as_operand else first.kernel
        is_prologue = as_operand and not producer.dots
        if is_prologue and not (_is_conversion(producer) and self._is_only_consumer(first, second)):
            return False
        try:
            kernel = merge_kernels(producer, second.kernel, as_operand, self.rounded_buffers)
            reason = self.backend.get_fusion_rejection_reason(first.kernel, second.kernel, kernel, first.chip)
        except FusionError as error:
            reason = error.reason
        if reason:
            fusion_log.debug(
                "%s and %s are not fused: %s", first.nodes[-1].get_name(), second.nodes[0].get_name(), reason
            )
            if self.descendants[i] & second.members:
                first.reasons.append(reason.with_prefix("not fused with the next kernel"))
            return False
        nodes = [self.nodes[k] for k in _iterate_set_bits(members)]
        self._register_group(FusionGroup(nodes, kernel, first.chip, members), i, j)
        return True

    def _register_group(self, group: FusionGroup, i: int, j: int) -> None:
        members = group.members
        ancestors, descendants = ((side[i] | side[j]) & ~members for side in (self.ancestors, self.descendants))
        for k in _iterate_set_bits(descendants & ~(self.descendants[i] & self.descendants[j])):
            self.ancestors[k] |= ancestors | members
        for k in _iterate_set_bits(ancestors & ~(self.ancestors[i] & self.ancestors[j])):
            self.descendants[k] |= descendants | members
        for k in _iterate_set_bits(members):
            self.groups[k], self.ancestors[k], self.descendants[k] = group, ancestors, descendants

    def _fuse_pairs(
        self, pairs: Sequence[tuple[int, int]], is_eligible: Callable[[Kernel, Kernel], bool], as_operand: bool = False
    ) -> None:
        groups = self.groups
        while sum(
            self._try_fuse(i, j, as_operand) for i, j in pairs if is_eligible(groups[i].kernel, groups[j].kernel)
        ):
            pass

    def fuse(self) -> list[FusionGroup]:
        candidates = self._find_candidate_pairs()
        dot_nodes = {i for i, group in self.groups.items() if group.kernel.dots}
        # Matmuls come last, since most of them become library calls and should not constrain other fusions.
        epilogues = [(i, j) for i, j in candidates if j not in dot_nodes]
        operands = [(i, j) for i, j in candidates if j in dot_nodes]
        self._fuse_pairs([(i, j) for i, j in epilogues if i not in dot_nodes], lambda first, second: True)
        self._fuse_pairs(epilogues, lambda first, second: not (first.dots and second.dots))
        self._fuse_pairs(operands, lambda first, second: bool(first.dots), as_operand=True)  # chains
        self._fuse_pairs(epilogues, lambda first, second: True)
        self._fuse_pairs(operands, lambda first, second: not first.dots, as_operand=True)
        return list(dict.fromkeys(self.groups.values()))


def find_removable_buffers(scheduler: Scheduler, groups: Sequence[FusionGroup]) -> Iterator[str]:
    """Yield the buffers that need no allocation: only `groups` use them, and no kernel of `groups` loads them."""
    nodes = [node for group in groups for node in group.nodes]
    node_names = OrderedSet(node.get_name() for node in nodes)
    loaded = {load.buffer.name for group in groups for load in group.kernel.loads}
    for name in (name for node in nodes if not node.has_side_effects() for name in node.get_buffer_names()):
        if name not in loaded and scheduler.can_buffer_be_removed_through_fusion(name, node_names):
            yield name
