"""The RNG state operators of activation checkpointing. PyTorch's kernels support a fixed list of devices."""

from collections.abc import Callable
from typing import Any

from torch._C import DispatchKey
from torch._prims import rng_prims
from torch._subclasses.fake_tensor import FakeTensorMode

from . import npu


def _run_and_save_rng_state(operator: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return npu.get_rng_state(), operator(*args, **kwargs)


def _run_with_rng_state(state: Any, operator: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    original_state = npu.get_rng_state()
    npu.set_rng_state(state)
    try:
        return operator(*args, **kwargs)
    finally:
        npu.set_rng_state(original_state)


def _register_npu_kernel(operator: Any, npu_kernel: Callable[..., Any], skipped_count: int) -> None:
    """Dispatch `operator` to `npu_kernel` on the npu. The first `skipped_count` arguments do not select the device."""
    original_kernel = operator.py_kernels[DispatchKey.BackendSelect]

    def select_kernel(*args: Any, **kwargs: Any) -> Any:
        return (npu_kernel if rng_prims.get_device(args[skipped_count:], kwargs) == "npu" else original_kernel)(
            *args, **kwargs
        )

    operator.py_kernels[DispatchKey.BackendSelect] = select_kernel
    operator.py_impl(DispatchKey.PrivateUse1)(npu_kernel)


def register_kernels() -> None:
    save = rng_prims.run_and_save_rng_state
    _register_npu_kernel(save, _run_and_save_rng_state, skipped_count=1)
    _register_npu_kernel(rng_prims.run_with_rng_state, _run_with_rng_state, skipped_count=2)

    def save_fake(mode: FakeTensorMode, *args: Any, **kwargs: Any) -> Any:
        with mode:
            return save.py_kernels[DispatchKey.BackendSelect](*args, **kwargs)

    save.python_key_table[FakeTensorMode] = save_fake
