"""The `BaseScheduling` through which Inductor's scheduler fuses nodes and generates their kernels."""

import re
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import sympy
import torch
from torch._inductor.codegen.common import BackendFeature
from torch._inductor.scheduler import BaseSchedulerNode, BaseScheduling, Scheduler, SchedulerNode
from torch._inductor.virtualized import V
from torch.utils._ordered_set import OrderedSet

from .. import config, lowering, report, target
from ..checker.writer import check_accuracy
from ..codegen.combo import build_combo_candidates
from ..codegen.ir.nodes import Kernel
from ..codegen.launch import Backend, CallSite
from ..codegen.pipeline import TritonBackend
from ..reasons import Reason
from . import fusion, horizontal
from .buffer_reuse import reuse_input_buffers

_STACK_FRAME_PATTERN = re.compile(r'File "(.*)", line (\d+)')


def _create_backend() -> Backend:
    if target.get_backend() == "dvm":
        from ..dvm.backend import DvmBackend

        return DvmBackend()
    return TritonBackend()


def _get_own_origins(node: BaseSchedulerNode) -> OrderedSet[torch.fx.Node]:
    """Return the origins of `node`, without those of the buffers that it only reads."""
    origins = node.node.get_origins()
    inputs = (V.graph.name_to_buffer.get(dependency.name) for dependency in node.read_writes.reads)
    input_origins = {buffer.get_origin_node() for buffer in inputs if buffer is not None}
    input_origins.discard(node.node.get_origin_node())
    own_origins = OrderedSet[torch.fx.Node]()
    pending = [origin for origin in origins if not any(user in origins for user in origin.users)]
    while pending:
        if (origin := pending.pop()) not in own_origins and origin not in input_origins:
            own_origins.add(origin)
            pending += [fx_node for fx_node in origin.all_input_nodes if fx_node in origins]
    return own_origins or origins


def _get_fx_nodes(nodes: Iterable[BaseSchedulerNode]) -> list[torch.fx.Node]:
    origins = {origin for node in nodes if node.node is not None for origin in _get_own_origins(node)}
    return sorted(origin for origin in origins if origin.op == "call_function")


def _get_operator_names(fx_nodes: Sequence[torch.fx.Node]) -> tuple[str, ...]:
    """Return the operators as the user wrote them, without the views."""
    targets = [fx_node.meta.get("original_aten") or fx_node.target for fx_node in fx_nodes]
    overloads = [op for op in targets if isinstance(op, torch._ops.OpOverload)]
    non_views = [op for op in overloads if not op.is_view and op is not torch.ops.aten._unsafe_view.default]
    return tuple(dict.fromkeys(str(op.overloadpacket) for op in non_views or overloads))


def _get_source_lines(fx_nodes: Sequence[torch.fx.Node]) -> tuple[str, ...]:
    stacks = (_STACK_FRAME_PATTERN.findall(fx_node.meta.get("stack_trace") or "") for fx_node in fx_nodes)
    return tuple(dict.fromkeys(":".join(frames[-1]) for frames in stacks if frames))


def _create_call_site(nodes: Sequence[BaseSchedulerNode], reasons: Iterable[Reason] = ()) -> CallSite:
    device, fx_nodes = nodes[0].get_device(), _get_fx_nodes(nodes)
    assert device is not None
    return CallSite(device, _get_operator_names(fx_nodes), _get_source_lines(fx_nodes), tuple(dict.fromkeys(reasons)))


class TileScheduling(BaseScheduling):
    def __init__(self, scheduler: Scheduler | None) -> None:
        super().__init__(scheduler)
        # One scheduler has an instance for each device, and the first instance fuses for all of them.
        backends = scheduler.backends.values() if scheduler else ()
        first = next((backend for backend in backends if isinstance(backend, TileScheduling)), None)
        self.groups: dict[BaseSchedulerNode, fusion.FusionGroup] = first.groups if first else {}
        self.removable_buffers: set[str] = first.removable_buffers if first else set()
        self.combos: dict[BaseSchedulerNode, horizontal.Members] = first.combos if first else {}
        if scheduler and not first:
            scheduler.compute_last_usage = partial(self._fuse_horizontally, scheduler)  # type: ignore[method-assign]
            scheduler.fuse_nodes = partial(self._fuse_nodes, scheduler)  # type: ignore[method-assign]

    @classmethod
    def get_backend_features(cls, device: torch.device) -> OrderedSet[BackendFeature]:
        # REDUCE_TO_SINGLE_ELEMENT stops Inductor from splitting reductions: the planner does that.
        return OrderedSet(
            [BackendFeature.SCAN, BackendFeature.TUPLE_REDUCTION, BackendFeature.REDUCE_TO_SINGLE_ELEMENT]
        )

    def group_fn(self, sizes: Sequence[Sequence[sympy.Expr]]) -> tuple[Any, ...]:
        return tuple(V.graph.sizevars.simplify(sympy.prod(group, sympy.S.One)) for group in sizes)

    def can_fuse_vertical(self, node1: BaseSchedulerNode, node2: BaseSchedulerNode) -> bool:
        return False

    def can_fuse_horizontal(self, node1: BaseSchedulerNode, node2: BaseSchedulerNode) -> bool:
        return False

    def _fuse_nodes(self, scheduler: Scheduler, nodes: list[BaseSchedulerNode]) -> list[BaseSchedulerNode]:
        if any(isinstance(node, SchedulerNode) and not target.is_supported_device(node.get_device()) for node in nodes):
            nodes = Scheduler.fuse_nodes(scheduler, nodes)
        remaining = OrderedSet(nodes)
        groups = fusion.Fuser(scheduler, nodes, _create_backend()).fuse()
        self.removable_buffers.update(fusion.find_removable_buffers(scheduler, groups))
        for group in groups:
            fused, *others = group.nodes
            self.groups[fused] = group
            for node in others:
                fused = scheduler.fuse_two_nodes(fused, node, remaining)
        ordered = scheduler.topological_sort_schedule(sorted(remaining, key=lambda node: node.min_order))
        scheduler.prune_redundant_deps(ordered)
        return ordered

    def _fuse_horizontally(self, scheduler: Scheduler) -> None:
        """It replaces `compute_last_usage` once, which is the scheduler's first step after all reordering."""
        del scheduler.compute_last_usage
        if config.horizontal_fusion:
            self.combos.update(horizontal.HorizontalFuser(scheduler, self.groups, self.removable_buffers).fuse())
        scheduler.compute_last_usage()

    def codegen_node(self, node: BaseSchedulerNode) -> None:
        nodes = list(node.get_nodes())
        removed = [name for name in node.get_buffer_names() if name in self.removable_buffers]
        V.graph.removed_buffers.update(removed)
        group, members = self.groups[nodes[0]], self.combos.get(node)
        kernel = Kernel(()) if members else reuse_input_buffers(group.get_live_kernel(self.removable_buffers), node)
        for member in nodes:
            if member.has_side_effects():  # Inductor has removed an assertion's result, which the kernel stores
                V.graph.removed_buffers.difference_update(member.get_buffer_names())
            member.mark_run()
        if members:
            with check_accuracy(nodes, removed):
                self._write_combo(members, nodes)
        elif kernel.stores:
            with check_accuracy(group.nodes, removed):
                candidates = _create_backend().build_candidates(kernel, group.chip, group.nodes[0].get_name())
                site = _create_call_site(group.nodes, group.reasons)
                V.graph.wrapper_code.write_launches(candidates, site, kernel.mutated_buffers)
        self.free_buffers_in_scheduler()

    def _write_combo(self, members: horizontal.Members, nodes: Sequence[BaseSchedulerNode]) -> None:
        first = next(iter(members))
        candidates = build_combo_candidates(list(members.values()), first.chip, nodes[0].get_name())
        mutated = [buffer for member in members.values() for buffer in member.kernel.mutated_buffers]
        V.graph.wrapper_code.write_launches(candidates, _create_call_site(nodes, first.reasons), mutated)

    def codegen_template(self, template_node: BaseSchedulerNode, epilogue_nodes: Any, prologue_nodes: Any) -> None:
        """Write the launches of a template buffer, from its `build_launches(chip)` and `call_site`. It is not fused."""
        template: Any = template_node.node
        template_node.mark_run()
        with check_accuracy([template_node]):
            sequence = template.build_launches(target.get_chip(template.get_device()))
            V.graph.wrapper_code.write_launches([sequence], template.call_site)
        self.free_buffers_in_scheduler()

    def ready_to_flush(self) -> bool:
        """Report the current node if it is a fallback. This is the only hook that Inductor calls after such a node."""
        node = self.scheduler and self.scheduler.current_node
        if node and (reason := lowering.get_fallback_reason(node.node)):
            site = _create_call_site([node], [reason])
            name = str(getattr(node.node, "op_overload", None) or type(node.node).__name__)
            reads = tuple(dependency.name for dependency in node.read_writes.reads)
            writes = tuple(node.get_buffer_names())
            report.add_call(report.Call("eager", name, site.operators, site.lines, site.reasons, reads, writes))
        return False

    def codegen_sync(self) -> None:
        V.graph.wrapper_code.writeline(V.graph.device_ops.synchronize())

    def flush(self) -> None:
        pass
