"""A launch of a Triton kernel, with the type of each argument."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton.language as tl
from triton.runtime.jit import mangle_type


@dataclass(frozen=True)
class KernelCall:
    jit_function: Any
    name: str
    grid: Sequence[int]
    types: tuple[str, ...]  # of each parameter
    constants: tuple[tuple[str, type, Any], ...]  # as a cache key, with each one's type because 1 == 1.0 == True
    arguments: list[tuple[str, str, Any]]  # the name, type and value of the other parameters
    options: dict[str, Any]  # for the compiler

    @property
    def has_float_tensor(self) -> bool:
        return any(kind.startswith("*") and value.is_floating_point() for _, kind, value in self.arguments)


def _get_argument_type(parameter: Any, value: Any) -> str:
    if parameter.is_constexpr or value is None or isinstance(value, tl.constexpr):
        return "constexpr"
    if isinstance(value, (torch.Tensor, bool, int, float)):
        return parameter.annotation_type or mangle_type(value)
    raise TypeError(f"the emulator cannot pass a {type(value).__name__} as {parameter.name}")


def bind_call(
    jit_function: Any,
    grid: Sequence[int],
    args: Sequence[Any],
    name: str,
    signature: dict[str, str],
    options: dict[str, Any],
) -> KernelCall:
    parameters = jit_function.params
    if len(args) != len(parameters):
        raise TypeError(f"kernel {name} takes {len(parameters)} arguments, but got {len(args)}")
    if not 1 <= len(grid) <= 3:
        raise ValueError(f"the grid of kernel {name} must have 1 to 3 axes, but is {grid}")
    types = tuple(signature.get(p.name) or _get_argument_type(p, value) for p, value in zip(parameters, args))
    typed_args = list(zip(jit_function.arg_names, types, args))
    for key, kind, value in typed_args:
        if kind.startswith("*") and value.device.type != "npu":
            raise ValueError(f"argument {key} of kernel {name} is on {value.device}, not on the npu")
    constants = tuple((key, type(value), value) for key, kind, value in typed_args if kind == "constexpr")
    return KernelCall(
        jit_function, name, grid, types, constants, [x for x in typed_args if x[1] != "constexpr"], options
    )
