"""Attention written as matmuls and a softmax is fused if, and only if, the fused operator computes the same."""

import math

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, check, fresh_compile
from torch._dynamo.utils import counters

# Equal sizes, so that a wrong permutation or dimension gives wrong values and not an error.
SHAPE = (2, 4, 4, 4)
pytestmark = pytest.mark.skipif(DEVICE == "cuda", reason="Inductor does not fuse fp32 attention on CUDA")


def create_operands(dtype=torch.float32, requires_grad=False, shape=SHAPE):
    return [torch.randn(shape, dtype=dtype, requires_grad=requires_grad) for _ in range(3)]


def count_fusions(fn, *args, **options):
    counters.clear()
    check(fn, *args, eager=["mm", "attention"], tolerance_factor=4, **options)
    return counters["inductor"]["fuse_attention"]


def permute_heads(*tensors, order=(0, 2, 1, 3)):
    return [tensor.permute(order) for tensor in tensors]


def attend(q, k, v):
    return (q @ k.mT / 4).softmax(-1) @ v


def attend_with_bias(q, k, v, bias, alpha=1):
    return torch.add(q @ k.mT / 4, bias, alpha=alpha).softmax(-1) @ v


def attend_with_padding(q, k, v, mask, masked_value=0, fill_value=-math.inf):
    q, k, v = permute_heads(q, k, v)
    scores = q @ k.mT / 4
    is_masked = (mask == masked_value).view(len(q), 1, 1, -1).expand_as(scores)
    return scores.masked_fill(is_masked, torch.full((), fill_value, dtype=q.dtype, device=q.device)).softmax(-1) @ v


def attend_like_gpt2(q, k, v, mask):
    q, k, v = permute_heads(q, k, v)
    scores = q @ k.mT / q.new_full([], 4.0)
    return torch.where(mask, scores, q.new_full([], torch.finfo(torch.float32).min)).softmax(-1) @ v, k, v


def attend_in_fp16(q, k, v):
    q, k, v = permute_heads(q, k, v)
    return (q @ k.mT / 4).float().softmax(-1).half() @ v.half()


FUSED = {
    "plain": attend,
    "positive_dim": lambda q, k, v: (q @ k.mT * -0.5).softmax(3) @ v,
    "permuted_heads": lambda q, k, v: attend(*permute_heads(q, k, v)),
    "other_permutation": lambda q, k, v: attend(*permute_heads(q, k, v, order=(0, 3, 1, 2))),
    "one_operand": lambda q, k, v: attend(q, q, q),
}


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("name", FUSED)
def test_attention_is_fused(name, requires_grad):
    assert count_fusions(FUSED[name], *create_operands(requires_grad=requires_grad)) == 1


@pytest.mark.parametrize("requires_grad", [False, True])
def test_half_attention_is_fused(each_emitter, requires_grad):
    assert count_fusions(attend, *create_operands(torch.bfloat16, requires_grad, (2, 3, 10, 16))) == 1


def test_attention_with_dynamic_sizes_is_fused():
    operands = create_operands(requires_grad=True, shape=(2, 3, 10, 16))
    assert count_fusions(lambda *operands: attend(*permute_heads(*operands)), *operands, dynamic=True) == 1


def test_attention_of_three_dimensions_is_fused():
    operands = create_operands(shape=(3, 10, 16))
    assert count_fusions(lambda q, k, v: torch.bmm(torch.bmm(q, k.mT).softmax(-1), v), *operands) == 1


UNFUSED = {
    "softmax_over_queries": lambda q, k, v: (q @ k.mT / 4).softmax(-2) @ v,
    "softmax_over_heads": lambda q, k, v: (q @ k.mT / 4).softmax(1) @ v,
    "scale_per_head": lambda q, k, v: (q @ k.mT / v.detach()[0, :, :1, :1].exp() + q.detach()).softmax(-1) @ v,
    "alpha": lambda q, k, v: attend_with_bias(q, k, v, torch.arange(4.0, device=q.device), alpha=3),
    "narrowed_weights": attend_in_fp16,
}


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("name", UNFUSED)
def test_other_functions_are_not_fused(name, requires_grad):
    assert count_fusions(UNFUSED[name], *create_operands(requires_grad=requires_grad)) == 0


def test_softmax_over_queries(each_emitter):
    assert count_fusions(UNFUSED["softmax_over_queries"], *create_operands(shape=(2, 3, 10, 16))) == 0


@pytest.mark.parametrize("fill_value", [-math.inf, torch.finfo(torch.float32).min])
def test_row_fully_masked_by_bias(fill_value):
    bias = torch.randn(4, 4).masked_fill(torch.ones(4, 4, dtype=torch.bool).triu(), fill_value)
    assert count_fusions(attend_with_bias, *create_operands(), bias) == 1


def test_boolean_bias_is_added():
    assert count_fusions(attend_with_bias, *create_operands(requires_grad=True), torch.rand(4, 4) > 0.5) == 1


@pytest.mark.parametrize(
    ("masked_value", "fill_value", "fusion_count"), [(0, -math.inf, 1), (1, -math.inf, 1), (0, -1e9, 1), (0, -1.0, 0)]
)
def test_padding_mask(masked_value, fill_value, fusion_count):
    def fn(*args):
        return attend_with_padding(*args, masked_value, fill_value)

    assert count_fusions(fn, *create_operands(), torch.tensor([[1, 2, 0, 1], [0, 0, 0, 0]])) == fusion_count


def test_row_filled_with_a_finite_value_is_uniform():
    assert count_fusions(attend_like_gpt2, *create_operands(), torch.ones(1, 1, 4, 4, dtype=torch.bool).tril(-1)) == 1


def test_dropout_keeps_its_probability():
    def fn(q, k, v):
        return F.dropout((q @ k.mT / 4).softmax(-1), 0.75) @ v

    # With equal scores and the identity as values, the result is the dropped weights.
    q, k = torch.zeros(2, 2, 2, 32, 32, device=DEVICE).unbind()
    v = torch.eye(32, device=DEVICE).repeat(2, 2, 1, 1)
    counters.clear()
    with fresh_compile():
        weights = torch.compile(fn, fullgraph=True)(*(x.clone().requires_grad_() for x in (q, k, v))).detach().cpu()
    assert counters["inductor"]["fuse_attention"] == 1
    assert weights.unique().tolist() == [0, 4 / 32] and 0.7 < (weights == 0).float().mean() < 0.8
