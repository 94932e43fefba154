"""Scans along any axis, with fused prologues and epilogues."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from cases import SEEDS, create_random_shape, create_random_tensor
from harness import assert_no_scalar_loops, check, compare_with_eager
from sympy import Integer
from torch._higher_order_ops import associative_scan

from torch_npu._inductor.bench.workloads import top_p
from torch_npu._inductor.codegen.planning.ascend_tiling import AscendTilePlanner
from torch_npu._inductor.codegen.planning.gpu import GpuTilePlanner
from torch_npu._inductor.codegen.planning.plan import Split

SCANS = {
    "cumsum": lambda x, axis: x.cumsum(axis),
    "cumprod": lambda x, axis: (x / 64 + 1 if x.is_floating_point() else 1 - (x % 2 == 0) * 2).cumprod(axis),
    "logcumsumexp": lambda x, axis: (x * 1.0).logcumsumexp(axis),
    "cummax": lambda x, axis: x.cummax(axis).values,
    "cummin": lambda x, axis: sum(x.cummin(axis)),
}
PROLOGUES = [
    lambda x, axis: x,
    lambda x, axis: x * 2 + 1,
    lambda x, axis: x.flip(axis),
    lambda x, axis: x - x.amax(axis, True) + 3,
]
EPILOGUES = [
    lambda y, axis: y,
    lambda y, axis: y.flip(axis) + 1,
    lambda y, axis: y.abs().sum(axis),
    lambda y, axis: y.amax(0),
    lambda y, axis: y * 2 - y.amin(axis, True),
]


@pytest.mark.parametrize("seed", range(2 * len(SEEDS)))
def test_random_scan_and_layout(each_target, seed):
    rng = random.Random(seed)
    scan, prologue, epilogue = list(SCANS.values())[seed % len(SCANS)], rng.choice(PROLOGUES), rng.choice(EPILOGUES)
    shape = create_random_shape(
        rng, rng.randint(1, 4), long_lengths=(63, 64, 65, 255, 257, 1024, 1025, 4097), max_numel=30_000
    )
    axis = rng.choice([shape.index(max(shape))] * 2 + [rng.randrange(len(shape))])
    dtype = rng.choice([torch.float32, torch.float32, torch.bfloat16, torch.int32, torch.int64])
    x = create_random_tensor(rng, shape, dtype)
    # Eager accumulates a float scan in float64 on a CPU; a long scan in fp32 has more rounding error.
    check(
        lambda x: epilogue(scan(prologue(x, axis), axis), axis),
        x,
        dynamic=rng.random() < 0.25,
        tolerance_factor=8,
        expect_kernel=shape[axis] > 1,
    )


@pytest.mark.parametrize("axis", range(3))
def test_scan_without_a_reduction(each_target, axis):
    run = check(lambda x: torch.cumprod(x + 1, axis) + 1, torch.randn(3, 4, 5))
    assert len(run.calls) == 1
    assert_no_scalar_loops(run.calls)


@pytest.mark.parametrize("axis, shape", [(0, (8192, 4, 5)), (1, (3, 8192, 5)), (2, (3, 4, 8192))])
def test_scan_followed_by_a_reduction(each_target, axis, shape):
    check(
        lambda x: (torch.cumsum(x + 1, axis).sum(axis), torch.cumsum(x + 2, axis).sum(-1)),
        torch.randn(shape),
        tolerance_factor=4,
    )


def test_scan_among_four_permuted_axes(each_chip):
    check(lambda x: x.cumsum(1), torch.randn(6, 4, 7, 9)[1:, 1:, 1:, 1:].permute(2, 0, 3, 1))


def test_integer_scans_promote_and_are_exact(each_target):
    x = torch.randint(2**30, 2**31 - 1, (3, 500), dtype=torch.int32)
    run = check(lambda x: (x.cumsum(1), x.cumsum(0, dtype=torch.int32), (x % 3 + 1).cumprod(1)), x)
    assert run.outputs[0].dtype == torch.int64


@pytest.mark.parametrize("shape", [(1000,), (20, 300)])
def test_int64_cummax_and_cummin(each_target, shape):
    check(lambda x: (x.cummax(-1), x.cummin(-1).values), torch.randint(-(2**34), 2**34, shape))


def test_bool_cumsum_needs_no_int64_arithmetic(each_chip):
    assert_no_scalar_loops(check(lambda mask: mask.cumsum(1) - 1, torch.rand(20, 300) > 0.5).calls)


def test_scan_of_length_one(each_target):
    check(lambda mask: F.pad(mask.sum(1).cumsum(0), [1, 0]), torch.rand(1, 16384) > 0.5)


@pytest.mark.parametrize("axis", [0, 1])
def test_reverse_scan_is_one_kernel(each_chip, axis):
    run = check(lambda x: x.flip(axis).cumsum(axis).flip(axis), torch.randn(150, 300), tolerance_factor=4)
    assert len(run.calls) == 1
    assert_no_scalar_loops(run.calls)


def test_softmax_into_cumsum(each_target):
    run = check(lambda x: x.softmax(0).cumsum(0).square().sum(0), torch.randn(300, 70), tolerance_factor=4)
    assert each_target == "dvm" or len(run.calls) == 1


def test_top_p(each_target):
    logits = (torch.randn(4, 20_000) * 4).sort(descending=True).values
    check(top_p, logits)


@pytest.mark.parametrize("name", SCANS)
@pytest.mark.parametrize("shape, axis", [((400_003,), 0), ((9_001, 40), 0)])
def test_scan_with_few_rows_is_split(each_chip, name, shape, axis):
    run = check(lambda x: SCANS[name](x, axis), torch.randn(shape) / 8, tolerance_factor=40)
    assert len(run.calls) == 2
    assert_no_scalar_loops(run.calls)


@pytest.mark.parametrize("shape", [(1000,), (1000, 8)])
@pytest.mark.parametrize("name", SCANS)
def test_split_size_that_is_not_a_multiple_of_the_tile(each_chip, name, shape, monkeypatch):
    def select_splits(planner, plan):
        return dict.fromkeys(planner.analysis.scan_axes, Split(4, Integer(300)))

    for planner_class in (AscendTilePlanner, GpuTilePlanner):
        monkeypatch.setattr(planner_class, "select_splits", select_splits)
    assert len(check(lambda x: SCANS[name](x, 0), torch.randn(shape), tolerance_factor=8).calls) == 2


@pytest.mark.parametrize("axis", [0, 1])
def test_infinities_and_nan(each_target, axis):
    x = torch.randn(600, 600)
    x[5, 5], x[300, 5], x[5, 300], x[70, 80], x[:9, 100], x[100, :9] = (
        math.inf,
        *[-math.inf] * 2,
        math.nan,
        *[-math.inf] * 2,
    )
    check(
        lambda x: (x.cumsum(axis), x.logcumsumexp(axis), x.cummax(axis), x.round().cummin(axis)),
        x[:310, :310],
        tolerance_factor=4,
    )


@pytest.mark.parametrize("name", ["cumsum", "cumprod", "logcumsumexp", "cummax"])
def test_gradients(each_target, name):
    check(
        lambda x: SCANS[name](x, 1),
        torch.randn(5, 37, 6, requires_grad=True),
        eager=["scatter", "cat"],
        tolerance_factor=8,
    )


@pytest.mark.parametrize("shape, axis", [((3, 700, 20), 1), ((5, 3000), 1), ((150_000,), 0)])
@pytest.mark.parametrize("reverse", [False, True])
def test_associative_scan_of_a_recurrence(each_target, shape, axis, reverse):
    def compose(first, second):
        return first[0] * second[0], first[1] * second[0] + second[1]

    def scan_associatively(decay, increment):
        mode = "pointwise" if torch.compiler.is_compiling() else "generic"
        return associative_scan(compose, (decay, increment), axis, reverse=reverse, combine_mode=mode)[1]

    def scan_by_doubling(decay, increment):
        state = [x.flip(axis) if reverse else x.clone() for x in (decay, increment)]
        for step in (2**i for i in range((shape[axis] - 1).bit_length())):
            early, late = ([x.narrow(axis, start, shape[axis] - step) for x in state] for start in (0, step))
            state = [torch.cat([x.narrow(axis, 0, step), y], axis) for x, y in zip(state, compose(early, late))]
        return state[1].flip(axis) if reverse else state[1]

    def compute_recurrence(decay, increment):
        return (scan_associatively if torch.compiler.is_compiling() else scan_by_doubling)(
            decay, increment
        ).contiguous()

    run = check(compute_recurrence, torch.rand(shape) * 0.1 + 0.9, torch.randn(shape), tolerance_factor=4)
    assert_no_scalar_loops(run.calls)


def test_scan_over_axes_that_do_not_merge(each_target):
    check(lambda x: x.t().flatten().cumsum(0), torch.rand(100, 7), tolerance_factor=4)


def test_symbolic_length(each_target):
    def compute_scans(x):
        return x.cumsum(0), x.flip(0).cummax(0).values

    run = check(compute_scans, torch.rand(3000), dynamic=True, tolerance_factor=8)
    for length in (2, 4097, 50_001):
        with torch.compiler.set_stance("fail_on_recompile"):
            compare_with_eager(run.compiled, compute_scans, [torch.rand(length)], tolerance_factor=8)


def test_one_long_row_of_64_bit_values(each_chip):
    check(lambda x: x.cumsum(0) - x.max(), torch.randint(-(2**40), 2**40, (30_000,)))
