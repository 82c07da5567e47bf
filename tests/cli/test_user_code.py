from pathlib import Path

import pytest

from pyg_textgnn.estimators import TextClassifier
from pyg_textgnn.graph.edge_type import EDGE_TYPES

CODE = """
from torch_geometric.nn import SAGEConv
from pyg_textgnn import Edges, register_edge_type

@register_edge_type
def ends(document):
    return Edges([0], [len(document.tokens) - 1])

def letters(text):
    return list(text)

def layer(channels):
    return SAGEConv(channels, channels)
"""
TRAIN = "train plain_train.csv --out model --epochs 1"


@pytest.mark.parametrize("plugin", ["my_edges.py", "my_edges"])
def test_plugin_edge_type_requires_plugin_flag(run, run_failing_command, plugin):
    Path("my_edges.py").write_text(CODE)
    run(f"{TRAIN} --plugin {plugin} --edges ends,passage")
    edge_type = EDGE_TYPES.pop("ends")
    assert "--plugin" in run_failing_command("predict model plain_test.csv")
    assert "ends" not in EDGE_TYPES
    Path("moved.py").write_text(CODE)
    assert len(run("predict model plain_test.csv --plugin moved.py").lines) == 6
    assert EDGE_TYPES["ends"] is not edge_type


def test_custom_tokenizer_and_layer_are_required_on_load(run, run_failing_command):
    Path("tokenize.py").write_text(CODE)  # The name of a standard module, which must stay as it is.
    tokenizer, conv = "--tokenizer tokenize.py:letters", "--conv tokenize.py:layer"
    assert "--tokenizer" in run_failing_command(f"predict model test.csv {tokenizer}")
    run(f"{TRAIN} {tokenizer} {conv}")
    assert "--tokenizer file.py:name" in run_failing_command(f"predict model plain_test.csv {conv}")
    assert "--conv file.py:name" in run_failing_command(f"predict model plain_test.csv {tokenizer}")
    assert len(run(f"predict model plain_test.csv {tokenizer} {conv}").lines) == 6


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--plugin absent.py", "no file absent.py"),
        ("--plugin absent", "No module named 'absent'"),
        ("--plugin broken.py", "broken.py, line 2: ZeroDivisionError"),
        ("--tokenizer split", "file.py:name"),
        ("--tokenizer shlex:absent", "no function or class 'absent'"),
    ],
)
def test_code_that_cannot_be_imported(run_failing_command, flags, words):
    Path("broken.py").write_text("\n1 / 0\n")
    assert words in run_failing_command(f"{TRAIN} {flags}")


def test_pyg_layer_needs_no_plugin(run):
    run(f"{TRAIN} --conv GATConv")
    assert len(run("predict model plain_test.csv").lines) == 6
    assert "GATConv" in str(TextClassifier.load("model").network_)
