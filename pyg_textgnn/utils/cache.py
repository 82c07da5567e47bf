"""The on-disk cache of downloads, tokenized corpora and encoder states."""

import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from pyg_textgnn.utils.filesystem import acquire_file_lock

_TEMPORARY_GLOB = f"fit-{'?' * 32}"


def get_cache_root() -> Path:
    """Return `PYG_TEXTGNN_CACHE` if it is set, and otherwise the user's cache directory."""
    return Path(os.environ.get("PYG_TEXTGNN_CACHE") or user_cache_path("pyg_textgnn"))


def ensure_cache_directory(directory: Path, fill: Callable[[Path], None]) -> Path:
    """Return `directory`. If it does not exist, call `fill` with a path to write its contents.

    The directory is created by an atomic rename, and a lock makes concurrent callers wait for one writer.
    """
    if not directory.is_dir():
        directory.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{directory}.lock"):
            if not directory.is_dir():
                temporary_path = directory.with_name(f"{directory.name}.partial")
                shutil.rmtree(temporary_path, ignore_errors=True)  # Left by a killed process.
                temporary_path.mkdir()
                try:
                    fill(temporary_path)
                    temporary_path.rename(directory)
                finally:
                    shutil.rmtree(temporary_path, ignore_errors=True)
    return directory


def is_temporary_directory(directory: Path) -> bool:
    """Return whether `directory` comes from `create_temporary_directory`, so that it is never reused."""
    return directory.match(_TEMPORARY_GLOB)


@contextmanager
def create_temporary_directory() -> Iterator[Path]:
    """Create a directory in the cache, and remove it when the context exits.

    A killed process cannot remove its directory, and Windows cannot remove a memory-mapped file. Each call
    therefore also removes the stale directories, whose lock is not held.
    """
    root = get_cache_root()
    root.mkdir(parents=True, exist_ok=True)
    for name in {path.stem for path in root.glob(f"{_TEMPORARY_GLOB}*")}:
        # `filelock.Timeout` is an OSError.
        with suppress(OSError), acquire_file_lock(root / f"{name}.lock", wait=False):
            shutil.rmtree(root / name)

    directory = root / f"fit-{uuid.uuid4().hex}"
    with acquire_file_lock(directory.with_suffix(".lock")):
        try:
            directory.mkdir(mode=0o700)  # It will contain the user's texts.
            yield directory
        finally:
            shutil.rmtree(directory, ignore_errors=True)
