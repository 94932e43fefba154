"""Gives a matmul of few rows and an int8 weight with per-channel scales to the vendor's operator.

On 910B a template would pass each converted tile to the cube cores through global memory, which is slower than
converting the whole weight first.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, guard_or_false

from .. import target
from ..codegen.ir.ops import HALF_TYPES
from ..codegen.planning.matmul_selection import get_gemm_backends
from ..vendor_ops import UnsupportedArguments
from ..vendor_ops.matmul import MAX_CONTIGUOUS_SIZE
from ..vendor_ops.registry import require
from .inlining import Inliner
from .matmul_templates import estimate_bounds
from .nodes import get_example, has_shape, is_on_target_device
from .private_formats import may_be_private
from .vendor_matmuls import is_column_major, prepare_operand

aten, prims = torch.ops.aten, torch.ops.prims


class _QuantizedWeight(NamedTuple):
    values: Node
    scale: Node | None
    is_transposed: bool  # whether the matmul reads the transpose of `values`


def _find_scale(product: Node, operand: Node, shape: list[Any]) -> Node | None:
    """Return the other factor of `product` if it has `shape`, without leading ones, and the dtype of `operand`."""
    others = [x for x in product.args if x is not operand] if product.target is aten.mul.Tensor else []
    if len(others) != 1 or not isinstance(scale := get_example(others[0]), Tensor):
        return None
    is_vector = has_shape(others[0], shape) or (shape[0] == 1 and has_shape(others[0], shape[1:]))
    return others[0] if is_vector and scale.dtype == get_example(operand).dtype else None


def _is_int8_conversion(node: Any) -> bool:
    is_conversion = getattr(node, "target", None) is prims.convert_element_type.default
    return is_conversion and get_example(node.args[0]).dtype == torch.int8 and get_example(node).dim() == 2


def _match_weight(node: Node) -> _QuantizedWeight | None:
    is_transposed = node.target is aten.permute.default and list(node.args[1]) == [1, 0]
    source = node.args[0] if is_transposed else node
    if _is_int8_conversion(source):
        return _QuantizedWeight(source.args[0], None, is_transposed)
    column_count = get_example(node).shape[1]
    for conversion in filter(_is_int8_conversion, source.args):
        scale = _find_scale(source, conversion, [column_count, 1] if is_transposed else [1, column_count])
        if scale is not None and has_shape(conversion, get_example(source).shape):
            return _QuantizedWeight(conversion.args[0], scale, is_transposed)
    return None


def _multiply(x: Tensor, weight: Tensor, scale: Tensor | None, is_transposed: bool, bias: Tensor | None) -> Tensor:
    weight = weight.mT if is_transposed else weight
    is_supported = all(guard_or_false(size <= MAX_CONTIGUOUS_SIZE) for size in weight.shape)
    require(is_supported, f"K and N of at most {MAX_CONTIGUOUS_SIZE}")
    if bias is not None:
        require(bias.dim() == 1 and guard_or_false(bias.shape[0] == weight.shape[1]), "a bias for each column")
        bias = (bias.float() if x.dtype == torch.bfloat16 else bias).contiguous()
    return torch.ops.npu.npu_weight_quant_batchmatmul(
        prepare_operand(x, False),
        prepare_operand(weight, is_column_major(weight)),
        x.new_ones(1) if scale is None else scale.flatten().contiguous(),
        bias=bias,
    )


def _replace_matmul(matmul: Node, inliner: Inliner) -> None:
    *bias, x, right = matmul.args
    value, weight = get_example(matmul), _match_weight(right)
    if value.dtype not in HALF_TYPES or matmul.kwargs or weight is None or not target.get_chip(value.device).is_ascend:
        return
    dot_seconds, memory_seconds = estimate_bounds(*get_example((x, right)))
    if dot_seconds > memory_seconds or may_be_private(weight.values):
        return
    result = matmul
    if weight.scale is None and not bias and len(matmul.users) == 1:
        (user,) = matmul.users
        if (scale := _find_scale(user, matmul, [1, value.shape[1]])) is not None:
            result, weight = user, weight._replace(scale=scale)
    inliner.replace(result, _multiply, (x, *weight, *(bias or [None])))


def _dequantize_and_multiply(x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    return x @ (weight.to(x.dtype) * scale.to(x.dtype).unsqueeze(1)).t()


def route_int8_weights(graph: Graph, is_excluded: Callable[[Node], bool]) -> None:
    inliner = Inliner()
    for node in graph.find_nodes(op="call_function", target=aten._weight_int8pack_mm.default):
        if is_on_target_device(node) and not is_excluded(node):
            inliner.replace(node, _dequantize_and_multiply, node.args)
    for operator in (aten.mm.default, aten.addmm.default) if "ATEN" in get_gemm_backends() else ():
        for node in graph.find_nodes(op="call_function", target=operator):
            try:
                if is_on_target_device(node) and not is_excluded(node):
                    _replace_matmul(node, inliner)
            except (UnsupportedArguments, GuardOnDataDependentSymNode):
                continue  # a kernel converts the weight
