"""DVM's rules. The library does not check its input: it crashes on an illegal kernel, or miscompiles it.

`Verifier` has the methods of a DVM kernel. The emitter builds each listing through one, and the generated source is
run on one again before the library sees it.
"""

import math
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..errors import NpuInductorError
from ..reasons import Reason, ReasonCode
from . import tiling
from .listing import DYNAMIC, LOADS, REDUCTIONS, STORES, Builder, Instruction, KernelKind, Listing

MAX_RANK = 6
MAX_TENSOR_COUNT = 32  # each occupies a tile in UB
MAX_MATMUL_ROW_LENGTH = 65280  # before Ascend 950

_HALF_TYPES = (torch.float16, torch.bfloat16)
_FLOATS = (*_HALF_TYPES, torch.float32)
_INTEGERS = (torch.int32, torch.int64)
TYPES = (*_FLOATS, *_INTEGERS, torch.bool)
COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
# Each pointwise operation's number of operands, and the types that they may have.
POINTWISE = {
    **dict.fromkeys(("sqrt", "log", "exp", "round", "floor", "ceil", "trunc"), (1, _FLOATS)),
    "abs": (1, (*_FLOATS, torch.int32)),
    "logical_not": (1, (torch.bool,)),
    "div": (2, _FLOATS),
    **dict.fromkeys(("mul", "maximum", "minimum"), (2, (*_FLOATS, torch.int32))),
    **dict.fromkeys(("add", "sub", *COMPARISONS), (2, (*_FLOATS, *_INTEGERS))),
    **dict.fromkeys(("logical_and", "logical_or"), (2, (torch.bool,))),
}

OPERATION, DTYPE, LAYOUT = ReasonCode.DVM_OPERATION, ReasonCode.DVM_DTYPE, ReasonCode.DVM_LAYOUT
SIZE, EPILOGUE = ReasonCode.DVM_SIZE, ReasonCode.DVM_EPILOGUE

Size = int | Instruction


class UnsupportedDvmKernel(NpuInductorError):
    """A kernel violates one of DVM's rules. The arguments are a `ReasonCode` and a message."""

    @property
    def reason(self) -> Reason:
        return Reason(*self.args)

    def __str__(self) -> str:
        return str(self.reason)


def require(condition: object, code: ReasonCode, message: str) -> None:
    if not condition:
        raise UnsupportedDvmKernel(code, message)


def _broadcast_shapes(shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    require(len({len(shape) for shape in shapes}) == 1, LAYOUT, f"shapes {shapes} differ in rank")
    columns = [set(sizes) - {1} or {1} for sizes in zip(*shapes)]
    require(all(len(sizes) == 1 for sizes in columns), LAYOUT, f"shapes {shapes} do not broadcast")
    return tuple(sizes.pop() for sizes in columns)


class Verifier:
    def __init__(self, kind: KernelKind, dynamic: bool, is_950: bool) -> None:
        self.listing, self.is_950 = Listing(kind, dynamic), is_950
        self._stage = 0
        self._product: Instruction | None = None

    def _append(self, name: str, args: tuple[Any, ...], shape: Sequence[int], dtype: torch.dtype) -> Instruction:
        instruction = Instruction(name, args, tuple(shape), dtype, self._stage)
        for operand in instruction.tensors if name not in STORES else ():
            if operand.name in REDUCTIONS:
                require(operand.stage < self._stage, OPERATION, f"{name} needs a later stage than {operand.name}")
        self.listing.instructions.append(instruction)
        return instruction

    def _check_tensor(self, operand: object) -> Instruction:
        kind = operand.name if isinstance(operand, Instruction) else type(operand).__name__
        is_tensor = isinstance(operand, Instruction) and kind not in ("scalar", *STORES)
        require(is_tensor, OPERATION, f"operand is a {kind}, expected a tensor")
        assert isinstance(operand, Instruction)
        return operand

    def _check_dtype(self, dtype: torch.dtype) -> torch.dtype:
        if dtype not in TYPES or (self.is_950 and dtype == torch.int64):
            raise UnsupportedDvmKernel(DTYPE, f"DVM does not support {dtype}")
        return dtype

    def _check_shape(self, sizes: Sequence[Size], in_load: bool = False) -> list[int]:
        """Return `sizes` as integers. A dynamic size is a scalar, except in a load, which reads it from the tensor."""
        require(1 <= len(sizes) <= MAX_RANK, SIZE, f"rank is {len(sizes)}, expected 1 to {MAX_RANK}")
        for size in sizes:
            if isinstance(size, Instruction):
                is_size = size.is_scalar and size.dtype == torch.int64 and not in_load
                require(is_size, SIZE, f"a {size.name} of {size.dtype} is not a valid size here")
            else:
                is_dynamic = size == DYNAMIC and in_load and self.listing.dynamic
                require(size > 0 or is_dynamic, SIZE, f"size or stride is {size}, expected a positive value")
        return [DYNAMIC if isinstance(size, Instruction) else size for size in sizes]

    def _check_view(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> None:
        require(self.listing.kind != "mix", LAYOUT, f"strides are {strides}, expected contiguous in a mix kernel")
        require(dtype.itemsize in (2, 4), DTYPE, f"strided view has {dtype}, expected 2 or 4 bytes per element")
        require(len(strides) == len(shape), LAYOUT, f"strides {strides} and shape {shape} differ in rank")
        message = f"view has shape {shape} and strides {strides}, expected a last stride of 1 and a last size above 1"
        require(strides[-1] == 1 and shape[-1] != 1, LAYOUT, message)

    def _check_arithmetic(self, name: str, operands: Sequence[Instruction], dtypes: Sequence[torch.dtype]) -> None:
        dtype = operands[0].dtype
        for operand in operands:
            require(operand.dtype == dtype, DTYPE, f"{name} operand dtypes differ: {dtype} and {operand.dtype}")
        if dtype not in dtypes or (dtype == torch.bfloat16 and not self.is_950):
            raise UnsupportedDvmKernel(DTYPE, f"DVM does not support {name} of {dtype}")

    def _check_scalar(self, scalar: object, dtype: torch.dtype) -> None:
        if isinstance(scalar, Instruction):
            require(scalar.is_scalar, OPERATION, f"operand is a {scalar.name}, expected a scalar")
            matches = scalar.dtype == torch.float32 if dtype.is_floating_point else scalar.dtype == torch.int64
            require(matches and dtype != torch.bool, DTYPE, f"a {scalar.dtype} scalar does not match {dtype}")
        else:
            expected = float if dtype.is_floating_point else bool if dtype == torch.bool else int
            require(type(scalar) is expected, DTYPE, f"scalar is {scalar!r}, expected {expected.__name__} for {dtype}")

    def _infer_shape(self, name: str, shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
        shape = _broadcast_shapes(shapes)
        # The vendor's own template adds a bias across batches, and rejects every other broadcast over batch axes.
        if self.listing.kind == "mix" and name != "add" and any(x[:-2] != shape[:-2] for x in shapes):
            raise UnsupportedDvmKernel(EPILOGUE, f"{name} in the epilogue broadcasts over batch axes: shapes {shapes}")
        return shape

    def load(self, shape: Sequence[int], dtype: torch.dtype) -> Instruction:
        return self._append("load", (shape, dtype), self._check_shape(shape, in_load=True), self._check_dtype(dtype))

    def view_load(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Instruction:
        self._check_view(self._check_shape(shape, in_load=True), self._check_shape(strides, in_load=True), dtype)
        return self._append("view_load", (shape, strides, dtype), shape, self._check_dtype(dtype))

    def scalar(self, dtype: torch.dtype) -> Instruction:
        require(self.listing.dynamic, OPERATION, "a scalar parameter requires a dynamic kernel")
        require(dtype in (torch.float32, torch.int64), DTYPE, f"scalar dtype is {dtype}, expected float32 or int64")
        return self._append("scalar", (dtype,), (), dtype)

    def store(self, value: Instruction) -> Instruction:
        return self._append("store", (value,), self._check_tensor(value).shape, value.dtype)

    def view_store(self, value: Instruction, strides: Sequence[Size]) -> Instruction:
        self._check_view(self._check_tensor(value).shape, self._check_shape(strides), value.dtype)
        return self._append("view_store", (value, strides), value.shape, value.dtype)

    def full(self, scalar: Any, shape: Sequence[Size], dtype: torch.dtype) -> Instruction:
        self._check_scalar(scalar, self._check_dtype(dtype))
        return self._append("full", (scalar, shape, dtype), self._check_shape(shape), dtype)

    def broadcast(self, value: Instruction, shape: Sequence[Size]) -> Instruction:
        sizes = tuple(self._check_shape(shape))
        result_shape = self._infer_shape("broadcast", [self._check_tensor(value).shape, sizes])
        require(result_shape == sizes, LAYOUT, f"cannot broadcast {value.shape} to {sizes}")
        require(value.dtype != torch.bfloat16 or self.is_950, DTYPE, "DVM does not support broadcast of bfloat16")
        return self._append("broadcast", (value, shape), sizes, value.dtype)

    def cast(self, value: Instruction, dtype: torch.dtype) -> Instruction:
        require(self._check_tensor(value).dtype != dtype, DTYPE, f"cast from {dtype} to the same dtype")
        return self._append("cast", (value, dtype), value.shape, self._check_dtype(dtype))

    def copy(self, value: Instruction) -> Instruction:
        return self._append("copy", (value,), self._check_tensor(value).shape, value.dtype)

    def pointwise(self, name: str, *operands: Any) -> Instruction:
        count, dtypes = POINTWISE[name]
        tensors = [self._check_tensor(x) for x in operands if isinstance(x, Instruction) and not x.is_scalar]
        require(len(operands) == count, OPERATION, f"{name} has {len(operands)} operands, expected {count}")
        require(tensors, OPERATION, f"{name} has only scalar operands, expected a tensor")
        self._check_arithmetic(name, tensors, dtypes)
        for scalar in operands:
            if scalar not in tensors:
                self._check_scalar(scalar, tensors[0].dtype)
        shape = self._infer_shape(name, [tensor.shape for tensor in tensors])
        return self._append(name, operands, shape, torch.bool if name in COMPARISONS else tensors[0].dtype)

    def select(self, condition: Instruction, a: Instruction, b: Instruction) -> Instruction:
        shape = self._infer_shape("select", [self._check_tensor(x).shape for x in (condition, a, b)])
        require(condition.dtype == torch.bool, DTYPE, f"condition dtype is {condition.dtype}, expected bool")
        self._check_arithmetic("select", (a, b), (*_FLOATS, *_INTEGERS))
        return self._append("select", (condition, a, b), shape, a.dtype)

    def reduce(self, name: str, value: Instruction, axis: int | Sequence[int], keepdims: bool = False) -> Instruction:
        axes, rank = [axis] if isinstance(axis, int) else list(axis), len(self._check_tensor(value).shape)
        require(self.listing.kind != "mix", EPILOGUE, f"the epilogue has a reduction: {name}")
        require(keepdims, OPERATION, f"{name} has keepdims=False, expected True")
        are_valid = axes and len(set(axes) & set(range(rank))) == len(axes)
        require(are_valid, OPERATION, f"{name} axes are {axes}, expected distinct axes below {rank}")
        self._check_arithmetic(name, [value], [torch.float32])
        shape = [1 if i in axes else size for i, size in enumerate(value.shape)]
        return self._append(name, (value, sorted(axes), True), shape, value.dtype)

    def spec_next(self) -> None:
        require(self.listing.kind == "spec", OPERATION, f"spec_next in a {self.listing.kind} kernel, expected spec")
        self._stage += 1

    def matmul(self, a: Instruction, b: Instruction, trans_a: bool, trans_b: bool, *bias: Instruction) -> Instruction:
        require(self.listing.kind == "mix", OPERATION, f"matmul in a {self.listing.kind} kernel, expected mix")
        require(self._product is None, EPILOGUE, "the epilogue has a second matmul")
        for x in map(self._check_tensor, (a, b, *bias)):
            require(x.name == "load", OPERATION, f"matmul operand is the result of {x.name}, expected a load")
            require(x.dtype == a.dtype, DTYPE, f"matmul operand dtypes differ: {a.dtype} and {x.dtype}")
        require(a.dtype in _HALF_TYPES, DTYPE, f"matmul dtype is {a.dtype}, expected float16 or bfloat16")
        for x in (a, b):
            require(2 <= len(x.shape) <= 4, SIZE, f"matmul operand rank is {len(x.shape)}, expected 2 to 4")
            message = f"matmul operand shape is {x.shape}, expected a static last size <= {MAX_MATMUL_ROW_LENGTH}"
            require(self.is_950 or 0 < x.shape[-1] <= MAX_MATMUL_ROW_LENGTH, SIZE, message)
        m, a_k = a.shape[-2:][:: -1 if trans_a else 1]
        b_k, n = b.shape[-2:][:: -1 if trans_b else 1]
        require(a_k == b_k, SIZE, f"matmul operands differ in K: {a_k} and {b_k}")
        bias_shapes = [x.shape for x in bias]
        require(bias_shapes in ([], [(n,)]), LAYOUT, f"bias shapes are {bias_shapes}, expected one row of {n}")
        shape = (*_broadcast_shapes([a.shape[:-2], b.shape[:-2]]), m, n)
        self._product = self._append("matmul", (a, b, trans_a, trans_b, *bias), shape, a.dtype)
        return self._product

    def __getattr__(self, name: str) -> Any:
        if name not in (*POINTWISE, *REDUCTIONS):
            raise AttributeError(f"unknown DVM instruction {name!r}")
        return lambda *args: (self.reduce if name in REDUCTIONS else self.pointwise)(name, *args)

    def finish(self) -> Listing:
        """Check the rules that apply to the whole listing, and return it."""
        listing = self.listing
        instructions = [instruction for instruction in listing.instructions if not instruction.is_scalar]
        stores, reductions = listing.find_all(*STORES), listing.find_all(*REDUCTIONS)
        use_counts = Counter(operand for instruction in instructions for operand in instruction.tensors)
        unused = [x.name for x in instructions if x not in use_counts and x not in stores]
        require(stores and not unused, OPERATION, f"every value must reach a store; unused results: {unused}")
        require(len({store.args[0] for store in stores}) == len(stores), OPERATION, "a value is stored more than once")
        tensor_count = len(listing.find_all(*LOADS, *STORES))
        require(tensor_count <= MAX_TENSOR_COUNT, SIZE, f"{tensor_count=} exceeds the limit {MAX_TENSOR_COUNT}")
        shapes = sorted({(x.args[0].shape, x.shape) for x in reductions})
        require(len(shapes) <= 1, OPERATION, f"reductions have different axes: (input, result) shapes are {shapes}")
        require(not (reductions and listing.find_all("view_store")), LAYOUT, "a reduction kernel has a strided store")
        if listing.kind == "mix":
            self._check_epilogue(instructions, use_counts)
        else:
            _check_domains(instructions)
            _check_sizes(listing, _broadcast_shapes([instruction.shape for instruction in instructions]))
        return listing

    def _check_epilogue(self, instructions: list[Instruction], use_counts: Counter[Instruction]) -> None:
        require(self._product, OPERATION, "the mix kernel has no matmul")
        assert self._product is not None
        shape, operands = self._product.shape, self._product.tensors
        require(all(use_counts[operand] == 1 for operand in operands), OPERATION, "a matmul operand's load is shared")
        epilogue = [instruction for instruction in instructions if instruction not in operands]
        output_shapes = [x.shape for x in epilogue if x.name in STORES]
        for actual in (_broadcast_shapes([x.shape for x in epilogue]), *output_shapes):
            require(actual == shape, EPILOGUE, f"epilogue shape is {actual}, expected the matmul's {shape}")
        require(len(_find_components(epilogue)) == 1, EPILOGUE, "an output does not depend on the matmul")


def _find_components(instructions: Sequence[Instruction]) -> list[list[Instruction]]:
    """Return the connected components of the data-flow graph of `instructions`."""
    components: dict[Instruction, list[Instruction]] = {}
    for instruction in instructions:
        components[instruction] = [instruction]
        for operand in instruction.tensors:
            if operand in components and components[operand] is not components[instruction]:
                small, large = sorted((components[operand], components[instruction]), key=len)
                large += small
                components.update(dict.fromkeys(small, large))
    return list({id(component): component for component in components.values()}.values())


def _check_domains(instructions: Sequence[Instruction]) -> None:
    """Check that each component has a value of the full shape, whose tiling DVM propagates to the others."""
    full_shape = _broadcast_shapes([instruction.shape for instruction in instructions])
    message = f"a connected component of a kernel of shape {full_shape} has no value that spans its axes"
    for component in _find_components(instructions):
        require(any(instruction.shape == full_shape for instruction in component), LAYOUT, message)
    require(all(x.args[0].shape == full_shape for x in instructions if x.name in REDUCTIONS), LAYOUT, message)
    # If rows do not fit in UB, each component of each stage becomes a launch.
    for stage in {instruction.stage for instruction in instructions}:
        for component in _find_components([instruction for instruction in instructions if instruction.stage == stage]):
            shapes = [instruction.shape for instruction in component]
            require(_broadcast_shapes(shapes) in shapes, LAYOUT, message)


def _check_sizes(listing: Listing, full_shape: tuple[int, ...]) -> None:
    """Check the size limits. For a dynamic kernel, the emitter guards those that depend on size values."""
    for shape in {x.shape for x in listing.instructions}:
        count, limit = tiling.count_broadcast_groups(shape, full_shape), tiling.MAX_BROADCAST_GROUPS
        require(count <= limit, LAYOUT, f"broadcast of {shape} to {full_shape} has {count} axis groups, limit {limit}")
    if listing.dynamic:
        return
    for x in listing.find_all(*LOADS, *STORES):
        count = tiling.get_span(x.shape, x.args[1]) if x.name.startswith("view") else math.prod(x.shape)
        check_span(count, x.dtype, operator.le)
    check_reduction_tiling(listing, full_shape, operator.le)


def check_span(element_count: Any, dtype: torch.dtype, is_leq: Callable[[Any, int], bool]) -> None:
    if not is_leq(element_count, tiling.MAX_TENSOR_BYTES // dtype.itemsize):
        raise UnsupportedDvmKernel(SIZE, f"tensor spans {element_count} elements of {dtype}, limit 2 GiB")


def check_reduction_tiling(listing: Listing, shape: Sequence[Any], is_leq: Callable[[Any, int], bool]) -> None:
    if listing.find_all(*REDUCTIONS):
        limit = tiling.estimate_min_tile(listing)
        if not all(is_leq(extent, limit) for extent in tiling.find_indivisible_extents(shape)):
            raise UnsupportedDvmKernel(SIZE, f"reduction shape {shape} is not divisible into tiles <= {limit}")


def verify(build: Builder, kind: KernelKind, dynamic: bool, is_950: bool) -> Listing:
    verifier = Verifier(kind, dynamic, is_950)
    build(verifier, torch)
    return verifier.finish()
