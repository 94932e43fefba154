"""`npu-inductor bench`, for a checkout or a source tree in which nothing is installed."""

import argparse
import sys

from . import command

parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=command.__doc__)
command.add_arguments(parser)
sys.exit(command.main(parser.parse_args()))
