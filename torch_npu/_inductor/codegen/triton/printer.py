"""Prints values of the tile IR as Triton statements. It knows the tiles, but not the grid or the loops."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy
import sympy
import torch

from ...target.chips import Chip
from ..ir import ops, sizes
from ..ir.analysis import get_reversed_axis, has_padded_elements, is_rounded
from ..ir.nodes import (
    NO_AXES,
    Address,
    Assert,
    Axes,
    Axis,
    Const,
    Function,
    HostScalar,
    Index,
    Load,
    Op,
    Store,
    Value,
    to_affine,
    walk,
)
from ..ir.reductions import get_combine_function
from ..passes.byte_casts import is_cast_to_byte
from ..passes.masks import parse_range
from ..planning.plan import count_tiles
from ..planning.vector_costs import is_group_sum, is_transposed_reduction
from .ascend_idioms import (
    EXTENSION,
    print_folded_reduction,
    print_group_sum,
    print_saturating_cast,
    print_transposed_reduction,
)
from .dialects import Dims, get_dialect
from .signature import Signature, get_triton_type
from .statements import Scope, StatementWriter, Variable

_INFIX_OPERATORS = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "truncdiv": "//", "rem": "%"},
    **{"and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"},
    **{"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="},
}
_FLOAT32_BUILTINS = ("exp", "exp2", "log", "log2", "sqrt", "rsqrt", "sin", "cos", "erf", "floor", "ceil", "div_rn")
_LIBDEVICE_NAMES = {"round": "nearbyint"}


@dataclass(frozen=True, eq=False, repr=False)
class TileReduction(Value):
    """A reduction of a simple `kind` across the lanes of one tile."""

    kind: str
    arg: Value
    over: Axes

    @property
    def inputs(self) -> tuple[Value, ...]:
        return (self.arg,)

    @property
    def axes(self) -> Axes:  # type: ignore[override]
        return self.arg.axes - self.over


type AddressTerm = tuple[Variable, sympy.Expr]  # an index and its stride


def _is_rounding(value: Op) -> bool:
    """Return whether `value` widens the result of a cast to a half type."""
    return value.name == "cast" and value.args[0].dtype in ops.HALF_TYPES and ops.is_op(value.args[0], "cast")


def _print_literal(const: Const) -> str:
    number = const.value
    if const.dtype == torch.float32 and abs(number) > float(numpy.finfo(numpy.float32).max):
        with numpy.errstate(over="ignore"):
            number = float(numpy.float32(number))
    return repr(number) if math.isfinite(number) else f'float("{number}")'


class Printer(StatementWriter):
    """Each value is emitted once, in the outermost scope where its inputs exist.

    An axis whose tile is 1 is a scalar. The other axes are a variable's dimensions, in `axis_order`.
    """

    def __init__(self, chip: Chip, axis_order: Sequence[Axis], tiles: Mapping[Axis, int], signature: Signature) -> None:
        super().__init__()
        self.chip, self.dialect = chip, get_dialect(chip)
        self.axis_order, self.tiles, self.signature = tuple(axis_order), tiles, signature
        self.index_type = signature.index_type
        self.helper_names: dict[str, str] = {}  # by source
        self.bounds_masks: dict[Axis, Value] = {}  # for each axis, the lanes that are inside it
        self.axis_ranges: dict[Axis, tuple[Variable, Value | None]] = {}  # the first index of the tile, and the end
        self.zero_padded_axes: Axes = NO_AXES  # along which a load gives zero past the end
        self.thread_run_lengths: Mapping[Axis, int] = {}  # see `Plan`
        self.address_alignments: Mapping[Address, int] = {}  # what the first offset of a tile is a multiple of
        self.load_keywords = ""
        self.reshapes_reductions = False  # see `Plan`
        self.double_buffers_stores = False  # although the compiler's automatic double buffers are off
        self.traffic_bytes = 0
        self.has_assertions = False

    # Axes and shapes.

    def bind_axis(self, axis: Axis, name: str, start: str | None, end: Value | None) -> None:
        """Define the indices of the current tile along `axis`. `end` is None if every tile is full."""
        dims, dtype = self.get_dims([axis]), self.index_type
        lanes = self.print_lane_indices(axis) + ".to(tl.int64)" * (dtype == torch.int64)
        text = " + ".join(filter(None, (start, lanes if dims else None))) or f"tl.full([], 0, {get_triton_type(dtype)})"
        position = self.bind(Index(dtype, axis), self.emit_assignment(text, dims, name=name))
        self.axis_ranges[axis] = Variable(f"({start or 0})", (), self.scope), end
        self.bounds_masks[axis] = ops.lt(position, end) if end and dims else ops.TRUE

    def get_axis_end(self, axis: Axis) -> Value | None:
        """Return the size of `axis`, or None if its last tile is full."""
        return None if sizes.is_multiple(axis.size, self.tiles[axis]) else ops.index(axis.size, self.index_type)

    def print_lane_indices(self, axis: Axis) -> str:
        lanes = f"tl.arange(0, {self.tiles[axis]})"
        if axis not in self.thread_run_lengths:
            return lanes
        run_length = self.thread_run_lengths[axis]
        run_count = self.tiles[axis] // run_length
        return f"({lanes} % {run_count} * {run_length} + {lanes} // {run_count})"

    def add_dims(self, position: int, *axes: Axis, tiles: Sequence[int]) -> None:
        self.axis_order = (*self.axis_order[:position], *axes, *self.axis_order[position:])
        self.tiles = {**self.tiles, **dict(zip(axes, tiles, strict=True))}

    def get_bounds_mask(self, axes: Iterable[Axis]) -> Value:
        return ops.all_of(self.bounds_masks[axis] for axis in self.get_dims(axes))

    def get_dims(self, axes: Iterable[Axis]) -> Dims:
        selected = set(axes)
        return tuple(axis for axis in self.axis_order if axis in selected and self.tiles[axis] > 1)

    def get_shape(self, dims: Dims) -> list[int]:
        return [self.tiles[axis] for axis in dims]

    def expand_dims(self, variable: Variable, dims: Dims) -> str:
        """Return `variable`, permuted and expanded so that it broadcasts against a tile of `dims`."""
        text, order = variable.text, tuple(axis for axis in dims if axis in variable.dims)
        if order != variable.dims:
            text = f"tl.permute({text}, {tuple(map(variable.dims.index, order))})"
        if not variable.dims or len(variable.dims) == len(dims):
            return text
        return f"{text}[{', '.join(':' if axis in variable.dims else 'None' for axis in dims)}]"

    def broadcast_to(self, value: Value, dims: Dims) -> str:
        """Return `value` with exactly the shape of `dims`."""
        if isinstance(value, Const):
            return self._print_full(value, dims)
        variable = self.emit(value)
        text = self.expand_dims(variable, dims)
        return text if len(variable.dims) == len(dims) else f"tl.broadcast_to({text}, {self.get_shape(dims)})"

    def print_size(self, size: sympy.Expr) -> str:
        return str(self.signature.get_size(size))

    # Values.

    def emit(self, value: Value) -> Variable:
        """Return the variable that holds `value`, after emitting whatever is missing."""
        if value not in self.variables:
            for dependency in walk([value], stop=self.emits_own_inputs):
                if dependency not in self.variables and (dependency is value or not isinstance(dependency, Const)):
                    self.bind(dependency, self.emit_definition(dependency))
        return self.variables[value]

    def emits_own_inputs(self, value: Value) -> bool:
        return value in self.variables or isinstance(value, Load)

    def emit_definition(self, value: Value) -> Variable:
        match value:
            case Const():
                return Variable(self._print_full(value, ()), (), self.scopes[0])
            case HostScalar():
                return Variable(self.signature.get_scalar_name(value.buffer, value.dtype), (), self.scopes[0])
            case Index():
                return self._emit_index(value)
            case Load():
                return self._emit_load(value)
            case TileReduction():
                return self._emit_tile_reduction(value)
            case Assert():
                return self._emit_assertion(value)
        assert isinstance(value, Op), value
        return self._emit_op(value)

    def _print_full(self, const: Const, dims: Dims) -> str:
        shape, triton_type = self.get_shape(dims), get_triton_type(const.dtype)
        if const.dtype.is_floating_point and const is ops.const(-0.0, const.dtype):  # tl.full drops the sign
            return f"tl.full({shape}, {-(2**31)}, tl.int32).to(tl.float32, bitcast=True).to({triton_type})"
        return f"tl.full({shape}, {_print_literal(const)}, {triton_type})"

    def print_operand(self, value: Value, dims: Dims = (), allow_literal: bool = True) -> str:
        if isinstance(value, Const) and allow_literal and value.dtype in (torch.float32, torch.int32):
            # Triton gives a subnormal literal the type float64, and drops the sign of -0.0.
            if not (value.dtype == torch.float32 and abs(value.value) < 1e-37 and repr(value.value) != "0.0"):
                return _print_literal(value)
        return self.expand_dims(self.emit(value), dims)

    def _emit_op(self, value: Op) -> Variable:
        name, args = value.name, value.args
        variables = [self.emit(arg) for arg in args if not isinstance(arg, Const)]
        dims = self.get_dims(axis for variable in variables for axis in variable.dims)
        if self.dialect.deletes_scalar_roundings and not dims and _is_rounding(value):
            # An integer operation between the two casts keeps them.
            bits = f"({variables[0].text}.to(tl.int16, bitcast=True).to(tl.int32) & 0xFFFF).to(tl.int16)"
            text = f"{bits}.to({get_triton_type(args[0].dtype)}, bitcast=True).to({get_triton_type(value.dtype)})"
            return self.emit_hoisted(text, variables, dims)
        if dims and is_cast_to_byte(value) and not self.chip.supports_byte_truncation:
            return self.emit_hoisted(print_saturating_cast(variables[0].text, value.dtype), variables, dims)
        if name in ops.FLOAT_FUNCTIONS and len(args) == 2 and name not in _INFIX_OPERATORS:
            operands = [self.broadcast_to(arg, dims) for arg in args]
        else:
            # A literal takes its type from another operand.
            has_typed_operand = not all(isinstance(arg, Const) for arg in (args[1:] if name == "where" else args))
            allow_literal = has_typed_operand and name in (*_INFIX_OPERATORS, "where", "maximum", "minimum")
            operands = [self.print_operand(arg, dims, allow_literal) for arg in args]
        return self.emit_hoisted(self.print_expression(value, operands), variables, dims)

    def print_expression(self, value: Op, operands: list[str]) -> str:
        name, joined, is_float = value.name, ", ".join(operands), value.args[-1].dtype.is_floating_point
        if name in _INFIX_OPERATORS:
            return f" {_INFIX_OPERATORS[name]} ".join(operands)
        if name in ("cast", "bitcast"):
            return f"{joined}.to({get_triton_type(value.dtype)}{', bitcast=True' * (name == 'bitcast')})"
        if name == "neg":
            return f"{joined} * -1.0" if is_float else f"-{joined}"  # Triton's minus subtracts from +0
        if name == "not":
            return f"~{joined}"
        if name in ("maximum", "minimum"):
            return f"tl.{name}({joined}{', propagate_nan=tl.PropagateNan.ALL' * is_float})"
        if name == "div_rn" and value.dtype == torch.float64:
            return " / ".join(operands)
        if call := self.dialect.print_function(name, value.dtype, operands):
            return call
        if name in ("where", "abs") or (name in _FLOAT32_BUILTINS and value.dtype == torch.float32):
            return f"tl.{name}({joined})"
        return f"libdevice.{_LIBDEVICE_NAMES.get(name, name)}({joined})"

    def print_dot(self, lhs: str, rhs: str, accumulator: str | None, dtype: torch.dtype) -> str:
        precision = f'input_precision="{self.dialect.get_float32_dot_precision()}"' if dtype == torch.float32 else None
        return f"tl.dot({', '.join(filter(None, (lhs, rhs, accumulator, precision)))})"

    def _emit_assertion(self, assertion: Assert) -> Variable:
        value, condition = assertion.args
        is_valid = ops.or_(condition, ops.not_(self.get_bounds_mask(condition.axes)))
        variable, self.has_assertions = self.emit(is_valid), True
        if self.dialect.has_slow_assertions:
            if variable.dims:
                is_invalid = ops.where(is_valid, 0.0, 1.0)
                variable = self.emit(
                    ops.eq(TileReduction(torch.float32, "sum", is_invalid, frozenset(variable.dims)), 0)
                )
            self.emit_line(f"if {variable.text} == 0:", variable.scope)
            self.emit_line(f"    tl.device_assert(False, {assertion.message!a})", variable.scope)
        else:
            self.emit_line(f"tl.device_assert({variable.text}, {assertion.message!a})", variable.scope)
        # No user of the value may be hoisted above the assertion.
        result = self.emit(value)
        return Variable(result.text, result.dims, self.get_innermost_scope([result, variable]))

    def _emit_tile_reduction(self, value: TileReduction) -> Variable:
        variable = self.emit(value.arg)
        dims, reduced_dims = self.get_dims([*variable.dims, *value.over]), self.get_dims(value.over)
        text = self.broadcast_to(value.arg, dims)
        if self.dialect.flattens_reductions and len(reduced_dims) > 1 and dims == reduced_dims:
            # Each thread then reduces all of its own elements first. Only a whole tile may be flattened: Triton 3.6
            # gives a wrong result if the warps of another dimension lie between those of the flattened ones.
            text = f"tl.reshape({text}, [{math.prod(self.get_shape(dims))}])"
            dims = reduced_dims = dims[:1]
        for axis in reduced_dims:
            position, shape = dims.index(axis), self.get_shape(dims)
            dims = dims[:position] + dims[position + 1 :]
            text = self._print_dim_reduction(value, text, shape, position, variable.scope)
        return self.emit_hoisted(text, [variable], dims)

    def _print_dim_reduction(
        self, value: TileReduction, tile: str, shape: list[int], position: int, scope: Scope
    ) -> str:
        reduce, is_last = functools.partial(self._print_reduction, value), position == len(shape) - 1
        if value.dtype == torch.int64 and len(shape) == 1 and not self.chip.supports_int64_scalar_reduction:
            return f"tl.sum({reduce(f'{tile}[:, None]', 0)}, 0)"
        if self.reshapes_reductions and is_last:
            if is_group_sum(value.kind, value.dtype, shape):
                return print_group_sum(tile, shape, lambda text: self.emit_assignment(text, (), scope).text)
            if is_transposed_reduction(value.dtype, shape):
                return print_transposed_reduction(tile, shape, reduce)
            if value.kind in ("max", "min") and len(shape) == 1 and shape[0] >= 128 and shape[0] % 8 == 0:
                return print_folded_reduction(tile, shape[0], reduce)
        return self.dialect.print_reduction(tile, shape, position, value.dtype, reduce)

    def _print_reduction(self, value: TileReduction, tile: str, position: int) -> str:
        if value.kind == "sum" or (value.kind in ("max", "min") and not value.dtype.is_floating_point):
            return f"tl.{value.kind}({tile}, {position})"
        combine = get_combine_function(value.kind, value.dtype)  # tl.max ignores NaN
        return f"tl.reduce({tile}, {position}, {self.define_helper(combine, value.kind)})"

    def define_helper(self, function: Function, kind: str) -> str:
        """Define `function` as a `@triton.jit` function, and return its name."""
        body = Printer(self.chip, (), {}, self.signature)
        for parameter in function.params:
            body.bind(parameter, Variable(parameter.name, (), body.scope))
        body.emit_line(f"return {', '.join(body.emit(result).text for result in function.results)}")
        parameters = ", ".join(parameter.name for parameter in function.params)
        source = f"({parameters}):\n" + "".join(f"    {line}\n" for line in body.scope.lines)
        return self.helper_names.setdefault(source, f"combine_{kind}_{len(self.helper_names)}")

    # Indices and memory accesses.

    def _get_affine_terms(self, index: sympy.Expr) -> tuple[sympy.Expr, list[AddressTerm]]:
        offset, strides, non_affine = to_affine(index)
        assert non_affine == 0, f"the non-affine index {index} reached the printer"
        positions = {axis: self.variables[Index(self.index_type, axis)] for axis in strides}
        return offset, [(positions[axis], strides[axis]) for axis in self.axis_order if axis in strides]

    def _print_sum(self, offset: sympy.Expr, terms: list[AddressTerm], dims: Dims) -> str:
        """Scalars come first, because the Ascend compiler expects a base and then one stride per dimension."""
        ordered = sorted(terms, key=lambda term: max(map(dims.index, term[0].dims), default=-1))
        products = [
            self.expand_dims(x, dims) + f" * {self.print_size(stride)}" * (stride != 1) for x, stride in ordered
        ]
        return " + ".join([self.print_size(offset)] * (offset != 0) + products)

    def _emit_index(self, value: Index) -> Variable:
        if not value.axes:
            return Variable(self.signature.get_scalar_name(value.expr, value.dtype), (), self.scopes[0])
        offset, terms = self._get_affine_terms(value.expr)
        if value.dtype.itemsize <= self.index_type.itemsize:
            dims = self.get_dims(value.axes)
            text = self._print_sum(offset, terms, dims)
            text = text if value.dtype == self.index_type else f"({text}).to(tl.int32)"
            return self.emit_hoisted(text, [variable for variable, _ in terms], dims)
        # The positions are int32, but the value needs int64.
        strides = to_affine(value.expr).strides
        products = [ops.mul(ops.cast(Index(self.index_type, a), torch.int64), ops.index(s)) for a, s in strides.items()]
        return self.emit(functools.reduce(ops.add, [*products, ops.index(offset)]))

    def _compare_in_index_type(self, condition: Value) -> Value:
        """The Ascend compiler recognizes a range only if it compares the positions without a truncation."""
        if self.chip.honors_all_masks or not (bound := parse_range(condition)) or self.get_dims(bound.limit.axes):
            return condition
        if bound.limit.dtype.itemsize > self.index_type.itemsize:
            return condition
        return ops.op(bound.comparison, Index(self.index_type, bound.axis), ops.cast(bound.limit, self.index_type))

    def _get_reversed_axis(self, access: Load | Store) -> Axis | None:
        """Return the dimension that is copied in ascending order, and reversed on the chip."""
        axis = get_reversed_axis(access, self.chip)
        return axis if axis is not None and self.tiles[axis] > 1 else None

    def _print_last_lane(self, axis: Axis) -> str:
        start, end = self.axis_ranges[axis]
        if end is None:
            return str(self.tiles[axis] - 1)
        return f"(tl.minimum({self.emit(end).text} - {start.text}, {self.tiles[axis]}) - 1)"

    def _print_reversal(self, tile: str, dims: Dims, axis: Axis, dtype: torch.dtype) -> str:
        """Return `tile` with its valid lanes along `axis`, its last dimension, in reverse order."""
        lanes = f"tl.maximum({self._print_last_lane(axis)} - {self.print_lane_indices(axis)}, 0).to(tl.int32)"
        indices = (
            f"tl.broadcast_to({self.expand_dims(Variable(lanes, (axis,), self.scope), dims)}, {self.get_shape(dims)})"
        )
        if dtype.itemsize > 1:
            return f"tl.gather({tile}, {indices}, {len(dims) - 1})"
        storage_type = get_triton_type(torch.int8 if dtype == torch.bool else dtype)
        return f"tl.gather({tile}.to(tl.int32), {indices}, {len(dims) - 1}).to({storage_type})"

    def _hide_last_stride(self, access: Load | Store, terms: list[AddressTerm]) -> list[AddressTerm]:
        """Pass the constant last stride of a masked load as an argument, so that its elements stay padded.

        The Ascend compiler would compact them to a misaligned address after a lower bound, and overwrite `other`.
        """
        tiled = [term for term in terms if term[0].dims]
        position, stride = min(tiled, key=lambda term: abs(sizes.get_hint(term[1])), default=(None, sympy.S.One))
        if not (
            position and stride.is_Integer and stride > 1 and has_padded_elements(access, position.dims[0], self.chip)
        ):
            return terms
        argument = self.emit(Index(self.index_type, stride))
        scaled = Variable(f"({position.text} * {argument.text})", position.dims, position.scope)
        return [(scaled, sympy.S.One) if term[0] is position else term for term in terms]

    def _print_access(self, access: Load | Store) -> tuple[str, str | None, Dims, list[Variable]]:
        """Return the pointers, the mask, their dimensions, and the variables that they use."""
        offset, terms = self._get_affine_terms(access.address.index)
        if (axis := self._get_reversed_axis(access)) is not None:
            position, start = self.variables[Index(self.index_type, axis)], self.axis_ranges[axis][0]
            last_index = Variable(f"({start.text} + {self._print_last_lane(axis)})", (), position.scope)
            lanes = Variable(self.print_lane_indices(axis), (axis,), position.scope)
            terms = [term for term in terms if term[0] is not position]
            terms += [(last_index, sympy.S.NegativeOne), (lanes, sympy.S.One)]
        terms = self._hide_last_stride(access, terms)
        terms += [(self.emit(ops.cast(index, self.index_type)), stride) for index, stride in access.address.gathers]
        conditions = [
            *ops.get_conjuncts(self.get_bounds_mask(access.axes)),
            *ops.get_conjuncts(access.mask or ops.TRUE),
        ]
        masks = [self.emit(self._compare_in_index_type(condition)) for condition in conditions]
        variables = [variable for variable, _ in terms] + masks
        address_dims = {axis for variable, _ in terms for axis in variable.dims}
        dims = self.get_dims(axis for variable in variables for axis in variable.dims)
        dims = self.dialect.order_access_dims(access.address, dims)
        if self.dialect.rejects_negative_offsets and offset.is_negative:  # pass it as an argument
            terms, offset = [(self.emit(Index(self.index_type, offset)), sympy.S.One), *terms], sympy.S.Zero
        offsets = self._print_sum(offset, terms, dims)
        if len(address_dims) < len(dims):
            offsets = " + ".join(filter(None, (offsets, f"tl.zeros({self.get_shape(dims)}, tl.int32)")))
        if access.address in self.address_alignments and len(dims) == 1:
            offsets = f"tl.multiple_of({offsets}, {self.address_alignments[access.address]})"
        pointers = self.signature.get_pointer_name(access.buffer.storage)
        if access.buffer.storage is not access.buffer:
            pointers += f".to(tl.pointer_type({get_triton_type(access.buffer.dtype)}))"
        pointers += f" + ({offsets})" if offsets else ""
        return pointers, " & ".join(self.expand_dims(mask, dims) for mask in masks) or None, dims, variables

    def count_traffic(self, access: Load | Store, dims: Dims, scope: Scope) -> None:
        elements_per_tile = math.prod(sizes.count_elements([axis]) / count_tiles(self.tiles, [axis]) for axis in dims)
        self.traffic_bytes += round(elements_per_tile * scope.execution_count) * access.buffer.dtype.itemsize

    def print_load(self, load: Load) -> tuple[str, Dims, list[Variable]]:
        """Return the call that loads a tile, its dimensions, and the variables that it uses."""
        pointers, mask, dims, variables = self._print_access(load)
        # Masked lanes may hold anything, unless they could be used as an index or summed by a dot.
        needs_zeros = load.mask or load.axes & self.zero_padded_axes or not load.dtype.is_floating_point
        masking = f", {mask}{', other=0' * bool(needs_zeros)}" if mask else ""
        return f"tl.load({pointers}{masking}{self.load_keywords})", dims, variables

    def convert_loaded_tile(self, load: Load, tile: Variable) -> Variable:
        """Return `tile` with the type of `load`, and with its dimensions in `axis_order`."""
        if (axis := self._get_reversed_axis(load)) is not None:
            tile = self.emit_hoisted(self._print_reversal(tile.text, tile.dims, axis, load.dtype), [tile], tile.dims)
        if load.dtype == torch.bool:
            tile = self.emit_hoisted(f"{tile.text} != 0", [tile], tile.dims)
        ordered = self.get_dims(tile.dims)
        return tile if ordered == tile.dims else self.emit_hoisted(self.expand_dims(tile, ordered), [tile], ordered)

    def _emit_load(self, load: Load) -> Variable:
        text, dims, variables = self.print_load(load)
        tile = self.emit_hoisted(text, variables, dims)
        self.count_traffic(load, dims, tile.scope)
        return self.convert_loaded_tile(load, tile)

    def emit_store(self, store: Store) -> None:
        value = ops.cast(store.value, store.buffer.dtype)
        value = ops.cast(value, torch.int8) if value.dtype == torch.bool else value
        self.emit(value)
        pointers, mask, dims, _ = self._print_access(store)
        tile = self.broadcast_to(value, dims)
        if (axis := self._get_reversed_axis(store)) is not None:
            tile = self._print_reversal(tile, dims, axis, store.buffer.dtype)
        if self.double_buffers_stores and is_rounded(store) and math.prod(self.get_shape(dims)) >= 1024:
            tile = self.emit_assignment(tile, dims).text
            self.emit_line(f"{EXTENSION}.multibuffer({tile}, 2)")
        arguments = ", ".join(filter(None, (pointers, tile, mask)))
        self.emit_line(
            f"tl.atomic_add({arguments}{self.dialect.atomic_keywords})" if store.atomic else f"tl.store({arguments})"
        )
        self.count_traffic(store, dims, self.scope)
