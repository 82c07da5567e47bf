import pytest

from pyg_textgnn.io import read_labelled


@pytest.mark.parametrize(
    ("spelled", "labels"),
    [("1 2", [1, 2]), ("true false", [True, False]), ('2.0 1.50 1 "1" 1.0', ["2.0", "1.50", "1", "1", "1"])],
)
def test_json_labels_preserve_types(write_file, spelled, labels):
    path = write_file("a.jsonl", "".join(f'{{"text": "x", "label": {label}}}\n' for label in spelled.split()))
    assert repr(read_labelled(path).labels) == repr(labels)


def test_pretokenized_input_needs_no_text(write_file):
    data = read_labelled(write_file("a.jsonl", '{"tokens": ["a", "b"], "label": 1}\n'))
    assert (data.records, data.text_columns) == ([{"tokens": ["a", "b"]}], ())
