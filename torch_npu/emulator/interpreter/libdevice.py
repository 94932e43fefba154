"""The math library's functions, by the symbols that Triton calls. Even "fast" ones have full precision."""

import functools
import math
import re
from collections.abc import Callable

import numpy as np
import torch

from .values import COMPUTE_DTYPES, Value, as_torch, convert, convert_directed, float_to_int, view_unsigned

type Function = Callable[..., Value]
_SUFFIX = re.compile(r"(_(fp|i|u)\d+|D[hb]|ll|f)$")
_ROUNDING_FUNCTIONS = {"rn": np.rint, "rz": np.trunc, "rd": np.floor, "ru": np.ceil}


def _wrap_torch(function: Callable[..., torch.Tensor]) -> Function:
    return lambda *operands: function(*map(as_torch, operands)).numpy()


def _wrap_float64(function: Function) -> Function:
    return lambda *operands: function(*(operand.astype(np.float64) for operand in operands))


def _vectorize(function: Callable[..., int], as_unsigned: bool = False) -> Function:
    """Apply `function` to each element as a Python integer. It is slow, but bit manipulation is rare."""
    vectorized = np.vectorize(lambda *numbers: function(*map(int, numbers)) % 2**64, otypes=[np.uint64])
    return lambda *operands: vectorized(*(map(view_unsigned, operands) if as_unsigned else operands))


def _wrap_scipy(name: str) -> Function:
    def call(*operands: Value) -> Value:
        import scipy.special  # triton-ascend requires it; it is slow to import

        return getattr(scipy.special, name)(*operands)

    return call


def _round_half_away(x: Value) -> Value:
    integer_part = np.trunc(x)
    return np.where(abs(x - integer_part) >= 0.5, integer_part + np.sign(x), integer_part)


def _logb(x: Value) -> Value:
    return np.floor(np.log2(abs(x.astype(np.float64))))


def _ilogb(x: Value) -> Value:
    return np.where(np.isnan(x), np.iinfo(np.int32).min, float_to_int(_logb(x), COMPUTE_DTYPES["i32"]))


def _norm(*operands: Value) -> Value:
    return functools.reduce(np.hypot, operands)


def _sign_extend_24(number: int) -> int:
    return (number + 2**23) % 2**24 - 2**23


def _permute_bytes(low: int, high: int, selector: int) -> int:
    source = (high << 32 | low).to_bytes(8, "little")
    return int.from_bytes(bytes(source[selector >> shift & 7] for shift in (0, 4, 8, 12)), "little")


def multiply_high(x: Value, y: Value) -> Value:
    """Return the high half of the unsigned product."""
    if x.itemsize == 8:
        return _vectorize(lambda a, b: a * b >> 64, as_unsigned=True)(x, y).astype(x.dtype)
    return (view_unsigned(x).astype(np.uint64) * view_unsigned(y) >> np.uint64(8 * x.itemsize)).astype(x.dtype)


_NUMPY_NAMES = """abs cbrt ceil copysign cos cosh exp exp2 expm1 floor fmax fmin fmod hypot isinf isnan ldexp log log10
log1p log2 nextafter reciprocal rint signbit sin sinh sqrt tan tanh trunc"""

FUNCTIONS: dict[str, Function] = {
    **{name: getattr(np, name) for name in _NUMPY_NAMES.split()},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("cos", "cosh", "sin", "sinh", "tan", "tan2", "tanh")},
    **{name: _wrap_torch(getattr(torch.special, name)) for name in ("erf", "erfc", "erfcx", "erfinv")},
    **{name: _wrap_float64(_wrap_scipy(name)) for name in ("erfcinv", "j0", "j1", "y0", "y1")},
    "jn": _wrap_scipy("jv"),
    "yn": _wrap_scipy("yn"),
    "tgamma": _wrap_float64(_wrap_scipy("gamma")),
    "lgamma": _wrap_torch(torch.lgamma),
    "cyl_bessel_i0": _wrap_torch(torch.special.i0),
    "cyl_bessel_i1": _wrap_torch(torch.special.i1),
    "normcdf": _wrap_float64(_wrap_torch(torch.special.ndtr)),
    "normcdfinv": _wrap_torch(torch.special.ndtri),
    **dict.fromkeys(("add", "fadd"), np.add),
    **dict.fromkeys(("sub", "fsub"), np.subtract),
    **dict.fromkeys(("mul", "fmul"), np.multiply),
    **dict.fromkeys(("div", "fdiv", "divide", "fdivide"), np.divide),
    **dict.fromkeys(("rcp", "frcp", "recip"), np.reciprocal),
    **dict.fromkeys(("pow", "powi"), np.power),
    **dict.fromkeys(("finite", "isfinited"), np.isfinite),
    **dict.fromkeys(("norm3d", "norm4d"), _norm),
    **dict.fromkeys(("rhypot", "rnorm3d", "rnorm4d"), lambda *operands: 1 / _norm(*operands)),
    "fabs": np.abs,
    "fsqrt": np.sqrt,
    "isnand": np.isnan,
    "isinfd": np.isinf,
    "signbitd": np.signbit,
    "max": np.maximum,
    "min": np.minimum,
    "fma": _wrap_float64(lambda x, y, z: x * y + z),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "rcbrt": lambda x: 1 / np.cbrt(x),
    "exp10": _wrap_float64(lambda x: 10**x),
    "sinpi": _wrap_float64(lambda x: np.sin(math.pi * np.fmod(x, 2))),
    "cospi": _wrap_float64(lambda x: np.cos(math.pi * np.fmod(x, 2))),
    "relu": lambda x: np.maximum(x, 0),
    "saturate": lambda x: np.fmin(np.fmax(x, 0), 1),
    "fdim": lambda x, y: np.where(x <= y, 0, x - y),
    "remainder": _wrap_float64(lambda x, y: np.where(np.isinf(y) & np.isfinite(x), x, x - np.rint(x / y) * y)),
    "nan": lambda tag: np.float32("nan"),
    "nearbyint": np.rint,
    "round": _round_half_away,
    "llrint": lambda x: float_to_int(np.rint(x), COMPUTE_DTYPES["i64"]),
    "llround": lambda x: float_to_int(_round_half_away(x), COMPUTE_DTYPES["i64"]),
    "scalbn": np.ldexp,
    "logb": _logb,
    "ilogb": _ilogb,
    **dict.fromkeys(("float_as_int", "float_as_uint"), lambda x: x.view(np.int32)),
    **dict.fromkeys(("int_as_float", "uint_as_float"), lambda x: x.view(np.float32)),
    **dict.fromkeys(("int2float", "ll2float", "float2half", "half2float"), np.positive),
    **dict.fromkeys(("uint2float", "ull2float"), view_unsigned),
    "popc": lambda x: np.bitwise_count(view_unsigned(x)),
    "clz": lambda x: 8 * x.itemsize - _vectorize(int.bit_length, as_unsigned=True)(x),
    "ffs": _vectorize(lambda x: (x & -x).bit_length()),
    "brev": _vectorize(lambda x: int(f"{x:032b}"[::-1], 2), as_unsigned=True),
    "byte_perm": _vectorize(_permute_bytes, as_unsigned=True),
    "mulhi": _vectorize(lambda x, y: x * y >> 32),
    "umulhi": multiply_high,
    "mul24": _vectorize(lambda x, y: _sign_extend_24(x) * _sign_extend_24(y)),
    "umul24": _vectorize(lambda x, y: (x % 2**24) * (y % 2**24)),
    **{
        prefix + name: _vectorize(function, as_unsigned=bool(prefix))
        for prefix in ("", "u")
        for name, function in (
            ("hadd", lambda x, y: (x + y) >> 1),
            ("rhadd", lambda x, y: (x + y + 1) >> 1),
            ("sad", lambda x, y, z: abs(x - y) + z),
        )
    },
}


def get_function(symbol: str, element: str) -> Function:
    """Return the function for a symbol such as `__hmf_tanh_fp32` or `__nv_add_rz`, with result type `element`."""
    name = re.sub(r"^__(hmf|nv)_(fast_)?", "", symbol)
    name = name if name in FUNCTIONS else _SUFFIX.sub("", name)
    stem, _, mode = name.rpartition("_")
    if mode in _ROUNDING_FUNCTIONS and stem in ("float2int", "float2uint", "float2ll", "float2ull"):
        dtype = np.dtype(f"{'u' if '2u' in stem else 'i'}{COMPUTE_DTYPES[element].itemsize}")
        return lambda x: float_to_int(_ROUNDING_FUNCTIONS[mode](x), dtype)
    if mode in _ROUNDING_FUNCTIONS and stem in FUNCTIONS:
        exact = FUNCTIONS[stem] if "2" in stem else _wrap_float64(FUNCTIONS[stem])
        return lambda *operands: convert_directed(exact(*operands), element, mode)
    if name not in FUNCTIONS:
        raise NotImplementedError(f"the emulator has no libdevice function {symbol}")
    function = FUNCTIONS[name]
    return lambda *operands: convert(function(*operands), element)
