"""The cycles of the instructions that the Ascend compiler emits for each operation.

The instruction counts were read from the simulator's traces for a 910B. docs/simulator.md has the published rates.
"""

import functools
import math
from typing import NamedTuple

import torch

from ...target.chips import AscendChip
from ..ir import ops
from ..ir.nodes import Const, Function, Op, Value, walk
from ..ir.reductions import get_simple_kind

LANE_COUNT = 64  # the fp32 elements of one repeat of an instruction
LATENCY = 24  # between two dependent instructions
STALL_CYCLES = 60  # for the scalar unit to wait for the vector unit, and to resume it
SCALAR_ELEMENT_CYCLES = 34  # per element of an operation that has no vector instruction
MIN_GROUP_SUM_ROWS = 16
INTEGER_ROW_CYCLES = 300  # for the scalar unit to finish the reduction of one row of integers
# One side of a transposed tile must be a multiple of this. Otherwise the compiler pads the rows of the source and of
# the result differently, and an operation in place overwrites its own input.
TRANSPOSE_ALIGNMENT = 16


class OperationCost(NamedTuple):
    instruction_count: float
    cycles: float  # per repeat, without bank conflicts
    conflict_count: float = 0  # the instructions that read two tiles, which may lie in the same banks
    stall_count: float = 0

    def add(self, other: "OperationCost", factor: float = 1) -> "OperationCost":
        return OperationCost(*(a + b * factor for a, b in zip(self, other)))

    def get_cycles(self, element_count: int, conflict_probability: float = 1) -> float:
        repeat_cycles = -(-element_count // LANE_COUNT) * (self.cycles + self.conflict_count * conflict_probability)
        return repeat_cycles + self.instruction_count * LATENCY + self.stall_count * STALL_CYCLES


FREE, UNARY, BINARY, SELECTION = (
    OperationCost(0, 0),
    OperationCost(1, 1),
    OperationCost(1, 1, 1),
    OperationCost(2, 2, 0, 1),
)
_FUNCTION_COSTS = {
    **dict.fromkeys(("exp", "log", "sqrt"), OperationCost(1, 2)),
    **dict.fromkeys(("exp2", "log2"), OperationCost(2, 3)),
    **dict.fromkeys(("div", "div_rn"), OperationCost(1, 4)),
    **dict.fromkeys(("sin", "cos"), OperationCost(40, 42, 18)),
    "rsqrt": OperationCost(3, 7),
    "round": OperationCost(4, 4, 1),
    "erf": OperationCost(26, 28, 11),
    "pow": OperationCost(80, 100, 30, 8),
    "truncdiv": OperationCost(30, 38, 8, 6),
    "xor": OperationCost(4, 7, 3),
    "where": SELECTION,
    "checked": OperationCost(10, 3, 1, 2),
    "bitcast": FREE,
}


def get_operation_cost(value: Op, chip: AscendChip) -> OperationCost:
    name, dtype = value.name, value.args[-1].dtype
    is_bitwise = name in ("cast", "bitcast", "checked", "where", "and", "or", "not")
    if dtype == torch.int64 and not is_bitwise and not chip.supports_int64_vectors:
        return OperationCost(0, SCALAR_ELEMENT_CYCLES * LANE_COUNT, 0, 1)
    if dtype == torch.bool and name != "checked":
        return SELECTION if name == "cast" else OperationCost(1, 0.1)
    if name in ops.COMPARISONS and name != "eq" and not dtype.is_floating_point:
        return OperationCost(3, 2, 1)
    has_one_tile = len(value.args) == 1 or any(isinstance(arg, Const) for arg in value.args)
    return _FUNCTION_COSTS.get(name, UNARY if has_one_tile and name not in ops.COMPARISONS else BINARY)


def get_total_cost(values: tuple[Value, ...], chip: AscendChip) -> OperationCost:
    """Return the cost of all operations that `values` depend on, if all have the same shape."""
    costs = (get_operation_cost(value, chip) for value in walk(values) if isinstance(value, Op))
    return functools.reduce(OperationCost.add, costs, FREE)


def is_group_sum(kind: str, dtype: torch.dtype, shape: list[int]) -> bool:
    """Return whether the reduction along the last dimension of `shape` should add groups of 8 elements."""
    *rows, width = shape
    has_regular_width = width % LANE_COUNT == 0 or width in (16, 32)
    has_many_rows = math.prod(rows) >= MIN_GROUP_SUM_ROWS and (len(rows) == 1 or rows[-1] % 8 == 0)
    return kind == "sum" and dtype == torch.float32 and has_regular_width and has_many_rows and width <= 1024


def is_transposed_reduction(dtype: torch.dtype, shape: list[int]) -> bool:
    """Return whether the reduction along the last dimension of `shape` should transpose the tile first."""
    *rows, width = shape
    has_regular_width = width % LANE_COUNT == 0 or (width % TRANSPOSE_ALIGNMENT == 0 and width <= 4 * LANE_COUNT)
    return dtype == torch.int32 and has_regular_width and bool(rows) and (len(rows) == 1 or rows[-1] % 8 == 0)


def estimate_reduction_cycles(count: int, width: int, is_last: bool, uses_groups: bool) -> float:
    """Return the cycles to reduce `count` rows of `width` elements: along the rows if `is_last`, else across them."""
    repeats = -(-width // LANE_COUNT)
    if not is_last:  # `count` is the length of the reduction
        step_count = count - 1 if repeats >= count else min(count - 1, 1.5 * math.log2(count))
        return 2 * (count - 1) * repeats + step_count * LATENCY
    fold_cycles = 2 * count * (repeats - 1) + LATENCY * (math.log2(repeats) * (1 if count == 1 or uses_groups else 1.5))
    return fold_cycles + (1.3 * count + 3 * LATENCY if uses_groups else 7 * count + LATENCY)


def estimate_outer_scan_cycles(step_count: int, lane_count: int) -> float:
    """Return the cycles of a cumulative sum or product along an outer dimension of `step_count` slices."""
    return step_count * max(BINARY.get_cycles(lane_count), 32)


class RowScan(NamedTuple):
    cycles: float
    run_length: int | None  # of the runs that are scanned in a transposed tile, or None for a scan by doubling


@functools.lru_cache(4096)
def plan_row_scan(combine: Function, shape: tuple[int, ...], chip: AscendChip) -> RowScan:
    """Return the fastest way to scan a tile along its last dimension."""
    *rows, length = shape
    element_count, item_count = math.prod(shape), len(combine.results)
    is_simple = get_simple_kind(combine) in ("sum", "prod")
    if length == 1 or (is_simple and chip.supports_last_axis_scan):
        return RowScan(4 * math.log2(length) * UNARY.get_cycles(element_count), None)
    combination = get_total_cost(combine.results, chip)
    # A gather takes an instruction for each row, unless the rows are dense.
    shift = OperationCost(3 if length % 8 == 0 else 3 * math.prod(rows), 14).add(SELECTION)
    step_cycles = combination.add(shift, item_count).get_cycles(element_count)
    options = [RowScan(math.ceil(math.log2(length)) * step_cycles, None)]
    for run_length in (length, 16, 32) if is_simple else ():
        (run_count, remainder), lane_count = divmod(length, run_length), element_count // run_length
        has_aligned_lanes = (run_count if run_count > 1 else rows[-1] if rows else 1) % 8 == 0
        if remainder or run_length % TRANSPOSE_ALIGNMENT or not has_aligned_lanes:
            continue
        cycles = OperationCost(4, 4).get_cycles(element_count) + estimate_outer_scan_cycles(run_length, lane_count)
        if run_count > 1:
            cycles += plan_row_scan(combine, (*rows, run_count), chip).cycles + shift.get_cycles(lane_count)
            cycles += combination.get_cycles(element_count)
            cycles += 4 * LATENCY * (math.prod(rows) - 1)  # the compiler transposes each row separately
        options.append(RowScan(cycles, run_length))
    return min(options, key=lambda option: option.cycles)
