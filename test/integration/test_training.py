"""Training and serving features: checkpointing, optimizers, custom operators, and mixed devices."""

import copy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from harness import DEVICE, assert_matches_reference, check, fresh_compile
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from torch_npu._inductor import target

requires_emulator = pytest.mark.skipif(not target.is_emulated(), reason="needs the emulator")


def create_leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def apply_block(x, up, down):
    return x + F.gelu(F.layer_norm(x, x.shape[-1:]) @ up) @ down


def count_saved_bytes(function, *args):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes) or x, lambda x: x):
        function(*(arg.to(DEVICE) for arg in args))
    return sum(sizes)


def test_checkpointing_recomputes_instead_of_saving():
    args = create_leaves((2, 24, 32), (32, 128), (128, 32))
    run = check(lambda *args: checkpoint(apply_block, *args, use_reentrant=False), *args, tolerance_factor=2)
    assert count_saved_bytes(run.compiled, *args) == sum(arg.nbytes for arg in args)


@pytest.mark.parametrize("recomputed", [False, True], ids=["plain", "checkpointed"])
def test_backward_uses_the_forwards_dropout_mask(recomputed):
    def apply_dropout(x):
        return F.dropout(x.exp(), 0.25)

    function = (lambda x: checkpoint(apply_dropout, x, use_reentrant=False)) if recomputed else apply_dropout
    x, compiled = torch.randn(40, 100, device=DEVICE, requires_grad=True), torch.compile(function, fullgraph=True)
    with fresh_compile() as calls:
        first, second = compiled(x), compiled(x)
        assert_close(torch.autograd.grad(first.sum(), x)[0], first)
    assert any(call.kind == "triton" for call in calls)
    assert 0.7 < first.count_nonzero() / first.numel() < 0.8 and not first.equal(second)


def test_checkpoint_replays_the_rng_state_of_a_fallback():
    def scale_randomly(x):
        return x.exp() * torch.randperm(x.shape[1], device=x.device)

    x = torch.randn(40, 100, device=DEVICE, requires_grad=True)
    compiled = torch.compile(lambda x: checkpoint(scale_randomly, x, use_reentrant=False), fullgraph=True)
    with fresh_compile() as calls:
        first, second = compiled(x), compiled(x)
        assert_close(torch.autograd.grad(first.sum(), x)[0], first)
    assert any(call.kind == "triton" for call in calls) and not first.equal(second)


OPTIMIZERS = {
    "adamw": torch.optim.AdamW,
    "sgd": lambda parameters, rate: torch.optim.SGD(parameters, rate, momentum=0.9, foreach=True),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer_step_with_clipping_and_a_schedule(name):
    initial_parameters = create_leaves((24, 40), (40,), (3, 5, 7))
    gradients = [[torch.randn_like(parameter) for parameter in initial_parameters] for _ in range(4)]

    def train(device, dtype, compiler=lambda step: step):
        parameters = [torch.nn.Parameter(x.detach().to(device, dtype, copy=True)) for x in initial_parameters]
        optimizer = OPTIMIZERS[name](parameters, torch.tensor(0.1))
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

        @compiler
        def step():
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()

        for i, batch in enumerate(gradients):
            for parameter, gradient in zip(parameters, batch):
                parameter.grad = gradient.to(parameter, copy=True)
            with torch.compiler.set_stance("fail_on_recompile" if i > 1 else "default"):
                step()
            schedule.step()
        return [parameter.detach() for parameter in parameters]

    with fresh_compile() as calls:
        actual = train(DEVICE, torch.float32, torch.compile)
    # PyTorch's traced Adam computes 1 - 0.999**step in fp32, and its eager one in Python.
    assert_matches_reference(actual, train(DEVICE, torch.float32), train("cpu", torch.float64), tolerance_factor=4)
    assert any(call.kind == "triton" for call in calls)
    assert not [call.name for call in calls if call.kind == "eager"]


@torch.library.custom_op("training_test::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3


cube.register_fake(torch.empty_like)
cube.register_autograd(
    lambda ctx, gradient: 3 * ctx.saved_tensors[0] ** 2 * gradient,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@torch.library.custom_op("training_test::write_rows", mutates_args=["cache"])
def write_rows(cache: torch.Tensor, rows: torch.Tensor, initial_parameters: int) -> None:
    cache[initial_parameters : initial_parameters + len(rows)] = rows


def test_custom_operator_trains_between_kernels():
    check(lambda x: cube(x.t().sin()).softmax(-1), *create_leaves((12, 20)), eager=["cube"], tolerance_factor=2)


def test_mutating_custom_operator_is_ordered_between_its_readers():
    def function(cache, rows):
        before = cache.sum(0)
        write_rows(cache, rows.cos(), 3)
        return before, cache.sum(0)

    check(function, torch.randn(12, 20), torch.randn(2, 20), eager=["write_rows"])


@triton.jit
def square_in_place(x, n, BLOCK: tl.constexpr):
    lanes = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + lanes, lanes < n)
    tl.store(x + lanes, values * values, lanes < n)


@torch.library.triton_op("training_test::square", mutates_args=())
def square(x: torch.Tensor) -> torch.Tensor:
    out = x.clone(memory_format=torch.contiguous_format)
    torch.library.wrap_triton(square_in_place)[(triton.cdiv(x.numel(), 64),)](out, x.numel(), 64)
    return out


square.register_autograd(
    lambda ctx, gradient: 2 * ctx.saved_tensors[0] * gradient,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@pytest.mark.parametrize("dynamic", [False, True])
def test_triton_operator_trains_between_kernels(dynamic):
    def wrap_operator(operator):
        return lambda x: operator(x.t().sin()) + x.t().sin()

    check(wrap_operator(square), *create_leaves((12, 20)), reference_fn=wrap_operator(torch.square), dynamic=dynamic)


@pytest.mark.parametrize("sign", [1, -1])
def test_branch_on_a_device_value_trains(sign):
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: x.softmax(-1), lambda x: x.sin() * 2, (x,))

    def compute_reference(x):
        return x.softmax(-1) if sign > 0 else x.sin() * 2

    check(function, (sign * torch.rand(6, 20)).requires_grad_(), reference_fn=compute_reference, tolerance_factor=2)


def test_loop_until_a_device_value_converges():
    def halve(x):
        return torch.while_loop(lambda x: x.abs().max() > 0.1, lambda x: (x / 2,), (x,))[0]

    check(halve, torch.linspace(-3, 3, 50), reference_fn=lambda x: x / 32)


def test_cpu_work_in_the_same_graph():
    def function(on_cpu, on_device):
        scaled = on_cpu.exp().cumsum(0).to(on_device.device) * on_device
        return scaled.softmax(-1), scaled.sum(0).cpu().tanh() + on_cpu

    def run_with_gradients(function, device):
        on_cpu, on_device = (x.detach().to(d).requires_grad_() for x, d in zip(args, ("cpu", device)))
        outputs = function(on_cpu, on_device)
        return *outputs, *torch.autograd.grad(sum(x.square().sum().cpu() for x in outputs), (on_cpu, on_device))

    args = torch.randn(20) - 3, torch.randn(6, 20)
    with fresh_compile() as calls:
        actual = run_with_gradients(torch.compile(function, fullgraph=True), DEVICE)
    assert [x.device.type for x in actual] == [DEVICE, "cpu", "cpu", DEVICE]
    assert_close(actual, run_with_gradients(function, "cpu"), check_device=False, atol=1e-5, rtol=1e-4)
    assert any(call.kind == "triton" for call in calls)


@requires_emulator
def test_training_on_the_second_device_and_another_stream():
    model = torch.nn.Sequential(torch.nn.Linear(20, 32), torch.nn.LayerNorm(32), torch.nn.GELU())
    npu_model, x = copy.deepcopy(model).to("npu:1"), torch.randn(6, 20)
    model(x).square().mean().backward()
    with torch.npu.emulator.record() as record, torch.npu.stream(torch.npu.Stream("npu:1")):
        torch.compile(npu_model, fullgraph=True)(x.to("npu:1")).square().mean().backward()
    assert record.launches and torch.npu.current_device() == 0
    assert_close([p.grad for p in npu_model.parameters()], [p.grad.to("npu:1") for p in model.parameters()])


# Prints the generated code, and skips the C++ compiler, which would take most of the time.
CPU_CODE = """
import re, sys, torch
from torch._inductor.utils import get_code
from torch._inductor import config

config.force_disable_caches, config.cpp.vec_isa_ok = True, False
model = torch.nn.Sequential(
    torch.nn.Conv2d(4, 8, 3), torch.nn.GELU(), torch.nn.Flatten(), torch.nn.Linear(288, 5), torch.nn.Softmax(-1)
).requires_grad_(False)

def get_cpu_code():
    torch._dynamo.reset()
    sources = get_code(torch.compile(lambda x: model(x).cumsum(0) * x.var()), torch.ones(2, 4, 8, 8))
    return re.sub("# AOT ID.*", "", "".join(sources))

assert "torch_npu._inductor" not in sys.modules
before = get_cpu_code()
import torch_npu._inductor
assert "cpp_fused" in before and get_cpu_code() == before
"""


@requires_emulator
def test_importing_the_backend_does_not_change_cpu_code(monkeypatch):
    with monkeypatch.context() as patch:
        patch.delenv("TORCH_NPU_EMULATE")
        process = subprocess.run([sys.executable, "-c", CPU_CODE], capture_output=True, text=True, cwd="/")
    assert process.returncode == 0, process.stderr
