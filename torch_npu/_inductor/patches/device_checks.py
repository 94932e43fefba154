"""Patches of the code in PyTorch that selects its behavior by device type, and does not know the npu."""

from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import lowering, scheduler
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch.nn.attention import flex_attention

from .registry import register_patch, wrap_attribute


@register_patch()
def patch_convolution_layouts() -> None:
    """Inductor makes convolutions channels-last, which suits cuDNN but not Ascend. Its option is for all devices."""

    @wrap_attribute(GraphLowering, "decide_layout_opt")
    def decide_layout_opt(original_fn: Callable[..., bool], gm: torch.fx.GraphModule, **kwargs: Any) -> bool:
        convolutions = gm.graph.find_nodes(op="call_function", target=torch.ops.aten.convolution.default)
        return all(node.meta["val"].device.type != "npu" for node in convolutions) and original_fn(gm, **kwargs)


@register_patch()
def patch_result_device() -> None:
    """A pointwise result gets the first operand's device unless one is a GPU, so `cpu_scalar * x` would be on the CPU.

    That is the module's only use of `is_gpu`.
    """
    wrap_attribute(lowering, "is_gpu")(lambda original_fn, device: device == "npu" or original_fn(device))


@register_patch()
def patch_flex_attention_devices() -> None:
    """FlexAttention checks the device against a fixed list."""
    original_fn = flex_attention._validate_device

    def _validate_device(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
        if query.device.type != "npu":
            original_fn(query, key, value)

    flex_attention._validate_device = _validate_device


@register_patch(">=2.12")
def patch_device_guard() -> None:
    """The device guard defines the streams of a multi-stream graph, but Inductor emits it only for GPUs.

    Other npu graphs omit the guard, because our launchers check the device faster.
    """

    @wrap_attribute(scheduler, "device_need_guard")
    def needs_guard(original_fn: Callable[[str], bool], device: str) -> bool:
        return original_fn(device) or (device == "npu" and V.graph.scheduler._has_multi_stream_nodes())
