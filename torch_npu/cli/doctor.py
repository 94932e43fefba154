"""Check the installation, run one kernel of each family against eager, and print a fix for each failure."""

import argparse
import base64
import hashlib
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement

from .. import hook
from . import _device

RESULT_PREFIX = "check result: "
_CPU_INDEX_OPTION = " --index-url https://download.pytorch.org/whl/cpu"
_VARIABLE_PREFIXES = ("TORCH_NPU_EMULATE", "TORCH_NPU_INDUCTOR", "TORCHINDUCTOR_NPU", "NPU_INDUCTOR", "INDUCTOR_")


class CheckResult(NamedTuple):
    subject: str
    status: str  # "ok", "note" or "FAIL"
    text: str
    fix: str = ""


def _get_installed_version(name: str) -> str | None:
    return next((distribution.version for distribution in metadata.distributions(name=name)), None)


def _get_requirement(name: str) -> Requirement:
    requirements = map(Requirement, metadata.requires("torch-npu-inductor") or ())
    return next(requirement for requirement in requirements if requirement.name == name)


def _check_package(name: str) -> CheckResult:
    version, specifier = _get_installed_version(name), _get_requirement(name).specifier
    if version and specifier.contains(version, prereleases=True):
        return CheckResult(name, "ok", version)
    index_option = _CPU_INDEX_OPTION * (name == "torch")
    problem = f"{version} is not supported" if version else "not installed"
    return CheckResult(name, "FAIL", problem, f"pip install '{name}{specifier}'{index_option}")


def _find_overwritten_triton_files() -> Iterator[str]:
    """Yield the files of triton-ascend that a later installation or removal of triton has changed."""
    for file in metadata.files("triton-ascend") or ():
        if file.hash and file.parts[:2] in (("triton", "_C"), ("triton", "compiler"), ("triton", "runtime")):
            path = file.locate()
            if not os.path.exists(path) or (file.size is not None and os.path.getsize(path) != file.size):
                yield str(file)
            elif file.suffix == ".py":
                digest = base64.urlsafe_b64encode(hashlib.new(file.hash.mode, file.read_binary()).digest())
                if digest.rstrip(b"=").decode() != file.hash.value:
                    yield str(file)


def _check_triton() -> CheckResult:
    result = _check_package("triton-ascend")
    if result.status == "ok" and (file := next(_find_overwritten_triton_files(), None)):
        fix = f"pip install --force-reinstall --no-deps triton-ascend=={result.text}"
        return CheckResult("triton-ascend", "FAIL", f"stock Triton has overwritten its files, such as {file}", fix)
    return result


def _check_vendor_runtime() -> Iterator[CheckResult]:
    """Check torch-npu and CANN, which only a real device needs."""
    version, cann_home = _get_installed_version("torch-npu"), os.environ.get("ASCEND_HOME_PATH")
    has_driver = os.path.exists("/dev/davinci_manager")
    torch_version = _get_installed_version("torch")
    release = (torch_version or "").split(".")[:2]
    install_fix = f"pip install 'torch-npu=={'.'.join(release)}.*'"
    supported = _get_requirement("torch-npu").specifier
    if torch_version and ".".join(release) not in supported:  # the emulator supports a newer torch
        install_fix = (
            f"pip install 'torch{supported}'{_CPU_INDEX_OPTION}, and the torch-npu with the same minor version"
        )
    if version is None:
        if has_driver:
            yield CheckResult("torch-npu", "FAIL", "not installed, but this machine has an Ascend device", install_fix)
        else:
            yield CheckResult("torch-npu", "ok", "not installed; the emulator is used, because there is no device")
        return
    if version.split(".")[:2] != release:
        yield CheckResult("torch-npu", "FAIL", f"{version} is for another version of torch", install_fix)
    else:
        yield CheckResult("torch-npu", "ok", version)
    if torch_version and any(requirement.startswith("nvidia-") for requirement in metadata.requires("torch") or ()):
        fix = f"pip install --force-reinstall torch=={'.'.join(release)}.0{_CPU_INDEX_OPTION}"
        yield CheckResult("torch", "note", "a CUDA build, which makes torch-npu abort on import", fix)
    source_fix = "source set_env.sh in CANN's directory, usually /usr/local/Ascend/ascend-toolkit"
    if cann_home is None:
        status = "note" if hook.is_emulation_requested() else "FAIL"
        fix = source_fix if has_driver else "set TORCH_NPU_EMULATE=1, or pip uninstall torch-npu"
        yield CheckResult(
            "CANN", status, "ASCEND_HOME_PATH is not set, and without CANN torch-npu breaks `import torch`", fix
        )
    elif not os.path.isdir(os.path.join(cann_home, "lib64")):
        yield CheckResult("CANN", "FAIL", f"ASCEND_HOME_PATH is {cann_home}, which has no lib64", source_fix)
    else:
        info_paths = Path(cann_home).glob("*-linux/ascend_*install.info")
        install_info = "".join(path.read_text(errors="replace") for path in info_paths)
        match = re.search(r"^version=(.+)", install_info, re.MULTILINE)
        yield CheckResult("CANN", "ok", f"{match[1] if match else 'unknown version'}, in {cann_home}")
        if not any(map(shutil.which, (os.environ.get("CC", "g++"), "clang++"))):
            yield CheckResult(
                "C++ compiler", "FAIL", "not found; triton-ascend needs it to build launchers", "install g++"
            )


def _check_installation() -> Iterator[CheckResult]:
    yield CheckResult("Python", "ok", f"{platform.python_version()}, {sys.executable}")
    yield _check_package("torch")
    yield _check_triton()
    yield from _check_vendor_runtime()
    if hook._Finder not in sys.meta_path:
        fix = "reinstall torch-npu-inductor with pip, and do not run Python with -S"
        yield CheckResult(
            "import hook", "FAIL", "torch_npu_inductor.pth did not run, so this backend is not loaded", fix
        )
    if names := sorted(name for name in os.environ if name.startswith(_VARIABLE_PREFIXES)):
        yield CheckResult("environment", "note", " ".join(f"{name}={os.environ[name]}" for name in names))
    if os.environ.get("TORCH_NPU_INDUCTOR") == "vendor":
        yield CheckResult(
            "backend",
            "FAIL",
            "the vendor's backend is active; the remaining checks use this backend",
            "unset TORCH_NPU_INDUCTOR",
        )


def _check_device(verbose: bool) -> Iterator[CheckResult]:
    environment = dict(os.environ)
    if environment.get("TORCH_NPU_INDUCTOR") == "vendor":
        del environment["TORCH_NPU_INDUCTOR"]
    if not _device.has_vendor_runtime() and not hook.is_emulation_requested():
        environment["TORCH_NPU_EMULATE"] = "1"
    command = [sys.executable, "-m", f"{__package__}._probe"]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=log, text=True) as probe:
            for line in probe.stdout or ():
                if line.startswith(RESULT_PREFIX):
                    yield CheckResult(*json.loads(line.removeprefix(RESULT_PREFIX)))
        log.seek(0)
        error_output = log.read().strip()
    if verbose:
        print(error_output, file=sys.stderr)
    if probe.returncode:
        cause = re.search(r"^Traceback .*\n(?: .*\n)+(.+)", error_output, re.MULTILINE)  # the first is the root cause
        text = cause[1] if cause else f"Python exited with status {probe.returncode}"
        yield CheckResult(
            "startup", "FAIL", text, "fix this error and any failures listed above; --verbose shows the traceback"
        )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--quick", action="store_true", help="check the installation only, and run no kernel")
    parser.add_argument("--verbose", action="store_true", help="show tracebacks")


def main(args: argparse.Namespace) -> int:
    failure_count = 0
    for results in [_check_installation()] + ([] if args.quick else [_check_device(args.verbose)]):
        for subject, status, text, fix in results:
            print(f"{status:5} {subject:17} {text}" + f"\n{'fix:':>23} {fix}" * bool(fix), flush=True)
            failure_count += status == "FAIL"
    print(f"\n{failure_count} failed." if failure_count else "\nAll checks passed.")
    return int(bool(failure_count))
