"""The memories and registers of one core, and the operands of one instruction."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import SimulationError
from ..target.chips import AscendChip
from . import dtypes
from .memory import GlobalMemory, Region

BLOCK_BYTES = 32
REPEAT_BYTES = 256
L0_OPERAND_BYTES = 64 << 10
BIAS_TABLE_BYTES = 1 << 10

# Fields of the control register.
_COUNT_MODE_BIT = 56
_ATOMIC_TYPES = (None, "f32", "f16", "s16", "s32", "s8", "bf16")
_ATOMIC_OPERATIONS = (np.add, np.maximum, np.minimum)


def extract_bits(value: int, low: int, width: int) -> int:
    return value >> low & (1 << width) - 1


class Operands:
    """The fields that the instruction table names, as attributes, and the registers that qualify them."""

    name: str
    types: tuple[str, ...]  # the element types in `name`: one, or a source and a target
    control: int
    mask: int  # one bit per lane of a repeat; in count mode, the number of elements

    def __getattr__(self, field: str) -> Any:
        raise AttributeError(f"{vars(self).get('name')} has no operand {field}")

    @property
    def dtype(self) -> np.dtype:
        return dtypes.DTYPES[self.types[0]]

    @property
    def element_count(self) -> int | None:
        """Return the number of elements in count mode, and None in mask mode."""
        return self.mask % 2**64 if self.control >> _COUNT_MODE_BIT & 1 else None

    @property
    def lane_count(self) -> int:
        return REPEAT_BYTES // max(dtypes.DTYPES[name].itemsize for name in self.types)


@dataclass(frozen=True)
class CoreIndex:
    block: int
    block_count: int
    subblock: int = 0  # a cube core has two vector cores
    subblock_count: int = 1
    is_cube: bool = False

    @property
    def id(self) -> int:
        return 3 * self.block + (3 if self.is_cube else self.subblock + 1)


class Core:
    def __init__(self, chip: AscendChip, memory: GlobalMemory, index: CoreIndex) -> None:
        self.memory, self.index = memory, index
        sizes = {"UB": chip.ub_bytes}
        if index.is_cube:
            sizes = {"L1": chip.l1_bytes, "L0A": L0_OPERAND_BYTES, "L0B": L0_OPERAND_BYTES, "L0C": chip.l0c_bytes}
            sizes["BT"] = BIAS_TABLE_BYTES
        # 0xff is NaN in every float type, which exposes reads of uninitialized memory.
        self.local = {name: Region(name, np.full(size, 0xFF, np.uint8)) for name, size in sizes.items()}
        self.registers: dict[Any, Any] = defaultdict(int)
        self.lock_poll_count = 0

    def view_local(self, space: str, address: int, shape: tuple[int, ...], strides: tuple[int, ...] = ()) -> np.ndarray:
        """Return a view of the bytes of an on-chip memory, as `Region.view_rows` does."""
        if address % BLOCK_BYTES:
            raise SimulationError(f"{space} address {address:#x} is not a multiple of {BLOCK_BYTES}")
        return self.local[space].view_rows("access", address, shape, strides)

    def load_global(self, address: int, shape: tuple[int, ...], strides: tuple[int, ...] = ()) -> np.ndarray:
        region, offset = self.memory.resolve(address)
        self.memory.loaded_bytes += 0 if region.is_scratch else math.prod(shape)
        return region.view_rows("load", offset, shape, strides)

    def load_with_overrun(self, address: int, shape: tuple[int, int], strides: tuple[int]) -> np.ndarray:
        """Load rows, of which the last may end less than a block after the storage, in the allocator's padding."""
        (region, offset), (row_count, row_bytes) = self.memory.resolve(address), shape
        excess = offset + (row_count - 1) * strides[0] + row_bytes - len(region.data)
        contiguous_bytes = row_bytes * (row_count if strides[0] == row_bytes else 1)
        if offset < 0 or not 0 < excess < min(BLOCK_BYTES, contiguous_bytes):
            return self.load_global(address, shape, strides)
        self.memory.loaded_bytes += 0 if region.is_scratch else row_count * row_bytes - excess
        padded = np.pad(region.data[offset:], (0, excess), constant_values=0xFF)
        return Region(region.name, padded).view_rows("load", 0, shape, strides)

    def view_for_store(
        self,
        address: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...] = (),
        is_atomic: bool = False,
        data: np.ndarray | None = None,
    ) -> np.ndarray:
        """Return bytes of global memory that this core is about to write, with `data` if that is known."""
        region, offset = self.memory.resolve(address)
        view = region.view_rows("store", offset, shape, strides)
        if not region.is_scratch:
            self.memory.stored_bytes += view.size
            if not is_atomic and not self.lock_poll_count:
                region.record_writer(self.index.id, offset, shape, strides, data)
        return view

    def store_global(self, data: np.ndarray, address: int, strides: tuple[int, ...], control: int) -> None:
        """Store the bytes `data`, or combine them with memory if `control` selects an atomic operation."""
        if (type_name := _ATOMIC_TYPES[extract_bits(control, 6, 3)]) is None:
            self.view_for_store(address, data.shape, strides, data=data)[...] = data
            return
        dtype, operation = dtypes.DTYPES[type_name], _ATOMIC_OPERATIONS[extract_bits(control, 9, 2)]
        target = self.view_for_store(address, data.shape, strides, is_atomic=True).view(dtype)
        result = operation(*(dtypes.decode(values, type_name) for values in (target, data.view(dtype))))
        target[...] = dtypes.convert(result, type_name)
