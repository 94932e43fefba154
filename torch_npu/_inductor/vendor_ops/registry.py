"""The record of an operator's definition, and the functions that definitions share."""

import enum
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
# An `int` parameter receives a dtype as PyTorch's ScalarType number. Other codes are the vendor's own types.
DTYPE_CODES = {
    **dict(enumerate([torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.float32])),
    11: torch.bool,
    15: torch.bfloat16,
}


class UnsupportedArguments(NotImplementedError):
    """The arguments are outside a definition's documented cases, so only the vendor's kernel has their result."""


class Fusion(enum.Enum):
    NONE = enum.auto()  # the vendor's kernel always runs
    KERNEL = enum.auto()  # fuses with pointwise operators and reductions
    EPILOGUE = enum.auto()  # also fuses with the matmul that produces its input


def bind_arguments(operator: torch._ops.OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return every argument of a call by its name in the schema, with defaults."""
    parameters = operator._schema.arguments
    defaults = {parameter.name: parameter.default_value for parameter in parameters}
    return {**defaults, **{parameter.name: value for parameter, value in zip(parameters, args)}, **kwargs}


@dataclass(frozen=True)
class Definition:
    schema: str  # the vendor's, without the optional parameters that are rarely passed
    compute: Callable[..., Any]  # has only the parameters that it supports, and no defaults
    fusion: Fusion = Fusion.NONE
    # Takes the result's gradient, the results and the arguments. Returns gradients by the name of the argument.
    backward: Callable[..., dict[str, Tensor]] | None = None
    # Takes the arguments, and returns uninitialized results. None if `compute` never reads a value on the host.
    allocate: Callable[..., Any] | None = None

    @property
    def name(self) -> str:
        return self.schema.partition("(")[0]

    @functools.cached_property
    def _parameter_names(self) -> frozenset[str]:
        return frozenset(inspect.signature(self.compute).parameters)

    def select_arguments(self, operator: torch._ops.OpOverload, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Return the arguments of `compute` for a call of `operator`. Every other one must have its default."""
        arguments, selected = bind_arguments(operator, args, kwargs), {}
        for parameter in operator._schema.arguments:
            name, value = "input" if parameter.name == "self" else parameter.name, arguments[parameter.name]
            if name in self._parameter_names:
                selected[name] = value
            else:
                is_default = not isinstance(value, Tensor) and value == parameter.default_value
                require(is_default, f"{name}={parameter.default_value!r}")
        require(len(selected) == len(self._parameter_names), f"the parameters {sorted(self._parameter_names)}")
        return selected


DEFINITIONS: dict[str, Definition] = {}


def define[Function: Callable[..., Any]](schema: str, *args: Any, **kwargs: Any) -> Callable[[Function], Function]:
    """Return a decorator that registers a function as `Definition.compute`."""

    def register(compute: Function) -> Function:
        definition = Definition(schema, compute, *args, **kwargs)
        DEFINITIONS[definition.name] = definition
        return compute

    return register


def require(condition: Any, requirement: str) -> None:
    if not condition:
        raise UnsupportedArguments(f"requires {requirement}")


def require_floats(*tensors: Tensor) -> None:
    dtypes = [tensor.dtype for tensor in tensors]
    require(all(dtype in FLOAT_DTYPES for dtype in dtypes), f"float16, bfloat16 or float32 tensors, but got {dtypes}")


def require_broadcast(name: str, operand: Tensor, result: Tensor) -> None:
    sizes = zip(reversed(operand.shape), reversed(result.shape))
    broadcasts = operand.dim() <= result.dim() and all(size == 1 or size == other for size, other in sizes)
    require(broadcasts, f"{name} to broadcast to {tuple(result.shape)}, but its shape is {tuple(operand.shape)}")


def convert_like(result: Tensor, prototype: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Return `result` with the dtype and strides of `torch.empty_like(prototype, dtype=dtype)`."""
    result = result.to(dtype or prototype.dtype)
    if prototype.is_contiguous():
        return result.contiguous()
    order = torch.empty_like(prototype).dim_order()
    return result.permute(order).contiguous().permute([order.index(dim) for dim in range(len(order))])


def split_halves(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    require(x.dim() and x.shape[dim] % 2 == 0, f"an even size along dim={dim}, but the shape is {tuple(x.shape)}")
    half_size = x.shape[dim] // 2
    return x.narrow(dim, 0, half_size), x.narrow(dim, half_size, half_size)


def split_interleaved(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Return the elements at even and at odd indices along `dim`."""
    half_size, dim = split_halves(x, dim)[0].shape[dim], dim % x.dim()
    pairs = x.unflatten(dim, (half_size, 2))
    return pairs.select(dim + 1, 0), pairs.select(dim + 1, 1)


def differentiate(name: str, *parameter_names: str) -> Callable[..., dict[str, Tensor]]:
    """Return a `Definition.backward` that applies autograd to the first result of the definition `name`."""

    def backward(grad: Tensor, _results: Any, **arguments: Any) -> dict[str, Tensor]:
        leaves = {x: arguments[x].detach().requires_grad_() for x in parameter_names if arguments[x] is not None}
        with torch.enable_grad():
            result = DEFINITIONS[name].compute(**{**arguments, **leaves})
        first_result = result[0] if isinstance(result, tuple) else result
        return dict(zip(leaves, torch.autograd.grad(first_result, list(leaves.values()), grad)))

    return backward
