"""Wraps a value into the range of an 8-bit integer by arithmetic, for a chip that truncates only by transposing.

Afterwards the operand of every cast to such a type is in its range, so the printer uses the saturating instruction.
"""

import math

import torch

from ..ir import ops
from ..ir.nodes import Const, Value
from .value_ranges import ValueRanges, get_type_range

_BYTE_TYPES = (torch.int8, torch.uint8)


def is_cast_to_byte(value: Value) -> bool:
    return ops.is_op(value, "cast") and value.dtype in _BYTE_TYPES and value.inputs[0].dtype.itemsize > 1


def _get_float_range(value: Value) -> tuple[float, float]:
    """Return the bounds that clamps put on `value`, unless it is NaN."""
    if isinstance(value, Const) and not math.isnan(value.value):
        return value.value, value.value
    if ops.is_op(value, "maximum", "minimum"):
        select = max if ops.is_op(value, "maximum") else min
        lows, highs = zip(*map(_get_float_range, value.inputs))
        return select(lows), select(highs)
    if ops.is_op(value, "round", "floor", "ceil", "trunc"):
        low, high = _get_float_range(value.inputs[0])
        return low // 1 if math.isfinite(low) else low, -(-high // 1) if math.isfinite(high) else high
    return -math.inf, math.inf


class ByteCastRule:
    """A rule for `transform`."""

    def __init__(self) -> None:
        self.ranges = ValueRanges()

    def _wrap(self, value: Value, dtype: torch.dtype) -> Value:
        minimum, maximum = get_type_range(dtype)
        if value.dtype == torch.float32:
            low, high = _get_float_range(value)
            if minimum <= low and high <= maximum:
                return value
        word = ops.cast(value, torch.int32)
        low, high = self.ranges.get_range(word)
        if minimum <= low and high <= maximum:
            return word
        return ops.and_(word, 255) if dtype == torch.uint8 else ops.op("shr", ops.op("shl", word, 24), 24)

    def __call__(self, value: Value) -> Value | None:
        if ops.is_op(value, "cast") and is_cast_to_byte(narrow := value.inputs[0]):  # its operand is wrapped already
            value = ops.cast(ops.cast(narrow.inputs[0], torch.int32), value.dtype)
        return ops.cast(self._wrap(value.inputs[0], value.dtype), value.dtype) if is_cast_to_byte(value) else value
