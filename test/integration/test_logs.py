"""The `TORCH_LOGS` artifacts can be enabled from the environment."""

import os
import re
import subprocess
import sys

from harness import DEVICE

SCRIPT = f"""
import torch, torch_npu._inductor

def function(x):
    return x.sin().sum(1).softmax(0).flip(0) + x

torch.compile(function)(torch.randn(300, 300).to({DEVICE!r}))
"""


def test_each_artifact_is_printed(tmp_path):
    environment = os.environ | {
        "TORCH_LOGS": "npu_ir,npu_fusion,npu_plans",
        "TORCHINDUCTOR_CACHE_DIR": str(tmp_path),
        "TORCH_NPU_EMULATE_COMPILE": "0",
    }
    process = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    for pattern in (
        r"\[__npu_ir\] Before the passes:",
        r"\[__npu_ir\] .*\bsin\b",
        r"\[__npu_fusion\] op\d+ and op\d+ are not fused: \w+",
        r"\[__npu_plans\] \w+: grid=\w+",
    ):
        assert re.search(pattern, process.stderr), process.stderr
