"""The Inductor backend for Ascend NPUs. Importing it registers it."""

from typing import Any

import torch

from .errors import UnsupportedInstall

SUPPORTED_TORCH = ("2.11", "2.12", "2.13", "2.14", "2.15", "2.16")

if ".".join(torch.__version__.split(".")[:2]) not in SUPPORTED_TORCH:
    raise UnsupportedInstall(
        f"torch-npu-inductor needs torch {SUPPORTED_TORCH[0]} to {SUPPORTED_TORCH[-1]}, but this is torch "
        f"{torch.__version__}. Install one of those, or set TORCH_NPU_INDUCTOR=vendor to use torch_npu's own backend."
    )


def _load_backend() -> None:
    """torch_npu calls this when the selected backend changes. One registration serves both emitters."""
    from .registration import register

    register()


def __getattr__(name: str) -> Any:
    if name == "explain":
        from .explainer import explain

        return explain
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


_load_backend()
