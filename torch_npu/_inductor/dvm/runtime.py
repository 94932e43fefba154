"""Creates the launcher of a generated DVM kernel, for the vendor's library or for the reference executor."""

import functools
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch._inductor.codecache import write_atomic

from .. import target
from ..errors import NpuInductorError
from ..runtime import cache, compiler
from ..target.chips import AscendChip, Chip
from .executor import execute
from .listing import STORES, Builder, KernelKind, Listing
from .verifier import verify

type Launcher = Callable[..., None]


def is_950(chip: Chip) -> bool:
    return isinstance(chip, AscendChip) and chip.generation == "950"


def dvm_kernel(device: torch.device, kind: KernelKind, dynamic: bool, is_950: bool) -> Callable[[Builder], Launcher]:
    """Return the decorator of a builder in a generated module, which verifies it and replaces it with a launcher."""

    def decorate(build: Builder) -> Launcher:
        listing = verify(build, kind, dynamic, is_950)
        if compiler.runs_on_hardware(device):
            return _create_library_launcher(build_library_kernel(build, listing, device), device)
        if target.is_emulated():
            return _create_emulator_launcher(build.__name__, listing, is_950)
        return functools.partial(_raise_wrong_chip, build.__name__)

    return decorate


class _TypedStoreKernel:
    """Forwards a builder's calls to the library's kernel, and passes each store its dtype from `listing`.

    In torch-npu 2.11 a comparison has the dtype of its operands, so an untyped store would overrun a bool output.
    """

    def __init__(self, kernel: Any, listing: Listing, library_dtypes: Any) -> None:
        self._kernel = kernel
        names = (str(store.dtype).removeprefix("torch.") for store in listing.find_all(*STORES))
        self._store_dtypes = (getattr(library_dtypes, name) for name in names)

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._kernel, name)
        return (lambda *args: method(*args, next(self._store_dtypes))) if name in STORES else method


def build_library_kernel(build: Builder, listing: Listing, device: torch.device) -> Any:
    from torch_npu._C import dvm

    types = dvm.TorchKernel
    flags = types.F_DYN * listing.dynamic | types.F_SPEC * (listing.kind == "spec")
    with torch.get_device_module(device).device(device):
        torch.empty(1, device=device)  # the device must be initialized before DVM
        kernel_class = dvm.DynKernel if listing.dynamic else dvm.TorchKernel
        kernel = kernel_class(types.K_MIX if listing.kind == "mix" else types.K_VEC, flags)
        build(_TypedStoreKernel(kernel, listing, dvm.DataType), dvm.DataType)
        kernel.set_kernel_info(build.__name__, build.__name__)
        kernel.setup()
    return kernel


def _create_library_launcher(kernel: Any, device: torch.device) -> Launcher:
    import torch_npu._C

    run, index, current_device = kernel.run, device.index, torch_npu._C._npu_getDevice

    def launch(*arguments: Any) -> None:
        if current_device() == index:
            run(*arguments)
        else:
            with torch.get_device_module(device).device(index):
                run(*arguments)

    return launch


def _create_emulator_launcher(name: str, listing: Listing, is_950: bool) -> Launcher:
    emulator = torch.get_device_module("npu").emulator

    def launch(*arguments: Any) -> None:
        if directory := os.environ.get("TORCH_NPU_DVM_DUMP"):
            _dump_launch(Path(directory), listing, is_950, arguments)
        emulator.launch_on_host(name, functools.partial(execute, listing), arguments)

    return launch


def _dump_launch(directory: Path, listing: Listing, is_950: bool, arguments: tuple[Any, ...]) -> None:
    """Save the kernel and its arguments' layouts, so that the launch can be replayed on the vendor's library."""
    layouts = [
        {"shape": x.shape, "strides": x.stride(), "dtype": str(x.dtype).removeprefix("torch.")}
        if isinstance(x, torch.Tensor)
        else x
        for x in arguments
    ]
    options = {"kind": listing.kind, "dynamic": listing.dynamic, "is_950": is_950}
    text = json.dumps({"source": listing.print_builder("build"), "options": options, "arguments": layouts})
    write_atomic(str(directory / f"{cache.compute_digest(text)[:16]}.json"), text, make_dirs=True)


def _raise_wrong_chip(name: str, *_arguments: Any) -> None:
    raise NpuInductorError(f"{name} was compiled for an overridden target chip, so only the emulator can run it")
