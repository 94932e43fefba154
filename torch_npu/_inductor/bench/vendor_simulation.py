"""Estimates a step of the vendor's backend. It runs inside the vendor's torch_npu, on a device or on the stand-in.

The vendor's autotuner times its candidates on the device. Here the simulator ranks them instead, and no kernel runs.
"""

import bisect
import contextlib
import importlib
import math
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest import mock

import torch
import triton
from torch._C import DispatchKey
from torch._inductor import config as inductor_config
from torch._inductor import lowering
from torch._inductor.output_code import CompiledFxGraph
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from ..errors import SimulationError, UnsupportedInstall
from ..simulator import estimation, program
from ..simulator.library_calls import estimate_library_call, list_tensors
from ..simulator.records import Estimate, compute_floor_us
from ..target.chips import ASCEND_CHIPS, AscendChip
from .simulation import UninitializedStep, summarize_step
from .values import create_inputs
from .workloads import Workload

SAMPLE_SIZE = 5
REFINEMENT_STEPS = 6

_DEVICE_KEYS = (DispatchKey.PrivateUse1, DispatchKey.CompositeExplicitAutogradNonFunctional)

type Tiles = tuple[int, ...]  # the values of a kernel's constexpr parameters


class _InterceptedCompile(BaseException):
    """Carries the source and the options out of the vendor's call of `triton.compile`, past its error handlers."""


def _intercept_compile(source: Any, options: dict[str, Any], **_kwargs: Any) -> None:
    raise _InterceptedCompile(source, options)


def _create_host_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor with the same storage size and offset. Integers are 0, which is a valid index."""
    create = torch.empty if tensor.is_floating_point() else torch.zeros
    storage = create(tensor.untyped_storage().nbytes() // tensor.element_size(), dtype=tensor.dtype, device="cpu")
    return storage[tensor.storage_offset() :]


class CandidateSearch:
    """Searches the configurations of one kernel. There are hundreds, so only a sample is simulated."""

    def __init__(self, autotuner: Any, args: tuple[Any, ...], chip: AscendChip) -> None:
        self.autotuner, self.args, self.chip = autotuner, args, chip
        self.configs = self._list_configs()
        self.launches: dict[Tiles, program.BoundLaunch | None] = {}
        self.times_us: dict[Tiles, float] = {}
        self.error = "it has no configuration for this chip"

    def _get_runtime_blocks(self, config: Any) -> tuple[int, ...]:
        return tuple(config.kwargs[name] for name in self.autotuner.runtime_block_arg_names)

    def _get_grid(self, config: Any) -> tuple[int, ...]:
        return self.autotuner._interpret_args_grid(self.args, config, self._get_runtime_blocks(config))[1]

    def _list_configs(self) -> dict[Tiles, Any]:
        """Return, for each tile shape, the configuration that balances the cores best, with double buffers if any."""

        def rank_config(config: Any) -> tuple[int, bool]:
            wave_count = math.ceil(math.prod(self._get_grid(config)) / self.chip.vector_cores)
            return wave_count * math.prod(self._get_runtime_blocks(config)), not config.kwargs.get("multibuffer")

        names = [parameter.name for parameter in self.autotuner.fn.params if parameter.is_constexpr]
        configs = [config for config in self.autotuner.configs if config.kwargs.get("compile_mode") != "simt_only"]
        return {
            tuple(config.kwargs[name] for name in names if name in config.kwargs): config
            for config in sorted(configs, key=rank_config, reverse=True)  # the last one is kept
        }

    def _compile_config(self, config: Any) -> program.Program:
        try:
            with mock.patch.object(triton, "compile", _intercept_compile):
                self.autotuner._precompile_config(config)
        except _InterceptedCompile as intercepted:
            source, options = intercepted.args
            return program.compile_source(source, options, self.chip)
        raise UnsupportedInstall("the vendor's autotuner did not call triton.compile")

    def _bind_launch(self, tiles: Tiles) -> program.BoundLaunch | None:
        """Return None if the compiler rejects `tiles`."""
        if tiles not in self.launches:
            config, metadata = self.configs[tiles], self.autotuner.triton_meta
            arguments = [
                (name, metadata["signature"][name], value)
                for name, value in zip(self.autotuner.fn.arg_names, (*self.args, *self._get_runtime_blocks(config)))
                if metadata["signature"].get(name, "constexpr") != "constexpr" and name not in metadata["constants"]
            ]
            try:
                launch = program.BoundLaunch(self._compile_config(config), self._get_grid(config), arguments)
            except SimulationError as error:
                launch, self.error = None, str(error)
            self.launches[tiles] = launch
        return self.launches[tiles]

    def _simulate_candidates(self, candidates: Iterable[Tiles], count: int) -> None:
        """Simulate `count` more of `candidates`, or fewer if one is limited by the memory bandwidth."""
        byte_count = sum(tensor.nbytes for tensor in list_tensors(self.args))
        for tiles in candidates:
            if not count or min(self.times_us.values(), default=math.inf) <= compute_floor_us(self.chip, byte_count, 0):
                return
            if tiles not in self.times_us and (launch := self._bind_launch(tiles)):
                self.times_us[tiles] = estimation.estimate_pipeline_coarsely(launch)
                count -= 1

    def _get_fastest_tiles(self) -> Tiles:
        if not self.times_us:
            raise SimulationError(f"no candidate of kernel {self.autotuner.fn.__name__} compiles: {self.error}")
        tiles = min(self.times_us, key=self.times_us.__getitem__)
        if math.isinf(self.times_us[tiles]):
            raise SimulationError(f"kernel {self.autotuner.fn.__name__} accesses too many single elements to simulate")
        return tiles

    def select_launch(self) -> program.BoundLaunch:
        """Sample the largest tiles that compile, then try the shapes that are nearest to the best of them."""
        ordered = sorted(self.configs, key=math.prod, reverse=True)
        first = bisect.bisect_left(ordered, True, key=lambda tiles: self._bind_launch(tiles) is not None)
        largest = math.prod(ordered[min(first, len(ordered) - 1)])
        large = [tiles for tiles in ordered if largest >= math.prod(tiles) >= largest / 2]
        sample = random.Random(0).sample(large, len(large))
        self._simulate_candidates(ordered[first : first + 1], 1)
        if all(map(math.isfinite, self.times_us.values())):
            self._simulate_candidates(sample, SAMPLE_SIZE)
        for _ in range(REFINEMENT_STEPS):
            best = [math.log(size) for size in self._get_fastest_tiles()]
            self._simulate_candidates(sorted(ordered, key=lambda x: math.dist(best, [math.log(n) for n in x])), 1)
        launch = self.launches[self._get_fastest_tiles()]
        assert launch is not None
        return launch


class _StepEstimator(TorchDispatchMode):
    """Collects the estimates of the kernels and library operators that compiled graphs call."""

    def __init__(self, chip: AscendChip) -> None:
        super().__init__()
        self.chip = chip
        self.estimates: list[Estimate] = []

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_on_device = any(tensor.device.type == "npu" for tensor in list_tensors((args, kwargs)))
        if op.is_view or op.namespace == "inductor" or "empty" in op.name():
            return op(*args, **kwargs)
        if is_on_device and not any(map(op.has_kernel_for_dispatch_key, _DEVICE_KEYS)):
            if not op.has_kernel_for_dispatch_key(DispatchKey.CompositeExplicitAutograd):
                raise SimulationError(f"the vendor's library runs {op} on the CPU")
            with self:
                return op._op_dk(DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        result = op(*args, **kwargs)
        if is_on_device or any(tensor.device.type == "npu" for tensor in list_tensors(result)):
            self.estimates.append(estimate_library_call(op, args, kwargs, result, self.chip))
        return result

    def estimate_kernel(self, autotuner: Any, *args: Any, **_kwargs: Any) -> None:
        with torch._C._DisableTorchDispatch():
            args = tuple(_create_host_tensor(arg) if isinstance(arg, torch.Tensor) else arg for arg in args)
            launch = CandidateSearch(autotuner, args, self.chip).select_launch()
        self.estimates.append(estimation.estimate_launch(launch, autotuner.fn.__name__))


@contextlib.contextmanager
def _replace_autotuner(estimator: _StepEstimator) -> Iterator[None]:
    autotuner = importlib.import_module("torch_npu._inductor.runtime.triton_heuristics").NPUCachingAutotuner
    call_graph, make_reduction = CompiledFxGraph.__call__, lowering.make_reduction

    def make_any_reduction(*args: Any, strict_sum: bool = False, **kwargs: Any) -> Any:
        """torch 2.14 passes `strict_sum`, which the vendor's 2.14.0 does not accept."""
        return make_reduction(*args, **kwargs)

    def call_with_estimator(graph: CompiledFxGraph, inputs: Any) -> Any:
        with estimator:
            return call_graph(graph, inputs)

    with (
        inductor_config.patch(compile_threads=1),
        mock.patch.object(autotuner, "precompile", lambda *args, **kwargs: None),
        mock.patch.object(autotuner, "run", lambda *args, **kwargs: estimator.estimate_kernel(*args, **kwargs)),
        mock.patch.object(lowering, "make_reduction", make_any_reduction),
        mock.patch.object(CompiledFxGraph, "__call__", call_with_estimator),
    ):
        yield


def estimate_vendor_workload(workload: Workload, compiled_fn: Callable[..., Any], chip_name: str) -> dict[str, Any]:
    estimator = _StepEstimator(ASCEND_CHIPS[chip_name])
    step = UninitializedStep(workload, compiled_fn, create_inputs(workload, "npu"), "npu")
    with _replace_autotuner(estimator):
        results = step.compute_results()
    return summarize_step(workload, step.count_required_bytes(results), estimator.estimates, estimator.chip)
