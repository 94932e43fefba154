"""Patches for Python scalars, symbolic sizes and zero-dimensional CPU tensors."""

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch._dynamo.variables.builder import VariableBuilder
from torch._inductor import ir, lowering
from torch._inductor.graph import GraphLowering
from torch._inductor.sizevars import SizeVarAllocator
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import ShapeEnv, free_unbacked_symbols, guard_scalar

from .. import target
from ..fx_passes.nodes import get_example, is_on_target_device
from .registry import register_patch, wrap_attribute


def _is_cpu_scalar_buffer(graph: GraphLowering, name: str) -> bool:
    buffer = graph.try_get_buffer(name)
    return buffer is not None and buffer.has_tensor_output() and ir.is_cpu(buffer) and not buffer.get_size()


@register_patch()
def patch_cpu_scalar_operands() -> None:
    """A zero-dimensional CPU tensor may be an operand on any device, and would reach our kernel as a host pointer.

    A kernel takes a zero-dimensional CPU buffer by value, but Inductor reports the computed ones only for GPUs. An
    operand that reads any other CPU buffer is first stored in such a buffer.
    """

    @wrap_attribute(GraphLowering, "is_unspec_arg")
    def is_passed_by_value(original_fn: Callable[..., bool], graph: GraphLowering, name: str) -> bool:
        return original_fn(graph, name) or (_is_cpu_scalar_buffer(graph, name) and _is_target_graph(graph))

    @wrap_attribute(GraphLowering, "run_node")
    def run_node(original_fn: Callable[..., Any], graph: GraphLowering, node: torch.fx.Node) -> Any:
        result, example = original_fn(graph, node), get_example(node)
        is_cpu_scalar = isinstance(example, torch.Tensor) and example.is_cpu and example.ndim == 0
        if not (is_cpu_scalar and isinstance(result, ir.TensorBox) and any(map(is_on_target_device, node.users))):
            return result
        with ir.IRNode.current_origins(result.origins), graph.set_current_node(node), V.set_current_node(node):
            copy = lowering.clone(result)  # unlike `result`, it lists the buffers that a kernel would load
            if all(_is_cpu_scalar_buffer(graph, name) for name in copy.get_read_names()):
                return result
            copy.realize()
        return copy


def _is_target_graph(graph: GraphLowering) -> bool:
    return any(map(target.is_supported_device, graph.device_types))


@register_patch()
def patch_precomputed_sizes() -> None:
    """Inductor names some size expressions `ps0`, `ps1` and so on, which have no range and cannot appear in a guard."""

    @wrap_attribute(SizeVarAllocator, "lookup_precomputed_size")
    def name_size(original_fn: Callable[..., sympy.Expr], sizevars: SizeVarAllocator, size: sympy.Expr) -> sympy.Expr:
        node = getattr(V.graph, "current_node", None)
        return size if isinstance(node, torch.fx.Node) and is_on_target_device(node) else original_fn(sizevars, size)


@register_patch()
def patch_integer_rounding() -> None:
    """`round(n, -1)` returns a symbolic `n` unchanged. An integer has no device, so this corrects every graph."""

    @wrap_attribute(torch.SymInt, "__round__")
    def round_integer(original_fn: Callable[..., Any], value: torch.SymInt, ndigits: int | None = None) -> Any:
        if ndigits is None or ndigits >= 0:
            return original_fn(value, ndigits)
        unit = 10 ** -int(ndigits)
        return (value + unit // 2 - 1 + value // unit % 2) // unit * unit  # ties go to the even multiple


def _has_target_input(shape_env: ShapeEnv) -> bool:
    """Return whether Dynamo has tracked a tensor on one of our devices in the frame that it is tracing."""
    return any(
        target.is_supported_device(getattr(entry.fake, "device", None)) for entry in shape_env.tracked_fakes or ()
    )


def _must_specialize(name: str, dividend: Any, divisor: Any) -> bool:
    operands = (dividend, divisor)
    if not any(isinstance(operand, float | torch.SymFloat) for operand in operands):
        return False
    if not all(isinstance(operand, int | float | torch.SymInt | torch.SymFloat) for operand in operands):
        return False
    may_be_fractional = isinstance(divisor, torch.SymFloat) or (isinstance(divisor, float) and divisor % 1)
    if name == "floordiv" and not may_be_fractional:
        return False  # the floor of a quotient by an integer is exact
    symbols = [operand for operand in operands if not isinstance(operand, int | float)]
    return _has_target_input(symbols[0].node.shape_env) and not free_unbacked_symbols(symbols)


@register_patch()
def patch_float_division() -> None:
    """A symbolic `n % 2.5` is truncated to an integer, and `x // 0.2` is the floor of the rounded quotient.

    Specializing the operands gives Python's result.
    """

    def divide(name: str, is_reflected: bool, original_fn: Callable[..., Any], value: Any, other: Any) -> Any:
        dividend, divisor = (other, value) if is_reflected else (value, other)
        if not _must_specialize(name, dividend, divisor):
            return original_fn(value, other)
        return getattr(operator, name)(guard_scalar(dividend), guard_scalar(divisor))

    for symbol_type, name, prefix in itertools.product((torch.SymInt, torch.SymFloat), ("mod", "floordiv"), ("", "r")):
        wrap_attribute(symbol_type, f"__{prefix}{name}__")(functools.partial(divide, name, bool(prefix)))


@register_patch()
def patch_captured_floats() -> None:
    """A float that `cond` or `while_loop` captures fails to compile once its value has changed.

    Their operands cannot be floats, so it stays a constant.
    """
    control_flow = (torch.ops.higher_order.cond, torch.ops.higher_order.while_loop)

    @wrap_attribute(VariableBuilder, "wrap_symfloat")
    def wrap_float(original_fn: Callable[..., Any], builder: VariableBuilder, value: float) -> Any:
        output = builder.tx.output
        is_in_control_flow = any(tracer.source_target in control_flow for tracer in output.tracers)
        if is_in_control_flow and _has_target_input(output.shape_env):
            with torch._dynamo.config.patch(specialize_float=True):
                return original_fn(builder, value)
        return original_fn(builder, value)
