"""Global memory: the storages of a launch's arguments, at addresses from which the storage can be recovered."""

import ctypes
from dataclasses import dataclass, field

import numpy as np
import torch

from ..errors import SimulationError

LOCKS = "the locks"
_REGION_BITS = 44  # an access that misses its storage by less than half of this range still names the storage


@dataclass(eq=False)
class Region:
    name: str
    data: np.ndarray  # bytes
    holds_integers: bool = False
    is_scratch: bool = False  # the compiler's workspace or locks, which several cores write
    _writers: np.ndarray | None = field(default=None, init=False)

    @property
    def is_lock(self) -> bool:
        return self.name == LOCKS

    def view_rows(self, access: str, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> np.ndarray:
        """Return a view of bytes. The last axis of `shape` is contiguous, and `strides` has those of the others."""
        end = offset + sum((size - 1) * stride for size, stride in zip(shape, (*strides, 1), strict=True)) + 1
        if offset < 0 or end > len(self.data):
            raise SimulationError(
                f"{access} outside {self.name}: bytes {offset} to {end} of a storage of {len(self.data)}"
            )
        return np.ndarray(shape, np.uint8, self.data, offset, (*strides, 1))

    def record_writer(
        self, core_id: int, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], data: np.ndarray | None
    ) -> None:
        """Raise if another core has written any of these bytes, unless they equal `data`. `core_id` is positive."""
        if self._writers is None:
            self._writers = np.zeros(len(self.data), np.uint32)
        writers: np.ndarray = np.ndarray(shape, np.uint32, self._writers, 4 * offset, [4 * x for x in (*strides, 1)])
        if writers.any() and (shared := (writers != 0) & (writers != core_id)).any():
            if data is None or (self.view_rows("store", offset, shape, strides) != data)[shared].any():
                raise SimulationError(
                    f"two cores write the same bytes of {self.name}, from offset {offset}, without an atomic"
                )
        writers[...] = core_id


class GlobalMemory:
    def __init__(self) -> None:
        self.regions = [Region("any tensor", np.empty(0, np.uint8))]  # for null pointers
        self.loaded_bytes = self.stored_bytes = 0  # of tensors
        self._addresses: dict[int, int] = {}

    def add_region(self, region: Region) -> int:
        """Return the address of `region`."""
        self.regions.append(region)
        return len(self.regions) - 1 << _REGION_BITS

    def add_tensor(self, name: str, tensor: torch.Tensor) -> int:
        """Return the address of the first element of `tensor`, whose storage must be in host memory."""
        storage = tensor.untyped_storage()
        if (pointer := storage.data_ptr()) not in self._addresses:
            data = np.frombuffer((ctypes.c_uint8 * storage.nbytes()).from_address(pointer or 1), np.uint8)
            self._addresses[pointer] = self.add_region(Region(name, data, not tensor.is_floating_point()))
        return self._addresses[pointer] + tensor.storage_offset() * tensor.element_size()

    def resolve(self, address: int) -> tuple[Region, int]:
        """Return the region that is nearest to `address`, and the offset from its start."""
        index = address + (1 << _REGION_BITS - 1) >> _REGION_BITS
        return (
            (self.regions[index], address - (index << _REGION_BITS))
            if index < len(self.regions)
            else (self.regions[0], -1)
        )
