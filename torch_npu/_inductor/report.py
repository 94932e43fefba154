"""A record of every device call that a compilation emits, for `explain` and for tests."""

import contextlib
import linecache
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from .reasons import Reason


@dataclass(frozen=True)
class Call:
    # "library" is an extern matmul that the planner selected; "eager" is a fallback for an operator with no lowering.
    kind: Literal["triton", "dvm", "library", "eager"]
    name: str
    operators: tuple[str, ...]
    lines: tuple[str, ...]  # of the user's source
    reasons: tuple[Reason, ...]  # why it was chosen, or why it is not fused further
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    # For a Triton kernel, the wrapper's `KernelRecord`, which is final once the graph has compiled.
    kernel: Any = None
    metadata: dict[str, Any] = field(default_factory=dict)

    @property
    def notes(self) -> tuple[str, ...]:
        return tuple(map(str, self.reasons))


def format_source_line(location: str) -> str:
    """Return `location`, which is `file:line_number`, followed by the code on that line."""
    file, _, line_number = location.rpartition(":")
    code = linecache.getline(file, int(line_number)).strip() if line_number.isdigit() else ""
    return f"{location.removeprefix(os.getcwd() + os.sep)}  {code}".rstrip()


_recordings: list[list[Call]] = []


def add_call(call: Call) -> None:
    for calls in _recordings:
        calls.append(call)


@contextlib.contextmanager
def record_calls() -> Iterator[list[Call]]:
    """Yield a list that collects the calls in execution order. A graph loaded from a cache adds none."""
    calls: list[Call] = []
    _recordings.append(calls)
    try:
        yield calls
    finally:
        _recordings.pop()
