"""Element types in NumPy, and the chip's conversions between them. A bf16 is stored as a uint16."""

from collections.abc import Callable

import numpy as np

_CODES = {"f": "f", "s": "i", "u": "u", "b": "u"}
DTYPES = {f"{kind}{bits}": np.dtype(f"{code}{bits // 8}") for kind, code in _CODES.items() for bits in (16, 32, 64)}
DTYPES |= {"s8": np.dtype("i1"), "u8": np.dtype("u1"), "b8": np.dtype("u1"), "bf16": np.dtype("u2")}

_FLOAT_FORMATS = {"f32": (24, -125), "f16": (11, -13), "bf16": (8, -125)}  # precision, and frexp's minimum exponent
_ROUNDING: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "r": np.rint,
    "a": lambda x: np.trunc(x + np.copysign(0.5, x)),
    "f": np.floor,
    "c": np.ceil,
    "z": np.trunc,
    "o": lambda x: np.where(x == np.floor(x), x, 2 * np.floor(x / 2) + 1),
}


def decode(stored: np.ndarray, type_name: str) -> np.ndarray:
    return (stored.astype(np.uint32) << 16).view(np.float32) if type_name == "bf16" else stored


def convert(values: np.ndarray, target: str, rounding: str = "r", wraps: bool = False) -> np.ndarray:
    """Return decoded `values` as stored elements of `target`. Integers saturate unless `wraps`, and NaN becomes 0."""
    dtype = DTYPES[target]
    if target not in _FLOAT_FORMATS and wraps:
        return convert(values, "s64", rounding).astype(dtype)
    if target not in _FLOAT_FORMATS:
        limits = np.iinfo(dtype)
        if values.dtype.kind != "f":
            return np.clip(values.astype(np.int64), limits.min, limits.max).astype(dtype)
        integers = round_to_integers(values, rounding)
        in_range = np.where((integers >= limits.min) & (integers < limits.max), integers, 0).astype(dtype)
        return np.where(integers >= limits.max, limits.max, np.where(integers < limits.min, limits.min, in_range))
    if rounding != "r" or target == "bf16":
        precision, min_exponent = _FLOAT_FORMATS[target]
        shifts = np.maximum(np.frexp(values.astype(np.float64))[1], min_exponent) - precision
        values = np.ldexp(_ROUNDING[rounding](np.ldexp(values.astype(np.float64), -shifts)), shifts)
    if target == "bf16":
        return (values.astype(np.float32).view(np.uint32) >> 16).astype(dtype)
    return values.astype(dtype)


def round_to_integers(values: np.ndarray, rounding: str) -> np.ndarray:
    return _ROUNDING[rounding](values.astype(np.float64))
