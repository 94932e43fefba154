"""Selects, per operator, a generated kernel or a fallback. Operators on other devices are unaffected."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor import lowering as inductor_lowering
from torch._inductor.codegen.common import pointwise_overrides_data
from torch._inductor.virtualized import V
from torch._ops import OpOverload as Operator
from torch.utils import _pytree as pytree

from . import config, target
from .codegen.ir import decompositions, ops
from .errors import InvalidSetting
from .kernel import (
    aliasing,
    arithmetic,
    concat,
    flex,
    foreach,
    gather_scatter,
    mm,
    pooling,
    sampling,  # noqa: F401  # it registers its lowerings
    scan,
    sorting,
)
from .reasons import Reason, ReasonCode
from .target.chips import Chip

aten, prims = torch.ops.aten, torch.ops.prims
type Lowering = Callable[..., Any]

_REASON_KEY = "npu_eager_reason"
_INTEGER_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_SUPPORTED_DTYPES = {torch.bool, *_INTEGER_DTYPES, *ops.HALF_TYPES, torch.float32}
_SPECIAL_FUNCTIONS = {
    data.name
    for name, data in pointwise_overrides_data.items()
    if name not in ops.SIGNATURES and name not in decompositions.DECOMPOSITIONS
}
_UNSUPPORTED_OPERATORS = {*_SPECIAL_FUNCTIONS, "frexp", "ldexp"}
# These read and write no elements, so they need no fallback.
_METADATA_OPERATORS = {
    *("reshape", "_unsafe_view", "empty", "empty_strided", "empty_permuted"),
    *("sym_size", "sym_numel", "sym_stride"),
}
_ATOMIC_DTYPES = (torch.float32, torch.float64, torch.int32)
MAX_CAT_COPIES = 8
_MATMULS = {"mm", "bmm", "addmm", "baddbmm", "_int_mm", "_scaled_mm"}


def _get_operator_name(operator: Operator) -> str:
    return operator.overloadpacket.__name__.removesuffix("_")


def _get_device_tensors(node: torch.fx.Node) -> Iterator[torch.Tensor]:
    """Yield the example values of the node's results and arguments that are on our devices."""
    for source in (node, *node.all_input_nodes):
        for value in pytree.tree_leaves(source.meta.get("val")):
            if isinstance(value, torch.Tensor) and target.is_supported_device(value.device):
                yield value


@functools.cache
def _parse_fallback_list(fallback_list: str) -> frozenset[str]:
    names = frozenset(filter(None, map(str.strip, fallback_list.split(","))))
    for name in names - {"allfallback"}:
        operator: Any = torch.ops
        for attribute in name.split("."):
            operator = getattr(operator, attribute, None)
        if not isinstance(operator, Operator | torch._ops.OpOverloadPacket):
            valid = ["allfallback", "and operators such as aten.div or aten.add.Tensor"]
            raise InvalidSetting("operator in NPU_INDUCTOR_FALLBACK_LIST", name, valid)
    return names


def _is_in_fallback_list(operator: Operator, node: torch.fx.Node) -> bool:
    """Return whether `config.fallback_list` names `operator`, or the operator that `node` was decomposed from."""
    operators = [op for op in (operator, node.meta.get("original_aten")) if isinstance(op, Operator)]
    names = {"allfallback", *(str(variant) for op in operators for variant in (op, op.overloadpacket))}
    return not names.isdisjoint(_parse_fallback_list(config.fallback_list))


def _get_unsupported_reason(operator: Operator, node: torch.fx.Node, chip: Chip) -> Reason | None:
    name = _get_operator_name(operator)
    if name in _METADATA_OPERATORS or (operator.is_view and operator is not aten.view.dtype):
        return None
    if _is_in_fallback_list(operator, node) and not operator.is_view:
        return Reason(ReasonCode.FALLBACK_LIST, f"it is in NPU_INDUCTOR_FALLBACK_LIST={config.fallback_list}")
    for dtype in {tensor.dtype for tensor in _get_device_tensors(node)} - _SUPPORTED_DTYPES:
        if dtype != torch.float64 or not chip.supports_float64:
            return Reason(ReasonCode.UNSUPPORTED_DTYPE, f"{chip.name} kernels do not support {dtype}")
    if name in _UNSUPPORTED_OPERATORS or name in chip.unsupported_functions:
        return Reason(ReasonCode.UNSUPPORTED_OPERATOR, f"{name} has no generated implementation for {chip.name}")
    return None


def is_generated(node: torch.fx.Node) -> bool:
    """Return whether `node` is an operator that we generate code for, unless its arguments prevent it."""
    operator, tensor = node.target, next(_get_device_tensors(node), None)
    if tensor is None or not isinstance(operator, Operator):
        return False
    has_lowering = operator in inductor_lowering.lowerings and operator not in inductor_lowering.fallbacks
    has_lowering |= operator in foreach.LOWERINGS
    return has_lowering and not _get_unsupported_reason(operator, node, target.get_chip(tensor.device))


def _get_unsupported_arguments_reason(name: str, chip: Chip, args: tuple[Any, ...], kwargs: Any) -> Reason | None:
    if name in _MATMULS:
        return Reason(ReasonCode.UNSUPPORTED_DTYPE, f"{name} has no template for these {args[1].get_dtype()} operands")
    if name == "cat" and (copy_count := sum(map(concat.needs_copy, args[0]))) > MAX_CAT_COPIES:
        if copy_count == len(args[0]) or not config.horizontal_fusion:  # no producer writes into the result
            return Reason(ReasonCode.FASTER_IN_LIBRARY, f"copy_count={copy_count} exceeds {MAX_CAT_COPIES}")
    if name in ("avg_pool2d_backward", "avg_pool3d_backward") and args[5]:
        return Reason(ReasonCode.UNSUPPORTED_ARGUMENTS, "Inductor's lowering has a wrong divisor for ceil_mode=True")
    uses_atomics = name in gather_scatter.SCATTERS and gather_scatter.uses_atomics(name, args, kwargs)
    if uses_atomics and (dtype := args[0].get_dtype()) not in _ATOMIC_DTYPES:
        return Reason(ReasonCode.UNSUPPORTED_DTYPE, f"atomic additions of {dtype} are inexact or unsupported")
    if not chip.supports_element_gather and gather_scatter.accesses_single_elements(name, args, chip):
        return Reason(ReasonCode.ELEMENT_GATHER, f"it indexes single elements, which is a scalar loop on {chip.name}")
    return None


def _lower_to_fallback(operator: Operator, reason: Reason, *args: Any, **kwargs: Any) -> Any:
    V.graph.current_node.meta[_REASON_KEY] = reason
    call = inductor_lowering.fallback_handler(operator, add_to_fallback_set=False)
    if not torch._library.utils.mutates_and_returns_first_arg(operator) or torch.Tag.inplace_view in operator.tags:
        # None would make Inductor lower the operator again. The graph reads a foreach update's results from its list.
        return args[0] if (result := call(*args, **kwargs)) is None else result
    # Inductor would keep inlining the old value, and would treat the result as a separate buffer.
    tensor, *other_args = args
    tensor.realize()
    updated = tensor if ir.is_storage_and_layout(tensor) else inductor_lowering.clone(tensor)
    updated.realize()
    V.graph.mark_buffer_mutated(updated.get_name())
    call(updated, *other_args, **kwargs)
    return tensor if updated is tensor else inductor_lowering.mutate_to(tensor, updated)


def _wrap_lowering(operator: Operator, npu_lowering: Lowering | None) -> Lowering:
    def lower(*args: Any, **kwargs: Any) -> Any:
        """Return None to select Inductor's own lowering."""
        node = V.graph.current_node
        if (tensor := next(_get_device_tensors(node), None)) is None:
            return None
        chip, name = target.get_chip(tensor.device), _get_operator_name(operator)
        scatters_in_place = name in gather_scatter.SCATTERS and operator._schema.is_mutable
        if scatters_in_place:
            args = (args[0], *aliasing.realize_aliasing_operands(args[0], args[1:]))
        if not (reason := _get_unsupported_reason(operator, node, chip)):
            result = npu_lowering(*args, **kwargs) if npu_lowering else None
            if result is not None and not isinstance(result, Reason):
                return result
            reason = result or _get_unsupported_arguments_reason(name, chip, args, kwargs)
        if reason:
            return _lower_to_fallback(operator, reason, *args, **kwargs)
        return inductor_lowering.lowerings[operator](*args, **kwargs) if scatters_in_place else None

    return lower


def _lower_convolution_backward(*args: Any, **kwargs: Any) -> Any:
    """Inductor's own lowering specializes on the image size, so each new size would recompile."""
    args, kwargs = inductor_lowering.constrain_to_fx_strides(V.graph.current_node, *args, **kwargs)
    call = inductor_lowering.fallback_handler(aten.convolution_backward.default, add_to_fallback_set=False)
    return call(*args, **kwargs)


def get_fallback_reason(operation: ir.Operation | None) -> Reason | None:
    """Return the reason that `operation` is a fallback, or None if it is not an operator call."""
    if not isinstance(operation, ir.ExternKernel) or operation.op_overload is None:
        return None
    if isinstance(operation, ir.MultiOutput) or getattr(operation.op_overload, "is_view", False):
        return None
    recorded = (origin.meta[_REASON_KEY] for origin in operation.get_origins() if _REASON_KEY in origin.meta)
    reason = operation.fx_node.meta.get(_REASON_KEY) if operation.fx_node is not None else next(recorded, None)
    return reason or Reason(ReasonCode.INDUCTOR_FALLBACK, "Inductor has no lowering for this operator")


def register_lowerings() -> None:
    inductor_lowering.user_lowerings.update(flex.LOWERINGS)
    npu_lowerings: dict[Any, Lowering] = {aten.convolution_backward.default: _lower_convolution_backward}
    for module in (aliasing, concat, foreach, gather_scatter, mm, scan, arithmetic, pooling, sorting):
        npu_lowerings |= module.LOWERINGS
    for operator in (*inductor_lowering.lowerings, *foreach.LOWERINGS):
        is_wrapped = isinstance(operator, Operator) and operator.namespace in ("aten", "prims")
        if is_wrapped and operator not in inductor_lowering.user_lowerings:
            inductor_lowering.user_lowerings[operator] = _wrap_lowering(operator, npu_lowerings.get(operator))
