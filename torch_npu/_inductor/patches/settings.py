"""Patches that make `torch.compile` accept, propagate and compare this backend's settings."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import compile_fx as compile_fx_module
from torch._inductor import config as inductor_config
from torch.utils._config_module import Config, _ConfigEntry

from .. import config, target
from ..fx_passes.output_views import rebase_views_of_mutated_inputs
from .registry import TORCH_RELEASE, register_patch, replace_attribute

# With these, Inductor produces the same nodes for CUDA tensors as for npu tensors.
_CUDA_SETTINGS = {
    "cuda_backend": "npu",
    "loop_ordering_after_fusion": False,
    "comprehensive_padding": False,
    "shape_padding": False,
    "online_softmax": False,
    "max_autotune_conv_backends": "ATEN",
}


@register_patch()
def patch_backend_option() -> None:
    """`torch.compile` rejects an option that Inductor's config lacks, and there is no API to add one."""
    entries = inductor_config._config
    if "npu_backend" not in entries:
        name = () if TORCH_RELEASE == "2.11" else ("npu_backend",)
        entries["npu_backend"] = _ConfigEntry(Config(default="", value_type=str), *name)
    # torch_npu adds the option too, with a default that is indistinguishable from an explicit "default".
    replace_attribute(entries["npu_backend"], "default", "")


@register_patch()
def patch_backward_settings() -> None:
    """A backward graph compiles later, on another thread, and must use the settings of its forward graph."""
    original_fn = compile_fx_module.compile_fx

    @functools.wraps(original_fn)
    def compile_fx(
        model_: torch.fx.GraphModule,
        example_inputs_: Any,
        inner_compile: Callable[..., Any] = compile_fx_module.compile_fx_inner,
        config_patches: dict[str, Any] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if config_patches:  # `original_fn` applies them and calls this function again
            return original_fn(model_, example_inputs_, inner_compile, config_patches, *args, **kwargs)
        npu_settings = config.get_config_copy()
        inductor_settings: dict[str, Any] = {"npu_backend": target.get_requested_backend()}
        inductor_settings |= _CUDA_SETTINGS if config.compile_cuda else {}

        def compile_with_settings(gm: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
            with inductor_config.patch(inductor_settings), config.patch(npu_settings):
                if not kwargs.get("is_backward"):
                    rebase_views_of_mutated_inputs(gm)
                return inner_compile(gm, *args, **kwargs)

        with inductor_config.patch(inductor_settings), config.patch(npu_settings):
            return original_fn(model_, example_inputs_, compile_with_settings, None, *args, **kwargs)

    compile_fx_module.compile_fx = compile_fx


@register_patch()
def patch_backend_equality() -> None:
    """Dynamo reuses a function's code when the backends compare equal, and they compare only their options.

    A second `torch.compile` of that function would then ignore a changed switch.
    """
    wrapper_class = torch._TorchCompileInductorWrapper
    original_call, original_eq = wrapper_class.__call__, wrapper_class.__eq__

    def get_switches_at_first_use(wrapper: Any) -> object:
        if not hasattr(wrapper, "_npu_switches"):
            wrapper._npu_switches = (config.get_config_copy(), target.get_requested_backend())
        return wrapper._npu_switches

    @functools.wraps(original_call)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        get_switches_at_first_use(self)
        return original_call(self, *args, **kwargs)

    def equals(self: Any, other: object) -> bool:
        return original_eq(self, other) and get_switches_at_first_use(self) == get_switches_at_first_use(other)

    replace_attribute(wrapper_class, "__call__", call)
    replace_attribute(wrapper_class, "__eq__", equals)
