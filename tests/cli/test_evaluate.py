import json
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def mixed_labels_file(working_directory):
    Path("mixed.csv").write_text(
        "story,desk\nspy agent,007\nsecret spy,new\ngoal team,体育\nspy,007\n", "utf-8"
    )


def test_json(run):
    report = json.loads(run("evaluate model mixed.csv --json").out)
    assert (report["accuracy"], report["unseen_labels"]) == (0.75, ["new"])
    assert report["macro_f1"] == pytest.approx((0.8 + 1 + 0) / 3)


def test_table_and_confusion_matrix(run):
    result = run("evaluate model mixed.csv --confusion-matrix matrix.png")
    assert result.out.splitlines()[:6] == [
        "precision   recall       F1    support  label",
        "   66.67%  100.00%   80.00%          2  007",
        "  100.00%  100.00%  100.00%          1  体育",
        "    0.00%    0.00%    0.00%          1  new (not in training)",
        "",
        "accuracy 75.00%, macro-F1 60.00% (4 documents)",
    ]
    assert "count as errors: 'new'" in result.err
    assert Path("matrix.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("path", ["mixed.csv", "absent/matrix.png"])
def test_plot_path_is_validated_first(run_failing_command, path):
    assert f"--plot {path}" in run_failing_command(f"evaluate model mixed.csv --confusion-matrix {path}")
