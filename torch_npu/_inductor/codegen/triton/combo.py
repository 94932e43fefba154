"""Emits a combo kernel: one launch for many members, which share the bodies of a few subkernels.

The programs of all members are numbered consecutively. That number selects the member's pointers and sizes from the
arguments, under the names of the subkernel's parameters, and the subkernel's body follows.
"""

import dataclasses
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import sympy
import torch
from torch.utils._sympy.functions import Min

from ...runtime.source import TritonSource
from ...target.chips import Chip
from ..ir import sizes
from ..ir.members import MemberBuffer, get_member_values
from ..ir.nodes import Buffer
from ..launch import TritonLaunch
from .dialects import get_dialect
from .grid import FIRST_TILE, TILE_STEP, print_expression
from .module import KernelSource, print_module
from .signature import Signature, get_triton_type

# On a persistent grid, more programs balance the cores better, but each repeats the selection and the scalar work.
PROGRAM_COST_IN_TILES = 2
MAX_PROGRAMS_PER_CORE = 16

type Operand = sympy.Expr | str  # an integer in terms of the combo kernel's parameters, or any other value's text


@dataclass(frozen=True)
class Subkernel:
    launch: TritonLaunch  # of the kernel that stands for all members
    members: Sequence[int]  # those that this combo kernel computes, largest first
    traffic_factor: float  # their traffic, relative to that of member 0
    scratch_offsets: Mapping[Buffer, Sequence[sympy.Expr]]  # where each of `members` starts in a scratch buffer

    def get_values(self, source: Buffer | sympy.Expr) -> list[Buffer | sympy.Expr | float]:
        """Return what `source` is in each of `members`."""
        if isinstance(source, Buffer):
            values = source.values if isinstance(source, MemberBuffer) else ()
        else:
            values = tuple(get_member_values(source))
        return [values[member] if values else source for member in self.members]

    def get_buffers(self, buffers: Sequence[Buffer]) -> list[Buffer]:
        rows = zip(*map(self.get_values, dict.fromkeys(buffers)))
        return [buffer for row in rows for buffer in row if isinstance(buffer, Buffer)]


@dataclass(frozen=True)
class _Column:
    """The value of one variable in each member."""

    operands: Sequence[Operand]
    dtype: torch.dtype = torch.int32  # of the integers

    def print_operand(self, member: int) -> str:
        if isinstance(operand := self.operands[member], str):
            return operand
        if not operand.is_Integer:
            return f"{print_expression(operand)}.to({get_triton_type(self.dtype)})"
        return str(operand) if self.dtype == torch.int32 else f"tl.full([], {operand}, {get_triton_type(self.dtype)})"


class _Row(NamedTuple):
    start: str  # the lowest value of the selector that selects it
    values: dict[str, str]  # of each variable


def _indent(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _print_binary_search(selector: str, rows: Sequence[_Row]) -> list[str]:
    if len(rows) == 1:
        return [f"{name} = {text}" for name, text in rows[0].values.items()]
    low, high = (_indent(_print_binary_search(selector, x)) for x in (rows[: len(rows) // 2], rows[len(rows) // 2 :]))
    return [f"if {selector} < {rows[len(rows) // 2].start}:", *low, "else:", *high]


def _print_selects(selector: str, rows: Sequence[_Row]) -> list[str]:
    lines = _print_binary_search(selector, rows[:1])
    for previous, row in itertools.pairwise(rows):
        changed = {name: text for name, text in row.values.items() if text != previous.values[name]}
        lines.append(f"is_selected = {selector} >= {row.start}")
        lines += [f"{name} = tl.where(is_selected, {text}, {name})" for name, text in changed.items()]
    return lines


def _select_tiles_per_program(tile_counts: Sequence[int], core_count: int) -> int:
    """Return the limit that gives the busiest core the least work. `tile_counts` has each member's."""

    def compute_max_cost(limit: int) -> float:
        program_counts = [-(-count // limit) for count in tile_counts]
        costs = [
            tiles / count + PROGRAM_COST_IN_TILES
            for tiles, count in zip(tile_counts, program_counts)
            for _ in range(count)
        ]
        return max(sum(costs[core::core_count]) for core in range(core_count))

    total = max(sum(tile_counts), 1)
    # Each member's last program is partial, so a limit also leaves a few slots for those.
    slot_counts = (core_count * n * fill for n in range(1, MAX_PROGRAMS_PER_CORE + 1) for fill in (1, 0.97, 0.9))
    return min(sorted({math.ceil(total / count) for count in slot_counts}), key=compute_max_cost)


class ComboEmitter:
    """The constructor collects the arguments, which are the same for every plan of the subkernels."""

    def __init__(self, subkernels: Sequence[Subkernel], chip: Chip) -> None:
        self.subkernels, self.chip = subkernels, chip
        self.reads = [buffer for x in subkernels for buffer in x.get_buffers(x.launch.reads)]
        self.writes = [buffer for x in subkernels for buffer in x.get_buffers(x.launch.writes)]
        self.signature = Signature(self.reads, self.writes, torch.int32, prefix="arg_")
        self.size_hints: dict[sympy.Symbol, sympy.Expr] = {}
        self.columns = [self._bind_parameters(subkernel) for subkernel in subkernels]

    def _bind_scalar(self, source: Buffer | sympy.Expr | float, dtype: torch.dtype) -> Operand:
        if isinstance(source, float):
            return f"tl.full([], {source!r}, {get_triton_type(dtype)})"
        if isinstance(source, Buffer) or dtype not in (torch.int32, torch.int64):
            return self.signature.get_scalar_name(source, dtype)
        if source.is_Integer:
            return source
        symbol = sympy.Symbol(self.signature.get_scalar_name(source, dtype), integer=True, nonnegative=True)
        self.size_hints[symbol] = sympy.Integer(sizes.get_hint(source))
        return symbol

    def _bind_parameters(self, subkernel: Subkernel) -> dict[str, _Column]:
        assert isinstance(source := subkernel.launch.source, KernelSource)
        columns = {}
        for buffer, name in source.parameters.pointers.items():
            columns[name] = _Column([self.signature.get_pointer_name(x) for x in subkernel.get_values(buffer)])  # type: ignore[arg-type]
            if offsets := subkernel.scratch_offsets.get(buffer):
                columns[f"{name}_offset"] = _Column([self._bind_scalar(offset, torch.int32) for offset in offsets])
        for (scalar, dtype), name in source.parameters.scalars.items():
            columns[name] = _Column([self._bind_scalar(x, dtype) for x in subkernel.get_values(scalar.source)], dtype)
        return columns

    def _get_hint(self, expr: sympy.Expr) -> int:
        return int(expr.xreplace(self.size_hints))

    @staticmethod
    def _count_tiles(source: KernelSource, columns: Mapping[str, _Column], member_count: int) -> list[sympy.Expr]:
        tile_count = source.tile_grid.tile_count
        symbols = list(tile_count.free_symbols)
        rows = [tuple(columns[symbol.name].operands[i] for symbol in symbols) for i in range(member_count)]
        counts = {row: sympy.sympify(tile_count.xreplace(dict(zip(symbols, row)))) for row in set(rows)}
        return [counts[row] for row in rows]

    def _print_selection(
        self, selector: str, starts: Sequence[sympy.Expr], columns: Mapping[str, _Column]
    ) -> list[str]:
        """Assign each variable of `columns` its value in the last member whose start is at most `selector`."""
        rows: list[_Row] = []
        for member, start in enumerate(starts):
            values = {name: column.print_operand(member) for name, column in columns.items()}
            if not rows or values != rows[-1].values:
                rows.append(_Row(print_expression(start), values))
        # The Ascend compiler merges the similar branches of nested `if`s, and can then mismatch their results.
        return (_print_selects if self.chip.is_ascend else _print_binary_search)(selector, rows)

    def _print_member_selection(
        self, columns: Mapping[str, _Column], program_counts: Sequence[sympy.Expr], prefix: str
    ) -> tuple[list[str], list[str]]:
        """Return the lines that define the bounds of the search, and the lines that select the member of `program`.

        Consecutive members with equal program counts form a run, within which a division gives the member.
        """
        definitions, run_starts, first_members = [], [], []
        start: sympy.Expr = sympy.S.Zero
        for count, run in itertools.groupby(range(len(program_counts)), program_counts.__getitem__):
            members = list(run)
            if not start.is_Atom:
                definitions.append(f"{prefix}_start{members[0]} = {print_expression(start)}")
                start = sympy.Symbol(f"{prefix}_start{members[0]}", integer=True, nonnegative=True)
            run_starts += [start] * len(members)
            first_members += [sympy.Integer(members[0])] * len(members)
            start += count * len(members)
        run_columns = {"run_start": _Column(run_starts), "member": _Column(first_members)}
        run_columns[TILE_STEP] = _Column(program_counts)
        common_columns, member_columns = {}, {}
        for name, column in columns.items():
            if len(set(column.operands)) == 1:
                common_columns[name] = column
            elif all(operand == column.operands[first] for operand, first in zip(column.operands, first_members)):
                run_columns[name] = column
            else:
                member_columns[name] = column
        return definitions, [
            *self._print_selection("program", run_starts, run_columns),
            f"member += (program - run_start) // {TILE_STEP}",
            f"{FIRST_TILE} = (program - run_start) % {TILE_STEP}",
            *self._print_selection("member", list(map(sympy.Integer, range(len(run_starts)))), member_columns),
            *(f"{name} = {column.print_operand(0)}" for name, column in common_columns.items()),
            *(f"{name.removesuffix('_offset')} += {name}" for name in columns if name.endswith("_offset")),
        ]

    def _print_dispatch(self, first_program: sympy.Expr, program_count: sympy.Expr, is_persistent: bool) -> list[str]:
        """Return the lines that define `program` within a subkernel, followed by the header of its block, if any."""
        first, count, core_count = (*map(print_expression, (first_program, program_count)), self.chip.vector_cores)
        if is_persistent:
            start = f"(tl.program_id(0) + {core_count} - {first} % {core_count}) % {core_count}"
            return [
                f"for program in range({'tl.program_id(0)' if first_program == 0 else start}, {count}, {core_count}):"
            ]
        if len(self.subkernels) == 1:
            return ["program = tl.program_id(0)"]
        return [f"program = tl.program_id(0) - {first}", f"if (program >= 0) & (program < {count}):"]

    def emit_source(self, sources: Sequence[KernelSource]) -> TritonSource:
        """`sources` has one plan's source for each subkernel."""
        # A loop without tiles would be all scalar instructions, with nothing to overlap.
        is_persistent = any(x.tile_grid.max_programs is not None and x.metadata["axes"] for x in sources)
        lines: list[str] = []
        helpers: dict[str, str] = {}
        comments: list[str] = []
        total_programs: sympy.Expr = sympy.S.Zero
        for number, (subkernel, source, columns) in enumerate(zip(self.subkernels, sources, self.columns, strict=True)):
            program_counts = self._count_tiles(source, columns, len(subkernel.members))
            if source.tile_grid.is_persistent:
                tile_counts = list(map(self._get_hint, program_counts))
                tiles_per_program = _select_tiles_per_program(tile_counts, self.chip.vector_cores)
                program_counts = [sizes.ceil_div(count, tiles_per_program) for count in program_counts]
            definitions, selection = self._print_member_selection(columns, program_counts, f"subkernel{number}")
            body = [*selection, *_merge_helpers(source, helpers)]
            dispatch = self._print_dispatch(total_programs, program_count := sympy.Add(*program_counts), is_persistent)
            lines += [*definitions, *dispatch, *(_indent(body) if dispatch[-1].endswith(":") else body)]
            comments += [f"Subkernel {number}: member_count={len(subkernel.members)}.", *source.comments]
            total_programs += program_count
        grid = Min(total_programs, self.chip.vector_cores) if is_persistent else total_programs
        return TritonSource(
            print_module(comments, helpers, self.signature.parameter_types, lines),
            self.signature.parameter_types,
            print_expression(grid),
            self.signature.multiples_of_16 if get_dialect(self.chip).uses_alignment_hints else (),
            self._get_mutated_pointers(sources),
            # The kernel needs the most warps that any subkernel does, and assertions if any has them.
            {key: max(x.options[key] for x in sources if key in x.options) for x in sources for key in x.options},
            self._merge_metadata(sources) | {"programs": self._get_hint(grid)},
        )

    def _get_mutated_pointers(self, sources: Sequence[KernelSource]) -> tuple[str, ...]:
        columns = (columns[name] for source, columns in zip(sources, self.columns) for name in source.mutated)
        return tuple(dict.fromkeys(str(operand) for column in columns for operand in column.operands))

    def _merge_metadata(self, sources: Sequence[KernelSource]) -> dict[str, object]:
        pairs = list(zip(self.subkernels, sources))
        return sources[0].metadata | {
            "reason": "; ".join(dict.fromkeys(source.metadata["reason"] for source in sources)),
            "bytes": round(sum(subkernel.traffic_factor * source.metadata["bytes"] for subkernel, source in pairs)),
            "needs_64_bits": any(source.metadata["needs_64_bits"] for source in sources),
        }

    def _generate_sources(self) -> Iterator[TritonSource]:
        """Yield the planned source, then those with smaller tiles. Other combo kernels may share a subkernel."""
        candidates = [itertools.tee(subkernel.launch.smaller_sources)[1] for subkernel in self.subkernels]
        sources: list[KernelSource] = [subkernel.launch.source for subkernel in self.subkernels]  # type: ignore[misc]
        while True:
            yield self.emit_source(sources)
            smaller = [next(candidate, None) for candidate in candidates]
            if not any(smaller):
                return
            sources = [new or old for new, old in zip(smaller, sources)]  # type: ignore[misc]

    def create_launch(self) -> TritonLaunch:
        launches, sources = [subkernel.launch for subkernel in self.subkernels], self._generate_sources()
        return dataclasses.replace(
            launches[0],
            name_prefix="combo",
            source=next(sources),
            smaller_sources=sources,
            asserting_operators=[operator for launch in launches for operator in launch.asserting_operators],
            arguments=self.signature.arguments,
            reads=self.reads,
            writes=self.writes,
        )


def _merge_helpers(source: KernelSource, helpers: dict[str, str]) -> list[str]:
    """Add the helper functions of `source` to `helpers`, and return its body with their names there."""
    renames = {name: helpers.setdefault(text, f"{name}_{len(helpers)}") for text, name in source.helpers.items()}
    if not renames:
        return list(source.subkernel_lines)
    pattern = re.compile(rf"\b({'|'.join(renames)})\b")
    return [pattern.sub(lambda match: renames[match[0]], line) for line in source.subkernel_lines]
