"""The semantics of copies between global memory and UB, and of scalar accesses."""

import numpy as np

from ..errors import SimulationError
from .core import BLOCK_BYTES, Core, Operands

MAX_LOCK_POLLS = 1 << 20


def _round_to_blocks(size: int) -> int:
    return -(-size // BLOCK_BYTES) * BLOCK_BYTES


def load_bursts(core: Core, x: Operands) -> None:
    """Each burst is padded to whole blocks: with PAD.VAL if it has padding, and otherwise with its first element."""
    if not x.burst_count or not x.burst_bytes:
        return
    left, right = x.left_padding * x.dtype.itemsize, x.right_padding * x.dtype.itemsize
    padded_bytes = _round_to_blocks(left + x.burst_bytes + right)
    # The compiler may load every second element as whole pairs.
    source = core.load_with_overrun(x.src, (x.burst_count, x.burst_bytes), (x.burst_bytes + x.src_gap,))
    target = core.view_local("UB", x.dst, (x.burst_count, padded_bytes), (padded_bytes + BLOCK_BYTES * x.dst_gap,))
    if left or right:
        target.view(x.dtype)[...] = core.registers["MOV.PAD.VAL"] % 2 ** (8 * x.dtype.itemsize)
    elif padded_bytes > x.burst_bytes:
        target.view(x.dtype)[...] = np.ascontiguousarray(source[:, : x.dtype.itemsize]).view(x.dtype)
    target[:, left : left + x.burst_bytes] = source


def store_bursts(core: Core, x: Operands) -> None:
    if x.burst_count and x.burst_bytes:
        source_stride = _round_to_blocks(x.burst_bytes) + BLOCK_BYTES * x.src_gap
        source = core.view_local("UB", x.src, (x.burst_count, x.burst_bytes), (source_stride,))
        core.store_global(source, x.dst, (x.burst_bytes + x.dst_gap,), x.control)


def get_block_layout(x: Operands) -> tuple[tuple[int, int], tuple[int], tuple[int]]:
    """Return the shape, source stride and destination stride, in bytes, of a copy whose operands count blocks."""
    size = BLOCK_BYTES * x.burst_blocks
    return (x.burst_count, size), (size + BLOCK_BYTES * x.src_gap,), (size + BLOCK_BYTES * x.dst_gap,)


def copy_within_ub(core: Core, x: Operands) -> None:
    shape, source_stride, target_stride = get_block_layout(x)
    if all(shape):
        core.view_local("UB", x.dst, shape, target_stride)[...] = core.view_local("UB", x.src, shape, source_stride)


# A scalar access returns the host address that the kernel's own load or store then uses.


def access_ub_scalar(core: Core, x: Operands) -> int:
    return core.local["UB"].view_rows("access", x.address, (x.size,), ()).ctypes.data


def load_global_scalar(core: Core, x: Operands) -> int:
    if core.memory.resolve(x.address)[0].is_lock:
        core.lock_poll_count += 1
        if core.lock_poll_count > MAX_LOCK_POLLS:
            raise SimulationError("a block waits for a lock that a later block holds, and blocks run one after another")
    return core.load_global(x.address, (x.size,)).ctypes.data


def store_global_word(core: Core, x: Operands) -> None:
    """Store a scalar past the scalar unit's cache."""
    data = np.array([x.value], np.uint64).view(np.uint8)[: x.dtype.itemsize]
    core.view_for_store((x.address + x.offset) % 2**64, data.shape)[...] = data


def load_global_word(core: Core, x: Operands) -> int:
    return int.from_bytes(core.load_global((x.address + x.offset) % 2**64, (x.dtype.itemsize,)).tobytes(), "little")


def store_global_scalar(core: Core, x: Operands) -> int:
    return core.view_for_store(x.address, (x.size,)).ctypes.data
