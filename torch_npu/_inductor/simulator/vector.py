"""The semantics of vector instructions.

An instruction runs `repeat` times on 8 blocks of 32 bytes. Each operand has a stride between blocks and one between
repeats, both in blocks. Transcendental functions have NumPy's values, not the chip's approximations.
"""

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..errors import SimulationError
from . import dtypes
from .core import BLOCK_BYTES, REPEAT_BYTES, Core, Operands

type Semantics = Callable[[Core, Operands], int | None]

_WRAP_BIT = 59  # of the control register; it disables the saturation of conversions to integers
_COMPARISONS: dict[str, Callable[[np.ndarray, Any], np.ndarray]] = {
    "EQ": np.equal,
    "NE": lambda a, b: (a < b) | (a > b),  # unlike IEEE 754, false for NaN
    "GE": np.greater_equal,
    "LE": np.less_equal,
    "GT": np.greater,
    "LT": np.less,
}


class _Lanes(NamedTuple):
    """The lanes that an instruction computes."""

    per_repeat: int
    repeat_count: int
    mask: int  # of each repeat; ignored if `element_count` is set
    element_count: int | None = None  # in all repeats together


class _Access(NamedTuple):
    memory: np.ndarray  # a typed view of UB, from the operand's address to its last element
    indices: np.ndarray
    address: int

    def read(self) -> np.ndarray:
        return self.memory[self.indices]


def _get_lanes(x: Operands) -> _Lanes:
    if (count := x.element_count) is not None:
        return _Lanes(x.lane_count, -(-count // x.lane_count), 0, count)
    return _Lanes(x.lane_count, x.repeat, x.mask % 2**x.lane_count)


def _get_unmasked_lanes(x: Operands, lane_count: int) -> _Lanes:
    return _Lanes(lane_count, x.repeat, 0, lane_count * x.repeat)


@functools.lru_cache(maxsize=1024)
def _enumerate_lanes(lanes: _Lanes) -> tuple[np.ndarray, np.ndarray]:
    """Return the repeat and the lane of each element."""
    if lanes.element_count is not None:
        if lanes.element_count > 1 << 24:
            raise SimulationError(f"element_count={lanes.element_count} exceeds the size of UB")
        return np.divmod(np.arange(lanes.element_count), lanes.per_repeat)
    active = np.array([lane for lane in range(lanes.per_repeat) if lanes.mask >> lane & 1], np.int64)
    return np.repeat(np.arange(lanes.repeat_count), len(active)), np.tile(active, lanes.repeat_count)


@functools.lru_cache(maxsize=1024)
def _compute_indices(lanes: _Lanes, itemsize: int, block_stride: int, repeat_stride: int) -> tuple[np.ndarray, int]:
    """Return the index of each element, and one more than the largest."""
    repeats, positions = _enumerate_lanes(lanes)
    blocks, offsets = np.divmod(positions, per_block := BLOCK_BYTES // itemsize)
    indices = (repeats * repeat_stride + blocks * block_stride) * per_block + offsets
    return indices, int(indices.max(initial=-1)) + 1


def _view_elements(core: Core, address: int, dtype: np.dtype, count: int) -> np.ndarray:
    return core.view_local("UB", address, (count * dtype.itemsize,)).view(dtype) if count else np.empty(0, dtype)


def _view_unaligned(core: Core, address: int, dtype: np.dtype, count: int) -> np.ndarray:
    return core.local["UB"].view_rows("access", address, (count * dtype.itemsize,), ()).view(dtype)


def _locate(core: Core, x: Operands, operand: str, lanes: _Lanes, dtype: np.dtype | None = None) -> _Access:
    fields, dtype = vars(x), dtype or x.dtype
    indices, end = _compute_indices(lanes, dtype.itemsize, fields[f"{operand}_block"], fields[f"{operand}_repeat"])
    return _Access(_view_elements(core, fields[operand], dtype, end), indices, fields[operand])


def _get_scalar(bits: int, dtype: np.dtype) -> Any:
    return np.array([bits], np.uint64).view(dtype)[0]


def _may_depend_on_earlier_repeat(target: _Access, source: _Access, x: Operands) -> bool:
    if (
        source.address >= target.address + target.memory.nbytes
        or target.address >= source.address + source.memory.nbytes
    ):
        return False
    return source.address != target.address or source.indices is not target.indices or x.dst_repeat == 0


def _apply(core: Core, x: Operands, function: Callable[..., Any], *operands: str, lanes: _Lanes | None = None) -> None:
    """Write `function` of the source `operands` to the destination."""
    lanes = lanes or _get_lanes(x)
    target = _locate(core, x, "dst", lanes, dtypes.DTYPES[x.types[-1]])
    sources = [_locate(core, x, operand, lanes) for operand in operands]
    count = len(target.indices)
    step = count
    if lanes.repeat_count > 1 and any(_may_depend_on_earlier_repeat(target, source, x) for source in sources):
        step = lanes.per_repeat if lanes.element_count is not None else count // lanes.repeat_count
    for start in range(0, count, step or 1):
        part = slice(start, start + step)
        target.memory[target.indices[part]] = function(*(source.memory[source.indices[part]] for source in sources))


def apply_unary(function: Callable[[np.ndarray], np.ndarray]) -> Semantics:
    return lambda core, x: _apply(core, x, function, "src0")


def apply_binary(function: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> Semantics:
    return lambda core, x: _apply(core, x, function, "src0", "src1")


def apply_with_scalar(function: Callable[[np.ndarray, Any], np.ndarray]) -> Semantics:
    return lambda core, x: _apply(core, x, lambda values: function(values, _get_scalar(x.scalar, x.dtype)), "src0")


def accumulate(function: Callable[..., np.ndarray]) -> Semantics:
    """Apply `function` to the destination and two sources, of which the second may be a scalar."""

    def execute(core: Core, x: Operands) -> None:
        if "scalar" in vars(x):
            _apply(core, x, lambda *values: function(*values, _get_scalar(x.scalar, x.dtype)), "dst", "src0")
        else:
            _apply(core, x, function, "dst", "src0", "src1")

    return execute


def fill(core: Core, x: Operands) -> None:
    _apply(core, x, lambda: _get_scalar(x.scalar, x.dtype))


def _get_lanes_per_repeat(x: Operands) -> _Lanes:
    """For instructions whose count mode gives the length of each repeat instead of the total."""
    return _get_lanes(x) if x.element_count is None else _get_unmasked_lanes(x, x.element_count)


def copy(core: Core, x: Operands) -> None:
    if x.element_count != 0:
        _apply(core, x, lambda values: values, "src0", lanes=_get_lanes_per_repeat(x))


def convert(core: Core, x: Operands) -> None:
    source, target = x.types
    rounding = re.search(r"\d([rafczo]?)\.", x.name)[1] or "r"  # type: ignore[index]
    if source == target:  # adding 0 turns -0 into 0, as the chip does
        _apply(core, x, lambda values: dtypes.round_to_integers(values + 0, rounding), "src0")
    else:
        wraps = bool(x.control >> _WRAP_BIT & 1)
        _apply(core, x, lambda values: dtypes.convert(dtypes.decode(values, source), target, rounding, wraps), "src0")


def broadcast_blocks(core: Core, x: Operands) -> None:
    """Fill one block with each of 8 elements per repeat."""
    target = _locate(core, x, "dst", _get_unmasked_lanes(x, x.lane_count))
    target.memory[target.indices] = _view_elements(core, x.src0, x.dtype, 8 * x.repeat).repeat(x.lane_count // 8)


def _get_positions(lanes: _Lanes) -> np.ndarray:
    """Return the index of each element in a dense array of whole repeats."""
    repeats, positions = _enumerate_lanes(lanes)
    return repeats * lanes.per_repeat + positions


def compare(core: Core, x: Operands) -> None:
    """Write one bit per lane. The mask does not apply."""
    lanes = _get_unmasked_lanes(x, x.lane_count) if x.element_count is None else _get_lanes(x)
    right = _get_scalar(x.scalar, x.dtype) if "scalar" in vars(x) else _locate(core, x, "src1", lanes).read()
    bits = np.zeros(lanes.repeat_count * lanes.per_repeat, bool)
    bits[_get_positions(lanes)] = _COMPARISONS[x.name.split(".")[1]](_locate(core, x, "src0", lanes).read(), right)
    _view_elements(core, x.dst, np.dtype("u1"), len(bits) // 8)[:] = np.packbits(bits, bitorder="little")


def set_compare_mask(core: Core, x: Operands) -> None:
    core.registers["CMPMASK"] = core.view_local("UB", x.src, (16,)).copy()


def select(core: Core, x: Operands) -> None:
    """The register CMPMASK holds the conditions (mode 0), the second value (1), or the conditions' address (2)."""
    lanes, register = _get_lanes(x), core.registers["CMPMASK"]
    positions = _get_positions(lanes) if x.mode else _enumerate_lanes(lanes)[1]
    if not len(positions):
        return
    bits = register
    if x.mode:
        address = x.src1 if x.mode == 1 else int(register.view(np.uint32)[0])
        bits = _view_elements(core, address, np.dtype("u1"), int(positions[-1]) // 8 + 1)
    conditions = np.unpackbits(bits, bitorder="little")[positions]
    otherwise = register.view(x.dtype)[0] if x.mode == 1 else _locate(core, x, "src1", lanes).read()
    target = _locate(core, x, "dst", lanes)
    target.memory[target.indices] = np.where(conditions, _locate(core, x, "src0", lanes).read(), otherwise)


def _read_groups(core: Core, x: Operands, group_size: int, identity: float) -> tuple[np.ndarray, np.ndarray]:
    """Return a row for each group of lanes that has an active lane, and the index of each row's result."""
    lanes = _get_lanes(x)
    positions = _get_positions(lanes)
    dense = np.full(lanes.repeat_count * lanes.per_repeat, identity, x.dtype)
    dense[positions] = _locate(core, x, "src0", lanes).read()
    groups = np.unique(positions // group_size)
    repeats, offsets = np.divmod(groups, groups_per_repeat := lanes.per_repeat // group_size)
    return dense.reshape(-1, group_size)[groups], repeats * x.dst_repeat * groups_per_repeat + offsets


def _write_results(core: Core, address: int, indices: np.ndarray, results: np.ndarray) -> None:
    if len(indices):
        _view_unaligned(core, address, results.dtype, int(indices.max()) + 1)[indices] = results


def _reduce_pairwise(function: np.ufunc, rows: np.ndarray) -> np.ndarray:
    while rows.shape[1] > 1:
        rows = function(rows[:, 0::2], rows[:, 1::2])
    return rows[:, 0]


def reduce_groups(function: np.ufunc, identity: float, group_bytes: int | None) -> Semantics:
    """Reduce each `group_bytes` of a repeat, or each pair if it is None."""

    def execute(core: Core, x: Operands) -> None:
        rows, indices = _read_groups(core, x, group_bytes // x.dtype.itemsize if group_bytes else 2, identity)
        results = _reduce_pairwise(function, rows)
        alignment = REPEAT_BYTES // group_bytes * x.dtype.itemsize if group_bytes else BLOCK_BYTES
        if len(rows) and x.dst % alignment:
            raise SimulationError(f"UB address {x.dst:#x} is not a multiple of {alignment}")
        if vars(x).get("mode"):  # the sum over all repeats goes to a register
            core.registers["ACC.VAL"] = int.from_bytes(np.cumsum(results, dtype=x.dtype)[-1:].tobytes(), "little")
        else:
            _write_results(core, x.dst, indices, results)

    return execute


def find_extremes(find_index: Callable[..., np.ndarray], identity: float) -> Semantics:
    """Write the value and the lane of each repeat's extreme: both (modes 0 and 1), the value (2) or the lane (3)."""

    def execute(core: Core, x: Operands) -> None:
        rows, indices = _read_groups(core, x, x.lane_count, identity)
        if not len(rows):
            return
        lanes = find_index(rows, axis=1)
        bits = rows[np.arange(len(rows)), lanes].view(f"u{x.dtype.itemsize}")
        best = int(find_index(bits.view(x.dtype)))
        index = best * x.lane_count + int(lanes[best])
        core.registers["MAX.MIN.CNT"] = int(bits[best]) | index << 8 * x.dtype.itemsize
        if x.mode < 2:
            _write_results(core, x.dst, 2 * indices + x.mode, bits)
            _write_results(core, x.dst, 2 * indices + 1 - x.mode, lanes.astype(bits.dtype))
        else:
            _write_results(core, x.dst, indices, bits if x.mode == 2 else lanes.astype(np.uint32))

    return execute


def compress(core: Core, x: Operands) -> None:
    """Pack the elements that a pattern selects: bits in UB (0), every second (1, 2), every fourth (3 to 6), all (7)."""
    lanes = _get_unmasked_lanes(x, x.lane_count if x.element_count is None else x.element_count)
    core.registers["RSVD.CNT"] = 0
    if not lanes.element_count:
        return
    repeats, positions = _enumerate_lanes(lanes)
    if x.pattern == 0:
        bit_indices = repeats * x.src1_repeat * 8 * BLOCK_BYTES + positions
        bits = _view_elements(core, x.src1, np.dtype("u1"), int(bit_indices.max()) // 8 + 1)
        is_selected = np.unpackbits(bits, bitorder="little")[bit_indices].astype(bool)
    else:
        period, phase = (2, x.pattern - 1) if x.pattern < 3 else (4, x.pattern - 3) if x.pattern < 7 else (1, 0)
        is_selected = positions % period == phase
    values = _locate(core, x, "src0", lanes).read()[is_selected]
    _view_elements(core, x.dst, x.dtype, len(values))[:] = values
    core.registers["RSVD.CNT"] = len(values)


def gather(core: Core, x: Operands) -> None:
    """`offsets` has a 32-bit byte offset from `base` for each lane."""
    lanes = _get_lanes(x)
    if len(positions := _get_positions(lanes)):
        offsets = _view_elements(core, x.offsets, np.dtype("u4"), int(positions[-1]) + 1)[positions].astype(np.int64)
        indices, end = _compute_indices(lanes, x.dtype.itemsize, 1, x.dst_repeat)
        source = _view_unaligned(core, x.base, x.dtype, int(offsets.max()) // x.dtype.itemsize + 1)
        _view_elements(core, x.dst, x.dtype, end)[indices] = source[offsets // x.dtype.itemsize]


def set_address_registers(core: Core, x: Operands) -> None:
    core.registers["VA", 8 * x.register + x.index] = x.first
    core.registers["VA", 8 * x.register + x.index + 1] = x.second


def transpose(core: Core, x: Operands) -> None:
    """Transpose the 16 blocks whose addresses are in two address registers. Of bytes, it takes half of each block."""
    if not x.repeat:
        return
    row_bytes = BLOCK_BYTES // 2 if x.dtype.itemsize == 1 else BLOCK_BYTES

    def locate_rows(register: int, stride: int, half: int) -> tuple[np.ndarray, np.ndarray]:
        """Return UB as rows, and the index of each of the 16 rows of each repeat."""
        addresses = np.array([core.registers["VA", 8 * register + row] for row in range(16)])
        if (misaligned := addresses[addresses % BLOCK_BYTES != 0]).size:
            raise SimulationError(f"UB address {misaligned[0]:#x} is not a multiple of {BLOCK_BYTES}")
        repeats = np.arange(x.repeat) + (x.repeat == 1)  # with one repeat, the stride is an offset
        indices = addresses // BLOCK_BYTES + stride * repeats[:, None]
        blocks = core.view_local("UB", 0, (int(indices.max()) + 1, BLOCK_BYTES), (BLOCK_BYTES,))
        start = row_bytes * half % BLOCK_BYTES
        return blocks[:, start : start + row_bytes], indices

    source, source_indices = locate_rows(x.src0, x.src0_repeat, x.src0_half)
    target, target_indices = locate_rows(x.dst, x.dst_repeat, x.dst_half)
    transposed = np.ascontiguousarray(source[source_indices].view(x.dtype).transpose(0, 2, 1))
    # Repeats may overlap, as in the library's 64-bit transpose. NumPy assigns the last value of a repeated index.
    target[target_indices.ravel()] = transposed.view(np.uint8).reshape(-1, row_bytes)


def count_repeats(x: Operands) -> int:
    return x.repeat if x.element_count is None else -(-x.element_count // x.lane_count)


def count_long_repeats(x: Operands) -> int:
    """Return the work of an instruction whose count mode gives the length of each repeat, in repeats."""
    return x.repeat * (1 if x.element_count is None else -(-x.element_count * x.dtype.itemsize // REPEAT_BYTES))
