"""Records a `Simulation` of every call on the emulated device inside a `with` block."""

import contextlib
import linecache
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch

from ..errors import SimulationError
from ..simulator.records import Estimate
from ..target.chips import Chip
from .estimates import EstimatedCall, Simulation
from .recorder import has_ascend_compiler


def get_unavailable_reason(chip: Chip) -> str:
    """Return why the simulator cannot estimate times for `chip`, or "" if it can."""
    if not has_ascend_compiler():
        return "there is no estimate: the simulator requires triton-ascend, which is not installed"
    from ..simulator.program import check_chip  # it imports LLVM

    try:
        check_chip(chip.name)
    except SimulationError as error:
        return str(error)
    return ""


@contextlib.contextmanager
def record_simulation(chip: Chip, executes_kernels: bool = False) -> Iterator[Simulation]:
    """The result is complete after the block. Floating-point kernels compute nothing, unless `executes_kernels`."""
    simulation = Simulation(unavailable_reason=get_unavailable_reason(chip))
    if simulation.unavailable_reason:
        yield simulation
        return
    emulator = torch.get_device_module("npu").emulator
    original_launch = emulator.launch
    kernel_files: dict[int, str] = {}  # by the `id` of an estimate

    def launch(function: Any, grid: Sequence[int], args: Sequence[Any], name: str, *rest: Any, **options: Any) -> None:
        start = len(estimates)
        try:
            original_launch(function, grid, args, name, *rest, **options)
        except SimulationError as error:
            simulation.errors[name] = str(error)
        kernel_files.update({id(estimate): function.fn.__code__.co_filename for estimate in estimates[start:]})
        if executes_kernels and any(torch.is_tensor(arg) and arg.is_floating_point() for arg in args):
            with mock.patch.object(emulator, "estimates", None):
                original_launch(function, grid, args, name, *rest, **options)

    with (
        # Library calls and users' kernels are estimated for the emulated chip.
        mock.patch.multiple(emulator, chip=chip, chip_name=chip.name, launch=launch),
        emulator.estimate() as estimates,
    ):
        yield simulation
    simulation.calls += (EstimatedCall(x, _read_source_lines(x, kernel_files.get(id(x), ""))) for x in estimates)


def _read_source_lines(estimate: Estimate, file: str) -> dict[int, str]:
    numbers = {cost.line for cost in estimate.lines} | {pattern.line for pattern in estimate.slow_patterns}
    return {number: linecache.getline(file, number).strip() for number in sorted(numbers) if number}
