"""Matmuls that go to the vendor's library: grouped, int8, and with a weight in a private format."""

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, assert_no_scalar_loops, check, fresh_compile, run_step
from torch._inductor import config as inductor_config
from torch.testing import assert_close

import torch_npu
from torch_npu._inductor import config, report

pytestmark = pytest.mark.skipif(DEVICE != "npu", reason="the vendor's operators need an npu")
FRACTAL_NZ = 29


def get_eager_names(calls):
    return [call.name.split(".")[1] for call in calls if call.kind == "eager"]


def multiply_groups(x, weight, offsets):
    return torch.cat([rows @ matrix for rows, matrix in zip(x.tensor_split(offsets[:-1].tolist()), weight)])


@pytest.mark.parametrize("transposed", ["", "x", "weight"])
def test_grouped_matmul_and_its_gradients(transposed):
    x = torch.randn(16, 24).mT if transposed == "x" else torch.randn(24, 16)
    weight = torch.randn(4, 32, 16).mT if transposed == "weight" else torch.randn(4, 16, 32)
    offsets = torch.tensor([0, 8, 8, 24], dtype=torch.int32)  # two groups are empty
    inputs = x.bfloat16().requires_grad_(), weight.bfloat16().requires_grad_(), offsets
    with fresh_compile() as calls:
        actual, _ = run_step(torch.compile(lambda *x: torch._grouped_mm(*x), fullgraph=True), inputs, DEVICE)
    assert_close([result.cpu() for result in actual], run_step(multiply_groups, inputs, "cpu")[0])
    assert get_eager_names(calls) == ["npu_grouped_matmul"] * 3


@pytest.mark.parametrize(
    "dtype, backends", [(torch.bfloat16, "ATEN"), (torch.float32, "ATEN"), (torch.float32, "TRITON")]
)
def test_experts_of_transformers(dtype, backends):
    """In float32, transformers calls its own loop over the experts."""
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeSparseMoeBlock

    sizes = {"hidden_size": 32, "moe_intermediate_size": 16, "num_experts": 16, "num_experts_per_tok": 2}
    layer = Qwen3MoeSparseMoeBlock(Qwen3MoeConfig(**sizes, norm_topk_prob=True, experts_implementation="grouped_mm"))
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    layer.to(DEVICE, dtype).requires_grad_(dtype == torch.float32)
    x = torch.randn(1, 5, 32).to(DEVICE, dtype)  # 10 rows for 16 experts

    def run_layer(function):
        result = function(x)
        return result, *(torch.autograd.grad(result.square().sum(), layer.parameters()) if result.requires_grad else ())

    with fresh_compile() as calls, config.patch(emulator_compiles=False):
        actual = run_layer(torch.compile(layer, fullgraph=True, options={"max_autotune_gemm_backends": backends}))
    tolerance = 0.03 if dtype == torch.bfloat16 else 1e-4
    assert_close(actual, run_layer(layer), atol=tolerance, rtol=tolerance)
    assert set(get_eager_names(calls)) - {"scatter"} == {"npu_grouped_matmul"}
    assert any("group_end" in call.kernel.source.code for call in calls if call.kernel) == (backends == "TRITON")
    if dtype == torch.bfloat16:
        assert_no_scalar_loops(calls)


def test_histogram_of_integers_ignores_values_outside_its_bins():
    def count(values, histc=torch.histc):
        counts = histc(values, 6, -2, 3)
        return counts, counts.cumsum(0)

    values = torch.cat([torch.randint(-4, 6, (100,)), torch.tensor([2**32, -(2**32)])])
    check(count, values, reference_fn=lambda x: count(x, lambda x, *bins: x.double().histc(*bins).long()))


INT8_EPILOGUES = {
    "none": lambda product, rows, columns: product,
    "scales": lambda product, rows, columns: (product * rows * columns).bfloat16(),
    "outer_product": lambda product, rows, columns: (product.float() * (rows * columns)).half(),
    "bias": lambda product, rows, columns: (columns * product * rows + columns).bfloat16(),
    "reshaped": lambda product, rows, columns: (product.view(2, 12, 32) * rows.view(2, 12, 1) * columns).bfloat16(),
    "columns_only": lambda product, rows, columns: (product * columns).half(),
    "float32": lambda product, rows, columns: product * rows * columns,
    "scale_after_bias": lambda product, rows, columns: ((product * rows + columns) * columns).bfloat16(),
    "shared": lambda product, rows, columns: ((product * rows * columns).bfloat16(), product),
}


@pytest.mark.parametrize("name", INT8_EPILOGUES)
@inductor_config.patch(max_autotune_gemm_backends="ATEN")
def test_int8_matmul(name):
    def compute_linear(x, weight, rows, columns):
        return INT8_EPILOGUES[name](torch._int_mm(x, weight.t()), rows, columns)

    x, weight = (torch.randint(-128, 128, (count, 64), dtype=torch.int8) for count in (24, 32))
    inputs = x, weight, torch.rand(24, 1) / 8, torch.rand(32) / 8
    run = check(compute_linear, *inputs, eager=["npu_quant_matmul"], expect_kernel=False, dynamic=name == "reshaped")
    assert get_eager_names(run.calls) == ["npu_quant_matmul"]
    assert (len(run.calls) == 1) == (name in ("scales", "outer_product", "bias", "reshaped"))
    if run.get_calls("triton"):
        assert_no_scalar_loops(run.calls)


@inductor_config.patch(max_autotune_gemm_backends="ATEN")
def test_projections_share_their_quantized_input():
    def project(x, scales, *weights):
        quantized, row_scales = (x * 20).to(torch.int8), x[:, :1].abs()
        return [(torch._int_mm(quantized, weight.t()) * row_scales * scales).bfloat16() for weight in weights]

    weights = [torch.randint(-128, 128, (32, 64), dtype=torch.int8) for _ in range(3)]
    run = check(project, torch.randn(24, 64), torch.rand(32), *weights, eager=["npu_quant_matmul"])
    assert sum(len(call.writes) for call in run.get_calls("triton")) == 2


def test_quantized_operators_match_dequantized_matmuls():
    x, weight = torch.randn(6, 32).bfloat16(), torch.randint(-128, 128, (2, 32, 16), dtype=torch.int8)
    scales = torch.rand(2, 16).bfloat16()
    dequantized = weight * scales[:, None].float()
    npu_x, npu_weight, npu_scales = (tensor.to(DEVICE) for tensor in (x, weight, scales))
    actual = torch_npu.npu_weight_quant_batchmatmul(npu_x, npu_weight[0], npu_scales[0])
    assert_close(actual.cpu().float(), x.float() @ dequantized[0], atol=4, rtol=0.01)
    quantized, row_scales = torch_npu.npu_dynamic_quant(npu_x)
    (actual,) = torch_npu.npu_grouped_matmul(
        [quantized],
        [npu_weight],
        scale=[npu_scales],
        per_token_scale=[row_scales],
        group_list=torch.tensor([2, 4], device=DEVICE),
        group_list_type=1,
        group_type=0,
        split_item=2,
        output_dtype=torch.bfloat16,
    )
    expected = multiply_groups((quantized * row_scales[:, None]).cpu(), dequantized, torch.tensor([2, 6]))
    assert_close(actual.cpu(), expected.bfloat16())


def compute_linear_gelu(x, weight):
    return F.gelu(F.linear(x, weight))


@inductor_config.patch(max_autotune_gemm_backends="TRITON")
def test_private_weight_stays_with_the_library(tmp_path, monkeypatch):
    """The graph caches are on, and Dynamo is not reset between the formats."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    torch._dynamo.reset()
    x, weight = torch.randn(16, 32).half().to(DEVICE), torch.randn(48, 32).half().to(DEVICE)
    compiled = torch.compile(compute_linear_gelu, fullgraph=True)
    for operand, eager_names in (weight, []), (torch_npu.npu_format_cast(weight, FRACTAL_NZ), ["mm"]):
        with report.record_calls() as calls:
            assert_close(compiled(x, operand), compute_linear_gelu(x, weight), atol=0.01, rtol=0.01)
        assert get_eager_names(calls) == eager_names and calls


@pytest.mark.parametrize("returns_cast", [False, True])
def test_format_cast_in_a_graph(returns_cast):
    def multiply(x, weight, cast=torch_npu.npu_format_cast):
        weight = cast(weight, FRACTAL_NZ)
        return (x @ weight).relu(), weight if returns_cast else None

    inputs = torch.randn(16, 32, requires_grad=True), torch.randn(32, 48, requires_grad=True)
    allowed = ["format_cast", "mm"] if returns_cast else []
    run = check(multiply, *inputs, eager=allowed, reference_fn=lambda *x: multiply(*x, lambda weight, _: weight + 0))
    assert not returns_cast or torch_npu.get_npu_format(run.outputs[1]) == FRACTAL_NZ
