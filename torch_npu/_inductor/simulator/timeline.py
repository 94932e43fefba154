"""Replays the traces of a block's cores on their pipes.

The scalar unit issues every instruction in order to a pipe's queue, and each pipe runs its queue in order. Only flags
and barriers order one pipe after another, or an instruction after the result of its predecessor.
"""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..errors import SimulationError
from .coefficients import SCENARIOS
from .execution import get_peers
from .instructions import Pipe, Synchronization
from .tracing import Issue, Trace

# With the operand `unit_flag`, each of these pipes waits for the other without a flag.
_UNIT_FLAG_PEERS = {Pipe.CUBE: Pipe.FIXPIPE, Pipe.FIXPIPE: Pipe.CUBE}


class Interval(NamedTuple):
    """The cycles for which an instruction occupies its pipe."""

    issue: Issue
    start: float
    cycles: float


class _CoreReplay:
    def __init__(
        self, position: int, traces: Sequence[Trace], scenario: int, signals: dict[object, deque[float]]
    ) -> None:
        self.position, self.trace, self.scenario, self.signals = position, traces[position], scenario, signals
        self.peers = get_peers(position, len(traces))
        self.intervals: list[Interval] = []
        self.cycles = 0.0
        self.received_count = 0

    def run(self) -> Iterator[None]:
        """Yield while the core waits for a flag that another core has not set yet."""
        scenario, costs = self.scenario, SCENARIOS[self.scenario]
        scalar_cycles, flag_cycles, hit_latency = costs["scalar_operation"], costs["flag"], costs["l2_load_latency"]
        now = 0.0  # of the scalar unit
        # When each pipe can start an instruction, and when its results so far are complete.
        free, done = dict.fromkeys(Pipe, 0.0), dict.fromkeys(Pipe, 0.0)
        flags: dict[tuple[int, int, int], deque[float]] = defaultdict(deque)
        queues = {pipe: deque([0.0] * int(costs["queue_depth"])) for pipe in Pipe}
        for issue in self.trace.issues:
            (opcode, x, operation_costs, _), scalar_count, _, hits_l2 = issue
            now += scalar_count * scalar_cycles
            match opcode.instruction.synchronization:
                case None:
                    cycles, latency = operation_costs[scenario]
                    if (pipe := opcode.instruction.pipe) is Pipe.SCALAR:
                        start, now = now, now + cycles
                    else:
                        now = max(now, queues[pipe].popleft())
                        start = max(now, free[pipe])
                        if pipe in _UNIT_FLAG_PEERS and x.unit_flag:
                            start = max(start, free[_UNIT_FLAG_PEERS[pipe]])
                        queues[pipe].append(start)
                        free[pipe] = start + cycles
                        done[pipe] = max(
                            done[pipe], start + cycles + (min(latency, hit_latency) if hits_l2 else latency)
                        )
                    if cycles and not scenario:
                        self.intervals.append(Interval(issue, start, cycles))
                case Synchronization.SET_FLAG:
                    ready = max(now, free[x.source_pipe], done[x.source_pipe])
                    flags[x.source_pipe, x.target_pipe, x.flag].append(ready + flag_cycles)
                case Synchronization.WAIT_FLAG:
                    pending = flags[x.source_pipe, x.target_pipe, x.flag]
                    arrival = pending.popleft() if pending else now
                    if x.target_pipe == Pipe.SCALAR:
                        now = max(now, arrival)
                    else:
                        free[x.target_pipe] = max(free[x.target_pipe], arrival)
                case Synchronization.BARRIER if x.source_pipe == Pipe.ALL:
                    now = max(now, *done.values(), *free.values())
                case Synchronization.BARRIER:
                    free[x.source_pipe] = max(free[x.source_pipe], done[x.source_pipe])
                case Synchronization.SET_CROSS_CORE:
                    arrival = max(now, free[x.source_pipe], done[x.source_pipe]) + costs["cross_core_flag"]
                    for peer in self.peers:
                        self.signals[self.position, peer, x.flag].append(arrival)
                case Synchronization.WAIT_CROSS_CORE:
                    for peer in self.peers:
                        while not self.signals[peer, self.position, x.flag]:
                            self.cycles = now
                            yield
                        now = max(now, self.signals[peer, self.position, x.flag].popleft())
                        self.received_count += 1
        self.cycles = max(now, *done.values())


def replay_block(traces: Sequence[Trace], scenario: int) -> tuple[float, list[list[Interval]]]:
    """Return the block's cycles under SCENARIOS[scenario] and, for the nominal one, each core's intervals.

    If the traces are prefixes, the cycles are extrapolated to the whole block, and the intervals are not.
    """
    signals: dict[object, deque[float]] = defaultdict(deque)
    cores = [_CoreReplay(position, traces, scenario, signals) for position in range(len(traces))]
    running = [core.run() for core in cores]
    previous_progress = None
    while running := [replay for replay in running if next(replay, True) is None]:
        progress = len(running), sum(core.received_count for core in cores), sum(map(len, signals.values()))
        if progress == previous_progress:
            if traces[0].scale > 1 and len(running) < len(cores):  # the prefix of a peer has ended
                break
            raise SimulationError(f"deadlock: {len(running)} cores wait for a cross-core flag that no core sets")
        previous_progress = progress
    return traces[0].scale * max(core.cycles for core in cores), [core.intervals for core in cores]
