"""Device memory is host memory: zero-copy aliases in both directions, and allocation statistics."""

import ctypes
import functools
import threading
from dataclasses import dataclass

import torch

type Device = torch.device | str | int | None

DEVICE_COUNT = 2
CPU = torch.device("cpu")
CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
DEVICES = [torch.device("npu", index) for index in range(DEVICE_COUNT)]

_storage_from_pointer = torch._C._construct_storage_from_data_pointer
# These CPU kernels change only metadata, so they work on any device.
_set_storage = functools.partial(torch.ops.aten.set_.source_Storage_storage_offset.redispatch, CPU_KEYS)
_create_view = functools.partial(torch.ops.aten.as_strided.default.redispatch, CPU_KEYS)


class _CurrentDevice(threading.local):
    index = 0


current_device = _CurrentDevice()


def get_device_index(device: Device) -> int:
    if device is None or isinstance(device, int):
        index = device
    elif (parsed := torch.device(device)).type == "npu":
        index = parsed.index
    else:
        raise ValueError(f"expected an npu device, but got {device}")
    if index is None:
        return current_device.index
    if not 0 <= index < DEVICE_COUNT:
        raise RuntimeError(f"invalid device npu:{index}; the emulator has {DEVICE_COUNT} devices")
    return index


@dataclass
class MemoryUsage:
    allocated: int = 0
    peak: int = 0


usage = [MemoryUsage() for _ in DEVICES]


class _Allocation:
    """Keeps a host storage alive, and counted in `usage`, for the lifetime of the device storage that aliases it."""

    def __init__(self, host: torch.UntypedStorage, index: int) -> None:
        self.host, self.size, self.usage = host, host.nbytes(), usage[index]
        self.usage.allocated += self.size
        self.usage.peak = max(self.usage.peak, self.usage.allocated)

    def __del__(self) -> None:
        self.usage.allocated -= self.size


def wrap_host_storage(host: torch.UntypedStorage, index: int) -> torch.UntypedStorage:
    """Return a device storage that owns the memory of `host`."""
    storage = _storage_from_pointer(host.data_ptr(), DEVICES[index], host.nbytes())
    storage._allocation = _Allocation(host, index)  # the Python object lives as long as the C++ storage
    return storage


def get_host_storage(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    allocation = storage.__dict__.get("_allocation")
    return allocation.host if allocation else _storage_from_pointer(storage.data_ptr(), CPU, storage.nbytes())


def update_storage(storage: torch.UntypedStorage, host: torch.UntypedStorage) -> torch.UntypedStorage:
    """Return `storage` updated to alias `host`, which an operator may have reallocated."""
    if host.data_ptr() == storage.data_ptr() and host.nbytes() == storage.nbytes():
        return storage
    device = storage.device
    if not hasattr(storage, "_swap_data_ptr_"):
        # torch 2.11 cannot swap a data pointer. Other views still reach the data through the same host storage.
        return wrap_host_storage(host, device.index)
    storage._swap_data_ptr_(_storage_from_pointer(0, device, 0))  # the sizes must match, or one must be zero
    storage._swap_data_ptr_(_storage_from_pointer(host.data_ptr(), device, host.nbytes()))
    storage._allocation = None
    storage._allocation = _Allocation(host, device.index)
    return storage


def resize_storage(storage: torch.UntypedStorage, size: int) -> torch.UntypedStorage:
    if not hasattr(storage, "_swap_data_ptr_"):
        raise NotImplementedError("resizing a storage on the emulated device needs torch 2.13")
    return update_storage(storage, get_host_storage(storage).resize_(size))


class _DLTensorHeader(ctypes.Structure):
    _fields_ = [("data", ctypes.c_void_p), ("device_type", ctypes.c_int32), ("device_id", ctypes.c_int32)]


_DL_EXTENSION_DEVICE = 12
_get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@functools.cache
def _get_template_tensor(dtype: torch.dtype, index: int) -> torch.Tensor:
    """Return a base tensor for views. Only DLPack lets Python create a tensor on a given device index."""
    with torch.inference_mode(False):
        capsule = torch._C._to_dlpack(torch.empty(1, dtype=dtype, device=CPU))
        header = _DLTensorHeader.from_address(_get_capsule_pointer(capsule, b"dltensor"))
        header.device_type, header.device_id = _DL_EXTENSION_DEVICE, index
        return torch._C._from_dlpack(capsule)


def _copy_lazy_flags(alias: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    if source.is_conj():
        torch._C._set_conj(alias, True)
    if source.is_neg():
        torch._C._set_neg(alias, True)
    return alias


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    alias = torch.empty(0, dtype=tensor.dtype, device=CPU)
    alias.set_(get_host_storage(tensor.untyped_storage()), tensor.storage_offset(), tensor.shape, tensor.stride())
    return _copy_lazy_flags(alias, tensor)


def set_storage_and_layout(tensor: torch.Tensor, storage: torch.UntypedStorage, layout: torch.Tensor) -> torch.Tensor:
    return _set_storage(tensor, storage, layout.storage_offset(), layout.shape, layout.stride())


def to_device(host: torch.Tensor, index: int) -> torch.Tensor:
    if index == 0:
        tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
    else:
        tensor = _create_view(_get_template_tensor(host.dtype, index), (0,), (1,))
    return _copy_lazy_flags(
        set_storage_and_layout(tensor, wrap_host_storage(host.untyped_storage(), index), host), host
    )
