"""INDUCTOR_ASCEND_CHECK_ACCURACY=1 accepts correct kernels, and reports the first incorrect one."""

import re
import runpy
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, check, fresh_compile
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from torch_npu._inductor import config
from torch_npu._inductor.checker import comparison
from torch_npu._inductor.checker.comparison import WrongKernel
from torch_npu._inductor.codegen.triton import module
from torch_npu._inductor.dvm.listing import Listing


@pytest.fixture(autouse=True)
def verified(monkeypatch):
    """Enable the check, and collect the names of the buffers that each checked call writes."""
    names, verify = [], comparison.Checker._find_mismatch
    monkeypatch.setattr(comparison.Checker, "_find_mismatch", lambda self: names.append(self.written) or verify(self))
    with config.patch(check_accuracy=True):
        yield names


def corrupt_source(monkeypatch, old, new):
    print_module = module.print_module
    monkeypatch.setattr(module, "print_module", lambda *args: re.sub(old, new, print_module(*args)))


def update_in_place(x, y):
    x[1:, ::2] += y[:-1, ::2].exp()
    return torch.cat([x.flip(0) * 2, F.pad(y, (1, -1), value=3.0), y.t().relu().t()], 1)


def index_with_arange(scores, table):
    shifted = torch.arange(6, device=scores.device) + 2
    return scores.where(shifted[None] <= shifted[:, None], -9.0), table[shifted[None]].sum(-1)


def randn(*shape, dtype=torch.float32, grad=False):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype).requires_grad_(grad)


CASES = {
    "norm": (lambda x, w: F.layer_norm(x, (48,), w), randn(20, 48, grad=True), randn(48, grad=True)),
    "matmul": (lambda x, w: F.gelu(F.linear(x, w)).softmax(0), *(randn(n, 64, dtype=torch.bfloat16) for n in (40, 32))),
    "scans": (lambda x: (x.t().cumsum(0), x.logcumsumexp(1)), randn(9, 37)),
    "updates": (update_in_place, randn(6, 10), randn(6, 10)),
    "positions": (index_with_arange, randn(6, 6), randn(9, 16)),
    "embedding": (lambda table, ids: F.embedding(ids, table).tanh(), randn(7, 16, grad=True), torch.arange(12) % 7),
    "integers": (lambda x: ((x * 3).argmax(1), (x * 7).int() // 3 % 5, (x > 1).any(0)), randn(12, 20)),
}


@pytest.mark.parametrize("name", CASES)
def test_correct_kernels_pass(name, verified):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "the accuracy of")
        check(*CASES[name])
    assert verified


@pytest.mark.skipif(DEVICE != "npu", reason="DVM runs only on Ascend")
def test_incorrect_dvm_kernel_is_reported_and_reproduced(monkeypatch):
    def fn(x):
        return (x * 2).exp().sum(1)

    check(fn, randn(8, 64), options={"npu_backend": "dvm"})
    source = Listing.print_body
    monkeypatch.setattr(Listing, "print_body", lambda *args: source(*args).replace("exp(", "abs("))
    with fresh_compile(), pytest.raises(WrongKernel, match="^dvm_") as caught:
        torch.compile(fn, options={"npu_backend": "dvm"})(randn(8, 64).to(DEVICE))
    with pytest.raises(WrongKernel):
        runpy.run_path(re.search(r"run (.*reproduce\.py)", str(caught.value))[1], run_name="__main__")


def test_attention_is_checked_forward_and_backward(monkeypatch, verified):
    mask = create_block_mask(lambda b, h, q, k: q - 4 >= k, None, None, 160, 160, device="cpu").to(DEVICE)
    shapes = (1, 2, 160, 16), (1, 1, 160, 16), (1, 1, 160, 16), (2,)
    q, k, v, slope = (torch.randn(shape).to(DEVICE).requires_grad_() for shape in shapes)

    @torch.compile
    def attention(q, k, v):
        return flex_attention(q, k, v, lambda s, b, h, i, j: s * slope[h], block_mask=mask, enable_gqa=True)

    with fresh_compile(), warnings.catch_warnings():
        warnings.filterwarnings("error", "the accuracy of")
        attention(q, k, v).square().sum().backward()
    assert len(verified) >= 2
    corrupt_source(monkeypatch, r"0\.25", "0.26")
    with fresh_compile(), pytest.raises(WrongKernel, match="flex_attention"):
        attention(q, k, v)


def three_kernels(x):
    first = x.exp().i0()
    second = first.sin().i0()
    return (second + 1).sin()


@pytest.mark.parametrize("dynamic", [False, True])
def test_first_incorrect_kernel_is_reported_and_reproduced(monkeypatch, dynamic, capsys):
    corrupt_source(monkeypatch, r"tl\.sin\(", "tl.cos(")
    with fresh_compile() as calls, pytest.raises(WrongKernel) as caught:
        torch.compile(three_kernels, dynamic=dynamic)(randn(8, 40).to(DEVICE))
    monkeypatch.undo()
    correct, incorrect, _ = (call.name for call in calls if call.kind == "triton")
    message = str(caught.value)
    assert message.startswith(f"{incorrect} gave a wrong result: 320 of the 320 elements")
    assert f":{three_kernels.__code__.co_firstlineno + 2}  second = first.sin()" in message
    assert "NPU_INDUCTOR_FALLBACK_LIST=aten.sin" in message

    script = Path(re.search(r"run (.*reproduce\.py)", message)[1])
    assert correct not in script.read_text()
    with pytest.raises(WrongKernel, match=re.escape(message.splitlines()[0])):
        runpy.run_path(str(script), run_name="__main__")
    script.write_text(script.read_text().replace("tl.cos(", "tl.sin("))
    runpy.run_path(str(script), run_name="__main__")
    assert capsys.readouterr().out == "The result matches the reference.\n"


def test_one_unwritten_element_is_detected_in_a_backward_pass(monkeypatch):
    x = randn(4099, dtype=torch.bfloat16).to(DEVICE).requires_grad_()
    with fresh_compile():
        result = torch.compile(lambda x: x.exp())(x)
        corrupt_source(monkeypatch, "< 4099", "< 4098")
        with pytest.raises(WrongKernel, match="1 of the 4099 elements .* at offset 4098"):
            result.backward(torch.full_like(result, 100))


def test_small_error_is_detected(monkeypatch):
    corrupt_source(monkeypatch, r"\* 3\.0", "* 3.0003")
    with fresh_compile(), pytest.raises(WrongKernel):
        torch.compile(lambda x: (x * 3).exp().sum(1))(randn(8, 64).to(DEVICE))


def test_unsupported_kernel_is_skipped_with_a_warning():
    with fresh_compile(), pytest.warns(UserWarning, match="is not checked: it generates random numbers"):
        torch.compile(lambda x: F.dropout(x, 0.5))(randn(64).to(DEVICE))


def test_disabled_check_compares_nothing(verified):
    with config.patch(check_accuracy=False):
        check(lambda x: x + 1, randn(4))
    assert not verified
