import csv
import io
import json

import openpyxl
import pyarrow as pa
import pytest
from pyarrow import parquet

from pyg_textgnn.io import ReadOptions, read_labelled, stream_rows
from pyg_textgnn.utils.errors import InputError

TEXT = "Ann saw Rome"
SPANS = [[0, 3], [8, 12]]
TRIPLES = [[0, 3, "PER"], [8, 12, "LOC"]]
OBJECTS = [{"start": start, "end": end, "label": label} for start, end, label in TRIPLES]


@pytest.fixture(params=["csv", "tsv", "jsonl", "json", "parquet", "xlsx"])
def write_table(request, tmp_path):
    """Write rows in each table format. A format without lists gets JSON in the cell."""

    def write_rows(rows):
        path = tmp_path / f"data.{request.param}"
        grid = [list(rows[0])]
        grid += [
            [json.dumps(cell) if isinstance(cell, list) else cell for cell in row.values()] for row in rows
        ]
        if request.param == "parquet":
            parquet.write_table(pa.Table.from_pylist(rows), path)
        elif request.param == "xlsx":
            book = openpyxl.Workbook()
            for cells in grid:
                book.active.append(cells)
            book.save(path)
        elif "json" in request.param:
            path.write_text(json.dumps(rows) if request.param == "json" else "\n".join(map(json.dumps, rows)))
        else:
            csv.writer(buffer := io.StringIO(), delimiter="," if request.param == "csv" else "\t").writerows(
                grid
            )
            path.write_text(buffer.getvalue(), newline="")
        return path

    return write_rows


@pytest.fixture
def read_scores(write_file):
    def read_cells(cells, delimiter=";", **options):
        csv.writer(buffer := io.StringIO(), delimiter=delimiter).writerows(
            [["text", "score"], *(["x", c] for c in cells)]
        )
        return read_labelled(
            write_file("a.csv", buffer.getvalue()), ReadOptions(task="regression", **options)
        ).labels

    return read_cells


def test_scores_in_every_format(write_table):
    rows = [{"text": "a", "rating": 1.5, "b": -2}, {"text": "b", "rating": None, "b": None}]
    path = write_table([*rows, {"text": "c", "rating": 3.0, "b": 40}])
    assert read_labelled(path, ReadOptions(task="regression")).labels == [1.5, 3]
    data = read_labelled(path, ReadOptions(task="regression", label_columns=("rating", "B")))
    assert (data.records, data.labels, data.labels.column_names) == (
        ["a", "c"],
        [[1.5, -2], [3, 40]],
        ["rating", "b"],
    )
    assert read_labelled(path, ReadOptions().apply_schema(data.schema)) == data


def test_score_lists_in_every_format(write_table):
    path = write_table([{"text": "a", "label": [0.5, 1.0]}, {"text": "b", "label": [0.0, 1.0]}])
    assert read_labelled(path, ReadOptions(task="regression")).labels == [[0.5, 1], [0, 1]]


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["2,5", "-0,125", "3", "1,234", "1.234", "1.234,5"], {}, [2.5, -0.125, 3, 1.234, 1234, 1234.5]),
        (["2.5", "1,234", "1.234", "1,234,567.5", ".5"], {}, [2.5, 1234, 1.234, 1234567.5, 0.5]),
        (["1\u202f234,5", "−2", " +1,5E+02 ", "NA", "４"], {}, [1234.5, -2, 150, 4]),
        (["(20,5)", "3,5-"], {}, [-20.5, -3.5]),
        (["2,5", "3.5"], {}, [2.5, 3.5]),
        (["1.234", "5"], {"delimiter": ","}, [1.234, 5]),
        (["1,234"], {"decimal": ","}, [1.234]),
        (["1,234"], {"decimal": "."}, [1234]),
        (["1,5|2", "3|4"], {"label_separator": "|"}, [[1.5, 2], [3, 4]]),
    ],
)
def test_number_formats(read_scores, cells, options, expected):
    assert read_scores(cells, **options) == expected


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        *(
            (cell, "is not a finite number")
            for cell in ("inf", "nan", "1e999", "good", "1,2,3", "5%", "TRUE")
        ),
        ("1,234", "is 1234 or 1.234: .*decimal='.' or decimal=','"),
        ("1.234", "is 1.234 or 1234"),
        ("[1, 2]", "the scores .* are not 1 number"),
    ],
)
def test_invalid_score_names_line(read_scores, cell, message):
    with pytest.raises(InputError, match=f"line 3: .*{message}"):
        read_scores(["1", cell])


@pytest.mark.parametrize(
    ("last_row", "is_skipped"), [("Total,6", True), ("Average:,3", True), ("total,1", False)]
)
def test_summary_row_is_skipped(write_file, last_row, is_skipped):
    data = read_labelled(
        write_file("a.csv", f"text,score\na,2\nb,4\n{last_row}\n"), ReadOptions(task="regression")
    )
    assert (data.labels, data.unlabelled) == (([2, 4], ["line 4"]) if is_skipped else ([2, 4, 1], []))


def test_partly_missing_targets_name_line(write_file):
    with pytest.raises(InputError, match=r"line 2: .*every target"):
        read_labelled(write_file("a.csv", "text,a,b\nx,1,\n"), ReadOptions((), ("a", "b"), task="regression"))


def test_pairs_in_every_format(write_table):
    rows = [{"text": "a", "Text Pair": "b", "label": "x"}, {"text": "c", "Text Pair": None, "label": "y"}]
    assert read_labelled(write_table(rows)).records == [
        {"text": "a", "text_pair": "b"},
        {"text": "c", "text_pair": ""},
    ]


def test_pair_column_is_saved_and_required(write_file, read_records):
    data = read_labelled(
        write_file("a.csv", "review,comment,label\na,b,x\n"), ReadOptions(pair_column="comment")
    )
    assert data.records == [{"text": "a", "text_pair": "b"}]
    for contents in ("comment,review\nb,a\n", "text,text_pair\na,b\n"):
        assert read_records(write_file("b.csv", contents), schema=data.schema) == data.records
    with pytest.raises(InputError, match="no column 'comment': choose from 'claim' with pair_column"):
        read_records(write_file("b.csv", "review,claim\na,b\n"), schema=data.schema)
    with pytest.raises(InputError, match="already the text or the label"):
        read_records(write_file("b.csv", "text,claim\na,b\n"), text_columns="text", pair_column="text")


def test_joined_or_empty_pair_column_is_not_saved(write_file):
    joined = read_labelled(
        write_file("a.csv", "text,text_pair,label\na,b,x\n"), ReadOptions(("text", "text_pair"))
    )
    assert (joined.records, joined.schema["pair_column"]) == (["a\n\nb"], None)
    assert read_labelled(write_file("a.csv", "text,text_pair,label\na,,x\n")).schema["pair_column"] is None


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        ({"spans": SPANS, "label": ["PER", None]}, ["PER", None]),
        ({"spans": OBJECTS}, ["PER", "LOC"]),
        ({"entities": OBJECTS}, ["PER", "LOC"]),
        ({"spans": SPANS, "labels": [0, 1]}, [0, 1]),
    ],
)
def test_spans_in_every_format(write_table, cells, labels):
    path = write_table([{"text": TEXT, **cells}] * 2)
    data = read_labelled(path, ReadOptions(task="spans"))
    assert (data.records, data.labels) == ([{"text": TEXT, "spans": SPANS}] * 2, [labels] * 2)
    assert [row.record for row in stream_rows(path, ReadOptions().apply_schema(data.schema))] == data.records


LABEL_STUDIO = [{"start": start, "end": end, "labels": [label]} for start, end, label in TRIPLES]
EXPORTS = {
    "doccano": {"id": 1, "text": TEXT, "label": TRIPLES},
    "doccano relations": {
        "text": TEXT,
        "entities": [
            {"start_offset": start, "end_offset": end, "label": name} for start, end, name in TRIPLES
        ],
        "relations": [],
    },
    "spaCy example": [TEXT, {"entities": TRIPLES}],
    "spaCy Doc": {"text": TEXT, "ents": OBJECTS, "spans": {}, "tokens": [{"id": 0, "start": 0, "end": 3}]},
    "spaCy span group": {"text": TEXT, "ents": [], "spans": {"sc": OBJECTS}},
    "Prodigy": {"text": TEXT, "spans": OBJECTS, "label": "news", "answer": "accept"},
    "Label Studio JSON-MIN": {"text": TEXT, "label": LABEL_STUDIO},
    "Label Studio JSON": {
        "data": {"text": TEXT},
        "annotations": [{"result": [{"from_name": "ner", "value": value} for value in LABEL_STUDIO]}],
    },
    "Python literal": {"text": TEXT, "label": str(list(map(tuple, TRIPLES)))},
    "NumPy labels": {"text": TEXT, "spans": "[[0.0, 3.0], [8.0, 12.0]]", "label": "['PER' 'LOC']"},
}


@pytest.mark.parametrize("name", EXPORTS)
def test_span_exports(write_file, name):
    path = write_file("a.json", json.dumps([EXPORTS[name]] * 2))
    data = read_labelled(path, ReadOptions(task="spans"))
    records = [
        *data.records,
        *(row.record for row in stream_rows(path, ReadOptions().apply_schema(data.schema))),
    ]
    assert [(record["text"], record["spans"], record.get("tokens")) for record in records] == [
        (TEXT, SPANS, None)
    ] * 4
    assert data.labels == [["PER", "LOC"]] * 2


@pytest.mark.parametrize("name", ["doccano", "spaCy example", "Python literal", "Label Studio JSON"])
def test_span_exports_name_their_task(write_file, name):
    with pytest.raises(InputError, match="task='spans'"):
        read_labelled(write_file("a.json", json.dumps([EXPORTS[name]] * 2)))


def test_sentence_labels_need_no_span_column(write_file):
    path = write_file("a.csv", "text,label\nA. B. C.,a||b\nD.,\n")
    data = read_labelled(path, ReadOptions(task="spans", label_separator="|"))
    assert (data.records, data.labels, data.unlabelled) == (["A. B. C."], [["a", None, "b"]], ["line 3"])


def test_one_span_per_row_in_two_columns(write_file):
    path = write_file("a.csv", f"text,from,to,label\n{TEXT},8,12,LOC\n")
    data = read_labelled(path, ReadOptions(task="spans", span_fields="spans=from,to"))
    assert (data.records[0]["spans"], data.labels) == ([[8, 12]], [["LOC"]])


@pytest.mark.parametrize(
    ("spans", "labels", "message"),
    [
        ([[0, 13]], ["a"], r"\[0, 13\] is empty or outside the text of 12"),
        ([[3, 3]], ["a"], "is empty"),
        ([[-1, 3]], ["a"], "is not a span"),
        ("[[0, 3", ["a"], "is not a span"),
        (SPANS, ["a"], "2 spans but 1 label"),
        (SPANS, ["a", ["b", "c"]], "each span needs one label"),
    ],
)
def test_invalid_spans_name_line(write_file, spans, labels, message):
    rows = [{"text": TEXT, "at": SPANS, "label": ["a", "b"]}, {"text": TEXT, "at": spans, "label": labels}]
    with pytest.raises(InputError, match=f"line 2: .*{message}"):
        read_labelled(
            write_file("a.jsonl", "\n".join(map(json.dumps, rows))),
            ReadOptions(task="spans", span_column="at"),
        )


@pytest.mark.parametrize(
    ("options", "task"), [({"span_column": "at"}, "spans"), ({"decimal": ","}, "regression")]
)
def test_option_of_another_task_is_rejected(write_file, options, task):
    with pytest.raises(InputError, match=f"task='{task}'"):
        read_labelled(write_file("a.csv", "text,at,label\na,b,c\n"), ReadOptions(**options))
