"""Device calls and mask storage of attention at full size, inside the vendor's torch_npu."""

import gc

import pytest
import torch

from torch_npu._inductor.bench.workloads import WORKLOADS
from torch_npu._inductor.runtime.device_calls import count_device_calls

MB = 1 << 20
PIPELINE_SCRATCH_BYTES = 64 * MB  # of each kernel


@pytest.mark.parametrize("backend", ["default", "dvm"])
@pytest.mark.parametrize(("name", "max_calls"), [("causal_large", 2), ("causal_large_train", 7)])
def test_calls_and_memory(name, max_calls, backend):
    (workload,) = [workload for workload in WORKLOADS if workload.name == name]
    inputs = workload.inputs("npu")
    grad_output = torch.empty_like(inputs[0])
    torch._dynamo.reset()
    compiled = torch.compile(workload.fn, dynamic=False, fullgraph=True, options={"npu_backend": backend})

    def step():
        out = compiled(*inputs)
        if workload.backward:
            torch.autograd.grad(out, inputs[:3], grad_output)

    step()
    gc.collect()  # compilation leaves the first step's results in a cycle
    torch.npu.synchronize()
    torch.npu.reset_peak_memory_stats()
    baseline_bytes = torch.npu.memory_allocated()
    calls = count_device_calls(step)
    result_bytes = grad_output.nbytes * (4 if workload.backward else 1)
    extra_bytes = torch.npu.max_memory_allocated() - baseline_bytes - result_bytes
    torch.npu.empty_cache()
    assert 1 <= calls.launches == calls.total <= max_calls, calls
    assert 0 < extra_bytes < PIPELINE_SCRATCH_BYTES * (2 if workload.backward else 1) + 64 * MB
