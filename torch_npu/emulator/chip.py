"""Selects the chip to emulate."""

import os
import runpy
from typing import Any

from ..hook import ROOT


def get_emulated_chip(setting: str) -> Any:
    """Return the `Chip` for `setting`, a value of TORCH_NPU_EMULATE."""
    # Importing chips.py as a module would import the whole compiler.
    chips = runpy.run_path(os.path.join(ROOT, "_inductor", "target", "chips.py"))
    try:
        return chips["get_ascend_chip"](chips["DEFAULT_CHIP"] if setting == "1" else setting)
    except ValueError as error:
        raise ValueError(f"cannot emulate: {error}") from None
