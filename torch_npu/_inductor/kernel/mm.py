"""Lowers matmuls to a `dot` reduction, so that epilogues fuse like any other node.

After fusion, `planning.matmul_selection` chooses between a library call and a template.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor import lowering as inductor_lowering
from torch._inductor.runtime.hints import ReductionHint
from torch._inductor.virtualized import V, ops

from ..codegen.ir.ops import HALF_TYPES
from ..fx_passes.matmul_templates import grouped_matmul
from ..fx_passes.nodes import ACCUMULATES_IN_PLACE
from ..fx_passes.ordering import run_after
from . import mm_padding
from .padding import remove_padding

aten = torch.ops.aten
_DEPENDENCIES_KEY = "npu_buffer_dependencies"


def _box(x: ir.IRNode) -> ir.TensorBox:
    return ir.TensorBox(ir.StorageBox(x) if isinstance(x, ir.Buffer) else x)


def _get_storage(x: ir.TensorBox) -> ir.TensorBox:
    """Return the whole buffer of `x`, with any padding."""
    return _box(V.graph.get_buffer(x.get_name()))


def _require_unit_stride(x: ir.TensorBox) -> ir.TensorBox:
    realized = ir.ExternKernel.require_stride1(ir.ExternKernel.realize_input(x))
    return realized if isinstance(realized, ir.TensorBox) else _box(realized)


def _realize_input(x: ir.TensorBox) -> ir.TensorBox:
    return ir.TensorBox(ir.ExternKernel.realize_input(x))


def _realize_contiguous(x: ir.TensorBox) -> ir.TensorBox:
    """Realize `x` with the contiguous layout that a library call would write."""
    x.realize()
    ir.as_storage_and_layout(x, freeze=True, want_contiguous=True)
    return x


def _load_scalar(number: Any) -> Any:
    is_symbolic = isinstance(number, sympy.Expr) and not number.is_number
    return ops.index_expr(number, torch.float32) if is_symbolic else ops.constant(float(number), torch.float32)


def _can_overwrite_bias(node: torch.fx.Node) -> bool:
    bias = node.args[0]
    readers = [user for user in bias.users if user.target is not run_after or user.args[0] is bias]
    is_temporary = bias.target in (aten.mm.default, aten.addmm.default) and readers == [node]
    return is_temporary and node.meta.get(ACCUMULATES_IN_PLACE, False)


def lower_matmul(
    bias: ir.TensorBox | None, a: ir.TensorBox, b: ir.TensorBox, *, beta: Any = 1, alpha: Any = 1
) -> ir.TensorBox | None:
    """Lower `alpha * (a @ b) + beta * bias`. As in eager, an operand whose coefficient is 0 is not read."""
    dtype, device = a.get_dtype(), a.get_device_or_error()
    if dtype not in (*HALF_TYPES, torch.float32) or any(x is not None and x.get_dtype() != dtype for x in (b, bias)):
        return None
    shape, k_size = [*a.get_size()[:-1], b.get_size()[-1]], a.get_size()[-1]
    has_bias = bias is not None and beta != 0
    if k_size in (0, 1) or alpha == 0 or 0 in shape:
        if k_size == 1 and alpha != 0:
            result = inductor_lowering.mul(a, b)
        else:
            result = inductor_lowering.full(shape, 0, dtype=dtype, device=device)
        result = inductor_lowering.mul(result, alpha) if k_size == 1 and alpha != 1 else result
        if not has_bias:
            return result
        return inductor_lowering.add(result, bias if beta == 1 else inductor_lowering.mul(bias, beta))
    a, b, bias = _require_unit_stride(a), _require_unit_stride(b), bias if has_bias else None
    node = V.graph.current_node
    accumulator = _get_storage(bias) if bias is not None and _can_overwrite_bias(node) else None
    m, k, n = mm_padding.select_padded_sizes(a, b)
    if accumulator is not None:
        bias, (m, n) = accumulator, accumulator.get_size()
    elif bias is not None:
        for dim, size in zip((-1, -2), (n, m)):
            is_broadcast = len(bias.get_size()) < -dim or bias.get_size()[dim] == 1
            bias = bias if is_broadcast else mm_padding.append_zeros(bias, dim, size)
    result = _create_dot(bias, mm_padding.pad_operand(a, (m, k)), mm_padding.pad_operand(b, (k, n)), alpha, beta)
    if accumulator is not None:
        ir.MutationLayoutSHOULDREMOVE.realize_into(result, accumulator, unsafe_alias=True)
        return remove_padding(accumulator, shape)
    _realize_contiguous(result)
    for operand in node.all_input_nodes:
        mm_padding.add_dependencies(result, operand.meta.get(_DEPENDENCIES_KEY, ()))
    return remove_padding(result, shape)


def _create_dot(bias: ir.TensorBox | None, a: ir.TensorBox, b: ir.TensorBox, alpha: Any, beta: Any) -> ir.TensorBox:
    shape, has_bias = [*a.get_size()[:-1], b.get_size()[-1]], bias is not None
    load_left, load_right = a.make_loader(), b.make_loader()
    load_bias = inductor_lowering.expand(_realize_input(bias), shape).make_loader() if has_bias else None

    def load_terms(index: Sequence[sympy.Expr], reduction_index: Sequence[sympy.Expr]) -> Any:
        *batch, row, column = index
        operands = load_left([*batch, row, *reduction_index]), load_right([*batch, *reduction_index, column])
        if alpha == 1 and not has_bias:
            return operands
        bias_term = load_bias(index) if load_bias else _load_scalar(0)
        return *operands, _load_scalar(alpha), _load_scalar(beta if has_bias else 0), bias_term

    return _create_reduction(a, shape, load_terms)


def _create_reduction(a: ir.TensorBox, shape: Sequence[sympy.Expr], load_terms: Callable[..., Any]) -> ir.TensorBox:
    reduction = ir.Reduction(
        device=a.get_device(),
        dtype=torch.int32 if a.get_dtype() == torch.int8 else a.get_dtype(),
        inner_fn=load_terms,
        ranges=shape,
        reduction_ranges=[a.get_size()[-1]],
        reduction_type="dot",
        src_dtype=a.get_dtype(),
        reduction_hint=ReductionHint.DEFAULT,
    )
    return ir.TensorBox.create(reduction)


def _lower_int8_matmul(a: ir.TensorBox, b: ir.TensorBox) -> ir.TensorBox | None:
    (m, k), n = a.get_size(), b.get_size()[1]
    if a.get_dtype() != torch.int8 or b.get_dtype() != torch.int8 or 0 in (m, k, n):
        return None
    if k == 1:
        return inductor_lowering.mul(*(inductor_lowering.to_dtype(x, torch.int32) for x in (a, b)))
    return _realize_contiguous(_create_dot(None, _require_unit_stride(a), _require_unit_stride(b), 1, 1))


@inductor_lowering.register_lowering(grouped_matmul, type_promotion_kind=None)
def _lower_grouped_matmul(a: ir.TensorBox, b: ir.TensorBox, offsets: ir.TensorBox) -> ir.TensorBox:
    group_count = sympy.Integer(V.graph.sizevars.guard_int(b.get_size()[0]))
    load_left, load_right = (_require_unit_stride(x).make_loader() for x in (a, b))
    offsets = _realize_input(offsets)
    if offsets.get_layout().offset != 0 or offsets.get_stride()[0] != 1:
        offsets = _realize_contiguous(inductor_lowering.clone(offsets))
    boundaries = offsets.get_name(), group_count, group_count, sympy.S.One

    def load_terms(index: Sequence[sympy.Expr], reduction_index: Sequence[sympy.Expr]) -> Any:
        row, column = index
        first = ops.constant(0, torch.int32)
        group = ops.bucketize(ops.index_expr(row, torch.int64), boundaries, first, torch.int32, True)
        group = ops.minimum(group, ops.constant(int(group_count) - 1, torch.int32))
        matrix = ops.indirect_indexing(group, group_count, check=False, wrap_neg=False)
        return load_left([row, *reduction_index]), load_right([matrix, *reduction_index, column])

    return _realize_contiguous(_create_reduction(a, [a.get_size()[0], b.get_size()[2]], load_terms))


@inductor_lowering.register_lowering(run_after, type_promotion_kind=None)
def _lower_run_after(x: ir.TensorBox, dependencies: Sequence[ir.TensorBox]) -> ir.TensorBox:
    for dependency in dependencies:
        dependency.realize()
    V.graph.current_node.meta[_DEPENDENCIES_KEY] = [dependency.get_name() for dependency in dependencies]
    return x


LOWERINGS: dict[Any, Callable[..., Any]] = {
    aten.mm.default: partial(lower_matmul, None),
    aten.bmm.default: partial(lower_matmul, None),
    aten.addmm.default: lower_matmul,
    aten.baddbmm.default: lower_matmul,
    aten._int_mm.default: _lower_int8_matmul,
}
