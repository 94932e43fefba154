"""Device calls and bytes moved by one GLM-4-9B decoder layer under DVM, compared with the vendor's DVM backend.

    source .standin/cann/env.sh    # ci/standin.sh builds it
    .venv-standin/bin/python benchmarks/glm_layer.py [--json]

The layer is transformers' own, in bfloat16. Prefill is 2048 tokens; decode is one token for each of 16 sequences,
with 2047 in the cache. Nothing is computed on the stand-in, so there are no device times. Bytes count each call's
inputs and outputs once; the vendor's kernels do not report their traffic.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
from torch._inductor.output_code import CompiledFxGraph
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

PHASES = {"prefill": (1, 2048, 0), "decode": (16, 1, 2047)}  # sequences, new tokens, cached tokens


class Cache:
    def __init__(self, keys, values):
        self.keys, self.values = keys, values

    def update(self, keys, values, *_, **__):
        self.keys, self.values = torch.cat([self.keys, keys], 2), torch.cat([self.values, values], 2)
        return self.keys, self.values


def build_glm_step(batch, length, cached):
    """Return the layer as a function, and its arguments."""
    from transformers.models.glm.modeling_glm import GlmConfig, GlmDecoderLayer

    config = GlmConfig(attn_implementation="sdpa")  # its defaults are GLM-4-9B's
    with torch.device("meta"):
        layer = GlmDecoderLayer(config, 0).bfloat16()
    layer = layer.to_empty(device="npu").eval().requires_grad_(False)

    def step(x, cos, sin, *past):
        cache = Cache(*past) if past else None
        return layer(x, position_embeddings=(cos, sin), past_key_values=cache), cache and (cache.keys, cache.values)

    angles, past = (batch, length, config.head_dim // 2), (batch, config.num_key_value_heads, cached, config.head_dim)
    shapes = [(batch, length, config.hidden_size), angles, angles, *[past] * (2 if cached else 0)]
    return step, [torch.empty(shape, dtype=torch.bfloat16, device="npu") for shape in shapes]


def count_device_calls(step):
    """Return the numbers of generated kernels and library operators in the stand-in's trace, for either backend."""
    with tempfile.NamedTemporaryFile("r") as trace:
        torch.npu.synchronize()
        with mock.patch.dict(os.environ, STANDIN_TRACE=trace.name):
            step()
            torch.npu.synchronize()
        calls = trace.read().split()
    library = [call for call in calls if call.startswith(("aclnn", "aclopCompile")) and "Workspace" not in call]
    return sum("LaunchKernel" in call or "KernelLaunch" in call for call in calls), len(library)


class LibraryByteCounter(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if not op.is_view and "empty" not in op.name() and isinstance(pytree.tree_leaves(result)[0], torch.Tensor):
            tensors = {id(x): x for x in pytree.tree_leaves((args, kwargs, result)) if isinstance(x, torch.Tensor)}
            self.total += sum(x.nbytes for x in tensors.values())
        return result


def count_moved_bytes(step, calls):
    library, original_call = LibraryByteCounter(), CompiledFxGraph.__call__

    def run_graph_and_count(graph, inputs):
        with library:  # around the whole step, this mode would disable Dynamo
            return original_call(graph, inputs)

    with mock.patch.object(CompiledFxGraph, "__call__", run_graph_and_count):
        step()
    kernels = [call.kernel.source if call.kernel else call for call in calls if call.kind in ("triton", "dvm")]
    return library.total + sum(kernel.metadata["bytes"] for kernel in kernels)


def measure_phase(phase, is_ours):
    if is_ours:
        from torch_npu._inductor.report import record_calls
    else:
        record_calls = contextlib.nullcontext
    function, inputs = build_glm_step(*PHASES[phase])
    torch._dynamo.reset()
    compiled = torch.compile(function, dynamic=False, fullgraph=True)

    def step():
        compiled(*inputs)

    start = time.perf_counter()
    with record_calls() as calls:
        step()
    seconds = time.perf_counter() - start
    kernels, library = count_device_calls(step)
    moved = count_moved_bytes(step, calls) if is_ours else None
    return {"phase": phase, "kernels": kernels, "library": library, "bytes": moved, "compile_s": round(seconds, 1)}


def run_worker(backend, fusion):
    """Measure `backend` in a new process with empty caches. The vendor's backend writes to its working directory."""
    with tempfile.TemporaryDirectory() as directory:
        environment = os.environ | {
            "TORCH_NPU_INDUCTOR": "vendor" if backend == "vendor" else "",
            "TORCHINDUCTOR_NPU_BACKEND": "dvm",
            "INDUCTOR_DVM_ENABLE_MATMUL_FUSION": str(int(fusion)),
            "TORCHINDUCTOR_CACHE_DIR": f"{directory}/inductor",
            "TRITON_CACHE_DIR": f"{directory}/triton",
            "STANDIN_FAKE_BINARY": "1",
        }
        command = [sys.executable, Path(__file__).resolve(), "--worker", backend]
        process = subprocess.run(command, env=environment, cwd=directory, capture_output=True, text=True)
        if process.returncode:
            sys.exit(f"{backend} failed:\n{process.stderr}")
        rows = json.loads(Path(directory, "rows.json").read_text())
    return [{"backend": backend, "fusion": fusion, **row} for row in rows]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--worker", choices=["ours", "vendor"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not Path(os.environ.get("ASCEND_HOME_PATH", ""), "lib64", "libcann_standin.so").exists():
        sys.exit("this needs the stand-in CANN: run ci/standin.sh once, then source .standin/cann/env.sh")
    if args.worker:
        torch.compile(lambda x: x * 3)(torch.empty(8, device="npu"))  # exclude startup from the compile time
        Path("rows.json").write_text(json.dumps([measure_phase(phase, args.worker == "ours") for phase in PHASES]))
        return
    rows = [row for fusion in (False, True) for backend in ("ours", "vendor") for row in run_worker(backend, fusion)]
    if args.json:
        print(json.dumps(rows))
        return
    print("phase    fusion  backend  calls  kernels  library  MB moved  compile s")
    for row in sorted(rows, key=lambda row: row["phase"], reverse=True):
        moved = "-" if row["bytes"] is None else f"{row['bytes'] / 1e6:.1f}"
        counts = f"{row['kernels'] + row['library']:5}  {row['kernels']:7}  {row['library']:7}"
        fusion = "on" if row["fusion"] else "off"
        print(f"{row['phase']:7}  {fusion:6}  {row['backend']:7}  {counts}  {moved:>8}  {row['compile_s']:9}")


if __name__ == "__main__":
    main()
