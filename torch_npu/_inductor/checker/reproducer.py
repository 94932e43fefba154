"""Extracts one checked kernel from its generated module, as a script that runs it on the saved arguments."""

import ast
import inspect
import os
import tempfile
import textwrap
from pathlib import Path
from typing import Any

import torch
from torch._inductor.runtime.cache_dir_utils import cache_dir

from .. import target

_HEADER = '''\
"""Runs one kernel on the arguments that made it fail, and compares it with its reference."""

import os
{emulation}
import torch
from {package} import reproducer
'''
_LOAD = 'globals().update(reproducer.load_arguments(os.path.join(os.path.dirname(__file__), "arguments.pt")))'
_REPORT = 'print("The result matches the reference.")\n'


def _get_used_names(statements: list[ast.stmt]) -> set[str]:
    return {node.id for statement in statements for node in ast.walk(statement) if isinstance(node, ast.Name)}


def _get_defined_names(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return {alias.asname or alias.name.partition(".")[0] for alias in statement.names}
    if isinstance(statement, ast.Assign):
        return {name.id for name in statement.targets if isinstance(name, ast.Name)}
    return {statement.name} if isinstance(statement, ast.FunctionDef) else set()


def _get_first_line(statement: ast.stmt) -> int:
    return min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))


def _find_definitions(module: ast.Module, users: list[ast.stmt]) -> list[ast.stmt]:
    """Return the top-level statements that `users` depend on, including those that load the kernels."""
    needed, definitions = _get_used_names(users), []
    for statement in reversed(module.body):
        loads_kernels = isinstance(statement, ast.Expr) and "load_kernels" in _get_used_names([statement])
        if loads_kernels or needed & _get_defined_names(statement):
            needed |= _get_used_names([statement])
            definitions.append(statement)
    return definitions[::-1]


def save_script(name: str, caller: inspect.FrameInfo, tensors: dict[str, tuple[torch.Tensor, torch.Tensor]]) -> Path:
    """Write the script, and return its path. `caller` is at the check's last line.

    Each value of `tensors` is a snapshot of the storage from before the launch, and the tensor.
    """
    source = Path(caller.filename).read_text(encoding="utf-8")
    lines = source.split("\n")
    first = max(i for i in range(caller.lineno) if lines[i].strip() == f"from {__package__} import comparison")
    body = textwrap.dedent("\n".join(lines[first : caller.lineno]))
    users = ast.parse(body).body
    definitions = [
        "\n".join(lines[_get_first_line(statement) - 1 : statement.end_lineno])
        for statement in _find_definitions(ast.parse(source), users)
    ]

    scope, used = caller.frame.f_locals, _get_used_names(users)
    scalars = {
        variable: value for variable, value in scope.items() if variable in used and isinstance(value, int | float)
    }
    layouts = {
        variable: (storage, str(tensor.device), tuple(tensor.shape), tensor.stride(), tensor.storage_offset())
        for variable, (storage, tensor) in tensors.items()
    }
    emulation = (
        f"\nos.environ.setdefault('TORCH_NPU_EMULATE', {torch.npu.emulator.chip_name!r})\n"
        if target.is_emulated()
        else ""
    )
    header = _HEADER.format(emulation=emulation, package=__package__)

    (parent := Path(cache_dir(), "npu", "reproducers")).mkdir(parents=True, exist_ok=True)
    directory = Path(tempfile.mkdtemp(prefix=f"{name}_", dir=parent))
    torch.save((scalars, layouts), directory / "arguments.pt")
    script = directory / "reproduce.py"
    script.write_text("\n".join([header, *definitions, "", _LOAD, body, _REPORT]), "utf-8")
    return script


def load_arguments(path: str | os.PathLike[str]) -> dict[str, Any]:
    scalars, layouts = torch.load(path, weights_only=True)
    on_device = {id(storage): storage.to(device) for storage, device, *_ in layouts.values()}
    views = {name: on_device[id(storage)].as_strided(*layout) for name, (storage, _, *layout) in layouts.items()}
    return scalars | views
