"""Matmul padding, scatters that add in half types, max pooling's gradient, and masks that models compute."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, assert_no_scalar_loops, check

from torch_npu._inductor import config, explain
from torch_npu._inductor.fx_passes import chunked_loss, constant_masks, matmul_joining, scatter_add
from torch_npu._inductor.kernel import mm_padding

BF16 = torch.bfloat16


@pytest.fixture
def skip_ascend_compiler():
    with config.patch(emulator_compiles=False):
        yield


def randn(*shape, dtype=BF16):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def get_scatter_count(run):
    return sum("atomic_add" in source for source in run.sources)


@pytest.fixture
def always_pad():
    with mock.patch.object(mm_padding, "MIN_GAIN_TO_COST", -1e9):
        yield


def test_padded_matmuls(always_pad, skip_ascend_compiler):
    def fn(x, weight, bias, batch):
        return F.linear(x.relu(), weight, bias), torch.baddbmm(batch[..., :5], batch.sin(), batch.mT, beta=2)

    with mock.patch.object(mm_padding, "append_zeros", wraps=mm_padding.append_zeros) as append_zeros:
        check(fn, randn(9, 13), randn(11, 13), randn(11), randn(2, 5, 7))
    assert append_zeros.call_count >= 12


def test_padded_gradient_accumulates_in_place(always_pad, skip_ascend_compiler):
    def fn(x, weight, labels):
        return F.cross_entropy(F.linear(x, weight).float(), labels)

    with mock.patch.multiple(chunked_loss, MIN_LOGITS_BYTES=0, get_min_chunk_rows=lambda *_: 8):
        options = {"max_autotune_gemm_backends": "ATEN"}
        run = check(fn, randn(21, 7), randn(67, 7), torch.randint(67, (21,)), options=options)
    assert [call.name for call in run.get_calls("library")].count("aten.addmm") == 1


@pytest.mark.skipif(DEVICE != "npu", reason="explain would compile on the emulator in a subprocess")
@pytest.mark.parametrize(("row_count", "is_padded"), [(8192, True), (16, False)])
def test_padding_follows_the_cost_estimate(row_count, is_padded):
    x, weight = (torch.empty(rows, 768, dtype=BF16, device="meta") for rows in (row_count, 50257))
    explanation = explain(lambda x, weight: F.linear(x, weight).softmax(-1), x, weight, chip="H100")
    assert any("50264" in call.source for call in explanation.kernels) == is_padded


def project(x, *weights):
    return [F.linear(x, weight) for weight in weights]


def test_joined_matmuls(skip_ascend_compiler):
    inputs = (tensor.detach() for tensor in (randn(2, 9, 16), randn(4, 16), randn(8, 16), randn(3, 16)))
    with mock.patch.object(matmul_joining, "MIN_SPEEDUP", 0):
        run = check(project, *inputs, options={"max_autotune_gemm_backends": "ATEN"})
    assert len(run.get_calls("library")) == 1


@pytest.mark.skipif(DEVICE != "npu", reason="explain would compile on the emulator in a subprocess")
def test_only_narrow_matmuls_are_joined():
    x, *weights = (torch.empty(rows, 4096, dtype=BF16, device="meta") for rows in (8192, 4096, 16, 1024, 16, 16))
    explanation = explain(project, x, *weights, chip="H100", options={"max_autotune_gemm_backends": "ATEN"})
    assert explanation.totals["library_calls"] == 3


@pytest.fixture(params=["dense", "compact"])
def accumulator(request):
    with mock.patch.object(scatter_add, "_COMPACT_LAUNCHES", 0 if request.param == "compact" else 1e9):
        yield request.param


def test_embedding_gradient(accumulator):
    """The weight is tied to a linear layer, and 600 updates of one row would stagnate in bf16."""

    def fn(weight, tokens, x):
        return F.embedding(tokens, weight, padding_idx=3).sum(0), F.linear(x, weight)

    tokens = torch.randint(1000, (300, 2))
    tokens[:-9] = 5
    tokens[-1] = 3
    weight, x = randn(1000, 16), randn(2, 16).detach()
    rewrite = scatter_add._Rewriter.accumulate_compactly
    with mock.patch.object(scatter_add._Rewriter, rewrite.__name__, autospec=True, side_effect=rewrite) as compact_spy:
        run = check(fn, weight, tokens, x)
    assert get_scatter_count(run) == 1
    assert compact_spy.called == (accumulator == "compact")


def test_half_scatters(accumulator, skip_ascend_compiler):
    def fn(x, rows, values):
        gathered = torch.zeros_like(x).scatter_add(0, rows.abs()[:, None].expand(-1, 16), values)
        x.index_put_((rows,), values, accumulate=True)
        return x.index_add(0, rows.abs(), values), gathered

    rows = torch.tensor([1, -1, 39, 1, 0, 1, 7])
    run = check(fn, randn(40, 16).detach(), rows, randn(7, 16).detach(), dynamic=True)
    assert get_scatter_count(run) >= 2


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 3, 9, 12), {"kernel_size": 2}),
        ((3, 10, 11), {"kernel_size": (3, 2), "stride": (3, 1), "padding": 1, "dilation": 2, "ceil_mode": True}),
    ],
)
def test_max_pool_gradient(skip_ascend_compiler, shape, options):
    check(lambda x: F.max_pool2d(x, **options), randn(*shape, dtype=torch.float32), dynamic=len(shape) == 4)


def test_overlapping_max_pool_gradient():
    x = randn(2, 8, 8, 16).detach().permute(0, 3, 1, 2).requires_grad_()
    run = check(lambda x: F.max_pool2d(x.relu(), 3, 2, 1), x)
    assert get_scatter_count(run) == 0
    assert_no_scalar_loops(run.calls)


def create_causal_mask(q, lengths):
    positions = torch.arange(q.shape[-2], device=q.device)[None].expand(2, -1)
    documents = (torch.diff(positions, prepend=positions[:, :1] - 1) != 1).cumsum(-1)
    return ((positions[:, None] <= positions[..., None]) & (documents[:, None] == documents[..., None]))[:, None]


def create_mutated_mask(q, lengths):
    mask = torch.ones(6, 6, dtype=torch.bool, device=q.device).tril()
    mask[0].fill_(True)
    return mask


MASKS = {
    "causal": (create_causal_mask, "causal"),
    "zeros": (lambda q, lengths: torch.zeros(6, 6, dtype=q.dtype, device=q.device), "unmasked"),
    "window": (lambda q, lengths: torch.ones(6, 6, dtype=torch.bool, device=q.device).tril().triu(-2), None),
    "padded": (lambda q, lengths: create_causal_mask(q, lengths) & (lengths > 0), None),
    "mutated": (create_mutated_mask, None),
}


@pytest.mark.parametrize("name", MASKS)
def test_constant_attention_masks(skip_ascend_compiler, name):
    create_mask, expected = MASKS[name]
    classify, kinds = constant_masks._classify, []

    def record_kind(mask):
        kinds.append(classify(mask))
        return kinds[-1]

    def fn(q, lengths):
        return F.scaled_dot_product_attention(q, q.sin(), q.cos(), create_mask(q, lengths))

    with mock.patch.object(constant_masks, "_classify", record_kind):
        check(fn, torch.randn(2, 1, 6, 8), torch.tensor([1, 1, 0, 1, 1, 0]))
    assert kinds == [expected]


def test_prefix_counts_are_compared_in_int32():
    def fn(starts):
        documents = starts.cumsum(-1)
        return documents[:, None] == documents[..., None]

    assert_no_scalar_loops(check(fn, torch.rand(2, 64) < 0.2).calls)
