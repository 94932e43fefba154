#!/usr/bin/env bash
# Sourced. Finds an interpreter for one of the supported Python versions.

SUPPORTED_PYTHON_VERSIONS=(3.14 3.13 3.12)  # in order of preference

# Prints "major.minor" of the interpreter $1. Fails if it does not run, as a pyenv shim for an inactive version does.
get_python_version() {
    "$1" -c 'import sys; print(*sys.version_info[:2], sep=".")' 2>/dev/null
}

# Prints the first interpreter, on PATH or in pyenv, that has one of the versions in "$@" and can create a venv.
find_python() {
    local version candidate
    for version in "$@"; do
        while read -r candidate; do
            if [[ "$(get_python_version "$candidate")" == "$version" ]]; then
                # The base interpreter, because the candidate may be inside the environment that is about to be rebuilt.
                "$candidate" -c 'import ensurepip, os, sys; print(os.path.realpath(sys.executable))' 2>/dev/null && return
            fi
        done < <(
            type -ap "python$version" python3 || true
            printf '%s\n' "${PYENV_ROOT:-$HOME/.pyenv}/versions/$version"*/bin/python | sort --reverse --version-sort
        )
    done
    return 1
}
