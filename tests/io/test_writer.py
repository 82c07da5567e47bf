import json

import openpyxl
import pytest

from pyg_textgnn.io import stream_rows, write_predictions, writer
from pyg_textgnn.utils.errors import InputError


def write_test_predictions(source, out):
    rows = stream_rows(source)
    return write_predictions(out, rows, ((row, {"label": "007", "probability": 0.5}) for row in rows))


def test_csv_keeps_columns_and_escapes_formulas(write_file, tmp_path):
    path, again = tmp_path / "out.csv", tmp_path / "again.csv"
    assert write_test_predictions(write_file("a.csv", "n;text;label;n\n-1,5;=1+1;é;\n"), path) == 1
    assert path.read_bytes().decode() == (
        "\ufeffn;text;label;n;predicted_label;predicted_probability\r\n-1,5;'=1+1;é;;007;0.5\r\n"
    )
    write_test_predictions(path, again)
    assert list(next(iter(stream_rows(again))).cells)[-2:] == ["predicted_label_2", "predicted_probability_2"]


def test_xlsx_preserves_strings_and_all_json_keys(write_file, tmp_path):
    texts = ["=1+1", "{=A1}", "<r>a & b</r>", "https://example.org"] * 30
    lines = [{"text": text} for text in texts] + [{"text": "x", "id": 2**60}]
    write_test_predictions(write_file("a.jsonl", "\n".join(map(json.dumps, lines))), tmp_path / "out.xlsx")
    sheet = openpyxl.load_workbook(tmp_path / "out.xlsx").active
    assert list(sheet.values) == [
        ("text", "id", "predicted_label", "predicted_probability"),
        *((text, None, "007", 0.5) for text in texts),
        ("x", str(2**60), "007", 0.5),
    ]
    assert {cell.data_type for cell in sheet["A"]} == {"s"}


def test_json_lines(write_file, tmp_path):
    write_test_predictions(write_file("a.txt", "=体\n"), tmp_path / "out.jsonl")
    written = json.loads((tmp_path / "out.jsonl").read_bytes())
    assert written == {"text": "=体", "predicted_label": "007", "predicted_probability": 0.5}


@pytest.mark.parametrize(
    ("contents", "out", "message"),
    [
        ("text\n" + "🙂" * 20_000, "out.xlsx", "32,767"),
        ("text\na\nb\nc\n", "out.xlsx", "worksheet holds"),
        ("id,text\n1,a\n2,b,c\n", "out.csv", "line 3"),
        ("id,text\n1,-a\n", "a.csv", "is the input"),
        ("text\na\n", "out.pdf", "must end in"),
    ],
    ids=["cell", "rows", "input", "itself", "suffix"],
)
def test_failed_write_leaves_files_unchanged(write_file, tmp_path, monkeypatch, contents, out, message):
    monkeypatch.setattr(writer, "EXCEL_MAX_ROWS", 3)
    target, source = write_file(out, "earlier"), write_file("a.csv", contents)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(InputError, match=message):
        write_test_predictions(source, target)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("stop", [KeyboardInterrupt, SystemExit, RuntimeError])
@pytest.mark.parametrize(("source", "out"), [("a.txt", "out.xlsx"), ("a.jsonl", "out.csv")])
def test_interruption_removes_temporary_files(write_file, tmp_path, stop, source, out):
    rows = stream_rows(write_file(source, '"x"\n"y"\n'))

    def predictions():
        yield next(iter(rows)), {"label": "a"}
        raise stop

    with pytest.raises(stop):
        write_predictions(tmp_path / out, rows, predictions())
    assert [path.name for path in tmp_path.iterdir()] == [source]
