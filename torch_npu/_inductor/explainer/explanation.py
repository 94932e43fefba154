"""The result of `explain`, and its output formats."""

import json
from collections import Counter
from dataclasses import asdict, dataclass, field, replace

from ..errors import NpuInductorError
from ..target.chips import Chip
from . import estimate_text
from .estimates import Simulation
from .page import render_page
from .records import DeviceCall, Graph, GraphBreak
from .text import format_graph_break, format_graphs, format_problem, format_totals
from .timeline import render_trace


@dataclass(repr=False)
class Explanation:
    subject: str
    chip: Chip
    graphs: list[Graph] = field(default_factory=list)
    graph_breaks: list[GraphBreak] = field(default_factory=list)
    simulation: Simulation | None = None  # if `simulate` was requested

    @property
    def calls(self) -> list[DeviceCall]:
        return [call for graph in self.graphs for call in graph.calls]

    @property
    def kernels(self) -> list[DeviceCall]:
        return [call for call in self.calls if call.is_generated]

    @property
    def fallbacks(self) -> list[DeviceCall]:
        return [call for call in self.calls if call.kind == "eager"]

    @property
    def totals(self) -> dict[str, int]:
        kind_counts = Counter(call.kind for call in self.calls)
        return {
            "kernels": len(self.kernels),
            "library_calls": kind_counts["library"],
            "fallbacks": kind_counts["eager"],
            "scalar_loops": sum(call.has_scalar_loop for call in self.calls),
            "graph_breaks": len(self.graph_breaks),
            "kernel_bytes": sum(call.metadata.get("bytes", 0) for call in self.kernels),
        }

    @property
    def summary(self) -> str:
        counts = format_totals(self.totals)
        return f"{counts}\n{estimate_text.format_summary(self.simulation)}" if self.simulation else counts

    def problems(self) -> list[str]:
        """Return a message for each fallback, scalar loop, slow pattern and unchecked kernel, for `--strict`."""
        problems = [problem for call in self.calls if (problem := format_problem(call))]
        if self.simulation:
            known_scalar_loops = {call.name for call in self.calls if call.has_scalar_loop}
            problems += estimate_text.format_problems(self.simulation, known_scalar_loops)
        return problems

    def text(self, source: bool = True) -> str:
        lines = [f"{self.subject} on {self.chip.name}: {self.summary}"]
        for graph_break in self.graph_breaks:
            lines += format_graph_break(graph_break)
        lines += format_graphs(self.graphs, self.chip, include_source=source)
        if self.simulation:
            lines += estimate_text.format_calls(self.simulation)
        return "\n".join(line.rstrip() for line in lines)

    def json(self) -> str:
        fields = {**asdict(replace(self, simulation=None)), "totals": self.totals}
        del fields["simulation"]
        return json.dumps(fields | ({"simulation": self.simulation.to_dict()} if self.simulation else {}), indent=2)

    def trace(self) -> str:
        """Return the estimated calls and their instructions as Chrome trace JSON, which Perfetto opens."""
        if not self.simulation:
            raise NpuInductorError("a trace requires estimates: pass simulate=True to explain")
        if self.simulation.unavailable_reason:
            raise NpuInductorError(self.simulation.unavailable_reason)
        return render_trace(self.simulation, f"{self.subject} on {self.chip.name}")

    def html(self) -> str:
        return render_page(**vars(self), summary=self.summary, problems=self.problems())

    def __repr__(self) -> str:
        return self.text()
