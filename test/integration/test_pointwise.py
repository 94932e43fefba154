"""Pointwise operations, layouts, indexing and random numbers."""

import math

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, assert_no_scalar_loops, check, compare_with_eager, fresh_compile

from torch_npu._inductor import config, target

INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
FLOATS = [torch.float32, torch.bfloat16, torch.float16]
SPECIAL_VALUES = [0.0, -0.0, 1.0, -1.0, 0.5, 1.5, 2.5, -2.5, math.inf, -math.inf, math.nan]


def create_with_special_values(count, scale=1.0, dtype=torch.float32):
    return torch.cat([torch.tensor(SPECIAL_VALUES), torch.randn(count) * scale]).to(dtype)


UNARY = {
    "exponential": "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sigmoid erf reciprocal",
    "circular": "sin cos tan asin acos atan",
    "hyperbolic": "sinh cosh tanh asinh acosh atanh",
    "rounding": "floor ceil trunc round frac sign abs neg relu isnan isinf signbit",
}


@pytest.mark.parametrize("family", UNARY)
@pytest.mark.parametrize("scale", [1e-4, 2.0])
def test_unary_functions(each_target, family, scale):
    x = torch.randn(300) * scale if scale < 1 else create_with_special_values(300, scale)
    names = [name for name in UNARY[family].split() if scale > 1 or name != "acosh"]
    check(lambda x: [getattr(torch, name)(x) for name in names], x)


@pytest.mark.parametrize("dtype", FLOATS)
def test_binary_functions(each_target, dtype):
    def apply_functions(a, b):
        arithmetic = a + b, a - b, a * b, a / b, torch.maximum(a, b), torch.minimum(a, b), torch.copysign(a, b)
        return arithmetic, a == b, a != b, a < b, a >= b, torch.where(a > b, a, -b)

    check(
        apply_functions,
        create_with_special_values(20, dtype=dtype)[:, None],
        create_with_special_values(25, dtype=dtype),
    )


def test_library_functions_of_two_arguments(each_target):
    def apply_functions(a, b):
        return a.abs() ** b, torch.atan2(a, b), torch.hypot(a, b), a.fmod(b), a % b, a.div(b, rounding_mode="floor")

    check(apply_functions, torch.randn(40, 1), torch.randn(33))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_arithmetic_wraps_and_rounds_as_eager(each_target, dtype):
    def compute_arithmetic(a, b):
        quotients = a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc")
        return quotients, a * a + b, -a, a.abs(), a & b, a | ~b, a ^ b, a << b, a >> b, torch.maximum(a, b), a < b

    info = torch.iinfo(dtype)
    a = torch.randint(info.min // 2, info.max, (37, 1), dtype=dtype)
    b = torch.tensor([1, 2, 3, 7, 31, 70, 100] + [-2, -3, -100] * dtype.is_signed, dtype=dtype)
    check(compute_arithmetic, a, b)


def test_bool_arithmetic(each_target):
    def compute_logic(a, b):
        return a + b, a * b, a ^ b, ~a, a == b, a < b, torch.where(a, b, ~b), a.float(), torch.maximum(a, b)

    check(compute_logic, torch.rand(9, 50) > 0.5, torch.rand(50) > 0.5)


@pytest.mark.parametrize("source", [torch.bool, *INTEGERS, *FLOATS])
def test_casts(each_target, source):
    x = (torch.rand(100) * 100 * (torch.rand(100) > 0.2)).to(source)
    check(lambda x: [x.to(dtype, copy=True) for dtype in (torch.bool, *INTEGERS, *FLOATS)], x)


def test_a_cast_to_a_half_type_rounds(each_target):
    x = torch.randn(500)
    run = check(lambda x: (x.bfloat16().float() == x.bfloat16(), x.half().float() != x, x * 2), x)
    assert run.outputs[0].all() and run.outputs[1].any()


def test_bit_casts(each_chip):
    check(
        lambda x, h: ((x * 2).view(torch.int32) & 0x7F800000, (-h).view(torch.int16) + 1),
        torch.randn(70),
        torch.randn(70).bfloat16(),
        reference_fn=lambda x, h: (x + 1, h + 1),
    )


LAYOUTS = {
    "padding": (lambda x: F.pad(x, [10, 5, 3, 7], value=42.0), [(5, 10, 100)]),
    "padded windows": (lambda x: F.avg_pool1d(x, 3, 2, 1, ceil_mode=True), [(1, 3, 10)]),
    "negative padding": (lambda x: F.pad(x * 2, [-3, 4, 2, -1]), [(4, 9, 20)]),
    "padded broadcast": (lambda x: F.pad(x.expand(6, 30), [1, 1, 2, 2], value=-1.0), [(30,)]),
    "transposed store": (lambda x: x.view(-1, 80, 40, 8).transpose(1, 2).sin().contiguous(), [(19, 80, 320)]),
    "permuted sum": (lambda x, y: x.permute(0, 2, 1) + y, [(3, 70, 150), (3, 150, 70)]),
    "slices": (lambda x: x[1:, 2:-3:3] * x[:-1, 5::3], [(20, 65)]),
    "flips": (lambda x: x.flip(0) + x.flip(1), [(20, 65)]),
    "equal cat": (lambda x, c: x * c + torch.cat((-x[..., 16:], x[..., :16]), -1), [(3, 21, 32), (21, 32)]),
    "ragged cat": (lambda x, y: torch.cat([x + 1, y, x * 2], 1).relu(), [(7, 13), (7, 40)]),
    "stack": (lambda x, y: torch.stack([x.cos(), -y], -1).flatten(-2), [(9, 24), (9, 24)]),
    "repeat": (lambda x: x.repeat(2, 3) + 1, [(5, 16)]),
    "roll": (lambda x: x.roll((2, 5), (0, 1)) + 1, [(9, 20, 16)]),
    "reshaped permutation": (lambda x, y: x.permute(1, 0, 2).reshape(-1) + y[5::2], [(3, 7, 5), (215,)]),
    "non-affine": (lambda x, y: x.t().reshape(4, 6) + y.t(), [(4, 6), (6, 4)]),
    "slice scatter": (lambda x, y: torch.slice_scatter(x, y, 1, 3, 19, 2), [(6, 20), (6, 8)]),
    "triangle": (lambda x: x.tril(1) + torch.arange(40, device=x.device), [(33, 40)]),
    "size one": (lambda x, y: x * y, [(1, 1, 7, 1), (1,)]),
    "no axes": (lambda x, y: (x * y).exp().tanh(), [(), ()]),
    "empty concat input": (lambda x, y: (torch.cat([x, y]) + 1, y * 2), [(3, 4), (0, 4)]),
    "six axes": (lambda x, y: x.permute(5, 3, 1, 4, 2, 0) + y, [(2, 3, 4, 5, 6, 7), (7, 5, 3, 6, 4, 2)]),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts(each_target, name):
    fn, shapes = LAYOUTS[name]
    check(fn, *map(torch.randn, shapes))


@pytest.mark.parametrize("name", ["padding", "permuted sum", "ragged cat", "flips", "repeat", "triangle"])
def test_layouts_with_symbolic_sizes(each_target, name):
    fn, shapes = LAYOUTS[name]
    run = check(fn, *map(torch.randn, shapes), dynamic=True)
    with torch.compiler.set_stance("fail_on_recompile"):
        compare_with_eager(run.compiled, fn, [torch.randn(shape[0] + 200, *shape[1:]) for shape in shapes])


@pytest.mark.parametrize("dynamic", [False, True])
def test_interleaved_accesses_are_combined(each_chip, dynamic):
    def rotate_pairs(x, cos, sin):
        rotated, unrotated = x.chunk(2, -1)
        even, odd = rotated[..., 0::2], rotated[..., 1::2]
        return torch.cat((torch.stack((even * cos - odd * sin, odd * cos + even * sin), -1).flatten(-2), unrotated), -1)

    x = torch.randn(3, 37, 80, dtype=torch.bfloat16, requires_grad=True)
    run = check(rotate_pairs, x, *torch.randn(2, 37, 20).bfloat16(), dynamic=dynamic)
    if not dynamic:
        assert all("tl.join" in source or "tl.pointer_type" in source for source in run.sources)
        assert_no_scalar_loops(run.calls)


@pytest.mark.parametrize("dynamic", [False, True])
def test_one_element_per_row_is_a_selection(each_target, dynamic):
    def gather_and_scatter(x, index):
        return (
            x.log_softmax(1).gather(1, index),
            x.scatter(1, index, 2.0),
            x.scatter(0, index[:1].expand(1, 50) % 9, x[:1] * 2),
        )

    run = check(gather_and_scatter, torch.randn(9, 50, requires_grad=True), torch.randint(50, (9, 1)), dynamic=dynamic)
    assert not any("atomic" in source for source in run.sources)


def test_in_place_updates(each_target):
    def update(x, y, z):
        before = x * 2
        x.add_(y).mul_(3)
        y[1:].copy_(y[:-1] + 1)
        z.copy_(z.t() + x[:, :12])
        return before, x + y

    check(update, torch.randn(12, 40), torch.randn(12, 40), torch.randn(12, 12))


def test_python_floats_are_not_passed_as_float64(each_target):
    def compute_gradient(x, g, scale):
        return torch.ops.aten.hardtanh_backward(g, x, -0.5, 0.7).sum(0) * scale

    run = check(compute_gradient, torch.randn(16, 64), torch.randn(16, 64), 0.3, dynamic=True)
    compare_with_eager(run.compiled, compute_gradient, (torch.randn(16, 64), torch.randn(16, 64), 1.7))
    assert (
        each_target == "gpu-plan"
        or DEVICE == "cuda"
        or not any("64" in t for c in run.get_calls("triton") for t in c.kernel.source.signature.values())
    )


def test_float64_runs_eagerly_on_ascend(each_chip):
    is_ascend = target.get_chip(DEVICE).is_ascend
    run = check(
        lambda x, y: ((x * x).sum(1), y + 1),
        torch.randn(5, 30).double(),
        torch.randn(9),
        eager=["mul", "sum"] * is_ascend,
    )
    assert (
        all("float64" in call.notes[0] for call in run.get_calls("eager")) and bool(run.get_calls("eager")) == is_ascend
    )


@pytest.mark.parametrize("fallback_list, eager", [("aten.div", {"div"}), ("aten.add.Tensor,aten.sin", {"add", "sin"})])
def test_fallback_list(fallback_list, eager):
    with config.patch(fallback_list=fallback_list):
        run = check(lambda x: ((x / 3).sin() + x).exp(), torch.randn(50), eager=eager)
    assert {call.name.split(".")[1] for call in run.get_calls("eager")} == eager


def test_allfallback_generates_nothing():
    with config.patch(fallback_list="allfallback"):
        run = check(
            lambda x: F.gelu(x.t()).softmax(0), torch.randn(5, 9, requires_grad=True), eager=[""], expect_kernel=False
        )
    assert not run.get_calls("triton")


def test_unknown_operator_in_the_fallback_list():
    with config.patch(fallback_list="aten.divv"), pytest.raises(Exception, match="'aten.divv'"):
        check(lambda x: x + 1, torch.randn(3))


def test_embedding_and_its_gradient(each_target):
    table, ids = torch.randn(50, 40, requires_grad=True), torch.randint(50, (6, 11))
    run = check(lambda table, ids: F.embedding(ids, table, padding_idx=3) * 2, table, ids)
    assert_no_scalar_loops(run.calls)


def test_returned_arange_stays_an_affine_index(each_chip):
    def apply_mask(scores, table):
        positions = torch.arange(24, device=scores.device) + 2
        return scores.where(positions[None] <= positions[:, None], -9.0), table[positions[None]], positions

    run = check(apply_mask, torch.randn(24, 24), torch.randn(30, 16))
    assert not any("device_assert" in source for source in run.sources)
    assert_no_scalar_loops(run.calls)


def test_clamping_64_bit_data_is_exact(each_chip):
    x = torch.tensor([0, 5, -7, 2**31, 2**32 + 3, -(2**32) + 3, 2**62, -(2**63), 99, 100] * 9)
    assert_no_scalar_loops(check(lambda x: (x.clamp(-6, 99), x == 3, x > 99), x).calls)


def test_comparing_and_selecting_64_bit_data(each_chip):
    def compare_pairs(x):
        return x[:, None] < x, x[:, None] == x, x[:, None] >= x, torch.heaviside(x, x.flip(0))

    check(
        compare_pairs, torch.tensor([0, 5, -7, 2**31, 2**31 - 1, 2**32 + 5, -(2**32) + 5, 2**62, 2**62 + 1, -(2**63)])
    )


def test_concat_of_many_inputs_is_one_library_call():
    run = check(lambda *inputs: torch.cat(inputs) * 2, *torch.randn(12, 40), eager=["cat"])
    assert len(run.calls) == 2


@pytest.mark.parametrize("pool, shape", [(F.avg_pool1d, (2, 3, 9)), (F.avg_pool3d, (1, 2, 9, 9, 9))])
def test_gradient_of_an_out_of_bounds_pooling_window(each_chip, pool, shape):
    check(lambda x: pool(x, 6, 3, 2, ceil_mode=True) * 2, torch.randn(shape, requires_grad=True), eager=["avg_pool"])


def test_row_gather_and_scatter(each_target):
    def index_rows(x, ids, update):
        return x[ids] + 1, x[:, ids % 5].exp(), x.index_copy(0, ids % 30, update), x.index_add(0, ids % 4, update)

    check(index_rows, torch.randn(30, 5, 24), torch.randperm(30)[:9] - 30, torch.randn(9, 5, 24))


def test_element_gather_and_scatter(each_target):
    def index_elements(x, index):
        return x.gather(1, index) + 1, x.scatter(1, index, 2.0), x.scatter_add(1, index // 2, x[:, :7])

    index = torch.rand(12, 20).argsort(1)[:, :7]
    falls_back = not target.get_chip(DEVICE).supports_element_gather
    run = check(index_elements, torch.randn(12, 20), index, eager=["gather", "scatter"] * falls_back)
    assert bool(run.get_calls("eager")) == falls_back


@pytest.mark.skipif(not target.is_emulated(), reason="a failed assertion may be fatal on a device")
@pytest.mark.parametrize("invalid_index", [10, -11, 2**32 + 1])
def test_an_index_out_of_range_is_an_error(each_chip, invalid_index):
    x, ids = torch.randn(10, 16, device=DEVICE), torch.tensor([1, invalid_index], device=DEVICE)
    for fn in (lambda: x[ids] + 1, lambda: x.index_put((ids,), x[:2] * 2)):
        with fresh_compile(), pytest.raises(RuntimeError, match="index out of bounds"):
            torch.compile(fn)()


def test_random_numbers(each_target):
    def sample(x):
        return (
            torch.rand_like(x),
            torch.randn_like(x),
            torch.randint_like(x, 3, 13, dtype=torch.int64),
            F.dropout(x, 0.25),
        )

    x, compiled = torch.ones(200, 250, device=DEVICE), torch.compile(sample)
    with fresh_compile() as calls:
        torch.manual_seed(5)
        uniform, normal, integers, dropped = (out.cpu() for out in compiled(x))
        second_uniform = compiled(x)[0].cpu()
        torch.manual_seed(5)
        assert torch.equal(compiled(x)[0].cpu(), uniform) and not torch.equal(second_uniform, uniform)
    assert all("randint" in call.name for call in calls if call.kind == "eager")  # the seeds
    assert uniform.min() >= 0 and uniform.max() < 1
    assert (uniform.histc(10, 0, 1) - 5000).abs().max() < 350
    assert abs(normal.mean()) < 0.02 and abs(normal.std() - 1) < 0.02 and abs(normal.pow(4).mean() - 3) < 0.2
    assert (integers.flatten().bincount()[3:] - 5000).abs().max() < 350 and integers.min() == 3 and integers.max() == 12
    assert abs((dropped == 0).float().mean() - 0.25) < 0.01
    neighbors = torch.stack([uniform[1:, 1:].flatten(), uniform[:-1, 1:].flatten(), uniform[1:, :-1].flatten()])
    assert (neighbors.corrcoef() - torch.eye(3)).abs().max() < 0.02


def test_offsets_that_exceed_int32(each_chip):
    def read_distant_rows(x):
        return x[:: 2**15, :300] * 2, x[:: 2**15, :300].sum(1), x[-1].cumsum(0)

    x = torch.empty(2**16 + 1, 2**15 + 8, dtype=torch.int8, device=DEVICE)  # only the written pages are allocated
    x[:: 2**15] = torch.randint(-60, 60, (3, x.shape[1]), dtype=torch.int8).to(DEVICE)
    with fresh_compile() as calls:
        results = torch.compile(read_distant_rows)(x)
    assert all(call.kind == "triton" for call in calls)
    assert all(torch.equal(actual, eager) and eager.any() for actual, eager in zip(results, read_distant_rows(x)))


@pytest.mark.parametrize("shape, factor", [((2, 3, 5, 24), 2), ((2, 3, 7, 9), (3, 1)), ((2, 3, 40), 4)])
def test_upsampling_by_integer_factors_needs_no_gather(each_target, shape, factor):
    run = check(lambda x: F.interpolate(x, scale_factor=factor), torch.randn(shape, requires_grad=True))
    assert not any("atomic" in source for source in run.sources)


@pytest.mark.parametrize("options", [{"scale_factor": 1.5}, {"scale_factor": 2, "mode": "bilinear"}])
def test_fractional_and_bilinear_upsampling(each_target, options):
    x = torch.randn(2, 3, 6, 10, requires_grad=True)
    check(lambda x: F.interpolate(x, **options), x, eager=["index"], tolerance_factor=2)


def test_selections_of_64_bit_values(each_target):
    a, b = torch.randint(-(2**62), 2**62, (2, 3, 70))
    check(lambda a, b: torch.cat((a[:, :3], b[:, :2] + 1, a[:, 5:6], b), 1).where(a[:, :1] > 0, 7), a, b)


def test_interleaved_bool_loads(each_target):
    check(lambda keep: keep[:, 0::2] & ~keep[:, 1::2], torch.rand(5, 24) > 0.5)


def test_fallback_mutation_is_visible_to_later_kernels(each_target):
    def normalize_by_counts(x, index):
        counts = torch.ones_like(x).index_add(1, index, x[:, :1].abs().expand(-1, len(index)))
        return counts, (x / counts).cumsum(1)

    check(normalize_by_counts, torch.randn(5, 6), torch.tensor([1, 4, 1, 0]), eager=["index_put"])


def test_scatter_result_is_unaffected_by_later_input_mutation(each_target):
    def scatter_then_update(x, index):
        filled = x.index_put((index,), x.new_ones(()))
        x.copy_(torch.arange(x.numel(), device=x.device).view_as(x))
        return filled.t()

    check(scatter_then_update, torch.randn(5, 40), torch.tensor([1, 3]))


def test_triu_indices(each_chip):
    float64_operators = ["convert_element_type", "mul", "sub", "sqrt", "add", "div", "floor"]
    check(lambda x: torch.triu_indices(12, 9, -2, device=x.device) + x, torch.tensor([1]), eager=float64_operators)


@pytest.mark.parametrize("first_length", [96, 100])
def test_cat_whose_axis_is_split_by_a_reshape(each_chip, first_length):
    def join_and_split(a, b):
        return torch.cat([a, b], 1).reshape(4, 8, 24, 49).mT.chunk(3, -1)[0].relu()

    run = check(join_and_split, torch.randn(4, first_length, 7, 7), torch.randn(4, 192 - first_length, 7, 7))
    if first_length % 24 == 0:  # the mask is then a range of the outer axis
        assert_no_scalar_loops(run.calls)
