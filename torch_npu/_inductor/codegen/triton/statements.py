"""The statements of a Triton function, their nesting, and the variable that holds each value."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from ..ir.nodes import Param, Value
from .dialects import Dims


@dataclass
class Scope:
    """The body of the kernel, of a loop or of a branch."""

    depth: int
    lines: list[str] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)
    execution_count: int = 1  # over all programs, at the hinted sizes


@dataclass(frozen=True)
class Variable:
    text: str
    dims: Dims  # the axes of the tile that it spans
    scope: Scope


class StatementWriter:
    def __init__(self) -> None:
        self.scopes = [Scope(0)]
        self.variables: dict[Value, Variable] = {}
        self._name_count = 0

    @property
    def scope(self) -> Scope:
        return self.scopes[-1]

    def get_innermost_scope(self, variables: Iterable[Variable]) -> Scope:
        return max((variable.scope for variable in variables), key=lambda scope: scope.depth, default=self.scopes[0])

    def new_variable_name(self, prefix: str = "t") -> str:
        self._name_count += 1
        return f"{prefix}{self._name_count - 1}"

    def emit_line(self, text: str, scope: Scope | None = None) -> None:
        (scope or self.scope).lines.append(text)

    def emit_assignment(self, text: str, dims: Dims, scope: Scope | None = None, name: str | None = None) -> Variable:
        name = name or self.new_variable_name()
        self.emit_line(f"{name} = {text}", scope)
        return Variable(name, dims, scope or self.scope)

    def emit_hoisted(self, text: str, operands: Sequence[Variable], dims: Dims) -> Variable:
        """Assign `text` in the outermost scope that has all `operands`."""
        return self.emit_assignment(text, dims, self.get_innermost_scope(operands))

    @contextlib.contextmanager
    def emit_block(self, header: str, trip_count: float = 1) -> Iterator[None]:
        self.scopes.append(Scope(len(self.scopes), execution_count=round(self.scope.execution_count * trip_count)))
        yield
        lines = self._pop_scope()
        self.scope.lines += [header, *(f"    {line}" for line in lines)]

    @contextlib.contextmanager
    def emit_inline_block(self, execution_count: int) -> Iterator[None]:
        """Emit statements without indentation, whose values are forgotten afterwards."""
        self.scopes.append(Scope(len(self.scopes), execution_count=execution_count))
        yield
        lines = self._pop_scope()
        self.scope.lines += lines

    def _pop_scope(self) -> list[str]:
        body = self.scopes.pop()
        for value in body.values:
            self.variables.pop(value, None)
        return body.lines

    def bind(self, value: Value, variable: Variable) -> Value:
        self.variables[value] = variable
        variable.scope.values.append(value)
        return value

    def to_value(self, variable: Variable, dtype: torch.dtype) -> Value:
        """Return a value that stands for `variable`, so that the IR's builders can compute with it."""
        return self.bind(Param(dtype, self.new_variable_name("param"), frozenset(variable.dims)), variable)
