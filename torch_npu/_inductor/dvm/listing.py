"""A DVM kernel as a list of instructions, and its Python source."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import torch

DYNAMIC = -1  # a size that is known only at launch
LOADS, STORES, REDUCTIONS = ("load", "view_load"), ("store", "view_store"), ("sum", "max", "min")

# "spec" may use a reduction's result; "mix" is a matmul with its epilogue.
KernelKind = Literal["vector", "spec", "mix"]
# A function of a DVM kernel and a namespace of dtypes, which adds the instructions to the kernel.
type Builder = Callable[[Any, Any], None]


@dataclass(frozen=True, eq=False)
class Instruction:
    """One call of a DVM kernel's method. It also represents the call's result."""

    name: str
    args: tuple[Any, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype
    stage: int

    @property
    def is_scalar(self) -> bool:
        """Whether this is a scalar parameter, which the host passes at each launch."""
        return self.name == "scalar"

    @cached_property
    def tensors(self) -> tuple[Instruction, ...]:
        return tuple(arg for arg in self.args if isinstance(arg, Instruction) and not arg.is_scalar)


@dataclass
class Listing:
    kind: KernelKind
    dynamic: bool
    instructions: list[Instruction] = field(default_factory=list)

    def find_all(self, *names: str) -> list[Instruction]:
        return [instruction for instruction in self.instructions if instruction.name in names]

    @property
    def parameters(self) -> list[Instruction]:
        """The instructions that take a launch argument, in argument order."""
        return [*self.find_all(*LOADS, "scalar"), *self.find_all(*STORES)]

    def print_builder(self, name: str) -> str:
        """Return the source of a `Builder` called `name`."""
        return f"def {name}(k, types):\n{self.print_body()}"

    def print_body(self) -> str:
        counters: dict[str, itertools.count[int]] = defaultdict(itertools.count)
        variables: dict[Instruction, str] = {}
        lines: list[str] = []
        stage = 0
        for instruction in self.instructions:
            lines += ["    k.spec_next()"] * (instruction.stage - stage)
            stage = instruction.stage
            call = f"k.{instruction.name}({', '.join(_print_argument(arg, variables) for arg in instruction.args)})"
            if instruction.name not in STORES:
                prefix = "in" if instruction.name in LOADS else "n" if instruction.is_scalar else "v"
                variables[instruction] = f"{prefix}{next(counters[prefix])}"
                call = f"{variables[instruction]} = {call}"
            lines.append(f"    {call}")
        return "\n".join(lines) + "\n"


def _print_argument(arg: Any, variables: dict[Instruction, str]) -> str:
    if isinstance(arg, Instruction):
        return variables[arg]
    if isinstance(arg, list | tuple):
        return f"[{', '.join(_print_argument(item, variables) for item in arg)}]"
    if isinstance(arg, torch.dtype):
        return str(arg).replace("torch.", "types.")
    return f'float("{arg}")' if isinstance(arg, float) and not math.isfinite(arg) else repr(arg)
