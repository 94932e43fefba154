"""An estimate of the memory that is live at each step of a schedule, which follows the moves of its nodes."""

from collections import defaultdict
from collections.abc import Container, Sequence

import numpy
from torch._inductor import ir
from torch._inductor.scheduler import Scheduler
from torch._inductor.virtualized import V

from ..codegen.ir import sizes

# What moves may add to the peak: a fraction of it, or a number of bytes, whichever is larger.
PEAK_TOLERANCE, PEAK_TOLERANCE_BYTES = 0.01, 1 << 20


def _get_buffer_bytes(name: str) -> int:
    buffer = V.graph.try_get_buffer(name)
    if not (isinstance(buffer, ir.IRNode) and isinstance(layout := buffer.maybe_get_layout(), ir.Layout)):
        return 0
    return sizes.get_hint(layout.storage_size()) * layout.dtype.itemsize


class MemoryProfile:
    """`steps[i]` is when node `i` of the scheduler runs. Nodes that share a step have their buffers live together."""

    def __init__(self, scheduler: Scheduler, removed_buffers: Container[str]) -> None:
        self.scheduler = scheduler
        self.steps = list(range(len(scheduler.nodes)))
        self.users: dict[str, list[int]] = defaultdict(list)  # of each allocation
        self.allocations: list[list[str]] = [[] for _ in self.steps]  # of each node
        for i, node in enumerate(scheduler.nodes):
            names = (*node.get_buffer_names(), *(dependency.name for dependency in node.read_writes.reads))
            for name in dict.fromkeys(self._get_allocation(name) for name in names if name not in removed_buffers):
                self.users[name].append(i)
                self.allocations[i].append(name)
        self.bytes = {name: _get_buffer_bytes(name) for name in self.users}
        self.inputs = {name for name in self.users if name not in scheduler.name_to_buf}
        # A backward graph frees the activations that were saved for it. The caller holds all other inputs.
        held_inputs = (name for name in self.inputs if not V.graph.is_backward or name.startswith("primals"))
        self.outputs = {*map(self._get_allocation, V.graph.get_output_names()), *held_inputs}
        self.lifetimes = {name: self._compute_lifetime(name) for name in self.users}
        self.live_bytes = numpy.zeros(len(self.steps), numpy.int64)
        for name, lifetime in self.lifetimes.items():
            self.live_bytes[lifetime] += self.bytes[name]
        peak = int(self.live_bytes.max())
        self.max_bytes = peak + max(peak * PEAK_TOLERANCE, PEAK_TOLERANCE_BYTES)

    def _get_allocation(self, name: str) -> str:
        name = self.scheduler.mutation_real_name.get(name, name)
        aliases = buffer.get_aliases() if (buffer := self.scheduler.name_to_buf.get(name)) else ()
        return self._get_allocation(aliases[0]) if aliases else name

    def _compute_lifetime(self, name: str) -> slice:
        if name in self.inputs and name in self.outputs:
            return slice(0, None)
        steps = [self.steps[i] for i in self.users[name]]
        return slice(0 if name in self.inputs else min(steps), None if name in self.outputs else max(steps) + 1)

    def _set_steps(self, steps: dict[int, int]) -> None:
        for i, step in steps.items():
            self.steps[i] = step
        for name in {name for i in steps for name in self.allocations[i]}:
            if (lifetime := self._compute_lifetime(name)) != self.lifetimes[name]:
                self.live_bytes[self.lifetimes[name]] -= self.bytes[name]
                self.live_bytes[lifetime] += self.bytes[name]
                self.lifetimes[name] = lifetime

    def try_move(self, nodes: Sequence[int], step: int) -> bool:
        """Move `nodes` to `step`, unless that raises the peak. Return whether they moved."""
        previous_steps = {i: self.steps[i] for i in nodes}
        self._set_steps(dict.fromkeys(nodes, step))
        if self.live_bytes.max() <= self.max_bytes:
            return True
        self._set_steps(previous_steps)
        return False
