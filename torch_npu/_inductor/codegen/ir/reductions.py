"""Each kind of reduction, as a monoid over a tuple of values.

`identity`, `combine` and `reduce_tile` implement a reduction inside one tile, a loop over tiles, and the
combination of a split reduction's partial results.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from . import ops
from .nodes import Const, Function, Op, Param, Value
from .ops import add, and_, div, eq, exp, isnan, lt, mul, not_, or_, sub, where

type State = tuple[Value, ...]
type TileReducer = Callable[[str, Value], Value]  # a simple reduction across the tile, by kind


@dataclass(frozen=True)
class ReductionMonoid:
    identity: Callable[[State], tuple[Const, ...]]
    combine: Callable[[State, State], State]
    reduce_tile: Callable[[State, TileReducer], State]
    # Combines an accumulator with a tile, if that is cheaper than `reduce_tile` followed by `combine`.
    accumulate_tile: Callable[[State, State, TileReducer], State] | None = None


def _create_simple_monoid(kind: str, operation: str, identity: Callable[[torch.dtype], Const]) -> ReductionMonoid:
    return ReductionMonoid(
        identity=lambda state: (identity(state[0].dtype),),
        combine=lambda a, b: (ops.op(operation, a[0], b[0]),),
        reduce_tile=lambda state, reduce: (reduce(kind, state[0]),),
    )


def _create_arg_monoid(value_kind: str, comparison: str, identity: Callable[[torch.dtype], Const]) -> ReductionMonoid:
    """Return a monoid over `(value, index)`. It prefers NaN to a number, and breaks ties by the lowest index."""

    def combine(a: State, b: State) -> State:
        is_better = or_(ops.op(comparison, b[0], a[0]), and_(isnan(b[0]), not_(isnan(a[0]))))
        is_tie = or_(eq(a[0], b[0]), and_(isnan(a[0]), isnan(b[0])))
        selects_b = or_(is_better, and_(is_tie, lt(b[1], a[1])))
        return where(selects_b, b[0], a[0]), where(selects_b, b[1], a[1])

    def reduce_tile(state: State, reduce: TileReducer) -> State:
        value, index = state
        extremum = reduce(value_kind, value)
        return extremum, reduce("min", where(or_(eq(value, extremum), isnan(value)), index, ops.highest(index.dtype)))

    return ReductionMonoid(lambda state: (identity(state[0].dtype), ops.highest(state[1].dtype)), combine, reduce_tile)


def _add_unless_zero(a: Value, b: Value) -> Value:
    return a if b is ops.const(0, b.dtype) else add(a, b)


def _combine_welford(a: State, b: State) -> State:
    count = add(a[2], b[2])
    weight = div(b[2], ops.maximum(count, 1.0))
    delta = sub(b[0], a[0])
    m2_correction = mul(delta, mul(delta, mul(a[2], weight)))
    return add(a[0], mul(delta, weight)), _add_unless_zero(add(a[1], m2_correction), b[1]), count


def _reduce_welford_tile(state: State, reduce: TileReducer) -> State:
    means, m2s, counts = state
    count = reduce("sum", counts)
    mean = div(reduce("sum", mul(means, counts)), ops.maximum(count, 1.0))
    delta = sub(means, mean)
    return mean, reduce("sum", _add_unless_zero(mul(delta, mul(delta, counts)), m2s)), count


def get_softmax_shift(row_max: Value) -> Value:
    """Return the finite value nearest to `row_max`, so that subtracting it from an infinity gives no NaN."""
    limit = torch.finfo(row_max.dtype).max
    return ops.maximum(ops.minimum(row_max, limit), -limit)


def _rescale_sum(state: State, row_max: Value) -> Value:
    return mul(exp(sub(state[0], get_softmax_shift(row_max))), state[1])


def _combine_softmax(a: State, b: State) -> State:
    row_max = ops.maximum(a[0], b[0])
    return row_max, add(_rescale_sum(a, row_max), _rescale_sum(b, row_max))


def _reduce_softmax_tile(state: State, reduce: TileReducer) -> State:
    row_max = reduce("max", state[0])
    return row_max, reduce("sum", _rescale_sum(state, row_max))


def _accumulate_softmax_tile(accumulator: State, state: State, reduce: TileReducer) -> State:
    row_max = ops.maximum(accumulator[0], reduce("max", state[0]))
    return row_max, add(_rescale_sum(accumulator, row_max), reduce("sum", _rescale_sum(state, row_max)))


_zero, _one = partial(ops.const, 0), partial(ops.const, 1)
SIMPLE_OPERATIONS = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum", "xor": "xor"}
_IDENTITIES: dict[str, Callable[[torch.dtype], Const]] = {
    "sum": _zero,
    "prod": _one,
    "max": ops.lowest,
    "min": ops.highest,
    "xor": _zero,
}
MONOIDS = {
    **{
        kind: _create_simple_monoid(kind, operation, _IDENTITIES[kind]) for kind, operation in SIMPLE_OPERATIONS.items()
    },
    "argmax": _create_arg_monoid("max", "gt", ops.lowest),
    "argmin": _create_arg_monoid("min", "lt", ops.highest),
    # The mean, the sum of squared deviations from it, and the count.
    "welford": ReductionMonoid(
        lambda state: tuple(_zero(x.dtype) for x in state), _combine_welford, _reduce_welford_tile
    ),
    # The maximum, and the sum of `exp(x - get_softmax_shift(maximum))`.
    "softmax": ReductionMonoid(
        lambda s: (ops.lowest(s[0].dtype), _zero(s[1].dtype)),
        _combine_softmax,
        _reduce_softmax_tile,
        _accumulate_softmax_tile,
    ),
}


def get_combine_function(kind: str, dtype: torch.dtype) -> Function:
    a, b = Param(dtype, "a0"), Param(dtype, "b0")
    return Function((a, b), MONOIDS[kind].combine((a,), (b,)))


def get_simple_kind(combine: Function) -> str | None:
    """Return the key of `SIMPLE_OPERATIONS` whose operation is the scan function `combine`, or None."""
    result, *others = combine.results
    if others or not isinstance(result, Op) or set(result.args) != set(combine.params):
        return None
    return next((kind for kind, operation in SIMPLE_OPERATIONS.items() if operation == result.name), None)
