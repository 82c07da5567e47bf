from pathlib import Path

import pytest

PLUGIN = """
from pyg_textgnn import Edges, register_edge_type

@register_edge_type
def back(document):
    return Edges(len(document) - 1, 0)
"""


def test_draw_uses_saved_text_column(run):
    run("draw model test.csv --row 2 --out graph.svg")
    picture = Path("graph.svg").read_text("utf-8")
    assert "tokens: 9, nodes: 10" in picture
    assert "sequential (16)" in picture


def test_flags_and_plugins_describe_a_graph_without_a_model(run):
    Path("mine.py").write_text(PLUGIN)
    Path("rows.csv").write_text('text,aspect\nfirst row,\n请 a b c,"[0, 1]"\n', "utf-8")
    run("draw rows.csv --plugin mine.py --edges back --features mark:aspect --window 3 --row 2 --out a.svg")
    picture = Path("a.svg").read_text("utf-8")
    assert "back: b → 请" in picture
    assert "back: c → a" in picture
    assert picture.count("#ffe98a") == 1


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ("model test.csv --edges window", "omit --edges"),
        ("model test.csv --row 7", "ends at row 6: lower --row"),
        ("plain_test.csv --conv GATConv", "omit --conv"),
        ("plain_test.csv --start 9", "lower --start"),
        ("plain_test.csv --stride 2", "--window"),
    ],
)
def test_invalid_options_are_rejected(run_failing_command, arguments, advice):
    assert advice in run_failing_command(f"draw {arguments} --out graph.svg")
