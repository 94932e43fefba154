"""Keeps a tensor in a private format, such as a FRACTAL_NZ weight, from being converted on each step."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ..runtime import formats
from .inlining import Inliner
from .memory import get_alias_users, get_aliases
from .nodes import get_example, insert_call

aten = torch.ops.aten
_FORMAT_CASTS = ("npu.npu_format_cast.default", "npu._npu_format_cast.default")
_library = torch.library.Library("npu_inductor", "FRAGMENT")


def _define_library_matmul(operator: torch._ops.OpOverload) -> torch._ops.OpOverload:
    """Return a copy of `operator` that no pattern matches, so that no pass pads or concatenates its operands."""
    name = f"library_{operator.overloadpacket.__name__}"
    _library.define(f"{name}({str(operator._schema).partition('(')[2]}")
    _library.impl(name, operator, "CompositeExplicitAutograd")
    torch.library.register_fake(
        f"npu_inductor::{name}", lambda *args, **kwargs: operator(*args, **kwargs), lib=_library
    )
    return getattr(torch.ops.npu_inductor, name).default


LIBRARY_MATMULS = {
    operator: _define_library_matmul(operator)
    for operator in (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default)
}


@torch.library.custom_op("npu_inductor::format_cast", mutates_args=())
def format_cast(tensor: Tensor, acl_format: int) -> Tensor:
    """The vendor's operator returns `tensor` itself if it has that format, and Inductor may overwrite a result."""
    result = torch.ops.npu.npu_format_cast(tensor, acl_format)
    return result.clone(memory_format=torch.contiguous_format) if result is tensor else result


format_cast.register_fake(lambda tensor, acl_format: tensor.new_empty(tensor.shape))


def _is_format_observed(cast: Node) -> bool:
    """Standard operators compute the same values from any format, but the caller and other operators may need one."""
    calls = [user for user in get_alias_users(cast) if isinstance(user.target, torch._ops.OperatorBase)]
    is_returned = any(user.op == "output" for user in get_alias_users(cast))
    return is_returned or any(
        call.target.namespace not in ("aten", "prims") or call.target is aten.copy_.default for call in calls
    )


def _simplify_format_cast(cast: Node, inliner: Inliner) -> None:
    source, acl_format = cast.args
    has_format = formats.is_private(get_example(source)) and formats.get_format(get_example(source)) == acl_format
    if has_format or not _is_format_observed(cast):
        inliner.replace(cast, Tensor.contiguous, [source])
    else:
        cast.target = torch.ops.npu_inductor.format_cast.default
        formats.record_format(get_example(cast), acl_format)


def may_be_private(node: Node) -> bool:
    """The example value of a view may be stale, since a cast may have been removed."""
    while getattr(node.target, "is_view", False) and not formats.is_private(get_example(node)):
        node = node.args[0]
    return formats.is_private(get_example(node))


def _convert_for_kernels(source: Node, is_generated: Callable[[Node], bool]) -> None:
    """Give generated kernels their own copy of an input that the library also reads, such as a tied embedding.

    The wrapper would otherwise convert it for all readers.
    """
    aliases = get_aliases(source)
    uses = [(alias, user) for alias in aliases for user in alias.users if user not in aliases]
    kernel_uses = [
        (alias, user) for alias, user in uses if is_generated(user) and isinstance(get_example(user), Tensor)
    ]
    is_mutated = any(user.target is aten.copy_.default and user.args[0] is alias for alias, user in uses)
    has_library_use = any(getattr(user.target, "namespace", "") in ("npu", "npu_inductor") for _, user in uses)
    for alias, user in kernel_uses if has_library_use and not is_mutated else ():
        with user.graph.inserting_before(user):
            copy = insert_call(user.graph, torch.ops.npu_inductor.format_cast.default, alias, formats.ND)
        copy.meta |= {name: user.meta[name] for name in ("partitioner_tag", "stack_trace") if name in user.meta}
        user.replace_input_with(alias, copy)


def avoid_format_conversions(graph: Graph, is_generated: Callable[[Node], bool]) -> None:
    """`is_generated` returns whether a node becomes generated code."""
    inliner = Inliner()
    for node in list(graph.nodes):
        if str(node.target) in _FORMAT_CASTS and len(node.args) == 2 and not node.kwargs:
            _simplify_format_cast(node, inliner)
        elif node.target in LIBRARY_MATMULS and any(map(may_be_private, node.all_input_nodes)):
            node.target = LIBRARY_MATMULS[node.target]
    for node in graph.find_nodes(op="placeholder"):
        if formats.is_private(get_example(node)):
            _convert_for_kernels(node, is_generated)
