"""Registers the emulator as PyTorch's PrivateUse1 backend."""

import sys
from importlib import import_module
from typing import Any

import torch

from ..hook import after_import
from . import state  # noqa: F401  (rejects an unknown chip before anything is registered)

# This must come first, because the modules below create npu devices at import time.
torch.utils.rename_privateuse1_backend("npu")

from . import autocast, npu, operators, patches, rng_operators, vendor_operators  # noqa: E402

_guard = patches.DeviceGuard()  # C++ keeps only a raw pointer to it


def install() -> dict[str, Any]:
    """Register the device, and return the attributes of `torch_npu`."""
    torch.utils.backend_registration._setup_privateuseone_for_python_backend("npu", npu, device_guard=_guard)
    operators.register_kernels()
    autocast.register_kernels()
    patches.apply_patches()
    rng_operators.register_kernels()
    vendor_attributes = vendor_operators.register_operators()  # the backend inspects them when it loads
    if torch.distributed.is_available():
        import_module(".distributed", __package__).register_backend()
    for package in ("torch", "torch_npu"):
        sys.modules[f"{package}.npu"] = npu
        sys.modules[f"{package}.npu.amp"] = npu.amp  # type: ignore[assignment]
    # These modules take seconds to import, and many scripts do not use them.
    after_import("torch._dynamo.device_interface", lambda: import_module(".dynamo", __package__))
    after_import("torch._inductor.compile_fx", lambda: import_module("torch_npu._inductor"))
    after_import("triton", lambda: import_module(".triton_patches", __package__))
    return {"npu": npu, **vendor_attributes}
