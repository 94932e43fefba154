"""Compiles several kernels at once. Threads suffice, because most time is spent in compiler subprocesses."""

import contextvars
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from torch._inductor import config as inductor_config

PROGRESS_DELAY_SECONDS = 2.0


def parallel_map[Item, Result](function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    worker_count = min(len(items), inductor_config.compile_threads or min(32, len(os.sched_getaffinity(0))))
    if len(items) <= 1:
        return [function(item) for item in items]
    with ThreadPoolExecutor(worker_count, thread_name_prefix="npu-compile") as pool:
        # Settings are context variables, which a new thread does not inherit.
        futures = [pool.submit(contextvars.copy_context().run, function, item) for item in items]
        try:
            return [future.result() for future in _iterate_with_progress(futures)]
        finally:
            pool.shutdown(cancel_futures=True)  # after an error or Ctrl-C, cancel the pending items


def _iterate_with_progress[Item](items: Sequence[Item]) -> Iterator[Item]:
    """Yield `items`. After PROGRESS_DELAY_SECONDS, print a counter if stderr is a terminal."""
    progress_start, line = time.monotonic() + PROGRESS_DELAY_SECONDS, ""
    for index, item in enumerate(items):
        if time.monotonic() > progress_start and sys.stderr.isatty():
            line = f"Compiling kernels: {index} of {len(items)}"
            print(line, end="\r", file=sys.stderr, flush=True)
        yield item
    if line:
        print(" " * len(line), end="\r", file=sys.stderr, flush=True)
