"""FlexAttention's results and gradients, against dense attention in float64."""

import contextlib
import dataclasses
import math
import os

import pytest
import torch
from harness import (
    DEVICE,
    assert_matches_reference,
    assert_no_scalar_loops,
    check,
    expose_data_races,
    fresh_compile,
    run_step,
)
from torch.nn.attention.experimental._paged_attention import PagedAttention
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

from torch_npu._inductor import config, target
from torch_npu._inductor.target import chips

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@pytest.fixture(autouse=True)
def _skip_the_ascend_compiler():
    """The compiler dominates the run time, so only the tests that request `ascend_compiler` run it."""
    with config.patch(emulator_compiles=False):
        yield


@pytest.fixture
def ascend_compiler(_skip_the_ascend_compiler):
    with config.patch(emulator_compiles=os.environ.get("TORCH_NPU_EMULATE_COMPILE") != "0"):
        yield


@pytest.fixture(params=["Ascend", "H100"] if DEVICE == "npu" and target.is_emulated() else ["device"])
def each_family(request):
    """The kernels for Ascend chips differ only in their tiles. GPU kernels differ in their loops and rounding."""
    with target.override_target_chip(chips.H100) if request.param == "H100" else contextlib.nullcontext():
        yield


def causal(b, h, q, k):
    return q >= k


def window(b, h, q, k):
    return (q >= k) & (q - k < 70)


def compute_dense_attention(q, k, v, score_mod, mask_mod, scale=None):
    """Return the output, the log-sum-exp and the maximum score, rounded where eager FlexAttention rounds."""
    group = q.shape[1] // k.shape[1]
    k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    scores = (q @ k.mT).to(torch.promote_types(q.dtype, FP32)) * (q.shape[-1] ** -0.5 if scale is None else scale)
    positions = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
    scores = score_mod(scores, *positions) if score_mod else scores
    scores = scores.masked_fill(~mask_mod(*positions), -math.inf) if mask_mod else scores
    is_masked_row = (scores == -math.inf).all(-1, keepdim=True)
    safe = scores.masked_fill(is_masked_row, 0)
    lse = safe.logsumexp(-1, keepdim=True).masked_fill(is_masked_row, -math.inf).squeeze(-1)
    return safe.softmax(-1).masked_fill(is_masked_row, 0).to(q.dtype) @ v, lse, scores.detach().amax(-1)


def create_qkv(
    batch=1, heads=2, queries=192, keys=None, qk_head_dim=32, v_head_dim=None, kv_heads=None, dtype=BF16, grad=True
):
    kv = (batch, kv_heads or heads, keys or queries)
    shapes = (batch, heads, queries, qk_head_dim), (*kv, qk_head_dim), (*kv, v_head_dim or qk_head_dim)
    return [torch.randn(shape).to(dtype).requires_grad_(grad) for shape in shapes]


class Case:
    """`score` and `mask` build the mods from the captured tensors, so that each device gets its own."""

    def __init__(
        self, score=None, mask=None, block=128, varies_along=(False, False), result_count=1, dynamic=False, **keywords
    ):
        self.score, self.mask, self.block, self.varies_along = score, mask, block, varies_along
        self.result_count, self.keywords = result_count, keywords
        self.aux = AuxRequest(lse=result_count > 1, max_scores=result_count > 2)
        self.compiled = torch.compile(self.flex, fullgraph=True, dynamic=dynamic)

    def flex(self, q, k, v, blocks, *captured):
        score_mod = self.score and self.score(*captured)
        out, aux = flex_attention(q, k, v, score_mod, blocks, enable_gqa=True, return_aux=self.aux, **self.keywords)
        return out, *(x for x in aux if x is not None)

    def create_blocks(self, q, k, mask_mod):
        batches, heads = (size if separate else None for size, separate in zip(q.shape, self.varies_along))
        return create_block_mask(mask_mod, batches, heads, q.shape[2], k.shape[2], DEVICE, self.block)

    def run_compiled(self, q, k, v, *captured):
        return self.compiled(q, k, v, self.mask and self.create_blocks(q, k, self.mask(*captured)), *captured)

    def run_reference(self, q, k, v, *captured):
        mods = (build and build(*captured) for build in (self.score, self.mask))
        return compute_dense_attention(q, k, v, *mods, self.keywords.get("scale"))[: self.result_count]

    def compare_with_reference(self, *args):
        with expose_data_races() as self.launches:
            self.outputs, _ = run_step(self.run_compiled, args, DEVICE)
        rounded, exact = (run_step(self.run_reference, args, "cpu", dtype)[0] for dtype in (None, torch.float64))
        assert all(result.count_nonzero() for result in exact[:1]), "zeros would pass this test"
        actual, rounded = ([result.contiguous() for result in group] for group in (self.outputs, rounded))
        assert_matches_reference(actual, rounded, exact, tolerance_factor=2 if args[0].dtype == FP32 else 1)

    def check(self, *args):
        with fresh_compile() as self.calls:
            self.compare_with_reference(*args)
        assert self.roles[0] in ("forward", "mask")
        return self

    @property
    def kernels(self):
        return [call.kernel for call in self.attention_calls]

    @property
    def roles(self):
        return [kernel.name.split("_")[2] for kernel in self.kernels]

    @property
    def attention_calls(self):
        return [call for call in self.calls if call.name.startswith("flex_attention")]


def without_captures(mod):
    return lambda *captured: mod


def create_document_ids(length):
    return (torch.arange(length) * 5 // length).int()


# The score_mod, the mask_mod and the tensors that they capture.
VARIANTS = {
    "causal": (None, without_captures(causal), list),
    "window": (None, without_captures(window), list),
    "prefix": (None, lambda ends: lambda b, h, q, k: (k < ends[b]) | (q >= k), lambda: [torch.tensor([150]).int()]),
    "document": (None, lambda ids: lambda b, h, q, k: ids[q] == ids[k], lambda: [create_document_ids(256)]),
    "alibi": (
        lambda m: lambda s, b, h, q, k: s + m[h] * (k - q),
        without_captures(causal),
        lambda: [torch.rand(2) / 8],
    ),
    "softcap": (without_captures(lambda s, b, h, q, k: 2 * torch.tanh(s / 2)), without_captures(causal), list),
    "bias": (
        lambda bias: lambda s, b, h, q, k: s + bias[h, q, k],
        without_captures(causal),
        lambda: [torch.randn(2, 256, 256, requires_grad=True)],
    ),
}


@pytest.mark.parametrize("mode", ["in", "out"])
@pytest.mark.parametrize("name", VARIANTS)
def test_variants(name, mode, each_emitter):
    score, mask, captured = VARIANTS[name]
    case = Case(score, mask, kernel_options={"MASK_MODE": mode}).check(*create_qkv(queries=256), *captured())
    masking = ["mask"] * (mode == "out")
    assert case.roles == [*masking, "forward", *masking, "dq", *masking, "dkv"]


@pytest.mark.parametrize("name", VARIANTS)
def test_variants_with_the_default_plan(name, each_family, ascend_compiler):
    score, mask, captured = VARIANTS[name]
    assert_no_scalar_loops(Case(score, mask).check(*create_qkv(queries=256), *captured()).attention_calls)


def test_documents_with_64_bit_ids():
    Case(mask=VARIANTS["document"][1]).check(
        *create_qkv(queries=256, grad=False), (create_document_ids(256).long() << 32) + (1 << 60)
    )


def test_multiple_batches_and_heads(each_family):
    Case().check(*create_qkv(2, 4, 128, dtype=FP16))


def test_ragged_lengths_and_head_sizes(each_family, ascend_compiler):
    case = Case(mask=without_captures(causal), result_count=2, scale=0.3)
    case.check(*create_qkv(2, 4, 150, 203, qk_head_dim=24, v_head_dim=40, kv_heads=2, dtype=FP32))
    assert_no_scalar_loops(case.attention_calls)


@pytest.mark.parametrize(("block", "mode"), [((48, 100), "out"), (8, "in"), (256, "in")])
def test_irregular_block_sizes(block, mode):
    Case(mask=without_captures(window), block=block, kernel_options={"MASK_MODE": mode}).check(*create_qkv(queries=300))


@pytest.mark.parametrize("mode", ["in", "out"])
def test_length_divisible_by_tile_but_not_by_block(mode):
    tiles = {f"BLOCK_{name}": 64 for name in ("M", "N", "M1", "N1", "M2", "N2")}
    Case(mask=without_captures(lambda b, h, q, k: q <= k), kernel_options={"MASK_MODE": mode, **tiles}).check(
        *create_qkv(queries=192)
    )


def test_fully_masked_tiles_are_skipped():
    def count_loaded_bytes(mask):
        case = Case(mask=without_captures(mask), kernel_options={"BLOCK_M": 32, "BLOCK_N": 32, "MASK_MODE": "in"})
        return sum(launch.loaded_bytes for launch in case.check(*create_qkv(queries=256, grad=False)).launches)

    if DEVICE != "npu" or not target.is_emulated():
        pytest.skip("only the emulator counts bytes")
    assert count_loaded_bytes(window) < 0.7 * count_loaded_bytes(lambda b, h, q, k: (q - k - 35).abs() <= 35)


def test_partial_blocks_exceed_the_mask_slots():
    def scattered(b, h, q, k):
        return (q + k * 3 + b + h) % 5 > 1

    case = Case(
        mask=without_captures(scattered), block=32, varies_along=(True, True), kernel_options={"MASK_MODE": "out"}
    )
    case.check(*create_qkv(2, 4, 128, kv_heads=2))


def test_keys_broadcast_over_batches():
    q, k, v = create_qkv(3, queries=64)
    Case(mask=without_captures(causal), block=32, varies_along=(True, False)).check(
        q, *(x.detach()[:1].clone().requires_grad_() for x in (k, v))
    )


def test_fully_masked_rows(each_family):
    case = Case(mask=without_captures(lambda b, h, q, k: (q >= k + 140) & (k > 3)), result_count=2).check(
        *create_qkv(queries=256)
    )
    out, lse, dq = case.outputs[:3]
    assert not out[:, :, :144].any() and not dq[:, :, :144].any() and (lse[:, :, :144] == -math.inf).all()


def test_only_full_blocks():
    Case(mask=without_captures(lambda b, h, q, k: q // 64 >= k // 64), block=64).check(*create_qkv())


@pytest.mark.parametrize("mode", ["in", "out"])
def test_nan_key_at_a_masked_position(mode, each_family):
    """Only the last query attends to the NaN key."""
    q, k, v = create_qkv(queries=64, grad=False)
    case = Case(mask=without_captures(causal), kernel_options={"MASK_MODE": mode})
    k[:, :, -1] = math.nan
    (out,) = case.check(q, k, v).outputs
    assert out[:, :, :-1].isfinite().all() and out[:, :, -1].isnan().all()


def test_scores_outside_the_range_of_exp():
    """The rows with an offset must not change the other rows' results."""
    case = Case(lambda offsets: lambda s, b, h, q, k: s + offsets[q], without_captures(causal), result_count=2)
    qkv, offsets = create_qkv(queries=64, grad=False), torch.zeros(64)
    expected = case.check(*qkv, offsets).outputs[0]
    offsets[:4] = torch.tensor([200, -200, 50, -math.inf])
    case.compare_with_reference(*qkv, offsets)
    assert torch.equal(case.outputs[0][:, :, 4:], expected[:, :, 4:])


@pytest.mark.parametrize(("offset", "scale"), [(35, 2.0**100), (-35, 2.0**-100)])
def test_extreme_values_with_large_scores(offset, scale):
    """Without the shift by the row maximum, the weighted sum would overflow or underflow."""
    case = Case(without_captures(lambda s, b, h, q, k: s + offset), without_captures(causal))
    q, k, v = create_qkv(queries=64, grad=False)
    expected = case.check(q, k, v).outputs[0]
    torch.testing.assert_close(case.check(q, k, v * scale).outputs[0].cpu() / scale, expected.cpu())


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_several_chunks_per_tile_and_tiles_per_core(dtype, request):
    """A smaller chip gives small inputs the schedule of large ones, with a partial last wave and group of heads."""
    if DEVICE != "npu" or not target.is_emulated():
        pytest.skip("only the emulator takes any chip")
    if dtype == FP16:  # only the simulator runs the cores concurrently, under their flags
        request.getfixturevalue("simulator")
    chip = dataclasses.replace(target.get_chip(DEVICE), cube_cores=4, l2_bytes=400_000)
    ramp = without_captures(lambda s, b, h, q, k: s + (h - 2) * k / 4)
    case = Case(ramp, without_captures(lambda b, h, q, k: q >= k + 40), block=32, result_count=2)
    with target.override_target_chip(chip):
        case.check(*create_qkv(1, 6, 150, kv_heads=3, dtype=dtype, grad=dtype == BF16))
    assert "chunk_steps=2" in case.kernels[0].source.metadata["reason"]


@pytest.mark.parametrize("block", [8, 128])
def test_without_the_pipeline(block):
    case = Case(mask=without_captures(window), block=block, kernel_options={"PIPELINE": False})
    case.check(*create_qkv(1, 1, 150))
    assert not any("sync_block" in kernel.source.code for kernel in case.kernels)


def test_large_negative_scores_act_as_a_mask(each_family):
    padding = without_captures(lambda s, b, h, q, k: s + torch.where(k < 150, -1e9, 0.0))
    Case(padding, kernel_options={"BLOCK_N": 64}).check(*create_qkv(dtype=FP16))


def test_nan_derivative_at_masked_scores():
    def score(s, b, h, q, k):
        return s * (q - k + 1).sqrt() / 8

    case = Case(without_captures(score), without_captures(causal))
    case.run_reference = Case(
        without_captures(lambda s, b, h, q, k: score(s, b, h, q.maximum(k), k)), without_captures(causal)
    ).run_reference
    case.check(*create_qkv(queries=64))


def test_gradients_of_captured_tensors(each_family):
    def score(slopes, table, keys, temperature):
        return lambda s, b, h, q, k: s * temperature * slopes[h] + table[h, q - k + 99] + keys[k] * keys[(q - k).abs()]

    captured = [torch.rand(2), torch.randn(2, 199), torch.randn(100).to(BF16), torch.tensor(0.7)]
    Case(score, without_captures(causal)).check(*create_qkv(2, queries=100), *(x.requires_grad_() for x in captured))


@pytest.mark.parametrize(("queries", "kv_heads"), [(1, 1), (5, 4)])
def test_short_queries_split_the_keys(queries, kv_heads, each_family):
    alibi = without_captures(lambda s, b, h, q, k: s + (h + 1) * k / 1000)
    case = Case(alibi, without_captures(lambda b, h, q, k: k > 300 + q), result_count=3)
    case.check(*create_qkv(1, 4, queries, 1100, kv_heads=kv_heads, grad=False))
    assert any("split-keys" in note for note in case.calls[0].notes)


def test_decoding_from_a_paged_cache(ascend_compiler):
    page_size, lengths = 64, torch.tensor([300, 70])
    cache = PagedAttention(10, page_size, 2, device="cpu")
    for batch, length in ((0, 100), (1, 70), (0, 300)):  # so that the first sequence's pages are not contiguous
        cache.reserve(torch.tensor(batch), torch.tensor(length))
    q, k, v = create_qkv(2, 4, 1, 320, kv_heads=2, grad=False)
    pages = [torch.zeros(1, 2, 10 * page_size, 32, dtype=BF16) for _ in range(2)]
    for batch, length in enumerate(lengths):
        cache.assign(
            torch.tensor([batch]), torch.arange(length)[None], k[[batch], :, :length], v[[batch], :, :length], *pages
        )

    def create_mask(lengths):
        return lambda b, h, q, k: (q + lengths[b] > k) & (lengths[b] - k < 200)

    logical_blocks = create_block_mask(create_mask(lengths), 2, None, 1, 320, "cpu", page_size)
    blocks = cache.convert_logical_block_mask(logical_blocks).to(DEVICE)
    cache.physical_to_logical = cache.physical_to_logical.to(DEVICE)
    blocks.mask_mod = cache.get_mask_mod(create_mask(lengths.to(DEVICE)), lengths.to(DEVICE))
    inputs, score_mod = (x.to(DEVICE) for x in (q, *pages)), cache.get_score_mod(None)
    with fresh_compile() as calls, expose_data_races():
        out = torch.compile(flex_attention)(*inputs, score_mod, blocks, enable_gqa=True)
    rounded, exact = (
        compute_dense_attention(*(x.to(dtype) for x in (q, k, v)), None, create_mask(lengths))[:1]
        for dtype in (BF16, torch.float64)
    )
    assert_matches_reference([out.cpu()], rounded, exact)
    assert_no_scalar_loops(calls)


@pytest.mark.parametrize("mode", ["in", "out"])
def test_dynamic_lengths(mode):
    case = Case(mask=VARIANTS["document"][1], block=64, dynamic=True, kernel_options={"MASK_MODE": mode})
    case.check(*create_qkv(7, queries=150), create_document_ids(150))
    with torch.compiler.set_stance("fail_on_recompile"):
        blocks = case.create_blocks
        case.create_blocks = lambda *args: torch.compiler.set_stance("default")(blocks)(*args)
        case.compare_with_reference(*create_qkv(5, queries=333), create_document_ids(333))


def test_strided_inputs_and_surrounding_operators(each_emitter):
    def layer(packed, attend=flex_attention):
        q, k, v = packed.unflatten(-1, (3, 2, 32)).permute(2, 0, 3, 1, 4)
        out = attend(q, k * 2, v.mT.contiguous().mT, lambda s, b, h, q, k: s + (q - k) / 64)
        return out, out.transpose(1, 2).flatten(2).relu()

    def exact(packed):
        return layer(packed, lambda *args: compute_dense_attention(*args, None)[0])

    # Without a block mask, PyTorch builds a dummy one, and sorts its lists for the backward pass.
    run = check(
        layer, torch.randn(2, 80, 192, dtype=BF16, requires_grad=True), reference_fn=exact, eager=["sort", "index"]
    )
    assert sum(call.name.startswith("flex_attention") for call in run.get_calls("triton")) == 3
    assert bool(run.get_calls("dvm")) == (each_emitter == "dvm")


def test_buffers_updated_between_two_calls():
    def decode(q, keys, values, new, bias, attend=flex_attention):
        def score(s, b, h, q, k):
            return s + bias[k] + (k - keys.shape[2]) / 8

        keys[:, :, 5:6] = new
        first = attend(q, keys, values, score)
        values.mul_(2)
        bias.neg_()
        return attend(first, keys, values, score)

    def exact(*args):
        return decode(*args, lambda *args: compute_dense_attention(*args, None)[0])

    q, k, v = create_qkv(queries=20, keys=40, grad=False)
    check(decode, q, k, v, k[:, :, :1] * 3, torch.randn(40), reference_fn=exact, dynamic=True)


def test_zero_key_length():
    q, k = torch.randn(1, 2, 8, 16, device=DEVICE), torch.randn(1, 2, 0, 16, device=DEVICE)
    with fresh_compile(), expose_data_races():
        torch.testing.assert_close(torch.compile(flex_attention)(q, k, k), torch.zeros_like(q))


def test_create_block_mask_compiled():
    def lists(mask):
        return [x for x in mask.as_tuple() if isinstance(x, torch.Tensor)]

    with fresh_compile() as calls:
        compiled = torch.compile(create_block_mask, fullgraph=True)(window, None, None, 300, 300, DEVICE, 32)
    assert any(call.kind == "triton" for call in calls)
    torch.testing.assert_close(lists(compiled), lists(create_block_mask(window, None, None, 300, 300, DEVICE, 32)))


@pytest.mark.skipif(DEVICE != "cuda", reason="only a GPU has tensor descriptors")
@pytest.mark.parametrize(("block", "dynamic"), [(128, False), ((128, 100), False), (64, True)])
def test_descriptors(block, dynamic):
    case = Case(
        VARIANTS["softcap"][0], without_captures(window), block, dynamic=dynamic, kernel_options={"USE_TMA": True}
    )
    q, k, v = create_qkv(3, 4, 300, 333, qk_head_dim=88, v_head_dim=40, kv_heads=2, dtype=FP16)
    case.check(q.detach()[..., 8:].requires_grad_(), k.detach()[..., :80].requires_grad_(), v)
    assert "descriptor0.load" in case.kernels[0].source.code
