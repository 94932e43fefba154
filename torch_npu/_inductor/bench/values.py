"""One step of a workload, and the check of its results."""

import copy
import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch.utils import _pytree as pytree

from ..accuracy import find_mismatch
from .workloads import Workload

COMPARISON_CHUNK_ELEMENTS = 1 << 27  # the comparison makes several float64 copies


class FloatDtypeOverride(torch.overrides.TorchFunctionMode):
    """Replaces the dtype of every cast to a floating-point type with `dtype`."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.Tensor.float, torch.Tensor.half, torch.Tensor.bfloat16):
            return args[0].to(self.dtype)
        args, kwargs = pytree.tree_map_only(
            torch.dtype, lambda dtype: self.dtype if dtype.is_floating_point else dtype, (args, kwargs or {})
        )
        return func(*args, **kwargs)


def _is_leaf(value: Any) -> bool:
    return not isinstance(value, tuple | list | dict)  # some versions of torch would flatten a BlockMask


def collect_tensors(value: Any) -> list[torch.Tensor]:
    tensors = []
    for leaf in pytree.tree_leaves(value, _is_leaf):
        if isinstance(leaf, torch.nn.Module):
            tensors += leaf.parameters()
        elif isinstance(leaf, torch.Tensor):
            tensors.append(leaf)
    return tensors


def create_inputs(workload: Workload, device: str) -> tuple[Any, ...]:
    """Return new tensors with the same values on every call, because a step may mutate its inputs."""
    torch.manual_seed(0)
    return tuple(workload.inputs(device))


class Step:
    """Calls `fn` on `inputs`, and computes gradients in training. Enable grad mode only in training."""

    def __init__(self, workload: Workload, fn: Callable[..., Any], inputs: tuple[Any, ...], device: str) -> None:
        self.fn, self.inputs, self.device, self.backward = fn, inputs, device, workload.backward
        self.leaves = [tensor for tensor in collect_tensors(inputs) if tensor.requires_grad]
        self.output_grads: list[torch.Tensor] = []

    def __call__(self) -> tuple[Any, tuple[Any, ...]]:
        outputs = self._call_on_meta() if self.device == "meta" else self.fn(*self.inputs)
        if not self.backward:
            return outputs, ()
        roots = (
            [outputs] if torch.is_tensor(outputs) else [out for out in collect_tensors(outputs) if out.requires_grad]
        )
        if not self.output_grads:
            torch.manual_seed(1)
            self.output_grads = [self._create_output_grad(root) for root in roots]
        return outputs, torch.autograd.grad(roots, self.leaves, self.output_grads, allow_unused=True)

    def _call_on_meta(self) -> Any:
        """Libraries skip their checks of tensor values and devices during a compilation."""
        with mock.patch.object(torch.compiler, "_is_compiling_flag", True):
            return self.fn(*self.inputs)

    def _create_output_grad(self, output: torch.Tensor) -> torch.Tensor:
        """Return odd numbers, which are never zero and equal in every float type, with the strides of `output`."""
        values = torch.randint(-8, 8, output.shape, dtype=torch.int32, device=self.device) | 1
        return torch.empty_like(output).copy_(values)

    def compute_results(self) -> list[torch.Tensor]:
        return [tensor.detach() for tensor in collect_tensors(self())]

    def count_required_bytes(self, results: list[torch.Tensor]) -> int:
        """Return the bytes of inputs and results. Training also rereads the inputs and reads the output gradients."""
        read = collect_tensors(self.inputs) * (2 if self.backward else 1) + self.output_grads
        return sum(tensor.nbytes for tensor in read + results)


class ExpectedResults:
    """Eager's results, in the workload's dtypes and in a higher precision."""

    def __init__(self, workload: Workload, device: str) -> None:
        self.workload = workload
        fn = workload.reference or workload.fn
        self.eager = Step(workload, fn, create_inputs(workload, device), device).compute_results()
        dtypes = {workload.compute_dtype or result.dtype for result in self.eager if result.is_floating_point()}
        has_only_half_results = all(dtype.itemsize == 2 for dtype in dtypes)
        dtype = torch.float32 if has_only_half_results else torch.float64
        reference_device = "cpu" if device == "npu" and not has_only_half_results else device  # Ascend has no float64
        upcast = functools.partial(_upcast, device=reference_device, dtype=dtype)
        inputs = pytree.tree_map(upcast, create_inputs(workload, device), is_leaf=_is_leaf)
        with FloatDtypeOverride(dtype):
            exact = Step(workload, fn, inputs, device).compute_results()
        self.exact = exact if device == "cuda" else [result.cpu() for result in exact]

    def find_mismatch(self, results: list[torch.Tensor]) -> str | None:
        if len(results) != len(self.eager):
            return f"result count is {len(results)}, expected {len(self.eager)}"
        for index, (actual, eager, exact) in enumerate(zip(results, self.eager, self.exact)):
            if actual.shape != eager.shape or actual.dtype != eager.dtype:
                return f"result {index}: {find_mismatch(actual, eager, exact)}"
            if self.workload.compute_dtype and actual.is_floating_point():
                actual, eager = actual.to(self.workload.compute_dtype), eager.to(self.workload.compute_dtype)
            if max_flips := self.workload.max_threshold_flips:
                flipped = actual.isinf() != eager.isinf()
                actual = eager.where(flipped, actual) if flipped.sum() <= max_flips else actual
            for actual_chunk, eager_chunk, exact_chunk in zip(
                *(tensor.contiguous().view(-1).split(COMPARISON_CHUNK_ELEMENTS) for tensor in (actual, eager, exact))
            ):
                if problem := find_mismatch(actual_chunk, eager_chunk, exact_chunk, self.workload.tolerance_factor):
                    return f"result {index}: {problem}"
        return None


def _upcast(value: Any, device: str, dtype: torch.dtype) -> Any:
    if isinstance(value, torch.nn.Module):
        return copy.deepcopy(value).to(device).to(dtype)
    if not isinstance(value, torch.Tensor):
        return value
    tensor = value.detach().to(device)
    return tensor.to(dtype).requires_grad_(value.requires_grad) if value.is_floating_point() else tensor
