"""CPU time to compile a training step of a small Llama, by its number of layers.

TORCH_NPU_EMULATE=1 TORCH_NPU_EMULATE_COMPILE=0 python benchmarks/depth.py
"""

import time

import torch
import transformers

from torch_npu._inductor import explain

SIZES = {"vocab_size": 320, "hidden_size": 64, "intermediate_size": 176, "num_attention_heads": 4}


def compile_step(layer_count: int) -> tuple[float, int]:
    config = transformers.LlamaConfig(**SIZES, num_hidden_layers=layer_count, use_cache=False)
    model = transformers.LlamaForCausalLM(config)
    start = time.process_time()
    kernels = explain(model, torch.randint(320, (2, 16)), backward=True).kernels
    return time.process_time() - start, len({kernel.name for kernel in kernels})


if __name__ == "__main__":
    compile_step(1)  # exclude imports and other startup costs
    for layer_count in (4, 40):
        print("{} layers: {:.1f} s, {} distinct kernels".format(layer_count, *compile_step(layer_count)))
