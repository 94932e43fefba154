"""Rewrites loads into the forms that are fastest on Ascend. They follow the passes that change masks and types."""

import sympy
import torch

from ..ir import ops, sizes
from ..ir.analysis import get_memory_order
from ..ir.nodes import Address, Const, Kernel, Load, Op, Store, Value, WordBuffer


def remove_mask_selection(value: Value) -> Value | None:
    """A rule for `transform`: a load gives zeros outside its mask, so `where(mask, load, 0)` is the load."""
    if not (ops.is_op(value, "where") and value.inputs[2] is ops.const(0, value.dtype)):
        return None
    condition, selected, _ = value.inputs
    load = selected.inputs[0] if ops.is_op(selected, "cast") else selected
    if not (isinstance(load, Load) and load.mask and load.address.is_strided):
        return None
    is_contiguous = [load.address.affine.strides[axis] for axis in get_memory_order(load)[:1]] == [1]
    return (
        selected if is_contiguous and set(ops.get_conjuncts(condition)) <= set(ops.get_conjuncts(load.mask)) else None
    )


def _is_strided_int64_load(value: Value, kernel: Kernel) -> bool:
    if not (isinstance(value, Load) and value.dtype == torch.int64 and value.address.is_strided and not value.mask):
        return False
    strides = [value.address.affine.strides[axis] for axis in get_memory_order(value)[:1]]
    return any(x.is_Integer and x > 1 for x in strides) and value.buffer not in kernel.mutated_buffers


def _is_int32_range_check(value: Value) -> bool:
    limit = value.inputs[1] if ops.is_op(value, *ops.COMPARISONS) else None
    return isinstance(limit, Const) and abs(limit.value) < sizes.INT32_MAX // 2 + 2


def split_strided_indices(kernel: Kernel) -> Kernel:
    """Load a column of int64 indices as two columns of 32-bit words, if it is only truncated and range-checked.

    The compiler leaves each element of a strided int64 tile in a block of its own, and every later operation then takes
    one instruction per element. It compacts a tile of words.
    """
    nodes: list[Value | Store] = [*kernel.values, *kernel.stores]
    replacements: dict[Value, Value] = {}
    for load in (load for load in kernel.loads if _is_strided_int64_load(load, kernel)):
        truncated, converted = (Op(dtype, "cast", (load,)) for dtype in (torch.int32, torch.float32))
        users, float_users = ([user for user in nodes if value in user.inputs] for value in (load, converted))
        if set(users) - {truncated, converted}:
            continue
        if not all(isinstance(user, Value) and _is_int32_range_check(user) for user in float_users):
            continue
        words = WordBuffer(load.buffer.name, torch.int32, load.buffer)
        low, high = (Load(torch.int32, words, Address(sympy.expand(2 * load.address.index + i))) for i in (0, 1))
        # This is exact within int32. Beyond it, the sign is right and the magnitude is at least 2**31.
        excess = ops.sub(ops.cast(high, torch.float32), ops.cast(ops.op("shr", low, 31), torch.float32))
        replacements[truncated] = low
        replacements[converted] = ops.add(ops.mul(excess, 2.0**32), ops.cast(low, torch.float32))
    return kernel.transform(replace=replacements) if replacements else kernel
