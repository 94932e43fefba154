"""Tensor descriptors, through which a GPU's tensor memory accelerator (TMA) copies tiles."""

from ...codegen.ir import sizes
from ...codegen.launch import TensorDescriptor, TensorView
from ...codegen.triton.signature import Signature
from .problem import Tensor

ALIGNMENT_BYTES = 16
MAX_ROW_LENGTH = 256


class Descriptors:
    """The descriptor parameters that all candidates for one kernel share. They follow those of `signature`."""

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self.names: dict[Tensor, str] = {}

    def can_describe(self, tensor: Tensor) -> bool:
        multiple = ALIGNMENT_BYTES // tensor.buffer.dtype.itemsize
        return (
            self.signature.get_pointer_name(tensor.buffer) in self.signature.multiples_of_16
            and tensor.strides[-1] == 1
            and sizes.get_hint(tensor.sizes[-1]) <= MAX_ROW_LENGTH
            and all(sizes.is_statically_true(length > 0) for length in (*tensor.sizes, *tensor.strides))
            and all(sizes.is_multiple(stride, multiple) for stride in (tensor.offset, *tensor.strides[:-1]))
        )

    def get_name(self, tensor: Tensor) -> str:
        return self.names.setdefault(tensor, f"descriptor{len(self.names)}")

    def get_parameter_types(self, tile_shapes: dict[Tensor, list[int]]) -> dict[str, str]:
        types = {x: self.signature.parameter_types[self.signature.get_pointer_name(x.buffer)] for x in self.names}
        return {name: f"tensordesc<{types[x][1:]}{tile_shapes[x]}>" for x, name in self.names.items()}

    @property
    def arguments(self) -> list[TensorDescriptor]:
        return [TensorDescriptor(TensorView(x.buffer, x.sizes, x.strides, x.offset)) for x in self.names]
