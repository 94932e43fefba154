"""A Llama layer of Llama-3-8B's sizes, with the attention and matmul operators that the vendor puts in graphs."""

import torch
import transformers
from torch._functorch import config as autograd_config
from torch._inductor import config as inductor_config
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from torch_npu._inductor import report
from torch_npu._inductor.runtime.device_calls import count_device_calls

CONFIG = transformers.LlamaConfig(
    hidden_size=4096, intermediate_size=14336, num_attention_heads=32, num_key_value_heads=8, attn_implementation="sdpa"
)


def create_empty(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="npu")


def test_llama_layer_trains_in_fewer_calls_than_eager():
    with torch.device("meta"):
        layer = LlamaDecoderLayer(CONFIG, layer_idx=0).bfloat16()
    layer.to_empty(device="npu")
    x, angles = create_empty(2, 2048, 4096).requires_grad_(), (create_empty(1, 2048, 128), create_empty(1, 2048, 128))

    def step(layer):
        output = layer(x, position_embeddings=angles)
        torch.autograd.grad(output, [x, *layer.parameters()], torch.empty_like(output))

    torch._dynamo.reset()
    compiled = torch.compile(layer, fullgraph=True)
    uncached = inductor_config.patch(fx_graph_cache=False), autograd_config.patch(enable_autograd_cache=False)
    with uncached[0], uncached[1], report.record_calls() as calls:
        step(compiled)
    compiled_calls, eager_calls = (count_device_calls(lambda f=f: step(f)) for f in (compiled, layer))
    assert all("fusion_attention" in call.name for call in calls if call.kind == "eager")
    assert compiled_calls.launches and compiled_calls.total < eager_calls.total / 2
