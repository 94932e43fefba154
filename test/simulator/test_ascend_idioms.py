"""The forms that avoid the Ascend compiler's slow or wrong paths, checked in its own output."""

import math

import pytest
import torch
import torch.nn.functional as F
from harness import assert_no_scalar_loops, check, compare_with_eager
from torch import randn
from torch._inductor import config as inductor_config

from torch_npu._inductor.bench.fragments import rotate_pairs
from torch_npu._inductor.bench.workloads import rms_norm
from torch_npu._inductor.codegen.pipeline import override_plans
from torch_npu._inductor.codegen.planning.plan import PlanOverrides


def normalize_and_rotate(x, weight, cos, sin):
    y, output = rms_norm(x, weight), torch.empty_like(x)
    output[:, 0::2] = y[:, 0::2] * cos - y[:, 1::2] * sin
    output[:, 1::2] = y[:, 1::2] * cos + y[:, 0::2] * sin
    return output


# Each has a function, the shapes and dtype of its inputs, and a fragment of the expected kernel.
CASES = {
    "group sum": (lambda x: x.sum(1), [(2000, 192)], torch.float32, ", 8]), 1)"),
    "integer rows": (lambda x: x.argmax(1), [(300, 128)], torch.float32, "tl.trans"),
    "short integer row": (lambda x, y: x.argmin() + y.argmax(), [(3,), (2,)], torch.float32, ", 8])"),
    "reversed scan": (lambda x: x.flip(1).cumsum(1).flip(1), [(20, 300)], torch.float32, "tl.gather"),
    "long scan": (lambda x: x.abs().cumsum(0), [(5001,)], torch.float32, "extract_slice"),
    "square transposes": (lambda x: (x.t() * 2).exp().t() + x.t(), [(40, 40)], torch.float32, "tl.permute"),
    "packed bfloat16": (rotate_pairs, [(5, 33, 128), (33, 32), (33, 32)], torch.bfloat16, "tl.pointer_type"),
    "packed float16": (lambda x: F.max_pool2d(x, 3, 2, 1), [(2, 4, 20, 24)], torch.float16, "tl.pointer_type"),
    "interleaved": (normalize_and_rotate, [(50, 256), (256,), (50, 128), (50, 128)], torch.float32, "tl.gather"),
    "padded stride": (lambda x: F.pad(x[:, ::2], (1, 7)), [(9, 96)], torch.float32, "other=0"),
}


@pytest.mark.parametrize("name", CASES)
def test_idiom(name):
    fn, shapes, dtype, fragment = CASES[name]
    run = check(fn, *(randn(shape).to(dtype) for shape in shapes), tolerance_factor=4)
    assert fragment in "".join(run.sources)
    if name != "padded stride":
        assert_no_scalar_loops(run.calls)


def test_packed_pairs_of_a_tensor_that_starts_inside_a_word(monkeypatch):
    def multiply_pairs(x):
        return x[0::2] * x[1::2]

    x = randn(202).bfloat16()
    run = check(multiply_pairs, x[:200])
    compare_with_eager(run.compiled, multiply_pairs, [x[1:201]])
    monkeypatch.setattr(torch.npu.emulator, "simulate", False)
    compare_with_eager(run.compiled, multiply_pairs, [x[1:201]])


def test_scan_with_a_dynamic_stride():
    check(lambda x: x.cumsum(0), randn(190, 3), dynamic=True, tolerance_factor=4)


def test_int64_division_by_constants():
    limits = [-(2**63), 2**63 - 1, 0, -1, 12, -12, 2**48, -(2**32), 2**29, 1000003 * 2**40]
    x = torch.cat([torch.randint(-(2**63), 2**63 - 1, (900,)), torch.randint(-99, 99, (90,)), torch.tensor(limits)])
    assert_no_scalar_loops(check(lambda x: (x // 12, x % 1000003, x // 2**29), x).calls)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gelu_and_round_at_special_values(dtype):
    special = torch.tensor([math.nan, 0, 0.5, 1.5, -2.5, 30, -30, 8388609, 1e20, -1e20])
    x = torch.cat([randn(999) * 3, special]).to(dtype)
    check(lambda x: (F.gelu(x[:-5]), F.gelu(x[-5:]), F.gelu(x, approximate="tanh"), x.round()), x)
    assert torch.compile(F.gelu)(torch.full((9,), math.inf, dtype=dtype).npu()).isposinf().all()


def test_prefetched_scatter_copies_whole_rows():
    indices = torch.randint(50, (800,))
    with override_plans(PlanOverrides(scale=0.1, prefetches=True)):
        run = check(lambda x, y, i: x.index_add(0, i, y * 2), randn(50, 128), randn(800, 128), indices)
    assert_no_scalar_loops(run.calls, max_length=64)


def test_casts_to_bytes_wrap_without_a_transpose(simulator):
    def narrow(words, signed, unsigned, floats):
        wrapped = words.to(torch.int8), words.to(torch.uint8), signed * 3 + 100, (unsigned - 77) >> 1
        rounded = (floats * 3).to(torch.int8), floats.clamp(-128, 127).to(torch.int8)
        return *wrapped, *rounded, (signed + signed).float(), (unsigned * unsigned).to(torch.int8)

    words = torch.randint(-(2**31), 2**31, (3, 700), dtype=torch.int32)
    run = check(narrow, words, words.to(torch.int8), (words >> 8).to(torch.uint8), torch.randn(3, 700) * 150)
    assert simulator.called and all('overflow_mode="saturate"' in source for source in run.sources)


def test_masked_strided_load_is_not_reshaped_before_a_gather(simulator):
    check(lambda x: (x[:, 0] / 64 + 1).cumprod(0), randn(4097, 4), tolerance_factor=8)
    check(lambda x, y: torch.stack([x[:, ::3] + y, y], -1), randn(40, 750), randn(40, 250))
    assert simulator.called


def test_split_product_scan_stays_inside_ub(simulator):
    run = check(lambda x: (x / 64 + 1).cumprod(0), randn(9001, 40), tolerance_factor=8)
    assert simulator.called and len(run.calls) == 2


@inductor_config.patch(max_autotune_gemm_backends="TRITON")
def test_matmul_that_is_reduced_to_a_scalar(simulator):
    run = check(lambda a, b: (a @ b).amax((1, 2)).exp() > 200, randn(5, 6, 4), randn(5, 4, 3))
    assert simulator.called and len(run.calls) == 1


@pytest.mark.parametrize(
    "epilogue",
    [lambda y: y.flip(0), lambda y: (y, torch.maximum(y, y), y.neg().neg(), y.half())],
    ids=["flip", "repeated"],
)
@inductor_config.patch(max_autotune_gemm_backends="TRITON")
def test_product_that_is_stored_unchanged(simulator, epilogue):
    check(lambda a, b: epilogue(a @ b.t()), randn(140, 24), randn(17, 24))
    assert simulator.called
