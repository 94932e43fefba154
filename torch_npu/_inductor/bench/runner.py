"""Runs the workloads in worker processes: compile, check, then time with nothing else running."""

import os
import queue
import statistics
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from .measure import Metrics
from .worker import Worker
from .workloads import Workload

ROUND_COUNTS = {"cuda": 4, "ascend": 4, "standin": 5}
GPU_BYTES_PER_WORKER = 6 << 30


@dataclass(frozen=True)
class Settings:
    platform: str
    suite: dict[str, Any]  # the arguments of `suites.load_workloads`
    contestants: Sequence[str]
    backend: str | None
    cache: Path
    timeout: float
    jobs: int | None
    planned: bool
    simulated_chip: str | None = None  # the chip for which times are estimated


class Runner:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.workers: dict[str, Worker] = {}
        self.compiled: dict[tuple[str, str], Metrics] = {}
        self.assigned_workers: dict[str, Worker] = {}  # on CUDA, the process that compiled each workload

    def _get_worker(self, name: str) -> Worker:
        if name in self.workers:
            return self.workers[name]
        settings = self.settings
        cache = settings.cache / (name if name in ("vendor", "simulator") else "shared")
        excluded_variables = ("TORCH_NPU_INDUCTOR", "TORCH_NPU_INDUCTOR_CUDA", "TORCHINDUCTOR_NPU_BACKEND")
        environment = {variable: value for variable, value in os.environ.items() if variable not in excluded_variables}
        environment |= {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "TORCHINDUCTOR_CACHE_DIR": str(cache / "inductor"),
            "TRITON_CACHE_DIR": str(cache / "triton"),
        }
        if name == "vendor":
            environment["TORCH_NPU_INDUCTOR"] = "vendor"
        platform = "simulator" if name == "simulator" else settings.platform
        if name == "simulator" and settings.simulated_chip:
            environment["TORCH_NPU_EMULATE"] = settings.simulated_chip
        if platform == "cuda":  # the workers already run in parallel
            environment |= {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"}
            environment["TEARDOWN_CUPTI"] = "0"  # otherwise each profiler session restarts CUPTI
        lock = str(settings.cache / "autotune.lock")
        setup = {"platform": platform, "suite": settings.suite, "backend": settings.backend, "lock": lock}
        self.workers[name] = Worker(setup, environment, settings.cache / f"{name}.log", settings.timeout)
        return self.workers[name]

    def _select_worker(self, workload: Workload, contestant: str) -> Worker:
        is_vendor = contestant.startswith("peer") and self.settings.platform != "cuda"
        return self.assigned_workers.get(workload.name) or self._get_worker("vendor" if is_vendor else "0")

    def run(self, workloads: Sequence[Workload]) -> Iterator[tuple[Workload, dict[str, Metrics]]]:
        """Yield each workload with its metrics by contestant, as soon as it is measured."""
        try:
            if self.settings.platform == "cuda":
                self._compile_in_parallel(workloads)
            for workload in (progress := tqdm(workloads, desc="measuring", disable=None, leave=False)):
                progress.set_postfix_str(workload.name)
                yield workload, self._collect_metrics(workload)
        finally:
            for worker in self.workers.values():
                worker.stop()

    def _collect_metrics(self, workload: Workload) -> dict[str, Metrics]:
        if self.settings.platform == "simulator":
            calls: dict[str, tuple[Any, ...]] = {
                "peer": ("vendor", workload, "estimate_vendor_times", self.settings.simulated_chip),
                "ours": ("simulator", workload, "estimate_times"),
            }
            return {contestant: self._call_worker(*calls[contestant]) for contestant in self.settings.contestants}
        if self.settings.platform == "emulator":
            return {"ours": self._call_worker("0", workload, "count_on_emulator", not self.settings.planned)}
        metrics = self._measure(workload)
        if self.settings.simulated_chip and "ours" in metrics:
            # Nested, so that a failed estimate does not invalidate the measurement.
            metrics["ours"]["simulation"] = self._call_worker("simulator", workload, "estimate_times")
        return metrics

    def _compile_in_parallel(self, workloads: Sequence[Workload]) -> None:
        compilers = [contestant for contestant in self.settings.contestants if contestant != "eager"]
        # Start the slowest compilations first, to balance the workers' load.
        ordered = sorted(workloads, key=lambda workload: (workload.flops > 0, workload.backward), reverse=True)
        max_jobs = torch.cuda.get_device_properties().total_memory // GPU_BYTES_PER_WORKER
        jobs = max(min(self.settings.jobs or min(len(os.sched_getaffinity(0)), max_jobs), len(workloads)), 1)
        idle_workers: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        for index in range(jobs):
            idle_workers.put(self._get_worker(str(index)))

        def compile_all(name: str) -> None:
            worker = self.assigned_workers[name] = idle_workers.get()
            try:
                for contestant in compilers:
                    metrics = worker.call("precompile", name, contestant)
                    worker.call("end_workload")
                    # Another worker may have held the memory, so retry during the measurement.
                    if "out of memory" not in metrics.get("traceback", "").lower():
                        self.compiled[name, contestant] = metrics
            finally:
                idle_workers.put(worker)

        pool = ThreadPoolExecutor(jobs)
        try:
            futures = [pool.submit(compile_all, workload.name) for workload in ordered]
            for future in tqdm(as_completed(futures), "compiling", len(futures), disable=None, leave=False):
                future.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _call_worker(self, name: str, workload: Workload, method: str, *args: Any) -> Metrics:
        worker = self._get_worker(name)
        return worker.call("begin_workload", workload.name) or worker.call(method, *args)

    def _measure(self, workload: Workload) -> dict[str, Metrics]:
        contestants = [name for name in self.settings.contestants if name != "eager" or not workload.reference]
        metrics = {contestant: dict(self.compiled.get((workload.name, contestant), {})) for contestant in contestants}
        # A crash loses the state of every contestant in that process, so retry without the one that crashed.
        while not self._try_measure(workload, metrics):
            pass
        if workload.name in self.assigned_workers:
            self.assigned_workers[workload.name].call("end_workload")
        return metrics

    def _try_measure(self, workload: Workload, metrics: dict[str, Metrics]) -> bool:
        def get_active_contestants() -> list[str]:
            return [contestant for contestant, response in metrics.items() if "error" not in response]

        def shares_process(contestant: str) -> bool:
            return any(workers[other] is workers[contestant] for other in get_active_contestants())

        workers = {contestant: self._select_worker(workload, contestant) for contestant in metrics}
        started_workers = set()
        for contestant in get_active_contestants():
            worker = workers[contestant]
            failure = {} if worker in started_workers else worker.call("begin_workload", workload.name)
            started_workers.add(worker)
            response = failure or worker.call("prepare_step", contestant)
            metrics[contestant] = response | metrics[contestant]  # a second attempt's compile time is not cold
            if (failure or response.get("crashed")) and shares_process(contestant):
                return False

        samples: dict[str, list[Metrics]] = {contestant: [] for contestant in get_active_contestants()}
        for index in range(ROUND_COUNTS[self.settings.platform]):
            # Alternate the order, so that clock and thermal drift affect all contestants equally.
            for contestant in get_active_contestants()[:: -1 if index % 2 else 1]:
                samples[contestant].append(response := workers[contestant].call("sample_times", contestant))
                if "error" in response:
                    metrics[contestant] |= response
                if response.get("crashed") and shares_process(contestant):
                    return False
        for contestant in get_active_contestants():
            metrics[contestant] |= _aggregate_samples(samples[contestant])
        return True


def _aggregate_samples(samples: list[Metrics]) -> Metrics:
    if "step_us" in samples[0]:
        best = min(samples, key=lambda sample: sample["step_us"])
        return best | {"host_us": best["step_us"] - best["idle_us"]}
    median_sample = sorted(samples, key=lambda sample: sample["device_ms"])[len(samples) // 2]
    medians = {name: statistics.median(sample[name] for sample in samples) for name in ("device_ms", "wall_ms")}
    return median_sample | medians
