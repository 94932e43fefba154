"""Runs the tests on an NPU if there is one, on a GPU if TORCH_NPU_INDUCTOR_CUDA=1, and otherwise on the emulator."""

import contextlib
import gc
import glob
import hashlib
import json
import os
from pathlib import Path
from unittest import mock

import pytest
from operator_fallbacks import update_allowed_fallbacks

ON_GPU = os.environ.get("TORCH_NPU_INDUCTOR_CUDA") == "1"
ON_VENDOR_RUNTIME = bool(glob.glob("/dev/davinci[0-9]*")) or "ASCEND_HOME_PATH" in os.environ
if not ON_GPU and not ON_VENDOR_RUNTIME:
    os.environ.setdefault("TORCH_NPU_EMULATE", "1")

# Each target is an emitter and a chip override, which is None for the device's own chip.
TARGETS = {
    "default": ("default", None),
    "dvm": ("dvm", None),
    "950": ("default", "Ascend950PR_9579"),
    "gpu-plan": ("default", "H100"),
}
if ON_GPU:
    TARGETS = {"default": TARGETS["default"]}
elif ON_VENDOR_RUNTIME:
    TARGETS = {name: TARGETS[name] for name in ("default", "dvm")}
elif os.environ.get("TORCH_NPU_SIMULATE") == "1":  # the kernels of the other targets cannot be simulated
    TARGETS = {"default": TARGETS["default"]}


def _hash_package_source():
    package, digest = Path(__file__).parents[1] / "torch_npu", hashlib.sha256()
    for path in sorted(package.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:8]


# It selects the OpInfo cases, so each change of the package runs other ones. xdist workers inherit the variable.
if "OPERATOR_SEED" not in os.environ:
    os.environ["OPERATOR_SEED"] = _hash_package_source()


@contextlib.contextmanager
def _select_target(name):
    from torch._inductor import config as inductor_config

    from torch_npu._inductor import target
    from torch_npu._inductor.target import chips

    backend, chip_name = TARGETS[name]
    chip = chips.ASCEND_CHIPS.get(chip_name, chips.H100)
    chip_override = target.override_target_chip(chip) if chip_name else contextlib.nullcontext()
    with inductor_config.patch(npu_backend=backend), chip_override:
        yield name


@pytest.fixture(params=list(TARGETS))
def each_target(request):
    """Run the test under both emitters, and with the plans of each chip family."""
    with _select_target(request.param) as name:
        yield name


@pytest.fixture(params=[name for name in TARGETS if name != "dvm"])
def each_chip(request):
    """Run the test under the Triton emitter, with the plans of each chip family."""
    with _select_target(request.param) as name:
        yield name


@pytest.fixture(params=[name for name, (_, chip) in TARGETS.items() if chip is None])
def each_emitter(request):
    """Run the test under both emitters, on the device's own chip."""
    with _select_target(request.param) as name:
        yield name


@pytest.fixture
def random_target():
    """`with random_target(rng)` compiles for one target, for tests with too many cases to run on all."""
    return lambda rng: _select_target(rng.choice(list(TARGETS)))


@pytest.fixture
def simulator(monkeypatch):
    """Run the test as TORCH_NPU_SIMULATE=1 would. Return the mock that records each simulated launch."""
    import torch

    emulator = getattr(getattr(torch, "npu", None), "emulator", None)
    if emulator is None or emulator.chip.generation != "910B":
        pytest.skip("needs an emulated 910B")
    from torch_npu._inductor.simulator import execution

    monkeypatch.setattr(emulator, "simulate", True)
    monkeypatch.setattr(execution, "execute_blocks", mock.Mock(wraps=execution.execute_blocks))
    monkeypatch.setitem(globals(), "TARGETS", {"default": TARGETS["default"]})
    return execution.execute_blocks


@pytest.fixture(autouse=True)
def _seed_and_check_environment():
    import torch

    environment = dict(os.environ)
    torch.manual_seed(0)
    yield
    prefixes = ("TORCH_NPU", "TORCHINDUCTOR_NPU", "INDUCTOR_", "NPU_INDUCTOR")
    changed = {name for name, _ in environment.items() ^ os.environ.items() if name.startswith(prefixes)}
    assert not changed, f"the test did not restore the environment variables {changed}"


def pytest_addoption(parser):
    parser.addoption("--update-golden", action="store_true", help="rewrite the expected kernels in test/golden/")
    parser.addoption("--update-fallbacks", action="store_true", help="accept the fallbacks of the OpInfo cases run")
    parser.addoption("--results", type=Path, help="append each outcome to this file, and skip tests that passed in it")
    parser.addoption("--shuffle", type=int, metavar="SEED", help="run in random order, so any prefix is a fair sample")


def pytest_collection_modifyitems(config, items):
    if (seed := config.getoption("--shuffle")) is not None:
        items.sort(key=lambda item: hashlib.sha256(f"{seed} {item.nodeid}".encode()).digest())
    if (path := config.getoption("--results")) and path.exists():
        outcomes = {row["test"]: row["outcome"] for row in map(json.loads, path.read_text().splitlines())}
        items[:] = [item for item in items if outcomes.get(item.nodeid, "failed") == "failed"]


def pytest_collection_finish():
    # Tracing allocates many objects, and each garbage collection would traverse all of torch's again.
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_configure(config):
    if hasattr(config, "workerinput"):  # only xdist's controller writes files
        return
    if path := config.getoption("--results"):
        config.pluginmanager.register(_ResultWriter(path))
    if config.getoption("--update-fallbacks"):
        if ON_GPU or ON_VENDOR_RUNTIME:
            raise pytest.UsageError("--update-fallbacks requires the emulator")
        config.pluginmanager.register(_FallbackUpdater())


def pytest_report_header():
    return f"OPERATOR_SEED={os.environ['OPERATOR_SEED']}"


def _build_result_row(report):
    return {"test": report.nodeid, "outcome": report.outcome, **dict(report.user_properties)}


class _FallbackUpdater:
    def __init__(self):
        self.rows = []

    def pytest_runtest_logreport(self, report):
        self.rows.append(_build_result_row(report))

    def pytest_sessionfinish(self):
        update_allowed_fallbacks(self.rows)


class _ResultWriter:
    def __init__(self, path):
        self.path = path

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or report.failed:
            with self.path.open("a") as file:
                print(json.dumps({**_build_result_row(report), "detail": report.longreprtext[-3000:]}), file=file)
