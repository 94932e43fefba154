"""Computes a wide matmul and its loss in chunks of rows, so that the logits are never whole in memory.

In training, each chunk also computes the matmul's gradients for a loss gradient of 1, while its logits exist. The
backward pass only multiplies them by the actual gradient. So no matmul is repeated.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils.checkpoint import CheckpointPolicy

from .. import config, target
from ..target.chips import Chip
from . import gradient_scale, loss_region, row_layout
from .builder import GraphBuilder
from .loss_region import Combination, LossRegion
from .nodes import ACCUMULATES_IN_PLACE, get_example, get_hint, has_shape
from .ordering import compute_separately, run_after
from .row_layout import RowLayout, get_shape, get_tensor_inputs, is_equal

aten = torch.ops.aten
MIN_LOGITS_BYTES = 128 << 20
# With fewer rows, reading the weight and updating its gradient take about as long as the chunk's matmuls.
MIN_CHUNK_ROWS = 1024
# Each chunk rounds the weight's gradient once. The error of 8 roundings is about twice that of one.
MAX_CHUNK_COUNT = 8


def get_min_chunk_rows(chip: Chip, inner_size: int) -> int:
    """The input's gradient has `inner_size` columns, and must give each core a third of a full tile."""
    return max(MIN_CHUNK_ROWS, chip.cube_cores * chip.full_rate_tile_elements // (3 * inner_size))


def _select_chunk_count(region: LossRegion) -> int:
    """Return a power of 2. A dynamic number of rows gets one guard."""
    example, inner_size = get_example(region.logits), get_hint(get_shape(region.logits.args[-1])[0])
    row_count, chunk_rows = example.shape[0], get_min_chunk_rows(target.get_chip(example.device), inner_size)
    min_rows = max(2 * chunk_rows, MIN_LOGITS_BYTES // (get_hint(example.shape[1]) * example.element_size()))
    if Combination.ACCUMULATE in region.results.values():  # the saved gradient must not exceed the logits
        min_rows = max(min_rows, inner_size)
    if get_hint(row_count) < min_rows and row_count < min_rows:
        return 1
    chunk_count = min(1 << (get_hint(row_count) // chunk_rows).bit_length() - 1, MAX_CHUNK_COUNT)
    return chunk_count if row_count >= chunk_count * chunk_rows // 2 else 1


class _ChunkEmitter(GraphBuilder):
    """Emits the region for one range of rows at a time. Each value of a chunk has the shape [rows, width]."""

    def __init__(self, region: LossRegion) -> None:
        super().__init__(region.logits.graph, region.logits)
        self.region, self.device = region, get_example(region.logits).device
        self.unscaled: dict[Node, Node] = {}
        self.chunk: dict[tuple[Node, RowLayout], Node] = {}
        self.start = self.end = 0
        self.previous_results: list[Node] = []
        self.chunk_logits = region.logits
        self.has_gradients = any(node in region.scaled for node in region.results)

    def _get_unscaled(self, node: Node) -> Node:
        """Return the whole value of `node`, which is outside the region, with 1 in place of the scalar gradient."""
        if node not in self.unscaled and node is self.region.factor:
            example = get_example(node)
            self.unscaled[node] = self.full(example.shape, 1, example.dtype, example.device)
        elif node not in self.unscaled and node in self.region.scaled:
            args, kwargs = map_arg((node.args, node.kwargs), self._get_unscaled)
            self.unscaled[node] = self.call(node.target, *args, **kwargs)
        return self.unscaled.get(node, node)

    def _slice_chunk(self, matrix: Node, slices: Sequence[row_layout.RowSlice] = ()) -> Node:
        """Return the chunk's rows of `matrix`. The rows that `slices` have removed are zero, which is a valid index."""
        width, dtype = get_shape(matrix)[1], get_example(matrix).dtype
        for row_slice in reversed(slices):
            outer_size, _, inner_size = row_slice.shape
            zeros = self.full([*row_slice.shape, width], 0, dtype, self.device)
            matrix = self.reshape(matrix, [outer_size, -1, inner_size, width])
            matrix = self.call(aten.slice_scatter.default, zeros, matrix, 1, *row_slice.bounds)
        matrix = self.reshape(matrix, [-1, width]) if slices else matrix
        return self.call(aten.slice.Tensor, matrix, 0, self.start, self.end)

    def _zero_removed_rows(self, value: Node, slices: Sequence[row_layout.RowSlice]) -> Node:
        if not slices:
            return value
        outer_size, size, inner_size = slices[-1].shape
        ones = self.full([outer_size, size, inner_size], 1, torch.int32, self.device)
        ones = self.reshape(self.call(aten.slice.Tensor, ones, 1, *slices[-1].bounds), [-1, 1])
        is_retained = self.call(aten.ne.Scalar, self._slice_chunk(ones, slices), 0)
        zero = self.full([], 0, get_example(value).dtype, self.device)
        return self.call(aten.where.self, is_retained, value, zero)

    def _load(self, node: Node, shape: Sequence[Any], column_dim: int | None, slices: Any) -> Node:
        """Return the chunk of `node`, whose rows broadcast to those of `shape`."""
        if node in self.region.layouts:
            return self._emit(node, self.region.layouts[node])
        if not isinstance(example := get_example(node), torch.Tensor) or example.ndim == 0:
            return self._get_unscaled(node)
        sizes = (1,) * (len(shape) - example.ndim) + tuple(example.shape)
        width = 1 if column_dim is None else sizes[column_dim]
        if is_equal(example.numel(), width):
            return self.reshape(self._get_unscaled(node), [1, width])
        shape = [width if dim == column_dim else size for dim, size in enumerate(shape)]
        if column_dim is not None and self.region.is_wide(width) and has_shape(node, shape):
            if self._can_emit(node, layout := RowLayout(column_dim, slices)):
                return self._emit(node, layout)
        value = self.call(aten.expand.default, self._get_unscaled(node), shape)
        value = value if column_dim is None else self.move_dimension(value, column_dim, len(shape) - 1)
        return self._slice_chunk(self.reshape(value, [-1, width]), slices)

    def _can_emit(self, node: Node, layout: RowLayout) -> bool:
        """Return whether a wide operand that does not depend on the logits, such as a one-hot matrix, is row-wise."""
        if node.target in row_layout.RESHAPES:
            return row_layout.reshape_layout(layout, get_shape(node), get_shape(node.args[0])) is not None
        if node.target in row_layout.SINGLE_DIMENSION_OPERATORS:
            dim = row_layout.get_arguments(node)["dim"] % len(get_shape(node))
            return dim == layout.column_dim and row_layout.has_equal_rows(node, dim)
        return node.target in (aten.full.default, aten.expand.default) or row_layout.is_pointwise(node)

    def _emit(self, node: Node, layout: RowLayout) -> Node:
        if (node, layout) not in self.chunk:
            previous_origin, self.origin = self.origin, node
            self.chunk[node, layout] = self._emit_operator(node, layout)
            self.origin = previous_origin
        return self.chunk[node, layout]

    def _expand_rows(self, value: Node, width: Any) -> Node:
        shape = [self.end - self.start, width]
        return value if has_shape(value, shape) else self.call(aten.expand.default, value, shape)

    def _emit_operator(self, node: Node, layout: RowLayout) -> Node:
        shape, width, source = get_shape(node), row_layout.get_width(node, layout), node.args[0]
        operands = self.region.get_operand_layouts(node)

        def load(operand: Node, column_dim: int | None = layout.column_dim) -> Node:
            return self._load(operand, shape, column_dim, layout.slices)

        if node is self.region.logits:
            *bias, x, weight = node.args
            # Independent chunks would be fused or interleaved, and their logits would exist at the same time.
            x = self.call(run_after, self._slice_chunk(x), self.previous_results)
            self.chunk_logits = self.call(node.target, *map(load, bias), x, weight, **node.kwargs)
            return self.chunk_logits
        if node.target is aten.full.default:
            return self.full([self.end - self.start, width], node.args[1], get_example(node).dtype, self.device)
        if row_layout.is_pointwise(node):
            args, kwargs = map_arg((node.args, node.kwargs), load)
            return self.call(node.target, *args, **kwargs)
        if node.target is aten.expand.default:
            return self._expand_rows(load(source), width)
        if node.target in row_layout.RESHAPES and not operands:
            source_layout = row_layout.reshape_layout(layout, shape, get_shape(source))
            assert source_layout is not None
            return self._load(source, get_shape(source), source_layout.column_dim, layout.slices)
        if node.target in row_layout.RESHAPES or node.target is aten.permute.default:
            return load(source)
        if any(operand.slices != layout.slices for operand in operands.values()):
            (source, source_layout), *_ = operands.items()
            is_gradient = node.target is aten.slice_scatter.default
            return self._zero_removed_rows(load(source), source_layout.slices if is_gradient else ())
        arguments = row_layout.get_arguments(node)
        if node.target in row_layout.REDUCTIONS:
            arguments |= {"self": load(source), "dim": 1 if isinstance(arguments["dim"], int) else [1], "keepdim": True}
        else:
            dim, arguments["dim"] = arguments["dim"] % len(shape), 1
            for name, operand in arguments.items():
                if operand in get_tensor_inputs(node):
                    arguments[name] = self._expand_rows(load(operand, dim), get_shape(operand)[dim])
            is_column = node.target is aten.gather.default and is_equal(width, 1)
            if is_column and self.has_gradients and self.region.is_wide(get_shape(source)[dim]):
                return self._expand_rows(self._gather_column(arguments["self"], arguments["index"], {}), 1)
        keywords = {argument.name for argument in node.target._schema.arguments if argument.kwarg_only}
        args = [value for name, value in arguments.items() if name not in keywords]
        return self.call(node.target, *args, **{name: arguments[name] for name in keywords & node.kwargs.keys()})

    def _gather_column(self, value: Node, index: Node, columns: dict[Node, Node]) -> Node:
        """Return one element of each row of `value`. `columns` holds the results so far.

        Pointwise operators are applied after the gather. So a separate kernel reads the logits at `index`, and the
        kernel that computes their gradient may overwrite them.
        """
        example = get_example(value)
        if not isinstance(example, torch.Tensor) or example.ndim == 0 or is_equal(example.shape[-1], 1):
            return value
        if value in columns:
            return columns[value]
        if value > self.chunk_logits and row_layout.is_pointwise(value):
            args, kwargs = map_arg((value.args, value.kwargs), lambda x: self._gather_column(x, index, columns))
            column = self.call(value.target, *args, **kwargs)
        else:
            column = self.call(aten.gather.default, self._expand_rows(value, example.shape[-1]), 1, index)
        columns[value] = self.call(compute_separately, column) if value is self.chunk_logits else column
        return columns[value]

    def emit_chunk(self, start: Any, end: Any, parts: dict[Node, list[Node]]) -> None:
        """Append the contribution of the rows from `start` to `end` to the `parts` of each result."""
        self.start, self.end, self.chunk = start, end, {}
        self.previous_results = [values[-1] for values in parts.values() if values]
        values = {node: self._emit(node, layout) for node, layout in self.region.layouts.items()}
        for node, combination in self.region.results.items():
            self.origin = node
            if node in values:
                parts[node].append(values[node])
                continue
            ((source, layout),) = self.region.get_operand_layouts(node).items()
            if combination is Combination.CONCATENATE:
                parts[node].append(self.call(aten.mm.default, values[source], node.args[1]))
            elif combination is Combination.SUM:
                dims = [0, 1] if layout.column_dim in row_layout.get_reduced_dims(node) else [0]
                dtype = get_example(node).dtype
                dtype = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
                value = self._zero_removed_rows(values[source], layout.slices)
                parts[node].append(self.call(aten.sum.dim_IntList, value, dims, True, dtype=dtype))
            else:
                parts[node] = [self._accumulate_product(node, source, values[source], parts[node])]

    def _accumulate_product(self, node: Node, source: Node, value: Node, totals: list[Node]) -> Node:
        lhs, rhs = node.args
        if source is lhs:
            operands = self.move_dimension(value, 0, 1), self._slice_chunk(rhs)
        else:
            operands = self.call(aten.slice.Tensor, lhs, 1, self.start, self.end), value
        total = self.call(aten.addmm.default if totals else aten.mm.default, *totals, *operands)
        total.meta[ACCUMULATES_IN_PLACE] = bool(totals)
        return total

    def combine_parts(self, node: Node, parts: list[Node]) -> Node:
        self.origin, example, combination = node, get_example(node), self.region.results[node]
        if combination is Combination.ACCUMULATE:
            return parts[0]
        value = self.call(aten.cat.default, parts)
        if combination is Combination.SUM:
            value = self.call(aten.sum.dim_IntList, value, [0])
            if node.target in (aten.mean.default, aten.mean.dim):
                shape = get_shape(node.args[0])
                count = math.prod(shape[dim] for dim in row_layout.get_reduced_dims(node))
                value = self.call(aten.div.Tensor, value, count)
            return self.cast(self.reshape(value, example.shape), example.dtype)
        if (layout := self.region.layouts.get(node)) is None:
            return value
        width = row_layout.get_width(node, layout)
        for row_slice in layout.slices:
            value = self.call(aten.slice.Tensor, self.reshape(value, [*row_slice.shape, width]), 1, *row_slice.bounds)
        value = self.reshape(value, [*(n for dim, n in enumerate(example.shape) if dim != layout.column_dim), width])
        value = value if layout.column_dim is None else self.move_dimension(value, example.ndim - 1, layout.column_dim)
        value = self.call(aten.clone.default, value, memory_format=torch.contiguous_format)
        return self.reshape(value, example.shape)

    def scale_gradient(self, gradient: Node) -> Node:
        """A zero stays zero: if every label is ignored, the factor is infinite, but eager masks it in each row."""
        assert self.region.factor is not None
        dtype = get_example(gradient).dtype
        widened = self.cast(gradient, torch.promote_types(dtype, torch.float32))
        product = self.call(aten.mul.Tensor, widened, self.reshape(self.region.factor, []))
        return self.cast(self.call(aten.where.self, self.call(aten.eq.Scalar, widened, 0), widened, product), dtype)


def _rewrite_region(emitter: _ChunkEmitter, late_inputs: Sequence[Node], chunk_count: int) -> None:
    region, graph = emitter.region, emitter.graph
    with graph.inserting_before(region.logits):
        for node in late_inputs:
            region.logits.prepend(node)
            node.meta.pop("partitioner_tag", None)
        row_count = get_shape(region.logits)[0]
        chunk_rows = (row_count + chunk_count - 1) // chunk_count
        bounds = [*(index * chunk_rows for index in range(chunk_count)), row_count]
        parts: dict[Node, list[Node]] = {node: [] for node in region.results}
        for start, end in zip(bounds, bounds[1:]):
            emitter.emit_chunk(start, end, parts)
        values = {node: emitter.combine_parts(node, parts[node]) for node in parts}
        gradients = [values[node] for node in values if node in region.scaled]
        for node in values if gradients else ():
            values[node].meta["recompute"] = CheckpointPolicy.MUST_SAVE
            if node not in region.scaled:  # otherwise the partitioner could save the logits instead of the gradients
                values[node] = emitter.call(run_after, values[node], gradients)
    for node, value in values.items():
        if node in region.scaled:
            emitter.origin = node
            with graph.inserting_before(node):
                value = emitter.scale_gradient(value)
        node.replace_all_uses_with(value)


def _replace_sizes(emitter: _ChunkEmitter) -> None:
    """Compute the sizes of the region's tensors from the graph's arguments, so that they keep no tensor alive."""
    for node in emitter.graph.find_nodes(op="call_function", target=aten.sym_size.int):
        if node.args[0] in emitter.region.layouts:
            with emitter.graph.inserting_before(node):
                size = emitter.compute_size(get_example(node))
            for user in list(node.users):
                user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda x: size if x is node else x)  # noqa: B023
            emitter.graph.erase_node(node)


def _is_candidate(node: Node) -> bool:
    # A checkpointed matmul must save nothing, and its gradients would be saved.
    if not target.is_supported_node(node) or "recompute" in node.meta:
        return False
    example, inner_size = get_example(node), get_hint(get_shape(node.args[-1])[0])
    is_small = statically_known_true(example.numel() * example.element_size() < MIN_LOGITS_BYTES)
    return not is_small and 0 < inner_size * loss_region.MIN_WIDTH_RATIO <= get_hint(example.shape[1])


def chunk_losses(graph: Graph) -> None:
    """Rewrite an inference graph or a joint graph."""
    matmuls = (graph.find_nodes(op="call_function", target=op) for op in (aten.mm.default, aten.addmm.default))
    candidates = [node for nodes in matmuls for node in nodes if config.chunk_losses and _is_candidate(node)]
    dependents = gradient_scale.find_tangent_dependents(graph) if candidates else set()
    for logits in sorted(candidates):
        region = None if logits in dependents else loss_region.find_loss_region(logits, dependents)
        if region is None or not region.results:
            continue
        emitter = _ChunkEmitter(region)
        tensors = {source for node in region.layouts for source in (node, *get_tensor_inputs(node))}
        if not emitter.can_compute([size for node in tensors for size in get_shape(node)]):
            continue
        _replace_sizes(emitter)
        late_inputs = loss_region.find_late_inputs(region)
        if late_inputs is not None and (chunk_count := _select_chunk_count(region)) > 1:
            _rewrite_region(emitter, late_inputs, chunk_count)
            graph.eliminate_dead_code()
            dependents = gradient_scale.find_tangent_dependents(graph)
