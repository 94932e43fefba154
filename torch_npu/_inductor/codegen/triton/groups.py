"""The map from program ids to the tiles of a grouped matmul, whose row offsets are read on the device.

The rows after the last offset form one more group, so that an epilogue covers every row. Offsets are clamped, so that
invalid ones cause no access outside a tensor.
"""

import contextlib
from collections.abc import Iterator, Sequence

import sympy
import torch
from torch.utils._sympy.functions import Min

from ..ir import sizes
from ..ir.analysis import count_active_groups
from ..ir.nodes import Axis, GroupIndex, Load
from ..planning.plan import count_tiles, next_power_of_two
from .grid import Grid, bind_grid_axes, count_axis_tiles, print_expression
from .loops import LoopEmitter
from .signature import get_triton_type
from .statements import Variable


class _GroupedGrid:
    def __init__(self, printer: LoopEmitter, group: GroupIndex, tiled_axes: Sequence[Axis]) -> None:
        self.printer, self.group = printer, group
        self.other_axes = [axis for axis in tiled_axes if axis is not group.row]
        self.column_tile_count = sympy.prod((count_axis_tiles(printer, x) for x in self.other_axes), sympy.S.One)
        self.row_tile, self.row_count = printer.tiles[group.row], printer.signature.get_size(group.row.size)
        # Each group has at most one partial tile, and each tile at least one row.
        max_row_tile_count = Min(sizes.ceil_div(self.row_count, self.row_tile) + group.count, self.row_count)
        self.tile_count = max_row_tile_count * self.column_tile_count
        row_tile_count = max(count_tiles(printer.tiles, [group.row]), count_active_groups(group))
        self.tile_count_hint = row_tile_count * count_tiles(printer.tiles, self.other_axes)
        assert isinstance(group.first_end, Load)
        self.offsets = printer.signature.get_pointer_name(group.first_end.buffer)

    def _clamp(self, offset: str, minimum: str = "0") -> str:
        offset += f".to({get_triton_type(self.printer.index_type)})"
        return f"tl.minimum(tl.maximum({offset}, {minimum}), {self.row_count})"

    def _bind_tile(self, row_tile_index: str, column_tile_index: str) -> None:
        """The variables `group`, `group_start` and `group_end` must be defined."""
        printer, row = self.printer, self.group.row
        printer.bind(self.group, Variable("group", (), printer.scope))
        end = printer.to_value(Variable("group_end", (), printer.scope), printer.index_type)
        printer.bind_axis(row, printer.names[row], f"group_start + {row_tile_index} * {self.row_tile}", end)
        bind_grid_axes(printer, printer.plan, self.other_axes, printer.names, f"({column_tile_index})")

    @contextlib.contextmanager
    def emit_search(self) -> Iterator[Grid]:
        """Each program has one tile, and finds its group by a prefix sum. Surplus programs do nothing."""
        printer, count, columns = self.printer, self.group.count, print_expression(self.column_tile_count)
        ends = f"tl.load({self.offsets} + groups, groups < {count}, other={sizes.INT32_MAX})"
        starts = f"tl.load({self.offsets} + groups - 1, (groups > 0) & (groups <= {count}), other=0)"
        printer.scope.execution_count = self.tile_count_hint
        for line in (
            "tile = tl.program_id(0)" + ".to(tl.int64)" * (printer.index_type == torch.int64),
            f"groups = tl.arange(0, {next_power_of_two(count + 1)})",
            f"starts = {self._clamp(starts)}",
            f"ends = tl.where(groups <= {count}, {self._clamp(ends, 'starts')}, starts)",
            f"row_tile_counts = tl.cdiv(ends - starts, {self.row_tile})",
            f"is_earlier = tl.cumsum(row_tile_counts, 0) <= tile // {columns}",
            "group = tl.sum(is_earlier.to(tl.int32), 0)",
        ):
            printer.emit_line(line)
        with printer.emit_block(f"if group <= {count}:"):
            printer.emit_line(f"row_tile = tile // {columns} - tl.sum(tl.where(is_earlier, row_tile_counts, 0), 0)")
            printer.emit_line("group_start = tl.sum(tl.where(groups == group, starts, 0), 0)")
            printer.emit_line("group_end = tl.sum(tl.where(groups == group, ends, 0), 0)")
            self._bind_tile("row_tile", f"tile % {columns}")
            yield Grid(self.tile_count, self.tile_count_hint, False, self.tile_count, None, {})

    @contextlib.contextmanager
    def emit_loop(self, program_count: int) -> Iterator[Grid]:
        """Each program visits every group. Their tiles are assigned round-robin, in scalar arithmetic."""
        printer, count, index_type = self.printer, self.group.count, get_triton_type(self.printer.index_type)
        printer.scope.execution_count = program_count
        printer.emit_line(f"first_tile = tl.program_id(0).to({index_type})")
        printer.emit_line(f"group_start = tl.full([], 0, {index_type})")
        with printer.emit_block(f"for group in range({count + 1}):"):
            offset = self._clamp(f"tl.load({self.offsets} + tl.minimum(group, {count - 1}))", "group_start")
            printer.emit_line(f"group_end = tl.where(group < {count}, {offset}, {self.row_count})")
            printer.emit_line(f"row_tile_count = tl.cdiv(group_end - group_start, {self.row_tile})")
            printer.emit_line(f"tile_count = row_tile_count * {print_expression(self.column_tile_count)}")
            header = f"for tile in range(first_tile, tile_count, {program_count}):"
            with printer.emit_block(header, self.tile_count_hint / program_count):
                self._bind_tile("tile % row_tile_count", "tile // row_tile_count")
                yield Grid(sympy.Integer(program_count), program_count, True, self.tile_count, program_count, {})
            step = f"{program_count} - tile_count % {program_count}"
            printer.emit_line(f"first_tile = (first_tile + {step}) % {program_count}")
            printer.emit_line("group_start = group_end")


def emit_grouped_tile_loop(
    printer: LoopEmitter, group: GroupIndex, tiled_axes: Sequence[Axis]
) -> contextlib.AbstractContextManager[Grid]:
    """Bind `group` and the indices along `tiled_axes` for each tile of this program."""
    grid, program_count = _GroupedGrid(printer, group, tiled_axes), printer.plan.max_programs
    return grid.emit_loop(program_count) if program_count else grid.emit_search()
