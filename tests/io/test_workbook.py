import openpyxl
import pytest

from pyg_textgnn.io import ReadOptions, read_labelled
from pyg_textgnn.utils.errors import InputError


def test_workbook(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "a.xlsx"
    book.active.append(["Notes"])
    sheet = book.create_sheet("May")
    for row in [[], ["Tickets"], ["Text", "Label"], ["x", 1], [], [42, 2], ["z", "#N/A"]]:
        sheet.append(row)
    book.save(path)
    data = read_labelled(path)
    assert repr((data.records, data.labels, data.unlabelled)) == repr((["x", "42"], [1, 2], ["row 7"]))
    book.copy_worksheet(sheet)
    book.save(path)
    with pytest.raises(InputError, match="several sheets"):
        read_labelled(path)
    assert (
        read_labelled(path, ReadOptions(sheet="may")) == read_labelled(path, ReadOptions(sheet="2")) == data
    )


def test_column_numbers_start_at_column_a(tmp_path):
    book = openpyxl.Workbook()
    for row in [[None, "a", "x"], [None, "b", "y"]]:
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    data = read_labelled(tmp_path / "a.xlsx", ReadOptions(3, 2, no_header=True))
    assert ([record["text"] for record in data.records], data.labels) == (["x", "y"], ["a", "b"])
    assert read_labelled(tmp_path / "a.xlsx", ReadOptions().apply_schema(data.schema)) == data
