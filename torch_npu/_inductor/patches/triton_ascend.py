"""Patches of triton-ascend. The benchmark imports this module beside the vendor's backend, so it imports no codegen."""

from collections.abc import Callable
from typing import Any

from ..runtime import toolchain
from .registry import register_patch, wrap_attribute


@register_patch(">=2.14")
def patch_cpp_standard() -> None:
    """triton-ascend compiles its launcher as C++17, but the headers of torch that it includes need C++20."""
    utilities = toolchain.import_ascend_module("utils", "_npu_ext_build_command")

    @wrap_attribute(utilities, "_npu_ext_build_command")
    def build_command(original_fn: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[list[str], str]:
        command, library = original_fn(*args, **kwargs)
        return ["-std=c++20" if flag == "-std=c++17" else flag for flag in command], library


@register_patch()
def patch_mlir_passes() -> None:
    """The in-process MLIR passes release the GIL and keep per-kernel state, such as `existDotFlag`, in C++ globals.

    Concurrent kernels would be lowered with each other's state. The compiler subprocesses still run in parallel.
    """
    stage_names = ("make_ttir", "ttir_to_linalg")
    compiler = toolchain.import_ascend_module("compiler", *stage_names)
    for name in stage_names:
        setattr(compiler, name, toolchain.hold_lock(toolchain.mlir_pass_lock, getattr(compiler, name)))


@register_patch()
def patch_auto_blockify_warning() -> None:
    """triton-ascend prints to stdout that it will not loop a kernel with atomics over a grid larger than the chip.

    Our kernels contain that loop themselves. Users' own kernels keep the warning.
    """
    compiler = toolchain.import_ascend_module("compiler", "_warn_auto_blockify_disabled")

    @wrap_attribute(compiler, "_warn_auto_blockify_disabled")
    def warn_unless_generated(original_fn: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if not toolchain.is_generated_kernel.get():
            original_fn(*args, **kwargs)
