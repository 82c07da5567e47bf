import shutil
import subprocess
import sys

import pytest

from pyg_textgnn.utils.cache import create_temporary_directory

KILLED_PROCESS_SCRIPT = """
import os
from pyg_textgnn.utils.cache import create_temporary_directory
with create_temporary_directory() as directory:
    (directory / "tokens").write_text("private")
    os._exit(0)
"""


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("PYG_TEXTGNN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_stale_directories_are_removed_and_locked_ones_kept(cache_directory):
    with create_temporary_directory() as locked_directory:
        (cache_directory / "fit-results").mkdir()
        subprocess.run([sys.executable, "-c", KILLED_PROCESS_SCRIPT], check=True)
        assert locked_directory.is_dir() and len(list(cache_directory.glob("*/tokens"))) == 1
        with create_temporary_directory():
            assert locked_directory.is_dir() and not list(cache_directory.glob("*/tokens"))
    assert list(cache_directory.iterdir()) == [cache_directory / "fit-results"]


def test_failed_removal_is_retried_by_the_next_call(cache_directory, monkeypatch):
    with monkeypatch.context() as patch:  # As on Windows, while its files are mapped.
        patch.setattr(shutil, "rmtree", lambda *_, **__: None)
        with create_temporary_directory() as stale_directory:
            pass
    assert stale_directory.is_dir()
    with pytest.raises(KeyboardInterrupt), create_temporary_directory():
        raise KeyboardInterrupt
    assert not list(cache_directory.iterdir())
