"""The record of a monkey-patch, and the functions that declare and apply one."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from packaging.specifiers import SpecifierSet

TORCH_RELEASE = ".".join(torch.__version__.split(".")[:2])


@dataclass(frozen=True)
class Patch:
    name: str
    torch_versions: SpecifierSet  # compared with `TORCH_RELEASE`; empty for every version
    reason: str
    apply: Callable[[], None]  # raises if its target is missing


PATCHES: list[Patch] = []  # in order of declaration
applied_patches: list[Patch] = []


def register_patch(torch_versions: str = "") -> Callable[[Callable[[], None]], Patch]:
    """Return a decorator that replaces a function by its `Patch`. The docstring is the reason."""

    def register(apply: Callable[[], None]) -> Patch:
        PATCHES.append(Patch(apply.__name__, SpecifierSet(torch_versions), inspect.getdoc(apply) or "", apply))
        return PATCHES[-1]

    return register


def apply_patches(*patches: Patch) -> None:
    """Apply, in order, those of `patches` that are declared for the installed torch and not yet applied."""
    for patch in patches:
        if TORCH_RELEASE in patch.torch_versions and patch not in applied_patches:
            try:
                patch.apply()
            except Exception as error:
                error.add_note(f"while applying {patch.name} to torch {torch.__version__}")
                raise
            applied_patches.append(patch)


def replace_attribute(owner: Any, name: str, value: Any) -> None:
    """Assign `owner.name`. Raises `AttributeError` if `owner` itself does not define it."""
    if name not in vars(owner):
        raise AttributeError(f"{owner!r} does not define the attribute {name!r}")
    setattr(owner, name, value)


def wrap_attribute(owner: Any, name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Return a decorator that replaces `owner.name` by a function whose first argument is the original.

    Raises `AttributeError` if `owner` has no such attribute.
    """
    original_fn = getattr(owner, name)
    is_static = isinstance(inspect.getattr_static(owner, name), staticmethod | classmethod)

    def install(wrapper: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original_fn)
        def call_wrapper(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original_fn, *args, **kwargs)

        setattr(owner, name, staticmethod(call_wrapper) if is_static else call_wrapper)
        return wrapper

    return install
