"""Finds the kernels that differ only in buffers and numbers, and builds the one kernel that stands for them all."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import sympy
import torch

from ..ir import sizes
from ..ir.analysis import analyze, get_access_bytes
from ..ir.members import MemberBuffer, MemberInteger
from ..ir.nodes import Address, Axis, Buffer, Const, HostScalar, Index, Kernel, Store, Value, to_affine

MAX_DISTINGUISHED_SIZE = 1024  # a tile rarely covers more of a parallel axis that is not its only one
_FLOAT32 = torch.finfo(torch.float32)

type Description = tuple[Any, ...]  # a tag and its operands


@functools.cache
def _get_axis_placeholder(number: int) -> sympy.Symbol:
    return sympy.Dummy("axis", integer=True, nonnegative=True)


def _is_variable_constant(const: Const) -> bool:
    """Return whether a kernel can select `const` at run time. Zeros, infinities and NaN are part of its structure."""
    if const.dtype == torch.float32:
        return _FLOAT32.tiny <= abs(const.value) <= _FLOAT32.max
    return const.dtype in (torch.int32, torch.int64)


class KernelStructure:
    """A kernel as a hashable `key`, and the `buffers` and `numbers` that the key leaves out."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.byte_count = sum(map(get_access_bytes, kernel.accesses))
        self.buffers: dict[Buffer, int] = {}
        self.numbers: list[Any] = [axis.size for axis in kernel.axes]
        self._axis_numbers = {axis: i for i, axis in enumerate(kernel.axes)}
        self._value_numbers = {value: i for i, value in enumerate(kernel.values)}
        self.nodes = (*map(self._describe_node, kernel.values), *map(self._describe_node, kernel.stores))
        self.key = self.nodes, self._describe_tile_shape()

    def _describe_tile_shape(self) -> Description:
        """The members share one plan, so they need the same axis order, and inner axes within a factor of 4."""
        if len(self.kernel.axes) < 2:
            return (len(self.kernel.axes),)
        analysis = analyze(self.kernel)
        lengths = (
            sizes.get_hint(axis.size)
            if axis in analysis.serial_axes
            else min(sizes.get_hint(axis.size), MAX_DISTINGUISHED_SIZE)
            for axis in analysis.axis_order[1:]
        )
        magnitudes = tuple(((length - 1).bit_length() + 1) // 2 for length in lengths)
        return tuple(map(self._axis_numbers.__getitem__, analysis.axis_order)), magnitudes

    def _describe_node(self, node: Value | Store) -> Description:
        if isinstance(node, Const) and _is_variable_constant(node):
            self.numbers.append(node.value if node.dtype.is_floating_point else sympy.Integer(node.value))
            return "constant", node.dtype, len(self.numbers) - 1
        if isinstance(node, Const):
            return "literal", node
        return "node", type(node), *(self._describe(getattr(node, field.name)) for field in dataclasses.fields(node))

    def _describe(self, item: Any) -> Description:
        match item:
            case Value():
                return "value", self._value_numbers[item]
            case Axis():
                return "axis", self._axis_numbers[item]
            case Buffer():
                return "buffer", self.buffers.setdefault(item, len(self.buffers)), item.dtype
            case Address(index, gathers):
                described = ((self._describe(value), self._describe_stride(stride)) for value, stride in gathers)
                return "node", Address, self._describe_index(index), ("tuple", *(("tuple", *x) for x in described))
            case tuple():
                return "tuple", *map(self._describe, item)
            case frozenset():
                return "set", *sorted(map(self._describe, item))
            case sympy.Expr():
                return self._describe_index(item)
        return "literal", item

    def _describe_integer(self, integer: sympy.Expr) -> Description:
        self.numbers.append(integer)
        return "integer", len(self.numbers) - 1, bool(integer.is_negative)

    def _describe_stride(self, stride: sympy.Expr) -> Description:
        return ("literal", stride) if stride in (1, -1) or not stride.is_integer else self._describe_integer(stride)

    def _describe_index(self, index: sympy.Expr) -> Description:
        offset, strides, non_affine = to_affine(index)
        if non_affine != 0:
            non_affine = non_affine.xreplace({axis: _get_axis_placeholder(i) for axis, i in self._axis_numbers.items()})
        terms = [(i, self._describe_stride(strides[axis])) for axis, i in self._axis_numbers.items() if axis in strides]
        return "index", self._describe_integer(offset) if offset.is_integer else ("literal", offset), non_affine, *terms


class _Generalizer:
    """Builds a kernel from the members' common key. What differs among them becomes a placeholder."""

    def __init__(self, members: Sequence[KernelStructure], name: str) -> None:
        self.name = name
        self.buffer_columns = list(zip(*(member.buffers for member in members), strict=True))
        self.number_columns = list(zip(*(member.numbers for member in members), strict=True))
        self.integers: dict[tuple[sympy.Expr, ...], sympy.Expr] = {}  # equal columns share a symbol
        self.axes = [Axis(self._get_integer(i)) for i in range(len(members[0].kernel.axes))]
        self.nodes: list[Any] = []
        for description in members[0].nodes:
            self.nodes.append(self._build(description))

    def _get_integer(self, number: int) -> sympy.Expr:
        if (column := self.number_columns[number]) not in self.integers:
            self.integers[column] = column[0] if len(set(column)) == 1 else MemberInteger(column)
        return self.integers[column]

    def _build_constant(self, dtype: torch.dtype, number: int) -> Value:
        if len(set(column := self.number_columns[number])) == 1:
            return Const(dtype, column[0] if dtype.is_floating_point else int(column[0]))
        if dtype.is_floating_point:
            return HostScalar(dtype, MemberBuffer(f"{self.name}_constant{number}", dtype, column))
        return Index(dtype, self._get_integer(number))

    def _build(self, description: Description) -> Any:
        match description:
            case "literal", item:
                return item
            case "value", number:
                return self.nodes[number]
            case "axis", number:
                return self.axes[number]
            case "integer", number, _:
                return self._get_integer(number)
            case "constant", dtype, number:
                return self._build_constant(dtype, number)
            case "buffer", number, dtype:
                column = self.buffer_columns[number]
                return column[0] if len(set(column)) == 1 else MemberBuffer(f"{self.name}_slot{number}", dtype, column)
            case "index", offset, non_affine, *terms:
                non_affine = non_affine.xreplace({_get_axis_placeholder(i): axis for i, axis in enumerate(self.axes)})
                return sympy.Add(self._build(offset), non_affine, *(self.axes[i] * self._build(x) for i, x in terms))
            case "tuple", *items:
                return tuple(map(self._build, items))
            case "set", *items:
                return frozenset(map(self._build, items))
        _, node_type, *fields = description
        return node_type(*map(self._build, fields))


def generalize(members: Sequence[KernelStructure], name: str) -> Kernel:
    """Return the kernel that stands for `members`, whose keys are equal. `name` is unique within the graph."""
    return Kernel(tuple(node for node in _Generalizer(members, name).nodes if isinstance(node, Store)))
