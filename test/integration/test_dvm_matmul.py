"""DVM's matmul fusion: a product and its epilogue as one mix kernel."""

import copy
import math
import random

import pytest
import torch
import torch.nn.functional as F
from cases import SEEDS, create_random_tensor
from harness import DEVICE, InFloat64, Run, assert_matches_reference, check, compare_with_eager, fresh_compile
from test_matmul import EPILOGUES, OPERATORS, create_operands
from torch._inductor import config as inductor_config

from torch_npu._inductor import config, target
from torch_npu._inductor.bench.workloads import swiglu
from torch_npu._inductor.dvm import template
from torch_npu._inductor.target import chips

pytestmark = pytest.mark.skipif(DEVICE != "npu", reason="a graph on CUDA never uses DVM")
BATCHED = (3, 20, 48), (3, 20, 32), (3, 32, 48)


@pytest.fixture(autouse=True)
def _enable_fusion():
    with inductor_config.patch(npu_backend="dvm"), config.patch(dvm_matmul_fusion=True):
        yield


def get_kinds(run):
    return ["mix" if "k.matmul" in call.metadata.get("source", "") else call.kind for call in run.calls]


def get_notes(run):
    return " ".join(note for call in run.calls for note in call.notes)


def check_mix_kernel(fn, *args, **options):
    run = check(fn, *args, **options)
    assert get_kinds(run) == ["mix"], get_notes(run)
    return run.calls[0].metadata["source"]


@pytest.mark.parametrize("name", OPERATORS)
def test_each_operator_with_its_epilogue(name):
    check_mix_kernel(lambda *args: F.gelu(OPERATORS[name](*args)), *create_operands(*BATCHED))


@pytest.mark.parametrize("name", OPERATORS)
def test_disabled_fusion_uses_the_library_matmul(name):
    with config.patch(dvm_matmul_fusion=False):
        run = check(lambda *args: OPERATORS[name](*args).relu(), *create_operands(*BATCHED))
    assert get_kinds(run) == ["library", "dvm"] and "fusion is off" in get_notes(run)


@pytest.mark.parametrize("name, trans_a, trans_b", [("mm", 1, 0), ("addmm", 0, 1), ("bmm", 1, 1), ("baddbmm", 1, 1)])
def test_transposed_operands_are_flags(name, trans_a, trans_b):
    c, a, b = create_operands(*BATCHED)
    a, b = (x.mT.contiguous().mT if transposed else x for x, transposed in ((a, trans_a), (b, trans_b)))
    assert f"{bool(trans_a)}, {bool(trans_b)})" in check_mix_kernel(OPERATORS[name], c, a, b)


@pytest.mark.parametrize("m, n", [(1, 1), (1, 24), (24, 1), (2, 2)])
def test_small_matmuls_are_fused(m, n):
    check_mix_kernel(
        lambda c, a, b: torch.addmm(c, a, b).exp(), *create_operands((n,), (m, 8), (8, n), dtype=torch.float16)
    )


@pytest.mark.parametrize("name", OPERATORS)
def test_k_of_one_is_a_multiplication(name):
    assert get_kinds(check(OPERATORS[name], *create_operands((3, 20, 48), (3, 20, 1), (3, 1, 48)))) == ["dvm"]


@pytest.mark.parametrize("shape", [(48,), (20, 48), (3, 1, 48), (3, 20, 1), ()])
def test_baddbmm_broadcasts_its_bias(shape):
    check_mix_kernel(lambda c, a, b: torch.baddbmm(c, a, b, beta=0.5).relu(), *create_operands(shape, *BATCHED[1:]))


def test_float16_bias_is_a_matmul_argument():
    source = check_mix_kernel(F.linear, *create_operands((2, 20, 32), (48, 32), (48,), dtype=torch.float16))
    assert "k.add" not in source and "k.cast" not in source


def test_template_buffer_describes_the_matmul(monkeypatch):
    buffers, emit = [], template.DvmTemplateBuffer.emit
    monkeypatch.setattr(template.DvmTemplateBuffer, "emit", lambda self, chip: buffers.append(self) or emit(self, chip))
    check_mix_kernel(
        lambda x, w, b: F.linear(x, w, b).relu(), *create_operands((20, 32), (48, 32), (48,), dtype=torch.float16)
    )
    buffer = buffers[-1]
    assert [tuple(view.shape) for view in (buffer.lhs, buffer.rhs, buffer.bias)] == [(20, 32), (48, 32), (48,)]
    assert (buffer.transpose_lhs, buffer.transpose_rhs) == (False, True)
    assert buffer.result is not buffer.dot and buffer.result in buffer.epilogue.values


def test_beta_zero_ignores_nan():
    nan = torch.full(BATCHED[0], math.nan, dtype=torch.bfloat16)
    check_mix_kernel(lambda c, a, b: torch.baddbmm(c, a, b, beta=0, alpha=2), nan, *create_operands(*BATCHED[1:]))


FUSED = {
    "several users": lambda a, b, c: ((y := a @ b), y.relu(), y.float() * c, y > 0),
    "view": lambda a, b, c: (a @ b).view(4, 6, 24),
    "view and pointwise": lambda a, b, c: (a @ b).view(4, 6, 2, 12).sigmoid() + c.view(4, 6, 2, 12),
    "flattened": lambda a, b, c: (a @ b).flatten() * c.flatten(),
    "row and column": lambda a, b, c: (a @ b) * c[0] + c[1, :, None],
    "condition": lambda a, b, c: torch.where(c > 0, a @ b, -1.0),
    "view inputs": lambda a, b, c: (a.view(12, 48)[2:] @ b.view(48, 12)).tanh(),
    "two views of one buffer": lambda a, b, c: (a[:12] @ a[12:].t()).relu(),
    "an operand in the epilogue": lambda a, b, c: a @ a.t() + a,
}


@pytest.mark.parametrize("name", FUSED)
def test_epilogue_is_fused(name):
    check_mix_kernel(FUSED[name], *create_operands((24, 24), (24, 24), (24, 24)))


REJECTED = {
    "prologue": (lambda a, b, c: (a * 2) @ b, ["dvm", "mix"], "prologue fusion"),
    "reduction": (lambda a, b, c: (a @ b).sum(-1), ["mix", "dvm"], "has a reduction"),
    "second matmul": (lambda a, b, c: swiglu(a[0], b[0], c[0]), ["mix", "mix"], "2 matmuls"),
    "batch broadcast": (lambda a, b, c: (a @ b) * c[0], ["mix", "dvm"], "batch axes"),
    "broadcast in rows": (lambda a, b, c: (a[0] @ b[0]).view(2, 8, 16) * c[0, :8], ["mix", "dvm"], "within a matmul"),
    "larger result": (lambda a, b, c: (a[0] @ b[0]) * c, ["mix", "dvm"], "not fused"),
    "strided input": (lambda a, b, c: a[0] @ b[0] * c.view(16, 48)[:, :16], ["mix", "dvm"], "contiguous"),
    "transposed result": (lambda a, b, c: (a @ b).transpose(0, 1).contiguous(), ["mix", "dvm"], "contiguous"),
    "missing function": (lambda a, b, c: (a @ b).sin(), ["mix", "triton"], "not support sin"),
    "update in place": (lambda a, b, c: c.mul_(a @ b), ["mix", "dvm"], "in place"),
}


@pytest.mark.parametrize("name", REJECTED)
def test_rejected_fusion_reports_its_reason(name):
    fn, expected, message = REJECTED[name]
    run = check(fn, *create_operands(*[(3, 16, 16)] * 3))
    assert get_kinds(run) == expected and message in get_notes(run), get_notes(run)


def test_horizontal_fusion_is_rejected():
    run = check(lambda a, b, c: (a @ b + c, c.exp(), a.relu()), *create_operands(*[(16, 16)] * 3))
    assert sorted(get_kinds(run)) == ["dvm", "dvm", "mix"]


def test_epilogue_fusion_can_be_disabled():
    run = check(lambda a, b: (a @ b).relu(), *create_operands((16, 16), (16, 16)), options={"epilogue_fusion": False})
    assert get_kinds(run) == ["mix", "dvm"] and "epilogue_fusion is False" in get_notes(run)


@pytest.mark.parametrize(
    "args, dynamic, message",
    [
        (create_operands((8, 16), (16, 24), dtype=torch.float32), False, "float16 or bfloat16"),
        (create_operands((2, 65536), (65536, 2)), False, "<= 65280"),
        (create_operands((8, 16), (16, 24)), True, "static"),
        ([create_operands((8, 32))[0][:, :16], *create_operands((16, 24))], False, "contiguous"),
    ],
)
def test_unsupported_matmul_uses_the_library(args, dynamic, message):
    run = check(lambda a, b: (a @ b).relu(), *args, dynamic=dynamic)
    assert get_kinds(run) == ["library", "dvm"] and message in get_notes(run), get_notes(run)


def test_dynamic_rows():
    def fn(x, w, b):
        return F.linear(x, w, b).relu() + x

    compiled = torch.compile(fn, fullgraph=True)
    with fresh_compile() as calls:
        for rows in (10, 20, 33):
            compare_with_eager(compiled, fn, create_operands((2, rows, 32), (32, 32), (32,)))
    assert [call.metadata["source"].count("'mix', dynamic=True") for call in calls] == [0, 1]


def test_950_supports_dynamic_k():
    if not target.is_emulated():
        pytest.skip("only the emulator can override the target chip")
    with target.override_target_chip(chips.ASCEND_CHIPS["Ascend950PR_9579"]):
        check_mix_kernel(
            lambda x, w, b: F.linear(x, w, b).relu(), *create_operands((20, 32), (48, 32), (48,)), dynamic=True
        )


def test_training():
    args = create_operands((3, 30, 48), (96, 48), (96,), (48, 96), requires_grad=True)
    run = check(lambda x, w1, b1, w2: x + F.linear(F.gelu(F.linear(x, w1, b1)), w2), *args, tolerance_factor=2)
    assert get_kinds(run).count("mix") == 6 and set(get_kinds(run)) == {"mix", "dvm"}


@pytest.mark.parametrize("seed", range(2 * len(SEEDS)))
def test_random_shapes_layouts_and_epilogues(seed):
    rng = random.Random(seed)
    batch, m, n, k = rng.choice([1, 2, 3]), *(rng.choice([1, 7, 16, 40, 129]) for _ in range(3))
    dtype = rng.choice([torch.bfloat16, torch.float16])
    shapes = (batch, m, n), (batch, m, k), (rng.choice([1, batch]), k, n)
    args = [create_random_tensor(rng, shape, dtype) for shape in shapes]
    args = [rng.choice([x, x.contiguous(), x.mT.contiguous().mT]) for x in args]
    operator, epilogue = list(OPERATORS.values())[seed % 4], rng.choice(EPILOGUES)

    def fn(c, a, b):
        return epilogue(operator(c, a / 4, b.expand(batch, -1, -1)))

    check(fn, *args, dynamic=rng.random() < 0.25, tolerance_factor=3)


@pytest.mark.parametrize("dtype, fusion", [(torch.float32, False), (torch.bfloat16, True)])
def test_small_glm_logits_match_the_cpu(dtype, fusion):
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "head_dim": 16, "vocab_size": 200}
    glm = transformers.GlmConfig(**sizes, num_hidden_layers=2, pad_token_id=0, eos_token_id=1, initializer_range=0.1)
    model, tokens = transformers.GlmForCausalLM(glm).eval().to(dtype), torch.randint(200, (2, 12))
    compiled = torch.compile(copy.deepcopy(model).to(DEVICE), fullgraph=True)
    with torch.no_grad(), config.patch(dvm_matmul_fusion=fusion), fresh_compile() as calls:
        actual = compiled(tokens.to(DEVICE), use_cache=False).logits
        on_cpu = model(tokens, use_cache=False).logits
        with InFloat64():
            exact = model.double()(tokens, use_cache=False).logits
    assert_matches_reference([actual], [on_cpu], [exact], tolerance_factor=2)
    kinds = get_kinds(Run(calls, [], compiled, []))
    assert "dvm" in kinds and (kinds.count("mix") >= 13) == fusion
