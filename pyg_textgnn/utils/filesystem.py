"""Atomic file writes and lock files."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

TEMPORARY_SUFFIX = r"(\.\w{8})?\.partial"  # A regular expression for the suffix of temporary files.


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path` with `content`. After a crash or a full disk, the previous file is intact."""
    # A unique temporary file per call keeps concurrent writes from interleaving.
    temporary_path = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def acquire_file_lock(path: Path, wait: bool = True) -> Iterator[None]:
    """Lock `path` exclusively across threads and processes, and remove the file on release.

    A killed process leaves the file behind, but its lock is released.

    Raises:
        filelock.Timeout: If the lock is held and `wait` is `False`.
    """
    while True:
        with path.open("ab") as file, FileLock(path, timeout=-1 if wait else 0):
            # The previous holder unlinks the file, and a lock on an unlinked file excludes no one.
            try:
                if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    continue
            except FileNotFoundError:
                continue
            file.close()
            try:
                yield
            finally:
                with suppress(OSError):  # Windows cannot unlink an open file; filelock does so on release.
                    path.unlink()
            return
