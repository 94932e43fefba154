"""Autocast with CUDA's rules, read from the header that ships with torch."""

import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map

from .operators import get_aten_operator
from .state import skip_dynamo

_AUTOCAST_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)
_fallback_library = torch.library.Library("_", "IMPL")
_aten_library = torch.library.Library("aten", "IMPL")


def _is_eligible(value: object) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.device.type == "npu"
        and value.is_floating_point()
        and value.dtype != torch.float64
    )


@skip_dynamo
def _run_with_autocast(op: OpOverload, policy: str, /, *args: Any, **kwargs: Any) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST_KEYS):
        if policy == "FP32_SET_OPT_DTYPE":
            index = [argument.name for argument in op._schema.arguments].index("dtype")
            if _is_eligible(args[0]) and len(args) <= index and kwargs.get("dtype") is None:
                kwargs["dtype"] = torch.float32
            return op(*args, **kwargs)
        dtype = torch.float32 if policy == "FP32" else torch.get_autocast_dtype("npu")
        if policy == "PROMOTE" and any(_is_eligible(leaf) and leaf.dtype != dtype for leaf in tree_leaves(args)):
            dtype = torch.float32
        args, kwargs = tree_map(lambda leaf: leaf.to(dtype) if _is_eligible(leaf) else leaf, (args, kwargs))
        return op(*args, **kwargs)


def _read_cast_policies() -> Iterator[tuple[OpOverload, str]]:
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text().replace("\\\n", " ")
    for policy in ("LOWER_PRECISION_FP", "FP32", "FP32_SET_OPT_DTYPE", "PROMOTE"):
        (body,) = re.findall(rf"#define AT_FORALL_{policy}\(_\)(.*)", header)
        for name, overload in re.findall(r"\b_\((\w+)(?:, (\w+))?\)", body):
            yield get_aten_operator(f"{name}.{overload}"), policy
    # CUDA redispatches these to overloads that take a dtype, which is equivalent.
    yield from ((get_aten_operator(name), "FP32") for name in ("norm.Scalar", "norm.ScalarOpt_dim"))


def register_kernels() -> None:
    _fallback_library.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for op, policy in _read_cast_policies():
        _aten_library.impl(op, functools.partial(_run_with_autocast, op, policy), "AutocastPrivateUse1")
