import subprocess
import sys
import threading

import numpy as np
import pytest

from pyg_textgnn.text import Tokenizer
from pyg_textgnn.utils import hashing
from pyg_textgnn.utils.hashing import compute_fingerprint


def test_fingerprints_are_equal_only_for_equal_data():
    word = "a" * 50
    assert compute_fingerprint([word, word]) == compute_fingerprint([word, "".join(word)])
    values = [1, "1", 1.0, [1], [[1]], {"a": 1}, {"a": 2}, np.ones(1), np.ones(1, int), None]
    assert len(set(map(compute_fingerprint, values))) == len(values)


def test_unpicklable_data_has_no_fingerprint():
    assert compute_fingerprint({"field": threading.Lock()}) is None


@pytest.mark.slow
def test_fingerprint_is_stable_across_processes():
    code = "from pyg_textgnn.utils.hashing import *; print(compute_fingerprint({'a': [1, 'b']}))"
    hashing._hash_source_code.cache_clear()  # Another test may have filled it with a patched sys.version.
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed.strip() == compute_fingerprint({"a": [1, "b"]})


def test_tokenizer_function_is_cached_only_by_its_key(tmp_path, caplog):
    def get_words(separator, key):
        def split(text):
            return text.split(separator)

        split.cache_key = key
        return Tokenizer(split=split).encode(["a-b+c"], tmp_path).words

    assert get_words("-", None) == ["a", "b+c"]
    assert "tokenizer function has no cache_key" in caplog.text
    assert not list(tmp_path.iterdir())
    assert get_words("-", "1") == get_words("+", "1") == ["a", "b+c"]
    assert get_words("+", "2") == ["a-b", "c"]


def test_fingerprint_covers_source_files_in_any_directory(tmp_path, monkeypatch):
    source = tmp_path / "any" / "scanner.py"
    source.parent.mkdir()
    monkeypatch.setattr(hashing, "_PACKAGE", tmp_path)
    monkeypatch.setattr(hashing, "_hash_source_code", hashing._hash_source_code.__wrapped__)
    source.write_text("a = 1")
    before = compute_fingerprint("data")
    source.write_text("a = 2")
    assert compute_fingerprint("data") != before
