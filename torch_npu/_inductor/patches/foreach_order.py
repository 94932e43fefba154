"""Patches that apply the members of an in-place foreach operator in order, where one depends on an earlier one."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.variables import BaseListVariable, ListVariable, TorchInGraphFunctionVariable
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .. import target
from .registry import register_patch, wrap_attribute


def _get_byte_range(tensor: Tensor) -> tuple[Any, Any]:
    last_offset = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.storage_offset() * tensor.itemsize, (tensor.storage_offset() + last_offset + 1) * tensor.itemsize


def _may_overlap(a: Tensor, b: Tensor) -> bool:
    """Return whether two views of one storage may share an element. It adds no guard."""
    (a_start, a_end), (b_start, b_end) = _get_byte_range(a), _get_byte_range(b)
    return not (statically_known_true(a_end <= b_start) or statically_known_true(b_end <= a_start))


def _has_dependent_members(destinations: Sequence[Tensor], *operands: Any) -> bool:
    """Return whether a member on one of our devices writes memory that a later member reads or writes."""
    written: dict[int, list[Tensor]] = defaultdict(list)  # by storage
    for index, destination in enumerate(destinations):
        # A list of the wrong length is left for the operator to reject.
        arguments = [x for y in operands for x in (y[index : index + 1] if isinstance(y, list | tuple) else [y])]
        for tensor in (destination, *arguments):
            if isinstance(tensor, Tensor) and tensor.layout == torch.strided:
                if any(_may_overlap(tensor, other) for other in written[tensor.untyped_storage()._cdata]):
                    return True
        if destination.layout == torch.strided and target.is_supported_device(destination.device):
            written[destination.untyped_storage()._cdata].append(destination)
    return False


def _iterate_member_arguments(mode: FunctionalTensorMode, operator: Any, args: Sequence[Any]) -> Iterator[list[Any]]:
    """Yield the arguments of `operator` for each member alone. `scalars` is a list or a tensor of one per member."""
    is_per_member = [
        isinstance(x, list | tuple) or y.name == "scalars" for x, y in zip(args, operator._schema.arguments)
    ]
    for index in range(len(args[0])):
        with mode:
            member_args = [x[index : index + 1] if is_sliced else x for x, is_sliced in zip(args, is_per_member)]
        yield member_args


def _is_foreach_update(operator: Any) -> bool:
    name = operator.overloadpacket.__name__
    return operator.namespace == "aten" and "_foreach_" in name and name.endswith("_")


@register_patch()
def patch_foreach_functionalization() -> None:
    """Functionalization computes every member of an in-place foreach operator from the values before the call."""

    @wrap_attribute(FunctionalTensorMode, "__torch_dispatch__")
    def dispatch(
        original_fn: Callable[..., Any], mode: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not (args and isinstance(args[0], list) and _is_foreach_update(func) and _has_dependent_members(*args)):
            return original_fn(mode, func, types, args, kwargs)
        for member_args in _iterate_member_arguments(mode, func, args):
            if original_fn(mode, func, types, tuple(member_args), kwargs) is NotImplemented:  # a tensor subclass
                return NotImplemented
        return None


@register_patch()
def patch_foreach_lerp() -> None:
    """Dynamo decomposes `_foreach_lerp_`, and subtracts the operands of all members before the first update."""
    handlers = TorchInGraphFunctionVariable._get_handlers()
    original_fn = handlers[torch._foreach_lerp_]

    def get_examples(variable: Any) -> Any:
        if isinstance(variable, BaseListVariable):
            return list(map(get_examples, variable.items))
        return variable.as_proxy().node.meta["example_value"] if variable.is_tensor() else None

    def trace_lerp(function: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
        examples = list(map(get_examples, args))
        if (
            len(args) == 3
            and args[2].is_python_constant()
            and isinstance(weight := args[2].as_python_constant(), float)
        ):
            # The decomposition in torch 2.11 starts from `self` even for a large weight, so infinities differ.
            if abs(weight) >= 0.5 and any(target.is_supported_device(tensor.device) for tensor in examples[0]):
                return None
        if (
            kwargs
            or [type(x) is list for x in examples] != [True, True, False]
            or not _has_dependent_members(*examples)
        ):
            return original_fn(function, tx, *args, **kwargs)
        for destination, end in zip(args[0].items, args[1].items, strict=True):
            function.call_function(tx, [ListVariable([destination]), ListVariable([end]), args[2]], {})
        return args[0]

    handlers[torch._foreach_lerp_] = trace_lerp
