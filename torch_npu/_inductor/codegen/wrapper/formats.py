"""Converts npu tensors between the library's private formats and generated kernels (see `runtime/formats.py`).

Only a tensor that a generated kernel accesses loses its private format. One that passes between library operators,
such as a FRACTAL_NZ weight of the vendor's matmul, keeps it.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch._inductor import config as inductor_config
from torch._inductor import ir
from torch._inductor.codegen.wrapper import PythonWrapperCodegen, WrapperLine
from torch._inductor.utils import IndentedBuffer
from torch._inductor.virtualized import V


def is_npu_tensor(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.device.type == "npu"
    return isinstance(value, ir.IRNode) and value.has_tensor_output() and ir.get_device_type(value) == "npu"


def _find_aliased_buffers(name: str) -> list[str]:
    buffer = V.graph.scheduler.name_to_buf.get(name)
    aliases = [] if buffer is None else buffer.get_aliases()
    return [root for alias in aliases for root in (alias, *_find_aliased_buffers(alias))]


@dataclass
class ExternOutputLine(WrapperLine):
    """Follows a library call. Lines are printed last, when all readers of the result are known."""

    conversion: "FormatConversion"
    node: ir.ExternKernel

    def codegen(self, code: IndentedBuffer) -> None:
        name, print_shape = self.node.get_name(), self.conversion.wrapper.codegen_python_shape_tuple
        layout = f"{print_shape(self.node.get_size())}, {print_shape(self.node.get_stride())}"
        if self.conversion.needs_base_format(name):
            call = self.node.inputs[0] if isinstance(self.node, ir.MultiOutput) else self.node
            operator = str(getattr(call, "op_overload", None) or "an operator")
            arguments = f"{name}, {layout}, {self.node.get_dtype()}, {operator!r}"
            code.writeline(f"{name} = formats.convert_extern_output({arguments})")
        else:
            code.writeline(f"{name} = formats.restride({name}, {layout})")


class FormatConversion:
    """Tracks which buffers of one graph generated kernels access, and inserts their conversions."""

    def __init__(self, wrapper: PythonWrapperCodegen) -> None:
        self.wrapper = wrapper
        self._kernel_buffers: set[str] = set()
        self._extern_outputs: set[str] = set()

    def mark_kernel_inputs(self, names: Iterable[str]) -> None:
        """Record that a generated kernel accesses the memory of the buffers `names`."""
        buffers, pending = V.graph.scheduler.name_to_buf, list(names)
        while pending:
            if (name := pending.pop()) not in self._kernel_buffers:
                self._kernel_buffers.add(name)
                if name in buffers:
                    pending += [*buffers[name].get_aliases(), *buffers[name].get_mutations()]

    def add_extern_output(self, node: ir.ExternKernel) -> ExternOutputLine:
        self._extern_outputs.add(node.get_name())
        return ExternOutputLine(self, node)

    def may_have_private_format(self, name: str) -> bool:
        return name in self._extern_outputs and name not in self._kernel_buffers

    def needs_base_format(self, name: str) -> bool:
        # A partition is printed before the readers outside it are known.
        signature = getattr(self.wrapper, "partition_signatures", None)
        leaves_partition = signature is not None and any(x.maybe_get_name() == name for x in signature.output_nodes)
        return name in self._kernel_buffers or leaves_partition

    def convert_inputs(self, lines: list[Any]) -> list[Any]:
        """Return `lines`, between the conversions of the graph's inputs and the copies back to mutated ones."""
        mutated = {*V.graph.mutated_inputs, *V.graph.scheduler.mutation_real_name.values()}
        mutated |= {root for name in mutated for root in _find_aliased_buffers(name)}
        inputs, conversions, has_mutation = self.wrapper.get_graph_inputs(), [], False
        for name, value in {**V.graph.constants, **inputs}.items():
            if name not in self._kernel_buffers or not is_npu_tensor(value):
                continue
            if name not in inputs:
                conversions.append(f"global {name}")
            elif inductor_config.size_asserts and name in V.graph.graph_inputs and value.get_numel() != 0:
                size, stride = map(self.wrapper.codegen_python_shape_tuple, (value.get_size(), value.get_stride()))
                conversions.append(f"assert_size_stride({name}, {size}, {stride})")
            if name in inputs and name in mutated:
                conversions.append(f"{name} = formats.to_base_format_for_update({name}, converted_inputs)")
                has_mutation = True
            else:
                conversions.append(f"{name} = formats.to_base_format({name})")
        if has_mutation:
            return ["converted_inputs = []", *conversions, *lines, "formats.write_back(converted_inputs)"]
        return [*conversions, *lines]
