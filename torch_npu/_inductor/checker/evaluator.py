"""Evaluates loop bodies with PyTorch's CPU operators. An axis is a range, shaped so that it broadcasts."""

import functools
import math
import string
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _guard_zero_divisor(divide: Callable[..., Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    """An integer divisor may be 0 where a mask discards the result."""
    return lambda a, b: divide(a, b if b.is_floating_point() else b.where(b != 0, 1))


_TORCH_FUNCTION_NAMES = """
    abs acos acosh add asin asinh atan atan2 atanh bitwise_and bitwise_left_shift bitwise_not bitwise_or
    bitwise_right_shift bitwise_xor ceil copysign cos cosh eq erf erfc erfinv exp exp2 expm1 floor ge gt hypot isinf
    isnan le lgamma log log10 log1p log2 logical_and logical_not logical_or logical_xor lt maximum minimum mul ne neg
    nextafter pow reciprocal relu round rsqrt sigmoid sign signbit sin sinh sqrt square sub tan tanh trunc
""".split()
OPERATIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in _TORCH_FUNCTION_NAMES},
    **dict.fromkeys(("truediv", "int_truediv", "div_rn"), torch.true_divide),
    **dict.fromkeys(("mod", "fmod"), _guard_zero_divisor(torch.fmod)),
    "remainder": _guard_zero_divisor(torch.remainder),
    "floordiv": _guard_zero_divisor(functools.partial(torch.div, rounding_mode="floor")),
    "truncdiv": _guard_zero_divisor(functools.partial(torch.div, rounding_mode="trunc")),
    "modular_index": lambda index, divisor, modulus: index // divisor % modulus,
    "and_": torch.bitwise_and,
    "or_": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "lshift": torch.bitwise_left_shift,
    "rshift": torch.bitwise_right_shift,
    "mul_rn": torch.mul,
    "fma": lambda a, b, c: a * b + c,
    "where": lambda condition, a, b: torch.where(condition.bool(), a, b),
    "identity": lambda x: x,
}
# Each reduces the last dimension.
REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sum": lambda x: x.sum(-1),
    "prod": lambda x: x.prod(-1),
    "max": lambda x: x.amax(-1),
    "min": lambda x: x.amin(-1),
    "any": lambda x: x.any(-1),
    "argmax": lambda x: (x.int() if x.dtype == torch.bool else x).argmax(-1),
    "argmin": lambda x: (x.int() if x.dtype == torch.bool else x).argmin(-1),
    "mean": lambda x: x.mean(-1),
    "m2": lambda x: (x - x.mean(-1, keepdim=True)).square().sum(-1),
    "count": lambda x: torch.ones_like(x).sum(-1),
}


def _to_tensor(value: Any) -> Tensor:
    return torch.tensor(value, dtype=torch.float64) if isinstance(value, float) else torch.as_tensor(value)


class Evaluator:
    """If `exact`, every float is float64. Otherwise floats are float32, and are rounded where eager rounds."""

    def __init__(self, exact: bool) -> None:
        self.exact = exact
        self.memory: dict[str, Tensor] = {}  # flat, from the buffer's first element on
        self.outer_sizes: list[int] = []
        self.row_sizes: list[int] = []

    def _get_compute_dtype(self, dtype: torch.dtype) -> torch.dtype:
        if not dtype.is_floating_point:
            return dtype
        return torch.float64 if self.exact else torch.promote_types(dtype, torch.float32)

    def convert(self, value: Any, dtype: torch.dtype) -> Tensor:
        return _to_tensor(value).to(self._get_compute_dtype(dtype))

    def cast(self, value: Tensor, dtype: torch.dtype) -> Tensor:
        return self.convert(value if self.exact else value.to(dtype), dtype)

    def op(self, name: str, *args: Any) -> Tensor:
        return OPERATIONS[name](*map(_to_tensor, args))

    def allocate(self, name: str, length: int, dtype: torch.dtype) -> None:
        self.memory[name] = torch.zeros(length, dtype=self._get_compute_dtype(dtype))

    def create_axes(self, outer_sizes: list[int], row_sizes: list[int]) -> list[Tensor]:
        self.outer_sizes, self.row_sizes = outer_sizes, row_sizes
        sizes = outer_sizes + row_sizes
        return [torch.arange(n).view([n if i == j else 1 for j in range(len(sizes))]) for i, n in enumerate(sizes)]

    def wrap_index(self, index: Tensor, size: int) -> Tensor:
        return torch.where(index < 0, index.long() + size, index.long())

    def load(self, name: str, index: Any) -> Tensor:
        """An index may be out of range where a mask discards the result."""
        memory, index = self.memory[name], _to_tensor(index).long()
        return memory.take(index.clamp(0, len(memory) - 1)) if len(memory) else memory.new_zeros(index.shape)

    def store(self, name: str, index: Any, value: Tensor, mask: Tensor | None = None, add: bool = False) -> None:
        shape = self.outer_sizes + (self.row_sizes if add else [1] * len(self.row_sizes))
        all_true = torch.ones(shape, dtype=torch.bool)
        index, value, mask = torch.broadcast_tensors(
            _to_tensor(index).long(), value, all_true if mask is None else all_true & mask
        )
        self.memory[name].index_put_((index[mask],), value[mask], accumulate=add)

    def _expand_rows(self, value: Tensor) -> Tensor:
        """Return `value` with one dimension per axis, expanded along the reduction axes."""
        value = value.view([1] * (len(self.outer_sizes) + len(self.row_sizes) - value.dim()) + list(value.shape))
        return value.expand([*value.shape[: len(self.outer_sizes)], *self.row_sizes])

    def _flatten_rows(self, value: Tensor) -> Tensor:
        value = self._expand_rows(value)
        return value.reshape([*value.shape[: len(self.outer_sizes)], math.prod(self.row_sizes)])

    def _keep_dims(self, value: Tensor) -> Tensor:
        return value.reshape([*value.shape, *[1] * len(self.row_sizes)])

    def reduce(self, kind: str, value: Tensor) -> Tensor:
        return self._keep_dims(REDUCTIONS[kind](self._flatten_rows(value)))

    def find_group(self, name: str, group_count: int, row: Tensor) -> Tensor:
        return torch.bucketize(row, self.memory[name][:group_count], right=True)

    def sort(self, value: Tensor, rank: Tensor, descending: bool, returns_indices: bool) -> Tensor:
        """Return the element of each row that has `rank`, which varies along the last outer axis, or its index."""
        values, indices = self._flatten_rows(value).sort(dim=-1, descending=descending, stable=True)
        return self._keep_dims((indices if returns_indices else values)[..., 0, rank.flatten().long()])

    def dot(self, dtype: torch.dtype, lhs: Tensor, rhs: Tensor, alpha: Any = 1, beta: Any = 0, bias: Any = 0) -> Tensor:
        outer = string.ascii_lowercase[: len(self.outer_sizes)]
        dtype = dtype if dtype.is_floating_point else torch.int32
        operands = (self._flatten_rows(self.cast(x, dtype)) for x in (lhs, rhs))
        product = torch.einsum(f"{outer}K,{outer}K->{outer}", *operands)
        return self.cast(self._keep_dims(product) * alpha + beta * bias, dtype)

    def scan(self, combine: Callable[..., list[Tensor]], values: list[Tensor]) -> list[Tensor]:
        rows = [self._flatten_rows(value.expand(self.outer_sizes + self.row_sizes)) for value in values]
        distance = 1
        while distance < rows[0].shape[-1]:
            combined = combine(*(row[..., :-distance] for row in rows), *(row[..., distance:] for row in rows))
            rows = [torch.cat((row[..., :distance], tail.to(row.dtype)), -1) for row, tail in zip(rows, combined)]
            distance *= 2
        return [row.view(self.outer_sizes + self.row_sizes) for row in rows]
