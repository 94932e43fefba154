"""The simulator's estimates for the device calls of one run, as plain data."""

from dataclasses import asdict, dataclass, field
from typing import Any

from ..simulator.records import Estimate

_TIME_FIELDS = ("estimated_us", "optimistic_us", "pessimistic_us", "floor_us")
DISCLAIMER = "All times are estimates from a simulator, not device times."


@dataclass(frozen=True)
class EstimatedCall:
    estimate: Estimate
    source_lines: dict[int, str] = field(default_factory=dict)  # the text of each line that `estimate` refers to


@dataclass
class Simulation:
    calls: list[EstimatedCall] = field(default_factory=list)  # in execution order
    errors: dict[str, str] = field(default_factory=dict)  # by kernel name; these kernels are not in `calls`
    unavailable_reason: str = ""  # why nothing was estimated

    @property
    def total(self) -> Estimate:
        """Return the sum of the calls' times."""
        times: dict[str, Any] = {name: sum(getattr(x.estimate, name) for x in self.calls) for name in _TIME_FIELDS}
        return Estimate("total", False, **times)

    def count_calls(self) -> list[tuple[EstimatedCall, int]]:
        """Return each distinct call and its number of occurrences, in order of first occurrence."""
        distinct: list[EstimatedCall] = []
        for call in self.calls:
            if call not in distinct:
                distinct.append(call)
        return [(call, self.calls.count(call)) for call in distinct]

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON form. It omits the timelines, which the trace has."""
        calls = [{**asdict(call.estimate), "source_lines": call.source_lines} for call in self.calls]
        for call in calls:
            del call["timeline"]
        total = self.total
        return {
            "note": DISCLAIMER,
            "unavailable_reason": self.unavailable_reason,
            "total": {name: getattr(total, name) for name in _TIME_FIELDS} if calls else None,
            "calls": calls,
            "errors": self.errors,
        }
