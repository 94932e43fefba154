"""Rewrites the index arithmetic of a paged KV cache, which would be a scalar loop over every tile's keys on Ascend.

A page table is indexed by `key // page_size`, which is constant in a block of keys. The logical index is then an int64
scalar plus an int32 vector, and a comparison of such sums needs int64 only for the scalars.
"""

import torch

from ...codegen.ir import ops, sizes
from ...codegen.ir.nodes import Const, Index, Op, Value, walk
from .problem import IterationSpace

_MAX_OFFSET = 1 << 28  # of each int32 term
_MAX_SCALAR = 1 << 61  # so that the difference of two does not overflow


def get_page_index(key: Value, divisor: Value, space: IterationSpace, block_size: int | None) -> Value | None:
    """Return `key // divisor` as a scalar, or None if that may vary within a block of `block_size` keys."""
    if not (block_size and key is Index(torch.int32, space.key) and isinstance(divisor, Const)):
        return None
    if divisor.dtype != torch.int32 or divisor.value <= 0 or divisor.value % block_size:
        return None
    return ops.op("truncdiv", space.key_tile_start, divisor)


def _is_scalar(value: Value, space: IterationSpace) -> bool:
    return value.axes <= {space.batch, space.kv_head}


def _is_small_offset(value: Value, space: IterationSpace) -> bool:
    """Return whether `value` is an index along an axis, or a key's offset in its page."""
    if ops.is_op(value, "sub") and ops.is_op(page_start := value.inputs[1], "mul"):
        page_index, page_size = page_start.inputs
        is_page_offset = page_index is get_page_index(value.inputs[0], page_size, space, 1)
        value = value.inputs[0] if is_page_offset else value
    return isinstance(value, Index) and value.expr in space and sizes.guard_leq(value.expr.size, _MAX_OFFSET)


def _split_sum(value: Value, space: IterationSpace) -> tuple[Value, list[tuple[str, Value]]] | None:
    """Return an int64 scalar, and the int32 vectors with the operations that add them to it to give `value`."""
    if _is_scalar(value, space):
        return value, []
    if ops.is_op(value, "cast") and _is_small_offset(value.inputs[0], space):
        return ops.const(0, torch.int64), [("add", value.inputs[0])]
    if not (isinstance(value, Op) and value.name in ("add", "sub")):
        return None
    left, right = (_split_sum(arg, space) for arg in value.args)
    if left is None or right is None:
        return None
    negated = [("sub" if name == "add" else "add", term) for name, term in right[1]]
    return ops.op(value.name, left[0], right[0]), left[1] + (right[1] if value.name == "add" else negated)


def _clamp(value: Value, bound: int) -> Value:
    return ops.minimum(ops.maximum(value, -bound), bound)


def narrow_comparison(value: Value, space: IterationSpace) -> Value | None:
    """Return a comparison of int64 logical indices as one of int32 vectors."""
    if not (isinstance(value, Op) and value.name in ops.COMPARISONS and value.args[0].dtype == torch.int64):
        return None
    if _is_scalar(value, space) or space.key_tile_start not in walk([value]):
        return None
    left, right = (_split_sum(arg, space) for arg in value.args)
    if left is None or right is None or len(left[1] + right[1]) > 3:
        return None
    difference = _clamp(ops.sub(_clamp(right[0], _MAX_SCALAR), _clamp(left[0], _MAX_SCALAR)), 4 * _MAX_OFFSET)
    sides = [ops.const(0, torch.int32), ops.cast(difference, torch.int32)]
    for index, (_, terms) in enumerate((left, right)):
        for name, term in terms:
            sides[index] = ops.op(name, sides[index], term)
    return ops.op(value.name, *sides)
