"""Records an `Explanation` of every graph that compiles inside a `with` block."""

import contextlib
import importlib.metadata
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch._dynamo import utils as dynamo_utils
from torch._functorch import config as autograd_config
from torch._inductor import compile_fx, ir, lowering
from torch._inductor import config as inductor_config
from torch._inductor.graph import GraphLowering

from .. import report, target
from ..runtime import offline_compiler
from ..runtime.source import KERNEL_NAME
from ..target.chips import Chip
from .explanation import Explanation
from .records import DeviceCall, Graph, GraphBreak


class _GraphInterpreter(torch.fx.Interpreter):
    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """An in-place foreach operator returns None, but Inductor's graph reads the updated list from its result."""
        result = super().call_function(target, args, kwargs)
        return args[0] if result is None and target in lowering.inplace_foreach_ops else result


def has_ascend_compiler() -> bool:
    return any(importlib.metadata.distributions(name="triton-ascend"))


@contextlib.contextmanager
def record_explanation(subject: str, chip: Chip, launch: bool = True) -> Iterator[Explanation]:
    """If `launch` is false, each graph's ATen operators run instead of its kernels, as fake tensors require."""
    explanation = Explanation(subject, chip)
    original_codegen, original_compile = GraphLowering.codegen, compile_fx.fx_codegen_and_compile

    def codegen(graph: GraphLowering) -> Any:
        with report.record_calls() as calls:
            code = original_codegen(graph)
        if calls:
            device_calls = [_describe_call(call, graph, chip) for call in calls]
            explanation.graphs.append(Graph(graph.is_backward, target.get_backend(), device_calls))
        return code

    def compile_graph(gm: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        compiled = original_compile(gm, *args, **kwargs)
        if not launch:
            compiled.current_callable = lambda inputs: _GraphInterpreter(gm).run(*inputs)
        return compiled

    initial_break_count = len(dynamo_utils.graph_break_reasons)
    with (
        mock.patch.object(GraphLowering, "codegen", codegen),
        mock.patch.object(compile_fx, "fx_codegen_and_compile", compile_graph),
        inductor_config.patch(fx_graph_cache=False, fx_graph_remote_cache=False),
        autograd_config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False),
    ):
        yield explanation
    breaks = map(_describe_graph_break, dynamo_utils.graph_break_reasons[initial_break_count:])
    explanation.graph_breaks += dict.fromkeys(breaks)


def _get_base_buffer_name(name: str, graph: GraphLowering) -> str:
    """Return the name that all outputs of an extern call share, as do all inputs of a `cat`."""
    buffer = graph.name_to_buffer.get(name)
    if isinstance(buffer, ir.MultiOutput):
        return _get_base_buffer_name(buffer.inputs[0].get_name(), graph)
    if buffer is not None and isinstance(layout := buffer.get_output_spec(), ir.NonOwningLayout):
        return _get_base_buffer_name(layout.view.get_name(), graph)
    return name


def _describe_call(call: report.Call, graph: GraphLowering, chip: Chip) -> DeviceCall:
    reads, writes = (
        tuple(dict.fromkeys(_get_base_buffer_name(name, graph) for name in names))
        for names in (call.reads, call.writes)
    )
    reason_codes = tuple(reason.code.value for reason in call.reasons)
    common_fields = call.kind, call.name, call.operators, call.lines, call.notes, reason_codes, reads, writes
    metadata = dict(call.metadata)
    if (record := call.kernel) is None:
        source = metadata.pop("source", "")
        return DeviceCall(*common_fields, metadata, source)
    compile_result, unchecked_reason = record.compile_result, ""
    if compile_result is None:  # compiling for a real device produces no diagnostics
        if not chip.is_ascend:
            unchecked_reason = f"{chip.name} is not an Ascend chip"
        elif not has_ascend_compiler():
            unchecked_reason = "triton-ascend is not installed"
        else:
            compile_result = offline_compiler.compile_offline(record.source, chip)
    source = record.source.code.replace(KERNEL_NAME, record.name)
    metadata = {**record.source.metadata, **metadata}
    return DeviceCall(*common_fields, metadata, source, compile_result, unchecked_reason, record.overflow_count)


def _describe_graph_break(graph_break: Any) -> GraphBreak:
    line = (
        f"{graph_break.user_stack[-1].filename}:{graph_break.user_stack[-1].lineno}" if graph_break.user_stack else ""
    )
    return GraphBreak(str(graph_break.reason).strip().partition("\n")[0], line)
