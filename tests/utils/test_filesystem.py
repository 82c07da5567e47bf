import errno
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from filelock import Timeout

from pyg_textgnn.utils.filesystem import acquire_file_lock, write_atomically


def test_write_creates_and_replaces(tmp_path):
    for content in (b"a long first version", b"short"):
        write_atomically(tmp_path / "file", content)
        assert [path.read_bytes() for path in tmp_path.iterdir()] == [content]


def test_full_disk_preserves_the_previous_file(tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_atomically(tmp_path / "file", b"old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        write_atomically(tmp_path / "file", b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_concurrent_writes_do_not_interleave(tmp_path, monkeypatch):
    def write_concurrently(descriptor):
        monkeypatch.undo()
        write_atomically(tmp_path / "file", b"2")

    monkeypatch.setattr(os, "fsync", write_concurrently)
    write_atomically(tmp_path / "file", b"first")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"first"]


def test_lock_is_exclusive_although_its_file_is_unlinked(tmp_path):
    holders, counts = [], []

    def acquire_lock(_):
        with suppress(Timeout), acquire_file_lock(tmp_path / "lock", wait=False):
            holders.append(1)
            time.sleep(1e-4)
            counts.append(len(holders))
            holders.pop()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(acquire_lock, range(400)))
    assert set(counts) == {1}
    assert not list(tmp_path.iterdir())
