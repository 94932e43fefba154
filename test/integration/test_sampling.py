"""Draws from a distribution: their frequencies against eager's probabilities, and their calls."""

import math

import pytest
import torch
from harness import DEVICE, assert_no_scalar_loops, fresh_compile
from torch._inductor import config as inductor_config

from torch_npu._inductor import config, target
from torch_npu._inductor.bench.sampling import draw_by_exponential, mask_top_k, mask_top_p, sample_from_top_k


@pytest.fixture(autouse=True)
def _skip_offline_compiler():
    """It would take most of the time. `assert_no_scalar_loops` still runs it."""
    with config.patch(emulator_compiles=False):
        yield


def run_sampler(sample, logits):
    with fresh_compile() as calls:
        tokens = torch.compile(sample, fullgraph=True, dynamic=False)(logits.to(DEVICE))
    assert [call.name for call in calls if call.kind == "eager"] == ["aten.randint.low_out"]  # the seed
    assert tokens.dtype == torch.int64
    return tokens.cpu(), calls


def assert_has_distribution(tokens, probabilities):
    """No token is impossible, and each range of tokens is as frequent as expected, within 4.5 standard deviations."""
    assert probabilities[tokens].min() > 0
    errors = torch.bincount(tokens.flatten(), minlength=len(probabilities)) / tokens.numel() - probabilities
    assert errors.cumsum(0).abs().max() < 4.5 * 0.5 / math.sqrt(tokens.numel())
    assert (errors.abs() <= 4.5 * (probabilities / tokens.numel()).sqrt() + 3 / tokens.numel()).all()


def draw_by_multinomial(probabilities):
    return torch.multinomial(probabilities, 1)


def create_logits(length, top_values):
    """Return a row with `top_values` at its first index, at its last ones, and spread in between."""
    indices = torch.cat([torch.linspace(0, length - 4, len(top_values) - 3).long(), torch.arange(length - 3, length)])
    return (torch.rand(length) - 3).index_put_((indices,), torch.tensor(top_values))


def test_top_k_then_top_p_takes_three_calls(each_chip):
    row = create_logits(20_000, [0.5, 2, 1.5, 0.1, 1, 0.2, 2.5, 0.3])
    tokens, calls = run_sampler(lambda x: sample_from_top_k(x, 6, 0.8, 0.7), row.repeat(100, 1))
    values, indices = (row / 0.7).topk(6)
    weights = (weights := values.softmax(0)).masked_fill(weights.cumsum(0) - weights > 0.8, 0)
    assert_has_distribution(tokens, torch.zeros_like(row).index_put_((indices,), weights / weights.sum()))
    assert len(calls) == 3
    assert_no_scalar_loops(calls)


# With k=4, 14 elements tie with the threshold: in the head, in blocks of their own, and beside larger elements.
TIED_VALUES = [1.0, 1.0, 2.0, *[1.0] * 5, 2.0, *[1.0] * 5, 1.0, 2.0, 1.0]


@pytest.mark.parametrize(
    ("length", "top_p", "draw", "dtype"),
    [
        (20_011, None, draw_by_exponential, torch.bfloat16),
        (20_011, 0.62, draw_by_multinomial, torch.float32),  # it keeps 6 of the ties
        (90, 0.2, draw_by_multinomial, torch.float32),  # it keeps 2 of the 3 largest elements
    ],
)
def test_threshold_keeps_the_same_ties_as_eager(length, top_p, draw, dtype):
    def compute_probabilities(logits):
        masked = mask_top_k(logits / 1.1, 4)
        return (mask_top_p(masked, top_p) if top_p else masked).softmax(-1, dtype=torch.float32)

    row = create_logits(length, TIED_VALUES).to(dtype)
    tokens, calls = run_sampler(lambda x: draw(compute_probabilities(x)), row.repeat(240, 1))
    probabilities = compute_probabilities(row)
    assert_has_distribution(tokens, probabilities)
    assert torch.equal(tokens.unique(), probabilities.nonzero().flatten())
    assert len(calls) <= 3


def test_threshold_with_a_large_k_counts_ties_in_a_second_pass():
    row = create_logits(60_000, [*[1.0] * 100, *[9.0] * 3, *[1.0] * 200])
    tokens, _ = run_sampler(
        lambda x: draw_by_multinomial(mask_top_p(mask_top_k(x, 200), 0.5).softmax(-1)), row.repeat(40, 1)
    )
    assert torch.equal(tokens.unique(), (row == 9).nonzero().flatten()[1:])


def test_threshold_of_degenerate_rows():
    logits = torch.full((3, 20_011), -math.inf)
    logits[0, 7], logits[1], logits[2, [3, 15_000]] = 1e30, 0, torch.tensor([-200.0, 0])
    tokens, _ = run_sampler(lambda x: draw_by_multinomial(mask_top_p(mask_top_k(x, 20), 1e-6).softmax(-1)), logits)
    assert tokens.flatten().tolist() == [7, 20_010, 15_000]


@pytest.mark.parametrize(("length", "are_logits"), [(40, False), (4096, False), (4096, True)])
def test_multinomial(length, are_logits):
    row = create_logits(length, [6.0, 7, 5, 8, 6])
    row[1 : length // 4] = -math.inf
    source = row if are_logits else row.exp()
    tokens, _ = run_sampler(lambda x: draw_by_multinomial(x.softmax(-1) if are_logits else x), source.repeat(600, 1))
    assert_has_distribution(tokens, row.softmax(0))


def test_multinomial_without_replacement():
    weights = torch.tensor([4.0, 0, 1, 2, 0, 3])
    tokens, _ = run_sampler(lambda x: torch.multinomial(x, 4), weights.repeat(600, 1))
    assert_has_distribution(tokens[:, 0], weights / weights.sum())
    assert torch.equal(tokens.sort().values, torch.tensor([0, 2, 3, 5]).expand(600, 4))


@pytest.mark.skipif(DEVICE != "npu" or not target.is_emulated(), reason="a failed assertion disables a device")
def test_multinomial_rejects_invalid_probabilities():
    compiled = torch.compile(draw_by_multinomial)
    for row in ([1, -1e-3, 1], [1, math.nan, 1], [1, math.inf, 1], [0.0, 0, 0]):
        with pytest.raises(RuntimeError, match="multinomial: a row of probabilities"):
            compiled(torch.tensor([[1.0, 2, 3], row], device=DEVICE))


def test_fallback_random_keeps_eager_tokens():
    probabilities = torch.rand(50, 30).to(DEVICE)
    with fresh_compile(), inductor_config.patch(fallback_random=True):
        results = []
        for draw in (torch.compile(draw_by_multinomial), draw_by_multinomial):
            torch.manual_seed(1)
            results.append(draw(probabilities))
    assert torch.equal(*results)
