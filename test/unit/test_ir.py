"""The tile IR's printer and verifier, and the analysis of a kernel's axes."""

import dataclasses

import pytest
import torch
from ir_evaluator import build_kernel, build_load, build_reduce, build_store

from torch_npu._inductor.codegen.ir import ops
from torch_npu._inductor.codegen.ir.analysis import analyze
from torch_npu._inductor.codegen.ir.nodes import Axis, Kernel, Op
from torch_npu._inductor.codegen.ir.printer import KernelListing
from torch_npu._inductor.codegen.ir.verifier import InvalidKernel, verify

ROWS, COLUMNS, PLANES = Axis(4), Axis(6), Axis(5)


def test_listing_has_one_line_per_value_and_store():
    kernel = build_kernel("y", ROWS, build_reduce("sum", ops.exp(build_load("x", 6 * ROWS + COLUMNS)), COLUMNS))
    verify(kernel)
    assert str(KernelListing(kernel)).splitlines() == [
        "%0: float32 = load x[6*a0 + a1]",
        "%1: float32 = exp(%0)",
        "%2: float32 = sum(%1) over a1 < 6",
        "store %2 to y[a0] for a0 < 4",
    ]


@pytest.mark.parametrize(
    "value, message",
    [
        (build_load("x", 6 * ROWS + COLUMNS), "depends on an axis"),
        (Op(torch.float32, "add", (build_load("x", ROWS), build_load("x", ROWS, torch.int32))), "do not match"),
        (Op(torch.bfloat16, "exp", (build_load("x", ROWS, torch.bfloat16),)), "half type"),
        (Op(torch.float32, "expo", (build_load("x", ROWS),)), "unknown operation"),
        (build_reduce("median", build_load("x", ROWS), COLUMNS), "unknown reduction"),
    ],
)
def test_verifier_reports_the_violated_invariant(value, message):
    store = dataclasses.replace(build_store("y", ROWS, value), axes=frozenset([ROWS]))
    with pytest.raises(InvalidKernel, match=message):
        verify(Kernel((store,)))


def test_analysis_of_a_permuted_reduction():
    x = build_load("x", 24 * PLANES + 4 * COLUMNS + ROWS)
    analysis = analyze(build_kernel("y", COLUMNS, build_reduce("sum", x, ROWS, PLANES)))
    assert analysis.reduction_axes == {ROWS, PLANES} and analysis.parallel_axes == (COLUMNS,)
    assert analysis.axis_order == (PLANES, COLUMNS, ROWS)
