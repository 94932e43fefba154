"""Calls of the vendor's fusible operators, each with an independent reference in standard operators."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

import torch_npu


@dataclass
class Case:
    name: str  # the operator's
    call: Callable
    reference: Callable
    shapes: tuple  # of the floating-point arguments
    is_differentiable: bool = False

    def create_inputs(self, dtype, device="cpu"):
        return [torch.randn(shape).to(dtype).to(device).requires_grad_(self.is_differentiable) for shape in self.shapes]


def compute_rms_norm(x, gamma):
    dims = list(range(-gamma.dim(), 0))
    return F.rms_norm(x, gamma.shape, gamma, 1e-3), (x.detach().square().mean(dims, keepdim=True) + 1e-3) ** -0.5


def rotate_complex(x, cos, sin, is_interleaved):
    pairs = x.unflatten(-1, (-1, 2)) if is_interleaved else x.unflatten(-1, (2, -1)).mT
    rotated = torch.view_as_real(torch.view_as_complex(pairs.contiguous()) * 1j)
    return x * cos + (rotated if is_interleaved else rotated.mT).flatten(-2) * sin


def create_mask(x):
    """The first row is fully masked."""
    return torch.ones(x.shape[-2:], dtype=torch.bool, device=x.device).triu()[None, None]


def compute_clipped_swiglu(gate, value):
    return F.silu(1.702 * gate.clamp(max=1)) / 1.702 * (value.clamp(-1, 1) + 1)


def compute_dynamic_quant(x):
    scale = x.abs().amax(-1) / 127
    return (x / scale[..., None]).round().to(torch.int8), scale


def create_permutation(x):
    return torch.arange(len(x), dtype=torch.int32, device=x.device) * 5 % len(x)


ROWS, ROTARY = (3, 5, 32), ((2, 3, 4, 16), (1, 3, 1, 16), (1, 3, 1, 16))
CASES = {
    "rms_norm": Case(
        "npu_rms_norm", lambda x, g: torch_npu.npu_rms_norm(x, g, 1e-3), compute_rms_norm, (ROWS, (32,)), True
    ),
    "rms_norm_2d": Case(
        "npu_rms_norm", lambda x, g: torch_npu.npu_rms_norm(x, g, 1e-3), compute_rms_norm, (ROWS, (5, 32)), True
    ),
    "gemma_rms_norm": Case(
        "npu_gemma_rms_norm",
        lambda x, g: torch_npu.npu_gemma_rms_norm(x, g, 1e-3),
        lambda x, g: compute_rms_norm(x, 1 + g),
        (ROWS, (32,)),
    ),
    "add_rms_norm": Case(
        "npu_add_rms_norm",
        lambda x, y, g: torch_npu.npu_add_rms_norm(x, y, g, 1e-3),
        lambda x, y, g: (*compute_rms_norm(x + y, g), x + y),
        (ROWS, ROWS, (32,)),
    ),
    "scaled_masked_softmax": Case(
        "npu_scaled_masked_softmax",
        lambda x: torch_npu.npu_scaled_masked_softmax(x, create_mask(x), 0.5),
        lambda x: torch.where(create_mask(x), -10000, x / 2).softmax(-1),
        ((2, 2, 32, 32),),
        True,
    ),
    "rotary_half": Case(
        "npu_rotary_mul", lambda *x: torch_npu.npu_rotary_mul(*x), lambda *x: rotate_complex(*x, False), ROTARY, True
    ),
    "rotary_interleave": Case(
        "npu_rotary_mul",
        lambda *x: torch_npu.npu_rotary_mul(*x, "interleave"),
        lambda *x: rotate_complex(*x, True),
        ROTARY,
        True,
    ),
    "interleave_rope": Case(
        "npu_interleave_rope",
        lambda *x: torch_npu.npu_interleave_rope(*x),
        lambda x, cos, sin: rotate_complex(x.unflatten(-1, (-1, 2)).mT.flatten(-2), cos, sin, False),
        ROTARY,
    ),
    "gelu": Case("npu_gelu", lambda x: torch_npu.npu_gelu(x), F.gelu, (ROWS,), True),
    "gelu_tanh": Case(
        "npu_gelu",
        lambda x: torch_npu.npu_gelu(x, approximate="tanh"),
        lambda x: F.gelu(x, approximate="tanh"),
        (ROWS,),
        True,
    ),
    "fast_gelu": Case(
        "npu_fast_gelu", lambda x: torch_npu.npu_fast_gelu(x), lambda x: x / (1 + (-1.702 * x).exp()), (ROWS,), True
    ),
    "fast_gelu_alias": Case(
        "fast_gelu", lambda x: torch_npu.fast_gelu(x), lambda x: F.silu(1.702 * x) / 1.702, (ROWS,)
    ),
    "silu": Case("npu_silu", lambda x: torch_npu.npu_silu(x), F.silu, (ROWS,), True),
    "swiglu": Case(
        "npu_swiglu", lambda x: torch_npu.npu_swiglu(x), lambda x: F.silu(x[..., :16]) * x[..., 16:], (ROWS,), True
    ),
    "swiglu_first": Case(
        "npu_swiglu", lambda x: torch_npu.npu_swiglu(x, 0), lambda x: F.silu(x[:3]) * x[3:], ((6, 32),), True
    ),
    "clipped_swiglu": Case(
        "npu_clipped_swiglu",
        lambda x: torch_npu.npu_clipped_swiglu(x, limit=1.0),
        lambda x: compute_clipped_swiglu(x[..., 0::2], x[..., 1::2]),
        (ROWS,),
    ),
    "gelu_mul": Case(
        "npu_gelu_mul", lambda x: torch_npu.npu_gelu_mul(x), lambda x: F.gelu(x[..., :16]) * x[..., 16:], (ROWS,)
    ),
    "geglu": Case(
        "npu_geglu",
        lambda x: torch_npu.npu_geglu(x, -1, 0),
        lambda x: (x[..., :16] * F.gelu(x[..., 16:]), F.gelu(x[..., 16:])),
        (ROWS,),
    ),
    "quantize": Case(
        "npu_quantize",
        lambda x, scale: torch_npu.npu_quantize(x, scale / 64, torch.full_like(scale, 3), torch.qint8, 1),
        lambda x, scale: (x / scale[:, None] * 64 + 3).round().clamp(-128, 127).to(torch.int8),
        (ROWS, (5,)),
    ),
    "quantize_multiply": Case(
        "npu_quantize",
        lambda x, scale: torch_npu.npu_quantize(x, scale * 64, None, torch.qint8, -1, False),
        lambda x, scale: (x * scale * 64).round().clamp(-128, 127).to(torch.int8),
        (ROWS, (32,)),
    ),
    "dynamic_quant": Case(
        "npu_dynamic_quant",
        lambda x, smooth: torch_npu.npu_dynamic_quant(x, smooth_scales=smooth),
        lambda x, smooth: compute_dynamic_quant(x * smooth),
        (ROWS, (32,)),
    ),
    "anti_quant": Case(
        "npu_anti_quant",
        lambda x, s, o: torch_npu.npu_anti_quant((x * 16).to(torch.int8), s, offset=o, dst_dtype=torch.bfloat16),
        lambda x, s, o: ((x * 16).trunc() + o) * s,
        (ROWS, (32,), (32,)),
    ),
    "token_unpermute": Case(
        "npu_moe_token_unpermute",
        lambda x, p: torch_npu.npu_moe_token_unpermute(x, create_permutation(x), p),
        lambda x, p: torch.einsum("tkh,tk->th", x[create_permutation(x)].view(6, 2, 32), p),
        ((12, 32), (6, 2)),
    ),
}
