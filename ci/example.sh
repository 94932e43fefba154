#!/usr/bin/env bash
# Sets up, then compiles an example, compares it with eager and prints its kernels.
source "$(dirname "$0")/setup.sh"
exec python examples/compile_and_compare.py "$@"
