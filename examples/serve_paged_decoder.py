"""Serves requests with a Qwen3-style decoder, a paged KV cache and continuous batching.

    npu-inductor run examples/serve_paged_decoder.py    # on the emulator
    python examples/serve_paged_decoder.py              # on a device

The weights are random. The compiled model's logits are compared with eager's on every step.
"""

import itertools
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

import torch_npu

VOCABULARY_SIZE, HIDDEN_SIZE, MLP_SIZE, LAYER_COUNT = 512, 256, 512, 2
HEAD_SIZE, HEAD_COUNT, KV_HEAD_COUNT = 128, 4, 2
BLOCK_SIZE, BLOCKS_PER_SEQUENCE, MAX_SEQUENCES = 128, 2, 3


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.input_norm, self.mlp_norm = (nn.Parameter(torch.ones(HIDDEN_SIZE)) for _ in range(2))
        self.query_norm, self.key_norm = (nn.Parameter(torch.ones(HEAD_SIZE)) for _ in range(2))
        self.qkv = nn.Linear(HIDDEN_SIZE, (HEAD_COUNT + 2 * KV_HEAD_COUNT) * HEAD_SIZE, bias=False)
        self.output = nn.Linear(HEAD_COUNT * HEAD_SIZE, HIDDEN_SIZE, bias=False)
        self.gate_up = nn.Linear(HIDDEN_SIZE, 2 * MLP_SIZE, bias=False)
        self.down = nn.Linear(MLP_SIZE, HIDDEN_SIZE, bias=False)
        # A buffer has a static address, so a captured graph may update it.
        self.cache = nn.Buffer(
            torch.zeros(2, MAX_SEQUENCES * BLOCKS_PER_SEQUENCE, BLOCK_SIZE, KV_HEAD_COUNT, HEAD_SIZE)
        )

    def forward(self, x, cos, sin, slots, attention_options):
        heads = self.qkv(torch_npu.npu_rms_norm(x, self.input_norm)[0]).unflatten(-1, (-1, HEAD_SIZE))
        query, key, value = heads.split([HEAD_COUNT, KV_HEAD_COUNT, KV_HEAD_COUNT], 1)
        query = torch_npu.npu_rotary_mul(torch_npu.npu_rms_norm(query, self.query_norm)[0][None], cos, sin)[0]
        key = torch_npu.npu_rotary_mul(torch_npu.npu_rms_norm(key, self.key_norm)[0][None], cos, sin)[0]
        keys, values = self.cache[0], self.cache[1]
        torch_npu.npu_scatter_pa_kv_cache(key, value.contiguous(), keys, values, slots, cache_mode="Norm")
        attended, _ = torch_npu.npu_fused_infer_attention_score(
            query, keys.flatten(2), values.flatten(2), **attention_options
        )
        normalized, _, x = torch_npu.npu_add_rms_norm(x, self.output(attended.flatten(1)), self.mlp_norm)
        return x + self.down(torch_npu.npu_swiglu(self.gate_up(normalized)))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY_SIZE, HIDDEN_SIZE)
        self.layers = nn.ModuleList(Layer() for _ in range(LAYER_COUNT))
        self.norm = nn.Parameter(torch.ones(HIDDEN_SIZE))
        self.head = nn.Linear(HIDDEN_SIZE, VOCABULARY_SIZE, bias=False)
        frequencies = 1e6 ** -(torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE).repeat(2)
        angles = torch.arange(BLOCKS_PER_SEQUENCE * BLOCK_SIZE)[:, None] * frequencies
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())
        self.causal_mask = nn.Buffer(torch.ones(2048, 2048, dtype=torch.bool).triu(1))  # the operator's fixed size

    def forward(self, tokens, positions, slots, block_table, query_ends, sequence_lengths):
        """Return the logits of the new tokens of all sequences. The last two arguments are lists on the host."""
        cos, sin = (F.embedding(positions, table)[None, :, None] for table in (self.cos, self.sin))
        attention_options = {
            "actual_seq_lengths": query_ends,
            "actual_seq_lengths_kv": sequence_lengths,
            "block_table": block_table,
            "block_size": BLOCK_SIZE,
            "atten_mask": self.causal_mask,
            "sparse_mode": 3,
            "input_layout": "TND",
            "num_heads": HEAD_COUNT,
            "num_key_value_heads": KV_HEAD_COUNT,
            "scale": HEAD_SIZE**-0.5,
        }
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x, cos, sin, slots, attention_options)
        return self.head(torch_npu.npu_rms_norm(x, self.norm)[0])


@dataclass
class Request:
    tokens: list[int]  # the prompt, followed by the generated tokens
    final_length: int
    cached_length: int = 0


def create_decoder():
    torch.manual_seed(0)
    torch.npu.config.allow_internal_format = True
    decoder = Decoder().to("npu", torch.bfloat16).requires_grad_(False)
    for module in decoder.modules():
        if isinstance(module, nn.Linear):
            module.weight.data = torch_npu.npu_format_cast(module.weight.data, torch_npu.Format.FRACTAL_NZ)
    return decoder


def build_inputs(batch):
    """Return the decoder's arguments. `batch` always has `MAX_SEQUENCES` requests, so the lists keep their length."""
    block_table = torch.arange(MAX_SEQUENCES * BLOCKS_PER_SEQUENCE).view(BLOCKS_PER_SEQUENCE, -1).t().tolist()
    tokens, positions, slots, query_ends = [], [], [], []
    for request, blocks in zip(batch, block_table):
        for position in range(request.cached_length, len(request.tokens)):
            tokens.append(request.tokens[position])
            positions.append(position)
            slots.append(blocks[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE)
        query_ends.append(len(tokens))
    tensors = [torch.tensor(x, dtype=torch.int32, device="npu") for x in (tokens, positions, slots, block_table)]
    return *tensors, query_ends, [len(request.tokens) for request in batch]


def serve_requests(run_step, requests):
    """Generate greedily. A waiting request joins the batch when another finishes."""
    waiting, batch = list(requests), [Request([], 0)] * MAX_SEQUENCES
    while True:
        for index, request in enumerate(batch):
            if len(request.tokens) == request.final_length:
                batch[index] = waiting.pop(0) if waiting else Request([], 0)
        if not any(request.tokens for request in batch):
            return
        inputs = build_inputs(batch)
        next_tokens = run_step(*inputs).argmax(-1).tolist()
        for request, query_end in zip(batch, inputs[-2]):
            if request.tokens:
                request.cached_length = len(request.tokens)
                request.tokens.append(next_tokens[query_end - 1])


def main():
    eager, decoder = create_decoder(), create_decoder()
    compiled = torch.compile(decoder, mode="reduce-overhead", dynamic=True, fullgraph=True)
    step_indices = itertools.count()

    def run_step(*inputs):
        logits, expected = compiled(*inputs), eager(*inputs)
        torch.testing.assert_close(logits, expected, atol=0.05, rtol=0.05)
        print(f"step {next(step_indices)}: {len(logits)} tokens, sequence lengths {inputs[-1]}")
        return logits

    lengths = (5, 8), (3, 9), (7, 13), (4, 7)
    requests = [Request(torch.randint(VOCABULARY_SIZE, (prompt,)).tolist(), final) for prompt, final in lengths]
    with torch.inference_mode():
        serve_requests(run_step, requests)
    for request in requests:
        print(request.tokens)


if __name__ == "__main__":
    main()
