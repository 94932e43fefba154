"""Device calls and memory of the reference workloads, at full size."""

import pytest
import torch

from torch_npu._inductor.bench.workloads import WORKLOADS
from torch_npu._inductor.runtime.device_calls import count_device_calls

MB = 1 << 20
MAX_CALL_COUNTS = {
    "rotary": 1,
    "permute_add": 1,
    "softmax_wide": 1,
    "rms_weight_grad_permuted": 2,
    "cumprod_last": 1,
    "cumprod_first": 1,
    "cumsum_middle": 1,
    "cumsum_reverse": 1,
    "cumsum_then_sum": 1,
    "logcumsumexp": 2,  # the cost model splits its rows among the cores, and those of top_p
    "cumsum_one_row": 2,
    "top_p": 3,
    "batch_stats": 1,
    "rms_norm_train": 3,
    "qk_norm_train": 3,
    "layer_norm_train": 3,
    "cross_entropy_train": 3,
    "linear_gelu_residual_short_k": 2,  # the cost model prefers the library matmul
    "baddbmm_sigmoid": 1,
    "linear_rms_norm": 1,
    "linear_logsumexp": 2,
}
MAX_MEMORY_BYTES = {"cross_entropy_train": 2200 * MB, "linear_logsumexp": 32 * MB}


def measure_warm_step(name):
    """Return the device calls of a warm step, and its peak memory in bytes excluding the inputs."""
    (workload,) = [workload for workload in WORKLOADS if workload.name == name]
    inputs = workload.inputs("npu")
    torch._dynamo.reset()
    compiled = torch.compile(workload.fn, dynamic=False, fullgraph=True)

    def step():
        output = compiled(*inputs)
        if workload.backward:
            torch.autograd.grad(output, [x for x in inputs if x.requires_grad], torch.empty_like(output))

    step()
    torch.npu.reset_peak_memory_stats()
    baseline_bytes = torch.npu.memory_allocated()
    calls = count_device_calls(step)
    memory = torch.npu.max_memory_allocated() - baseline_bytes
    torch.npu.empty_cache()
    return calls, memory


@pytest.mark.parametrize("name", MAX_CALL_COUNTS)
def test_calls_and_memory(name):
    calls, memory = measure_warm_step(name)
    assert calls.launches >= 1
    assert calls.total <= MAX_CALL_COUNTS[name], calls
    if name in MAX_MEMORY_BYTES:
        assert memory < MAX_MEMORY_BYTES[name]


@pytest.mark.parametrize("name", ["linear_gelu", "swiglu_prefill"])
def test_forced_template_is_one_call(name):
    with torch._inductor.config.patch(max_autotune_gemm_backends="TRITON"):
        calls, _ = measure_warm_step(name)
    assert (calls.launches, calls.library) == (1, [])
