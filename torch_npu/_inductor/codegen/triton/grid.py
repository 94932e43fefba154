"""The map from program ids to tiles."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import sympy
import torch
from torch.utils._sympy.functions import Min
from torch.utils._sympy.printers import PythonPrinter

from ..ir import sizes
from ..ir.nodes import Axis
from ..planning.plan import Plan
from .printer import Printer

# The variables that replace the program id and the number of programs where a combo kernel inlines a kernel.
FIRST_TILE, TILE_STEP = "first_tile", "tile_step"


class Grid(NamedTuple):
    size: sympy.Expr  # the number of programs, in terms of the kernel's scalar parameters
    size_hint: int
    is_persistent: bool  # whether each program loops over tiles
    tile_count: sympy.Expr
    max_programs: int | None
    subkernel_texts: Mapping[str, str]  # for each text that depends on the grid, its replacement in a combo kernel


def print_expression(expr: sympy.Expr) -> str:
    """Return `expr` as an operand that is valid in Python and in Triton."""
    text = PythonPrinter().doprint(expr)
    return text if expr.is_Atom else f"({text})"


def print_next_tile(tile_count: sympy.Expr, step: object) -> str:
    """Return the tile of a persistent program's next iteration, or in its last iteration the current one."""
    return f"tl.where(tile + {step} < {print_expression(tile_count)}, tile + {step}, tile)"


@contextlib.contextmanager
def emit_tile_loop(
    printer: Printer, tile_count: sympy.Expr, tile_count_hint: int, max_programs: int | None, loop_keywords: str = ""
) -> Iterator[Grid]:
    """Define the variable `tile`, the number of the current tile. With `max_programs`, programs loop over tiles."""
    is_persistent = max_programs is not None and not (tile_count.is_Integer and tile_count <= max_programs)

    def print_definition(first_tile: str, step: object) -> str:
        first_tile += ".to(tl.int64)" * (printer.index_type == torch.int64)
        if not is_persistent:
            return f"tile = {first_tile}"
        bounds = f"{first_tile}, {print_expression(tile_count)}, {step}"
        return f"for tile in tl.range({bounds}{loop_keywords}):" if loop_keywords else f"for tile in range({bounds}):"

    definition = print_definition("tl.program_id(0)", max_programs)
    subkernel_texts = {
        definition: print_definition(FIRST_TILE, TILE_STEP),
        "tl.program_id(0)": FIRST_TILE,
        print_next_tile(tile_count, max_programs): print_next_tile(tile_count, TILE_STEP),
    }
    printer.scope.execution_count = program_count = min(tile_count_hint, max_programs or tile_count_hint)
    size = Min(tile_count, max_programs) if is_persistent else tile_count
    grid = Grid(size, program_count, is_persistent, tile_count, max_programs, subkernel_texts)
    if is_persistent:
        with printer.emit_block(definition, tile_count_hint / max(program_count, 1)):
            yield grid
        return
    if tile_count != 1:
        printer.emit_line(definition)
    yield grid


def count_axis_tiles(printer: Printer, axis: Axis) -> sympy.Expr:
    return sizes.ceil_div(printer.signature.get_size(axis.size), printer.tiles[axis])


def bind_grid_axes(
    printer: Printer, plan: Plan, axes: Sequence[Axis], names: Mapping[Axis, str], tile: str = "tile"
) -> None:
    """Decompose the variable `tile` into a position along each of `axes`, of which the last varies fastest."""
    counts = [count_axis_tiles(printer, axis) for axis in axes]
    tile_indices = {}
    for i, axis in enumerate(axes):
        inner_count = sympy.prod(counts[i + 1 :], sympy.S.One)
        quotient = tile if inner_count == 1 else f"{tile} // {print_expression(inner_count)}"
        tile_indices[axis] = f"{quotient} % {print_expression(counts[i])}" if i else quotient
    if (group_size := plan.swizzle_group_size) and len(axes) > 1 and tuple(axes[-2:]) == plan.grid_axes[-2:]:
        row_count, column_count = map(print_expression, counts[-2:])
        printer.emit_line(f"matrix_tile = {tile} % ({row_count} * {column_count})")
        printer.emit_line(f"group_start = matrix_tile // ({group_size} * {column_count}) * {group_size}")
        printer.emit_line(f"group_rows = tl.minimum({row_count} - group_start, {group_size})")
        printer.emit_line(f"group_tile = matrix_tile - group_start * {column_count}")
        tile_indices[axes[-2]] = "(group_start + group_tile % group_rows)"
        tile_indices[axes[-1]] = f"(group_tile // group_rows + group_tile % group_rows) % {column_count}"
    for axis, tile_index in tile_indices.items():
        start = tile_index if printer.tiles[axis] == 1 else f"{tile_index} * {printer.tiles[axis]}"
        printer.bind_axis(axis, names[axis], start, printer.get_axis_end(axis))
