"""Rewrites values into the forms that the Triton printer and each target's compiler take."""

import dataclasses
from collections.abc import Callable
from functools import partial

import sympy
import torch

from ...target.chips import Chip
from ..ir import accurate_functions, decompositions, indexing, ops
from ..ir.nodes import Address, Function, Index, Kernel, Load, Op, Rule, Scan, Value, get_axes, to_affine, transform
from .byte_casts import ByteCastRule


def rewrite_value(value: Value, rule: Rule, leaves: tuple[Value, ...] = ()) -> Value:
    """Apply `rule` to `value` and its inputs, except to `leaves` and their inputs."""
    return transform([value], rule, replace={leaf: leaf for leaf in leaves})[value]


def rewrite_kernel(kernel: Kernel, rule: Rule) -> Kernel:
    """Apply `rule` to all values of `kernel`, including those in the combine functions of scans."""

    def rewrite(value: Value) -> Value | None:
        if not isinstance(value, Scan):
            return rule(value)
        results = tuple(rewrite_value(result, rule) for result in value.combine.results)
        scan = dataclasses.replace(value, combine=Function(value.combine.params, results))
        return rule(scan) or scan

    return kernel.transform(rewrite)


def _to_gathers(address: Address) -> Address:
    if (non_affine := address.affine.non_affine) == 0:
        return address
    terms = [term.as_independent(*get_axes(term), as_Add=False) for term in sympy.Add.make_args(non_affine)]
    gathers = [(indexing.to_value(index, {}), stride) for stride, index in terms]
    return Address(address.index - non_affine, (*address.gathers, *gathers))


def lower_non_affine_indices(kernel: Kernel) -> Kernel:
    """Turn the terms that no stride describes into integer operations."""

    def lower(value: Value) -> Value | None:
        if isinstance(value, Index) and to_affine(value.expr).non_affine != 0:
            return ops.cast(indexing.to_value(value.expr, {}), value.dtype)
        if isinstance(value, Load):
            return Load(value.dtype, value.buffer, _to_gathers(value.address), value.mask)
        return None

    stores = (dataclasses.replace(store, address=_to_gathers(store.address)) for store in kernel.stores)
    return rewrite_kernel(Kernel(tuple(stores)), lower)


def _legalize_for_ascend(value: Value, chip: Chip) -> Value | None:
    if not isinstance(value, Op):
        return None
    legalize = partial(rewrite_value, rule=partial(_legalize_for_ascend, chip=chip), leaves=value.args)
    if value.name in accurate_functions.ACCURATE_DECOMPOSITIONS:
        return legalize(accurate_functions.ACCURATE_DECOMPOSITIONS[value.name](*value.args))
    if value.name == "pow":
        return accurate_functions.correct_power(value, *value.args)
    operands = value.args[1:] if value.name == "where" else value.args
    if value.name not in ("cast", "bitcast", "checked") and operands[0].dtype in (torch.int8, torch.uint8, torch.int16):
        # The vector unit has few instructions below 32 bits. The cast back wraps as the operation would.
        widened = [arg if arg.dtype == torch.bool else ops.cast(arg, torch.int32) for arg in value.args]
        return ops.cast(legalize(ops.op(value.name, *widened)), value.dtype)
    if value.name == "where" and value.dtype == torch.int64 and value.axes and not chip.supports_int64_vectors:
        # The compiler often fails on the mask of an int64 selection. Bitwise operations are vectorized too.
        bit_mask = ops.cast(ops.neg(ops.cast(value.args[0], torch.int32)), torch.int64)
        return ops.or_(ops.and_(operands[0], bit_mask), ops.and_(operands[1], ops.not_(bit_mask)))
    if value.name == "rem":  # a scalar loop on 910B; on 950, the vendor's backend reports wrong results
        dividend, divisor = value.args
        return ops.sub(dividend, ops.mul(ops.op("truncdiv", dividend, divisor), divisor))
    return None


def _replace_one_plus(value: Value, name: str, replacement: Callable[[Value], Value]) -> Value | None:
    """Replace `1 + name(x)`, as in GELU, which has a cheaper form than `name(x)` alone."""
    if ops.is_op(value, "add") and value.inputs[1] is ops.const(1, torch.float32) and ops.is_op(value.inputs[0], name):
        return replacement(*value.inputs[0].inputs)
    return None


def _replace_tanh_derivative(value: Value) -> Value | None:
    """Replace `1 - tanh(x) ** 2`, which unlike `tanh(x)` needs no series near 0."""
    if not (ops.is_op(value, "sub") and value.inputs[0] is ops.const(1, torch.float32)):
        return None
    square = value.inputs[1]
    if not (ops.is_op(square, "mul") and square.inputs[0] is square.inputs[1] and ops.is_op(square.inputs[0], "tanh")):
        return None
    shifted = accurate_functions.one_plus_tanh(*square.inputs[0].inputs)
    return ops.mul(shifted, ops.sub(2.0, shifted))


def legalize_operations(kernel: Kernel, chip: Chip) -> Kernel:
    if not chip.is_ascend:
        return rewrite_kernel(kernel, partial(_replace_one_plus, name="erf", replacement=decompositions.one_plus_erf))
    kernel = rewrite_kernel(kernel, _replace_tanh_derivative)
    for name, replacement in (("tanh", accurate_functions.one_plus_tanh), ("erf", decompositions.one_plus_erf)):
        kernel = rewrite_kernel(kernel, partial(_replace_one_plus, name=name, replacement=replacement))
    kernel = rewrite_kernel(kernel, partial(_legalize_for_ascend, chip=chip))
    return kernel if chip.supports_byte_truncation else rewrite_kernel(kernel, ByteCastRule())


def fold_store_masks(kernel: Kernel) -> Kernel:
    """Remove the stores whose mask is false, and the masks that are true."""
    stores = (store for store in kernel.stores if store.mask is not ops.FALSE)
    return Kernel(tuple(dataclasses.replace(x, mask=None) if x.mask is ops.TRUE else x for x in stores))
