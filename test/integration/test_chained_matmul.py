"""Two matmuls in one kernel, where the second contracts a short axis of the first one's result."""

import random

import pytest
import torch
import torch.nn.functional as F
from cases import SEEDS, create_random_tensor
from harness import assert_no_scalar_loops, check
from torch._inductor import config as inductor_config

from torch_npu._inductor import config


@pytest.fixture
def force_templates():
    with inductor_config.patch(max_autotune_gemm_backends="TRITON"):
        yield


def create_operands(*shapes, dtype=torch.bfloat16, requires_grad=False):
    return [(torch.randn(shape) / 4).to(dtype).requires_grad_(requires_grad) for shape in shapes]


def count_chains(run):
    return sum("Plan: chained matmuls" in source for source in run.sources)


def add_lora_update(x, down, up, base):
    return base + 2 * F.linear(F.linear(x, down), up)


def compute_linear_attention(q, k, v, decay):
    return (q @ k.mT * decay).tril() @ v


def compute_normalized_attention(q, k, v):
    weights = (q @ k.mT).float().softmax(-1)
    return weights.to(q.dtype) @ v, weights


CHAINS = {
    "lora": (add_lora_update, [(2, 35, 600), (12, 600), (300, 12), (2, 35, 300)]),
    "linear_attention": (compute_linear_attention, [(3, 50, 24), (3, 50, 24), (3, 50, 40), (50, 50)]),
    "softmax": (compute_normalized_attention, [(3, 70, 24), (3, 45, 24), (3, 45, 40)]),
    "right_operand": (lambda q, k, v: q @ (k.mT @ v).exp(), [(3, 300, 20), (3, 30, 20), (3, 30, 40)]),
    "shared_operand": (lambda q, k: (q @ k.mT).relu() @ k, [(3, 70, 24), (3, 45, 24)]),
    "transposed": (lambda q, k, v: (k @ q.mT).relu().mT @ v, [(3, 70, 24), (3, 45, 24), (3, 45, 40)]),
    "biases": (
        lambda x, a, b, c, d: F.linear(F.gelu(F.linear(x, a, b)), c, d),
        [(70, 48), (20, 48), (20,), (40, 20), (40,)],
    ),
}


@pytest.mark.parametrize("name", CHAINS)
def test_chain_is_one_kernel(each_chip, force_templates, name):
    fn, shapes = CHAINS[name]
    run = check(fn, *create_operands(*shapes), tolerance_factor=2)
    assert count_chains(run) == len(run.calls) == 1
    assert_no_scalar_loops(run.calls)


@config.patch(emulator_compiles=False)
def test_lora_gradients(force_templates):
    inputs = create_operands((40, 80), (8, 80), (90, 8), (40, 90), dtype=torch.float32, requires_grad=True)
    run = check(add_lora_update, *inputs, tolerance_factor=2)
    assert count_chains(run) == 2  # the update, and the gradient of x


@config.patch(emulator_compiles=False)
def test_update_of_the_first_operand_is_not_chained(force_templates):
    check(lambda x, a, b: x.add_(x @ a @ b), *create_operands((70, 300), (300, 8), (8, 300)))


def test_wide_inner_axis_is_not_chained():
    run = check(lambda x, a, b: (x @ a).relu() @ b, *create_operands((32, 32), (32, 300), (300, 32)))
    assert not count_chains(run) and any("inner size of at most 256" in note for x in run.calls for note in x.notes)


INTERMEDIATES = [
    lambda y: y.relu(),
    lambda y: y - y.amax(-1, True),
    lambda y: y * y.sum(-2, True),
    lambda y: y.flip(-1),
    lambda y: y.cumsum(-1),
    lambda y: y / (1 + y.square().sum(-1, True)),
]
RESULTS = [
    lambda z, y: (z, y),
    lambda z, y: z + y.sum(-1, True),
    lambda z, y: z.sum(-1),
    lambda z, y: z.mT.contiguous(),
    lambda z, y: (z.flatten() * 2, y.amax(-1)),
]


@pytest.mark.parametrize("seed", range(2 * len(SEEDS)))
def test_random_chain(random_target, force_templates, seed):
    rng = random.Random(seed)
    batch, m, k, inner, n = rng.choice([1, 3]), *(rng.choice([1, 7, 16, 33, 130]) for _ in range(4))
    apply_intermediate, select_results, is_left = rng.choice(INTERMEDIATES), rng.choice(RESULTS), rng.random() < 0.5
    operands = [create_random_tensor(rng, (batch, *shape), torch.float32) for shape in ((m, k), (k, inner), (inner, n))]

    def multiply_twice(x, first, second):
        y = apply_intermediate(x @ first + 1)
        return select_results(y @ second + 1 if is_left else (second.mT @ y.mT).mT + 1, y)

    with random_target(rng):
        check(multiply_twice, *operands, dynamic=rng.random() < 0.25, tolerance_factor=4)
