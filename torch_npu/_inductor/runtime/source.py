"""The record that an emitter passes to the runtime."""

from dataclasses import dataclass, field
from typing import Any

KERNEL_NAME = "KERNEL_NAME"


@dataclass(frozen=True)
class TritonSource:
    """The source and launch configuration of a kernel. The candidates for one kernel all have the same `signature`."""

    # A complete module. It defines the `@triton.jit` function KERNEL_NAME, which the wrapper renames.
    code: str
    signature: dict[str, str]  # parameter name to Triton type: "*bf16", "i32", "fp32"
    grid: str  # the number of programs, as a Python expression of the scalar parameters
    multiples_of_16: tuple[str, ...] = ()  # aligned pointers, and integers divisible by 16
    mutated: tuple[str, ...] = ()  # pointers that are both read and written, so that a second run differs
    options: dict[str, Any] = field(default_factory=dict)  # for triton.compile
    metadata: dict[str, Any] = field(default_factory=dict)  # for `explain`; plain JSON data
