"""The differences between the Triton that each target's compiler takes."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from ...target.chips import Chip
from ..ir import sizes
from ..ir.nodes import Address, Axis
from ..planning.gpu_matmul import allows_tf32

type Dims = tuple[Axis, ...]
type Reducer = Callable[[str, int], str]  # from a tile and a dimension


class Dialect:
    """Stock Triton, for CUDA."""

    atomic_keywords = ', sem="relaxed"'
    assertion_options: Mapping[str, Any] = {"debug": True}
    uses_alignment_hints = True
    # Whether a reduction over all of several dimensions is faster after a reshape to one.
    flattens_reductions = True
    # Whether `tl.device_assert` is slow even if it passes.
    has_slow_assertions = False
    # Whether the compiler deletes a scalar cast to a half type and back.
    deletes_scalar_roundings = False
    # Whether the compiler rejects a constant negative offset, even under a mask.
    rejects_negative_offsets = False
    # Whether an accumulation masks its operand. A selection of its result would copy the accumulator.
    masks_operands = False
    # Whether a tile that a loop returns is copied element by element if it is stored without any operation.
    has_slow_loop_results = False
    # Whether a tile of constants occupies on-chip memory during the whole kernel.
    hoists_constant_tiles = False

    def print_function(self, name: str, dtype: torch.dtype, operands: list[str]) -> str | None:
        """Return the call of the operation `name`, if this dialect has its own spelling."""
        return f"tl.sqrt_rn({operands[0]})" if name == "sqrt" and dtype == torch.float32 else None

    def print_reduction(self, tile: str, shape: list[int], position: int, dtype: torch.dtype, reduce: Reducer) -> str:
        """Return the reduction of `tile` along the dimension `position`. `reduce` prints Triton's own."""
        return reduce(tile, position)

    def get_float32_dot_precision(self) -> str:
        return "tf32" if allows_tf32() else "ieee"

    def order_access_dims(self, address: Address, dims: Dims) -> Dims:
        """Return the order of `dims` in the tile of pointers."""
        if any(address.affine.strides.get(axis) == 1 for axis in dims):
            return dims
        # With no contiguous dimension, Triton assigns the first one to adjacent threads.
        strides = address.effective_strides
        return tuple(sorted(dims, key=lambda axis: abs(sizes.get_hint(strides.get(axis, sizes.INT32_MAX)))))


class AscendDialect(Dialect):
    atomic_keywords = ""
    assertion_options: Mapping[str, Any] = {}
    uses_alignment_hints = False
    flattens_reductions = False
    has_slow_assertions = True  # its routine drains every pipe, and tests lane by lane
    deletes_scalar_roundings = True
    rejects_negative_offsets = True
    masks_operands = True
    has_slow_loop_results = True
    hoists_constant_tiles = True

    def print_function(self, name: str, dtype: torch.dtype, operands: list[str]) -> str | None:
        if name == "round":
            return f"libdevice.rint({operands[0]})"
        return " / ".join(operands) if name == "div_rn" else None

    def print_reduction(self, tile: str, shape: list[int], position: int, dtype: torch.dtype, reduce: Reducer) -> str:
        if len(shape) > 1:
            return reduce(tile, position)
        (length,) = shape
        if dtype == torch.int32 and length < 8:  # the library would write past its temporary buffer
            lanes = reduce(f"tl.broadcast_to({tile}[:, None], [{length}, 8])", 0)
            return f"tl.max({lanes}, 0)"
        return reduce(tile, 0)

    def get_float32_dot_precision(self) -> str:
        return "ieee"

    def order_access_dims(self, address: Address, dims: Dims) -> Dims:
        """A copy keeps the order in memory, and a transpose happens in UB."""
        strides = address.affine.strides
        if not set(dims) <= strides.keys():
            return dims
        return tuple(sorted(dims, key=lambda axis: -abs(sizes.get_hint(strides[axis]))))


def get_dialect(chip: Chip) -> Dialect:
    return AscendDialect() if chip.is_ascend else Dialect()
