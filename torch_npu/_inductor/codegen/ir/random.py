"""Counter-based random numbers from int32 add, shift and xor, which every chip vectorizes.

The generator is Threefry-2x32 with 13 rounds (Salmon et al., "Parallel Random Numbers: As Easy as
1, 2, 3", SC 2011).
"""

import math

import torch

from . import ops
from .decompositions import remainder
from .nodes import Value
from .ops import add, and_, cast, mul, op, or_, xor

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_KEY_PARITY = 0x1BD11BDA


def _extract_high_bits(x: Value, count: int) -> Value:
    return and_(op("shr", x, 32 - count), (1 << count) - 1)


def _split_words(x: Value) -> tuple[Value, Value]:
    high = cast(op("shr", x, 32), torch.int32) if x.dtype == torch.int64 else ops.const(0, torch.int32)
    return cast(x, torch.int32), high


def _generate_bits(seed: Value, counter: Value, round_count: int = 13) -> tuple[Value, Value]:
    low, high = _split_words(seed)
    keys = (low, high, xor(xor(low, high), _KEY_PARITY))
    a, b = (add(word, key) for word, key in zip(_split_words(counter), keys, strict=False))
    for round_index in range(round_count):
        rotation = _ROTATIONS[round_index % 8]
        a = add(a, b)
        b = xor(or_(op("shl", b, rotation), _extract_high_bits(b, rotation)), a)
        if round_index % 4 == 3:
            injection = round_index // 4 + 1
            a, b = add(a, keys[injection % 3]), add(b, add(keys[(injection + 1) % 3], injection))
    return a, b


def _to_unit_interval(bits: Value) -> Value:
    return mul(cast(_extract_high_bits(bits, 24), torch.float32), 2.0**-24)


def uniform(seed: Value, counter: Value) -> Value:
    return _to_unit_interval(_generate_bits(seed, counter)[0])


def normal(seed: Value, counter: Value) -> Value:
    radius, angle = map(_to_unit_interval, _generate_bits(seed, counter))
    return mul(ops.sqrt(mul(ops.log(ops.sub(1.0, radius)), -2.0)), op("cos", mul(angle, 2 * math.pi)))


def integer(seed: Value, counter: Value, low: Value, high: Value) -> Value:
    a, b = (cast(bits, torch.int64) for bits in _generate_bits(seed, counter))
    bits = xor(op("shl", a, 32), and_(b, 2**32 - 1))
    range_size = ops.sub(high, low)
    # A `range_size` of 2^63 or more wraps to a negative number, and then most samples are already in range.
    is_in_range = and_(ops.ge(bits, low), ops.lt(bits, high))
    wrapped = ops.where(is_in_range, bits, xor(bits, -(2**63)))
    return ops.where(ops.gt(range_size, 0), add(remainder(bits, range_size), low), wrapped)
