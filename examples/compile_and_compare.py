"""Compile part of a transformer layer for the NPU, compare it with eager, and print the kernels."""

import importlib.metadata
import os

# The emulator is off by default, and must be enabled before torch is imported.
if not (os.path.exists("/dev/davinci_manager") and any(importlib.metadata.distributions(name="torch-npu"))):
    os.environ.setdefault("TORCH_NPU_EMULATE", "1")

import torch
import torch.nn.functional as F

import torch_npu._inductor


def gated_norm(x: torch.Tensor, residual: torch.Tensor, gate: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    hidden = x + residual
    return hidden * torch.rsqrt(hidden.square().mean(-1, keepdim=True) + 1e-6) * weight * F.silu(gate)


def main() -> None:
    torch.manual_seed(0)
    inputs = [torch.randn(shape).to("npu") for shape in [(4, 128, 1024)] * 3 + [(1024,)]]

    compiled = torch.compile(gated_norm)(*inputs)
    eager = gated_norm(*inputs)

    print(torch_npu._inductor.explain(gated_norm, *inputs))
    torch.testing.assert_close(compiled, eager)
    emulated = " (emulated)" if hasattr(torch.npu, "emulator") else ""
    difference = (compiled - eager).abs().max().item()
    print(f"Compiled matches eager on {torch.npu.get_device_name()}{emulated}: largest difference {difference:.1e}")


if __name__ == "__main__":
    main()
