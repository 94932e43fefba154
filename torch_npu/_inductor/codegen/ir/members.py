"""The placeholders through which one kernel stands for several, its members, that differ only in buffers and numbers.

A query about an expression of placeholders holds only if it holds for every member, and its hint is the first member's.
"""

from dataclasses import dataclass, field

import sympy

from .nodes import Buffer


class MemberInteger(sympy.Dummy):
    """A size, stride, offset or constant that has the value `values[i]` in member `i`."""

    values: tuple[sympy.Expr, ...]

    def __new__(cls, values: tuple[sympy.Expr, ...]) -> "MemberInteger":
        is_nonnegative = all(value.is_nonnegative for value in values)
        symbol = super().__new__(cls, "m", integer=True, **({"nonnegative": True} if is_nonnegative else {}))
        symbol.values = values
        return symbol


@dataclass(frozen=True)
class MemberBuffer(Buffer):
    """A buffer that is `values[i]` in member `i`. That of a `HostScalar` may also hold floating-point constants."""

    values: tuple[Buffer | float, ...] = field(hash=False)


def get_member_values(expr: sympy.Basic) -> list[sympy.Basic]:
    """Return the value of `expr` in each member, or nothing if it has no `MemberInteger`."""
    symbols = [symbol for symbol in expr.free_symbols if isinstance(symbol, MemberInteger)]
    rows = list(zip(*(symbol.values for symbol in symbols), strict=True))
    values = {row: expr.xreplace(dict(zip(symbols, row))) for row in set(rows)}
    return [values[row] for row in rows]


def get_distinct_values(expr: sympy.Basic) -> list[sympy.Basic]:
    """Return the distinct values of `expr` among the members, the first member's first. It has at least one."""
    return list(dict.fromkeys(get_member_values(expr))) or [expr]
