"""Runs the Ascend compiler without a device or the CANN toolkit.

`ok` means that the compiler in the triton-ascend wheel took the kernel through memory planning and synchronization
to LLVM IR, and that its libraries contain every symbol that the kernel calls. The last step needs CANN and is
skipped, so instruction selection, register spills and linking stay unchecked.
"""

import contextlib
import copy
import functools
import importlib.metadata
import mmap
import os
import re
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

from ..errors import InvalidSetting, UnsupportedInstall
from ..target.chips import Chip
from . import cache, hivm, toolchain
from .hivm import SlowPath
from .parallel import parallel_map
from .source import KERNEL_NAME, TritonSource

CANN_VERSION = (9, 2, 0)  # it changes some of the compiler's choices
TIMEOUT_SECONDS = 300

# A stub for CANN's `bisheng` and `ld.lld`. It keeps each LLVM module, and the paths of the libraries to link it with.
_STUB_TOOL_SCRIPT = """#!/bin/sh
while [ $# -gt 0 ]; do
  case "$1" in
    *_host.ll) ;;
    *.ll) module="$(basename "$1" .ll)"; cp "$1" "$module.module" ;;
    *.bc) libraries="$libraries$1\\n" ;;
    -o) : > "$2" ;;
  esac
  shift
done
[ -z "$module" ] || printf "%b" "$libraries" > "$module.libraries"
"""
_OVERFLOW = re.compile(r"\b(ub|cbuf|cc|ca|cb|l1|l0[abc]) overflow", re.IGNORECASE)
_patch_lock = threading.Lock()  # the in-process stages run with two of the wheel's names replaced


@dataclass(frozen=True)
class CompileResult:
    ok: bool
    error: str = ""
    overflow: bool = False  # it failed only because its tiles do not fit on the chip
    ub_bytes: int = 0
    l1_bytes: int = 0
    l0c_bytes: int = 0
    workspace_bytes: int = 0  # scratch in global memory, per group of cores
    multibuffer_dropped: bool = False  # it fits, but without overlapping copies and compute
    slow_paths: list[SlowPath] = field(default_factory=list)

    @property
    def scalar_loops(self) -> list[SlowPath]:
        return [path for path in self.slow_paths if path.kind.startswith("scalar")]


@dataclass(frozen=True)
class LlvmModule:
    """The compiler's output for one kind of core, which CANN would turn into a binary."""

    text: str
    libraries: list[str]  # paths of the bitcode files that define the routines it calls


@dataclass(frozen=True)
class CompilerOutput:
    result: CompileResult
    modules: dict[str, LlvmModule] = field(default_factory=dict)  # "kernel", or "kernel_mix_aic" and "kernel_mix_aiv"
    loops_over_programs: bool = False  # if true, a launch starts at most one block per core


def compile_offline(source: TritonSource, chip: Chip) -> CompileResult:
    """Compile `source` for `chip`. Results are cached on disk by content."""
    key = cache.compute_digest(
        compute_toolchain_digest(), source.code, source.signature, source.options, chip.name, chip.cube_cores
    )
    path = cache.get_cache_path("compile_results", f"{key}.json")
    if cached := cache.read_json(path):
        return CompileResult(**{**cached, "slow_paths": [SlowPath(**x) for x in cached["slow_paths"]]})
    result = _compile(source, chip)
    if result.ok or result.overflow:  # other failures may be transient, such as a killed compiler process
        cache.write_json(path, asdict(result))
    return result


def compile_all_offline(sources: Sequence[TritonSource], chip: Chip) -> list[CompileResult]:
    return parallel_map(lambda source: compile_offline(source, chip), sources)


def get_compiler_options(source: TritonSource) -> dict[str, Any]:
    # Integers wrap in PyTorch. With `debug` on, as index checks need, Triton would assert that they do not.
    return {"sanitize_overflow": False, **source.options}


def enable_assertions(ast: Any) -> None:
    """Keep `tl.device_assert` in the `ASTSource`. Ascend's `debug` option would also dump every stage to disk."""
    make_ir = ast.make_ir

    def make_ir_with_assertions(target: Any, options: Any, *args: Any) -> Any:
        options = copy.copy(options)
        vars(options)["debug"] = True
        return make_ir(target, options, *args)

    ast.make_ir = make_ir_with_assertions


def parse_compile_error(log: str) -> CompileResult:
    """Return the result of a compiler run that failed and printed `log`."""
    errors = [error.split(" (possible reason")[0] for error in re.findall(r"(?:error|ERROR): (.*)", log)]
    specific = [error for error in errors if not error.startswith("Failed to run")]
    message = "; ".join(dict.fromkeys(specific or errors))[:1000] or log[-1000:]
    return CompileResult(ok=False, error=message, overflow=bool(_OVERFLOW.search(message)))


def get_innermost_message(error: BaseException) -> str:
    """Return the innermost cause, followed by `error`, which has the source line. Triton nests one per inlined call."""
    cause = error
    while cause.__cause__ is not None:
        cause = cause.__cause__
    return f"{type(cause).__name__}: {cause}" + (f"\n{error}" if cause is not error else "")


@functools.cache
def compute_toolchain_digest() -> str:
    try:
        version = importlib.metadata.version("triton-ascend")
    except importlib.metadata.PackageNotFoundError:
        raise UnsupportedInstall(
            "the Ascend compiler is missing: install triton-ascend, "
            "or set TORCH_NPU_EMULATE_COMPILE=0 to emulate kernels without compiling them"
        ) from None
    return cache.compute_digest(version, cache.hash_file(__file__), cache.hash_file(hivm.__file__))


class _InterceptedCommand(Exception):
    """Carries the wheel's own command line and environment out of its last stage."""


def _intercept_command(command: list[str], environment: dict[str, str], *_args: Any, **_kwargs: Any) -> None:
    raise _InterceptedCommand(command, environment)


def _compile(source: TritonSource, chip: Chip) -> CompileResult:
    from triton.compiler import ASTSource

    ast = ASTSource(cache.load_function(source.code, KERNEL_NAME), source.signature)
    return compile_ast(ast, get_compiler_options(source), chip).result


def compile_ast(ast: Any, options: dict[str, Any], chip: Chip, line_info: bool = False) -> CompilerOutput:
    """Compile an `ASTSource`, without a cache. With `line_info`, the modules have the Triton source's line numbers."""
    from triton.compiler.errors import CompilationError

    compiler = toolchain.import_ascend_module("compiler", "NPUOptions", "_run_vendor_npubin")
    utils = toolchain.import_ascend_module("utils", "get_cann_version")
    toolchain.require_attribute(compiler.NPUOptions, "block_compile_context")
    for option in options.keys() - compiler.NPUOptions.__dataclass_fields__.keys():
        raise InvalidSetting("Ascend compiler option", option, compiler.NPUOptions.__dataclass_fields__)
    with (
        _patch_lock,
        toolchain.compile_generated_kernel(),
        mock.patch.object(utils, "get_cann_version", lambda: CANN_VERSION),
        mock.patch.object(compiler, "_run_vendor_npubin", _intercept_command),
        mock.patch.dict(os.environ, TRITON_DISABLE_LINE_INFO="0") if line_info else contextlib.nullcontext(),
    ):
        try:
            linalg, command, environment = _lower_to_linalg(ast, options, chip)
        except UnsupportedInstall:  # a RuntimeError, but not a property of the kernel
            raise
        except (CompilationError, RuntimeError) as error:  # from the front end, and from an MLIR pass
            return CompilerOutput(CompileResult(ok=False, error=get_innermost_message(error)))
    with tempfile.TemporaryDirectory() as directory:
        result = _run_compiler(Path(directory), linalg, command, environment)
        return CompilerOutput(result, _read_modules(Path(directory)), "--enable-auto-blockify-loop" in command)


def _lower_to_linalg(ast: Any, option_values: dict[str, Any], chip: Chip) -> tuple[str, list[str], dict[str, str]]:
    """Run Triton's in-process stages directly, since `triton.compile` needs CANN for its cache key."""
    from triton._C.libtriton import ir
    from triton.backends.compiler import GPUTarget
    from triton.compiler import make_backend

    target = GPUTarget("npu", chip.name, 0)
    backend = make_backend(target)
    cores = (chip.name, chip.cube_cores, (False, chip.cube_cores, chip.vector_cores), None)
    options = backend.parse_options({**option_values, "block_compile_context": cores})
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    enable_assertions(ast)
    module = ast.make_ir(
        target, options, backend.get_codegen_implementation(options), backend.get_module_map(), context
    )

    stages: dict[str, Any] = {}
    backend.add_stages(stages, options, ast.language)
    metadata = {"hash": "offline", "target": target, **vars(options)}
    linalg = stages["ttadapter"](stages["ttir"](module, metadata), metadata)
    try:
        stages["npubin"](linalg, metadata)
    except _InterceptedCommand as intercepted:
        return linalg, intercepted.args[0], intercepted.args[1]
    raise toolchain.create_incompatibility_error("its npubin stage did not call _run_vendor_npubin")


def _run_compiler(directory: Path, linalg: str, command: list[str], environment: dict[str, str]) -> CompileResult:
    (directory / "kernel.mlir").write_text(linalg)
    for tool in ("bisheng", "ld.lld"):
        (directory / tool).write_text(_STUB_TOOL_SCRIPT)
        (directory / tool).chmod(0o755)
    flags = command[2:-2]  # between the input file and "-o output"
    report_flags = ["--enable-print-memory-allocated-size", "--mlir-print-ir-before=convert-hivm-to-std"]
    process = subprocess.run(
        [command[0], "kernel.mlir", *flags, "-o", directory / "kernel", "--mlir-disable-threading", *report_flags],
        cwd=directory,
        env={**environment, "PATH": f"{directory}{os.pathsep}{environment['PATH']}"},
        capture_output=True,
        text=True,
        errors="replace",
        timeout=TIMEOUT_SECONDS,
    )
    log = process.stderr + process.stdout
    if process.returncode != 0 or not (directory / "kernel.o").exists():
        return parse_compile_error(f"{log}\nexit status {process.returncode}")
    if missing := _find_missing_symbols(directory):
        return CompileResult(ok=False, error=f"undefined symbols in the compiler's libraries: {', '.join(missing)}")

    # One dump per attempt: after an overflow, 910B tries again without multi-buffering.
    final_ir = re.findall(r"IR Dump Before ConvertHIVMToStandard.*?\n(.*?\n\})\n\n", process.stderr, re.DOTALL)[-1]
    usage = hivm.parse_memory_usage(final_ir)
    ub_bits = re.findall(r"Allocated UB size = (\d+) bits", log)
    return CompileResult(
        ok=True,
        ub_bytes=int(ub_bits[-1]) // 8 if ub_bits else usage.get("ub", 0),
        l1_bytes=usage.get("cbuf", 0),
        l0c_bytes=usage.get("cc", 0),
        workspace_bytes=hivm.parse_workspace_bytes(final_ir),
        multibuffer_dropped=bool(re.search(r"^\[NOTE\] (?=.*retrying).*multi-?buffer", log, re.MULTILINE)),
        slow_paths=hivm.find_slow_paths(final_ir),
    )


def _read_modules(directory: Path) -> dict[str, LlvmModule]:
    return {
        path.stem: LlvmModule(path.read_text(), path.with_suffix(".libraries").read_text().splitlines())
        for path in sorted(directory.glob("*.module"))
    }


def _find_missing_symbols(directory: Path) -> list[str]:
    return sorted(
        name
        for module in _read_modules(directory).values()
        for name in re.findall(r"^declare .*?@(_mlir_ciface_\w+)", module.text, re.MULTILINE)
        if not any(_contains_symbol(library, name) for library in module.libraries)
    )


@functools.cache
def _contains_symbol(library: str, symbol: str) -> bool:
    with open(library, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as bitcode:
        return bitcode.rfind(symbol.encode()) >= 0
