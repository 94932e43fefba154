"""The calls that torch-npu 2.15 makes around a DVM compilation, to archive its own backend's kernels with the graph.

DVM kernels are source text in the generated module, which Inductor caches, so there is nothing to archive.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from ..errors import VendorOnlyFeature


@dataclass(frozen=True)
class CompileRequest:
    options: dict[str, Any]


class _Context:
    persistable = True


def make_context(devices: object, request: CompileRequest) -> _Context:
    return _Context()


request_scope = contextlib.nullcontext


def bind_inner_compile(inner_compile: Callable[..., Any], context: _Context) -> Callable[..., Any]:
    return inner_compile


def attach_dvm_graph_assets(compiled_graph: object, graph: object) -> None:
    """Attach no manifest, so that torch-npu leaves loading the graph to Inductor."""


def _reject_vendor_artifact(*_args: object) -> NoReturn:
    raise VendorOnlyFeature("a loader for DVM artifacts that the vendor's backend saved")


label_dvm_package_entry = portable_dvm_entries = restore_dvm_graph_assets = _reject_vendor_artifact
