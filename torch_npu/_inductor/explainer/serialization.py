"""Copies a function and its arguments with every tensor replaced, wherever it is: in a module, a closure, a cache."""

import functools
import io
import marshal
import pickle
import types
from collections.abc import Callable
from typing import Any

import cloudpickle
import torch

_TENSOR_HOLDER_TYPES = (torch.nn.Module, types.FunctionType, types.MethodType, functools.partial)
_COPIED_TYPES = (*_TENSOR_HOLDER_TYPES, types.CellType, types.CodeType, tuple, list, dict, str, bytes, int, float)
_JIT_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")


def serialize(value: Any, is_external: Callable[[Any], bool]) -> tuple[bytes, list[Any]]:
    """Return a pickle of `value`, and the objects that it only references because `is_external` accepts them."""
    external_objects: dict[int, tuple[int, Any]] = {}

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, item: Any) -> int | None:
            return (
                external_objects.setdefault(id(item), (len(external_objects), item))[0] if is_external(item) else None
            )

        def reducer_override(self, item: Any) -> Any:
            if isinstance(item, types.CodeType):  # cloudpickle would drop `co_filename`
                return marshal.loads, (marshal.dumps(item),)
            if type(item).__name__ == "JITFunction":  # a user's Triton kernel, which holds a lock and compiled code
                options = {name: getattr(item, name) for name in _JIT_OPTIONS}
                return functools.partial(item.__class__, **options), (item.fn,)
            return super().reducer_override(item)

    file = io.BytesIO()
    Pickler(file).dump(value)
    return file.getvalue(), [item for _, item in external_objects.values()]


def deserialize(pickled: bytes, external_objects: list[Any]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: int) -> Any:
            return external_objects[index]

    return Unpickler(io.BytesIO(pickled)).load()


def is_shareable(item: Any) -> bool:
    """Return whether an in-process copy references `item`: a tensor, class, operator, kernel or unpicklable object."""
    if item is None or isinstance(item, _COPIED_TYPES):
        return False
    if torch.is_tensor(item) or callable(item):
        return True
    try:
        item.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    except (TypeError, RuntimeError, pickle.PicklingError):
        return True
    return False


def is_integer(tensor: torch.Tensor) -> bool:
    """Return whether `tensor` has an integer or a boolean dtype."""
    return not (tensor.is_floating_point() or tensor.is_complex())


def replace_tensors(
    items: list[Any], get_device: Callable[[torch.Tensor], Any], keeps_values: Callable[[torch.Tensor], bool]
) -> list[Any]:
    """Return `items` with each tensor replaced by a new one of the same layout. Aliasing is preserved.

    A tensor that `keeps_values` accepts is copied, or is replaced by zeros if it is on the meta device.
    """
    storages: dict[tuple[int, torch.dtype], torch.Tensor] = {}

    def replace(tensor: torch.Tensor) -> torch.Tensor:
        storage, device = tensor.untyped_storage(), get_device(tensor)
        key = storage._cdata, tensor.dtype
        if key not in storages:
            length = storage.nbytes() // tensor.element_size()
            storages[key] = torch.empty(length, dtype=tensor.dtype, device=device)
            if keeps_values(tensor) and tensor.is_meta:
                storages[key].zero_()
            elif keeps_values(tensor):
                storages[key].copy_(tensor.detach().as_strided((length,), (1,), 0))
        tensor_copy = storages[key].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()
        if isinstance(tensor, torch.nn.Parameter):
            tensor_copy = torch.nn.Parameter(tensor_copy, tensor.requires_grad)
        # `torch._dynamo.mark_dynamic` stores its state in these attributes.
        vars(tensor_copy).update({name: value for name, value in vars(tensor).items() if "dynamo" in name})
        return tensor_copy.requires_grad_(tensor.requires_grad)

    return [replace(item) if torch.is_tensor(item) else item for item in items]
