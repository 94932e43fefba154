"""Divides int64 by a constant with 32-bit vector instructions, for chips whose int64 arithmetic is scalar."""

import functools

import torch

from ..ir import decompositions, ops
from ..ir.nodes import Const, Kernel, Value
from .value_ranges import ValueRanges

DIGIT_BITS = 16
MAX_DIVISOR = 1 << 29  # three times the divisor must fit int32


def _divide_by_digits(dividend: Value, divisor: int) -> tuple[Value, Value]:
    """Return the floor quotient and its int32 remainder, by long division. Only the first digit is signed."""
    remainder: Value = ops.const(0, torch.int32)
    quotients = []
    for shift in range(64 - DIGIT_BITS, -1, -DIGIT_BITS):
        # A cast of at most 24 significant bits to or from float32 is exact, and replaces a shift of an int64.
        bits = ops.and_(dividend, ops.const(((1 << DIGIT_BITS) - 1) << shift, torch.int64))
        digit = ops.mul(ops.cast(bits, torch.float32), 2.0**-shift)
        partial = ops.add(ops.mul(ops.cast(remainder, torch.float32), float(1 << DIGIT_BITS)), digit)
        estimate = ops.cast(ops.op("floor", ops.mul(partial, 1 / divisor)), torch.int32)  # within 1 of the quotient
        exact_partial = ops.add(ops.op("shl", remainder, DIGIT_BITS), ops.cast(digit, torch.int32))
        remainder = ops.sub(exact_partial, ops.mul(estimate, divisor))  # both terms may wrap
        # Each shift gives -1 if its operand is negative, and otherwise 0.
        correction = ops.sub(ops.op("shr", remainder, 31), ops.op("shr", ops.sub(divisor - 1, remainder), 31))
        remainder = ops.sub(remainder, ops.mul(correction, divisor))
        quotient = ops.cast(ops.add(estimate, correction), torch.float32)
        quotients.append(ops.cast(ops.mul(quotient, 2.0**shift), torch.int64))
    return functools.reduce(ops.or_, quotients), remainder


def vectorize_division(kernel: Kernel) -> Kernel:
    """Replace `a // c` and `a % c` where `a` may exceed int32, and `c` is a positive constant."""
    ranges, replacements = ValueRanges(), dict[Value, Value]()

    def replace(value: Value) -> Value | None:
        if ops.is_op(value, "rem") and value.dtype == torch.int64 and value.axes:
            dividend, divisor = value.inputs
            if isinstance(divisor, Const) and 1 < divisor.value <= MAX_DIVISOR and not ranges.fits_int32(dividend):
                quotient, remainder = _divide_by_digits(dividend, int(divisor.value))
                replacements[decompositions.floordiv(dividend, divisor)] = quotient
                replacements[decompositions.remainder(dividend, divisor)] = ops.cast(remainder, torch.int64)
        return replacements.get(value)

    return kernel.transform(replace)
