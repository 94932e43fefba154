"""The kernels that the DVM emitter supports, the fallback to Triton, and switching between the backends.

The value tests in the other files also run under this backend.
"""

import math
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, check, compare_with_eager, fresh_compile
from torch._inductor.utils import run_and_get_code

from torch_npu._inductor import config, dvm, target
from torch_npu._inductor.bench.workloads import rms_norm, rotate
from torch_npu._inductor.target import chips

pytestmark = pytest.mark.skipif(DEVICE != "npu", reason="a graph on CUDA never uses DVM")
DVM = {"npu_backend": "dvm"}


def get_kinds(run):
    return [call.kind for call in run.calls]


def get_notes(run):
    return " ".join(note for call in run.calls for note in call.notes)


def randn(*shapes, dtype=torch.float32, grad=False):
    return [torch.randn(shape).to(dtype).requires_grad_(grad) for shape in shapes]


ONE_KERNEL = {
    "broadcasts": (lambda x, y: x * y[0] + y.flatten()[:37, None], "vector"),
    "views": (lambda x, y: x[1:, 3:20] - y[:-1, :17] * x[:-1, 5:22], "vector"),
    "rotary": (lambda x, y: rotate(x, y[0], y[1]), "vector"),
    "conditions": (lambda x, y: (torch.where((x > 0) ^ (y != y), x, 2.5), x <= y, (x * 8).int() * 3 - 1), "vector"),
    "stored twice": (lambda x, y: ((z := x * y), z.clone()), "vector"),
    "in place": (lambda x, y: x.add_(y), "vector"),
    "sum": (lambda x, y: (x * y).sum(0), "vector"),
    "any": (lambda x, y: (x > y + 3).any(1), "spec"),
    "softmax": (lambda x, y: (x + y).softmax(-1), "spec"),
    "variance": (lambda x, y: torch.var_mean(x + 100, 0), "spec"),
    "layer_norm": (lambda x, y: F.layer_norm(x, x.shape[1:], y[0], y[1]), "spec"),
}


@pytest.mark.parametrize("name", ONE_KERNEL)
def test_one_dvm_kernel(name):
    fn, kind = ONE_KERNEL[name]
    run = check(fn, *randn((37, 64), (37, 64)), options=DVM)
    assert get_kinds(run) == ["dvm"], get_notes(run)
    assert repr(kind) in run.calls[-1].metadata["source"]


@pytest.mark.parametrize("name", ["views", "rotary", "conditions", "softmax", "variance"])
def test_dynamic_kernel_is_reused_across_shapes(name):
    fn, _ = ONE_KERNEL[name]
    compiled = torch.compile(lambda x, y: fn(x, y), options=DVM, fullgraph=True)
    with fresh_compile() as calls:
        for rows in (37, 50):  # the second makes the rows dynamic
            compare_with_eager(compiled, fn, randn((rows, 64), (rows, 64), dtype=torch.bfloat16))
    with torch.compiler.set_stance("fail_on_recompile"):
        compare_with_eager(compiled, fn, randn((9, 64), (9, 64), dtype=torch.bfloat16))
    assert [call.kind for call in calls] == ["dvm", "dvm"] and "dynamic=True" in calls[1].metadata["source"]


def test_host_scalars():
    def fn(x, scale):
        return x * scale + x.shape[0], torch.full_like(x, x.shape[1]), x.mean(0, keepdim=True).expand_as(x) + 0

    run = check(fn, torch.randn(5, 9), 0.25, dynamic=True, options=DVM)
    assert set(get_kinds(run)) == {"dvm"}, get_notes(run)
    compare_with_eager(run.compiled, fn, (torch.randn(7, 3), 0.25))


@pytest.mark.parametrize("chip", ["Ascend910B3", "Ascend950PR_9579"])
def test_every_cast(chip):
    if not target.is_emulated():
        pytest.skip("only the emulator can override the target chip")
    types = [torch.bool, torch.float16, torch.bfloat16, torch.float32, torch.int32]
    types += [torch.int64] * (chip == "Ascend910B3")
    args = [(torch.randn(8 + i) * 50).relu().to(dtype) for i, dtype in enumerate(types)]
    with target.override_target_chip(chips.ASCEND_CHIPS[chip]):
        run = check(lambda *xs: [x.to(to) for x in xs for to in types], *args, options=DVM)
    assert set(get_kinds(run)) == {"dvm"}, get_notes(run)


@pytest.mark.parametrize("name", "erf tanh log1p expm1 log2 log10 rsqrt sinh cosh asinh acosh atanh sigmoid".split())
def test_decomposition_is_accurate_elementwise(name):
    sizes = torch.cat([torch.logspace(-30, 1.9, 4000), torch.linspace(0, 5, 4000), torch.tensor([1e30, math.inf])])
    x = torch.cat([sizes, -sizes, torch.tensor([math.nan, 1, -1])])
    run = check(lambda x: getattr(torch, name)(x), x, options=DVM)
    assert get_kinds(run) == ["dvm"], get_notes(run)
    exact = getattr(torch, name)(x.double()).float()
    torch.testing.assert_close(run.outputs[0].cpu(), exact, rtol=4 * 2**-23, atol=1e-37, equal_nan=True)


def test_gelu_is_not_approximated():
    x = torch.cat([torch.linspace(-6, 6, 5000), torch.tensor([-1e6, 1e6])])
    run = check(lambda x: F.gelu(x), x, options=DVM)
    assert get_kinds(run) == ["dvm"]
    # The tanh approximation is off by 5e-4.
    torch.testing.assert_close(run.outputs[0].cpu(), F.gelu(x.double()).float(), rtol=3e-7, atol=3e-7)


@pytest.mark.parametrize(
    "fn, code, message",
    [
        (lambda x: (x + 1).cumsum(1), "dvm-operation", "not support scan"),
        (lambda x: x.sin(), "dvm-operation", "not support sin"),
        (lambda x: x[(x[:, 0] > 0).long()], "dvm-operation", "not support gather"),
        (lambda x: x + x.t(), "dvm-layout", "last stride of 1"),
        (lambda x: x.flip(0), "dvm-layout", "stride -16"),
        (lambda x: x.argmax(1), "dvm-operation", "index expressions"),
        (lambda x: (x * 9).to(torch.int8), "dvm-dtype", "not support torch.int8"),
    ],
)
def test_unsupported_kernel_falls_back_to_triton(fn, code, message):
    run = check(lambda x, y: (fn(x), y.exp()), *randn((16, 16), (5,)), options=DVM)
    assert sorted(get_kinds(run)) == ["dvm", "triton"]
    assert message in get_notes(run) and f"[{code}]" in get_notes(run)


def test_reductions_over_different_axes_are_separate_dvm_kernels():
    run = check(rms_norm, *randn((40, 64), (64,), dtype=torch.bfloat16, grad=True), options=DVM)
    assert get_kinds(run) == ["dvm"] * 3


def test_indivisible_dynamic_row_recompiles_for_triton():
    def fn(x):
        return x.sum(1)

    compiled = torch.compile(fn, dynamic=True, options=DVM)
    with fresh_compile() as calls:
        for length in (500, 50257):
            compare_with_eager(compiled, fn, [torch.randn(3, length)])
    assert calls[0].kind == "dvm" and "[dvm-size]" in calls[1].notes[0]


def test_write_after_read_is_not_fused():
    run = check(lambda x, y: (x * y, x.copy_(y))[0], *randn((8, 16), (8, 16)), options=DVM)
    assert get_kinds(run) == ["dvm", "dvm"]


def test_deterministic_sum_falls_back_to_triton():
    torch.use_deterministic_algorithms(True)
    try:
        run = check(lambda x: x.sum(0), torch.randn(30, 8), options=DVM)
    finally:
        torch.use_deterministic_algorithms(False)
    assert get_kinds(run) == ["triton"] and "deterministic" in get_notes(run)


def test_launches_and_bytes_are_counted():
    if not target.is_emulated():
        pytest.skip("the counts are the emulator's")
    run = check(lambda x, y: x * y, *randn((10, 16), (16,)), options=DVM)
    assert len(run.launches) == 1 and run.moved_bytes == run.calls[0].metadata["bytes"] == (160 + 16 + 160) * 4


def test_cond_subgraphs_use_dvm():
    run = check(lambda x: torch.cond(x.sum() > 0, torch.exp, torch.tanh, (x * 2,)), torch.rand(6, 8), options=DVM)
    assert set(get_kinds(run)) == {"dvm"}


def detect_dvm_usage(options=None, backward=lambda y: y.backward(torch.ones_like(y))):
    """Return whether the forward and the backward graph each use DVM and DVM's matmul, with the caches enabled."""
    torch._dynamo.reset()
    x, w = (torch.randn(16, 16, dtype=torch.float16).to(DEVICE).requires_grad_() for _ in range(2))

    def step():
        y = torch.compile(lambda x, w: (x @ w).sigmoid(), options=options)(x, w)
        backward(y)
        return y

    y, modules = run_and_get_code(step)
    torch.testing.assert_close(y.cpu(), (x @ w).sigmoid().cpu(), atol=2e-3, rtol=2e-3)
    return [("@dvm_kernel" in code, "k.matmul" in code) for code in modules]


def test_backend_settings_are_part_of_the_cache_key(monkeypatch):
    default, unfused, fused = ([uses] * 2 for uses in [(False, False), (True, False), (True, True)])
    for _ in range(2):  # the second round comes from the caches
        assert detect_dvm_usage(DVM) == unfused
        assert detect_dvm_usage() == default
        with mock.patch.object(dvm.config, "enable_matmul_fusion", True):
            assert detect_dvm_usage(DVM) == fused
            assert detect_dvm_usage() == default
        with monkeypatch.context() as patch:
            patch.setenv("TORCHINDUCTOR_NPU_BACKEND", "dvm")
            assert detect_dvm_usage() == unfused
            assert detect_dvm_usage({"npu_backend": "default"}) == default


def test_backward_uses_the_forward_fusion_setting():
    def backward(y):
        with config.patch(dvm_matmul_fusion=False):
            y.backward(torch.ones_like(y))

    with fresh_compile(), config.patch(dvm_matmul_fusion=True):
        assert detect_dvm_usage(DVM, backward) == [(True, True)] * 2


def test_environment_variable_enables_matmul_fusion():
    assert dvm.config.enable_matmul_fusion is False
    code = "import torch; from torch_npu._inductor.dvm.config import enable_matmul_fusion as on; assert on is True"
    subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"INDUCTOR_DVM_ENABLE_MATMUL_FUSION": "1"}, check=True
    )
