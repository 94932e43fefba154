"""`npu-inductor run`."""

import os
import runpy
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from _torch_npu_inductor import cli

COMMAND = Path(sysconfig.get_path("scripts")) / "npu-inductor"


@pytest.fixture
def run(tmp_path):
    def run_script(code, *arguments, options=()):
        (tmp_path / "my script.py").write_text(code)
        environment = {name: value for name, value in os.environ.items() if name != "TORCH_NPU_EMULATE"}
        command = [COMMAND, "run", *options, "my script.py", *arguments]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)

    return run_script


def test_arguments_chip_and_exit_status(run):
    code = "import os, sys; print(__name__, sys.argv, os.environ['TORCH_NPU_EMULATE']); sys.exit(3)"
    process = run(code, "--chip", "a b", options=["--chip", "Ascend910B1"])
    assert (process.returncode, process.stdout) == (3, "__main__ ['my script.py', '--chip', 'a b'] Ascend910B1\n")


def test_unmodified_script_compiles(run):
    process = run("""
import sys, torch, torch_npu
from torch_npu.npu import amp

torch_npu.npu.set_compile_mode(jit_compile=False)
torch.npu.set_device("npu:0")
x = torch.arange(3.0).npu()
with torch.npu.emulator.record() as record, amp.autocast():
    y = torch.compile(lambda x: x * x + 1, options={"npu_backend": "default"})(x)
print(y.tolist(), len(record.launches), [name for name in sys.modules if "_torch_npu_inductor._inductor" in name])
""")
    assert process.stdout == "[1.0, 2.0, 5.0] 1 []\n", process.stderr


def test_undefined_vendor_operator_fails_when_called(run):
    process = run("from torch_npu import npu_ffn\nprint('imported')\nnpu_ffn()")
    assert process.stdout == "imported\n" and "torch_npu.npu_ffn needs an Ascend device" in process.stderr


def test_data_parallel_training(run):
    process = run("""
import os, torch, torch.distributed as dist

def train(rank):
    dist.init_process_group("hccl", init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    torch.npu.set_device(rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1).npu(), device_ids=[rank])
    for _ in range(3):
        model(torch.tensor([1.0, 2.0], device="npu") * rank).backward()
    os.write(1, f"{model.module.weight.grad.device} {model.module.weight.grad.tolist()}\\n".encode())
    dist.destroy_process_group()

if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork")
""")
    assert sorted(process.stdout.splitlines()) == ["npu:0 [[1.5, 3.0]]", "npu:1 [[1.5, 3.0]]"], process.stderr


@pytest.mark.parametrize(
    "arguments, message",
    [(["run", "--chip", "H100", "a.py"], "the valid chips are Ascend910B1"), (["walk"], "run"), ([], "COMMAND")],
)
def test_bad_arguments(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(arguments)
    assert message in capsys.readouterr().err


def test_ascend_training_script_has_the_losses_of_the_cpu(run, capsys, monkeypatch):
    script = Path(__file__).parents[1] / "support/ascend_training_script.py"
    monkeypatch.setattr(sys, "argv", [script.name, "cpu"])
    runpy.run_path(str(script))
    expected = [("npu", pytest.approx(float(line.split()[1]), 1e-5)) for line in capsys.readouterr().out.splitlines()]
    process = run(script.read_text())
    actual = [(device, float(loss)) for device, loss in map(str.split, process.stdout.splitlines())]
    assert actual == expected and len(actual) == 4, process.stderr
