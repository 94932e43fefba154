"""Estimates the time of a launch from the traces of a few of its blocks."""

import math
from collections import defaultdict
from typing import NamedTuple

from .coefficients import NOMINAL, SCENARIOS
from .instructions import Pipe
from .memory import Region
from .profile import create_profile
from .program import BoundLaunch, execution_lock
from .records import Estimate, compute_floor_us, get_flop_weight
from .timeline import Interval, replay_block
from .tracing import Trace, TraceTooLong, count_work, trace_block

# Limits on the search for the slowest block. Each takes about a second.
MAX_SURVEYED_BLOCKS = 256
MAX_SURVEYED_INSTRUCTIONS = 30_000_000
MAX_SURVEYED_CALLBACKS = 300_000

MAX_COARSE_ISSUES = 10_000


class _Traffic(NamedTuple):
    """The bytes that a launch accesses."""

    total: float
    compulsory: float  # each byte of a tensor loaded once and stored once
    from_memory: float  # L2 serves the rest


class _SlowestBlock(NamedTuple):
    cycles: float
    traces: list[Trace]
    intervals: list[list[Interval]]


def _survey_blocks(launch: BoundLaunch) -> dict[int, int]:
    """Return the instruction counts of the blocks before the last, or of an evenly spaced sample of them."""
    first, block_count = count_work(launch, 0), launch.block_count - 1
    sample_size = min(
        block_count,
        MAX_SURVEYED_BLOCKS,
        MAX_SURVEYED_INSTRUCTIONS // (first.instruction_count + 1),
        MAX_SURVEYED_CALLBACKS // (first.callback_count + 1),
    )
    blocks = (index * block_count // sample_size for index in range(1, sample_size))
    return {0: first.instruction_count} | {block: count_work(launch, block).instruction_count for block in blocks}


def _select_blocks(launch: BoundLaunch) -> dict[int, float]:
    """Return the blocks to trace, and the weight of each in the launch's traffic.

    They are the last block, whose tiles may be partial, and of the others the one with the most instructions. The one
    with the median count is added if it differs, because a mask adds instructions but not traffic.
    """
    if (last := launch.block_count - 1) == 0:
        return {0: 1}
    counts = _survey_blocks(launch)
    ordered = sorted(counts, key=lambda block: -counts[block])
    longest, median = ordered[0], ordered[len(ordered) // 2]
    weights = dict.fromkeys([longest, median] if counts[median] < 0.98 * counts[longest] else [longest], 0.0)
    for count in counts.values():
        nearest = min(weights, key=lambda block: abs(counts[block] - count))
        weights[nearest] += last / len(counts) * count / max(counts[nearest], 1)
    return weights | {last: 1}


def _count_flops(trace: Trace) -> float:
    products = (x.operation.operands for x in trace.issues if x.operation.opcode.instruction.pipe is Pipe.CUBE)
    counts = (2 * x.m * x.k * x.n * get_flop_weight(x.dtype.itemsize) for x in products)
    return trace.scale * sum(counts) if trace.core.is_cube else 0


def _count_compulsory_bytes(launch: BoundLaunch, bytes_by_access: dict[tuple[Region, bool], float]) -> float:
    """Count each byte of a tensor once for loads and once for stores.

    In a combo kernel, other blocks access tensors that no traced block does. The traces then do not show how the
    traffic is divided among the tensors, so only their total size limits it.
    """
    sizes = [(size, len(region.data)) for (region, _), size in bytes_by_access.items() if not region.is_scratch]
    traced = {region for region, _ in bytes_by_access}
    untraced_bytes = sum(len(x.data) for x in launch.memory.regions if not x.is_scratch and x not in traced)
    if not untraced_bytes:
        return sum(map(min, sizes))
    return min(sum(size for size, _ in sizes), sum(length for _, length in sizes) + untraced_bytes)


def estimate_pipeline_coarsely(launch: BoundLaunch) -> float:
    """Return the `pipeline_us` of the first block from a short prefix, or infinity if counting the rest is slow."""
    try:
        with execution_lock:
            traces = trace_block(launch, 0, MAX_COARSE_ISSUES, MAX_SURVEYED_CALLBACKS)
    except TraceTooLong:
        return math.inf
    return 1e6 * launch.wave_count * replay_block(traces, 0)[0] / NOMINAL["frequency_hz"]


def estimate_launch(launch: BoundLaunch, name: str) -> Estimate:
    """The time is that of the slowest core or of the shared memory system, whichever is longer, plus the launch."""
    bytes_by_access: dict[tuple[Region, bool], float] = defaultdict(float)
    evicted_bytes = flop_count = 0.0
    slowest = _SlowestBlock(-1, [], [])
    with execution_lock:
        weights = _select_blocks(launch)
    for block, weight in weights.items():
        with execution_lock:
            traces = trace_block(launch, block)
        for trace in traces:
            for access, size in trace.bytes_by_access.items():
                bytes_by_access[access] += size * weight
            evicted_bytes += trace.evicted_bytes * weight
            flop_count += _count_flops(trace) * weight
        cycles, intervals = replay_block(traces, 0)
        slowest = max(slowest, _SlowestBlock(cycles, traces, intervals), key=lambda candidate: candidate.cycles)
    total = sum(bytes_by_access.values())
    compulsory = _count_compulsory_bytes(launch, bytes_by_access)
    traffic = _Traffic(total, compulsory, min(compulsory + evicted_bytes, total))

    times = []
    for scenario, costs in enumerate(SCENARIOS):
        cycles = replay_block(slowest.traces, scenario)[0] if scenario else slowest.cycles
        pipeline_us = 1e6 * launch.wave_count * cycles / costs["frequency_hz"]
        memory_us = 1e6 * max(
            traffic.from_memory / costs["memory_bytes_per_second"], total / costs["l2_bytes_per_second"]
        )
        launch_us = costs["launch_us"] + launch.block_count * costs["block_launch_us"]
        times.append((launch_us + max(pipeline_us, memory_us), memory_us, pipeline_us))
    (nominal, memory_us, pipeline_us), (optimistic, _, _), (pessimistic, _, _) = times
    floor_us = compute_floor_us(launch.program.chip, traffic.compulsory, flop_count)
    profile = create_profile(slowest.traces, slowest.intervals, slowest.cycles)
    return Estimate(name, True, nominal, optimistic, pessimistic, floor_us, memory_us, pipeline_us, **profile)
