"""Formats a run's metrics as a table, as JSON and as a plot."""

import json
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .measure import Metrics


@dataclass(frozen=True)
class Platform:
    """The metrics that one kind of machine can measure."""

    method: str
    peer: str
    metrics: tuple[str, ...]  # a column for each contestant
    compared_metrics: tuple[str, ...]  # also as a ratio to ours
    simulation_metrics: tuple[str, ...] = ()  # a column for ours only
    summarized_ratio: str | None = None  # the metric of ours whose geometric mean is reported


PLATFORMS = {
    "cuda": Platform(
        "Device time is the profiler's sum of a warm step's kernels; wall time includes the host. Nonlibrary time "
        "excludes the library's matmuls, convolutions and attention.",
        "stock Inductor",
        ("device_ms", "nonlibrary_ms", "wall_ms", "calls", "peak_mb"),
        ("device_ms", "wall_ms", "peak_mb"),
    ),
    "ascend": Platform(
        "Device time is between two events around a warm step, from a cold L2; wall time is of consecutive steps. "
        "Estimated ms is the simulator's device time, with library calls at their floor.",
        "the vendor's backend",
        ("device_ms", "wall_ms", "peak_mb", "compile_s"),
        ("device_ms", "wall_ms", "compile_s"),
        ("estimated_ms", "device/estimated"),
        "device/estimated",
    ),
    "standin": Platform(
        "The stand-in computes nothing, so there are no values and no device times. Calls are kernels + library "
        "operators. Host time is above that of a function that launches nothing, the best of five interleaved runs.",
        "the vendor's backend",
        ("calls", "peak_mb", "compile_s", "host_us"),
        ("compile_s", "host_us"),
    ),
    "emulator": Platform(
        "The emulator has no times. Calls are kernels + library operators. Bytes are those that kernels load and "
        "store: the emulator's count, or the planner's where a workload is not run. Cores used is the fraction of "
        "cores that the kernel with the most traffic occupies.",
        "",
        ("calls", "scalar_loops", "cores_used", "moved_mb", "needed_mb", "moved/needed"),
        (),
    ),
    "simulator": Platform(
        "These are simulator estimates, not device times. Calls are simulated kernels + other calls, which are charged "
        "at their floor. The floor is the time to move the inputs and results, or that of the matmuls if it is longer.",
        "the vendor's backend, with the best of about 12 candidates for each kernel",
        ("calls", "floor_us", "estimated_us", "optimistic_us", "pessimistic_us", "estimated/floor"),
        ("estimated_us",),
        summarized_ratio="estimated/floor",
    ),
}


@dataclass(frozen=True)
class Row:
    name: str
    family: str
    flops: float
    metrics: dict[str, Metrics]  # by contestant

    def get_value(self, contestant: str, metric: str) -> Any:
        metrics = self.metrics.get(contestant, {})
        if "error" in metrics:
            return None
        if metric == "calls" and "kernels" in metrics:
            return f"{metrics['kernels']}+{metrics['library_calls']}"
        if metric in ("moved_mb", "needed_mb", "moved/needed"):
            moved, needed = metrics["moved_bytes"] / 2**20, metrics["must_move_bytes"] / 2**20
            # The traffic of a library operator is unknown.
            ratio = moved / needed if moved and needed and not metrics["library_calls"] else None
            return {"moved_mb": moved or None, "needed_mb": needed, "moved/needed": ratio}[metric]
        if metric == "estimated/floor":
            return _divide(metrics.get("estimated_us"), metrics.get("floor_us"))
        if metric == "estimated_ms":
            return _divide(metrics.get("simulation", {}).get("estimated_us"), 1e3)
        if metric == "device/estimated":
            return _divide(metrics.get("device_ms"), self.get_value(contestant, "estimated_ms"))
        return metrics.get(metric)

    def get_problem(self, contestant: str) -> str | None:
        metrics = self.metrics.get(contestant, {})
        values = metrics.get("values", "right")
        return metrics.get("error") or (None if values in ("right", "not run") else f"wrong values: {values}")

    def get_ratio(self, contestant: str, metric: str) -> float | None:
        """Return the contestant's value divided by ours, or None if either is missing or our result is wrong."""
        baseline_value, our_value = self.get_value(contestant, metric), self.get_value("ours", metric)
        is_comparable = not self.get_problem("ours") and min(baseline_value or 0, our_value or 0) > 0
        return baseline_value / our_value if is_comparable else None


def _divide(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator and denominator else None


def _format_value(get_value: Any) -> str:
    if isinstance(get_value, float):
        return f"{get_value:.0f}" if abs(get_value) >= 100 else f"{get_value:.3g}"
    return "-" if get_value is None else str(get_value)


@dataclass
class Results:
    platform: str
    machine: dict[str, str]
    command: str
    contestants: list[str]
    rows: list[Row] = field(default_factory=list)

    @property
    def baselines(self) -> list[str]:
        return [name for name in self.contestants if name != "ours"] if "ours" in self.contestants else []

    @property
    def ours_failed(self) -> bool:
        return any(row.get_problem(name) for row in self.rows for name in self.contestants if name.startswith("ours"))

    def _build_columns(self) -> list[tuple[str, str, Callable[[Row], str]]]:
        def create_value_formatter(contestant: str, metric: str) -> Callable[[Row], str]:
            def format_cell(row: Row) -> str:
                failed = "error" in row.metrics.get(contestant, {})
                return "error" if failed else _format_value(row.get_value(contestant, metric))

            return format_cell

        def create_ratio_formatter(contestant: str, metric: str) -> Callable[[Row], str]:
            return lambda row: f"{ratio:.2f}x" if (ratio := row.get_ratio(contestant, metric)) else "-"

        def format_check_status(row: Row) -> str:
            status = row.metrics.get("ours", {}).get("values", "-")
            return status if status in ("right", "not run", "-") else "WRONG"

        platform, columns = PLATFORMS[self.platform], []
        for metric in platform.metrics:
            contestants = [name for name in self.contestants if name != "eager" or metric != "compile_s"]
            contestants = contestants[-1:] if metric == "floor_us" else contestants  # it depends only on the workload
            peers = [name for name in self.baselines if name.startswith("peer") and metric in platform.compared_metrics]
            group = [(name, create_value_formatter(name, metric)) for name in contestants]
            group += [(f"vs {name}", create_ratio_formatter(name, metric)) for name in peers]
            columns += [("" if i else metric.replace("_", " "), *column) for i, column in enumerate(group)]
        for metric in platform.simulation_metrics if "ours" in self.contestants else ():
            columns.append((metric.replace("_", " "), "ours", create_value_formatter("ours", metric)))
        has_values = self.platform not in ("standin", "simulator")
        return columns + ([("values", "ours", format_check_status)] if has_values else [])

    def _format_cells(self, first: str, cells: list[str], name_width: int) -> str:
        widths = [max(len(group), len(title), 7) for group, title, _ in self._build_columns()]
        separators = [" | " if group else " " for group, _, _ in self._build_columns()]
        return first.ljust(name_width) + "".join(
            separator + cell.rjust(n) for separator, cell, n in zip(separators, cells, widths)
        )

    def format_header(self, name_width: int) -> str:
        platform, columns = PLATFORMS[self.platform], self._build_columns()
        peer = f" The peer is {platform.peer}." * any(name.startswith("peer") for name in self.contestants)
        groups = self._format_cells("", [group.ljust(7) for group, _, _ in columns], name_width).rstrip()
        titles = self._format_cells("workload", [title for _, title, _ in columns], name_width)
        return "\n".join([", ".join(self.machine.values()) + f".{peer}", platform.method, "", groups, titles])

    def format_row(self, row: Row, name_width: int) -> str:
        return self._format_cells(row.name, [formatter(row) for *_, formatter in self._build_columns()], name_width)

    def compute_summary(self) -> list[dict[str, Any]]:
        summary = []
        for metric in PLATFORMS[self.platform].compared_metrics:
            for baseline in self.baselines:
                if rows := [row for row in self.rows if row.get_ratio(baseline, metric)]:
                    ratios = {row.name: row.get_ratio(baseline, metric) or math.nan for row in rows}
                    worst = min(ratios, key=ratios.__getitem__)
                    their_total, our_total = (
                        sum(row.get_value(name, metric) for row in rows) for name in (baseline, "ours")
                    )
                    summary.append(
                        {
                            "metric": metric,
                            "rival": baseline,
                            "workloads": len(rows),
                            "geometric_mean": statistics.geometric_mean(ratios.values()),
                            "ratio_of_totals": their_total / our_total,
                            "worst": worst,
                            "worst_ratio": ratios[worst],
                        }
                    )
        return summary

    def _summarize_simulation(self) -> list[dict[str, Any]]:
        if (metric := PLATFORMS[self.platform].summarized_ratio) is None:
            return []
        rows = [row for row in self.rows if not row.get_problem("ours")]
        if not (ratios := {row.name: ratio for row in rows if (ratio := row.get_value("ours", metric))}):
            return []
        worst, mean = max(ratios, key=ratios.__getitem__), statistics.geometric_mean(ratios.values())
        return [
            {
                "metric": metric,
                "workloads": len(ratios),
                "geometric_mean": mean,
                "worst": worst,
                "worst_ratio": ratios[worst],
            }
        ]

    def format_footer(self) -> str:
        lines = [
            "{metric}, {rival} over ours: {geometric_mean:.2f}x in geometric mean, {ratio_of_totals:.2f}x in total, "
            "over {workloads}; minimum {worst_ratio:.2f}x ({worst})".format(**entry)
            for entry in self.compute_summary()
        ]
        lines += [
            "{metric}, from the simulator's estimates: {geometric_mean:.2f}x in geometric mean, over {workloads}; "
            "maximum {worst_ratio:.2f}x ({worst})".format(**entry)
            for entry in self._summarize_simulation()
        ]
        lines += [
            f"{row.name}, no estimate: {error}"
            for row in self.rows
            if (error := row.metrics.get("ours", {}).get("simulation", {}).get("error"))
        ]
        lines += [
            f"{row.name}, {contestant}: {problem}"
            for row in self.rows
            for contestant in self.contestants
            if (problem := row.get_problem(contestant))
        ]
        return "\n".join(lines)

    def write_json(self, path: Path) -> None:
        temporary_path = path.with_name(f"{path.name}.partial")  # so that a killed run leaves valid JSON
        document = {
            "kind": self.platform,
            "machine": self.machine,
            "command": self.command,
            "contestants": self.contestants,
            "rows": [{"name": r.name, "family": r.family, "flops": r.flops, "figures": r.metrics} for r in self.rows],
            "method": PLATFORMS[self.platform].method,
            "summary": self.compute_summary() + self._summarize_simulation(),
        }
        temporary_path.write_text(json.dumps(document, indent=1))
        temporary_path.replace(path)

    def write_plot(self, path: Path) -> None:
        from matplotlib import ticker
        from matplotlib.figure import Figure

        compared = PLATFORMS[self.platform].compared_metrics if self.baselines else ()
        metrics = compared or [PLATFORMS[self.platform].metrics[0 if self.platform in ("cuda", "ascend") else -1]]
        figure = Figure(figsize=(3 + 4 * len(metrics), 1.8 + 0.24 * len(self.rows)), layout="constrained")
        panels = figure.subplots(1, len(metrics), sharey=True, squeeze=False)[0]
        for metric, panel in zip(metrics, panels):
            for index, contestant in enumerate(self.baselines if compared else self.contestants):
                values = [
                    (row.get_ratio if compared else row.get_value)(contestant, metric) or math.nan for row in self.rows
                ]
                panel.plot(values, range(len(values)), "osD^v"[index], color=f"C{index}", label=contestant)
            panel.axvline(1, color="black", linewidth=1)
            panel.set_xscale("log", base=2)
            panel.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
            panel.set_xlabel(metric.replace("_", " ") + " over ours: right of 1, ours is better" * bool(compared))
            panel.grid(alpha=0.3)
        panels[0].set_yticks(range(len(self.rows)), [row.name for row in self.rows], parse_math=False)
        panels[0].set_ylim(len(self.rows) - 0.5, -0.5)
        figure.legend(
            *panels[-1 if self.platform == "standin" else 0].get_legend_handles_labels(),
            loc="outside lower center",
            ncols=5,
        )
        peer = f"; the peer is {PLATFORMS[self.platform].peer}" * bool(compared)
        figure.suptitle(f"{self.machine['device']}{peer}", parse_math=False)
        figure.savefig(path, dpi=110)
