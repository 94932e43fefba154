"""Generated kernels, compiled by the Ascend compiler and executed on the simulator."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from harness import check, fresh_compile
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from torch_npu._inductor.simulator import dtypes

SPECIAL_VALUES = torch.tensor([0.0, -0.0, 1, -1, 0.5, 3, -3, -2.5, math.inf, -math.inf, math.nan])
TEMPLATES = {"max_autotune_gemm_backends": "TRITON"}


def create_half(*shape):
    return torch.randn(shape).bfloat16()


CASES = {
    "pointwise": (lambda x, y: torch.where(x > y, F.gelu(x), y.exp()), [(37, 100), (100,)]),
    "transpose": (lambda x, y: x.t() + y, [(50, 70), (70, 50)]),
    "softmax": (lambda x: x.softmax(-1), [(45, 300)]),
    "argmax": (lambda x: x.max(-1), [(20, 130)]),
    "column sum": (lambda x: x.sum(0), [(500, 40)]),
    "scan": (lambda x: x.cumsum(-1), [(20, 90)]),
    "matmul epilogue": (lambda a, b, bias: F.linear(a, b, bias).relu(), [(70, 200), (48, 200), (48,)]),
    "attention": (
        lambda q, k, v: flex_attention(q, k, v, lambda s, b, h, i, j: s + (i - j) / 64),
        [(1, 2, 96, 32)] * 3,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_kernel_family(name, simulator):
    fn, shapes = CASES[name]
    run = check(fn, *(create_half(*shape) for shape in shapes), options=TEMPLATES)
    assert simulator.call_count == len(run.get_calls("triton")) > 0


@triton.jit
def transpose_tile(x, output):
    rows, columns = tl.arange(0, 4), tl.arange(0, 16)
    tl.store(
        output + columns[:, None] * 4 + rows[None, :], tl.trans(tl.load(x + rows[:, None] * 16 + columns[None, :]))
    )


def test_transpose_with_overlapping_repeats():
    x, output = torch.randint(-(2**62), 2**62, (4, 16)).npu(), torch.empty(16, 4, dtype=torch.int64).npu()
    transpose_tile[(1,)](x, output)
    assert torch.equal(output, x.t())


@triton.jit
def sum_columns(x, output):
    rows, columns = tl.arange(0, 30), tl.program_id(0) * 128 + tl.arange(0, 128)
    tl.store(output + columns, tl.sum(tl.load(x + rows[:, None] * 256 + columns[None, :]), 0).to(tl.bfloat16))


def test_double_buffer_at_address_zero():
    x, output = torch.randint(1, 8, (30, 256)).float().npu(), torch.empty(256, dtype=torch.bfloat16).npu()
    sum_columns[(2,)](x, output)
    assert torch.equal(output.float(), x.sum(0))


def test_bias_that_ends_inside_a_block():
    check(
        lambda a, b, bias: F.linear(a, b, bias).relu(),
        *map(torch.randn, [(64, 32), (100, 32), (100,)]),
        options=TEMPLATES,
    )


def test_narrowing_an_integer_wraps():
    check(lambda x: (x.int(), x.short()), torch.randint(-(2**40), 2**40, (100,)))


def test_attention_mask_is_aligned_in_ub():
    def add_bias(score, batch, head, query, key):
        return score + (head + 1) * key / 1000

    def attend(q, k, v):
        return flex_attention(q, k, v, add_bias, masks[q.device.type], kernel_options={"MASK_MODE": "in"})

    masks = {x: create_block_mask(lambda b, h, q, k: k > 300 + q, 1, 1, 5, 1100, device=x) for x in ("cpu", "npu")}
    check(attend, create_half(1, 4, 5, 32), create_half(1, 4, 1100, 32), create_half(1, 4, 1100, 32))


def assert_relatively_close(name, *args, rtol):
    function = getattr(torch, name)
    with fresh_compile() as calls:
        actual = torch.compile(function)(*(arg.npu() for arg in args)).cpu()
    assert [call.kind for call in calls] == ["triton"]
    torch.testing.assert_close(actual, function(*args), rtol=rtol, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["log1p", "tanh", "atan", "asin", "asinh", "atanh"])
def test_function_is_accurate_near_zero(name):
    x = torch.randn(8, 30) * torch.logspace(-12, 2, 8)[:, None]
    assert_relatively_close(name, torch.cat([x.flatten(), SPECIAL_VALUES]), rtol=1e-6)


@pytest.mark.parametrize("name, rtol", [("pow", 1e-6), ("atan2", 1e-6), ("fmod", 0), ("remainder", 0)])
def test_binary_function_of_zeros_and_infinities(name, rtol):
    assert_relatively_close(name, *torch.cartesian_prod(SPECIAL_VALUES, SPECIAL_VALUES).t().contiguous(), rtol=rtol)


def test_fmod_is_exact_for_large_quotients():
    dividends = torch.randn(6, 50) * torch.logspace(0, 10, 6)[:, None]
    assert_relatively_close("fmod", dividends.flatten(), torch.rand(300) + 0.1, rtol=0)


@pytest.mark.parametrize("target, dtype", [("bf16", torch.bfloat16), ("f16", torch.float16)])
def test_conversion_rounds_to_nearest_even(target, dtype):
    x = torch.cat([torch.randn(1000) * torch.logspace(-42, 38, 1000), SPECIAL_VALUES, torch.tensor([257.0, 259.0])])
    with np.errstate(all="ignore"):
        actual = torch.from_numpy(dtypes.convert(x.numpy(), target)).view(dtype)
    torch.testing.assert_close(actual, x.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "rounding, expected", {"r": [2, -2, 0], "a": [3, -3, 0], "f": [2, -3, 0], "c": [3, -2, 1], "z": [2, -2, 0]}.items()
)
def test_conversion_to_integers_saturates(rounding, expected):
    x = np.array([2.5, -2.5, 0.25, 1e10, -math.inf, math.nan], np.float32)
    assert dtypes.convert(x, "s32", rounding).tolist() == [*expected, 2**31 - 1, -(2**31), 0]
