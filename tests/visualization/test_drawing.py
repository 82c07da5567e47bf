from xml.etree import ElementTree

import pytest

from pyg_textgnn import Edges, InputError, TextToGraph, draw
from pyg_textgnn.features.nodes import NodeFeatures

SVG = "{http://www.w3.org/2000/svg}"


def render_record(record, edges, start=0, limit=100, **options):
    to_graph = TextToGraph(edges, **options).fit([record])
    return ElementTree.fromstring(draw(to_graph, record, start, limit)._repr_svg_())


def extract_titles(root):
    """Return the distinct tooltips of the nodes and of the edges."""
    titles = dict.fromkeys(title.text for title in root.iter(f"{SVG}title"))
    nodes = [title.partition(": ")[2] for title in titles if title.startswith("node ")]
    return nodes, sorted(title for title in titles if not title.startswith("node "))


def extract_texts(root):
    return [text.text for text in root.iter(f"{SVG}text")]


def test_every_node_and_edge_is_drawn():
    root = render_record("Go! Now", ["sequential", "sentence", lambda document: Edges([2, 0], 0)])
    nodes, edges = extract_titles(root)
    assert nodes == ["go", "!", "now", "sentence", "sentence", "PASSAGE"]
    assert edges == [
        "lambda: go → go",
        "lambda: now → go",
        "sentence_next: sentence ↔ sentence",
        "sentence_passage: sentence ↔ PASSAGE",
        "sentence_word: ! ↔ sentence",
        "sentence_word: go ↔ sentence",
        "sentence_word: now ↔ sentence",
        "sequential: ! ↔ now",
        "sequential: go ↔ !",
    ]
    assert {"tokens: 3, nodes: 6, edges: 18", "sequential (4)", "lambda (2)"} <= set(extract_texts(root))


def test_labels_weights_and_marks_are_drawn():
    record = {"text": "a b", "arcs": [[[2, 3], [0, 1], "det"]], "arcs_weights": [0.5], "aspect": [2, 3]}
    to_graph = TextToGraph(["spans:arcs:weighted"]).fit([record])
    to_graph.sources.append(NodeFeatures(["mark:aspect"], to_graph).learn([record]))
    root = ElementTree.fromstring(draw(to_graph, record).svg)
    assert extract_titles(root)[1] == ["arcs: b → a, det, weight 0.5"]
    assert {"det", "arcs_reverse (1, reversed, not drawn)"} <= set(extract_texts(root))
    fills = {group[0].text: group[1].get("fill") for group in root.iter(f"{SVG}g")}
    assert fills["node 0: a"] == "#fff" != fills["node 1: b"]


def test_user_text_is_escaped():
    tokens = ["</text><script>alert(1)</script>", "a&b", "\x01\ud800", "重启"]
    record = {"tokens": tokens, "<a>": [[[0, 1], [1, 2], '"><img>']]}
    root = render_record(record, ["spans:<a>"])
    assert {element.tag.removeprefix(SVG) for element in root.iter()} == {
        "svg",
        "rect",
        "text",
        "path",
        "g",
        "title",
    }
    assert extract_titles(root)[0] == [tokens[0], "a&b", "\ufffd\ufffd", "重启", "PASSAGE"]
    assert '"><img>' in extract_texts(root)


def test_windows_and_merged_words_are_drawn():
    root = render_record("a a b c", ["passage"], window=3, stride=3, merge_words=True)
    assert extract_titles(root)[0] == ["a", "b", "PASSAGE", "a", "b", "c", "PASSAGE"]
    assert {"window 1", "window 2"} <= set(extract_texts(root))


def test_long_text_is_drawn_as_wrapped_subgraph():
    root = render_record(" ".join(f"W{i}!" for i in range(5000)), ["sentence"], start=2000, limit=60)
    nodes = extract_titles(root)[0]
    assert [node for node in nodes if node[0] == "w"] == [f"w{i}" for i in range(1000, 1030)]
    assert nodes.count("sentence") == 30
    assert "Shown: 91 nodes from token 2,000 on" in extract_texts(root)[0]
    rows = root.findall(f"{SVG}svg")
    assert len(rows) > 1
    assert all(float(row.get("width")) < float(root.get("width")) for row in rows)


def test_empty_text_draws_only_passage():
    assert extract_titles(render_record("", ["sequential", "passage"])) == (["PASSAGE"], [])


@pytest.mark.parametrize(
    "options", [{"start": -1}, {"start": 600}, {"limit": 0}, {"limit": 5000}, {"limit": 300}]
)
def test_range_error_names_the_parameter(options):
    with pytest.raises(InputError, match=next(iter(options))):
        render_record("a " * 300, ["window:100"], **options)
