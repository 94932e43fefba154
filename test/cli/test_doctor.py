"""`npu-inductor doctor`."""

import dataclasses
import re
from importlib import metadata

import pytest
from harness import DEVICE, fresh_compile

from _torch_npu_inductor import cli
from _torch_npu_inductor.cli import doctor
from torch_npu._inductor import config
from torch_npu._inductor.codegen.triton.emitter import Emitter

pytestmark = pytest.mark.skipif(DEVICE != "npu", reason="it checks an installation for Ascend")


def mock_installed_versions(monkeypatch, **versions):
    original_get_version = doctor._get_installed_version
    monkeypatch.setattr(
        doctor, "_get_installed_version", lambda name: versions.get(name.replace("-", "_"), original_get_version(name))
    )


def test_valid_installation_passes_every_probe(capsys):
    status, out = cli.main(["doctor"]), capsys.readouterr().out
    assert status == 0, out
    families = re.findall(r"^ok +(\w+) kernel +matches eager", out, re.MULTILINE)
    assert families == ["pointwise", "reduction", "scan", "matmul", "attention", "dvm"]


@pytest.mark.parametrize(
    ("versions", "environment", "problem", "fix"),
    [
        ({"torch": "2.9.1"}, {}, "2.9.1 is not supported", "pip install 'torch"),
        ({"triton_ascend": None}, {}, "not installed", "pip install 'triton-ascend=="),
        ({"torch": "2.15.0", "torch_npu": "2.7.1"}, {}, "2.7.1 is for another", "pip install 'torch-npu==2.15.*'"),
        ({"torch": "2.16.0", "torch_npu": "2.15.0"}, {}, "2.15.0 is for another", "pip install 'torch<2.16"),
        ({"torch_npu": "2.13.0"}, {"ASCEND_HOME_PATH": "/absent"}, "/absent, which has no lib64", "set_env.sh"),
        ({}, {"TORCH_NPU_INDUCTOR": "vendor"}, "the vendor's backend is active", "unset TORCH_NPU_INDUCTOR"),
    ],
)
def test_failure_is_reported_with_fix(versions, environment, problem, fix, capsys):
    with pytest.MonkeyPatch.context() as patch:
        mock_installed_versions(patch, **versions)
        for name, value in environment.items():
            patch.setenv(name, value)
        assert cli.main(["doctor", "--quick"]) == 1
    assert re.search(f"FAIL .*{re.escape(problem)}.*\n +fix: .*{re.escape(fix)}", capsys.readouterr().out)


@pytest.mark.parametrize("requirement, is_reported", [("nvidia-cudnn-cu13", True), ("sympy", False)])
def test_cuda_build_with_torch_npu_is_reported(requirement, is_reported, tmp_path, monkeypatch):
    (info := tmp_path / "torch-2.14.0.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: torch\nVersion: 2.14.0\nRequires-Dist: {requirement}\n")
    monkeypatch.syspath_prepend(tmp_path)
    mock_installed_versions(monkeypatch, torch_npu="2.14.0")
    fixes = [result.fix for result in doctor._check_vendor_runtime() if "CUDA build" in result.text]
    assert ["torch==2.14.0" in fix and fix.endswith("/cpu") for fix in fixes] == [True] * is_reported


def test_overwritten_triton_is_detected(tmp_path, monkeypatch):
    (info := tmp_path / "triton_ascend-0.dist-info").mkdir()
    (info / "RECORD").write_text("triton/compiler/compiler.py,sha256=other,5\n")
    (tmp_path / "triton/compiler").mkdir(parents=True)
    (tmp_path / "triton/compiler/compiler.py").write_text("stock")
    monkeypatch.setattr(metadata, "files", lambda name: metadata.Distribution.at(info).files)
    result = doctor._check_triton()
    assert result.status == "FAIL" and "--force-reinstall --no-deps triton-ascend==" in result.fix


def test_startup_crash_is_summarized_in_one_line(capsys):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_NPU_EMULATE", "Ascend1")
        assert cli.main(["doctor"]) == 1
    assert re.search("FAIL +startup .*unknown chip 'Ascend1'", capsys.readouterr().out)


def test_wrong_kernel_and_fallback_are_not_reported_as_ok(monkeypatch):
    from _torch_npu_inductor.cli._probe import PROBES, _run_probe

    with fresh_compile(), config.patch(fallback_list="aten.mul"):
        assert _run_probe(PROBES[0]).status == "note"
    original_emit_source = Emitter.emit_source

    def emit_wrong_source(emitter):
        source = original_emit_source(emitter)
        return dataclasses.replace(source, code=source.code.replace("* 2.0", "* 3.0"))

    monkeypatch.setattr(Emitter, "emit_source", emit_wrong_source)
    with fresh_compile():
        assert _run_probe(PROBES[2])[:2] == ("scan kernel", "FAIL")
