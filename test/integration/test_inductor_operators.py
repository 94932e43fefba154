"""Operators and scalar arithmetic for which upstream Inductor differs from eager."""

import math

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, check, compare_with_eager, fresh_compile


def test_floor_division_of_floats(each_emitter):
    def fn(x, y):
        return x // y, x // 0.2, torch.div(x, -0.2, rounding_mode="floor"), 1 / (x // y)

    values = torch.tensor([2.0, 0.2, -0.2, 1.0, -3.0, 7.5, 0.0, -0.0, math.inf, -math.inf, math.nan])
    run = check(fn, values[:, None], values)
    assert run.outputs[0][0, 1] == 9
    torch.testing.assert_close(run.outputs[0].cpu(), values[:, None] // values, rtol=0, atol=0, equal_nan=True)


@pytest.mark.skipif(DEVICE == "cuda", reason="eager multiplies by the reciprocal on CUDA")
def test_rounded_quotient_by_a_constant_is_exact(each_emitter):
    def fn(x):
        return (x / 41).floor(), (x / 41 + 1).int(), torch.div(x, 41, rounding_mode="trunc")

    multiples = torch.arange(20.0)
    assert check(fn, multiples * 41).outputs[0].tolist() == multiples.tolist()


def test_any_and_all_of_uint8(each_emitter):
    def fn(x):
        return x.any(1), x.any(), x.any((0, 1), keepdim=True), x.all(1), x.any(0) * 200 + 100

    check(fn, torch.tensor([[0, 3], [0, 0], [1, 2]], dtype=torch.uint8))


@pytest.mark.parametrize(
    ("dtype", "bounds"), [(torch.int8, (-500, 500)), (torch.int8, (None, 300)), (torch.uint8, (-1, 100))], ids=str
)
def test_clamp_with_a_bound_outside_the_type(dtype, bounds):
    def fn(x):
        return x.clamp(*bounds) + 1

    x = torch.tensor([0, 3, 100, 120], dtype=dtype)
    try:
        fn(x.to(DEVICE))
    except RuntimeError:  # eager raises in some versions
        with fresh_compile(), pytest.raises(RuntimeError, match="overflow"):
            torch.compile(fn, fullgraph=True)(x.to(DEVICE))
    else:
        check(fn, x, eager=["clamp"])


@pytest.mark.parametrize(
    ("mode", "scale_factor"),
    [
        ("nearest", (1.2, 2.0)),
        ("nearest", (2.1,)),
        ("linear", (1.2,)),
        ("bilinear", (2.1, 1.2)),
        ("bicubic", (1.1, 1.1)),
        ("trilinear", (1.2, 2.0, 1.1)),
    ],
    ids=str,
)
def test_interpolation_that_keeps_or_doubles_a_size(mode, scale_factor):
    x = torch.randn(1, 2, *(4, 3, 5)[: len(scale_factor)], requires_grad=True)
    check(lambda x: F.interpolate(x, scale_factor=scale_factor, mode=mode) * 2, x, eager=["interpolate"])


def test_interpolation_by_an_integer_is_generated():
    check(lambda x: F.interpolate(x, scale_factor=(1.0, 2.0)), torch.randn(1, 2, 4, 3, requires_grad=True))


@pytest.mark.parametrize(
    "compute", [lambda n: round(n, -1), lambda n: n % 2.5 + 1, lambda n: n // 0.2], ids=["round", "mod", "floordiv"]
)
def test_arithmetic_on_a_dynamic_size(compute):
    def fn(x):
        return x * compute(len(x))

    compiled = check(fn, torch.randn(17), dynamic=True).compiled
    for size in (14, 15, 25):
        compare_with_eager(compiled, fn, (torch.randn(size),))


def test_same_padding_with_dynamic_sizes(each_emitter):
    def fn(x):
        rows, columns = (max((math.ceil(size / 2) - 1) * 2 + 3 - size, 0) for size in x.shape[-2:])
        return F.pad(x, [columns // 2, columns - columns // 2, rows // 2, rows - rows // 2]) * 2

    compare_with_eager(check(fn, torch.randn(2, 3, 9, 11), dynamic=True).compiled, fn, (torch.randn(2, 3, 8, 12),))


def test_cpu_scalar_computed_in_the_graph(each_emitter):
    def fn(x):
        count = torch.tensor(x.shape).prod()
        lengths = torch.arange(3.0).cumsum(0)
        return x.sum() / count, count * x, torch.where(x > 0, x, lengths[2]), x @ x.T + count.float()

    check(fn, torch.randn(4, 6), eager=["mm", "cumsum"])


def test_cpu_scalar_as_the_value_of_an_update(each_emitter):
    def fn(x):
        put = x.index_put((torch.arange(6),), torch.tensor(2.0, dtype=x.dtype), accumulate=True)
        return put, x.view(3, 2).index_fill(0, torch.arange(2, device=x.device), torch.tensor(3.0))

    check(fn, torch.randn(6))
