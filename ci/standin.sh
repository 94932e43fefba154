#!/usr/bin/env bash
# Runs test/standin/ inside the vendor's real torch_npu, on a stand-in for CANN. Arguments go to pytest.
source "$(dirname "$0")/setup.sh"

# The vendor's wheel breaks `import torch` without CANN, so it gets an environment of its own, on top of the base one.
standin_python="$venv-standin/bin/python"
if ! cmp --silent "$venv/installed" "$venv-standin/installed"; then
    torch_npu_requirement="torch-npu==${torch_version%.*}.*"
    echo "Setting up ${VENV:-.venv}-standin with $torch_npu_requirement" >&2
    print_site_packages='import sysconfig; print(sysconfig.get_path("purelib"))'
    python -m venv --clear --without-pip "$venv-standin"
    python -c "$print_site_packages" | python -c 'print(f"import site; site.addsitedir({input()!r})")' \
        > "$("$standin_python" -c "$print_site_packages")/base.pth"
    run_pip_install "$standin_python" --no-deps "$torch_npu_requirement" ||
        exit_with_error "Could not install $torch_npu_requirement for Python $python_version. See docs/usage.md for the pairs."
    cp "$venv/installed" "$venv-standin/installed"
fi

cann_directory="${VENV:+$venv-standin/cann}"
cann_directory="${cann_directory:-.standin/cann}"
"$standin_python" ci/standin_cann.py "$cann_directory" >/dev/null
source "$cann_directory/env.sh"
rm -rf "$TORCHINDUCTOR_CACHE_DIR"
unset TORCH_NPU_EMULATE
export TORCH_NPU_DVM_DUMP="$PWD/.standin/dvm-programs"  # from ci/test.sh
OMP_NUM_THREADS=1 exec "$standin_python" -m pytest test/standin --numprocesses 2 --dist worksteal "$@"
