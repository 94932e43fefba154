"""Patches for foreach operators and optimizers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.variables.optimizer import OptimizerVariable
from torch._inductor import decomposition, lowering

from .. import target
from .registry import register_patch, wrap_attribute

aten = torch.ops.aten
_UNARY_OPERATORS = (
    *("acos", "asin", "atan", "cos", "cosh", "sin", "sinh", "tan", "tanh", "erf", "erfc", "lgamma", "sigmoid"),
    *("exp", "expm1", "log", "log10", "log1p", "log2", "ceil", "floor", "round", "trunc", "frac"),
)
# The function of each operator for one element of each of its lists.
_ELEMENT_FUNCTIONS: dict[Any, Callable[..., Tensor]] = {
    **{getattr(aten, f"_foreach_{name}").default: getattr(torch, name) for name in _UNARY_OPERATORS},
    **{
        getattr(aten, f"_foreach_{name}").ScalarList: getattr(torch, name)
        for name in ("add", "sub", "mul", "div", "pow", "clamp_min", "clamp_max")
    },
    aten._foreach_maximum.ScalarList: torch.clamp_min,
    aten._foreach_minimum.ScalarList: torch.clamp_max,
    aten._foreach_addcmul.ScalarList: lambda x, a, b, value: torch.addcmul(x, a, b, value=value),
    aten._foreach_addcdiv.ScalarList: lambda x, a, b, value: torch.addcdiv(x, a, b, value=value),
    aten._foreach_lerp.List: torch.lerp,
    aten._foreach_zero.default: torch.zeros_like,
}


def _decompose_by_element(function: Callable[..., Tensor], tensors: Sequence[Tensor], *lists: Sequence[Any]) -> Any:
    if not all(target.is_supported_device(tensor.device) for tensor in tensors):
        return NotImplemented
    return [function(*operands) for operands in zip(tensors, *lists, strict=True)]


@register_patch()
def patch_missing_foreach_operators() -> None:
    """Inductor has no lowering for these foreach operators, so they would not fuse with their neighbors."""
    for operator, function in _ELEMENT_FUNCTIONS.items():
        if operator not in lowering.lowerings or operator in lowering.fallbacks:
            decomposition.decompositions.setdefault(operator, functools.partial(_decompose_by_element, function))
    decomposition.fast_random_decomps.cache_clear()


def _override_decomposition(operator: Any, decompose: Callable[..., Any]) -> None:
    """Try `decompose` before Inductor's decomposition, if any. It declines by returning `NotImplemented`."""
    original_fn = decomposition.decompositions.get(operator, lambda *args, **kwargs: NotImplemented)

    def dispatch(*args: Any, **kwargs: Any) -> Any:
        results = decompose(*args, **kwargs)
        return original_fn(*args, **kwargs) if results is NotImplemented else results

    decomposition.decompositions[operator] = dispatch
    decomposition.fast_random_decomps.cache_clear()


@register_patch()
def patch_foreach_lerp_weights() -> None:
    """With a list of scalar weights, Inductor starts from `self` even for a large weight, so infinities differ."""
    _override_decomposition(aten._foreach_lerp.ScalarList, functools.partial(_decompose_by_element, torch.lerp))


@register_patch("<2.14")
def patch_foreach_scalar_arguments() -> None:
    """Inductor ignores the `alpha` of `_foreach_sub`, and starts `_foreach_lerp` from `self` for any weight."""

    def subtract(tensors: Sequence[Tensor], others: Sequence[Tensor], alpha: Any = 1) -> Any:
        if isinstance(alpha, int | float) and alpha == 1:
            return NotImplemented
        return _decompose_by_element(functools.partial(torch.sub, alpha=alpha), tensors, others)

    def interpolate(tensors: Sequence[Tensor], ends: Sequence[Tensor], weight: Any) -> Any:
        if isinstance(weight, int | float) and abs(weight) < 0.5:
            return NotImplemented
        return _decompose_by_element(torch.lerp, tensors, ends, [weight] * len(tensors))

    _override_decomposition(aten._foreach_sub.List, subtract)
    _override_decomposition(aten._foreach_lerp.Scalar, interpolate)


@register_patch()
def patch_capturable_optimizers() -> None:
    """Dynamo makes a new optimizer capturable only on CUDA and XPU, and elsewhere leaves its step counters on the CPU.

    They would need a C++ kernel and one `item()` per parameter, and would prevent graph capture.
    """

    @wrap_attribute(OptimizerVariable, "_set_capturable")
    def set_capturable(original_fn: Callable[..., None], variable: OptimizerVariable, *args: Any) -> None:
        optimizer = variable.value
        for group in optimizer.param_groups:
            is_new_on_npu = (x.device.type == "npu" and x not in optimizer.state for x in group["params"])
            if "capturable" in group and all(is_new_on_npu):
                group["capturable"] = True
        original_fn(variable, *args)
