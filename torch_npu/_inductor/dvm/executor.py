"""The reference executor: runs a verified DVM listing on the CPU, and rounds where DVM rounds."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .listing import DYNAMIC, LOADS, STORES, Instruction, Listing
from .verifier import DTYPE, LAYOUT, POINTWISE, require

_FUNCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    **{name: getattr(torch, name) for name in POINTWISE},
    "equal": torch.eq,
    "select": torch.where,
    "sum": torch.sum,
    "max": torch.amax,
    "min": torch.amin,
    "cast": torch.Tensor.to,
    "copy": torch.clone,
    "broadcast": torch.broadcast_to,
    "full": lambda scalar, shape, dtype: torch.full(shape, scalar, dtype=dtype, device="cpu"),
}


def _run_matmul(a: torch.Tensor, b: torch.Tensor, trans_a: bool, trans_b: bool, *bias: torch.Tensor) -> torch.Tensor:
    """Accumulate in float32, and round the result to the operands' dtype."""
    product = (a.mT if trans_a else a).float() @ (b.mT if trans_b else b).float()
    return sum(bias, product).to(a.dtype)


def _get_contiguous_strides(shape: Sequence[int]) -> Sequence[int]:
    return torch._prims_common.make_contiguous_strides_for(tuple(shape))


def _run_load(load: Instruction, tensor: torch.Tensor, dynamic: bool) -> torch.Tensor:
    """Return what `load` reads. A static kernel uses only `tensor`'s address, a dynamic one also its layout."""
    require(tensor.dtype == load.dtype, DTYPE, f"input dtype is {tensor.dtype}, expected {load.dtype}")
    if load.name == "load":
        require(tensor.is_contiguous(), LAYOUT, f"input strides are {tensor.stride()}, expected contiguous")
    strides = load.args[1] if load.name == "view_load" else None
    if not dynamic:
        return tensor.as_strided(load.shape, strides or _get_contiguous_strides(load.shape))
    declared, actual = (*load.shape, *(strides or ())), (*tensor.shape, *(tensor.stride() if strides else ()))
    matches = len(declared) == len(actual) and all(a in (DYNAMIC, b) for a, b in zip(declared, actual))
    require(matches, LAYOUT, f"input sizes and strides are {actual}, expected {declared}")
    return tensor


def execute(listing: Listing, *arguments: Any) -> tuple[int, int]:
    """Run one launch on CPU tensors. Return the numbers of bytes loaded and stored."""
    bound_arguments = dict(zip(listing.parameters, arguments, strict=True))
    values: dict[Instruction, Any] = {}

    def resolve(arg: Any) -> Any:
        return values[arg] if isinstance(arg, Instruction) else list(map(resolve, arg)) if type(arg) is list else arg

    for instruction in listing.instructions:
        name, args = instruction.name, resolve(list(instruction.args))
        if name in LOADS:
            values[instruction] = _run_load(instruction, bound_arguments[instruction], listing.dynamic).clone()
        elif instruction.is_scalar:
            values[instruction] = scalar = bound_arguments[instruction]
            expected = float if instruction.dtype.is_floating_point else int
            require(type(scalar) is expected, DTYPE, f"scalar is {scalar!r}, expected {expected.__name__}")
        elif name in STORES:
            output, (value, *strides) = bound_arguments[instruction], args
            require(output.dtype == value.dtype, DTYPE, f"output dtype is {output.dtype}, expected {value.dtype}")
            require(output.is_contiguous(), LAYOUT, f"output strides are {output.stride()}, expected contiguous")
            values[instruction] = output.as_strided(value.shape, *strides or [_get_contiguous_strides(value.shape)])
        else:
            if name in POINTWISE:  # a scalar is first rounded to the tensor operand's dtype
                args = [torch.as_tensor(arg, dtype=instruction.tensors[0].dtype, device="cpu") for arg in args]
            values[instruction] = (_run_matmul if name == "matmul" else _FUNCTIONS[name])(*args)
    for store in listing.find_all(*STORES):
        values[store].copy_(values[store.args[0]])
    loaded, stored = (sum(values[access].nbytes for access in listing.find_all(*names)) for names in (LOADS, STORES))
    return loaded, stored
