"""Counts a running kernel's instructions in native code, and calls Python only for those that need it."""

import ctypes
import enum
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from . import host
from .core import Core


class Action(enum.IntEnum):
    """What follows the count of an instruction."""

    SKIP = 0
    ACCESS_UB = 1  # return the host address of a scalar in UB; near its end or outside it, call Python
    CALL_PYTHON = 2


_MAX_SCALAR_BYTES = 256

# `launch` replaces the frame's callback with `count`. Its words are the addresses of the actions, of the counts and of
# UB, the largest offset in UB that is valid for any scalar, and Python's callback.
_COUNTER = f"""
@frame = global ptr null
@words = internal global [5 x i64] zeroinitializer
define void @launch(ptr %words) {{
  %values = load [5 x i64], ptr %words
  store [5 x i64] %values, ptr @words
  %frame = load ptr, ptr @frame
  %slot = getelementptr i64, ptr %frame, i64 {host.CALLBACK}
  store ptr @count, ptr %slot
  ret void
}}
define internal void @count() {{
  %frame = load ptr, ptr @frame
  %opcode_slot = getelementptr i64, ptr %frame, i64 {host.OPCODE}
  %result_slot = getelementptr i64, ptr %frame, i64 {host.RESULT}
  %opcode = load i64, ptr %opcode_slot
  %counts = load ptr, ptr getelementptr (i64, ptr @words, i64 1)
  %count_slot = getelementptr i64, ptr %counts, i64 %opcode
  %old = load i64, ptr %count_slot
  %new = add i64 %old, 1
  store i64 %new, ptr %count_slot
  %actions = load ptr, ptr @words
  %action_slot = getelementptr i64, ptr %actions, i64 %opcode
  %action = load i64, ptr %action_slot
  switch i64 %action, label %skip [i64 {Action.ACCESS_UB}, label %access i64 {Action.CALL_PYTHON}, label %python]
skip:
  store i64 0, ptr %result_slot
  ret void
access:
  %operand_slot = getelementptr i64, ptr %frame, i64 {host.FIRST_OPERAND}
  %operand = load i64, ptr %operand_slot
  %base = load i64, ptr getelementptr (i64, ptr @words, i64 2)
  %limit = load i64, ptr getelementptr (i64, ptr @words, i64 3)
  %is_valid = icmp ule i64 %operand, %limit
  %address = add i64 %base, %operand
  store i64 %address, ptr %result_slot
  br i1 %is_valid, label %done, label %python
done:
  ret void
python:
  %callback = load ptr, ptr getelementptr (i64, ptr @words, i64 4)
  call void %callback()
  ret void
}}
"""


@functools.cache
def _compile_counter() -> host.HostKernel:
    return host.HostKernel(host.HostModule(_COUNTER, opcodes=[], parameter_count=5, messages=[], is_cube=False))


def is_ub_access(name: str) -> bool:
    return name.startswith(("SCALAR.LOAD.UB", "SCALAR.STORE.UB"))


class InstructionCounter:
    """Counts the remaining instructions of the kernel that runs in `frame`. `actions` and `counts` are by opcode.

    Create it in that kernel's handler, and keep it alive until the kernel returns.
    """

    def __init__(self, frame: Any, actions: Sequence[Action], core: Core) -> None:
        ub = core.local["L1" if core.index.is_cube else "UB"].data  # a cube core has no UB, and no access to it
        self.counts = np.zeros(len(actions), np.int64)
        self._actions = (ctypes.c_int64 * len(actions))(*actions)
        addresses = ctypes.addressof(self._actions), self.counts.ctypes.data, ub.ctypes.data
        self._frame, self._words = frame, [*addresses, len(ub) - _MAX_SCALAR_BYTES, frame[host.CALLBACK]]
        self.select()

    def select(self) -> None:
        """Call it again after another core has run, because all counters share their native code."""
        _compile_counter().run(self._frame, self._words)
