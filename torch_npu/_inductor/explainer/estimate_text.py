"""Formats a `Simulation`, for both the terminal and the HTML page."""

from collections.abc import Collection

from ..simulator.records import Estimate
from .estimates import DISCLAIMER, EstimatedCall, Simulation
from .text import format_count, format_rows

HEADING = "Estimated times"
MAX_COST_ROWS = 5
_PATTERN_LABELS = {"scalar_loop": "a scalar loop", "element_copy": "an element-by-element copy", "lock": "a lock"}
_PATTERN_UNITS = {"scalar_loop": "accesses", "element_copy": "bursts"}


def format_time(microseconds: float) -> str:
    return f"{microseconds:,.{0 if microseconds >= 100 else 1 if microseconds >= 10 else 2}f} us"


def _format_times(estimate: Estimate) -> str:
    return (
        f"{format_time(estimate.estimated_us)} (optimistic {format_time(estimate.optimistic_us)}, "
        f"pessimistic {format_time(estimate.pessimistic_us)}), floor {format_time(estimate.floor_us)}"
    )


def format_summary(simulation: Simulation) -> str:
    if reason := simulation.unavailable_reason:
        return f"{reason[0].upper()}{reason[1:]}."
    omitted = f", without {format_count(len(simulation.errors), 'kernel')} that the simulator failed on"
    calls = format_count(len(simulation.calls), "device call") + omitted * bool(simulation.errors)
    return f"Estimated total of {calls}: {_format_times(simulation.total)}. {DISCLAIMER}"


def format_title(call: EstimatedCall, count: int) -> str:
    return call.estimate.name + f" ({count} calls; times are per call)" * (count > 1)


def format_line(call: EstimatedCall, line: int) -> str:
    return f"line {line}: {call.source_lines.get(line, '')}".rstrip() if line else "no source line"


def format_details(call: EstimatedCall) -> dict[str, list[str]]:
    """Return the lines of each nonempty row that describes `call`, by the row's label."""
    estimate = call.estimate
    if not estimate.is_simulated:
        return {"estimate": [_format_times(estimate), "not simulated: this is its floor plus one launch"]}
    busy_us = sum(cost.busy_us for cost in estimate.instructions) or 1
    rows = {
        "estimate": [_format_times(estimate)],
        "bounds": [f"pipeline {format_time(estimate.pipeline_us)}, memory {format_time(estimate.memory_us)}"],
        "pipes": [
            f"{core}: {', '.join(f'{pipe} {fraction:.0%}' for pipe, fraction in pipes.items())}"
            for core, pipes in estimate.utilization.items()
            if pipes
        ],
        "opcodes": [
            f"{cost.busy_us / busy_us:4.0%}  {cost.name} on {cost.pipe}, {format_count(cost.count, 'time')}"
            for cost in estimate.instructions[:MAX_COST_ROWS]
        ],
        "lines": [
            f"{cost.busy_us / busy_us:4.0%}  {format_line(call, cost.line)}" for cost in estimate.lines[:MAX_COST_ROWS]
        ],
        "slow": [
            _PATTERN_LABELS[pattern.kind]
            + (f", {pattern.count} {unit} per block" if (unit := _PATTERN_UNITS.get(pattern.kind)) else "")
            + f", at {format_line(call, pattern.line)}" * bool(pattern.line)
            for pattern in estimate.slow_patterns
        ],
    }
    return {label: values for label, values in rows.items() if values}


def format_errors(simulation: Simulation) -> list[str]:
    return [f"{name} was not estimated: {error}" for name, error in simulation.errors.items()]


def format_problems(simulation: Simulation, known_scalar_loops: Collection[str]) -> list[str]:
    """Return a message per kernel and kind of slow pattern. `known_scalar_loops` are kernels that already have one."""
    messages: dict[tuple[str, str], str] = {}
    for call in simulation.calls:
        name = call.estimate.name
        for pattern in call.estimate.slow_patterns:
            if pattern.kind != "scalar_loop" or name not in known_scalar_loops:
                location = f" ({format_line(call, pattern.line)})" * bool(pattern.line)
                messages.setdefault((name, pattern.kind), f"{name} executes {_PATTERN_LABELS[pattern.kind]}{location}")
    return [*messages.values(), *format_errors(simulation)]


def format_calls(simulation: Simulation) -> list[str]:
    lines = ["", f"{HEADING}. {DISCLAIMER}"] * bool(simulation.calls or simulation.errors)
    for call, count in simulation.count_calls():
        lines += ["", f"  {format_title(call, count)}", *format_rows(format_details(call))]
    for error in format_errors(simulation):
        lines += ["", f"  {error}"]
    return lines
