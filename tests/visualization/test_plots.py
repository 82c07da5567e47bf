from pathlib import Path

import matplotlib
import numpy as np
import pytest

from pyg_textgnn import InputError
from pyg_textgnn.visualization import plots

pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # Such as that of a missing glyph.


def get_row_labels(figure):
    return [label.get_text() for label in figure.axes[0].get_yticklabels()]


def test_learning_curves_show_the_history():
    history = [{"epoch": n, "loss": 1 / n, "val_loss": 2 / n, "val_score": n / 4} for n in (1, 2)]
    lines = [line for axes in plots.plot_learning_curves(history).axes for line in axes.lines]
    assert [list(line.get_ydata()) for line in lines] == [[1, 0.5], [2, 1], [0.25, 0.5]]
    assert len(plots.plot_learning_curves([{"epoch": 1, "loss": 1.0}]).axes) == 1


def test_rows_are_true_classes_and_absent_classes_are_omitted():
    figure = plots.plot_confusion_matrix(np.array([[3, 0, 1], [0, 0, 0], [0, 0, 2]]), ["a", "absent", 7])
    assert get_row_labels(figure) == ["a", "7"]
    assert figure.axes[0].images[0].get_array().tolist() == [[0.75, 0.25], [0, 1]]
    cells = {text.get_position(): text.get_text() for text in figure.axes[0].texts}
    assert cells == {(0, 0): "3", (1, 0): "1", (1, 1): "2"}


@pytest.mark.parametrize(("suffix", "start"), [("png", b"\x89PNG"), ("svg", b"<?xml"), ("PDF", b"%PDF")])
def test_labels_are_literal_and_rcparams_are_unchanged(tmp_path, suffix, start):
    before, labels = matplotlib.rcParams.copy(), [r"$\nope{$", "$5 to $10"]
    figure = plots.plot_confusion_matrix(np.eye(2, dtype=int), labels)
    plots.save_figure(figure, tmp_path / f"matrix.{suffix}")
    assert get_row_labels(figure) == labels
    assert (tmp_path / f"matrix.{suffix}").read_bytes().startswith(start)
    assert dict.items(matplotlib.rcParams) == dict.items(before)


def test_label_uses_fallback_font_or_placeholder(tmp_path, monkeypatch, caplog):
    stix = str(Path(matplotlib.get_data_path(), "fonts/ttf/STIXGeneral.ttf"))
    monkeypatch.setattr(plots, "findSystemFonts", lambda: [stix])
    figure = plots.plot_confusion_matrix(np.eye(3, dtype=int), ["a", "𝒜", "体育"])
    plots.save_figure(figure, tmp_path / "matrix.png")
    assert get_row_labels(figure) == ["a", "𝒜", "#3"]
    assert figure.axes[0].get_yticklabels()[1].get_fontproperties().get_file() == stix
    assert "#3 for '体育'" in caplog.text


@pytest.mark.slow
def test_the_labels_of_90_classes_do_not_overlap():
    figure = plots.plot_confusion_matrix(np.eye(90, dtype=int), [f"topic {i}" for i in range(90)])
    boxes = [label.get_window_extent() for label in figure.axes[0].get_yticklabels()]
    assert [box.count_overlaps(boxes) for box in boxes] == [1] * 90


def test_too_many_classes_are_rejected():
    with pytest.raises(InputError, match="301"):
        plots.plot_confusion_matrix(np.eye(301, dtype=int), range(301))
