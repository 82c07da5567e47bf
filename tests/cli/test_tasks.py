import csv
import json
import random
from pathlib import Path

import openpyxl
import pytest

from pyg_textgnn import TextGNNRegressor
from pyg_textgnn.estimators import TextEstimator
from pyg_textgnn.storage.checkpoint import Checkpoint
from tests.cli.conftest import write_table

OPTIONS = {
    "score": "--task regression",
    "scores": "--task regression --label-column stars --label-column price",
    "pairs": "--pair-column claim --label-column stars",
    "scored_pairs": "--task regression --pair-column claim --label-column price",
    "spans": "--task spans --span-column mentions",
}
TRAIN_FLAGS = "--epochs 2 --hidden-channels 8"


@pytest.fixture(autouse=True)
def rows():
    rng = random.Random(0)
    rows = [["text", "claim", "stars", "price", "mentions"]]
    for row in range(30):
        words = rng.choices(["good", "poor"], k=4)
        mentions = [[5 * i, 5 * i + 4, word.upper()] for i, word in enumerate(words)]
        text = " ".join([*words, *(f"w{rng.randrange(999)}" for _ in range(5))])
        rows.append(
            [text, f"claim {row}", 1 + row % 3, f"{rng.random():.5f}".replace(".", ","), json.dumps(mentions)]
        )
    write_table("data.csv", rows)
    return rows


@pytest.mark.parametrize("name", OPTIONS)
def test_every_command_accepts_the_model(run, name):
    summary = run(f"train data.csv --test data.csv --out new {TRAIN_FLAGS} {OPTIONS[name]}").out
    [report] = run("evaluate new data.csv --json --plot plot.png").lines
    assert (f"r2 {report['r2']:.4g}" if "r2" in report else f"accuracy {report['accuracy']:.2%}") in summary
    assert run("evaluate new data.csv").out
    assert Path("plot.png").read_bytes().startswith(b"\x89PNG")

    predictions = run("predict new data.csv").lines
    assert len(predictions) == 30
    for suffix in ("csv", "xlsx", "jsonl"):
        run(f"predict new data.csv --out out.{suffix}")
    table = list(csv.DictReader(Path("out.csv").read_text("utf-8-sig").splitlines()))
    assert list(next(openpyxl.load_workbook("out.xlsx").active.values)) == list(table[0])
    first = json.loads(Path("out.jsonl").read_text().splitlines()[0])
    assert {key: first[f"predicted_{key}"] for key in predictions[0]} == predictions[0]
    if name == "scores":
        assert list(table[0])[5:] == ["predicted_stars", "predicted_price", "predicted_stars_rounded"]
        assert float(table[0]["predicted_price"]) == predictions[0]["scores"]["price"]
        assert run("evaluate new data.csv --json --label-column price --label-column stars").lines == [report]
    elif name == "spans":
        spans = json.loads(table[0]["predicted_spans"])
        assert [(span["start"], span["end"]) for span in spans] == [(0, 4), (5, 9), (10, 14), (15, 19)]
        arguments = "--span-column predicted_spans --label-column predicted_spans"
        assert run(f"evaluate new out.xlsx --json {arguments}").lines[0]["accuracy"] == 1

    run("explain new data.csv --limit 2 --out page.html" + " --label price" * (name == "scores"))
    assert "good" in Path("page.html").read_text("utf-8")
    assert run("trace new data.csv --limit 1").out
    run("draw new data.csv --out graph.svg")
    assert ("shared_word" in Path("graph.svg").read_text("utf-8")) == ("pairs" in name)


def test_predicted_scores_equal_the_estimator(run, run_failing_command, rows):
    run(f"train data.csv --out new {TRAIN_FLAGS} {OPTIONS['score']}")
    regressor = TextGNNRegressor.load("new")
    scores = regressor.predict([row[0] for row in rows[1:]])
    expected = [{"score": a, "rounded": b} for a, b in zip(scores, regressor.decide(scores), strict=True)]
    assert run("predict new data.csv").lines == expected
    assert "omit --top-k" in run_failing_command("predict new data.csv --top-k 2")


@pytest.mark.parametrize("name", ["scores", "pairs", "spans"])
def test_resumed_run_equals_uninterrupted_run(run, monkeypatch, name):
    command = f"train data.csv {TRAIN_FLAGS} {OPTIONS[name]}"
    run(f"{command} --out expected")
    save = Checkpoint.write

    def save_and_interrupt(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "write", save_and_interrupt)
        run(f"{command} --out new", 130)
    assert "resum" in run(f"{command} --out new --resume").err.lower()
    assert run("predict new data.csv").lines == run("predict expected data.csv").lines


@pytest.mark.usefixtures("quick_comparisons")
@pytest.mark.parametrize(
    ("name", "baseline", "metric"),
    [("scored_pairs", "ridge", "spearman"), ("pairs", "svm", "macro_f1"), ("spans", "svm", "weighted_f1")],
)
def test_compare_accepts_the_task(run, name, baseline, metric):
    flags = (
        f"--baselines {baseline} --metric {metric} --seeds 1 --folds 2 --json {TRAIN_FLAGS} {OPTIONS[name]}"
    )
    [results] = run(f"compare data.csv --out results --variant= {flags}").lines
    assert results["metric"].lower() == metric.replace("_", "-")
    assert [variant["name"] for variant in results["variants"]] == ["default", baseline]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--label-column price", "--task regression"),
        ("--label-column price --label-column stars", "--task regression"),
        ("--label-column mentions", "--task spans"),
        ("--label-column stars --span-column mentions", "--task spans"),
        ("--task regression --label-column claim", "line 2: the score 'claim 0'"),
        ("--task regression --model han", "--model han does not take --task regression"),
    ],
)
def test_labels_of_another_task_are_rejected(run_failing_command, flags, message):
    assert message in run_failing_command(f"train data.csv --out new {flags}")


def test_ratings_stay_classes(run):
    run(f"train data.csv --out new {TRAIN_FLAGS} --label-column stars")
    assert TextEstimator.load("new").classes_.tolist() == ["1", "2", "3"]


def test_estimator_errors_name_the_line(run):
    write_table(
        "sentences.csv",
        [["text", "label"], ["Skipped.", ""], ["One. Two.", '["a", "b"]'], ["One.", '["a", "b"]']],
    )
    assert "sentences.csv, line 4" in run("train sentences.csv --out new --task spans", 1).err
    write_table("pairs.csv", [["text", "text_pair"], ["spy", ""], ["spy", "agent"]])
    assert "pairs.csv, line 3" in run("predict model pairs.csv", 1).err
