"""Estimates FlexAttention on the simulator, with and without the pipeline, for shapes other than the workloads'.

Run it with `npu-inductor run benchmarks/attention_estimates.py [CASE ...]`. It prints a row of JSON for each case.
"""

import json
import sys
from typing import NamedTuple

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention


class Case(NamedTuple):
    batch_size: int
    head_count: int
    kv_head_count: int
    query_length: int
    key_length: int
    head_dim: int
    is_causal: bool = True
    backward: bool = False
    dtype: torch.dtype = torch.bfloat16


CASES = {
    "decode_gqa": Case(8, 32, 8, 1, 8192, 128, is_causal=False),
    "decode_one_sequence": Case(1, 32, 8, 1, 16384, 128),
    "decode_mha": Case(8, 16, 16, 1, 2000, 64),
    "head_dim_256_train": Case(1, 16, 16, 2048, 2048, 256, backward=True),
    "gqa_ragged_train": Case(1, 32, 8, 1900, 1900, 128, backward=True),
    "head_dim_64_train": Case(1, 24, 24, 2048, 2048, 64, backward=True),
    "float16": Case(1, 32, 32, 2048, 2048, 128, dtype=torch.float16),
    "unmasked_ragged": Case(4, 16, 16, 729, 729, 72, is_causal=False),
}


def estimate_case(case: Case, is_pipelined: bool) -> list[float]:
    """Return the nominal, optimistic and pessimistic times in microseconds."""
    lengths = case.query_length, case.key_length
    offset = case.key_length - case.query_length
    mask = create_block_mask(lambda b, h, q, k: q + offset >= k, None, None, *lengths, "cpu").to("npu")
    keywords = {"block_mask": mask if case.is_causal else None, "kernel_options": {"PIPELINE": is_pipelined}}
    shapes = (case.head_count, case.query_length), *[(case.kv_head_count, case.key_length)] * 2
    torch.compiler.reset()
    with torch.npu.emulator.estimate() as estimates:
        inputs = [
            torch.empty(case.batch_size, *shape, case.head_dim, dtype=case.dtype, device="npu") for shape in shapes
        ]
        inputs = [tensor.requires_grad_(case.backward) for tensor in inputs]
        out = torch.compile(flex_attention, dynamic=False)(*inputs, enable_gqa=True, **keywords)
        if case.backward:
            torch.autograd.grad(out, inputs, torch.empty_like(out))
    fields = "estimated_us", "optimistic_us", "pessimistic_us"
    return [sum(getattr(estimate, field) for estimate in estimates) for field in fields]


if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        before, after = (estimate_case(CASES[name], is_pipelined) for is_pipelined in (False, True))
        speedups = [round(old / new, 2) for old, new in zip(before, after, strict=True)]
        print(json.dumps([f"`{name}`", round(before[0]), round(after[0]), *speedups]), flush=True)
