"""Applies the patches in order. Of two wrappers of one function, the later one is the outer one."""

import functools
from importlib import import_module

from .. import target
from ..runtime import toolchain
from . import triton_ascend
from .registry import PATCHES, Patch, apply_patches

_MODULE_NAMES = (
    *("compat", "settings", "device_checks", "patterns", "passes", "caches", "scalars", "decompositions"),
    *("foreach", "foreach_order", "compile_time"),
    *("control_flow", "aliasing", "numerics"),  # `aliasing` wraps a wrapper of `scalars`, `numerics` one of `passes`
)


def _load_patches(*module_names: str) -> list[Patch]:
    modules = [import_module(f".{name}", __package__) for name in module_names]
    return [patch for module in modules for patch in PATCHES if patch.apply.__module__ == module.__name__]


def apply_all_patches() -> None:
    apply_patches(*_load_patches("private_formats"))  # `caches` parses the end of the keys that both extend
    apply_patches(*_load_patches(*_MODULE_NAMES))
    apply_patches(*_load_patches("cuda_alias", "vendor_operators"))
    if target.has_vendor_runtime():
        apply_patches(*_load_patches("vendor", "graph_capture"), triton_ascend.patch_cpp_standard)
    # Only a process that compiles a Triton kernel for Ascend needs these targets to exist.
    compiler_patches = (triton_ascend.patch_mlir_passes, triton_ascend.patch_auto_blockify_warning)
    toolchain.pre_compile_hooks.append(functools.partial(apply_patches, *compiler_patches))
