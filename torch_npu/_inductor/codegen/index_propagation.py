"""Decides when Inductor may replace an operation on indices by a sympy expression.

Sympy computes with unbounded integers and exact reals. Tensors wrap, round, and truncate a remainder toward zero.
"""

from collections.abc import Mapping, Sequence

import sympy
import torch
from torch._inductor.index_propagation import IndexPropagation, TypedExpr
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from .ir import sizes
from .passes.value_ranges import get_type_range, get_upper_bound


def _fits_dtype(value: TypedExpr, ranges: Mapping[sympy.Symbol, sympy.Expr]) -> bool:
    """Return whether `value.dtype` represents `value.expr`. `ranges` holds the length of each loop variable."""
    if value.is_constant():  # `TypedExpr` has wrapped it
        return True
    bounds = {}
    for symbol in value.expr.free_symbols:
        size = sympy.sympify(ranges.get(symbol, symbol))
        # Only a huge coefficient overflows int64, so the size hints decide, without a guard.
        upper = sizes.get_hint(size) if value.dtype == torch.int64 else get_upper_bound(size)
        if upper is None:
            return False
        bounds[symbol] = ValueRanges(0, max(upper - (symbol in ranges), 0))
    actual, (low, high) = bound_sympy(value.expr, bounds), get_type_range(value.dtype)
    return bool(low <= actual.lower and actual.upper <= high)


def is_exact(handler: IndexPropagation, name: str, operands: Sequence[TypedExpr], result: TypedExpr) -> bool:
    """Return whether `result` has the value that the operation `name` computes from `operands` on tensors."""
    if any(value.dtype.is_floating_point for value in (*operands, result)):
        return False
    if name in ("mod", "remainder", "floordiv"):
        dividend, divisor = (sympy.sympify(operand.expr) for operand in operands)
        if not handler.statically_true(divisor > 0) or (
            name != "floordiv" and not handler.statically_true(dividend >= 0)
        ):
            return False
    ranges = handler.loop_ranges | handler.indirect_var_ranges
    return all(_fits_dtype(value, ranges) for value in (*operands, result))
