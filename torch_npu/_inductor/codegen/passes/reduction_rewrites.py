"""Rewrites that replace reductions and dots by cheaper equivalents, for every chip."""

import sympy

from ..ir import ops
from ..ir.analysis import analyze, get_dot_sides
from ..ir.nodes import Dot, Index, Kernel, Op, Reduce, Value, transform, walk


def reduce_vector_dots(kernel: Kernel) -> Kernel:
    """Replace a dot with M=1 or N=1, which would leave the matrix unit idle, by a product and a sum."""

    def to_sum(value: Value) -> Value | None:
        if isinstance(value, Dot):
            product = ops.mul(ops.cast(value.lhs, value.dtype), ops.cast(value.rhs, value.dtype))
            return Reduce(value.dtype, "sum", (product,), value.over)
        return None

    return kernel.transform(to_sum) if kernel.dots and not all(get_dot_sides(kernel.dots[0])) else kernel


def eliminate_one_hot_sum(value: Value) -> Value | None:
    """A rule for `transform`: a sum that depends on its axis only through `position == label` needs no loop."""
    if not (isinstance(value, Reduce) and value.kind == "sum" and len(value.over) == 1):
        return None
    (axis,), (term,) = value.over, value.args

    def is_label_test(node: Value) -> bool:
        varying = [operand for operand in node.inputs if axis in operand.axes]
        return ops.is_op(node, "eq") and len(varying) == 1 and isinstance(varying[0], Index) and varying[0].expr is axis

    nodes = [x for x in walk([term], stop=lambda x: is_label_test(x) or axis not in x.axes) if axis in x.axes]
    tests = list(filter(is_label_test, nodes))
    if len(tests) != 1 or not all(isinstance(node, Op) for node in nodes):
        return None
    (label,) = (operand for operand in tests[0].inputs if axis not in operand.axes)
    hit, miss = (transform([term], ops.fold_constants, replace={tests[0]: x})[term] for x in (ops.TRUE, ops.FALSE))
    has_hit = ops.and_(ops.ge(label, 0), ops.lt(label, ops.index(axis.size, label.dtype)))
    miss_count = ops.sub(ops.cast(ops.index(axis.size), miss.dtype), ops.cast(has_hit, miss.dtype))
    misses = ops.where(ops.gt(miss_count, 0), ops.mul(miss, miss_count), 0)  # `miss` may be infinite
    return ops.add(ops.where(has_hit, hit, 0), misses)


def _match_softmax_sum(value: Value, maxima: list[Reduce]) -> tuple[Reduce, Value] | None:
    """If `value` is `sum(exp(x - shift))` and one of `maxima` is `max(x)`, return that maximum and `shift`."""
    if not (isinstance(value, Reduce) and value.kind == "sum" and ops.is_op(value.args[0], "exp")):
        return None
    (exponent,) = value.args[0].inputs
    if not ops.is_op(exponent, "sub") or exponent.inputs[1].axes & value.over:
        return None
    x, shift = exponent.inputs
    return next(((row_max, shift) for row_max in maxima if row_max.args == (x,) and row_max.over == value.over), None)


def is_softmax_sum(value: Value) -> bool:
    """Return whether `value` is `sum(exp(x - max(x)))`."""
    if not isinstance(value, Reduce):
        return False
    match = _match_softmax_sum(value, [x for x in walk(value.args) if isinstance(x, Reduce) and x.kind == "max"])
    return match is not None and match[0] is match[1]


def fuse_online_softmax(kernel: Kernel) -> Kernel:
    """Compute a row's maximum and its sum of exponentials in one pass."""
    while True:
        maxima = [value for value in kernel.values if isinstance(value, Reduce) and value.kind == "max"]
        matches = ((value, match) for value in kernel.values if (match := _match_softmax_sum(value, maxima)))
        if (first_match := next(matches, None)) is None:
            return kernel
        row_sum, (row_max, shift) = first_match
        state = (row_max.args[0], ops.const(1, row_max.dtype))
        online_max, online_sum = Reduce(row_max.dtype, "softmax", state, row_max.over).items()
        shift = transform([shift], replace={row_max: online_max})[shift]
        rescaled_sum = ops.mul(online_sum, ops.exp(ops.sub(online_max, shift)))
        kernel = kernel.transform(replace={row_max: online_max, row_sum: rescaled_sum})


def expand_welford(kernel: Kernel) -> Kernel:
    """Compute a row's mean in one pass and the squared deviations from it in another, which takes fewer operations."""

    def expand(value: Value) -> Value | None:
        if not (isinstance(value, Reduce) and value.kind == "welford" and value.over == analyze(kernel).reduction_axes):
            return None
        x, *weights = value.args
        if weights != [ops.const(0, x.dtype), ops.const(1, x.dtype)]:
            return None
        count = ops.cast(ops.index(sympy.prod(axis.size for axis in value.over)), x.dtype)
        mean = ops.div(Reduce(x.dtype, "sum", (x,), value.over), ops.maximum(count, 1.0))
        deviation = ops.sub(x, mean)
        return (mean, Reduce(x.dtype, "sum", (ops.mul(deviation, deviation),), value.over), count)[value.item]

    expanded = kernel.transform(expand)
    return kernel if expanded == kernel else expanded
