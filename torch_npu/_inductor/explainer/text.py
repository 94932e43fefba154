"""Formats the parts of an explanation, for both the terminal and the HTML page."""

import textwrap
from collections import Counter

from ..report import format_source_line
from ..target.chips import AscendChip, Chip
from .records import DeviceCall, Graph, GraphBreak

KIND_LABELS = {"triton": "Triton kernel", "dvm": "DVM kernel", "library": "library call", "eager": "fallback"}
MAX_SOURCE_LINES = 6
_SLOW_PATH_LABELS = {
    "scalar_ub": "SCALAR LOOP over a tile",
    "scalar_gm": "SCALAR LOOP over global memory",
    "dma_loop": "a loop of small copies",
    "strided_dma": "a strided copy",
    "simt": "a per-thread access",
}


def format_bytes(count: float) -> str:
    for unit in ("B", "KB", "MB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} GB"


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def format_totals(totals: dict[str, int]) -> str:
    names = ("kernels", "library_calls", "fallbacks", "scalar_loops", "graph_breaks")
    counts = ", ".join(format_count(totals[name], name[:-1].replace("_", " ")) for name in names)
    traffic_bytes = totals["kernel_bytes"]
    return counts + (f". The kernels load and store {format_bytes(traffic_bytes)}." if traffic_bytes else ".")


def format_heading(number: int, graph: Graph) -> str:
    return f"Graph {number}: {'backward' if graph.is_backward else 'forward'}, {graph.backend} backend"


def format_details(call: DeviceCall, chip: Chip) -> dict[str, list[str]]:
    """Return the lines of each nonempty row that describes `call`, by the row's label."""
    metadata, omitted_count = call.metadata, len(call.lines) - MAX_SOURCE_LINES
    lines = [f"({format_count(omitted_count, 'earlier line')})"] * (omitted_count > 0)
    lines += map(format_source_line, call.lines[-MAX_SOURCE_LINES:])
    rows = {
        "operators": [", ".join(call.operators)] if call.kind != "library" else [],
        "from": lines,
        "axes": ["{name}: {role}, size {size}, tile {tile}".format(**axis) for axis in metadata.get("axes", ())],
        "plan": [metadata.get("reason", "")],
        "programs": [f"{metadata['programs']} on {call.get_core_count(chip)} cores"] if "programs" in metadata else [],
        "moves": [format_bytes(metadata["bytes"])] if "bytes" in metadata else [],
        "on chip": [
            f"{name} {format_bytes(used)} of {format_bytes(capacity)}"
            for name, used, capacity in get_memory_usage(call, chip)
        ],
        "compiler": _format_compile_result(call, chip) if call.kind == "triton" else [],
        "notes" if call.is_generated else "reason": list(call.notes),
    }
    return {label: values for label, values in rows.items() if any(values)}


def get_memory_usage(call: DeviceCall, chip: Chip) -> list[tuple[str, int, int]]:
    """Return the name, used bytes and capacity of each on-chip memory that the compiler allocated in."""
    if not (result := call.compile_result) or not isinstance(chip, AscendChip):
        return []
    memories = [
        ("UB", result.ub_bytes, chip.ub_bytes),
        ("L1", result.l1_bytes, chip.l1_bytes),
        ("L0C", result.l0c_bytes, chip.l0c_bytes),
    ]
    return [memory for memory in memories if memory[1]]


def _format_compile_result(call: DeviceCall, chip: Chip) -> list[str]:
    if not (result := call.compile_result):
        return [f"not checked: {call.unchecked_reason}"]
    if not result.ok:
        return [f"rejected: {result.error}"]
    lines = ["compiles" if result.scalar_loops else "compiles, with no scalar loop"]
    iteration_counts = Counter[str]()
    for path in result.slow_paths:
        iteration_counts[path.kind] += path.count
    for kind, count in iteration_counts.items():
        lines.append(_SLOW_PATH_LABELS[kind] + f", {count} iterations per tile" * (count > 1))
    if result.scalar_loops and call.metadata.get("needs_64_bits") and not chip.supports_int64_vectors:
        lines.append(f"it computes in int64, which {chip.name} cannot vectorize: use int32 if the values fit")
    if result.multibuffer_dropped:
        lines.append("multi-buffering is disabled to fit on chip, so copies do not overlap computation")
    if call.overflow_count:
        lines.append(f"{format_count(call.overflow_count, 'larger plan')} overflowed on-chip memory")
    return lines


def format_problem(call: DeviceCall) -> str | None:
    """Return a message if `call` is a fallback, has a scalar loop, or is an unchecked kernel."""
    location = f" ({format_source_line(call.lines[-1])})" if call.lines else ""
    if call.kind == "eager":
        return f"{call.name} runs eagerly{location}: {'; '.join(call.notes)}"
    if call.has_scalar_loop:
        return f"{call.name} has a scalar loop{location}"
    return f"{call.name} was not checked: {call.unchecked_reason}" if call.unchecked_reason else None


def format_graph_break(graph_break: GraphBreak) -> list[str]:
    return ["", f"Graph break: {graph_break.reason}", f"  {format_source_line(graph_break.line)}"]


def format_rows(rows: dict[str, list[str]]) -> list[str]:
    return [f"     {'' if i else label:10} {value}" for label, values in rows.items() for i, value in enumerate(values)]


def format_graphs(graphs: list[Graph], chip: Chip, include_source: bool) -> list[str]:
    lines, printed_sources = [], set()
    for graph_number, graph in enumerate(graphs, 1):
        lines += ["", format_heading(graph_number, graph)]
        for call_number, call in enumerate(graph.calls, 1):
            lines += ["", f"  {call_number}. {call.name} ({KIND_LABELS[call.kind]})"]
            lines += format_rows(format_details(call, chip))
            if include_source and call.source and call.source not in printed_sources:
                printed_sources.add(call.source)
                lines += ["", textwrap.indent(call.source.strip(), "     | ", lambda _: True)]
    return lines
