"""Tracks the rows of a matmul's result through the operators that compute each row independently."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._inductor import inductor_prims
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .nodes import get_example, get_uniform_value

aten, prims = torch.ops.aten, torch.ops.prims

RESHAPES = {
    *(aten.view.default, aten.reshape.default, aten._unsafe_view.default, aten.alias.default, aten.clone.default),
    *(aten.unsqueeze.default, aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims),
}
REDUCTIONS = {
    *(aten.sum.dim_IntList, aten.mean.dim, aten.amax.default, aten.amin.default),
    *(aten.argmax.default, aten.argmin.default),
}
# Their argument `dim` is the only dimension along which they mix elements.
SINGLE_DIMENSION_OPERATORS = {
    *(aten.gather.default, aten.scatter.value, aten.scatter.src, aten.scatter_add.default),
    *(aten.slice.Tensor, aten.slice_scatter.default, aten.cumsum.default),
}


@dataclass(frozen=True)
class RowSlice:
    """Views the rows as `shape`, which has three dimensions, and slices the second with `bounds`."""

    shape: tuple[Any, ...] = field(compare=False)
    bounds: tuple[Any, ...] = field(compare=False)  # start, end and step
    key: str  # comparing symbolic sizes would add guards


@dataclass(frozen=True)
class RowLayout:
    """The dimensions other than `column_dim` enumerate, in order, the rows that remain after `slices`."""

    column_dim: int | None  # None if each row has one element
    slices: tuple[RowSlice, ...] = ()


type Layouts = Mapping[Node, RowLayout]


def is_equal(a: Any, b: Any) -> bool:
    return statically_known_true(a == b)


def get_shape(node: Node) -> tuple[Any, ...]:
    return tuple(get_example(node).shape)


def get_width(node: Node, layout: RowLayout) -> Any:
    return 1 if layout.column_dim is None else get_shape(node)[layout.column_dim]


def get_tensor_inputs(node: Node) -> list[Node]:
    return [source for source in node.all_input_nodes if isinstance(get_example(source), torch.Tensor)]


def get_arguments(node: Node) -> dict[str, Any]:
    """Return all arguments of an operator call by name, in the order of the schema."""
    schema = node.target._schema.arguments
    values = {argument.name: argument.default_value for argument in schema}
    return values | dict(zip(values, node.args)) | node.kwargs


def is_pointwise(node: Node) -> bool:
    if node.target in (prims.convert_element_type.default, inductor_prims.fma):
        return True
    tags = getattr(node.target, "tags", ())
    is_pure = torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags
    return is_pure and not node.target._schema.is_mutable and node.target not in RESHAPES


def get_reduced_dims(node: Node) -> set[int]:
    rank, dims = len(get_shape(node.args[0])), get_arguments(node).get("dim")
    return {dim % rank for dim in ([dims] if isinstance(dims, int) else dims or range(rank))}


def get_row_dims(node: Node, layout: RowLayout) -> list[int]:
    return [dim for dim, size in enumerate(get_shape(node)) if dim != layout.column_dim and not is_equal(size, 1)]


def create_layout(shape: Sequence[Any], column_dim: int | None, slices: tuple[RowSlice, ...]) -> RowLayout:
    return RowLayout(None if column_dim is None or is_equal(shape[column_dim], 1) else column_dim, slices)


def reshape_layout(layout: RowLayout, shape: Sequence[Any], new_shape: Sequence[Any]) -> RowLayout | None:
    if (column_dim := layout.column_dim) is None:
        return layout
    for dim, size in enumerate(new_shape):
        if is_equal(size, shape[column_dim]) and is_equal(math.prod(new_shape[:dim]), math.prod(shape[:column_dim])):
            return RowLayout(dim, layout.slices)
    return None


def _infer_broadcast(node: Node, layouts: Layouts, slices: tuple[RowSlice, ...]) -> RowLayout | None:
    shape, column_dims = get_shape(node), set()
    for source, layout in layouts.items():
        offset = len(shape) - len(get_shape(source))
        sizes = (1,) * offset + get_shape(source)
        column_dims |= {dim for dim, size in enumerate(sizes) if not is_equal(size, shape[dim])}
        column_dims |= set() if layout.column_dim is None else {layout.column_dim + offset}
    return RowLayout(next(iter(column_dims), None), slices) if len(column_dims) <= 1 else None


def _infer_permutation(node: Node, layout: RowLayout) -> RowLayout | None:
    source, order = node.args[0], [dim % len(node.args[1]) for dim in node.args[1]]
    row_dims = get_row_dims(source, layout)
    if [dim for dim in order if dim in row_dims] != row_dims:
        return None
    return RowLayout(None if layout.column_dim is None else order.index(layout.column_dim), layout.slices)


def _create_row_slice(node: Node, column_dim: int | None) -> RowSlice:
    arguments, shape = get_arguments(node), get_shape(node.args[0])
    dim = arguments["dim"] % len(shape)
    sizes = [1 if index == column_dim else size for index, size in enumerate(shape)]
    row_shape = math.prod(sizes[:dim]), sizes[dim], math.prod(sizes[dim + 1 :])
    bounds = get_example((arguments["start"] or 0, arguments["end"], arguments["step"]))
    return RowSlice(row_shape, tuple(bounds), str((row_shape, bounds)))


def _infer_row_slice(node: Node, layouts: Layouts) -> RowLayout | None:
    """Infer the layout of a slice of rows, or of its gradient, which scatters the rows into zeros."""
    source, layout = next(iter(layouts.items()))
    if node.target is aten.slice.Tensor:
        return RowLayout(layout.column_dim, (*layout.slices, _create_row_slice(node, layout.column_dim)))
    if node.target is aten.slice_scatter.default and get_uniform_value(node.args[0]) == 0:
        if layout.slices[-1:] == (_create_row_slice(node, layout.column_dim),):
            return RowLayout(layout.column_dim, layout.slices[:-1])
    return None


def has_equal_rows(node: Node, dim: int) -> bool:
    """Return whether the operands of `node` differ from its result in no dimension but `dim`."""
    shape = get_shape(node)
    return all(
        len(sizes) == len(shape)
        and all(index == dim or is_equal(*pair) for index, pair in enumerate(zip(sizes, shape)))
        for sizes in map(get_shape, get_tensor_inputs(node))
    )


def infer_layout(node: Node, layouts: Layouts) -> RowLayout | None:
    """Return the layout of `node` from the `layouts` of some operands, or None if it mixes rows or is unknown."""
    source, layout = next(iter(layouts.items()))
    if not isinstance(get_example(node), torch.Tensor) or any(x.slices != layout.slices for x in layouts.values()):
        return None
    if node.target in RESHAPES:
        return reshape_layout(layout, get_shape(source), get_shape(node))
    if node.target is aten.permute.default:
        return _infer_permutation(node, layout)
    if is_pointwise(node) or node.target is aten.expand.default:
        return _infer_broadcast(node, layouts, layout.slices)
    if node.target in REDUCTIONS:
        return RowLayout(None, layout.slices) if get_reduced_dims(node) == {layout.column_dim} else None
    if node.target in SINGLE_DIMENSION_OPERATORS:
        dim = get_arguments(node)["dim"] % len(get_shape(node))
        if any(dim in get_row_dims(*operand) for operand in layouts.items()):
            return _infer_row_slice(node, layouts)
        if has_equal_rows(node, dim) and all(x.column_dim in (dim, None) for x in layouts.values()):
            return create_layout(get_shape(node), dim, layout.slices)
    return None
