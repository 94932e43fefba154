"""Decides whether a grouped or an int8 matmul becomes a template.

The library's operators for them take no `out` argument, so a fused kernel cannot be turned back into their calls. The
decision therefore precedes fusion, and knows only whether the result has a consumer that could become an epilogue.
"""

import torch
from torch import Tensor
from torch.fx import Node

from .. import target
from ..codegen.planning.cost_model import LAUNCH_SECONDS
from ..codegen.planning.heuristics import get_heuristics
from ..codegen.planning.matmul_selection import MIN_TEMPLATE_SPEEDUP, get_gemm_backends
from .nodes import get_example, get_hint


@torch.library.custom_op("npu_inductor::grouped_matmul", mutates_args=())
def _grouped_matmul(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    """Multiply each range of rows of `left` by its matrix of `right`. Rows after the last range are unspecified."""
    groups = left.tensor_split(offsets[:-1].tolist())
    return torch.cat([rows @ matrix for rows, matrix in zip(groups, right, strict=True)])


_grouped_matmul.register_fake(lambda left, right, offsets: left.new_empty(left.shape[0], right.shape[2]))
grouped_matmul = torch.ops.npu_inductor.grouped_matmul.default


def estimate_bounds(left: Tensor, right: Tensor) -> tuple[float, float]:
    """Return the seconds of the products, and those of reading the operands. `right` may hold one matrix per group."""
    (m, k), n, chip = map(get_hint, left.shape), get_hint(right.shape[-1]), target.get_chip(left.device)
    matrix_count = min(get_hint(right.shape[0]), m) if right.dim() == 3 else 1
    byte_count = m * k * left.element_size() + matrix_count * k * n * right.element_size()
    return 2 * m * k * n / get_heuristics(chip).cost_model.get_dot_flops(left.dtype), byte_count / chip.memory_bandwidth


def prefers_template(matmul: Node, result: Node, has_epilogue: bool) -> bool:
    """`result` is the last node that the library's call would compute."""
    if not (backends := get_gemm_backends()) >= {"TRITON", "ATEN"}:
        return "TRITON" in backends
    left, right, value = get_example((*matmul.args[:2], result))
    chip, (dot_seconds, memory_seconds) = target.get_chip(left.device), estimate_bounds(left, right)
    if not chip.is_ascend and memory_seconds > dot_seconds:
        return True  # the library's tiles are made for many rows, and it prepares them in another launch
    result_seconds = get_hint(value.numel()) * value.element_size() / chip.memory_bandwidth
    library_seconds = max(dot_seconds, memory_seconds + result_seconds) + LAUNCH_SECONDS
    library_seconds += has_epilogue * (2 * result_seconds + LAUNCH_SECONDS)
    template_seconds = max(dot_seconds / chip.template_efficiency, memory_seconds + result_seconds) + LAUNCH_SECONDS
    return library_seconds >= MIN_TEMPLATE_SPEEDUP * template_seconds
