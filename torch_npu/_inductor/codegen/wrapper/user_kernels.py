"""Users' own Triton kernels in an npu graph. Inductor's way to launch them is tied to its GPU autotuner."""

from typing import Any

from torch._inductor.codegen.wrapper import user_defined_triton_kernel_transitive_closure_source_code

from ...runtime import cache
from .kernel_table import print_string

_HEADER = "import triton\nimport triton.language as tl\n\n\n@triton.jit\n"


def define_user_kernel(kernel: Any, configs: Any, restored: Any, zeroed: Any) -> tuple[str, str]:
    """Return the name of the `UserKernel` for the `@triton.jit` function `kernel`, and its definition."""
    code = print_string(_HEADER + user_defined_triton_kernel_transitive_closure_source_code(kernel))
    choices = [(config.kwargs, config.num_warps, config.num_stages) for config in configs]
    definition = f"UserKernel({kernel.__name__!r}, {code}, {choices!r}, {restored!r}, {zeroed!r})"
    name = f"{kernel.__name__}_{cache.compute_digest(definition)[:8]}"
    return name, f"import triton\n{name} = {definition}"
