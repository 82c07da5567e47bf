import csv
import io
import sys
from pathlib import Path

import pytest

from pyg_textgnn import TextGNNClassifier
from pyg_textgnn.cli import inference
from pyg_textgnn.estimators import TextClassifier
from pyg_textgnn.io import Row


def test_predictions_match_estimator_in_order(run, monkeypatch):
    monkeypatch.setattr(inference, "MAX_BATCH_ROWS", 2)
    texts = ["spy agent", "", "goal team", "🙂", "unheard of"]
    Path("new.csv").write_text("text,story\n" + "".join(f"goal,{text}\n" for text in texts), "utf-8")
    lines, classifier = run("predict model new.csv").lines, TextClassifier.load("model")
    assert [line["label"] for line in lines] == classifier.predict(texts).tolist()
    assert [line["probability"] for line in lines] == pytest.approx(
        classifier.predict_proba(texts).max(axis=1)
    )
    assert (lines[0]["label"], lines[2]["label"]) == ("007", "体育")


def test_standard_input_and_top_labels(run, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"goal team\nspy agent\n")))
    lines = run("predict model - --top-k 5").lines
    assert [[entry["label"] for entry in line["top"]] for line in lines] == [["体育", "007"], ["007", "体育"]]
    assert sum(entry["probability"] for entry in lines[0]["top"]) == pytest.approx(1)


def test_output_table_keeps_input_columns(run):
    assert run("predict model test.csv --out out.csv --top-k 2").out == ""
    rows = list(csv.DictReader(Path("out.csv").read_text("utf-8-sig").splitlines()))
    assert [row["subject"] for row in rows] == [f"te{i}" for i in range(6)]
    assert all(row["desk"] == row["predicted_label"] != row["predicted_top2_label"] for row in rows)


def test_model_saves_headerless_layout(run):
    for name in ("train", "test"):
        rows = Path(f"{name}.csv").read_text("utf-8").splitlines()[1:]
        Path(f"{name}.txt").write_text("\n".join(rows), "utf-8")
    run("train train.txt --out numbered --no-header --text-column 2 --label-column 3 --epochs 2")
    for name in ("test.txt", "plain_test.csv"):
        assert [line["label"] for line in run(f"predict numbered {name}").lines] == ["007", "体育"] * 3
    assert run("evaluate numbered test.txt --json").lines[0]["accuracy"] == 1


def test_batches_are_bounded_and_lazy():
    rows = iter(
        [Row("", {"text": "a" * (inference.MAX_BATCH_CHARACTERS // 2)}, "")] * 3 + [Row("", {}, "")] * 2000
    )
    batches = inference._iter_batches(rows)
    assert [len(next(batches)), len(next(batches))] == [2, inference.MAX_BATCH_ROWS]
    assert len(list(rows)) == 2001 - inference.MAX_BATCH_ROWS


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("predict absent test.csv", "not a model directory"),
        ("predict model absent.csv", "absent.csv"),
        ("predict model test.csv --text-column nope", "'nope'"),
        ("predict model test.csv --out out.doc", ".csv"),
        ("predict model test.csv --device tpu", "device"),
    ],
)
def test_bad_input(run_failing_command, command, words):
    assert words in run_failing_command(command)


@pytest.mark.parametrize("options", ["", "--format folder"])
def test_file_in_input_directory_is_not_overwritten(run_failing_command, tmp_path, options):
    (tmp_path / "parts").mkdir()
    for name in ("train", "test"):
        (tmp_path / f"{name}.csv").rename(tmp_path / "parts" / f"old_{name}.csv")
    assert "is the input" in run_failing_command(f"predict model parts --out parts/old_test.csv {options}")


@pytest.mark.parametrize("metadata", [["a note"], {"layout": "A4"}], ids=str)
def test_user_metadata_is_not_read_as_schema(run, metadata):
    model = TextGNNClassifier.load("model")
    model.metadata_ = metadata
    model.save("model")
    assert [line["label"] for line in run("predict model plain_test.csv").lines] == ["007", "体育"] * 3
