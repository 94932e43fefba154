"""Optimizers, host scalars under graph capture, and data parallelism."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.checkpoint import checkpoint

from torch_npu._inductor.runtime.device_calls import count_device_calls


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


# It needs a separate process, since nothing may import the backend before the first torch.compile does.
ADAMW_SCRIPT = """
import torch

parameters = [torch.nn.Parameter(torch.empty(shape, device="npu")) for shape in [(4096, 4096), (4096,)]]
for parameter in parameters:
    parameter.grad = torch.empty_like(parameter)
step = torch.compile(torch.optim.AdamW(parameters).step)
step()

from torch_npu._inductor.runtime.device_calls import count_device_calls

print(count_device_calls(step))
"""


def test_adamw_takes_one_launch_for_the_counters_and_one_for_the_update():
    process = subprocess.run([sys.executable, "-c", ADAMW_SCRIPT], capture_output=True, text=True, cwd="/")
    assert "DeviceCalls(launches=2, library=[])" in process.stdout, process.stdout + process.stderr


RANDOM_FUNCTIONS = {
    "generated": lambda x: nn.functional.dropout(x.exp()),
    "library": lambda x: x.exp() * torch.randperm(x.shape[1], device=x.device),
}


@pytest.mark.parametrize("name", RANDOM_FUNCTIONS)
def test_checkpoint_around_a_random_operator(name):
    x = torch.empty(512, 1024, device="npu", requires_grad=True)
    compiled = torch.compile(lambda x: checkpoint(RANDOM_FUNCTIONS[name], x, use_reentrant=False), fullgraph=True)
    gradient = torch.empty_like(x)

    def step():
        return torch.autograd.grad(compiled(x), x, gradient)

    assert step()[0].shape == x.shape
    assert count_device_calls(step).launches == 2


def test_kernel_that_reads_a_cpu_scalar_is_not_captured(warm_calls):
    def function(x, scale):
        return (x * scale).i0().cos()

    assert warm_calls(function, torch.empty(64, device="npu"), torch.tensor(2.0), mode="reduce-overhead").launches == 1


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def wrap_with_ddp(model):
    parallel = nn.parallel.DistributedDataParallel(model, init_sync=False)
    parallel.register_comm_hook(None, noop_hook)  # the fake group's all-reduce gives DDP no result
    return torch.compile(parallel)


def wrap_with_fsdp(model):
    mesh = init_device_mesh("npu", (2,))
    for layer in model:
        layer.compile()
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


@pytest.fixture
def fake_process_group():
    """The stand-in transfers no data, so PyTorch's fake process group replaces HCCL. This is rank 0 of 2."""
    dist.init_process_group("cpu:fake,npu:fake", store=FakeStore(), rank=0, world_size=2)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("wrap", [wrap_with_ddp, wrap_with_fsdp])
def test_data_parallel_step(fake_process_group, wrap):
    blocks = [Residual(nn.LayerNorm(512), nn.Linear(512, 512), nn.GELU()) for _ in range(2)]
    model, x = wrap(Residual(*blocks).npu()), torch.empty(64, 512, device="npu")
    model(x).sum().backward()
    calls = count_device_calls(lambda: model(x).sum().backward())
    assert calls.launches and not any("LayerNorm" in call or "Gelu" in call for call in calls.library)
    assert all(parameter.grad.shape == parameter.shape for parameter in model.parameters())
