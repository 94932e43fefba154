"""Renders an explanation as one HTML page, without scripts or external resources."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from . import estimate_text, text, timeline
from .records import DeviceCall, Graph

BOX_WIDTH, BOX_HEIGHT, GAP = 224, 58, 30
MAX_LABEL_LENGTH = 28


@dataclass(frozen=True)
class Box:
    call: DeviceCall
    x: int
    y: int

    @property
    def label(self) -> str:
        operators = (self.call.is_generated and self.call.operators) or [self.call.name]
        names = " ".join(operator.partition(".")[2].removesuffix(".default") for operator in operators)
        return names if len(names) <= MAX_LABEL_LENGTH else names[: MAX_LABEL_LENGTH - 1] + "…"


@dataclass(frozen=True)
class Diagram:
    """The calls in rows, each below those whose results it reads."""

    boxes: list[Box]
    edges: list[str]  # SVG paths
    width: int
    height: int


def build_diagram(graph: Graph) -> Diagram:
    producers = graph.find_producers()
    rows: list[int] = []
    for sources in producers:
        rows.append(max((rows[source] + 1 for source in sources), default=0))
    row_lengths = Counter[int]()
    boxes = []
    for call, row in zip(graph.calls, rows):
        boxes.append(Box(call, 2 * GAP + row_lengths[row] * (BOX_WIDTH + GAP), row * (BOX_HEIGHT + GAP) + 2))
        row_lengths[row] += 1
    edges = [
        _build_edge_path(boxes[source], box) for box, sources in zip(boxes, producers) for source in sorted(sources)
    ]
    width, height = max(box.x for box in boxes) + BOX_WIDTH + 2, max(box.y for box in boxes) + BOX_HEIGHT + 2
    return Diagram(boxes, edges, width, height)


def _build_edge_path(start: Box, end: Box) -> str:
    if end.y - start.y > BOX_HEIGHT + GAP:  # the edge bypasses the rows in between
        top, bottom = start.y + BOX_HEIGHT // 2, end.y + BOX_HEIGHT // 2
        if start.x > end.x:
            middle = start.x + BOX_WIDTH // 2
            return f"M{middle},{start.y + BOX_HEIGHT} Q{middle},{bottom} {end.x + BOX_WIDTH},{bottom}"
        side = min(start.x, end.x) - min(GAP + (bottom - top) // 16, 2 * GAP)
        return f"M{start.x},{top} C{side},{top} {side},{bottom} {end.x},{bottom}"
    left, right, top = start.x + BOX_WIDTH // 2, end.x + BOX_WIDTH // 2, start.y + BOX_HEIGHT
    return f"M{left},{top} C{left},{top + GAP // 2} {right},{top} {right},{end.y}"


def render_page(**variables: Any) -> str:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.globals.update(text=text, estimate_text=estimate_text, timeline=timeline, build_diagram=build_diagram)
    return environment.get_template("page.html").render(variables, box_width=BOX_WIDTH, box_height=BOX_HEIGHT)
