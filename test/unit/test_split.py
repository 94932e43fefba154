"""The kernels that `split_kernel` returns compute the same result as the original kernel."""

import math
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
from torch_npu._inductor.codegen.ir.analysis import analyze
from torch_npu._inductor.codegen.ir.nodes import Axis, Dot, Function, Kernel, Param, Reduce, Scan
from torch_npu._inductor.codegen.launch import LaunchSequence
from torch_npu._inductor.codegen.planning.plan import Plan, create_split
from torch_npu._inductor.codegen.planning.split import split_kernel

ZERO, ONE = ops.const(0, torch.float32), ops.const(1, torch.float32)


def build_argmax(x, axis):
    with_ties = ops.cast(ops.gt(x, 1.0), torch.float32)
    return Reduce(torch.int32, "argmax", (with_ties, ops.index(axis, torch.int32)), frozenset([axis]), item=1)


def build_linear_recurrence(x, axis):
    """Return `h[i] = x[i] * h[i - 1] + 1`, whose combine function is not commutative."""
    a0, a1, b0, b1 = params = tuple(Param(torch.float32, name) for name in ("a0", "a1", "b0", "b1"))
    combine = Function(params, (ops.mul(a0, b0), ops.add(ops.mul(a1, b0), b1)))
    return Scan(torch.float32, combine, (x, ONE), (axis,), item=1)


def build_softmax(x, axis):
    numerator = ops.exp(ops.sub(x, build_reduce("max", x, axis)))
    return ops.div(numerator, build_reduce("sum", numerator, axis))


BUILDERS = {
    "sum": lambda x, axis: build_reduce("sum", x, axis),
    "max": lambda x, axis: build_reduce("max", x, axis),
    "argmax": build_argmax,
    "welford": lambda x, axis: Reduce(torch.float32, "welford", (x, ZERO, ONE), frozenset([axis]), item=1),
    "online_softmax": lambda x, axis: Reduce(torch.float32, "softmax", (x, ONE), frozenset([axis]), item=1),
    "two_pass_softmax": build_softmax,
    "cumsum": build_cumsum,
    "linear_recurrence": build_linear_recurrence,
    "dot": lambda x, axis: Dot(torch.float32, x, build_load("w", axis), (axis,)),
}


def assert_split_preserves_results(kernel, splits, memory):
    """Return the kernels after the split."""
    axis_order, sequence = analyze(kernel).axis_order, LaunchSequence("test")
    grid_axes = tuple(axis for axis in axis_order if axis not in splits)
    plan = Plan(axis_order, dict.fromkeys(axis_order, 2), grid_axes, tuple(splits), "test")
    stages = split_kernel(kernel, plan, splits, sequence)
    scratch = {buffer.name: [math.nan] * int(length) for buffer, length in sequence.scratch_lengths.items()}
    assert_same_results(stages, [kernel], memory, scratch)
    return stages


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", BUILDERS)
def test_split_preserves_results(name, seed):
    rng = random.Random(seed)
    rows, columns = Axis(rng.randint(2, 3)), Axis(rng.randint(9, 17))
    value = BUILDERS[name](build_load("x", build_index(*rng.sample([rows, columns], 2))), columns)
    kernel = build_kernel("y", build_index(rows, columns) if columns in value.axes else rows, value)
    splits = {columns: create_split(columns, tile=rng.randint(1, 3), count=rng.randint(2, 5))}
    stages = assert_split_preserves_results(kernel, splits, create_memory(rng, x=51, y=51, w=17))
    assert len(stages) == (3 if name == "two_pass_softmax" else 2)


def test_split_of_two_axes():
    a, b = Axis(5), Axis(7)
    kernel = build_kernel("y", 0, build_reduce("sum", build_load("x", 8 * a + b), a, b))
    splits = {a: create_split(a, tile=1, count=2), b: create_split(b, tile=1, count=3)}
    assert_split_preserves_results(kernel, splits, create_memory(random.Random(0), x=40, y=1))


def test_row_result_is_stored_by_one_split():
    rows, columns = Axis(2), Axis(10)
    x = build_load("x", index := build_index(rows, columns))
    row_sum = build_reduce("sum", x, columns)
    stores = (
        build_store("negated", index, ops.neg(x)),
        build_store("centered", index, ops.sub(x, row_sum)),
        build_store("sums", rows, row_sum, atomic=True),
    )
    memory = create_memory(random.Random(0), x=20, negated=20, centered=20, sums=2)
    assert_split_preserves_results(Kernel(stores), {columns: create_split(columns, tile=2, count=3)}, memory)
