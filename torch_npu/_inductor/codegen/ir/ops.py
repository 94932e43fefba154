"""The IR's pointwise operations, and builders that promote types and fold constants.

Half types exist only in memory and as dot operands: a builder computes in fp32.
"""

import math
import operator
from collections.abc import Callable, Iterable, Iterator
from functools import partial, reduce
from typing import Any

import numpy
import sympy
import torch

from .nodes import Assert, Const, Index, Load, Op, ScaledDot, Value

Operand = Value | bool | int | float
HALF_TYPES = (torch.float16, torch.bfloat16)

COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
FLOAT_FUNCTIONS = {
    **dict.fromkeys(("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "lgamma"), 1),
    **dict.fromkeys(("sin", "cos", "tan", "asin", "acos", "atan", "erf", "erfc", "erfinv"), 1),
    **dict.fromkeys(("sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "floor", "ceil", "trunc", "round"), 1),
    # `div` has an error of up to 2 ULP; `div_rn` is correctly rounded.
    **dict.fromkeys(("div", "div_rn", "pow", "atan2", "hypot", "nextafter", "fmod"), 2),
}
# Each operation's number of arguments.
SIGNATURES = {
    **FLOAT_FUNCTIONS,
    **dict.fromkeys(COMPARISONS, 2),
    **dict.fromkeys(("neg", "abs", "not", "cast", "bitcast"), 1),
    **dict.fromkeys(("add", "sub", "mul", "and", "or", "xor", "shl", "shr"), 2),
    **dict.fromkeys(("maximum", "minimum"), 2),  # they propagate NaN
    **dict.fromkeys(("truncdiv", "rem"), 2),  # integers, as in C
    "where": 3,
    "checked": 2,  # (value, condition): the value, after asserting the condition
}
_BOOL_EQUIVALENTS = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and", "ne": "xor", "sub": "xor"}
_CONSTANT_FOLDERS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in (*COMPARISONS, "add", "sub", "mul", "neg", "abs", "xor")},
    "and": operator.and_,
    "or": operator.or_,
}


def get_compute_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALF_TYPES else dtype


def const(value: bool | int | float, dtype: torch.dtype) -> Const:
    if dtype.is_floating_point:
        return Const(dtype, float(value))
    if dtype == torch.bool:
        return Const(dtype, bool(value))
    info = torch.iinfo(dtype)
    integer = int(value) if math.isfinite(value) else info.min
    return Const(dtype, (integer - info.min) % (1 << info.bits) + info.min)


TRUE, FALSE = const(True, torch.bool), const(False, torch.bool)


def index(expr: sympy.Expr | int, dtype: torch.dtype = torch.int64) -> Value:
    return const(int(expr), dtype) if isinstance(expr, int | sympy.Integer) else Index(dtype, expr)


def lowest(dtype: torch.dtype) -> Const:
    return const(-math.inf if dtype.is_floating_point else dtype != torch.bool and torch.iinfo(dtype).min, dtype)


def highest(dtype: torch.dtype) -> Const:
    return const(math.inf if dtype.is_floating_point else dtype == torch.bool or torch.iinfo(dtype).max, dtype)


def is_op(value: Value, *names: str) -> bool:
    return isinstance(value, Op) and value.name in names


def is_lossless_cast(target_dtype: torch.dtype, source_dtype: torch.dtype) -> bool:
    """Return whether a cast from `source_dtype` to `target_dtype` preserves every value."""
    if source_dtype == torch.bool or target_dtype == source_dtype:
        return True
    if target_dtype.is_floating_point != source_dtype.is_floating_point:
        return source_dtype.itemsize == 1
    return target_dtype.itemsize > source_dtype.itemsize and (target_dtype.is_signed or not source_dtype.is_signed)


def cast(value: Value, dtype: torch.dtype) -> Value:
    if value.dtype == dtype:
        return value
    if isinstance(value, Const):
        is_half = dtype in HALF_TYPES
        return const(_round_to_dtype(value.value, dtype) if is_half else value.value, dtype)
    if isinstance(value, Op) and value.name == "cast" and is_lossless_cast(value.dtype, value.args[0].dtype):
        return cast(value.args[0], dtype)
    if dtype == torch.bool:
        return ne(value, 0)
    return Op(dtype, "cast", (value,))


def _round_to_dtype(number: float, dtype: torch.dtype) -> float:
    with torch.utils._python_dispatch._disable_current_modes():
        return float(torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype))


def widen(value: Value) -> Value:
    return cast(value, get_compute_type(value.dtype))


def bitcast(value: Value, dtype: torch.dtype) -> Value:
    return value if value.dtype == dtype else Op(dtype, "bitcast", (value,))


def _promote(operands: Iterable[Operand], to_float: bool = False) -> tuple[Value, ...]:
    operands = tuple(operands)
    dtypes = {get_compute_type(x.dtype) for x in operands if isinstance(x, Value)}
    if to_float or any(isinstance(x, float) for x in operands):
        dtypes.add(torch.float32)
    elif dtypes <= {torch.bool} and any(type(x) is int for x in operands):
        dtypes.add(torch.int32)
    dtype = reduce(torch.promote_types, dtypes)
    return tuple(cast(x, dtype) if isinstance(x, Value) else const(x, dtype) for x in operands)


def _is_constant(value: Value, number: float) -> bool:
    return isinstance(value, Const) and value.value == number


def _simplify_binary(name: str, a: Value, b: Value) -> Value | None:
    """Return the result of the operation `name` if an algebraic identity of `b` gives it, and otherwise None."""
    is_integral = not a.dtype.is_floating_point
    if name in ("mul", "div", "truncdiv") and _is_constant(b, 1):
        return a
    if name in ("sub", "or", "xor", "shl", "shr") and b is const(0, b.dtype):
        return a
    if name == "add" and _is_constant(b, 0) and (is_integral or b is const(-0.0, b.dtype)):
        return a
    if name in ("mul", "and") and is_integral and _is_constant(b, 0):
        return b
    if name in ("maximum", "minimum") and a is b:
        return a
    if name in ("and", "or") and (b is TRUE or a is b):
        return a if name == "and" else b
    return None


def op(name: str, *operands: Operand) -> Value:
    if name == "where":
        return where(*operands)
    args = _promote(operands, to_float=name in FLOAT_FUNCTIONS)
    if args[0].dtype == torch.bool:
        name = _BOOL_EQUIVALENTS.get(name, name)
        if name not in ("and", "or", "xor", "not"):
            result = op(name, *(cast(arg, torch.int32) for arg in args))
            return cast(result, torch.bool)
    dtype = torch.bool if name in COMPARISONS else args[0].dtype
    if all(isinstance(arg, Const) for arg in args):
        numbers = [arg.value for arg in args if isinstance(arg, Const)]
        if name in _CONSTANT_FOLDERS:
            with numpy.errstate(all="ignore"):
                typed = map(numpy.float32, numbers) if args[0].dtype == torch.float32 else numbers
                return const(_CONSTANT_FOLDERS[name](*typed), dtype)
        if name == "not":
            return const(not numbers[0] if dtype == torch.bool else ~int(numbers[0]), dtype)
    if name in ("maximum", "minimum") and all(isinstance(arg, Const) and arg.value == arg.value for arg in args):
        return const((max if name == "maximum" else min)(arg.value for arg in args if isinstance(arg, Const)), dtype)
    if (
        name in ("add", "sub", "mul")
        and dtype == torch.int64
        and isinstance(args[0], Index)
        and isinstance(args[1], Const)
    ):
        return index(sympy.expand(_CONSTANT_FOLDERS[name](args[0].expr, args[1].value)))
    if len(args) == 2:
        if name in ("add", "mul", "and", "or", "xor") and isinstance(args[0], Const):
            args = args[::-1] if not isinstance(args[1], Const) or _simplify_binary(name, *args) is None else args
        if simplified := _simplify_binary(name, *args):
            return simplified
    return Op(dtype, name, args)


def where(condition: Operand, a: Operand, b: Operand) -> Value:
    assert isinstance(condition, Value)
    condition = cast(condition, torch.bool)
    a, b = _promote((a, b))
    if isinstance(condition, Const) or a is b:
        return b if condition is FALSE else a
    if a.dtype == torch.bool:
        return or_(and_(condition, a), and_(not_(condition), b))
    return Op(a.dtype, "where", (condition, a, b))


def checked(value: Value, condition: Value, message: str, operators: tuple[str, ...]) -> Value:
    return value if condition is TRUE else Assert(value.dtype, "checked", (value, condition), message, operators)


add, sub, mul, div, neg = (partial(op, name) for name in ("add", "sub", "mul", "div", "neg"))
eq, ne, lt, le, gt, ge = (partial(op, name) for name in COMPARISONS)
and_, or_, xor, not_, abs_ = (partial(op, name) for name in ("and", "or", "xor", "not", "abs"))
maximum, minimum, exp, log, sqrt = (partial(op, name) for name in ("maximum", "minimum", "exp", "log", "sqrt"))


def isnan(x: Value) -> Value:
    return ne(x, x) if x.dtype.is_floating_point else FALSE


def isinf(x: Value) -> Value:
    return eq(abs_(x), math.inf) if x.dtype.is_floating_point else FALSE


def all_of(conditions: Iterable[Value]) -> Value:
    return reduce(and_, [TRUE, *conditions])


def get_conjuncts(condition: Value) -> Iterator[Value]:
    if isinstance(condition, Op) and condition.name == "and":
        for arg in condition.args:
            yield from get_conjuncts(arg)
    elif condition is not TRUE:
        yield condition


def fold_constants(value: Value) -> Value:
    """Rebuild `value` with the builders, which fold its constant operands."""
    if isinstance(value, Index):
        return index(value.expr, value.dtype) if value.expr.is_Integer else value
    if isinstance(value, Load) and isinstance(value.mask, Const):
        return Load(value.dtype, value.buffer, value.address) if value.mask.value else const(0, value.dtype)
    if not isinstance(value, Op) or value.name == "bitcast":
        return value
    if value.name == "cast":
        return cast(value.args[0], value.dtype)
    if isinstance(value, Assert):
        return checked(value.args[0], value.args[1], value.message, value.operators)
    return op(value.name, *value.args)


def expand_scaled_dot(value: Value) -> Value | None:
    """Replace a `ScaledDot` by pointwise operations. This is a rule for `transform`."""
    if not isinstance(value, ScaledDot):
        return None
    scaled = mul(value.dot, value.alpha)
    return scaled if _is_constant(value.beta, 0) else add(scaled, mul(value.bias, value.beta))
