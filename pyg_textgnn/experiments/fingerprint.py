"""Digests of the data and code that determine a run, so that a stored run is reused only if they match."""

import dis
import hashlib
import pickle
import re
import site
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache, cached_property
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, ModuleType, SimpleNamespace
from typing import Any

import torch
import xxhash

# Replaces this library's version in every digest, so that a later release finds the runs that 0.2.0 stored.
KEY_VERSION = "0.2.0"

_INSTALL_PATHS = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
# Class attributes that Python and PyG generate, some of them on first use.
_GENERATED_ATTRIBUTES = re.compile(
    r"__(dict|weakref|slotnames|firstlineno|annotate_func|annotations_cache)__|_abc_impl"
    r"|(edge_)?collect|(_orig_|_jinja_)?(propagate|edge_updater)"
)
CACHED_FUNCTION_TYPE = type(cache(len))
# With these built-ins, a function can reach code that its bytecode does not name.
_DYNAMIC_LOOKUPS = {"globals", "eval", "exec", "__import__"}


def compute_digest(*values: Any) -> str:
    """Return a digest of data and code that is equal in every process.

    User-defined functions and classes are hashed by their bytecode and the variables that they read, whether
    they are in a file or a notebook. Installed code is hashed by its name and its package's version.

    Raises:
        Exception: Any error from pickling, if a value cannot be hashed with certainty.
    """
    hasher = xxhash.xxh3_128()
    _HashingPickler(hasher).dump(values)
    return hasher.hexdigest()


def compute_path_digest(source: str | Path) -> str:
    """Return a digest of the contents of a file or directory, or `source` itself if it is a model name."""
    path = Path(source).expanduser()
    hasher = xxhash.xxh3_128()
    if path.is_dir():
        # sentence-transformers keeps a static model in a subdirectory.
        files = sorted(filter(Path.is_file, [*path.iterdir(), *path.glob("0_*/*")]))
    elif files := list(filter(Path.is_file, (path, *path.parents))):
        hasher.update(bytes(path.relative_to(files[0])))  # The path may name a member of a zip archive.
    else:
        return str(source)
    for file in files:
        with file.open("rb") as stream:
            hashlib.file_digest(stream, lambda: hasher)
    return hasher.hexdigest()


class _HashingPickler(pickle.Pickler):
    """Streams the pickle of an object into a hash function. Nothing is stored or unpickled."""

    def __init__(self, hasher: xxhash.xxh3_128) -> None:
        super().__init__(SimpleNamespace(write=hasher.update), protocol=4)
        self.fast = True  # Without the memo, equal values give equal bytes.
        self.seen: dict[Any, int] = {}

    def persistent_id(self, value: Any) -> Any:
        """Return a substitute for an object that pickle writes only by name, or differently per process."""
        if type(value) in (str, int, float, list, tuple, dict):
            return None
        if isinstance(value, FunctionType | type | ModuleType):
            if value in self.seen:
                return [self.seen[value]]
            self.seen[value] = len(self.seen)
            return _describe_code(value)
        if isinstance(value, CodeType):
            return [value.co_code, value.co_consts, value.co_names]
        if isinstance(value, set | frozenset):
            return sorted(value, key=repr)
        if isinstance(value, torch.Tensor):
            return [value.detach().cpu().double().numpy()]
        if isinstance(value, property | cached_property):
            return [value.fget if isinstance(value, property) else value.func]
        if type(value) in (staticmethod, classmethod, CACHED_FUNCTION_TYPE):  # These add no behavior.
            return [value.__wrapped__]
        if isinstance(value, MappingProxyType):
            return [dict(value)]
        return None


def _describe_code(code: Any) -> list[Any]:
    """Describe an installed function, class or module by its name, and any other by its contents."""
    if isinstance(code, FunctionType):
        closure = [cell.cell_contents for cell in code.__closure__ or ()]
        # `functools.wraps` overwrites `__module__`, so only the globals show where a function is defined.
        if package := get_installed_package(code.__globals__):
            return [*package, code.__qualname__, closure]
        used_globals = [
            code.__globals__[name] for name in _iter_names(code.__code__) if name in code.__globals__
        ]
        return [code.__code__, code.__defaults__, code.__kwdefaults__, vars(code), closure, used_globals]
    if isinstance(code, ModuleType):
        if package := get_installed_package(vars(code)):
            return [*package, code.__name__, []]
        return [{name: value for name, value in vars(code).items() if not name.startswith("__")}]
    namespace = getattr(sys.modules.get(code.__module__), "__dict__", {})
    # A class that is created at run time may name a module, such as `abc`, that does not define it.
    is_exported = namespace.get(code.__qualname__) is code or code.__module__ == "builtins"
    if is_exported and (package := get_installed_package(namespace)):
        return [*package, code.__qualname__, []]
    return [
        code.__bases__,
        {name: value for name, value in vars(code).items() if not _GENERATED_ATTRIBUTES.fullmatch(name)},
    ]


def get_installed_package(namespace: dict[str, Any]) -> list[str] | None:
    """Return the name and version of the installed package with these module globals, or None."""
    name = namespace.get("__name__", "__main__").partition(".")[0]
    if name == "pyg_textgnn":
        return [name, KEY_VERSION]
    package = getattr(sys.modules.get(name), "__dict__", {})
    # A namespace package has only a `__path__`, and a built-in module has neither attribute.
    path = package.get("__file__") or next(iter(package.get("__path__", ())), "")
    if name != "__main__" and (name in sys.builtin_module_names or path.startswith(_INSTALL_PATHS)):
        return [name, str(package.get("__version__", ""))]
    return None


def _iter_names(code: CodeType) -> Iterator[str]:
    """Yield the names that `code` and its nested functions read, or raise if they cannot be listed."""
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL" and instruction.argval in _DYNAMIC_LOOKUPS:
            raise pickle.PicklingError(f"{code.co_name} calls {instruction.argval}")
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_names(constant)
