"""Identity operators that constrain the schedule."""

from collections.abc import Sequence

import torch
from torch import Tensor


@torch.library.custom_op("npu_inductor::run_after", mutates_args=())
def _run_after(x: Tensor, dependencies: Sequence[Tensor]) -> Tensor:
    """Return `x`. The partitioner keeps `dependencies` in its pass, and a matmul that reads it waits for them."""
    return x.clone()


_run_after.register_fake(lambda x, dependencies: torch.empty_like(x))
run_after = torch.ops.npu_inductor.run_after.default


@torch.library.custom_op("npu_inductor::compute_separately", mutates_args=())
def _compute_separately(x: Tensor) -> Tensor:
    """Return `x`, from a kernel that is fused with no other."""
    return x.clone()


_compute_separately.register_fake(torch.empty_like)
compute_separately = torch.ops.npu_inductor.compute_separately.default
