"""The graph caches never return a graph that was specialized on another value of a Python scalar."""

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, compare_with_eager
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache

VALUES = (0.2, 0.5, 0.9, 1.4)


@pytest.fixture(autouse=True)
def empty_caches():
    torch._dynamo.reset()
    with fresh_cache():
        yield


def run_with_values(fn, x, values):
    """Compare `fn` with eager for each value, starting from the state of a new process."""
    torch._dynamo.reset()
    counters.clear()
    compiled = torch.compile(fn, fullgraph=True)
    for value in values:
        compare_with_eager(compiled, fn, (x, value), tolerance_factor=4)


def clamp_swiglu(x, limit):
    return F.silu(x[0]).clamp(max=limit) * x[1].clamp(-limit, limit)


FUNCTIONS = {
    "specialized_by_dynamo": lambda x, value: F.rms_norm(x * value, (8,), eps=value + 1e-3),
    "specialized_by_a_decomposition": lambda x, value: F.softplus(x * value, beta=value),
    "branch_in_a_decomposition": lambda x, value: torch.lerp(x * value, x.sin(), value),
    "integer_from_a_float": lambda x, value: (x * value)[..., : int(value * 5)] + 1,
}


def test_float_used_both_specialized_and_as_a_tensor():
    x = torch.randn(2, 4, 8, requires_grad=True)
    run_with_values(clamp_swiglu, x, VALUES)
    run_with_values(clamp_swiglu, x, VALUES)
    assert not counters["inductor"]["fxgraph_cache_miss"] and counters["inductor"]["fxgraph_cache_hit"]
    run_with_values(clamp_swiglu, x, (0.2, 1.4, 0.7))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_float_that_changes_on_warm_caches(name):
    x = torch.randn(2, 4, 8)
    run_with_values(FUNCTIONS[name], x, VALUES[:3])
    run_with_values(FUNCTIONS[name], x, (*VALUES[:2], VALUES[3]))


def test_warm_start_traces_nothing_for_a_float_that_stays_symbolic():
    def scale(x, value):
        return x.sin() * value if value > 0 else x

    x = torch.randn(4, 8, requires_grad=True)
    run_with_values(scale, x, VALUES)
    assert counters["aot_autograd"]["autograd_cache_miss"] == 2
    run_with_values(scale, x, (0.2, 0.7, 0.8))
    assert counters["aot_autograd"]["autograd_cache_hit"] == 2 and not counters["aot_autograd"]["autograd_cache_miss"]


def test_autocast_dtype():
    x = torch.randn(16, 16, device=DEVICE)
    for dtype in (torch.float16, torch.bfloat16):
        torch._dynamo.reset()
        with torch.autocast(DEVICE, dtype):
            assert torch.compile(lambda x: (x @ x).relu())(x).dtype == dtype
