"""Moves arithmetic from whole tiles to their broadcast operands, for chips that have little vector throughput.

All rewrites but the last two are exact, except for the sign of a zero that is then added or exponentiated.
"""

import math
from collections import Counter

import torch

from ..ir import decompositions, ops
from ..ir.nodes import AxisOp, Const, Kernel, Op, Value
from .reduction_rewrites import is_softmax_sum


def _is_float_op(value: Value, *names: str) -> bool:
    return ops.is_op(value, *names) and value.dtype == torch.float32


def _is_power_of_two(value: Value) -> bool:
    return isinstance(value, Const) and 2**-100 < abs(value.value) < 2**100 and math.frexp(abs(value.value))[0] == 0.5


def _get_scaled(value: Value, factor: float) -> Value | None:
    """Return `x` if `value` is `x * factor`."""
    if _is_float_op(value, "mul") and isinstance(constant := value.inputs[1], Const):
        return value.inputs[0] if math.isclose(constant.value, factor, rel_tol=1e-7) else None
    return None


def _match_gelu(value: Value) -> Value | None:
    """Replace `0.5 * x * (1 + f(...))`, where `f` is `erf` or `tanh`."""
    if not _is_float_op(value, "mul"):
        return None
    half, gate = value.inputs
    x = _get_scaled(half, 0.5)
    if x is None or not ops.is_op(gate, "add") or gate.inputs[1] is not ops.const(1, torch.float32):
        return None
    function = gate.inputs[0]
    if ops.is_op(function, "tanh"):
        return ops.div(x, ops.add(ops.exp(ops.mul(function.inputs[0], -2.0)), 1.0))
    if ops.is_op(function, "erf") and _get_scaled(function.inputs[0], math.sqrt(0.5)) is x:
        return Op(x.dtype, "gelu", (x,))
    return None


def _expand_gelu(kernel: Kernel) -> Kernel:
    def expand(value: Value, is_rounded: bool) -> Value | None:
        return decompositions.gelu(value.inputs[0], is_rounded) if ops.is_op(value, "gelu") else None

    def expand_rounded(value: Value) -> Value | None:
        result = expand(value.inputs[0], True) if ops.is_op(value, "cast") and value.dtype in ops.HALF_TYPES else None
        return result and ops.cast(result, value.dtype)

    matched = kernel.transform(_match_gelu)
    return kernel if matched == kernel else matched.transform(expand_rounded).transform(lambda x: expand(x, False))


class _Simplifier:
    """A rule for `transform`. It rewrites an operand only if that has no other user."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.use_counts = Counter(x for user in kernel.values for x in set(user.inputs))
        self.use_counts.update(x for store in kernel.stores for x in store.inputs)

    def _is_private(self, value: Value, *names: str) -> bool:
        return _is_float_op(value, *names) and self.use_counts[value] <= 1

    def _negate(self, value: Value) -> Value | None:
        """Return `-value` if it needs no additional operation on the axes of `value`."""
        if isinstance(value, Const):
            return ops.neg(value)
        if ops.is_op(value, "neg"):
            return value.inputs[0]
        if self._is_private(value, "mul"):
            a, b = sorted(value.inputs, key=lambda x: len(x.axes))
            if a.axes < value.axes or isinstance(a, Const):
                return ops.mul(b, ops.neg(a))
        if self._is_private(value, "sub"):
            return ops.sub(*reversed(value.inputs))
        if self._is_private(value, "add"):
            first, second = map(self._negate, value.inputs)
            return first and second and ops.add(first, second)
        return None

    def _remove_negation(self, value: Value) -> Value | None:
        """Return `-value` if that saves an operation."""
        if self._is_private(value, "neg"):
            return value.inputs[0]
        if self._is_private(value, "mul"):
            for a, b in (value.inputs, value.inputs[::-1]):
                if self._is_private(a, "neg"):
                    return ops.mul(a.inputs[0], b)
        return None

    def _simplify_product(self, a: Value, b: Value) -> Value | None:
        if self._is_private(a, "mul") and isinstance(factor := a.inputs[1], Const) and _is_power_of_two(b):
            assert isinstance(b, Const)
            if abs(b.value) >= 1 and abs(factor.value * b.value) < 2**100:
                return ops.mul(a.inputs[0], ops.mul(factor, b))
        if self._is_private(a, "where") and b.axes < a.axes and not any(x.axes for x in a.inputs[1:]):
            return ops.where(a.inputs[0], *(ops.mul(x, b) for x in a.inputs[1:]))
        return None

    def _simplify(self, value: Value) -> Value | None:
        if not isinstance(value, Op) or value.dtype != torch.float32 or not value.axes:
            return None
        match value.name, value.args:
            case "exp", (x,) if self._is_private(x, "neg") and (negated := self._negate(x.inputs[0])):
                return ops.exp(negated)
            case "add", (a, b) if negated := self._remove_negation(b):
                return ops.sub(a, negated)
            case "add", (a, b) if negated := self._remove_negation(a):
                return ops.sub(b, negated)
            case "mul", (a, b):
                return self._simplify_product(a, b) or self._simplify_product(b, a)
            case "div", (a, Const() as b) if _is_power_of_two(b):
                return ops.mul(a, 1 / b.value)
            # The sum is between 1 and the length of the row, so its reciprocal neither overflows nor underflows.
            case "div", (a, b) if b.axes < a.axes and is_softmax_sum(b):
                return ops.mul(a, ops.div(1.0, b))
        return None

    def run(self) -> Kernel:
        # `use_counts` is keyed by the original values, so a rebuilt value inherits the count of its original.
        mapping: dict[Value, Value] = {}
        for value in self.kernel.values:
            is_unchanged = all(mapping[x] is x for x in value.inputs)
            rebuilt = value if is_unchanged else value.map(mapping.__getitem__, lambda index: index)
            mapping[value] = result = self._simplify(rebuilt) or rebuilt
            if result is not value:
                self.use_counts[result] += self.use_counts[value]
        return self.kernel.transform(replace=mapping)


def _order_operands(kernel: Kernel) -> Kernel:
    """Compute the operand with more reductions, or else the longer chain, first, so that fewer tiles are live."""
    depths: dict[Value, tuple[int, int]] = {}

    def swap(value: Value) -> Value:
        if _is_float_op(value, "add", "mul") and isinstance(value, Op):
            a, b = value.args
            if isinstance(a, Op) and depths[b] > depths[a]:
                value = Op(value.dtype, value.name, (b, a))
        reduction_count, chain_length = max((depths[x] for x in value.inputs), default=(0, 0))
        depths[value] = reduction_count + isinstance(value, AxisOp), chain_length + 1
        return value

    return kernel.transform(swap)


def simplify_arithmetic(kernel: Kernel) -> Kernel:
    return _order_operands(_Simplifier(_expand_gelu(kernel)).run())
