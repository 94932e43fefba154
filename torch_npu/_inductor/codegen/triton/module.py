"""Assembles what a printer has emitted into a Triton module, with the metadata that `explain` shows."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ...runtime.source import KERNEL_NAME, TritonSource
from ..ir import ops
from ..ir.nodes import Axis, AxisOp, Buffer, Load, Value
from .grid import Grid, print_expression
from .printer import Printer
from .signature import Signature


class AxisLabel(NamedTuple):
    name: str
    role: str  # "parallel", "reduce", "scan", "dot" or "split"


@dataclass(frozen=True, kw_only=True)
class KernelSource(TritonSource):
    """A source with its parts, from which a combo kernel can inline it."""

    parameters: Signature
    tile_grid: Grid
    comments: Sequence[str]
    helpers: Mapping[str, str]  # the name of each helper function, by its source
    lines: Sequence[str]

    @property
    def subkernel_lines(self) -> list[str]:
        body = "\n".join(self.lines)
        for text, replacement in self.tile_grid.subkernel_texts.items():
            body = body.replace(text, replacement)
        return body.split("\n")


def _computes_in_int64(value: Value) -> bool:
    is_data_movement = isinstance(value, Load) or ops.is_op(value, "cast", "where", "checked", "and", "or", "not")
    is_vector = bool(value.axes) or isinstance(value, AxisOp)
    return is_vector and not is_data_movement and any(operand.dtype == torch.int64 for operand in value.inputs)


def print_module(
    comments: Sequence[str], helpers: Mapping[str, str], parameters: Iterable[str], lines: Sequence[str]
) -> str:
    body = "".join(f"    {line}\n" for line in lines)
    functions = [f"@triton.jit\ndef {name}{source}" for source, name in helpers.items()]
    functions.append(f"@triton.jit\ndef {KERNEL_NAME}({', '.join(parameters)}):\n{body}")
    imports = "import triton\nimport triton.language as tl\n"
    if any("libdevice." in function for function in functions):
        imports += "from triton.language.extra import libdevice\n"
    return "\n\n".join(["".join(f"# {comment}\n" for comment in comments) + imports, *functions])


def build_source(
    printer: Printer,
    grid: Grid,
    labels: Mapping[Axis, AxisLabel],
    description: str,
    *,
    values: Iterable[Value],
    mutated: Iterable[Buffer],
    options: Mapping[str, Any],
    metadata: Mapping[str, Any],
    summary: Sequence[str] = (),
    extra_parameter_types: Mapping[str, str] | None = None,
) -> TritonSource:
    """`values` are those that the kernel computes, and `description` describes its plan."""
    signature, dialect = printer.signature, printer.dialect
    axes = [
        {"name": name, "role": role, "size": printer.print_size(axis.size), "tile": printer.tiles[axis]}
        for axis, (name, role) in labels.items()
    ]
    axes_text = ", ".join(f"{axis['name']} {axis['role']} {axis['size']} in tiles of {axis['tile']}" for axis in axes)
    parameter_types = {**signature.parameter_types, **(extra_parameter_types or {})}
    comments = [*summary, f"Axes: {axes_text or 'none'}.", f"Plan: {description}."]
    return KernelSource(
        print_module(comments, printer.helper_names, parameter_types, printer.scopes[0].lines),
        parameter_types,
        print_expression(grid.size),
        signature.multiples_of_16 if dialect.uses_alignment_hints else (),
        tuple(dict.fromkeys(map(signature.get_pointer_name, mutated))),
        {**options, **(dialect.assertion_options if printer.has_assertions else {})},
        {
            "axes": axes,
            "reason": description,
            "programs": grid.size_hint,
            "bytes": printer.traffic_bytes,
            "needs_64_bits": any(map(_computes_in_int64, values)),
            **metadata,
        },
        parameters=signature,
        tile_grid=grid,
        comments=comments,
        helpers=printer.helper_names,
        lines=printer.scopes[0].lines,
    )
