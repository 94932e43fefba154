"""Graph capture of decode steps whose attention operators take sequence lengths on the host."""

import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import torch_npu
from torch_npu._inductor.runtime.device_calls import count_device_calls

ROOT = Path(__file__).parents[2]


@pytest.fixture
def graph_events():
    """Record each capture, and the host arguments of each update."""
    torch._dynamo.reset()
    graph_class = torch.npu.NPUGraph
    with (
        mock.patch.object(
            graph_class, "capture_begin", autospec=True, side_effect=graph_class.capture_begin
        ) as capture,
        mock.patch.object(graph_class, "update", autospec=True, side_effect=graph_class.update) as update,
    ):
        yield capture, update
    torch.npu.config.allow_internal_format = False


def test_decode_step_is_captured_once_for_each_token_count(graph_events):
    capture, update = graph_events
    example = runpy.run_path(str(ROOT / "examples/serve_paged_decoder.py"))
    compiled = torch.compile(example["create_decoder"](), mode="reduce-overhead", dynamic=True, fullgraph=True)

    def run_step(lengths, token_count=1):
        inputs = example["build_inputs"]([example["Request"]([0] * x, x, max(x - token_count, 0)) for x in lengths])
        with torch.inference_mode():
            return count_device_calls(lambda: compiled(*inputs))

    run_step([5, 6, 7], token_count=5)
    for lengths in [[5, 6, 7]] * 3 + [[5, 0, 7]] * 3:
        run_step(lengths)
    capture.reset_mock()
    with torch.compiler.set_stance("fail_on_recompile"):
        for lengths, query_ends in ([9, 9, 130], [1, 2, 3]), ([0, 1, 200], [0, 1, 2]):
            calls = run_step(lengths)
            expected = {"actual_seq_lengths": query_ends, "actual_seq_lengths_kv": lengths}
            assert update.call_args.args[1] == [expected] * 2
            # An update calls the operator again. The other calls copy the inputs.
            assert calls.launches == 0 and all("Attention" in name or "Copy" in name for name in calls.library), calls
    capture.assert_not_called()


def test_length_that_a_kernel_also_uses_selects_the_graph(graph_events):
    capture, update = graph_events

    def attend(x, kernel_length, host_length):
        options = {"num_query_heads": 4, "input_layout": "BNSD", "actual_seq_kvlen": [kernel_length, host_length + 1]}
        return torch_npu.npu_fused_infer_attention_score_v2(x * kernel_length, x, x, **options)[0]

    compiled, x = torch.compile(attend, mode="reduce-overhead", dynamic=True), torch.empty(2, 4, 8, 64).half().npu()
    for kernel_length, host_length, is_new in (3, 4, True), (3, 6, False), (5, 6, True):
        capture.reset_mock()
        for _ in range(3):
            compiled(x, kernel_length, host_length)
        assert capture.called == is_new
        assert update.call_args.args[1][0]["actual_seq_kvlen"] == [kernel_length, host_length + 1]


def test_training_script_with_transfer_to_npu_compiles():
    script = ROOT / "test/support/ascend_training_script.py"
    process = subprocess.run([sys.executable, script], cwd="/", capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert [line.split()[0] for line in process.stdout.splitlines()] == ["npu"] * 4
