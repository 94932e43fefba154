"""The axis order of a kernel that assembles short rows from columns, as a `stack` along the last axis does."""

from ..ir.nodes import Axis, Kernel, Scan

MAX_COLUMN_COUNT = 32


def order_columns_first(kernel: Kernel, axis_order: tuple[Axis, ...]) -> tuple[Axis, ...]:
    """Exchange the last two axes if most loads are columns. The store then transposes the tile.

    On Ascend, broadcasting a column along the last axis takes several instructions per row.
    """
    if len(axis_order) < 2 or any(isinstance(value, Scan) for value in kernel.values):
        return axis_order
    *outer_axes, row_axis, column_axis = axis_order
    if not (column_axis.size.is_Integer and column_axis.size <= MAX_COLUMN_COUNT):
        return axis_order
    is_column = [column_axis not in load.axes for load in kernel.loads if row_axis in load.axes]
    column_count = sum(is_column)
    if 2 * column_count <= max(len(is_column), column_axis.size, 4):
        return axis_order
    return (*outer_axes, column_axis, row_axis)
