"""`sort` and `topk`: values, ties, fusion and fallbacks."""

import math

import pytest
import torch
from harness import DEVICE, assert_no_scalar_loops, check, copy_to_device, fresh_compile

from torch_npu._inductor import config

SPECIAL_VALUES = [math.nan, 0.0, -0.0, -math.inf, math.inf, -math.nan, -0.0, -math.inf, 0.0, 1e-40, -1e-7]


@pytest.fixture(autouse=True)
def _skip_offline_compiler():
    """It would take most of the time. `assert_no_scalar_loops` still runs it."""
    with config.patch(emulator_compiles=False):
        yield


def create_rows(shape, dtype):
    """Return a tensor with ties, with neighboring floats, and with special values."""
    if not dtype.is_floating_point:
        limits = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        choices = torch.cat([torch.tensor(limits), torch.randint(limits[0], limits[1] + 1, (30,))]).to(dtype)
    else:
        numbers = torch.randn(max(shape) // 4 + 1)
        choices = torch.cat([numbers, numbers * (1 + 2**-22), torch.tensor(SPECIAL_VALUES)]).to(dtype)
    return choices[torch.randint(len(choices), shape)]


def run_compiled(fn, x):
    with fresh_compile() as calls:
        results = torch.compile(fn, fullgraph=True, dynamic=False)(copy_to_device(x, DEVICE))
    assert calls and all(call.kind != "eager" for call in calls), [(call.name, call.notes) for call in calls]
    return [result.cpu() for result in results], calls


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual.signbit() & (actual == 0), expected.signbit() & (expected == 0))


def assert_is_topk(x, values, indices, dim, largest):
    """The order of equal elements is unspecified."""
    expected = x.sort(dim=dim, descending=largest).values.narrow(dim, 0, values.shape[dim])
    torch.testing.assert_close(values, expected, rtol=0, atol=0, equal_nan=True)
    assert_identical(values, x.gather(dim, indices))
    assert indices.sort(dim).values.diff(dim=dim).ne(0).all()


@pytest.mark.parametrize(
    ("shape", "dim", "descending", "dtype"),
    [
        ((90, 50), -1, False, torch.float32),
        ((3, 20, 5), 1, True, torch.float16),
        ((37,), 0, True, torch.int32),
    ],
)
def test_sort_is_stable(each_chip, shape, dim, descending, dtype):
    x = create_rows(shape, dtype)
    results, _ = run_compiled(lambda x: x.sort(dim=dim, descending=descending, stable=True), x)
    for actual, expected in zip(results, x.sort(dim=dim, descending=descending, stable=True), strict=True):
        assert_identical(actual, expected)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int16, torch.bfloat16])
def test_argsort_of_narrow_types(dtype):
    x = create_rows((4, 2000), dtype)
    (indices,), calls = run_compiled(lambda x: [x.argsort(stable=True)], x)
    assert torch.equal(indices, x.argsort(stable=True)) and len(calls) == 1


@pytest.mark.parametrize(
    ("shape", "k", "dim", "largest", "dtype"),
    [
        ((3, 3001), 40, -1, True, torch.float32),
        ((3, 50_257), 20, -1, True, torch.bfloat16),
        ((20_000, 3), 5, 0, False, torch.float32),
    ],
)
def test_topk_of_long_rows(each_chip, shape, k, dim, largest, dtype):
    x = create_rows(shape, dtype)
    rows = x.movedim(dim, -1)
    rows[0] = -math.inf if largest else math.nan  # fewer than `k` elements exceed the padding
    rows[0, [0, 1, -1]] = torch.tensor([1, math.inf, 2], dtype=dtype)
    rows[1] = torch.randn(rows.shape[-1])
    rows[1, 100:110] += 10 if largest else -10  # one block holds many results
    results, _ = run_compiled(lambda x: x.topk(k, dim, largest), x)
    assert_is_topk(x, *results, dim, largest)


@pytest.mark.parametrize("largest", [True, False])
def test_topk_with_extreme_k(largest):
    x = create_rows((6, 9), torch.float32)
    x[0], x[1, :8], x[1, 8] = math.nan, math.nan, math.inf
    results, _ = run_compiled(lambda x: [y for k in (0, 1, 9) for y in x.topk(k, -1, largest)], x)
    assert [result.shape[1] for result in results] == [0, 0, 1, 1, 9, 9]
    for values, indices in zip(results[::2], results[1::2], strict=True):
        assert_is_topk(x, values, indices, -1, largest)


@pytest.mark.parametrize("token_count", [5, 1300])
def test_routing_is_one_kernel(each_target, token_count):
    def route(logits):
        probabilities, experts = logits.softmax(-1).topk(8)
        return probabilities / probabilities.sum(-1, keepdim=True), experts

    logits = torch.rand(token_count, 128).argsort(-1) / 16
    run = check(route, logits)
    assert each_target == "dvm" or len(run.calls) == 1
    assert_no_scalar_loops(run.calls)


def test_slices_shifts_and_gathers_of_a_sorted_row_fuse(each_chip):
    def read_row(x, position):
        values, indices = x.topk(20)
        shifted = torch.nn.functional.pad(values[:, :-1], (1, 0), value=5.0)
        return x.where(x >= values[:, -1:], 0), shifted - values, values.flip(1)[:, :7] * 2, indices.gather(1, position)

    run = check(read_row, torch.randn(6, 100), torch.randint(20, (6, 1)))
    assert len(run.calls) == 1


def test_reads_across_rows_are_not_forwarded():
    def read_other_rows(x):
        values = x.sort().values
        return values.flatten()[3:83].view(5, 16) + 1, values.flip(0) - values, values.sum(0), values.cumsum(0)

    check(read_other_rows, torch.randn(6, 16))


def test_gradients():
    def select(x, y):
        return x.topk(6).values.softmax(-1), y.sort(0, descending=True).values.cumsum(0)

    check(select, torch.randn(3, 9000, requires_grad=True), torch.randn(12, 5, requires_grad=True), eager=["scatter"])


def test_dynamic_batch_size_compiles_once():
    compiled = torch.compile(lambda x: x.topk(10), fullgraph=True)
    with fresh_compile() as calls:
        for batch_size in (3, 45):
            x = torch.randn(batch_size, 30_001)
            torch._dynamo.mark_dynamic(on_device := x.to(DEVICE), 0)
            assert_is_topk(x, *(result.cpu() for result in compiled(on_device)), -1, True)
    assert [call.kind for call in calls] == ["triton", "triton"]


@pytest.mark.parametrize(
    ("x", "dynamic", "note"),
    [
        (torch.arange(30).flip(0), False, "at most 32 bits"),
        (torch.arange(30.0).flip(0), True, "needs static sizes"),
        (torch.arange(20_000.0).flip(0), False, "does not fit on the chip"),
    ],
)
def test_fallback_names_its_reason(x, dynamic, note):
    run = check(lambda x: x.sort(), x, eager=["sort"], dynamic=dynamic, expect_kernel=False)
    assert note in run.calls[0].notes[0]


def test_accuracy_check_has_a_reference(recwarn):
    with config.patch(check_accuracy=True):
        check(lambda x: [y * 2 for y in x.topk(3, largest=False)], torch.randn(4, 5, 20))
    assert not [warning for warning in recwarn if "sort" in str(warning.message)]
