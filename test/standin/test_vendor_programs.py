"""The definitions of the vendor's operators against its schemas and meta functions, and the calls that they save."""

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from vendor_cases import CASES

import torch_npu
from torch_npu._inductor.runtime.device_calls import count_device_calls
from torch_npu._inductor.runtime.inplace_operators import UNDECLARED_MUTATIONS, define_wrappers
from torch_npu._inductor.vendor_ops import DEFINITIONS, Fusion

FRACTAL_NZ = torch_npu.Format.FRACTAL_NZ


def create_tensor(*shape, dtype=torch.bfloat16, **options):
    return torch.empty(shape, dtype=dtype, device="npu", **options)


@pytest.mark.parametrize("name", DEFINITIONS)
def test_schema_is_a_subset_of_the_vendors(name):
    def describe_parameters(schema, is_keyword_only):
        parameters = [parameter for parameter in schema.arguments if parameter.kwarg_only == is_keyword_only]
        return [(x.name, str(x.type), x.default_value, x.alias_info is None) for x in parameters]

    schemas = torch._C.parse_schema(DEFINITIONS[name].schema), getattr(torch.ops.npu, name).default._schema
    positional, vendor_positional = (describe_parameters(schema, False) for schema in schemas)
    keywords, vendor_keywords = (describe_parameters(schema, True) for schema in schemas)
    assert positional == vendor_positional[: len(positional)]
    assert all(keyword in vendor_keywords for keyword in keywords)
    assert [str(x.type) for x in schemas[0].returns] == [str(x.type) for x in schemas[1].returns]


def describe_layouts(results):
    tensors = [x for x in pytree.tree_leaves(results) if isinstance(x, torch.Tensor)]
    return [(x.shape, x.dtype, [stride for size, stride in zip(x.shape, x.stride()) if size > 1]) for x in tensors]


class LayoutComparison(TorchDispatchMode):
    """Asserts that each call of a defined operator has the layouts of the vendor's meta function."""

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        results = func(*args, **(kwargs or {}))
        if func.namespace == "npu" and (definition := DEFINITIONS.get(func.overloadpacket.__name__)):
            arguments = definition.select_arguments(func, *args, **(kwargs or {}))
            defined_results = (definition.allocate or definition.compute)(**arguments)
            assert describe_layouts(defined_results) == describe_layouts(results), definition.name
            self.names.add(definition.name)
        return results


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("is_permuted", [False, True])
def test_fusible_definitions_match_the_meta_functions(dtype, is_permuted):
    with FakeTensorMode(), LayoutComparison() as comparison:
        for case in CASES.values():
            inputs = [create_tensor(*shape, dtype=dtype, requires_grad=case.is_differentiable) for shape in case.shapes]
            if is_permuted:
                inputs[0] = inputs[0].transpose(0, 1).contiguous().transpose(0, 1)
            result = pytree.tree_leaves(case.call(*inputs))[0]
            if case.is_differentiable:
                torch.autograd.grad(result, inputs, torch.empty_like(result))
        with torch.inference_mode():  # with autograd, the vendor calls another operator
            CASES["token_unpermute"].call(*(create_tensor(*shape) for shape in CASES["token_unpermute"].shapes))
    assert comparison.names == {name for name, definition in DEFINITIONS.items() if definition.fusion != Fusion.NONE}


def test_reference_forms_match_the_meta_functions():
    with FakeTensorMode(), LayoutComparison() as comparison:
        for layout, shape in {"BSH": (2, 8, 64), "SBH": (8, 2, 64), "BNSD": (2, 4, 8, 16), "TND": (8, 4, 16)}.items():
            x = create_tensor(*shape)
            torch_npu.npu_fusion_attention(x, x, x, 4, layout)
            torch_npu.npu_fusion_attention_grad(x, x, x, x, 4, layout)
            if layout != "SBH":
                torch_npu.npu_fused_infer_attention_score(x, x, x, num_heads=4, input_layout=layout)
        x, weight, ends = create_tensor(8, 32), create_tensor(2, 32, 16), create_tensor(2, dtype=torch.int64)
        torch_npu.npu_grouped_matmul([x], [weight], group_list=ends, split_item=2, group_type=0)
        torch_npu.npu_grouped_matmul([x.t()], [x], group_list=ends, split_item=2, group_type=2)
        quantized = create_tensor(32, 32, dtype=torch.int8)
        torch_npu.npu_quant_matmul(quantized, quantized, x[0], output_dtype=torch.bfloat16)
        torch_npu.npu_weight_quant_batchmatmul(x, quantized, x[0])
    assert len(comparison.names) == 6


def test_every_operator_with_a_functional_variant_has_a_wrapper():
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("npu::") and ".out" not in name]
    functionalized = {name for name in names if torch._C._dispatch_has_kernel_for_dispatch_key(name, "Functionalize")}
    assert len(functionalized) > 10
    assert {operator.name() for operator in define_wrappers()} >= functionalized | set(UNDECLARED_MUTATIONS)


def write_paged_cache(cache, rows, slots):
    torch_npu.npu_scatter_pa_kv_cache(rows, rows, cache[0], cache[1], slots, cache_mode="Norm")


def write_rows(cache, rows, slots):
    torch_npu.npu_scatter_nd_update_(cache.view(-1, 8, 128), slots.view(-1, 1), rows)


def write_positions(cache, rows, slots):
    torch_npu.scatter_update_(cache.view(8, -1, 8, 128), slots, rows.unsqueeze(1), 1)


def write_latent_cache(cache, rows, slots):
    """The schema of this operator does not declare the mutation."""
    tokens, caches = rows.view(8, 1, 1, -1), cache.view(2, -1, 128, 1, 512)
    cos = rows.view(-1)[: 8 * 512].view(8, 1, 1, 512)
    torch_npu.npu_kv_rmsnorm_rope_cache(tokens, cos[0, 0, 0], cos, cos, slots, *caches, cache_mode="PA")


@pytest.mark.parametrize("write", [write_paged_cache, write_rows, write_positions, write_latent_cache])
def test_cache_write_is_one_call_with_no_copy(warm_calls, write):
    inputs = create_tensor(2, 64, 128, 8, 128), create_tensor(8, 8, 128), create_tensor(8, dtype=torch.int64)
    torch.npu.reset_peak_memory_stats()
    allocated_bytes = torch.npu.memory_allocated()
    calls = warm_calls(write, *inputs)
    assert (calls.launches, len(calls.library)) == (0, 1), calls
    assert torch.npu.max_memory_allocated() - allocated_bytes < inputs[0].nbytes / 100


def test_residual_add_and_rms_norm_train_in_three_calls():
    inputs = [create_tensor(*shape, requires_grad=True) for shape in ((4096, 2048), (4096, 2048), (2048,))]
    compiled, grad = torch.compile(lambda x, y, g: torch_npu.npu_rms_norm(x + y, g)[0]), create_tensor(4096, 2048)

    def run_step():
        torch.autograd.grad(compiled(*inputs), inputs, grad)

    run_step()
    calls = count_device_calls(run_step)
    assert calls.launches <= 3 and not calls.library, calls


def test_int8_linear_with_its_scales_is_one_call(warm_calls):
    x, weight = create_tensor(64, 2048, dtype=torch.int8), create_tensor(6144, 2048, dtype=torch.int8)
    scales = create_tensor(64, 1, dtype=torch.float32), create_tensor(6144, dtype=torch.float32)
    calls = warm_calls(lambda x, w, r, c: (torch._int_mm(x, w.t()) * r * c).bfloat16(), x, weight, *scales)
    assert calls.launches == 0 and len(calls.library) == 1 and "QuantMatmul" in calls.library[0], calls


def test_int8_weight_is_not_converted(warm_calls):
    x, weight = create_tensor(16, 2048), create_tensor(6144, 2048, dtype=torch.int8)
    calls = warm_calls(lambda x, w, scales: x @ (w.to(x) * scales).t(), x, weight, create_tensor(6144, 1))
    assert calls.total == 1 and "WeightQuantBatchMatmul" in calls.library[0], calls


def test_grouped_matmul_with_an_epilogue_is_one_template(warm_calls):
    x, weight, ends = create_tensor(64, 256), create_tensor(8, 256, 128), create_tensor(8, dtype=torch.int32)
    calls = warm_calls(lambda *operands: torch._grouped_mm(*operands).sigmoid(), x, weight, ends)
    assert calls.launches == calls.total == 1, calls


def test_layer_of_128_experts_needs_no_synchronization(warm_calls):
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeSparseMoeBlock

    sizes = {"hidden_size": 512, "moe_intermediate_size": 128, "num_experts": 128, "num_experts_per_tok": 8}
    with torch.device("meta"):
        layer = Qwen3MoeSparseMoeBlock(
            Qwen3MoeConfig(**sizes, norm_topk_prob=True, experts_implementation="grouped_mm")
        )
    layer.bfloat16().to_empty(device="npu").requires_grad_(False)
    calls = warm_calls(layer, create_tensor(16, 1, 512))
    assert calls.total <= 12 and sum("GroupedMatmul" in name for name in calls.library) == 2, calls
    assert warm_calls(layer, create_tensor(16, 1, 512), mode="reduce-overhead").launches == 0


@pytest.fixture
def private_formats():
    torch.npu.config.allow_internal_format = True
    yield
    torch.npu.config.allow_internal_format = False


class Mlp(torch.nn.Module):
    def __init__(self):
        super().__init__()
        shapes = (1536, 512), (1536, 512), (512, 1536)
        self.weights = torch.nn.ParameterList(create_tensor(*shape) for shape in shapes).requires_grad_(False)

    def cast_weights(self):
        for weight in self.weights:
            weight.data = torch_npu.npu_format_cast(weight.data, FRACTAL_NZ)
        return self

    def forward(self, x):
        gate, up, down = self.weights
        return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def test_fractal_nz_weights_are_never_converted(private_formats, warm_calls):
    model, x = Mlp(), create_tensor(16, 512)
    torch._dynamo.reset()
    compiled = torch.compile(model, fullgraph=True, options={"max_autotune_gemm_backends": "TRITON"})
    compiled(x)
    model.cast_weights()
    compiled(x)  # a guard fails
    calls = count_device_calls(lambda: compiled(x))
    assert calls.launches == 1 and len(calls.library) == 3, calls
    assert calls.library == [name for name in count_device_calls(lambda: model(x)).library if "atmul" in name]
    captured = warm_calls(model, x, mode="reduce-overhead")
    assert captured.launches == 0 and all("Copy" in name for name in captured.library), captured


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_format_cast_in_a_graph(private_formats, mode):
    def multiply(x, weight):
        return (x @ torch_npu.npu_format_cast(weight, FRACTAL_NZ)).sin(), torch_npu.npu_format_cast(x + 1, FRACTAL_NZ)

    torch._dynamo.reset()
    compiled, weight = torch.compile(multiply, fullgraph=True, mode=mode), create_tensor(64, 64, requires_grad=True)
    for _ in range(3):
        result, cast = compiled(create_tensor(64, 64), weight)
        assert torch_npu.get_npu_format(cast) == FRACTAL_NZ
        assert torch.autograd.grad(result, weight, torch.empty_like(result))[0].shape == weight.shape


def test_conversion_of_a_weight_runs_outside_the_captured_graph(private_formats, warm_calls):
    model = Mlp().cast_weights()
    calls = warm_calls(lambda x: model(x) + model.weights[0][:16], create_tensor(16, 512), mode="reduce-overhead")
    assert calls.launches == 0 and not any("atmul" in name for name in calls.library), calls
