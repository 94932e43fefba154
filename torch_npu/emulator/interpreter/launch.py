"""Runs the programs of a launch sequentially."""

import functools
import itertools
import random
from collections.abc import Callable
from typing import Any

import numpy as np

from ..kernel_call import KernelCall
from ..memory import get_host_storage
from ..records import Launch
from . import frontend, masks, program, ttir
from .pointers import Buffer, Pointer
from .values import STORAGE_DTYPES, KernelError, Value, convert

_shuffle_rng = random.Random(0)


@functools.lru_cache(maxsize=4096)
def _compile_kernel(
    jit_function: Any,
    types: tuple[str, ...],
    constants: tuple[tuple[str, type, Any], ...],
    honors_masks: bool,
    chip_name: str,
) -> Callable:
    signature = dict(zip(jit_function.arg_names, types))
    text = frontend.generate_ttir(jit_function, signature, {name: value for name, _, value in constants}, chip_name)
    functions = ttir.parse_module(text)
    if not honors_masks:
        masks.insert_bounds_checks(functions)
    return program.translate_kernel(functions)


def _bind_argument(name: str, triton_type: str, value: Any, launch: Launch) -> Value:
    if triton_type.startswith("*"):
        storage = get_host_storage(value.untyped_storage())
        return Pointer(Buffer(name, storage, launch), np.int64(value.storage_offset()))
    if triton_type in ("i1", "u1"):
        return np.bool_(value)
    if triton_type[0] in "iu":
        stored = STORAGE_DTYPES[f"i{triton_type[1:]}"]
        return np.array(value, f"{triton_type[0]}{stored.itemsize}").view(stored)[()]
    return convert(np.float64(value), triton_type.replace("fp", "f"))[()]


def run_kernel(call: KernelCall, honors_masks: bool, chip_name: str, shuffle: bool) -> Launch:
    sizes = (*call.grid, 1, 1)[:3]
    programs = [index[::-1] for index in itertools.product(*(np.arange(n, dtype=np.int32) for n in sizes[::-1]))]
    if shuffle:
        _shuffle_rng.shuffle(programs)
    launch = Launch(call.name, len(programs))
    with np.errstate(all="ignore"):
        run = _compile_kernel(call.jit_function, call.types, call.constants, honors_masks, chip_name)
        values = [_bind_argument(*argument, launch) for argument in call.arguments]
        grid_sizes = tuple(map(np.int32, sizes))
        for index in programs:
            try:
                run(index, grid_sizes, *values)
            except KernelError as error:
                program_index = tuple(map(int, index[: len(call.grid)]))
                raise KernelError(f"{error} (kernel {call.name}, program {program_index})") from None
    return launch
