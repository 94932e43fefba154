"""Summarizes a block's replay: the time of each pipe, instruction and source line, and its slow patterns."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from .coefficients import NOMINAL
from .core import CoreIndex
from .instructions import Pipe
from .records import InstructionCost, LineCost, SlowPattern, TimelineEvent
from .timeline import Interval
from .tracing import Trace

MAX_TIMELINE_EVENTS = 2000  # per core
MIN_LOOP_LENGTH = 16  # consecutive accesses to single elements that count as a loop
MAX_ELEMENT_BYTES = 8

_US_PER_CYCLE = 1e6 / NOMINAL["frequency_hz"]


def _get_core_name(index: CoreIndex) -> str:
    return "cube" if index.is_cube else f"vector {index.subblock}" if index.subblock_count > 1 else "vector"


def find_slow_patterns(traces: Sequence[Trace]) -> list[SlowPattern]:
    counts: Counter[tuple[str, int]] = Counter()
    for trace in traces:
        run: Counter[tuple[str, int]] = Counter()  # since the last instruction on a tile
        for (opcode, _, _, transfer), _, line, _ in trace.issues:
            if opcode.family.startswith("SCALAR"):
                run["scalar_loop", line] += 1
            elif transfer and transfer.burst_bytes <= MAX_ELEMENT_BYTES:
                run["element_copy", line] += transfer.burst_count
            elif run and opcode.instruction.pipe is not Pipe.SCALAR:
                counts.update({key: count for key, count in run.items() if count >= MIN_LOOP_LENGTH})
                run.clear()
        counts.update({key: count for key, count in run.items() if count >= MIN_LOOP_LENGTH})
        if trace.uses_lock:
            counts["lock", 0] = 1
    return [
        SlowPattern(kind, line, count if kind == "lock" else round(count * traces[0].scale))
        for (kind, line), count in counts.most_common()
    ]


def _sort_by_time[Key](cycles: dict[Key, float]) -> list[tuple[Key, float]]:
    return sorted(cycles.items(), key=lambda item: -item[1])


def create_profile(traces: Sequence[Trace], intervals: Sequence[list[Interval]], cycles: float) -> dict[str, Any]:
    """Return the fields of an `Estimate` that describe a block which takes `cycles`."""
    utilization, timeline = {}, []
    instruction_counts: Counter[tuple[str, Pipe]] = Counter()
    by_instruction: dict[tuple[str, Pipe], float] = defaultdict(float)
    by_line: dict[int, float] = defaultdict(float)
    scale = traces[0].scale
    for trace, core_intervals in zip(traces, intervals, strict=True):
        by_pipe = dict.fromkeys(Pipe, 0.0)
        for issue, _, duration in core_intervals:
            opcode = issue.operation.opcode
            key = opcode.name, opcode.instruction.pipe
            instruction_counts[key] += 1
            by_pipe[opcode.instruction.pipe] += duration
            by_instruction[key] += duration * scale
            by_line[issue.line] += duration * scale
        by_pipe[Pipe.SCALAR] += sum(issue.scalar_count for issue in trace.issues) * NOMINAL["scalar_operation"]
        core = _get_core_name(trace.core)
        utilization[core] = {pipe.name: by_pipe[pipe] * scale / cycles for pipe in Pipe if by_pipe[pipe]}
        for issue, start, duration in core_intervals[:MAX_TIMELINE_EVENTS]:
            opcode, times = issue.operation.opcode, (start * _US_PER_CYCLE, duration * _US_PER_CYCLE)
            timeline.append(TimelineEvent(core, opcode.instruction.pipe.name, opcode.name, issue.line, *times))
    return {
        "utilization": utilization,
        "instructions": [
            InstructionCost(name, pipe.name, round(instruction_counts[name, pipe] * scale), total * _US_PER_CYCLE)
            for (name, pipe), total in _sort_by_time(by_instruction)
        ],
        "lines": [LineCost(line, total * _US_PER_CYCLE) for line, total in _sort_by_time(by_line)],
        "timeline": timeline,
        "slow_patterns": find_slow_patterns(traces),
    }
