"""Prints the arguments of launches as Python expressions."""

from collections.abc import Mapping

from torch._inductor.virtualized import V

from ..ir.nodes import Buffer
from ..launch import Argument, Scalar, TensorDescriptor, TensorView


def _is_whole_buffer(view: TensorView) -> bool:
    node = V.graph.try_get_buffer(view.buffer.name)
    if node is None or view.offset != 0 or tuple(node.get_size()) != view.shape:
        return False
    return all(size == 1 or a == b for size, a, b in zip(view.shape, view.strides, node.get_stride()))


def print_argument(argument: Argument, renames: Mapping[Buffer, str]) -> str:
    """`renames` has the variables of the buffers that do not go by their own names."""
    print_size, print_shape = (
        V.graph.wrapper_code.codegen_python_sizevar,
        V.graph.wrapper_code.codegen_python_shape_tuple,
    )
    match argument:
        case Buffer(name):
            return renames.get(argument, name)
        case TensorView(buffer, shape, strides, offset):
            name = print_argument(buffer, renames)
            if _is_whole_buffer(argument):
                return name
            return f"reinterpret_tensor({name}, {print_shape(shape)}, {print_shape(strides)}, {print_size(offset)})"
        case TensorDescriptor(TensorView(buffer, shape, strides, offset)):
            base = print_argument(TensorView(buffer, (), (), offset) if offset else buffer, renames)
            return f"TensorDescriptor({base}, list({print_shape(shape)}), list({print_shape(strides)}))"
        case Scalar(source, converts_to_float):
            text = f"{print_argument(source, renames)}.item()" if isinstance(source, Buffer) else print_size(source)
            return f"float({text})" if converts_to_float else text
    return f"float({str(argument)!r})"
