"""The definition of an autotuner in a generated module: one function for each candidate launch sequence."""

from dataclasses import dataclass

import torch
from torch._inductor.utils import IndentedBuffer

from ...runtime import cache
from .kernel_table import KernelRecord, print_device


@dataclass(frozen=True)
class Candidate:
    lines: list[str]
    kernels: list[KernelRecord]


@dataclass(frozen=True)
class AutotunerDefinition:
    key: str
    device: torch.device
    parameters: list[str]
    mutated_positions: list[int]
    candidates: list[Candidate]

    @property
    def name(self) -> str:
        return f"autotuner_{self.key[:8]}"

    def write(self, code: IndentedBuffer) -> None:
        """Define the candidates whose kernels have all compiled."""
        function_names = []
        for index, candidate in enumerate(self.candidates):
            if all(kernel.is_compiled for kernel in candidate.kernels):
                function_names.append(f"{self.name}_{index}")
                code.writelines(["", f"def {function_names[-1]}({', '.join(self.parameters)}):"])
                code.writelines([f"    {line}" for line in candidate.lines])
        if not function_names:
            raise next(kernel for kernel in self.candidates[0].kernels if not kernel.is_compiled).create_error()
        key = cache.compute_digest(self.key, function_names)[:32]
        arguments = f"{key!r}, {print_device(self.device)}, [{', '.join(function_names)}], {self.mutated_positions}"
        code.writelines(["", f"{self.name} = Autotuner({arguments})"])
