"""The measurements that run in a worker process. Their arguments and results are plain data.

This code also measures the vendor's backend, so only methods specific to this backend may import the compiler.
"""

import contextlib
import functools
import gc
import re
import statistics
import time
import types
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from filelock import FileLock
from torch._inductor.runtime.benchmarking import benchmarker

from .. import target
from ..runtime import autotune, device_calls, toolchain
from . import suites
from .values import ExpectedResults, Step, create_inputs
from .workloads import Workload

type Metrics = dict[str, Any]

PROFILED_STEPS = 10
SAMPLE_SECONDS = 0.03
MAX_EMULATED_FLOPS = 1e9

# CUDA's matmuls, convolutions and attention. Generated kernels are named after their operators, so they are excluded.
_LIBRARY_KERNEL = re.compile(
    r"(?!triton_|\w+_[0-9a-f]{8}$).*"
    r"(nvjet|gemm|gemv|cutlass|cublas|xmma|cudnn|splitKreduce|convolve|[dw]grad|flash|fmha)",
    re.IGNORECASE,
)


class Measurer:
    """Holds one workload at a time, with a step for each contestant. `platform` is a key of `results.PLATFORMS`."""

    def __init__(self, platform: str, suite: dict[str, Any], backend: str | None, lock: str) -> None:
        self.platform, self.backend = platform, backend
        self.device = "cuda" if platform == "cuda" else "npu"
        self.module = torch.get_device_module(self.device)
        self.workloads = {workload.name: workload for workload in suites.load_workloads(**suite)}
        self.warmed_up_contestants: set[str] = set()
        self.workload: Workload
        self.expected: ExpectedResults | None = None
        self.steps: dict[str, Step] = {}
        self.idle_steps: dict[str, Callable[[], Any]] = {}
        self.precompiled: dict[tuple[str, str], Callable[..., Any]] = {}  # by workload and contestant
        if platform == "cuda":
            _serialize_autotuning(FileLock(lock))

    def begin_workload(self, name: str) -> Metrics:
        self.workload = self.workloads[name]
        if not self.precompiled:
            torch._dynamo.reset()
        torch.set_grad_enabled(self.workload.backward)
        return self.end_workload()

    def end_workload(self) -> Metrics:
        """Release the workload's memory."""
        self.expected, self.steps, self.idle_steps = None, {}, {}
        gc.collect()
        self.module.empty_cache()
        if self.precompiled:
            gc.freeze()  # the remaining objects are permanent, so later collections can skip them
        return {}

    def _get_options(self, contestant: str) -> dict[str, Any]:
        """Return `torch.compile` options, which differ per contestant so that Dynamo caches them separately."""
        tuned = contestant.endswith("-tuned")
        options = dict(torch._inductor.list_mode_options("max-autotune-no-cudagraphs")) if tuned else {}
        if contestant.startswith("ours"):
            options["npu_backend"] = "default" if self.platform == "cuda" else self.backend or self.workload.backend
        return options

    def _compile_function(self, fn: Callable[..., Any], contestant: str) -> Callable[..., Any]:
        return fn if contestant == "eager" else torch.compile(fn, dynamic=False, options=self._get_options(contestant))

    @contextlib.contextmanager
    def _select_backend(self, contestant: str) -> Iterator[None]:
        uses_cuda_backend = self.platform == "cuda" and contestant.startswith("ours")
        with target.enable_cuda_backend() if uses_cuda_backend else contextlib.nullcontext():
            yield

    def _run_first_step(self, contestant: str) -> tuple[Step, list[torch.Tensor], float]:
        inputs = create_inputs(self.workload, self.device)
        fn = self.precompiled.get((self.workload.name, contestant))
        fn = fn or self._compile_function(self.workload.fn, contestant)
        step = Step(self.workload, fn, inputs, self.device)
        start = time.perf_counter()
        with self._select_backend(contestant):
            results = step.compute_results()
        self.module.synchronize()
        return step, results, time.perf_counter() - start

    def precompile(self, name: str, contestant: str) -> Metrics:
        """Compile in advance of the measurement, which runs when no other process uses the GPU."""
        self.begin_workload(name)
        self.precompiled[name, contestant] = self._compile_function(_wrap_in_unique_code(self.workload.fn), contestant)
        step, _, seconds = self._run_first_step(contestant)
        if len(self.precompiled) == 1:
            with self._select_backend(contestant):
                _profile_cuda(step)  # the profiler's first use takes seconds
        return {"compile_s": seconds}

    def prepare_step(self, contestant: str) -> Metrics:
        """Compile, check the results, and record the calls and peak memory of a warm step."""
        if self.platform in ("ascend", "standin") and contestant not in self.warmed_up_contestants:
            self.warmed_up_contestants.add(contestant)  # exclude startup costs, such as building the launcher
            self._compile_function(lambda x: x * 3, contestant)(torch.empty(8, device=self.device))
        step, results, seconds = self._run_first_step(contestant)
        metrics: Metrics = {"must_move_bytes": step.count_required_bytes(results)}
        if self.platform in ("ascend", "standin") and contestant != "eager":
            metrics["compile_s"] = seconds
        if self.platform != "standin" and contestant != "eager":
            self.expected = self.expected or ExpectedResults(self.workload, self.device)
            metrics["values"] = self.expected.find_mismatch(results) or "right"
        del results

        self.module.reset_peak_memory_stats()
        initial_bytes = self.module.memory_allocated()
        with self._select_backend(contestant):
            if self.platform == "standin":
                call_counts = device_calls.count_device_calls(step)
                metrics |= {"kernels": call_counts.launches, "library_calls": len(call_counts.library)}
            else:
                step()
        self.module.synchronize()
        self.steps[contestant] = step
        return metrics | {"peak_mb": (self.module.max_memory_allocated() - initial_bytes) / 2**20}

    def sample_times(self, contestant: str) -> Metrics:
        """Return the times of one measurement round."""
        step = self.steps[contestant]
        with self._select_backend(contestant):
            if self.platform == "standin":
                return self._measure_host_us({"step_us": step, "idle_us": self._get_idle_step(contestant)})
            metrics: Metrics = {"wall_ms": self._measure_wall_ms(step)}
            if self.platform == "cuda":
                return metrics | _profile_cuda(step)
            return metrics | {"device_ms": autotune.measure_device_times_ms([step], torch.device("npu"))[0]}

    def _measure_wall_ms(self, step: Step) -> float:
        def measure_seconds_per_step(count: int) -> float:
            self.module.synchronize()
            start = time.perf_counter()
            for _ in range(count):
                step()
            self.module.synchronize()
            return (time.perf_counter() - start) / count

        return 1e3 * measure_seconds_per_step(max(int(SAMPLE_SECONDS / measure_seconds_per_step(3)), 5))

    def _get_idle_step(self, contestant: str) -> Callable[[], Any]:
        """Return a compiled function that launches no kernel."""
        if contestant not in self.idle_steps:
            idle = self._compile_function(lambda x: x.view(2, 4), contestant)
            self.idle_steps[contestant] = functools.partial(idle, torch.empty(8, device=self.device))
        return self.idle_steps[contestant]

    def _measure_host_us(self, steps: dict[str, Callable[[], Any]]) -> Metrics:
        """Return each step's median time. Calls are interleaved, so drift in host speed affects all equally."""

        def measure_seconds(step: Callable[[], Any]) -> float:
            start = time.perf_counter()
            step()
            self.module.synchronize()
            return time.perf_counter() - start

        rounds = [[measure_seconds(step) for step in steps.values()]]  # the first may compile
        deadline = time.perf_counter() + 14 * SAMPLE_SECONDS
        while len(rounds) < 4 or time.perf_counter() < deadline:
            rounds.append([measure_seconds(step) for step in steps.values()])
        return {name: 1e6 * statistics.median(times) for name, times in zip(steps, zip(*rounds[1:]))}

    def estimate_times(self) -> Metrics:
        from .simulation import estimate_workload

        return estimate_workload(self.workload, self._compile_function(self.workload.fn, "ours"))

    def estimate_vendor_times(self, chip_name: str) -> Metrics:
        from .vendor_simulation import estimate_vendor_workload

        return estimate_vendor_workload(self.workload, self._compile_function(self.workload.fn, "peer"), chip_name)

    def count_on_emulator(self, run: bool) -> Metrics:
        """Return call and byte counts: the emulator's if the workload is small enough to run, else the planner's."""
        from ..explainer import explain

        workload, options = self.workload, self._get_options("ours")
        run = run and workload.flops <= MAX_EMULATED_FLOPS and not workload.is_whole_model
        inputs = create_inputs(workload, "npu" if run else "meta")
        explanation = explain(workload.fn, *inputs, backward=workload.backward, options=options)
        planned_totals = explanation.totals
        metrics: Metrics = {
            "kernels": planned_totals["kernels"],
            "library_calls": planned_totals["library_calls"] + planned_totals["fallbacks"],
            "scalar_loops": planned_totals["scalar_loops"],
            "moved_bytes": planned_totals["kernel_bytes"],
        }
        largest_kernel = max(explanation.kernels, key=lambda call: call.metadata["bytes"], default=None)
        if largest_kernel and "programs" in largest_kernel.metadata:
            metrics["cores_used"] = min(
                largest_kernel.metadata["programs"] / largest_kernel.get_core_count(explanation.chip), 1.0
            )
        if not run:
            step = Step(workload, workload.reference or workload.fn, inputs, "meta")
            return metrics | {"must_move_bytes": step.count_required_bytes(step.compute_results()), "values": "not run"}
        step = Step(workload, self._compile_function(workload.fn, "ours"), inputs, "npu")
        with self.module.emulator.record() as record:
            results = step.compute_results()
        if record.launches:
            metrics["moved_bytes"] = sum(launch.loaded_bytes + launch.stored_bytes for launch in record.launches)
        metrics["must_move_bytes"] = step.count_required_bytes(results)
        return metrics | {"values": ExpectedResults(workload, "npu").find_mismatch(results) or "right"}


def _wrap_in_unique_code(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `fn` in a new code object, because Dynamo caches by code object and workloads may share one."""

    def call(*args: Any) -> Any:
        return fn(*args)

    return types.FunctionType(call.__code__.replace(), call.__globals__, closure=call.__closure__)


def _profile_cuda(step: Step) -> Metrics:
    """Return the device time of a step's kernels and copies, excluding the gaps between them."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(PROFILED_STEPS):
            step()
        torch.cuda.synchronize()
    events = profile.profiler.kineto_results.events()
    events = [e for e in events if e.device_type() == torch.autograd.DeviceType.CUDA and not e.is_user_annotation()]
    durations_ns = Counter[str]()
    for event in events:
        durations_ns[event.name()[:100]] += event.duration_ns()
    nonlibrary_ns = sum(time for name, time in durations_ns.items() if not _LIBRARY_KERNEL.match(name))
    return {
        "device_ms": durations_ns.total() / PROFILED_STEPS / 1e6,
        "nonlibrary_ms": nonlibrary_ns / PROFILED_STEPS / 1e6,
        "calls": round(len(events) / PROFILED_STEPS),
        "kernel_ms": {name: round(time / PROFILED_STEPS / 1e6, 5) for name, time in durations_ns.most_common()},
    }


def _serialize_autotuning(lock: FileLock) -> None:
    """Take `lock` around autotuning, because concurrent benchmarks on one GPU would select the wrong plans."""
    benchmarker.benchmark_gpu = toolchain.hold_lock(lock, benchmarker.benchmark_gpu)
    autotune.measure_device_times_ms = toolchain.hold_lock(lock, autotune.measure_device_times_ms)
