"""Show the kernels that a script, a function or a reference workload compiles to, and why."""

import argparse
import contextlib
import inspect
import os
import re
import runpy
import sys
from pathlib import Path
from typing import Any

from . import _device

_EXAMPLES = """\
examples:
  npu-inductor explain rotary                                         a reference workload
  npu-inductor explain rotary --simulate --trace rotary.json          with estimated times, and a trace
  npu-inductor explain layers.py:norm -i 8x2048x4096:bf16 -i 4096     a function or module, which is not run
  npu-inductor explain train.py -- --steps 1                          a script, which is run
"""
_DTYPE_ABBREVIATIONS = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}


def _parse_tensor_spec(text: str) -> tuple[list[int], str]:
    if not (match := re.fullmatch(r"(\d+(?:x\d+)*)?(?::(\w+))?", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not SHAPE[:TYPE], such as 8x128:bf16")
    shape, dtype = match[1], match[2] or "float32"
    return [int(size) for size in shape.split("x")] if shape else [], _DTYPE_ABBREVIATIONS.get(dtype, dtype)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog, parser.formatter_class = _EXAMPLES, argparse.RawDescriptionHelpFormatter
    add = parser.add_argument
    add("subject", help="WORKLOAD, FILE.py:NAME or SCRIPT.py")
    add("arguments", nargs="*", help="after --, passed on to the script")
    add(
        "-i",
        "--input",
        type=_parse_tensor_spec,
        action="append",
        default=[],
        metavar="SHAPE[:TYPE]",
        help="an argument",
    )
    add("--draw", type=int, metavar="N", help="the workload is in this draw of the untuned set")
    add("--chip", help="default: the device's chip, or Ascend910B3")
    add("--backend", choices=("default", "dvm"), help="default: $TORCHINDUCTOR_NPU_BACKEND")
    add("--backward", action="store_true", help="include a function's backward pass")
    add("--dynamic", action="store_true", help="compile a function for any size")
    add("--no-source", action="store_true", help="omit the kernels' source")
    add("--json", action="store_true", help="print JSON instead of text")
    add("--html", type=Path, metavar="FILE", help="write a self-contained page instead of text")
    add("--simulate", action="store_true", help="estimate each call's time on a 910B or an A3, with a simulator")
    add("--trace", type=Path, metavar="FILE", help="write the estimates as a trace for Perfetto; implies --simulate")
    add("--strict", action="store_true", help="exit with status 1 on a fallback, a scalar loop or a slow pattern")
    parser.set_defaults(fail=parser.error)


def main(args: argparse.Namespace) -> int:
    is_script = args.subject.endswith(".py")
    if is_script and (args.input or args.backward or args.dynamic):
        args.fail("--input, --backward and --dynamic require a function, given as FILE.py:NAME")
    if args.arguments and not is_script:
        args.fail("only a script takes arguments; pass a function's arguments with --input")
    for path in (args.html, args.trace):
        if path and not path.parent.is_dir():
            args.fail(f"directory {path.parent} does not exist")
    args.simulate |= bool(args.trace)
    if args.backend:
        os.environ["TORCHINDUCTOR_NPU_BACKEND"] = args.backend
    if not _device.has_npu():
        _device.enable_emulator()

    import torch  # noqa: F401  (registers the npu device)

    from torch_npu._inductor.errors import NpuInductorError

    try:
        with contextlib.redirect_stdout(sys.stderr):  # the user's prints would break the JSON
            explanation = _explain_script(args) if is_script else _explain_function(args)
    except NpuInductorError as error:
        args.fail(str(error))
    if args.html:
        args.html.write_text(explanation.html(), encoding="utf-8")
        print(f"{explanation.summary} Wrote {args.html}", file=sys.stderr)
    if args.trace:
        try:
            args.trace.write_text(explanation.trace(), encoding="utf-8")
            print(f"Wrote {args.trace}", file=sys.stderr)
        except NpuInductorError as error:
            print(f"Did not write {args.trace}: {error}", file=sys.stderr)
    if args.json or not args.html:
        try:
            print(explanation.json() if args.json else explanation.text(source=not args.no_source), flush=True)
        except BrokenPipeError:  # the reader, such as a pager, closed the pipe
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    problems = explanation.problems() if args.strict else []
    for problem in problems:
        print(f"strict: {problem}", file=sys.stderr)
    return int(bool(problems))


def _run_file(args: argparse.Namespace, file: str, name: str) -> dict[str, Any]:
    if not os.path.isfile(file):
        args.fail(f"file {file} does not exist")
    sys.argv = [file, *args.arguments]
    sys.path.insert(0, os.path.dirname(os.path.abspath(file)))
    return runpy.run_path(os.path.abspath(file), run_name=name)


def _explain_script(args: argparse.Namespace) -> Any:
    from torch_npu._inductor import explainer, target
    from torch_npu._inductor.explainer.estimate_recorder import record_simulation
    from torch_npu._inductor.explainer.recorder import record_explanation

    chip = explainer.get_chip_by_name(args.chip) if args.chip else target.get_chip("npu")
    if (args.chip or args.simulate) and not target.is_emulated():
        args.fail("a script runs on the device, so --chip and --simulate need the emulator: set TORCH_NPU_EMULATE=1")
    with (
        target.override_target_chip(chip) if args.chip else contextlib.nullcontext(),
        record_explanation(args.subject, chip) as result,
        record_simulation(chip) if args.simulate else contextlib.nullcontext() as simulation,
    ):
        try:
            _run_file(args, args.subject, "__main__")
        except SystemExit as system_exit:
            if system_exit.code:
                raise
    result.simulation = simulation
    if not result.calls and not (
        simulation and (simulation.calls or simulation.errors or simulation.unavailable_reason)
    ):
        args.fail(
            f"{args.subject} compiled nothing for the npu: it must call a torch.compile'd function on npu tensors"
        )
    return result


def _create_simulation_inputs(workload: Any) -> tuple[Any, ...]:
    """Return inputs whose indices and masks have values. The large random tensors are on the meta device."""
    import torch

    from torch_npu._inductor.bench.values import create_inputs

    class RandnOnMeta(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return func(*args, **{**(kwargs or {}), **({"device": "meta"} if func is torch.randn else {})})

    with RandnOnMeta():
        return create_inputs(workload, "cpu")


def _explain_function(args: argparse.Namespace) -> Any:
    import torch

    from torch_npu._inductor import explain
    from torch_npu._inductor.bench import suites

    file, _, name = args.subject.rpartition(":")
    backward, dynamic = args.backward, args.dynamic
    if file:
        fn: Any = _run_file(args, file, Path(file).stem).get(name)
        if not callable(fn):
            args.fail(f"{file} has no function or module named {name!r}")
        inputs = []
        for shape, dtype_name in args.input:
            dtype: Any = getattr(torch, dtype_name, None)
            if not isinstance(dtype, torch.dtype):
                args.fail(
                    f"unknown dtype {dtype_name!r}; expected a torch dtype or one of {', '.join(_DTYPE_ABBREVIATIONS)}"
                )
            requires_grad = backward and dtype.is_floating_point
            inputs.append(torch.empty(shape, dtype=dtype, device="meta", requires_grad=requires_grad))
        try:
            inspect.signature(getattr(fn, "forward", fn)).bind(*inputs)
        except TypeError as error:
            args.fail(f"{name}: {error}; give one --input for each argument")
    else:
        workload, *other_matches = suites.load_workloads([name], args.draw)
        if other_matches:
            args.fail(
                f"{name} matches several workloads: {', '.join(match.name for match in (workload, *other_matches))}"
            )
        fn, backward = workload.fn, backward or workload.backward
        inputs = list(_create_simulation_inputs(workload) if args.simulate else workload.inputs("meta"))
    explanation = explain(fn, *inputs, chip=args.chip, backward=backward, dynamic=dynamic, simulate=args.simulate)
    explanation.subject = args.subject
    return explanation
