"""How FlexAttention is planned for Ascend: mask modes, compile options, tiles that fit, and errors. Nothing runs."""

import pytest
import torch
from harness import DEVICE, fresh_compile
from torch._inductor import config as inductor_config
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from torch_npu._inductor import config, target
from torch_npu._inductor.bench.workloads import WORKLOADS, causal, softcap
from torch_npu._inductor.kernel.flex import planner
from torch_npu._inductor.runtime import launcher, offline_compiler
from torch_npu._inductor.target import chips

pytestmark = pytest.mark.skipif(DEVICE != "npu" or not target.is_emulated(), reason="plans for any chip")


@pytest.fixture(autouse=True)
def _no_launches(monkeypatch):
    monkeypatch.setattr(launcher, "create_launcher", lambda kernel: lambda *args: None)


def create_empty_qkv(*shape, grad=False, dtype=torch.bfloat16):
    return [torch.empty(shape, dtype=dtype, device=DEVICE, requires_grad=grad) for _ in range(3)]


def create_blocks(mask_mod, length=256):
    return create_block_mask(mask_mod, None, None, length, length, DEVICE)


def compile_kernels(fn, *args, backend="default"):
    with fresh_compile() as calls, inductor_config.patch(npu_backend=backend):
        out = torch.compile(fn, fullgraph=True, dynamic=False)(*args)
        if out.requires_grad:
            torch.autograd.grad(out, args[:3], torch.empty_like(out))
    return [call.kernel for call in calls if call.kind == "triton"]


def plan_attention(*args, grad=False, backend="default", **keywords):
    """Return the generated kernels, without running the Ascend compiler."""
    with config.patch(emulator_compiles=False):
        inputs = create_empty_qkv(2, 4, 256, 128, grad=grad)
        return compile_kernels(lambda *qkv: flex_attention(*qkv, *args, **keywords), *inputs, backend=backend)


@pytest.mark.parametrize(
    ("chip", "backend", "name"),
    [
        ("Ascend910B3", "default", "causal_large_train"),
        ("Ascend910B3", "dvm", "softcap_train"),
        ("Ascend910_9382", "default", "window_train"),
        ("Ascend950PR_9579", "dvm", "causal_large_train"),
    ],
)
def test_workloads_compile_at_full_size(chip, backend, name):
    (workload,) = [workload for workload in WORKLOADS if workload.name == name]
    with pytest.MonkeyPatch.context() as patch:  # filling a gigabyte takes longer than compiling
        patch.setattr(torch, "randn", torch.empty)
        patch.setattr(torch.Tensor, "mul_", lambda tensor, _: tensor)
        inputs = workload.inputs(DEVICE)
    with target.override_target_chip(chips.ASCEND_CHIPS[chip]):
        kernels = compile_kernels(workload.fn, *inputs, backend=backend)
    roles = [kernel.name.split("_")[2] for kernel in kernels if kernel.name.startswith("flex_attention")]
    assert [role for role in roles if role != "mask"] == ["forward", "dq", "dkv"]
    for kernel in kernels:
        assert (
            kernel.compile_result.ok
            and not kernel.compile_result.slow_paths
            and not kernel.compile_result.multibuffer_dropped
        )
        assert kernel.overflow_count <= 1
        if "sync_block" in kernel.source.code:  # the compiler must pass no tile between the cores, as it sets no flags
            assert kernel.compile_result.workspace_bytes <= 4


def expensive_mask(b, h, q, k):
    return ((q * k) % 7 + (q + k) % 5 + (q - k) // 3 > 4) | (q == k)


@pytest.mark.parametrize(
    ("backend", "score_mod", "mask_mod", "reason"),
    [
        ("default", None, causal, "mask-in, because inline_cost"),
        ("default", None, lambda b, h, q, k: (q >= k) & (q - k < 70), "mask-out, because stored_cost"),
        ("dvm", None, causal, "mask-out, because backend=dvm"),
        ("dvm", softcap, causal, "mask-in, because backend=dvm"),
        ("dvm", lambda s, b, h, q, k: s + 1, expensive_mask, "mask-out, because mask_mod in UB"),
    ],
)
def test_mask_mode_selection(backend, score_mod, mask_mod, reason):
    kernels = plan_attention(score_mod, create_blocks(mask_mod), backend=backend)
    assert kernels[-1].source.metadata["reason"].startswith(reason)
    assert len(kernels) == (2 if reason.startswith("mask-out") else 1)


def test_compile_options_apply_only_to_attention_kernels():
    def layer(q, k, v):
        return flex_attention(q, k, v, block_mask=mask, kernel_options={"bwd_multibuffer": False}).cumsum(2)

    mask = create_blocks(causal)
    with config.patch(emulator_compiles=False):
        under_dvm, by_default = (
            compile_kernels(layer, *create_empty_qkv(1, 2, 256, 64, grad=True), backend=b) for b in ("dvm", "default")
        )
    dvm = {"sync_solver": True, "disable_tightly_coupled_buffer_reuse": True}
    for kernels, base in ((under_dvm, dvm), (by_default, {})):
        backward = {**base, "multibuffer": False}
        expected = {"flex_attention_forward": base, "flex_attention_dq": backward, "flex_attention_dkv": backward}
        assert len(kernels) > len(expected)
        for kernel in kernels:
            actual = {name: value for name, value in kernel.source.options.items() if name in (*dvm, "multibuffer")}
            assert actual == expected.get(kernel.name[:-9], {}), kernel.name


def test_tiles_shrink_until_they_fit():
    def attend(q, k, v):
        return flex_attention(q, k, v, kernel_options={"BLOCK_M": 256, "BLOCK_N": 512})

    (kernel,) = compile_kernels(attend, *create_empty_qkv(1, 32, 1024, 128))
    assert kernel.overflow_count and kernel.compile_result.ok


def raises_unsupported(cause):
    return pytest.raises(Exception, match=rf"flex_attention call at .*test_attention_plans.py:\d+: .*{cause}")


def test_overflow_at_the_minimum_tile_raises(monkeypatch):
    overflow = offline_compiler.CompileResult(ok=False, error="ub overflow", overflow=True)
    monkeypatch.setattr(offline_compiler, "compile_offline", lambda *args: overflow)
    with raises_unsupported(f"minimum tile size {planner.MIN_TILE} does not fit"):
        compile_kernels(lambda *qkv: flex_attention(*qkv), *create_empty_qkv(1, 1, 64, 64))


def test_errors_name_the_cause_and_the_line():
    float64_table, table = torch.zeros(4, dtype=torch.float64, device=DEVICE), torch.zeros(4, 64, device=DEVICE)
    with raises_unsupported("digamma"):
        plan_attention(lambda s, b, h, q, k: s.digamma())
    with raises_unsupported("float64 tensor"):
        plan_attention(lambda s, b, h, q, k: s + float64_table[h].float())
    with raises_unsupported("single elements"):
        plan_attention(lambda s, b, h, q, k: s + table[h].sum())
    with raises_unsupported("BLOCK_M is 48, expected a power of two"):
        plan_attention(kernel_options={"BLOCK_M": 48})
    with raises_unsupported("3 heads, expected 1 or the query's 4"):
        plan_attention(None, create_block_mask(causal, None, 3, 256, 256, DEVICE))
    with pytest.raises(Exception, match="unknown MASK_MODE 'inside'; the valid values are auto, in, out"):
        plan_attention(kernel_options={"MASK_MODE": "inside"})
    with pytest.raises(Exception, match="unknown PIPELINE 'off'; the valid values are True, False"):
        plan_attention(kernel_options={"PIPELINE": "off"})
