"""Independent kernels that share a launch: foreach operators, the inputs of a `cat`, and `combo_kernels`."""

import pytest
import torch
from harness import DEVICE, assert_no_scalar_loops, check, compare_with_eager, fresh_compile

from torch_npu._inductor import config, explain
from torch_npu._inductor.codegen import combo
from torch_npu._inductor.reasons import ReasonCode

SHAPES = [(70, 300), (33,), (5, 7, 3), (33,), (4097,), (2, 2, 3), (70, 300), (256,)]


def create_tensors(shapes=SHAPES, dtype=torch.float32):
    return [torch.randn(shape).to(dtype) for shape in shapes]


def count_launches(run):
    return len(run.get_calls("triton", "dvm"))


def update_with_momentum(parameters, gradients, momenta):
    torch._foreach_mul_(momenta, 0.9)
    torch._foreach_add_(momenta, gradients)
    torch._foreach_add_(parameters, momenta, alpha=-0.1)


def clip_gradients(gradients):
    total_norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
    torch._foreach_mul_(gradients, (1 / (total_norm + 1e-6)).clamp(max=1))
    return total_norm


def test_inplace_update_takes_one_launch(each_target):
    shapes = [*SHAPES, (0, 3)]
    run = check(update_with_momentum, *(create_tensors(shapes) for _ in range(3)))
    (call,) = run.calls
    assert ReasonCode.COMBO_KERNEL in [reason.code for reason in call.reasons]
    assert run.sources[0].count("tl.store") == 2  # the members share one body
    assert_no_scalar_loops(run.calls)


def test_clipping_splits_the_long_norms(each_chip):
    run = check(clip_gradients, create_tensors([(600, 1000), *SHAPES, (150_001,)]))
    assert ReasonCode.SPLIT_REDUCTION in [reason.code for reason in run.calls[0].reasons]
    assert count_launches(run) == 4
    assert_no_scalar_loops(run.calls)


def test_explain_shows_an_inplace_update():
    def increment(tensors):
        torch._foreach_add_(tensors, 1)
        return torch._foreach_neg(tensors)

    explanation = explain(increment, [torch.empty(size, device="meta") for size in (30, 50)], chip="H100")
    assert "member_count=2" in str(explanation)


def test_many_members():
    """The Ascend compiler rejects this kernel if it selects the members by nested branches."""
    shapes = [(2304, 768), (2304,), (768, 768), (768,), (3072, 768), (3072,), (768, 3072), (768,), (768,), (768,)]
    tensors = [torch.empty(shape, device="meta") for shape in shapes * 15]
    explanation = explain(lambda xs: torch.stack(torch._foreach_norm(xs)), tensors, chip="Ascend910B3")
    (graph,) = explanation.graphs
    assert [call.kind for call in graph.calls] == ["triton"] * 2 and "member_count=150" in str(explanation)


@pytest.mark.parametrize("order", [0, 1, 3.5, float("inf"), -float("inf")])
def test_norm_orders(order):
    tensors = create_tensors([(40,), (9, 7), (300,)], torch.bfloat16)
    tensors[1][0] = 0
    run = check(lambda xs: torch._foreach_norm(xs, order, dtype=torch.float32 if order == 1 else None), tensors)
    assert count_launches(run) == 1


def test_maxima_and_sums_of_powers():
    def reduce(tensors):
        return [torch.ops.aten._foreach_max(tensors), powsum and powsum(tensors, 3)]

    powsum = getattr(torch.ops.aten, "_foreach_powsum", None)
    assert count_launches(check(reduce, create_tensors(SHAPES[1:4]))) <= 2


def test_each_dtype_takes_one_launch():
    tensors = [x.to(dtype) for x in create_tensors(SHAPES[:3]) for dtype in (torch.float32, torch.float16)]
    assert count_launches(check(torch._foreach_exp, tensors)) == 2


def test_constants_may_differ(each_chip):
    def scale(floats, integers):
        return torch._foreach_mul(floats, [0.3, -7.0, 1e30]), torch._foreach_add(integers, [3, -(2**40), 2**31])

    run = check(scale, create_tensors(SHAPES[:3]), [torch.randint(-9, 9, shape) for shape in SHAPES[:3]])
    assert count_launches(run) == 2


def test_host_scalars_may_differ():
    def scale(tensors):
        return torch._foreach_mul(tensors, factors)

    factors = [torch.tensor(factor) for factor in (0.5, 3.0, -2.0)]
    assert count_launches(check(scale, create_tensors(SHAPES[:3]))) == 1


def test_dynamic_sizes_do_not_recompile(each_chip):
    run = check(clip_gradients, create_tensors([(200_000,), (37, 11), (90,), (1500,)]), dynamic=True)
    assert count_launches(run) <= 4
    with torch.compiler.set_stance("fail_on_recompile"):
        compare_with_eager(run.compiled, clip_gradients, [create_tensors([(50,), (301, 700), (9000,), (13,)])])


def test_argument_limit_divides_the_members(monkeypatch):
    monkeypatch.setattr(combo, "MAX_ARGUMENT_COUNT", 10)
    run = check(update_with_momentum, *(create_tensors() for _ in range(3)))
    assert count_launches(run) == 3
    assert all(len(call.kernel.source.signature) <= 10 for call in run.calls)


def test_dependent_members_stay_in_order():
    def add_reversed(a, b, c, d):
        torch._foreach_add_([a, b], [c.flip(0), d.flip(0)])
        torch._foreach_add_([c, d], [b.flip(0)[:40], a.repeat(2).flip(0)[:50]])

    check(add_reversed, *create_tensors([(40,), (50,), (40,), (50,)]))


def test_views_of_one_tensor():
    check(lambda x: torch._foreach_add_([x[:30], x[30:55], x[60:]], [x[60:], x[5:30], x[20:50]]), torch.randn(90))


def test_overlapping_views_are_updated_in_order():
    check(lambda x: torch._foreach_mul_([x[:30], x[20:60], x[50:]], 3.0), torch.randn(90))


def test_lookups_and_cat_take_one_launch(each_target):
    def look_up(tables, ids):
        return torch.cat([torch.nn.functional.embedding(ids[:, i], table) for i, table in enumerate(tables)], 1)

    row_counts = [11, 500, 40, 7, 40, 1000, 3, 90, 64, 12]
    ids = torch.stack([torch.randint(count, (70,)) for count in row_counts], 1)
    run = check(look_up, create_tensors([(count, 32) for count in row_counts]), ids)
    assert count_launches(run) == 1
    assert_no_scalar_loops(run.calls)


@pytest.mark.parametrize(("column_count", "launch_count"), [(3, 1), (13, 1), (32, 1)])
def test_stack_of_columns_stores_whole_rows(each_chip, column_count, launch_count):
    run = check(lambda xs: torch.stack([x * 2 for x in xs], -1), create_tensors([(301,)] * column_count))
    assert count_launches(run) == launch_count and run.sources[0].count("tl.store") == 1
    assert_no_scalar_loops(run.calls)


def test_temporaries_do_not_raise_the_peak():
    def normalize(tensors):
        return [(y := x.cumsum(0)).sum(0) + y.sum(1) for x in tensors]

    tensors = [torch.empty(1024, 1024, device=DEVICE) for _ in range(8)]
    peaks = []
    for is_enabled in (False, True):
        with fresh_compile(), config.patch(horizontal_fusion=is_enabled):
            compiled = torch.compile(normalize)
            module = torch.get_device_module(DEVICE)
            module.reset_peak_memory_stats()
            compiled(tensors)
            peaks.append(module.max_memory_allocated())
    assert 0 < peaks[1] <= peaks[0] + (1 << 20)


def compute_unrelated_results(a, b, c, d):
    return a.exp(), b.softmax(-1), c.amax(0), d.amin(0), a.new_ones(5, 3).cumsum(1)


@pytest.mark.parametrize(("combo_kernels", "launch_count"), [(False, 5), (True, 1)])
def test_combo_kernels_setting(each_chip, combo_kernels, launch_count):
    inputs = create_tensors([(50_000,), (300, 200), (40, 70), (33, 5)])
    run = check(compute_unrelated_results, *inputs, options={"combo_kernels": combo_kernels})
    assert count_launches(run) == launch_count


def test_switch_disables_it():
    with config.patch(horizontal_fusion=False):
        assert count_launches(check(torch._foreach_neg, create_tensors(SHAPES[:3]))) == 3


def test_accuracy_check_and_autotuning():
    with config.patch(check_accuracy=True):
        run = check(update_with_momentum, *(create_tensors() for _ in range(3)), options={"max_autotune": True})
    assert all(call.name.startswith("combo") for call in run.calls)
