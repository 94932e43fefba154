"""Random edge-case programs match eager. CI runs a few of each mix; ci/sweep.sh runs thousands."""

import os
import random
from functools import partial

import edge_programs
import pytest
import torch
from harness import DEVICE, expose_data_races, fresh_compile, run_step
from programs import LENGTHS, MIXES, generate_from_steps, generate_program, is_small_and_exact
from test_programs import skip_if_pytorch_cannot_trace
from torch._dynamo.exc import BackendCompilerFailed, Unsupported, UserError

from torch_npu._inductor import config, report

PROGRAMS_PER_MIX = int(os.environ.get("EDGE_PROGRAM_CASES", "3"))
REGRESSION_SEEDS = {"half": (60,)}  # they always run


def for_each_seed(mix):
    return pytest.mark.parametrize("seed", sorted({*range(PROGRAMS_PER_MIX), *REGRESSION_SEEDS.get(mix, ())}))


@pytest.fixture
def rng(seed, random_target):
    """Select the target, and yield the generator for the test's other choices."""
    rng = random.Random(seed)
    with random_target(rng):
        yield rng


def load_program(source):
    scope = {"torch": torch}
    exec(source, scope)
    return scope["program"]


def run_compiled(program, args, **options):
    try:
        with fresh_compile() as calls, expose_data_races():
            outputs, inputs = run_step(torch.compile(program, **options), args, DEVICE)
    except (BackendCompilerFailed, Unsupported, UserError):
        skip_if_pytorch_cannot_trace(program, args, **options)
        raise
    return [tensor.cpu() for tensor in outputs + inputs], calls


def assert_equals_eager(actual, program, args, source):
    expected = sum(run_step(program, args, "cpu"), [])
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, msg=lambda text: f"{text}\n{source}")


def assert_generates_kernels(calls, source):
    assert any(call.kind in ("triton", "dvm") for call in calls), source


@for_each_seed("half")
def test_half_types_and_non_finite_values(seed, rng):
    create_input = partial(edge_programs.create_special_values, dtype=rng.choice([torch.float16, torch.bfloat16]))
    source, args = generate_from_steps(seed, edge_programs.HALF_STEPS, create_input, edge_programs.is_small)
    unobserved = load_program(source)

    def program(*args):
        """`isnan` observes the rounding of each result, so the results must equal eager's exactly."""
        return [torch.where(result.isnan(), 7, result) for result in unobserved(*args)]

    actual, calls = run_compiled(program, args, dynamic=rng.random() < 0.2)
    assert_generates_kernels(calls, source)
    assert_equals_eager(actual, program, args, source)


@for_each_seed("maxima")
def test_gradients_through_maxima(seed, rng):
    dtype = rng.choice([torch.float16, torch.bfloat16, torch.bfloat16, torch.float32])

    def is_moderate(result):
        return edge_programs.is_small(result) and result.abs().max() < 50

    def create_input(shape):
        return torch.randn(shape).to(dtype)

    source, args = generate_from_steps(seed, edge_programs.MAXIMUM_STEPS, create_input, is_moderate, LENGTHS[:8])
    program, args = load_program(source), [arg.requires_grad_() for arg in args]
    actual, calls = run_compiled(program, args, dynamic=rng.random() < 0.2)
    assert_generates_kernels(calls, source)
    for result, expected in zip(actual, sum(run_step(program, args, "cpu"), []), strict=True):
        # A gradient assigned to the wrong element is far outside this tolerance.
        tolerance = 8 * torch.finfo(dtype).eps * max(expected.abs().max().item(), 4)
        torch.testing.assert_close(result, expected, rtol=0, atol=tolerance, msg=lambda text: f"{text}\n{source}")


@for_each_seed("empty")
def test_empty_and_data_dependent_sizes(seed, rng):
    def is_exact(result):
        return result.numel() == 0 or is_small_and_exact(result)

    source, args = generate_from_steps(seed, edge_programs.EMPTY_STEPS, accept=is_exact, lengths=(0, *LENGTHS))
    program = load_program(source)
    actual, calls = run_compiled(program, args, fullgraph=True, dynamic=rng.random() < 0.2)
    if args[0].numel():
        assert_generates_kernels(calls, source)
    assert_equals_eager(actual, program, args, source)


@for_each_seed("scalars")
def test_python_scalars_on_warm_caches(seed, rng, tmp_path, monkeypatch):
    scalars = [("scale", 2.0), ("count", 7)]
    source, args = generate_from_steps(seed, edge_programs.SCALAR_STEPS, lengths=LENGTHS[:6], scalars=scalars)
    program, args = load_program(source), [arg.requires_grad_(seed % 2 == 0) for arg in args]
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    with report.record_calls() as calls:
        for _ in range(2):  # the second iteration loads the graphs from the caches
            torch._dynamo.reset()
            compiled = torch.compile(program)
            for scale, count in zip(rng.sample([0.25, 0.5, 1.5, 2.0], 3), rng.choices([2, 3, 7], k=3)):
                actual = [tensor.cpu() for tensor in sum(run_step(compiled, [*args, scale, count], DEVICE), [])]
                expected = sum(run_step(program, [*args, scale, count], "cpu"), [])
                torch.testing.assert_close(actual, expected, msg=lambda text: f"{text}\n{source}")
    assert_generates_kernels(calls, source)


@for_each_seed("foreach")
def test_foreach_operators(seed, rng):
    source, args = generate_from_steps(seed, edge_programs.FOREACH_STEPS)
    program = load_program(source)
    actual, calls = run_compiled(program, args, dynamic=rng.random() < 0.2)
    assert_generates_kernels(calls, source)
    assert_equals_eager(actual, program, args, source)


@for_each_seed("fallback")
def test_one_operator_forced_to_fall_back(seed, rng):
    if rng.random() < 0.3:
        source, args = generate_from_steps(seed, edge_programs.FOREACH_STEPS)
    else:
        source, args = generate_program(seed + 10_000, rng.choice(list(MIXES)))
    program = load_program(source)
    with config.patch(emulator_compiles=False):
        _, calls = run_compiled(program, args)
    operators = sorted({name for call in calls if call.kind != "eager" for name in call.operators})
    with config.patch(fallback_list=rng.choice([*operators, "allfallback"])):
        actual, _ = run_compiled(program, args)
    assert_equals_eager(actual, program, args, source)
