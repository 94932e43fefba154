"""`explain`, as a function and as a command."""

import json
import os
import subprocess
import sys
import threading
from html.parser import HTMLParser

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, fresh_compile

from _torch_npu_inductor import cli
from torch_npu._inductor import config, explain, target
from torch_npu._inductor.errors import NpuInductorError

pytestmark = pytest.mark.skipif(DEVICE != "npu", reason="it describes Ascend kernels")


def create_meta_tensor(*shape, **options):
    return torch.empty(shape, device="meta", **options)


def shifted_softmax(x):
    return (x + 2).softmax(-1)


def sorted_twice(x):
    return (x + 1).sort().values * 2


def test_describes_kernel_without_allocating_inputs():
    explanation = explain(shifted_softmax, create_meta_tensor(1 << 26, 4096, dtype=torch.bfloat16), chip="Ascend910B3")
    (kernel,) = explanation.calls
    assert kernel.operators == ("aten.add", "aten._softmax")
    assert kernel.lines == (f"{__file__}:{shifted_softmax.__code__.co_firstlineno + 1}",)
    assert [(axis["role"], int(axis["size"])) for axis in kernel.metadata["axes"]] == [
        ("parallel", 1 << 26),
        ("reduce", 4096),
    ]
    assert kernel.metadata["bytes"] == pytest.approx(2 * 2 * 4096 << 26, rel=1e-3)
    assert 4096 * 4 < kernel.compile_result.ub_bytes <= 192 << 10
    for expected_text in (
        "return (x + 2).softmax(-1)",
        "of 192 KB",
        "compiles, with no scalar loop",
        f"def {kernel.name}(",
    ):
        assert expected_text in str(explanation)
    assert not explanation.problems()


@pytest.mark.parametrize("device", ["cpu", "meta", "npu"])
def test_kernels_match_torch_compile(device):
    with fresh_compile() as calls:
        torch.compile(shifted_softmax)(torch.randn(40, 33).to("npu").t())
    explanation = explain(shifted_softmax, torch.randn(40, 33).to(device).t())
    assert [call.name for call in explanation.calls] == [call.name for call in calls] != []


def test_chip_argument_selects_target():
    explanation = explain(shifted_softmax, create_meta_tensor(4096, 512), chip="Ascend950PR_9579")
    assert "on 56 cores" in str(explanation) and "of 248 KB" in str(explanation)
    assert target.get_chip_override() is None
    with pytest.raises(ValueError, match="unknown chip 'Ascend1'.*Ascend910B3"):
        explain(shifted_softmax, create_meta_tensor(4), chip="Ascend1")


def test_module_in_closure_is_not_mutated():
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(8), torch.nn.ReLU())
    model.lock = threading.Lock()  # unpicklable
    x = torch.randn(16, 8)
    original_x = x.clone()
    explanation = explain(lambda x: model(x.mul_(2)).sum(), x, backward=True)
    assert [graph.is_backward for graph in explanation.graphs] == [False, True]
    assert any("aten.threshold_backward" in call.operators for call in explanation.graphs[1].calls)
    assert torch.equal(x, original_x) and model[0].num_batches_tracked == 0
    assert model[0].weight.grad is None and model[0].weight.device.type == "cpu"


def test_backward_requires_gradient():
    with pytest.raises(NpuInductorError, match="none of its results requires a gradient"):
        explain(shifted_softmax, create_meta_tensor(4, 8), backward=True)


def test_graph_breaks_in_forward_and_backward():
    def broken(x):
        y = x.sin()
        torch._dynamo.graph_break()
        return y.exp()

    explanation = explain(broken, create_meta_tensor(1 << 20, 1 << 10, requires_grad=True), backward=True)
    operators = [{name for call in graph.calls for name in call.operators} for graph in explanation.graphs]
    assert operators == [{"aten.sin"}, {"aten.exp"}, {"aten.mul"}, {"aten.cos", "aten.mul"}]
    (graph_break,) = explanation.graph_breaks
    assert graph_break.line == f"{__file__}:{broken.__code__.co_firstlineno + 2}"


@pytest.mark.parametrize("read", [lambda y: y.sum() > 0, lambda y: y.tolist()[0] > 0])
def test_data_dependent_branch_uses_real_values(read):
    def branching(x):
        y = x + 1
        return y.exp() if read(y) else y.sin()

    assert explain(branching, torch.full((8,), -5.0)).calls[-1].operators == ("aten.sin",)
    with pytest.raises(NpuInductorError, match="Pass tensors with values"):
        explain(branching, create_meta_tensor(8))


def test_library_calls_and_fallbacks_have_reasons():
    with config.patch(fallback_list="aten.tanh"):
        explanation = explain(
            lambda x, w: F.linear(x, w).tanh(), create_meta_tensor(4096, 4096), create_meta_tensor(4096, 4096)
        )
    library, fallback = explanation.calls
    assert (library.kind, library.name) == ("library", "aten.mm") and library.notes
    assert fallback.notes == ("it is in NPU_INDUCTOR_FALLBACK_LIST=aten.tanh [fallback-list]",)
    assert explanation.graphs[0].find_producers() == [set(), {0}]
    (problem,) = explanation.problems()
    assert "aten.tanh.default runs eagerly" in problem


def test_reason_codes_match_notes_in_calls_and_json():
    with config.patch(fallback_list="aten.tanh"):
        weight = create_meta_tensor(4096, 4096)
        explanation = explain(lambda x, w: F.linear(x, w).tanh() + 1, create_meta_tensor(4096, 4096), weight)
    (graph,) = json.loads(explanation.json())["graphs"]
    expected = [["no-epilogue"], ["fallback-list"], []]
    assert [list(call.reason_codes) for call in explanation.calls] == expected
    assert [call["reason_codes"] for call in graph["calls"]] == expected
    for call in graph["calls"]:
        assert all(note.endswith(f"[{code}]") for note, code in zip(call["notes"], call["reason_codes"], strict=True))


def test_unchecked_kernel_is_a_problem():
    explanation = explain(shifted_softmax, create_meta_tensor(64, 128), chip="H100")
    (kernel,) = explanation.calls
    assert explanation.problems() == [f"{kernel.name} was not checked: H100 is not an Ascend chip"]


def test_scalar_loop_is_attributed_to_int64():
    explanation = explain(
        lambda x, y: x * y // 7, *[create_meta_tensor(4096, dtype=torch.int64)] * 2, chip="Ascend910B3"
    )
    assert explanation.totals["scalar_loops"] == 1
    assert "SCALAR LOOP" in str(explanation) and "computes in int64" in str(explanation)
    assert "has a scalar loop" in explanation.problems()[0]


def test_rejected_fusion_has_reason():
    explanation = explain(lambda x: (x - x.sum(0)).softmax(1), create_meta_tensor(2048, 2048))
    assert len(explanation.kernels) > 1 and "not fused with the next kernel: " in str(explanation)


def test_dynamic_sizes():
    (kernel,) = explain(shifted_softmax, create_meta_tensor(64, 100), dynamic=True).calls
    assert not any(axis["size"].isdigit() for axis in kernel.metadata["axes"])


def test_dvm():
    explanation = explain(lambda x: (x + 1).exp(), create_meta_tensor(64, 128), options={"npu_backend": "dvm"})
    assert [call.kind for call in explanation.calls] == ["dvm"]
    assert "dvm backend" in str(explanation) and explanation.calls[0].source


class PageParser(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def command(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", sys.argv[:])
    monkeypatch.setattr(sys, "path", sys.path[:])

    def run(*arguments):
        try:
            status = cli.main(["explain", *map(str, arguments)])
        except SystemExit as system_exit:
            status = system_exit.code
        return status, *capsys.readouterr()

    return run


def test_html_is_self_contained_and_escaped(command, tmp_path):
    file = tmp_path / "<img src=x>.py"
    file.write_text("def f(x):\n    return (x + 1).i0() * 2  # </dd><script>alert(1)</script>\n")
    assert command(f"{file}:f", "-i", "64x128:bf16", "--html", tmp_path / "page.html")[0] == 0
    page = PageParser((tmp_path / "page.html").read_text())
    assert "<script>alert(1)</script>" in page.text and "<img src=x>.py" in page.text and "@triton.jit" in page.text
    assert not [tag for tag, attributes in page.tags if tag in ("script", "img", "link") or "src" in attributes]
    links = [attributes["href"] for _, attributes in page.tags if "href" in attributes]
    assert links == [f"#{attributes['id']}" for tag, attributes in page.tags if tag == "article"] and len(links) == 3
    assert sum(attributes.get("class") == "edge" for _, attributes in page.tags) == 2
    assert sum(tag == "progress" for tag, _ in page.tags) == 2


def test_workload_as_json(command):
    status, out, _ = command("rotary", "--json", "--strict")
    totals = json.loads(out)["totals"]
    assert (status, totals["kernels"], totals["fallbacks"]) == (0, 1, 0)


def test_strict_fails_on_fallback_in_script(command, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import sys, torch\n"
        "x = torch.arange(float(sys.argv[2])).to('npu')\n"
        "print('total', torch.compile(lambda x: (x + 1).long().sort().values)(x).sum().item())\n"
    )
    status, out, err = command("--strict", "--json", script, "--", "--size", 4)
    assert status == 1 and json.loads(out)["totals"]["fallbacks"] == 1
    assert "total 10" in err and "strict: aten.sort" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["rotery"], "unknown workload 'rotery'; the valid values are cumprod_last"),
        (["absent.py"], "file absent.py does not exist"),
        ([f"{__file__}:absent"], "has no function or module named 'absent'"),
        ([f"{__file__}:sorted_twice", "-i", "3,4"], "is not SHAPE[:TYPE]"),
        ([f"{__file__}:sorted_twice", "-i", "3:fp7"], "unknown dtype 'fp7'"),
        ([f"{__file__}:sorted_twice"], "missing a required argument"),
        (["rotary", "--chip", "A100"], "unknown chip 'A100'"),
    ],
)
def test_invalid_arguments_are_reported(command, arguments, message):
    status, _, err = command(*arguments)
    assert status == 2 and message in err


def test_runs_without_device():
    script = (
        "import torch, torch_npu._inductor as backend\n"
        "model = torch.nn.LayerNorm(64)\n"
        "print(backend.explain(lambda x: model(x).relu(), torch.randn(32, 64), backward=True).json())\n"
        "assert not hasattr(torch, 'npu')\n"
    )
    environment = {name: value for name, value in os.environ.items() if name != "TORCH_NPU_EMULATE"}
    if target.has_vendor_runtime():
        pytest.skip("the vendor's wheel always registers torch.npu")
    process = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    forward, backward = json.loads(process.stdout)["graphs"]
    assert [call["compile_result"]["ok"] for call in forward["calls"]] == [True] and backward["is_backward"]
