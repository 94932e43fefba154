"""Tile operations: shape changes, reductions, scans, matmuls and memory accesses."""

import functools
import re
from collections.abc import Callable, Sequence

import numpy as np

from . import elementwise, pointers
from .elementwise import Function
from .pointers import Pointer
from .ttir import Operation
from .values import COMPUTE_DTYPES, NARROW_FLOATS, KernelError, Value, broadcast_to, convert

type Combine = Callable[..., Sequence[Value]]
_UFUNCS = {
    **dict.fromkeys(("arith.addf", "arith.addi"), np.add),
    **dict.fromkeys(("arith.maximumf", "arith.maxsi"), np.maximum),
    **dict.fromkeys(("arith.minimumf", "arith.minsi"), np.minimum),
    "arith.maxnumf": np.fmax,
    "arith.minnumf": np.fmin,
    "arith.ori": np.bitwise_or,
    "arith.andi": np.bitwise_and,
}
_ATOMICS = {
    "fadd": "arith.addf",
    "add": "arith.addi",
    "and": "arith.andi",
    "or": "arith.ori",
    "xor": "arith.xori",
    "max": "arith.maxsi",
    "min": "arith.minsi",
    "umax": "arith.maxui",
    "umin": "arith.minui",
}


def _wrap_shape_function(op: Operation, rearrange: Function) -> Function:
    if op.types[0].is_pointer:
        return lambda pointer: Pointer(
            pointer.buffer, rearrange(pointer.offsets) if pointer.offsets.ndim else pointer.offsets
        )
    return lambda x: rearrange(x) if x.ndim else x


def _build_expand_dims(op: Operation) -> Function:
    index = (*[slice(None)] * int(op.get_attribute("axis")), None)
    return _wrap_shape_function(op, lambda x: x[index])


def _build_transpose(op: Operation) -> Function:
    order = [int(axis) for axis in op.get_attribute("order").split(",")]
    return _wrap_shape_function(op, lambda x: x.transpose(order))


def _build_reshape(op: Operation) -> Function:
    source, target = op.types[0].shape, op.types[-1].shape
    return _wrap_shape_function(op, lambda x: broadcast_to(x, source).reshape(target))


def _broadcast_operands(op: Operation, function: Function) -> Function:
    shape = op.types[0].shape
    return lambda *tiles: function(*(broadcast_to(tile, shape) for tile in tiles))


def _build_gather(op: Operation) -> Function:
    axis, source_shape, index_shape = int(op.get_attribute("axis")), op.types[0].shape, op.types[1].shape

    def gather(source: Value, indices: Value) -> Value:
        if indices.min() < 0 or indices.max() >= source_shape[axis]:
            raise KernelError(f"tl.gather outside its tile: indices {indices.min()} to {indices.max()}")
        return np.take_along_axis(broadcast_to(source, source_shape), broadcast_to(indices, index_shape), axis)

    return gather


def _parse_slice(op: Operation) -> Callable[[Sequence[Value]], tuple[slice, ...]]:
    """Return a function from the operands that `op` prints in brackets to the ranges of its slice."""
    offsets, lengths, strides = (group.split(", ") for group in re.findall(r"\[([^\]]*)\]", op.text)[:3])

    def get_ranges(operands: Sequence[Value]) -> tuple[slice, ...]:
        remaining = iter(operands)
        columns = [[int(next(remaining) if "%" in x else x) for x in group] for group in (offsets, lengths, strides)]
        return tuple(slice(start, start + length * step, step) for start, length, step in zip(*columns))

    return get_ranges


def _build_extract_slice(op: Operation) -> Function:
    get_ranges, source, target = _parse_slice(op), op.types[0].shape, op.types[-1].shape
    return lambda tile, *operands: broadcast_to(tile, source)[get_ranges(operands)].reshape(target)


def _build_insert_slice(op: Operation) -> Function:
    get_ranges, shape = _parse_slice(op), op.types[-1].shape

    def insert_slice(part: Value, tile: Value, *operands: Value) -> Value:
        result = np.array(broadcast_to(tile, shape))
        result[get_ranges(operands)] = part
        return result

    return insert_slice


def _build_histogram(op: Operation) -> Function:
    shape, (bins,) = op.types[0].shape, op.types[-1].shape

    def histogram(x: Value, mask: Value = np.True_) -> Value:
        x = broadcast_to(x, shape)
        return np.bincount(x[mask & (x >= 0) & (x < bins)], minlength=bins).astype(np.int32)

    return histogram


def _build_sort(op: Operation) -> Function:
    """Ascend's extension, which sorts along the last dimension."""
    shape, direction = op.types[0].shape, -1 if re.search(r"\btrue\b", op.text) else 1
    return lambda x: np.sort(broadcast_to(x, shape))[..., ::direction]


def _build_dot(op: Operation) -> Function:
    left_shape, right_shape, element = op.types[0].shape, op.types[1].shape, op.types[-1].element
    dtype = np.float64 if element.startswith("i") else COMPUTE_DTYPES[element]  # exact, and integers have no BLAS

    def dot(left: Value, right: Value, accumulator: Value) -> Value:
        product = np.matmul(broadcast_to(left, left_shape), broadcast_to(right, right_shape), dtype=dtype)
        return convert(product + accumulator, element)

    return dot


def _build_select(op: Operation) -> Function:
    if op.types[-1].is_pointer:
        return pointers.select_pointer
    return lambda condition, x, y: np.where(condition, x, y) if condition.ndim else x if condition else y


def _build_bitcast(op: Operation) -> Function:
    source, target = op.types
    return (
        functools.partial(pointers.cast_pointer, source, target) if source.is_pointer else elementwise.build_bitcast(op)
    )


def _build_atomic_update(op: Operation) -> Function:
    tile_type = op.types[0]
    update = elementwise.get_arithmetic_function(_ATOMICS.get(op.keyword, ""), tile_type.element) or (
        lambda old, new: new
    )
    return lambda pointer, value, mask=np.True_: pointers.update_atomically(tile_type, update, pointer, [value], mask)


def _build_compare_and_swap(op: Operation) -> Function:
    def swap(old: Value, expected: Value, new: Value) -> Value:
        return np.where(old == expected, new, old)

    return lambda pointer, *operands: pointers.update_atomically(op.types[0], swap, pointer, list(operands), np.True_)


def _build_assert(op: Operation) -> Function:
    def check(condition: Value) -> None:
        if not condition.all():
            raise KernelError(f"device assertion failed: {op.string}")

    return check


def _find_reduction_ufunc(op: Operation) -> np.ufunc | None:
    """Return the ufunc that computes the reduction `op` in one call, if it is as accurate as a tree reduction."""
    (block,), tile_type = op.regions[0], op.types[0]
    combine_op = block.operations[0]
    if len(block.operations) != 2 or sorted(combine_op.operands) != sorted(block.arguments):
        return None
    is_pairwise = int(op.get_attribute("axis")) == len(tile_type.shape) - 1 and tile_type.element not in NARROW_FLOATS
    if (combine_op.name == "arith.addf" and not is_pairwise) or (
        combine_op.name == "arith.addi" and tile_type.element == "i1"
    ):
        return None
    return _UFUNCS.get(combine_op.name)


def build_reduction(op: Operation) -> Function:
    """Return a tree reduction that calls `combine` on slices and preserves the order of the elements."""
    axis, shape = int(op.get_attribute("axis")), op.types[0].shape
    if ufunc := _find_reduction_ufunc(op):
        return lambda combine, x: ufunc.reduce(np.ascontiguousarray(broadcast_to(x, shape)), axis, x.dtype)

    def reduce(combine: Combine, *tiles: Value) -> Value:
        rows = [np.moveaxis(broadcast_to(tile, shape), axis, 0) for tile in tiles]
        while (count := len(rows[0])) > 1:
            pairs = combine(*(row[: count - 1 : 2] for row in rows), *(row[1::2] for row in rows))
            pairs = [broadcast_to(pair, rows[0][1::2].shape) for pair in pairs]
            rows = [np.concatenate([pair, row[-1:]]) for pair, row in zip(pairs, rows)] if count % 2 else pairs
        return rows[0][0] if len(rows) == 1 else [row[0] for row in rows]

    return reduce


def build_scan(op: Operation) -> Function:
    """Return a Hillis-Steele scan, which calls `combine` on slices once per doubling of the distance."""
    axis, shape = int(op.get_attribute("axis")), op.types[0].shape
    direction = -1 if op.get_attribute("reverse") == "true" else 1

    def run(combine: Combine, *tiles: Value) -> Value:
        rows = [np.moveaxis(broadcast_to(tile, shape), axis, 0)[::direction] for tile in tiles]
        distance = 1
        while distance < shape[axis]:
            tails = combine(*(row[:-distance] for row in rows), *(row[distance:] for row in rows))
            rows = [
                np.concatenate([row[:distance], broadcast_to(tail, row[distance:].shape)])
                for row, tail in zip(rows, tails)
            ]
            distance *= 2
        results = [np.moveaxis(row[::direction], 0, axis) for row in rows]
        return results[0] if len(results) == 1 else results

    return run


BUILDERS: dict[str, Callable[[Operation], Function]] = {
    "tt.expand_dims": _build_expand_dims,
    "tt.trans": _build_transpose,
    "tt.reshape": _build_reshape,
    "tt.unsplat": lambda op: _wrap_shape_function(op, lambda x: x.reshape(())),
    "tt.join": lambda op: _broadcast_operands(op, lambda x, y: np.stack([x, y], axis=-1)),
    "tt.split": lambda op: _broadcast_operands(op, lambda x: (x[..., 0], x[..., 1])),
    "tt.cat": lambda op: _broadcast_operands(op, lambda x, y: np.concatenate([x, y])),
    "tt.gather": _build_gather,
    "tensor.extract_slice": _build_extract_slice,
    "tensor.insert_slice": _build_insert_slice,
    "tt.histogram": _build_histogram,
    "ascend.sort": _build_sort,
    "tt.dot": _build_dot,
    "arith.select": _build_select,
    "tt.bitcast": _build_bitcast,
    "tt.addptr": lambda op: pointers.add_offsets,
    "tt.ptr_to_int": lambda op: functools.partial(pointers.get_address, op.types[0]),
    "tt.load": lambda op: functools.partial(pointers.load, op.types[0]),
    "tt.store": lambda op: functools.partial(pointers.store, op.types[0]),
    "emulator.check_bounds": lambda op: functools.partial(pointers.check_bounds, op.types[0]),
    "tt.atomic_rmw": _build_atomic_update,
    "tt.atomic_cas": _build_compare_and_swap,
    "tt.assert": _build_assert,
    "tt.print": lambda op: functools.partial(print, op.string.strip()),
}
