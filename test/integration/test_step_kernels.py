"""Kernels of whole training steps that need a particular form on Ascend."""

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, assert_no_scalar_loops, check

from torch_npu._inductor import explain
from torch_npu._inductor.kernel import concat
from torch_npu._inductor.reasons import ReasonCode

pytestmark = pytest.mark.skipif(DEVICE != "npu", reason="these forms are specific to Ascend")


def create_meta(*shape, dtype=torch.bfloat16, requires_grad=False):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=requires_grad)


def assert_no_large_scalar_loops(explanation, max_count=1000):
    patterns = [pattern for call in explanation.simulation.calls for pattern in call.estimate.slow_patterns]
    assert explanation.simulation.calls and not explanation.simulation.errors
    assert not [pattern for pattern in patterns if pattern.kind == "scalar_loop" and pattern.count > max_count]


def test_large_float32_fill_compiles():
    explanation = explain(lambda x: x.new_zeros(1 << 21), create_meta(1, dtype=torch.float32), chip="Ascend910B3")
    (kernel,) = explanation.kernels
    assert kernel.compile_result.ok and kernel.overflow_count == 0


def test_scatter_of_wide_rows_is_vectorized(simulator):
    def scatter_rows(rows, indices):
        return torch.empty_like(rows).index_copy_(0, indices, rows)

    assert_no_large_scalar_loops(explain(scatter_rows, create_meta(4096, 2048), torch.randperm(4096), simulate=True))


def test_column_of_indices_is_loaded_as_words(simulator):
    def look_up(table, ids):
        return table[ids[:, 1].clamp(-50, 49)], ids[:, 1] < -7

    ids = torch.randint(-60, 60, (1300, 3))
    extremes = [2**31, 2**32 - 1, 2**32 + 5, 2**63 - 1, 2**30, 2**31 - 1, 2**62 + 3]
    ids[:14, 1] = torch.tensor([*extremes, *(-1 - value for value in extremes)])
    run = check(look_up, torch.randn(50, 32), ids)
    assert all("tl.pointer_type(tl.int32)" in source for source in run.sources)


def test_boolean_reductions_are_floating_point(simulator):
    def reduce_rows(x):
        return torch.ops.aten._safe_softmax(x, -1), (x > 2).any(-1), (x > -2).all(-1)

    x = torch.randn(20, 37)
    x[1], x[2, :30], x[3, 5], x[4, 0] = -torch.inf, -torch.inf, torch.nan, torch.inf
    assert not any("tl.int32" in line for line in check(reduce_rows, x).sources[0].splitlines() if "tl.max(" in line)


def test_padding_needs_no_selection(simulator):
    (source,) = check(lambda x: F.pad(x, (3, 2, 1, 4)) + 1, torch.randn(5, 30, 45).bfloat16()).sources
    assert "other=0" in source and "tl.where(t" not in source.replace("tl.where(tile", "")


@pytest.mark.parametrize(("size", "window", "stride"), [(20, 3, 2), (19, 4, 3)])
def test_pooling_gradient_is_unrolled(simulator, size, window, stride):
    x = torch.randperm(6 * size * size).remainder(251).view(2, 3, size, size).bfloat16().requires_grad_()
    check(lambda x: F.max_pool2d(x, window, stride, 1), x)


@pytest.mark.parametrize("chip", ["Ascend910B3", "H100"])
def test_pooling_gradient_is_computed_once(chip):
    def pool_normalized(x, weight):
        return F.max_pool2d(F.batch_norm(x, None, None, weight, training=True).relu(), 3, 2, 1)

    inputs = create_meta(16, 8, 64, 64, requires_grad=True), create_meta(8, requires_grad=True)
    _, backward = explain(pool_normalized, *inputs, chip=chip, backward=True).graphs
    (call,) = [call for call in backward.calls if "aten.max_pool2d_with_indices_backward" in call.operators]
    assert ReasonCode.COST_MODEL.value in call.reason_codes


@pytest.mark.parametrize("dynamic", [False, True])
def test_cat_transposes_an_input_separately(monkeypatch, dynamic):
    def prepend_token(images, token):
        return torch.cat([token, (images + 1).flatten(2).mT], 1).softmax(-1)

    monkeypatch.setattr(concat, "MIN_SEPARATE_ELEMENTS", 0)
    run = check(prepend_token, torch.randn(2, 24, 3, 5).bfloat16(), torch.randn(2, 1, 24), dynamic=dynamic)
    assert len(run.sources) == 3


@pytest.mark.parametrize("dynamic", [False, True])
def test_transposed_product_is_computed_by_rows(dynamic):
    def add_transposed(x, a, b):
        return x + (a @ b).mT, x[..., :5, :] + (a @ a.mT).mT

    inputs = torch.randn(2, 3, 7, 5), torch.randn(2, 3, 5, 4), torch.randn(2, 3, 4, 7)
    run = check(add_transposed, *inputs, dynamic=dynamic, options={"max_autotune_gemm_backends": "ATEN"})
    assert not any("tl.permute" in source for source in run.sources)


def test_unaligned_rows_are_padded():
    def normalize(x):
        return F.batch_norm(x, None, None, training=True).relu()

    explanation = explain(normalize, create_meta(64, 128, 7, 7, requires_grad=True), backward=True, simulate=True)
    assert "49 in tiles of 64" in explanation.graphs[1].calls[0].source
    assert_no_large_scalar_loops(explanation, max_count=0)


def test_cat_stores_a_reshaped_input_separately(monkeypatch):
    def join_heads(heads, extra):
        return torch.cat([heads.transpose(1, 2).flatten(2), extra], -1).sigmoid()

    monkeypatch.setattr(concat, "MIN_SEPARATE_ELEMENTS", 0)
    assert_no_scalar_loops(check(join_heads, torch.randn(2, 4, 9, 16), torch.randn(2, 9, 24)).calls)


def test_scatters_of_disjoint_slices_share_a_body():
    def add_rows(tables, ids, values):
        return [table.index_add(0, ids[:, i], values[:, i]) for i, table in enumerate(tables)]

    run = check(add_rows, [torch.randn(20, 16) for _ in range(8)], torch.randint(20, (30, 8)), torch.randn(30, 8, 16))
    assert sum(source.count("tl.atomic_add") for source in run.sources) == 1


def test_indices_along_an_inner_axis_are_not_masked():
    def pad_values(a, b):
        values = torch.cat([a, b], 1).reshape(16, -1, 48, 196).mT[..., 32:]
        return F.pad(values, (0, 1), value=1).float().contiguous()

    assert_no_large_scalar_loops(explain(pad_values, *[create_meta(16, 384, 14, 14) for _ in range(2)], simulate=True))


@pytest.mark.parametrize(("width", "padding"), [(64, 1), (75, 1), (75, 0)])
def test_float32_windows_of_stride_two_are_copied_by_rows(simulator, width, padding):
    def pool(x):
        return F.max_pool2d(x, 3, 2, padding), F.avg_pool2d(x, 3, 2, padding)

    run = check(pool, torch.randn(2, 12, 9, width))
    assert all("tl.split" in source for source in run.sources)


def test_addition_of_zeros_compiles():
    def join_gradients(q, k, v):
        heads = (x.transpose(1, 2).flatten(2) for x in (q, k.mT, v.bfloat16()))
        return sum(F.pad(x, (3072 * i, 3072 * (2 - i))) for i, x in enumerate(heads))

    inputs = create_meta(2, 32, 2048, 96), create_meta(2, 32, 96, 2048), create_meta(2, 32, 2048, 96).float()
    explanation = explain(join_gradients, *inputs, chip="Ascend910B3")
    assert explanation.kernels and all(kernel.compile_result.ok for kernel in explanation.kernels)
