"""Conversions that generated code calls, so that npu tensors have the layout that the compiler assumed.

The vendor's library may keep a tensor in a private format (FRACTAL_NZ, NC1HWC0) that its strides do not describe,
and its operators often return other strides than PyTorch's meta functions predict.
"""

from collections.abc import Callable
from typing import Any, TypeGuard

import torch
from torch._subclasses import FakeTensor

from .. import target
from ..errors import NpuInductorError

ND = 2
_BASE_FORMATS = frozenset({0, 1, ND, 30})  # NCHW, NHWC, ND, NCDHW: the strides describe the memory layout


def _get_recorded_format(tensor: torch.Tensor) -> int:
    return getattr(tensor.untyped_storage(), "npu_format", ND)


_get_format: Callable[[torch.Tensor], int] = (
    torch.ops.npu.get_npu_format.default._op if target.has_vendor_runtime() else _get_recorded_format
)

type Shape = tuple[int, ...]
type Copies = list[tuple[torch.Tensor, torch.Tensor]]


def record_format(fake: torch.Tensor, acl_format: int) -> None:
    """Give a fake tensor and its views a format. The emulator records one in the same way."""
    fake.untyped_storage().npu_format = acl_format


def has_format(value: object) -> TypeGuard[torch.Tensor]:
    """Return whether `value` is a real or fake npu tensor that has its own storage."""
    if not isinstance(value, torch.Tensor) or type(value) not in (torch.Tensor, torch.nn.Parameter, FakeTensor):
        return False
    is_wrapper = torch._C._functorch.is_functorch_wrapped_tensor(value) or torch._is_functional_tensor(value)
    return value.device.type == "npu" and value.layout == torch.strided and not is_wrapper


def get_format(tensor: torch.Tensor) -> int:
    """Return the format of a real or fake tensor, also during tracing."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        return _get_recorded_format(tensor) if isinstance(tensor, FakeTensor) else _get_format(tensor)


def is_private(value: object) -> bool:
    return has_format(value) and get_format(value) not in _BASE_FORMATS


def create_format_check(tensor: torch.Tensor) -> Callable[[Any], bool]:
    """Return a guard that an npu tensor has the format of `tensor`. All base formats are equivalent."""
    accepted = {get_format(tensor)} if is_private(tensor) else _BASE_FORMATS
    return lambda value: _get_format(value) in accepted


def to_base_format(tensor: torch.Tensor) -> torch.Tensor:
    """Return `tensor` itself or, if its format is private, a copy with the same strides."""
    if _get_format(tensor) in _BASE_FORMATS:
        return tensor
    return restride(torch.ops.npu.npu_format_cast(tensor, ND), tensor.shape, tensor.stride())


def to_base_format_for_update(tensor: torch.Tensor, copies: Copies) -> torch.Tensor:
    """Like `to_base_format`, for a tensor that the graph mutates. Pass `copies` to `write_back` afterwards."""
    converted = to_base_format(tensor)
    if converted is not tensor:
        copies.append((tensor, converted))
    return converted


def write_back(copies: Copies) -> None:
    for original, updated in copies:
        original.copy_(updated)


def restride(result: Any, size: Shape, stride: Shape) -> Any:
    """Return an extern call's `result` with the predicted `stride`, which views of it require. It keeps its format.

    A result whose shape is not `size` is opaque vendor data, such as a packed mask, and is returned unchanged.
    """
    if result is None or result.stride() == stride or result.shape != size or _has_equivalent_strides(result, stride):
        return result
    return torch.empty_strided(size, stride, dtype=result.dtype, device=result.device).copy_(result)


def convert_extern_output(
    result: torch.Tensor, size: Shape, stride: Shape, dtype: torch.dtype, operator: str
) -> torch.Tensor:
    """Return an extern call's `result` in a base format with `stride` and `dtype`, for use by a generated kernel."""
    if result.shape != size:
        raise NpuInductorError(
            f"{operator} returned shape {tuple(result.shape)}, but its meta function predicts {size}. "
            "Correct the meta function, or keep the operator out of the graph with torch.compiler.disable."
        )
    if not result.is_npu or result.dtype is not dtype:
        result = result.to("npu", dtype)
    result = to_base_format(result)
    return result if result.stride() == stride else restride(result, size, stride)


def _has_equivalent_strides(tensor: torch.Tensor, stride: Shape) -> bool:
    return tensor.numel() == 0 or all(n == 1 or a == b for n, a, b in zip(tensor.shape, tensor.stride(), stride))


def native_dropout(input: torch.Tensor, p: float, train: bool | None) -> tuple[torch.Tensor, torch.Tensor]:
    """Call the library's dropout, and convert the vendor's bit-packed mask to the bool mask that PyTorch specifies."""
    output, mask = torch.native_dropout(input, p, train)
    if mask.dtype is not torch.bool:
        scale = 1 / (1 - p) if p < 1 else 0.0
        mask = torch.ops.aten.native_dropout_backward(torch.ones_like(output), mask, scale) != 0
    return output, mask


def create_allocator(index: int) -> Callable[[Shape, Shape, torch.dtype], torch.Tensor]:
    """Return the fastest `empty_strided(size, stride, dtype)` for npu `index`."""
    device = torch.device("npu", index)

    def allocate_on_device(size: Shape, stride: Shape, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(size, stride, dtype=dtype, device=device)

    if not target.has_vendor_runtime():
        return allocate_on_device
    import torch_npu._C

    get_current_device = torch_npu._C._npu_getDevice
    allocate_on_current = getattr(torch_npu._C, "_empty_strided_npu", allocate_on_device)  # not in every release

    def empty_strided(size: Shape, stride: Shape, dtype: torch.dtype) -> torch.Tensor:
        return (allocate_on_current if get_current_device() == index else allocate_on_device)(size, stride, dtype)

    return empty_strided
