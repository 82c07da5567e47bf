import csv
import json

import numpy as np
import pytest

from pyg_textgnn.io import read_labelled
from pyg_textgnn.labels.parsing import parse_binary, split_known_tags, split_tags, to_label_list
from pyg_textgnn.labels.validation import check_labels
from pyg_textgnn.utils.errors import InputError, Option

RANDOM = np.random.default_rng(0).random(3000)
MATRIX = [[1, 0, 0], [0, 1, 1]]


def test_parse_binary():
    assert {
        parse_binary(one) for one in (1, 1.0, True, np.True_, np.float32(1), "1.00", " TRUE", "1.0e+00")
    } == {1}
    assert {parse_binary(zero) for zero in (0, -0.0, False, "0.", "false")} == {0}
    assert {parse_binary(other) for other in (2, 0.5, -1, "01", "10", "1e1", "", None, np.nan, [1])} == {None}


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([["1", "0", "0"], ["0", "1", "1"]], MATRIX),
        (np.array(MATRIX).astype(str), MATRIX),
        ([(True, False, False), np.array([0.0, 1, 1])], MATRIX),
        ([["1"], ["0", "1"]], [["1"], ["0", "1"]]),
        ([{"a"}, "b"], [["a"], ["b"]]),
        (np.array([3, 1]), [3, 1]),
    ],
)
def test_to_label_list(labels, expected):
    assert repr(to_label_list(labels)) == repr(expected)


def read_from_each_source(labels, directory):
    with open(directory / "a.csv", "w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *(("x", label) for label in labels)])
    (directory / "a.jsonl").write_text(
        "\n".join(json.dumps({"text": "x", "label": label}) for label in labels)
    )
    return labels, read_labelled(directory / "a.jsonl").labels, read_labelled(directory / "a.csv").labels


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        (RANDOM[:120].tolist(), "continuous"),
        (RANDOM[:4].tolist(), "continuous"),
        (RANDOM.round(2).tolist(), "continuous"),
        ((RANDOM[:100] * 1e4).round(2).tolist() * 2, "continuous"),
        ([*RANDOM[:50].tolist(), "n/a"] * 3, "continuous"),
        ([[0.9, 0.1], [0.2, 0.8]] * 4, "only 0 and 1"),
        (["0.9|0.1", "1.0|0.0"] * 4, "only 0 and 1"),
        (["[1,0,0]", "[0,1,0]"] * 4, "several tags"),
        (["[1. 0.]", "[0. 1.]"] * 4, "several tags"),
        (["a;b", "a", "b", "a"], "label_separator=';'"),
        (list(range(30)), "id column"),
    ],
)
def test_non_class_labels_are_rejected_from_every_source(tmp_path, labels, cause):
    for read in read_from_each_source(labels, tmp_path):
        with pytest.raises(InputError, match=cause) as error:
            check_labels(read)
        assert Option("keep_labels", True) in error.value.args


@pytest.mark.parametrize(
    "labels",
    [
        [[3, 0, 0], [0, 2, 1], [1, 2, 0]],
        [[-1, 1], [1, 1], [1, -1]],
        [[1, 0, 0], [0, 1], [1, 0]],
        [[-2.5, 1.2], [0.3, 4.0]],
        [["O", "O", "PER"], ["O", "LOC", "O", "O"]],
    ],
)
def test_positional_vectors_are_rejected(labels):
    with pytest.raises(InputError, match="only 0 and 1"):
        check_labels(labels)


@pytest.mark.parametrize(
    "labels",
    [
        [0.5, 1.0, 1.5],
        [step / 2 for step in range(21)] * 2,
        [0.0, 1 / 3, 2 / 3, 1.0] * 3,
        [f"{code}.9" for code in range(100, 900, 20)] * 5,
        list(range(500)) * 2,
    ],
)
def test_ratings_and_codes_are_classes(tmp_path, labels):
    for read in read_from_each_source(labels, tmp_path):
        check_labels(read)


@pytest.mark.parametrize(
    "labels", [[[1, 2], [3], [3, 3]], [[0], [0, 1], [1]], [["401.9", "250.1"], ["401.9"]]]
)
def test_numbers_can_be_tags(labels):
    check_labels(labels * 10)


@pytest.mark.parametrize(
    "labels",
    [
        ["Yes", "Yes, partly", "No"],
        ["Portland, OR", "Portland, ME", "Salem, OR"],
        ["Under $1,000", "$1,000 to $5,000", "Over $5,000"],
        ["Payday loan", "Payday loan, title loan, or personal loan"],
        ["是", "是，部分", "否"],
    ],
)
def test_punctuation_is_not_a_separator(labels):
    check_labels(labels * 10)


@pytest.mark.parametrize(
    "labels",
    [
        ["a, b", "a", "b"],
        ["a,b", "a"],
        ["1,2", "1", "2"],
        ["体育，财经", "体育", "财经"],
        ["['a' 'b']", "['c']"],
    ],
)
def test_joined_tags_are_rejected(labels):
    with pytest.raises(InputError, match="label_separator"):
        check_labels(labels * 10)


def test_split_known_tags():
    cells = ["['a' 'b']", "[]", "a, b", "b|new", "Food, drink", "Yes, partly", ["a"]]
    tags = [["a", "b"], [], ["a", "b"], ["b", "new"], ["Food, drink"], ["Yes, partly"], ["a"]]
    assert split_known_tags(cells, ["a", "b", "Food, drink", "drink"]) == tags


@pytest.mark.parametrize(
    "write", [repr, json.dumps, lambda tags: repr(tuple(tags)), lambda tags: repr(set(tags))]
)
def test_serialized_collection_round_trip(write):
    rows = [["café", 'it\'s "x"'], ["café"], []]
    with pytest.raises(InputError, match="several tags"):
        check_labels(map(write, rows))
    assert [sorted(split_tags(write(tags), ",")) for tags in rows] == rows


def test_postgresql_array():
    assert split_tags("{a,b}", ",") == ["a", "b"]


def test_a_separator_inside_brackets_joins_no_tags():
    labels = [f"{kind}({ends})" for kind in ("Cause", "Part") for ends in ("e1,e2", "e2,e1")] * 5
    check_labels(labels)
    with pytest.raises(InputError, match="several tags"):
        check_labels(["cause (weak),part", "part,cause (weak)", "part"] * 5)


def test_integral_floats_equal_integers(tmp_path, caplog):
    in_python, in_json, _ = read_from_each_source([1, 1.0, 2.0, 2, 2.5] * 5, tmp_path)
    assert set(in_json) == {"1", "2", "2.5"}
    caplog.clear()
    check_labels(in_python)
    assert not caplog.records
