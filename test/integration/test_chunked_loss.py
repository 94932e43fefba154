"""A wide matmul and its loss, computed in chunks of rows."""

import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, check, compare_with_eager, fresh_compile
from torch.utils.checkpoint import checkpoint

from torch_npu._inductor import config, explain
from torch_npu._inductor.bench.suites import load_workloads
from torch_npu._inductor.fx_passes import chunked_loss
from torch_npu._inductor.scheduler import buffer_reuse

BATCH, LENGTH, HIDDEN_SIZE, VOCAB_SIZE = 3, 7, 8, 67


@pytest.fixture
def small_chunks():
    """Split 16 to 31 rows into two chunks. Skip the Ascend compiler, which `test_each_emitter` runs."""
    with (
        mock.patch.multiple(chunked_loss, MIN_LOGITS_BYTES=0, get_min_chunk_rows=lambda *_: 8),
        config.patch(emulator_compiles=False),
    ):
        yield


def create_inputs(length=LENGTH, dtype=torch.float32):
    x = torch.randn(BATCH, length, HIDDEN_SIZE, dtype=dtype, requires_grad=True)
    weight = torch.randn(VOCAB_SIZE, HIDDEN_SIZE, dtype=dtype, requires_grad=True)
    labels = torch.randint(VOCAB_SIZE, (BATCH, length))
    labels[0, 2] = labels[-1, -1] = -100
    return x, weight, torch.randn(VOCAB_SIZE, dtype=dtype, requires_grad=True), labels


def compute_loss(x, weight, bias, labels, transform=lambda logits: logits, **options):
    return F.cross_entropy(transform(F.linear(x, weight, bias)).flatten(0, 1).float(), labels.flatten(), **options)


def compute_shifted_loss(x, weight, bias, labels):
    logits = F.linear(x, weight, bias).float()[:, :-1].contiguous()
    return F.cross_entropy(logits.view(-1, logits.shape[-1]), labels[:, 1:].reshape(-1))


def compute_regularized_loss(x, weight, bias, labels):
    """A z-loss, a learned temperature, an accuracy, and a gradient that depends on the loss."""
    logits = F.linear(x, weight) * bias[0]
    loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten()) + 0.1 * logits.logsumexp(-1).square().mean()
    return loss.sqrt(), (logits.argmax(-1) == labels).sum()


def compute_focal_loss(x, weight, bias, labels):
    log_probs = F.linear(x, weight, bias).log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])
    return -((1 - log_probs.exp()) ** 2 * log_probs).sum(1).mean()


LOSSES = {
    "soft_cap": functools.partial(compute_loss, transform=lambda logits: (logits / 3).tanh() * 3, reduction="sum"),
    "smoothing": functools.partial(compute_loss, label_smoothing=0.1),
    "transposed": lambda x, weight, bias, labels: F.cross_entropy(F.linear(x, weight).mT, labels),
    "padded_vocabulary": lambda x, weight, bias, labels: compute_loss(
        x, weight, bias, labels % 60, lambda y: y[..., :60]
    ),
    "regularized": compute_regularized_loss,
    "focal": compute_focal_loss,
}


def count_matmuls(calls):
    return sum(call.kind == "library" or "tl.dot" in call.kernel.source.code for call in calls if call.kind != "eager")


def check_matmul_count(fn, *args, expected, **options):
    run = check(fn, *args, options={"max_autotune_gemm_backends": "ATEN"}, **options)
    assert count_matmuls(run.calls) == expected


@pytest.mark.parametrize("name", LOSSES)
def test_losses(small_chunks, name):
    check_matmul_count(LOSSES[name], *create_inputs(), expected=2 * 3)


def test_each_emitter(small_chunks, each_emitter):
    with config.patch(emulator_compiles=True):
        run = check(compute_loss, *create_inputs(dtype=torch.bfloat16))
    assert sum("aten._log_softmax_backward_data" in call.operators for call in run.calls) >= 2


@pytest.mark.parametrize("fn", [compute_loss, LOSSES["soft_cap"]], ids=["plain", "soft_cap"])
def test_gradient_overwrites_the_logits(small_chunks, monkeypatch, fn):
    monkeypatch.setattr(buffer_reuse, "MIN_REUSED_BYTES", 0)
    x, weight, _, labels = create_inputs(dtype=torch.bfloat16)
    run = check(fn, x, weight, None, labels, options={"max_autotune_gemm_backends": "ATEN"})
    calls = [call for call in run.get_calls("triton") if "aten._log_softmax_backward_data" in call.operators]
    assert sum(bool(call.kernel.source.mutated) for call in calls) == 2


def test_frozen_weight_and_inference(small_chunks):
    x, weight, bias, labels = create_inputs()
    check_matmul_count(compute_loss, x, weight.detach(), bias.detach(), labels, expected=2 * 2)
    check_matmul_count(compute_shifted_loss, x.detach(), weight.detach(), bias.detach(), labels, expected=2)


def test_dynamic_rows_and_ignored_batch(small_chunks):
    """If every label is ignored, the loss is NaN and the gradients are 0."""

    def fn(x, weight, bias, labels):
        return compute_shifted_loss(x, weight, bias, labels), x.detach() * 2

    compiled = torch.compile(fn, dynamic=True, options={"max_autotune_gemm_backends": "ATEN"})
    with fresh_compile() as calls:
        compare_with_eager(compiled, fn, create_inputs())
        with torch.compiler.set_stance("fail_on_recompile"):
            compare_with_eager(compiled, fn, create_inputs(length=12))
            *tensors, labels = create_inputs(length=5)
            (loss, _, *gradients), _ = compare_with_eager(compiled, fn, (*tensors, labels.fill_(-100)))
    assert loss.isnan() and not any(gradient.any() for gradient in gradients)
    assert count_matmuls(calls) == 2 * 3


class ClampGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-0.01, 0.01)


@pytest.mark.parametrize(
    ("fn", "dtype", "expected"),
    [
        pytest.param(functools.partial(compute_loss, transform=ClampGradient.apply), torch.float32, 3, id="nonlinear"),
        pytest.param(functools.partial(compute_loss, reduction="none"), torch.float32, 3, id="row_gradients"),
        pytest.param(functools.partial(compute_loss, transform=lambda y: y - y.mean()), torch.float32, 3, id="rows"),
        pytest.param(compute_loss, torch.float16, 3, id="float16"),
    ],
)
def test_unsupported_losses_stay_whole(small_chunks, fn, dtype, expected):
    check_matmul_count(fn, *create_inputs(dtype=dtype), expected=expected)


def test_checkpointed_loss_and_switch(small_chunks):
    checkpointed = functools.partial(checkpoint, compute_loss, use_reentrant=False)
    check_matmul_count(lambda *args: checkpointed(*args), *create_inputs(), expected=4, reference_fn=compute_loss)
    with config.patch(chunk_losses=False):
        check_matmul_count(compute_loss, *create_inputs(), expected=3)


@pytest.mark.skipif(DEVICE != "npu", reason="explain would compile on the emulator in a subprocess")
def test_chunks_run_in_sequence():
    """Each chunk's logits are consumed before those of the next chunk are computed, and no gradient is copied."""
    (workload,) = load_workloads(["lm_head"])
    forward, backward = explain(workload.fn, *workload.inputs("meta"), chip="H100", backward=True).graphs
    steps = "".join("m" if call.kind == "library" else "k" * (call.metadata["bytes"] > 1e8) for call in forward.calls)
    assert steps == "mkmm" * 8
    accumulations = [call for call in forward.calls if call.name == "aten.addmm"]
    assert len(accumulations) == 7 and len({call.writes for call in accumulations}) == 1
    assert [call.kind for call in backward.calls] == ["triton"] * len(backward.calls)
