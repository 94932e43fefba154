"""Extracts routines from the compiler's bitcode libraries, as LLVM modules that the host's LLVM accepts."""

import functools
import re
from typing import Any

from ..runtime import cache, offline_compiler

_SYMBOL = re.compile(r'@([\w.$]+|"[^"]+")')
_TYPE = re.compile(r'%((?:struct|class|union)\.[\w.]+|"(?:struct|class|union)\.[^"]+")')
_METADATA = re.compile(r',? ![\w.]+ !\d+|,? comdat(\(\$[^)]+\))?| #\d+|,? section "[^"]*"')
# These calls only print, or are intrinsics with signatures that are private to the vendor's LLVM.
_IGNORED_CALL = re.compile(
    r"^.*@(_ZN3cceL6printf|llvm\.lifetime|llvm\.experimental\.noalias|_mlir_ciface_(init_debug|finish_debug|print_)).*$",
    re.MULTILINE,
)
_HEADER = re.compile(
    r"^(?:define|declare) (?:(?:private|internal|linkonce_odr|weak_odr|weak|extern_weak|hidden) )*", re.M
)


def make_portable(text: str) -> str:
    """Return the LLVM IR `text` without attributes and metadata. Ascend's intrinsics become functions `hivm.*`."""
    text = re.sub(r"^(attributes |!|target |;|\$).*$", "", text, flags=re.MULTILINE)
    return _METADATA.sub("", _IGNORED_CALL.sub("", text)).replace("@llvm.hivm.", "@hivm.")


@functools.cache
def _load_library(path: str) -> tuple[Any, dict[str, Any], dict[str, str]]:
    """Return the module, which takes seconds to parse, and its symbols and type definitions by name."""
    import llvmlite.binding as llvm

    with open(path, "rb") as file:
        module = llvm.parse_bitcode(file.read(), llvm.create_context())
    symbols = {value.name: value for values in (module.functions, module.global_variables) for value in values}
    return module, symbols, {struct.name: str(struct) for struct in module.struct_types}


@functools.cache
def _get_definition(path: str, name: str) -> str:
    text = make_portable(str(_load_library(path)[1][name]))
    return _HEADER.sub(lambda match: "define linkonce_odr " if "define" in match[0] else "declare ", text)


def _extract_with_dependencies(path: str, name: str) -> str:
    _, symbols, types = _load_library(path)
    if name not in symbols or symbols[name].is_declaration:
        return ""
    definitions: dict[str, str] = {}
    pending = [name]
    while pending:
        if (symbol := pending.pop()) not in definitions:
            text = definitions[symbol] = types[symbol] if symbol in types else _get_definition(path, symbol)
            references = (match.strip('"') for match in (*_SYMBOL.findall(text), *_TYPE.findall(text)))
            pending += (f"llvm.{x}" if x.startswith("hivm.") else x for x in references)
            pending = [x for x in pending if x in symbols or x in types]
    return "\n".join(sorted(definitions.values(), key=lambda text: not text.startswith("%")))  # types come first


@functools.cache
def extract_routine(libraries: tuple[str, ...], name: str) -> str:
    """Return a module with the routine `name` and all that it references, or "" if no library defines it."""
    key = cache.compute_digest(offline_compiler.compute_toolchain_digest(), cache.hash_file(__file__), libraries, name)
    cache_path = cache.get_cache_path("simulator", f"{key}.json")
    if (text := cache.read_json(cache_path)) is None:
        text = next(filter(None, (_extract_with_dependencies(path, name) for path in libraries)), "")
        cache.write_json(cache_path, text)
    return text
