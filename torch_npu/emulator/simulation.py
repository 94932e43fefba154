"""Passes the emulated device's calls to the simulator, for their values or their estimated times."""

import math
import random
from collections.abc import Callable
from typing import Any

import torch
from torch._guards import CompileContext
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from torch_npu._inductor.errors import SimulationError
from torch_npu._inductor.simulator import estimation, execution, program, records
from torch_npu._inductor.simulator.library_calls import estimate_library_call, has_products, list_tensors
from torch_npu._inductor.target.chips import ASCEND_CHIPS, AscendChip

from .kernel_call import KernelCall
from .records import Launch

MAX_COMPUTED_ELEMENTS = 1 << 20  # per operand of a floating-point library call, while estimating

_shuffle_rng = random.Random(0)


def _get_chip(name: str) -> AscendChip:
    program.check_chip(name)
    return ASCEND_CHIPS[name]


def _bind_launch(call: KernelCall, chip_name: str) -> program.BoundLaunch:
    options = tuple({"sanitize_overflow": False, **call.options}.items())
    compiled = program.compile_program(call.jit_function, call.types, call.constants, options, _get_chip(chip_name))
    return program.BoundLaunch(compiled, call.grid, call.arguments)


def run_kernel(call: KernelCall, chip_name: str, shuffle: bool) -> Launch:
    launch = _bind_launch(call, chip_name)
    blocks = list(range(launch.block_count))
    if shuffle and not launch.program.has_lock:  # a lock passes from block to block in order
        _shuffle_rng.shuffle(blocks)
    try:
        execution.execute_blocks(launch, blocks)
    except SimulationError as error:
        raise SimulationError(f"kernel {call.name}: {error}") from None
    return Launch(call.name, math.prod(call.grid), launch.memory.loaded_bytes, launch.memory.stored_bytes)


def estimate_kernel(call: KernelCall, chip_name: str) -> list[records.Estimate]:
    """Return the estimate of `call`, or nothing if its grid is empty."""
    return [estimation.estimate_launch(_bind_launch(call, chip_name), call.name)] if all(call.grid) else []


def estimate_at_floor(name: str, chip_name: str, byte_count: int) -> records.Estimate:
    return records.estimate_at_floor(name, _get_chip(chip_name), byte_count)


def _allocate_result(kernel: Callable[..., Any], args: Any, kwargs: Any, requires_floats: bool) -> Any:
    """Return an uninitialized result. Return None if its shape depends on values, or its dtype is not as required."""
    tensors = list_tensors((args, kwargs))
    meta_tensors = {id(x): torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") for x in tensors}
    meta_args, meta_kwargs = pytree.tree_map_only(torch.Tensor, lambda x: meta_tensors[id(x)], (args, kwargs))
    try:
        meta_result = kernel(*meta_args, **meta_kwargs)
    except RuntimeError:  # the CPU kernel repeats the error if the arguments are invalid
        return None
    if requires_floats and not all(x.is_floating_point() for x in list_tensors(meta_result)):
        return None
    arguments = {id(meta_tensors[id(x)]): x for x in tensors}

    def allocate_tensor(meta: torch.Tensor) -> torch.Tensor:
        if (mutated := arguments.get(id(meta))) is None:
            return torch.empty_strided(meta.shape, meta.stride(), dtype=meta.dtype, device="cpu")
        return mutated if mutated.shape == meta.shape else mutated.resize_(meta.shape)

    return pytree.tree_map_only(torch.Tensor, allocate_tensor, meta_result)


def estimate_operator(
    op: OpOverload, kernel: Callable[..., Any], args: Any, kwargs: Any, chip_name: str, estimates: list[Any]
) -> Any:
    """Append the floor of a library call to `estimates`, and return its result.

    The result is uninitialized for a matmul, and for a floating-point result of a call with a large operand.
    """
    if CompileContext.try_get() is not None:  # constant folding, which is not part of a step
        return kernel(*args, **kwargs)
    result = None
    if has_products(op) or any(x.numel() > MAX_COMPUTED_ELEMENTS for x in list_tensors((args, kwargs))):
        result = _allocate_result(kernel, args, kwargs, requires_floats=not has_products(op))
    if result is None:
        result = kernel(*args, **kwargs)
    estimates.append(estimate_library_call(op, args, kwargs, result, _get_chip(chip_name)))
    return result
