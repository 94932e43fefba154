"""Patches that shorten the compilation of graphs with many tensors, such as an optimizer's. They change no result."""

import gc
import operator
import traceback
import types
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch._dynamo import convert_frame, output_graph
from torch._inductor import fx_utils
from torch._inductor.graph import GraphLowering
from torch._inductor.scheduler import Scheduler
from torch._inductor.virtualized import V
from torch.utils._ordered_set import OrderedSet

from .. import target
from .registry import register_patch, replace_attribute, wrap_attribute

COLLECTION_THRESHOLD = 200_000  # allocations
MAX_CACHED_FRAMES = 4096


def _get_list_element(node: torch.fx.Node) -> torch.Tensor | None:
    """If `node` selects a tensor on one of our devices from a list of results, return that list's example of it."""
    if node.target is not operator.getitem or not isinstance(source := node.args[0], torch.fx.Node):
        return None
    examples, index = source.meta.get("val"), node.args[1]
    if not (isinstance(examples, list | tuple) and isinstance(index, int)):
        return None
    example = examples[index]
    return example if isinstance(example, torch.Tensor) and target.is_supported_device(example.device) else None


@register_patch()
def patch_garbage_collection() -> None:
    """Tracing allocates many long-lived objects, which the collector's default threshold traverses repeatedly."""

    @wrap_attribute(convert_frame, "_compile")
    def compile_frame(original_fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        thresholds = gc.get_threshold()
        if not 0 < thresholds[0] < COLLECTION_THRESHOLD:
            return original_fn(*args, **kwargs)
        gc.set_threshold(COLLECTION_THRESHOLD)
        try:
            return original_fn(*args, **kwargs)
        finally:
            gc.set_threshold(*thresholds)


@register_patch()
def patch_list_element_origins() -> None:
    """Each `getitem` of a list of results takes the origins of the whole list, which is quadratic in its length."""

    @wrap_attribute(GraphLowering, "fetch_args_kwargs_from_env")
    def fetch_arguments(original_fn: Callable[..., Any], graph: GraphLowering, node: torch.fx.Node) -> Any:
        if _get_list_element(node) is not None and isinstance(results := graph.env[node.args[0]], list | tuple):
            return ({node.args[1]: results[node.args[1]]}, node.args[1]), {}
        return original_fn(graph, node)


@register_patch()
def patch_list_element_examples() -> None:
    """`FakeTensorUpdater` traverses the whole list of examples for each `getitem` of it."""

    @wrap_attribute(fx_utils, "get_fake_args_kwargs")
    def get_example_arguments(original_fn: Callable[..., Any], node: torch.fx.Node, *args: Any, **kwargs: Any) -> Any:
        if (example := _get_list_element(node)) is not None:
            return True, ({node.args[1]: example}, node.args[1]), {}
        return original_fn(node, *args, **kwargs)


class _CachingStackSummary(traceback.StackSummary):
    """Formats each source location once."""

    _texts: ClassVar[dict[tuple[Any, ...], str]] = {}

    @classmethod
    def from_list(cls, a_list: Any) -> traceback.StackSummary:
        return cls(super().from_list(a_list))

    def format_frame_summary(self, frame_summary: traceback.FrameSummary, **options: Any) -> str:
        frame = frame_summary
        key = *frame, frame.end_lineno, frame.colno, frame.end_colno, *options.items()
        if (text := self._texts.get(key)) is None:
            if len(self._texts) >= MAX_CACHED_FRAMES:
                self._texts.clear()
            text = self._texts[key] = super().format_frame_summary(frame, **options)
        return text


@register_patch()
def patch_stack_trace_formatting() -> None:
    """Dynamo formats the stack of each node, and Python parses the source lines again for each frame."""
    module = types.SimpleNamespace(**vars(traceback) | {"StackSummary": _CachingStackSummary})
    replace_attribute(output_graph, "traceback", module)


@register_patch()
def patch_partition_symbols() -> None:
    """The scheduler traces every loop body again to find its symbolic sizes, even if the graph has none."""

    @wrap_attribute(Scheduler, "get_graph_partition_symbol_inputs")
    def find_symbols(original_fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return original_fn(*args, **kwargs) if V.graph.sizevars.shape_env.var_to_range else OrderedSet()
