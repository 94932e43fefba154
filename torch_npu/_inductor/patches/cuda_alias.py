"""The patch for programs that import `torch_npu.contrib.transfer_to_npu`."""

import sys
from typing import Any

import torch
from torch._dynamo.variables.torch import constant_fold_functions
from torch.utils import _triton

from .registry import register_patch

# The modules that probe for an NVIDIA GPU while a graph compiles.
_CUDA_PROBING_MODULES = ("torch._inductor.", "torch._dynamo.device_interface", "torch.utils._triton", "triton.")


def _is_called_from(*module_prefixes: str) -> bool:
    """Return whether the name of the module that called this function's caller has one of `module_prefixes`."""
    return sys._getframe(2).f_globals.get("__name__", "").startswith(module_prefixes)


@register_patch()
def patch_cuda_alias() -> None:
    """`torch_npu.contrib.transfer_to_npu` makes `torch.cuda` an alias of `torch.npu`, so CUDA appears to be available.

    Dynamo and Inductor then compare a compute capability of None, and Triton finds two active drivers. It also makes
    `has_triton` false, so Dynamo does not recognize users' kernels. Both functions have dozens of call sites, so the
    replacements dispatch on their caller's module. User code still gets the vendor's results.
    """
    if not hasattr(torch, "npu"):
        return
    is_npu_available, vendor_has_triton = torch.get_device_module("npu").is_available, _triton.has_triton
    if torch.cuda.is_available is not is_npu_available:
        return

    @torch.compiler.assume_constant_result
    def is_available() -> bool:
        return not _is_called_from(*_CUDA_PROBING_MODULES) and is_npu_available()

    def has_triton(**kwargs: Any) -> bool:
        return _triton.has_triton_package() if _is_called_from("torch._") else vendor_has_triton(**kwargs)

    # Dynamo treats it as a torch function if its table of those is built later, and as a user function otherwise.
    constant_fold_functions[is_available] = None
    torch.cuda.is_available, _triton.has_triton = is_available, has_triton
