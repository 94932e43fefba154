"""Translates a parsed kernel into a Python function that runs one program.

Each operation becomes one line, `v3 = f7(v1, v2)`, and each loop a Python loop. No text of the kernel enters that
source: its names are numbered, and its constants and messages are stored in the functions that the lines call.
"""

import contextlib
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from . import elementwise, tiles
from .ttir import Block, Operation, find_values
from .values import COMPUTE_DTYPES

_BUILDERS = elementwise.BUILDERS | tiles.BUILDERS
_ALIASES = {"tt.splat", "tt.broadcast"}  # NumPy broadcasts by itself
_CROSS_CORE_FLAGS = {"hivm.hir.sync_block_set", "hivm.hir.sync_block_wait"}  # program order satisfies them
_NO_OPS = {"gpu.barrier", "llvm.intr.assume", "annotation.mark", *_CROSS_CORE_FLAGS}
_VECTOR_CORES_PER_CUBE = 2
_YIELDS = {"scf.yield", "scf.condition", "scope.return"}
_RETURNS = {"tt.return", "tt.reduce.return", "tt.scan.return"}


def _iterate_uses(op: Operation) -> Iterator[str]:
    yield from op.operands
    for block in itertools.chain.from_iterable(op.regions):
        for inner in block.operations:
            yield from _iterate_uses(inner)


class _Translator:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.depth = 0
        self.vector_core_ids: set[str] = set()  # the values of `sub_vec_id()`, which differ between vector cores
        self.namespace: dict[str, Any] = {}
        self.value_numbers: dict[str, int] = defaultdict(itertools.count().__next__)

    def write_line(self, line: str) -> None:
        self.lines.append("    " * self.depth + line)

    @contextlib.contextmanager
    def indent(self, header: str) -> Iterator[None]:
        self.write_line(f"{header}:")
        self.depth += 1
        self.write_line("pass")
        yield
        self.depth -= 1

    def format_names(self, values: Iterable[str]) -> str:
        return ", ".join(f"v{self.value_numbers[value]}" for value in values)

    def add_global(self, item: object) -> str:
        name = f"f{len(self.namespace)}"
        self.namespace[name] = item
        return name

    def emit_assignment(self, targets: Sequence[str], expression: str) -> None:
        self.write_line(f"{self.format_names(targets)} = {expression}" if targets else expression or "pass")

    def emit_call(self, op: Operation, function: Callable[..., Any]) -> None:
        self.emit_assignment(op.results, f"{self.add_global(function)}({self.format_names(op.operands)})")

    def format_signature(self, op: Operation) -> str:
        return f"{self.format_names([_get_function_name(op)])}(program, grid, {self.format_names(op.operands)})"

    def emit_function(self, op: Operation) -> None:
        with self.indent(f"def {self.format_signature(op)}"):
            self.emit_region(op.regions[0])

    def emit_region(self, blocks: list[Block], yield_targets: Sequence[str] = ()) -> None:
        if len(blocks) == 1:
            self.emit_block(blocks[0], yield_targets)
            return
        # An early `return` leaves blocks that jump to each other.
        self.block_arguments = {block.label: block.arguments for block in blocks}
        self.write_line(f"label = {self.value_numbers['']}")
        with self.indent("while True"):
            for block in blocks:
                with self.indent(f"if label == {self.value_numbers[block.label]}"):
                    self.emit_block(block, yield_targets, free_dead_values=False)

    def emit_block(self, block: Block, yield_targets: Sequence[str], free_dead_values: bool = True) -> None:
        # Freeing each tile after its last use keeps the working set in the CPU cache.
        local_values = {result for op in block.operations for result in op.results} if free_dead_values else set()
        last_use = {value: id(op) for op in block.operations for value in _iterate_uses(op) if value in local_values}
        for op in block.operations:
            if op.name in _RETURNS:
                returned = self.format_names(op.operands)
                self.write_line(f"return {returned}" if op.name == "tt.return" else f"return [{returned}]")
            elif op.name in _YIELDS:
                self.emit_assignment(yield_targets, self.format_names(op.operands))
            else:
                self.emit_operation(op)
                if dead := [value for value in dict.fromkeys(op.operands) if last_use.get(value) == id(op)]:
                    self.write_line(f"del {self.format_names(dead)}")

    def emit_operation(self, op: Operation) -> None:
        if op.name == "hivm.hir.get_sub_block_idx" or self.vector_core_ids.intersection(op.operands):
            self.emit_vector_core_use(op)
        elif emit := _EMIT_METHODS.get(op.name):
            emit(self, op)
        elif op.name in _ALIASES:
            self.emit_assignment(op.results, self.format_names(op.operands))
        elif op.name in _BUILDERS:
            self.emit_call(op, _BUILDERS[op.name](op))
        elif op.types and (function := elementwise.get_arithmetic_function(op.name, op.types[0].element)):
            self.emit_call(op, function)
        elif op.name not in _NO_OPS:
            raise NotImplementedError(f"the emulator cannot run Triton's {op.name} operation")

    def emit_constant(self, op: Operation) -> None:
        self.emit_assignment(op.results, self.add_global(elementwise.parse_constant(op)))

    def emit_undefined(self, op: Operation) -> None:
        self.emit_assignment(op.results, self.add_global(COMPUTE_DTYPES[op.types[0].element].type(0)))

    def emit_arange(self, op: Operation) -> None:
        start, end = int(op.get_attribute("start")), int(op.get_attribute("end"))
        self.emit_assignment(op.results, self.add_global(np.arange(start, end, dtype=np.int32)))

    def emit_grid_query(self, op: Operation) -> None:
        source = "program" if op.name == "tt.get_program_id" else "grid"
        self.emit_assignment(op.results, f"{source}[{'xyz'.index(op.keyword)}]")

    def emit_vector_core_use(self, op: Operation) -> None:
        """Run a loop that starts at `sub_vec_id()` once for each vector core. The rest of a program runs only once."""
        if op.name in ("hivm.hir.get_sub_block_idx", "arith.trunci"):
            self.vector_core_ids.update(op.results)
            self.emit_assignment(op.results, "None")
        elif op.name == "scf.for" and not op.results and op.operands[1] in self.vector_core_ids:
            with self.indent(f"for {self.format_names(op.operands[1:2])} in range({_VECTOR_CORES_PER_CUBE})"):
                self.emit_for(op)
        else:
            raise NotImplementedError(f"the emulator supports sub_vec_id() only as a loop's start, not in {op.name}")

    def emit_for(self, op: Operation) -> None:
        counter, *bounds = op.operands[:4]
        carried, initial = op.operands[4::2], op.operands[5::2]
        counter_type = self.add_global(COMPUTE_DTYPES[op.types[-1].element].type)
        self.emit_assignment(carried, self.format_names(initial))
        header = f"for {self.format_names([counter])} in map({counter_type}, range({self.format_names(bounds)}))"
        with self.indent(header):
            self.emit_region(op.regions[0], carried)
        self.emit_assignment(op.results, self.format_names(carried))

    def emit_while(self, op: Operation) -> None:
        carried, initial = op.operands[::2], op.operands[1::2]
        before, after = op.regions
        self.emit_assignment(carried, self.format_names(initial))
        with self.indent("while True"):
            self.emit_region(before, ["condition", *op.results])
            self.write_line(f"if not {self.format_names(['condition'])}: break")
            self.emit_assignment(after[0].arguments, self.format_names(op.results))
            self.emit_region(after, carried)

    def emit_if(self, op: Operation) -> None:
        for header, region in zip((f"if {self.format_names(op.operands)}", "else"), op.regions):
            with self.indent(header):
                if region:
                    self.emit_region(region, op.results)

    def emit_scope(self, op: Operation) -> None:
        if op.regions[0]:
            self.emit_region(op.regions[0], op.results)

    def emit_branch(self, op: Operation) -> None:
        headers = (f"if {self.format_names(op.operands[:1])}", "else") if op.name == "cf.cond_br" else ("if True",)
        for header, (label, arguments) in zip(headers, re.findall(r"(\^\w+)(\([^)]*\))?", op.text)):
            with self.indent(header):
                self.emit_assignment(self.block_arguments[label], self.format_names(find_values(arguments)))
                self.write_line(f"label = {self.value_numbers[label]}")

    def emit_function_call(self, op: Operation) -> None:
        self.emit_assignment(op.results, self.format_signature(op))

    def emit_reduce_or_scan(self, op: Operation) -> None:
        # The combining function may use the kernel's values, so it is defined in place.
        with self.indent(f"def combine({self.format_names(op.regions[0][0].arguments)})"):
            self.emit_region(op.regions[0])
        run = tiles.build_reduction(op) if op.name == "tt.reduce" else tiles.build_scan(op)
        self.emit_assignment(op.results, f"{self.add_global(run)}(combine, {self.format_names(op.operands)})")


_EMIT_METHODS = {
    "arith.constant": _Translator.emit_constant,
    "ub.poison": _Translator.emit_undefined,
    "tt.make_range": _Translator.emit_arange,
    "tt.get_program_id": _Translator.emit_grid_query,
    "tt.get_num_programs": _Translator.emit_grid_query,
    "scf.for": _Translator.emit_for,
    "scf.while": _Translator.emit_while,
    "scf.if": _Translator.emit_if,
    "scope.scope": _Translator.emit_scope,
    "cf.br": _Translator.emit_branch,
    "cf.cond_br": _Translator.emit_branch,
    "tt.call": _Translator.emit_function_call,
    "tt.reduce": _Translator.emit_reduce_or_scan,
    "tt.scan": _Translator.emit_reduce_or_scan,
}


def _get_function_name(op: Operation) -> str:
    return re.findall(r'@(?:"[^"]*"|[^(]*)', op.text)[0]


def translate_kernel(functions: list[Operation]) -> Callable[..., None]:
    """Return a function that takes the program's index, the grid and the kernel's arguments."""
    translator = _Translator()
    for function in functions:
        translator.emit_function(function)
    exec(compile("\n".join(translator.lines), "<emulated kernel>", "exec"), translator.namespace)
    return translator.namespace[translator.format_names([_get_function_name(functions[0])])]
