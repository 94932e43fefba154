"""Lowers `sort` and `topk` to the reduction "sort", which gives the element with a given rank, or its index.

A row that does not fit on the chip is divided into blocks. Its `k` largest elements lie in the `k` blocks with the
largest maxima, so one kernel computes the maxima, and a second one loads and searches only those blocks.
"""

from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor import lowering as inductor_lowering
from torch._inductor.runtime.hints import ReductionHint
from torch._inductor.virtualized import V, ops

from .. import target
from ..codegen.ir.nodes import Load, Op, walk
from ..codegen.ir.ops import COMPARISONS
from ..codegen.ir.sorting import SortOptions
from ..codegen.planning import sort_selection
from ..reasons import Reason
from .gather_scatter import trace_element

aten = torch.ops.aten
type Index = Sequence[sympy.Expr]
type Results = tuple[ir.TensorBox, ir.TensorBox]  # the values and the indices
type ElementLoader = Callable[[Index, Index], Any]  # from the index of a row and the index within it

_NAN_BITS = 0x7FC00000
_CHEAP_OPERATIONS = {"cast", "add", "sub", "mul", "div", "div_rn", "neg", "abs", "where", *COMPARISONS}


def _realize_contiguous(x: ir.TensorBox) -> ir.TensorBox:
    x.realize()
    ir.as_storage_and_layout(x, freeze=True, want_contiguous=True)
    return x


def _get_row_length(x: ir.TensorBox) -> int:
    return int(V.graph.sizevars.simplify(x.get_size()[-1]))


def prepare_rows(x: ir.TensorBox) -> ir.TensorBox:
    """Return `x` if loading a part of a row takes a contiguous copy and little arithmetic, and otherwise a buffer."""
    for name in x.get_read_names():
        buffer = V.graph.try_get_buffer(name)
        if isinstance(buffer, ir.Buffer) and isinstance(buffer.get_output_spec(), ir.FlexibleLayout):
            buffer.decide_layout()
    element, axes = trace_element(x, target.get_chip(x.get_device_or_error()))
    row_values = [value for value in walk([element]) if axes[-1] in value.axes]
    loads = [value for value in row_values if isinstance(value, Load)]
    is_contiguous = all(a.address.is_strided and not a.mask and a.address.affine.strides[axes[-1]] == 1 for a in loads)
    is_cheap = len(loads) == 1 and all(v.name in _CHEAP_OPERATIONS for v in row_values if isinstance(v, Op))
    return x if is_contiguous and is_cheap else _realize_contiguous(inductor_lowering.clone(x))


def create_reduction(
    x: ir.TensorBox, kind: str, dtype: torch.dtype, shape: Index, row_shape: Index, load: ElementLoader
) -> ir.TensorBox:
    """Return a contiguous buffer of reductions of elements of `x`. Inductor would unroll or split some of them."""
    reduction = ir.Reduction(
        device=x.get_device_or_error(),
        dtype=dtype,
        inner_fn=load,
        ranges=list(map(sympy.sympify, shape)),
        reduction_ranges=list(map(sympy.sympify, row_shape)),
        reduction_type=kind,  # type: ignore[arg-type]
        src_dtype=x.get_dtype(),
        reduction_hint=ReductionHint.DEFAULT,
    )
    return _realize_contiguous(ir.TensorBox.create(reduction))


def create_buffer(x: ir.TensorBox, dtype: torch.dtype, shape: Index, compute: Callable[[Index], Any]) -> ir.TensorBox:
    """Return a contiguous buffer on the device of `x`."""
    return _realize_contiguous(ir.Pointwise.create(device=x.get_device(), dtype=dtype, inner_fn=compute, ranges=shape))


def _to_int32(number: sympy.Expr | int) -> Any:
    return ops.index_expr(sympy.sympify(number), torch.int32)


def _round(element: Any, x: ir.TensorBox) -> Any:
    """Round `element` of `x`, which a kernel may have computed in float32, so that every comparison agrees."""
    return ops.to_dtype(element, x.get_dtype())


def _create_sort(x: ir.TensorBox, k: int, row_shape: Index, load: ElementLoader, options: SortOptions) -> Results:
    """Return the first `k` elements of each sorted row, and their linear indices as int32."""

    def create_result(returns_indices: bool) -> ir.TensorBox:
        def load_operands(index: Index, row_index: Index) -> Any:
            constants = options._replace(returns_indices=returns_indices)
            return load(index[:-1], row_index), ops.index_expr(index[-1], torch.int32), *constants

        dtype = torch.int32 if returns_indices else x.get_dtype()
        return create_reduction(x, "sort", dtype, [*x.get_size()[:-1], k], row_shape, load_operands)

    return create_result(returns_indices=False), create_result(returns_indices=True)


def sort_rows(x: ir.TensorBox, k: int, descending: bool, is_stable: bool) -> Results:
    length, load = _get_row_length(x), x.make_loader()
    options = SortOptions(length, descending, is_stable, returns_indices=False)
    return _create_sort(x, k, [length], lambda row, column: load([*row, *column]), options)


class BlockSearch:
    """The buffers of a `topk` that searches only the blocks with the best extremes.

    The blocks end with the row. The head before the first block is always searched, at the start of one more block.
    """

    def __init__(self, x: ir.TensorBox, k: int, descending: bool, block_size: int) -> None:
        self.x, self.k, self.block_size, self.length = x, k, block_size, _get_row_length(x)
        self.load, self.head_length = x.make_loader(), self.length % block_size
        self.block_count = k + bool(self.head_length)
        # For each block, a number that orders as its best element does.
        kind, dtype = ("max", x.get_dtype()) if descending else ("min", torch.int32)
        load_key = self.load_element if descending else self._load_ascending_key
        self.extremes = create_reduction(
            x,
            kind,
            dtype,
            [*x.get_size()[:-1], self.length // block_size],
            [block_size],
            lambda index, column: load_key(index[:-1], [index[-1], *column]),
        )
        self.block_extremes, self.blocks = sort_rows(self.extremes, self.block_count, descending, is_stable=False)
        self.load_start = create_buffer(x, torch.int32, self.blocks.get_size(), self._compute_start).make_loader()
        options = SortOptions(k * block_size + self.head_length, descending, is_stable=False, returns_indices=False)
        self.values, self.candidates = _create_sort(x, k, [self.block_count, block_size], self.load_candidate, options)
        self.indices = create_buffer(x, torch.int32, self.values.get_size(), self._compute_index)

    def load_element(self, row: Index, index: Index) -> Any:
        """Load the element of `row` at `index`, which is a block and a column."""
        return _round(self.load([*row, self.head_length + index[0] * self.block_size + index[1]]), self.x)

    def load_candidate(self, row: Index, index: Index) -> Any:
        """Load the element of `row` at `index`, which is the rank of a selected block and a column."""
        start_count = self.length - self.block_size + 1
        start = ops.indirect_indexing(self.load_start([*row, index[0]]), start_count, False, wrap_neg=False)
        return _round(self.load([*row, start + index[1]]), self.x)

    def _load_ascending_key(self, row: Index, index: Index) -> Any:
        """A minimum of floats would return NaN, which has the last rank."""
        element = self.load_element(row, index)
        bits = ops.to_dtype_bitcast(ops.to_dtype(element, torch.float32), torch.int32, torch.float32)
        key = ops.where(ops.lt(bits, _to_int32(0)), ops.sub(_to_int32(-(2**31)), bits), bits)
        return ops.where(ops.isnan(element), _to_int32(_NAN_BITS), key)

    def _compute_start(self, index: Index) -> Any:
        start = ops.add(
            ops.mul(self.blocks.make_loader()(index), _to_int32(self.block_size)), _to_int32(self.head_length)
        )
        is_selected = ops.lt(_to_int32(index[-1]), _to_int32(self.k))
        return ops.where(is_selected, start, _to_int32(0)) if self.head_length else start

    def _compute_index(self, index: Index) -> Any:
        candidate = self.candidates.make_loader()(index)
        rank = ops.bitwise_right_shift(candidate, _to_int32(self.block_size.bit_length() - 1))
        start = self.load_start([*index[:-1], ops.indirect_indexing(rank, self.block_count, False, wrap_neg=False)])
        return ops.add(start, ops.bitwise_and(candidate, _to_int32(self.block_size - 1)))


def _select_first(x: ir.TensorBox, descending: bool) -> Results:
    """Lower `k=1`, for which a loop body has no axis of ranks."""
    if descending or not x.get_dtype().is_floating_point:
        return inductor_lowering.lowerings[aten.max.dim if descending else aten.min.dim](x, -1, True)
    is_number = inductor_lowering.lowerings[aten.eq.Tensor](x, x)  # `min` would prefer NaN
    minimum = inductor_lowering.lowerings[aten.amin.default](
        inductor_lowering.where(is_number, x, float("inf")), [-1], True
    )
    is_minimum = inductor_lowering.to_dtype(inductor_lowering.lowerings[aten.eq.Tensor](x, minimum), torch.float32)
    indices = inductor_lowering.lowerings[aten.argmax.default](is_minimum, -1, keepdims=True)
    return inductor_lowering.gather(x, -1, indices), indices


def _lower_sort(x: ir.TensorBox, k: Any, dim: int, descending: bool) -> Results | Reason:
    shape, chip = list(x.get_size()), target.get_chip(x.get_device_or_error())
    if not shape or k == 0 or 0 in shape or shape[dim] == 1:
        values = inductor_lowering.clone(inductor_lowering.slice_(x, dim, 0, k) if shape else x)
        return values, inductor_lowering.full(values.get_size(), 0, dtype=torch.int64, device=x.get_device())
    order = list(range(len(shape)))
    order[dim], order[-1] = order[-1], order[dim]
    rows = inductor_lowering.permute(x, order)
    if k == 1:
        values, indices = _select_first(rows, descending)
    else:
        *row_shape, k = (V.graph.sizevars.simplify(sympy.sympify(size)) for size in (*rows.get_size(), k))
        if isinstance(
            block_size := sort_selection.select_block_size(row_shape, k, x.get_dtype(), descending, chip), Reason
        ):
            return block_size
        if block_size == 1:
            is_stable = sort_selection.needs_stable_order(int(row_shape[-1]), int(k), x.get_dtype())
            values, indices = sort_rows(prepare_rows(rows), int(k), descending, is_stable)
        else:
            search = BlockSearch(prepare_rows(rows), int(k), descending, block_size)
            values, indices = search.values, search.indices
    indices = inductor_lowering.to_dtype(indices, torch.int64)
    return inductor_lowering.permute(values, order), inductor_lowering.permute(indices, order)


def _lower_topk(x: ir.TensorBox, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True) -> Results | Reason:  # noqa: A002
    return _lower_sort(x, k, dim, largest)


def _lower_full_sort(x: ir.TensorBox, dim: int = -1, descending: bool = False, stable: Any = None) -> Results | Reason:
    return _lower_sort(x, x.get_size()[dim] if x.get_size() else 1, dim, descending)


LOWERINGS: dict[Any, Callable[..., Any]] = {
    aten.topk.default: _lower_topk,
    aten.sort.default: _lower_full_sort,
    aten.sort.stable: _lower_full_sort,
}
