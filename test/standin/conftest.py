"""Tests inside the vendor's real torch_npu, on the stand-in CANN. Run them with ci/standin.sh.

Nothing is computed there, so they check calls, layouts and memory, not values.
"""

import pytest
import torch

from torch_npu._inductor.runtime.device_calls import count_device_calls, is_standin

if not is_standin():
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture
def warm_calls():
    """Return a function that compiles `function` and counts the device calls of a warm step."""

    def measure(function, *inputs, **options):
        torch._dynamo.reset()
        compiled = torch.compile(function, fullgraph=True, **options)
        for _ in range(3):  # graph capture happens on the second step
            compiled(*inputs)
        return count_device_calls(lambda: compiled(*inputs))

    return measure
