"""Loads, stores and atomics. A pointer references its storage, so every access is bounds-checked."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from ..records import Launch
from .ttir import Type
from .values import COMPUTE_DTYPES, STORAGE_DTYPES, KernelError, Value, broadcast_to, decode, encode


class Buffer:
    """The storage behind one argument, for the duration of a launch."""

    def __init__(self, name: str, storage: torch.UntypedStorage, launch: Launch) -> None:
        self.name, self.launch = name, launch
        self.address, self.size = storage.data_ptr(), storage.nbytes()
        self._views: dict[np.dtype, np.ndarray] = {}

    def view(self, dtype: np.dtype) -> np.ndarray:
        if dtype not in self._views:
            interface = {"data": (self.address, False), "shape": (self.size // dtype.itemsize,), "typestr": dtype.str}
            self._views[dtype] = np.asarray(_ForeignMemory(interface)) if self.size else np.empty(0, dtype)
        return self._views[dtype]


@dataclass
class _ForeignMemory:
    __array_interface__: dict[str, Any]


class Pointer(NamedTuple):
    buffer: Buffer
    offsets: Value  # int64, in elements from the start of the storage


def add_offsets(pointer: Pointer, offsets: Value) -> Pointer:
    return Pointer(pointer.buffer, pointer.offsets + offsets)


def select_pointer(condition: Value, left: Pointer, right: Pointer) -> Pointer:
    if left.buffer is right.buffer:
        return Pointer(left.buffer, np.where(condition, left.offsets, right.offsets))
    if condition.any() != condition.all():
        raise NotImplementedError("the emulator cannot run a tile with pointers into several tensors")
    return left if condition.all() else right


def cast_pointer(source: Type, target: Type, pointer: Pointer) -> Pointer:
    byte_offsets = pointer.offsets * STORAGE_DTYPES[source.element].itemsize
    offsets, remainders = np.divmod(byte_offsets, STORAGE_DTYPES[target.element].itemsize)
    if remainders.any() and not remainders.ndim:  # an Ascend copy may start at any byte
        shifted = copy.copy(pointer.buffer)
        shifted.address, shifted.size, shifted._views = (
            shifted.address + int(remainders),
            shifted.size - int(remainders),
            {},
        )
        return Pointer(shifted, offsets)
    if remainders.any():
        raise KernelError(f"{pointer.buffer.name} is not aligned for {target.element}")
    return Pointer(pointer.buffer, offsets)


def get_address(tile_type: Type, pointer: Pointer) -> Value:
    return pointer.offsets * STORAGE_DTYPES[tile_type.element].itemsize + pointer.buffer.address


def _get_checked_view(access: str, buffer: Buffer, tile_type: Type, offsets: Value) -> np.ndarray:
    memory = buffer.view(STORAGE_DTYPES[tile_type.element])
    max_offset = offsets.view(np.uint64).max()  # negative offsets become the largest
    if max_offset >= len(memory):
        raise KernelError(
            f"{access} outside {buffer.name}: element {max_offset.view(np.int64)} of a storage of {len(memory)}"
        )
    return memory


def check_bounds(tile_type: Type, pointer: Pointer, mask: Value = np.True_) -> None:
    """Raise `KernelError` if a lane in `mask`, which the chip accesses unconditionally, is out of bounds."""
    if (offsets := broadcast_to(pointer.offsets, tile_type.shape)[broadcast_to(mask, tile_type.shape)]).size:
        _get_checked_view("access under a mask that is not a range,", pointer.buffer, tile_type, offsets)


def _count_active_lanes(tile_type: Type, mask: Value) -> int:
    return tile_type.size if mask is None else int(np.count_nonzero(mask)) * (tile_type.size // mask.size)


def load(tile_type: Type, pointer: Pointer, mask: Value = None, other: Value = None) -> Value:
    buffer, offsets = pointer
    lanes = _count_active_lanes(tile_type, mask)
    if other is None:
        other = COMPUTE_DTYPES[tile_type.element].type(0)
    if not lanes:
        return other
    if lanes < tile_type.size:
        offsets = np.where(mask, offsets, 0)
    memory = _get_checked_view("load", buffer, tile_type, offsets)
    buffer.launch.loaded_bytes += lanes * memory.itemsize
    loaded = decode(memory.take(offsets, mode="wrap"), tile_type.element)  # "wrap" skips a second bounds check
    return loaded if lanes == tile_type.size else np.where(mask, loaded, other)


def store(tile_type: Type, pointer: Pointer, value: Value, mask: Value = None) -> None:
    buffer, offsets = pointer
    lanes = _count_active_lanes(tile_type, mask)
    if not lanes:
        return
    offsets, bits = broadcast_to(offsets, tile_type.shape), encode(value, tile_type.element)
    if lanes < tile_type.size:
        mask = broadcast_to(mask, tile_type.shape)
        offsets, bits = offsets[mask], broadcast_to(bits, tile_type.shape)[mask]
    memory = _get_checked_view("store", buffer, tile_type, offsets)
    buffer.launch.stored_bytes += lanes * memory.itemsize
    memory[offsets] = bits


def update_atomically(
    tile_type: Type, update: Callable[..., Value], pointer: Pointer, operands: list[Value], mask: Value
) -> Value:
    """Apply `update(old, *operands)` lane by lane, and return the old values."""
    buffer = pointer.buffer
    offsets, *operands = (broadcast_to(value, tile_type.shape).reshape(-1) for value in (pointer.offsets, *operands))
    old_values = np.zeros(tile_type.size, COMPUTE_DTYPES[tile_type.element])
    lanes = np.flatnonzero(broadcast_to(mask, tile_type.shape))
    if lanes.size:
        memory = _get_checked_view("atomic update", buffer, tile_type, offsets[lanes])
        buffer.launch.stored_bytes += lanes.size * memory.itemsize
        for group in _group_conflict_free_lanes(offsets, lanes):
            old_values[group] = old = decode(memory[offsets[group]], tile_type.element)
            memory[offsets[group]] = encode(update(old, *(operand[group] for operand in operands)), tile_type.element)
    return old_values.reshape(tile_type.shape)


def _group_conflict_free_lanes(offsets: np.ndarray, lanes: np.ndarray) -> list[np.ndarray]:
    """Split lanes into groups within which no two share an address."""
    lanes = lanes[np.argsort(offsets[lanes], kind="stable")]
    addresses = offsets[lanes]
    conflict_rank = np.arange(lanes.size) - np.searchsorted(addresses, addresses)
    return np.split(lanes[np.argsort(conflict_rank, kind="stable")], np.cumsum(np.bincount(conflict_rank))[:-1])
