"""Collectives on emulated tensors: gloo runs them on host aliases, and is also registered as "hccl"."""

import functools
import warnings

import torch
import torch.distributed as dist

from .operators import run_on_host

_c10d_library = torch.library.Library("c10d", "IMPL")


def register_backend() -> None:
    dist.Backend.register_backend("hccl", dist.ProcessGroupGloo, devices=["npu", "cpu"])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that its kernels, which require an npu backend, are overridden
        for name in torch._C._dispatch_get_all_op_names():
            if name.startswith("c10d::") and torch._C._dispatch_has_kernel_for_dispatch_key(name, "PrivateUse1"):
                op = getattr(torch.ops.c10d, name.removeprefix("c10d::")).default
                _c10d_library.impl(op, functools.partial(run_on_host, op), "PrivateUse1", allow_override=True)
