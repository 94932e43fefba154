"""The compilation target: the supported devices, their chip, and the emitter."""

import contextlib
import functools
import os
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch._inductor import config as inductor_config

from .. import config
from ..errors import InvalidSetting, VendorOnlyFeature
from . import chips
from .chips import Chip

BACKENDS = ("default", "dvm")
_VENDOR_BACKENDS = ("mlir", "ascendc", "triton_experimental")

# The chips of a family share their on-chip memories and their compiler rules, and differ in cores and L2.
_FAMILY_REPRESENTATIVES = {
    "Ascend910B": "Ascend910B3",
    "Ascend910_93": "Ascend910_9382",
    "Ascend910_95": "Ascend950PR_9579",
    "Ascend950": "Ascend950PR_9579",
}

_chip_override: Chip | None = None  # for the whole process, since a backward pass compiles on another thread


def is_supported_device(device: torch.device | str | None) -> bool:
    """Return whether this backend generates the code for tensors on `device`."""
    device_type = str(device).partition(":")[0]
    return device_type == "npu" or (device_type == "cuda" and config.compile_cuda)


def is_supported_node(node: torch.fx.Node) -> bool:
    """Return whether the result of `node` is a tensor on a supported device."""
    return is_supported_device(getattr(node.meta.get("val"), "device", None))


def is_emulated() -> bool:
    return hasattr(getattr(torch, "npu", None), "emulator")


def has_vendor_runtime() -> bool:
    return hasattr(torch, "npu") and not is_emulated()


def get_chip_override() -> Chip | None:
    return _chip_override


def get_chip(device: torch.device | str) -> Chip:
    if _chip_override is not None:
        return _chip_override
    device = torch.device(device)
    if device.type == "cuda":
        return _query_cuda_chip(torch.cuda.current_device() if device.index is None else device.index)
    npu = torch.get_device_module("npu")
    if is_emulated():
        return chips.get_ascend_chip(npu.emulator.chip_name)
    return _query_ascend_chip(npu.current_device() if device.index is None else device.index)


def get_family_chip(name: str) -> Chip:
    """Return the specification of the SoC `name`. A chip that is not in the table takes its family's values."""
    for prefix, representative in _FAMILY_REPRESENTATIVES.items():
        if name.startswith(prefix):
            return replace(chips.ASCEND_CHIPS.get(name, chips.ASCEND_CHIPS[representative]), name=name)
    families = ", ".join(f"{prefix}*" for prefix in _FAMILY_REPRESENTATIVES)
    raise VendorOnlyFeature(f"support for the chip {name!r} (it supports {families})")


@functools.cache
def _query_ascend_chip(index: int) -> Chip:
    properties = torch.get_device_module("npu").get_device_properties(index)
    chip = get_family_chip(properties.name)
    return replace(
        chip,
        cube_cores=properties.cube_core_num,
        vector_cores=properties.vector_core_num,
        l2_bytes=properties.L2_cache_size or chip.l2_bytes,
    )


@functools.cache
def _query_cuda_chip(index: int) -> Chip:
    properties = torch.cuda.get_device_properties(index)
    return replace(
        chips.H100,
        name=chips.H100.name if properties.major == 9 else properties.name,
        supports_tma=properties.major == 9,
        cube_cores=properties.multi_processor_count,
        vector_cores=properties.multi_processor_count,
        shared_memory_bytes=properties.shared_memory_per_block_optin,
        l2_bytes=properties.L2_cache_size,
    )


def get_requested_backend() -> str:
    """Return the backend name, not validated. The `npu_backend` option overrides the environment variable."""
    option = config.npu_backend or getattr(inductor_config, "npu_backend")  # noqa: B009
    return option or os.environ.get("TORCHINDUCTOR_NPU_BACKEND") or "default"


def get_backend() -> str:
    """Return the emitter of the graph being compiled: "default" or "dvm"."""
    name = get_requested_backend()
    if name in _VENDOR_BACKENDS:
        raise VendorOnlyFeature(f"the {name!r} backend")
    if name not in BACKENDS:
        raise InvalidSetting("backend (npu_backend or TORCHINDUCTOR_NPU_BACKEND)", name, BACKENDS)
    return name


@contextlib.contextmanager
def override_target_chip(chip: Chip) -> Iterator[None]:
    """Plan for `chip`, regardless of the device. Only the emulator can run the result."""
    global _chip_override
    previous, _chip_override = _chip_override, chip
    try:
        yield
    finally:
        _chip_override = previous


def enable_cuda_backend() -> contextlib.AbstractContextManager[None]:
    """Return a context in which this backend also compiles for CUDA tensors, backward passes included.

    Dynamo caches compiled code: call `torch._dynamo.reset()` before compiling a function with the other backend.
    """
    return config.patch(compile_cuda=True)
