import pytest

from pyg_textgnn.io import ReadOptions, read_labelled, stream_rows
from pyg_textgnn.utils.errors import InputError


def test_columns_fields_groups_and_unlabelled_rows(write_file):
    path = write_file(
        "a.csv", "Subject,body,who,tokens,kind\nHi,é,ann,2,a\nx,y,bo,2,\n,z,,1,b\n".encode("utf-16")
    )
    options = ReadOptions(("subject", "body"), "KIND", "who", encoding="utf-16")
    data = read_labelled(path, options)
    assert data.records == [{"text": "Hi\n\né", "who": "ann"}, {"text": "z", "who": ""}]
    assert (data.text_columns, data.label_columns, data.unlabelled) == (
        ("Subject", "body"),
        ("kind",),
        ["line 3"],
    )
    assert data.groups[0] == "ann" != data.groups[1]


def test_saved_columns_apply_if_present(read_records, write_file):
    saved_options = {"schema": {"text_columns": ["subject", "body"], "label_columns": ["kind"]}}
    assert read_records(write_file("a.csv", "kind,Body,Subject\nk,b,s\n"), **saved_options) == ["s\n\nb"]
    assert read_records(write_file("a.csv", "text\nx\n"), **saved_options) == ["x"]
    assert read_records(write_file("a.txt", "x\n"), **saved_options) == ["x"]
    with pytest.raises(InputError, match="no column 'subject'"):
        read_records(write_file("a.csv", "id,body\n1,b\n"), **saved_options)


def test_field_is_kept_if_saved_label_column_is_absent(write_file, read_records):
    records = read_records(write_file("a.csv", "text,tags\nx,y\n"), schema={"label_columns": ["label"]})
    assert records == [{"text": "x", "tags": "y"}]


def test_span_in_two_columns(write_file):
    options = ReadOptions(span_fields=["aspect=from,to"])
    data = read_labelled(write_file("a.csv", "text,label,From,To\nhot soup,a,4,8.0\nnone,b,,\n"), options)
    assert [record["aspect"] for record in data.records] == [[4, 8], None]
    restored = ReadOptions().apply_schema(data.schema)
    for name, contents in [("b.csv", "text,from,to\nx,0,1\n"), ("b.json", '{"text": "x", "aspect": [0, 1]}')]:
        assert [row.record["aspect"] for row in stream_rows(write_file(name, contents), restored)] == [[0, 1]]
    with pytest.raises(InputError, match=r"line 2.*two non-negative integers"):
        read_labelled(write_file("a.csv", "text,label,from,to\nx,a,0,\n"), options)
    with pytest.raises(InputError, match="NAME=START,END"):
        ReadOptions(span_fields=["from,to"])
