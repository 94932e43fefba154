"""Benchmark eager, the peer and this backend on the same workloads, after checking their results."""

import argparse
import os
import shlex
import sys
import tempfile
from pathlib import Path

import torch
from tqdm import tqdm

from .. import target
from ..errors import InvalidSetting, NpuInductorError, SimulationError
from ..runtime.device_calls import is_standin
from ..simulator.program import check_chip
from ..target.chips import DEFAULT_CHIP
from . import suites
from .results import Results, Row
from .runner import Runner, Settings

CONTESTANTS = ("eager", "peer", "peer-tuned", "ours", "ours-tuned")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, source = parser.add_argument, parser.add_mutually_exclusive_group()
    add(
        "names",
        nargs="*",
        help="workloads or families, with wildcards (default: the reference workloads; `step` is the whole layers, "
        "`model` and `held_out` the whole steps)",
    )
    source.add_argument("--draw", type=int, metavar="N", help="draw N of the untuned set, and the whole layers")
    source.add_argument("--file", help="a Python file that defines WORKLOADS (default: the reference workloads)")
    add("--list", action="store_true", help="print the workloads' names and exit")
    add(
        "--contestants",
        default="eager,peer,ours",
        help=f"some of {','.join(CONTESTANTS)}; tuned is max-autotune-no-cudagraphs (default: %(default)s)",
    )
    add("--backend", choices=target.BACKENDS, help="this backend's emitter on an npu (default: set per workload)")
    add("--out", type=Path, default=Path("bench-results"), help="output directory (default: %(default)s)")
    add("--cache", type=Path, help="directory for compiler caches and logs (default: a temporary one)")
    add("--timeout", type=float, default=600, metavar="SECONDS", help="per compilation (default: %(default)s)")
    add("--jobs", type=int, help="on CUDA, the number of parallel compilations (default: by cores and memory)")
    add_mode = parser.add_mutually_exclusive_group().add_argument
    add_mode("--planned", action="store_true", help="on the emulator, report the planner's counts without running")
    add_mode("--simulate", action="store_true", help="estimate times on a 910B or an A3; needs no device")
    parser.set_defaults(fail=parser.error)


def _has_npu() -> bool:
    return hasattr(torch, "npu") and torch.npu.is_available()


def _detect_platform() -> tuple[str, str]:
    """Return a key of `results.PLATFORMS`, and the device's name."""
    if _has_npu():
        name = torch.npu.get_device_name(0)
        if target.is_emulated():
            return "emulator", f"{name} (emulated)"
        return ("standin", f"{name} (stand-in)") if is_standin() else ("ascend", name)
    if torch.cuda.is_available():
        return "cuda", torch.cuda.get_device_name()
    raise NpuInductorError(
        "no npu or GPU is available; set TORCH_NPU_EMULATE=1 to count calls and bytes on the emulator, "
        "or pass --simulate to estimate times"
    )


def _select_simulated_chip() -> str:
    """Return the name of the real or emulated npu, or the default chip. Raise if the simulator does not model it."""
    name = torch.npu.get_device_name(0) if _has_npu() else DEFAULT_CHIP
    check_chip(name)
    return name


def _parse_contestants(text: str, platform: str) -> list[str]:
    requested = text.split(",")
    for name in requested:
        if name not in CONTESTANTS:
            raise InvalidSetting("contestant", name, CONTESTANTS)
    if platform == "simulator" and "peer" in requested and _has_npu() and target.has_vendor_runtime():
        return [name for name in ("peer", "ours") if name in requested]
    return ["ours"] if platform in ("emulator", "simulator") else [name for name in CONTESTANTS if name in requested]


def main(args: argparse.Namespace) -> int:
    """Return 1 if this backend raised an error or computed a wrong value. A peer's failures are only listed."""
    suite = {"names": args.names, "draw": args.draw, "file": args.file and os.path.abspath(args.file)}
    try:
        workloads = suites.load_workloads(**suite)
        if args.list:
            print("\n".join(f"{workload.family:10} {workload.name}" for workload in workloads))
            return 0
        simulated_chip = _select_simulated_chip() if args.simulate else None
        platform, device = ("simulator", f"{simulated_chip} (simulated)") if args.simulate else _detect_platform()
        contestants = _parse_contestants(args.contestants, platform)
        for directory in filter(None, (args.out, args.cache)):
            directory.mkdir(parents=True, exist_ok=True)
    except (NpuInductorError, OSError) as error:
        args.fail(str(error))

    if platform == "ascend":
        try:
            simulated_chip = _select_simulated_chip()
        except SimulationError as error:
            print(f"Note: {error}")

    machine = {"device": device, "torch": f"torch {torch.__version__}", "host": f"{os.cpu_count()} host cores"}
    results = Results(platform, machine, shlex.join(sys.argv[1:]), contestants)
    name_width = max(len("workload"), *(len(workload.name) for workload in workloads))
    print(results.format_header(name_width), flush=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary_cache:
        cache = (args.cache or Path(temporary_cache)).absolute()
        settings = Settings(
            platform, suite, contestants, args.backend, cache, args.timeout, args.jobs, args.planned, simulated_chip
        )
        for workload, metrics in Runner(settings).run(workloads):
            results.rows.append(Row(workload.name, workload.family, workload.flops, metrics))
            results.write_json(args.out / "bench.json")
            with tqdm.external_write_mode():
                print(results.format_row(results.rows[-1], name_width), flush=True)
    print(f"\n{results.format_footer()}".rstrip(), flush=True)
    results.write_plot(args.out / "bench.png")
    print(f"Wrote {args.out / 'bench.json'} and {args.out / 'bench.png'}")
    return int(results.ours_failed)
