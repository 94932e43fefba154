"""`bench --simulate`, and the sampling that lets the simulator estimate full-size kernels."""

import json
from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl

from _torch_npu_inductor import cli
from torch_npu._inductor import target
from torch_npu._inductor.bench import workloads
from torch_npu._inductor.bench.results import Results, Row
from torch_npu._inductor.bench.runner import Runner, Settings
from torch_npu._inductor.bench.simulation import estimate_workload
from torch_npu._inductor.bench.workloads import Workload, randn
from torch_npu._inductor.simulator import tracing
from torch_npu._inductor.simulator.coefficients import NOMINAL

requires_simulator = pytest.mark.skipif(
    not target.is_emulated() or torch.npu.emulator.chip_name != "Ascend910B3",
    reason="it estimates on an emulated 910B3",
)
BYTES_PER_US = NOMINAL["memory_bytes_per_second"] / 1e6
FLOPS_PER_US = 20 * 2 * 16**3 * NOMINAL["frequency_hz"] / 1e6

USER_FILE = """
import torch
from torch_npu._inductor.bench.workloads import Workload, randn

WORKLOADS = [
    Workload("mine", "product", torch.mm, randn((4096, 4096), (4096, 4096))),
    Workload("mine", "invalid", torch.mm, randn((2, 3), (4, 5))),
]
"""


def estimate_step(workload):
    torch._dynamo.reset()
    with torch.set_grad_enabled(workload.backward):
        return estimate_workload(workload, torch.compile(workload.fn, dynamic=False))


@requires_simulator
def test_command_writes_estimates(tmp_path, capsys):
    (tmp_path / "mine.py").write_text(USER_FILE)
    assert cli.main(["bench", "--simulate", "--file", str(tmp_path / "mine.py"), "--out", str(tmp_path)]) == 1
    document = json.loads((tmp_path / "bench.json").read_text())
    product, invalid = (row["figures"]["ours"] for row in document["rows"])
    assert (product["kernels"], product["library_calls"]) == (0, 1) and "error" in invalid
    assert product["floor_us"] == pytest.approx(2 * 4096**3 / FLOPS_PER_US)
    assert product["estimated_us"] == pytest.approx(product["floor_us"] + NOMINAL["launch_us"])
    (summary,) = document["summary"]
    assert summary["geometric_mean"] == pytest.approx(product["estimated_us"] / product["floor_us"])
    output = capsys.readouterr().out
    assert "simulator estimates, not device times" in output and "1.00x in geometric mean, over 1;" in output


@requires_simulator
def test_950_has_no_estimate(capsys, monkeypatch):
    monkeypatch.setattr(torch.npu, "get_device_name", lambda index: "Ascend950PR_9579")
    with pytest.raises(SystemExit):
        cli.main(["bench", "--simulate"])
    assert "estimate for Ascend950PR_9579" in capsys.readouterr().err


@requires_simulator
def test_floor_does_not_depend_on_the_kernel_count():
    def negate_three_times(x):
        x = -x
        torch._dynamo.graph_break()
        x = -x
        torch._dynamo.graph_break()
        return -x

    workload = Workload("", "", lambda x: -x, randn((1 << 26,), dtype=torch.float32))
    fused, split = estimate_step(workload), estimate_step(replace(workload, fn=negate_three_times))
    assert (fused["kernels"], split["kernels"]) == (1, 3)
    assert fused["floor_us"] == split["floor_us"] == pytest.approx(2 * 4 * 2**26 / BYTES_PER_US)
    assert fused["floor_us"] < fused["estimated_us"] < fused["pessimistic_us"] < 2 * fused["floor_us"]
    assert split["estimated_us"] == pytest.approx(3 * fused["estimated_us"])


@requires_simulator
def test_training_step_has_only_its_own_calls():
    metrics = estimate_step(
        Workload("", "", lambda x: -x, randn((1 << 26,), dtype=torch.float32, grad=True), backward=True)
    )
    assert (metrics["kernels"], metrics["library_calls"]) == (2, 0)


@requires_simulator
def test_eager_copy_is_charged():
    x = torch.empty(1 << 22, device="npu")
    with torch.npu.emulator.estimate() as estimates:
        x.bfloat16()
        torch.ones(8).npu()  # a transfer from the host is not a device call
    assert [estimate.floor_us for estimate in estimates] == [pytest.approx(6 * 2**22 / BYTES_PER_US)]


@requires_simulator
def test_large_integer_results_are_computed():
    with torch.npu.emulator.estimate() as estimates:
        values = torch.arange(1 << 21, device="npu") + 1
    assert values[-1].item() == 1 << 21 and estimates[-1].floor_us >= 2 * 8 * 2**21 / BYTES_PER_US


@triton.jit
def update_in_two_loops(x, counts):
    start = x + tl.program_id(0) * 2048 * 1024 + tl.arange(0, 1024)
    for step in range(tl.load(counts + 2 * tl.program_id(0))):
        tl.store(start + step * 1024, tl.load(start + step * 1024) + 1)
    for step in range(1024, 1024 + tl.load(counts + 2 * tl.program_id(0) + 1)):
        tl.store(start + step * 1024, tl.log(tl.exp(tl.load(start + step * 1024)) + 1) / 3)


def estimate_loops(trip_counts):
    """`trip_counts` has the trip counts of both loops for each program."""
    args = torch.empty(len(trip_counts), 2048, 1024, device="npu"), torch.tensor(trip_counts, dtype=torch.int32).npu()
    with torch.npu.emulator.estimate() as estimates:
        torch.npu.emulator.launch(update_in_two_loops, [len(trip_counts)], args, "update_in_two_loops")
    return estimates[0]


@requires_simulator
def test_traffic_includes_tensors_that_no_traced_block_accesses():
    tensors = [torch.empty(1024 + index, 2048, device="npu") for index in range(6)]
    with torch.npu.emulator.estimate() as estimates:
        torch.compile(torch._foreach_neg)(tensors)
    (estimate,) = estimates
    assert estimate.floor_us == pytest.approx(2 * sum(x.nbytes for x in tensors) / BYTES_PER_US, rel=0.1)


@requires_simulator
def test_slowest_block_is_found():
    uneven, slowest = estimate_loops([(10, 0), (10, 0), (500, 0), (10, 0), (10, 0)]), estimate_loops([(500, 0)])
    assert uneven.pipeline_us == pytest.approx(slowest.pipeline_us, rel=0.01)
    assert uneven.pipeline_us > 20 * estimate_loops([(10, 0)]).pipeline_us > 0
    assert uneven.floor_us == pytest.approx(540 * 2 * 4096 / BYTES_PER_US, rel=0.02)  # loaded and stored in place


@requires_simulator
@pytest.mark.parametrize("trip_counts", [(1000, 0), (500, 500)], ids=["one loop", "unrepresentative prefix"])
def test_extrapolation_matches_full_replay(trip_counts, monkeypatch):
    full = estimate_loops([trip_counts])
    monkeypatch.setattr(tracing, "MAX_ISSUES", 1000)
    sampled = estimate_loops([trip_counts])
    assert (len(sampled.timeline) < 1000) == (trip_counts[1] == 0)
    assert full.pipeline_us > 10 and sampled.pipeline_us == pytest.approx(full.pipeline_us, rel=0.03)
    assert sampled.memory_us == full.memory_us > 0
    assert sampled.instructions[0].count == pytest.approx(full.instructions[0].count, rel=0.03)


@requires_simulator
def test_extrapolation_of_causal_attention_matches_full_replay(monkeypatch):
    workload = workloads.create_attention_workload("", (1, 120, 512, 128), workloads.causal, 0.5)
    monkeypatch.setattr(tracing, "MAX_ISSUES", 1 << 30)
    full = estimate_step(workload)
    monkeypatch.setattr(tracing, "MAX_ISSUES", 6000)
    sampled = estimate_step(workload)
    assert sampled["estimated_us"] != full["estimated_us"] > full["floor_us"] > 0
    for name in ("estimated_us", "optimistic_us", "pessimistic_us"):
        assert sampled[name] == pytest.approx(full[name], rel=0.04)


def test_device_table_has_the_estimate_beside_the_measurement():
    def create_row(name, simulation):
        return Row(name, "", 0, {"ours": {"device_ms": 3.0, "values": "right", "simulation": simulation}})

    rows = [create_row("a", {"estimated_us": 1500.0}), create_row("b", {"estimated_us": 375.0})]
    results = Results("ascend", {"device": "Ascend910B3"}, "", ["ours"], [*rows, create_row("c", {"error": "trap"})])
    titles = [title.strip() for title in results.format_header(8).splitlines()[-2].split("|")]
    cells = [dict(zip(titles, map(str.strip, results.format_row(row, 8).split("|")))) for row in results.rows]
    assert [(row["device ms"], row["estimated ms"], row["device/estimated"]) for row in cells] == [
        ("3", "1.5", "2"),
        ("3", "0.375", "8"),
        ("3", "-", "-"),
    ]
    assert "4.00x in geometric mean, over 2; maximum 8.00x (b)" in results.format_footer()
    assert "c, no estimate: trap" in results.format_footer() and not results.ours_failed


def test_only_the_simulator_worker_of_a_device_run_is_emulated(tmp_path, monkeypatch):
    monkeypatch.delenv("TORCH_NPU_EMULATE", raising=False)
    runner = Runner(Settings("ascend", {}, ["ours"], None, tmp_path, 1, None, False, "Ascend910B2"))
    assert runner._get_worker("simulator").environment["TORCH_NPU_EMULATE"] == "Ascend910B2"
    assert "TORCH_NPU_EMULATE" not in runner._get_worker("0").environment
    monkeypatch.undo()
