"""Records the instructions that a core issues, with their costs, without computing the values of tiles.

Only a prefix of a long trace is recorded. The remaining instructions are counted, and their time is extrapolated.
"""

import ctypes
import math
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..errors import SimulationError
from . import host
from .coefficients import SCENARIOS
from .core import Core, CoreIndex, Operands
from .costs import Cost, Transfer
from .counting import Action, InstructionCounter, is_ub_access
from .execution import create_frame, decode_event, run_core
from .instructions import Opcode, Pipe, get_opcode
from .memory import Region
from .program import BoundLaunch

MAX_ISSUES = 100_000  # per core, unless a prefix of this length is not representative
MAX_MIX_DISTANCE = 0.03  # the total variation distance between the opcodes of a prefix and of the whole trace

# The families whose results control the scalar code.
_CONTROL_FAMILIES = ("GET.BLOCK", "GET.SUBBLOCK", "SCALAR.LOAD.GM", "SCALAR.STORE.GM", "LD.DEV")


class TraceTooLong(SimulationError):
    pass


class Operation(NamedTuple):
    """A decoded instruction. Issues with equal operands share one."""

    opcode: Opcode
    operands: Operands
    costs: tuple[Cost, ...]  # for each of SCENARIOS
    transfer: Transfer | None


class Issue(NamedTuple):
    operation: Operation
    scalar_count: int  # scalar operations since the previous issue
    line: int
    hits_l2: bool


@dataclass
class Trace:
    core: CoreIndex
    issues: list[Issue] = field(default_factory=list)
    scale: float = 1  # the number of executed instructions per element of `issues`; other fields cover them all
    bytes_by_access: Counter[tuple[Region, bool]] = field(default_factory=Counter)  # by region, and True for loads
    evicted_bytes: int = 0  # accessed again after L2 had dropped them
    uses_lock: bool = False


class Work(NamedTuple):
    instruction_count: int
    callback_count: int  # the instructions that counting could not skip


class _Tracer:
    """Scalar loads see the real global memory, and integer tiles are loaded, so indices and counts are real."""

    def __init__(
        self,
        launch: BoundLaunch,
        kernel: host.HostKernel,
        index: CoreIndex,
        max_issues: int,
        max_callbacks: float = math.inf,
    ) -> None:
        """Run the core. If `max_issues` is 0, its traffic is not recorded either."""
        program = launch.program
        self.kernel, self.max_issues, self.frame = kernel, max_issues, create_frame()
        self.counter: InstructionCounter | None = None
        self.callback_count, self.max_callbacks = 0, max_callbacks
        self.core, self.trace = Core(program.chip, launch.memory, index), Trace(index)
        for region in self.core.local.values():
            region.data.view(np.int32)[:] = 1  # so that a check of a tile that was not computed passes
        self.operations: dict[tuple[object, ...], Operation] = {}
        self.scalar_count = 0
        self.scratch = (ctypes.c_uint8 * 256)()
        # All cores fill L2 at the same rate as this one.
        self.l2_bytes = program.chip.l2_bytes / min(launch.block_count, program.core_count) / index.subblock_count
        self.clock = 0  # bytes of tensors accessed so far
        self.last_access: dict[int, int] = {}
        run_core(kernel, self.frame, launch.words, self._handle_event)

    def count_instructions(self) -> int:
        return len(self.trace.issues) + (int(self.counter.counts.sum()) if self.counter else 0)

    def compute_mix_distance(self) -> float:
        if self.counter is None:
            return 0
        recorded = Counter(issue.operation.opcode.name for issue in self.trace.issues)
        prefix = np.array([recorded[name] for name in self.kernel.module.opcodes])
        total = prefix + self.counter.counts
        return float(np.abs(prefix / prefix.sum() - total / total.sum()).sum() / 2)

    def _select_action(self, name: str) -> Action:
        try:
            instruction = get_opcode(name).instruction
        except SimulationError:  # raised again if the instruction is executed
            return Action.CALL_PYTHON
        if is_ub_access(name):
            return Action.ACCESS_UB
        may_load_integers = (instruction.pipe is Pipe.MTE2 or name == "SET.MOV.PAD.VAL") and any(
            region.holds_integers for region in self.core.memory.regions
        )
        is_needed = (
            name.startswith(_CONTROL_FAMILIES) or may_load_integers or (instruction.transfer and self.max_issues)
        )
        return Action.CALL_PYTHON if is_needed else Action.SKIP

    def _handle_event(self, opcode: Opcode, event: list[int]) -> int | None:
        instruction, issues = opcode.instruction, self.trace.issues
        key = opcode, *event[host.CONTROL : host.FIRST_OPERAND + opcode.argument_count]
        if (operation := self.operations.get(key)) is None:
            operands = decode_event(opcode, event)
            transfer = instruction.transfer(operands) if instruction.transfer else None
            if self.counter:
                operation = Operation(opcode, operands, (), transfer)
            else:
                costs = tuple(instruction.cost(operands, scenario) for scenario in SCENARIOS)
                operation = self.operations[key] = Operation(opcode, operands, costs, transfer)
        transfer = operation.transfer
        hits_l2 = transfer is not None and self._record_transfer(transfer, instruction.pipe is Pipe.MTE2)
        if self.counter:
            self.callback_count += 1
            if self.callback_count > self.max_callbacks:
                raise TraceTooLong(f"more than max_callbacks={self.max_callbacks} instructions access global memory")
        else:
            issues.append(Issue(operation, event[host.SCALAR_COUNT] - self.scalar_count, event[host.LINE], hits_l2))
            self.scalar_count = event[host.SCALAR_COUNT]
            if len(issues) > self.max_issues:
                actions = list(map(self._select_action, self.kernel.module.opcodes))
                self.counter = InstructionCounter(self.frame, actions, self.core)
        if instruction.synchronization:
            return None
        if instruction.pipe is Pipe.SCALAR or (transfer and self._loads_integers(operation)):
            return self._execute(operation)
        return None

    def _loads_integers(self, operation: Operation) -> bool:
        is_load = operation.opcode.instruction.pipe is Pipe.MTE2
        return is_load and self.core.memory.resolve(operation.operands.src)[0].holds_integers

    def _execute(self, operation: Operation) -> int | None:
        if operation.opcode.family in ("SCALAR.STORE.GM", "ST.DEV"):
            return ctypes.addressof(self.scratch)
        if (
            operation.opcode.family == "SCALAR.LOAD.GM"
            and self.core.memory.resolve(operation.operands.address)[0].is_lock
        ):
            self.trace.uses_lock = True
            return self._grant_lock()
        try:
            return operation.opcode.instruction.execute(self.core, operation.operands)
        except SimulationError:  # the address came from a tile that was not computed
            return ctypes.addressof(self.scratch)

    def _grant_lock(self) -> int:
        """Return the address of a word that changes on each call, until it has the value that the core waits for."""
        index = self.core.index
        self.core.lock_poll_count += 1
        candidates = (0, index.block, index.block * index.subblock_count + index.subblock)
        ctypes.c_uint64.from_buffer(self.scratch).value = candidates[self.core.lock_poll_count % len(candidates)]
        return ctypes.addressof(self.scratch)

    def _record_transfer(self, transfer: Transfer, is_load: bool) -> bool:
        """Return whether the data is in L2."""
        region, size = self.core.memory.resolve(transfer.address)[0], transfer.burst_count * transfer.burst_bytes
        self.trace.bytes_by_access[region, is_load] += size
        if region.is_scratch:
            return True
        previous = self.last_access.get(transfer.address)
        hits = previous is not None and self.clock - previous <= self.l2_bytes
        self.clock += 0 if hits else size
        self.last_access[transfer.address] = self.clock
        self.trace.evicted_bytes += size if previous is not None and not hits else 0
        return hits


def count_work(launch: BoundLaunch, block: int) -> Work:
    """Count the instructions of the first core of `block`. The cores of a block share their control flow."""
    tracer = _Tracer(launch, *launch.list_cores(block)[0], max_issues=0)
    return Work(tracer.count_instructions(), tracer.callback_count)


def trace_block(
    launch: BoundLaunch, block: int, max_issues: int | None = None, max_callbacks: float = math.inf
) -> list[Trace]:
    """Return a trace for each core. All have the same fraction of their core's instructions."""
    max_issues = max_issues or MAX_ISSUES
    while True:
        tracers = [
            _Tracer(launch, kernel, index, max_issues, max_callbacks) for kernel, index in launch.list_cores(block)
        ]
        if all(tracer.compute_mix_distance() <= MAX_MIX_DISTANCE for tracer in tracers):
            break
        max_issues *= 4
    scale = max(tracer.count_instructions() / len(tracer.trace.issues) if tracer.counter else 1 for tracer in tracers)
    for tracer in tracers:
        del tracer.trace.issues[math.ceil(tracer.count_instructions() / scale) :]
        tracer.trace.scale = scale
    return [tracer.trace for tracer in tracers]
