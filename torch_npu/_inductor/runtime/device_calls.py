"""Counts the device calls of a step, on the emulator or on the stand-in CANN (`ci/standin_cann.py`)."""

import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from .. import target
from ..errors import NpuInductorError


@dataclass(frozen=True)
class DeviceCalls:
    launches: int  # generated kernels, Triton's or DVM's
    library: list[str]  # library operators

    @property
    def total(self) -> int:
        return self.launches + len(self.library)


def is_standin() -> bool:
    """Return whether the vendor's torch_npu runs on the stand-in CANN, which computes nothing."""
    home = os.environ.get("ASCEND_HOME_PATH", "")
    return target.has_vendor_runtime() and Path(home, "lib64", "libcann_standin.so").exists()


def count_device_calls(step: Callable[[], object]) -> DeviceCalls:
    """Run `step` once and return its kernel launches and library calls. The caller must warm it up first."""
    npu = torch.get_device_module("npu")
    if target.is_emulated():
        with npu.emulator.record() as record:
            step()
        return DeviceCalls(len(record.launches), record.library_calls)
    if not is_standin():
        raise NpuInductorError("device calls can be counted only on the emulator or the stand-in; use the profiler")

    with tempfile.NamedTemporaryFile("r") as trace:
        npu.synchronize()  # calls reach CANN through a queue
        os.environ["STANDIN_TRACE"] = trace.name
        try:
            step()
            npu.synchronize()
        finally:
            del os.environ["STANDIN_TRACE"]
        calls = trace.read().split()
    return DeviceCalls(
        launches=sum("LaunchKernel" in call or "KernelLaunch" in call for call in calls),
        library=[call for call in calls if call.startswith(("aclnn", "aclopCompile")) and "Workspace" not in call],
    )
