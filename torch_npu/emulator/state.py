"""`torch.npu.emulator`: the emulator's settings, records and kernel launches."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._C._dynamo import eval_frame

from .chip import get_emulated_chip
from .records import Launch, Record


def skip_dynamo[Function: Callable[..., Any]](function: Function) -> Function:
    """Make Dynamo skip `function` and its callees, which on a real device are C++."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


class Emulator:
    def __init__(self) -> None:
        self.chip = get_emulated_chip(os.environ["TORCH_NPU_EMULATE"])
        self.chip_name: str = self.chip.name
        self.shuffle = False  # run a kernel's programs in a seeded random order, to expose races
        self.poison = False  # fill fresh buffers with NaN or huge integers, to expose unwritten elements
        self.simulate = os.environ.get("TORCH_NPU_SIMULATE") == "1"  # run the Ascend compiler's output
        self.records: list[Record] = []
        self.estimates: list[Any] | None = None

    @contextlib.contextmanager
    def estimate(self) -> Iterator[list[Any]]:
        """Collect an `Estimate` for each device call of a block.

        Matmuls, and kernels that take a floating-point tensor, do not run, so their results are arbitrary.
        """
        previous, self.estimates = self.estimates, []
        try:
            yield self.estimates
        finally:
            self.estimates = previous

    @contextlib.contextmanager
    def record(self) -> Iterator[Record]:
        """Collect the kernel launches and eager operators of a block."""
        record = Record()
        self.records.append(record)
        try:
            yield record
        finally:
            self.records.remove(record)

    @skip_dynamo
    def launch(
        self,
        jit_function: Any,
        grid: Sequence[int],
        args: Sequence[Any],
        name: str,
        signature: dict[str, str] | None = None,
        chip: Any = None,
        options: dict[str, Any] | None = None,
    ) -> None:
        """Run a `@triton.jit` function. `signature` gives scalar arguments exact types, such as "i64".

        `chip` is the `Chip` that the kernel was planned for, if not the emulated one. `options` are the compiler's.
        """
        from . import simulation  # Triton is slow to import
        from .interpreter.launch import run_kernel
        from .kernel_call import bind_call

        chip = chip or self.chip
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            call = bind_call(jit_function, grid, args, name, signature or {}, options or {})
            if self.estimates is not None:
                self.estimates += simulation.estimate_kernel(call, chip.name)
                if call.has_float_tensor:
                    return
            if self.simulate and getattr(chip, "generation", None) == self.chip.generation:
                launch = simulation.run_kernel(call, chip.name, self.shuffle)
            else:
                launch = run_kernel(call, chip.honors_all_masks, self.chip_name, self.shuffle)
        self._record_launch(launch)

    @skip_dynamo
    def launch_on_host(self, name: str, function: Callable[..., tuple[int, int]], args: Sequence[Any]) -> None:
        """Run a Python function on CPU aliases of the tensors, as one launch. It returns bytes loaded and stored."""
        from .memory import to_host  # it needs the npu device type, which is registered after this module loads

        with torch._C._DisableAutocast(), torch._C.DisableTorchFunction():
            aliases = [to_host(arg) if isinstance(arg, torch.Tensor) and arg.is_npu else arg for arg in args]
            self._record_launch(launch := Launch(name, 1, *function(*aliases)))
        if self.estimates is not None:
            from .simulation import estimate_at_floor

            self.estimates.append(estimate_at_floor(name, self.chip_name, launch.loaded_bytes + launch.stored_bytes))

    def _record_launch(self, launch: Launch) -> None:
        for record in self.records:
            record.launches.append(launch)


emulator = Emulator()
