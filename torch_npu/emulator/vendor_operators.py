"""The vendor's operators: `torch.ops.npu`, with the values of the definitions in `_inductor/vendor_ops`."""

import enum
import functools
import importlib.util
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload

from ..hook import ROOT
from .operators import run_kernel_on_host
from .state import skip_dynamo

_library = torch.library.Library("npu", "DEF")


class Format(enum.IntEnum):
    """A tensor records its format, so that the compiler makes the device's choices. Its memory is always plain."""

    NCHW = 0
    NHWC = 1
    ND = 2
    NC1HWC0 = 3
    FRACTAL_Z = 4
    FRACTAL_NZ = 29
    NCDHW = 30


def _import_definitions() -> Any:
    """Importing the package under its own name would import the whole compiler."""
    path = os.path.join(ROOT, "_inductor", "vendor_ops", "__init__.py")
    spec = importlib.util.spec_from_file_location("_torch_npu_vendor_ops", path)
    assert spec is not None and spec.loader is not None
    sys.modules[spec.name] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    return package


_vendor_ops = _import_definitions()


@skip_dynamo
def _call_definition(definition: Any, op: OpOverload, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return function(**definition.select_arguments(op, *args, **kwargs))
    except _vendor_ops.UnsupportedArguments as error:
        raise NotImplementedError(f"on the emulator, torch_npu.{definition.name} {error}") from None


def _register_autograd(definition: Any, op: OpOverload) -> None:
    def save_arguments(ctx: Any, inputs: tuple[Any, ...], output: Any, keyword_only_inputs: Any = None) -> None:
        arguments = _call_definition(definition, op, dict, *inputs, **(keyword_only_inputs or {}))
        results = [x for x in (output if isinstance(output, tuple) else [output]) if isinstance(x, torch.Tensor)]
        ctx.tensor_names = [name for name, value in arguments.items() if isinstance(value, torch.Tensor)]
        ctx.save_for_backward(*map(arguments.pop, ctx.tensor_names), *results)
        ctx.mark_non_differentiable(*results[1:])
        ctx.options = arguments

    def compute_gradients(ctx: Any, grad: torch.Tensor, *_other_grads: Any) -> tuple[Any, ...]:
        saved = ctx.saved_tensors
        results, tensors = saved[len(ctx.tensor_names) :], dict(zip(ctx.tensor_names, saved))
        gradients = definition.backward(grad, results, **tensors, **ctx.options)
        return tuple(gradients.get(parameter.name) for parameter in op._schema.arguments[: len(ctx.needs_input_grad)])

    torch.library.register_autograd(op, compute_gradients, setup_context=save_arguments, lib=_library)


def _register_definition(definition: Any) -> None:
    _library.define(definition.schema)
    op = getattr(torch.ops.npu, definition.name).default
    kernel = functools.partial(_call_definition, definition, op, definition.compute)
    _library.impl(op, functools.partial(run_kernel_on_host, op, kernel), "PrivateUse1")
    allocate = functools.partial(_call_definition, definition, op, definition.allocate or definition.compute)
    torch.library.register_fake(op, allocate, lib=_library)
    if definition.backward:
        _register_autograd(definition, op)


@skip_dynamo
def get_npu_format(tensor: torch.Tensor) -> Format:
    return Format(getattr(tensor.untyped_storage(), "npu_format", Format.ND))


@skip_dynamo
def _cast_format(tensor: torch.Tensor, acl_format: int) -> torch.Tensor:
    if get_npu_format(tensor) == Format(acl_format):
        return tensor
    result = tensor.clone(memory_format=torch.contiguous_format)
    result.untyped_storage().npu_format = acl_format
    return result


def _register_format_cast() -> None:
    _library.define("npu_format_cast(Tensor input, int acl_format) -> Tensor")
    op = torch.ops.npu.npu_format_cast.default
    _library.impl(op, _cast_format, "PrivateUse1")
    torch.library.register_fake(op, lambda tensor, acl_format: tensor.new_empty(tensor.shape), lib=_library)
    torch.library.register_autograd(op, lambda ctx, grad: (grad, None), lib=_library)


def register_operators() -> dict[str, Any]:
    """Define the operators, and return the attributes that `torch_npu` has for them."""
    for definition in _vendor_ops.DEFINITIONS.values():
        _register_definition(definition)
    _register_format_cast()
    operators = {name: getattr(torch.ops.npu, name) for name in (*_vendor_ops.DEFINITIONS, "npu_format_cast")}
    return {**operators, "Format": Format, "get_npu_format": get_npu_format}
