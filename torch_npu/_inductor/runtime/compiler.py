"""Compiles a kernel for the device that will run it, through `triton.compile` and Triton's cache."""

import contextlib
import functools
import json
import os
import threading
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch._inductor.runtime.cache_dir_utils import triton_cache_dir

from .. import config, target
from . import cache, offline_compiler, toolchain
from .offline_compiler import CompileResult
from .source import KERNEL_NAME, TritonSource

_loaded_binaries: dict[tuple[str, torch.device], Any] = {}
_load_lock = threading.Lock()
_parse_lock = threading.Lock()


def get_source_key(source: TritonSource) -> str:
    """Return a hash of the fields of `source` that affect the binary or its launch."""
    return cache.compute_digest(source.code, source.signature, source.grid, source.multiples_of_16, source.options)


def load_jit_function(name: str, source: TritonSource) -> Any:
    return cache.load_function(source.code.replace(KERNEL_NAME, name), name)


def runs_on_hardware(device: torch.device) -> bool:
    return target.get_chip_override() is None and (device.type == "cuda" or not target.is_emulated())


def try_compile(name: str, source: TritonSource, device: torch.device) -> CompileResult | None:
    """Compile `source` for `device`, or offline on the emulator. None means no error, and no memory report."""
    if not runs_on_hardware(device):
        chip = target.get_chip(device)
        # The simulator runs the compiler's output, so a plan that overflows must be replaced.
        is_required = config.emulator_compiles or (
            target.is_emulated() and torch.get_device_module("npu").emulator.simulate
        )
        return offline_compiler.compile_offline(source, chip) if chip.is_ascend and is_required else None

    from triton.compiler import errors
    from triton.runtime.errors import OutOfResources, PTXASError

    try:
        load_binary(name, source, device)
    except OutOfResources as error:
        return CompileResult(ok=False, error=str(error), overflow=True)
    except PTXASError as error:
        return CompileResult(ok=False, error=str(error), overflow="Insufficient registers" in str(error))
    except errors.CompilationError as error:
        return CompileResult(ok=False, error=offline_compiler.get_innermost_message(error))
    except getattr(errors, "MLIRCompilationError", ()) as error:  # only triton-ascend has it
        return offline_compiler.parse_compile_error(str(error))
    return None


def load_binary(name: str, source: TritonSource, device: torch.device) -> Any:
    """Return Triton's `CompiledKernel`, loaded on `device`. Each process loads a kernel once."""
    key = (cache.compute_digest(name, get_source_key(source)), device)
    if key not in _loaded_binaries:
        os.environ.setdefault("TRITON_CACHE_DIR", triton_cache_dir(device.index))
        with torch.get_device_module(device).device(device.index):
            with FileLock(cache.get_cache_path("locks", name)):  # only one of several processes compiles
                kernel = _compile_with_checksum(name, source, device)
            if device.type == "cuda":
                kernel._init_handles()  # builds a launcher with the C compiler, so it runs in parallel too
            else:
                with _load_lock:
                    toolchain.require_attribute(kernel, "_init_handles")()
                toolchain.require_attribute(kernel.run, "launch")  # our launcher calls it directly
        _loaded_binaries[key] = kernel
    return _loaded_binaries[key]


def compile_for_target(triton_target: Any, name: str, source: TritonSource) -> Any:
    import triton

    # The Ascend compiler ignores alignment hints.
    aligned = source.multiples_of_16 if triton_target.backend == "cuda" else ()
    hints = {(i,): [["tt.divisibility", 16]] for i, parameter in enumerate(source.signature) if parameter in aligned}
    ast = triton.compiler.ASTSource(load_jit_function(name, source), source.signature, attrs=hints)
    offline_compiler.enable_assertions(ast)
    # Both call `ast.parse`, which is not thread-safe in every CPython release.
    ast.hash, ast.make_ir = toolchain.hold_lock(_parse_lock, ast.hash), toolchain.hold_lock(_parse_lock, ast.make_ir)
    with toolchain.compile_generated_kernel() if triton_target.backend == "npu" else contextlib.nullcontext():
        return triton.compile(ast, triton_target, offline_compiler.get_compiler_options(source))


@functools.cache
def _get_triton_target(device: torch.device) -> Any:
    from triton.runtime import driver

    return driver.active.get_current_target()


def _compile_with_checksum(name: str, source: TritonSource, device: torch.device) -> Any:
    """Compile `source`, and recompile it if its cache entry is corrupt. Triton itself would load a truncated binary."""
    with _load_lock:
        triton_target = _get_triton_target(device)
    try:
        kernel = compile_for_target(triton_target, name, source)
        if _verify_checksum(kernel):
            return kernel
    except (json.JSONDecodeError, UnicodeDecodeError):
        pass
    for index_file in Path(os.environ["TRITON_CACHE_DIR"]).glob(f"*/__grp__{name}.json"):
        index_file.unlink(missing_ok=True)
        index_file.with_name("checksum").unlink(missing_ok=True)
    kernel = compile_for_target(triton_target, name, source)
    _verify_checksum(kernel)
    return kernel


def _verify_checksum(kernel: Any) -> bool:
    """Return whether the binary matches its cache entry's checksum, which is first written if it is missing."""
    checksum_path = Path(next(iter(kernel.metadata_group.values()))).with_name("checksum")
    checksum = cache.compute_digest(kernel.kernel)
    if not checksum_path.exists():
        cache.write_json(checksum_path, checksum)
    return cache.read_json(checksum_path) == checksum
