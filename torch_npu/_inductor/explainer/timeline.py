"""Lays out the instructions of estimated calls by pipe: for the HTML page's SVG, and as a Chrome trace."""

import json
from typing import Any

from ..simulator.records import Estimate, TimelineEvent
from .estimate_text import format_line
from .estimates import DISCLAIMER, Simulation

_CALL_TRACK = "device calls"


def group_by_track(estimate: Estimate) -> dict[str, list[TimelineEvent]]:
    """Return the events of each pipe of each core."""
    tracks: dict[str, list[TimelineEvent]] = {}
    for event in sorted(estimate.timeline, key=lambda event: (event.core, event.pipe)):
        tracks.setdefault(f"{event.core} {event.pipe}", []).append(event)
    return tracks


def compute_end_us(estimate: Estimate) -> float:
    return max((event.start_us + event.duration_us for event in estimate.timeline), default=0)


def render_trace(simulation: Simulation, title: str) -> str:
    """Return Chrome trace JSON with the calls back to back. A kernel's instructions start with the kernel."""
    events: list[dict[str, Any]] = []
    track_ids: dict[str, int] = {}
    time_ns = 0  # Perfetto truncates times to nanoseconds, after which adjacent slices must not overlap

    def add_interval(track: str, name: str, start_us: float, duration_us: float, **args: Any) -> int:
        start_ns, end_ns = (time_ns + round(1000 * time_us) for time_us in (start_us, start_us + duration_us))
        times = {"ts": start_ns / 1000, "dur": (end_ns - start_ns) / 1000}
        track_id = track_ids.setdefault(track, len(track_ids) + 1)
        events.append({"ph": "X", "tid": track_id, "name": name, **times, "args": args})
        return end_ns

    for call in simulation.calls:
        estimate = call.estimate
        details = {key: getattr(estimate, key) for key in ("optimistic_us", "pessimistic_us", "floor_us")}
        end_ns = add_interval(_CALL_TRACK, estimate.name, 0, estimate.estimated_us, **details)
        for track, track_events in group_by_track(estimate).items():
            for event in track_events:
                add_interval(track, event.name, event.start_us, event.duration_us, source=format_line(call, event.line))
        time_ns = end_ns
    metadata: list[dict[str, Any]] = [
        {"ph": "M", "name": "process_name", "args": {"name": f"{title}. {DISCLAIMER}"}},
        *({"ph": "M", "name": "thread_name", "tid": tid, "args": {"name": name}} for name, tid in track_ids.items()),
    ]
    return json.dumps({"displayTimeUnit": "ns", "traceEvents": [{"pid": 1, **x} for x in (*metadata, *events)]})
