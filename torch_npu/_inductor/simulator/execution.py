"""Executes a launch for its values: every block in turn, and each core's instructions in program order."""

import ctypes
import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ..errors import SimulationError
from . import host
from .core import Core, CoreIndex, Operands
from .counting import Action, InstructionCounter, is_ub_access
from .instructions import Opcode, Pipe, Synchronization, get_opcode
from .program import FLAG_ADDRESS, BoundLaunch, execution_lock

PAIRED_CORES_MODE = 2  # a cross-core flag between a cube core and its two vector cores

type Handler = Callable[[Opcode, list[int]], int | None]


def decode_event(opcode: Opcode, event: Sequence[int]) -> Operands:
    mask = event[host.MASK_LOW] | event[host.MASK_HIGH] << 64
    return opcode.decode(event[host.FIRST_OPERAND :], event[host.CONTROL], mask)


def create_frame() -> Any:
    frame = host.Frame()
    frame[host.MASK_LOW] = frame[host.MASK_HIGH] = 2**64 - 1
    return frame


def run_core(kernel: host.HostKernel, frame: Any, words: Sequence[int], handle: Handler) -> None:
    """Run `kernel`, and call `handle` with each instruction and its event. An exception from it aborts the kernel."""
    errors: list[BaseException] = []
    names, slots = kernel.module.opcodes, memoryview(frame).cast("B").cast("Q")
    event_slots = slots[: host.EVENT_SLOTS]

    def handle_event() -> None:
        try:
            event, first = event_slots.tolist(), host.FIRST_OPERAND
            opcode = get_opcode(names[event[host.OPCODE]])
            if opcode.family == "ST.DEV" and event[first + 1] == FLAG_ADDRESS:  # how the scalar unit sets a flag
                opcode, event[first : first + 2] = get_opcode("SET.CROSS.CORE"), (Pipe.SCALAR, event[first])
            slots[host.RESULT] = handle(opcode, event) or 0
        except BaseException as error:  # raised again below, after the native frames have returned
            errors.append(error)
            slots[host.ABORT] = 1

    callback = host.Callback(handle_event)
    frame[host.CALLBACK] = ctypes.cast(callback, ctypes.c_void_p).value
    with np.errstate(all="ignore"):
        kernel.run(frame, words)
    if errors:
        raise errors[0]


def get_peers(core: int, core_count: int) -> Sequence[int]:
    """Return the cores of a block with which `core` exchanges flags. The cube core is the first."""
    return range(1, core_count) if core == 0 else (0,)


@functools.cache
def _select_action(name: str) -> Action:
    """A core runs in program order, so flags between its pipes have no effect on values."""
    if name.startswith(("SET.FLAG", "WAIT.FLAG", "BARRIER")) and not name.startswith("WAIT.FLAG.DEV"):
        return Action.SKIP
    return Action.ACCESS_UB if is_ub_access(name) else Action.CALL_PYTHON


class _Block:
    """Runs the cores of a block as threads, one at a time. A core runs until it waits for a flag from another."""

    def __init__(self, launch: BoundLaunch, block: int) -> None:
        self.launch, self.cores = launch, launch.list_cores(block)
        self.flags: Counter[tuple[int, int, int]] = Counter()  # by sender, receiver and flag
        self.condition = threading.Condition()
        self.waiting: dict[int, Callable[[], bool]] = {}
        self.counters: dict[int, InstructionCounter] = {}  # they serve scalar accesses and flags natively
        self.running_count = len(self.cores)
        self.errors: list[BaseException] = []

    def run(self) -> None:
        threads = [threading.Thread(target=self._run_core, args=(i,)) for i in range(1, len(self.cores))]
        for thread in threads:
            thread.start()
        self._run_core(0)
        for thread in threads:
            thread.join()
        if self.errors:
            raise self.errors[0]

    def _is_deadlocked(self) -> bool:
        return len(self.waiting) == self.running_count and not any(is_ready() for is_ready in self.waiting.values())

    def _wait_for_flag(self, core: int, flag: int) -> None:
        keys = [(peer, core, flag) for peer in get_peers(core, len(self.cores))]
        is_ready = self.waiting[core] = lambda: all(self.flags[key] for key in keys)
        self.condition.notify_all()
        self.condition.wait_for(lambda: is_ready() or self.errors or self._is_deadlocked())
        del self.waiting[core]
        if not is_ready():
            raise SimulationError(f"deadlock: a core waits for cross-core flag {flag}, which no core sets")
        self.flags.subtract(keys)

    def _run_core(self, position: int) -> None:
        kernel, index = self.cores[position]
        core, frame = Core(self.launch.program.chip, self.launch.memory, index), create_frame()
        with self.condition:
            try:
                run_core(kernel, frame, self.launch.words, functools.partial(self._execute, position, core, frame))
            except BaseException as error:  # `run` raises it on the calling thread
                self.errors.append(error)
            self.running_count -= 1
            self.condition.notify_all()

    def _execute(self, position: int, core: Core, frame: Any, opcode: Opcode, event: list[int]) -> int | None:
        kernel = self.cores[position][0]
        if position not in self.counters:
            self.counters[position] = InstructionCounter(frame, list(map(_select_action, kernel.module.opcodes)), core)
        try:
            match opcode.instruction.synchronization:
                case None:
                    return opcode.instruction.execute(core, decode_event(opcode, event))
                case Synchronization.SET_CROSS_CORE:
                    if (operands := decode_event(opcode, event)).mode != PAIRED_CORES_MODE:
                        raise SimulationError(f"the simulator lacks {opcode.name} with mode={operands.mode}")
                    self.flags.update((position, peer, operands.flag) for peer in get_peers(position, len(self.cores)))
                case Synchronization.WAIT_CROSS_CORE:
                    self._wait_for_flag(position, decode_event(opcode, event).flag)
                    kernel.select_frame(frame)
                    self.counters[position].select()
                case Synchronization.TRAP:
                    messages = kernel.module.messages
                    raise SimulationError(
                        f"device assertion failed: {messages[frame[host.MESSAGE]]}" if messages else "trap"
                    )
        except SimulationError as error:
            raise SimulationError(f"{error} ({_describe_location(core.index, opcode, event)})") from None
        return None


def _describe_location(index: CoreIndex, opcode: Opcode, event: list[int]) -> str:
    return f"{opcode.name} at line {event[host.LINE]}, in block {index.block}"


def execute_blocks(launch: BoundLaunch, blocks: Iterable[int]) -> None:
    with execution_lock:
        for block in blocks:
            _Block(launch, block).run()
