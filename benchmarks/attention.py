"""Device time of the attention workloads on an NVIDIA GPU, beside stock Inductor, its max-autotune mode and cuDNN.

    python benchmarks/attention.py [--workloads causal_large ...] [--contestants ours stock ...]

A time is the sum of a warm step's kernels in `torch.profiler`, as the median of three rounds. The error is the largest
over the output and the gradients, relative to the norm of dense attention in fp32. cuDNN has the causal workloads only.
"""

import argparse
import contextlib
import statistics
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from torch_npu._inductor import target
from torch_npu._inductor.bench.workloads import WORKLOADS, Workload

CONTESTANTS = ("ours", "stock", "tuned", "cudnn")
ATTENTION = {workload.name: workload for workload in WORKLOADS if workload.family == "attention"}
STEP_COUNT = 10

type Step = Callable[[], Sequence[torch.Tensor]]


def run_cudnn(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, _mask: Any) -> torch.Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)


def create_step(function: Callable[..., torch.Tensor], inputs: Sequence[Any], grad_output: torch.Tensor) -> Step:
    def step() -> Sequence[torch.Tensor]:
        out = function(*inputs)
        return (out.detach(), *torch.autograd.grad(out, inputs[:3], grad_output)) if out.requires_grad else (out,)

    return step


def prepare_step(workload: Workload, contestant: str, inputs: Sequence[Any], grad_output: torch.Tensor) -> Step:
    if contestant == "cudnn":
        return create_step(run_cudnn, inputs, grad_output)
    fn: Any = workload.fn  # Dynamo caches by code object, so each contestant gets a copy
    copy = types.FunctionType(fn.__code__.replace(), fn.__globals__, closure=fn.__closure__)
    mode = "max-autotune-no-cudagraphs" if contestant == "tuned" else None
    step = create_step(torch.compile(copy, dynamic=False, fullgraph=True, mode=mode), inputs, grad_output)
    with target.enable_cuda_backend() if contestant == "ours" else contextlib.nullcontext():
        step()
    return step


def measure_device_ms(step: Step) -> float:
    step()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(STEP_COUNT):
            step()
        torch.cuda.synchronize()
    kernels = (event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA)
    return sum(event.time_range.elapsed_us() for event in kernels) / STEP_COUNT / 1e3


def print_results(workload: Workload, steps: dict[str, Step], inputs: Sequence[Any], grad_output: torch.Tensor) -> None:
    assert workload.reference
    float32_inputs = [x.detach().float().requires_grad_(x.requires_grad) for x in inputs[:3]]
    exact = create_step(workload.reference, (*float32_inputs, inputs[3]), grad_output.float())()
    rounds = [{name: measure_device_ms(step) for name, step in steps.items()} for _ in range(3)]
    for name, step in steps.items():
        errors = torch.stack([(a - b).norm() / b.norm() for a, b in zip(step(), exact, strict=True)])
        time = statistics.median(times[name] for times in rounds)
        print(f"{workload.name:20} {name:6} {time:8.3f} ms   error {errors.max():.2e}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workloads", nargs="+", choices=ATTENTION, default=list(ATTENTION))
    parser.add_argument("--contestants", nargs="+", choices=CONTESTANTS, default=CONTESTANTS)
    args = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for workload in map(ATTENTION.__getitem__, args.workloads):
        inputs = workload.inputs("cuda")
        grad_output = torch.randn_like(inputs[0])
        names = [name for name in args.contestants if name != "cudnn" or workload.name.startswith("causal")]
        print_results(
            workload, {name: prepare_step(workload, name, inputs, grad_output) for name in names}, inputs, grad_output
        )


if __name__ == "__main__":
    main()
