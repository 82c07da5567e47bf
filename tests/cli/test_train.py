import errno
import inspect
import json
import sys
from pathlib import Path

import pytest

from pyg_textgnn import HANClassifier, TextGNNClassifier
from pyg_textgnn.cli.train import train
from pyg_textgnn.estimators import TextClassifier
from pyg_textgnn.io import CORPORA
from pyg_textgnn.storage import model_directory

TRAIN = "train plain_train.csv --out model --epochs 2"


def test_train_logs_data_summary_and_prints_test_accuracy(run):
    with open("plain_train.csv", "a") as file:
        file.write("Spy  agent,007\nno label here,\n")
    with open("plain_test.csv", "a") as file:
        file.write("spy agent,007\nspy agent,007\n")
    result = run("train plain_train.csv --test plain_test.csv --out new/m --epochs 2")
    assert result.out == "test accuracy 100.00%, macro-F1 100.00% (8 documents)\n"
    assert "41 documents in 2 classes" in result.err
    assert "1 of 42 rows" in result.err
    assert "2 of 8 test texts also occur in training" in result.err
    assert Path("new/m/learning_curves.png").read_bytes().startswith(b"\x89PNG")
    assert [path.name for path in Path("new").iterdir()] == ["m"]


@pytest.mark.slow
def test_validation_and_quiet_flags(run):
    assert "40 to train on and 6 to validate on" in run(f"{TRAIN} --val plain_test.csv").err
    assert run(f"{TRAIN} --quiet") == (0, "", "")


def test_float_labels_match_and_overlap_is_reported(run):
    table = Path("plain_train.csv").read_text("utf-8")
    Path("integers.csv").write_text(table.replace("007", "1").replace("体育", "2"))
    Path("floats.csv").write_text(table.replace("007", "1.0").replace("体育", "2.0"))
    result = run("train integers.csv --val floats.csv --test floats.csv --out new --epochs 1")
    assert "40 of 40 validation texts also occur in training" in result.err
    assert "whole 100.00%" in result.err
    assert "test accuracy 100.00%" in result.out


def test_a_missing_extra_leaves_no_checkpoint(run_failing_command, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_scatter", None)
    assert "--resume" not in run_failing_command(f"{TRAIN} --backend scatter --sweep none --quiet")


def test_empty_edge_list_is_rejected(run_failing_command):
    assert "at least one" in run_failing_command(f"{TRAIN} --edges=", 2)


def test_corpus_provides_test_split_and_groups(run, monkeypatch):
    def load_rows(split):
        size = 40 if split == "train" else 4
        return [{"text": f"w{i % 2} {i}", "label": i % 2, "group": i // 10} for i in range(size)]

    monkeypatch.setitem(CORPORA, "tiny", load_rows)
    result = run("train tiny --out model --epochs 1")
    assert result.out.endswith("(4 documents)\n")
    assert "30 to train on and 10 to validate on" in result.err


def test_every_setting_has_a_flag():
    settings = {
        *inspect.signature(TextGNNClassifier).parameters,
        *inspect.signature(HANClassifier).parameters,
    }
    assert settings - {parameter.name for parameter in train.params} == set()


def test_flags_reach_the_estimator(run):
    flags = "--edges window:2,passage --initial-gains passage=0.2 --class-weight 007=2,体育=1e-1 --seed 3"
    run(f"{TRAIN} {flags} --no-lexical --merge-words --lr 0.01")
    expected = TextGNNClassifier(
        edges=["window:2", "passage"],
        initial_gains={"passage": 0.2},
        class_weight={"007": 2, "体育": 0.1},
        random_state=3,
        lexical=False,
        merge_words=True,
        lr=0.01,
        epochs=2,
    )
    assert TextClassifier.load("model").get_params() == expected.get_params()


def test_han(run, run_failing_command):
    run(f"{TRAIN} --model han --max-sentences 3")
    assert HANClassifier.load("model").max_sentences == 3
    assert len(run("predict model plain_test.csv").lines) == 6
    assert "--conv" in run_failing_command("predict model plain_test.csv --conv GATConv")


def test_multilabel(run, run_failing_command):
    rows = [("spy", "a"), ("goal", "b"), ("spy goal", "a|b")]
    Path("tags.csv").write_text("text,tags\n" + "".join(f"{t} {i},{y}\n" for i in range(15) for t, y in rows))
    assert "--label-separator" in run_failing_command("train tags.csv --out model")
    assert (
        "micro-F1 100.00%"
        in run("train tags.csv --test tags.csv --out model --label-separator | --epochs 3").out
    )
    lines = run("predict model tags.csv").lines[:3]
    assert [sorted(line["labels"]) for line in lines] == [["a"], ["b"], ["a", "b"]]
    assert [len(line["probabilities"]) for line in lines] == [1, 1, 2]
    assert json.loads(run("evaluate model tags.csv --json").out)["micro_f1"] == 1
    run("predict model tags.csv --out out.csv")
    assert Path("out.csv").read_text("utf-8").splitlines()[3].split(",")[2] in ("a|b", "b|a")
    assert "one label" in run_failing_command("evaluate model tags.csv --confusion-matrix c.png")


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("train absent.csv --out model", "absent.csv"),
        ("train empty.csv --out model", "empty"),
        ("train one.csv --out model", "two classes"),
        ("train train.csv --out model --text-column story --label-column subject", "id column"),
        ("train plain_train.csv --out .", "not a model"),
        ("train plain_train.csv --out test.csv/m", "is a file"),
        (f"{TRAIN} --label-column nope", "'nope'"),
        (f"{TRAIN} --test absent.csv", "absent.csv"),
        (f"{TRAIN} --val absent.csv", "absent.csv"),
        (f"{TRAIN} --test lists.jsonl", "lists of labels"),
        (f"{TRAIN} --vectors absent.txt", "absent.txt"),
        (f"{TRAIN} --edges passage,nope", "no edge type 'nope'"),
        (f"{TRAIN} --hidden-channels 0", "--hidden-channels must be"),
        (f"{TRAIN} --seed -1", "--seed must be"),
        (f"{TRAIN} --preset nope", "--preset must be"),
        (f"{TRAIN} --keep nope", "nope"),
        (f"{TRAIN} --device tpu", "--device must be"),
        (
            f"{TRAIN} --model han --num-steps 2 --no-lexical",
            "--model han does not take --lexical, --num-steps",
        ),
        (f"{TRAIN} --max-sentences 2", "--model ggnn does not take --max-sentences"),
    ],
)
def test_invalid_input_fails_without_side_effects(run_failing_command, command, words):
    Path("empty.csv").touch()
    Path("one.csv").write_text("text,label\na,x\nb,x\n")
    Path("lists.jsonl").write_text('{"text": "a", "label": ["x", "y"]}\n')
    assert words in run_failing_command(command)


def test_a_loss_that_is_not_finite_leaves_no_checkpoint(run_failing_command):
    assert "--lr" in run_failing_command(f"{TRAIN} --lr 1e30 --quiet")


def test_full_disk_preserves_model_and_checkpoint(run, monkeypatch):
    def raise_disk_full(path, content):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = Path("model/model.json").read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(model_directory, "write_atomically", raise_disk_full)
        line = run(f"{TRAIN} --quiet", status=1).err
    assert line.startswith("Error: No space left on device; repeat the command with --resume")
    assert Path("model/model.json").read_bytes() == before
    assert "epoch 2" not in run(f"{TRAIN} --resume").err
    assert not Path("model.checkpoint").exists()


def test_the_model_is_saved_before_it_is_tested(run, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(TextClassifier, "evaluate", interrupt)
    run("train plain_train.csv --test plain_test.csv --out new --epochs 1", status=130)
    assert len(TextClassifier.load("new").history_) == 1


def test_model_saves_indicator_columns(run):
    rows = ["spy agent secret,1,0", "goal match team,0,1", "spy goal,1,1"] * 4
    Path("wide.csv").write_text("\n".join(["text,crime,sport", *rows]))
    Path("joined.csv").write_text("text,tags\nspy goal,\"['crime', 'sport']\"\nspy agent secret,crime")
    run("train wide.csv --out wide --label-column crime --label-column sport --epochs 2")
    for name, expected in {
        "wide.csv": {"crime": 8, "sport": 8},
        "joined.csv": {"crime": 2, "sport": 1},
    }.items():
        report = run(f"evaluate wide {name} --json").lines[0]
        assert {row["label"]: row["support"] for row in report["classes"]} == expected
        assert report["unseen_labels"] == []


def test_output_inside_input_directory_is_rejected(run_failing_command):
    for name in ("a", "b"):
        Path("classes", name).mkdir(parents=True)
        Path("classes", name, "1.txt").write_text(name)
    assert "inside classes" in run_failing_command("train classes --out classes/model --quiet")


def test_checkpoint_is_kept_if_output_directory_is_occupied(run, monkeypatch):
    save, notes = TextClassifier.save, Path("new/notes.txt")

    def save_too_late(self, directory):
        notes.parent.mkdir()
        notes.write_text("mine")
        save(self, directory)

    command = "train plain_train.csv --out new --epochs 1"
    with monkeypatch.context() as patch:
        patch.setattr(TextClassifier, "save", save_too_late)
        assert "; repeat the command with --resume" in run(command, status=1).err
    notes.unlink()
    assert "epoch 1" not in run(f"{command} --resume").err
    assert len(TextClassifier.load("new").history_) == 1


@pytest.mark.parametrize("flag", ["--val", "--test"])
def test_held_out_error_notes_shared_options(run_failing_command, flag):
    message = run_failing_command(
        f"train train.csv --text-column story --label-column desk {flag} plain_test.csv --out new"
    )
    assert f"the {flag} file must have DATA's format" in message


def test_label_spellings_merge_in_every_split(run):
    table = Path("plain_train.csv").read_text("utf-8").replace("007", "spy").replace("体育", "sport")
    Path("a.csv").write_text(table.replace(",spy", ",Spy.", 3))
    Path("b.csv").write_text(table.replace(",sport", ",SPORT"))
    result = run("train a.csv --val b.csv --test b.csv --out new --epochs 1")
    assert result.out.startswith("test accuracy 100.00%")
    assert (result.err.count("'Spy.' as 'spy'"), result.err.count("'SPORT' as 'sport'")) == (1, 2)
    assert run("evaluate new b.csv --json").lines[0]["unseen_labels"] == []
    run("train a.csv --out new --epochs 1 --keep-labels")
    assert TextClassifier.load("new").classes_.tolist() == ["Spy.", "sport", "spy"]
    assert run("evaluate new b.csv --json").lines[0]["unseen_labels"] == ["SPORT"]


def test_span_field_is_saved_with_the_model(run):
    Path("a.csv").write_text(
        "text,from,to,label\n" + "hot soup rude host,4,8,good\nhot soup rude host,14,18,bad\n" * 3
    )
    run("train a.csv --span-field aspect=from,to --features mark:aspect --out new --epochs 1")
    lines = run("predict new a.csv").lines
    expected = TextClassifier.load("new").predict_proba([{"text": "hot soup rude host", "aspect": [14, 18]}])
    assert lines[1]["probability"] == pytest.approx(expected.max())
