"""A kernel's parameters, and the arguments that the wrapper passes for them."""

from collections.abc import Iterable

import sympy
import torch

from ..ir import sizes
from ..ir.buffers import is_aligned
from ..ir.nodes import Buffer
from ..launch import Argument, Scalar

# Masked lanes compute offsets up to one tile past the end of a buffer.
MAX_INT32_LENGTH = sizes.INT32_MAX - (1 << 20)

_SIGNATURE_TYPES = {
    torch.bool: "i1",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
    **{getattr(torch, f"int{bits}"): f"i{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): f"u{bits}" for bits in (8, 16, 32, 64)},
}


def get_triton_type(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype == torch.bool else str(dtype).replace("torch.", "tl.")


def select_index_type(lengths: Iterable[sympy.Expr]) -> torch.dtype:
    """Return the type for offsets into buffers and axes of `lengths`. A dynamic length gets a guard."""
    fits_int32 = all(sizes.guard_leq(length, MAX_INT32_LENGTH) for length in set(map(sympy.sympify, lengths)))
    return torch.int32 if fits_int32 else torch.int64


class Signature:
    """All candidates for one kernel share an instance, so the same arguments launch any of them."""

    def __init__(
        self, reads: Iterable[Buffer], writes: Iterable[Buffer], index_type: torch.dtype, prefix: str = ""
    ) -> None:
        self.index_type, self.prefix = index_type, prefix
        outputs = dict.fromkeys(writes)
        inputs = [buffer for buffer in dict.fromkeys(reads) if buffer not in outputs]
        self.pointers = {buffer: f"{self.prefix}in{i}" for i, buffer in enumerate(inputs)}
        self.pointers |= {buffer: f"{self.prefix}out{i}" for i, buffer in enumerate(outputs)}
        self.scalars: dict[tuple[Scalar, torch.dtype], str] = {}

    def get_pointer_name(self, buffer: Buffer) -> str:
        return self.pointers.setdefault(buffer, f"{self.prefix}in{len(self.pointers)}")

    def get_scalar_name(self, source: sympy.Expr | Buffer, dtype: torch.dtype) -> str:
        return self.scalars.setdefault((Scalar(source), dtype), f"{self.prefix}n{len(self.scalars)}")

    def get_size(self, size: sympy.Expr) -> sympy.Expr:
        """Return `size` if it is static, and otherwise a symbol that names its parameter."""
        if size.is_Integer:
            return size
        return sympy.Symbol(self.get_scalar_name(size, self.index_type), integer=True, nonnegative=True)

    @property
    def parameter_types(self) -> dict[str, str]:
        # Triton's treatment of pointers to i1 differs between builds, so the kernels convert bools themselves.
        element_types = {**_SIGNATURE_TYPES, torch.bool: "i8"}
        pointers = {name: f"*{element_types[buffer.dtype]}" for buffer, name in self.pointers.items()}
        return pointers | {name: _SIGNATURE_TYPES[dtype] for (_, dtype), name in self.scalars.items()}

    @property
    def multiples_of_16(self) -> tuple[str, ...]:
        pointers = [name for buffer, name in self.pointers.items() if is_aligned(buffer)]
        integers = [(x.source, name) for (x, dtype), name in self.scalars.items() if not dtype.is_floating_point]
        return (*pointers, *(name for x, name in integers if not isinstance(x, Buffer) and sizes.is_multiple(x, 16)))

    @property
    def arguments(self) -> list[Argument]:
        return [*self.pointers, *(scalar for scalar, _ in self.scalars)]
