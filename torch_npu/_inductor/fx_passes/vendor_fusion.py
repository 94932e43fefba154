"""Inlines the definitions of the vendor's operators where they can fuse with a neighbor."""

import operator
from collections.abc import Callable, Iterator

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from ..vendor_ops import DEFINITIONS, Definition, Fusion, UnsupportedArguments
from .inlining import Inliner
from .matmul_templates import grouped_matmul
from .nodes import get_example, is_on_target_device

aten = torch.ops.aten
MATMULS = (
    aten.mm.default,
    aten.addmm.default,
    aten.bmm.default,
    aten.baddbmm.default,
    aten._int_mm.default,
    aten._grouped_mm.default,
    grouped_matmul,
)
# These are generated, but store their result or read their operands from memory.
_BARRIERS = (*MATMULS, aten.convolution.default, aten.convolution_backward.default, aten.copy_.default)


def _get_definition(node: Node) -> Definition | None:
    if not isinstance(node.target, torch._ops.OpOverload) or node.target.namespace != "npu":
        return None
    definition = DEFINITIONS.get(node.target.__name__.removesuffix(".default"))
    return definition if definition and definition.fusion != Fusion.NONE and is_on_target_device(node) else None


def _is_transparent(node: Node) -> bool:
    return node.target in (operator.getitem, aten._unsafe_view.default) or getattr(node.target, "is_view", False)


def _find_producers(node: Node) -> Iterator[Node]:
    for source in node.all_input_nodes:
        while _is_transparent(source):
            source = source.args[0]
        yield source


def find_consumers(node: Node) -> Iterator[Node]:
    for user in node.users:
        yield from find_consumers(user) if _is_transparent(user) else [user]


def _is_in_backward(node: Node) -> bool:
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def _can_fuse(node: Node, definition: Definition, is_generated: Callable[[Node], bool]) -> bool:
    """Return whether generated code can save a pass over memory that the vendor's kernel needs."""
    operands = [x for x in get_example(node.all_input_nodes) if isinstance(x, torch.Tensor)]
    if not all(operand.is_contiguous() for operand in operands):  # the library would first copy it
        return True
    producers = [source for source in _find_producers(node) if _is_in_backward(source) == _is_in_backward(node)]
    if definition.fusion == Fusion.EPILOGUE and any(x.target in MATMULS and is_generated(x) for x in producers):
        return True
    consumers = [user for user in find_consumers(node) if _is_in_backward(user) == _is_in_backward(node)]
    return any(_get_definition(x) or (is_generated(x) and x.target not in _BARRIERS) for x in (*producers, *consumers))


def inline_vendor_operators(
    graph: Graph, is_generated: Callable[[Node], bool], is_excluded: Callable[[Node], bool]
) -> None:
    """`is_generated` returns whether a node becomes generated code. A node that `is_excluded` is never inlined."""
    inliner = Inliner()
    for node in list(graph.nodes):
        if (definition := _get_definition(node)) is None or is_excluded(node):
            continue
        try:
            if _can_fuse(node, definition, is_generated):
                arguments = definition.select_arguments(node.target, *node.args, **node.kwargs)
                inliner.replace(node, definition.compute, kwargs=arguments)
        except (UnsupportedArguments, GuardOnDataDependentSymNode):
            continue  # the vendor's kernel computes the result, or reports the error
