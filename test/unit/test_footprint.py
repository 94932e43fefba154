"""The estimates of a tile's on-chip memory."""

import random

import pytest
import torch
from ir_evaluator import build_index, build_kernel, build_load, build_reduce

from torch_npu._inductor.codegen.ir import ops
from torch_npu._inductor.codegen.ir.nodes import Axis
from torch_npu._inductor.codegen.planning.footprint import Footprint, UbFootprint
from torch_npu._inductor.target.chips import get_ascend_chip

AXES = ROWS, COLUMNS = Axis(64), Axis(256)
INDEX = build_index(*AXES)
X = build_load("x", INDEX)
CHIP_910B, CHIP_950 = get_ascend_chip("Ascend910B3"), get_ascend_chip("Ascend950PR_9579")


def estimate_bytes(value, tiles=(4, 32), chip=None):
    """Return the footprint of a kernel that stores `value`: in UB if `chip` is given, and otherwise in registers."""
    kernel = build_kernel("y", INDEX if COLUMNS in value.axes else ROWS, value)
    footprint = UbFootprint(kernel, AXES, chip) if chip else Footprint(kernel, AXES)
    return footprint.estimate_bytes(dict(zip(AXES, tiles, strict=True)))


def build_random_value(rng, leaves):
    values = list(leaves)
    for _ in range(rng.randint(3, 12)):
        name, a, b = rng.choice(["add", "mul", "exp", "cast"]), rng.choice(values[-2:]), rng.choice(values)
        if name == "cast":
            values.append(ops.cast(a, torch.float64))
        else:
            values.append(ops.exp(a) if name == "exp" else ops.op(name, a, b))
    return values[-1]


def test_result_reuses_its_operand():
    assert estimate_bytes(ops.exp(ops.add(ops.exp(X), 1.0))) == 4 * 32 * 4


def test_operand_is_live_until_its_last_use():
    assert estimate_bytes(ops.mul(ops.exp(X), X)) == 4 * 32 * 8


def test_broadcast_operand_counts_only_its_own_axes():
    assert estimate_bytes(ops.add(X, build_load("bias", COLUMNS))) == 4 * 32 * 4 + 32 * 4


def test_reduction_accumulates_a_full_tile():
    assert estimate_bytes(ops.sub(X, build_reduce("sum", X, COLUMNS))) == 4 * 32 * 8


@pytest.mark.parametrize("seed", range(20))
def test_peak_matches_a_liveness_analysis(seed):
    result = build_random_value(random.Random(seed), [build_load(name, INDEX) for name in "abc"])
    values = build_kernel("y", INDEX, result).values

    def count_live_bytes(step):
        needed = {result, *(operand for value in values[step + 1 :] for operand in value.inputs)}
        return sum(value.dtype.itemsize for value in values[: step + 1] if value in needed)

    assert estimate_bytes(result) == 4 * 32 * max(map(count_live_bytes, range(len(values))))


@pytest.mark.parametrize("chip", [None, CHIP_910B, CHIP_950], ids=["registers", "910b", "950"])
def test_footprint_grows_with_the_tile(chip):
    rng = random.Random(0)
    leaves = [build_load("row", ROWS), build_load("transposed", build_index(COLUMNS, ROWS)), X]
    for _ in range(20):
        value = ops.add(build_random_value(rng, leaves), X)
        rows, columns = rng.randint(1, 32), rng.randint(2, 128)
        smaller = estimate_bytes(value, (rows, columns), chip)
        assert smaller < estimate_bytes(value, (2 * rows, columns), chip)
        assert smaller <= estimate_bytes(value, (rows, 2 * columns), chip)


@pytest.mark.parametrize(
    "value, chip, element_bytes",
    [
        pytest.param(X, CHIP_910B, 8 + 8, id="double_buffered_copies"),
        pytest.param(ops.exp(X), CHIP_910B, 8 + 4 + 8, id="result"),
        pytest.param(ops.op("erf", X), CHIP_910B, 8 + 4 + 12 + 8, id="scratch"),
        pytest.param(build_load("x", build_index(COLUMNS, ROWS)), CHIP_910B, 16 + 8, id="transposed"),
        pytest.param(ops.exp(build_load("x", 3 * INDEX)), CHIP_910B, 64 + 32 + 8, id="strided_910b"),
        pytest.param(ops.exp(build_load("x", 3 * INDEX)), CHIP_950, 16 + 4 + 8, id="strided_950"),
    ],
)
def test_ub_bytes_per_element(value, chip, element_bytes):
    assert estimate_bytes(value, chip=chip) == 4 * 32 * element_bytes


@pytest.mark.parametrize("dtype, padded_length", [(torch.float32, 24), (torch.float16, 32)])
def test_ub_rows_are_padded_to_32_bytes(dtype, padded_length):
    value = build_load("x", INDEX, dtype)
    assert estimate_bytes(value, (4, 17), CHIP_910B) == 4 * padded_length * 4 * dtype.itemsize
