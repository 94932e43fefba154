"""The shared check of numerical tests: compile, run, and compare with eager and with a float64 reference."""

import contextlib
import functools
import os
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
from torch._functorch import config as autograd_config
from torch._inductor import config as inductor_config
from torch.utils import _pytree as pytree

from torch_npu._inductor import report, target
from torch_npu._inductor.accuracy import find_mismatch
from torch_npu._inductor.bench.values import FloatDtypeOverride
from torch_npu._inductor.runtime.offline_compiler import compile_offline

DEVICE = "cuda" if os.environ.get("TORCH_NPU_INDUCTOR_CUDA") == "1" else "npu"
InFloat64 = functools.partial(FloatDtypeOverride, torch.float64)


@dataclass
class Run:
    calls: list  # of report.Call, forward and backward
    outputs: list
    compiled: object
    launches: list  # the emulator's records; empty on a device

    def get_calls(self, *kinds):
        return [call for call in self.calls if call.kind in kinds]

    @property
    def sources(self):
        return [call.kernel.source.code for call in self.get_calls("triton")]

    @property
    def moved_bytes(self):
        return sum(launch.loaded_bytes + launch.stored_bytes for launch in self.launches)


def copy_to_device(tensor, device, dtype=None):
    """Return a copy of `tensor` with the same strides and storage offset. `dtype` applies to floats only."""
    if not isinstance(tensor, torch.Tensor):
        return tensor
    source = tensor.detach()
    storage = source.as_strided([source.untyped_storage().nbytes() // source.element_size()], [1], 0)
    storage = storage.to(device, dtype if tensor.is_floating_point() else None, copy=True)
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).requires_grad_(
        tensor.requires_grad
    )


def run_step(fn, args, device, dtype=None):
    """Run `fn` on copies of `args`. Return its outputs and input gradients, and the tensor arguments after the call."""
    args = pytree.tree_map(lambda arg: copy_to_device(arg, device, dtype), args)
    tensors = [arg for arg in pytree.tree_leaves(args) if isinstance(arg, torch.Tensor)]
    outputs = [out for out in pytree.tree_leaves(fn(*args)) if isinstance(out, torch.Tensor)]
    if differentiable := [out for out in outputs if out.requires_grad]:
        generator = torch.Generator().manual_seed(1)
        # These values are exact in every float dtype, so all runs get the same output gradients.
        weights = [
            (torch.randint(-128, 128, out.shape, generator=generator) | 1).to(out) / 64 for out in differentiable
        ]
        leaves = [tensor for tensor in tensors if tensor.requires_grad]
        outputs += [g for g in torch.autograd.grad(differentiable, leaves, weights, allow_unused=True) if g is not None]
    return [out.detach() for out in outputs], [tensor.detach() for tensor in tensors]


def assert_matches_reference(actual, eager, exact, tolerance_factor=1):
    """`exact` holds the results of the float64 reference."""
    for index, results in enumerate(zip(actual, eager, exact, strict=True)):
        message = find_mismatch(*results, tolerance_factor=tolerance_factor)
        assert message is None, f"result {index}: {message}"


def assert_no_scalar_loops(calls, max_length=0):
    """Assert that the Ascend compiler vectorizes every Triton kernel in `calls`. Call it under the same target.

    It does not apply to a GPU's plans or to DVM kernels, which that compiler never receives. A loop of at most
    `max_length` iterations is allowed.
    """
    chip = target.get_chip(DEVICE)
    if not chip.is_ascend:
        return
    kernels = [call.kernel for call in calls if call.kind == "triton"]
    assert kernels or any(call.kind == "dvm" for call in calls), "no kernel was generated"
    for kernel in kernels:
        # A kernel has no compile result on a device, or with TORCH_NPU_EMULATE_COMPILE=0.
        result = kernel.compile_result or compile_offline(kernel.source, chip)
        if result.overflow and kernel.compile_result is None:
            pytest.skip(f"cannot check {kernel.name} for scalar loops: its tiles overflow in the offline compiler")
        assert result.ok, f"{kernel.name} does not compile: {result.error}"
        loops = [loop for loop in result.scalar_loops if not max_length or loop.count > max_length]
        assert not loops, f"{kernel.name} has scalar loops: {loops}"


@contextlib.contextmanager
def expose_data_races():
    """On the emulator, shuffle the program order and poison uninitialized buffers. Yield the list of launches."""
    if DEVICE != "npu" or not target.is_emulated():
        yield []
        return
    emulator = torch.npu.emulator
    with emulator.record() as record, mock.patch.multiple(emulator, shuffle=True, poison=True):
        yield record.launches


def compare_with_eager(compiled, fn, args, tolerance_factor=1, reference_fn=None):
    """Assert that `compiled` matches `fn` on `args`. Return its outputs and the emulator's launches."""
    with expose_data_races() as launches:
        actual, actual_args = run_step(compiled, args, DEVICE)
    eager, eager_args = run_step(fn, args, DEVICE)
    with InFloat64():
        exact, exact_args = run_step(reference_fn or fn, args, "cpu", torch.float64)
    assert any(out.count_nonzero() or not out.numel() for out in exact or exact_args), "all reference values are 0"
    assert_matches_reference(actual + actual_args, eager + eager_args, exact + exact_args, tolerance_factor)
    return actual, launches


@contextlib.contextmanager
def fresh_compile():
    """Reset Dynamo and disable the graph caches. Yield the calls of the graphs compiled in this context."""
    torch._dynamo.reset()
    with (
        inductor_config.patch(fx_graph_cache=False),
        autograd_config.patch(enable_autograd_cache=False),
        report.record_calls() as calls,
    ):
        yield calls


def check(fn, *args, eager=(), dynamic=False, tolerance_factor=1, reference_fn=None, options=None, expect_kernel=True):
    """Compile `fn` and compare it with eager on copies of `args`, which are CPU tensors.

    Only operators whose names contain a string in `eager` may fall back. `reference_fn` replaces `fn` in float64.
    """
    compiled = torch.compile(fn, dynamic=dynamic, fullgraph=True, options=options)
    with fresh_compile() as calls:
        outputs, launches = compare_with_eager(compiled, fn, args, tolerance_factor, reference_fn)
    run = Run(calls, outputs, compiled, launches)
    fallbacks = [
        (call.name, call.notes) for call in run.get_calls("eager") if not any(name in call.name for name in eager)
    ]
    assert not fallbacks, f"unexpected fallbacks: {fallbacks}"
    assert not expect_kernel or run.get_calls("triton", "dvm"), "no kernel was generated"
    return run
