"""Import of user code named on the command line. Saved models never reference code to import."""

import os
import sys
import traceback
from collections.abc import Callable, Mapping
from importlib import import_module
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from pyg_textgnn.settings import CODE_SETTINGS
from pyg_textgnn.utils.errors import InputError

imported_sources: set[str] = set()  # The arguments of all calls of `import_code`.


def import_code(source: str) -> ModuleType:
    """Import `file.py`, or a module, with its directory or the working directory on `sys.path`."""
    path = Path(source).resolve() if source.endswith(".py") or os.sep in source else None
    if path and not path.is_file():
        raise InputError(f"there is no file {source}: name a Python file or an importable module")
    if (directory := str(path.parent if path else Path.cwd())) not in sys.path:
        sys.path.append(directory)  # Appended last so that it shadows no installed package.
    imported_sources.add(source)
    try:
        return _import_file(path) if path else import_module(source)
    except Exception as error:
        lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
        location = f", line {lines[-1]}" if lines else ""
        raise InputError(f"cannot import {source}{location}: {type(error).__name__}: {error}") from error


def resolve_callable(name: str, flag: str) -> Callable[..., Any]:
    """Return the function or class that `file.py:name` or `module:name` refers to."""
    source, _, attribute = name.rpartition(":")
    if not source:
        raise InputError(f"{flag} must be file.py:name or module:name, not {name!r}")
    code: Callable[..., Any] | None = getattr(import_code(source), attribute, None)
    if not callable(code):
        raise InputError(f"{source} has no function or class {attribute!r}: check {flag}")
    return code


def resolve_code_settings(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Resolve the code settings in `flags`. A layer or readout name without a colon is a built-in one."""
    return {
        name: resolve_callable(value, f"--{name}") if ":" in value or name == "tokenizer" else value
        for name in CODE_SETTINGS
        if (value := flags.get(name)) is not None
    }


def import_plugins(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Import each `--plugin`, and return the resolved code settings."""
    for plugin in flags["plugins"]:
        import_code(plugin)
    return resolve_code_settings(flags)


def _import_file(path: Path) -> ModuleType:
    name = f"pyg_textgnn_plugin_{path.stem}"  # The bare name could shadow an imported module.
    if getattr(sys.modules.get(name), "__file__", None) != str(path):
        loader: Any = SourceFileLoader(name, str(path))
        spec: Any = spec_from_file_location(name, path, loader=loader)
        sys.modules[name] = module_from_spec(spec)
        loader.exec_module(sys.modules[name])
    return sys.modules[name]
