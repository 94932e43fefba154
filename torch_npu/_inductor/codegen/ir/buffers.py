"""Queries about the buffers of the graph that is being compiled."""

import sympy
from torch._inductor import ir as inductor_ir
from torch._inductor.virtualized import V

from .members import MemberBuffer, MemberInteger
from .nodes import Buffer


def get_graph_buffer(name: str) -> Buffer:
    """Return the buffer that stores `name`: for an in-place update, the one that it overwrites."""
    renames = V.graph.scheduler.mutation_real_name if V.graph.scheduler else {}
    return Buffer(renames.get(name, name), V.graph.get_dtype(name))


def get_buffer_length(buffer: Buffer) -> sympy.Expr:
    """Return the number of elements that `buffer` spans, or 0 for a scratch buffer, which is not in the graph."""
    if isinstance(buffer, MemberBuffer):
        return MemberInteger(tuple(sympy.sympify(get_buffer_length(x)) for x in buffer.values if isinstance(x, Buffer)))
    node = V.graph.try_get_buffer(buffer.name)
    return node.get_layout().storage_size() if node is not None else sympy.S.Zero


def is_aligned(buffer: Buffer) -> bool:
    """Return whether the address of `buffer` is a multiple of 16 bytes."""
    if buffer.name in V.graph.unaligned_buffers:
        return False
    node = V.graph.name_to_buffer.get(buffer.name)
    if node is not None and isinstance(layout := node.get_output_spec(), inductor_ir.NonOwningLayout):
        return layout.maybe_guard_aligned() and is_aligned(Buffer(layout.view.get_name(), buffer.dtype))
    return True
