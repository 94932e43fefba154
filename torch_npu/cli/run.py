"""Run an unchanged NPU script on the emulated device."""

import argparse
import os
import sys

from ..emulator.chip import get_emulated_chip
from ..hook import is_emulation_requested


def _parse_chip_name(setting: str) -> str:
    try:
        return get_emulated_chip(setting).name
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--chip",
        type=_parse_chip_name,
        default=os.environ["TORCH_NPU_EMULATE"] if is_emulation_requested() else "1",
        help="the chip to emulate (default: $TORCH_NPU_EMULATE, or Ascend910B3)",
    )
    parser.add_argument("script", help="a Python file")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the script")


def main(args: argparse.Namespace) -> None:
    # A new interpreter gives the script its own sys.path, signals and exit status. Its children inherit the device.
    environment = {**os.environ, "TORCH_NPU_EMULATE": args.chip}
    os.execve(sys.executable, [sys.executable, "--", args.script, *args.arguments], environment)
