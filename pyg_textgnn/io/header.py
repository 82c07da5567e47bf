"""Header detection and row extraction for a grid of cells from a delimited file or a worksheet."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from statistics import median, mode
from typing import Any, NamedTuple

from pyg_textgnn.io.columns import SINGLE_QUOTE, find_candidates, has_single_quotes, match_columns
from pyg_textgnn.io.options import ReadOptions
from pyg_textgnn.io.table import Hint, LocatedRow, Table
from pyg_textgnn.labels.parsing import is_missing
from pyg_textgnn.utils.errors import InputError, Option

logger = logging.getLogger("pyg_textgnn")

Grid = Sequence[Sequence[Any]]

# The rank of a header candidate: which of the required columns its cells name.
NO_MATCH, LABEL_MATCH, LIKELY_TEXT_MATCH, TEXT_MATCH, FULL_MATCH = range(5)
MAX_NAME_LENGTH = 200
MAX_TITLE_ROWS = 10
MAX_TITLE_ROW_LENGTH = 300


class Header(NamedTuple):
    """The best header candidate of a grid.

    Attributes:
        rank: From `NO_MATCH` to `FULL_MATCH`.
        width: The number of non-empty cells, or of columns if `is_numbered`.
        row_index: The index of the row in the grid.
        first_row: The cells of the header, or of the first data row if `is_numbered`.
        is_suspect: Whether the row resembles the data rows.
        is_numbered: Whether the table has no header, so that its columns are numbered.
    """

    rank: int = NO_MATCH
    width: int = 0
    row_index: int = 0
    first_row: tuple[str, ...] = ()
    is_suspect: bool = False
    is_numbered: bool = False


def make_numbered_header(grid: Grid) -> Header:
    """Return the placeholder header of a grid that has no header row."""
    rows = [cells for cells in grid if _get_names(cells)] or [[]]
    return Header(width=mode(map(len, rows)), first_row=tuple(map(str, rows[0])), is_numbered=True)


def find_header(grid: Grid, options: ReadOptions) -> Header:
    """Find the header among the first rows of `grid`. Only a title, a few short rows, may precede it."""
    best = Header()
    title_row_count = 0
    for index, cells in enumerate(grid):
        names = _get_names(cells)
        rank = _rank_names(names, options)
        is_exact = all(_has_exact_name(names, options, role) for role in ("text", "label"))
        # A data row can contain a keyword such as "comment", and the rows above it are not a title.
        if rank and not is_exact and _is_data_row(grid, index, rank):
            rank = NO_MATCH
        if (rank, len(names)) > (best.rank, best.width) and (rank or _follows_title(grid, index)):
            best = Header(rank, len(names), index, tuple(map(str, cells)))
        if rank >= TEXT_MATCH and len(names) > 1:
            break
        if names and not names[0].startswith("#"):  # A comment block may have any length.
            title_row_count += 1
            if title_row_count > MAX_TITLE_ROWS or len("".join(map(str, cells))) > MAX_TITLE_ROW_LENGTH:
                break
    return best._replace(is_suspect=_resembles_data(grid, best.first_row))


def _get_names(cells: Sequence[Any]) -> list[str]:
    return [str(cell)[:MAX_NAME_LENGTH] for cell in cells if not is_missing(cell)]


def _rank_names(names: list[str], options: ReadOptions) -> int:
    has_label = find_candidates(names, options, "label")
    if not (text_columns := find_candidates(names, options, "text")):
        return LABEL_MATCH if has_label else NO_MATCH
    if has_label:
        return FULL_MATCH
    return TEXT_MATCH if _has_exact_name(text_columns, options, "text") else LIKELY_TEXT_MATCH


def _has_exact_name(names: list[str], options: ReadOptions, role: str) -> bool:
    return bool(match_columns(names, [role, *options.get_column_names(role)]))


def _get_title_width(cells: Sequence[Any]) -> int:
    """Count the non-empty cells. A row such as `Exported:, 3 May` or `# one, two` counts as one cell."""
    first = str(cells[0]).strip() if cells else ""
    return 1 if first.endswith(":") or first.startswith("# ") else len(_get_names(cells))


def _follows_title(grid: Grid, index: int) -> bool:
    """Return whether the rows above `index` are blank, or are a title that is narrower than the table."""
    widths = list(map(_get_title_width, grid[:index]))
    if not any(widths):
        return True
    is_wider = [len(names) > max(widths) for names in map(_get_names, grid[index:]) if names]
    is_separate = max(widths) == 1 or widths[-1] == 0
    return is_separate and is_wider[0] and sum(is_wider) >= 0.8 * len(is_wider)


def _is_data_row(grid: Grid, index: int, rank: int) -> bool:
    """Return whether the surrounding rows show that the row at `index` is data despite its keywords."""
    cells, *below = grid[index:]
    widths_above = list(map(_get_title_width, grid[:index]))
    wide_row_count = sum(width >= len(_get_names(cells)) for width in widths_above)
    if rank == FULL_MATCH:  # A title may be as wide if it has one line or a blank line follows it.
        return wide_row_count > 1 and widths_above[-1] > 0
    # A label recurs in its column, whereas a column name does not.
    recurs = (
        len(cells) > 1
        and _get_names(cells[:1])
        and any(row[:1] == cells[:1] and row != cells for row in below)
    )
    same_width = [len(row) == len(cells) for row in below if _get_names(row)]
    return bool(wide_row_count or recurs or (any(widths_above) and 2 * sum(same_width) <= len(same_width)))


def _resembles_data(grid: Grid, cells: tuple[str, ...]) -> bool:
    """Return whether `cells` has a text of typical length, and a value that recurs in its column."""
    rows = [tuple(map(str, row)) for row in grid if len(row) >= min(2, len(cells))]
    rows = [row for row in rows if any(row) and row != cells]
    recurs = any(
        cell.strip() and cell == other for row in rows for cell, other in zip(cells, row, strict=False)
    )
    return recurs and 3 * max(map(len, cells)) > median(max(map(len, row)) for row in rows)


def read_grid(grid: Iterator[tuple[int, list[Any]]], header: Header, name: str, file_format: str) -> Table:
    """Return the table that starts at `header`. `grid` yields the number and the cells of each row."""
    unit = "row" if file_format == "xlsx" else "line"
    header_cells = None
    columns = [str(number) for number in range(1, header.width + 1)]
    if not header.is_numbered:
        title = [next(grid)[1] for _ in range(header.row_index)]
        number, header_cells = next(grid)
        if any(map(_get_names, title)):
            logger.info("%s: the header is on %s %d, and the title above it is skipped", name, unit, number)
        columns = _deduplicate_names(header_cells)
    return Table(
        name,
        columns,
        _iter_rows(grid, header_cells, columns, f"{name}, {unit}"),
        file_format,
        unit,
        layout={"width": header.width} if header.is_numbered else None,
        first_row=header.first_row,
        header_is_suspect=header.is_suspect,
    )


def _deduplicate_names(cells: list[Any]) -> list[str]:
    """Append spaces to repeated names, which makes them distinct keys with equal normalized names."""
    counts: Counter[str] = Counter()
    columns = []
    for name in ("" if is_missing(cell) else str(cell).strip() for cell in cells):
        columns.append(name + " " * counts[name])
        counts[name] += 1
    return columns


def _iter_rows(
    grid: Iterable[tuple[int, list[Any]]], header_cells: list[Any] | None, columns: list[str], location: str
) -> Iterator[LocatedRow]:
    width = len(columns)
    for number, cells in grid:
        # In a one-column CSV file, `""` distinguishes an empty text from a blank line.
        if all(map(is_missing, cells)) and not (width == 1 and cells == [""]):
            continue
        if width > 1 and cells == header_cells:  # Concatenated files.
            logger.info("%s %d repeats the header, and is skipped", location, number)
            continue
        # Without a header the width is inferred, so a short row may be the only correctly split one.
        if not all(map(is_missing, cells[width:])) or (header_cells is None and len(cells) < width):
            raise InputError(
                f"{location} {number} has {len(cells)} cells but the table has {width} columns: ",
                *_build_width_hint(cells, width, has_header=header_cells is not None),
            )
        yield number, dict(zip(columns, cells + [""] * (width - len(cells)), strict=False))


def _build_width_hint(cells: list[Any], width: int, has_header: bool) -> Hint:
    if has_single_quotes(cells):
        return "if its texts are in single quotes, pass ", SINGLE_QUOTE
    remedy = "put texts that contain the delimiter in double quotes"
    if len(cells) < width:
        remedy = f"delete the line if it is not a row, and {remedy}"
    if has_header:
        return (remedy,)
    remedy += ". Or, if each line is a label and then a text, pass "
    return remedy, Option("format", "label-text"), " and set the separator with ", Option("delimiter")
