"""`ValueRanges` computes ranges that contain every value, and its rewrites preserve every value."""

import itertools
import random

import pytest
import torch
from ir_evaluator import Evaluator, build_cumsum, build_load, build_reduce, iterate_points

from torch_npu._inductor.codegen.ir import ops
from torch_npu._inductor.codegen.ir.nodes import Axis, Index, transform, walk
from torch_npu._inductor.codegen.passes.value_ranges import ValueRanges, to_range_condition

ROWS, COLUMNS = Axis(4), Axis(5)
POINTS = list(iterate_points([ROWS, COLUMNS]))
# The boundaries of int32, of int64 and of the saturation.
BOUNDARIES = [sign * (2**bits + delta) for bits in (29, 30, 31, 32, 62) for delta in (-1, 0, 1) for sign in (1, -1)]


def choose_integer(rng):
    return rng.choice(BOUNDARIES) if rng.random() < 0.3 else rng.randint(-9, 9)


def create_evaluator(rng):
    int8_values = [-128, 127, *(rng.randint(-128, 127) for _ in range(3))]
    return Evaluator({"int64": [choose_integer(rng) for _ in range(20)], "int8": int8_values})


def build_random_leaf(rng):
    row_stride, column_stride, offset = rng.randint(-3, 3), rng.randint(-3, 3), choose_integer(rng)
    return rng.choice(
        [
            ops.const(offset, torch.int64),
            ops.index(row_stride * ROWS + offset),
            ops.index(row_stride * ROWS + column_stride * COLUMNS + offset),
            build_load("int64", rng.choice([ROWS, COLUMNS + 4, 5 * ROWS + COLUMNS]), torch.int64),
            ops.cast(build_load("int8", COLUMNS, torch.int8), torch.int64),
        ]
    )


def build_random_comparison(rng, depth):
    return ops.op(rng.choice(ops.COMPARISONS), build_random_value(rng, depth), build_random_value(rng, depth))


def build_random_value(rng, depth):
    """Return an int64 expression whose operations are all defined."""
    if depth == 0:
        return build_random_leaf(rng)
    a, b = build_random_value(rng, depth - 1), build_random_value(rng, rng.randrange(depth))
    binary = ["add", "sub", "mul", "maximum", "minimum", "and"]
    match name := rng.choice([*binary, "neg", "abs", "truncdiv", "rem", "shr", "where", "cast", "reduce", "scan"]):
        case "neg" | "abs":
            return ops.op(name, a)
        case "truncdiv" | "rem":
            return ops.op(name, a, ops.index(rng.choice([ROWS + 1, COLUMNS + 3, -2 - COLUMNS, 7, 2**32])))
        case "shr":
            return ops.op(name, a, ops.index(rng.choice([ROWS, 33])))
        case "where":
            return ops.where(build_random_comparison(rng, depth - 1), a, b)
        case "cast":
            return ops.cast(ops.cast(a, rng.choice([torch.int8, torch.uint8, torch.int32])), torch.int64)
        case "reduce":
            return build_reduce(rng.choice(["sum", "max", "min"]), a, COLUMNS)
        case "scan":
            return build_cumsum(a, COLUMNS)
    return ops.op(name, a, b)


def rewrite(value, **options):
    return transform([value], ValueRanges(**options))[value]


def assert_same_values(actual, expected, evaluator):
    assert actual.dtype == expected.dtype
    assert [evaluator.evaluate(actual, x) for x in POINTS] == [evaluator.evaluate(expected, x) for x in POINTS]


@pytest.mark.parametrize("seed", range(4))
def test_range_contains_every_value(seed):
    rng = random.Random(seed)
    for _ in range(80):
        ranges, evaluator = ValueRanges(), create_evaluator(rng)
        for value in walk([build_random_value(rng, rng.randint(1, 3))]):
            low, high = ranges.get_range(value)
            assert all(low <= evaluator.evaluate(value, point) <= high for point in iterate_points(value.axes))


@pytest.mark.parametrize("saturate", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_narrowing_preserves_values(seed, saturate):
    rng = random.Random(seed)
    for _ in range(40):
        for value in (build_random_value(rng, rng.randint(1, 3)), build_random_comparison(rng, rng.randint(0, 1))):
            assert_same_values(rewrite(value, saturate=saturate), value, create_evaluator(rng))


@pytest.mark.parametrize("name", ops.COMPARISONS)
def test_saturated_comparison_is_exact_at_the_boundaries(name):
    left, right = Axis(len(BOUNDARIES)), Axis(len(BOUNDARIES))
    evaluator, a = Evaluator({"x": BOUNDARIES}), build_load("x", left, torch.int64)
    for b in (build_load("x", right, torch.int64), ops.const(2**29 - 1, torch.int64), ops.index(1 - right)):
        original = ops.op(name, a, b)
        narrowed = rewrite(original, saturate=True)
        comparisons = [value for value in walk([narrowed]) if ops.is_op(value, *ops.COMPARISONS)]
        assert all(value.args[0].dtype != torch.int64 for value in comparisons)
        for point in iterate_points(original.axes):
            assert evaluator.evaluate(narrowed, point) == evaluator.evaluate(original, point)


@pytest.mark.parametrize("name", ops.COMPARISONS)
def test_comparison_folds_only_if_it_is_constant(name):
    for limit in range(-1, 6):
        comparison = ops.op(name, ops.index(ROWS), limit)
        results = {Evaluator({}).evaluate(comparison, point) for point in POINTS}
        expected = ops.const(*results, torch.bool) if len(results) == 1 else comparison
        assert rewrite(comparison, narrow=False) is expected


def test_range_of_an_affine_index_is_exact():
    assert ValueRanges().get_range(ops.index(10 - 3 * ROWS + 2 * COLUMNS)) == (1, 18)


@pytest.mark.parametrize("factor, dtype", [(2**29, torch.int32), (2**30, torch.int64)])
def test_operation_narrows_only_if_its_result_fits(factor, dtype):
    maximum = rewrite(ops.maximum(ops.index(factor * ROWS), ops.index(COLUMNS)))
    assert [value.dtype for value in walk([maximum]) if ops.is_op(value, "maximum")] == [dtype]


@pytest.mark.parametrize("name", ["lt", "le", "gt", "ge"])
def test_range_condition_is_equivalent(name):
    for stride, limit in itertools.product([-3, -1, 1, 2], range(-7, 8)):
        comparison = ops.op(name, ops.index(stride * COLUMNS + 1), limit)
        condition = to_range_condition(comparison)
        assert condition.name in ("lt", "ge") and condition.args[0] is Index(torch.int64, COLUMNS)
        assert_same_values(condition, comparison, Evaluator({}))
