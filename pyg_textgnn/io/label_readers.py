"""The conversion of a table's label cells to the labels of each task."""

import math
import re
import unicodedata
from typing import Any

from pyg_textgnn.io.columns import SPAN_TASK, ColumnRoles, match_columns
from pyg_textgnn.io.options import ReadOptions
from pyg_textgnn.io.spans import decode_container, has_labelled_spans, parse_spans
from pyg_textgnn.io.table import Cells, ErrorCell, Table
from pyg_textgnn.labels.parsing import LabelParser, flatten_labels, is_missing, parse_indicators, split_tags
from pyg_textgnn.utils.errors import InputError, Option

MISSING_SCORES = ("na", "n/a", "#n/a", "null", "none", "-")
ACCOUNTING_NEGATIVE = re.compile(r"\s*(?:\(([\d.,]+)\)|([\d.,]+)-)\s*")  # `(20.5)` or `20.5-`.
SUMMARY_NAME = re.compile(r"(?i)\s*((grand |sub)?totals?|sum|average|mean):?\s*")
# For each decimal separator: a sign, an integer part whose digits may be grouped, a fraction and an exponent.
NUMBER_PATTERNS = {
    decimal: re.compile(
        rf"[-+]?(?=[{decimal}]?\d)([1-9]\d{{0,2}}([{group} '’]\d{{3}})+|\d*)([{decimal}]\d*)?(e[-+]?\d+)?"
    )
    for decimal, group in (".,", ",.")
}


class ClassReader:
    """Reads a class or a list of tags from each row. The readers of the other tasks extend it."""

    def __init__(self, table: Table, roles: ColumnRoles, options: ReadOptions) -> None:
        self.roles = roles
        self.separator = options.label_separator
        names = table.class_names.get(roles.labels[0])
        classes = range(len(names)) if names and options.label_ids else names
        separator = self.separator if options.task == "classification" else None
        self.parser = LabelParser(separator, options.prefix_pattern, classes)

    def parse_row(self, cells: Cells) -> Any:
        """Return the label of a row, or `None` if it is unlabelled."""
        if len(self.roles.labels) > 1:
            # In a `ClassLabel` column, -1 means unlabelled.
            columns = [
                name for name in self.roles.labels if not self.parser.class_names or cells.get(name) != -1
            ]
            return parse_indicators({column: cells.get(column) for column in columns})
        if has_labelled_spans(cell := cells.get(self.roles.labels[0])):
            raise InputError("the label is a list of labelled spans, not a class: train with ", SPAN_TASK)
        return None if isinstance(cell, ErrorCell) else self.parser.parse_cell(cell)

    def unify_types(self, labels: list[Any]) -> list[Any]:
        """Return the labels of all rows in one format."""
        return self.parser.unify_types(labels)

    def _split_cell(self, cell: Any) -> list[Any]:
        """Return the items of a cell by position, including the missing ones."""
        if isinstance(cell := decode_container(cell), list | tuple):
            return list(cell)
        if not isinstance(cell, str) or not self.separator:
            return [None if isinstance(cell, ErrorCell) else cell]
        return split_tags(cell, " ") if self.separator == " " else list(cell.split(self.separator))


class ScoreTable(list[list[float]]):
    """The scores of several targets by row. Estimators read `column_names`, as from an Arrow table."""

    column_names: list[str]


class ScoreReader(ClassReader):
    """Reads one number for each regression target. The decimal separator is inferred from all rows."""

    def __init__(self, table: Table, roles: ColumnRoles, options: ReadOptions) -> None:
        super().__init__(table, roles, options)
        saved_names = options.schema.get("label_columns", ())
        self.target_names = [[*match_columns(saved_names, [name]), name][0] for name in roles.labels]
        self.target_count = 0
        self.previous_rows: list[list[float]] = []
        self.allowed_decimals = options.decimal or ".,"
        table.rows = list(table.rows)
        items = (item for _, cells in table.rows for item in self._get_items(cells) if isinstance(item, str))
        decimals = {next(iter(values)) for values in map(self._parse_text, items) if len(values) == 1}
        self.decimal = decimals.pop() if len(decimals) == 1 else None
        # Locales with a decimal comma save semicolons, so only there may `1.234` have a thousands separator.
        self.is_point_default = not decimals and table.delimiter != ";"

    def parse_row(self, cells: Cells) -> list[float] | None:
        items = self._get_items(cells)
        if self.parser.class_names:
            items = list(map(self.parser.parse_cell, items))
        scores = [score for item in items if (score := self._parse_score(item)) is not None]
        if not scores or self._is_summary(cells, scores):
            return None
        self.target_count = self.target_count or len(items)
        if not len(scores) == len(items) == self.target_count:
            raise InputError(
                f"the scores {items!r:.60} are not {self.target_count} numbers: give each row a score for "
                "every target, or for none"
            )
        self.previous_rows.append(scores)
        return scores

    def unify_types(self, labels: list[Any]) -> list[Any]:
        if len(self.target_names) > 1 and len(self.target_names) == self.target_count:
            labels = table = ScoreTable(labels)
            table.column_names = self.target_names
        return labels if self.target_count > 1 else list(flatten_labels(labels))

    def _get_items(self, cells: Cells) -> list[Any]:
        items: list[Any] = []
        for cell in map(cells.get, self.roles.labels):
            match = ACCOUNTING_NEGATIVE.fullmatch(cell) if isinstance(cell, str) else None
            items += [f"-{match[1] or match[2]}"] if match else self._split_cell(cell)
        return items

    def _is_summary(self, cells: Cells, scores: list[float]) -> bool:
        """Return whether the row is a spreadsheet's total or average of the preceding rows."""
        name = next(cell for cell in cells.values() if not is_missing(cell))
        if len(self.previous_rows) < 2 or not SUMMARY_NAME.fullmatch(str(name)):
            return False
        total = math.fsum(row[0] for row in self.previous_rows)
        return any(math.isclose(scores[0], total / n, rel_tol=0.01) for n in (1, len(self.previous_rows)))

    def _parse_text(self, text: str) -> dict[str, float]:
        """Return the value of `text` for each decimal separator with which it is a number."""
        text = unicodedata.normalize("NFKC", text).strip().lower().replace("−", "-")
        return {
            decimal: float(re.sub(rf"[^-+\de{decimal}]", "", text).replace(",", "."))
            for decimal in self.allowed_decimals
            if NUMBER_PATTERNS[decimal].fullmatch(text)
        }

    def _parse_score(self, item: Any) -> float | None:
        if is_missing(item) or str(item).strip().lower() in MISSING_SCORES:
            return None
        values = self._parse_text(item) if isinstance(item, str) else {".": _to_float(item)}
        if len(set(values.values())) > 1:  # As in `1,234`.
            if not (self.decimal or (self.is_point_default and "." in item)):
                raise InputError(
                    f"the score {item!r} is {values['.']:g} or {values[',']:g}: name its decimal mark with ",
                    Option("decimal", "."),
                    " or ",
                    Option("decimal", ","),
                )
            return values[self.decimal or "."]
        if not math.isfinite(score := next(iter(values.values()), math.nan)):
            raise InputError(
                f"the score {item!r:.60} is not a finite number: correct it, or choose another column with ",
                Option("label_columns"),
            )
        return score


class SpanLabelReader(ClassReader):
    """Reads a label, or `None`, for each span of a row."""

    def parse_row(self, cells: Cells) -> list[Any] | None:
        [column] = self.roles.labels
        cell = cells.get(column)
        items = parse_spans(cell)[1] if column == self.roles.span else self._split_cell(cell)
        labels = list(map(self.parser.parse_cell, items))
        if any(isinstance(label, list) for label in labels):
            raise InputError(f"{column!r} holds {cell!r:.60}, but each span needs one label, or null")
        return None if all(label is None for label in labels) else labels

    def unify_types(self, labels: list[Any]) -> list[Any]:
        unified = iter(super().unify_types([label for label in flatten_labels(labels) if label is not None]))
        return [[None if label is None else next(unified) for label in row] for row in labels]


def _to_float(value: Any) -> float:
    """Convert a typed cell, such as an integer or a decimal, to a float. Any other value gives NaN."""
    try:
        return float(str(value))
    except ValueError:
        return math.nan


LABEL_READERS = {"classification": ClassReader, "regression": ScoreReader, "spans": SpanLabelReader}
