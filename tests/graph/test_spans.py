import pytest

from pyg_textgnn import InputError, TextGraphDataset, TextToGraph
from pyg_textgnn.features.nodes import NodeFeatures

TEXT = "The soup was hot but the waiter was rude all evening"


def fit_graph(records, features=(), edges=("sequential",)):
    to_graph = TextToGraph(edges).fit(records)
    to_graph.sources.append(NodeFeatures(features, to_graph).learn(records))
    return to_graph


def find_spans(text):
    return [[text.index(word), text.index(word) + len(word)] for word in ("soup", "waiter")]


@pytest.mark.parametrize(
    "value",
    [
        {"start": 4, "end": 8},
        [{"start": 4, "end": 8, "text": "soup", "label": "DISH"}],
        [4, 8, "DISH"],
        [[4, 8, "DISH"]],
        '{"start": 4, "end": 8, "label": "DISH"}',
    ],
)
def test_mappings_and_labelled_triples_are_spans(value):
    record = {"text": "The soup was", "spans": value}
    graph = fit_graph([record], ["mark:spans", "field:spans:categories"])(record)
    assert graph.mark[:, 0].tolist() == graph.node_category[:, 0].tolist() == [0, 1, 0, 0]


def test_span_labels_are_categories():
    record = {"text": "a b c", "tags": [[0, 1, "Y"], {"start": 4, "end": 5, "label": "X"}]}
    assert fit_graph([record], ["field:tags"])(record).node_category[:, 0].tolist() == [2, 0, 1, 0]


def test_arcs_accept_every_span_form():
    record = {"text": "a b", "arcs": [[{"start": 2, "end": 3}, [0, 1, "X"], "det"]]}
    assert fit_graph([record], edges=["spans"])(record).edge_index.tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize(
    ("prefix", "counted_prefix"),
    [
        ("🎉🎉🎉 ", "123456 "),
        ("Hi\r\nall\r\n", "Hi\nall\n"),
        ("Hi\nall\n", "Hi\r\nall\r\n"),
        ("🎉🎉🎉\r\n", "123456\n"),
    ],
)
@pytest.mark.parametrize("options", [{"features": ["mark:spans"]}, {"edges": ["spans"]}])
def test_offsets_in_another_unit_are_rejected(prefix, counted_prefix, options):
    def make_record(text, counted_text):
        return {"text": text, "spans": find_spans(counted_text), "arcs": [find_spans(counted_text)]}

    valid_records = [make_record(TEXT, TEXT)] * 50
    to_graph = fit_graph([*valid_records, make_record(prefix + TEXT, prefix + TEXT)], **options)
    TextGraphDataset([make_record(prefix + TEXT, prefix + TEXT)], to_graph)
    with pytest.raises(InputError, match=r"row 50 .* instead of 'soup'.*UTF-16.*line ends"):
        TextGraphDataset([*valid_records, make_record(prefix + TEXT, counted_prefix + TEXT)], to_graph)


def test_subword_spans_are_accepted():
    record = {"text": "🎉 unhappy\nrewritten", "prefixes": [[2, 4], [10, 12]]}
    assert fit_graph([record], ["mark:prefixes"])(record).mark[:, 0].tolist() == [0, 1, 1, 0]


def test_spans_that_include_their_line_break_are_accepted():
    record = {"text": "Title\nBody text.\n", "section": [[0, 6], [6, 17]]}
    assert fit_graph([record], ["mark:section"])(record).mark[:-1].all()
