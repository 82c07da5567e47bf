"""Readers for Parquet files and for Excel and OpenDocument workbooks. Each imports its library lazily."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import dropwhile, islice
from typing import Any

from pyg_textgnn.io.columns import match_columns
from pyg_textgnn.io.compression import open_seekable
from pyg_textgnn.io.header import LIKELY_TEXT_MATCH, Header, find_header, make_numbered_header, read_grid
from pyg_textgnn.io.options import ReadOptions
from pyg_textgnn.io.table import SAMPLE_ROW_COUNT, Cells, ErrorCell, Hint, Table
from pyg_textgnn.labels.parsing import is_missing
from pyg_textgnn.utils.errors import InputError, Option, format_values


@contextmanager
def _translate_errors(name: str, description: str, *error_types: type[Exception]) -> Iterator[None]:
    try:
        yield
    except error_types as error:
        cause = " ".join(str(error).split())[:100]
        raise InputError(
            f"{name} is not a valid {description} ({cause}): save it again, or set its format with ",
            Option("format"),
        ) from None


def read_parquet(path: str, name: str) -> Table:
    """Stream a Parquet file in small batches. Cells keep their stored types."""
    from pyarrow import ArrowException
    from pyarrow.parquet import ParquetFile

    error_types = ArrowException, OSError, ValueError
    stream = open_seekable(path, name)
    with _translate_errors(name, "Parquet file", *error_types):
        file = ParquetFile(stream, buffer_size=2**20, pre_buffer=False)  # Avoids buffering row groups.
    schema = file.schema_arrow

    def iter_rows() -> Iterator[Cells]:
        with _translate_errors(name, "Parquet file", *error_types), stream:
            for batch in file.iter_batches(batch_size=256, use_threads=False):
                for cells in zip(*map(_convert_column, batch.columns), strict=True):
                    yield dict(zip(schema.names, cells, strict=True))

    return Table(
        name, schema.names, enumerate(iter_rows(), 1), "parquet", "row", class_names=_read_class_names(schema)
    )


def _read_class_names(schema: Any) -> dict[str, list[str]]:
    """Return the names of each Hugging Face `ClassLabel` column, or list of them, in the schema metadata."""
    from pyarrow import types

    class_names = {}
    with suppress(ValueError, LookupError, TypeError, AttributeError):  # The metadata is optional.
        for column, feature in json.loads(schema.metadata[b"huggingface"])["info"]["features"].items():
            feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            # The metadata can outlive a column that was dropped or mapped to strings.
            if column in schema.names and isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
                data_type = schema.field(column).type
                if types.is_integer(getattr(data_type, "value_type", data_type)):
                    class_names[column] = list(feature["names"])
    return class_names


def _convert_column(column: Any) -> list[Any]:
    try:
        return column.to_pylist()
    except (ValueError, OverflowError):  # `datetime` has no nanoseconds, and no years after 9999.
        return column.cast(_replace_temporal_types(column.type)).to_pylist()


def _replace_temporal_types(data_type: Any) -> Any:
    """Return the Arrow type with each temporal type in it replaced by `string`."""
    import pyarrow as pa

    if pa.types.is_struct(data_type):
        return pa.struct([(field.name, _replace_temporal_types(field.type)) for field in data_type])
    if pa.types.is_map(data_type):
        return pa.map_(data_type.key_type, _replace_temporal_types(data_type.item_type))
    if pa.types.is_nested(data_type):
        return pa.large_list(_replace_temporal_types(data_type.value_type))
    return pa.string() if pa.types.is_temporal(getattr(data_type, "value_type", data_type)) else data_type


def read_workbook(path: str, name: str, options: ReadOptions) -> Table:
    """Read the sheet `options.sheet`, or else the only visible sheet that has a text column."""
    from python_calamine import CalamineError, CalamineWorkbook

    with (
        _translate_errors(name, "workbook without a password", CalamineError),
        open_seekable(path, name) as file,
        CalamineWorkbook.from_filelike(file) as book,
    ):
        titles = _select_sheets(book, name, options.sheet)
        sheets = {title: book.get_sheet_by_name(title, load_merged_cells=False) for title in titles}
        other_titles = [title for title in book.sheet_names if title not in titles]
    headers = {title: _find_sheet_header(sheet, options) for title, sheet in sheets.items() if sheet.height}
    non_empty = [title for title, header in headers.items() if header.width]
    candidates = [title for title in non_empty if headers[title].rank >= LIKELY_TEXT_MATCH] or non_empty
    if not candidates:
        hint = _build_sheet_hint(other_titles) if other_titles else ["add rows"]
        raise InputError(f"{name} has an empty sheet: ", *hint)
    if len(candidates) > 1:
        raise InputError(f"{name} has several sheets: ", *_build_sheet_hint(candidates))
    header = headers[candidates[0]]
    return read_grid(_iter_sheet_rows(sheets[candidates[0]], header.is_numbered), header, name, "xlsx")


def _find_sheet_header(sheet: Any, options: ReadOptions) -> Header:
    def sample_rows(from_column_a: bool) -> list[list[Any]]:
        return [cells for _, cells in islice(_iter_sheet_rows(sheet, from_column_a), SAMPLE_ROW_COUNT)]

    named = find_header(sample_rows(from_column_a=False), options)
    numbered = make_numbered_header(sample_rows(from_column_a=True))
    has_saved_width = numbered.width == (options.schema.get("layout") or {}).get("width")
    return numbered if options.no_header or (has_saved_width and named.rank < LIKELY_TEXT_MATCH) else named


def _build_sheet_hint(titles: list[str]) -> Hint:
    return f"choose from {format_values(titles, 50)} with ", Option("sheet")


def _select_sheets(book: Any, name: str, requested: str | None) -> list[str]:
    from python_calamine import SheetTypeEnum, SheetVisibleEnum

    sheets = [sheet for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    titles = [sheet.name for sheet in sheets]
    visible = [sheet.name for sheet in sheets if sheet.visible == SheetVisibleEnum.Visible]
    if requested is None:
        return visible
    requested = str(requested)
    by_number = [title for number, title in enumerate(visible, 1) if str(number) == requested]
    if matches := [requested] if requested in titles else match_columns(titles, [requested]) or by_number:
        return matches
    raise InputError(f"{name} has no sheet {requested!r}: ", *_build_sheet_hint(titles))


def _iter_sheet_rows(sheet: Any, from_column_a: bool) -> Iterator[tuple[int, list[Any]]]:
    from python_calamine import CellError

    def convert_cell(cell: Any) -> Any:
        if isinstance(cell, float) and cell.is_integer() and abs(cell) < 1e15:
            return int(cell)  # Workbooks store integers as floats.
        return ErrorCell(cell.value) if isinstance(cell, CellError) else cell

    padding = [""] * sheet.start[1] if from_column_a else []  # calamine starts at the first used column.
    rows = enumerate(sheet.iter_rows(preserve_errors=True), 1)
    for number, cells in dropwhile(lambda row: all(map(is_missing, row[1])), rows):
        yield number, padding + list(map(convert_cell, cells))
