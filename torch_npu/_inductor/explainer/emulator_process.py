"""Compiles in a subprocess with an emulated device, because PyTorch cannot unregister a device."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from torch._inductor import config as inductor_config

from .. import config, target
from ..errors import NpuInductorError
from . import serialization
from .dry_run import CompileRequest, TensorValuesRequired, compile_in_process, find_cpu_tensors
from .explanation import Explanation


def compile_on_emulator(request: CompileRequest) -> Explanation:
    request = replace(request, options={"npu_backend": target.get_requested_backend(), **request.options})
    pickled, tensors = serialization.serialize(request, torch.is_tensor)
    cpu_ids = set(map(id, find_cpu_tensors(tensors)))

    def send_request(needs_values: Callable[[torch.Tensor], bool]) -> Explanation:
        def keeps_values(tensor: torch.Tensor) -> bool:
            return not tensor.is_meta and (needs_values(tensor) or id(tensor) in cpu_ids)

        copies = serialization.replace_tensors(tensors, lambda x: "cpu" if keeps_values(x) else "meta", keeps_values)
        cpu_tensors = [copy for tensor, copy in zip(tensors, copies) if id(tensor) in cpu_ids]
        return _run_emulator_process(pickled, copies, cpu_tensors)

    try:
        return send_request(lambda tensor: request.simulate and serialization.is_integer(tensor))
    except TensorValuesRequired:
        if any(tensor.is_meta for tensor in tensors):
            raise
    return send_request(lambda _: True)


def _run_emulator_process(pickled: bytes, tensors: list[torch.Tensor], cpu_tensors: list[torch.Tensor]) -> Explanation:
    settings = inductor_config.save_config(), config.save_config()
    environment = {
        **os.environ,
        "TORCH_NPU_EMULATE": "1",
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
    }
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "message.pickle")
        path.write_bytes(pickle.dumps((pickled, tensors, cpu_tensors, settings)))
        command = [sys.executable, "-c", f"import torch, {__name__} as module; module.serve_request()", str(path)]
        process = subprocess.run(command, env=environment, capture_output=True, text=True)
        if process.returncode:
            raise NpuInductorError(f"compiling for the emulated device failed:\n{process.stderr}")
        sys.stderr.write(process.stderr)  # warnings, and the output of TORCH_LOGS
        response = pickle.loads(path.read_bytes())
    if isinstance(response, str):
        raise TensorValuesRequired(response)
    return response


def serve_request() -> None:
    """Read the request that `_run_emulator_process` wrote, and overwrite it with the response."""
    path = Path(sys.argv[1])
    pickled, tensors, cpu_tensors, settings = pickle.loads(path.read_bytes())
    for module, saved_config in zip((inductor_config, config), settings):
        module.load_config(saved_config)
    request = serialization.deserialize(pickled, tensors)
    try:
        path.write_bytes(pickle.dumps(compile_in_process(request, cpu_tensors)))
    except TensorValuesRequired:
        path.write_bytes(pickle.dumps(request.subject))
