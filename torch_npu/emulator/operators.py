"""Eager operators: each runs its CPU kernel on host aliases of the device's tensors."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch._ops import OpOverload

from . import memory
from .memory import CPU, CPU_KEYS, to_device, to_host
from .state import emulator, skip_dynamo

aten = torch.ops.aten
generators = [torch.Generator() for _ in memory.DEVICES]
_fallback_library = torch.library.Library("_", "IMPL")
_aten_library = torch.library.Library("aten", "IMPL")

_ACCEPTS_CPU_TENSORS = {"aten::index", "aten::index_put_", "aten::_index_put_impl_", "aten::_ctc_loss"}
_ALLOCATIONS = {"aten::empty", "aten::empty_strided"}
_METADATA_ONLY = (
    aten.as_strided.default,
    aten.view.default,
    aten._reshape_alias.default,
    aten.unfold.default,
    aten.view_as_real.default,
    aten.view_as_complex.default,
    aten.is_set_to.default,
)


@dataclass(frozen=True)
class _OperatorTraits:
    is_random: bool
    is_mutating: bool
    allocates: bool
    computes: bool
    takes_cpu_tensors: bool
    tensor_indices: tuple[int, ...]


@functools.cache
def _get_traits(op: OpOverload) -> _OperatorTraits:
    schema = op._schema
    return _OperatorTraits(
        is_random=torch.Tag.nondeterministic_seeded in op.tags,
        is_mutating=schema.is_mutable,
        allocates=schema.name in _ALLOCATIONS,
        computes=schema.name not in (*_ALLOCATIONS, "aten::resize_") and not op.is_view,
        takes_cpu_tensors=schema.name in _ACCEPTS_CPU_TENSORS,
        tensor_indices=tuple(
            index
            for index, argument in enumerate(schema.arguments)
            if isinstance(argument.type, torch.TensorType) and not argument.kwarg_only
        ),
    )


class _HostCall:
    """Moves one call's arguments to the host, and its results back."""

    def __init__(self, op: OpOverload) -> None:
        self.op = op
        self.index: int | None = None
        self.aliases: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def _create_mismatch_error(self, other: object) -> RuntimeError:
        expected_device = "npu" if self.index is None else f"npu:{self.index}"
        return RuntimeError(
            f"Expected all tensors to be on the same device, but {self.op} got {expected_device} and {other}"
        )

    def to_host(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            device = value.device
            if device.type != "npu":
                if value.dim() and not _get_traits(self.op).takes_cpu_tensors:
                    raise self._create_mismatch_error(device)
                return value
            if self.index not in (None, device.index):
                raise self._create_mismatch_error(device)
            self.index = device.index
            alias = to_host(value)
            self.aliases[id(alias)] = (value, alias)
            return alias
        if isinstance(value, (list, tuple)):
            return [self.to_host(item) for item in value]
        if isinstance(value, torch.device) and value.type == "npu":
            self.index = memory.get_device_index(value)
            return CPU
        return value

    def to_device(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if value.layout != torch.strided:
                raise NotImplementedError(
                    f"{self.op} returns a {value.layout} tensor; the emulator supports only strided tensors"
                )
            pair = self.aliases.get(id(value))
            return pair[0] if pair else to_device(value, self.index or 0)
        if isinstance(value, (list, tuple)):
            return type(value)(self.to_device(item) for item in value)
        return value

    def propagate_resizes(self) -> None:
        for tensor, alias in self.aliases.values():
            if (
                alias.data_ptr() != tensor.data_ptr()
                or alias.shape != tensor.shape
                or alias.stride() != tensor.stride()
            ):
                memory.set_storage_and_layout(
                    tensor, memory.update_storage(tensor.untyped_storage(), alias.untyped_storage()), alias
                )


def _record_library_call(op: OpOverload) -> None:
    for record in emulator.records:
        record.library_calls.append(str(op))


def _call_with_generator(generator: torch.Generator, kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `kernel` with the state of `generator` as the default state, so it needs no `generator` argument."""
    cpu_state = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        return kernel(*args, **kwargs)
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(cpu_state)


def _fill_with_poison(tensor: torch.Tensor) -> None:
    is_inexact = tensor.is_floating_point() or tensor.is_complex()
    # 0xff... is NaN in every float format, and 0x7f... is out of bounds as an index.
    tensor.untyped_storage().fill_(0xFF if is_inexact else 1 if tensor.dtype == torch.bool else 0x7F)


@skip_dynamo
def run_on_host(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    # The 2 of `x % 2` arrives as a Python number, so the overload must be selected again.
    has_number = any(isinstance(args[index], (int, float, complex)) for index in _get_traits(op).tensor_indices)
    return run_kernel_on_host(op, op.overloadpacket if has_number else op, *args, **kwargs)


@skip_dynamo
def run_kernel_on_host(op: OpOverload, kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `kernel`, which implements `op` for CPU tensors."""
    traits, call = _get_traits(op), _HostCall(op)
    if traits.computes:
        _record_library_call(op)
    with torch._C._DisableAutocast(), torch._C.DisableTorchFunction():
        host_args = call.to_host(args)
        host_kwargs = {name: call.to_host(value) for name, value in kwargs.items()}
        if emulator.estimates is not None and traits.computes:
            from .simulation import estimate_operator

            result = estimate_operator(op, kernel, host_args, host_kwargs, emulator.chip_name, emulator.estimates)
        elif traits.is_random:
            result = _call_with_generator(generators[call.index or 0], kernel, *host_args, **host_kwargs)
        else:
            result = kernel(*host_args, **host_kwargs)
        if traits.allocates and emulator.estimates is not None and not result.is_floating_point():
            result.untyped_storage().fill_(0)  # a valid index, in place of the result of a kernel that does not run
        elif traits.allocates and emulator.poison:
            _fill_with_poison(result)
        if traits.is_mutating:
            call.propagate_resizes()
        return call.to_device(result)


@skip_dynamo
def _copy_from(source: torch.Tensor, target: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    _record_library_call(aten.copy_.default)
    with torch._C.DisableTorchFunction():
        host_source, host_target = (to_host(t) if t.device.type == "npu" else t for t in (source, target))
        if emulator.estimates is not None and source.device.type == target.device.type:
            from .simulation import estimate_operator

            op = aten.copy_.default
            estimate_operator(op, op, (host_target, host_source), {}, emulator.chip_name, emulator.estimates)
        else:
            host_target.copy_(host_source)
    return target


@skip_dynamo
def _to_copy(tensor: torch.Tensor, **options: Any) -> torch.Tensor:
    # A non-blocking copy would require a pinned-memory allocator.
    return aten._to_copy.default.redispatch(CPU_KEYS, tensor, **{**options, "non_blocking": False})


@skip_dynamo
def _set_storage(tensor: torch.Tensor, storage: torch.UntypedStorage, *layout: Any) -> torch.Tensor:
    alias = torch.empty(0, dtype=tensor.dtype, device=CPU).set_(memory.get_host_storage(storage), *layout)
    return memory.set_storage_and_layout(tensor, memory.update_storage(storage, alias.untyped_storage()), alias)


@skip_dynamo
def _set_tensor(tensor: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    return memory.set_storage_and_layout(tensor, source.untyped_storage(), source)


@skip_dynamo
def _set_empty(tensor: torch.Tensor) -> torch.Tensor:
    return _set_tensor(tensor, tensor.new_empty(0))


@skip_dynamo
def _convolution_backward(grad: torch.Tensor, input: torch.Tensor, weight: torch.Tensor, *options: Any) -> Any:
    return run_on_host(aten.convolution_backward.default, grad, input, weight, [grad.shape[1]], *options)


@skip_dynamo
def _histc(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Support integer inputs, as accelerators do. Mixture-of-experts models depend on that."""
    float_tensor = tensor if tensor.is_floating_point() else tensor.double()
    return run_on_host(aten.histc.default, float_tensor, *args, **kwargs).to(tensor.dtype)


@skip_dynamo
def _run_metadata_operator(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    return op.redispatch(CPU_KEYS, *args, **kwargs)


def _can_swap_data(tensor: torch.Tensor, source: torch.Tensor) -> bool:
    """Return whether `Module.to("npu")` may move a parameter in place, which keeps tied weights tied."""
    return all(
        t.device.type in ("cpu", "npu") and t.layout == torch.strided and not t.is_nested for t in (tensor, source)
    )


def _pin_memory(tensor: torch.Tensor, device: torch.device | None = None) -> torch.Tensor:
    pinned = tensor.clone()
    pinned.untyped_storage()._is_pinned = True
    return pinned


def _is_pinned(tensor: torch.Tensor, device: torch.device | None = None) -> bool:
    return "_is_pinned" in tensor.untyped_storage().__dict__


def _lstm_cell(
    input_gates: torch.Tensor, hidden_gates: torch.Tensor, cell: torch.Tensor, *biases: torch.Tensor | None
) -> tuple[torch.Tensor, ...]:
    gates = sum((bias for bias in biases if bias is not None), input_gates + hidden_gates)
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4, dim=1)
    cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(
    input_gates: torch.Tensor,
    hidden_gates: torch.Tensor,
    hidden: torch.Tensor,
    input_bias: torch.Tensor | None = None,
    hidden_bias: torch.Tensor | None = None,
) -> tuple[torch.Tensor, ...]:
    x_reset, x_update, x_new = (input_gates if input_bias is None else input_gates + input_bias).chunk(3, dim=1)
    h_reset, h_update, h_new = (hidden_gates if hidden_bias is None else hidden_gates + hidden_bias).chunk(3, dim=1)
    candidate = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return candidate + (x_update + h_update).sigmoid() * (hidden - candidate), candidate


def get_aten_operator(qualified_name: str) -> OpOverload:
    name, _, overload = qualified_name.removeprefix("aten::").partition(".")
    return getattr(getattr(aten, name), overload or "default")


def register_kernels() -> None:
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    # Composite kernels take precedence over the fallback, so register every operator that has its own CPU kernel.
    with_cpu_kernel = [
        get_aten_operator(name)
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("aten::") and has_kernel(name, "CPU") and not has_kernel(name, "CompositeImplicitAutograd")
    ]
    kernels: dict[OpOverload, Callable[..., Any]] = {op: functools.partial(run_on_host, op) for op in with_cpu_kernel}
    kernels |= {op: functools.partial(_run_metadata_operator, op) for op in _METADATA_ONLY}
    kernels |= {
        aten._copy_from.default: _copy_from,
        aten._to_copy.default: _to_copy,
        aten.set_.source_Storage_storage_offset: _set_storage,
        aten.set_.source_Storage: _set_storage,
        aten.set_.source_Tensor: _set_tensor,
        aten.set_.default: _set_empty,
        aten.histc.default: _histc,
        aten.record_stream.default: lambda tensor, stream: None,
        aten._efficientzerotensor.default: functools.partial(run_on_host, aten.zeros.default),
        aten.convolution_overrideable.default: functools.partial(run_on_host, aten.convolution.default),
        aten.convolution_backward_overrideable.default: _convolution_backward,
    }
    for op, kernel in kernels.items():
        _aten_library.impl(op, kernel, "PrivateUse1")
    _fallback_library.fallback(run_on_host, "PrivateUse1")
    # These decompose into operators that autograd differentiates. The CPU has no fused RNN cells.
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        _aten_library.impl("_has_compatible_shallow_copy_type", skip_dynamo(_can_swap_data), key)
        _aten_library.impl("_thnn_fused_lstm_cell", skip_dynamo(_lstm_cell), key)
        _aten_library.impl("_thnn_fused_gru_cell", skip_dynamo(_gru_cell), key)
    _aten_library.impl("_pin_memory", skip_dynamo(_pin_memory), "CPU")
    _aten_library.impl("is_pinned", skip_dynamo(_is_pinned), "CPU")
    for key in ("Conjugate", "Negative"):  # resolving the flag calls `_copy_from`, which would recurse
        _aten_library.impl("_copy_from", torch.library.fallthrough_kernel, key)
