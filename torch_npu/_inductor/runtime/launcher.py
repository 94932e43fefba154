"""Turns the kernels that a generated module defines into functions that launch them.

A launch is on the hot path of every step, so each kernel gets its own small function, in which every value that is
known at load time is bound to a name.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.autograd import profiler

from .. import target
from ..errors import NpuInductorError
from . import compiler
from .parallel import parallel_map
from .source import TritonSource

type Launcher = Callable[..., None]

# The kernel's parameters share this scope, so every other name has an underscore.
_LAUNCHER_TEMPLATE = """\
def _launch({parameters}):
    _programs = {grid}
    if _programs > 0:
        {call}

def {name}({parameters}):
    if _profiler._is_profiler_enabled{or_on_another_device}:
        return _launch_in_context(_launch, {parameters})
    _programs = {grid}
    if _programs > 0:
        {call}
"""


@dataclass(frozen=True)
class Kernel:
    """A kernel's definition in a generated module, until `load_kernels` replaces it."""

    name: str
    device: torch.device
    source: TritonSource


class TensorDescriptor(NamedTuple):
    """The descriptor fields that Triton's launcher reads. Triton's own class would validate them on every call."""

    base: torch.Tensor
    shape: list[int]
    strides: list[int]
    padding: str = "zero"


def load_kernels(module: dict[str, Any]) -> None:
    kernels = {variable: value for variable, value in module.items() if isinstance(value, Kernel)}
    module.update(zip(kernels, parallel_map(create_launcher, list(kernels.values())), strict=True))


def create_launcher(kernel: Kernel) -> Launcher:
    """Return a function of the kernel's arguments that launches it on its device's current stream."""
    if compiler.runs_on_hardware(kernel.device):
        binary = compiler.load_binary(kernel.name, kernel.source, kernel.device)
        return (_create_cuda_launcher if kernel.device.type == "cuda" else _create_ascend_launcher)(kernel, binary)
    if kernel.device.type == "npu" and target.is_emulated():
        return _create_emulator_launcher(kernel)
    return functools.partial(_raise_chip_override_error, kernel.name, target.get_chip(kernel.device).name)


def get_npu_raw_stream(index: int) -> int:
    if target.is_emulated():
        return 0
    import torch_npu._C

    return torch_npu._C._npu_getCurrentRawStreamNoWait(index)


def _generate_launcher(
    kernel: Kernel, call: str, current_device: Callable[[], int] | None, **bindings: Any
) -> Launcher:
    """`call` is the line that launches `_programs` programs, using the names in `bindings`."""
    device_guard = torch.get_device_module(kernel.device).device

    def launch_in_context(launch: Launcher, *args: Any) -> None:
        with device_guard(kernel.device.index), torch._C._profiler._RecordFunctionFast(kernel.name):
            launch(*args)

    code = _LAUNCHER_TEMPLATE.format(
        name=kernel.name,
        parameters=", ".join(kernel.source.signature),
        grid=kernel.source.grid,
        call=call,
        or_on_another_device=f" or _current_device() != {kernel.device.index}" if current_device else "",
    )
    scope = {
        "math": math,
        "_profiler": profiler,
        "_current_device": current_device,
        "_launch_in_context": launch_in_context,
        **bindings,
    }
    exec(compile(code, f"<launcher of {kernel.name}>", "exec"), scope)
    return scope[kernel.name]


def _create_ascend_launcher(kernel: Kernel, binary: Any) -> Launcher:
    import torch_npu._C

    # Tensors are passed instead of addresses, because the vendor's profiler reads their shapes.
    return _generate_launcher(
        kernel,
        f"_native(_programs, 1, 1, _stream({kernel.device.index}), {binary.function}, _metadata, None, None, None, "
        f"{', '.join(kernel.source.signature)})",
        current_device=torch_npu._C._npu_getDevice,
        _native=binary.run.launch,
        _stream=torch_npu._C._npu_getCurrentRawStreamNoWait,
        _metadata=binary.packed_metadata,
    )


def _create_cuda_launcher(kernel: Kernel, binary: Any) -> Launcher:
    run, index = binary.run, kernel.device.index
    # Given a tensor instead of an address, Triton queries the driver on every launch.
    arguments = [f"{name}.data_ptr()" if kind[0] == "*" else name for name, kind in kernel.source.signature.items()]
    # Tensor descriptors created on the device need scratch. It is passed here, since users own Triton's allocator.
    scratch_bytes = run.global_scratch_size * run.num_ctas
    scratch = f"_scratch((_programs * {scratch_bytes},), (1,), _byte)" if scratch_bytes else "None"
    return _generate_launcher(
        kernel,
        f"_native(_programs, 1, 1, _stream({index}), {binary.function}, {run.launch_cooperative_grid}, "
        f"{run.launch_pdl}, {scratch}, None, _metadata, None, None, None, {', '.join(arguments)})",
        current_device=None,  # Inductor guards CUDA devices itself
        _native=run.launch,
        _stream=torch._C._cuda_getCurrentRawStream,
        _metadata=binary.packed_metadata,
        _scratch=torch._C._dynamo.guards._empty_strided_cuda,
        _byte=torch.uint8,
    )


def _create_emulator_launcher(kernel: Kernel) -> Launcher:
    npu, source = torch.get_device_module("npu"), kernel.source
    function = functools.cache(lambda: compiler.load_jit_function(kernel.name, source))
    chip = target.get_chip(kernel.device)

    def emulate(program_count: int, *args: Any) -> None:
        for parameter, value in zip(source.signature, args, strict=True):
            if parameter in source.multiples_of_16 and (value.data_ptr() if torch.is_tensor(value) else value) % 16:
                raise NpuInductorError(f"{kernel.name} requires {parameter} to be a multiple of 16")
        npu.emulator.launch(function(), (program_count,), args, kernel.name, source.signature, chip, source.options)

    return _generate_launcher(
        kernel, f"_emulate(_programs, {', '.join(source.signature)})", npu.current_device, _emulate=emulate
    )


def _raise_chip_override_error(name: str, chip_name: str, *_args: Any) -> None:
    raise NpuInductorError(f"{name} was planned for the chip override {chip_name}, so only the emulator can run it")
