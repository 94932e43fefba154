"""PyTorch's OpInfo database. CI runs a sample that OPERATOR_SEED selects; ci/sweep.sh runs all cases."""

import os
import random
import warnings

import pytest
import torch
from harness import DEVICE, fresh_compile, run_step
from operator_exceptions import (
    ABSOLUTE_TOLERANCE,
    NONDETERMINISTIC,
    NOT_COMPILED,
    UNSPECIFIED_TIE_ORDER,
    WITH_SAVED_STATISTICS,
)
from operator_fallbacks import CHIP_NAME, read_allowed_fallbacks
from torch.testing._internal import common_methods_invocations
from torch.utils import _pytree as pytree

from torch_npu._inductor import target
from torch_npu._inductor.accuracy import find_mismatch
from torch_npu._inductor.bench.values import FloatDtypeOverride

SAMPLE_COUNT = 3
TOLERANCE_FACTOR = 8  # PyTorch's decompositions round at other points than its kernels
DTYPES = (torch.float32, torch.bfloat16, torch.int64, torch.bool)
CASES = [
    (op, dtype) for op in common_methods_invocations.op_db for dtype in DTYPES if dtype in op.supported_dtypes("cpu")
]
SIMULATED_OPERATORS = (
    "amin",
    "argmax",
    "cummax",
    "erf",
    "flip",
    "floor_divide",
    "index_select",
    "nn.functional.pad.constant",
    "tril",
    "var",
)
SIMULATED_CASES = [
    (op, dtype) for op, dtype in CASES if op.full_name in SIMULATED_OPERATORS and dtype == torch.bfloat16
]
if os.environ.get("OPERATOR_CASES") != "all":
    # The backward kernel of this case is rejected if the Ascend compiler's graph optimizer is enabled.
    _pooling = next(case for case in CASES if case[0].full_name.endswith(".max_pool2d") and case[1] == torch.float32)
    CASES = [_pooling, *random.Random(os.environ["OPERATOR_SEED"]).sample([x for x in CASES if x is not _pooling], 15)]
ALLOWED_FALLBACKS = read_allowed_fallbacks()


def replace_device_arguments(samples, device):
    def replace(leaf):
        return device if isinstance(leaf, str | torch.device) and str(leaf) == "cpu" else leaf

    return pytree.tree_map(replace, samples)


def run_samples(fn, samples, device, dtype=None):
    outputs, arguments = run_step(fn, replace_device_arguments(samples, device), device, dtype)
    return [tensor.contiguous() for tensor in outputs + arguments]


def create_distinct_like(tensor):
    assert tensor.numel() <= 512, "bf16 represents only the integers in [-256, 256] exactly"
    integers = torch.randperm(tensor.numel()) - tensor.numel() // 2
    return integers.view(tensor.shape).to(tensor.dtype).requires_grad_(tensor.requires_grad)


def select_runnable_samples(op, dtype, fn):
    requires_grad = dtype.is_floating_point and op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    samples = list(op.sample_inputs("cpu", dtype, requires_grad=requires_grad))
    random.Random(op.name).shuffle(samples)
    selected = []
    for sample in samples[: 4 * SAMPLE_COUNT]:
        if sample.kwargs.get("dropout_p"):
            continue
        if op.name in UNSPECIFIED_TIE_ORDER:
            sample.input = create_distinct_like(sample.input)
        candidate = ([sample.input, *sample.args], sample.kwargs)
        try:
            run_samples(fn, [candidate], DEVICE)
        except (RuntimeError, NotImplementedError, TypeError, ValueError, AssertionError):
            continue  # eager rejects it too
        selected.append(candidate)
        if len(selected) == SAMPLE_COUNT:
            break
    return selected


def format_dtype(dtype):
    return str(dtype).removeprefix("torch.")


def assert_no_new_fallbacks(case, fallbacks):
    """`case` is unchecked if it is not in the list, or if the device is not the one that the list describes."""
    if (
        case in ALLOWED_FALLBACKS
        and DEVICE == "npu"
        and target.is_emulated()
        and target.get_chip(DEVICE).name == CHIP_NAME
    ):
        unexpected = sorted(fallbacks - ALLOWED_FALLBACKS[case])
        assert not unexpected, f"new fallbacks: {unexpected}; if they are intended, run with --update-fallbacks"


@pytest.mark.parametrize("op, dtype", CASES, ids=[f"{op.full_name}-{format_dtype(dtype)}" for op, dtype in CASES])
def test_operator(each_emitter, op, dtype, record_property, monkeypatch, pytestconfig):
    print(f"OPERATOR_SEED={os.environ['OPERATOR_SEED']}")  # pytest shows it on failure
    # The random operators are wrapped in a function that seeds them, which Dynamo cannot trace.
    monkeypatch.setattr(common_methods_invocations, "wrapper_set_seed", lambda op, *args, **kwargs: op(*args, **kwargs))
    operator = op.get_op()

    def fn(*samples):
        results = [operator(*args, **kwargs) for args, kwargs in samples]
        return [result[0] for result in results] if op.name in WITH_SAVED_STATISTICS else results

    warnings.simplefilter("ignore")
    if not (samples := select_runnable_samples(op, dtype, fn)):
        pytest.skip("it does not run eagerly on this device")
    if op.full_name in NOT_COMPILED:
        pytest.xfail(NOT_COMPILED[op.full_name])
    with fresh_compile() as calls:
        actual = run_samples(torch.compile(fn, dynamic=False), samples, DEVICE)
    fallbacks = {call.name for call in calls if call.kind == "eager"}
    compile_results = [call.kernel.compile_result for call in calls if call.kind == "triton"]
    record_property("calls", sorted({call.kind for call in calls}))
    record_property("fallbacks", sorted(fallbacks))
    record_property("scalar_loops", any(result.scalar_loops for result in compile_results if result))
    if not pytestconfig.getoption("--update-fallbacks"):
        assert_no_new_fallbacks((op.full_name, each_emitter, format_dtype(dtype)), fallbacks)
    eager = run_samples(fn, samples, DEVICE)
    assert [(x.shape, x.dtype) for x in actual] == [(x.shape, x.dtype) for x in eager]
    if op.name in NONDETERMINISTIC:
        return
    if op.name in ABSOLUTE_TOLERANCE and dtype == torch.float32:
        torch.testing.assert_close(actual, eager, equal_nan=True)
        return
    with FloatDtypeOverride(torch.float64):
        exact = run_samples(fn, samples, "cpu", torch.float64) if torch.float64 in op.supported_dtypes("cpu") else eager
    if [x.shape for x in exact] != [x.shape for x in eager]:
        exact = eager
    for index, results in enumerate(zip(actual, eager, exact)):
        message = find_mismatch(*results[:2], results[2].cpu(), tolerance_factor=TOLERANCE_FACTOR)
        assert message is None, f"result {index}: {message}"


@pytest.mark.parametrize("op, dtype", SIMULATED_CASES, ids=[op.full_name for op, _ in SIMULATED_CASES])
def test_operator_on_the_simulator(op, dtype, simulator, monkeypatch, pytestconfig):
    test_operator("default", op, dtype, lambda name, value: None, monkeypatch, pytestconfig)
    assert simulator.called
