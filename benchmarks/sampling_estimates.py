"""Estimates samplers and expert routing on the simulator.

Run it with `npu-inductor run benchmarks/sampling_estimates.py [CASE ...]`. It prints a row of JSON for each batch size.
"""

import json
import sys
from functools import partial

import torch

from torch_npu._inductor.bench.sampling import VOCABULARY_SIZE, sample_by_masking, sample_from_top_k
from torch_npu._inductor.simulator.coefficients import NOMINAL


def route_to_experts(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    weights, experts = logits.float().softmax(-1).topk(8)
    return weights / weights.sum(-1, keepdim=True), experts


def sample_unfiltered(logits: torch.Tensor) -> torch.Tensor:
    return torch.multinomial((logits.float() / 0.8).softmax(-1), 1)


BATCH_SIZES = 1, 16, 128
# The function, the length of a row of bfloat16 logits, and the numbers of rows.
CASES = {
    "top_50_values": (partial(sample_from_top_k, k=50, p=0.9, temperature=0.8), VOCABULARY_SIZE, BATCH_SIZES),
    "top_256_values": (partial(sample_from_top_k, k=256, p=0.9, temperature=0.8), VOCABULARY_SIZE, BATCH_SIZES),
    "top_50_threshold": (partial(sample_by_masking, k=50, p=0.9, temperature=0.8), VOCABULARY_SIZE, BATCH_SIZES),
    "unfiltered": (sample_unfiltered, VOCABULARY_SIZE, BATCH_SIZES),
    "routing": (route_to_experts, 128, (16, 8192)),
}

if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        function, length, batch_sizes = CASES[name]
        for batch_size in batch_sizes:
            torch.compiler.reset()
            logits = torch.empty(batch_size, length, dtype=torch.bfloat16, device="npu")
            with torch.npu.emulator.estimate() as estimates:
                torch.compile(function, dynamic=False)(logits)
            fields = "estimated_us", "optimistic_us", "pessimistic_us"
            times = [round(sum(getattr(estimate, field) for estimate in estimates), 1) for field in fields]
            floor_us = round(1e6 * logits.nbytes / NOMINAL["memory_bytes_per_second"], 3)
            print(json.dumps([f"`{name}`", batch_size, len(estimates), *times, floor_us]), flush=True)
