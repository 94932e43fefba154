"""Importing this module redirects a program that is written for CUDA to the emulated device."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo.trace_rules
import torch.utils._device

_DEVICE_KEYWORDS = ("device", "device_type", "device_id", "map_location", "backend")
_TENSOR_METHODS = ("to", "new_empty", "new_empty_strided", "new_full", "new_ones", "new_tensor", "new_zeros")
# In addition to PyTorch's own list of the functions that create a tensor on the default device.
_TORCH_FUNCTIONS = (
    *(f"{name}_like" for name in ("empty", "full", "ones", "zeros", "rand", "randint", "randn")),
    *("normal", "load", "set_default_device", "get_device_module"),
    *("is_autocast_enabled", "get_autocast_dtype"),
)


def _translate(value: Any) -> Any:
    """Return the npu counterpart of a CUDA device or of the NCCL backend, and any other value unchanged."""
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device("npu", value.index)
    if isinstance(value, str) and value.partition(":")[0] in ("cuda", "nccl"):
        return value.replace("cuda", "npu").replace("nccl", "hccl")
    return value


def _translate_arguments(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call_on_npu(*args: Any, **kwargs: Any) -> Any:
        kwargs = {name: _translate(value) if name in _DEVICE_KEYWORDS else value for name, value in kwargs.items()}
        return function(*[_translate(value) for value in args], **kwargs)

    return call_on_npu


def _wrap_functions(owner: Any, *names: str) -> None:
    for name in names:
        setattr(owner, name, _translate_arguments(getattr(owner, name)))


def _alias_cuda_module() -> None:
    npu = torch.get_device_module("npu")
    for name, value in vars(npu).items():
        if getattr(value, "__module__", None) == npu.__name__ and not name.startswith("_"):
            takes_device = callable(value) and not isinstance(value, type) and value is not npu.is_available
            setattr(torch.cuda, name, _translate_arguments(value) if takes_device else value)
    torch.cuda.default_generators = npu.default_generators
    vars(sys.modules["torch.cuda.amp"]).update(vars(npu.amp))
    _wrap_functions(npu.device, "__init__")


def _install() -> None:
    # Dynamo's tables must hold the original functions, and PyTorch builds them on first use.
    torch._dynamo.trace_rules.get_torch_obj_rule_map()
    factories = {function.__name__: function for function in torch.utils._device._device_constructors()}
    _wrap_functions(torch, *(name for name, function in factories.items() if getattr(torch, name, None) is function))
    _wrap_functions(torch, *_TORCH_FUNCTIONS)
    _wrap_functions(torch.Tensor, *_TENSOR_METHODS)
    _wrap_functions(torch.nn.Module, "to", "to_empty")
    _wrap_functions(torch.amp, "custom_fwd", "custom_bwd")
    _wrap_functions(type(torch.Generator), "__call__")
    for owner in (torch.amp.autocast, torch.amp.GradScaler, torch.utils._device.DeviceContext):
        _wrap_functions(owner, "__init__")
    if torch.distributed.is_available():
        _wrap_functions(torch.distributed, "init_process_group", "new_group")
    torch.Tensor.cuda, torch.Tensor.is_cuda = torch.Tensor.npu, torch.Tensor.is_npu
    torch.nn.Module.cuda = torch.nn.Module.npu
    _alias_cuda_module()


_install()
