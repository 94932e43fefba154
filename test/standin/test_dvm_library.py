"""The vendor's DVM library builds and launches every kernel that the tests generated on the emulator.

Those tests dump their kernels to the directory TORCH_NPU_DVM_DUMP. The library crashes or hangs on an illegal kernel,
and supports one chip per process, so this file runs itself in a subprocess for each chip.
"""

import functools
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from torch_npu._inductor import target
from torch_npu._inductor.dvm import runtime
from torch_npu._inductor.dvm.verifier import UnsupportedDvmKernel, verify
from torch_npu._inductor.runtime.device_calls import count_device_calls

DEVICE = torch.device("npu", 0)


def load_dumps(is_950):
    directory = os.environ.get("TORCH_NPU_DVM_DUMP")
    dumps = (json.loads(path.read_text()) for path in (sorted(Path(directory).glob("*.json")) if directory else ()))
    return [dump for dump in dumps if dump["options"]["is_950"] == is_950]


def create_argument(layout):
    if not isinstance(layout, dict):
        return layout
    dtype = getattr(torch, layout["dtype"])
    return torch.empty_strided(layout["shape"], layout["strides"], dtype=dtype, device=DEVICE)


def build_and_launch(dump):
    scope = {}
    exec(dump["source"], scope)
    listing = verify(scope["build"], **dump["options"])
    kernel = runtime.build_library_kernel(scope["build"], listing, DEVICE)
    arguments = list(map(create_argument, dump["arguments"]))
    calls = count_device_calls(lambda: kernel.run(*arguments))
    assert calls.launches and not calls.library, calls  # a library call would be a copy of an argument
    assert "vmain" in kernel.das()
    assert torch.__version__ < "2.13" or not kernel.inspect()  # torch-npu 2.11 lacks it

    # Called with its inputs alone, the library allocates outputs as it has inferred them.
    stores = listing.find_all("store", "view_store")
    if listing.find_all("load") and not listing.find_all("view_store"):
        outputs = kernel(*arguments[: -len(stores)])
        for store, output in zip(stores, [outputs] if len(stores) == 1 else outputs, strict=True):
            assert output.dtype == store.dtype
            assert all(size in (-1, real) for size, real in zip(store.shape, output.shape, strict=True))
        torch.npu.synchronize()


@pytest.mark.parametrize("chip", ["Ascend910B3", "Ascend950PR_9579"])
def test_library_builds_every_dumped_kernel(chip):
    if not (expected := load_dumps(is_950="950" in chip)):
        pytest.skip("run ci/test.sh first, to collect the kernels")
    environment = os.environ | {"STANDIN_SOC": chip}
    process = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True, timeout=120)
    started = process.stdout.split("def build")[1:]
    assert process.returncode == 0, f"{started[-1:]}\n{process.stderr}"
    assert len(started) == len(expected)


def create_random_reduction(rng):
    rank, inputs = rng.choice([2, 2, 3, 4, 5]), rng.choice([1, 1, 3, 15])
    inner = (int(2 ** rng.uniform(1, 17 / (rank - 1) ** 0.6)) * rng.choice([1, 2, 8, 64]) for _ in range(rank - 1))
    shape, axes = [rng.choice([3, 40, 300, 5000]), *inner], list(range(rng.randrange(2), rank, 2))
    kind = rng.choice(["vector", "spec"])

    def build(k, types):
        x = functools.reduce(k.add, [k.exp(k.load(shape, types.float32)) for _ in range(inputs)])
        result = k.sum(x, axes, True)
        if kind == "spec":
            k.spec_next()
            result = k.div(x, result)
        k.store(result)

    return build, kind


def test_verified_reductions_have_no_data_race():
    """In the racy tiling, two groups of cores write one result, and not both atomically."""
    rng, built_count = random.Random(0), 0
    for _ in range(1500):
        build, kind = create_random_reduction(rng)
        try:
            listing = verify(build, kind, dynamic=False, is_950=False)
        except UnsupportedDvmKernel:
            continue
        launches = runtime.build_library_kernel(build, listing, DEVICE).das().split("vmain")
        assert not any(x.startswith(".parallel") and "atomic" in x for x in launches), listing.print_builder("f")
        built_count += 1
    assert built_count > 300


if __name__ == "__main__":
    for dump in load_dumps(runtime.is_950(target.get_chip(DEVICE))):
        print(dump["source"], dump["options"], dump["arguments"], flush=True)
        build_and_launch(dump)
