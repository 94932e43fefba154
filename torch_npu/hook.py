"""Resolves `torch_npu._inductor` to this package. It runs at every Python start, so it imports almost nothing."""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from types import ModuleType

ROOT = os.path.dirname(os.path.abspath(__file__))
_after_import: dict[str, Callable[[], object]] = {}


def is_emulation_requested() -> bool:
    return os.environ.get("TORCH_NPU_EMULATE", "") not in ("", "0")


def after_import(module_name: str, callback: Callable[[], object]) -> None:
    """Call `callback` once the named module has been imported."""
    if module_name in sys.modules:
        callback()
    else:
        _after_import[module_name] = callback


class _NotifyingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        if callback := _after_import.pop(self.name, None):
            callback()


def _create_package_spec(name: str, file: str, directories: list[str]) -> ModuleSpec:
    spec = ModuleSpec(name, SourceFileLoader(name, file), origin=file)
    spec.submodule_search_locations = directories
    spec.has_location = True
    return spec


def _uses_vendor_package() -> bool:
    if is_emulation_requested():
        return False
    spec = PathFinder.find_spec("torch_npu")
    return spec is not None and spec.origin is not None  # a checkout's torch_npu/ has no __init__.py, hence no origin


def _keeps_vendor_inductor() -> bool:
    value = os.environ.get("TORCH_NPU_INDUCTOR", "")
    if value not in ("", "vendor"):
        raise ValueError(f"TORCH_NPU_INDUCTOR={value!r} is not valid; set it to 'vendor' or leave it unset")
    if value and not _uses_vendor_package():
        cause = "TORCH_NPU_EMULATE is set" if is_emulation_requested() else "it is not installed"
        raise ImportError(f"TORCH_NPU_INDUCTOR=vendor needs the vendor's torch-npu package, but {cause}")
    return bool(value)


def load_backend_before_tracing() -> None:
    """Dynamo must trace with our patches in place, and the vendor imports `_inductor` only after the first trace."""
    import functools

    import torch

    initialize = torch._TorchCompileInductorWrapper.__init__

    @functools.wraps(initialize)
    def load_and_initialize(*args: object, **kwargs: object) -> None:
        if not _keeps_vendor_inductor():
            __import__("torch_npu._inductor")
        initialize(*args, **kwargs)

    torch._TorchCompileInductorWrapper.__init__ = load_and_initialize


def _adapt_backend_to_cuda_alias() -> None:
    """`transfer_to_npu` has been imported. A backend that loads later detects that by itself."""
    if "torch_npu._inductor" in sys.modules and not _keeps_vendor_inductor():
        from torch_npu._inductor.patches.cuda_alias import patch_cuda_alias

        patch_cuda_alias.apply()


def _register_log_artifacts() -> None:
    """`import torch` parses TORCH_LOGS and rejects unknown names, before `_inductor/logs.py` can register these."""
    from torch._logging._internal import register_artifact

    register_artifact("npu_ir", "The IR of each kernel, after each pass", visible=True, off_by_default=True)
    register_artifact("npu_fusion", "The reason for each rejected fusion", visible=True, off_by_default=True)
    register_artifact("npu_plans", "The grid, tiles and options of each kernel", visible=True, off_by_default=True)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name == "torch" and is_emulation_requested():
            _after_import[name] = lambda: __import__("torch_npu")
        if name == "torch._logging._registrations" and "TORCH_LOGS" in os.environ:
            _after_import[name] = _register_log_artifacts
        if name == "torch_npu" and _uses_vendor_package():
            _after_import[name] = load_backend_before_tracing
        if name == "torch_npu.contrib.transfer_to_npu":
            _after_import[name] = _adapt_backend_to_cuda_alias
        if name in _after_import:
            spec = PathFinder.find_spec(name, path)
            if spec is not None and spec.origin is not None:
                spec.loader = _NotifyingLoader(name, spec.origin)
                return spec
        elif name == "torch_npu" and not _uses_vendor_package():
            return _create_package_spec(name, os.path.join(ROOT, "shim.py"), [])
        elif name == "torch_npu.contrib" and is_emulation_requested():
            directory = os.path.join(ROOT, "emulator", "contrib")
            return _create_package_spec(name, os.path.join(directory, "__init__.py"), [directory])
        elif name == "torch_npu._inductor" and not _keeps_vendor_inductor():
            directory = os.path.join(ROOT, "_inductor")
            return _create_package_spec(name, os.path.join(directory, "__init__.py"), [directory])
        return None


def install() -> None:
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
