"""Replaces grouped and int8 matmuls by the vendor's operators, or leaves them to templates.

In eager mode on an NPU, `torch._grouped_mm` reads its offsets on the host and calls one matmul for each group, and
`torch._int_mm` runs on the CPU.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, guard_or_false, guard_or_true

from .. import target
from ..vendor_ops import UnsupportedArguments, bind_arguments
from ..vendor_ops.matmul import GROUP_CONTRACTION, GROUP_ROWS, MAX_CONTIGUOUS_SIZE, MAX_GROUP_COUNT, SINGLE_RESULT
from ..vendor_ops.registry import require, require_floats
from .inlining import Inliner
from .matmul_templates import grouped_matmul, prefers_template
from .nodes import get_example, has_shape, is_on_target_device
from .private_formats import may_be_private
from .vendor_fusion import MATMULS

aten, prims = torch.ops.aten, torch.ops.prims
_HALF_DTYPES = (torch.float16, torch.bfloat16)
_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.reshape.default)


def is_column_major(matrix: Tensor) -> bool:
    return matrix.mT.is_contiguous() and not matrix.is_contiguous()


def prepare_operand(matrix: Tensor, is_transposed: bool) -> Tensor:
    """Return `matrix` as a dense row-major matrix or, if `is_transposed`, a column-major one."""
    stored = matrix.mT if is_transposed else matrix
    require(guard_or_true(stored.numel() > 0), "operands that are not empty")
    require(guard_or_false(stored.shape[-1] <= MAX_CONTIGUOUS_SIZE), f"rows of at most {MAX_CONTIGUOUS_SIZE} elements")
    return stored.contiguous().mT if is_transposed else stored.contiguous()


def _multiply_groups(left: Tensor, right: Tensor, offsets: Tensor | None) -> Tensor:
    """Compute `torch._grouped_mm`."""
    require_floats(left, right)
    if offsets is None:
        return left.bmm(right)
    if left.dim() == 3:  # the groups are ranges of columns
        return _multiply_groups(right.mT, left.mT, offsets).mT.contiguous()
    require(0 < offsets.shape[0] <= MAX_GROUP_COUNT, f"at most {MAX_GROUP_COUNT} groups")
    groups_rows = right.dim() == 3
    return torch.ops.npu.npu_grouped_matmul(
        [prepare_operand(left, not groups_rows)],
        [prepare_operand(right, groups_rows and is_column_major(right))],
        group_list=offsets.long().contiguous(),
        split_item=SINGLE_RESULT,
        group_type=GROUP_ROWS if groups_rows else GROUP_CONTRACTION,
        group_list_type=0,
    )[0]


def _multiply_groups_by_template(left: Tensor, right: Tensor, offsets: Tensor | None) -> Tensor:
    require_floats(left, right)
    require(offsets is not None and (left.dim(), right.dim()) == (2, 3), "groups of rows")
    require(all(guard_or_true(size > 1) for size in (*left.shape, *right.shape)), "no dimension of size 0 or 1")
    return grouped_matmul(left, right, offsets)


def _multiply_groups_and_zero_remainder(
    left: Tensor, right: Tensor, offsets: Tensor, multiply: Callable[..., Tensor] = _multiply_groups
) -> Tensor:
    """Like `multiply`, but the rows after the last group are zeros."""
    is_grouped = torch.arange(left.shape[0], device=left.device, dtype=offsets.dtype) < offsets[-1]
    return torch.where(is_grouped.unsqueeze(-1), multiply(left, right, offsets), 0)


def _differentiate_groups(left: Tensor, right: Tensor, offsets: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    grad_left = _multiply_groups_and_zero_remainder(grad, right.mT, offsets)
    if is_column_major(right):
        return grad_left, _multiply_groups(grad.mT, left, offsets).mT
    return grad_left, _multiply_groups(left.mT, grad, offsets)


# When it is compiled, transformers replaces `torch._grouped_mm` by these loops for every dtype but bfloat16.
_TRANSFORMERS_FORWARD = "transformers.grouped_mm_fallback.default"
_TRANSFORMERS_BACKWARD = "transformers.grouped_mm_fallback_backward.default"


@dataclass(frozen=True)
class _Epilogue:
    """The operations from an int8 matmul to `result`, all of which the vendor's operator can apply."""

    result: Node
    row_scale: Node | None = None
    column_scale: Node | None = None
    bias: Node | None = None
    reshaped_size: Any = None  # the argument of the last reshape

    def _is_column_vector(self, operand: Node) -> bool:
        return has_shape(operand, [*[1] * (get_example(operand).dim() - 1), get_example(self.result).shape[-1]])

    def _add_scale(self, scale: Any) -> "_Epilogue | None":
        if self.bias or not _is_float_tensor(scale):
            return None
        is_scalar = has_shape(scale, [1] * get_example(scale).dim())
        if is_scalar or self._is_column_vector(scale):
            return None if self.column_scale else replace(self, column_scale=scale)
        if has_shape(scale, [*get_example(self.result).shape[:-1], 1]):
            return None if self.row_scale else replace(self, row_scale=scale)
        if scale.target is aten.mul.Tensor and (epilogue := self._add_scale(scale.args[0])):  # an outer product
            return epilogue._add_scale(scale.args[1])
        return None

    def extend(self) -> "_Epilogue | None":
        """Return this epilogue followed by the only user of `result`, or None if the operator cannot apply that."""
        if len(self.result.users) != 1:
            return None
        (user,), value = self.result.users, get_example(self.result)
        operands = [operand for operand in user.args if operand is not self.result]
        is_binary = len(operands) == 1 and not user.kwargs and not self._is_rounded()
        epilogue: _Epilogue | None = None
        if user.target in _RESHAPES:
            keeps_columns = has_shape(user, [*get_example(user).shape[:-1], value.shape[-1]])
            epilogue = replace(self, reshaped_size=user.args[1]) if keeps_columns else None
        elif user.target is prims.convert_element_type.default:
            # An explicit conversion to a half type rounds, so it ends the epilogue.
            epilogue = self if value.dtype not in _HALF_DTYPES and _is_float_tensor(user) else None
        elif is_binary and user.target is aten.mul.Tensor:
            epilogue = self._add_scale(operands[0])
        elif is_binary and user.target is aten.add.Tensor:
            is_bias = not self.bias and _is_float_tensor(operands[0]) and self._is_column_vector(operands[0])
            epilogue = replace(self, bias=operands[0]) if is_bias else None
        return epilogue and replace(epilogue, result=user)

    def _is_rounded(self) -> bool:
        node = self.result
        while node.target in _RESHAPES:
            node = node.args[0]
        return node.target is prims.convert_element_type.default and get_example(node).dtype in _HALF_DTYPES


def _is_float_tensor(operand: Any) -> bool:
    value = get_example(operand)
    return isinstance(value, Tensor) and value.device.type == "npu" and value.dtype in (*_HALF_DTYPES, torch.float32)


def _find_epilogues(matmul: Node) -> Iterator[_Epilogue]:
    """Yield the epilogues whose result has a dtype that the vendor's operator can return, shortest first."""
    epilogue: _Epilogue | None = _Epilogue(matmul)
    while epilogue:
        if epilogue.result is matmul or get_example(epilogue.result).dtype in _HALF_DTYPES:
            yield epilogue
        epilogue = epilogue.extend()


def _convert_vector(vector: Tensor | None, accepts_bfloat16: bool) -> Tensor | None:
    if vector is None:
        return None
    return (vector if accepts_bfloat16 and vector.dtype == torch.bfloat16 else vector.float()).flatten().contiguous()


def _multiply_quantized(
    left: Tensor,
    right: Tensor,
    row_scale: Tensor | None,
    column_scale: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype,
    reshaped_size: list[int] | None,
    rank: int,
) -> Tensor:
    require(left.dtype == right.dtype == torch.int8, "int8 operands")
    if column_scale is None:
        column_scale = left.new_ones(1, dtype=torch.float32)
    if row_scale is None and dtype == torch.float16:  # without one, the operator truncates the scales to 19 bits
        row_scale = left.new_ones(left.shape[0], dtype=torch.float32)
    result = torch.ops.npu.npu_quant_matmul(
        prepare_operand(left, False),
        prepare_operand(right, is_column_major(right)),
        _convert_vector(column_scale, dtype == torch.bfloat16),
        pertoken_scale=_convert_vector(row_scale, False),
        bias=_convert_vector(bias, dtype == torch.bfloat16),
        output_dtype=dtype,
    )
    result = result if reshaped_size is None else result.view(reshaped_size)
    return result[(None,) * (rank - result.dim())]  # a scale may broadcast it to more dimensions


class _Router:
    def __init__(self, is_generated: Callable[[Node], bool]) -> None:
        self.inliner, self.is_generated = Inliner(), is_generated

    def _prefers_template(self, matmul: Node, result: Node) -> bool:
        if any(map(may_be_private, matmul.all_input_nodes)):
            return False
        return prefers_template(matmul, result, self._saves_kernel(result))

    def _is_pointwise(self, node: Node) -> bool:
        is_conversion = node.target is prims.convert_element_type.default
        return self.is_generated(node) and (is_conversion or torch.Tag.pointwise in node.target.tags)

    def _saves_kernel(self, result: Node) -> bool:
        """Return whether pointwise operators follow `result`, and no later kernel could compute them instead."""
        epilogue, pending = set[Node](), list(result.users)
        while pending:
            if (node := pending.pop()) in epilogue:
                continue
            if node.target in _RESHAPES or self._is_pointwise(node):
                epilogue.add(node)
                pending += node.users
            elif self.is_generated(node) and node.target not in MATMULS:
                return False
        return any(map(self._is_pointwise, epilogue))

    def _try_replace(self, node: Node, function: Callable[..., Any], arguments: Sequence[Any]) -> bool:
        try:
            self.inliner.replace(node, function, arguments)
        except (UnsupportedArguments, GuardOnDataDependentSymNode):
            return False
        return True

    def _route_int8_matmul(self, matmul: Node) -> None:
        *_, epilogue = _find_epilogues(matmul)
        result = get_example(epilogue.result)
        operands = *matmul.args, epilogue.row_scale, epilogue.column_scale, epilogue.bias
        if not self._prefers_template(matmul, epilogue.result):
            options = result.dtype, epilogue.reshaped_size, result.dim()
            self._try_replace(epilogue.result, _multiply_quantized, (*operands, *options))

    def _route_grouped_matmul(self, matmul: Node, operands: Sequence[Any], is_ascend: bool) -> None:
        """If neither the template nor the vendor's operator applies, PyTorch's operator computes the result."""
        has_gpu_library = matmul.target is aten._grouped_mm.default and get_example(matmul).dtype == torch.bfloat16
        if get_example(operands[0]).dim() == 2 and self._prefers_template(matmul, matmul):
            implementations = [_multiply_groups_by_template, *[_multiply_groups] * is_ascend]
        elif is_ascend:
            implementations = [_multiply_groups, _multiply_groups_by_template]
        else:
            implementations = [] if has_gpu_library else [_multiply_groups_by_template]
        for multiply in implementations:
            if matmul.target is aten._grouped_mm.default:
                is_replaced = self._try_replace(matmul, multiply, operands)
            else:
                is_replaced = self._try_replace(matmul, _multiply_groups_and_zero_remainder, (*operands, multiply))
            if is_replaced:
                return

    def route(self, node: Node) -> None:
        is_ascend = target.get_chip(get_example(node.args[0]).device).is_ascend
        if node.target is aten._grouped_mm.default:
            left, right, offsets, bias, dtype = bind_arguments(node.target, node.args, node.kwargs).values()
            if bias is None and dtype in (None, get_example(left).dtype):
                self._route_grouped_matmul(node, (left, right, offsets), is_ascend)
        elif str(node.target) == _TRANSFORMERS_FORWARD:
            self._route_grouped_matmul(node, node.args, is_ascend)
        elif is_ascend and node.target is aten._int_mm.default:
            self._route_int8_matmul(node)
        elif is_ascend:
            self._try_replace(node, _differentiate_groups, node.args)


def route_matmuls(graph: Graph, is_generated: Callable[[Node], bool], is_excluded: Callable[[Node], bool]) -> None:
    """`is_generated` returns whether a node becomes generated code. A node that `is_excluded` is not changed."""
    router = _Router(is_generated)
    names = (str(aten._int_mm.default), str(aten._grouped_mm.default), _TRANSFORMERS_FORWARD, _TRANSFORMERS_BACKWARD)
    for node in list(graph.nodes):
        if str(node.target) in names and is_on_target_device(node) and not is_excluded(node):
            router.route(node)
