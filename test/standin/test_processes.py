"""Tests that need a separate process: caches, other chips, and the backend copied into the vendor's package."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import torch_npu._inductor

# Each scenario runs in a fork, so that the imports run once. The device is initialized only in the forks.
CACHE_SCRIPT = """
import multiprocessing, os, pathlib, random, signal, torch, torch_npu._inductor
from triton.backends.ascend import compiler
from torch_npu._inductor.runtime.device_calls import count_device_calls

fork = multiprocessing.get_context("fork")
compiler_runs, run_compiler = fork.Value("i", 0), compiler._run_vendor_npubin
scale = random.random()  # makes the kernel a miss in Triton's cache

def step(killed):
    def run_and_count(*args, **kwargs):
        if killed:
            os.kill(os.getpid(), signal.SIGKILL)
        with compiler_runs.get_lock():
            compiler_runs.value += 1
        return run_compiler(*args, **kwargs)

    compiler._run_vendor_npubin = run_and_count
    compiled, x = torch.compile(lambda x: x * scale, dynamic=False), torch.empty(64, 256, device="npu")
    compiled(x)
    assert count_device_calls(lambda: compiled(x)).launches == 1

def run_scenario(name, count=1, killed=False):
    compiler_runs.value = 0
    processes = [fork.Process(target=step, args=(killed,)) for _ in range(count)]
    [process.start() for process in processes], [process.join() for process in processes]
    print(name, compiler_runs.value, *{process.exitcode for process in processes}, flush=True)

def truncate(files):
    assert files
    for file in files:
        os.truncate(file, file.stat().st_size // 2)

inductor, triton = (pathlib.Path(os.environ[f"{name}_CACHE_DIR"]) for name in ("TORCHINDUCTOR", "TRITON"))
run_scenario("killed", killed=True)
run_scenario("eight", count=8)
run_scenario("warm")
(entry,) = [binary.parent for lock in inductor.glob("npu/locks/*") for binary in triton.glob(f"*/{lock.name}.npubin")]
truncate(list(entry.glob("*.npubin")))
run_scenario("binary")
truncate([file for file in (*entry.iterdir(), *inductor.rglob("*")) if file.is_file()])
run_scenario("everything")
run_scenario("warm")
"""

CALL_COUNT_SCRIPT = """
import sys, torch, torch_npu._inductor
from torch_npu._inductor import target
from torch_npu._inductor.bench.workloads import WORKLOADS
from torch_npu._inductor.runtime.device_calls import count_device_calls

print(torch_npu._inductor.__file__, "_torch_npu_inductor" in sys.modules, sep="\\n")
for workload in WORKLOADS:
    if workload.name in sys.argv:
        step, inputs = torch.compile(workload.fn), workload.inputs("npu")
        step(*inputs)
        calls = count_device_calls(lambda: step(*inputs))
        print(workload.name, calls.launches, len(calls.library))
chip = target.get_chip("npu")
print(chip.name, chip.vector_cores, chip.ub_bytes)
"""

TRANSFER_SCRIPT = """
import sys, torch, torch_npu
if "after_backend" in sys.argv:
    import torch_npu._inductor
from torch_npu.contrib import transfer_to_npu
from torch_npu._inductor.runtime.device_calls import count_device_calls
from test_vendor import increment

def step(x):
    y = torch.empty_like(x)
    increment[(1,)](x.detach(), y, x.numel())
    return (x + y).softmax(-1) if torch.cuda.is_available() else x

compiled, x = torch.compile(step, fullgraph=True), torch.empty(64, 256, device="cuda", requires_grad=True)
compiled(x).sum().backward()
print(x.grad.device.type, torch.cuda.is_available(), count_device_calls(lambda: compiled(x)).launches)
"""


def run_script(code, *arguments, flags=(), **environment):
    command = [sys.executable, *flags, "-c", code, *arguments]
    process = subprocess.run(command, env={**os.environ, **environment}, cwd="/", capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout.splitlines(), process.stderr


def test_caches(tmp_path):
    lines, stderr = run_script(CACHE_SCRIPT, TORCHINDUCTOR_CACHE_DIR=str(tmp_path))
    # The scenario, its number of compiler runs, and the exit status.
    expected = [f"killed 0 {-signal.SIGKILL}", "eight 1 0", "warm 0 0", "binary 1 0", "everything 1 0", "warm 0 0"]
    assert lines == expected, stderr


def test_in_the_vendors_tree(tmp_path):
    package = tmp_path / "torch_npu"
    ignore = shutil.ignore_patterns("_inductor", "__pycache__")
    shutil.copytree(Path(torch_npu.__file__).parent, package, ignore=ignore, copy_function=os.symlink)
    shutil.copytree(Path(torch_npu._inductor.__file__).parent, package / "_inductor")

    # Without `site`, no .pth file runs, so our import hook is absent.
    path = os.pathsep.join([str(tmp_path), *(entry for entry in sys.path if entry.endswith("site-packages"))])
    names = ["rotary", "permute_add", "softmax_wide", "rms_weight_grad_permuted"]
    (location, is_hooked, *rows, _), _ = run_script(CALL_COUNT_SCRIPT, *names, flags=["-S"], PYTHONPATH=path)
    assert (location, is_hooked) == (str(package / "_inductor" / "__init__.py"), "False")
    calls = dict(row.split(maxsplit=1) for row in rows)
    assert calls.pop("rms_weight_grad_permuted") in ("1 0", "2 0")
    assert calls == dict.fromkeys(names[:3], "1 0")


def test_chip_outside_the_table():
    lines, _ = run_script(CALL_COUNT_SCRIPT, "softmax_wide", STANDIN_SOC="Ascend910B2C", STANDIN_CUBES="24")
    assert lines[2:] == ["softmax_wide 1 0", f"Ascend910B2C 48 {192 * 1024}"]


@pytest.mark.parametrize(
    "order, environment", [("before_backend", {}), ("after_backend", {"TORCH_NPU_DEVICE_CAPABILITY": "8.0"})]
)
def test_transfer_to_npu(order, environment):
    lines, _ = run_script(TRANSFER_SCRIPT, order, PYTHONPATH=str(Path(__file__).parent), **environment)
    assert lines == ["npu True 2"]


def test_950():
    lines, _ = run_script(CALL_COUNT_SCRIPT, "softmax_wide", STANDIN_SOC="Ascend950PR_9579", STANDIN_CUBES="28")
    assert lines[2:] == ["softmax_wide 1 0", f"Ascend950PR_9579 56 {248 * 1024}"]
