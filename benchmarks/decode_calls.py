"""Counts the device calls of a decode step of transformers' Qwen3 or Qwen3-MoE, on the stand-in CANN.

    python benchmarks/decode_calls.py qwen3                              # eager, and this backend
    TORCH_NPU_INDUCTOR=vendor python benchmarks/decode_calls.py qwen3    # eager, and the vendor's backend

The models have the widths of Qwen3-8B and Qwen3-30B-A3B, in bfloat16, with a static cache.
"""

import argparse
import importlib
import os
import sys
import types
from collections import Counter
from pathlib import Path

import torch
import torch._inductor.config
import transformers

import torch_npu  # noqa: F401

BATCH_SIZE, CACHE_LENGTH = 16, 256
CONFIGS = {
    "qwen3": {"model_type": "qwen3", "hidden_size": 4096, "intermediate_size": 12288, "num_key_value_heads": 8},
    "qwen3-moe": {
        "model_type": "qwen3_moe",
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "experts_implementation": "grouped_mm",
    },
}


def import_call_counter():
    """The vendor's backend is also `torch_npu._inductor`, so import this one under an alias, without registering it."""
    sys.modules["npu_backend"] = package = types.ModuleType("npu_backend")
    package.__path__ = [str(Path(__file__).parents[1] / "torch_npu/_inductor")]
    return importlib.import_module("npu_backend.runtime.device_calls").count_device_calls


def replace_vendor_launches(launches):
    """Append the vendor's Triton kernels to `launches` instead of running them. Tuning them is very slow."""
    torch._inductor.config.compile_threads = 1
    heuristics = importlib.import_module("torch_npu._inductor.runtime.triton_heuristics")
    for autotuner_class in (heuristics.NPUCachingAutotuner, *heuristics.NPUCachingAutotuner.__subclasses__()):
        autotuner_class.precompile = lambda *args, **kwargs: None
        autotuner_class.run = lambda kernel, *args, **kwargs: launches.append(kernel)


def override_group_offsets(config):
    """The stand-in computes nothing, so give PyTorch's loop over the experts the offsets of uniform routing."""
    rows_per_expert = BATCH_SIZE * config.num_experts_per_tok // config.num_experts
    offsets = (torch.arange(1, config.num_experts + 1, dtype=torch.int32) * rows_per_expert).npu()
    operator, key = torch.ops.aten._grouped_mm.default, torch._C.DispatchKey.CompositeExplicitAutograd
    library = torch.library.Library("aten", "IMPL")
    library.impl(operator, lambda left, right, *_: operator._op_dk(key, left, right, offsets), "PrivateUse1")
    return library


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", choices=CONFIGS)
    parser.add_argument("--layers", type=int, default=2)
    args, count_device_calls = parser.parse_args(), import_call_counter()
    vendor_launches = []
    if os.environ.get("TORCH_NPU_INDUCTOR") == "vendor":
        replace_vendor_launches(vendor_launches)
    sizes = {"num_hidden_layers": args.layers, "num_attention_heads": 32, "head_dim": 128, "vocab_size": 151936}
    config = transformers.AutoConfig.for_model(**CONFIGS[args.model], **sizes)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="npu").eval()
    _library = override_group_offsets(config) if args.model == "qwen3-moe" else None  # it must stay alive
    cache = transformers.StaticCache(config, CACHE_LENGTH)
    tokens, positions = (torch.zeros(BATCH_SIZE, 1, dtype=torch.int64).npu() for _ in range(2))
    mask = torch.ones(BATCH_SIZE, 1, 1, CACHE_LENGTH, dtype=torch.bool).npu()

    def decode():
        return model(tokens, attention_mask=mask, position_ids=positions, past_key_values=cache).logits

    with torch.no_grad():
        for name, step in ("eager", decode), ("compiled", torch.compile(decode, fullgraph=True)):
            step()
            vendor_launches.clear()
            calls = count_device_calls(step)
            launch_count, library_counts = calls.launches + len(vendor_launches), dict(Counter(calls.library))
            print(f"{name}: {launch_count + len(calls.library)} calls, {launch_count} generated, {library_counts}")


if __name__ == "__main__":
    main()
