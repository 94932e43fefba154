"""Runs `kernel[grid](...)` of a user-defined kernel on the emulator."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from triton.backends import backends
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from .state import emulator, skip_dynamo

_original_run, _original_bench = JITFunction.run, Autotuner._bench


def _has_npu_tensor(values: Iterable[object]) -> bool:
    return any(isinstance(value, torch.Tensor) and value.device.type == "npu" for value in values)


@skip_dynamo
@functools.wraps(_original_run)
def _run_emulated(kernel: JITFunction, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
    if not _has_npu_tensor((*args, *kwargs.values())):
        return _original_run(kernel, *args, grid=grid, warmup=warmup, **kwargs)
    # The other keywords are compiler options, such as num_warps.
    bound = kernel.signature.bind(*args, **{name: kwargs[name] for name in kernel.arg_names if name in kwargs})
    bound.apply_defaults()
    for hook in kernel.pre_run_hooks:
        hook(*args, **kwargs)
    if not warmup:
        options = {name: value for name, value in kwargs.items() if name not in kernel.arg_names and value is not None}
        sizes = grid(bound.arguments) if callable(grid) else grid
        emulator.launch(kernel, sizes, bound.args, kernel.__name__, options=options)
    return None


@functools.wraps(_original_bench)
def _bench_emulated(autotuner: Autotuner, *args: Any, **kwargs: Any) -> Any:
    """Return equal times on the emulator, so that the autotuner selects the first configuration."""
    return (
        [0.0, 0.0, 0.0] if _has_npu_tensor((*args, *kwargs.values())) else _original_bench(autotuner, *args, **kwargs)
    )


class _Driver:
    """PyTorch asks the driver for a target, to find out which arguments a user's kernel writes."""

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("npu", emulator.chip_name, 0) if "ascend" in backends else GPUTarget("cuda", 90, 32)


if not torch.cuda.is_available():
    driver.set_active(_Driver())
JITFunction.run, Autotuner._bench = _run_emulated, _bench_emulated
