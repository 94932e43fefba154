"""Lowerings of the foreach reductions, as one reduction per tensor. Horizontal fusion then combines their launches."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import ops
from torch._prims_common import get_computation_dtype

aten = torch.ops.aten


def _map_elements(function: Callable[[Any], Any], x: ir.TensorBox, dtype: torch.dtype) -> ir.TensorBox:
    return lowering.make_pointwise(function, override_return_dtype=dtype)(x)


def _compute_power(x: Any, exponent: float, dtype: torch.dtype) -> Any:
    if exponent in (1, 2):
        return x if exponent == 1 else x * x
    return ops.sqrt(x) if exponent == 0.5 else ops.pow(x, ops.constant(exponent, dtype))


def _reduce_norm(x: ir.TensorBox, order: float, dtype: torch.dtype, takes_root: bool) -> ir.TensorBox:
    compute_dtype = get_computation_dtype(dtype)

    def compute_term(element: Any) -> Any:
        if order == 0:
            return ops.to_dtype(ops.ne(element, ops.constant(0, compute_dtype)), compute_dtype)
        magnitude = element if order == 2 else ops.abs(element)
        return magnitude if math.isinf(order) else _compute_power(magnitude, order, compute_dtype)

    terms = _map_elements(compute_term, lowering.to_dtype(x, compute_dtype), compute_dtype)
    if math.isinf(order):
        result = lowering.lowerings[aten.amax.default if order > 0 else aten.amin.default](terms)
    else:
        result = lowering.sum_(terms)
        if takes_root and order != 0:
            result = _map_elements(lambda total: _compute_power(total, 1 / order, compute_dtype), result, compute_dtype)
    return lowering.to_dtype(result, dtype)


def _create_norm_lowering(takes_root: bool) -> Callable[..., Any]:
    def lower_norms(tensors: Sequence[ir.TensorBox], ord: Any = 2, dtype: torch.dtype | None = None) -> Any:
        if not isinstance(ord, int | float) or not (takes_root or 0 < ord < math.inf):
            return None
        return [_reduce_norm(x, ord, dtype or x.get_dtype(), takes_root) for x in tensors]

    return lower_norms


def _lower_maxima(tensors: Sequence[ir.TensorBox]) -> list[ir.TensorBox]:
    return [lowering.lowerings[aten.amax.default](x) for x in tensors]


LOWERINGS: dict[Any, Callable[..., Any]] = {
    aten._foreach_norm.Scalar: _create_norm_lowering(takes_root=True),
    aten._foreach_max.default: _lower_maxima,
}
if hasattr(aten, "_foreach_powsum"):  # not in every release
    LOWERINGS[aten._foreach_powsum.Scalar] = _create_norm_lowering(takes_root=False)
