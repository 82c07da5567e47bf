import inspect
import json
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

from pyg_textgnn.graph import check_edge_type
from pyg_textgnn.graph.edge_type import EDGE_TYPES

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run_example(capsys):
    """Yield a function that runs an example, and returns its globals and the accuracies that it printed."""

    def run_example(name):
        example_globals = runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return example_globals, list(map(float, re.findall(r"accuracy .*: (\S+)", capsys.readouterr().out)))

    registered = dict(EDGE_TYPES)
    with torch.random.fork_rng([]):
        yield run_example
    EDGE_TYPES.clear()
    EDGE_TYPES.update(registered)


@pytest.mark.slow
def test_custom_edge_type_example_improves_accuracy(run_example):
    example_globals, (accuracy_without_edges, accuracy_with_edges) = run_example("custom_edge_type.py")
    assert accuracy_without_edges < 0.65
    assert accuracy_with_edges > 0.95
    assert len(inspect.getsourcelines(example_globals["negation"])[0]) <= 15
    check_edge_type(example_globals["negation"], example_globals["texts"][:5])


@pytest.mark.slow
def test_pyg_loop_example_converges(run_example):
    assert run_example("plain_pyg_loop.py")[1][-1] > 0.95


@pytest.mark.slow
def test_texting_example_converges(run_example, tmp_path, monkeypatch):
    rows = [{"text": f"the {word} film {i}", "label": word} for i in range(60) for word in ("good", "bad")]
    for split, part in (("train", rows[:100]), ("test", rows[100:])):
        (tmp_path / "corpus").mkdir(exist_ok=True)
        (tmp_path / "corpus" / f"{split}.jsonl").write_text("\n".join(map(json.dumps, part)))
    (tmp_path / "vectors.txt").write_text("the 0 0 1 1\nfilm 0 0 -1 1\ngood 1 1 0 0\nbad -1 -1 0 0\n")
    monkeypatch.setattr(
        sys, "argv", ["texting.py", str(tmp_path / "corpus"), str(tmp_path / "vectors.txt"), "5"]
    )
    assert run_example("texting.py")[1] == [1]
