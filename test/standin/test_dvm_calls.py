"""Device calls with the vendor's DVM library, at full size."""

import pytest
import torch
from test_calls import measure_warm_step

import torch_npu
from torch_npu._inductor import config

MAX_CALLS = {"baddbmm_sigmoid": 1, "cumprod_last": 1, "linear_gelu": 1, "swiglu_prefill": 2, "rms_norm_train": 5}


@pytest.fixture(autouse=True)
def _dvm_with_fusion():
    with torch._inductor.config.patch(npu_backend="dvm"), config.patch(dvm_matmul_fusion=True):
        yield


@pytest.mark.parametrize("name", MAX_CALLS)
def test_calls(name):
    calls, _ = measure_warm_step(name)
    assert 1 <= calls.launches <= MAX_CALLS[name] and not calls.library, calls


def test_dynamic_views_reach_the_library_without_a_copy(warm_calls):
    x = torch.empty(48, 128, dtype=torch.bfloat16, device="npu")
    calls = warm_calls(lambda x: x[:, :64] * x[:, 64:] + x.shape[0], x, dynamic=True)
    assert (calls.launches, calls.library) == (1, [])


def test_a_private_format_is_converted_first(warm_calls):
    plain = torch.empty(64, 64, dtype=torch.float16, device="npu")
    torch.npu.config.allow_internal_format = True
    try:
        private = torch_npu.npu_format_cast(plain, torch_npu.Format.FRACTAL_NZ)
        calls = [warm_calls(lambda x, w: (x @ w).relu(), plain, weight) for weight in (plain, private)]
    finally:
        torch.npu.config.allow_internal_format = False
    assert [(counts.launches, bool(counts.library)) for counts in calls] == [(1, False), (1, True)]


def test_graph_replay_makes_no_kernel_launch(warm_calls):
    x = torch.empty(256, 256, dtype=torch.float16, device="npu")
    assert warm_calls(lambda x: (x @ x).softmax(-1), x).launches == 2
    assert warm_calls(lambda x: (x @ x).softmax(-1), x, mode="reduce-overhead").launches == 0
