"""What the reference workloads execute on a simulated 910B3. `--update-golden` rewrites the expected counts."""

import json
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from harness import fresh_compile
from test_golden_kernels import pytestmark  # noqa: F401

from torch_npu._inductor.bench.simulation import estimate_workload
from torch_npu._inductor.bench.workloads import WORKLOADS
from torch_npu._inductor.simulator import estimation, tracing

COUNTS_PATH = Path(__file__).parent / "910b3_instructions.json"
TOLERANCE = 0.03  # long traces are extrapolated, and the compiler's output varies between runs
MAX_MODEL_ERROR = 1.7  # of the planner's cost model, as a factor
MIN_MODELED_US = 20


@pytest.mark.parametrize("workload", [x for x in WORKLOADS if x.family != "attention"], ids=lambda x: x.name)
def test_instruction_counts_and_cost_model(request, monkeypatch, tmp_path_factory, workload):
    if torch.npu.emulator.chip_name != "Ascend910B3":
        pytest.skip("the expected counts are for an Ascend910B3")
    monkeypatch.setattr(tracing, "MAX_ISSUES", 10_000)
    monkeypatch.setattr(estimation, "MAX_SURVEYED_BLOCKS", 1)
    estimates, estimate_launch = [], estimation.estimate_launch

    def record_estimate(launch, name):
        estimates.append(estimate_launch(launch, name))
        return estimates[-1]

    monkeypatch.setattr(estimation, "estimate_launch", record_estimate)
    with fresh_compile() as calls, torch.set_grad_enabled(workload.backward):
        estimate_workload(workload, torch.compile(workload.fn))

    counts = {}
    for instruction in (x for estimate in estimates for x in estimate.instructions):
        counts[instruction.pipe] = counts.get(instruction.pipe, 0) + instruction.count
    with FileLock(tmp_path_factory.getbasetemp().parent / "golden_instructions.lock"):
        expected = json.loads(COUNTS_PATH.read_text())
        if request.config.getoption("--update-golden"):
            expected[workload.name] = counts
            COUNTS_PATH.write_text(json.dumps(expected, indent=1, sort_keys=True) + "\n")
    assert counts["VECTOR"] > 0
    assert counts == pytest.approx(expected[workload.name], rel=TOLERANCE, abs=20), "if intended, use --update-golden"

    modeled_us = {call.name: call.kernel.source.metadata["estimated_us"] for call in calls if call.kernel}
    for estimate in estimates:
        if modeled_us[estimate.name] and estimate.estimated_us > MIN_MODELED_US:
            assert 1 / MAX_MODEL_ERROR < modeled_us[estimate.name] / estimate.estimated_us < MAX_MODEL_ERROR
