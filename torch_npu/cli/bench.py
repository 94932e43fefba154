"""Benchmark eager, the peer and this backend on the same workloads, after checking their results."""

import argparse
from importlib import import_module
from types import ModuleType

from . import _device


def _import_command() -> ModuleType:
    if not _device.has_vendor_runtime() and not _device.has_gpu():
        _device.enable_emulator()
    import_module("torch")  # registers the npu device
    return import_module("torch_npu._inductor.bench.command")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _import_command().add_arguments(parser)


def main(args: argparse.Namespace) -> int:
    return _import_command().main(args)
