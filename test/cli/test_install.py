"""The import hook, and the package as users install it."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
PRINT_INDUCTOR_PATH = "import importlib.util as util; print(util.find_spec('torch_npu._inductor').origin)"
INDUCTOR_PATH = str(ROOT / "torch_npu" / "_inductor" / "__init__.py")


def run_command(*command, cwd, check=True, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("TORCH_NPU_", "GIT_"))}
    process = subprocess.run(command, cwd=cwd, env=environment | variables, capture_output=True, text=True)
    assert (process.returncode == 0) == check, process.stdout + process.stderr
    return process.stdout.strip() if check else process.stderr


@pytest.fixture
def python(tmp_path):
    """Return a function that runs code next to a mock of the vendor's package, with the same torch entry point."""
    files = {
        "torch_npu/__init__.py": "is_vendor = True\ndef _autoload(): pass\nimport torch\n",
        "torch_npu/_inductor/__init__.py": "",
        "torch_npu-2.13.0.dist-info/METADATA": "Name: torch_npu\nVersion: 2.13.0\n",
        "torch_npu-2.13.0.dist-info/entry_points.txt": "[torch.backends]\ntorch_npu = torch_npu:_autoload\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    return lambda code, **options: run_command(sys.executable, "-c", code, cwd=tmp_path, **options)


@pytest.mark.parametrize("imports", ["torch, torch_npu", "torch_npu, torch"])
def test_import_hook_replaces_vendor_inductor(python, imports):
    assert python(f"import {imports}; assert torch_npu.is_vendor; {PRINT_INDUCTOR_PATH}") == INDUCTOR_PATH


@pytest.mark.parametrize("first", ["torch", "torch_npu"])
def test_emulator_overrides_vendor_package(python, first):
    code = f"""import {first}, sys
print(sys.modules['torch'].ones(2, device='npu').sum().item(), sys.modules['torch_npu'].npu.get_device_name())
print([name for name in ('triton', 'torch._dynamo', 'torch_npu._inductor') if name in sys.modules])"""
    assert python(code, TORCH_NPU_EMULATE="Ascend910B1") == "2.0 Ascend910B1\n[]"


def test_vendor_option_disables_import_hook(python, tmp_path):
    assert python(PRINT_INDUCTOR_PATH, TORCH_NPU_INDUCTOR="vendor") == str(tmp_path / "torch_npu/_inductor/__init__.py")


@pytest.mark.parametrize(
    "variables, message",
    [
        ({"TORCH_NPU_INDUCTOR": "theirs"}, "'theirs' is not valid; set it to 'vendor'"),
        ({"TORCH_NPU_INDUCTOR": "vendor", "TORCH_NPU_EMULATE": "1"}, "but TORCH_NPU_EMULATE is set"),
        ({"TORCH_NPU_EMULATE": "Ascend1"}, "unknown chip 'Ascend1'; the valid chips are Ascend910B1, "),
    ],
)
def test_bad_settings(python, variables, message):
    assert message in python(PRINT_INDUCTOR_PATH, check=False, **variables)


def test_python_starts_without_torch(python):
    assert python("import sys; print('torch' in sys.modules)", TORCH_NPU_EMULATE="1") == "False"


@pytest.mark.parametrize(
    "versions",
    [
        {"torch": "2.15.0+cpu", "torch-npu": "2.15.0.post1", "triton-ascend": "3.6.0.post4"},
        {"torch": "2.13.0+cpu", "torch-npu": "2.13.0.post1+dev20261216", "triton-ascend": "3.6.0+dev20261215"},
    ],
    ids=["torch-npu 2.15", "vllm-ascend 0.35.0rc1"],
)
def test_requirements_allow_deployed_ascend_versions(versions):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = map(Requirement, project["dependencies"] + project["optional-dependencies"]["npu"])
    specifiers = {requirement.name: requirement.specifier for requirement in requirements}
    assert [name for name, version in versions.items() if version not in specifiers[name]] == []
    assert "3.12.0" in Requirement(f"python{project['requires-python']}").specifier


@pytest.mark.parametrize(
    "variables, message",
    [
        ({"PYTHON": "3.99"}, "PYTHON=3.99 was not found"),
        ({"PYTHON": "/absent/python"}, "PYTHON=/absent/python does not run"),
        ({"PYTHON": sys.executable}, "is neither empty nor a virtual environment"),
    ],
)
def test_setup_script_rejects_bad_settings(variables, message, tmp_path):
    (tmp_path / "user_file").touch()
    assert message in run_command(
        "bash", ROOT / "ci/setup.sh", cwd=tmp_path, check=False, VENV=str(tmp_path), **variables
    )
    assert os.listdir(tmp_path) == ["user_file"]


def test_python_is_found_in_pyenv_behind_a_failing_shim(tmp_path):
    version, shim = sysconfig.get_python_version(), tmp_path / "shims/python3"
    interpreter = tmp_path / f"versions/{version}.0/bin/python"
    for link, destination in {
        interpreter: os.path.realpath(sys.executable),
        shim: shutil.which("false"),
        shim.with_name("sort"): shutil.which("sort"),
    }.items():
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(destination)
    command = shutil.which("bash"), "-c", f"source ci/find_python.sh; find_python 3.99 {version}"
    assert run_command(*command, cwd=ROOT, PATH=str(shim.parent), PYENV_ROOT=str(tmp_path)) == str(
        interpreter.resolve()
    )


@pytest.fixture
def source(tmp_path):
    """Return a copy of the project, so that the build writes nothing to the checkout."""
    copy = tmp_path / "source"
    shutil.copytree(ROOT / "torch_npu", copy / "torch_npu", ignore=shutil.ignore_patterns("__pycache__"))
    for file in (ROOT / "pyproject.toml", ROOT / "setup.py", *ROOT.glob("*.md")):
        shutil.copy(file, copy)
    return copy


def run_pip(python, command, *arguments, cwd):
    run_command(python, "-m", "pip", command, "--no-deps", "--no-build-isolation", "--no-index", *arguments, cwd=cwd)


def install_and_run_examples(requirement, directory):
    venv.create(directory / "venv", symlinks=True)
    python = directory / "venv/bin/python"
    site_packages = next(directory.glob("venv/lib/*/site-packages"))
    # This exposes the dependencies but not this package, because .pth files are not processed recursively.
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    run_pip(python, "install", "--ignore-installed", requirement, cwd=directory)

    assert run_command(python, "-c", PRINT_INDUCTOR_PATH, cwd=directory, TORCH_NPU_EMULATE="1").startswith(
        str(site_packages)
    )
    example = shutil.copy(ROOT / "examples/compile_and_compare.py", directory)
    output = run_command(directory / "venv/bin/npu-inductor", "run", example, cwd=directory)
    assert "Compiled matches eager" in output and "rsqrt" in output
    first_example = re.search(r"^```python\n(.*?)^```", (ROOT / "docs/usage.md").read_text(), re.DOTALL | re.MULTILINE)
    (directory / "usage.py").write_text(
        f"{first_example[1]}print(torch._dynamo.utils.counters['stats']['unique_graphs'])"
    )
    assert run_command(directory / "venv/bin/npu-inductor", "run", "usage.py", cwd=directory) == "1"


def test_install_from_a_wheel(source, tmp_path):
    run_pip(sys.executable, "wheel", source, cwd=tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    top_level = {name.partition("/")[0] for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert top_level == {"_torch_npu_inductor", "torch_npu_inductor.pth"}
    install_and_run_examples(wheel, tmp_path)


def test_install_from_a_git_url(source, tmp_path):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for step in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
        run_command(*git, *step, cwd=source)
    install_and_run_examples(f"git+{source.as_uri()}", tmp_path)
