"""The results of `torch.npu.emulator.record()`."""

from dataclasses import dataclass, field


@dataclass
class Launch:
    name: str
    programs: int
    loaded_bytes: int = 0
    stored_bytes: int = 0  # an atomic update counts as a store


@dataclass(eq=False)
class Record:
    launches: list[Launch] = field(default_factory=list)
    library_calls: list[str] = field(default_factory=list)  # such as "aten.mm.default"; no views or allocations
