"""`explain`: what a function compiles to, and why, without running it."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from .. import target
from ..errors import InvalidSetting
from ..target import chips
from . import dry_run, emulator_process
from .explanation import Explanation


def explain(
    fn: Callable[..., Any],
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    chip: str | None = None,
    backward: bool = False,
    dynamic: bool = False,
    options: Mapping[str, Any] | None = None,
    simulate: bool = False,
) -> Explanation:
    """Compile `fn(*args, **kwargs)` for `chip`, and describe each device call. Print the result to read it.

    Tensors may be on any device, or on `meta`. Only their layouts are used, unless `fn` branches on a value.
    `chip` defaults to the device's chip, or to Ascend910B3. `dynamic` and `options` are passed to `torch.compile`.
    `simulate` adds each call's estimated time on a 910B or an A3, which also uses the values of integer tensors.
    Like `torch._dynamo.explain`, this clears Dynamo's caches.
    """
    has_device = hasattr(torch, "npu") and torch.npu.is_available()
    if chip is not None:
        target_chip = get_chip_by_name(chip)
    else:
        target_chip = target.get_chip("npu") if has_device else chips.get_ascend_chip(chips.DEFAULT_CHIP)
    fn = torch._dynamo.eval_frame.innermost_fn(fn)
    request = dry_run.CompileRequest(
        fn, args, dict(kwargs or {}), target_chip, backward, dynamic, dict(options or {}), simulate
    )
    runs_in_process = has_device and (target.is_emulated() or not simulate)
    return dry_run.compile_in_process(request) if runs_in_process else emulator_process.compile_on_emulator(request)


def get_chip_by_name(name: str) -> chips.Chip:
    chips_by_name = {**chips.ASCEND_CHIPS, chips.H100.name: chips.H100}
    if name not in chips_by_name:
        raise InvalidSetting("chip", name, chips_by_name)
    return chips_by_name[name]
