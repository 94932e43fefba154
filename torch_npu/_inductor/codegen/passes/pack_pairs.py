"""Accesses half-precision elements of stride 2 as the halves of contiguous 32-bit words.

On a 910B, a strided copy moves one element at a time, and separating or interleaving lanes is slow too. Its copies
need no alignment in global memory, so a tensor may start in the middle of a word.
"""

import dataclasses

import sympy
import torch

from ..ir import ops, sizes
from ..ir.analysis import get_memory_order
from ..ir.buffers import get_buffer_length
from ..ir.nodes import Address, Buffer, Kernel, Load, Store, Value, WordBuffer


def _get_word_address(access: Load | Store, kernel: Kernel) -> tuple[Address, int] | None:
    """Return the address of the words that contain the elements of `access`, and which half of each those are."""
    buffer, (offset, strides, _), order = access.buffer, access.address.affine, get_memory_order(access)
    if type(buffer) is not Buffer or buffer.dtype not in ops.HALF_TYPES or buffer in kernel.mutated_buffers:
        return None
    if not (access.address.is_strided and order and strides[order[0]] == 2):
        return None
    half = int(offset.as_coeff_Add()[0]) % 2
    terms = [offset - half, get_buffer_length(buffer), *strides.values()]
    if any(sizes.divide_exactly(term, 2) is None for term in terms):
        return None
    return Address(sympy.expand((access.address.index - half) / 2)), half


def _to_word_buffer(buffer: Buffer) -> WordBuffer:
    return WordBuffer(buffer.name, torch.int32, buffer)


def _unpack_loads(kernel: Kernel) -> Kernel:
    widened: dict[Value, Value] = {}

    def unpack(value: Value) -> Value | None:
        if value in widened:
            return widened[value]
        if not isinstance(value, Load) or not (location := _get_word_address(value, kernel)):
            return None
        address, half = location
        word = Load(torch.int32, _to_word_buffer(value.buffer), address, value.mask)
        upper = ops.and_(word, -(1 << 16)) if half else ops.op("shl", word, 16)
        element = ops.bitcast(ops.cast(ops.op("shr", upper, 16), torch.int16), value.dtype)
        if value.dtype == torch.bfloat16:  # the upper half of a float32
            widened[ops.widen(element)] = ops.bitcast(upper, torch.float32)
        return element

    return kernel.transform(unpack)


def _get_bits(store: Store) -> Value:
    return ops.cast(ops.bitcast(ops.cast(store.value, store.buffer.dtype), torch.int16), torch.int32)


def _pack_stores(kernel: Kernel) -> Kernel:
    halves: dict[tuple[object, ...], Store] = {}
    for store in kernel.stores:
        if not store.atomic and (location := _get_word_address(store, kernel)):
            halves[store.buffer, store.axes, store.mask, *location] = store
    replacements: dict[Store, Store | None] = {}
    for (*key, address, half), low in halves.items():
        if half == 0 and (high := halves.get((*key, address, 1))):
            assert isinstance(address, Address)
            word = ops.or_(ops.and_(_get_bits(low), 0xFFFF), ops.op("shl", _get_bits(high), 16))
            packed = dataclasses.replace(low, buffer=_to_word_buffer(low.buffer), address=address, value=word)
            replacements |= {low: packed, high: None}
    return Kernel(tuple(filter(None, (replacements.get(store, store) for store in kernel.stores))))


def pack_pairs(kernel: Kernel) -> Kernel:
    return kernel if kernel.dots else _pack_stores(_unpack_loads(kernel))
