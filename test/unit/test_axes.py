"""`canonicalize_axes` splits and merges axes, and preserves the addresses that a kernel accesses."""

import math
import random

import pytest
from ir_evaluator import (
    assert_same_results,
    build_cumsum,
    build_index,
    build_kernel,
    build_load,
    build_reduce,
    create_memory,
)
from torch.utils._sympy.functions import FloorDiv, ModularIndexing

from torch_npu._inductor.codegen.ir.axes import canonicalize_axes
from torch_npu._inductor.codegen.ir.nodes import Axis


def get_sizes(kernel):
    return sorted(axis.size for axis in kernel.axes)


def build_permuted_view_index(rng, index, length):
    """Return the address of element `index` of a flattened permutation of a tensor of `length` elements."""
    digits, divisor = [], 1
    while divisor < length:
        size = rng.choice([n for n in range(2, length + 1) if length // divisor % n == 0])
        digits.append((ModularIndexing(index, divisor, size), size))
        divisor *= size
    address = 0
    for digit, size in rng.sample(digits, len(digits)):
        address = address * size + digit
    return address


def test_contiguous_axes_are_merged():
    a, b, c = Axis(5), Axis(6), Axis(4)
    kernel = build_kernel("y", a, build_reduce("sum", build_load("x", build_index(a, b, c)), b, c))
    assert get_sizes(canonicalize_axes(kernel)) == [5, 24]


def test_transposed_axes_are_not_merged():
    a, b = Axis(5), Axis(6)
    kernel = build_kernel("y", build_index(a, b), build_load("x", build_index(b, a)))
    assert get_sizes(canonicalize_axes(kernel)) == [5, 6]


def test_split_makes_a_division_affine():
    axis = Axis(12)
    kernel = canonicalize_axes(build_kernel("y", axis, build_load("x", FloorDiv(axis, 4))))
    assert get_sizes(kernel) == [3, 4] and kernel.loads[0].address.is_strided


def test_indivisible_axis_is_not_split():
    axis = Axis(10)
    assert get_sizes(canonicalize_axes(build_kernel("y", axis, build_load("x", FloorDiv(axis, 4))))) == [10]


@pytest.mark.parametrize("along", ["ab", "ba", "a", "b"])
def test_scan_order_is_preserved(along):
    axes = {"a": Axis(3), "b": Axis(4)}
    index = build_index(*axes.values())
    kernel = build_kernel("y", index, build_cumsum(build_load("x", index), *map(axes.get, along)))
    canonical = canonicalize_axes(kernel)
    assert get_sizes(canonical) == ([12] if along == "ab" else [3, 4])
    assert_same_results([canonical], [kernel], create_memory(random.Random(0), x=12, y=12))


@pytest.mark.parametrize("seed", range(40))
def test_random_view_reads_the_same_elements(seed):
    """The elements of `x` are distinct, so equal results imply equal addresses."""
    rng = random.Random(seed)
    axes = [Axis(rng.choice([2, 3, 4, 6])) for _ in range(rng.randint(1, 3))]
    length = int(math.prod(axis.size for axis in axes))
    flipped = rng.choice(axes)
    index = build_index(*axes).xreplace({flipped: flipped.size - 1 - flipped} if rng.random() < 0.3 else {})
    value = build_load("x", build_permuted_view_index(rng, index, length) if rng.random() < 0.7 else index)
    if rng.random() < 0.4:
        value = build_reduce("sum", value, axes.pop(rng.randrange(len(axes))))
    elif rng.random() < 0.3:
        value = build_cumsum(value, rng.choice(axes))
    kernel = build_kernel("y", build_index(*(rng.sample(axes, len(axes)) if rng.random() < 0.3 else axes)), value)
    assert_same_results([canonicalize_axes(kernel)], [kernel], create_memory(rng, x=length, y=length))
