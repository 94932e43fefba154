"""Finds the row-wise computation between a wide matmul and its small results: a loss, and the matmul's gradients."""

import enum
import operator
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from . import gradient_scale, row_layout
from .nodes import get_example, get_hint
from .row_layout import RowLayout, get_shape

aten = torch.ops.aten
MIN_WIDTH_RATIO = 4  # of the logits to any row that leaves the region
_SUMS = (aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim)


class Combination(enum.Enum):
    """How the values of a result for each chunk of rows form the whole result."""

    CONCATENATE = enum.auto()
    SUM = enum.auto()  # a sum or a mean over all rows, such as the gradient of a bias
    ACCUMULATE = enum.auto()  # a matmul that contracts the rows, such as the gradient of a weight


@dataclass
class LossRegion:
    logits: Node
    layouts: dict[Node, RowLayout]  # of the row-wise nodes that depend on `logits`, in topological order
    results: dict[Node, Combination] = field(default_factory=dict)
    factor: Node | None = None  # the scalar gradient that the nodes in `scaled` are proportional to
    scaled: set[Node] = field(default_factory=set)

    def is_wide(self, width: Any) -> bool:
        return get_hint(width) * MIN_WIDTH_RATIO > get_hint(get_shape(self.logits)[1])

    def get_operand_layouts(self, node: Node) -> dict[Node, RowLayout]:
        return {source: self.layouts[source] for source in node.all_input_nodes if source in self.layouts}


def _add_result(region: LossRegion, node: Node, operands: dict[Node, RowLayout]) -> bool:
    """Add `node`, which is not row-wise and reads a wide operand, if its chunks can be combined."""
    (source, layout), *others = operands.items()
    if node.target in _SUMS and row_layout.get_reduced_dims(node) >= set(row_layout.get_row_dims(source, layout)):
        region.results[node] = Combination.SUM
    elif node.target is aten.mm.default and not (others or layout.slices) and node.args[0] is not node.args[1]:
        if layout.column_dim == node.args.index(source):
            region.results[node] = Combination.ACCUMULATE
        elif source is node.args[0] and not region.is_wide(get_shape(node)[1]):
            region.results[node] = Combination.CONCATENATE
    return node in region.results


def _propagate_rows(logits: Node, dependents: Collection[Node]) -> LossRegion | None:
    region = LossRegion(logits, {logits: RowLayout(1)})
    downstream: set[Node] = set()  # these need a result of the region, so they run after all chunks
    pending = set(logits.users)
    while pending:
        node = min(pending)  # the first in the graph
        pending.remove(node)
        operands = region.get_operand_layouts(node)
        if node.target is aten.sym_size.int or (not operands and node in dependents and gradient_scale.is_scalar(node)):
            continue  # a size needs no value, and a scalar gradient is replaced by 1
        is_ready = downstream.isdisjoint(node.all_input_nodes)
        if is_ready and (layout := row_layout.infer_layout(node, operands)):
            region.layouts[node] = layout
        else:
            downstream.add(node)
            if not any(region.is_wide(row_layout.get_width(*operand)) for operand in operands.items()):
                region.results |= dict.fromkeys(operands, Combination.CONCATENATE)
            elif not (is_ready and _add_result(region, node, operands)):
                return None
        pending.update(node.users)
    return region


def _can_run_early(node: Node) -> bool:
    """Return whether `node` has no effect that depends on its position in the graph."""
    if isinstance(node.target, torch._ops.OpOverload):
        is_pure = not node.target._schema.is_mutable and torch.Tag.nondeterministic_seeded not in node.target.tags
        is_pure &= node.target.namespace in ("aten", "prims")
    else:
        is_pure = node.op == "get_attr" or node.target is operator.getitem or _is_number(node)
    return is_pure and node.meta.get("partitioner_tag") != "must_be_in_backward"


def _is_number(node: Node) -> bool:
    return isinstance(get_example(node), torch.SymInt | torch.SymFloat | int | float)


def find_late_inputs(region: LossRegion) -> list[Node] | None:
    """Return the nodes after the matmul that the chunks need, such as the labels, or None if one cannot precede it."""
    members = {*region.layouts, *region.results, *region.scaled}
    late_inputs: set[Node] = set()
    pending = [source for node in members for source in node.all_input_nodes if source not in members]
    pending = [source for source in pending if source is not region.factor]
    while pending:
        node = pending.pop()
        if node in members or node is region.factor:
            return None
        if node > region.logits and node not in late_inputs:
            if not _can_run_early(node):
                return None
            late_inputs.add(node)
            pending += node.all_input_nodes
    return sorted(late_inputs)


def find_loss_region(logits: Node, dependents: Collection[Node]) -> LossRegion | None:
    """Return the region after the matmul `logits`, or None if chunking it is impossible or saves nothing.

    `dependents` are the nodes that depend on a tangent.
    """
    region = _propagate_rows(logits, dependents)
    if region is None:
        return None
    if not (gradients := [node for node in region.results if node in dependents]):
        # Without a gather, a matmul template can reduce the rows as it computes them.
        return region if any(node.target is aten.gather.default for node in region.layouts) else None
    if (factorization := gradient_scale.find_scalar_factor(gradients, dependents)) is None:
        return None
    region.factor, region.scaled = factorization
    repeats_matmul = any(node.target is aten.mm.default and node not in region.results for node in region.scaled)
    return None if repeats_matmul or region.factor in region.results else region
