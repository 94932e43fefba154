"""The device calls, graphs and graph breaks of an explanation, as plain data."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from ..runtime.offline_compiler import CompileResult
from ..target.chips import Chip


@dataclass(frozen=True)
class DeviceCall:
    kind: str  # "triton", "dvm", "library" or "eager", as in `report.Call`
    name: str
    operators: tuple[str, ...]
    lines: tuple[str, ...]
    notes: tuple[str, ...]
    reason_codes: tuple[str, ...]  # the `ReasonCode` value of each note
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    metadata: dict[str, Any] = field(default_factory=dict)  # axes, reason, programs, bytes, ...
    source: str = ""
    compile_result: CompileResult | None = None  # from the Ascend compiler
    unchecked_reason: str = ""  # why a Triton kernel has no `compile_result`
    overflow_count: int = 0  # larger plans that overflowed on-chip memory

    @property
    def is_generated(self) -> bool:
        return self.kind in ("triton", "dvm")

    @property
    def has_scalar_loop(self) -> bool:
        return bool(self.compile_result and self.compile_result.scalar_loops)

    def get_core_count(self, chip: Chip) -> int:
        """Return the number of cores of `chip` that can run this call."""
        return chip.cube_cores if self.metadata.get("uses_cube") else chip.vector_cores


@dataclass(frozen=True)
class Graph:
    is_backward: bool
    backend: str
    calls: list[DeviceCall]

    def find_producers(self) -> list[set[int]]:
        """Return, for each call, the indices of the earlier calls whose results it reads."""
        writers: dict[str, set[int]] = defaultdict(set)
        producers = []
        for index, call in enumerate(self.calls):
            producers.append({writer for name in call.reads for writer in writers[name]})
            for name in call.writes:
                writers[name].add(index)
        return producers


@dataclass(frozen=True)
class GraphBreak:
    reason: str
    line: str
