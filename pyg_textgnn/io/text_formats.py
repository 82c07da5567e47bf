"""Readers for CSV, TSV, plain lines, fastText's format, `label<TAB>text`, JSON and JSON Lines."""

import csv
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any, NamedTuple

from pyg_textgnn.io.annotations import is_label_studio_task
from pyg_textgnn.io.columns import PRETOKENIZED_COLUMNS, find_candidates, normalize_name
from pyg_textgnn.io.compression import MAX_LINE_LENGTH
from pyg_textgnn.io.header import Header, read_grid
from pyg_textgnn.io.options import ReadOptions
from pyg_textgnn.io.table import SAMPLE_ROW_COUNT, LocatedRow, Table
from pyg_textgnn.labels.parsing import split_prefixed_labels
from pyg_textgnn.utils.errors import InputError, Option, format_values

ROW_FORMAT_HINT = 'write each row as {"text": ..., "label": ...}'


class Dialect(NamedTuple):
    """How the lines of a delimited file are split into cells.

    Attributes:
        delimiter: The character between cells.
        quote: The quote character, or `"none"`.
        skip_initial_space: Whether spaces after a delimiter are padding.
        header: The header under this dialect.
        is_conclusive: Whether the content identifies the file as a table, whatever its suffix.
        has_uniform_width: Whether most rows have as many cells as the header, and more than one.
    """

    delimiter: str
    quote: str = '"'
    skip_initial_space: bool = False
    header: Header = Header()
    is_conclusive: bool = False
    has_uniform_width: bool = False


def read_delimited(lines: Iterable[str], name: str, dialect: Dialect) -> Table:
    """Read a CSV or TSV table with a known `dialect`."""
    table = read_grid(split_records(lines, dialect, name), dialect.header, name, "csv")
    layout = table.layout and table.layout | {"delimiter": dialect.delimiter, "quote": dialect.quote}
    return replace(table, delimiter=dialect.delimiter, layout=layout)


def split_records(lines: Iterable[str], dialect: Dialect, name: str = "") -> Iterator[tuple[int, list[str]]]:
    """Yield the first line number and the cells of each record.

    Malformed quoting in CSV raises `InputError` if the file's `name` is provided. TSV is often written
    without quoting, so there a quote character is literal unless it encloses a cell.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_LENGTH))  # The limit is process-wide.
    lines = iter(lines)
    pending: list[str] = []  # A stack of lines that were read ahead and must be parsed again.
    is_tsv = dialect.delimiter == "\t"
    line_number = 1

    def iter_lines(consumed: list[str]) -> Iterator[str]:
        while (line := pending.pop() if pending else next(lines, None)) is not None:
            consumed.append(line)
            yield line

    record_lines: list[str] = []
    for index, line in enumerate(iter_lines(record_lines)):
        cells = line.rstrip("\r\n").split(dialect.delimiter) if line.strip("\r\n") else []
        if dialect.quote != "none" and dialect.quote in line:
            parsed = _parse_quoted(chain([line], iter_lines(record_lines)), dialect)
            if parsed is None:  # Retry without trailing whitespace.
                parsed = _parse_quoted([*record_lines[:-1], record_lines[-1].rstrip()], dialect)
            if parsed is None and name and not is_tsv and index >= dialect.header.row_index:
                raise _make_quoting_error(f"{name}, line {line_number}", dialect, len(cells))
            if parsed is None or (is_tsv and _are_complete_rows(record_lines)):
                pending.extend(reversed(record_lines[1:]))
                del record_lines[1:]
            else:
                cells = parsed
        elif dialect.skip_initial_space:
            cells = [cell.lstrip(" ") for cell in cells]
        yield line_number, cells
        line_number += len(record_lines)
        record_lines.clear()


def _parse_quoted(lines: Iterable[str], dialect: Dialect) -> list[str] | None:
    """Return the cells of the first record, or `None` if its quoting is malformed."""
    reader = csv.reader(
        lines,
        delimiter=dialect.delimiter,
        quotechar=dialect.quote,
        skipinitialspace=dialect.skip_initial_space,
        strict=True,
    )
    try:
        return next(reader)
    except csv.Error:
        return None


def _make_quoting_error(location: str, dialect: Dialect, unquoted_width: int) -> InputError:
    message = (
        f"{location}: a quoted cell is not terminated correctly: close the quote, and double any quote "
        f"character inside it ({dialect.quote * 2})"
    )
    if unquoted_width != len(dialect.header.first_row):
        return InputError(message)
    return InputError(message, ". Or, if the quotes are part of the texts, pass ", Option("quote", "none"))


def _are_complete_rows(lines: list[str]) -> bool:
    """Return whether `lines` are separate TSV rows that literal quote characters would join."""
    tab_counts = {line.count("\t") for line in lines if not line.isspace()}
    return len(lines) > 1 and len(tab_counts) == 1 and tab_counts != {0}


def parse_plain_lines(lines: Iterable[str]) -> Iterator[LocatedRow]:
    """Yield one row per line, including blank lines, so that predictions align with input lines."""
    return ((number, {"text": line.rstrip("\r\n")}) for number, line in enumerate(lines, 1))


def compile_fasttext_pattern(options: ReadOptions) -> re.Pattern[str]:
    """Compile a pattern for a run of prefixed labels anywhere on a line, with any separators between them."""
    label = rf"{options.prefix_pattern}\S*\s*"
    return re.compile(rf"(?<!\S){label}(?:[,;|]\s*{label})*")


def parse_fasttext(lines: Iterable[str], sample: list[str], options: ReadOptions) -> Iterator[LocatedRow]:
    """Yield one row per non-blank line. Prefixed words are its labels, and the remainder is its text."""
    prefix = options.prefix_pattern
    pattern = compile_fasttext_pattern(options)
    if _has_tab_terminated_labels(sample, prefix):
        pattern = re.compile(rf"^(?:{prefix}[^\t]*\t)+|{pattern.pattern}")
    for number, line in enumerate(lines, 1):
        if not line.isspace():
            labels = split_prefixed_labels(" ".join(pattern.findall(line)), prefix)
            label = labels if len(labels) > 1 else "".join(labels)
            yield number, {"label": label, "text": pattern.sub("", line).strip()}


def _has_tab_terminated_labels(sample: list[str], prefix: str) -> bool:
    """Distinguish `__label__New York<TAB>text` (true) from `__label__a title<TAB>body` (false)."""
    labelled = [line.rstrip() for line in sample if re.match(prefix, line)]
    first_cells = [line.partition("\t")[0] for line in labelled if "\t" in line]
    first_words = {cell.partition(" ")[0] for cell in first_cells}
    max_label_count = max(len(first_cells) / 2, 3 * len(first_words))
    return 2 * len(first_cells) > len(labelled) and len(set(first_cells)) <= max_label_count


def parse_label_text(lines: Iterable[str], options: ReadOptions) -> Iterator[LocatedRow]:
    """Yield rows whose label precedes the first delimiter. A line without a delimiter is unlabelled."""
    delimiter = options.delimiter or "\t"
    # With a space as the delimiter, quotes around a word are part of the text.
    dialect = Dialect(delimiter, options.quote or ("none" if delimiter == " " else '"'))
    for number, cells in split_records(lines, dialect):
        if any(map(str.strip, cells)):
            label, *text = cells if len(cells) > 1 else ["", *cells]
            yield number, {"label": label, "text": delimiter.join(text).rstrip("\t")}


class FloatLiteral(float):
    """A JSON number, such as `1.50`, whose `str` is its original literal."""

    literal: str

    def __str__(self) -> str:
        return self.literal


def _parse_float(literal: str) -> float:
    if repr(number := float(literal)) != literal:
        number = FloatLiteral(number)
        number.literal = literal
    return number


_decode_json = json.JSONDecoder(parse_float=_parse_float, strict=False).decode


def read_json(lines: Iterable[str], name: str, options: ReadOptions) -> Table:
    """Read JSON Lines or one JSON document. The content decides which, because suffixes are unreliable."""
    numbered = enumerate(lines, 1)
    non_blank = ((number, line) for number, line in numbered if not line.isspace())
    head = list(islice(non_blank, 2))
    values: Iterator[tuple[int, Any]]
    if len(head) == 2 and re.fullmatch(r'\s*(\{.*\}|".*"|\[.*\])\s*', head[0][1]):
        unit = "line"
        values = ((number, _parse_json(line, name, number)) for number, line in chain(head, non_blank))
    else:
        unit = "record"
        (first_number, first_line), (second_number, second_line) = [*head, (0, "")][:2]
        blank_lines = "\n" * (second_number - first_number - 1)  # They keep error line numbers correct.
        text = "".join([first_line, blank_lines, second_line, *(line for _, line in numbered)])
        values = enumerate(_extract_records(_parse_json(text, name, first_number), name, options), 1)
    table = Table(name, [], _normalize_records(values, f"{name}, {unit}", options), "json", unit)
    if not (sample := table.peek_rows()):
        raise InputError(f"{name} has no records: provide a file with at least one")
    return replace(table, columns=list(dict.fromkeys(key for _, cells in sample for key in cells)))


def _parse_json(text: str, name: str, first_line_number: int) -> Any:
    try:
        return _decode_json(text.rstrip())
    except (ValueError, RecursionError) as error:
        line_number = first_line_number + getattr(error, "lineno", 1) - 1
        cause = getattr(error, "msg", "a value is too long or too deeply nested")
        raise InputError(
            f"{name}, line {line_number} is not valid JSON ({cause}): correct it, or set its format with ",
            Option("format"),
        ) from None


def _extract_records(document: Any, name: str, options: ReadOptions) -> list[Any]:
    """Return the records of an array, a wrapped array, a pandas `orient` layout, or a single record."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    values = document.values()
    has_only_objects = bool(document) and all(isinstance(value, dict) for value in values)
    if text_columns := find_candidates(list(document), options, "text"):
        if has_only_objects:
            return [
                {key: column.get(i) for key, column in document.items()} for i in document[text_columns[0]]
            ]
        if all(isinstance(column, list) for column in values) and len(set(map(len, values))) == 1:
            return [dict(zip(document, cells, strict=True)) for cells in zip(*values, strict=True)]
    elif isinstance(document.get("columns"), list) and isinstance(
        document.get("data"), list
    ):  # orient="split"
        names = list(map(str, document["columns"]))
        return [
            dict(zip(names, row, strict=True)) if isinstance(row, list) and len(row) == len(names) else row
            for row in document["data"]
        ]
    elif has_only_objects:
        if all(find_candidates(list(row), options, "text") for row in islice(values, SAMPLE_ROW_COUNT)):
            return list(values)
    elif not any(key in document for key in PRETOKENIZED_COLUMNS) and not is_label_studio_task(document):
        first_items = {key: value[0] for key, value in document.items() if isinstance(value, list) and value}
        keys = [key for key, item in first_items.items() if isinstance(item, dict)]
        keys = keys or [key for key, item in first_items.items() if isinstance(item, list)]
        if len(keys) > 1:
            raise InputError(
                f"{name} has several arrays of rows ({format_values(keys)}): save each as a separate file, "
                f"and {ROW_FORMAT_HINT}"
            )
        if keys:
            return document[keys[0]]
    return [document]


def _normalize_records(
    values: Iterable[tuple[int, Any]], location: str, options: ReadOptions
) -> Iterator[LocatedRow]:
    """Convert each value to an object, and unify keys such as `Text` and `text` under the first spelling."""
    canonical_keys: dict[str, str] = {}
    known_keys: set[str] = set()
    for number, value in values:
        if isinstance(value, str):
            value = {(options.text_columns or ("text",))[0]: value}
        if isinstance(value, list) and list(map(type, value)) == [str, dict]:  # spaCy's training examples.
            value = {"text": value[0]} | value[1]
        if not isinstance(value, dict):
            raise InputError(f"{location} {number} is not an object with named fields: {ROW_FORMAT_HINT}")
        if not known_keys.issuperset(value):
            renamed = {
                canonical_keys.setdefault(normalize_name(key), key): cell for key, cell in value.items()
            }
            known_keys.update(renamed)
            value = renamed if len(renamed) == len(value) else value
        yield number, value
