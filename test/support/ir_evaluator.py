"""A scalar reference evaluator of the tile IR for static sizes, and builders of small kernels.

It shares no code with the emitters or with `reductions.MONOIDS`. Integers wrap, floats are Python floats, and an
access outside its buffer raises `IndexError`.
"""

import functools
import itertools
import math
import operator

import pytest
import sympy
import torch
from torch.utils._sympy.functions import FloorDiv, ModularIndexing

from torch_npu._inductor.codegen.ir.nodes import (
    Address,
    Buffer,
    Const,
    Dot,
    Function,
    Index,
    Kernel,
    Load,
    Op,
    Param,
    Reduce,
    Scan,
    Store,
    get_axes,
)
from torch_npu._inductor.codegen.ir.verifier import verify


def build_load(name, index, dtype=torch.float32, mask=None):
    return Load(dtype, Buffer(name, dtype), Address(sympy.expand(index)), mask)


def build_store(name, index, value, mask=None, atomic=False):
    """Return a store that iterates over the axes of `index`, `value` and `mask`."""
    index = sympy.expand(index)
    axes = get_axes(index).union(value.axes, mask.axes if mask else ())
    return Store(Buffer(name, value.dtype), Address(index), value, axes, mask, atomic)


def build_kernel(name, index, value, mask=None, atomic=False):
    return Kernel((build_store(name, index, value, mask, atomic),))


def build_reduce(kind, value, *axes):
    return Reduce(value.dtype, kind, (value,), frozenset(axes))


def build_cumsum(value, *axes):
    a, b = Param(value.dtype, "a0"), Param(value.dtype, "b0")
    return Scan(value.dtype, Function((a, b), (Op(value.dtype, "add", (a, b)),)), (value,), axes)


def build_index(*axes):
    """Return the index of a contiguous tensor whose dimensions are `axes`."""
    return sympy.expand(functools.reduce(lambda index, axis: index * axis.size + axis, axes, sympy.S.Zero))


def create_memory(rng, **lengths):
    return {name: [rng.uniform(-2, 2) for _ in range(length)] for name, length in lengths.items()}


def _divide_toward_zero(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_OPERATIONS = {
    **{name: getattr(operator, name) for name in "add sub mul neg abs xor eq ne lt le gt ge".split()},
    "and": operator.and_,
    "or": operator.or_,
    "not": lambda x: not x if isinstance(x, bool) else ~x,
    "shr": operator.rshift,
    "div": operator.truediv,
    "truncdiv": _divide_toward_zero,
    "rem": lambda a, b: a - _divide_toward_zero(a, b) * b,
    "maximum": max,
    "minimum": min,
    "exp": math.exp,
    "where": lambda condition, a, b: a if condition else b,
    "cast": lambda x: x,
}
_INDEX_FUNCTIONS = {
    sympy.Add: lambda *terms: sum(terms),
    sympy.Mul: lambda *factors: math.prod(factors),
    FloorDiv: operator.floordiv,
    ModularIndexing: lambda base, divisor, modulus: base // divisor % modulus,
}


def _reduce_welford(states):
    count = sum(n for _, _, n in states)
    mean = sum(mean * n for mean, _, n in states) / count
    return mean, sum(m2 + n * (other_mean - mean) ** 2 for other_mean, m2, n in states), count


def _reduce_softmax(states):
    row_max = max(x for x, _ in states)
    return row_max, sum(weight * math.exp(x - row_max) for x, weight in states)


_REDUCTIONS = {
    "sum": lambda states: (sum(x for (x,) in states),),
    "max": max,
    "min": min,
    "argmax": lambda states: max(states, key=lambda state: (state[0], -state[1])),
    "welford": _reduce_welford,
    "softmax": _reduce_softmax,
}


def _convert(number, dtype):
    if dtype.is_floating_point:
        return float(number)
    if dtype == torch.bool:
        return bool(number)
    modulus = 1 << 8 * dtype.itemsize
    offset = modulus // 2 if dtype.is_signed else 0
    return (int(number) + offset) % modulus - offset


def evaluate_index(expr, point):
    if expr.is_Atom:
        return int(expr) if expr.is_Integer else point[expr]
    return _INDEX_FUNCTIONS[type(expr)](*(evaluate_index(arg, point) for arg in expr.args))


def _get_indices(axis, point):
    """Return the indices of `axis`, or those of the split that `point` selects."""
    if axis.split_index is None:
        return range(axis.size)
    start = point[axis.split_index] * int(axis.split_size)
    return range(start, min(start + int(axis.split_size), int(axis.size)))


def iterate_points(axes, point=None):
    """Yield `point` extended by each combination of indices of `axes`. The last axis varies fastest."""
    point, axes = point or {}, sorted(axes, key=lambda axis: axis.split_index is not None)
    if not axes:
        yield point
        return
    for index in _get_indices(axes[0], point):
        yield from iterate_points(axes[1:], {**point, axes[0]: index})


class Evaluator:
    """Evaluates values at points. `memory` maps buffer names to lists, and a point maps axes to indices."""

    def __init__(self, memory, params=None):
        self.memory, self.params, self._cache = memory, params, {}

    def evaluate(self, value, point):
        key = (value, *(point[axis] for axis in value.axes))
        if key not in self._cache:
            self._cache[key] = _convert(self._compute(value, point), value.dtype)
        return self._cache[key]

    def compute_offset(self, access, point):
        offset = evaluate_index(access.address.index, point)
        offset += sum(self.evaluate(index, point) * int(stride) for index, stride in access.address.gathers)
        length = len(self.memory[access.buffer.name])
        if not 0 <= offset < length:
            raise IndexError(f"offset {offset} is outside {access.buffer.name} of length {length}")
        return offset

    def _evaluate_all(self, values, point):
        return tuple(self.evaluate(value, point) for value in values)

    def _compute(self, value, point):
        match value:
            case Const():
                return value.value
            case Param():
                return self.params[value]
            case Index():
                return evaluate_index(value.expr, point)
            case Load() if value.mask and not self.evaluate(value.mask, point):
                return math.nan if value.dtype.is_floating_point else 0  # NaN exposes a use of a disabled lane
            case Load():
                return self.memory[value.buffer.name][self.compute_offset(value, point)]
            case Op():
                return _OPERATIONS[value.name](*self._evaluate_all(value.args, point))
            case Reduce():
                states = [self._evaluate_all(value.args, inner) for inner in iterate_points(value.over, point)]
                return _REDUCTIONS[value.kind](states)[value.item]
            case Dot():
                points = iterate_points(value.over, point)
                return sum(math.prod(self._evaluate_all(value.inputs, inner)) for inner in points)
            case Scan():
                return self._compute_scan(value, point)[value.item]
        raise NotImplementedError(f"cannot evaluate {type(value).__name__}")

    def _compute_scan(self, scan, point):
        def combine(a, b):
            params = dict(zip(scan.combine.params, a + b, strict=True))
            return Evaluator({}, params)._evaluate_all(scan.combine.results, {})

        points = iterate_points(scan.along, point)
        if not scan.is_total:
            last = [point[axis] for axis in scan.along]
            points = itertools.takewhile(lambda inner: [inner[axis] for axis in scan.along] <= last, points)
        states = [self._evaluate_all(scan.args, inner) for inner in points]
        if scan.prefix and point[scan.along[0].split_index] > 0:
            states.insert(0, self._evaluate_all(scan.prefix, point))
        return functools.reduce(combine, states)


def run_kernels(kernels, memory):
    """Verify `kernels`, run them in order, and return the final memory. `memory` is not modified."""
    for kernel in kernels:
        verify(kernel)
        evaluator, memory = Evaluator(memory), {name: list(elements) for name, elements in memory.items()}
        for store in kernel.stores:
            elements, written = memory[store.buffer.name], set()
            for point in iterate_points(store.axes):
                if store.mask is None or evaluator.evaluate(store.mask, point):
                    offset, number = evaluator.compute_offset(store, point), evaluator.evaluate(store.value, point)
                    assert store.atomic or offset not in written, f"{store.buffer.name}[{offset}] is written twice"
                    elements[offset] = elements[offset] + number if store.atomic else number
                    written.add(offset)
    return memory


def assert_same_results(actual_kernels, expected_kernels, memory, scratch=None):
    """Compare the buffers in `memory`. Only `actual_kernels` can access the buffers in `scratch`."""
    actual = run_kernels(actual_kernels, memory | (scratch or {}))
    for name, expected in run_kernels(expected_kernels, memory).items():
        assert actual[name] == pytest.approx(expected, rel=1e-9, abs=1e-9), name
