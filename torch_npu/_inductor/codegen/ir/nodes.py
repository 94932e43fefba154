"""The tile IR: a pure dataflow graph over named axes.

A value represents a tensor, indexed by the axes in its `axes`. It is constant along every
other axis, so broadcasts and permutations need no node. The plan, not the IR, specifies the loop
order and the tile sizes. Values are interned, so equal values are the same object.
"""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import sympy
import torch

if TYPE_CHECKING:

    class _AxisBase:
        """The members of `sympy.Dummy` that axes use. mypy skips sympy, and allows any attribute of a skipped base."""

        dummy_index: int

        def __new__(cls, name: str, **assumptions: bool) -> Self: ...
        def __mul__(self, other: sympy.Expr) -> sympy.Expr: ...

        __add__ = __radd__ = __rmul__ = __mul__
else:
    _AxisBase = sympy.Dummy


class Axis(_AxisBase):
    """An index from 0 to `size`.

    An axis that is split among programs has a `split_index` axis: split `i` covers the indices from
    `i * split_size` up to `(i + 1) * split_size`, and a reduction over the axis gives one result per split.
    """

    size: sympy.Expr
    split_index: Axis | None
    split_size: sympy.Expr | None

    def __new__(cls, size: Any, split_index: Axis | None = None, split_size: sympy.Expr | None = None) -> Axis:
        axis = super().__new__(cls, "a", integer=True, nonnegative=True)
        axis.size, axis.split_index, axis.split_size = sympy.sympify(size), split_index, split_size
        return axis


Axes = frozenset[Axis]
NO_AXES: Axes = frozenset()


def get_axes(expr: sympy.Expr) -> Axes:
    return frozenset(s for s in expr.free_symbols if isinstance(s, Axis))


def with_split_indices(axes: Iterable[Axis]) -> Axes:
    return frozenset(a for axis in axes for a in (axis, axis.split_index) if a is not None)


class Affine(NamedTuple):
    """An index as `offset + sum(stride * axis) + non_affine`."""

    offset: sympy.Expr
    strides: dict[Axis, sympy.Expr]
    non_affine: sympy.Expr  # terms such as `a // 3`, which no stride describes


@functools.lru_cache(1 << 14)
def to_affine(expr: sympy.Expr) -> Affine:
    offset = non_affine = sympy.S.Zero
    strides: dict[Axis, sympy.Expr] = {}
    for term in sympy.Add.make_args(expr):
        if not (axes := get_axes(term)):
            offset += term
            continue
        stride, factor = term.as_independent(*axes, as_Add=False)
        if isinstance(factor, Axis):
            strides[factor] = strides.get(factor, sympy.S.Zero) + stride
        else:
            non_affine += term
    return Affine(offset, strides, non_affine)


@dataclass(frozen=True)
class Buffer:
    """A tensor in global memory, with its variable name in the wrapper."""

    name: str
    dtype: torch.dtype

    @property
    def storage(self) -> Buffer:
        """The buffer that a launch passes."""
        return self


@dataclass(frozen=True)
class WordBuffer(Buffer):
    """The memory of `base`, as elements of another type."""

    base: Buffer

    @property
    def storage(self) -> Buffer:
        return self.base


@dataclass(frozen=True)
class Address:
    """An element offset: `index + sum(value * stride for value, stride in gathers)`."""

    index: sympy.Expr
    gathers: tuple[tuple[Value, sympy.Expr], ...] = ()

    @cached_property
    def affine(self) -> Affine:
        return to_affine(self.index)

    @cached_property
    def axes(self) -> Axes:
        return with_split_indices(get_axes(self.index)).union(*(value.axes for value, _ in self.gathers))

    @cached_property
    def effective_strides(self) -> dict[Axis, sympy.Expr]:
        """The affine strides. An axis that only a gather index depends on has the stride of that gather."""
        return {axis: stride for value, stride in self.gathers for axis in value.axes} | self.affine.strides

    @property
    def is_strided(self) -> bool:
        """Whether an offset and one stride per axis describe the address."""
        return not self.gathers and self.affine.non_affine == 0

    def map(self, map_value: ValueMap, map_index: IndexMap) -> Address:
        return Address(map_index(self.index), tuple((map_value(v), s) for v, s in self.gathers))


class _Interned(type):
    _instances: weakref.WeakValueDictionary[tuple[Any, ...], Any] = weakref.WeakValueDictionary()

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        value = super().__call__(*args, **kwargs)
        return cls._instances.setdefault((cls, *value.get_key()), value)


@dataclass(frozen=True, eq=False, repr=False)
class Value(metaclass=_Interned):
    dtype: torch.dtype

    def get_key(self) -> tuple[Any, ...]:
        return tuple(self.__dict__.values())

    @property
    def inputs(self) -> tuple[Value, ...]:
        return ()

    @cached_property
    def axes(self) -> Axes:
        return NO_AXES.union(*(value.axes for value in self.inputs))

    def map(self, map_value: ValueMap, map_index: IndexMap) -> Value:
        """Return this node with `map_value` applied to its inputs and `map_index` to its index expressions."""
        return self


type ValueMap = Callable[[Value], Value]
type IndexMap = Callable[[sympy.Expr], sympy.Expr]


@dataclass(frozen=True, eq=False, repr=False)
class Const(Value):
    value: bool | int | float

    def get_key(self) -> tuple[Any, ...]:
        return self.dtype, repr(self.value)  # distinguishes -0.0 from 0.0, and matches NaN with NaN


@dataclass(frozen=True, eq=False, repr=False)
class Index(Value):
    """An expression of axes and sizes, as a value. Without axes, the host computes it."""

    expr: sympy.Expr

    @cached_property
    def axes(self) -> Axes:
        return with_split_indices(get_axes(self.expr))

    def map(self, map_value: ValueMap, map_index: IndexMap) -> Value:
        return Index(self.dtype, map_index(self.expr))


@dataclass(frozen=True, eq=False, repr=False)
class Param(Value):
    """A value that comes from outside the graph: an argument of a `Function`, or a variable."""

    name: str
    over: Axes = NO_AXES

    @cached_property
    def axes(self) -> Axes:
        return self.over


@dataclass(frozen=True, eq=False, repr=False)
class HostScalar(Value):
    """The element of a 0-d CPU tensor, which the launch passes by value."""

    buffer: Buffer


@dataclass(frozen=True, eq=False, repr=False)
class Load(Value):
    """Where `mask` is false, the address may be invalid, and the value must not affect a result."""

    buffer: Buffer
    address: Address
    mask: Value | None = None

    @property
    def inputs(self) -> tuple[Value, ...]:
        gathered = tuple(value for value, _ in self.address.gathers)
        return gathered if self.mask is None else (*gathered, self.mask)

    @cached_property
    def axes(self) -> Axes:
        return self.address.axes | (self.mask.axes if self.mask else NO_AXES)

    def map(self, map_value: ValueMap, map_index: IndexMap) -> Value:
        mask = self.mask and map_value(self.mask)
        return Load(self.dtype, self.buffer, self.address.map(map_value, map_index), mask)


@dataclass(frozen=True, eq=False, repr=False)
class Op(Value):
    """A pointwise operation; `ops.SIGNATURES` lists them."""

    name: str
    args: tuple[Value, ...]

    @property
    def inputs(self) -> tuple[Value, ...]:
        return self.args

    def map(self, map_value: ValueMap, map_index: IndexMap) -> Value:
        return Op(self.dtype, self.name, tuple(map(map_value, self.args)))


@dataclass(frozen=True, eq=False, repr=False)
class Assert(Op):
    """The operation "checked": its first argument, after the kernel has aborted if the second one is false."""

    message: str
    operators: tuple[str, ...]  # the user's operators that requested the check

    def map(self, map_value: ValueMap, map_index: IndexMap) -> Value:
        return dataclasses.replace(self, args=tuple(map(map_value, self.args)))


@dataclass(frozen=True)
class Function:
    params: tuple[Param, ...]
    results: tuple[Value, ...]


def get_mapped_axes(expr: sympy.Expr) -> list[Axis]:
    """Return the axes of `expr`, the substitute for one axis, outermost first."""
    strides = to_affine(expr).strides
    return sorted(strides, key=lambda axis: -abs(strides[axis].xreplace(dict.fromkeys(expr.free_symbols, 2))))


def _map_axes(axes: tuple[Axis, ...], map_index: IndexMap) -> tuple[Axis, ...]:
    if map_index is _identity:
        return axes
    return tuple(dict.fromkeys(mapped_axis for axis in axes for mapped_axis in get_mapped_axes(map_index(axis))))


class AxisOp(Value):
    """An operation along the axes `over`: a reduction, a scan or a dot."""

    if TYPE_CHECKING:

        @property
        def over(self) -> Axes: ...


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(AxisOp):
    """Item `item` of the state that results from combining the states `args` over the axes `over`.

    `reductions.MONOIDS` defines the state of each `kind`. For "sum" it is one number; for "welford" it is a
    mean, a sum of squared deviations and a count.
    """

    kind: str
    args: tuple[Value, ...]
    over: Axes
    item: int = 0

    @property
    def inputs(self) -> tuple[Value, ...]:
        return self.args

    @cached_property
    def axes(self) -> Axes:
        return with_split_indices(self.over).union(*(arg.axes for arg in self.args)) - self.over

    def items(self) -> tuple[Reduce, ...]:
        return tuple(Reduce(arg.dtype, self.kind, self.args, self.over, i) for i, arg in enumerate(self.args))

    def map(self, map_value: ValueMap, map_index: IndexMap) -> Value:
        over = frozenset(_map_axes(tuple(self.over), map_index))
        return Reduce(self.dtype, self.kind, tuple(map(map_value, self.args)), over, self.item)


@dataclass(frozen=True, eq=False, repr=False)
class Scan(AxisOp):
    """Item `item` of the inclusive prefixes of `args` under `combine`, along the axes `along`.

    A scan runs forwards; a reversed one has negative strides. On a split axis, each split
    after the first starts from `prefix`. With `is_total`, the value is the last prefix only.
    """

    combine: Function
    args: tuple[Value, ...]
    along: tuple[Axis, ...]
    item: int = 0
    prefix: tuple[Value, ...] = ()
    is_total: bool = False

    @property
    def inputs(self) -> tuple[Value, ...]:
        return self.args + self.prefix

    @property
    def over(self) -> Axes:
        return frozenset(self.along)

    @cached_property
    def axes(self) -> Axes:
        axes = with_split_indices(self.along).union(*(value.axes for value in self.inputs))
        return axes - self.over if self.is_total else axes

    def items(self) -> tuple[Scan, ...]:
        return tuple(dataclasses.replace(self, dtype=arg.dtype, item=i) for i, arg in enumerate(self.args))

    def map(self, map_value: ValueMap, map_index: IndexMap) -> Value:
        args, prefix = tuple(map(map_value, self.args)), tuple(map(map_value, self.prefix))
        return Scan(self.dtype, self.combine, args, _map_axes(self.along, map_index), self.item, prefix, self.is_total)


@dataclass(frozen=True, eq=False, repr=False)
class Dot(AxisOp):
    """The sum of `lhs * rhs` along the axes `along`. Operands keep their storage type; `dtype` is fp32 or int32.

    The contraction has several axes if an operand is unpacked or scaled in groups along it.
    """

    lhs: Value
    rhs: Value
    along: tuple[Axis, ...]

    @property
    def inputs(self) -> tuple[Value, ...]:
        return self.lhs, self.rhs

    @property
    def over(self) -> Axes:
        return frozenset(self.along)

    @property
    def storage_type(self) -> torch.dtype:
        """The type of the result as a tensor."""
        return self.lhs.dtype if self.dtype.is_floating_point else self.dtype

    @cached_property
    def axes(self) -> Axes:
        return (self.lhs.axes | self.rhs.axes | with_split_indices(self.over)) - self.over

    def map(self, map_value: ValueMap, map_index: IndexMap) -> Value:
        return Dot(self.dtype, map_value(self.lhs), map_value(self.rhs), _map_axes(self.along, map_index))


@dataclass(frozen=True, eq=False, repr=False)
class GroupIndex(Value):
    """The index of the range of `row` that holds the current row, or `count` after the last range.

    The ranges end at `count` contiguous offsets, from `first_end` on. No tile spans two, so the value has no axes.
    """

    first_end: Value
    count: int
    row: Axis

    @property
    def inputs(self) -> tuple[Value, ...]:
        return (self.first_end,)

    def map(self, map_value: ValueMap, map_index: IndexMap) -> Value:
        (row,) = _map_axes((self.row,), map_index)
        return GroupIndex(self.dtype, map_value(self.first_end), self.count, row)


@dataclass(frozen=True, eq=False, repr=False)
class ScaledDot(Value):
    """`alpha * dot + beta * bias`, as in `addmm`. The intermediate `dot` must not be rounded to a half type."""

    dot: Value
    alpha: Value
    beta: Value
    bias: Value  # zero if `beta` is

    @property
    def inputs(self) -> tuple[Value, ...]:
        return self.dot, self.alpha, self.beta, self.bias

    def map(self, map_value: ValueMap, map_index: IndexMap) -> Value:
        return ScaledDot(self.dtype, *map(map_value, self.inputs))


@dataclass(frozen=True)
class Store:
    """Writes `value`, or with `atomic` adds it, once for each point of `axes` where `mask` holds."""

    buffer: Buffer
    address: Address
    value: Value
    axes: Axes
    mask: Value | None = None
    atomic: bool = False

    @property
    def inputs(self) -> tuple[Value, ...]:
        gathered = (value for value, _ in self.address.gathers)
        return (self.value, *gathered, *([self.mask] if self.mask else []))

    def map(self, map_value: ValueMap, map_index: IndexMap) -> Store:
        axes = with_split_indices(_map_axes(tuple(self.axes), map_index))
        address, mask = self.address.map(map_value, map_index), self.mask and map_value(self.mask)
        return Store(self.buffer, address, map_value(self.value), axes, mask, self.atomic)


def walk(roots: Iterable[Value], stop: Callable[[Value], bool] | None = None) -> Iterator[Value]:
    """Yield `roots` and their transitive inputs in post-order, skipping the inputs of values that satisfy `stop`."""
    visited: set[Value] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        value, is_expanded = stack.pop()
        if is_expanded:
            yield value
        elif value not in visited:
            visited.add(value)
            stack.append((value, True))
            if not (stop and stop(value)):
                stack.extend((arg, False) for arg in reversed(value.inputs))


def _identity(expr: sympy.Expr) -> sympy.Expr:
    return expr


type Rule = Callable[[Value], Value | None]


def transform(
    roots: Iterable[Value],
    rule: Rule | None = None,
    map_index: IndexMap = _identity,
    replace: Mapping[Value, Value] | None = None,
) -> dict[Value, Value]:
    """Map each value to its rebuilt form, inputs first. `rule` returns a rebuilt value's replacement, or None."""
    mapping = dict(replace or {})
    for value in walk(roots, stop=mapping.__contains__):
        if value not in mapping:
            is_unchanged = map_index is _identity and all(mapping[arg] is arg for arg in value.inputs)
            rebuilt = value if is_unchanged else value.map(mapping.__getitem__, map_index)
            mapping[value] = (rule and rule(rebuilt)) or rebuilt
    return mapping


def apply_function(function: Function, *args: Value) -> tuple[Value, ...]:
    mapping = transform(function.results, replace=dict(zip(function.params, args, strict=True)))
    return tuple(mapping[result] for result in function.results)


@dataclass(frozen=True)
class Kernel:
    """Stores that one launch performs. Every load reads memory as it was before the launch."""

    stores: tuple[Store, ...]

    @cached_property
    def values(self) -> tuple[Value, ...]:
        return tuple(walk(value for store in self.stores for value in store.inputs))

    @cached_property
    def loads(self) -> tuple[Load, ...]:
        return tuple(value for value in self.values if isinstance(value, Load))

    @cached_property
    def dots(self) -> tuple[Dot, ...]:
        return tuple(value for value in self.values if isinstance(value, Dot))

    @cached_property
    def dot_operands(self) -> tuple[Load, ...]:
        """The loads that the dots' operands depend on."""
        return self.get_loads(operand for dot in self.dots for operand in dot.inputs)

    @cached_property
    def group_indices(self) -> tuple[GroupIndex, ...]:
        return tuple(value for value in self.values if isinstance(value, GroupIndex))

    @staticmethod
    def get_loads(roots: Iterable[Value]) -> tuple[Load, ...]:
        return tuple(value for value in walk(roots) if isinstance(value, Load))

    @cached_property
    def accesses(self) -> tuple[Load | Store, ...]:
        return self.loads + self.stores

    @property
    def mutated_buffers(self) -> tuple[Buffer, ...]:
        """The buffers that are both read and written, so that a repeated launch would give a different result."""
        loaded_buffers = {load.buffer for load in self.loads}
        return tuple(
            dict.fromkeys(store.buffer for store in self.stores if store.atomic or store.buffer in loaded_buffers)
        )

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        """All axes, in order of creation."""
        axes = NO_AXES.union(*(store.axes for store in self.stores), *(value.axes for value in self.values))
        axes = axes.union(*(v.over for v in self.values if isinstance(v, AxisOp)))
        return tuple(sorted(axes, key=lambda axis: axis.dummy_index))

    def transform(
        self, rule: Rule | None = None, map_index: IndexMap = _identity, replace: Mapping[Value, Value] | None = None
    ) -> Kernel:
        mapping = transform((value for store in self.stores for value in store.inputs), rule, map_index, replace)
        return Kernel(tuple(store.map(mapping.__getitem__, map_index) for store in self.stores))
