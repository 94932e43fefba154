"""The generated source of the reference workloads. `--update-golden` rewrites the expected files."""

from pathlib import Path
from unittest import mock

import pytest
import torch

from torch_npu._inductor import explain, target
from torch_npu._inductor.bench.workloads import WORKLOADS
from torch_npu._inductor.explainer import dry_run, recorder

GOLDEN_TORCH_VERSION = "2.14."  # other versions decompose some operators differently
TARGETS = {
    "910b3": ("Ascend910B3", "default"),
    "950": ("Ascend950PR_9579", "default"),
    "dvm": ("Ascend910B3", "dvm"),
    "h100": ("H100", "default"),
}

pytestmark = pytest.mark.skipif(
    not (target.is_emulated() and torch.__version__.startswith(GOLDEN_TORCH_VERSION)),
    reason=f"the expected files are for the emulator on torch {GOLDEN_TORCH_VERSION}x",
)


def generate_listing(workload, chip, backend):
    """Return every device call of the first plan, which the Ascend compiler has not checked."""
    with (
        mock.patch.object(dry_run, "has_ascend_compiler", lambda: False),
        mock.patch.object(recorder, "has_ascend_compiler", lambda: False),
    ):
        inputs = workload.inputs("meta")
        options = {"npu_backend": backend}
        explanation = explain(workload.fn, *inputs, chip=chip, backward=workload.backward, options=options)
    assert explanation.kernels
    return "\n".join(f"## {call.kind} {call.name}\n{call.source}" for call in explanation.calls)


@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.name)
@pytest.mark.parametrize("target_name", TARGETS)
def test_generated_source_is_unchanged(request, target_name, workload):
    listing = generate_listing(workload, *TARGETS[target_name])
    path = Path(__file__).parent / target_name / f"{workload.name}.txt"
    if request.config.getoption("--update-golden"):
        path.parent.mkdir(exist_ok=True)
        path.write_text(listing)
    assert listing == path.read_text(), "if the change is intended, run with --update-golden"
