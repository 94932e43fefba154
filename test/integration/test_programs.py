"""Random programs match eager exactly. CI runs a few; ci/sweep.sh runs thousands."""

import os
import random

import pytest
import torch
from harness import DEVICE, expose_data_races, fresh_compile, run_step
from programs import generate_program
from torch._dynamo.exc import BackendCompilerFailed, Unsupported, UserError

PROGRAM_COUNT = int(os.environ.get("PROGRAM_CASES", "12"))
GENERAL_REGRESSION_SEEDS = (46, 159, 179, 245, 490, 595, 807, 2720, 3206, 3618, 4167)  # seeds that always run
OVERWRITING_REGRESSION_SEEDS = (32, 116, 722)
SIMULATED_SEEDS = (52, 126, 425, 444, 463)  # each met a fault of the Ascend compiler


def skip_if_pytorch_cannot_trace(program, args, **options):
    torch._dynamo.reset()
    try:
        run_step(torch.compile(program, backend="aot_eager_decomp_partition", **options), args, "cpu")
    except (BackendCompilerFailed, Unsupported, UserError):
        pytest.skip("it fails on the CPU too, before any code is generated")


def assert_program_equals_eager(source, args, dynamic=False, matmul_backends="ATEN,TRITON"):
    scope = {"torch": torch}
    exec(source, scope)
    compiled = torch.compile(scope["program"], dynamic=dynamic, options={"max_autotune_gemm_backends": matmul_backends})
    try:
        with fresh_compile() as calls, expose_data_races():
            actual = run_step(compiled, args, DEVICE)
    except BackendCompilerFailed:
        skip_if_pytorch_cannot_trace(scope["program"], args)
        raise
    assert any(call.kind in ("triton", "dvm") for call in calls), source
    for result, expected in zip(sum(actual, []), sum(run_step(scope["program"], args, "cpu"), []), strict=True):
        assert torch.equal(result.cpu(), expected), source


def run_seed(seed, mix, random_target):
    rng = random.Random(seed)
    with random_target(rng):
        assert_program_equals_eager(
            *generate_program(seed, mix),
            dynamic=rng.random() < 0.2,
            matmul_backends=rng.choice(["TRITON", "ATEN,TRITON"]),
        )


@pytest.mark.parametrize("seed", sorted({*range(PROGRAM_COUNT), *GENERAL_REGRESSION_SEEDS}))
def test_random_program(seed, random_target):
    run_seed(seed, "general", random_target)


@pytest.mark.parametrize("seed", sorted({*range(PROGRAM_COUNT // 5), *OVERWRITING_REGRESSION_SEEDS}))
def test_program_that_overwrites(seed, random_target):
    run_seed(seed, "overwriting", random_target)


@pytest.mark.parametrize("seed", SIMULATED_SEEDS)
def test_random_program_on_the_simulator(seed, simulator, random_target):
    run_seed(seed, "general", random_target)
    assert simulator.called
