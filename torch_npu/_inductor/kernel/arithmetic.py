"""Lowerings of the arithmetic operators for which Inductor's result differs from eager's."""

import functools
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V, ops
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, is_integer_dtype
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from ..fx_passes.nodes import get_example, get_uniform_value

aten, prims = torch.ops.aten, torch.ops.prims
_ROUNDINGS = (aten.floor.default, aten.ceil.default, aten.trunc.default, aten.round.default)


def _lower_float_binary(compute: Callable[..., Any], *operands: Any) -> ir.TensorBox:
    promoted, _ = lowering.transform_args(list(operands), {}, True, ELEMENTWISE_TYPE_PROMOTION_KIND.INT_TO_FLOAT, False)
    return lowering.make_pointwise(compute)(*promoted)


def _floor_divide(dtype: torch.dtype, dividend: Any, divisor: Any) -> Any:
    """Return the floor of the exact quotient: `2.0 / 0.2` rounds up to 10, but `2.0 // 0.2` is 9."""
    zero = ops.constant(0, dtype)
    remainder, quotient = ops.fmod(dividend, divisor), ops.truediv(dividend, divisor)
    truncated = ops.round(ops.truediv(ops.sub(dividend, remainder), divisor))
    is_negative = ops.and_(ops.ne(remainder, zero), ops.ne(ops.lt(remainder, zero), ops.lt(divisor, zero)))
    floored = ops.copysign(ops.where(is_negative, ops.sub(truncated, ops.constant(1, dtype)), truncated), quotient)
    return ops.where(ops.eq(divisor, zero), quotient, floored)


def _lower_rounded_division(dividend: Any, divisor: Any, rounding_mode: str | None = None) -> ir.TensorBox | None:
    dtype = get_example(V.graph.current_node).dtype
    if rounding_mode is None:
        return _lower_division(dividend, divisor)
    if not dtype.is_floating_point:
        return None
    compute = functools.partial(_floor_divide, dtype) if rounding_mode == "floor" else lambda a, b: ops.truncdiv(a, b)
    return _lower_float_binary(compute, dividend, divisor)


def _is_rounded_to_integer(node: torch.fx.Node) -> bool:
    """Return whether a chain of pointwise operators rounds the result of `node`."""
    pending, visited = [node], {node}
    while pending:
        for user in pending.pop().users:
            is_cast = user.target is prims.convert_element_type.default
            if user.target in _ROUNDINGS or (is_cast and is_integer_dtype(user.args[1])):
                return True
            if (is_cast or torch.Tag.pointwise in getattr(user.target, "tags", ())) and user not in visited:
                visited.add(user)
                pending.append(user)
    return False


def _lower_division(dividend: Any, divisor: Any) -> ir.TensorBox | None:
    """Inductor multiplies by the reciprocal of a constant, as eager does on CUDA, and `floor(49 / 49)` becomes 0."""
    node = V.graph.current_node
    if get_example(node).device.type != "npu":
        return None
    constant = get_uniform_value(node.args[1])
    reciprocal_overflows = bool(constant) and abs(constant) < torch.finfo(torch.float32).tiny
    if reciprocal_overflows or _is_rounded_to_integer(node):
        return _lower_float_binary(lambda a, b: ops.truediv(a, b), dividend, divisor)
    return None


def _lower_power(base: Any, exponent: Any) -> ir.TensorBox | None:
    """Eager computes `x ** -0.5` as `rsqrt`, which differs from `pow` at `-0.0` and `-inf`."""
    return lowering.lowerings[aten.rsqrt.default](base) if isinstance(exponent, float) and exponent == -0.5 else None


def _lower_any(operator: Any, x: ir.TensorBox, *args: Any, **kwargs: Any) -> ir.TensorBox | None:
    """The result is uint8 for a uint8 operand."""
    if x.get_dtype() != torch.uint8:
        return None
    return lowering.to_dtype(lowering.lowerings[operator](x, *args, **kwargs), torch.uint8)


def _lower_clamp(operator: Any, x: ir.TensorBox, bound: Any) -> ir.TensorBox | None:
    """Inductor wraps a bound that the type cannot hold. Eager ignores it, wraps it or raises, by version and type."""
    dtype = get_example(V.graph.current_node).dtype
    if not is_integer_dtype(dtype) or dtype == torch.int64 or not isinstance(bound, int | sympy.Expr):
        return None
    limits, bound = torch.iinfo(dtype), sympy.sympify(bound)
    conditions = (sympy.Ge(bound, limits.min), sympy.Le(bound, limits.max))
    if free_unbacked_symbols(bound) or all(map(V.graph.sizevars.guard_or_false, conditions)):
        return None
    return lowering.fallback_handler(operator, add_to_fallback_set=False)(x, int(bound) if bound.is_number else bound)


LOWERINGS: dict[Any, Callable[..., Any]] = {
    aten.div.Tensor: _lower_division,
    aten.div.Tensor_mode: _lower_rounded_division,
    aten.pow.Tensor_Scalar: _lower_power,
    **{
        operator: functools.partial(_lower_any, operator)
        for operator in (aten.any.default, aten.any.dim, aten.any.dims)
    },
    **{
        operator: functools.partial(_lower_clamp, operator)
        for operator in (aten.clamp_min.default, aten.clamp_max.default)
    },
}
