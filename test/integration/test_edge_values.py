"""Lowerings and rewrites at edge values: overflow, infinities, empty axes, wrapping integers."""

import math

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, check, fresh_compile
from torch._inductor import config as inductor_config
from torch.nn.attention.flex_attention import flex_attention

from torch_npu._inductor import config, target

requires_emulator = pytest.mark.skipif(not target.is_emulated(), reason="a failed assertion is fatal on a device")


@pytest.fixture(params=["TRITON", "ATEN"])
def matmul_backend(request):
    with inductor_config.patch(max_autotune_gemm_backends=request.param), config.patch(dvm_matmul_fusion=True):
        yield


@pytest.mark.parametrize("optimizer_class", [torch.optim.SGD, torch.optim.Adam])
@pytest.mark.parametrize("fallback_list", ["", "allfallback"])
def test_eager_foreach_operator_runs_once(each_emitter, optimizer_class, fallback_list):
    parameters = [torch.ones(8, dtype=dtype, device=DEVICE) for dtype in (torch.float32, torch.float64)]
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    optimizer = optimizer_class(parameters, lr=0.25, foreach=True)
    with config.patch(fallback_list=fallback_list), fresh_compile() as calls:
        torch.compile(optimizer.step)()
    assert calls
    for parameter in parameters:
        torch.testing.assert_close(parameter, torch.full_like(parameter, 0.75), rtol=1e-5, atol=0)


def test_one_hot_is_generated(each_target):
    check(lambda labels: F.one_hot(labels, 16) * 2, torch.randint(16, (40,)))


def double_if_nonnegative(x):
    torch._assert_async((x >= 0).all(), 'x is "negative"\n')
    return x * 2


def test_passing_assertion_is_generated(each_target):
    check(double_if_nonnegative, torch.rand(8, 40))


@requires_emulator
def test_failing_assertion_reports_its_message(each_emitter):
    with fresh_compile(), pytest.raises(RuntimeError, match='x is "negative"'):
        torch.compile(double_if_nonnegative, fullgraph=True)(torch.randn(8, 40, device=DEVICE))


@pytest.mark.parametrize("rows", [1, 32])
def test_matmul_does_not_overflow_before_alpha(each_emitter, matmul_backend, rows):
    def compute_scaled_scores(c, q, k):
        return torch.baddbmm(c, q, k, beta=0, alpha=128**-0.5).relu(), torch.baddbmm(c - 2e4, q, k).relu()

    tensors = [torch.full(shape, 24.0).half() for shape in ((2, rows, 32), (2, rows, 128), (2, 128, 32))]
    run = check(compute_scaled_scores, *tensors)
    assert all(output.isfinite().all() for output in run.outputs)


def test_float32_epilogue_is_not_folded_into_half_addmm(each_emitter, matmul_backend):
    h, w, b = torch.full((1, 64), 2.0**-7).half(), torch.ones(64, 48).half(), torch.ones(48).half()
    run = check(lambda h, w, b: (h @ w).float() * 1e6 + b.float(), h, w, b)
    assert run.outputs[0].eq(500001).all()


@pytest.mark.parametrize("k", [1, 16])
def test_zero_coefficient_ignores_nan(each_emitter, matmul_backend, k):
    def compute_matmuls(nan, a, b):
        return torch.addmm(nan, a, b, beta=0) + 1, torch.baddbmm(nan[None], a[None], b[None], beta=0, alpha=2) + 1

    check(compute_matmuls, torch.full((20, 24), math.nan), torch.randn(20, k), torch.randn(k, 24))


def test_alpha_may_be_a_dynamic_size(each_emitter, matmul_backend):
    tensors = torch.randn(24), torch.randn(20, 16), torch.randn(16, 24)
    check(lambda c, a, b: torch.addmm(c, a, b, alpha=a.shape[0]).relu(), *tensors, dynamic=True)


def test_online_softmax_matches_two_passes_on_infinite_rows(each_chip):
    x = torch.randn(4, 65536)
    x[0], x[1, 7], x[2, 9] = -math.inf, math.inf, math.nan
    run = check(lambda x: (x - x.amax(-1, True).clamp(min=-1e30)).exp().sum(-1), x)
    assert run.outputs[0][0] == 0


@pytest.mark.parametrize("selected", [0, 3])
def test_reductions_of_a_data_dependent_selection(each_target, selected):
    def summarize(x, mask):
        y = x[mask]
        return y.isnan().any(), (y > 0).all(), y.sum() + 1, y.prod(), y.mean(), (y > 0).sum(), y.cumsum(0)

    check(summarize, torch.rand(12) + 1, torch.arange(12) < selected, eager=["index", "nonzero"])


def test_one_hot_sum_with_infinite_other_terms(each_chip):
    def reduce_labels(labels):
        is_label = torch.arange(300, device=labels.device) == labels[:, None]
        return torch.where(is_label, 2.0, labels[:, None].float().log()).sum(-1)

    check(reduce_labels, torch.tensor([0, 1, 5, 299, 300, 1000]))


def test_large_soft_cap_keeps_the_accurate_tanh(each_chip):
    def attend(q, k, v):
        return flex_attention(q, k, v, lambda s, b, h, i, j: 1e6 * torch.tanh(s / 1e6 + (j - i) * 1e-8))

    q, k, v = torch.randn(3, 1, 2, 128, 64).half()
    with fresh_compile():
        actual = torch.compile(attend)(*(x.to(DEVICE) for x in (q, k, v)))
    assert (actual.cpu() - attend(q.double(), k.double(), v.double())).abs().max() < 0.003


INDEX_ARITHMETIC = {
    "fmod": lambda n: (n() - 4).fmod(3),
    "remainder": lambda n: (n() - 4) % 3 + (n() - 9) % -4,
    "floor_divide": lambda n: (n() - 4) // 3 + n() // -2,
    "uint8": lambda n: (n(torch.uint8) * 50).long(),
    "int8": lambda n: (n(torch.int8) * 50) // 3,
    "int32": lambda n: (n(torch.int32) * 2**30).long(),
    "int64": lambda n: (n() * 6364136223846793005 + 1442695040888963407) % 1000,
    "narrowing": lambda n: (n() * 100).to(torch.int8).long(),
    "bool": lambda n: n().bool().long(),
    "bfloat16": lambda n: (n() * 101).bfloat16().long(),
    "signed zero": lambda n: 1 / -n().float(),
}


@pytest.mark.parametrize("dynamic", [False, True])
def test_index_arithmetic_wraps_and_rounds(each_emitter, dynamic):
    def compute_all(x):
        def arange(dtype=torch.int64):
            return torch.arange(x.shape[0], dtype=dtype, device=x.device)

        return [function(arange) for function in INDEX_ARITHMETIC.values()]

    run = check(compute_all, torch.ones(8), dynamic=dynamic, reference_fn=compute_all)
    assert run.outputs[0].tolist() == [-1, 0, -2, -1, 0, 1, 2, 0]


@pytest.mark.parametrize("source, destination", [(torch.float64, torch.int64), (torch.uint16, torch.int16)])
def test_view_of_an_unsupported_dtype(each_emitter, source, destination):
    x = (torch.rand(6, 8) * 100).to(source).to(DEVICE)
    with fresh_compile() as calls:
        actual = torch.compile(lambda x: x.view(destination) + 1)(x)
    assert torch.equal(actual, x.view(destination) + 1) and any(call.kind != "eager" for call in calls)


def test_negative_float_wraps_to_uint8(each_target):
    run = check(lambda x: x.to(torch.uint8), torch.tensor([-1.0, -2.5, 3.5, 255.0]))
    assert run.outputs[0].tolist() == [255, 254, 3, 255]
