import re
from pathlib import Path

import pytest

TEXT = "Old apple. Zebra road"


def parse_trace(clf):
    return dict(re.split(r"\s{2,}", line.strip(), maxsplit=1) for line in clf.trace([TEXT]).splitlines()[1:])


def test_graph_network_stages(get_classifier):
    clf = get_classifier("passage")
    stages, states = parse_trace(clf), clf.network_.node_states(clf.to_graph_(TEXT))
    assert stages["tokens"] == "5  ['old', 'apple', '.', 'zebra', 'road']"
    assert stages["nodes"] == "6: 5 words (1 unknown), 1 PASSAGE, 0 other virtual"
    assert stages["sequential edges"].startswith("8  0>1")
    assert stages["passage edges"].startswith("10  0>5")
    for step in (1, 2, 3):
        h = states[step]
        assert stages[f"step {step}"].split()[:6] == f"[6, 16] min {h.min():.3f} max {h.max():.3f}".split()


def test_han_stages(get_classifier):
    stages = parse_trace(get_classifier("han"))
    shapes = {"word GRU": "[5, 32]", "word attention": "[5]", "sentence GRU": "[2, 32]"}
    assert all(stages[name].startswith(shape) for name, shape in shapes.items())


@pytest.mark.parametrize("name", ["default", "han"])
def test_a_trace_ends_with_the_prediction(get_classifier, name):
    clf = get_classifier(name)
    assert parse_trace(clf)["probabilities"].split()[:2] == [
        "'fruit'",
        f"{clf.predict_proba([TEXT]).max():.3f}",
    ]


def test_documented_trace_has_current_rows_and_shapes(tmp_path, monkeypatch, capsys):
    page = (Path(__file__).parents[2] / "docs" / "explanations.md").read_text("utf-8")
    training_code, *_, trace_code = re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    (expected,) = re.findall(r"^```text\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    monkeypatch.chdir(tmp_path)
    namespace = {}
    exec(training_code, namespace)
    capsys.readouterr()
    exec(trace_code, namespace)

    def mask_floats(trace):
        return re.sub(r" *-?\d+\.\d+", " FLOAT", trace)

    assert mask_floats(capsys.readouterr().out) == mask_floats(expected)
