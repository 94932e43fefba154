"""Parses the text of Triton IR. Its Python bindings do not expose attributes."""

import functools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

_STRING = re.compile(r'"[^"]*"')  # a quote inside a string is printed as \22
_ATTRIBUTES = re.compile(r"<?\{[^{}]*\}>?")
_VALUE = re.compile(r"%[\w.$#-]+")
_TYPE = re.compile(r"(?:tensor<((?:\d+x)*))?(!tt\.ptr<)?(i\d+|bf16|f\d\w*)")
_OPERATION = re.compile(r'(?:(%[^="]*) = )?"?([\w.]+)"?(.*)')


@dataclass(frozen=True)
class Type:
    element: str  # "i1", "i32", "bf16", "f32", ...; for a pointer, what it points to
    shape: tuple[int, ...]
    is_pointer: bool

    @functools.cached_property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass
class Block:
    label: str = ""
    arguments: list[str] = field(default_factory=list)
    operations: list["Operation"] = field(default_factory=list)


@dataclass
class Operation:
    name: str
    results: list[str]
    operands: list[str]  # every value after the name, in the order printed
    text: str
    types: list[Type]  # as printed: the first operand's comes first, and a result's, where it differs, last
    regions: list[list[Block]] = field(default_factory=list)

    def get_attribute(self, name: str) -> str:
        """Return the value printed as `name = value`, or an empty string."""
        match = re.search(rf'\b{name} = (?:array<i\d+: ([^>]*)>|"?([\w.-]+))', self.text)
        return (match[1] or match[2]) if match else ""

    @property
    def keyword(self) -> str:
        """The word after the name: a comparison's predicate, a grid axis, an atomic's kind."""
        return self.text.split()[0].rstrip(",")

    @property
    def string(self) -> str:
        escaped = _STRING.findall(self.text)[0][1:-1].encode()
        return re.sub(rb"\\(\\|..)", _unescape, escaped).decode()


def _unescape(match: re.Match[bytes]) -> bytes:
    return b"\\" if match[1] == b"\\" else bytes.fromhex(match[1].decode())


def find_values(text: str) -> list[str]:
    return _VALUE.findall(text)


def _strip_attributes(text: str) -> str:
    return _ATTRIBUTES.sub("", _STRING.sub("", text))


def _parse_types(text: str) -> list[Type]:
    _, separator, signature = text.rpartition(" : ")
    return [
        Type(element, tuple(map(int, sizes.split("x")[:-1])), bool(pointer))
        for sizes, pointer, element in _TYPE.findall(signature if separator else "")
    ]


def _parse_results(text: str) -> Iterator[str]:
    for result in filter(None, text.split(", ")):
        name, _, count = result.partition(":")
        yield from (f"{name}#{index}" for index in range(int(count))) if count else (name,)


def _parse_region(lines: Iterator[str]) -> tuple[list[Block], str]:
    """Return a region's blocks, and the line that closes it."""
    blocks = [Block()]
    for line in lines:
        if line.startswith("}"):
            return [block for block in blocks if block.operations], line
        if line.startswith("^"):
            blocks.append(Block(re.split(r"[(:]", line)[0], find_values(line)))
        else:
            blocks[-1].operations.append(_parse_operation(line, lines))
    raise ValueError("Triton IR ends inside a region")


def _parse_operation(line: str, lines: Iterator[str]) -> Operation:
    match = _OPERATION.fullmatch(line)
    if match is None:
        raise ValueError(f"cannot parse Triton IR: {line}")
    stripped = _strip_attributes(match[3])
    operation = Operation(
        match[2], list(_parse_results(match[1] or "")), find_values(stripped), match[3], _parse_types(stripped)
    )
    while line.endswith("{"):
        region, line = _parse_region(lines)
        operation.regions.append(region)
        operation.types = _parse_types(_strip_attributes(line)) or operation.types
    return operation


def parse_module(text: str) -> list[Operation]:
    """Return the functions of a module. The kernel is the first."""
    lines = (line.strip() for line in text.splitlines() if line.strip())
    return _parse_operation(next(lines), lines).regions[0][0].operations
