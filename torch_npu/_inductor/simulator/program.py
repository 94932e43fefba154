"""Compiles a Triton kernel for the simulator, and binds the arguments of a launch."""

import dataclasses
import functools
import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..errors import SimulationError
from ..runtime import cache, offline_compiler
from ..target.chips import ASCEND_CHIPS, AscendChip
from . import host, libraries
from .core import CoreIndex
from .memory import LOCKS, GlobalMemory, Region

FLAG_ADDRESS = 1 << 20  # of the unit that forwards cross-core flags; it is in no tensor
_LOCK_BYTES = 1 << 16
_SCALAR_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32, "fp64": torch.float64}

execution_lock = threading.RLock()  # a `HostKernel` has one current frame


@dataclass(frozen=True)
class Program:
    """A compiled kernel."""

    chip: AscendChip
    kernels: list[host.HostKernel]  # one, or the cube's and the vector cores' of a mixed kernel
    workspace_bytes: int  # per block
    loops_over_programs: bool
    has_lock: bool

    @property
    def core_count(self) -> int:
        """Return the number of blocks that run at a time."""
        return self.chip.cube_cores if self.kernels[0].module.is_cube else self.chip.vector_cores


def check_chip(name: str) -> None:
    if name not in ASCEND_CHIPS or ASCEND_CHIPS[name].generation != "910B":
        raise SimulationError(f"there is no simulation or estimate for {name}: the simulator models only 910B and A3")


def _create_host_modules(ast: Any, options: dict[str, Any], chip: AscendChip) -> dict[str, Any]:
    output = offline_compiler.compile_ast(ast, options, chip, line_info=True)
    if not output.result.ok:
        raise SimulationError(f"the compiler for {chip.name} rejected kernel {ast.name}: {output.result.error}")
    return {
        "modules": [dataclasses.asdict(host.create_host_module(module)) for module in output.modules.values()],
        "workspace_bytes": output.result.workspace_bytes,
        "loops_over_programs": output.loops_over_programs,
        "has_lock": any("sync_block_lock" in module.text for module in output.modules.values()),
    }


@functools.lru_cache(maxsize=64)
def compile_program(
    jit_function: Any,
    types: tuple[str, ...],
    constants: tuple[tuple[str, type, Any], ...],
    options: tuple[tuple[str, Any], ...],
    chip: AscendChip,
) -> Program:
    """`types` has the Triton type of each parameter, and `constants` the name, type and value of each constexpr."""
    from triton.compiler import ASTSource

    ast = ASTSource(jit_function, dict(zip(jit_function.arg_names, types)), {name: x for name, _, x in constants})
    return compile_source(ast, dict(options), chip)


def compile_source(ast: Any, options: dict[str, Any], chip: AscendChip) -> Program:
    """Compile Triton's `ASTSource`. The host modules are cached on disk."""
    versions = offline_compiler.compute_toolchain_digest(), *map(cache.hash_file, (host.__file__, libraries.__file__))
    key = cache.compute_digest(versions, ast.hash(), tuple(options.items()), chip)
    path = cache.get_cache_path("simulator", f"{key}.json")
    if (fields := cache.read_json(path)) is None:
        cache.write_json(path, fields := _create_host_modules(ast, options, chip))
    return Program(chip, [host.HostKernel(host.HostModule(**x)) for x in fields.pop("modules")], **fields)


def _encode_scalar(triton_type: str, value: Any) -> int:
    if triton_type in _SCALAR_DTYPES:
        scalar = torch.tensor([value], dtype=_SCALAR_DTYPES[triton_type], device="cpu")
        return int.from_bytes(bytes(scalar.view(torch.uint8).tolist()), "little")
    return int(value) % 2**64


class BoundLaunch:
    """A program with its arguments: the name, Triton type and value of each parameter that is not a constexpr."""

    def __init__(self, program: Program, grid: Sequence[int], arguments: Sequence[tuple[str, str, Any]]) -> None:
        self.program, self.memory = program, GlobalMemory()
        self.block_count = math.prod(grid)
        if program.loops_over_programs:
            self.block_count = min(self.block_count, program.core_count)
        workspace = np.full(program.workspace_bytes * self.block_count, 0xFF, np.uint8)
        self.words = [
            FLAG_ADDRESS,
            self.memory.add_region(Region(LOCKS, np.zeros(_LOCK_BYTES, np.uint8), is_scratch=True)),
            self.memory.add_region(Region("the workspace", workspace, is_scratch=True)),
            *(
                self.memory.add_tensor(name, value) if kind.startswith("*") else _encode_scalar(kind, value)
                for name, kind, value in arguments
            ),
            *(*grid, 1, 1)[:3],
        ]

    @property
    def wave_count(self) -> int:
        return math.ceil(self.block_count / self.program.core_count)

    def list_cores(self, block: int) -> list[tuple[host.HostKernel, CoreIndex]]:
        """Return the cores of `block`, each with its code."""
        subblock_count = len(self.program.kernels)
        return [
            (kernel, CoreIndex(block, self.block_count, subblock, subblock_count, kernel.module.is_cube))
            for kernel in self.program.kernels
            for subblock in range(1 if kernel.module.is_cube else subblock_count)
        ]
