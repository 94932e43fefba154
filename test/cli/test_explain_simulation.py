"""`explain` with `simulate=True`, as a function and as a command."""

import itertools
import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from test_explain import PageParser, command, create_meta_tensor  # noqa: F401

from _torch_npu_inductor.cli.explain import _create_simulation_inputs
from torch_npu._inductor import explain, explainer, target
from torch_npu._inductor.bench.suites import load_workloads
from torch_npu._inductor.errors import NpuInductorError, SimulationError
from torch_npu._inductor.explainer.estimates import EstimatedCall
from torch_npu._inductor.explainer.recorder import has_ascend_compiler
from torch_npu._inductor.simulator import estimation
from torch_npu._inductor.simulator.profile import MAX_TIMELINE_EVENTS
from torch_npu._inductor.simulator.records import SlowPattern

pytestmark = pytest.mark.skipif(
    not (target.is_emulated() and has_ascend_compiler()), reason="the simulator needs the emulator and triton-ascend"
)

USER_KERNEL_SCRIPT = """\
import torch, triton, triton.language as tl

@triton.jit
def repeat_exp(x, counts, BLOCK: tl.constexpr):
    values = tl.load(x + tl.arange(0, BLOCK))
    for _ in range(tl.load(counts)):
        values = tl.exp(values)  # </title><script>
    tl.store(x + tl.arange(0, BLOCK), values)

def run(x, counts):
    repeat_exp[(1,)](x, counts, BLOCK=1024)
    return x
"""


@triton.jit
def copy_elements(source, destination, count):
    for index in range(count):
        tl.store(destination + index, tl.load(source + index))


def copy_slowly(x):
    result = torch.empty_like(x)
    copy_elements[(1,)](x, result, 256)
    return result


def scaled_exp(x):
    return (x * 2).exp()


def list_estimates(explanation):
    return [call.estimate for call in explanation.simulation.calls]


def get_exp_count(call):
    return sum(cost["count"] for cost in call["instructions"] if "EXP" in cost["name"])


@pytest.fixture(scope="module")
def training_step():
    x = create_meta_tensor(4096, 1024, requires_grad=True)
    return explain(scaled_exp, x, chip="Ascend910B3", backward=True, simulate=True)


def test_forward_and_backward_are_estimated(training_step):
    forward, backward = estimates = list_estimates(training_step)
    assert [x.name for x in estimates] == [call.name for call in training_step.calls]
    for x in estimates:
        assert 10 < x.floor_us < x.estimated_us and x.optimistic_us < x.estimated_us < x.pessimistic_us < 1000
        assert 0 < x.utilization["vector"]["VECTOR"] <= 1
    assert backward.floor_us == pytest.approx(1.5 * forward.floor_us, rel=0.01)  # three tensors against two
    assert not training_step.problems()


def test_text_and_json_have_total_and_source_lines(training_step):
    simulation = json.loads(training_step.json())["simulation"]
    total_us = simulation["total"]["estimated_us"]
    assert total_us == pytest.approx(sum(x.estimated_us for x in list_estimates(training_step)))
    forward, source = simulation["calls"][0], training_step.calls[0].source.splitlines()
    assert forward["source_lines"] == {
        str(cost["line"]): source[cost["line"] - 1].strip() for cost in forward["lines"] if cost["line"]
    }
    text = training_step.text(source=False)
    assert float(re.search(r"Estimated total of 2 device calls: ([\d.]+) us", text)[1]) == pytest.approx(total_us, 0.01)
    assert re.search(r"[1-9]\d*%  line \d+: .*exp\(", text) and re.search(r"[1-9]\d*%  VEXP", text)
    assert "not device times" in text and "not device times" in simulation["note"]


def test_trace_has_consecutive_calls_and_disjoint_instructions(training_step):
    events = json.loads(training_step.trace())["traceEvents"]
    names = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    tracks = {name: [x for x in events if x["ph"] == "X" and x["tid"] == tid] for tid, name in names.items()}
    expected_us = [x.estimated_us for x in list_estimates(training_step)]
    assert [event["dur"] for event in tracks["device calls"]] == pytest.approx(expected_us, abs=1e-3)
    assert any("exp(" in event["args"]["source"] and event["dur"] > 0 for event in tracks["vector VECTOR"])
    for track in tracks.values():
        assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-6 for a, b in itertools.pairwise(track))


def test_explained_chip_is_estimated():
    def get_matmul_floor(chip):
        x = create_meta_tensor(8192, 8192, dtype=torch.bfloat16)
        (estimate,) = list_estimates(explain(lambda x: x @ x, x, chip=chip, simulate=True))
        assert not estimate.is_simulated
        return estimate.floor_us

    emulated_chip = torch.npu.emulator.chip_name
    assert get_matmul_floor("Ascend910B3") / get_matmul_floor("Ascend910B1") == pytest.approx(24 / 20)  # cube cores
    assert torch.npu.emulator.chip_name == emulated_chip


@pytest.mark.parametrize("chip", ["Ascend950PR_9579", "H100"])
def test_unsupported_chip_has_no_estimate(command, tmp_path, chip):  # noqa: F811
    trace, page = tmp_path / "trace.json", tmp_path / "page.html"
    arguments = "-i", "64", "--chip", chip, "--json", "--trace", trace, "--html", page
    status, out, err = command(f"{__file__}:scaled_exp", *arguments)
    simulation, message = json.loads(out)["simulation"], f"no simulation or estimate for {chip}"
    assert status == 0 and simulation["total"] is None and not trace.exists()
    assert message in simulation["unavailable_reason"] and message in err and message in page.read_text()


def test_output_has_no_estimates_by_default():
    explanation = explain(lambda x: x @ x, create_meta_tensor(8, 8))
    assert "simulation" not in json.loads(explanation.json()) and "stimate" not in explanation.html()
    with pytest.raises(NpuInductorError, match="simulate=True"):
        explanation.trace()


def test_strict_fails_on_scalar_loop_in_user_kernel(command):  # noqa: F811
    status, out, err = command(f"{__file__}:copy_slowly", "-i", "256", "--simulate", "--strict")
    assert status == 1 and re.search(r"slow +a scalar loop, \d+ accesses", out)
    assert re.search(r"strict: copy_elements executes .* \(line \d+: tl.store\(destination", err)


def test_scalar_loop_is_reported_once():
    explanation = explain(lambda x: x * x + 1, create_meta_tensor(4096, dtype=torch.int64), simulate=True)
    (estimate,) = list_estimates(explanation)
    assert "scalar_loop" in [pattern.kind for pattern in estimate.slow_patterns]
    patterns = [*estimate.slow_patterns, SlowPattern("lock", 0, 1)]
    explanation.simulation.calls = [EstimatedCall(replace(estimate, slow_patterns=patterns))] * 2
    scalar_loop, lock = explanation.problems()
    assert "has a scalar loop" in scalar_loop and lock == f"{estimate.name} executes a lock"


def test_simulator_failure_is_a_problem():
    with mock.patch.object(estimation, "trace_block", side_effect=SimulationError("unknown instruction")):
        explanation = explain(copy_slowly, create_meta_tensor(256), simulate=True)
    assert explanation.problems() == ["copy_elements was not estimated: unknown instruction"]
    assert "without 1 kernel" in explanation.summary


def test_data_dependent_branch_uses_computed_values():
    def copy_if_large(x):
        return copy_slowly(x) if scaled_exp(x)[0].item() > 7 else x

    explanation = explain(copy_if_large, torch.ones(256), simulate=True)
    assert list_estimates(explanation)[-1].name == "copy_elements"


def test_user_kernel_between_graphs():
    copy_eagerly = torch.compiler.disable(copy_slowly)
    explanation = explain(lambda x: copy_eagerly(scaled_exp(x)), create_meta_tensor(256), simulate=True)
    generated, user = list_estimates(explanation)
    assert generated.name == explanation.calls[0].name and user.name == "copy_elements" and user.slow_patterns


def test_script_with_eager_user_kernel(command, tmp_path):  # noqa: F811
    script, page_path = tmp_path / "script.py", tmp_path / "page.html"
    script.write_text(USER_KERNEL_SCRIPT + "run(torch.empty(1024, device='npu'), torch.tensor([7]).int().to('npu'))\n")
    status, out, _ = command(script, "--simulate", "--json", "--html", page_path)
    (call,) = json.loads(out)["simulation"]["calls"]
    assert status == 0 and call["name"] == "repeat_exp" and get_exp_count(call) == 7
    page = PageParser(page_path.read_text())
    assert "line 7: values = tl.exp(values)  # </title><script>" in page.text and "script" not in dict(page.tags)
    widths = [float(attributes["width"]) for _, attributes in page.tags if attributes.get("class") == "used"]
    assert len(widths) == min(sum(cost["count"] for cost in call["instructions"]), MAX_TIMELINE_EVENTS)
    assert sum(widths) > 100


def test_workload_inputs_have_block_mask_values():
    query, *_, mask = _create_simulation_inputs(load_workloads(["causal_large"])[0])
    assert query.is_meta and mask.full_kv_num_blocks.flatten().tolist() == list(range(16))


def test_real_device_uses_subprocess():
    with (
        mock.patch.object(target, "is_emulated", lambda: False),
        mock.patch.object(explainer.emulator_process, "_run_emulator_process") as run_process,
    ):
        inputs = torch.ones(4, device="npu"), torch.tensor([3], device="npu"), torch.tensor(2.0)
        explain(lambda x, index, scale: x[index] * scale, *inputs, chip="Ascend910B3", simulate=True)
    _, (x, index, scale), cpu_tensors = run_process.call_args.args
    assert x.is_meta and index.is_cpu and index.item() == 3 and cpu_tensors == [scale] and scale.item() == 2


def test_subprocess_keeps_integer_values_and_forwards_logs(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        USER_KERNEL_SCRIPT + "from torch_npu._inductor import explain\n"
        "inputs = torch.empty(1024, device='meta'), torch.tensor([7]).int()\n"
        "print(explain(lambda x, counts: run(x + 1, counts), *inputs, simulate=True).json())\n"
        "assert not hasattr(torch, 'npu')\n"
    )
    environment = {name: value for name, value in os.environ.items() if name != "TORCH_NPU_EMULATE"}
    environment["TORCH_LOGS"] = "npu_ir"
    process = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    generated, user = json.loads(process.stdout)["simulation"]["calls"]
    assert generated["is_simulated"] and get_exp_count(user) == 7
    assert any("tl.exp(values)" in line for line in user["source_lines"].values())
    assert "npu_ir" in process.stderr
