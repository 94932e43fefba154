"""Results that overwrite dead inputs."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from harness import check
from torch._inductor import config as inductor_config

from torch_npu._inductor import config
from torch_npu._inductor.codegen.wrapper.python import TileWrapper
from torch_npu._inductor.scheduler import buffer_reuse


def compute_gated_mlp(x, gate, up):
    return (F.silu(x @ gate) * (x @ up)) @ up.mT


def compute_loss(x, gate, up):
    return F.cross_entropy(x @ gate, torch.arange(len(x), device=x.device))


def add_to_bessel(x, gate, up, transposed=False):
    """The fallback makes `y` a buffer. If `transposed`, each of its elements is read for another one of the result."""
    y = x.detach() * 2
    return y.i0() + (y.mT if transposed else y)


@pytest.mark.parametrize(
    ("fn", "is_reused"),
    [
        (compute_gated_mlp, True),
        (compute_loss, True),
        (add_to_bessel, True),
        (lambda *args: add_to_bessel(*args, transposed=True), False),
    ],
)
def test_dead_inputs_are_overwritten(fn, is_reused):
    inputs = [torch.randn(24, size, requires_grad=True) for size in (24, 40, 40)]
    reuse = TileWrapper.codegen_inplace_reuse
    with (
        mock.patch.object(buffer_reuse, "MIN_REUSED_BYTES", 1024),
        mock.patch.object(TileWrapper, reuse.__name__, autospec=True, side_effect=reuse) as reuse_spy,
        config.patch(emulator_compiles=False, horizontal_fusion=False),
        inductor_config.patch(max_autotune_gemm_backends="ATEN"),
    ):
        check(fn, *inputs, eager=["i0"])
    assert reuse_spy.called == is_reused
