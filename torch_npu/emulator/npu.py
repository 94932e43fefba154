"""`torch.npu`. Every call is synchronous, so streams and events never wait."""

import contextlib
import functools
import itertools
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch

from . import memory
from .memory import Device, get_device_index
from .operators import generators
from .state import emulator

default_generators = tuple(generators)


def __getattr__(name: str) -> Any:
    raise AttributeError(f"the emulated device has no torch.npu.{name}")


# Devices


def is_available() -> bool:
    return True


is_initialized = is_available


def init() -> None:
    """Do nothing, because the emulator is initialized on import."""


def _is_in_bad_fork() -> bool:
    return False


def device_count() -> int:
    return memory.DEVICE_COUNT


def current_device() -> int:
    return memory.current_device.index


def set_device(device: Device) -> None:
    memory.current_device.index = get_device_index(device)


def _exchange_device(index: int) -> int:
    previous = current_device()
    if index >= 0:
        set_device(index)
    return previous


class device:
    """Sets the current device inside a `with` block. A negative index is a no-op."""

    def __init__(self, device: Device) -> None:
        self.idx = device if isinstance(device, int) else get_device_index(device)

    def __enter__(self) -> None:
        self.prev_idx = _exchange_device(self.idx)

    def __exit__(self, *exception: object) -> None:
        _exchange_device(self.prev_idx)


def device_of(tensor: torch.Tensor) -> device:
    return device(tensor.device if tensor.device.type == "npu" else -1)


def synchronize(device: Device = None) -> None:
    get_device_index(device)


@dataclass(frozen=True)
class DeviceProperties:
    name: str
    cube_core_num: int
    vector_core_num: int
    multi_processor_count: int
    L2_cache_size: int
    total_memory: int = 64 << 30


def get_device_properties(device: Device = None) -> DeviceProperties:
    get_device_index(device)
    chip = emulator.chip
    return DeviceProperties(chip.name, chip.cube_cores, chip.vector_cores, chip.vector_cores, chip.l2_bytes)


def get_device_name(device: Device = None) -> str:
    return get_device_properties(device).name


# Streams and events


class Event:
    def __init__(self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False) -> None:
        self._enable_timing = enable_timing
        self._recorded_at: float | None = None

    def record(self, stream: "Stream | None" = None) -> None:
        self._recorded_at = time.perf_counter()

    def elapsed_time(self, end_event: "Event") -> float:
        """Return the host time in milliseconds, which is unrelated to the time on a chip."""
        if not (self._enable_timing and end_event._enable_timing):
            raise ValueError("both events must be created with enable_timing=True")
        if self._recorded_at is None or end_event._recorded_at is None:
            raise ValueError("both events must be recorded before elapsed_time()")
        return (end_event._recorded_at - self._recorded_at) * 1000

    def query(self) -> bool:
        return True

    def wait(self, stream: "Stream | None" = None) -> None: ...

    def synchronize(self) -> None: ...


class Stream(torch.Stream):
    _stream_ids = itertools.count()

    def __new__(cls, device: Device = None, priority: int = 0) -> "Stream":
        device_type = int(torch._C._autograd.DeviceType.PrivateUse1)
        return super().__new__(cls, next(cls._stream_ids), get_device_index(device), device_type)

    def __init__(self, device: Device = None, priority: int = 0) -> None:
        self.priority = priority
        self.npu_stream = self.stream_id
        self._contexts: list[contextlib.AbstractContextManager[None]] = []

    def __enter__(self) -> "Stream":
        self._contexts.append(stream(self))
        self._contexts[-1].__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._contexts.pop().__exit__(*exception)

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def query(self) -> bool:
        return True

    def wait_event(self, event: Event) -> None: ...

    def wait_stream(self, stream: "Stream") -> None: ...

    def synchronize(self) -> None: ...


_default_streams = [Stream(device) for device in memory.DEVICES]
_current_streams = list(_default_streams)


def default_stream(device: Device = None) -> Stream:
    return _default_streams[get_device_index(device)]


def current_stream(device: Device = None) -> Stream:
    return _current_streams[get_device_index(device)]


def set_stream(stream: Stream) -> None:
    _current_streams[stream.device_index] = stream


def is_current_stream_capturing() -> bool:
    return False


@contextlib.contextmanager
def stream(stream: Stream | None) -> Iterator[None]:
    stream = stream or current_stream()
    previous = current_stream(stream.device)
    set_stream(stream)
    try:
        with device(stream.device):
            yield
    finally:
        set_stream(previous)


# Memory. There is no caching allocator, so reserved bytes equal allocated bytes.


def memory_allocated(device: Device = None) -> int:
    return memory.usage[get_device_index(device)].allocated


def max_memory_allocated(device: Device = None) -> int:
    return memory.usage[get_device_index(device)].peak


def reset_peak_memory_stats(device: Device = None) -> None:
    memory.usage[get_device_index(device)].peak = memory_allocated(device)


def mem_get_info(device: Device = None) -> tuple[int, int]:
    total = get_device_properties(device).total_memory
    return total - memory_allocated(device), total


def empty_cache() -> None: ...


memory_reserved, max_memory_reserved = memory_allocated, max_memory_allocated
reset_max_memory_allocated = reset_peak_memory_stats


# Random numbers


def manual_seed(seed: int) -> None:
    generators[current_device()].manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    for generator in generators:
        generator.manual_seed(int(seed))


def seed() -> None:
    generators[current_device()].seed()


def seed_all() -> None:
    manual_seed_all(generators[0].seed())


def initial_seed() -> int:
    return generators[current_device()].initial_seed()


def get_rng_state(device: Device = None) -> torch.Tensor:
    return generators[get_device_index(device)].get_state()


def set_rng_state(new_state: torch.Tensor, device: Device = None) -> None:
    generators[get_device_index(device)].set_state(new_state)


def get_rng_state_all() -> list[torch.Tensor]:
    return [generator.get_state() for generator in generators]


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


# Precision and the vendor's operator settings


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def is_bf16_supported(including_emulation: bool = False) -> bool:
    return True


class _Autocast(torch.autocast):
    def __init__(self, enabled: bool = True, dtype: torch.dtype = torch.float16, cache_enabled: bool = True) -> None:
        super().__init__("npu", dtype=dtype, enabled=enabled, cache_enabled=cache_enabled)


amp = SimpleNamespace(
    autocast=_Autocast,
    GradScaler=functools.partial(torch.amp.GradScaler, "npu"),
    custom_fwd=functools.partial(torch.amp.custom_fwd, device_type="npu"),
    custom_bwd=functools.partial(torch.amp.custom_bwd, device_type="npu"),
)

# Most NPU scripts set these. They choose among the vendor's kernels, which the emulator does not run.
config = SimpleNamespace(allow_internal_format=False)
matmul = SimpleNamespace(allow_hf32=False)
conv = SimpleNamespace(allow_hf32=False)


def set_compile_mode(jit_compile: bool = False) -> None: ...


def set_option(option: dict[str, str]) -> None: ...
