"""The representation of Triton's values in NumPy.

Integers are signed, because the IR puts signedness on operations. Floats narrower than 32 bits are computed in
float32 and rounded after each operation. Broadcasts are left to NumPy: a value may be a scalar, or have size 1 along
any axis, and only operations that need the full shape call `broadcast_to`.
"""

from typing import Any

import numpy as np
import torch

Value = Any  # a NumPy array or scalar, or a Pointer

NARROW_FLOATS = {
    "bf16": torch.bfloat16,
    "f16": torch.float16,
    "f8E4M3FN": torch.float8_e4m3fn,
    "f8E5M2": torch.float8_e5m2,
}
_NATIVE_DTYPES = {"i1": "?", "i8": "i1", "i16": "i2", "i32": "i4", "i64": "i8", "f32": "f4", "f64": "f8"}
COMPUTE_DTYPES = {name: np.dtype(code) for name, code in (_NATIVE_DTYPES | dict.fromkeys(NARROW_FLOATS, "f4")).items()}
STORAGE_DTYPES = COMPUTE_DTYPES | {name: np.dtype(f"i{dtype.itemsize}") for name, dtype in NARROW_FLOATS.items()}
_UNSIGNED_DTYPES = {np.dtype(f"i{size}"): np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
_TORCH_INT_DTYPES = {1: torch.int8, 2: torch.int16}


class KernelError(RuntimeError):
    """A kernel performed an operation that is an error or undefined behavior on a chip."""


def broadcast_to(value: Value, shape: tuple[int, ...]) -> Value:
    return value if value.shape == shape else np.broadcast_to(value, shape)


def view_unsigned(value: Value) -> Value:
    return value.view(_UNSIGNED_DTYPES.get(value.dtype, value.dtype))


def as_torch(value: Value) -> torch.Tensor:
    is_shareable = isinstance(value, np.ndarray) and value.flags.writeable and min(value.strides, default=0) >= 0
    return torch.from_numpy(value if is_shareable else np.array(value))


def encode(value: Value, element: str) -> Value:
    """Return the in-memory representation of `value`."""
    dtype = NARROW_FLOATS.get(element)
    return value if dtype is None else as_torch(value).to(dtype).view(_TORCH_INT_DTYPES[dtype.itemsize]).numpy()


def decode(bits: Value, element: str) -> Value:
    dtype = NARROW_FLOATS.get(element)
    return bits if dtype is None else as_torch(bits).view(dtype).float().numpy()


def convert(value: Value, element: str) -> Value:
    """Round to the nearest value of a float type, or wrap into an integer type."""
    dtype = NARROW_FLOATS.get(element)
    if dtype is None:
        return value.astype(COMPUTE_DTYPES[element], copy=False)
    return as_torch(value).to(dtype).float().numpy()


def convert_directed(value: Value, element: str, mode: str) -> Value:
    """Round towards zero ("rz"), down ("rd"), up ("ru") or to nearest ("rn")."""
    nearest = convert(value, element)
    if mode == "rn":
        return nearest
    needs_adjustment = {"rz": abs(nearest) > abs(value), "rd": nearest > value, "ru": nearest < value}[mode]
    stored = encode(nearest, element)
    bits = stored.view(f"i{stored.itemsize}")
    adjacent_bits = np.where(abs(nearest) > abs(value), bits - 1, bits + 1)  # magnitudes are ordered like their bits
    return np.where(needs_adjustment, decode(adjacent_bits.view(stored.dtype), element), nearest)


def float_to_int(value: Value, dtype: np.dtype) -> Value:
    """Truncate and saturate, and convert NaN to zero, as accelerators do."""
    limits = np.iinfo(dtype)
    too_high, too_low = value >= float(limits.max), value <= float(limits.min)
    in_range = np.where(too_high | too_low | np.isnan(value), 0, value).astype(dtype)
    result = np.where(too_high, dtype.type(limits.max), np.where(too_low, dtype.type(limits.min), in_range))
    return result.view(f"i{dtype.itemsize}")
