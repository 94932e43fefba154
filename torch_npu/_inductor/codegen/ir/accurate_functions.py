"""fp32 forms of the functions that Ascend's library gets wrong: by cancellation, or for zeros and infinities."""

import math
from collections.abc import Callable

import torch

from . import ops
from .decompositions import copysign, polynomial, signbit
from .nodes import Const, Value
from .ops import abs_, add, and_, div, eq, exp, ge, gt, log, lt, mul, ne, neg, op, or_, sqrt, sub, where, xor


def _log1p(x: Value) -> Value:
    """The factor x / ((1 + x) - 1) cancels the rounding error of 1 + x."""
    shifted = add(x, 1.0)
    rounded = sub(shifted, 1.0)
    return where(eq(rounded, 0.0), x, mul(log(shifted), where(eq(rounded, x), 1.0, div(x, rounded))))


def one_plus_tanh(x: Value) -> Value:
    return div(2.0, add(exp(mul(x, -2.0)), 1.0))


def _tanh(x: Value) -> Value:
    # A minimax fit of tanh(x) / x for |x| <= 0.5.
    series = mul(polynomial(mul(x, x), 1.0, -0.333331439, 0.133258789, -0.053045492, 0.017241486), x)
    return where(lt(abs_(x), 0.5), series, sub(one_plus_tanh(x), 1.0))


def _expm1(x: Value) -> Value:
    series = mul(x, polynomial(x, *(1 / math.factorial(n) for n in range(1, 9))))
    return where(lt(abs_(x), 0.5), series, sub(exp(x), 1.0))


def _sinh(x: Value) -> Value:
    series = mul(x, polynomial(mul(x, x), *(1 / math.factorial(n) for n in range(1, 12, 2))))
    sqrt_exp = exp(mul(x, 0.5))  # exp(x) itself overflows before the result does
    return where(lt(abs_(x), 1.0), series, sub(mul(mul(sqrt_exp, 0.5), sqrt_exp), div(div(0.5, sqrt_exp), sqrt_exp)))


def _cosh(x: Value) -> Value:
    sqrt_exp = exp(mul(abs_(x), 0.5))
    return add(mul(mul(sqrt_exp, 0.5), sqrt_exp), div(div(0.5, sqrt_exp), sqrt_exp))


def _asinh(x: Value) -> Value:
    magnitude, square = abs_(x), mul(x, x)
    result_by_log1p = op("log1p", add(magnitude, div(square, add(sqrt(add(square, 1.0)), 1.0))))
    result = where(gt(magnitude, 1e8), add(log(magnitude), math.log(2)), result_by_log1p)
    return where(lt(x, 0), neg(result), result)


def _acosh(x: Value) -> Value:
    excess = sub(x, 1.0)
    result_by_log1p = op("log1p", add(excess, mul(sqrt(excess), sqrt(add(x, 1.0)))))
    return where(gt(x, 1e8), add(log(x), math.log(2)), result_by_log1p)


def _atanh(x: Value) -> Value:
    return mul(sub(op("log1p", x), op("log1p", neg(x))), 0.5)


def _atan(x: Value) -> Value:
    magnitude = abs_(x)
    reduced = ops.minimum(magnitude, div(1.0, magnitude))
    # A minimax fit of atan(t) / t for t in [0, 1], within 2e-8.
    low = (1.0, -0.333331527, 0.199937728, -0.142110551, 0.106660035)
    high = (-0.0755221164, 0.0432118265, -0.016367905, 0.00292068604)
    angle = mul(polynomial(mul(reduced, reduced), *low, *high), reduced)
    return copysign(where(gt(magnitude, 1.0), sub(math.pi / 2, angle), angle), x)


def _asin(x: Value) -> Value:
    return op("atan", div(x, sqrt(mul(sub(1.0, x), add(x, 1.0)))))


def _acos(x: Value) -> Value:
    return mul(op("atan", sqrt(div(sub(1.0, x), add(x, 1.0)))), 2.0)


def _hypot(a: Value, b: Value) -> Value:
    large, small = ops.maximum(abs_(a), abs_(b)), ops.minimum(abs_(a), abs_(b))
    ratio = where(eq(large, 0), 0.0, div(small, large))
    return where(or_(ops.isinf(a), ops.isinf(b)), math.inf, mul(large, sqrt(add(mul(ratio, ratio), 1.0))))


def _atan2(y: Value, x: Value) -> Value:
    rise, run = abs_(y), abs_(x)
    slope = where(eq(rise, 0), ops.minimum(run, 0.0), where(eq(rise, run), 1.0, div(rise, run)))
    angle = op("atan", slope)
    return copysign(where(signbit(x), sub(math.pi, angle), angle), y)


def _split_significand(x: Value) -> tuple[Value, Value]:
    """Return two values of 12 bits each whose sum is `x`, so that their products are exact."""
    high = ops.bitcast(and_(ops.bitcast(x, torch.int32), -(1 << 12)), torch.float32)
    return high, sub(x, high)


def _subtract_nearest_multiple(a: Value, b: Value) -> Value:
    """Return a - n * b exactly, for an integer n near a / b. This is Dekker's product."""
    count = op("floor", div(a, b))
    (count_high, count_low), (b_high, b_low), product = _split_significand(count), _split_significand(b), mul(count, b)
    error = add(add(sub(mul(count_high, b_high), product), mul(count_high, b_low)), mul(count_low, b_high))
    return sub(sub(a, product), add(error, mul(count_low, b_low)))


def _fmod(a: Value, b: Value) -> Value:
    """Each step removes 22 bits of the quotient, so the result is exact if |a / b| < 2^44."""
    dividend, divisor = abs_(a), abs_(b)
    excess = _subtract_nearest_multiple(dividend, divisor)
    remainder = _subtract_nearest_multiple(abs_(excess), divisor)
    remainder = where(ge(remainder, divisor), sub(remainder, divisor), remainder)
    remainder = where(lt(excess, 0), neg(remainder), remainder)
    remainder = where(lt(remainder, 0), add(remainder, divisor), remainder)
    return where(lt(dividend, divisor), a, copysign(remainder, a))


def correct_power(result: Value, base: Value, exponent: Value) -> Value:
    """Replace the library's `result` where `base` is a zero or an infinity."""
    if isinstance(base, Const) and 0 < abs(base.value) < math.inf:
        return result
    is_zero, half = eq(base, 0), mul(exponent, 0.5)
    magnitude = where(xor(is_zero, gt(exponent, 0)), ops.const(math.inf, result.dtype), 0.0)
    is_odd = and_(eq(op("floor", exponent), exponent), ne(op("floor", half), half))
    limit = where(and_(signbit(base), is_odd), mul(magnitude, -1), magnitude)
    return where(and_(or_(is_zero, ops.isinf(base)), gt(abs_(exponent), 0)), limit, result)


# For example, the library's expm1 is `exp(x) - 1`, and its atan is off by 7e-6 near 0.
ACCURATE_DECOMPOSITIONS: dict[str, Callable[..., Value]] = {
    "expm1": _expm1,
    "log1p": _log1p,
    "tanh": _tanh,
    "sinh": _sinh,
    "cosh": _cosh,
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": _atanh,
    "tan": lambda x: div(op("sin", x), op("cos", x)),
    "atan": _atan,
    "asin": _asin,
    "acos": _acos,
    "atan2": _atan2,
    "fmod": _fmod,
    "hypot": _hypot,
    "trunc": lambda x: where(lt(x, 0), op("ceil", x), op("floor", x)),
    "log10": lambda x: mul(log(x), 1 / math.log(10)),
}
