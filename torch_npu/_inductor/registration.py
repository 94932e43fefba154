"""Registers the backend with Inductor."""

import functools
import hashlib
import importlib.metadata
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch._inductor.codegen import common
from torch._inductor.custom_graph_pass import CustomGraphModulePass
from torch._inductor.runtime import benchmarking

from . import config, lowering, target
from .codegen.wrapper.python import TileWrapper
from .errors import VendorOnlyFeature
from .patches.install import apply_all_patches
from .patches.registry import TORCH_RELEASE
from .runtime import autotune
from .scheduler.scheduling import TileScheduling


class NpuDeviceOps(common.DeviceOpOverrides):
    def import_get_raw_stream_as(self, name: str) -> str:
        return f"from {__package__}.runtime.launcher import get_npu_raw_stream as {name}"

    def set_device(self, device_idx: int) -> str:
        return f"torch.npu.set_device({device_idx})"

    def synchronize(self) -> str:
        return "torch.npu.synchronize()"

    def device_guard(self, device_idx: int) -> str:
        return f"torch.npu.device({device_idx})"

    def current_stream(self) -> str:
        return "torch.npu.current_stream()"

    def stream_handle(self, stream_name: str) -> str:
        return f"{stream_name}.npu_stream"


class NpuGraphPass(CustomGraphModulePass):
    """Runs on each graph that has npu tensors. Its `uuid` is our part of Inductor's cache keys."""

    def __call__(self, gm: torch.fx.GraphModule) -> None:
        target.get_backend()  # rejects a wrong name even if the graph needs no kernel

    def uuid(self) -> str:
        return repr((_hash_source(), _get_chip_key(), target.get_requested_backend()))


@functools.cache
def _hash_source() -> str:
    digest = hashlib.sha256()
    root = Path(__file__).parent
    for path in sorted(root.rglob("*.py")):
        if path.relative_to(root).parts[0] not in ("bench", "explainer"):  # they do not affect generated code
            digest.update(path.read_bytes())
    for wheel in importlib.metadata.distributions(name="triton-ascend"):  # it decides which tiles fit
        digest.update(wheel.version.encode())
    return digest.hexdigest()


def _get_chip_key() -> object:
    """Called for CPU graphs too, so it must not initialize a device. Inductor's own key covers a GPU."""
    if target.get_chip_override() is not None:
        return "overridden", target.is_emulated(), target.get_chip_override()
    if target.is_emulated():
        return "emulated", target.get_chip("npu")
    if not target.has_vendor_runtime() or not (npu := torch.get_device_module("npu")).is_available():
        return None
    return npu.get_device_name(0), npu.is_initialized() and target.get_chip("npu")


def _create_unsupported_wrapper(feature: str) -> Any:
    class UnsupportedWrapper(TileWrapper):
        @staticmethod
        def create(*_args: Any, **_kwargs: Any) -> Any:
            raise VendorOnlyFeature(feature)

    return UnsupportedWrapper


_NO_CPP_WRAPPER = _create_unsupported_wrapper("AOTInductor or cpp_wrapper")
_NO_FX_WRAPPER = _create_unsupported_wrapper("fx_wrapper")


def _register_cuda_dispatch() -> None:
    """CUDA keeps Inductor's backend, except in graphs compiled with `config.compile_cuda` set."""
    common.init_backend_registration()
    inductor_codegen = common.device_codegens["cuda"]

    def create_dispatching_wrapper(npu_wrapper: Any, inductor_wrapper: Any) -> Any:
        class DispatchingWrapper(inductor_wrapper):
            @staticmethod
            def create(*args: Any) -> Any:
                return (npu_wrapper if config.compile_cuda else inductor_wrapper).create(*args)

        return DispatchingWrapper

    common.device_codegens["cuda"] = common.DeviceCodegen(
        lambda scheduler: TileScheduling(scheduler) if config.compile_cuda else inductor_codegen.scheduling(scheduler),
        create_dispatching_wrapper(TileWrapper, inductor_codegen.wrapper_codegen),
        create_dispatching_wrapper(_NO_CPP_WRAPPER, inductor_codegen.cpp_wrapper_codegen),
        create_dispatching_wrapper(_NO_FX_WRAPPER, inductor_codegen.fx_wrapper_codegen),
    )


def _benchmark_function(_benchmarker: object, function: Callable[[], object], **_options: Any) -> float:
    """Inductor's own benchmarker calls `torch.cuda`. On the emulator all times are equal, so the first choice wins."""
    return 1.0 if target.is_emulated() else autotune.measure_device_times_ms([function], torch.device("npu"))[0]


@functools.cache
def register() -> None:
    apply_all_patches()
    common.register_backend_for_device(
        "npu",
        TileScheduling,
        TileWrapper,
        _NO_CPP_WRAPPER,
        _NO_FX_WRAPPER,
        device_custom_pass=NpuGraphPass(),
        device_custom_config=config,
    )
    common.get_device_op_overrides("cpu")  # torch 2.11 loads Inductor's own only while the table is empty
    common.register_device_op_overrides("npu", NpuDeviceOps())
    if TORCH_RELEASE != "2.11":
        benchmarking.register_benchmarker("npu", _benchmark_function, override=True)
    _register_cuda_dispatch()
    lowering.register_lowerings()
