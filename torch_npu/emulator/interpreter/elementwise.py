"""Elementwise operations."""

import operator
from collections.abc import Callable

import numpy as np

from . import libdevice
from .ttir import Operation
from .values import (
    COMPUTE_DTYPES,
    NARROW_FLOATS,
    STORAGE_DTYPES,
    Value,
    convert,
    convert_directed,
    decode,
    encode,
    float_to_int,
    view_unsigned,
)

type Function = Callable[..., Value]


def _wrap_unsigned(function: Function) -> Function:
    return lambda x, y: function(view_unsigned(x), view_unsigned(y)).view(x.dtype)


def _divide_towards_zero(x: Value, y: Value) -> Value:
    quotient = x // y
    return quotient + ((quotient < 0) & (quotient * y != x))


# Python operators are much faster than ufuncs on scalars, which dominate index arithmetic.
_INTEGER_FUNCTIONS: dict[str, Function] = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    "arith.andi": operator.and_,
    "arith.ori": operator.or_,
    "arith.xori": operator.xor,
    "arith.shli": operator.lshift,
    "arith.shrsi": operator.rshift,
    "arith.shrui": _wrap_unsigned(operator.rshift),
    "arith.divsi": _divide_towards_zero,
    "arith.divui": _wrap_unsigned(operator.floordiv),
    "arith.remsi": np.fmod,
    "arith.remui": _wrap_unsigned(operator.mod),
    "arith.maxsi": np.maximum,
    "arith.minsi": np.minimum,
    "arith.maxui": _wrap_unsigned(np.maximum),
    "arith.minui": _wrap_unsigned(np.minimum),
    "math.absi": np.abs,
    "tt.mulhiui": libdevice.multiply_high,
}
_BOOL_FUNCTIONS: dict[str, Function] = {"arith.addi": operator.xor, "arith.subi": operator.xor}
_FLOAT_FUNCTIONS: dict[str, Function] = {
    "arith.addf": operator.add,
    "arith.subf": operator.sub,
    "arith.mulf": operator.mul,
    "arith.divf": operator.truediv,
    "arith.remf": np.fmod,
    "arith.negf": operator.neg,
    "arith.maximumf": np.maximum,
    "arith.minimumf": np.minimum,
    "arith.maxnumf": np.fmax,
    "arith.minnumf": np.fmin,
    "math.absf": np.abs,
    "tt.precise_divf": operator.truediv,
    "tt.precise_sqrt": np.sqrt,
}
_RELATIONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_NEGATED_RELATIONS = {"eq": "ne", "ne": "eq", "lt": "ge", "le": "gt", "gt": "le", "ge": "lt"}


def get_arithmetic_function(name: str, element: str) -> Function | None:
    if name in _INTEGER_FUNCTIONS:
        return _BOOL_FUNCTIONS.get(name, _INTEGER_FUNCTIONS[name]) if element == "i1" else _INTEGER_FUNCTIONS[name]
    if name in _FLOAT_FUNCTIONS:
        function = _FLOAT_FUNCTIONS[name]
        return (lambda *operands: convert(function(*operands), element)) if element in NARROW_FLOATS else function
    if name.startswith("math."):
        return libdevice.get_function(name.removeprefix("math."), element)
    return None


def _as_signed(x: Value) -> Value:
    return -x.astype(np.int8) if x.dtype == bool else x


def _build_integer_comparison(op: Operation) -> Function:
    relation = _RELATIONS[op.keyword[-2:]]
    if op.keyword.startswith("u"):
        return lambda x, y: relation(view_unsigned(x), view_unsigned(y))
    return (lambda x, y: relation(_as_signed(x), _as_signed(y))) if op.types[0].element == "i1" else relation


def _build_float_comparison(predicate: str) -> Function:
    if predicate in ("ord", "uno"):
        return lambda x, y: (np.isnan(x) | np.isnan(y)) == (predicate == "uno")
    if predicate == "one":
        return lambda x, y: (x < y) | (x > y)
    if predicate == "une" or predicate.startswith("o"):
        return _RELATIONS[predicate[1:]]
    negated = _build_float_comparison("o" + _NEGATED_RELATIONS[predicate[1:]])
    return lambda x, y: ~negated(x, y)


def _build_conversion(op: Operation) -> Function:
    element = op.types[-1].element
    if op.get_attribute("rounding") == "rtz":
        return lambda x: convert_directed(x, element, "rz")
    if op.name == "arith.extf" and element == "f32":
        return lambda x: x
    if op.name == "arith.trunci" and element == "i1":
        return lambda x: (x & 1) != 0
    read = view_unsigned if op.name in ("arith.extui", "arith.uitofp") else _as_signed
    return lambda x: convert(read(x), element)


def _build_float_to_int(op: Operation) -> Function:
    dtype = np.dtype(f"{'u' if op.name == 'arith.fptoui' else 'i'}{COMPUTE_DTYPES[op.types[-1].element].itemsize}")
    return lambda x: float_to_int(x, dtype)


def build_bitcast(op: Operation) -> Function:
    source, target = op.types[0].element, op.types[-1].element
    return lambda x: decode(encode(x, source).view(STORAGE_DTYPES[target]), target)


def _build_clamp(op: Operation) -> Function:
    if op.get_attribute("propagateNan") == "all":
        return lambda x, low, high: np.minimum(np.maximum(x, low), high)
    return lambda x, low, high: np.fmin(np.fmax(x, low), high)


def parse_constant(op: Operation) -> Value:
    literal = op.keyword.removeprefix("dense<").removesuffix(">")
    if literal in ("true", "false"):
        return np.bool_(literal == "true")
    element = op.types[0].element
    if element.startswith("i"):
        return COMPUTE_DTYPES[element].type(int(literal))
    if literal.startswith("0x"):
        stored = STORAGE_DTYPES[element]
        return decode(np.array(int(literal, 16), f"u{stored.itemsize}").view(stored), element)[()]
    return convert(np.float64(literal), element)[()]


BUILDERS: dict[str, Callable[[Operation], Function]] = {
    **{
        f"arith.{name}": _build_conversion
        for name in ("extf", "truncf", "extsi", "extui", "trunci", "sitofp", "uitofp", "index_cast")
    },
    "tt.fp_to_fp": _build_conversion,
    "arith.fptosi": _build_float_to_int,
    "arith.fptoui": _build_float_to_int,
    "arith.bitcast": build_bitcast,
    "arith.cmpi": _build_integer_comparison,
    "arith.cmpf": lambda op: _build_float_comparison(op.keyword),
    "tt.clampf": _build_clamp,
    "tt.extern_elementwise": lambda op: libdevice.get_function(op.get_attribute("symbol"), op.types[-1].element),
}
