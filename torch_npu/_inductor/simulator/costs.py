"""The time for which each kind of instruction occupies its pipe."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from . import dtypes
from .coefficients import Costs
from .core import BLOCK_BYTES, REPEAT_BYTES, Operands
from .cube import FRACTAL_BYTES, ROWS
from .vector import count_repeats

BANK_GROUPS = 16


class Cost(NamedTuple):
    cycles: float
    latency: float = 0  # from the end of `cycles` until a dependent instruction can start


class Transfer(NamedTuple):
    """An access to global memory."""

    address: int
    burst_count: int
    burst_bytes: int


type CostFunction = Callable[[Operands, Costs], Cost]


def charge_repeats(coefficient: str, count: Callable[[Operands], int] = count_repeats) -> CostFunction:
    return lambda x, costs: charge_vector(count(x) * costs[coefficient], costs)


def charge_vector(cycles: float, costs: Costs) -> Cost:
    return Cost(max(cycles, costs["min_vector_instruction"]), costs["vector_latency"])


@functools.cache
def _get_conflict_fraction(*sources: tuple[int, int, int]) -> float:
    """Return the fraction of repeats in which both sources read one bank group. Each is a start and two strides."""
    if not all(repeat_stride for *_, repeat_stride in sources):  # an unchanged operand is read only once
        return 0
    conflict_count = 0
    for repeat in range(BANK_GROUPS):
        first, second = (
            {(start + repeat * repeat_stride + block * block_stride) % BANK_GROUPS for block in range(8)}
            for start, block_stride, repeat_stride in sources
        )
        conflict_count += bool(first & second)
    return conflict_count / BANK_GROUPS


def charge_two_sources(x: Operands, costs: Costs) -> Cost:
    conflicts = _get_conflict_fraction(
        (x.src0 // BLOCK_BYTES % BANK_GROUPS, x.src0_block, x.src0_repeat),
        (x.src1 // BLOCK_BYTES % BANK_GROUPS, x.src1_block, x.src1_repeat),
    )
    return charge_vector(count_repeats(x) * (costs["simple_repeat"] + conflicts * costs["bank_conflict_repeat"]), costs)


def count_copy_repeats(x: Operands) -> int:
    return x.burst_count * math.ceil(x.burst_blocks * BLOCK_BYTES / REPEAT_BYTES)


def get_burst_transfer(x: Operands, address: int) -> Transfer:
    if not (x.src_gap or x.dst_gap or x.burst_bytes % BLOCK_BYTES):
        return Transfer(address, 1, x.burst_count * x.burst_bytes)
    return Transfer(address, x.burst_count, x.burst_bytes)


def get_matrix_transfer(x: Operands) -> Transfer:
    return Transfer(x.src, x.matrix_count * x.rows, x.columns * x.dtype.itemsize)


def get_accumulator_transfer(x: Operands) -> Transfer:
    return Transfer(x.dst, x.m, x.n * dtypes.DTYPES[x.types[-1]].itemsize)


def charge_bursts(transfer: Transfer, bytes_per_cycle: float, latency: float, costs: Costs) -> Cost:
    burst_cycles = max(transfer.burst_bytes / bytes_per_cycle, costs["min_burst"])
    return Cost(max(transfer.burst_count * burst_cycles, costs["min_copy"]), latency)


def charge_load(x: Operands, costs: Costs) -> Cost:
    return charge_bursts(get_burst_transfer(x, x.src), costs["load_bytes_per_cycle"], costs["load_latency"], costs)


def charge_store(x: Operands, costs: Costs) -> Cost:
    return charge_bursts(get_burst_transfer(x, x.dst), costs["store_bytes_per_cycle"], costs["store_latency"], costs)


def charge_cube_copy(count_bytes: Callable[[Operands], int], latency: str) -> CostFunction:
    return lambda x, costs: Cost(count_bytes(x) / costs["cube_copy_bytes_per_cycle"], costs[latency])


def charge_operand_load(count_bytes: Callable[[Operands], int]) -> CostFunction:
    def charge(x: Operands, costs: Costs) -> Cost:
        rate = costs["l0a_bytes_per_cycle" if "L0A" in x.name else "l0b_bytes_per_cycle"]
        return Cost(count_bytes(x) / rate, costs["cube_latency"])

    return charge


def charge_product(x: Operands, costs: Costs) -> Cost:
    fractal_count = (
        math.ceil(x.m / ROWS) * math.ceil(x.n / ROWS) * math.ceil(x.k * x.dtype.itemsize * ROWS / FRACTAL_BYTES)
    )
    rate = costs["fp32_fractal_product" if x.types[0] == "f32" else "fractal_product"]
    return Cost(fractal_count * rate, costs["cube_latency"])
