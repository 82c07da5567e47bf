"""The intermediate representation that every format reader returns."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

Cells = dict[str, Any]
LocatedRow = tuple[int | str, Cells]
Hint = tuple[object, ...]  # The remedy at the end of an error message, as `InputError` arguments.

SAMPLE_ROW_COUNT = 100  # Rows that are inspected to detect a format, a header or the columns.


@dataclass
class Table:
    """Named columns and a single-pass iterator of rows.

    Attributes:
        name: The name of the source in messages.
        columns: The unique column names. An empty header cell gives a blank name.
        rows: The location of each row in the source, and its cells by column name.
        format: The format that the source was read as.
        unit: The unit of a location: line, row, record or file.
        delimiter: The character between cells, if the source has one.
        layout: The `width`, `delimiter` and `quote` of a table without a header.
        first_row: The header cells, or the first data row of a table without a header.
        header_is_suspect: Whether the row that was read as the header resembles the data rows.
        hint: A format-specific remedy for missing labels or unknown columns.
        files: The files that are read, if the source is a directory.
        annotation_columns: The columns that an annotation tool's export declares as labels.
        class_names: The class names of each column that holds integer class ids.
    """

    name: str
    columns: list[str]
    rows: Iterable[LocatedRow]
    format: str
    unit: str = "line"
    delimiter: str | None = None
    layout: dict[str, Any] | None = None
    first_row: tuple[str, ...] = ()
    header_is_suspect: bool = False
    hint: Hint = ()
    files: Sequence[Path] = ()
    annotation_columns: tuple[str, ...] = ()
    class_names: dict[str, list[str]] = field(default_factory=dict)

    @property
    def has_fixed_columns(self) -> bool:
        """Whether the format itself defines the `text` and `label` columns, and has no other fields."""
        return self.format in ("corpus", "folder", "lines", "fasttext", "label-text")

    def format_location(self, location: int | str) -> str:
        return f"{self.name}, {self.unit} {location}"

    def peek_rows(self) -> list[LocatedRow]:
        """Return the first `SAMPLE_ROW_COUNT` rows, without consuming them."""
        rows = iter(self.rows)
        sample = list(islice(rows, SAMPLE_ROW_COUNT))
        self.rows = chain(sample, rows)
        return sample


class ErrorCell(str):
    """A spreadsheet error value such as `#N/A`. It is written back unchanged, but is not a label."""
