"""Reading of a source (file, directory, corpus name or standard input) for training or prediction."""

import logging
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from pyg_textgnn.io import detection, directories, text_formats
from pyg_textgnn.io.annotations import adapt_annotations
from pyg_textgnn.io.binary_formats import read_parquet, read_workbook
from pyg_textgnn.io.columns import PRETOKENIZED_COLUMNS, ColumnRoles, assign_roles
from pyg_textgnn.io.compression import find_parent_archive, read_lines, resolve_archive_member
from pyg_textgnn.io.datasets import CORPORA, is_corpus, open_corpus
from pyg_textgnn.io.label_readers import LABEL_READERS
from pyg_textgnn.io.options import FORMATS, ReadOptions, get_suffix_format
from pyg_textgnn.io.spans import decode_container, parse_offsets, parse_spans
from pyg_textgnn.io.table import Cells, Table
from pyg_textgnn.labels.parsing import is_missing
from pyg_textgnn.utils.errors import InputError, Option

logger = logging.getLogger("pyg_textgnn")

Record = str | dict[str, Any]

TEXT_COLUMN_HINT = ("choose another column with ", Option("text_columns"))
LABEL_COLUMN_HINT = ("add labelled rows, or choose another column with ", Option("label_columns"))
LABEL_LIST_HINT = 'give a list such as ["a", null, "b"], with a label or null for each span'
TAR_MAGIC = ("ustar\0", "ustar  \0")  # At byte 257 of a tar archive.
# The values of `Table.format` to which each format-specific option applies.
FORMATS_BY_OPTION = {
    **dict.fromkeys(
        ["text_columns", "label_columns", "span_fields", "pair_column", "span_column"],
        ("csv", "json", "parquet", "xlsx"),
    ),
    **dict.fromkeys(["delimiter", "quote"], ("csv", "label-text")),
    "no_header": ("csv", "xlsx", "label-text", "fasttext", "lines"),
    "sheet": ("xlsx",),
    "encoding": tuple(set(FORMATS) - {"parquet", "xlsx"}),
    "format": FORMATS,
}
MISSING_LABEL_HINT = (
    "provide one table with a text column and a label column, also if the labels are now in a separate "
    "file. Or, if the first word of each line is its label, pass ",
    Option("format", "label-text"),
    " and ",
    Option("delimiter", " "),
)


@dataclass(frozen=True)
class LabelledData:
    """The labelled rows of a source.

    Attributes:
        records: The text of each row, or a dict of `"text"` and the other fields if the row has any.
        labels: For each row, its label or tags, its score or scores, or a label or `None` for each span.
        groups: The group of each row, if the source has groups.
        text_columns: The columns that the text was read from.
        label_columns: The columns that the labels were read from.
        unlabelled: The locations of the skipped rows without a label, such as `"line 7"`.
        locations: The source and location of each record, such as `"a.csv, line 7"`.
        source: The file or directory that was read. For a directory of splits, this is the split.
        schema: A JSON description of how the data was read, for `ReadOptions.apply_schema`.
    """

    records: list[Record]
    labels: list[Any]
    groups: list[str] | None
    text_columns: tuple[str, ...]
    label_columns: tuple[str, ...]
    unlabelled: list[str]
    source: str = field(default="", compare=False)
    schema: dict[str, Any] = field(default_factory=dict, compare=False)
    locations: list[str] = field(default_factory=list, compare=False)


class Row(NamedTuple):
    """One row of a source.

    Attributes:
        record: The model input: the text, or a dict of `"text"` and the other fields.
        cells: The original cells by column name.
        location: Its source and location, such as `"a.csv, line 7"`.
    """

    record: Record
    cells: Cells
    location: str


@dataclass(frozen=True)
class RowStream:
    """A lazy, single-pass iterable of the `Row` objects of a source."""

    table: Table
    roles: ColumnRoles

    def __iter__(self) -> Iterator[Row]:
        for location, cells in self.table.rows:
            try:
                record = _build_record(cells, self.roles)
            except InputError as error:
                raise InputError(f"{self.table.format_location(location)}: ", *error.args) from None
            yield Row(record, cells, self.table.format_location(location))


def stream_rows(
    source: str | os.PathLike[str], options: ReadOptions | None = None, split: str = "test"
) -> RowStream:
    """Open a source for prediction. It needs no labels.

    Args:
        source: A file, a directory, a corpus name, or `-` for standard input.
        options: How to read the source. By default, everything is detected.
        split: The split to read if the source has splits: `"train"`, `"val"` or `"test"`.

    Returns:
        The rows, which are read lazily.

    Raises:
        InputError: Immediately if the text columns cannot be found, and during iteration for an invalid row.
    """
    options = options or ReadOptions()
    table = _open_table(os.fspath(source), options, split, labelled=False)
    return RowStream(table, assign_roles(table, options, labelled=False))


def read_labelled(
    source: str | os.PathLike[str], options: ReadOptions | None = None, split: str = "train"
) -> LabelledData:
    """Read the labelled rows of a source into memory. Unlabelled rows are skipped with a warning.

    Args:
        source: A file, a directory, a corpus name, or `-` for standard input.
        options: How to read the source. By default, everything is detected.
        split: The split to read if the source has splits: `"train"`, `"val"` or `"test"`.

    Returns:
        The data, whose `records` and `labels` are the arguments of `fit`.

    Raises:
        InputError: If the source cannot be read, a row is invalid, or no row has a label.
    """
    options = options or ReadOptions()
    table = _open_table(os.fspath(source), options, split, labelled=True)
    roles = assign_roles(table, options, labelled=True)
    label_reader = LABEL_READERS[options.task](table, roles, options)
    records, labels, groups, unlabelled, locations = [], [], [], [], []
    for location, cells in table.rows:
        try:
            if (label := label_reader.parse_row(cells)) is None:
                unlabelled.append(f"{table.unit} {location}")
                continue
            records.append(record := _build_record(cells, roles))
            if roles.span and "spans" in record and (span_count := len(record["spans"])) != len(label):
                raise InputError(
                    f"there are {span_count:,} spans but {len(label):,} labels: {LABEL_LIST_HINT}"
                )
        except InputError as error:
            raise InputError(f"{table.format_location(location)}: ", *error.args) from None
        labels.append(label)
        locations.append(table.format_location(location))
        if roles.group:
            group = cells.get(roles.group)
            # A row without a group gets a unique one, whose leading space prevents collisions.
            groups.append(f" {location}" if is_missing(group) else sys.intern(str(group).strip()))
    if not records:
        if not unlabelled:
            raise InputError(f"{table.name} has no rows: add labelled rows")
        hint = table.hint if table.has_fixed_columns else LABEL_COLUMN_HINT
        raise InputError(f"{table.name} has no row with a label: ", *hint)
    if not any(record if isinstance(record, str) else record.get("text", True) for record in records):
        hint = ("add the texts",) if table.has_fixed_columns else TEXT_COLUMN_HINT
        raise InputError(f"Every text in {table.name} is empty: ", *hint)
    if unlabelled:
        listing = ", ".join(unlabelled[:5]) + (", ..." if len(unlabelled) > 5 else "")
        row_count = len(records) + len(unlabelled)
        logger.warning(
            f"{table.name}: {len(unlabelled)} of {row_count} rows skipped for no label ({listing})"
        )
    schema = {
        "text_columns": list(roles.text),
        "label_columns": list(roles.labels),
        "label_separator": options.label_separator,
        "label_prefix": options.label_prefix,
        "layout": table.layout,
        "span_fields": list(options.span_fields),
        "task": options.task,
        "pair_column": roles.pair if roles.pair and any(record["text_pair"] for record in records) else None,
        "span_column": roles.span,
        "label_ids": options.label_ids,
    }
    labels = label_reader.unify_types(labels)
    return LabelledData(
        records, labels, groups or None, roles.text, roles.labels, unlabelled, table.name, schema, locations
    )


def _build_record(cells: Cells, roles: ColumnRoles) -> Any:
    text = "\n\n".join(filter(None, [_get_text(cells, column) for column in roles.text]))
    fields = {}
    for column, cell in cells.items():
        if column in roles.excluded:
            continue
        if column not in PRETOKENIZED_COLUMNS:
            fields[sys.intern(column)] = cell  # The JSON decoder allocates new keys for every line.
        elif (items := _parse_pretokenized(cell)) is not None:
            fields[sys.intern(column)] = items
    for name, columns in roles.span_fields.items():
        fields[name] = _parse_span_field(cells, columns)
    if roles.pair:
        fields["text_pair"] = _get_text(cells, roles.pair, "pair_column")
    if roles.span:
        cell = fields.pop(roles.span, cells.get(roles.span))
        fields.pop("spans", None)  # Another column of that name is not the model's input.
        if not is_missing(cell):
            fields["spans"] = parse_spans(cell)[0]
            _validate_spans(fields["spans"], len(text) if roles.text else sys.maxsize)
    if not text and any(column in fields for column in PRETOKENIZED_COLUMNS):
        return fields
    if not roles.text and not all(is_missing(cells.get(column)) for column in PRETOKENIZED_COLUMNS):
        raise InputError(
            "tokens and sentences must be lists of strings: correct them, or ", *TEXT_COLUMN_HINT
        )
    return {"text": text, **fields} if fields else text


def _validate_spans(spans: list[list[int]], text_length: int) -> None:
    for start, end in spans:
        if not start < end <= text_length:
            raise InputError(
                f"the span {[start, end]} is empty or outside the text of {text_length:,} characters: "
                "offsets must select text[start:end] in Python, which counts an emoji once"
            )


def _parse_span_field(cells: Cells, columns: list[str]) -> list[int] | None:
    """Return the start and end offsets in `columns`, or `None` if both cells are empty."""
    offsets = [cells.get(column) for column in columns]
    if all(map(is_missing, offsets)):
        return None
    if (span := parse_offsets(*offsets)) is None:
        raise InputError(f"the columns {columns} must hold two non-negative integers, not {offsets!r:.60}")
    return span


def _parse_pretokenized(cell: Any) -> list[Any] | None:
    """Return the tokens or sentences in a cell, or `None` for a count, ids or objects."""
    cell = decode_container(cell)
    return cell if isinstance(cell, list) and not (cell and isinstance(cell[0], int | dict)) else None


def _get_text(cells: Cells, column: str, option: str = "text_columns") -> str:
    if isinstance(cell := cells.get(column), dict | list | bytes):
        raise InputError(
            f"{column!r} holds a {type(cell).__name__}, not text: choose another column with ", Option(option)
        )
    return "" if is_missing(cell) else str(cell)


def _open_table(source: str, options: ReadOptions, split: str, labelled: bool) -> Table:
    """Open `source`, reading only as much as is needed to determine its columns."""
    if options.schema.get("layout"):  # A cell that equals a saved column number is not a header.
        options = options.drop_saved_columns()
    table = _open_source(source, options, split, labelled)
    # Not an error, because the same options apply to training, validation and test data in any format.
    for option, formats in FORMATS_BY_OPTION.items():
        if getattr(options, option) != getattr(ReadOptions(), option) and table.format not in formats:
            words = option.replace("_", " ").removesuffix("s")
            logger.warning(f"{table.name} is read as {table.format}, which does not use the {words} option")
    return adapt_annotations(table, options, labelled)


def _open_source(source: str, options: ReadOptions, split: str, labelled: bool) -> Table:
    open_file = partial(_open_file, options=options, labelled=labelled)
    if is_corpus(source):
        return open_corpus(source, split)
    if source == "-" or find_parent_archive(source):
        return open_file(source)
    if not os.path.exists(source):
        raise InputError(
            f"{source!r} does not exist: pass a file, a directory or a corpus ({', '.join(CORPORA)}; "
            "add :train or :test for a split)"
        )
    paths = directories.find_split(Path(source), split) if os.path.isdir(source) else [Path(source)]
    if len(paths) == 1:
        if not paths[0].is_dir():
            return open_file(str(paths[0]))
        if options.format == "folder" or not (
            options.format or options.no_header or directories.contains_only_tables(paths)
        ):
            return directories.read_class_directories(paths[0], options)
    return directories.read_shards(paths, open_file, label_by_file=labelled and options.format == "lines")


def _open_file(path: str, options: ReadOptions, labelled: bool) -> Table:
    path = resolve_archive_member(path)
    name = "standard input" if path == "-" else path
    match options.format or get_suffix_format(path):
        case "folder":
            raise InputError(f"{name} is not a directory: omit ", Option("format"))
        case "parquet":
            return read_parquet(path, name)
        case "xlsx":
            return read_workbook(path, name, options)
        case file_format:
            return _open_text_file(path, name, file_format, options, labelled)


def _open_text_file(
    path: str, name: str, file_format: str | None, options: ReadOptions, labelled: bool
) -> Table:
    remainder = read_lines(path, name, options.encoding)
    sample = detection.take_sample(remainder)
    if sample and sample[0].startswith(TAR_MAGIC, 257):
        raise InputError(f"{name} is a tar archive: extract it")
    may_be_delimited = options.format in (None, "csv", "tsv")
    if may_be_delimited and sample and (directive := re.fullmatch(r'"?sep=(.)"?\s*', sample[0])):  # Excel
        options = replace(options, delimiter=options.delimiter or directive[1])
        sample[0] = "\n"
    if not sample or (file_format not in (None, "lines") and not any(map(str.strip, sample))):
        raise InputError(f"{name} is empty: provide a file with at least one row")
    lines = chain(sample, remainder)
    hint = detection.build_fasttext_hint(sample, options)

    if may_be_delimited and (
        dialect := detection.detect_headerless_dialect(sample, name, options, file_format)
    ):
        return replace(
            text_formats.read_delimited(lines, name, dialect), hint=hint if dialect.header.width == 1 else ()
        )
    if not options.format and file_format in (None, "tsv"):
        file_format = detection.detect_format(sample, name, options, file_format, labelled)
    match file_format:
        case "json" | "jsonl":
            return text_formats.read_json(lines, name, options)
        case "lines":
            rows = text_formats.parse_plain_lines(lines)
            return Table(name, ["text"], rows, "lines", hint=hint or MISSING_LABEL_HINT)
        case "fasttext":
            rows = text_formats.parse_fasttext(lines, sample, options)
            return Table(name, ["label", "text"], rows, "fasttext", hint=hint or MISSING_LABEL_HINT)
        case "label-text":
            rows = text_formats.parse_label_text(lines, options)
            hint = ("set the character that follows each label with ", Option("delimiter"))
            return Table(name, ["label", "text"], rows, "label-text", hint=hint)
    dialect = detection.detect_dialect(sample, options, "\t" if file_format == "tsv" else ",")
    is_grid = detection.detect_numbered_dialect(sample, dialect.delimiter, options.quote).is_conclusive
    return replace(text_formats.read_delimited(lines, name, dialect), hint=() if is_grid else hint)
