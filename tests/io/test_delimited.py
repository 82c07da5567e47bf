import json

import pytest

from pyg_textgnn.io import ReadOptions, read_labelled, stream_rows
from pyg_textgnn.utils.errors import InputError


def test_empty_texts_are_rows_and_blank_table_lines_are_not(read_records, write_file):
    assert read_records(write_file("a.csv", 'text\nwell, yes\n\n""\n🙂\n')) == ["well, yes", "", "🙂"]
    assert [row["text"] for row in read_records(write_file("a.csv", "id,text\n1,\n\n2,x\n"))] == ["", "x"]
    assert read_records(write_file("a.txt", "a\u2028b\r\n\r\ncomment, please\r\n")) == [
        "a\u2028b",
        "",
        "comment, please",
    ]


def test_quotation_marks_in_tsv(write_file):
    data = read_labelled(
        write_file("a.tsv", 'comment\t"opens\nb\tcloses"\ncomment\t"Hi" there\nb\t"two\nlines"\n')
    )
    assert data.records == ['"opens', 'closes"', '"Hi" there', "two\nlines"]


def test_a_five_megabyte_cell(write_file):
    text = "many words\n" * 500_000
    assert read_labelled(write_file("a.csv", f'text,label\n"{text}",a\nx,b\n')).records == [text, "x"]


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("a.csv", '"7","b","fine, thanks"\n\n"8","a","text"\n'),
        ("a.csv", '7, b, "fine, thanks"\n8, a, text\n'),
        ("a.csv", "7;b;fine, thanks\n8;a;text\n"),
        ("a.csv", "7\tb\tfine, thanks\n8\ta\ttext\n"),
        ("a.csv", "sep=^\n7^b^fine, thanks\n8^a^text\n"),
        ("a.txt", "7|b|fine, thanks\n8|a|text\n"),
        ("a.json", '7,b,"fine, thanks"\n8,a,text\n'),
        ("a.train", "7\t__label__b\tfine, thanks\n8\t__label__a\ttext\n"),
    ],
)
def test_columns_by_number(write_file, name, contents):
    data = read_labelled(write_file(name, contents), ReadOptions(3, 2, 1, no_header=True))
    assert data.records == [{"text": "fine, thanks", "1": "7"}, {"text": "text", "1": "8"}]
    assert (data.labels, data.groups) == (["b", "a"], ["7", "8"])


def test_no_header_drops_no_rows(write_file, caplog):
    options = ReadOptions(2, 1, no_header=True)
    assert read_labelled(write_file("a.csv", "label,text\na,x\nlabel,text\n"), options).labels == [
        "label",
        "a",
        "label",
    ]
    assert "seems to have a header" in caplog.text
    with pytest.raises(InputError, match="line 3 has 2 cells"):
        read_labelled(write_file("a.csv", "a,well, yes\nb,well, no\na,fine\n"), options)


def test_schema_restores_headerless_layout(write_file):
    schema = read_labelled(
        write_file("a.txt", "a;'x; y'\nb;z\n"), ReadOptions(2, 1, no_header=True, quote="'")
    ).schema

    def read(name, contents, **options):
        rows = stream_rows(
            write_file(name, contents), ReadOptions(**options).apply_schema(json.loads(json.dumps(schema)))
        )
        return [row.record for row in rows]

    assert read("b.txt", "b;'v; w'\n") == read("b.csv", "b;'v; w'\n", no_header=True) == ["v; w"]
    assert read("b.txt", "one; two\nthree\n") == ["one; two", "three"]
    assert read("b.csv", "one\ntwo\n", no_header=True) == ["one", "two"]
    assert read("b.csv", "text;2\nx;y\n") == [{"text": "x", "2": "y"}]
    with pytest.raises(InputError, match="choose from 1"):
        read("b.csv", "a;7;x\n", no_header=True)


def test_numeric_label_does_not_match_column_number(write_file, read_records):
    path = write_file("a.csv", "2,good soup\n1,late goal\n2,warm bread\n")
    with pytest.raises(InputError, match="pass no_header=True"):
        read_records(path, text_columns="2")
    schema = read_labelled(path, ReadOptions(2, 1, no_header=True)).schema
    for options in (ReadOptions(), ReadOptions(2, 1)):
        assert read_labelled(write_file("b.csv", "2,hot tea\n"), options.apply_schema(schema)).records == [
            "hot tea"
        ]


def test_data_row_as_header_logs_warning(write_file, caplog):
    read_labelled(write_file("a.csv", "a,one text\nb,another\na,a third\n"), ReadOptions("one text", "a"))
    assert "header looks like data" in caplog.text


@pytest.mark.parametrize("title", ["", "Messages\n", "Exported,today\n\n"])
def test_wide_data_row_is_not_a_header(write_file, title):
    rows = "ok,one,1,,\njunk,two,2,,\njunk,Claim,3,now,please\nok,four,4,,\n"
    path = write_file("a.csv", title + "v1,v2,v3,,\n" + rows)
    with pytest.raises(InputError, match="choose from 'v1', 'v2', 'v3' with"):
        read_labelled(path)
    assert read_labelled(path, ReadOptions("v2", "v1")).labels == ["ok", "junk", "junk", "ok"]


@pytest.mark.parametrize("preamble", ["a line of data\n" * 20, "a long text " * 40 + "\n"])
def test_many_or_long_rows_are_not_a_title(write_file, preamble):
    with pytest.raises(InputError):
        read_labelled(write_file("a.csv", preamble + "text,label\nx,a\n"))


def test_comment_block_precedes_header(write_file):
    assert read_labelled(write_file("a.csv", "# a comment\n" * 30 + "text,label\nx,a\n")).labels == ["a"]


def test_headerless_table_with_single_quotes(write_file):
    path = write_file("a.csv", "a;'one; two'\nb;'three'\na;'four; five; six; seven'\nb;'eight'\n")
    with pytest.raises(InputError, match=r"no_header=True.*quote"):
        read_labelled(path, ReadOptions(delimiter=";"))
    data = read_labelled(path, ReadOptions(2, 1, delimiter=";", no_header=True, quote="'"))
    assert (data.records[0], data.labels) == ("one; two", ["a", "b", "a", "b"])
