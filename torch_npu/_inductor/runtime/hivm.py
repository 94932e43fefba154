"""Parses the Ascend compiler's final IR (HIVM) for memory usage and for operations that are not vectorized."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

_MEMREF = re.compile(
    r"memref<((?:[\d?]+x)*)[a-zA-Z]+(\d*)\w*(?:, strided<\[([^\]]*)\][^>]*>)?, #hivm\.address_space<(\w+)>>"
)
_LOOP = re.compile(r"scf\.for %\w+ = (%\w+) to (%\w+) step (%\w+)")
_SCALAR_ACCESS = re.compile(r"\bmemref\.(load|store)\b")
_COPY = re.compile(r"hivm\.hir\.(load|store|nd2nz)\b")
_SIMT = re.compile(r"hivm\.hir\.(indirect_|stride_|gather_load|scatter_store)|simt|__builtin_indirect")
_COMPUTE = re.compile(r"hivm\.hir\.(v(?!brc)|mmad|fixpipe)|hivm\.vector_function")


@dataclass(frozen=True)
class SlowPath:
    """An instruction that executes once per element or per row, instead of once per tile."""

    # "scalar_ub", "scalar_gm": scalar loads or stores in a loop. "dma_loop": one small copy per iteration.
    # "strided_dma": a copy whose innermost stride is not known to be 1. "simt": a per-thread access on 950.
    kind: str
    count: int  # executions per tile; a lower bound if `is_dynamic`
    is_dynamic: bool
    line: str


@dataclass
class _Loop:
    indent: int
    trip_count: int | None
    parent: _Loop | None
    is_tile_loop: bool
    copies_rows: bool = False


def parse_memory_usage(hivm: str) -> dict[str, int]:
    """Return the end offset of the highest allocation in each on-chip memory: "ub", "cbuf" (L1) and "cc" (L0C)."""
    usage: dict[str, int] = {}
    for address, rest in re.findall(r"hivm\.hir\.pointer_cast\((%\w+)\)(.*)", hivm):
        memref, offset = _MEMREF.search(rest), _parse_constant(address)
        if memref and offset is not None:
            shape, bits, _, space = memref.groups()
            end = offset + (_count_elements(shape) or 0) * int(bits or 64) // 8
            usage[space] = max(usage.get(space, 0), end)
    return usage


def parse_workspace_bytes(hivm: str) -> int:
    size = re.search(r"infer_workspace_shape_function\(.*\n.*constant (\d+)", hivm)
    return int(size[1]) if size else 0


def find_slow_paths(hivm: str) -> list[SlowPath]:
    """Return the slow paths in `hivm`. This is a heuristic, and does not inspect library calls.

    A loop that computes on whole tiles, itself or in an inner loop, is a tile loop (over programs, rows or
    blocks), not an element loop. Nor is a loop that reads an index and copies a whole row: that is a "dma_loop".
    """
    loop: _Loop | None = None
    candidates: list[tuple[str, _Loop | None, str]] = []
    for line in hivm.splitlines():
        text = line.strip()
        indent = len(line) - len(line.lstrip())
        while loop and indent <= loop.indent:
            loop = loop.parent
        memrefs = _MEMREF.findall(text)
        if bounds := _LOOP.search(text):
            start, stop, step = map(_parse_constant, bounds.groups())
            trip_count = None if start is None or stop is None or step is None else len(range(start, stop, step))
            loop = _Loop(indent, trip_count, loop, is_tile_loop=loop is None and start is None)
        elif _SCALAR_ACCESS.search(text) and memrefs:
            candidates.append((f"scalar_{memrefs[0][3]}", loop, text))
        elif _COPY.search(text):
            candidates.append(("dma_loop", loop, text))
            if loop and all(_count_elements(shape) != 1 for shape, *_ in memrefs):
                loop.copies_rows = True
            if any(space == "gm" and _is_strided(shape, strides) for shape, _, strides, space in memrefs):
                candidates.append(("strided_dma", None, text))
        elif _SIMT.search(text):
            if not text.startswith(("func.func", "module")):
                candidates.append(("simt", None, text))
        elif _COMPUTE.search(text) and any(_count_elements(shape) != 1 for shape, *_ in memrefs):
            enclosing = loop
            while enclosing:
                enclosing.is_tile_loop, enclosing = True, enclosing.parent

    slow_paths = []
    for kind, loop, text in candidates:
        if kind.startswith("scalar") and loop and loop.copies_rows:
            continue
        counts = []
        while loop and not loop.is_tile_loop:
            counts.append(loop.trip_count)
            loop = loop.parent
        if counts or kind in ("strided_dma", "simt"):
            slow_paths.append(SlowPath(kind, math.prod(count or 1 for count in counts), None in counts, text))
    return slow_paths


def _parse_constant(name: str) -> int | None:
    match = re.fullmatch(r"%c(-?\d+)(?:_i\d+)?(?:_\d+)?", name)
    return int(match[1]) if match else None


def _count_elements(shape: str) -> int | None:
    return None if "?" in shape else math.prod(int(size) for size in shape.split("x") if size)


def _is_strided(shape: str, strides: str) -> bool:
    """Return whether the innermost axis of size greater than 1 has a stride other than 1."""
    axis_strides = [stride for size, stride in zip(shape.split("x"), strides.split(", "), strict=False) if size != "1"]
    return bool(strides) and bool(axis_strides) and axis_strides[-1] != "1"
