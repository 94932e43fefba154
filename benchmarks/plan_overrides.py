"""Times workloads on a GPU under many `PlanOverrides`, to determine the constants of the GPU planner.

    python benchmarks/plan_overrides.py SWEEP.json [--draw N] [--workers 14] [--out results.jsonl]

SWEEP.json is a list of [workload or family, {field of PlanOverrides: [values]}]; every combination is timed.
Workers compile in parallel, and hold a lock while they profile.
"""

import argparse
import collections
import concurrent.futures
import fcntl
import itertools
import json
import multiprocessing
import tempfile
import traceback
from pathlib import Path

import torch

from torch_npu._inductor import report, target
from torch_npu._inductor.bench import suites
from torch_npu._inductor.bench.values import Step, create_inputs
from torch_npu._inductor.codegen.pipeline import override_plans
from torch_npu._inductor.codegen.planning.plan import PlanOverrides

STEP_COUNT = 5


def measure_kernels(name, draw, overrides, lock_path):
    """Return each kernel's plan and time in microseconds. Unlike `npu-inductor bench`, this checks no values."""
    (workload,) = suites.load_workloads([name], draw)
    torch._dynamo.reset()
    torch.cuda.empty_cache()
    torch.set_grad_enabled(workload.backward)
    torch._inductor.config.fx_graph_cache = torch._functorch.config.enable_autograd_cache = False
    torch._inductor.config.max_autotune_gemm_backends = "TRITON" if "matmul_tile" in overrides else "ATEN,TRITON"
    step = Step(workload, torch.compile(workload.fn, dynamic=False), create_inputs(workload, "cuda"), "cuda")
    with override_plans(PlanOverrides(**overrides)), target.enable_cuda_backend(), report.record_calls() as calls:
        step()
    with open(lock_path) as lock, torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for _ in range(STEP_COUNT):
            step()
        torch.cuda.synchronize()
        fcntl.flock(lock, fcntl.LOCK_UN)
    times = collections.defaultdict(list)
    for event in profile.profiler.kineto_results.events():
        times[event.name()].append(event.duration_ns() / 1e3)
    sources = {call.name: call.kernel.source for call in calls if call.kind == "triton"}
    # The second shortest, since another worker's first step may have shared the GPU.
    return {
        "kernels": [
            {"us": sorted(times[name])[1], "axes": source.code.partition("\n")[0], **source.options}
            for name, source in sources.items()
        ]
    }


def run_job(job):
    name, _, overrides, _ = job
    try:
        return {"name": name, "overrides": overrides, **measure_kernels(*job)}
    except Exception:  # a forced plan may exceed the GPU's resources; record the error
        return {"name": name, "overrides": overrides, "failed": traceback.format_exc()[-1500:]}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sweep", type=Path)
    parser.add_argument("--draw", type=int, help="of the untuned set (default: the reference workloads)")
    parser.add_argument("--workers", type=int, default=14)
    parser.add_argument("--out", type=Path, default=Path("results.jsonl"))
    args = parser.parse_args()
    with tempfile.NamedTemporaryFile() as lock, args.out.open("w") as out:
        jobs = [
            (workload.name, args.draw, dict(zip(axes, values)), lock.name)
            for name, axes in json.loads(args.sweep.read_text())
            for workload in suites.load_workloads([name], args.draw)
            for values in itertools.product(*axes.values())
        ]
        with concurrent.futures.ProcessPoolExecutor(args.workers, multiprocessing.get_context("spawn")) as pool:
            for future in concurrent.futures.as_completed(pool.submit(run_job, job) for job in jobs):
                print(json.dumps(future.result()), file=out, flush=True)


if __name__ == "__main__":
    main()
