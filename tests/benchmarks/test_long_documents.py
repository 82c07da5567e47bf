import numpy as np
import pytest

from benchmarks import accuracy, long_documents
from benchmarks.corpora import Split
from benchmarks.needle_in_haystack import insert_into_filler


@pytest.mark.slow
def test_truncation_hides_trailing_evidence(corpora, tmp_path, capsys, quick_comparisons):
    argv = [str(corpora), "--out", str(tmp_path), "--corpora", "binary", "--seeds", "0"]
    accuracy.main([*argv, "--rows", "svm"])
    long_documents.main([*argv, "--rows", "windowed", "svm", "--tokens", "2", "all"])
    assert len(list(tmp_path.glob("corpora/binary/runs/*.npz"))) == 3
    capsys.readouterr()
    long_documents.main([*argv, "--tokens", "2", "--report"])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("| binary")]
    assert [(row[1], row[2] and float(row[2]) > 90, float(row[6]) > 90) for row in rows] == [
        ("windowed", "", True),
        ("svm", False, True),
    ]
    assert (tmp_path / "long_documents.png").exists()


def test_insert_into_filler_preserves_evidence_and_word_count():
    evidence, filler = Split(["oil rose"] * 20, np.arange(20)), Split(["x x x", "x"], np.zeros(2))
    haystack = insert_into_filler(evidence, filler, 7)
    assert {(text.count("x"), text.count("oil rose")) for text in haystack.texts} == {(7, 1)}
    assert len({text.index("oil") for text in haystack.texts}) > 3
    assert insert_into_filler(evidence, filler, 0).texts == evidence.texts
