"""Compiles a function as `torch.compile` would, on fake tensors, and again on real ones for a simulation."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch._functorch import config as autograd_config
from torch._subclasses import fake_tensor

from .. import config, target
from ..errors import NpuInductorError
from ..target import chips
from . import serialization
from .estimate_recorder import get_unavailable_reason, record_simulation
from .estimates import Simulation
from .explanation import Explanation
from .recorder import has_ascend_compiler, record_explanation

_DATA_DEPENDENT_ERRORS = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)
# The same operations raise these messages on a tensor subclass, before they reach the dispatcher.
_DATA_DEPENDENT_MESSAGES = ("is not supported for tensor subclasses", "Cannot access data pointer")


class TensorValuesRequired(NpuInductorError):
    def __init__(self, subject: str) -> None:
        super().__init__(
            f"{subject} reads a tensor's values between its graphs, and a tensor on the meta device has none. "
            "Pass tensors with values, on any device."
        )


@dataclass(frozen=True)
class CompileRequest:
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    chip: chips.Chip
    backward: bool
    dynamic: bool
    options: dict[str, Any]
    simulate: bool
    grad_enabled: bool = field(default_factory=torch.is_grad_enabled)

    @property
    def subject(self) -> str:
        return getattr(self.fn, "__name__", type(self.fn).__name__)


def find_cpu_tensors(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Return the tensors that stay on the CPU. If any tensor is on the npu, CPU tensors are intentional."""
    return [tensor for tensor in tensors if tensor.is_cpu] if any(x.device.type == "npu" for x in tensors) else []


def compile_in_process(request: CompileRequest, cpu_tensors: list[torch.Tensor] | None = None) -> Explanation:
    """Compile in this process, which must have an npu device. `cpu_tensors` are not moved to that device."""
    pickled, shared = serialization.serialize(request, serialization.is_shareable)
    tensors = [item for item in shared if torch.is_tensor(item)]
    cpu_ids = set(map(id, find_cpu_tensors(tensors) if cpu_tensors is None else cpu_tensors))

    def get_device(tensor: torch.Tensor) -> torch.device | str:
        return tensor.device if tensor.device.type == "npu" or id(tensor) in cpu_ids else "npu"

    def copy_request(keeps_values: Callable[[torch.Tensor], bool]) -> CompileRequest:
        return serialization.deserialize(pickled, serialization.replace_tensors(shared, get_device, keeps_values))

    try:
        with fake_tensor.FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False) as mode:
            tensor_copies = serialization.replace_tensors(shared, get_device, lambda _: False)
        with _skip_user_kernels():
            explanation = _compile_and_record(serialization.deserialize(pickled, tensor_copies), mode)
        needs_values = False
    except RuntimeError as error:
        has_known_message = any(message in str(error) for message in _DATA_DEPENDENT_MESSAGES)
        if not isinstance(error, _DATA_DEPENDENT_ERRORS) and not has_known_message:
            raise
        if any(tensor.is_meta for tensor in tensors):
            raise TensorValuesRequired(request.subject) from error
        needs_values = True
    if needs_values:
        with _fork_rng():
            explanation = _compile_and_record(copy_request(lambda _: True), contextlib.nullcontext())
    if request.simulate and (reason := get_unavailable_reason(request.chip)):
        explanation.simulation = Simulation(unavailable_reason=reason)
    elif request.simulate:
        request = copy_request(lambda x: needs_values or serialization.is_integer(x) or id(x) in cpu_ids)
        explanation.simulation = _simulate_request(request, explanation, needs_values)
    return explanation


def _skip_user_kernels() -> contextlib.AbstractContextManager[Any]:
    """Skip the emulator's launches: a user's Triton kernel outside a graph cannot run on fake tensors."""
    return mock.patch.object(torch.npu.emulator, "launch") if target.is_emulated() else contextlib.nullcontext()


def _fork_rng() -> contextlib.AbstractContextManager[None]:
    return torch.random.fork_rng(devices=[torch.npu.current_device()], device_type="npu")


def _compile_and_record(
    request: CompileRequest, mode: contextlib.AbstractContextManager[Any], launch: bool = False
) -> Explanation:
    """If `launch` is true, the kernels run, including those of a requested backward pass."""
    torch._dynamo.reset()
    try:
        with (
            target.override_target_chip(request.chip),
            config.patch(emulator_compiles=has_ascend_compiler(), check_accuracy=False),
            autograd_config.patch(force_non_lazy_backward_lowering=request.backward),
            torch.set_grad_enabled(request.grad_enabled or request.backward),
            record_explanation(request.subject, request.chip, launch) as explanation,
            mode,
        ):
            options = {**request.options, "triton.cudagraphs": False}
            compiled = torch.compile(request.fn, dynamic=request.dynamic, options=options)
            result = compiled(*request.args, **request.kwargs)
            if launch and request.backward:
                _run_backward(result)
    finally:
        torch._dynamo.reset()
    forward_graphs = [graph for graph in explanation.graphs if not graph.is_backward]
    backward_graphs = [graph for graph in explanation.graphs if graph.is_backward]
    if request.backward and forward_graphs and not backward_graphs:
        raise NpuInductorError(f"{request.subject} has no backward pass: none of its results requires a gradient")
    explanation.graphs = forward_graphs + (backward_graphs[::-1] if request.backward else [])
    return explanation


def _run_backward(result: Any) -> None:
    """Compute the gradient of every leaf of `result`, from uninitialized gradients. No `grad` attribute is written."""
    _, items = serialization.serialize(result, serialization.is_shareable)
    roots = [item for item in items if torch.is_tensor(item) and item.grad_fn]
    leaves, pending, visited = [], [root.grad_fn for root in roots], set()
    while pending:
        if (node := pending.pop()) is not None and node not in visited:
            visited.add(node)
            pending += (child for child, _ in node.next_functions)
            leaves += [node.variable] if hasattr(node, "variable") else []
    if leaves:
        torch.autograd.grad(roots, leaves, [torch.empty_like(root) for root in roots], allow_unused=True)


def _simulate_request(request: CompileRequest, expected: Explanation, needs_values: bool) -> Simulation:
    """Run `request`, whose tensors are on the emulated device, and estimate the calls that `expected` describes."""
    with _fork_rng(), record_simulation(request.chip, executes_kernels=needs_values) as simulation:
        actual = _compile_and_record(request, contextlib.nullcontext(), launch=True)
    if needs_values and [call.name for call in actual.calls] != [call.name for call in expected.calls]:
        return Simulation(
            unavailable_reason=f"there is no estimate: {request.subject} branches on a value that is not computed "
            "during a simulation, such as the result of a library matmul"
        )
    return simulation
