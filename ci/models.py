"""Checks every model of test/integration/test_models.py against the CPU, and prints its device calls.

It runs on the emulator unless there is an NPU. A case that has passed is not run again: delete the results file to
rerun it.
"""

import argparse
import json
import sys
import traceback
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT / directory) for directory in ("test", "test/support", "test/integration")]

import conftest  # noqa: E402, F401  (chooses the device, so it comes before torch)
import torch  # noqa: E402
from test_models import CHANGING_LENGTHS, MODELS, check_generation, check_model  # noqa: E402
from tqdm import tqdm  # noqa: E402

MODES = {
    "inference": check_model,
    "training": partial(check_model, training=True),
    "training, bf16 autocast, 3 lengths": partial(
        check_model, training=True, autocast=torch.bfloat16, lengths=CHANGING_LENGTHS
    ),
}
GENERATION = {f"generate, {cache} cache": partial(check_generation, cache=cache) for cache in ("dynamic", "static")}


def generate_cases(names):
    for name in names:
        modes = MODES | (GENERATION if name in ("gpt2", "llama") else {})
        yield from ((f"{name} | {mode}", partial(check, name)) for mode, check in modes.items())


def summarize_run(run):
    kernels = {call.name: call.kernel for call in run.get_calls("triton")}
    scalar_kernels = [
        kernel for kernel in kernels.values() if kernel.compile_result and kernel.compile_result.scalar_loops
    ]
    return {
        "Launches": len(run.get_calls("triton", "dvm")),
        "Kernels": len({call.name for call in run.get_calls("triton", "dvm")}),
        "With a scalar loop": len(scalar_kernels),
        "Library matmuls": len(run.get_calls("library")),
        "Eager calls": len(run.get_calls("eager")),
        "Eager operators": ", ".join(sorted({call.name.split(".")[1] for call in run.get_calls("eager")})),
    }


def print_table(rows):
    columns = ["Model", "Case", *next(iter(rows.values()))]
    print("|", " | ".join(columns), "|")
    print("|" + "---|" * len(columns))
    for case, row in rows.items():
        print("|", " | ".join([case, *map(str, row.values())]), "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--results", type=Path, default=ROOT / "build" / "models.json")
    arguments = parser.parse_args()
    arguments.results.parent.mkdir(parents=True, exist_ok=True)
    passed = json.loads(arguments.results.read_text()) if arguments.results.exists() else {}
    checks = dict(generate_cases(arguments.models))

    remaining = [case for case in checks if case not in passed]
    for case in tqdm(sorted(remaining, key=lambda case: "autocast" in case), disable=None):  # the slow ones last
        try:
            passed[case] = summarize_run(checks[case]())
        except (AssertionError, RuntimeError):  # a mismatch, or a failed compilation: continue with the other cases
            tqdm.write(f"FAILED: {case}\n{traceback.format_exc()}", file=sys.stderr)
            continue
        temporary_path = arguments.results.with_suffix(".tmp")
        temporary_path.write_text(json.dumps(passed, indent=1))
        temporary_path.replace(arguments.results)

    if rows := {case: passed[case] for case in checks if case in passed}:
        print_table(rows)
    if failed := [case for case in checks if case not in passed]:
        sys.exit(f"Failed: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
