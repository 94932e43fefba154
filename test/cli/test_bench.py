"""The benchmark: its workloads, its result check, and its processes. Nothing here asserts a time."""

import json
import sys
from collections import Counter
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE

from _torch_npu_inductor import cli
from torch_npu._inductor import target
from torch_npu._inductor.bench import models, steps, suites, untuned, workloads
from torch_npu._inductor.bench.fragments import FRAGMENTS
from torch_npu._inductor.bench.results import Results, Row
from torch_npu._inductor.bench.runner import Runner, Settings
from torch_npu._inductor.bench.values import ExpectedResults, Step, create_inputs
from torch_npu._inductor.bench.workloads import Workload

SMALL_MODEL = models.Model(
    "small", hidden_size=32, ffn_size=64, head_count=4, kv_head_count=2, head_dim=8, vocab_size=50
)
requires_emulator = pytest.mark.skipif(not target.is_emulated(), reason="it counts on the emulator")


def compute_results(workload, device="cpu", fn=None):
    return Step(workload, fn or workload.fn, create_inputs(workload, device), device).compute_results()


def assert_check_detects_errors(workload):
    """Assert that eager's results pass the check, and that a result with half its elements zeroed fails."""
    expected = ExpectedResults(workload, "cpu")
    assert expected.find_mismatch(compute_results(workload)) is None
    for index, result in enumerate(expected.eager):
        assert result.isfinite().all()
        corrupted = [*expected.eager]
        corrupted[index] = result * (result.abs() < result.abs().median())
        assert f"result {index}" in expected.find_mismatch(corrupted)


@pytest.mark.parametrize("fragment", FRAGMENTS, ids=lambda fragment: fragment.build.__name__)
def test_each_fragment_can_be_checked(fragment):
    source = SMALL_MODEL if isinstance(fragment.sources[0], models.Model) else models.Stage("small", 96, 14)
    fn, specs = fragment.build(source, 3, 5)
    assert_check_detects_errors(
        Workload(
            "",
            "",
            fn,
            models.create_input_factory(specs, fragment.supports_training),
            backward=fragment.supports_training,
        )
    )


@pytest.mark.parametrize(
    "layer", [steps.build_llama_layer, steps.build_glm_layer, steps.build_bert_layer, steps.build_mamba_block]
)
def test_each_layer_can_be_checked(layer):
    assert_check_detects_errors(
        steps.create_step_workload("small_train", lambda *sizes: layer(SMALL_MODEL, *sizes), 2, steps.CHUNK_SIZE)
    )


@pytest.mark.parametrize("layer", [steps.build_llama_layer, steps.build_glm_layer])
def test_incremental_decoding_matches_prefill(layer):
    fn, specs = layer(SMALL_MODEL, 2, 6)
    x, weights, cos, sin = models.create_input_factory(specs, False)("cpu")
    x, cos, sin, weights = x.float(), cos.float(), sin.float(), {name: w.float() for name, w in weights.items()}
    cache = [torch.zeros(2, SMALL_MODEL.kv_head_count, 6, SMALL_MODEL.head_dim) for _ in "kv"]
    tokens = [fn(x[:, [i]], weights, cos[[i]], sin[[i]], *cache, torch.tensor([5 - i])) for i in range(6)]
    torch.testing.assert_close(torch.cat(tokens, 1), fn(x, weights, cos, sin), atol=1e-4, rtol=1e-4)


def test_chunked_scan_matches_recurrence():
    x, rates, b_matrix, c_matrix = torch.randn(12, 2), -torch.rand(12), torch.randn(12, 5), torch.randn(12, 5)
    state, expected = torch.zeros(2, 5), []
    for i in range(12):
        state = state * rates[i].exp() + x[i].outer(b_matrix[i])
        expected.append(state @ c_matrix[i])
    chunked = steps._scan_state_space(*(tensor.unflatten(0, (1, 1, 3, 4)) for tensor in (x, rates, b_matrix, c_matrix)))
    torch.testing.assert_close(chunked.view(12, 2), torch.stack(expected))


def test_attention_reference_matches_sdpa():
    workload = workloads.create_attention_workload("small", (2, 3, 128, 16), workloads.causal, 0.5, backward=True)
    sdpa = compute_results(workload, fn=lambda q, k, v, _: F.scaled_dot_product_attention(q, k, v, is_causal=True))
    assert len(sdpa) == 4 and ExpectedResults(workload, "cpu").find_mismatch(sdpa) is None


def test_threshold_flips_are_limited():
    workload = Workload("", "", workloads.top_p, workloads.randn((2, 50), dtype=torch.float32), max_threshold_flips=1)
    expected, (result,) = ExpectedResults(workload, "cpu"), compute_results(workload)
    result[0, 0] = float("-inf")
    assert expected.find_mismatch([result]) is None
    result[1, 0] = float("-inf")
    assert "misplaced in 2" in expected.find_mismatch([result])


def test_untuned_sample_is_seeded_and_varied():
    cases = untuned.sample_workloads(7)
    assert [case.name for case in cases] == [case.name for case in untuned.sample_workloads(7)]
    assert len({case.name for case in cases} & {case.name for case in untuned.sample_workloads(8)}) < 5
    assert len(cases) >= 40 and min(Counter(case.family for case in cases)[size] for size in untuned.SIZE_CLASSES) >= 8
    assert len({(case.backward, case.backend) for case in cases}) == 4


def test_every_workload_accepts_its_inputs():
    for workload in [
        *suites.load_workloads(draw=1),
        *suites.load_workloads(["scan", "reduction", "pointwise", "matmul"]),
    ]:
        assert compute_results(workload, "meta"), workload.name


@pytest.mark.skipif(DEVICE != "npu", reason="explain describes Ascend kernels")
def test_dynamic_sizes_are_not_specialized():
    from torch_npu._inductor import explain

    fn, specs = FRAGMENTS[0].build(SMALL_MODEL, models.DynamicSize(3), models.DynamicSize(5))
    (kernel,) = explain(fn, *models.create_input_factory(specs, False)("meta")).calls
    assert [axis["size"].isdigit() for axis in kernel.metadata["axes"]] == [False, True]


USER_FILE = """
import os, torch
from torch_npu._inductor.bench import Workload

def wrong_when_compiled(x):
    return x + (2 if torch.compiler.is_compiling() else 1)

def create_tensor(device):
    return (torch.randn(64, 256, device=device),)

def create_module(device):
    return torch.nn.LayerNorm(256).to(device), *create_tensor(device)

WORKLOADS = [
    Workload("mine", "crashes", torch.neg, lambda device: os.abort()),
    Workload("mine", "softmax", lambda x: x.softmax(-1), create_tensor),
    Workload("mine", "$wrong^$", wrong_when_compiled, create_tensor),
    Workload("mine", "norm", lambda norm, x: norm(x), create_module, backward=True),
]
"""


@requires_emulator
def test_user_file_on_emulator(tmp_path, capsys):
    (tmp_path / "mine.py").write_text(USER_FILE)
    assert cli.main(["bench", "--file", str(tmp_path / "mine.py"), "--out", str(tmp_path)]) == 1
    document = json.loads((tmp_path / "bench.json").read_text())
    assert list(document) == ["kind", "machine", "command", "contestants", "rows", "method", "summary"]
    assert list(document["rows"][0]) == ["name", "family", "flops", "figures"]
    rows = {row["name"]: row["figures"]["ours"] for row in document["rows"]}
    assert "the worker process exited" in rows["crashes"]["error"]
    assert rows["softmax"]["values"] == rows["norm"]["values"] == "right" and rows["softmax"]["kernels"] == 1
    assert rows["softmax"]["moved_bytes"] == rows["softmax"]["must_move_bytes"] == 2 * 64 * 256 * 4
    assert 0 < rows["softmax"]["cores_used"] <= 1
    assert "$wrong^$, ours: wrong values: result 0: relative error" in capsys.readouterr().out
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["rotery"], "unknown workload 'rotery'"),
        (["--file", "absent.py"], "absent.py does not exist"),
        (["--file", torch.version.__file__], "must define WORKLOADS"),
        (["--contestants", "ours,theirs"], "unknown contestant 'theirs'"),
    ],
)
def test_invalid_arguments_are_reported(arguments, message, capsys, monkeypatch):
    monkeypatch.setattr("sys.path", sys.path[:])
    with pytest.raises(SystemExit):
        cli.main(["bench", *arguments])
    assert message in capsys.readouterr().err


class CrashingWorker:
    """Loses its state when `crashing_method` is called for the peer."""

    def __init__(self, crashing_method):
        self.crashing_method, self.prepared = crashing_method, None

    def call(self, method, argument):
        if (method, argument) == (self.crashing_method, "peer"):
            self.prepared = None
            return {"error": "device fault", "crashed": True}
        if method == "begin_workload":
            self.prepared = set()
            return {}
        if method == "prepare_step":
            self.prepared.add(argument)
            return {"values": "right"}
        assert argument in self.prepared
        return {"device_ms": {"eager": 6.0, "ours": 2.0}[argument], "wall_ms": 1.0}


@pytest.mark.parametrize("crashing_method", ["prepare_step", "sample_times"])
def test_peer_crash_loses_only_its_own_metrics(crashing_method, tmp_path):
    runner = Runner(Settings("cuda", {}, ["eager", "peer", "ours"], None, tmp_path, 1, None, False))
    runner.workers["0"] = CrashingWorker(crashing_method)
    row = Row("case", "", 0, runner._measure(workloads.WORKLOADS[0]))
    assert (row.get_problem("peer"), row.get_ratio("peer", "device_ms"), row.get_ratio("eager", "device_ms")) == (
        "device fault",
        None,
        3,
    )


def test_summary_excludes_errors_and_wrong_results():
    def create_row(name, peer, values="right"):
        return Row(name, "", 0, {"peer": peer, "ours": {"device_ms": 1.0, "values": values}})

    rows = [
        create_row("a", {"device_ms": 8.0}),
        create_row("b", {"device_ms": 0.5}),
        create_row("c", {"error": "cannot compile"}),
    ]
    results = Results("cuda", {"device": "a GPU"}, "", ["peer", "ours"], rows)
    assert not results.ours_failed
    results = replace(results, rows=[*rows, create_row("d", {"device_ms": 100.0}, "result 0: wrong")])
    (summary,) = results.compute_summary()
    assert (summary["geometric_mean"], summary["workloads"], summary["worst"]) == (pytest.approx(2), 2, "b")
    assert (
        results.ours_failed
        and "c, peer: cannot compile" in results.format_footer()
        and "WRONG" in results.format_row(results.rows[-1], 1)
    )
