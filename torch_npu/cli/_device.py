"""Selects a real device or the emulator, which must happen before torch is imported."""

import os
from importlib import metadata

from ..hook import is_emulation_requested


def has_vendor_runtime() -> bool:
    """Return whether torch-npu is installed and ASCEND_HOME_PATH is set."""
    return "ASCEND_HOME_PATH" in os.environ and any(metadata.distributions(name="torch-npu"))


def has_npu() -> bool:
    return has_vendor_runtime() and os.path.exists("/dev/davinci_manager")


def has_gpu() -> bool:
    """Return whether there is an NVIDIA device and torch is not a CPU-only build."""
    return os.path.exists("/dev/nvidiactl") and not metadata.version("torch").endswith("+cpu")


def enable_emulator() -> None:
    if not is_emulation_requested():
        os.environ["TORCH_NPU_EMULATE"] = "1"
