"""Estimates a workload's step time with the simulator."""

import math
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch.utils.flop_counter import FlopCounterMode

from ..simulator.records import Estimate, compute_floor_us
from ..target.chips import ASCEND_CHIPS, AscendChip
from .values import Step, create_inputs
from .workloads import Workload

_SUMMED_FIELDS = ("estimated_us", "optimistic_us", "pessimistic_us")
_CALL_FIELDS = ("name", "is_simulated", *_SUMMED_FIELDS, "floor_us", "memory_us", "pipeline_us", "utilization")


class UninitializedStep(Step):
    """Does not fill the output gradients, which would add device calls to the estimate."""

    def _create_output_grad(self, output: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(output)


def _count_flops(workload: Workload) -> int:
    """Return the FLOPs of eager's matmuls and convolutions, or 0 if the workload needs the values of its inputs."""
    counter = FlopCounterMode(display=False)
    try:
        # Its hooks on modules make `autograd.grad` fail for a leaf that is a module's input.
        with mock.patch.object(counter, "mod_tracker", mock.MagicMock(parents={"Global"})), counter:
            UninitializedStep(workload, workload.fn, create_inputs(workload, "meta"), "meta")()
    except RuntimeError:
        return 0
    return counter.get_total_flops()


def estimate_workload(workload: Workload, compiled_fn: Callable[..., Any]) -> dict[str, Any]:
    """Estimate this backend's step. It requires the emulated device."""
    emulator = torch.get_device_module("npu").emulator
    with emulator.estimate():  # so that large floating-point inputs stay uninitialized
        inputs = create_inputs(workload, "npu")
    step = UninitializedStep(workload, compiled_fn, inputs, "npu")
    with emulator.estimate() as estimates:
        required_bytes = step.count_required_bytes(step.compute_results())
    return summarize_step(workload, required_bytes, estimates, ASCEND_CHIPS[emulator.chip_name])


def _summarize_call(estimate: Estimate) -> dict[str, Any]:
    access_count = sum(pattern.count for pattern in estimate.slow_patterns if pattern.kind == "scalar_loop")
    return {name: getattr(estimate, name) for name in _CALL_FIELDS} | {"scalar_loop_accesses": access_count}


def summarize_step(
    workload: Workload, required_bytes: int, estimates: list[Estimate], chip: AscendChip
) -> dict[str, Any]:
    """Return the total time of one step's device calls, and a floor that does not depend on those calls."""
    flop_count = workload.flops or _count_flops(workload)
    kernel_count = sum(estimate.is_simulated for estimate in estimates)
    return {
        "kernels": kernel_count,
        "library_calls": len(estimates) - kernel_count,
        "must_move_bytes": required_bytes,
        "floor_us": compute_floor_us(chip, required_bytes, flop_count),
        **{name: math.fsum(getattr(estimate, name) for estimate in estimates) for name in _SUMMED_FIELDS},
        "estimates": list(map(_summarize_call, estimates)),
    }
