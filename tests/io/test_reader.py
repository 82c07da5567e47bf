import csv
import gzip
import io
import json
import subprocess
import sys
import zipfile
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pyg_textgnn.graph.spans import read_field
from pyg_textgnn.io import ReadOptions, read_labelled, stream_rows
from pyg_textgnn.text import Tokenizer
from pyg_textgnn.utils.errors import InputError

SAMPLES = Path(__file__).parents[2] / "data"
CLEAN = 'text,label\n"fine, thanks",007\nnull,NA\n'
JSON_ROWS = '{"text": "fine, thanks", "label": "007"}', '{"Text": "null", "label": "NA"}'


def get_texts(records):
    return [record if isinstance(record, str) else record["text"] for record in records]


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("a.csv", CLEAN),
        ("a.CSV.gz", gzip.compress(CLEAN.encode(), mtime=0)),
        ("a.txt", CLEAN + CLEAN),
        ("a.csv", "\ufeff Review Text ;LABEL;\r\n\r\nfine, thanks;007;\r\n;;\r\nnull; NA ;\r\n"),
        ("a.csv", 'Text\n"Odd" title\nExported,today\n\n' + CLEAN),
        ("a.csv", "Exported,today\nFilter,none\n\nReview,Category" + CLEAN.removeprefix("text,label")),
        ("a.json", '{"0": ' + ', "1": '.join(JSON_ROWS) + "}"),
        ("a.json", '{"columns": ["text", "label"], "data": [["fine, thanks", "007"], ["null", "NA"]]}'),
        ("a.csv", 'label, text\n007, "fine, thanks"  \nNA, null'),
        ("a.csv", "sep=|\ntext|label\nfine, thanks|007\nnull|NA\n"),
        ("a.tsv", "text\tlabel\nfine, thanks\t007\nnull\tNA\n"),
        ("a.tsv", "007\tfine, thanks\t\n\nNA\tnull\n"),
        ("a.txt", "__label__007 fine, thanks\n\nnull __label__NA\n"),
        ("a.json", "\n\n".join(JSON_ROWS)),
        ("a.jsonl", "[\n" + ",\n".join(JSON_ROWS) + "]"),
        ("a.json", '{"version": 1, "data": [' + ",".join(JSON_ROWS) + "]}"),
        ("a.json", '{"text": ["fine, thanks", "null"], "label": ["007", "NA"]}'),
        ("a.json", '{"text": {"0": "fine, thanks", "1": "null"}, "label": {"0": "007", "1": "NA"}}'),
    ],
    ids=lambda value: value if len(value) < 9 else "",
)
def test_format_variants_equal_reference_file(read_records, write_file, name, contents):
    data = read_labelled(write_file(name, contents))
    copies = 2 if contents == CLEAN + CLEAN else 1
    assert (data.records, data.labels) == (["fine, thanks", "null"] * copies, ["007", "NA"] * copies)
    assert read_records(write_file(name, contents)) == data.records


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.csv", "", "is empty"),
        ("a.csv", "text,label\n", "no rows"),
        ("a.csv", "text,label\n,a\n,b\n", "Every text"),
        ("a.csv", "id;Inhalt;label\n1;x;a\n", "'Inhalt'.*text_columns"),
        ("a.csv", "Feedback,Type\nfine,a\nmessage,category\nlate,b\n", "'Feedback'.*text_columns"),
        ("a.csv", "review,comment,label\nx,y,a\n", "several.*text_columns"),
        ("a.csv", "text,label,label\nx,a,b\n", "several.*label_columns"),
        ("a.csv", "text,label\nx,a\nwell, yes,b\n", "line 3 has 3 cells"),
        ("a.csv", 'text,label\nx,a\n"open,b\ny,a\n', "line 3: a quoted cell"),
        ("a.csv", "text,label\ncafé,a\n".encode("cp1252"), "a.csv.*encoding"),
        ("a.csv.gz", gzip.compress(CLEAN.encode(), mtime=0)[:-9], "gzip"),
        (
            "a.tsv",
            "Art\tInhalt\na\tthe first longer text\nb\tthe second longer text\n",
            "If it has no header",
        ),
        ("a.tsv", "the first text\ta\nthe second text\ta\n", "seems to have no header"),
        ("a.txt", "only\ntexts\n", "no labels"),
        ("a.jsonl", '{"text": "x", "label": 1}\n\n{"text": "y"\n', "line 3 is not valid JSON"),
        ("a.jsonl", '{"text": {"en": "x"}, "label": 1}\n', "not text"),
        (
            "a.json",
            '{"train": [["x", "a"]], "test": [["y", "b"]]}',
            "arrays of rows .'train', 'test'.*write each",
        ),
        ("a.jsonl", '["x", "a"]\n["y", "b"]\n', "line 1 is not an object.*write each row"),
        ("a.arff", "% Notes\n@RELATION r\n@data\n'x',a\n", "ARFF.*CSV"),
        ("a.zip", "text", "not a valid gzip or zip"),
        ("a.parquet", "text", "Parquet"),
        ("a.xlsx", "text", "workbook"),
    ],
    ids=lambda value: value if len(value) < 9 else "",
)
def test_invalid_file_raises_single_line_error(write_file, name, contents, message):
    with pytest.raises(InputError, match=message) as error:
        read_labelled(write_file(name, contents))
    assert "\n" not in str(error.value)


def test_sample_files_have_equal_content():
    first, *others = map(read_labelled, SAMPLES.glob("tickets.*"))
    assert [(get_texts(data.records), data.labels) for data in others] == [
        (get_texts(first.records), first.labels)
    ] * 3


def test_standard_input_is_read_lazily(monkeypatch):
    pipe = io.BytesIO(b"a line\n" * 100_000)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(pipe))
    assert next(iter(stream_rows("-"))).record == "a line"
    assert pipe.tell() < 70_000


def test_import_loads_no_heavy_dependencies():
    heavy = {"torch", "pandas", "pyarrow", "sklearn", "xlsxwriter", "python_calamine"}
    code = f"import sys, pyg_textgnn.io; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_fields_are_read_from_every_format(tmp_path):
    record = {
        "text": " a b",
        "aspect": [1, 2],
        "arcs": [[[1, 2], [3, 4], "det"]],
        "tokens": ["a", "b"],
        "n": "[x",
    }
    row = record | {"label": "a"}
    cells = {key: json.dumps(value) if isinstance(value, list) else value for key, value in row.items()}
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    with open(tmp_path / "a.csv", "w", newline="") as file:
        csv.writer(file).writerows([cells, cells.values()])
    pq.write_table(pa.Table.from_pylist([row | {"arcs": cells["arcs"]}]), tmp_path / "a.parquet")
    book = openpyxl.Workbook()
    book.active.append(list(cells))
    book.active.append(list(cells.values()))
    book.save(tmp_path / "a.xlsx")
    for path in list(tmp_path.iterdir()):
        with zipfile.ZipFile(f"{path}.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            archive.write(path, f"data/{path.name}")
            archive.writestr("__MACOSX/._data", "")
        assert read_labelled(path) == read_labelled(f"{path}.zip")
        document = Tokenizer()(read_labelled(path).records[0])
        assert {name: read_field(document, name, "") for name in document.fields} == record, path
        assert document.fields["tokens"] == ["a", "b"]


@pytest.mark.parametrize("option", [{"sheet": "1"}, {"text_columns": "story"}, {"quote": "'"}])
def test_inapplicable_option_logs_warning(write_file, caplog, option):
    read_labelled(write_file("a.txt", "__label__a x\n"), ReadOptions(**option))
    assert "does not use" in caplog.text
