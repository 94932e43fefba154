"""Prints the rows of benchmarks/results/simulated_steps.json: the simulator's estimates of whole steps.

Run it with TORCH_NPU_EMULATE=1. A step takes about a minute. The arguments are names or families of workloads.
"""

import json
import sys

import torch

from torch_npu._inductor.bench.simulation import estimate_workload
from torch_npu._inductor.bench.suites import load_workloads


def estimate_row(workload):
    torch.compiler.reset()
    with torch.set_grad_enabled(workload.backward):
        step = estimate_workload(workload, torch.compile(workload.fn))
    kernels = [call for call in step["estimates"] if call["is_simulated"]]
    kernel_times = [sum(call[field] for call in kernels) for field in ("estimated_us", "floor_us")]
    return [
        workload.family,
        f"`{workload.name}`",
        step["kernels"],
        step["library_calls"],
        *map(round, [step["estimated_us"], step["floor_us"], *kernel_times]),
        max((call["scalar_loop_accesses"] for call in kernels), default=0),
    ]


if __name__ == "__main__":
    for workload in load_workloads(sys.argv[1:] or ["model", "held_out"]):
        print(json.dumps(estimate_row(workload)), flush=True)
