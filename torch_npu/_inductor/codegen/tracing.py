"""Traces an Inductor loop body into the tile IR."""

from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch._inductor.ir import ComputedBuffer, FixedLayout, FlexibleLayout, Pointwise
from torch._inductor.ops_handler import DefaultHandler
from torch._inductor.virtualized import OpsWrapper, V

from ..target.chips import Chip
from .ir import decompositions, indexing, ops, random, sizes, sorting
from .ir.buffers import get_graph_buffer
from .ir.nodes import (
    Address,
    Axis,
    Const,
    Dot,
    Function,
    GroupIndex,
    HostScalar,
    Index,
    Kernel,
    Load,
    Param,
    Reduce,
    ScaledDot,
    Scan,
    Store,
    Value,
    get_axes,
    walk,
)

_SIMPLE_KINDS = {"sum": "sum", "prod": "prod", "max": "max", "min": "min", "any": "max", "xor_sum": "xor"}


class Tracer(DefaultHandler):
    """An ops handler that builds tile IR for a loop body over `pointwise_axes` and `reduction_axes`."""

    def __init__(
        self,
        chip: Chip,
        pointwise_axes: Sequence[Axis] = (),
        reduction_axes: Sequence[Axis] = (),
        operators: tuple[str, ...] = (),
    ) -> None:
        self.chip, self.pointwise_axes, self.reduction_axes = chip, tuple(pointwise_axes), tuple(reduction_axes)
        self.operators = operators  # those that take indices, which a failed bounds check reports
        self.stores: list[Store] = []
        self.rounded_buffers: set[str] = set()  # a cast of their loads has folded, so fusion must keep the rounding
        self.mask: Value = ops.TRUE  # of the enclosing `masked` calls
        self.indirect_indices: dict[sympy.Symbol, Value] = {}  # indices that come from data
        self.in_bounds: Value = ops.TRUE  # of the computed indices that Inductor could not prove

    def _resolve_dtype(self, dtype: torch.dtype) -> torch.dtype:
        if dtype == torch.float64 and not self.chip.supports_float64:
            return torch.float32  # only Python floats reach this case: operators on float64 tensors fall back
        return ops.get_compute_type(dtype)

    def _default(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Value:
        if name in decompositions.DECOMPOSITIONS:
            return decompositions.DECOMPOSITIONS[name](*args)
        if name.endswith("_to_int"):
            return ops.cast(decompositions.DECOMPOSITIONS[name.removesuffix("_to_int")](args[0]), args[1])
        if name not in ops.SIGNATURES:
            raise NotImplementedError(f"the tile IR has no operation {name!r}; its operator should run eagerly")
        return ops.op(name, *args)

    def output(self, *args: Any) -> Any:
        return args[0]

    def constant(self, value: bool | float | int, dtype: torch.dtype) -> Value:
        return ops.const(value, self._resolve_dtype(dtype))

    def index_expr(self, expr: sympy.Expr, dtype: torch.dtype) -> Value:
        expr = self._normalize_index(expr)
        if isinstance(expr, sympy.Expr) and expr.is_integer and not expr.free_symbols & self.indirect_indices.keys():
            return ops.cast(ops.index(expr), self._resolve_dtype(dtype))
        float_dtype = self._resolve_dtype(dtype if dtype == torch.float64 else torch.float32)
        return ops.cast(indexing.to_value(expr, self.indirect_indices, float_dtype), self._resolve_dtype(dtype))

    def value_expr(self, expr: sympy.Expr, dtype: torch.dtype) -> Value:
        return self.index_expr(expr, dtype)

    def to_dtype(
        self, x: Value, dtype: torch.dtype, src_dtype: torch.dtype | None = None, use_compute_types: bool = True
    ) -> Value:
        if dtype == torch.uint8 and x.dtype.is_floating_point:  # as in eager, a negative number wraps
            x = ops.cast(x, torch.int32)
        # A cast to a half type always rounds: a later comparison with the stored tensor relies on it.
        if dtype in ops.HALF_TYPES and isinstance(x := ops.cast(x, dtype), Load):
            self.rounded_buffers.add(x.buffer.name)
        return ops.cast(x, self._resolve_dtype(dtype))

    def to_dtype_bitcast(self, x: Value, dtype: torch.dtype, src_dtype: torch.dtype) -> Value:
        source = ops.cast(ops.cast(x, src_dtype), torch.int8 if src_dtype == torch.bool else src_dtype)
        return ops.cast(ops.bitcast(source, torch.int8 if dtype == torch.bool else dtype), self._resolve_dtype(dtype))

    def masked(self, mask: Value, body: Callable[[], Value], other: Any) -> Value:
        outer_mask, outer_bounds, mask = self.mask, self.in_bounds, ops.cast(mask, torch.bool)
        self.mask = ops.and_(outer_mask, mask)
        value = OpsWrapper._unwrap(body())
        if self.in_bounds is not outer_bounds:
            value = self._add_bounds_check(value, self.in_bounds)
        self.mask, self.in_bounds = outer_mask, outer_bounds
        return ops.where(mask, value, other if isinstance(other, Value) else ops.const(other, value.dtype))

    def _add_bounds_check(self, value: Value, condition: Value) -> Value:
        message = f"index out of bounds in {' or '.join(self.operators) or 'a generated kernel'}"
        return ops.checked(value, ops.or_(condition, ops.not_(self.mask)), message, self.operators)

    def device_assert_async(self, cond: Value, msg: str) -> Value:
        return ops.checked(cond, cond, msg, ("aten._assert_async",))

    def indirect_indexing(self, x: Value, size: sympy.Expr, check: bool = True, wrap_neg: bool = True) -> sympy.Expr:
        position, count = ops.cast(x, torch.int64), ops.index(size)
        if isinstance(position, Index) and (bounds := sizes.get_index_range(position.expr)):
            if sizes.is_statically_true(bounds[0] >= 0) and sizes.is_statically_true(bounds[1] < size):
                return position.expr
        is_valid = ops.and_(ops.ge(position, ops.index(-size) if wrap_neg else 0), ops.lt(position, count))
        if sizes.guard_leq(sympy.sympify(size), sizes.INT32_MAX):
            position, count = ops.cast(position, torch.int32), ops.index(size, torch.int32)
        if wrap_neg:
            position = ops.where(ops.lt(position, 0), ops.add(position, count), position)
        # The clamp keeps the access in bounds for any index.
        position = ops.maximum(ops.minimum(position, ops.index(size - 1, position.dtype)), 0)
        symbol = sympy.Dummy("gathered", integer=True, nonnegative=True)
        self.indirect_indices[symbol] = self._add_bounds_check(position, is_valid) if check else position
        return symbol

    def check_bounds(self, expr: sympy.Expr, size: sympy.Expr, lower: bool, upper: bool) -> None:
        position = self.index_expr(expr, torch.int64)
        limits = [ops.ge(position, 0)] * lower + [ops.lt(position, ops.index(size))] * upper
        self.in_bounds = ops.all_of([self.in_bounds, *limits])

    @staticmethod
    def _normalize_index(expr: sympy.Expr) -> sympy.Expr:
        expr = sympy.sympify(expr)
        if any(not isinstance(symbol, sympy.Dummy) for symbol in expr.free_symbols):
            expr = expr.xreplace(V.graph.sizevars.replacements)
        return indexing.normalize(expr)

    def build_address(self, index: sympy.Expr) -> Address:
        direct, gathers = sympy.S.Zero, []
        for term in sympy.Add.make_args(self._normalize_index(index)):
            if symbols := term.free_symbols & self.indirect_indices.keys():
                stride, factor = term.as_independent(*symbols, *get_axes(term), as_Add=False)
                gathers.append((indexing.to_value(factor, self.indirect_indices), stride))
            else:
                direct += term
        return Address(direct, tuple(gathers))

    def _recompute_element(self, name: str, index: sympy.Expr) -> Value | None:
        """Recompute an element of an `arange`-like buffer, since a load would hide its range and strides."""
        buffer = V.graph.name_to_buffer.get(name)
        if not (isinstance(buffer, ComputedBuffer) and type(buffer.data) is Pointwise):
            return None
        layout, is_cheap = buffer.get_output_spec(), buffer.data.inner_fn_opcount().num_ops <= 4
        if not (is_cheap and type(layout) in (FixedLayout, FlexibleLayout) and not buffer.get_read_names()):
            return None
        non_unit_dims = [i for i, size in enumerate(layout.size) if size != 1]
        if name in V.graph.mutated_buffers or [layout.stride[i] for i in non_unit_dims] not in ([], [1]):
            return None
        position = [index if i in non_unit_dims else sympy.S.Zero for i in range(len(layout.size))]
        element = OpsWrapper._unwrap(buffer.data.make_loader()(position))
        return ops.cast(element, self._resolve_dtype(buffer.get_dtype()))

    def load(self, name: str, index: sympy.Expr) -> Value:
        buffer = get_graph_buffer(name)
        if V.graph.is_unspec_arg(name):
            return HostScalar(self._resolve_dtype(buffer.dtype), buffer)
        if computed := self._recompute_element(name, index):
            return computed
        address = self.build_address(index)
        mask = _select_guards(ops.and_(self.mask, self.in_bounds), address)
        return ops.widen(ops.fold_constants(Load(buffer.dtype, buffer, address, mask)))

    def load_seed(self, name: str, offset: int) -> Value:
        return self.load(name, sympy.Integer(offset))

    def rand(self, seed: Value, offset: Value) -> Value:
        return random.uniform(seed, offset)

    def randn(self, seed: Value, offset: Value) -> Value:
        return random.normal(seed, offset)

    def randint64(self, seed: Value, offset: Value, low: Value, high: Value) -> Value:
        return random.integer(seed, offset, low, high)

    def _add_store(self, name: str, index: sympy.Expr, value: Value, axes: Sequence[Axis], atomic: bool) -> None:
        buffer = get_graph_buffer(name)
        # A failed check aborts the kernel before the store, so the bounds need no mask.
        value = self._add_bounds_check(ops.cast(value, self._resolve_dtype(buffer.dtype)), self.in_bounds)
        mask = None if self.mask is ops.TRUE else self.mask
        self.stores.append(Store(buffer, self.build_address(index), value, frozenset(axes), mask, atomic))

    def store(self, name: str, index: sympy.Expr, value: Value, mode: str | None = None) -> None:
        assert mode in (None, "atomic_add"), mode
        self._add_store(name, index, value, self.pointwise_axes + self.reduction_axes, atomic=mode is not None)

    def store_reduction(self, name: str, index: sympy.Expr, value: Value) -> None:
        self._add_store(name, index, value, self.pointwise_axes, atomic=False)

    def _build_dot(self, dtype: torch.dtype, lhs: Value, rhs: Value, *scales: Value) -> Value:
        """Return a `Dot`, or a `ScaledDot` if `scales` holds `alpha`, `beta` and the bias."""
        accumulator_type = torch.float32 if dtype.is_floating_point else torch.int32
        dot = Dot(accumulator_type, ops.cast(lhs, dtype), ops.cast(rhs, dtype), self.reduction_axes)
        return ScaledDot(torch.float32, dot, *scales) if scales else dot

    def bucketize(self, row: Value, boundaries: tuple[str, int, int, int], *_args: Any, **_kwargs: Any) -> Value:
        """Only a grouped matmul calls this, with its row index and its contiguous offsets."""
        name, count, *_ = boundaries
        assert isinstance(row, Index) and isinstance(row.expr, Axis), row
        offsets = get_graph_buffer(name)
        return GroupIndex(torch.int32, Load(offsets.dtype, offsets, Address(sympy.S.Zero)), int(count), row.expr)

    def reduction(self, dtype: torch.dtype, src_dtype: torch.dtype, reduction_type: str, value: Any) -> Any:
        if reduction_type == "dot":
            return self._build_dot(src_dtype, *value)
        if reduction_type == "sort":
            return sorting.trace_sort(src_dtype, self.reduction_axes, *value)
        # The bounds vary along the reduced axes, so their check cannot be deferred to the store.
        value, self.in_bounds = self._add_bounds_check(value, self.in_bounds), ops.TRUE
        if reduction_type in _SIMPLE_KINDS:
            value = ops.cast(value, self._resolve_dtype(dtype))
            kind = _SIMPLE_KINDS[reduction_type]
            if value.dtype == torch.bool:
                kind = {"sum": "max", "prod": "min"}.get(kind, kind)
            (result,) = self._reduce(kind, _widen_to_32_bits(value))
            # The maximum of an empty axis is the lowest int32, which a cast would turn into True.
            is_maximum_of_bools = value.dtype == torch.bool and kind == "max"
            return ops.gt(result, 0) if is_maximum_of_bools else ops.cast(result, value.dtype)
        if reduction_type in ("argmax", "argmin"):
            _, index = self._reduce(reduction_type, _widen_to_32_bits(value), self._build_reduction_index())
            return ops.cast(index, torch.int64)
        if reduction_type == "welford_reduce":
            return self._reduce("welford", value, ops.const(0, value.dtype), ops.const(1, value.dtype))
        raise NotImplementedError(f"the tile IR has no reduction {reduction_type!r}")

    def _reduce(self, kind: str, *state: Value) -> tuple[Value, ...]:
        over = frozenset(self.reduction_axes)
        return Reduce(state[0].dtype, kind, state, over).items() if over else state

    def _build_reduction_index(self) -> Value:
        """Return the linear index among the reduced elements. The body's axes are still in logical order."""
        position = sympy.S.Zero
        for axis in self.reduction_axes:
            position = position * axis.size + axis
        count = sympy.prod(axis.size for axis in self.reduction_axes)
        fits_int32 = sizes.guard_leq(sympy.sympify(count), sizes.INT32_MAX)
        return ops.index(indexing.normalize(position), torch.int32 if fits_int32 else torch.int64)

    def scan(self, dtypes: Sequence[torch.dtype], combine_fn: Callable[..., Any], values: Sequence[Value]) -> Any:
        types = [self._resolve_dtype(dtype) for dtype in dtypes]
        args = tuple(_widen_to_32_bits(ops.cast(value, dtype)) for value, dtype in zip(values, types, strict=True))
        a, b = (tuple(Param(arg.dtype, f"{side}{i}") for i, arg in enumerate(args)) for side in "ab")
        sides = (tuple(ops.cast(p, t) for p, t in zip(side, types, strict=True)) for side in (a, b))
        results = OpsWrapper._unwrap(tuple(combine_fn(*sides)))
        state = tuple(_widen_to_32_bits(ops.cast(result, dtype)) for result, dtype in zip(results, types, strict=True))
        combine = Function(a + b, state)
        items = Scan(args[0].dtype, combine, args, self.reduction_axes).items() if self.reduction_axes else args
        return tuple(ops.cast(item, dtype) for item, dtype in zip(items, types, strict=True))


def _select_guards(mask: Value, address: Address) -> Value:
    """Return the conjuncts of `mask` that may keep `address` in bounds. A range of unrelated axes cannot."""

    def is_guard(condition: Value) -> bool:
        is_data_dependent = any(isinstance(value, Load | HostScalar | Param) for value in walk([condition]))
        return is_data_dependent or not condition.axes or bool(condition.axes & address.axes)

    return ops.all_of(filter(is_guard, ops.get_conjuncts(mask)))


def remove_unrelated_masks(kernel: Kernel) -> Kernel:
    """Return `kernel` without the masks that have stopped guarding their loads, because an axis has been split."""

    def remove(x: Value) -> Value | None:
        if isinstance(x, Load) and x.mask:
            return ops.fold_constants(Load(x.dtype, x.buffer, x.address, _select_guards(x.mask, x.address)))
        return None

    return kernel.transform(remove)


def _widen_to_32_bits(value: Value) -> Value:
    """Cast `value` to int32 if it is narrower: reductions and scans need at least 32 bits."""
    return ops.cast(value, torch.int32) if value.dtype.itemsize < 4 else value


def _get_indexing_operators(node: ComputedBuffer) -> tuple[str, ...]:
    """Return the user's operators among the origins of `node` that take an index tensor."""
    operators = {
        str((origin.meta.get("original_aten") or origin.target).overloadpacket)
        for origin in node.get_origins()
        if isinstance(origin.target, torch._ops.OpOverload)
        and not origin.target.is_view
        and any(argument.name in ("index", "indices") for argument in origin.target._schema.arguments)
    }
    return tuple(sorted(operators))


def trace_node(node: ComputedBuffer, chip: Chip) -> tuple[Kernel, set[str]]:
    """Return the kernel of `node` and `Tracer.rounded_buffers`. The axes are unmerged, to keep the logical order."""
    extents, body, _ = node.get_default_sizes_body()
    pointwise_axes, reduction_axes = ([Axis(V.graph.sizevars.simplify(size)) for size in group] for group in extents)
    if any(axis.size == 0 for axis in pointwise_axes):
        return Kernel(()), set()
    tracer = Tracer(chip, pointwise_axes, reduction_axes, _get_indexing_operators(node))
    with V.set_ops_handler(tracer):
        body(pointwise_axes, reduction_axes)
    dead_stores = [store for store in tracer.stores if isinstance(store.mask, Const)]
    return Kernel(tuple(store for store in tracer.stores if store not in dead_stores)), tracer.rounded_buffers
