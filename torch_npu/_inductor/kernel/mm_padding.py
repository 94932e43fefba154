"""Pads the unaligned dimensions of a matmul, where the estimated gain exceeds the cost of the copies.

An operand is copied into a slice of a padded buffer, so the copy fuses into the kernel that produces the operand.
"""

import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch._inductor import ir
from torch._inductor import lowering as inductor_lowering
from torch._inductor.virtualized import V

from .. import target
from ..codegen.ir import sizes
from ..codegen.ir.ops import HALF_TYPES
from ..codegen.planning.cost_model import LAUNCH_SECONDS

MIN_GAIN_TO_COST = 2.0  # the slowdown of an unaligned matmul is only a rough estimate

# `ConcatKernel` reads the list of inputs of the current node, which it expects to be a `cat`.
_CAT_WITHOUT_LAYOUT_HINTS = torch.fx.Graph().call_function(torch.ops.aten.cat.default, ([],))
# For each graph, the padded copies by the memory that they copy and their shape.
_padded_copies: weakref.WeakKeyDictionary[Any, dict[Any, ir.TensorBox]] = weakref.WeakKeyDictionary()


class MatmulSizes(NamedTuple):
    m: sympy.Expr
    k: sympy.Expr
    n: sympy.Expr


def add_dependencies(consumer: ir.IRNode, buffer_names: Sequence[str]) -> None:
    """Schedule the operation that writes the realized `consumer` after those that write `buffer_names`."""
    operation = V.graph.get_buffer(consumer.get_name()).get_operation_name()
    V.graph.additional_buffer_deps[operation].update(buffer_names)


def _is_transposed(x: ir.TensorBox) -> bool:
    row_stride, column_stride = x.get_stride()[-2:]
    return row_stride == 1 and column_stride != 1


def _transpose(x: ir.TensorBox) -> ir.TensorBox:
    rank = len(x.get_size())
    return inductor_lowering.permute(x, [*range(rank - 2), rank - 1, rank - 2])


def _get_cache_key(x: ir.TensorBox, shape: Sequence[sympy.Expr]) -> Any:
    if _is_transposed(x):
        return _get_cache_key(_transpose(x), shape[::-1])
    return x.get_name(), x.get_layout().offset, tuple(x.get_size()), tuple(x.get_stride()), tuple(shape)


def _find_padded_copy(x: ir.TensorBox, shape: Sequence[sympy.Expr]) -> ir.TensorBox | None:
    is_mutated = x.get_name() in V.graph.mutated_buffers
    return None if is_mutated else _padded_copies.get(V.graph, {}).get(_get_cache_key(x, shape))


def _estimate_padding_seconds(x: ir.TensorBox, shape: Sequence[sympy.Expr], bandwidth: float) -> float:
    if list(x.get_size()[-2:]) == list(shape) or _find_padded_copy(x, shape) is not None:
        return 0
    producer = V.graph.try_get_buffer(x.get_name())
    if isinstance(producer, ir.ComputedBuffer) and isinstance(producer.data, ir.Pointwise):
        return LAUNCH_SECONDS + sizes.get_hint(x.get_numel()) * x.get_dtype().itemsize / bandwidth
    return 2 * (LAUNCH_SECONDS + sizes.get_hint(x.get_numel()) * x.get_dtype().itemsize / bandwidth)


def select_padded_sizes(a: ir.TensorBox, b: ir.TensorBox) -> MatmulSizes:
    """Return the sizes at which to multiply the realized `a` and `b`. Only static, contiguous dimensions grow."""
    *batch, m, k = a.get_size()
    original = MatmulSizes(m, k, b.get_size()[-1])
    chip, itemsize = target.get_chip(a.get_device_or_error()), a.get_dtype().itemsize
    contiguous = {"m" if _is_transposed(a) else "k", "k" if _is_transposed(b) else "n", "n"}
    if a.get_dtype() not in HALF_TYPES or not all(sympy.sympify(getattr(original, x)).is_number for x in contiguous):
        return original
    alignment = chip.matmul_alignment_bytes // itemsize
    padded = original._replace(**{x: sizes.ceil_div(getattr(original, x), alignment) * alignment for x in contiguous})
    if padded == original:
        return original

    def estimate_seconds(matmul: MatmulSizes, slowdown: float) -> float:
        batch_size, m, k, n = map(sizes.get_hint, (math.prod(batch), *matmul))
        memory_seconds = (m * k + k * n + m * n) * itemsize / chip.memory_bandwidth
        return batch_size * max(slowdown * 2 * m * k * n / chip.cube_flops, memory_seconds)

    gain = estimate_seconds(original, chip.unaligned_matmul_slowdown) - estimate_seconds(padded, 1)
    cost = _estimate_padding_seconds(a, (padded.m, padded.k), chip.memory_bandwidth)
    cost += _estimate_padding_seconds(b, (padded.k, padded.n), chip.memory_bandwidth)
    if padded.n != original.n:  # a consumer may need a contiguous copy of the result
        cost += 2 * sizes.get_hint(math.prod(batch) * m * original.n) * itemsize / chip.memory_bandwidth
    return padded if gain > MIN_GAIN_TO_COST * cost else original


def append_zeros(x: ir.TensorBox, dim: int, size: sympy.Expr) -> ir.TensorBox:
    """Return a contiguous copy of `x` whose dimension `dim` has `size`, or `x` if it already does."""
    shape = list(x.get_size())
    if shape[dim] == size:
        return x
    shape[dim] = size - shape[dim]
    copy = inductor_lowering.clone(x)
    zeros = inductor_lowering.full(shape, 0, dtype=x.get_dtype(), device=x.get_device())
    with V.graph.set_current_node(_CAT_WITHOUT_LAYOUT_HINTS):
        padded = ir.TensorBox(ir.ConcatKernel.create([copy, zeros], dim % len(shape)))
    add_dependencies(zeros, [copy.get_name()])  # otherwise the buffer could be allocated long before its use
    return padded


def pad_operand(x: ir.TensorBox, shape: Sequence[sympy.Expr]) -> ir.TensorBox:
    """Pad the last two dimensions of `x` to `shape`, keeping their order in memory. Matmuls share the copies."""
    if list(x.get_size()[-2:]) == list(shape):
        return x
    if _is_transposed(x):
        return _transpose(pad_operand(_transpose(x), shape[::-1]))
    if (padded := _find_padded_copy(x, shape)) is None:
        padded = append_zeros(append_zeros(x, -1, shape[1]), -2, shape[0])
        _padded_copies.setdefault(V.graph, {})[_get_cache_key(x, shape)] = padded
    return padded
