"""Monkey-patches of torch. Each replaces a component that a real device registers in C++."""

import ctypes
import functools
from typing import Any

import torch
import torch.utils._triton

from ..hook import load_backend_before_tracing
from . import memory, npu
from .state import skip_dynamo

_errors_in_backward: list[BaseException] = []
_raise_pending_error = ctypes.pythonapi.PyErr_Occurred  # ctypes raises any pending exception after a Python API call


class DeviceGuard(torch._C._acc.DeviceGuard):
    @skip_dynamo
    def type_(self) -> Any:
        # C++ destructors call this while an error from a backward hook is still set, and abort if it fails.
        try:
            _raise_pending_error()
        except BaseException as error:
            _errors_in_backward.append(error)
        return torch._C._autograd.DeviceType.PrivateUse1


def _reraise_errors_in_backward() -> None:
    run_backward = torch.autograd._engine_run_backward

    @functools.wraps(run_backward)
    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            # The engine has a thread for the first device only, and that thread can abort the interpreter's exit.
            with torch.autograd.set_multithreading_enabled(False):
                return run_backward(*args, **kwargs)
        except SystemError:
            if not _errors_in_backward:
                raise
            raise _errors_in_backward[0] from None
        finally:
            _errors_in_backward.clear()

    torch.autograd._engine_run_backward = run


def _is_npu(device: Any) -> bool:
    return device is not None and torch.device(device).type == "npu"


def _allocate_storages_in_python() -> None:
    """Without a C++ allocator, making or resizing a device storage would crash the process."""
    base = torch._C.StorageBase

    def create_storage(cls: type, *args: Any, **kwargs: Any) -> torch.UntypedStorage:
        if not _is_npu(kwargs.get("device")):
            return base.__new__(cls, *args, **kwargs)
        index = memory.get_device_index(kwargs.pop("device"))
        return memory.wrap_host_storage(base.__new__(cls, *args, **kwargs), index)

    def new(storage: torch.UntypedStorage) -> torch.UntypedStorage:
        return torch.UntypedStorage(device=storage.device) if _is_npu(storage.device) else base.new(storage)

    def resize(storage: torch.UntypedStorage, size: int) -> torch.UntypedStorage:
        return memory.resize_storage(storage, size) if _is_npu(storage.device) else base.resize_(storage, size)

    torch.UntypedStorage.__new__ = create_storage
    torch.UntypedStorage.new = new
    torch.UntypedStorage.resize_ = resize


class _GeneratorMeta(type(torch.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch._C.Generator)

    def __call__(cls, device: Any = "cpu") -> torch.Generator:
        return super().__call__(device) if _is_npu(device) else torch._C.Generator(device)


class Generator(torch._C.Generator, metaclass=_GeneratorMeta):
    """Replaces `torch.Generator`. An npu generator is a CPU generator whose `device` is an npu."""

    def __new__(cls, device: Any) -> "Generator":
        return super().__new__(cls)

    def __init__(self, device: Any) -> None:
        self._device = memory.DEVICES[memory.get_device_index(device)]

    @property
    def device(self) -> torch.device:
        return self._device


def _patch_accelerator_api() -> None:
    """Redirect `torch.accelerator` from the C++ device guard and allocator, which lack the emulator's state."""

    def get_statistics(index: int) -> dict[str, Any]:
        usage = {"all": {"current": npu.memory_allocated(index), "peak": npu.max_memory_allocated(index)}}
        return {"allocated_bytes": usage, "reserved_bytes": usage}

    functions: dict[str, Any] = {
        "getDeviceIndex": npu.current_device,
        "setDeviceIndex": npu._exchange_device,
        "exchangeDevice": npu._exchange_device,
        "maybeExchangeDevice": npu._exchange_device,
        "synchronizeDevice": npu.synchronize,
        "isAllocatorInitialized": npu.is_initialized,
        "emptyCache": npu.empty_cache,
        "getDeviceStats": get_statistics,
        "resetPeakStats": npu.reset_peak_memory_stats,
        "getMemoryInfo": npu.mem_get_info,
    }
    for name, function in functions.items():
        # Dynamo attaches tracing rules to these objects, so each must be distinct.
        setattr(torch._C, f"_accelerator_{name}", functools.partial(function))


def apply_patches() -> None:
    _reraise_errors_in_backward()
    _allocate_storages_in_python()
    _patch_accelerator_api()
    load_backend_before_tracing()
    torch.Generator = Generator
    # The original supports a fixed list of devices. If it is false, Dynamo does not trace user-defined kernels.
    torch.utils._triton.has_triton = lambda *, include_cpu=False: torch.utils._triton.has_triton_package()
