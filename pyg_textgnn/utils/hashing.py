"""Cache keys, derived from the data, this package's source, and the `cache_key` of user code."""

import pickle
import sys
from functools import cache
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from uuid import uuid4

import xxhash

from pyg_textgnn.utils.cache import is_temporary_directory

_PACKAGE = Path(__file__).parents[1]
_TOKENIZER_DEPENDENCIES = ("regex", "rjieba", "nltk", "numpy")


def compute_fingerprint(*values: Any) -> str | None:
    """Return a hex digest of `values`, or `None` if they cannot be pickled. Code is hashed by name."""
    digest = xxhash.xxh3_128(_hash_source_code())
    # pickle only streams the values into the digest. Nothing is stored or unpickled.
    pickler = pickle.Pickler(SimpleNamespace(write=digest.update), protocol=4)
    pickler.fast = True  # Without memoization, equal values give equal bytes.
    try:
        pickler.dump(values)
    except Exception:  # A record's field may be any object, and pickling one may raise anything.
        return None
    return digest.hexdigest()


def get_code_key(code: Any) -> str | None:
    """Return the cache key of a user's function or object, or `None` if it has no `cache_key`."""
    key = getattr(code, "cache_key", None)
    name = getattr(code, "__qualname__", type(code).__qualname__)
    return None if key is None else f"{name} {key}"


def make_temporary_key(cache: Path) -> str | None:
    """Return a random key for code without one if `cache` is temporary, and otherwise `None`."""
    return uuid4().hex if is_temporary_directory(cache) else None


def format_cache_warning(description: str) -> str:
    """Format the warning that the code named by `description` cannot be cached without a `cache_key`."""
    return (
        f"{description} has no cache_key, so its results are recomputed and kept in memory. "
        'To cache them, set its attribute cache_key = "1", and change that whenever you edit it.'
    )


@cache
def _hash_source_code() -> bytes:
    """Hash this package and the dependencies that affect tokens, so that an upgrade invalidates the cache."""
    files = sorted(_PACKAGE.rglob("*.py"))  # All files, so that moving a module cannot exclude it.
    versions = [sys.version, *map(version, _TOKENIZER_DEPENDENCIES)]
    return xxhash.xxh3_128_digest(repr(versions).encode() + b"".join(map(Path.read_bytes, files)))
