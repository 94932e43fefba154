"""The checks of `doctor` that import torch and may therefore crash. It prints one JSON result per line."""

import json
import traceback
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

import torch_npu._inductor
from torch_npu._inductor import report, target
from torch_npu._inductor.bench import workloads
from torch_npu._inductor.bench.values import ExpectedResults, Step, create_inputs
from torch_npu._inductor.bench.workloads import FP32, Workload, randn
from torch_npu._inductor.errors import NpuInductorError
from torch_npu._inductor.runtime.device_calls import is_standin

from .doctor import RESULT_PREFIX, CheckResult

PROBES = [
    Workload("", "pointwise", workloads.rotate, randn((4, 33, 64), (33, 64), (33, 64))),
    Workload("", "reduction", workloads.rms_norm, randn((70, 200), (200,))),
    Workload("", "scan", lambda x: (x * 2).cumsum(1), randn((6, 100, 24), dtype=FP32)),
    Workload("", "matmul", lambda x, w: F.gelu(F.linear(x, w)), randn((128, 64), (128, 64))),
    workloads.create_attention_workload("attention", (1, 2, 128, 64), workloads.causal, 0.5),
    Workload("", "dvm", lambda x: (x * 2).exp().sum(1), randn((70, 200), dtype=FP32), backend="dvm"),
]


def _run_probe(workload: Workload) -> CheckResult:
    compiled = torch.compile(workload.fn, dynamic=False, fullgraph=True, options={"npu_backend": workload.backend})
    with report.record_calls() as calls:
        results = Step(workload, compiled, create_inputs(workload, "npu"), "npu").compute_results()
    name = f"{workload.name} kernel"
    if fallbacks := [call for call in calls if call.kind == "eager"]:
        return CheckResult(name, "note", f"{fallbacks[0].name} ran eagerly: {'; '.join(fallbacks[0].notes)}")
    if is_standin():
        return CheckResult(name, "ok", "compiles and launches; the stand-in computes no values to check")
    if problem := ExpectedResults(workload, "npu").find_mismatch(results):
        fix = "run your program with INDUCTOR_ASCEND_CHECK_ACCURACY=1, and report the reproducer that it saves"
        return CheckResult(name, "FAIL", problem, fix)
    return CheckResult(name, "ok", "matches eager")


def _run_device_checks() -> Iterator[CheckResult]:
    yield CheckResult(
        "backend", "ok", f"torch-npu-inductor, {target.get_backend()} emitter, in {torch_npu._inductor.__path__[0]}"
    )
    if not torch.npu.is_available():
        yield CheckResult("device", "FAIL", "torch.npu.is_available() is False", "check the driver with npu-smi info")
        return
    kind = " (emulated)" if target.is_emulated() else " (stand-in)" if is_standin() else ""
    yield CheckResult("device", "ok", f"{torch.npu.device_count()} x {target.get_chip('npu').name}{kind}")
    for workload in PROBES:
        try:
            yield _run_probe(workload)
        except Exception as error:  # report the failure and continue with the other probes
            traceback.print_exc()
            cause: Any = getattr(error, "inner_exception", error)
            message = str(cause).strip() if isinstance(cause, NpuInductorError) else f"{type(cause).__name__}: {cause}"
            fix = "fix any failures listed above; --verbose shows the traceback"
            yield CheckResult(f"{workload.name} kernel", "FAIL", message[:600], fix)


def main() -> None:
    with (
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        for result in _run_device_checks():
            print(RESULT_PREFIX + json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
