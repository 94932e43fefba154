#!/usr/bin/env bash
# Sourced by the other scripts: creates the environment if it is missing or stale, and activates it.
#   PYTHON           a version such as 3.12, or an interpreter (default: the newest supported version that is installed)
#   TORCH_VERSION    default: the newest for which torch-npu has a build on that Python
#   TORCH_INDEX_URL  where to find torch's CPU build if pip's own sources lack it (default: PyTorch's index)
#   VENV             the environment's directory, relative to the checkout (default: .venv)
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
source ci/find_python.sh

exit_with_error() {
    printf '%s\n' "$@" >&2
    exit 1
}

# Runs pip for the interpreter $1. Its output is printed only if it fails.
run_pip_install() {
    local output
    if ! output="$("$1" -m pip install --quiet --disable-pip-version-check "${@:2}" 2>&1)"; then
        echo "$output" >&2
        return 1
    fi
}

if [[ -z "${PYTHON:-}" ]]; then
    python="$(find_python "${SUPPORTED_PYTHON_VERSIONS[@]}")" ||
        exit_with_error "Found no supported Python with the venv module. Install one of ${SUPPORTED_PYTHON_VERSIONS[*]}."
elif [[ "$PYTHON" =~ ^(python)?(3\.[0-9]+)$ ]]; then
    python="$(find_python "${BASH_REMATCH[2]}")" ||
        exit_with_error "PYTHON=$PYTHON was not found on PATH or in pyenv, or lacks the venv module."
else
    python="$PYTHON"
fi
python_version="$(get_python_version "$python")" || exit_with_error "PYTHON=$python does not run."
if [[ " ${SUPPORTED_PYTHON_VERSIONS[*]} " != *" $python_version "* ]]; then
    exit_with_error "$python is Python $python_version; the supported versions are ${SUPPORTED_PYTHON_VERSIONS[*]}."
fi

case "$python_version" in
    3.12) torch_version="${TORCH_VERSION:-2.15.0}" ;;
    *) torch_version="${TORCH_VERSION:-2.14.0}" ;;
esac
venv="$(realpath --canonicalize-missing --no-symlinks "${VENV:-.venv}")"
extras=dev
# The vendor's wheel breaks `import torch` unless CANN's set_env.sh has been sourced, so it comes only with a device.
if [[ -n "${ASCEND_HOME_PATH:-}" && -e /dev/davinci_manager ]]; then
    extras=dev,npu
fi
expected_stamp="$PWD python$python_version $torch_version $extras $(cat pyproject.toml setup.py | cksum)"

install_packages() {
    run_pip_install "$venv/bin/python" "$@"
}

# A CUDA build of torch pins another Triton than triton-ascend does, so pip must not resolve the two together.
install_beside_cuda_build() {
    local print_other_requirements='
import re, tomllib
project = tomllib.load(open("pyproject.toml", "rb"))["project"]
requirements = project["dependencies"] + project["optional-dependencies"]["dev"]
print(*(requirement for requirement in requirements if not re.match("torch[<=>]", requirement)), sep="\n")'
    install_packages "torch==$torch_version"
    install_packages --requirement <("$venv/bin/python" -c "$print_other_requirements")
    install_packages --no-deps --editable .
}

if [[ ! -f "$venv/installed" || "$(<"$venv/installed")" != "$expected_stamp" ]]; then
    if [[ ! -f "$venv/pyvenv.cfg" && -n "$(ls -A "$venv" 2>/dev/null)" ]]; then
        exit_with_error "$venv is neither empty nor a virtual environment. Remove it, or set VENV to another directory."
    fi
    echo "Setting up ${VENV:-.venv} with Python $python_version and torch $torch_version; this takes a few minutes" >&2
    "$python" -m venv --clear "$venv"
    cpu_build="torch==$torch_version+cpu"
    torch_index="${TORCH_INDEX_URL:-https://download.pytorch.org/whl/cpu}"
    if install_packages --no-deps "$cpu_build" 2>/dev/null ||
        pip_errors="$(install_packages --no-deps --retries 2 --index-url "$torch_index" "$cpu_build" 2>&1)"; then
        install_packages --editable ".[$extras]" "$cpu_build"
    elif [[ "$extras" == dev ]]; then
        echo "Found no $cpu_build, so the emulator will run on the larger CUDA build" >&2
        install_beside_cuda_build
    else
        exit_with_error "$pip_errors" "Found no $cpu_build, the build that torch-npu is made for. Set TORCH_INDEX_URL."
    fi
    echo "$expected_stamp" > "$venv/installed"
fi
source "$venv/bin/activate"
