#!/usr/bin/env bash
# Sets up, then runs the tests under test/. Arguments go to pytest.
source "$(dirname "$0")/setup.sh"
# ci/standin.sh gives the DVM programs of this run to the real library.
export TORCH_NPU_DVM_DUMP="$PWD/.standin/dvm-programs"
rm -rf "$TORCH_NPU_DVM_DUMP"
OMP_NUM_THREADS=1 exec python -m pytest --numprocesses 2 --dist worksteal "$@"
