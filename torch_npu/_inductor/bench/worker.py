"""Measures in a subprocess, so that a crash, hang or device fault loses one measurement and not the run."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from .measure import Measurer, Metrics

_WORKER_SCRIPT = f"import torch, {__name__} as worker; worker.serve_requests()"
# The vendor's package is also torch_npu._inductor, so import this one under an alias, without registering it.
_VENDOR_WORKER_SCRIPT = f"""\
import sys, types, torch
sys.modules["_npu_bench"] = package = types.ModuleType("_npu_bench")
package.__path__ = [{str(Path(__file__).parents[1])!r}]
from _npu_bench.patches import registry, triton_ascend
registry.apply_patches(triton_ascend.patch_cpp_standard)
import torch_npu._inductor, _npu_bench.bench.worker as worker
for name in ("bench", "bench.workloads"):  # for a user's file
    sys.modules["torch_npu._inductor." + name] = sys.modules["_npu_bench." + name]
worker.serve_requests()
"""


class Worker:
    """Calls a `Measurer`'s methods in another process. It starts on the first call, and again after a crash."""

    def __init__(self, setup: dict[str, Any], environment: dict[str, str], log: Path, timeout: float) -> None:
        self.setup, self.environment, self.log, self.timeout = setup, environment, log, timeout
        self.process: subprocess.Popen[bytes] | None = None

    def _start(self) -> None:
        self.connection, child_connection = multiprocessing.Pipe()
        is_vendor = self.environment.get("TORCH_NPU_INDUCTOR") == "vendor"
        script = _VENDOR_WORKER_SCRIPT if is_vendor else _WORKER_SCRIPT
        with child_connection, self.log.open("ab") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-c", script, str(child_connection.fileno())],
                env=self.environment,
                cwd=self.log.parent if is_vendor else None,  # it writes files into the working directory
                pass_fds=[child_connection.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.connection.send(self.setup)

    def call(self, method: str, *args: Any) -> Metrics:
        """Return the method's result or an "error" entry, with "crashed" set if the process and its state are lost."""
        if self.process is None:
            self._start()
        try:
            self.connection.send((method, args))
            if self.connection.poll(self.timeout):
                reply = self.connection.recv()
            else:
                reply = {"error": f"timed out after {self.timeout:g} s", "crashed": True}
        except (EOFError, ConnectionError):
            log_tail = "\n".join(self.log.read_text(errors="replace").splitlines()[-30:])
            reply = {
                "error": f"the worker process exited (status {self.stop()})",
                "traceback": log_tail,
                "crashed": True,
            }
        if reply.get("crashed"):
            self.stop()
        return reply

    def stop(self) -> int | None:
        process, self.process = self.process, None
        if process is None:
            return None
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # including its compiler subprocesses
        self.connection.close()
        return process.wait()


def serve_requests() -> None:
    connection = Connection(int(sys.argv[1]))
    os.set_inheritable(connection.fileno(), False)
    measurer = Measurer(**connection.recv())
    while True:
        method, args = connection.recv()
        try:
            reply = getattr(measurer, method)(*args)
        except Exception as error:  # any exception is reported as the contestant's result
            headline = " ".join(str(error).strip().splitlines()[:2])[:300]
            reply = {"error": f"{type(error).__name__}: {headline}", "traceback": traceback.format_exc()[-6000:]}
        try:
            measurer.module.synchronize()
        except RuntimeError as error:  # after a device fault, this process cannot use the device
            reply = {"error": str(error).partition("\n")[0], **reply, "crashed": True}
        connection.send(reply)
