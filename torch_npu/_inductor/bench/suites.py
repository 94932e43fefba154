"""Finds the workloads that a command names."""

import fnmatch
import os
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path

from ..errors import InvalidSetting, NpuInductorError
from . import untuned
from .library_steps import LIBRARY_WORKLOADS
from .sampling import SAMPLING_WORKLOADS
from .serving import SERVING_WORKLOADS
from .steps import STEP_WORKLOADS
from .workloads import WORKLOADS, Workload


def load_workloads(names: Sequence[str] = (), draw: int | None = None, file: str | None = None) -> list[Workload]:
    """Return the workloads whose name or family matches one of `names`, which may have wildcards."""
    if file is not None:
        workloads = _load_file(file)
    elif draw is not None:
        workloads = [*untuned.sample_workloads(draw), *STEP_WORKLOADS]
    else:
        named_only = [*STEP_WORKLOADS, *LIBRARY_WORKLOADS, *SERVING_WORKLOADS, *SAMPLING_WORKLOADS]
        workloads = [*WORKLOADS, *named_only] if names else WORKLOADS

    def matches(workload: Workload, name: str) -> bool:
        return name in (workload.family, workload.name) or fnmatch.fnmatchcase(workload.name, name)

    for name in names:
        if not any(matches(workload, name) for workload in workloads):
            valid = [*(workload.name for workload in workloads), *(workload.family for workload in workloads)]
            raise InvalidSetting("workload", name, dict.fromkeys(valid))
    return [workload for workload in workloads if not names or any(matches(workload, name) for name in names)]


def _load_file(file: str) -> list[Workload]:
    if not os.path.isfile(file):
        raise NpuInductorError(f"file {file} does not exist")
    sys.path.insert(0, os.path.dirname(os.path.abspath(file)))
    workloads = runpy.run_path(file, run_name=Path(file).stem).get("WORKLOADS")
    if not workloads or not isinstance(workloads, list | tuple) or not all(isinstance(w, Workload) for w in workloads):
        raise NpuInductorError(f"{file} must define WORKLOADS, a list of torch_npu._inductor.bench.Workload")
    if len({workload.name for workload in workloads}) < len(workloads):
        raise NpuInductorError(f"two workloads in {file} have the same name")
    return list(workloads)
