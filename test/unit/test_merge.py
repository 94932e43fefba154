"""`merge_kernels` returns a kernel that is equivalent to its two arguments in sequence, or rejects them."""

import dataclasses
import random

import pytest
import torch
from ir_evaluator import (
    assert_same_results,
    build_cumsum,
    build_index,
    build_kernel,
    build_load,
    build_reduce,
    build_store,
    create_memory,
)

from torch_npu._inductor.codegen.ir import ops
from torch_npu._inductor.codegen.ir.nodes import Axis, Buffer, Dot, Kernel
from torch_npu._inductor.codegen.passes.merge import FusionError, merge_kernels
from torch_npu._inductor.reasons import ReasonCode

SHAPES = [(24,), (4, 6), (6, 4), (2, 12), (2, 3, 4), (2, 2, 6), (4, 2, 3)]
MEMORY = create_memory(random.Random(0), x=24, t=24, y=24)


def build_random_index(rng, axes):
    """Return the index of a contiguous tensor that may be permuted, and reversed along some axes."""
    order = rng.sample(axes, len(axes)) if rng.random() < 0.4 else axes
    return build_index(*order).xreplace({axis: axis.size - 1 - axis for axis in axes if rng.random() < 0.25})


def build_random_kernel(rng, shape, source, destination):
    axes = [Axis(size) for size in shape]
    value = ops.add(ops.mul(build_load(source, build_random_index(rng, axes)), 3.0), 1.0)
    axis = rng.choice(axes)
    match rng.choice(["pointwise", "pointwise", "normalize", "scan", "reduce"]):
        case "normalize":
            value = ops.sub(value, build_reduce("max", value, axis))
        case "scan":
            value = build_cumsum(value, axis)
        case "reduce":
            value = build_reduce("sum", value, axis)
            axes.remove(axis)
    return build_kernel(destination, build_random_index(rng, axes), value)


def build_copy(source, destination, length=24, offset=0, **options):
    axis = Axis(length)
    return build_kernel(destination, axis, ops.neg(build_load(source, axis + offset)), **options)


def build_matmul(source, destination):
    m, n, k = Axis(4), Axis(4), Axis(6)
    dot = Dot(torch.float32, build_load(source, build_index(m, k)), build_load("x", build_index(k, n)), (k,))
    return build_kernel(destination, build_index(m, n), dot)


def build_row_sum(source, destination, row_count):
    rows, columns = Axis(row_count), Axis(24 // row_count)
    return build_kernel(destination, rows, build_reduce("sum", build_load(source, build_index(rows, columns)), columns))


def build_flip(source, destination):
    axis = Axis(24)
    return build_kernel(destination, axis, build_load(source, 23 - axis))


@pytest.mark.parametrize("source", ["t", "x"], ids=["vertical", "horizontal"])
@pytest.mark.parametrize("seed", range(4))
def test_random_pairs_are_equivalent_or_rejected(seed, source):
    rng, merged_count = random.Random(seed), 0
    for _ in range(25):
        shape = rng.choice(SHAPES)
        first = build_random_kernel(rng, shape, "x", "t")
        second = build_random_kernel(rng, rng.choice([shape, rng.choice(SHAPES)]), source, "y")
        try:
            merged = merge_kernels(first, second)
        except FusionError:
            continue
        assert_same_results([merged], [first, second], MEMORY)
        merged_count += 1
    assert merged_count >= 8


@pytest.mark.parametrize(
    "first, second",
    [
        pytest.param(build_copy("x", "t"), build_flip("t", "y"), id="flip"),
        pytest.param(build_copy("x", "t"), build_row_sum("t", "y", 4), id="reshape"),
        pytest.param(build_row_sum("x", "t", 4), build_copy("t", "y", length=4), id="reduction_epilogue"),
        pytest.param(build_matmul("x", "t"), build_copy("t", "y", length=16), id="matmul_epilogue"),
        pytest.param(build_copy("x", "t"), build_copy("t", "t"), id="inplace_update"),
    ],
)
def test_stored_value_is_forwarded(first, second):
    merged = merge_kernels(first, second)
    assert {load.buffer.name for load in merged.loads} == {"x"}
    assert_same_results([merged], [first, second], MEMORY)


def test_siblings_share_their_load():
    assert len(merge_kernels(build_flip("x", "t"), build_row_sum("x", "y", 4)).loads) == 1


def test_matmul_operand_is_not_stored():
    first, second = build_copy("x", "t"), build_matmul("t", "y")
    merged = merge_kernels(first, second, as_operand=True)
    assert [store.buffer.name for store in merged.stores] == ["y"]
    assert_same_results([first, merged], [first, second], MEMORY)


@pytest.mark.parametrize("rounded_buffers", [(), ("t",)])
def test_half_value_is_rounded_only_on_request(rounded_buffers):
    a, b = Axis(24), Axis(24)
    store = build_store("t", a, ops.neg(build_load("x", a)))
    first = Kernel((dataclasses.replace(store, buffer=Buffer("t", torch.float16)),))
    second = build_kernel("y", b, ops.exp(build_load("t", b, torch.float16)))
    merged = merge_kernels(first, second, rounded_buffers=rounded_buffers)
    assert any(value.dtype == torch.float16 for value in merged.values) == bool(rounded_buffers)


@pytest.mark.parametrize(
    "first, second, code",
    [
        (build_copy("x", "t"), build_copy("t", "y", length=23, offset=1), ReasonCode.INCOMPATIBLE_ACCESS),
        (build_row_sum("x", "t", 4), build_row_sum("x", "y", 3), ReasonCode.INCOMPATIBLE_AXES),
        (build_copy("x", "t", atomic=True), build_copy("t", "y"), ReasonCode.SCATTER_DEPENDENCY),
        (build_copy("x", "t"), build_matmul("t", "y"), ReasonCode.MATMUL_OPERAND),
        (build_flip("x", "t"), build_copy("t", "x"), ReasonCode.INPLACE_HAZARD),
    ],
)
def test_illegal_fusion_is_rejected(first, second, code):
    with pytest.raises(FusionError) as error:
        merge_kernels(first, second)
    assert error.value.reason.code == code
