"""The vendor's operators: their values, their fusion and their in-place updates."""

import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, assert_no_scalar_loops, check, fresh_compile, run_step
from torch.testing import assert_close
from vendor_cases import CASES

import torch_npu
from torch_npu._inductor import config

pytestmark = pytest.mark.skipif(DEVICE != "npu", reason="the vendor's operators need an npu")


def get_eager_names(calls):
    return [call.name.split(".")[1] for call in calls if call.kind == "eager"]


@pytest.mark.parametrize("name", CASES)
def test_eager_operator_matches_reference(name):
    case = CASES[name]
    inputs = case.create_inputs(torch.float32)
    actual, _ = run_step(case.call, inputs, DEVICE)
    expected, _ = run_step(case.reference, inputs, "cpu")
    for result, reference in zip(actual, expected, strict=True):
        assert_close(result.cpu(), reference.to(result.dtype))


@pytest.mark.parametrize("name", CASES)
def test_operator_fuses_with_its_producer(name):
    case = CASES[name]
    with config.patch(emulator_compiles=False):
        check(
            lambda x, *others: case.call(-x, *others),
            *case.create_inputs(torch.bfloat16),
            reference_fn=lambda x, *others: case.reference(-x, *others),
        )


def compute_block(x, residual, gamma, cos, sin):
    normalized = torch_npu.npu_rms_norm(x + residual, gamma)[0]
    return torch_npu.npu_swiglu(torch_npu.npu_rotary_mul(normalized.transpose(1, 2), cos, sin) * 2)


def compute_block_reference(x, residual, gamma, cos, sin):
    normalized = F.rms_norm(x + residual, gamma.shape, gamma, 1e-6).transpose(1, 2)
    gate, value = (CASES["rotary_half"].reference(normalized, cos, sin) * 2).chunk(2, -1)
    return F.silu(gate) * value


@config.patch(emulator_compiles=False)
def test_dynamic_shapes_and_permuted_operands():
    x, residual = (torch.randn(2, 5, 3, 32, requires_grad=True) for _ in range(2))
    inputs = x, residual, torch.randn(32, requires_grad=True), torch.randn(1, 1, 5, 32), torch.randn(1, 1, 5, 32)
    check(compute_block, *inputs, dynamic=True, reference_fn=compute_block_reference)


def test_norm_and_quantization_are_one_kernel(each_emitter):
    def quantize(x, residual, gamma):
        normalized, _, total = torch_npu.npu_add_rms_norm(x, residual, gamma)
        return *torch_npu.npu_dynamic_quant(normalized), total

    x, residual, gamma = (torch.randn(shape).bfloat16().to(DEVICE) for shape in ((40, 256), (40, 256), (256,)))
    x[0] = residual[0] = 0  # its scale is 0
    with fresh_compile() as calls:
        actual = torch.compile(quantize, fullgraph=True)(x, residual, gamma)
    for result, expected in zip(actual, quantize(x, residual, gamma), strict=True):
        assert_close(result, expected, atol=1 if result.dtype == torch.int8 else 0, rtol=0.01)
    assert len(calls) == 1 and not actual[0][0].any()
    assert_no_scalar_loops(calls)


@pytest.mark.parametrize(
    "function, fallback_list",
    [
        (lambda x: torch_npu.npu_rms_norm(x, x[0])[0] @ x, ""),
        (lambda x: torch_npu.npu_rms_norm(x + 1, x[0])[0] + 1, "npu.npu_rms_norm"),
    ],
    ids=["nothing_to_fuse", "fallback_list"],
)
def test_vendor_kernel_is_kept(function, fallback_list):
    x = torch.randn(32, 32).to(DEVICE)
    with fresh_compile() as calls, config.patch(fallback_list=fallback_list):
        assert_close(torch.compile(function, fullgraph=True)(x), function(x))
    assert get_eager_names(calls) == ["npu_rms_norm"]


@pytest.mark.skipif(not hasattr(torch.npu, "emulator"), reason="the vendor's kernel accepts these arguments")
def test_emulator_names_an_unsupported_argument():
    x = torch.randn(1, 2, 2, 16).to(DEVICE)
    with pytest.raises(NotImplementedError, match="npu_rotary_mul requires rotate=None"):
        torch_npu.npu_rotary_mul(x, x, x, "half", x[0, 0])


def write_paged_cache(cache, rows):
    slots = torch.arange(3, device=rows.device, dtype=torch.int32) * 7
    torch_npu.npu_scatter_pa_kv_cache(rows, -rows, cache[0], cache[1], slots, cache_mode="Norm")


def write_paged_reference(cache, rows):
    cache.flatten(1, 2)[:, 0:15:7] = torch.stack([rows, -rows])


def write_rows(cache, rows):
    indices = torch.arange(3, device=rows.device).unsqueeze(1) * 7
    torch_npu.npu_scatter_nd_update_(cache.view(-1, 2, 16), indices, rows)


def write_rows_reference(cache, rows):
    cache.view(-1, 2, 16)[0:15:7] = rows


def write_positions(cache, rows):
    positions = torch.arange(2, device=rows.device) + 1
    torch_npu.scatter_update_(cache.flatten(1, 2), positions, torch.stack([rows, -rows]), 1)


def write_positions_reference(cache, rows):
    cache[0, 0, 1:4], cache[1, 0, 2:5] = rows, -rows


@pytest.mark.parametrize(
    "write, reference",
    [
        (write_paged_cache, write_paged_reference),
        (write_rows, write_rows_reference),
        (write_positions, write_positions_reference),
    ],
)
def test_cache_write_is_in_place_and_ordered(write, reference):
    def step(write, cache, rows):
        before = cache[:, 0] * 2
        write(cache, rows + 1)
        return before, cache[:, 0] * 3

    cache, rows = torch.randn(2, 64, 8, 2, 16), torch.randn(3, 2, 16)
    run = check(lambda *x: step(write, *x), cache, rows, eager=["scatter"], reference_fn=lambda *x: step(reference, *x))
    assert run.moved_bytes < cache.nbytes / 4


def test_caches_that_share_a_storage_are_written_in_place():
    def write(rows, key_cache, value_cache, slots):
        torch_npu.npu_scatter_pa_kv_cache(rows, rows, key_cache, value_cache, slots, cache_mode="Norm")

    cache, rows = torch.zeros(2, 4, 8, 2, 16, device=DEVICE), torch.randn(2, 2, 16).to(DEVICE)
    with fresh_compile() as calls:
        torch.compile(write, fullgraph=True)(rows, cache[0], cache[1], torch.tensor([9, 10], device=DEVICE))
    assert len(calls) == 1
    assert_close(cache[:, 1, 1:3], torch.stack([rows, rows]))


@pytest.mark.parametrize("uses_results", [False, True])
def test_mutation_that_the_schema_omits(uses_results):
    def rotate(query, key, cos, sin):
        results = torch_npu.npu_apply_rotary_pos_emb(query, key, cos, sin)
        return results if uses_results else (query, key)

    def rotate_reference(query, key, cos, sin):
        return [x.copy_(CASES["rotary_half"].reference(x, cos, sin)) for x in (query, key)]

    def step(rotate, query, key, cos, sin):
        key = key + 1
        before = query * key
        query, key = rotate(query, key, cos, sin)
        return before + query * key

    inputs = [torch.randn(1, 3, heads, 64) for heads in (2, 2, 1, 1)]
    check(lambda *x: step(rotate, *x), *inputs, eager=["rotary"], reference_fn=lambda *x: step(rotate_reference, *x))


def attend(query, key, value, visible=None):
    """The tensors are (..., S, N, D)."""
    operands = (x.transpose(-3, -2) for x in (query, key, value))
    return F.scaled_dot_product_attention(*operands, visible, scale=0.3, enable_gqa=True).transpose(-3, -2)


LAYOUTS = {
    "BSND": (lambda x: x, lambda x: x),
    "BNSD": (lambda x: x.transpose(1, 2), lambda x: x.transpose(1, 2)),
    "SBH": (lambda x: x.flatten(2).transpose(0, 1), lambda x: x.transpose(0, 1).unflatten(2, (4, -1))),
    "TND": (lambda x: x.flatten(0, 1), lambda x: x.unflatten(0, (2, -1))),
}


@pytest.mark.parametrize("layout, sparse_mode", [("BSND", 0), ("BNSD", 2), ("SBH", 3), ("TND", 3)])
def test_training_attention(layout, sparse_mode):
    to_layout, from_layout = LAYOUTS[layout]
    lengths = {"actual_seq_qlen": [3, 6], "actual_seq_kvlen": [5, 10]} if layout == "TND" else {}

    def call_vendor(*operands):
        mask = torch.ones((3, 5) if sparse_mode == 0 else (2048, 2048), dtype=torch.bool, device=DEVICE).triu(1)
        options = {"atten_mask": mask, "scale": 0.3, "sparse_mode": sparse_mode, **lengths}
        return from_layout(torch_npu.npu_fusion_attention(*map(to_layout, operands), 4, layout, **options)[0])

    inputs = [torch.randn(2, length, heads, 16, requires_grad=True) for length, heads in ((3, 4), (5, 2), (5, 2))]
    visible = torch.ones(3, 5, dtype=torch.bool).tril(2 if sparse_mode == 3 else 0)
    expected, _ = run_step(lambda *operands: attend(*operands, visible), inputs, "cpu")
    assert_close([result.cpu() for result in run_step(call_vendor, inputs, DEVICE)[0]], expected)


def test_paged_attention_reads_the_blocks_of_each_sequence():
    query, caches = torch.randn(2, 1, 4, 16), torch.randn(2, 6, 4, 2, 16)
    block_table, lengths = torch.tensor([[4, 1], [2, 0]], dtype=torch.int32), [7, 3]
    actual, _ = torch_npu.npu_fused_infer_attention_score(
        query.to(DEVICE),
        *caches.flatten(3).to(DEVICE),
        block_table=block_table.to(DEVICE),
        actual_seq_lengths_kv=lengths,
        input_layout="BSND",
        num_heads=4,
        num_key_value_heads=2,
        scale=0.3,
        block_size=4,
    )
    for index, length in enumerate(lengths):
        assert_close(
            actual[index].cpu(), attend(query[index], *caches[:, block_table[index]].flatten(1, 2)[:, :length])
        )


@config.patch(emulator_compiles=False)
def test_serving_example_matches_eager(capsys):
    """The example asserts that itself, on every step."""
    with fresh_compile() as calls:
        runpy.run_path(str(Path(__file__).parents[2] / "examples/serve_paged_decoder.py"), run_name="__main__")
    assert capsys.readouterr().out.count("step") == 6
    assert set(get_eager_names(calls)) == {
        "mm",
        "npu_swiglu",
        "npu_scatter_pa_kv_cache",
        "npu_fused_infer_attention_score",
    }


def test_row_count_that_depends_on_data():
    def normalize(x, gamma, is_selected):
        return torch_npu.npu_swiglu(torch_npu.npu_rms_norm(x[is_selected] + 1, gamma)[0])

    inputs = [x.to(DEVICE) for x in (torch.randn(8, 32), torch.randn(32), torch.arange(8) % 3 == 0)]
    with fresh_compile(), config.patch(emulator_compiles=False):
        assert_close(torch.compile(normalize, fullgraph=True)(*inputs), normalize(*inputs))
