"""Templates for int8 matmuls, quantized weights and grouped matmuls."""

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, assert_no_scalar_loops, check, compare_with_eager, expose_data_races, fresh_compile
from torch._inductor import config as inductor_config
from torch.testing import assert_close

from torch_npu._inductor import config, target

BF16 = torch.bfloat16


@pytest.fixture
def force_templates():
    with inductor_config.patch(max_autotune_gemm_backends="TRITON"):
        yield


def create_int8(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def count_dots(calls):
    return [call.kernel.source.code.count("tl.dot(") if call.kind == "triton" else call.name for call in calls]


def multiply_int8(a, b):
    """CUDA's eager operator rejects most small shapes."""
    return torch._int_mm(a, b) if torch.compiler.is_compiling() else (a.cpu().int() @ b.cpu().int()).to(a.device)


def test_int8_swiglu_is_one_template(each_target, force_templates):
    def apply_swiglu(x, gate, up, rows, columns):
        gate, up = (multiply_int8(x, weight.t()) * rows * columns for weight in (gate, up))
        return (F.silu(gate) * up).bfloat16()

    scales = torch.rand(40, 1) / 200, torch.rand(72) / 200
    run = check(apply_swiglu, create_int8(40, 600), create_int8(72, 600), create_int8(72, 600), *scales)
    assert count_dots(run.calls) == [2]
    assert_no_scalar_loops(run.calls)


@pytest.mark.parametrize("m, k, n", [(1, 70, 33), (33, 70, 1), (5, 1, 7), (19, 9, 50), (16, 40_000, 32)])
def test_int8_product_is_exact(force_templates, m, k, n):
    a, b = create_int8(m, k), create_int8(k, n)
    a[0], b[:, 0] = -128, -127  # at the largest K, float32 cannot represent their product
    assert torch.equal(check(multiply_int8, a, b).outputs[0].cpu(), a.int() @ b.int())


def test_int8_matmul_with_a_transposed_left_operand(force_templates):
    check(lambda a, b: multiply_int8(a.t(), b), create_int8(200, 100), create_int8(200, 72))


def test_int8_matmul_with_an_unsupported_epilogue(force_templates):
    run = check(lambda a, b: multiply_int8(a, b.t()).cumsum(1), create_int8(24, 64), create_int8(40, 64))
    assert count_dots(run.calls) == [1, 0]


def test_pointwise_part_of_an_unsupported_epilogue_is_fused(force_templates):
    def apply_swiglu(x, gate, up):
        gate, up = (multiply_int8(x, weight.t()) / 2**14 for weight in (gate, up))
        return (F.silu(gate) * up).bfloat16().float().cumsum(1)

    run = check(apply_swiglu, create_int8(24, 64), create_int8(40, 64), create_int8(40, 64))
    assert count_dots(run.calls) == [2, 0] and "*bf16" in run.calls[0].kernel.source.signature.values()


def unpack_bytes(packed, scales):
    values = torch.stack([packed & 15, packed >> 4], -1).view(*scales.shape, -1)
    return ((values.to(scales.dtype) - 8) * scales[..., None]).flatten(1)


def unpack_words(packed, scales, zeros):
    """The layout of GPTQ: eight consecutive values along K in each int32, and K as the outer dimension."""
    shifts = torch.arange(0, 32, 4, device=packed.device, dtype=torch.int32)
    values = ((packed[:, None] >> shifts[:, None]) & 15).view(len(scales), -1, packed.shape[1])
    return ((values - zeros[:, None]) * scales[:, None]).flatten(0, 1).t()


INT4_WEIGHTS = {
    unpack_bytes: lambda: (create_int8(72, 160).view(torch.uint8), torch.rand(72, 5).to(BF16) / 8),
    unpack_words: lambda: (create_int8(36, 288).view(torch.int32), torch.rand(3, 72).to(BF16), create_int8(3, 72) & 15),
}


@pytest.mark.parametrize("unpack", INT4_WEIGHTS)
@pytest.mark.parametrize("row_count", [1, 12])
def test_int4_weight(each_chip, force_templates, unpack, row_count):
    weight = INT4_WEIGHTS[unpack]()
    x = torch.randn(row_count, unpack(*weight).shape[1]).to(BF16)
    run = check(lambda x, *weight: F.linear(x, unpack(*weight)).relu(), x, *weight)
    if row_count == 1 or not target.get_chip(DEVICE).is_ascend:
        assert count_dots(run.calls) == [row_count > 1]
    else:
        assert len(run.get_calls("library")) == 1


@pytest.mark.parametrize("unpack", INT4_WEIGHTS)
@inductor_config.patch(max_autotune_gemm_backends="ATEN")
def test_int4_weight_with_the_library(each_emitter, unpack):
    weight = INT4_WEIGHTS[unpack]()
    x = torch.randn(40, unpack(*weight).shape[1]).to(BF16)
    assert len(check(lambda x, *weight: F.linear(x, unpack(*weight)), x, *weight).get_calls("library")) == 1


def multiply_packed(x, weight, scale):
    return (
        torch._weight_int8pack_mm(x, weight, scale) if torch.compiler.is_compiling() else x @ weight.t().to(x) * scale
    )


INT8_WEIGHTS = {
    "scaled_weight": lambda x, weight, scale: F.linear(x, weight.to(x) * scale[:, None]),
    "scaled_result": lambda x, weight, scale: F.linear(x, weight.to(x)) * scale,
    "bias": lambda x, weight, scale: F.linear(x, weight.to(x) * scale[:, None], scale),
    "row_major": lambda x, weight, scale: x @ (scale * weight.to(x)),
    "operator": multiply_packed,
    "scaled_input": lambda x, weight, scale: F.linear(x, weight.to(x) * scale),
}


@pytest.mark.parametrize("name", INT8_WEIGHTS)
def test_int8_weight(name):
    inputs = torch.randn(8, 64).half(), create_int8(64, 64), torch.rand(64).half() / 16
    run = check(INT8_WEIGHTS[name], *inputs, eager=["npu_weight_quant_batchmatmul"], expect_kernel=False)
    if DEVICE == "npu":
        assert (count_dots(run.calls) == ["npu.npu_weight_quant_batchmatmul.default"]) == (name != "scaled_input")


def multiply_groups(x, weight, offsets):
    if torch.compiler.is_compiling():
        return torch._grouped_mm(x, weight, offsets)
    return torch.cat([rows @ matrix for rows, matrix in zip(x.tensor_split(offsets[:-1].tolist()), weight)])


def create_groups(*ends):
    return torch.randn(ends[-1], 40).to(BF16), torch.tensor(ends, dtype=torch.int32)


def test_grouped_swiglu_is_one_template(each_target, force_templates):
    def apply_experts(x, offsets, gate, up):
        return F.silu(multiply_groups(x, gate.mT, offsets)) * multiply_groups(x, up.mT, offsets)

    weights = [torch.randn(5, 280, 40).to(BF16) / 4 for _ in range(2)]
    run = check(apply_experts, *create_groups(0, 3, 3, 70, 71), *weights)
    assert count_dots(run.calls) == [2]
    assert_no_scalar_loops(run.calls)


@config.patch(emulator_compiles=False)
def test_grouped_matmul_with_a_dynamic_row_count(each_chip, force_templates):
    weight = torch.randn(3, 40, 24).to(BF16)
    run = check(multiply_groups, (groups := create_groups(5, 5, 36))[0], weight, groups[1], dynamic=True)
    x, offsets = create_groups(150, 299, 301)
    with torch.compiler.set_stance("fail_on_recompile"):
        compare_with_eager(run.compiled, multiply_groups, (x, weight, offsets))
    assert count_dots(run.calls) == [1]


@pytest.mark.parametrize(
    "epilogue, dot_counts",
    [
        (lambda y: y.float().softmax(-1), [1]),
        (lambda y: y.view(-1, 4, 24).sum(1), [1, 0]),
        (lambda y: y.sum(0), [1, 0]),
        (lambda y: y.mT.contiguous() + 1, [1]),
    ],
    ids=["row", "split_rows", "column", "transpose"],
)
@config.patch(emulator_compiles=False)
def test_grouped_matmul_with_other_epilogues(each_chip, force_templates, epilogue, dot_counts):
    weight = torch.randn(3, 40, 24).to(BF16)
    run = check(lambda x, offsets, w: epilogue(multiply_groups(x, w, offsets)), *create_groups(5, 5, 36), weight)
    assert count_dots(run.calls) == dot_counts


@config.patch(emulator_compiles=False)
def test_offsets_that_the_graph_computes(force_templates):
    def multiply_twice(x, weight, ends):
        equal_ends = torch.arange(12, 37, 12, dtype=torch.int32, device=x.device)
        return multiply_groups(x, weight, equal_ends) + multiply_groups(x, weight, ends.int()[3:])

    check(multiply_twice, torch.randn(36, 40).to(BF16), torch.randn(3, 40, 24).to(BF16), torch.arange(6, 37, 6))


@pytest.mark.parametrize("ends", [(4, 9, 20), (30, 2, 1000), (-5, 36, 36)])
def test_offsets_that_omit_rows_or_are_invalid_stay_in_bounds(each_chip, force_templates, ends):
    x, weight = torch.randn(36, 40).to(DEVICE, BF16), torch.randn(1, 40, 24).to(DEVICE, BF16)
    with fresh_compile() as calls, expose_data_races():
        result = torch.compile(multiply_groups)(x, weight.repeat(3, 1, 1), torch.tensor(ends).int().to(DEVICE))
    assert count_dots(calls) == [1]
    assert_close(result, x @ weight[0])
