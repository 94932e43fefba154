"""The device calls of samplers inside the vendor's torch_npu."""

import pytest
import torch

from torch_npu._inductor.bench.sampling import sample_from_top_k


def create_transformers_sampler():
    from transformers import LogitsProcessorList, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    warpers = LogitsProcessorList([TemperatureLogitsWarper(0.8), TopKLogitsWarper(50), TopPLogitsWarper(0.9)])
    return lambda logits: torch.multinomial(warpers(None, logits.float()).softmax(-1), 1).squeeze(1)


@pytest.mark.parametrize(
    "create_sampler",
    [lambda: lambda logits: sample_from_top_k(logits, 50, 0.9, 0.8), create_transformers_sampler],
    ids=["top_k_values", "transformers"],
)
def test_top_k_and_top_p_take_two_kernels_and_a_seed(warm_calls, create_sampler):
    calls = warm_calls(create_sampler(), torch.empty(16, 150_000, dtype=torch.bfloat16, device="npu"))
    assert (calls.launches, calls.total) == (2, 3) and "Random" in calls.library[0], calls
