"""Horizontal fusion: decides which independent kernels share a launch. It runs on the final order of the nodes."""

from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Mapping
from dataclasses import dataclass

from torch._inductor import config as inductor_config
from torch._inductor import ir, memory
from torch._inductor.scheduler import BaseSchedulerNode, FusedSchedulerNode, Scheduler
from torch._inductor.utils import is_collective, is_wait

from .. import target
from ..codegen.ir.sorting import is_sort_kernel
from ..codegen.passes.generalize import KernelStructure
from .fusion import FusionGroup
from .memory import MemoryProfile

MIN_UNLISTED_MEMBERS = 8  # of equal kernels that the user did not pass to an operator as a list
MAX_SUBKERNELS = 8
MAX_SUBKERNEL_VALUES = 256  # in all; the Ascend compiler's time is superlinear in the size of a kernel
MAX_OPEN_COMBOS = 4  # of one key, that a node may join

type Key = tuple[Hashable, ...]  # the context, the number of preceding library calls if it matters, and the structure
type Members = dict[FusionGroup, KernelStructure]


@dataclass(eq=False)
class _Combo:
    nodes: list[int]  # indices in the schedule
    keys: dict[int, int]  # the value count of each structure
    has_successors: bool = False  # among the nodes that have been visited


def _is_list_element(group: FusionGroup) -> bool:
    """Return whether `group` computes one tensor of a foreach operator, or one input of a `cat`."""
    buffers = [node.node for node in group.nodes if isinstance(node.node, ir.ComputedBuffer)]
    if any(isinstance(buffer.get_output_spec(), ir.NonOwningLayout) for buffer in buffers):
        return True
    operators = {origin.meta.get("original_aten") or origin.target for x in buffers for origin in x.get_origins()}
    return any(getattr(operator, "__name__", "").startswith("_foreach_") for operator in operators)


def _is_barrier(node: BaseSchedulerNode) -> bool:
    """Return whether no kernel may move across `node`: its effect, or its overlap with computation, would change."""
    return node.is_extern() and (node.has_side_effects() or is_collective(node.node) or is_wait(node.node))


class HorizontalFuser:
    def __init__(
        self, scheduler: Scheduler, groups: Mapping[BaseSchedulerNode, FusionGroup], removed_buffers: Container[str]
    ) -> None:
        self.scheduler, self.nodes, self.removed_buffers = scheduler, scheduler.nodes, removed_buffers
        node_groups = {i: groups.get(node.get_nodes()[0]) for i, node in enumerate(self.nodes)}
        self.groups = {i: x for i, x in node_groups.items() if x and x.kernel.stores and not x.kernel.dots}
        self.groups = {i: x for i, x in self.groups.items() if not is_sort_kernel(x.kernel)}
        self.structures: dict[int, KernelStructure] = {}
        self.structure_ids: dict[int, int] = {}
        # DVM has no combo kernels, so under it only long lists are worth a Triton kernel.
        self.uses_dvm = target.get_backend() == "dvm"
        self.mixes_structures = inductor_config.combo_kernels and not self.uses_dvm

    def _find_regions(self) -> dict[int, Key]:
        """Return, for each node that may join a combo, what it must have in common with the other members."""
        regions: dict[int, Key] = {}
        barrier_count = library_call_count = 0
        streams, pools = (getattr(self.scheduler, name, {}) for name in ("node_to_stream", "node_to_mempool"))
        for i, node in enumerate(self.nodes):
            if i in self.groups:
                is_listed = inductor_config.combo_kernels or _is_list_element(self.groups[i])
                context = node.get_device(), streams.get(node), pools.get(node), barrier_count
                regions[i] = context, None if is_listed else library_call_count
            else:
                barrier_count += _is_barrier(node)
                library_call_count += not isinstance(node.node, ir.NopKernel | ir.MultiOutput)
        return regions

    def _select_frequent(self, keys: Mapping[int, Key]) -> dict[int, Key]:
        """Return the items of `keys` that occur often enough."""
        counts = Counter(keys.values())
        min_listed_count = MIN_UNLISTED_MEMBERS if self.uses_dvm else 2
        return {
            i: key
            for i, key in keys.items()
            if counts[key] >= (min_listed_count if key[1] is None else MIN_UNLISTED_MEMBERS)
        }

    def _find_keys(self) -> dict[int, Key]:
        regions = self._select_frequent(self._find_regions())
        ids: dict[Hashable, int] = {}
        for i in regions:
            if (kernel := self.groups[i].get_live_kernel(self.removed_buffers)).stores:
                self.structures[i] = KernelStructure(kernel)
                self.structure_ids[i] = ids.setdefault(self.structures[i].key, len(ids))
        if self.mixes_structures:
            return {i: regions[i] for i in self.structures}
        return self._select_frequent({i: (*regions[i], number) for i, number in self.structure_ids.items()})

    def _try_join(self, combo: _Combo, i: int, parents: set[int], profile: MemoryProfile) -> bool:
        """Move node `i` up to `combo`, or `combo` down to node `i`."""
        keys = combo.keys | {self.structure_ids[i]: len(self.structures[i].kernel.values)}
        if len(keys) > len(combo.keys) and (len(keys) > MAX_SUBKERNELS or sum(keys.values()) > MAX_SUBKERNEL_VALUES):
            return False
        step = profile.steps[combo.nodes[0]]
        is_joined = all(profile.steps[parent] < step for parent in parents) and profile.try_move([i], step)
        if is_joined := is_joined or (not combo.has_successors and profile.try_move(combo.nodes, i)):
            combo.nodes.append(i)
            combo.keys = keys
        return is_joined

    def _find_combos(self, keys: Mapping[int, Key], profile: MemoryProfile) -> list[_Combo]:
        producers = {name: i for i, node in enumerate(self.nodes) for name in node.get_buffer_names()}
        combos: dict[Hashable, list[_Combo]] = defaultdict(list)
        node_combos: dict[int, _Combo] = {}
        for i, node in enumerate(self.nodes):
            parents = {producers[x.name] for x in node.unmet_dependencies if x.name in producers}
            for parent in parents & node_combos.keys():
                node_combos[parent].has_successors = True
            if i in keys:
                candidates = combos[keys[i]][-MAX_OPEN_COMBOS:]
                combo = next((combo for combo in candidates if self._try_join(combo, i, parents, profile)), None)
                if combo is None:
                    combo = _Combo([i], {self.structure_ids[i]: len(self.structures[i].kernel.values)})
                    combos[keys[i]].append(combo)
                node_combos[i] = combo
        return [combo for combo in dict.fromkeys(node_combos.values()) if len(combo.nodes) > 1]

    def _create_node(self, members: list[BaseSchedulerNode]) -> BaseSchedulerNode:
        scheduler = self.scheduler
        fused = FusedSchedulerNode(scheduler, [node for member in members for node in member.get_nodes()])
        scheduler.name_to_fused_node.update({node.get_name(): fused for node in fused.get_nodes()})
        for name in ("node_to_stream", "node_to_mempool"):  # after torch 2.11
            if members[0] in (table := getattr(scheduler, name, {})):
                table[fused] = table[members[0]]
        return fused

    def fuse(self) -> dict[BaseSchedulerNode, Members]:
        """Replace the members of each combo in the schedule by one node. Return those nodes, with their members."""
        if not (keys := self._find_keys()):
            return {}
        profile = MemoryProfile(self.scheduler, self.removed_buffers)
        schedule, combos = dict(zip(profile.steps, self.nodes)), {}
        for combo in self._find_combos(keys, profile):
            node = self._create_node([schedule.pop(i) for i in combo.nodes])
            schedule[profile.steps[combo.nodes[0]]] = node
            combos[node] = {self.groups[i]: self.structures[i] for i in combo.nodes}
        self.scheduler.nodes = [schedule[step] for step in sorted(schedule)]
        if combos:  # the wrapper's reuse of buffers looks up their readers in the schedule
            memory.assign_memory_planning_info_for_scheduler_buffers(self.scheduler.nodes, self.scheduler.name_to_buf)
        return combos
