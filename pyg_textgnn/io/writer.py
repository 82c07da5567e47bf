"""Writer for the input table plus its predictions, as CSV, TSV, xlsx or JSON Lines."""

import csv
import datetime
import gzip
import json
import math
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import IO, Any

from pyg_textgnn.io.columns import normalize_name
from pyg_textgnn.io.reader import Row, RowStream
from pyg_textgnn.io.table import Cells, Table
from pyg_textgnn.utils.errors import InputError

EXCEL_MAX_ROWS = 1_048_576
EXCEL_MAX_COLUMNS = 16_384
EXCEL_MAX_CELL_LENGTH = 32_767
DATE_FORMATS: dict[type, str] = {datetime.date: "yyyy-mm-dd", datetime.datetime: "yyyy-mm-dd hh:mm:ss"}
FORMULA_START = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
SIGNED_NUMBER = re.compile(r" *[+-][\d.,]*([eE][+-]?\d+)?%? *")

CellsWithPrediction = tuple[Cells, Mapping[str, Any]]
_encode_json = partial(json.dumps, ensure_ascii=False, default=str)


def write_predictions(
    path: str | os.PathLike[str], rows: RowStream, predictions: Iterable[tuple[Row, Mapping[str, Any]]]
) -> int:
    """Write each row's original cells followed by its prediction. `path` is replaced atomically.

    Args:
        path: A `.csv`, `.tsv`, `.jsonl` or `.xlsx` file. The text formats may also end in `.gz`.
        rows: The input, from `stream_rows`.
        predictions: Each row with its prediction cells, which have the same keys for every row. The key
            `label` becomes the column `predicted_label`. Consumed lazily, after `path` is validated.

    Returns:
        The number of rows written.

    Raises:
        InputError: If `path` is the input or is not writable, or the table exceeds Excel's limits.
    """
    target = Path(os.path.realpath(path))
    suffix = _validate_output_path(Path(path), rows.table)
    counter = count()
    pairs: Iterator[CellsWithPrediction] = (
        (row.cells, prediction) for (row, prediction), _ in zip(predictions, counter, strict=False)
    )
    try:
        with (
            tempfile.TemporaryDirectory(prefix=f".{target.name[:50]}.", dir=target.parent) as directory,
            Path(directory, "rows").open("w+", encoding="ascii") as spool,
        ):
            temporary_path = Path(directory, "output.gz" if str(path).lower().endswith(".gz") else "output")
            columns = rows.table.columns
            if rows.table.format == "json":
                columns, pairs = _collect_columns(pairs, spool)
            header, pairs = _build_header(columns, pairs)
            body = ([*map(cells.get, columns), *prediction.values()] for cells, prediction in pairs)
            grid: Iterable[list[Any]] = chain([list(map(str.strip, header))], body)
            if suffix == ".jsonl":
                _write_jsonl(temporary_path, header[len(columns) :], pairs)
            elif suffix == ".xlsx":
                _write_xlsx(temporary_path, grid)
            else:
                # A spreadsheet that saved semicolons expects them when it opens a file.
                delimiter = "\t" if suffix == ".tsv" else ";" if rows.table.delimiter == ";" else ","
                _write_delimited(temporary_path, grid, delimiter)
            if target.exists():
                shutil.copymode(target, temporary_path)
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
            temporary_path.replace(target)
    except OSError as error:
        raise InputError(
            f"{path} cannot be written ({error.strerror or error}): choose another path"
        ) from None
    return next(counter)


def _validate_output_path(path: Path, table: Table) -> str:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix not in (".csv", ".tsv", ".jsonl", ".xlsx") or path.name.lower().endswith(".xlsx.gz"):
        raise InputError(f"The output {path} must end in .csv, .tsv, .xlsx or .jsonl")
    if path.exists() and not path.is_file():
        raise InputError(f"The output {path} is not a file: choose another path")
    # The output is not a lossless copy: it drops titles, formatting and other sheets, and escapes formulas.
    if path.exists() and any(
        file.exists() and path.samefile(file) for file in (Path(table.name), *table.files)
    ):
        raise InputError(f"The output {path} is the input, which would be lost: choose another path")
    return suffix


def _collect_columns(
    pairs: Iterable[CellsWithPrediction], spool: IO[str]
) -> tuple[list[str], Iterator[CellsWithPrediction]]:
    """Collect the keys of all JSON records for the header, spooling the rows to disk."""
    columns: dict[str, None] = {}
    for cells, prediction in pairs:
        columns.update(dict.fromkeys(cells))
        spool.write(json.dumps([cells, dict(prediction)], default=str) + "\n")
    spool.seek(0)
    return list(columns), map(json.loads, spool)


def _build_header(
    columns: list[str], pairs: Iterator[CellsWithPrediction]
) -> tuple[list[str], Iterator[CellsWithPrediction]]:
    """Append the prediction columns, numbered as in `predicted_label_2` if their names are in use."""
    first = next(pairs, None)
    keys = list(first[1]) if first else ["label"]
    existing = set(map(normalize_name, columns))
    choices = ([f"predicted_{key}" + (f"_{n}" if n > 1 else "") for key in keys] for n in count(1))
    names = next(names for names in choices if existing.isdisjoint(map(normalize_name, names)))
    return columns + names, chain([first] if first else [], pairs)


def _open_text(path: Path, encoding: str) -> IO[str]:
    opener: Any = gzip.open if path.suffix == ".gz" else open
    # JSON input can contain lone surrogates, which are written as escape sequences.
    return opener(path, "wt", encoding=encoding, errors="backslashreplace", newline="")


def _write_jsonl(path: Path, names: list[str], pairs: Iterable[CellsWithPrediction]) -> None:
    with _open_text(path, "utf-8") as file:
        for cells, prediction in pairs:
            # JSON has no NaN.
            original = {column: None if cell != cell else cell for column, cell in cells.items()}
            file.write(_encode_json(original | dict(zip(names, prediction.values(), strict=True))) + "\n")


def _write_delimited(path: Path, grid: Iterable[list[Any]], delimiter: str) -> None:
    def escape_formula(cell: Any) -> str:
        text = _format_cell(cell)
        return f"'{text}" if FORMULA_START.match(text) and not SIGNED_NUMBER.fullmatch(text) else text

    with _open_text(path, "utf-8-sig") as file:  # Without a byte-order mark, Excel assumes a local code page.
        csv.writer(file, delimiter=delimiter).writerows(map(escape_formula, cells) for cells in grid)


def _write_xlsx(path: Path, grid: Iterable[list[Any]]) -> None:
    from xlsxwriter import Workbook
    from xlsxwriter.exceptions import FileCreateError

    try:
        with Workbook(path, {"constant_memory": True, "tmpdir": path.parent, "use_zip64": True}) as book:
            sheet = book.add_worksheet("Predictions")
            sheet.freeze_panes(1, 0)
            date_formats = {
                kind: book.add_format({"num_format": code}) for kind, code in DATE_FORMATS.items()
            }
            for row, cells in enumerate(grid):
                if row == EXCEL_MAX_ROWS or len(cells) > EXCEL_MAX_COLUMNS:
                    raise InputError(
                        f"A worksheet holds {EXCEL_MAX_ROWS:,} rows and {EXCEL_MAX_COLUMNS:,} columns, "
                        "and the table has more: write a .csv file instead"
                    )
                if row == 0:
                    sheet.set_column(0, len(cells) - 1, 20)  # In a narrower column, a date shows as ####.
                for column, cell in enumerate(cells):
                    _write_cell(sheet, row, column, cell, date_formats)
    except FileCreateError as error:
        raise error.args[0] from None


def _write_cell(sheet: Any, row: int, column: int, cell: Any, date_formats: Mapping[type, Any]) -> None:
    if isinstance(cell, bool):
        sheet.write_boolean(row, column, cell)
    elif (isinstance(cell, float) and math.isfinite(cell)) or (isinstance(cell, int) and abs(cell) < 1e15):
        sheet.write_number(row, column, cell)  # Excel rounds longer integers, such as ids.
    elif type(cell) in date_formats and cell.year > 1900 and not getattr(cell, "tzinfo", None):
        sheet.write_datetime(row, column, cell, date_formats[type(cell)])
    elif text := _format_cell(cell).encode(errors="backslashreplace").decode():
        if len(text.encode("utf-16-le")) > 2 * EXCEL_MAX_CELL_LENGTH:
            raise InputError(
                f"Row {row:,} has a text longer than the {EXCEL_MAX_CELL_LENGTH:,} characters that "
                "an Excel cell holds: write a .csv or .jsonl file instead"
            )
        if text.startswith("<r>") and text.endswith("</r>"):  # XlsxWriter would parse it as rich text XML.
            sheet.write_rich_string(row, column, text[0], text[1], text[2:])
        else:
            sheet.write_string(row, column, text)


def _format_cell(cell: Any) -> str:
    if cell is None or cell != cell:
        return ""
    return _encode_json(cell) if isinstance(cell, list | tuple | dict) else str(cell)
