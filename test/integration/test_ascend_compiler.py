"""Cases where the Ascend compiler differs from Triton's semantics. Some of these tests read the compiler's own IR."""

import re
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from harness import DEVICE, assert_no_scalar_loops, check, fresh_compile

from torch_npu._inductor import config, target
from torch_npu._inductor.runtime import hivm, offline_compiler

pytestmark = pytest.mark.skipif(not target.is_emulated(), reason="needs the emulator and the offline compiler")


def get_final_ir(run):
    with mock.patch.object(hivm, "find_slow_paths", wraps=hivm.find_slow_paths) as parser:
        for call in run.get_calls("triton"):
            offline_compiler._compile(call.kernel.source, target.get_chip(DEVICE))
    return "\n".join(call.args[0] for call in parser.call_args_list)


@pytest.mark.parametrize("dimension", [0, 1])
def test_flipped_matmul_operand_is_copied_first(dimension):
    a, b = torch.randn(512, 256).bfloat16(), torch.randn(256, 256).bfloat16()
    run = check(lambda a, b: (a.flip(dimension) @ b).relu(), a, b, options={"max_autotune_gemm_backends": "TRITON"})
    copies = re.findall(r"hivm\.hir\.nd2nz.*?strided<\[(.*?)\]", get_final_ir(run))
    assert copies and not any("-" in strides for strides in copies)


@triton.jit
def load_rows(table, indices, output, IS_RANGE: tl.constexpr):
    rows, columns = tl.arange(0, 8), tl.arange(0, 16)
    row_indices = rows if IS_RANGE else tl.load(indices + rows)
    mask = (row_indices < 4)[:, None] & (columns < 16)[None, :]
    values = tl.load(table + row_indices[:, None] * 16 + columns[None, :], mask, other=0)
    tl.store(output + rows[:, None] * 16 + columns[None, :], values)


def test_emulator_honors_only_range_masks():
    table, output = torch.ones(4, 16, device=DEVICE), torch.empty(8, 16, device=DEVICE)
    indices = torch.arange(8, dtype=torch.int32, device=DEVICE)
    load_rows[(1,)](table, indices, output, True)
    assert output.sum() == 64
    with pytest.raises(RuntimeError, match="mask that is not a range.* outside table"):
        load_rows[(1,)](table, indices, output, False)


MASKED_READS = {
    "embedding of a cat": lambda a, b, i: F.embedding(i, torch.cat([a * 2, b * 3])),
    "cat and reshape": lambda a, b, i: torch.cat([a * 2, b * 3]).view(-1, 4, 24).transpose(0, 1).sin(),
    "pad and roll": lambda a, b, i: F.pad(a, (3, 2, 4, 1)).roll(3, 0) + 1,
    "adaptive pooling": lambda a, b, i: F.adaptive_avg_pool2d(a[None], (20, 10)),
    "strided scatter": lambda a, b, i: a.slice_scatter(b[:6] * 2, 0, 10, 28, 3) + 1,
    "diagonal scatter": lambda a, b, i: a.diagonal_scatter(b.flatten()[:24] * 2, -5) + 1,
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", MASKED_READS)
def test_masked_lanes_have_valid_addresses(each_chip, name, dynamic):
    indices = torch.tensor([0, 49, 50, 59, 7, 55, 51, 3])
    check(MASKED_READS[name], torch.randn(50, 24), torch.randn(10, 24), indices, dynamic=dynamic, eager=["adaptive"])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_scalar_rounding_is_not_optimized_away(each_chip, dtype):
    if not target.get_chip(DEVICE).is_ascend:
        pytest.skip("the GPU compiler does not remove the rounding")
    x = torch.tensor(1.2345678)
    run = check(lambda x: (x - x.to(dtype).float(), x + 1), x)
    assert run.outputs[0].cpu() == x - x.to(dtype)
    assert re.search(rf"(truncf|vcast).*{'bf16' if dtype == torch.bfloat16 else '[^b]f16'}", get_final_ir(run))


INDEXING_OPERATORS = {
    "embedding": lambda x, i: F.embedding(i, x).sin().cos().exp().tanh() + 1,
    "index_put": lambda x, i: x.index_put((i,), x[:2] * 2),
    "index_add": lambda x, i: x.index_add(0, i, x[:2] * 2),
    "gather": lambda x, i: x[:2].gather(1, i[:, None]) + 1,
}


@pytest.mark.parametrize("name", INDEXING_OPERATORS)
def test_index_out_of_range_aborts_the_kernel(each_emitter, name):
    x = torch.randn(10, 10)
    run = check(INDEXING_OPERATORS[name], x, torch.tensor([1, 9]))
    # A device reports the name of the kernel that trapped.
    assert 'debugtype = "assert"' in get_final_ir(run) and any(name in call.name for call in run.get_calls("triton"))
    with fresh_compile(), pytest.raises(RuntimeError, match=f"index out of bounds in aten.{name}"):
        torch.compile(INDEXING_OPERATORS[name])(x.to(DEVICE), torch.tensor([1, 10], device=DEVICE))


@pytest.mark.parametrize("emulator_compiles", [True, False])
def test_harness_detects_a_scalar_loop(emulator_compiles):
    with config.patch(emulator_compiles=emulator_compiles):
        run = check(lambda x: x.abs(), torch.randint(-9, 10, (4096,)))  # the 910B has no int64 vector instructions
    with pytest.raises(AssertionError, match="has scalar loops"):
        assert_no_scalar_loops(run.calls)


def test_dynamic_roll_stores_without_a_lock():
    run = check(lambda a: a.roll(5, 0) + 1, torch.randn(50, 100), dynamic=True)
    assert "hivm.hir.store" in (final_ir := get_final_ir(run)) and "hivm.hir.sync_block_lock" not in final_ir


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("window, padding", [(3, 0), (3, 1), (5, 2)])
def test_max_pooling_needs_at_most_one_retry(dtype, window, padding):
    x = torch.randn(2, 4, 16, 16).to(dtype)
    x[0, 0], x[1, 1, 4, 4] = -torch.inf, torch.nan
    run = check(lambda x: F.max_pool2d(x, window, 2, padding, return_indices=True), x)
    assert all(call.kernel.overflow_count <= 1 for call in run.get_calls("triton"))


@pytest.mark.parametrize("dtype", [torch.int64, torch.bfloat16])
def test_padded_pooling_of_a_small_image_is_not_unrolled_per_output(dtype):
    x = (torch.randperm(144) - 72).view(2, 2, 6, 6).to(dtype)
    run = check(lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True), x)
    assert max(len(call.kernel.source.code.splitlines()) for call in run.get_calls("triton")) < 250


def test_range_of_a_data_dependent_length_stays_a_range(each_chip):
    def prepend_ones(x):
        selected = x[x[:, 0] > 0] * 2
        return torch.cat([x[:1] + 1, selected])

    check(prepend_ones, torch.randn(30, 20), eager=["index", "nonzero"])
