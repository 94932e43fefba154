"""Lowerings of the operators whose results alias their operands."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._inductor import ir, lowering
from torch._inductor.utils import convert_shape_to_inductor
from torch._inductor.virtualized import V
from torch.utils import _pytree as pytree

from ..fx_passes.memory import get_allocation
from ..fx_passes.ordering import compute_separately


def _get_aliased_names(name: str) -> set[str]:
    """Return `name`, and the names of the buffers that contain that buffer."""
    buffer = V.graph.try_get_buffer(name)
    base_names = buffer.get_inputs_that_alias_output() if isinstance(buffer, ir.Buffer) else ()
    return {name}.union(*map(_get_aliased_names, base_names))


def realize_aliasing_operands(destinations: ir.TensorBox | Sequence[ir.TensorBox], operands: Any) -> Any:
    """Return `operands`, with a realized copy of each that reads `destinations`, which an update will overwrite."""
    written_names: set[str] = set()
    for destination in pytree.tree_leaves(destinations):
        destination.realize()
        written_names |= _get_aliased_names(destination.get_name())

    def realize_if_aliasing(operand: ir.TensorBox) -> ir.TensorBox:
        copy = lowering.clone(operand)  # a realized operand would list the buffers that it was computed from
        if all(written_names.isdisjoint(_get_aliased_names(name)) for name in copy.get_read_names()):
            return operand
        copy.realize()
        return copy

    return pytree.tree_map_only(ir.TensorBox, realize_if_aliasing, operands)


def _lower_as_strided(x: ir.TensorBox, size: Sequence[Any], stride: Sequence[Any], *_: Any) -> ir.TensorBox:
    """Before torch 2.13, Inductor drops the offset of a view, and counts a given offset from the start of an input."""
    node = V.graph.current_node
    offset = node.meta["val"].storage_offset() - get_allocation(node).meta["val"].storage_offset()
    view = lowering.as_strided(x, size, stride)
    view.data.layout.offset = convert_shape_to_inductor([offset])[0]
    return view


def _lower_foreach_update(operator: Any, destinations: Sequence[ir.TensorBox], *operands: Any, **kwargs: Any) -> Any:
    """Inductor writes the results of an in-place foreach operator without checking what its operands read."""
    return lowering.lowerings[operator](destinations, *realize_aliasing_operands(destinations, operands), **kwargs)


@lowering.register_lowering(compute_separately, type_promotion_kind=None)
def _lower_compute_separately(x: ir.TensorBox) -> ir.TensorBox:
    x.realize()
    if not isinstance(x.data, ir.StorageBox):  # a view
        x = lowering.clone(x)
    V.graph.no_fuse_buffer_names.add(x.realize())
    return x


LOWERINGS: dict[Any, Callable[..., Any]] = {
    operator: functools.partial(_lower_foreach_update, operator) for operator in lowering.inplace_foreach_ops
}
if torch.__version__ < "2.13":
    LOWERINGS[torch.ops.aten.as_strided.default] = _lower_as_strided
