"""Distinguishes mutated graph inputs that are disjoint ranges of one storage, such as a key and a value cache."""

from collections import defaultdict

import torch
from torch._inductor.fx_utils import get_node_storage
from torch.fx import Graph, Node

from .. import target
from .memory import get_allocation


def _is_write_back(node: Node) -> bool:
    return node.target is torch.ops.aten.copy_.default


def find_disjoint_aliases(graph: Graph) -> dict[Node, Node]:
    """Map each alias of a mutated input that shares its storage with other inputs to that input.

    AOTAutograd merges a mutated input with every input that it may overlap, so the remaining ones are disjoint from it.
    """
    roots_by_storage: dict[int, dict[Node, Node]] = defaultdict(dict)
    for node in filter(target.is_supported_node, graph.nodes):
        if (storage := get_node_storage(node)) is not None:
            roots_by_storage[storage][node] = get_allocation(node.args[0] if _is_write_back(node) else node)
    aliases: dict[Node, Node] = {}
    for roots in roots_by_storage.values():
        inputs = set(roots.values())
        if len(inputs) > 1 and all(root.op == "placeholder" for root in inputs):
            mutated = {root for node, root in roots.items() if _is_write_back(node)}
            aliases |= {node: root for node, root in roots.items() if root in mutated}
    return aliases
