"""Reference forms of the quantized and grouped matmuls, and the weighted sum that follows a layer of experts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .quantization import round_and_saturate
from .registry import DTYPE_CODES, Fusion, define, differentiate, require, require_floats

# The vendor's documented limits, and the values of `group_type` and `split_item`.
MAX_CONTIGUOUS_SIZE = 65535
MAX_GROUP_COUNT = 1024
GROUP_ROWS, GROUP_CONTRACTION = 0, 2
SINGLE_RESULT = 2


def _multiply(left: Tensor, right: Tensor) -> Tensor:
    """Return the product in float32 or, exactly, in int32."""
    if left.is_floating_point():
        return left.float() @ right.float()
    return (left.double() @ right.double()).int()


def _apply_scales(product: Tensor, scale: Tensor | None, row_scale: Tensor | None, bias: Tensor | None) -> Tensor:
    """An integer `bias` is added before the scales, and a floating-point one after them."""
    if bias is not None and not bias.is_floating_point():
        product, bias = product + bias, None
    if scale is not None:
        require_floats(scale)
        product = product * scale.float()
    if row_scale is not None:
        product = product * row_scale.unsqueeze(-1)
    return product if bias is None else product + bias.float()


@define(
    "npu_quant_matmul(Tensor x1, Tensor x2, Tensor scale, *, Tensor? offset=None, Tensor? pertoken_scale=None,"
    " Tensor? bias=None, int? output_dtype=None) -> Tensor"
)
def quant_matmul(
    x1: Tensor, x2: Tensor, scale: Tensor, pertoken_scale: Tensor | None, bias: Tensor | None, output_dtype: int | None
) -> Tensor:
    dtype = torch.int8 if output_dtype is None else DTYPE_CODES.get(output_dtype)
    require(x1.dtype == x2.dtype == torch.int8, f"int8 operands, but got {x1.dtype} and {x2.dtype}")
    require(scale.dim() == 1, f"a 1-d scale, but its shape is {tuple(scale.shape)}")
    require(dtype in (torch.int8, torch.int32, torch.float16, torch.bfloat16), "an int8, int32 or half output_dtype")
    if pertoken_scale is not None:
        require(pertoken_scale.dtype == torch.float32 and pertoken_scale.dim() == 1, "a 1-d float32 pertoken_scale")
    result = _apply_scales(_multiply(x1, x2), None if dtype == torch.int32 else scale, pertoken_scale, bias)
    return (round_and_saturate(result, dtype) if dtype == torch.int8 else result).to(dtype)


@define(
    "npu_weight_quant_batchmatmul(Tensor x, Tensor weight, Tensor antiquant_scale, Tensor? antiquant_offset=None,"
    " Tensor? quant_scale=None, Tensor? quant_offset=None, Tensor? bias=None, int antiquant_group_size=0) -> Tensor"
)
def weight_quant_matmul(
    x: Tensor,
    weight: Tensor,
    antiquant_scale: Tensor,
    antiquant_offset: Tensor | None,
    bias: Tensor | None,
    antiquant_group_size: int,
) -> Tensor:
    require_floats(x, antiquant_scale)
    require(weight.dtype == torch.int8, f"an int8 weight, but got {weight.dtype}")

    def expand_groups(parameter: Tensor) -> Tensor:
        if not antiquant_group_size:
            return parameter.float()
        return parameter.float().repeat_interleave(antiquant_group_size, 0)[: weight.shape[0]]

    shifted = weight if antiquant_offset is None else weight + expand_groups(antiquant_offset)
    dequantized = (shifted * expand_groups(antiquant_scale)).to(x.dtype)
    return _apply_scales(_multiply(x, dequantized), None, None, bias).to(x.dtype)


def _allocate_grouped_result(
    x: Sequence[Tensor], weight: Sequence[Tensor], group_list: Tensor | None, output_dtype: int | None, **options: Any
) -> list[Tensor]:
    require(len(x) == len(weight) == 1 and options["split_item"] in (2, 3), "one x, one weight and split_item=2 or 3")
    require(options["group_list_type"] in (0, 1), f"group_list_type=0 or 1, but got {options['group_list_type']}")
    require(group_list is not None and group_list.dtype == torch.int64, "an int64 tensor as group_list")
    assert group_list is not None
    (left,), (right,), group_count = x, weight, group_list.shape[0]
    require(left.dtype == right.dtype, f"operands of one dtype, but got {left.dtype} and {right.dtype}")
    dtype = left.dtype if output_dtype is None else DTYPE_CODES[output_dtype]
    require(dtype != torch.int8, "an output_dtype other than int8")
    if options["group_type"] == GROUP_ROWS:
        require(right.dim() == 3 and right.shape[0] == group_count, f"a 3-d weight with {group_count} groups")
        return [left.new_empty((left.shape[0], right.shape[2]), dtype=dtype)]
    require(options["group_type"] == GROUP_CONTRACTION and right.dim() == 2, "group_type=0, or 2 with a 2-d weight")
    return [left.new_empty((group_count, left.shape[0], right.shape[1]), dtype=dtype)]


@define(
    "npu_grouped_matmul(Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None, Tensor[]? scale=None,"
    " Tensor[]? per_token_scale=None, Tensor? group_list=None, int? split_item=0, int? group_type=None,"
    " int? group_list_type=0, int? output_dtype=None) -> Tensor[]",
    allocate=_allocate_grouped_result,
)
def grouped_matmul(
    x: Sequence[Tensor],
    weight: Sequence[Tensor],
    bias: Sequence[Tensor] | None,
    scale: Sequence[Tensor] | None,
    per_token_scale: Sequence[Tensor] | None,
    group_list: Tensor,
    split_item: int,
    group_type: int,
    group_list_type: int,
    output_dtype: int | None,
) -> list[Tensor]:
    """The rows after the last group are undefined. Here they are NaN, which exposes a program that reads them."""
    options = {"split_item": split_item, "group_type": group_type, "group_list_type": group_list_type}
    (result,) = _allocate_grouped_result(x, weight, group_list, output_dtype, **options)
    (left,), (right,) = x, weight
    if group_type == GROUP_ROWS:
        require(left.is_contiguous(), "a contiguous x with group_type=0")
    else:
        require(left.mT.is_contiguous() and right.is_contiguous(), "a transposed x with group_type=2")
    result.fill_(torch.nan if result.is_floating_point() else 0)
    ends = (group_list.cumsum(0) if group_list_type else group_list).tolist()
    for index, rows in enumerate(map(slice, [0, *ends], ends)):
        if group_type == GROUP_CONTRACTION:
            result[index] = _multiply(left[:, rows], right[rows])
        else:
            result[rows] = _apply_scales(
                _multiply(left[rows], right[index]),
                scale[0][index] if scale else None,
                per_token_scale[0][rows] if per_token_scale else None,
                bias[0][index] if bias else None,
            )
    return [result]


@define(
    "npu_moe_token_unpermute(Tensor permuted_tokens, Tensor sorted_indices, Tensor? probs=None,"
    " bool padded_mode=False, int[]? restore_shape=None) -> Tensor",
    Fusion.KERNEL,
    differentiate("npu_moe_token_unpermute", "permuted_tokens", "probs"),
)
def unpermute_tokens(permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor | None) -> Tensor:
    require_floats(permuted_tokens)
    require(permuted_tokens.dim() == 2 and sorted_indices.dim() == 1, "2-d permuted_tokens and 1-d sorted_indices")
    require(sorted_indices.shape[0] == permuted_tokens.shape[0], "one index for each row of permuted_tokens")
    if probs is None:
        return permuted_tokens[sorted_indices].contiguous()
    rows = permuted_tokens[sorted_indices.reshape(probs.shape)].float()
    return (rows * probs.float().unsqueeze(-1)).sum(1).to(permuted_tokens.dtype).contiguous()
