"""Integer range analysis, which folds comparisons at compile time and narrows int64 operations to int32."""

import dataclasses
import itertools

import sympy
import torch

from ..ir import indexing, ops, sizes
from ..ir.nodes import Axes, Const, Index, Load, Op, Reduce, Scan, Value, get_axes, to_affine, with_split_indices
from ..ir.reductions import get_combine_function, get_simple_kind

type Range = tuple[int, int]
_SATURATION_BOUND = 1 << 30  # an operand of a comparison is clamped to this magnitude


def get_upper_bound(expr: sympy.Expr) -> int | None:
    """Return a guarded upper bound of `expr`, or None. It is loose, so that growing sizes rarely recompile."""
    if expr.is_Integer:
        return int(expr)
    if sizes.is_statically_true(expr <= 0):
        return 0
    limits = (1 << 24, 1 << 28, sizes.INT32_MAX)
    limit = next((limit for limit in limits if sizes.get_hint(expr) * 16 <= limit), limits[-1])
    return limit if sizes.guard_leq(expr, limit) else None


def get_type_range(dtype: torch.dtype) -> Range:
    return (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def _is_subrange(inner: Range, outer: Range) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def _compute_binary_range(name: str, a: Range, b: Range) -> Range | None:
    if name in ("add", "sub", "mul", "maximum", "minimum"):
        apply = {"add": int.__add__, "sub": int.__sub__, "mul": int.__mul__, "maximum": max, "minimum": min}[name]
        corners = [apply(x, y) for x, y in itertools.product(a, b)]  # type: ignore[operator]
        return min(corners), max(corners)
    if name == "truncdiv" and b[0] >= 0:
        return min(a[0], 0), max(a[1], 0) // max(b[0], 1)
    if name == "shr" and b[0] >= 0:
        shift = b[0] if b[1] < 32 else 0
        return min(a[0] >> shift, 0), max(a[1] >> shift, 0)
    if name == "rem":
        max_divisor = max(map(abs, b))
        return max(min(a[0], 0), -max_divisor), min(max(a[1], 0), max(max_divisor - 1, 0))
    if name == "and" and max(a[0], b[0]) >= 0:
        return 0, min(high for low, high in (a, b) if low >= 0)
    return None


def _compare_as_int32_pairs(name: str, a: Value, b: Value) -> Value:
    """Compare int64 values as pairs of int32."""
    highs = [ops.cast(ops.op("shr", x, 32), torch.int32) for x in (a, b)]
    lows = [ops.xor(ops.cast(x, torch.int32), -(2**31)) for x in (a, b)]  # so that they order as unsigned
    return ops.where(ops.eq(*highs), ops.op(name, *lows), ops.op(name, *highs))


def _drop_inner_axes(difference: sympy.Expr, is_strict: bool) -> sympy.Expr:
    """Return an expression of the axis with the largest stride that compares with 0 as `difference` does, if any."""
    _, strides, non_affine = to_affine(difference)
    if len(strides) < 2 or non_affine != 0 or not all(stride.is_Integer for stride in strides.values()):
        return difference
    axis = max(strides, key=lambda axis: abs(strides[axis]))
    bounds = sizes.get_index_range(difference - strides[axis] * axis)
    if not bounds or not all(bound.is_Integer for bound in bounds):
        return difference
    low, high = ((bound - (not is_strict)) // abs(strides[axis]) for bound in map(int, bounds))
    return strides[axis] * axis + bounds[0] if low == high else difference


def to_range_condition(value: Value, allow_other_axes: bool = False) -> Value:
    """Rewrite `stride * axis + offset < limit` as `axis < bound`, the only form of mask that restricts an Ascend copy.

    With `allow_other_axes`, `axis` is the longest of several, and `bound` depends on the others.
    """
    if not (isinstance(value, Op) and value.name in ("lt", "le", "gt", "ge")):
        return value
    lhs, limit = (arg.expr if isinstance(arg, Index) else getattr(arg, "value", None) for arg in value.args)
    if lhs is None or limit is None or value.args[0].dtype != torch.int64:
        return value
    difference = sympy.expand(lhs - limit)
    difference = _drop_inner_axes(difference, is_strict=value.name in ("lt", "ge"))
    _, strides, non_affine = to_affine(difference)
    candidates = [axis for axis, stride in strides.items() if stride.is_Integer]
    if non_affine != 0 or not candidates or (len(with_split_indices(strides)) > 1 and not allow_other_axes):
        return value
    axis = max(candidates, key=lambda axis: (sizes.get_hint(axis.size), axis.dummy_index))
    stride, offset = strides[axis], difference.xreplace({axis: 0})
    # Normalize to `stride * axis + offset < 0`, or its negation.
    is_less, offset = value.name in ("lt", "le"), offset - int(value.name in ("le", "gt"))
    if stride < 0:
        is_less, stride, offset = not is_less, -stride, -offset - 1
    bound = indexing.to_value(sizes.ceil_div(-offset, stride), {})
    return ops.op("lt" if is_less else "ge", Index(torch.int64, axis), bound)


class ValueRanges:
    """A rule for `transform`. With `saturate`, it also narrows comparisons whose operands may exceed int32."""

    def __init__(self, narrow: bool = True, saturate: bool = False) -> None:
        self.narrow, self.saturate = narrow, saturate
        self._ranges: dict[Value, Range] = {}
        self._int64_comparisons: dict[Value, Value] = {}  # the original of each saturated comparison of indices

    def get_range(self, value: Value) -> Range:
        if value not in self._ranges:
            computed, type_range = self._compute_range(value), get_type_range(value.dtype)
            self._ranges[value] = computed if computed and _is_subrange(computed, type_range) else type_range
        return self._ranges[value]

    def _compute_range(self, value: Value) -> Range | None:
        if isinstance(value, Const):
            return int(value.value), int(value.value)
        if isinstance(value, Index):
            bounds = sizes.get_index_range(value.expr)
            low, high = (get_upper_bound(-bounds[0]), get_upper_bound(bounds[1])) if bounds else (None, None)
            return None if low is None or high is None else (-low, high)
        if isinstance(value, Reduce) and len(value.args) == 1:
            return self._compute_reduction_range(value.kind, value.args[0], value.over)
        if isinstance(value, Scan) and not value.prefix:
            return self._compute_reduction_range(get_simple_kind(value.combine), value.args[0], value.over)
        if not isinstance(value, Op) or value.dtype == torch.bool:
            return None
        args = value.args[1:] if value.name == "where" else value.args
        if any(arg.dtype.is_floating_point for arg in args):
            return None
        first, *others = map(self.get_range, args)
        if value.name in ("cast", "checked"):
            return first
        if value.name == "where":
            return min(first[0], others[0][0]), max(first[1], others[0][1])
        if value.name == "neg":
            return -first[1], -first[0]
        if value.name == "abs":
            return 0, max(map(abs, first))
        return _compute_binary_range(value.name, first, others[0]) if others else None

    def _compute_reduction_range(self, kind: str | None, arg: Value, over: Axes) -> Range | None:
        if kind is None:
            return None
        low, high = self.get_range(arg)
        if kind in ("max", "min"):  # over an empty axis, the result is the identity
            return (low, high) if all(sizes.is_statically_true(axis.size > 0) for axis in over) else None
        count = get_upper_bound(sympy.prod(axis.size for axis in over)) if kind == "sum" else None
        return None if count is None else (min(low, 0) * count, max(high, 0) * count)

    def fits_int32(self, value: Value) -> bool:
        return _is_subrange(self.get_range(value), get_type_range(torch.int32))

    def _fold_comparison(self, comparison: Op) -> Value | None:
        (low, high), (other_low, other_high) = map(self.get_range, comparison.args)
        less = True if high < other_low else False if low >= other_high else None
        greater = True if low > other_high else False if high <= other_low else None
        differs = True if less or greater else False if less is False and greater is False else None
        name = comparison.name
        result = {"lt": less, "ge": less, "gt": greater, "le": greater, "ne": differs, "eq": differs}[name]
        return None if result is None else ops.const(result != (name in ("ge", "le", "eq")), torch.bool)

    def _narrow_comparison(self, comparison: Op) -> Value | None:
        a, b = comparison.args
        if self.fits_int32(a) and self.fits_int32(b):
            return ops.op(comparison.name, ops.cast(a, torch.int32), ops.cast(b, torch.int32))
        if not self.saturate or not comparison.axes:
            return None
        if self._is_unsaturated(a) or self._is_unsaturated(b):
            narrow = ops.op(comparison.name, self._saturate_to_int32(a), self._saturate_to_int32(b))
        elif comparison.axes not in (a.axes, b.axes):
            # This also needs scalar instructions, but on the operands and not on their broadcast.
            narrow = _compare_as_int32_pairs(comparison.name, a, b)
        else:
            return None
        if isinstance(a, Index) or (ops.is_op(a, "cast") and isinstance(a.inputs[0], Index)):
            self._int64_comparisons[narrow] = comparison
        return narrow

    def _restore_range_conditions(self, mask: Value) -> Value:
        """Undo the saturation in `mask`: the Ascend compiler recognizes only a direct comparison as a range."""
        if mask in self._int64_comparisons or not ops.is_op(mask, "and"):
            return self._int64_comparisons.get(mask, mask)
        return ops.and_(*map(self._restore_range_conditions, mask.inputs))

    def _is_unsaturated(self, value: Value) -> bool:
        return _is_subrange(self.get_range(value), (1 - _SATURATION_BOUND // 2, _SATURATION_BOUND // 2 - 1))

    def _saturate_to_int32(self, value: Value) -> Value:
        """Return an int32 that compares as `value` does with any operand that satisfies `_is_unsaturated`."""
        truncated = ops.cast(value, torch.int32)
        if self._is_unsaturated(value):
            return truncated
        if ops.is_op(value, "maximum", "minimum"):
            return self._saturate_min_max(value)
        as_float, bound = ops.cast(value, torch.float32), _SATURATION_BOUND
        is_above, is_below = ops.ge(as_float, float(bound)), ops.le(as_float, float(-bound))
        return ops.where(is_above, bound, ops.where(is_below, -bound, truncated))

    def _saturate_min_max(self, value: Value) -> Value:
        assert isinstance(value, Op)
        return ops.op(value.name, *map(self._saturate_to_int32, value.args))

    def __call__(self, value: Value) -> Value | None:
        value = ops.fold_constants(value)
        if isinstance(value, Load) and value.mask:
            value = Load(value.dtype, value.buffer, value.address, self._restore_range_conditions(value.mask))
        if isinstance(value, Op) and value.name in ops.COMPARISONS and not value.args[0].dtype.is_floating_point:
            can_narrow = self.narrow and value.args[0].dtype == torch.int64
            return self._fold_comparison(value) or (self._narrow_comparison(value) if can_narrow else None) or value
        if not self.narrow or value.dtype != torch.int64 or not self.fits_int32(value):
            return value
        narrow = self._narrow_to_int32(value)
        return ops.cast(narrow, torch.int64) if narrow else value

    def _narrow_to_int32(self, value: Value) -> Value | None:
        if isinstance(value, Index):
            return Index(torch.int32, value.expr) if get_axes(value.expr) or value.expr.is_integer else None
        if self.saturate and ops.is_op(value, "maximum", "minimum") and self._is_unsaturated(value):
            return self._saturate_min_max(value)  # a clamp
        if not isinstance(value, Op | Reduce | Scan) or ops.is_op(value, "cast", "bitcast", "shl", "shr"):
            return None
        if not all(arg.dtype == torch.bool or self.fits_int32(arg) for arg in value.args):
            return None
        args = tuple(ops.cast(arg, torch.int32) if arg.dtype == torch.int64 else arg for arg in value.args)
        if isinstance(value, Scan):
            kind = get_simple_kind(value.combine)
            return Scan(torch.int32, get_combine_function(kind, torch.int32), args, value.along) if kind else None
        return dataclasses.replace(value, dtype=torch.int32, args=args)
