"""Launch records: the device calls that compute a fused group of nodes. The wrapper prints them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import sympy
import torch

from ..reasons import Reason
from ..runtime.source import TritonSource
from ..target.chips import Chip
from .ir.nodes import Buffer, Kernel


@dataclass(frozen=True)
class TensorView:
    buffer: Buffer
    shape: tuple[sympy.Expr, ...]
    strides: tuple[sympy.Expr, ...]
    offset: sympy.Expr

    @property
    def element_count(self) -> sympy.Expr:
        return sympy.prod(self.shape, sympy.S.One)


@dataclass(frozen=True)
class TensorDescriptor:
    """A view that a GPU's tensor memory accelerator (TMA) copies."""

    view: TensorView


@dataclass(frozen=True)
class Scalar:
    """A number that the host computes: an expression of sizes, or the element of a 0-d CPU tensor."""

    source: sympy.Expr | Buffer
    converts_to_float: bool = False


type Argument = Buffer | TensorView | TensorDescriptor | Scalar | float


def get_buffer(argument: Argument) -> Buffer | None:
    match argument:
        case Buffer():
            return argument
        case TensorView(buffer) | TensorDescriptor(TensorView(buffer)) | Scalar(Buffer() as buffer):
            return buffer
    return None


def get_size_symbols(argument: Argument) -> set[sympy.Symbol]:
    match argument:
        case TensorView(_, shape, strides, offset) | TensorDescriptor(TensorView(_, shape, strides, offset)):
            return set().union(*(size.free_symbols for size in (*shape, *strides, offset)))
        case Scalar(source) if not isinstance(source, Buffer):
            return source.free_symbols
    return set()


@dataclass(frozen=True, kw_only=True)
class Launch:
    """One device call."""

    arguments: Sequence[Argument]
    reads: Sequence[Buffer]
    writes: Sequence[Buffer]

    @property
    def all_arguments(self) -> list[Argument]:
        return list(self.arguments)


@dataclass(frozen=True, kw_only=True)
class TritonLaunch(Launch):
    name_prefix: str
    source: TritonSource
    smaller_sources: Iterator[TritonSource]  # for when the compiler reports an overflow
    # The operators that name the kernel first, since an Ascend device reports a failed assertion by that name only.
    asserting_operators: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class ExternLaunch(Launch):
    """A call of `torch.<operator>`, whose last argument is `out`."""

    operator: str
    keywords: Mapping[str, Argument] = field(default_factory=dict)

    @property
    def all_arguments(self) -> list[Argument]:
        return [*self.arguments, *self.keywords.values()]


@dataclass(frozen=True, kw_only=True)
class DvmLaunch(Launch):
    import_statement: str  # of the decorator `dvm_kernel`
    body: str  # of a function of `k` and `types` that builds the program
    options: Mapping[str, Any]  # for `dvm_kernel`
    metadata: Mapping[str, Any]  # for `explain`


@dataclass
class LaunchSequence:
    """The launches that compute one group of fused nodes, and the scratch buffers between them."""

    name: str  # unique within the graph
    launches: list[Launch] = field(default_factory=list)
    scratch_lengths: dict[Buffer, sympy.Expr] = field(default_factory=dict)
    reasons: list[Reason] = field(default_factory=list)

    def add_scratch(self, dtype: torch.dtype, length: sympy.Expr) -> Buffer:
        buffer = Buffer(f"{self.name}_scratch{len(self.scratch_lengths)}", dtype)
        self.scratch_lengths[buffer] = length
        return buffer


@dataclass(frozen=True)
class CallSite:
    """The part of the user's program that a launch sequence computes."""

    device: torch.device
    operators: tuple[str, ...]
    lines: tuple[str, ...]  # as "file:number"
    reasons: tuple[Reason, ...] = ()  # why it is not fused further
    names_kernels: bool = True  # whether the operators are part of the kernels' names


class Backend(Protocol):
    """An emitter, as the scheduler sees it."""

    def get_fusion_rejection_reason(self, first: Kernel, second: Kernel, merged: Kernel, chip: Chip) -> Reason | None:
        """Return why `first` and `second` should not be fused into `merged`, which is legal, or None."""

    def build_candidates(self, kernel: Kernel, chip: Chip, name: str) -> list[LaunchSequence]:
        """Return ways to compute `kernel`, the expected best first. If there are several, they are autotuned."""
