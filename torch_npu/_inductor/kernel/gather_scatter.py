"""Classifies gathers and scatters by access pattern, and lowers one-hot scatters to pointwise operations."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from unittest import mock

import sympy
import torch
from torch._inductor import ir
from torch._inductor.virtualized import OpsWrapper, V, ops

from ..codegen.ir import sizes
from ..codegen.ir.nodes import Axis, Index, Value
from ..codegen.ir.ops import cast
from ..codegen.tracing import Tracer
from ..target.chips import Chip

aten = torch.ops.aten
GATHERS = {"gather", "index", "_unsafe_index", "_unsafe_masked_index"}
SCATTERS = {"scatter", "scatter_add", "scatter_reduce", "index_put", "_unsafe_index_put", "_index_put_impl"}
SCATTERS |= {"_unsafe_masked_index_put_accumulate"}
# Inductor finds the window of each element by computing its index.
_WINDOW_INDEXING_OPS = {"avg_pool2d_backward", "avg_pool3d_backward", "max_pool2d_with_indices_backward"}
_WINDOW_INDEXING_OPS |= {"adaptive_max_pool2d", "fractional_max_pool2d", "fractional_max_pool3d"}


def trace_element(x: ir.TensorBox, chip: Chip, shape: Sequence[Any] | None = None) -> tuple[Value, list[Axis]]:
    """Return an element of `x` as an IR value, and the axes of its dimensions. `shape` replaces their sizes."""
    axes = [Axis(size) for size in shape or x.get_size()]
    with V.set_ops_handler(Tracer(chip)), mock.patch.object(ir.FlexibleLayout, "allow_indexing", True):
        element = x.make_loader()([sympy.S.Zero if axis.size == 1 else axis for axis in axes])
    return OpsWrapper._unwrap(element), axes


def _trace_index(index: ir.TensorBox, chip: Chip) -> tuple[Value, list[Axis]]:
    element, axes = trace_element(index, chip)
    return cast(element, torch.int64), axes


def accesses_single_elements(name: str, args: Sequence[Any], chip: Chip) -> bool:
    """Return whether the operator `name` indexes each element separately, not rows, strides or one element per row."""
    if name not in GATHERS | SCATTERS:
        return name in _WINDOW_INDEXING_OPS
    if name == "gather" or name.startswith("scatter"):
        dim, index = args[1:3]
        if not index.get_size() or index.get_size()[dim] == 1:
            return False
        element, axes = _trace_index(index, chip)
        selects_rows = axes[dim] is not axes[-1] and axes[-1] not in element.axes
        return not (selects_rows or isinstance(element, Index))
    indices = args[2 if "masked" in name else 1]
    if len(indices) < len(args[0].get_size()) or indices[-1] is None or sizes.get_hint(indices[-1].get_numel()) <= 1:
        return False
    return not isinstance(_trace_index(indices[-1], chip)[0], Index)


def uses_atomics(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if "index_put" in name:
        return "accumulate" in name or bool(kwargs.get("accumulate", len(args) > 3 and args[3]))
    return name != "scatter" or "reduce" in kwargs


def _lower_one_hot_scatter(
    accumulates: bool, x: ir.TensorBox, dim: int, index: ir.TensorBox, source: Any
) -> ir.TensorBox | None:
    """Lower a scatter of one element per row, such as a gather's gradient, to a fusible `where`, or return None."""
    shape = list(x.get_size())
    one_hot_shape = [1 if i == dim % len(shape) else size for i, size in enumerate(shape)]
    if not shape or not all(map(sizes.guard_equals, index.get_size(), one_hot_shape)) or not index.get_size():
        return None
    dim %= len(shape)
    load_input, load_index = x.make_loader(), index.make_loader()
    load_source = (
        source.make_loader() if isinstance(source, ir.TensorBox) else lambda _: ops.constant(source, x.get_dtype())
    )

    def compute_element(position: Sequence[sympy.Expr]) -> Any:
        row = [*position[:dim], sympy.S.Zero, *position[dim + 1 :]]
        target_index = ops.index_expr(ops.indirect_indexing(load_index(row), shape[dim], wrap_neg=False), torch.int64)
        is_target = ops.eq(ops.index_expr(position[dim], torch.int64), target_index)
        updated = ops.add(load_input(position), load_source(row)) if accumulates else load_source(row)
        return ops.where(is_target, updated, load_input(position))

    return ir.Pointwise.create(device=x.get_device(), dtype=x.get_dtype(), inner_fn=compute_element, ranges=shape)


LOWERINGS: dict[Any, Callable[..., Any]] = {
    aten.scatter_add.default: partial(_lower_one_hot_scatter, True),
    aten.scatter.src: partial(_lower_one_hot_scatter, False),
    aten.scatter.value: partial(_lower_one_hot_scatter, False),
}
