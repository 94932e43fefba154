"""Version shims: what only some of the supported versions of torch need."""

import functools
from collections.abc import Callable
from types import CodeType
from typing import Any

from torch._higher_order_ops import associative_scan
from torch._inductor import graph, lowering

from .registry import register_patch, replace_attribute


@register_patch("<2.12")
def patch_user_lowerings() -> None:
    """Inductor lacks `user_lowerings`, the lowerings that are tried before its own and may decline with None."""
    user_lowerings: dict[Any, Callable[..., Any]] = {}
    inductor_lowerings = lowering.lowerings

    def lower(operator: Any, *args: Any, **kwargs: Any) -> Any:
        result = user_lowerings[operator](*args, **kwargs)
        return inductor_lowerings[operator](*args, **kwargs) if result is None else result

    class Lowerings:
        def __contains__(self, operator: Any) -> bool:
            return operator in inductor_lowerings

        def __getitem__(self, operator: Any) -> Callable[..., Any]:
            return functools.partial(lower, operator) if operator in user_lowerings else inductor_lowerings[operator]

    replace_attribute(graph, "lowerings", Lowerings())
    lowering.user_lowerings = user_lowerings


@register_patch("<2.14")
def patch_associative_scan_devices() -> None:
    """The pointwise mode checks the device against a fixed tuple, in a local function that Dynamo traces."""
    device_types = ("cuda", "xpu")

    def add_npu(constant: Any) -> Any:
        if isinstance(constant, CodeType):
            return constant.replace(co_consts=tuple(map(add_npu, constant.co_consts)))
        return (*constant, "npu") if constant == device_types else constant

    code = add_npu(associative_scan.__code__)
    if code == associative_scan.__code__:
        raise LookupError(f"associative_scan has no constant {device_types}")
    associative_scan.__code__ = code
