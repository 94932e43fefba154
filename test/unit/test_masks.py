"""`clamp_addresses` leaves only masks that the Ascend compiler honors, and keeps every enabled lane in bounds."""

import dataclasses
import random

import pytest
import sympy
import torch
from ir_evaluator import assert_same_results, build_index, build_kernel, build_load, create_memory

from torch_npu._inductor.codegen.ir import ops
from torch_npu._inductor.codegen.ir.nodes import Address, Axis, Const, Index
from torch_npu._inductor.codegen.passes import masks
from torch_npu._inductor.target.chips import H100, get_ascend_chip

CHIP = get_ascend_chip("Ascend910B3")


@pytest.fixture
def clamp(monkeypatch):
    """A function that clamps the addresses of a kernel, and checks the result against the original."""

    def clamp_and_check(kernel, memory, allow_scalar_axes=False):
        monkeypatch.setattr(masks, "get_buffer_length", lambda buffer: sympy.Integer(len(memory[buffer.name])))
        clamped = masks.clamp_addresses(kernel, CHIP, allow_scalar_axes)
        scalar_axes = masks.get_scalar_axes(clamped) if allow_scalar_axes else frozenset()
        for access in clamped.accesses:
            assert all(is_honored(x, scalar_axes) for x in ops.get_conjuncts(access.mask or ops.TRUE))
        assert_same_results([clamped], [kernel], memory)  # it raises IndexError for an enabled lane out of bounds
        return clamped

    return clamp_and_check


def is_honored(condition, scalar_axes):
    """Return whether `condition` is a scalar, or compares one axis with a scalar."""
    if condition.axes <= scalar_axes:
        return True
    if not ops.is_op(condition, "lt", "ge"):
        return False
    index, limit = condition.args
    return isinstance(index, Index) and isinstance(index.expr, Axis) and limit.axes <= scalar_axes


def build_bounds_mask(index, start, stop):
    return ops.and_(ops.ge(ops.index(index), start), ops.lt(ops.index(index), stop))


def build_masked_copy(load, *axes):
    return build_kernel("y", build_index(*axes), ops.where(load.mask, load, 0.5))


def build_sliding_window():
    outputs, window = Axis(8), Axis(3)
    index = outputs + window - 1
    return build_masked_copy(build_load("x", index, mask=build_bounds_mask(index, 0, 8)), window, outputs), window


def build_random_dimension(rng):
    """Return the axes, the index, the size and the mask of one dimension of a padded tensor."""
    size, padding = rng.randint(2, 4), rng.randint(1, 2)
    axis, window = Axis(size + 2 * padding), Axis(2)
    match rng.choice(["unpadded", "range", "reversed_range", "window"]):
        case "unpadded":
            return [axis], axis, axis.size, ops.TRUE
        case "range":
            return [axis], axis - padding, size, build_bounds_mask(axis, padding, padding + size)
        case "reversed_range":
            return [axis], size - 1 + padding - axis, size, build_bounds_mask(axis, padding, padding + size)
    index = rng.randint(1, 2) * axis + window - padding
    return [axis, window], index, size, build_bounds_mask(index, 0, size)


@pytest.mark.parametrize("allow_scalar_axes", [False, True])
@pytest.mark.parametrize("seed", range(20))
def test_random_padded_load(clamp, seed, allow_scalar_axes):
    rng = random.Random(seed)
    (row_axes, row, height, row_mask), (column_axes, column, width, column_mask) = (
        build_random_dimension(rng) for _ in range(2)
    )
    axes, mask = row_axes + column_axes, ops.and_(row_mask, column_mask)
    if isinstance(mask, Const) or rng.random() < 0.4:
        mask = ops.and_(mask, ops.gt(build_load("flags", rng.choice(axes)), -1.0))
    kernel = build_masked_copy(build_load("x", row * width + column, mask=mask), *axes)
    clamp(kernel, create_memory(rng, x=int(height * width), y=256, flags=8), allow_scalar_axes)


def test_range_mask_is_unchanged(clamp):
    axis = Axis(8)
    kernel = build_masked_copy(build_load("x", axis - 2, mask=build_bounds_mask(axis, 2, 6)), axis)
    assert clamp(kernel, create_memory(random.Random(0), x=4, y=8)) == kernel


@pytest.mark.parametrize("offset, length, is_clamped", [(0, 8, False), (0, 7, True), (-1, 8, True)])
def test_address_is_clamped_only_if_it_can_be_out_of_bounds(clamp, offset, length, is_clamped):
    axis = Axis(8)
    mask = ops.and_(ops.ne(ops.index(axis), 0), ops.ne(ops.index(axis), 7))
    kernel = build_masked_copy(build_load("x", axis + offset, mask=mask), axis)
    (load,) = clamp(kernel, create_memory(random.Random(0), x=length, y=8)).loads
    assert bool(load.address.gathers) == is_clamped


def test_sliding_window_stays_strided_with_scalar_axes(clamp):
    kernel, window = build_sliding_window()
    clamped = clamp(kernel, create_memory(random.Random(0), x=8, y=24), allow_scalar_axes=True)
    assert clamped.loads[0].address.is_strided and masks.get_scalar_axes(clamped) == {window}


def test_gather_ignores_the_indices_of_disabled_lanes(clamp):
    rows, columns = Axis(4), Axis(3)
    index = build_load("indices", rows, torch.int64)
    load = build_load("x", columns, mask=ops.and_(ops.ge(index, 0), ops.lt(index, 2)))
    load = dataclasses.replace(load, address=Address(columns, ((index, sympy.Integer(3)),)))
    memory = create_memory(random.Random(0), x=6, y=12) | {"indices": [1, -100, 0, 7]}
    clamp(build_masked_copy(load, rows, columns), memory)


def test_atomic_adds_zero_in_disabled_lanes(clamp):
    outputs, window = Axis(8), Axis(3)
    index, value = outputs + window - 1, build_load("x", build_index(window, outputs))
    kernel = build_kernel("y", index, value, mask=build_bounds_mask(index, 0, 8), atomic=True)
    clamp(kernel, create_memory(random.Random(0), x=24, y=8))


def test_gpu_kernel_is_unchanged():
    kernel, _ = build_sliding_window()
    assert masks.clamp_addresses(kernel, H100, allow_scalar_axes=True) is kernel
