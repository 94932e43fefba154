"""The Triton kernels of one generated module: their names, the candidates that compile, and their definitions."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch

from ... import target
from ...errors import KernelRejected
from ...runtime import compiler
from ...runtime.offline_compiler import CompileResult
from ...runtime.parallel import parallel_map
from ...runtime.source import KERNEL_NAME, TritonSource

MAX_NAME_PREFIX_LENGTH = 40  # with the hash, a name has the 49 characters that Ascend's runtime keeps
MAX_OPERATORS_IN_NAME = 4


def create_kernel_name(prefix: str, operators: Sequence[str], content_hash: str) -> str:
    """`operators` are qualified names, such as "aten.add"."""
    words = dict.fromkeys(re.sub(r"\W", "_", name.split(".")[1], flags=re.ASCII).strip("_") for name in operators)
    readable = "_".join([prefix, *list(words)[:MAX_OPERATORS_IN_NAME]])
    return f"{readable[:MAX_NAME_PREFIX_LENGTH].rstrip('_')}_{content_hash[:8]}"


def print_device(device: torch.device) -> str:
    return f"torch.device({device.type!r}, {device.index})"


def print_string(text: str) -> str:
    """Return a readable Python literal for `text`, which may contain any characters from a user's names."""
    escaped = "".join(c if c == "\n" or (c.isprintable() and c != "\\") else ascii(c)[1:-1] for c in text)
    escaped = re.sub(r"'(?=''|'?\Z)", r"\\'", escaped)
    return f"'''\\\n{escaped}'''"


@dataclass
class KernelRecord:
    name: str
    source: TritonSource  # the planned one; after `KernelTable.compile`, the one that compiled
    smaller_sources: Iterator[TritonSource]
    operators: list[str] = field(default_factory=list)
    devices: list[torch.device] = field(default_factory=list)  # where it is launched
    compile_result: CompileResult | None = None
    overflow_count: int = 0  # of the sources that did not fit
    is_required: bool = False  # it is launched outside an autotuner, so it must compile

    @property
    def is_compiled(self) -> bool:
        return self.compile_result is None or self.compile_result.ok

    def get_launcher_name(self, device: torch.device) -> str:
        """Return the variable of the generated module that launches the kernel on `device`."""
        if device not in self.devices:
            self.devices.append(device)
        return self.name if device == self.devices[0] else f"{self.name}_{device.type}{device.index}"

    def create_error(self) -> KernelRejected:
        assert self.compile_result is not None
        chip = target.get_chip(self.devices[0])
        return KernelRejected(self.name, self.operators, chip.name, self.compile_result.error)

    def print_definitions(self) -> str:
        source = self.source
        arguments = [
            print_string(source.code.replace(KERNEL_NAME, self.name)),
            repr(source.signature),
            repr(source.grid),
        ]
        arguments += [
            f"{x}={value!r}" for x in ("multiples_of_16", "mutated", "options") if (value := getattr(source, x))
        ]
        sources = [f"TritonSource({', '.join(arguments)})", *[f"{self.name}.source"] * (len(self.devices) - 1)]
        return "\n".join(
            f"{self.get_launcher_name(device)} = Kernel({self.name!r}, {print_device(device)}, {text})"
            for device, text in zip(self.devices, sources, strict=True)
        )


class KernelTable:
    def __init__(self) -> None:
        self.records: dict[str, KernelRecord] = {}  # by the hash of the planned source

    def define(
        self, prefix: str, named_operators: Sequence[str], source: TritonSource, smaller_sources: Iterator[TritonSource]
    ) -> KernelRecord:
        """Return the record of `source`. Identical kernels share one, named after the first."""
        key = compiler.get_source_key(source)
        return self.records.setdefault(
            key, KernelRecord(create_kernel_name(prefix, named_operators, key), source, smaller_sources)
        )

    def compile(self) -> None:
        """Compile all kernels in parallel. Only a kernel that overflows on-chip memory tries its next source."""
        pending = list(self.records.values())
        while pending:
            results = parallel_map(lambda x: compiler.try_compile(x.name, x.source, x.devices[0]), pending)
            retries = []
            for record, result in zip(pending, results, strict=True):
                record.compile_result = result
                if result is None or result.ok:
                    continue
                if not result.overflow:
                    raise record.create_error()
                record.overflow_count += 1
                if smaller := next(record.smaller_sources, None):
                    record.source = smaller
                    retries.append(record)
                elif record.is_required:
                    raise record.create_error()
            pending = retries
