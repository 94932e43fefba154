"""Half types are computed in fp32, except where a program could observe the missing rounding."""

import pytest
import torch
from harness import DEVICE, check, fresh_compile, run_step


def assert_equals_eager(fn, *args):
    with fresh_compile() as calls:
        actual, _ = run_step(torch.compile(fn, fullgraph=True), args, DEVICE)
    assert calls and all(call.kind != "eager" for call in calls)
    expected, _ = run_step(fn, args, DEVICE)
    assert any(tensor.count_nonzero() for tensor in expected)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


NORMALIZATIONS = {
    "amax": lambda x: (y := x * 1.1) / y.abs().amax(-1, True),
    "infinity norm": lambda x: torch.linalg.vector_norm(x * 1.1 * 1.3, torch.inf, -1),
    "max of a returned value": lambda x: ((y := x * 1.1), (y * 1.3).max()),
}


@pytest.mark.parametrize("name", NORMALIZATIONS)
def test_backward_compares_equal_to_the_saved_maximum(each_emitter, name):
    run = check(NORMALIZATIONS[name], torch.randn(16, 64).bfloat16().requires_grad_())
    assert all(output.isfinite().all() for output in run.outputs)


def test_classification_detects_overflow(each_target):
    def classify(x):
        return (x * 1000).isinf(), (x * 1000).nan_to_num().float(), (x * 1000 / 1000).isfinite()

    assert_equals_eager(classify, torch.tensor([1.0, 100.0, -100.0]).half())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_comparisons_use_rounded_values(each_target, dtype):
    def compare(x, y):
        tenth, z = torch.full_like(x, 0.1), x * 1.1 + y
        constants = x == tenth, x == 0.1, x > 0.1, x.masked_fill(y > 0, 0.1) == x[0]
        return *constants, z >= y * 1.3, z.float() > 0.7, (z * 100).long(), (z * 100).floor(), z.argmax(), z.sum() > y

    x = torch.cat([torch.tensor([0.1]), torch.rand(999)]).to(dtype)
    assert_equals_eager(compare, x, torch.randn(1000).to(dtype))


def test_consumers_of_a_stored_value_use_its_rounding(each_emitter):
    def subtract_maximum(x):
        y = x * 1.1
        return y, y.float().amax(-1)

    assert_equals_eager(subtract_maximum, torch.randn(8, 64).bfloat16())


def test_continuous_operations_stay_in_float32(each_emitter):
    x = torch.full((64,), 100.0).half()
    assert check(lambda x: x * 1000 / 500, x).outputs[0].eq(200).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_uniform_samples_stay_below_one(each_emitter, dtype):
    def sample(x):
        return torch.rand_like(x), torch.rand_like(x.t()), torch.rand(x.shape, dtype=dtype, device=x.device)

    with fresh_compile():
        samples = torch.compile(sample)(torch.empty(400, 500, dtype=dtype, device=DEVICE))
    for tensor in samples:
        assert tensor.max() == 1 - torch.finfo(dtype).eps / 2 and abs(tensor.float().mean() - 0.5) < 0.01


def test_constant_is_rounded(each_emitter):
    assert_equals_eager(lambda x: torch.full_like(x, 0.1).float() * x, torch.randn(64).bfloat16())


def test_comparison_uses_the_rounded_matmul_result(each_target):
    a, b = (torch.randint(-30, 31, shape).bfloat16() for shape in ((32, 64), (64, 48)))
    with torch._inductor.config.patch(max_autotune_gemm_backends="TRITON"):
        assert_equals_eager(lambda a, b: (a @ b).float().remainder(4) == 0, a, b)
