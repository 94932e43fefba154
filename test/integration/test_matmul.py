"""Matmuls: as templates with epilogues, and as library calls."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from cases import SEEDS, create_random_tensor
from harness import assert_no_scalar_loops, check, compare_with_eager
from torch._inductor import config as inductor_config

from torch_npu._inductor.bench.workloads import rms_norm, swiglu
from torch_npu._inductor.codegen.pipeline import override_plans
from torch_npu._inductor.codegen.planning.plan import PlanOverrides


@pytest.fixture
def force_templates():
    with inductor_config.patch(max_autotune_gemm_backends="TRITON"):
        yield


@pytest.fixture(params=["TRITON", "ATEN"])
def matmul_backend(request):
    with inductor_config.patch(max_autotune_gemm_backends=request.param):
        yield request.param


def create_operands(*shapes, dtype=torch.bfloat16, requires_grad=False):
    return [(torch.randn(shape) / 4).to(dtype).requires_grad_(requires_grad) for shape in shapes]


def assert_one_template(run, dot_count=1):
    assert [source.count("tl.dot(") for source in run.sources] == [dot_count] and len(run.calls) == 1
    assert_no_scalar_loops(run.calls)


OPERATORS = {
    "mm": (lambda c, a, b: torch.mm(a[0], b[0])),
    "addmm": (lambda c, a, b: torch.addmm(c[0, 0], a[0], b[0], beta=0.5, alpha=2)),
    "bmm": (lambda c, a, b: torch.bmm(a, b)),
    "baddbmm": (lambda c, a, b: torch.baddbmm(c, a, b, beta=-1, alpha=0.25)),
}
EPILOGUES = [
    lambda y: y,
    lambda y: F.gelu(y) + 1,
    lambda y: (y, y.relu(), y.float() * 2),
    lambda y: y.transpose(-1, -2).contiguous().sigmoid(),
    lambda y: y.flatten() * torch.arange(y.numel(), device=y.device).lt(40),
    lambda y: y.float().softmax(-1),
    lambda y: y.float().logsumexp(-1),
    lambda y: y.float().square().sum(-2),
]


@pytest.mark.parametrize("name", OPERATORS)
def test_each_operator_has_a_template(each_chip, force_templates, name):
    assert_one_template(
        check(lambda *args: OPERATORS[name](*args).relu(), *create_operands((3, 70, 90), (3, 70, 50), (3, 50, 90)))
    )


@pytest.mark.parametrize("name", OPERATORS)
def test_matmul_without_epilogue_is_one_library_call(each_target, name):
    run = check(OPERATORS[name], *create_operands((3, 70, 90), (3, 70, 50), (3, 50, 90)), expect_kernel=False)
    (call,) = run.calls
    assert call.name == f"aten.{name}" or (
        name == "baddbmm" and "cost-model" in call.notes[0]
    )  # the bias has the result's shape


@pytest.mark.parametrize("seed", range(2 * len(SEEDS)))
def test_random_shape_layout_and_epilogue(each_target, seed):
    rng = random.Random(seed)
    batch, m, n, k = rng.choice([1, 2, 3]), *(rng.choice([1, 7, 16, 40, 129, 300]) for _ in range(3))
    dtype = rng.choice([torch.bfloat16, torch.float16, torch.float32])
    args = [
        create_random_tensor(rng, shape, dtype)
        for shape in ((batch, m, n), (batch, m, k), (rng.choice([1, batch]), k, n))
    ]
    operator, epilogue = list(OPERATORS.values())[seed % 4], rng.choice(EPILOGUES)
    overrides = override_plans(PlanOverrides(persistent_grid=rng.random() < 0.5))
    with overrides, inductor_config.patch(max_autotune_gemm_backends=rng.choice(["TRITON", "TRITON", "ATEN"])):
        fn = lambda c, a, b: epilogue(operator(c, a / 4, b.expand(batch, -1, -1)))  # noqa: E731
        check(fn, *args, dynamic=rng.random() < 0.25, tolerance_factor=3, expect_kernel=False)


@pytest.mark.parametrize(
    "batch, m, n, k",
    [(1, 9, 20, 30), (3, 1, 20, 30), (3, 9, 1, 30), (2, 1, 1, 30), (3, 9, 20, 1), (2, 9, 20, 0), (2, 0, 20, 8)],
)
def test_axes_of_length_one_or_zero(each_target, matmul_backend, batch, m, n, k):
    run = check(
        lambda a, b: ((a @ b + 1).relu(), (a[0] @ b[0]).exp()),
        *create_operands((batch, m, k), (batch, k, n)),
        expect_kernel=m > 0,
    )
    assert not run.get_calls("library") or (k > 1 and (matmul_backend == "ATEN" or each_target == "dvm"))


def test_row_and_column_sums_of_a_matmul_with_few_rows(each_target):
    def compute_sums(a, b, c):
        y = F.linear(a, b) * c
        return y - y.mean(1, keepdim=True), y.sum(0)

    check(compute_sums, *create_operands((20, 300), (70, 300), (20, 70), dtype=torch.float32))


def test_symbolic_k_masks_its_tail(each_target, force_templates):
    def matmul_relu(a, b):
        return (a @ b).relu()

    run = check(matmul_relu, *create_operands((40, 256), (256, 24)), dynamic=True)
    with torch.compiler.set_stance("fail_on_recompile"):
        compare_with_eager(run.compiled, matmul_relu, create_operands((150, 250), (250, 70)))


def test_beta_zero_ignores_nan(each_target, matmul_backend):
    def compute_matmuls(c, a, b):
        return torch.baddbmm(c, a, b, beta=0).tanh(), torch.addmm(c[0], a[0], b[0], beta=0).tanh()

    run = check(
        compute_matmuls,
        torch.full((2, 20, 30), math.nan),
        *create_operands((2, 20, 40), (2, 40, 30), dtype=torch.float32),
    )
    assert all(out.isfinite().all() for out in run.outputs)


@pytest.mark.parametrize(
    "fn, shapes, dot_count",
    [
        (lambda x, w, g: rms_norm(F.linear(x, w), g), [(300, 64), (96, 64), (96,)], 1),
        (lambda x, w: F.linear(x, w).float().logsumexp(-1), [(40, 32), (1100, 32)], 1),
        (swiglu, [(50, 300), (130, 300), (130, 300)], 2),
        (
            lambda x, w, r: (F.linear(x, w) + r).view(2, 40, 4, 64).transpose(1, 2).contiguous(),
            [(2, 40, 48), (256, 48), (256,)],
            1,
        ),
    ],
    ids=["rms_norm", "logsumexp", "swiglu", "heads"],
)
def test_non_pointwise_epilogues(each_target, force_templates, fn, shapes, dot_count):
    run = check(fn, *create_operands(*shapes))
    if each_target != "dvm":
        assert_one_template(run, dot_count)


def test_prologue_with_casts_and_scales(each_target, matmul_backend):
    def dequantize_and_multiply(x, w, scale):
        return F.linear(x.bfloat16(), w.to(torch.bfloat16) * scale).relu()

    run = check(
        dequantize_and_multiply,
        torch.randn(40, 100),
        torch.randint(200, (70, 100), dtype=torch.uint8),
        *create_operands((70, 1)),
    )
    if matmul_backend == "TRITON" and each_target != "dvm":
        assert_one_template(run)


def test_strided_operand_of_the_epilogue(each_target, force_templates):
    check(lambda x, w, y, g: (x @ w).relu() + y * g[:, :1], *create_operands((32, 96), (96, 64), (32, 64), (32, 2)))


def test_skinny_shapes_split_k(each_chip, force_templates):
    run = check(lambda a, b: (a @ b).sigmoid(), *create_operands((16, 40_000), (40_000, 32)))
    assert len(run.calls) == 2 and run.calls[0].kernel.source.metadata["programs"] >= 16


def test_training_through_linear_layers(each_target, matmul_backend):
    def apply_block(x, w1, b1, w2, g):
        return rms_norm(x + F.linear(F.gelu(F.linear(x, w1, b1)), w2), g)

    check(
        apply_block,
        *create_operands((3, 30, 48), (100, 48), (100,), (48, 100), (48,), dtype=torch.float32, requires_grad=True),
        tolerance_factor=2,
    )


def test_updating_an_operand_in_place(each_target, matmul_backend):
    check(lambda x, w: x.add_(x @ w), *create_operands((200, 200), (200, 200)))


def test_operands_without_loads(each_target, matmul_backend):
    def compute_matmuls(x):
        return x.new_full((20, 30), 2.0) @ x, x @ torch.arange(40, device=x.device).to(x)[:, None].expand(40, 24)

    check(compute_matmuls, torch.randn(30, 40))
