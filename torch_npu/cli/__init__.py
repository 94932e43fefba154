"""The `npu-inductor` command.

A sub-command is a module of this package with `add_arguments(parser)` and `main(args)`. The first line of its
docstring is its help, and `main` returns the exit status.
"""

import argparse
import ast
import sys
from collections.abc import Sequence
from importlib import import_module, metadata
from pathlib import Path


def _read_command_summaries() -> dict[str, str]:
    """Return each command's summary. The modules are parsed, because importing some of them takes seconds."""
    summaries = {}
    for path in sorted(Path(__file__).parent.glob("[!_]*.py")):
        module = ast.parse(path.read_bytes())
        if any(isinstance(node, ast.FunctionDef) and node.name == "add_arguments" for node in module.body):
            summaries[path.stem] = (ast.get_docstring(module) or "").partition("\n")[0]
    return summaries


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else list(argv)
    parser = argparse.ArgumentParser(prog="npu-inductor", description="torch.compile for Huawei Ascend NPUs.")
    parser.add_argument("--version", action="version", version=metadata.version("torch-npu-inductor"))
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in _read_command_summaries().items():
        subparser = subparsers.add_parser(name, help=summary.replace("%", "%%"), description=summary)
        if argv[:1] == [name]:
            command = import_module(f".{name}", __name__)
            command.add_arguments(subparser)
    args = parser.parse_args(argv)
    return command.main(args) or 0
