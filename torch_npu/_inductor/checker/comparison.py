"""The runtime check: snapshots a kernel's buffers before its launch, and compares its outputs with the reference."""

import inspect
import warnings
from collections.abc import Callable, Sequence

import torch

from ..errors import NpuInductorError
from ..report import format_source_line
from . import reproducer
from .evaluator import Evaluator

# An element's tolerance is this multiple of its rounding error plus the reference's maximum error. Summation order and
# approximate functions affect a 32-bit result; in a 16-bit result, the final rounding dominates.
TOLERANCE_FACTORS = {2: 4, 4: 32, 8: 32}  # by item size in bytes
MAX_OUTLIER_FRACTION = 1e-3  # of the elements, in a kernel that compares or rounds a computed float


class WrongKernel(NpuInductorError):
    """A kernel's result differs from its reference's by more than rounding explains."""


def warn_skipped(names: Sequence[str], reason: str) -> None:
    warnings.warn(f"the accuracy of {', '.join(names)} is not checked: {reason}", stacklevel=2)


def _copy_storage(tensor: torch.Tensor) -> torch.Tensor:
    length = tensor.untyped_storage().nbytes() // tensor.element_size()
    return tensor.detach().as_strided((length,), (1,), 0).to("cpu", copy=True)


class Checker:
    def __init__(
        self,
        reference: Callable[[Evaluator], None],
        tensors: dict[str, torch.Tensor],
        written: list[str],
        is_discontinuous: bool,
    ) -> None:
        self.reference, self.tensors, self.written = reference, tensors, written
        self.max_outlier_fraction = MAX_OUTLIER_FRACTION if is_discontinuous else 0
        first_names: dict[tuple[int, torch.dtype], str] = {}
        # Tensors that share a storage share a snapshot, under the name of the first.
        self.storage_names = {
            name: first_names.setdefault((t.untyped_storage()._cdata, t.dtype), name) for name, t in tensors.items()
        }
        self.snapshots = {name: _copy_storage(tensors[name]) for name in first_names.values()}

    def _evaluate(self, exact: bool) -> dict[str, torch.Tensor]:
        evaluator = Evaluator(exact)
        storages = {name: evaluator.convert(x, x.dtype).clone() for name, x in self.snapshots.items()}
        for name, tensor in self.tensors.items():
            evaluator.memory[name] = storages[self.storage_names[name]][tensor.storage_offset() :]
        self.reference(evaluator)
        return storages

    def _find_mismatch(self) -> str | None:
        with torch.device("cpu"), torch.autocast("cpu", enabled=False):
            rounded, exact = self._evaluate(exact=False), self._evaluate(exact=True)
        for name in dict.fromkeys(self.storage_names[name] for name in self.written):
            actual = _copy_storage(self.tensors[name])
            wrong_indices = _find_wrong_elements(actual, rounded[name], exact[name]).nonzero().flatten()
            if len(wrong_indices) > self.max_outlier_fraction * len(actual):
                first = int(wrong_indices[0])
                value, expected = actual[first].item(), exact[name][first].item()
                return (
                    f"{len(wrong_indices)} of the {len(actual)} elements of {name} ({actual.dtype}) differ. "
                    f"The first, at offset {first}, is {value:.8g}, expected {expected:.8g}."
                )
        return None

    def verify(self, names: Sequence[str], operators: Sequence[str], lines: Sequence[str]) -> None:
        if mismatch := self._find_mismatch():
            message = [
                f"{' then '.join(names)} gave a wrong result: {mismatch}",
                f"It computes {', '.join(operators)}, from",
            ]
            message += [f"  {format_source_line(line)}" for line in lines]
            caller = inspect.stack(context=0)[1]
            if caller.frame.f_globals["__name__"] != "__main__":  # a reproducer needs no reproducer
                tensors = {name: (self.snapshots[self.storage_names[name]], x) for name, x in self.tensors.items()}
                message.append(f"To reproduce it alone, run {reproducer.save_script(names[0], caller, tensors)}")
            message.append(f"To run these operators eagerly, set NPU_INDUCTOR_FALLBACK_LIST={','.join(operators)}")
            raise WrongKernel("\n".join(message))
        self.tensors, self.snapshots = {}, {}


def _find_wrong_elements(actual: torch.Tensor, rounded: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
    if not actual.is_floating_point():
        return (actual != rounded) & (actual != exact)
    limits, factor = torch.finfo(actual.dtype), TOLERANCE_FACTORS[actual.element_size()]
    actual, rounded = actual.double(), rounded.to(actual.dtype).double()
    errors = (rounded - exact).abs().nan_to_num(0, 0, 0)
    limit = factor * (limits.eps * exact.abs() + (errors.max() if len(errors) else 0)) + limits.tiny
    is_accurate = exact.isfinite() & ((actual - exact).abs() <= limit)
    for reference in (rounded, exact):
        is_accurate |= (actual == reference) | (actual.isnan() & reference.isnan())
    return ~is_accurate
