"""Reductions over any axes, and the norms and losses built from them."""

import math
import random
import re

import pytest
import torch
import torch.nn.functional as F
from cases import SEEDS, create_random_shape, create_random_tensor
from harness import DEVICE, assert_no_scalar_loops, check, compare_with_eager, fresh_compile

from torch_npu._inductor import target
from torch_npu._inductor.bench.workloads import rms_norm, rotate

requires_emulator = pytest.mark.skipif(not target.is_emulated(), reason="counts bytes on the emulator")

REDUCTIONS = {
    "sum": lambda x, axes: x.sum(axes),
    "mean": lambda x, axes: (x * 1.5).mean(axes, keepdim=True),
    "prod": lambda x, axes: (x / 64 + 1).prod(axes[0]),
    "extremes": lambda x, axes: (x.amax(axes), x.amin(axes)),
    "any": lambda x, axes: ((x > 0).any(axes), (x > -2).all(axes)),
    "arg": lambda x, axes: (x.max(axes[0]), x.argmin(), x + 1),
    "variance": lambda x, axes: torch.var_mean(x * 1.0, axes, correction=0),
    "center": lambda x, axes: x - x.amax(axes, keepdim=True) + x.sum(axes, keepdim=True),
    "logsumexp": lambda x, axes: (x * 1.0).logsumexp(axes),
}


@pytest.mark.parametrize("seed", range(2 * len(SEEDS)))
def test_random_axes_and_layout(each_target, seed):
    rng = random.Random(seed)
    reduce = list(REDUCTIONS.values())[seed % len(REDUCTIONS)]
    shape = create_random_shape(rng, rng.randint(1, 4))
    axes = rng.sample(range(len(shape)), rng.randint(1, len(shape)))
    dtype = rng.choice([torch.float32, torch.float32, torch.bfloat16, torch.float16, torch.int32, torch.int64])
    check(lambda x: reduce(x, axes), create_random_tensor(rng, shape, dtype), dynamic=rng.random() < 0.25)


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (1, 0, 2, 3)])
@pytest.mark.parametrize("shape", [(2, 8, 96, 128), (2, 4, 3, 8)])
def test_permuted_weight_gradient(each_target, order, shape):
    def compute_gradient(g, q, s):
        return (g.permute(order) * q * torch.rsqrt(s[..., None] / 128 + 1e-6)).sum((0, 1, 2))

    permuted = [shape[axis] for axis in order]
    check(compute_gradient, torch.randn(shape), torch.randn(permuted).bfloat16(), torch.rand(permuted[:3]) + 1)


def test_tile_with_several_rows_and_two_reduction_axes(each_chip):
    x = torch.randn(12, 1100, 7, 7) + torch.arange(1100).view(-1, 1, 1) % 5
    run = check(lambda x: x - x.mean((0, 2, 3), keepdim=True), x.bfloat16())
    # Upstream Triton miscompiles such a sum if the two axes are merged first, which the emulator would not show.
    assert not any(re.search(r"tl\.sum\(tl\.reshape\(\w+, \[\d+,", source) for source in run.sources)


def test_reduction_to_one_element(each_target):
    assert check(lambda x: x.sum(0, keepdim=True), torch.randn(4096)).outputs[0].shape == (1,)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.int8])
def test_argmax_and_argmin(each_target, dtype):
    def find_extreme_indices(x):
        return x.t().argmax(), x[:, :30].argmin(), x.argmax(1), x.argmin(0), x.t().max(1)

    x = torch.randint(-3, 4, (40, 50)).to(dtype)  # with many ties
    if dtype.is_floating_point:
        x[7, 9] = x[7, 20] = x[3, 21] = math.nan
        x[11] = -math.inf
    check(find_extreme_indices, x)


@pytest.mark.parametrize(
    "shape, k, dim, largest, dtype",
    [
        ((300, 128), 8, -1, True, torch.float32),
        ((5, 60, 7), 3, 1, False, torch.bfloat16),
        ((4, 9), 4, 0, True, torch.float16),
        ((1000,), 1, 0, False, torch.float32),
    ],
)
def test_topk_with_small_k(each_target, shape, k, dim, largest, dtype):
    def topk_by_stable_sort(x):
        return [result.narrow(dim, 0, k) for result in x.sort(dim=dim, descending=largest, stable=True)]

    x = (torch.randint(-40, 40, shape) / 8 + 1 / 16).to(dtype)  # with ties
    x.view(-1)[:6] = torch.tensor([math.nan, -math.nan, math.inf, -math.inf, -math.inf, -math.inf])
    with fresh_compile() as calls:
        results = torch.compile(lambda x: x.topk(k, dim, largest))(x.to(DEVICE))
    assert calls and all(call.kind != "eager" for call in calls)
    torch.testing.assert_close(
        [result.cpu() for result in results], topk_by_stable_sort(x), rtol=0, atol=0, equal_nan=True
    )


def test_routing_to_experts(each_target):
    def route(logits):
        probabilities, experts = logits.softmax(-1).topk(8)
        return probabilities / probabilities.sum(-1, keepdim=True), experts

    check(route, *create_training_inputs((70, 128)), eager=["scatter"])


@pytest.mark.parametrize("name", ["sum", "extremes", "arg", "variance", "center", "logsumexp"])
def test_reduction_with_few_outputs_is_split(each_chip, name):
    def reduce(x):
        return REDUCTIONS[name](x, [1])

    x = torch.randn(2, 300_001)
    run = check(reduce, x)
    assert max(call.kernel.source.metadata["programs"] for call in run.calls) >= 20
    second_outputs, _ = compare_with_eager(run.compiled, reduce, [x])
    assert all(torch.equal(a, b) for a, b in zip(second_outputs, run.outputs))


def test_symbolic_length_far_from_its_hint(each_target):
    def compute_statistics(x):
        return x.sum(), x.var(), x.argmax(), x.softmax(0)

    run = check(compute_statistics, torch.randn(5000), dynamic=True)
    for length in (2, 77, 100_003):
        with torch.compiler.set_stance("fail_on_recompile"):
            compare_with_eager(run.compiled, compute_statistics, [torch.randn(length)])


def test_data_dependent_size(each_chip):
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        check(lambda x: (x[x[:, 0] > 0] * 2).sum(0), torch.randn(90, 20), eager=["nonzero", "index"])


def test_half_types_accumulate_in_fp32(each_target):
    run = check(lambda x: x.sum(1), torch.full((3, 6000), 1 / 3).bfloat16())
    assert (run.outputs[0].float().cpu() - 2004).abs().max() <= 8


@pytest.mark.parametrize("shape, axis", [((6, 700), 1), ((4, 50_000), 1), ((20_000, 24), 0)])
def test_variance_with_a_large_mean(each_target, shape, axis):
    x = torch.randn(shape) + 1000
    # Eager accumulates in float64 here. A sum of squares in fp32 would have a 10% error; the tolerance is 0.005%.
    check(lambda x: x.var(axis), x, tolerance_factor=100)


@pytest.mark.parametrize("width", [100, 40_000])
@pytest.mark.parametrize("function", [torch.softmax, torch.log_softmax, torch.logsumexp])
def test_softmax_with_infinities(each_target, width, function):
    x = torch.randn(6, width) * 30
    x[0, : width * 9 // 10] = x[1] = -math.inf
    x[2, 5], x[3, -1] = math.inf, math.nan
    x[4] -= 5000
    check(lambda x: function(x, 1), x)


def create_training_inputs(*shapes, dtype=torch.float32):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


NORMS = {
    "rms": (rms_norm, [(700, 256), (256,)]),
    "rms wide": (rms_norm, [(90, 4096), (4096,)]),
    "permuted rms": (lambda x, w: rms_norm(x, w).transpose(1, 2).contiguous(), [(2, 130, 6, 128), (128,)]),
    "layer": (lambda x, w, b: F.layer_norm(x, (200,), w, b), [(3, 401, 200), (200,), (200,)]),
}


@pytest.mark.parametrize("name", NORMS)
def test_norm_gradients_read_their_inputs_once(each_target, name):
    norm, shapes = NORMS[name]
    inputs = create_training_inputs(*shapes, dtype=torch.bfloat16)
    run = check(norm, *inputs)
    if each_target != "dvm":
        assert len(run.calls) <= 3
        assert max(len(call.writes) for call in run.calls[1:]) == len(shapes)
        assert_no_scalar_loops(run.calls)


@pytest.mark.parametrize("shape", [(3, 50, 70), (300, 20, 33), (2, 700, 128)])
def test_sums_of_rows_and_of_columns_in_a_batch(each_chip, shape):
    run = check(lambda x: (x.exp().sum(2), (x * 2).amax(1), x + 1), torch.randn(shape))
    assert sum("arg" in name for call in run.calls for name in call.reads) == 1


@pytest.mark.parametrize("norm", [rms_norm, lambda x, w: F.layer_norm(x, w.shape, w)])
def test_rotary_after_a_norm(each_target, norm):
    x, weight = create_training_inputs((2, 37, 6, 128), (128,))
    run = check(lambda x, w, t: rotate(norm(x, w), t.cos(), t.sin()), x, weight, torch.randn(37, 1, 128))
    assert each_target == "dvm" or not any("other=0" in source for source in run.sources)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_long_unaligned_rows(each_chip, dtype):
    def compute_statistics(x, w):
        return x.var(1), x.argmax(1), (x * w).log_softmax(1), w.abs().sum()

    run = check(compute_statistics, torch.randn(9, 70_001, dtype=dtype), torch.randn(70_001), dynamic=True)
    for length in (3, 16_385):
        with torch.compiler.set_stance("fail_on_recompile"):
            compare_with_eager(
                run.compiled, compute_statistics, [torch.randn(9, length, dtype=dtype), torch.randn(length)]
            )


def test_norm_with_rows_larger_than_on_chip_memory(each_target):
    check(rms_norm, *create_training_inputs((5, 70_000), (70_000,)))


@pytest.mark.parametrize("classes", [10, 30_011])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_cross_entropy(each_target, classes, smoothing):
    labels = torch.randint(classes, (48,))
    labels[::5] = -100
    logits = torch.randn(48, classes, dtype=torch.bfloat16, requires_grad=True)
    run = check(lambda x, y: F.cross_entropy(x.float(), y, label_smoothing=smoothing), logits, labels)
    if each_target != "dvm" and classes > 10:
        assert sum(launch.stored_bytes for launch in run.launches) < 1.1 * logits.nbytes  # only the gradient
        assert_no_scalar_loops(run.calls, max_length=len(labels))  # one load for each row's label


@requires_emulator
@pytest.mark.parametrize("shape, temperature", [((132, 40_000), 1), ((2, 300_000), 0.7)])
def test_wide_softmax_stores_no_intermediate(each_chip, shape, temperature):
    x = torch.randn(shape)
    read_count = 2 if each_chip == "gpu-plan" or DEVICE == "cuda" else 3  # on Ascend, a pass in L2 saves arithmetic
    assert check(lambda x: (x / temperature).softmax(1), x).moved_bytes <= (read_count + 1.3) * x.nbytes


@pytest.mark.parametrize("width", [100, 40_000])
def test_scaled_softmax_of_huge_values(each_target, width):
    x = torch.randn(4, width)
    x[0], x[1], x[2, 3], x[3, 5] = -3e30, x[1] * 1e20, -math.inf, math.inf
    check(lambda x, c: ((x * 0.37).softmax(1), (x * c).softmax(1)), x, torch.rand(4, 1) + 0.1)


def test_epilogue_of_a_split_reduction_runs_once(each_target):
    def clip_and_step(weight, grad):
        weight.sub_(grad / grad.norm())
        return grad.argmax()

    check(clip_and_step, torch.randn(300_000) * 1e-3, torch.randn(300_000))


def test_convolutions_train_with_dynamic_image_size():
    def compute_loss(x, weight):
        return F.conv2d(F.conv2d(x, weight).relu(), weight).square().mean()

    with torch.backends.cudnn.flags(enabled=DEVICE == "cuda", allow_tf32=False):
        run = check(
            compute_loss,
            *create_training_inputs((2, 4, 9, 11), (4, 4, 3, 3)),
            eager=["convolution"],
            dynamic=True,
            tolerance_factor=3,
        )
        with torch.compiler.set_stance("fail_on_recompile"):
            compare_with_eager(
                run.compiled, compute_loss, create_training_inputs((2, 4, 14, 8), (4, 4, 3, 3)), tolerance_factor=3
            )


def test_training_with_batch_norm(each_target):
    def compute_loss(x, w1, w2, w3, scale, shift, statistics):
        for weight, (mean, variance) in zip((w1, w2), statistics):
            x = F.batch_norm(F.conv2d(x, weight, stride=2), mean, variance, scale, shift, training=True).relu()
        return F.linear(x.mean((2, 3)), w3).square().mean()

    weights = create_training_inputs((8, 3, 3, 3), (8, 8, 3, 3), (5, 8), (8,), (8,))
    statistics = [(torch.randn(8), torch.rand(8)) for _ in range(2)]
    with torch.backends.cudnn.flags(enabled=DEVICE == "cuda", allow_tf32=False):
        check(compute_loss, torch.randn(4, 3, 23, 23), *weights, statistics, eager=["convolution"], tolerance_factor=3)
