"""Simplifies index expressions to affine form, and lowers the non-affine ones to operations."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce

import sympy
import torch
from torch.utils._sympy import functions as fn

from . import decompositions, ops, sizes
from .nodes import Axis, Index, Value, get_axes, to_affine

_DIVISIONS = (fn.FloorDiv, fn.ModularIndexing)


def _divmod(base: sympy.Expr, divisor: sympy.Expr) -> tuple[sympy.Expr, sympy.Expr] | None:
    """Return an affine quotient and remainder, or None if the ranges of the axes do not prove them."""
    quotient = remainder = sympy.S.Zero
    for term in sympy.Add.make_args(sympy.expand(base)):
        if term.is_Integer and divisor.is_Integer:
            quotient, remainder = quotient + term // divisor, remainder + term % divisor
        elif (exact_quotient := sizes.divide_exactly(term, divisor)) is not None:
            quotient += exact_quotient
        else:
            remainder += term
    bounds = sizes.get_index_range(remainder)
    if bounds and sizes.is_statically_true(bounds[0] >= 0) and sizes.is_statically_true(bounds[1] < divisor):
        return quotient, remainder
    return None


def _simplify_division(expr: sympy.Expr) -> sympy.Expr:
    base, divisor, *modulus = expr.args
    if not get_axes(base) or get_axes(divisor) or not (division := _divmod(base, divisor)):
        return expr
    if not modulus:
        return division[0]
    modulo = _divmod(division[0], modulus[0])
    return modulo[1] if modulo else fn.ModularIndexing(division[0], sympy.S.One, modulus[0])


def normalize(expr: sympy.Expr) -> sympy.Expr:
    """Return `expr` as a sum of terms, without the divisions that the ranges of the axes make redundant."""
    expr = sympy.sympify(expr)
    if not isinstance(expr, sympy.Expr) or expr.is_Atom:
        return expr
    if expr.has(sympy.Function):
        expr = expr.replace(fn.Identity, lambda inner: inner)
        expr = expr.replace(lambda e: isinstance(e, _DIVISIONS), _simplify_division)
    return _distribute(expr)


def _distribute(expr: sympy.Expr) -> sympy.Expr:
    return sympy.expand(expr, power_base=False, power_exp=False, log=False, multinomial=False, basic=False)


def build_contiguous_index(order: Sequence[Axis]) -> tuple[sympy.Expr, sympy.Expr]:
    """Return the index and the element count of a contiguous tensor whose dimensions are `order`."""
    index, count = sympy.S.Zero, sympy.S.One
    for axis in reversed(order):
        index, count = index + sympy.expand(axis * count), count * axis.size
    return index, count


def find_axis_splits(expr: sympy.Expr) -> Iterator[tuple[Axis, sympy.Expr]]:
    """Yield each `(axis, inner_size)` for which `split_axis` would remove a division from `expr`."""
    for division in sorted(expr.atoms(*_DIVISIONS), key=sympy.default_sort_key):
        base, divisor, *modulus = division.args
        for axis, stride in to_affine(sympy.expand(base)).strides.items():
            for period in (divisor, *(divisor * m for m in modulus)):
                inner = None if get_axes(period) else sizes.divide_exactly(period, abs(stride))
                if inner not in (None, 1) and sizes.divide_exactly(axis.size, inner) not in (None, 1):
                    yield axis, inner


_VARIADIC_OPS = {
    sympy.Add: "add",
    sympy.Mul: "mul",
    sympy.Max: "maximum",
    fn.Max: "maximum",
    sympy.Min: "minimum",
    fn.Min: "minimum",
    sympy.And: "and",
    sympy.Or: "or",
    sympy.Eq: "eq",
    sympy.Ne: "ne",
    sympy.Lt: "lt",
    sympy.Le: "le",
    sympy.Gt: "gt",
    sympy.Ge: "ge",
}
_BUILDERS_BY_NAME: dict[str, Callable[..., Value]] = {
    "FloorDiv": decompositions.floordiv,
    "CleanDiv": decompositions.truncdiv,
    "CeilDiv": lambda a, b: ops.neg(decompositions.floordiv(ops.neg(a), b)),
    "Mod": decompositions.remainder,
    "PythonMod": decompositions.remainder,
    "ModularIndexing": lambda a, b, m: decompositions.remainder(decompositions.floordiv(a, b), m),
    "Identity": lambda x: x,
    "Where": ops.where,
    "Abs": ops.abs_,
    "Not": ops.not_,
    "ToFloat": lambda x: ops.cast(x, torch.float32),
    "IntTrueDiv": ops.div,
    "FloatTrueDiv": ops.div,
    "TruncToInt": lambda x: ops.cast(x, torch.int64),
    **dict.fromkeys(
        ("FloorToInt", "floor"), lambda x: ops.cast(decompositions.DECOMPOSITIONS["floor"](x), torch.int64)
    ),
    **dict.fromkeys(
        ("CeilToInt", "ceiling"), lambda x: ops.cast(decompositions.DECOMPOSITIONS["ceil"](x), torch.int64)
    ),
}


def to_value(
    expr: sympy.Basic, bindings: Mapping[sympy.Symbol, Value], float_dtype: torch.dtype = torch.float32
) -> Value:
    """Return `expr` as operations on affine `Index` values. `bindings` maps symbols to their values."""
    if expr in bindings:
        return bindings[expr]
    if expr in (sympy.true, sympy.false):
        return ops.const(bool(expr), torch.bool)
    if isinstance(expr, sympy.Expr) and not expr.free_symbols & bindings.keys():
        if expr.is_integer and to_affine(expr).non_affine == 0:
            return ops.index(expr)
        if not get_axes(expr):
            return ops.const(float(expr), float_dtype) if expr.is_number else Index(float_dtype, expr)
    if isinstance(expr, sympy.Pow) and expr.exp.is_Integer:
        product = reduce(ops.mul, [to_value(expr.base, bindings, float_dtype)] * abs(int(expr.exp)))
        return product if expr.exp > 0 else ops.div(1.0, product)
    args = [to_value(arg, bindings, float_dtype) for arg in expr.args]
    if type(expr) in _VARIADIC_OPS:
        return reduce(lambda a, b: ops.op(_VARIADIC_OPS[type(expr)], a, b), args)
    return _BUILDERS_BY_NAME[type(expr).__name__](*args)
