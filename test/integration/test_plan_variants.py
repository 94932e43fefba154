"""Each loop structure that the Ascend planner selects for large tensors, forced on small ones."""

import random

import pytest
import torch
import torch.nn.functional as F
from harness import assert_no_scalar_loops, check, compare_with_eager

from torch_npu._inductor.codegen.pipeline import override_plans
from torch_npu._inductor.codegen.planning.plan import PlanOverrides

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the overrides apply to Ascend plans")

PROGRAMS = {
    "scale": lambda x, weight: torch.where(x > 0, x * weight, x.exp()),
    "update": lambda x, weight: x.mul_(weight).sum(1),
    "softmax": lambda x, weight: (x * weight).softmax(1),
    "layer_norm": lambda x, weight: F.layer_norm(x, weight.shape, weight),
    "statistics": lambda x, weight: (x.argmax(1), x.var(0), weight.amax()),
    "scan": lambda x, weight: (x + weight).flip(1).cumsum(1),
}


@pytest.mark.parametrize("seed", range(18))
def test_loop_structure(seed):
    rng = random.Random(seed)
    name = list(PROGRAMS)[seed % len(PROGRAMS)]
    overrides = PlanOverrides(
        scale=0.05,
        prefetches=seed < 12,
        accumulates_per_lane=rng.random() < 0.5,
        loops_over_parallel_axis=rng.random() < 0.5,
        programs_per_core=rng.choice([0, 1]),
    )
    dtype, is_dynamic = rng.choice([torch.float32, torch.bfloat16]), rng.random() < 0.3
    x = torch.randn(rng.choice([3, 90, 131]), rng.choice([1024, 1500, 2001]), dtype=dtype)
    weight = torch.randn(x.shape[1], dtype=dtype, requires_grad=name == "layer_norm")
    with override_plans(overrides):
        run = check(PROGRAMS[name], x, weight, dynamic=is_dynamic, tolerance_factor=4)
    assert overrides.prefetches or "_next" not in "".join(run.sources)


def test_prefetch_carries_a_tile_through_each_loop():
    with override_plans(PlanOverrides(scale=0.05, prefetches=True)):
        run = check(lambda x, y: (x.softmax(1), y.sin()), torch.randn(90, 2001), torch.randn(100_001))
    assert all("_next" in source for source in run.sources)


def test_dynamic_row_is_read_once_while_it_fits_a_tile():
    def normalize(x):
        return x.softmax(1)

    x = torch.randn(200, 500)
    with override_plans(PlanOverrides(prefetches=False)):  # a loop's last prefetch repeats a tile
        run = check(normalize, x, dynamic=True)
    assert not run.launches or run.moved_bytes < 2.3 * x.nbytes
    for length in (2, 77, 512, 513, 5000):
        compare_with_eager(run.compiled, normalize, [torch.randn(50, length)])


def test_no_fusion_into_a_scalar_loop():
    run = check(lambda x: F.pad(x[:, ::3], (0, 3)).cumsum(1), torch.randn(80, 3000), tolerance_factor=4)
    assert len(run.calls) == 2
    assert_no_scalar_loops(run.calls[1:])
