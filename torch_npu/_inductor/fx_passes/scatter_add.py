"""Rewrites scatters that add, such as the gradient of an embedding.

Half types accumulate in fp32 and round once. If the destination has many more rows than are updated, only those rows
get an accumulator. A scatter into zeros whose result is added to another tensor scatters into that tensor instead.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Graph, Node

from .. import target
from ..codegen.ir.ops import HALF_TYPES
from ..codegen.planning.cost_model import LAUNCH_SECONDS
from .builder import GraphBuilder
from .nodes import get_example, get_hint, get_uniform_value, has_shape
from .ordering import compute_separately

aten, prims = torch.ops.aten, torch.ops.prims
_MASKED_PUT = aten._unsafe_masked_index_put_accumulate.default
_PUTS = (aten.index_put.default, aten._unsafe_index_put.default)
_SCATTERS = (*_PUTS, _MASKED_PUT, aten.index_add.default, aten.scatter_add.default)
# The extra traffic in bytes: per element of a dense accumulator, and per element of the updates to a compact one.
_DENSE_BYTES, _COMPACT_BYTES, _COMPACT_LAUNCHES = 8, 10, 2
_ROW_COPY_SECONDS = 1e-7  # on a core that issues each row of a gather or a scatter separately
MAX_DENSE_RATIO = (
    16  # of the destination's elements to the updates'; beyond it, the library's in-place update is faster
)
SLOT_TABLE_WIDTH = 8  # so that an entry is a row, which every chip can scatter


@dataclass(frozen=True)
class ScatterAdd:
    node: Node
    destination: Node | None  # None stands for zeros
    result: Node  # `node`, or its only user, which casts it or adds it to `destination`

    @property
    def indices(self) -> list[Node | None]:
        if self.node.target is aten.index_add.default:
            return [*[None] * (self.node.args[1] % get_example(self.node).ndim), self.node.args[2]]
        return list(self.node.args[2 if self.node.target is _MASKED_PUT else 1])

    @property
    def values(self) -> Node:
        return self.node.args[2 if self.node.target in _PUTS else 3]


def _is_generated(scatter: ScatterAdd) -> bool:
    """Return whether the operator is an accumulation whose fp32 form is generated."""
    node, example = scatter.node, get_example(scatter.node)
    if example.ndim == 0 or get_example(scatter.values).device != example.device or node.kwargs.get("alpha", 1) != 1:
        return False
    supports_elements = target.get_chip(example.device).supports_element_gather
    if node.target is aten.scatter_add.default:
        dim, index = node.args[1] % example.ndim, get_example(node.args[2])
        if index.ndim == 0 or get_hint(index.shape[dim]) == 1:  # this lowers to a `where`, in any type
            return False
        return supports_elements or (dim < example.ndim - 1 and get_hint(index.stride(-1)) == 0)
    if node.target in _PUTS and not (node.args[3] if len(node.args) > 3 else node.kwargs.get("accumulate")):
        return False
    indices = [get_example(index) for index in scatter.indices if index is not None]
    if any(index.dtype not in (torch.int32, torch.int64) or index.device != example.device for index in indices):
        return False
    return supports_elements or not any(scatter.indices[example.ndim - 1 :])


def _extend_result(scatter: ScatterAdd) -> ScatterAdd:
    """Absorb the cast and the addition that follow a scatter into zeros."""
    if scatter.destination is not None or len(scatter.result.users) != 1:
        return scatter
    (user,), example = scatter.result.users, get_example(scatter.result)
    if user.target is prims.convert_element_type.default:
        is_rounding = example.dtype == torch.float32 and user.args[1] in HALF_TYPES
        return _extend_result(replace(scatter, result=user)) if is_rounding else scatter
    if user.target is aten.add.Tensor and user.kwargs.get("alpha", 1) == 1:
        addend = user.args[user.args[0] is scatter.result]
        if isinstance(get_example(addend), torch.Tensor) and addend is not scatter.result:
            has_same_type = (get_example(addend).dtype, get_example(addend).device) == (example.dtype, example.device)
            if has_same_type and has_shape(addend, example.shape):
                return replace(scatter, destination=addend, result=user)
    return scatter


def _should_compact(scatter: ScatterAdd) -> bool:
    example = get_example(scatter.result)
    if scatter.node.target is aten.scatter_add.default or len(scatter.indices) != 1 or example.ndim < 2:
        return False
    index_count, row_count = get_hint(get_example(scatter.indices[0]).numel()), get_hint(example.shape[0])
    saved_bytes = (_DENSE_BYTES * row_count - _COMPACT_BYTES * index_count) * get_hint(math.prod(example.shape[1:]))
    chip = target.get_chip(example.device)
    row_seconds = 0 if chip.supports_element_gather else _ROW_COPY_SECONDS / chip.vector_cores
    launch_seconds = LAUNCH_SECONDS + index_count * row_seconds
    return index_count > 0 and saved_bytes / chip.memory_bandwidth > _COMPACT_LAUNCHES * launch_seconds


class _Rewriter(GraphBuilder):
    def __init__(self, scatter: ScatterAdd) -> None:
        super().__init__(scatter.node.graph, scatter.node)
        self.scatter, self.example = scatter, get_example(scatter.result)

    def _create_zeros(self, shape: Any, dtype: torch.dtype) -> Node:
        return self.full(shape, 0, dtype, self.example.device)

    def accumulate_densely(self, dtype: torch.dtype) -> Node:
        scatter, node = self.scatter, self.scatter.node
        destination = scatter.destination or self._create_zeros(self.example.shape, dtype)
        destination, values = self.cast(destination, dtype), self.cast(scatter.values, dtype)
        if node.target is aten.index_add.default:
            total = self.call(aten.index_put.default, destination, self._get_index_add_indices(), values, True)
        else:
            position = 2 if node.target in _PUTS else 3
            args = destination, *node.args[1:position], values, *node.args[position + 1 :]
            total = self.call(node.target, *args, **node.kwargs)
        return self.cast(total, self.example.dtype)

    def _get_index_add_indices(self) -> list[Node | None]:
        *skipped, index = self.scatter.indices
        assert index is not None
        return [*skipped, self.reshape(index, [get_example(index).numel()])]

    def accumulate_compactly(self) -> Node:
        """Of the updates to one row, any one wins a race to write its position as the row's slot in the accumulator."""
        scatter, (row_count, *row_shape) = self.scatter, self.example.shape
        is_index_add = scatter.node.target is aten.index_add.default
        (index,) = self._get_index_add_indices() if is_index_add else scatter.indices
        assert index is not None
        values, index_shape = self.cast(scatter.values, torch.float32), get_example(index).shape
        if scatter.node.target is _MASKED_PUT:
            values = self.call(aten.where.self, scatter.node.args[1], values, self._create_zeros([], torch.float32))
            index = self.call(
                aten.clamp_max.default, self.call(aten.clamp_min.default, index, -row_count), row_count - 1
            )
        count, device = math.prod(index_shape), self.example.device
        values = self.reshape(self.call(aten.expand.default, values, [*index_shape, *row_shape]), [count, *row_shape])
        indices = [self.reshape(index, [count])]
        is_checked = is_index_add or scatter.node.target is aten.index_put.default
        put, get = aten._unsafe_index_put.default, aten._unsafe_index.Tensor

        table = self.call(aten.empty.memory_format, [row_count, SLOT_TABLE_WIDTH], dtype=torch.int32, device=device)
        options = {"start": 0, "step": 1, "dtype": torch.int32, "device": device, "requires_grad": False}
        positions = self.reshape(self.call(prims.iota.default, count, **options), [count, 1])
        table = self.call(aten.index_put.default if is_checked else put, table, indices, positions)
        entries = self.call(get, table, indices)
        if target.get_chip(device).supports_element_gather:
            slots = [self.call(aten.select.int, entries, 1, 0)]
        else:  # reading whole entries avoids a scalar loop in each user
            slots = [self.call(compute_separately, self.call(aten.amax.default, entries, [1]))]
        if scatter.destination is None:
            destination = self._create_zeros(self.example.shape, self.example.dtype)
            sums = self._create_zeros([count, *row_shape], torch.float32)
        else:
            destination = scatter.destination
            sums = self.cast(self.call(aten.index.Tensor if is_checked else get, destination, indices), torch.float32)
        sums = self.call(put, sums, slots, values, True)
        return self.call(put, destination, indices, self.cast(self.call(get, sums, slots), self.example.dtype))


def _rewrite(scatter: ScatterAdd) -> Node | None:
    rewriter = _Rewriter(scatter)
    example = rewriter.example
    if not rewriter.can_compute([*example.shape, *get_example(scatter.values).shape]):
        return None
    if example.dtype not in HALF_TYPES:
        has_addend = scatter.result.target is aten.add.Tensor and example.dtype == torch.float32
        total = rewriter.accumulate_densely(example.dtype) if has_addend else None
    elif _should_compact(scatter):
        total = rewriter.accumulate_compactly()
    else:
        is_sparse = get_hint(example.numel()) > MAX_DENSE_RATIO * get_hint(get_example(scatter.values).numel())
        total = (
            None
            if is_sparse and scatter.destination is scatter.node.args[0]
            else rewriter.accumulate_densely(torch.float32)
        )
    return total and rewriter.restore_memory_order(total, example)


def rewrite_scatter_adds(graph: Graph) -> None:
    if torch.are_deterministic_algorithms_enabled():  # the scatters then run in the library
        return
    nodes = sorted(node for operator in _SCATTERS for node in graph.find_nodes(op="call_function", target=operator))
    for node in filter(target.is_supported_node, nodes):
        destination = None if get_uniform_value(node.args[0]) == 0 else node.args[0]
        if not _is_generated(scatter := ScatterAdd(node, destination, node)):
            continue
        scatter = _extend_result(scatter)
        with graph.inserting_before(scatter.result):
            total = _rewrite(scatter)
        if total is not None:
            scatter.result.replace_all_uses_with(total)
            chain = [node]
            while chain[-1] is not scatter.result:
                chain += chain[-1].users
            for replaced in reversed(chain):
                graph.erase_node(replaced)
