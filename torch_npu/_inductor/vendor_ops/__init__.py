"""The vendor's operators (`torch_npu.npu_*`), defined in standard operators by their documented semantics.

The compiler inlines a definition to fuse it, and the emulator runs it. The package imports nothing else from the
backend, so that the emulator can load it alone.
"""

from . import activation, attention, cache, matmul, normalization, quantization, rotary  # noqa: F401
from .registry import DEFINITIONS, Definition, Fusion, UnsupportedArguments, bind_arguments

__all__ = ["DEFINITIONS", "Definition", "Fusion", "UnsupportedArguments", "bind_arguments"]
