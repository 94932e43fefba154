"""The Python module around the kernels: their definitions, and the lines that allocate buffers and launch them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.codegen.wrapper import FreeLine, PythonWrapperCodegen, SubgraphPythonWrapperCodegen
from torch._inductor.utils import IndentedBuffer
from torch._inductor.virtualized import V

from ... import report, runtime
from ...reasons import Reason, ReasonCode
from ...runtime import cache
from ..ir.nodes import Buffer
from ..launch import (
    CallSite,
    DvmLaunch,
    ExternLaunch,
    Launch,
    LaunchSequence,
    TensorDescriptor,
    TritonLaunch,
    get_buffer,
    get_size_symbols,
)
from .arguments import print_argument
from .autotune import AutotunerDefinition, Candidate
from .formats import FormatConversion, is_npu_tensor
from .kernel_table import KernelRecord, KernelTable, create_kernel_name, print_device
from .user_kernels import define_user_kernel

_RUNTIME_PACKAGE = runtime.__name__
_AUTOTUNE_REASON = Reason(ReasonCode.AUTOTUNE_CANDIDATE, "max-autotune times this candidate, and runs only the fastest")


def _with_index(device: torch.device) -> torch.device:
    if device.index is None:
        return torch.device(device.type, torch.get_device_module(device).current_device())
    return device


class ModuleDefinitions:
    """The top of a generated module, which a graph shares with its subgraphs."""

    def __init__(self) -> None:
        self.kernels = KernelTable()
        self.statements: dict[str, None] = {}  # an ordered set
        self.autotuners: dict[str, AutotunerDefinition] = {}

    def add_statement(self, code: str) -> None:
        self.statements[code] = None

    def add_runtime_import(self, module: str, name: str) -> None:
        self.add_statement(f"from {_RUNTIME_PACKAGE}.{module} import {name}")

    def compile(self) -> IndentedBuffer:
        self.kernels.compile()
        code = IndentedBuffer()
        code.writeline(f"from {_RUNTIME_PACKAGE} import formats")
        code.writeline(f"from {_RUNTIME_PACKAGE}.launcher import Kernel, load_kernels")
        code.writeline(f"from {_RUNTIME_PACKAGE}.source import TritonSource")
        kernels = (kernel.print_definitions() for kernel in self.kernels.records.values() if kernel.is_compiled)
        for statement in (*self.statements, *kernels, "load_kernels(globals())"):
            code.writelines(["", *statement.split("\n")])
        for autotuner in self.autotuners.values():
            autotuner.write(code)
        return code


class TileWrapper(PythonWrapperCodegen):
    prefix: IndentedBuffer
    lines: list[Any]

    def __init__(self, *subgraph_arguments: Any) -> None:
        parent = subgraph_arguments[1] if subgraph_arguments else None
        self._is_top_level = not isinstance(parent, TileWrapper)
        self.definitions: ModuleDefinitions = (
            parent.definitions if isinstance(parent, TileWrapper) else ModuleDefinitions()
        )
        self._formats = FormatConversion(self)
        self._user_kernel_calls: dict[str, str] = {}  # the next call of each
        super().__init__(*subgraph_arguments)

    @staticmethod
    def create(
        is_subgraph: bool,
        subgraph_name: str | None,
        parent_wrapper: PythonWrapperCodegen | None,
        partition_signatures: Any = None,
    ) -> "TileWrapper":
        if is_subgraph:
            return SubgraphTileWrapper(subgraph_name, parent_wrapper, partition_signatures)
        return TileWrapper()

    def finalize_prefix(self) -> None:
        """Inductor calls this after every line has been printed."""
        super().finalize_prefix()
        if self._is_top_level:
            self.prefix = self.definitions.compile() + self.prefix

    # Launch records.

    def write_launches(
        self, candidates: Sequence[LaunchSequence], site: CallSite, mutated: Iterable[Buffer] = ()
    ) -> None:
        """Run the only one of `candidates`, or the fastest. `mutated` are the buffers whose old contents matter."""
        if len(candidates) > 1:
            self._write_autotuner(candidates, site, mutated)
            return
        candidate = self._print_sequence(candidates[0], site, {})
        for kernel in candidate.kernels:
            kernel.is_required = True
        self.writelines(candidate.lines)

    def _write_autotuner(self, sequences: Sequence[LaunchSequence], site: CallSite, mutated: Iterable[Buffer]) -> None:
        arguments = [x for sequence in sequences for launch in sequence.launches for x in launch.all_arguments]
        scratch = dict.fromkeys(buffer for sequence in sequences for buffer in sequence.scratch_lengths)
        buffers = [buffer for buffer in dict.fromkeys(map(get_buffer, arguments)) if buffer and buffer not in scratch]
        lengths = (length for sequence in sequences for length in sequence.scratch_lengths.values())
        symbols = set().union(*map(get_size_symbols, arguments), *(sympy.sympify(x).free_symbols for x in lengths))
        symbol_names = sorted(map(str, symbols))
        # With positional names, the same work in another layer shares the definition and the autotuning result.
        renames = {buffer: f"tensor{i}" for i, buffer in enumerate((*buffers, *scratch))}
        candidates = [self._print_sequence(sequence, site, renames, (_AUTOTUNE_REASON,)) for sequence in sequences]
        layouts = [str(node.get_layout()) for buffer in buffers if (node := V.graph.try_get_buffer(buffer.name))]
        mutated_positions, device = list(map(buffers.index, mutated)), _with_index(site.device)
        key = cache.compute_digest([candidate.lines for candidate in candidates], layouts, mutated_positions, device)
        parameters = [*(renames[buffer] for buffer in buffers), *symbol_names]
        autotuner = AutotunerDefinition(key, device, parameters, mutated_positions, candidates)
        self.definitions.add_runtime_import("autotune", "Autotuner")
        self.definitions.autotuners.setdefault(autotuner.name, autotuner)
        self.writeline(f"{autotuner.name}.run({', '.join([*(buffer.name for buffer in buffers), *symbol_names])})")

    def _print_sequence(
        self, sequence: LaunchSequence, site: CallSite, renames: Mapping[Buffer, str], reasons: Sequence[Reason] = ()
    ) -> Candidate:
        scratch_names = [print_argument(buffer, renames) for buffer in sequence.scratch_lengths]
        lines = [
            self.make_allocation(name, site.device, buffer.dtype, (sympy.sympify(length),), (sympy.S.One,))
            for name, (buffer, length) in zip(scratch_names, sequence.scratch_lengths.items())
        ]
        reasons = tuple(dict.fromkeys((*sequence.reasons, *site.reasons, *reasons)))
        kernels: list[KernelRecord] = []
        for launch in sequence.launches:
            call = self._define_launch(launch, site, reasons)
            report.add_call(call)
            arguments = [print_argument(argument, renames) for argument in launch.arguments]
            if isinstance(launch, ExternLaunch):
                keywords = [f"{name}={print_argument(value, renames)}" for name, value in launch.keywords.items()]
                function, arguments = f"torch.{launch.operator}", [*arguments[:-1], *keywords, f"out={arguments[-1]}"]
            else:
                self._formats.mark_kernel_inputs(x.name for x in map(get_buffer, launch.arguments) if x)
                function = call.kernel.get_launcher_name(_with_index(site.device)) if call.kernel else call.name
                kernels += filter(None, [call.kernel])
            lines.append(f"{function}({', '.join(arguments)})")
        return Candidate(lines + [f"del {', '.join(scratch_names)}"] * bool(scratch_names), kernels)

    def _define_launch(self, launch: Launch, site: CallSite, reasons: tuple[Reason, ...]) -> report.Call:
        """Add what `launch` calls to the module's definitions, and return its description."""
        reads, writes = (tuple(dict.fromkeys(x.name for x in buffers)) for buffers in (launch.reads, launch.writes))
        details = site.operators, site.lines, reasons, reads, writes
        if isinstance(launch, TritonLaunch):
            return report.Call("triton", (kernel := self._define_triton_kernel(launch, site)).name, *details, kernel)
        if isinstance(launch, DvmLaunch):
            options = "".join(f", {name}={value!r}" for name, value in launch.options.items())
            decorator = f"@dvm_kernel({print_device(_with_index(site.device))}{options})"
            name = create_kernel_name("dvm", site.operators, cache.compute_digest(decorator, launch.body))
            source = f"{decorator}\ndef {name}(k, types):\n{launch.body}"
            self.definitions.add_statement(launch.import_statement)
            self.definitions.add_statement(source)
            return report.Call("dvm", name, *details, metadata={"source": source, **launch.metadata})
        assert isinstance(launch, ExternLaunch)
        return report.Call("library", f"aten.{launch.operator}", *details)

    def _define_triton_kernel(self, launch: TritonLaunch, site: CallSite) -> KernelRecord:
        if any(isinstance(argument, TensorDescriptor) for argument in launch.arguments):
            self.definitions.add_runtime_import("launcher", "TensorDescriptor")
        named_operators = (*launch.asserting_operators, *site.operators) if site.names_kernels else ()
        kernel = self.definitions.kernels.define(
            launch.name_prefix, named_operators, launch.source, launch.smaller_sources
        )
        kernel.operators = list(dict.fromkeys([*kernel.operators, *site.operators]))
        return kernel

    # Allocation.

    def make_allocation(
        self,
        name: str,
        device: torch.device,
        dtype: torch.dtype,
        shape: Any,
        stride: Any,
        allocation_shape: Any = None,
        is_pinned: bool = False,
    ) -> str:
        if device.type != "npu":
            return super().make_allocation(name, device, dtype, shape, stride, allocation_shape, is_pinned)
        # Inductor's call omits the device's index, and takes twice as long.
        allocator = f"empty_strided_npu{(index := _with_index(device).index)}"
        self.definitions.add_statement(f"{allocator} = formats.create_allocator({index})")
        size, strides, allocated_size = map(self.codegen_python_shape_tuple, (shape, stride, allocation_shape or shape))
        view = f".as_strided({size}, {strides})" * (allocated_size != size)
        return f"{name} = {allocator}({allocated_size}, {strides}, {dtype}){view}"

    def codegen_inplace_reuse(self, input_buffer: ir.Buffer, output_buffer: ir.Buffer) -> None:
        self._formats.mark_kernel_inputs([input_buffer.get_name()])
        super().codegen_inplace_reuse(input_buffer, output_buffer)

    def codegen_free(self, buffer: Any) -> None:
        if self._formats.may_have_private_format(buffer.get_name()) and self.can_reuse(buffer):
            # Its memory must not be reused for the output of a generated kernel.
            self.freed.add(buffer.get_name())
            self.writeline(FreeLine(self, buffer))
        else:
            super().codegen_free(buffer)

    # Library operators.

    def generate_fallback_kernel(self, node: ir.FallbackKernel) -> None:
        if node.op_overload is torch.ops.aten.native_dropout.default and V.graph.device_type == "npu":
            node.python_kernel_name = "formats.native_dropout"
        self._write_extern_call(super().generate_fallback_kernel, node)

    def generate_extern_kernel_alloc(self, node: ir.ExternKernelAlloc) -> None:
        self._write_extern_call(super().generate_extern_kernel_alloc, node)

    def codegen_multi_output(self, node: ir.MultiOutput) -> None:
        self._write_extern_call(super().codegen_multi_output, node)

    def _write_extern_call(self, write: Callable[[Any], None], node: ir.ExternKernel) -> None:
        if not isinstance(node.layout, ir.Layout) or not is_npu_tensor(node):
            write(node)
            return
        # Inductor would assert the layout before the conversion has established it.
        node.codegen_size_asserts = node.codegen_alignment_asserts = lambda wrapper: None
        write(node)
        if isinstance(node, ir.FallbackKernel):  # the layout may have sizes that only this result defines
            node.codegen_unbacked_symbol_defs(self)
            node.codegen_unbacked_symbol_defs = lambda wrapper: None
        self.writeline(self._formats.add_extern_output(node))

    def run_wrapper_ir_passes(self, is_inference: bool) -> None:
        super().run_wrapper_ir_passes(is_inference)
        if V.graph.device_type == "npu":
            self.lines = self._formats.convert_inputs(self.lines)

    def codegen_input_size_asserts(self) -> None:
        # An input that only the library reads may be an opaque result, whose size the meta function does not know.
        # `FormatConversion` asserts the sizes of the others.
        if V.graph.device_type != "npu":
            super().codegen_input_size_asserts()

    # Users' Triton kernels.

    def define_user_defined_triton_kernel(
        self, kernel: Any, configs: Any, kwargs: dict[str, Any], restored: Any, zeroed: Any, grids: Any, *rest: Any
    ) -> Any:
        if V.graph.device_type != "npu":
            return super().define_user_defined_triton_kernel(kernel, configs, kwargs, restored, zeroed, grids, *rest)
        name, definition = define_user_kernel(kernel, configs, restored, zeroed)
        self.definitions.add_runtime_import("user_kernel", "UserKernel")
        self.definitions.add_statement(definition)
        self._formats.mark_kernel_inputs(value.get_name() for value in kwargs.values() if is_npu_tensor(value))
        keywords = [f"{parameter}={self.val_to_arg_str(value)}" for parameter, value in kwargs.items()]
        self._user_kernel_calls[name] = (
            f"{name}({', '.join([self.val_to_arg_str(list(map(tuple, grids))), *keywords])})"
        )
        return name, {}, {}, []

    def generate_kernel_call(self, kernel_name: str, *args: Any, **kwargs: Any) -> None:
        if kernel_name in self._user_kernel_calls:
            self.writeline(self._user_kernel_calls.pop(kernel_name))
        else:
            super().generate_kernel_call(kernel_name, *args, **kwargs)


class SubgraphTileWrapper(TileWrapper, SubgraphPythonWrapperCodegen):
    """The body of a `torch.cond` or `while_loop`, or one partition of a graph."""
