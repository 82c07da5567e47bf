import json

import pytest

from pyg_textgnn.io import ReadOptions, read_labelled, stream_rows
from pyg_textgnn.labels.validation import check_labels
from pyg_textgnn.utils.errors import InputError


def format_jsonl(*rows):
    return "\n".join(map(json.dumps, rows))


def make_annotation(*choices, **flags):
    return {"result": [{"from_name": "intent", "value": {"choices": choices}}], **flags}


def get_pairs(data):
    return [(record["text"], label) for record, label in zip(data.records, data.labels, strict=True)]


def test_label_studio_choices_in_cells(write_file):
    path = write_file("a.csv", 'text,label\nx,a\ny,"{""choices"": [""a"", ""b""]}"\n')
    assert read_labelled(path).labels == [["a"], ["a", "b"]]
    path = write_file(
        "a.json", format_jsonl({"text": "x", "label": "a"}, {"text": "y", "label": {"choices": ["b", "c"]}})
    )
    assert read_labelled(path).labels == [["a"], ["b", "c"]]


def test_label_studio_tasks(write_file):
    annotations = {
        "one": [make_annotation("a")],
        "two": [make_annotation("a"), make_annotation("b")],
        "reviewed": [make_annotation("a"), make_annotation("c", ground_truth=True)],
        "cancelled": [make_annotation("a", was_cancelled=True)],
    }
    tasks = [
        {"data": {"text": text, "label": "old"}, "annotations": each} for text, each in annotations.items()
    ]
    path = write_file("a.json", json.dumps(tasks))
    data = read_labelled(path)
    assert get_pairs(data) == [("one", "a"), ("two", "a"), ("two", "b"), ("reviewed", "c")]
    assert data.unlabelled == ["record 4"]
    assert [row.record["text"] for row in stream_rows(path)] == list(annotations)


def test_prodigy_rejected_and_ignored_rows_are_skipped_and_counted(write_file, caplog):
    answers = ["accept", "reject", "ignore", "reject", "accept"]
    rows = [{"text": str(i), "label": f"c{i}", "answer": answer} for i, answer in enumerate(answers)]
    path = write_file("a.jsonl", format_jsonl(*rows))
    assert get_pairs(read_labelled(path)) == [("0", "c0"), ("4", "c4")]
    assert "2 rows whose answer is 'reject'" in caplog.text
    assert "1 rows whose answer is 'ignore'" in caplog.text
    assert len(list(stream_rows(path))) == 5
    binary = read_labelled(path, ReadOptions(label_columns="answer"))
    assert binary.labels == ["accept", "reject", "reject", "accept"]


def test_prodigy_choices(write_file):
    rows = [{"text": "x", "accept": [label], "answer": "accept"} for label in "ab"]
    assert read_labelled(write_file("a.jsonl", format_jsonl(*rows))).labels == ["a", "b"]


def test_unrelated_answer_column_filters_nothing(write_file):
    assert read_labelled(write_file("a.csv", "text,label,answer\nx,a,reject\ny,b,Paris\n")).labels == [
        "a",
        "b",
    ]


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ([(1.0, 0.0), (False, True)], ["a", "b"]),
        ([(1, 1), (0, 1)], [["a", "b"], ["b"]]),
        ([(1, 0), (0, 0)], [["a"], []]),
    ],
)
def test_spacy_cats(write_file, scores, expected):
    rows = [{"text": "x", "cats": {"a": a, "b": b}} for a, b in scores]
    assert read_labelled(write_file("a.jsonl", format_jsonl(*rows))).labels == expected


def test_fractional_cats_are_rejected(write_file):
    with pytest.raises(InputError, match=r"record 1.*0 or 1"):
        read_labelled(write_file("a.jsonl", format_jsonl({"text": "x", "cats": {"a": 0.7}})))


def test_doccano_joined_tags_are_rejected():
    with pytest.raises(InputError, match="label_separator='#'"):
        check_labels(["a#b", "a", "b"] * 3)
    check_labels(["C#", "C", "F#", "C# tools", "F# tools", "bug#1", "bug#2", "Issue #1", "Issue"] * 3)
