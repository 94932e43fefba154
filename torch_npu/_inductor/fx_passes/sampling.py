"""Finds the draws of a sampler in the joint graph, and replaces them by the forms of `sampling_forms.py`."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import sympy
import torch
from torch._inductor import config as inductor_config
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import guard_or_false
from torch.utils._python_dispatch import _disable_current_modes

from .. import target
from ..codegen.ir.ops import HALF_TYPES
from ..codegen.planning.sort_selection import can_count_ties_on_chip, select_search
from ..vendor_ops import bind_arguments
from . import sampling_forms as forms
from .inlining import Inliner
from .nodes import get_example, has_shape

aten, prims = torch.ops.aten, torch.ops.prims
_FLOAT_DTYPES = (torch.float32, *HALF_TYPES)
_CAST = prims.convert_element_type.default
_RESHAPES = (aten.view.default, aten.reshape.default, aten.unsqueeze.default, aten.expand.default, aten.alias.default)
_SORTS = (aten.sort.default, aten.sort.stable)
MIN_BLOCKED_LENGTH = 4096  # a shorter row is scanned at once
COUNTED_BLOCK_SIZE = 256  # of a separate pass that counts ties
MIN_BLOCK_SIZE, MAX_BLOCK_SIZE = 16, 4096


class _Mask(NamedTuple):
    """`source` with -inf where `condition` holds."""

    condition: Node
    source: Node


def _bind(node: Any, *operators: Any) -> dict[str, Any]:
    """Return the arguments of `node` by name if it calls one of `operators`, and otherwise {}."""
    is_call = isinstance(node, Node) and node.target in operators
    return bind_arguments(node.target, node.args, node.kwargs) if is_call else {}


def _is_last_dim(node: Node, dim: Any) -> bool:
    return dim in (-1, get_example(node).dim() - 1, [-1], [get_example(node).dim() - 1])


def _get_result_source(node: Any, index: int) -> Node | None:
    return (
        node.args[0] if isinstance(node, Node) and node.target is operator.getitem and node.args[1] == index else None
    )


def _skip_casts(node: Node, dtypes: tuple[torch.dtype, ...] = _FLOAT_DTYPES) -> Node:
    """Skip casts from floats to `dtypes`."""
    while node.target is _CAST and node.args[1] in dtypes and get_example(node.args[0]).dtype in _FLOAT_DTYPES:
        node = node.args[0]
    return node


def _get_constant(node: Any) -> Any:
    """Return the number that fills `node`, or None."""
    while isinstance(node, Node) and node.target in (*_RESHAPES, aten.lift_fresh_copy.default, aten.copy.default):
        node = node.args[1 if node.target is aten.copy.default else 0]
    if not isinstance(node, Node):
        return node
    if node.op == "get_attr":
        with _disable_current_modes():
            tensor = operator.attrgetter(node.target)(node.graph.owning_module)
            return tensor.item() if type(tensor) is torch.Tensor and tensor.numel() == 1 else None
    arguments = _bind(node, aten.scalar_tensor.default, aten.full.default)
    return arguments.get("s", arguments.get("fill_value"))


def _is_row_reduction(node: Any, reduction: Any, source: Node) -> bool:
    arguments = _bind(node, reduction)
    return arguments.get("self") is source and arguments["keepdim"] and _is_last_dim(source, arguments["dim"])


def _match_softmax(node: Node) -> Node | None:
    """Return the logits if `node` is their softmax along the last dimension."""
    quotient = _bind(_skip_casts(node), aten.div.Tensor)
    exponential = quotient.get("self")
    difference = _bind(_bind(exponential, aten.exp.default).get("self"), aten.sub.Tensor)
    if difference.get("alpha") != 1 or not _is_row_reduction(quotient["other"], aten.sum.dim_IntList, exponential):
        return None
    logits = difference["self"]
    return (
        _skip_casts(logits, (torch.float32,))
        if _is_row_reduction(difference["other"], aten.amax.default, logits)
        else None
    )


def _match_mask(node: Node) -> _Mask | None:
    if (where := _bind(node, aten.where.self)) and _get_constant(where["self"]) == -math.inf:
        mask = _Mask(where["condition"], where["other"])
    elif (put := _bind(node, aten.index_put.default)) and _get_constant(put["values"]) == -math.inf:
        if put["accumulate"] or len(put["indices"]) != 1:
            return None
        mask = _Mask(put["indices"][0], put["self"])
    else:
        return None
    return mask if all(has_shape(operand, get_example(node).shape) for operand in mask) else None


def _get_last_column_source(node: Node) -> Node | None:
    """Return the tensor whose last element of each row `node` is, with the dimension kept."""
    shape = get_example(node).shape
    while node.target in _RESHAPES and node.target is not aten.expand.default:
        node = node.args[0]
    if arguments := _bind(node, aten.select.int, aten.slice.Tensor):
        dim, index = arguments["dim"], arguments.get("index", arguments.get("start"))
    elif (arguments := _bind(node, aten.index.Tensor)) and not any(arguments["indices"][:-1]):
        dim, index = len(arguments["indices"]) - 1, _get_constant(arguments["indices"][-1])
    else:
        return None
    *rows, length = get_example(source := arguments["self"]).shape
    is_last = type(index) is int and isinstance(length, int) and index in (-1, length - 1) and _is_last_dim(source, dim)
    return source if is_last and len(shape) == len(rows) + 1 and has_shape(source, [*shape[:-1], length]) else None


def _match_top_k(node: Node) -> tuple[Node, int] | None:
    """Return `x` and `k` if `node` is `x` with -inf for the elements below its `k`-th largest."""
    mask = _match_mask(node)
    if not mask or (comparison := _bind(mask.condition, aten.lt.Tensor)).get("self") is not mask.source:
        return None
    topk = _bind(_get_result_source(_get_last_column_source(comparison["other"]), 0), aten.topk.default)
    if topk.get("self") is not mask.source or not (topk["largest"] and topk["sorted"]):
        return None
    return (mask.source, topk["k"]) if isinstance(topk["k"], int) and _is_last_dim(node, topk["dim"]) else None


def _match_top_p(node: Node) -> tuple[Node, forms.TopP] | None:
    """Return the logits and the options if `node` is the result of transformers' `TopPLogitsWarper`."""
    mask = _match_mask(node)
    scatter = _bind(mask and mask.condition, aten.scatter.src)
    sort = _bind(sort_node := _get_result_source(scatter.get("index"), 1), *_SORTS)
    if not mask or sort.get("self") is not mask.source or sort["descending"]:
        return None
    update = _bind(scatter["src"], aten.slice_scatter.default)
    comparison = _bind(update.get("self"), aten.le.Scalar)
    if not (cumsum := _bind(comparison.get("self"), aten.cumsum.default)):
        return None
    if _get_result_source(_match_softmax(cumsum["self"]), 0) is not sort_node or _get_constant(update["src"]) != 0:
        return None
    start, end, length = update["start"], update["end"], get_example(node).shape[-1]
    if not (isinstance(start, int) and isinstance(end, int) and start < 0 and end >= length and update["step"] == 1):
        return None
    is_row_wise = all(_is_last_dim(node, arguments["dim"]) for arguments in (scatter, sort, update, cumsum))
    mass = comparison["other"]
    return (mask.source, forms.TopP(mass, -start)) if is_row_wise and isinstance(mass, int | float) else None


def _is_private_exponential(node: Any, user: Node) -> bool:
    """Return whether `node` holds the independent samples of an `exponential_`, which only `user` reads."""
    if not isinstance(node, Node) or len(node.users) != 1 or not has_shape(node, get_example(user).shape):
        return False
    # The operator is not decomposed if it has a generator, whose state must advance.
    return str(node.meta.get("original_aten")) == "aten.exponential.default" != str(node.target)


def _select_block_size(length: int) -> int | None:
    """Return the divisor of `length` that gives the shortest scans, preferably one with aligned blocks."""
    divisors = [size for size in sympy.divisors(length) if MIN_BLOCK_SIZE <= size <= MAX_BLOCK_SIZE]
    best = min(divisors, key=lambda size: (size + length // size) * (1 if size % 64 == 0 else 3), default=None)
    return best if length >= MIN_BLOCKED_LENGTH else None


def _select_form(
    probabilities: Node, is_multinomial: bool
) -> tuple[Callable[..., torch.Tensor], tuple[Any, ...]] | None:
    """Return the function that draws one index from each row of `probabilities`, and its arguments."""
    example, logits = get_example(probabilities), _match_softmax(probabilities)
    length = example.shape[-1]
    if isinstance(length, int) and length <= forms.MAX_ROW_LENGTH:
        masked, top_p = (logits and _match_top_p(logits)) or (logits, None)
        if masked and (top_k := _match_top_k(masked)) and top_k[1] > 1:
            (x, k), chip = top_k, target.get_chip(example.device)
            block_size = select_search(length, k, get_example(x).dtype, True, chip)
            is_fused = block_size is not None and can_count_ties_on_chip(length, k, block_size, chip)
            block_size = block_size if is_fused else COUNTED_BLOCK_SIZE if length > COUNTED_BLOCK_SIZE else 1
            return forms.draw_above_threshold, (x, k, block_size, is_fused, top_p, is_multinomial)
        if (logits or is_multinomial) and (block_size := _select_block_size(length)):
            return forms.draw_by_blocks, (logits or probabilities, block_size, logits is not None, is_multinomial)
    return (forms.draw_without_replacement, (probabilities, 1)) if is_multinomial else None


def _is_supported(probabilities: Node) -> bool:
    example = get_example(probabilities)
    is_empty = any(isinstance(size, int) and size == 0 for size in example.shape)
    return (
        target.is_supported_node(probabilities)
        and example.dtype in _FLOAT_DTYPES
        and example.dim() > 0
        and not is_empty
    )


def _replace_multinomial(node: Node, inliner: Inliner) -> None:
    probabilities, sample_count, has_replacement, generator = _bind(node, aten.multinomial.default).values()
    if generator is not None or not _is_supported(probabilities) or not isinstance(sample_count, int):
        return
    length = get_example(probabilities).shape[-1]
    if not guard_or_false(length <= forms.MAX_ROW_LENGTH):  # the library rejects it
        return
    if sample_count == 1 and (form := _select_form(probabilities, is_multinomial=True)):
        inliner.replace(node, *form)
    elif not has_replacement and isinstance(length, int) and 0 < sample_count <= length:
        inliner.replace(node, forms.draw_without_replacement, (probabilities, sample_count))


def _draw_without_dim(draw: Callable[..., torch.Tensor], *args: Any) -> torch.Tensor:
    return draw(*args).squeeze(-1)


def _replace_exponential_argmax(node: Node, inliner: Inliner) -> None:
    """`argmax(probabilities / exponential)` is the draw that serving engines write instead of `multinomial`."""
    quotient, dim, keeps_dim = _bind(node, aten.argmax.default).values()
    if not (operands := _bind(quotient, aten.div.Tensor)) or len(quotient.users) != 1:
        return
    probabilities, noise = operands.values()
    if not (_is_private_exponential(noise, quotient) and _is_last_dim(quotient, dim)):
        return
    if not (_is_supported(probabilities) and has_shape(probabilities, get_example(quotient).shape)):
        return
    if form := _select_form(probabilities, is_multinomial=False):
        draw, args = form
        inliner.replace(node, *((draw, args) if keeps_dim else (_draw_without_dim, (draw, *args))))


def rewrite_draws(graph: Graph, is_excluded: Callable[[Node], bool]) -> None:
    """The draws keep their distribution. With `fallback_random`, they must also keep eager's random numbers."""
    if inductor_config.fallback_random:
        return
    sorts = (
        node for sort in (aten.topk.default, *_SORTS) for node in graph.find_nodes(op="call_function", target=sort)
    )
    if any(map(is_excluded, sorts)):  # a form may replace it
        return
    inliner = Inliner()
    for draw, replace in (
        (aten.multinomial.default, _replace_multinomial),
        (aten.argmax.default, _replace_exponential_argmax),
    ):
        for node in graph.find_nodes(op="call_function", target=draw):
            if not is_excluded(node):
                replace(node, inliner)
