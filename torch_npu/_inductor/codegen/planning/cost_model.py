"""Estimates of time from bytes and operation counts. They rank choices, and are never reported as times."""

import abc
from collections.abc import Iterable

import sympy
import torch

from ...target.chips import Chip
from ..ir import sizes
from ..ir.analysis import get_access_bytes
from ..ir.nodes import Address, Buffer, Dot, Kernel, Load, Store, Value

LAUNCH_SECONDS = 3e-6


class CostModel(abc.ABC):
    # The fraction of the shorter of two concurrent kinds of work that the longer one does not hide.
    unhidden_fraction: float

    def __init__(self, chip: Chip) -> None:
        self.chip = chip

    @abc.abstractmethod
    def _get_float32_dot_flops(self) -> float: ...

    def get_dot_flops(self, dtype: torch.dtype) -> float:
        """Return the operations per second of a matmul whose operands have `dtype`."""
        return self._get_float32_dot_flops() if dtype == torch.float32 else self.chip.cube_flops * 2 / dtype.itemsize

    def estimate_dot_seconds(self, dots: Iterable[Dot]) -> float:
        return sum(2 * sizes.count_elements(dot.axes | dot.over) / self.get_dot_flops(dot.lhs.dtype) for dot in dots)

    def estimate_value_seconds(self, value: Value) -> float:
        """Return the vector time that computes `value` once."""
        store = Store(Buffer("value", value.dtype), Address(sympy.S.Zero), value, value.axes)
        return self.estimate_vector_seconds(Kernel((store,)))

    @abc.abstractmethod
    def estimate_vector_seconds(self, kernel: Kernel) -> float: ...

    def estimate_memory_seconds(self, accesses: Iterable[Load | Store]) -> float:
        return sum(map(get_access_bytes, accesses)) / self.chip.memory_bandwidth

    def overlap(self, first_seconds: float, second_seconds: float) -> float:
        """Return the time of matrix work and other work that run concurrently."""
        return max(first_seconds, second_seconds) + self.unhidden_fraction * min(first_seconds, second_seconds)
