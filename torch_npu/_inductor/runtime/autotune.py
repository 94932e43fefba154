"""Device timing, and autotuning among equivalent launch sequences."""

import functools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import target
from . import cache, compiler

TIMING_ROUND_COUNT = 10
MAX_TIME_RATIO = 0.98  # of a later candidate to the best so far; a smaller gain is measurement noise


def measure_device_times_ms(
    functions: Sequence[Callable[[], Any]], device: torch.device, round_count: int = TIMING_ROUND_COUNT
) -> list[float]:
    """Return each function's median time with a cold L2. Runs are interleaved, so clock drift affects all equally."""
    module = torch.get_device_module(device)
    with module.device(device):
        flush_buffer = torch.empty(2 * target.get_chip(device).l2_bytes, dtype=torch.uint8, device=device)
        for function in functions:
            function()
        event_pairs: list[list[tuple[Any, Any]]] = [[] for _ in functions]
        for _ in range(round_count):
            for function, pairs in zip(functions, event_pairs, strict=True):
                start, end = module.Event(enable_timing=True), module.Event(enable_timing=True)
                flush_buffer.zero_()  # also keeps the device busy while the host queues the work
                start.record()
                function()
                end.record()
                pairs.append((start, end))
        module.synchronize()
    return [statistics.median(start.elapsed_time(end) for start, end in pairs) for pairs in event_pairs]


class Autotuner:
    """Selects among equivalent `candidates`. The first call of `run` times them and rebinds `run` to the fastest.

    `mutated_positions` index the arguments that the candidates both read and write.
    """

    def __init__(
        self,
        key: str,
        device: torch.device,
        candidates: Sequence[Callable[..., None]],
        mutated_positions: Sequence[int],
    ) -> None:
        self.device, self.candidates, self.mutated_positions = device, candidates, mutated_positions
        self.cache_path = cache.get_cache_path("autotune", cache.compute_digest(key, target.get_chip(device)) + ".json")
        self.run: Callable[..., None] = self._time_and_run
        if len(candidates) == 1 or not compiler.runs_on_hardware(device):
            self.run = candidates[0]
        elif (best_index := cache.read_json(self.cache_path)) is not None:
            self.run = candidates[best_index]

    def _time_and_run(self, *args: Any) -> None:
        # Whole storages are restored, since a view may overlap itself or share memory with another argument.
        storages = [_view_storage_as_bytes(args[position]) for position in self.mutated_positions]
        saved = [storage.clone() for storage in storages]

        def run_and_restore(candidate: Callable[..., None]) -> None:
            candidate(*args)
            for storage, contents in zip(storages, saved, strict=True):
                storage.copy_(contents)

        functions = [functools.partial(run_and_restore, candidate) for candidate in self.candidates]
        times = measure_device_times_ms(functions, self.device)
        best_index = 0
        for index, time in enumerate(times):
            if time < MAX_TIME_RATIO * times[best_index]:
                best_index = index
        cache.write_json(self.cache_path, best_index)
        self.run = self.candidates[best_index]
        self.run(*args)


def _view_storage_as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
