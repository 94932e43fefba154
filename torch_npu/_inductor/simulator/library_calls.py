"""Estimates a library operator at its floor."""

from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils import _pytree as pytree
from torch.utils.flop_counter import flop_registry

from ..target.chips import AscendChip
from .records import Estimate, estimate_at_floor, get_flop_weight

_VENDOR_MATMULS = ("npu::npu_grouped_matmul", "npu::npu_quant_matmul", "npu::npu_weight_quant_batchmatmul")


def list_tensors(value: Any) -> list[torch.Tensor]:
    return list({id(x): x for x in pytree.tree_leaves(value) if isinstance(x, torch.Tensor)}.values())


def _count_bytes(tensor: torch.Tensor) -> int:
    return min(tensor.numel() * tensor.element_size(), tensor.untyped_storage().nbytes())


def has_products(op: OpOverload) -> bool:
    return op.overloadpacket in flop_registry or op.name() in _VENDOR_MATMULS


def _count_flops(op: OpOverload, args: Any, kwargs: Any, result: Any) -> float:
    if op.name() in _VENDOR_MATMULS:
        left, right = list_tensors(args[0])[0], list_tensors(args[1])[0]
        return 2 * left.numel() * right.shape[-1] * get_flop_weight(left.element_size())
    options = {name: value for name, value in kwargs.items() if name != "out"}
    return flop_registry[op.overloadpacket](*args, **options, out_val=result) if has_products(op) else 0


def estimate_library_call(op: OpOverload, args: Any, kwargs: Any, result: Any, chip: AscendChip) -> Estimate:
    """Charge each operand and result once, or the matrix products if they take longer."""
    byte_count = sum(map(_count_bytes, list_tensors((args, kwargs, result))))
    return estimate_at_floor(str(op), chip, byte_count, _count_flops(op, args, kwargs, result))
