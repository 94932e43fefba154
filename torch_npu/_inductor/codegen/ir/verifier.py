"""Checks a kernel's invariants before it is emitted."""

from collections.abc import Iterator

import torch

from . import ops
from .nodes import Dot, Kernel, Load, Op, Reduce, Scan, Store, Value
from .printer import KernelListing
from .reductions import MONOIDS


class InvalidKernel(AssertionError):
    """A kernel violates an invariant of the IR. This is a bug in the compiler."""


def _check_op(op: Op) -> Iterator[str]:
    dtypes = [arg.dtype for arg in op.args]
    if (arity := ops.SIGNATURES.get(op.name)) is None:
        yield f"unknown operation {op.name!r}"
    elif arity != len(dtypes):
        yield f"argument count is {len(dtypes)}, expected {arity}"
    elif op.name == "bitcast" and dtypes[0].itemsize != op.dtype.itemsize:
        yield f"bitcast from {dtypes[0]} to {op.dtype} changes the item size"
    elif op.name not in ("cast", "bitcast"):
        condition_index = {"where": 0, "checked": 1}.get(op.name)
        if condition_index is not None and (condition_dtype := dtypes.pop(condition_index)) != torch.bool:
            yield f"condition dtype is {condition_dtype}, expected torch.bool"
        if len(set(dtypes)) > 1 or op.dtype != (torch.bool if op.name in ops.COMPARISONS else dtypes[0]):
            yield f"operand dtypes {dtypes} do not match each other or the result dtype {op.dtype}"
        if dtypes[0] in ops.HALF_TYPES:
            yield f"operand dtype is {dtypes[0]}, but half types are computed in torch.float32"


def _check_access(access: Load | Store) -> Iterator[str]:
    if access.mask and access.mask.dtype != torch.bool:
        yield f"mask dtype is {access.mask.dtype}, expected torch.bool"
    for index, _ in access.address.gathers:
        if index.dtype.is_floating_point:
            yield f"gather index dtype is {index.dtype}, expected an integer"
    if isinstance(access, Store) and not access.address.axes.union(*(x.axes for x in access.inputs)) <= access.axes:
        yield "the store depends on an axis that it does not iterate over"


def _check_reduction(op: Reduce | Scan) -> Iterator[str]:
    dtypes = [arg.dtype for arg in op.args]
    if not op.over:
        yield "axis count is 0, expected at least 1"
    if op.dtype != dtypes[op.item]:
        yield f"result dtype is {op.dtype}, expected {dtypes[op.item]}"
    if isinstance(op, Scan):
        parameters, results = ([x.dtype for x in values] for values in (op.combine.params, op.combine.results))
        if parameters != 2 * dtypes or results != dtypes:
            yield f"the combine function maps {parameters} to {results}, but the state has {dtypes}"
    elif op.kind not in MONOIDS:
        yield f"unknown reduction {op.kind!r}"
    elif (length := len(MONOIDS[op.kind].identity(op.args))) != len(dtypes):
        yield f"the state has {len(dtypes)} items, expected {length}"


def _check_node(node: Value | Store) -> Iterator[str]:
    if isinstance(node, Load | Store):
        yield from _check_access(node)
    elif isinstance(node, Op):
        yield from _check_op(node)
    elif isinstance(node, Reduce | Scan):
        yield from _check_reduction(node)
    elif isinstance(node, Dot) and node.lhs.dtype != node.rhs.dtype:
        yield f"operand dtypes {node.lhs.dtype} and {node.rhs.dtype} differ"


def verify(kernel: Kernel) -> None:
    nodes: list[Value | Store] = [*kernel.values, *kernel.stores]
    for node in nodes:
        for violation in _check_node(node):
            listing = KernelListing(kernel)
            raise InvalidKernel(f"`{listing.print_lines()[node]}`: {violation}. The kernel is:\n{listing}")
