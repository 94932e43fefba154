"""Returns a part of a padded buffer as the result of a lowering."""

from collections.abc import Sequence

import sympy
import torch
from torch._inductor import ir
from torch._inductor import lowering as inductor_lowering
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import free_symbols

from ..fx_passes import memory
from ..fx_passes.nodes import get_example


def _has_observable_strides(node: torch.fx.Node) -> bool:
    """Inductor preserves only the order of a view's strides. A backward pass takes a saved tensor's as constants."""
    if any(alias in V.graph.user_visible_output_strides for alias in memory.get_aliases(node)):
        return True
    is_dynamic = bool(free_symbols(get_example(node)))
    return any(
        is_dynamic if user.op == "output" else "as_strided" in str(user.target) or "resize" in str(user.target)
        for user in memory.get_alias_users(node)
    )


def remove_padding(padded: ir.TensorBox, shape: Sequence[sympy.Expr]) -> ir.TensorBox:
    """Return the leading `shape` elements of `padded`: a view, or a copy if the program could observe its strides."""
    result = padded
    for dim, size in enumerate(shape):
        if result.get_size()[dim] != size:
            result = inductor_lowering.slice_(result, dim, 0, size, clamp=False)
    needs_copy = result is not padded and _has_observable_strides(V.graph.current_node)
    return inductor_lowering.clone(result) if needs_copy else result
