"""The search of the vendor's candidates in `bench --simulate`, on an autotuner with the vendor's interface."""

import pytest
import torch
import triton
import triton.language as tl
from triton.compiler import ASTSource

from torch_npu._inductor.bench import vendor_simulation
from torch_npu._inductor.errors import SimulationError
from torch_npu._inductor.simulator import estimation
from torch_npu._inductor.target import chips

LENGTH = 40 << 16


@triton.jit
def exponentiate(x, output, XBLOCK, XBLOCK_SUB: tl.constexpr, GATHERS: tl.constexpr):
    for start in range(0, XBLOCK, XBLOCK_SUB):
        offsets = tl.program_id(0) * XBLOCK + start + tl.arange(0, XBLOCK_SUB)
        tl.store(output + offsets, tl.exp(tl.load(x + (offsets * offsets % 1000 if GATHERS else offsets))))


class Autotuner:
    fn, runtime_block_arg_names = exponentiate, ("XBLOCK",)

    def __init__(self, tiles, gathers=False):
        signature = {
            "x": "*fp32",
            "output": "*fp32",
            "XBLOCK": "i32",
            "XBLOCK_SUB": "constexpr",
            "GATHERS": "constexpr",
        }
        self.triton_meta = {"signature": signature, "constants": {"GATHERS": gathers}}
        self.configs = [
            triton.Config({"XBLOCK": block, "XBLOCK_SUB": tile}) for tile in tiles for block in (1 << 16, 1 << 17)
        ]

    def _interpret_args_grid(self, args, config, runtime_blocks):
        return args, (LENGTH // runtime_blocks[0], 1, 1)

    def _precompile_config(self, config):
        constants = self.triton_meta["constants"] | {"XBLOCK_SUB": config.kwargs["XBLOCK_SUB"]}
        triton.compile(ASTSource(self.fn, self.triton_meta["signature"], constants), target=None, options={})


def create_search(autotuner):
    args = torch.empty(LENGTH), torch.empty(LENGTH)
    return vendor_simulation.CandidateSearch(autotuner, args, chips.get_ascend_chip(chips.DEFAULT_CHIP))


def test_fastest_candidate_that_compiles_is_selected(simulator):
    search = create_search(Autotuner([1 << 16, 128, 256]))
    launch = search.select_launch()
    assert search.launches[1 << 16,] is None and search.times_us[128,] > search.times_us[256,]
    assert launch is search.launches[256,] and launch.block_count == 40


def test_kernel_without_an_estimate_is_an_error(simulator, monkeypatch):
    with pytest.raises(SimulationError, match="no candidate of kernel exponentiate compiles.*ub overflow"):
        create_search(Autotuner([1 << 16])).select_launch()
    monkeypatch.setattr(estimation, "MAX_SURVEYED_CALLBACKS", 100)
    with pytest.raises(SimulationError, match="too many single elements"):
        create_search(Autotuner([256], gathers=True)).select_launch()
