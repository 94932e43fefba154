"""The backend's files in Inductor's cache directory. Writes are atomic, and a corrupt entry is a cache miss."""

import functools
import hashlib
import json
import types
from pathlib import Path
from typing import Any

from torch._inductor.codecache import write_atomic
from torch._inductor.runtime.cache_dir_utils import cache_dir


def compute_digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@functools.cache
def hash_file(path: str) -> str:
    return compute_digest(Path(path).read_bytes())


def get_cache_path(kind: str, name: str) -> Path:
    directory = Path(cache_dir(), "npu", kind)
    directory.mkdir(parents=True, exist_ok=True)
    return directory / name


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None


def write_json(path: Path, value: Any) -> None:
    write_atomic(str(path), json.dumps(value))


def repair_truncated_file(path: str | Path, text: str) -> None:
    """Write `text` if the file is missing or truncated. A file that a user has edited is not changed."""
    expected = text.encode()
    actual = Path(path).read_bytes() if Path(path).exists() else b""
    if actual != expected and expected.startswith(actual):
        write_atomic(str(path), expected)


def load_function(code: str, name: str) -> Any:
    """Execute `code` as a module and return its attribute `name`. It is written to a file for Triton to read."""
    key = compute_digest(code)[:32]
    path = get_cache_path("kernels", f"{key}.py")
    if not path.exists() or path.read_bytes() != code.encode():
        write_atomic(str(path), code.encode())
    module = types.ModuleType(f"npu_kernel_{key}")
    module.__file__ = str(path)
    exec(compile(code, path, "exec", dont_inherit=True), vars(module))
    return getattr(module, name)
