"""A training script as Ascend users write one. It prints its losses. With the argument `cpu`, it is the reference."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

ON_CPU = sys.argv[1:] == ["cpu"]
if not ON_CPU:
    import torch_npu
    from torch_npu.contrib import transfer_to_npu  # noqa: F401


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(64))
        self.qkv, self.gate_up, self.down = nn.Linear(64, 192), nn.Linear(64, 128), nn.Linear(64, 64)

    def forward(self, x):
        angles = torch.arange(8, device="cpu" if ON_CPU else "cuda")[None, :, None, None].expand(1, 8, 1, 32) * 0.3
        query, key, value = self.qkv(x).unflatten(-1, (3, 2, 32)).unbind(2)
        if ON_CPU:
            query = query * angles.cos() + torch.cat([-query[..., 16:], query[..., :16]], -1) * angles.sin()
            operands = (operand.transpose(1, 2) for operand in (query, key, value))
            attended = F.scaled_dot_product_attention(*operands, is_causal=True, scale=0.2).transpose(1, 2)
            gate, up = self.gate_up(F.rms_norm(x + attended.flatten(2), (64,), self.gamma, 1e-6)).chunk(2, -1)
            return self.down(F.silu(gate) * up)
        query = torch_npu.npu_rotary_mul(query, angles.cos(), angles.sin())
        mask = torch.ones(8, 8, dtype=torch.bool, device=x.device).triu(1)
        attended = torch_npu.npu_fusion_attention(query, key, value, 2, "BSND", atten_mask=mask, scale=0.2)[0]
        return self.down(
            torch_npu.npu_swiglu(self.gate_up(torch_npu.npu_rms_norm(x + attended.flatten(2), self.gamma)[0]))
        )


torch.manual_seed(0)
model, x, target = Block(), torch.randn(2, 8, 64), torch.randn(2, 8, 64)
if not ON_CPU:
    assert torch.cuda.is_available()
    torch.cuda.set_device("cuda:0")
    model, x, target = torch.compile(model.cuda(), fullgraph=True), x.to("cuda"), target.to(torch.device("cuda", 0))
optimizer = torch.optim.SGD(model.parameters(), lr=2.0)
for _ in range(4):
    loss = F.mse_loss(model(x), target)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(loss.device.type, loss.item())
