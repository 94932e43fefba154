"""Prints the tile IR as text, for logs and error messages."""

import sympy

from .nodes import Address, Axes, AxisOp, Const, HostScalar, Index, Kernel, Load, Op, Param, Reduce, Store, Value


class KernelListing:
    """One line for each value and store. The text is built lazily."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel

    def print_lines(self) -> dict[Value | Store, str]:
        self._axis_names = {axis: sympy.Symbol(f"a{i}") for i, axis in enumerate(self.kernel.axes)}
        self._names = {value: f"%{i}" for i, value in enumerate(self.kernel.values)}
        lines: dict[Value | Store, str] = {
            value: f"{name}: {str(value.dtype).removeprefix('torch.')} = {self._print_value(value)}"
            for value, name in self._names.items()
        }
        for store in self.kernel.stores:
            action = f"{'add' if store.atomic else 'store'} {self._names[store.value]}"
            lines[store] = f"{action} to {self._print_access(store)} for {self._print_axes(store.axes)}"
        return lines

    def __str__(self) -> str:
        return "\n".join(self.print_lines().values())

    def _print_axes(self, axes: Axes) -> str:
        return ", ".join(f"{name} < {axis.size}" for axis, name in self._axis_names.items() if axis in axes)

    def _print_address(self, address: Address) -> str:
        gathers = "".join(f" + {self._names[index]}*{stride}" for index, stride in address.gathers)
        return f"{address.index.xreplace(self._axis_names)}{gathers}"

    def _print_access(self, access: Load | Store) -> str:
        condition = f" if {self._names[access.mask]}" if access.mask else ""
        return f"{access.buffer.name}[{self._print_address(access.address)}]{condition}"

    def _print_value(self, value: Value) -> str:
        match value:
            case Load():
                return f"load {self._print_access(value)}"
            case Const():
                return repr(value.value)
            case Index():
                return str(value.expr.xreplace(self._axis_names))
            case Param():
                return value.name
            case HostScalar():
                return f"{value.buffer.name}.item()"
            case Op(name=name) | Reduce(kind=name):
                pass
            case _:
                name = type(value).__name__.lower()
        call = f"{name}({', '.join(self._names[operand] for operand in value.inputs)})"
        return f"{call} over {self._print_axes(value.over)}" if isinstance(value, AxisOp) else call
