"""Queries about sizes, which may be symbolic."""

import math
from collections.abc import Iterable

import sympy
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._sympy.functions import FloorDiv

from .members import get_distinct_values
from .nodes import Axis, to_affine

INT32_MAX = 2**31 - 1


def get_hint(expr: sympy.Expr | int) -> int:
    """Return a typical value of `expr`. Heuristics may depend on it, but correctness must not."""
    if isinstance(expr, int | sympy.Integer):
        return int(expr)
    return int(V.graph.sizevars.optimization_hint(get_distinct_values(expr)[0]))


def count_elements(axes: Iterable[Axis]) -> int:
    """Return the product of the size hints of `axes`, counting one split of a split axis."""
    return math.prod(get_hint(axis.split_size if axis.split_size is not None else axis.size) for axis in axes)


def is_statically_true(condition: sympy.Basic | bool) -> bool:
    """Return whether `condition` holds at every size. It adds no guard."""
    if isinstance(condition, bool) or condition in (sympy.true, sympy.false):
        return bool(condition)
    return all(V.graph.sizevars.statically_known_true(x) for x in get_distinct_values(condition))


def is_statically_equal(a: sympy.Expr, b: sympy.Expr) -> bool:
    return a == b or sympy.expand(a - b) == 0


def divide_exactly(a: sympy.Expr, b: sympy.Expr | int) -> sympy.Expr | None:
    """Return `a / b` if it is an integer at every size, and otherwise None."""
    if b == 0:
        return None
    quotient = a / b
    if not quotient.is_integer and quotient.free_symbols and quotient.has(sympy.Add):
        quotient = sympy.cancel(quotient)
    return quotient if quotient.is_integer else None


def is_multiple(a: sympy.Expr, b: int) -> bool:
    return divide_exactly(a, b) is not None or (
        bool(a.free_symbols)
        and all(V.graph.sizevars.statically_known_multiple_of(x, b) for x in get_distinct_values(a))
    )


def ceil_div(a: sympy.Expr, b: sympy.Expr | int) -> sympy.Expr:
    return FloorDiv(a + b - 1, sympy.sympify(b))


def guard_leq(expr: sympy.Expr, limit: int) -> bool:
    """Return whether `expr <= limit`. Add a guard if that holds for the size hints but not statically."""
    if is_statically_true(expr <= limit):
        return True
    values = get_distinct_values(expr)
    if any(free_unbacked_symbols(x) or get_hint(x) > limit for x in values):
        return False
    return all(V.graph.sizevars.guard_or_false(sympy.Le(x, limit)) for x in values)


def guard_equals(a: sympy.Expr, b: sympy.Expr | int) -> bool:
    """Return whether `a == b`. Add a guard if the result depends on the size hints."""
    return all(V.graph.sizevars.guard_or_false(x) for x in get_distinct_values(sympy.Eq(a, b)))


def get_index_range(expr: sympy.Expr) -> tuple[sympy.Expr, sympy.Expr] | None:
    """Return the minimum and maximum of `expr`, or None if it is not affine or the sign of a stride is unknown."""
    offset, strides, non_affine = to_affine(expr)
    if non_affine != 0:
        return None
    low = high = offset
    for axis, stride in strides.items():
        if is_statically_true(stride >= 0):
            high += stride * (axis.size - 1)
        elif is_statically_true(stride <= 0):
            low += stride * (axis.size - 1)
        else:
            return None
    return sympy.expand(low), sympy.expand(high)
