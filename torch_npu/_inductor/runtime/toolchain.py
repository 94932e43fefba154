"""Access to the private names of triton-ascend."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from importlib import import_module, metadata
from typing import Any

from ..errors import UnsupportedInstall

TESTED_VERSION = "3.6.0.post4"

mlir_pass_lock = threading.Lock()
is_generated_kernel = ContextVar("is_generated_kernel", default=False)
pre_compile_hooks: list[Callable[[], None]] = []  # called with `mlir_pass_lock` held


def create_incompatibility_error(problem: str) -> UnsupportedInstall:
    version = next((wheel.version for wheel in metadata.distributions(name="triton-ascend")), "(not installed)")
    return UnsupportedInstall(
        f"triton-ascend {version} is incompatible with torch-npu-inductor: {problem}. "
        f"Install the tested build with: pip install --force-reinstall --no-deps triton-ascend=={TESTED_VERSION}"
    )


def require_attribute(owner: Any, name: str) -> Any:
    """Return the attribute `name` of a module or object of triton-ascend. Any 3.6 build may have removed it."""
    if not hasattr(owner, name):
        raise create_incompatibility_error(f"{getattr(owner, '__name__', type(owner).__name__)}.{name} is missing")
    return getattr(owner, name)


def import_ascend_module(name: str, *required_attributes: str) -> Any:
    """Return `triton.backends.ascend.<name>`, after checking that it has `required_attributes`."""
    qualified_name = f"triton.backends.ascend.{name}"
    try:
        module = import_module(qualified_name)
    except ModuleNotFoundError as error:
        if not f"{qualified_name}.".startswith(f"{error.name}."):  # one of its own imports failed
            raise
        raise create_incompatibility_error(f"{error.name} is missing") from error
    for attribute in required_attributes:
        require_attribute(module, attribute)
    return module


@contextlib.contextmanager
def compile_generated_kernel() -> Iterator[None]:
    """Enter the context in which triton-ascend compiles one of our kernels. Several threads may enter it at once."""
    with mlir_pass_lock:
        for hook in pre_compile_hooks:
            hook()
    token = is_generated_kernel.set(True)
    try:
        yield
    finally:
        is_generated_kernel.reset(token)


def hold_lock(lock: contextlib.AbstractContextManager[Any], function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call_with_lock(*args: Any, **kwargs: Any) -> Any:
        with lock:
            return function(*args, **kwargs)

    return call_with_lock
