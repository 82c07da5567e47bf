import pytest

from pyg_textgnn.io import ReadOptions, read_labelled
from pyg_textgnn.utils.errors import InputError


@pytest.mark.parametrize(
    ("name", "contents", "separator"),
    [
        ("a.jsonl", '{"text": "x", "labels": ["a", "b"]}\n{"text": "y", "labels": "a"}', None),
        ("a.csv", "text,tags\nx,a| b|\ny,a\n", "|"),
        ("a.csv", "text,tags\nx,\"['a', 'b']\"\ny,['a']\n", ","),
        ("a.csv", "text,tags\nx,['a' 'b']\ny,['a']\n", ","),
        ("a.csv", "text,tags\nx,__label__a/__label__b\ny,__label__a\n", None),
        ("a.txt", "__label__a __label__b x\n__label__a y\n", None),
    ],
)
def test_multi_label(write_file, name, contents, separator):
    data = read_labelled(write_file(name, contents), ReadOptions(label_separator=separator))
    assert (data.records, data.labels) == (["x", "y"], [["a", "b"], ["a"]])


def test_serialized_list_preserves_commas(write_file):
    path = write_file("a.csv", "text;tags\nx;['Food, drink', 'b']\ny;[]\nz;[1 20]\n")
    assert read_labelled(path, ReadOptions(label_separator=",")).labels == [
        ["Food, drink", "b"],
        [],
        ["1", "20"],
    ]


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("a.jsonl", '{"text": "x", "labels": [0, 1, 0]}\n{"text": "y", "labels": [1.0, 1.0, 0.0]}'),
        ("a.csv", 'text,labels\nx,"[0, 1, 0]"\ny,"1.0,1.0,0.0"\n'),
        ("a.csv", 'text,labels\nx,"0.00,1.00,0.00"\ny,"1E+00,1E+00,0E+00"\n'),
    ],
)
def test_indicator_matrix_rows_are_preserved(write_file, name, contents):
    data = read_labelled(write_file(name, contents), ReadOptions(label_separator=","))
    assert repr(data.labels) == "[[0, 1, 0], [1, 1, 0]]"


def test_a_column_for_each_tag(read_records, write_file):
    path = write_file("a.csv", "text,rude,spam,id\nx,1.00,TRUE,7\ny,0,,8\nz,,,9\nw,0.0,1.000e+00,10\n")
    data = read_labelled(path, ReadOptions(label_columns=("rude", "Spam")))
    assert (data.labels, data.unlabelled) == ([["rude", "spam"], [], ["spam"]], ["line 4"])
    assert data.records[0] == {"text": "x", "id": "7"}
    assert read_records(path, schema=data.schema)[0] == data.records[0]
    with pytest.raises(InputError, match="line 2: 'id' holds '7'"):
        read_labelled(path, ReadOptions(label_columns=("rude", "id")))
