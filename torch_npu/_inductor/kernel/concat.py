"""The lowerings of a `cat` of columns, and of one that would gather the elements of an input on Ascend.

Written input by input, each store of a column would cover one element of a row.
"""

from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir, lowering
from torch._inductor.utils import convert_shape_to_inductor
from torch._inductor.virtualized import V, ops

from .. import target
from ..codegen.ir import sizes
from ..codegen.ir.nodes import Load, walk
from ..fx_passes.nodes import get_hint
from ..target.chips import Chip
from .gather_scatter import trace_element

MIN_COLUMNS = 3  # two are the even and the odd elements, which `unroll_concat` interleaves
MAX_COLUMNS = 16  # of one kernel, each of whose elements takes one select per column
MIN_SEPARATE_ELEMENTS = 1 << 15  # fewer are gathered in about the time of a launch


def needs_copy(x: ir.TensorBox) -> bool:
    """Return whether `x` is stored already, so that its producer cannot write it into the result of a `cat`."""
    if not ir.is_storage_and_layout(x):
        return False
    return not ir.ConcatKernel.can_realize_into_without_copy(x)


def _select_columns(columns: Sequence[ir.TensorBox], dim: int) -> ir.TensorBox:
    """Each column is computed once per row, and is broadcast along it."""
    loaders = [column.make_loader() for column in columns]

    def compute_element(index: Sequence[sympy.Expr]) -> Any:
        row, position = [*index[:dim], sympy.S.Zero, *index[dim + 1 :]], ops.index_expr(index[dim], torch.int32)
        element = loaders[0](row)
        for number, loader in enumerate(loaders[1:], 1):
            element = ops.where(ops.eq(position, ops.constant(number, torch.int32)), loader(row), element)
        return element

    size = [*columns[0].get_size()]
    size[dim] = sympy.Integer(len(columns))
    return ir.Pointwise.create(
        device=columns[0].get_device(), dtype=columns[0].get_dtype(), inner_fn=compute_element, ranges=size
    )


def _reads_single_elements(x: ir.TensorBox, dim: int, example: torch.Tensor, chip: Chip) -> bool:
    """Return whether a pointwise `cat` along `dim` would transpose `x`, or would compute the index of each element."""
    if sizes.get_hint(x.get_numel()) < MIN_SEPARATE_ELEMENTS or sizes.get_hint(x.get_size()[dim]) <= 1:
        return False
    is_last = dim == example.ndim - 1
    # Within the longer axis of the result, the division that a reshape needs is not simplified.
    element, axes = trace_element(x, chip, convert_shape_to_inductor(example.shape) if is_last else None)
    addresses = [y.address.affine for y in walk([element]) if isinstance(y, Load) and y.axes == element.axes]
    if is_last:
        return any(address.non_affine.has(axes[dim]) for address in addresses)
    columns = (address for address in addresses if address.strides.get(axes[-1], 1) != 1)
    return any(address.strides.get(axes[dim]) == 1 or address.non_affine.has(axes[dim]) for address in columns)


def _should_store_inputs_separately(inputs: Sequence[ir.TensorBox], dim: int, example: torch.Tensor) -> bool:
    chip = target.get_chip(example.device)
    if not chip.is_ascend or len(inputs) > MAX_COLUMNS or get_hint(example.stride(-1)) != 1:
        return False
    return get_hint(example.shape[-1]) > 1 and any(_reads_single_elements(x, dim, example, chip) for x in inputs)


def _lower_cat(inputs: Sequence[ir.TensorBox], dim: int = 0) -> ir.TensorBox | None:
    example = V.graph.current_node.meta["val"]
    dim %= example.ndim
    shapes = [x.get_size() for x in inputs]
    if any(len(shape) != example.ndim for shape in shapes):
        return None
    if _should_store_inputs_separately(inputs, dim, example):
        return ir.TensorBox(ir.ConcatKernel.create([lowering.to_dtype(x, example.dtype) for x in inputs], dim))
    if len(inputs) < MIN_COLUMNS or any(set(shape[dim:]) != {1} for shape in shapes):
        return None
    if sympy.prod(shapes[0]) == 1:  # a single row
        return None
    columns = [lowering.to_dtype(x, example.dtype) for x in inputs]
    block_count = -(-len(columns) // MAX_COLUMNS)
    block_size = -(-len(columns) // block_count)
    blocks = [_select_columns(columns[i : i + block_size], dim) for i in range(0, len(columns), block_size)]
    if len(blocks) > 1:
        return ir.TensorBox(ir.ConcatKernel.create(blocks, dim))
    blocks[0].realize()  # a consumer that broadcasts it or reads it twice would repeat the selects
    return blocks[0]


LOWERINGS: dict[Any, Callable[..., Any]] = {torch.ops.aten.cat.default: _lower_cat}
