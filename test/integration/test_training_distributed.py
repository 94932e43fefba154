"""Compiled models under DDP and FSDP2, in two processes that communicate through gloo on the loopback interface.

The test runs this file as a script, which forks the two ranks.
"""

import copy
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

from torch_npu._inductor import target

WIDTH = 512  # a weight then fills a bucket of 1 MiB


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def create_block():
    return Residual(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU())


def wrap_with_ddp(model):
    # Buckets this small make Dynamo split the graph, as it does for a large model.
    return torch.compile(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1))


def wrap_with_fsdp(model):
    mesh = init_device_mesh("npu", (2,))
    for layer in model:
        layer.compile()
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def train_model(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for batch in batches:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    return [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]


def check_wrapper(wrap, rank):
    """Train each rank on half of each batch, and compare the parameters with CPU training on the full batches."""
    torch.manual_seed(0)
    model, batches = Residual(create_block(), create_block()), torch.randn(3, 2, 6, WIDTH)
    with torch.npu.emulator.record() as record:
        actual = train_model(wrap(copy.deepcopy(model).npu()), batches[:, rank].npu())
    assert_close(actual, train_model(model, batches), check_device=False)
    assert record.launches and not any("layer_norm" in call or "gelu" in call for call in record.library_calls)


def check_collective_in_a_graph(rank):
    def function(x):
        total = x.sin()
        dist.all_reduce(total)
        return total.softmax(-1)

    rank_inputs = torch.randn(2, 6, WIDTH)
    with torch.npu.emulator.record() as record:
        actual = torch.compile(function, fullgraph=True)(rank_inputs[rank].npu())
    assert_close(actual.cpu(), rank_inputs.sin().sum(0).softmax(-1))
    assert len(record.launches) == 2


CHECKS = {
    "ddp": lambda rank: check_wrapper(wrap_with_ddp, rank),
    "fsdp": lambda rank: check_wrapper(wrap_with_fsdp, rank),
    "collective": check_collective_in_a_graph,
}


def run_rank(rank, store, names):
    dist.init_process_group("hccl", init_method=f"file://{store}", rank=rank, world_size=2)
    torch.npu.set_device(rank)
    for name in names:
        torch.manual_seed(0)
        CHECKS[name](rank)
        os.write(1, f"{name} passed on rank {rank}\n".encode())
    dist.destroy_process_group()


@pytest.mark.skipif(not target.is_emulated(), reason="needs the emulator")
def test_training_on_two_ranks_matches_the_cpu(tmp_path):
    names = [name for name in CHECKS if name != "fsdp" or torch.__version__ >= "2.12"]  # see docs/emulator.md
    command, environment = [sys.executable, __file__, tmp_path / "store", *names], {"GLOO_SOCKET_IFNAME": "lo"}
    process = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=600)
    expected = {f"{name} passed on rank {rank}" for name in names for rank in (0, 1)}
    assert process.returncode == 0 and expected <= set(process.stdout.splitlines()), process.stdout + process.stderr


if __name__ == "__main__":
    torch.multiprocessing.start_processes(run_rank, (sys.argv[1], sys.argv[2:]), nprocs=2, start_method="fork")
