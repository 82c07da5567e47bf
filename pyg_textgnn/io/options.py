"""Options that control how a data source is read."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import Any, Self

from pyg_textgnn.labels.parsing import flatten_labels
from pyg_textgnn.utils.errors import InputError, Option

FORMATS = ("csv", "tsv", "jsonl", "json", "parquet", "xlsx", "fasttext", "label-text", "lines", "folder")
TASKS = ("classification", "regression", "spans")
FORMAT_BY_SUFFIX = {
    ".csv": "csv",
    **dict.fromkeys([".tsv", ".tab"], "tsv"),
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], "json"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".xlsx", ".xlsm", ".xls", ".ods"], "xlsx"),
}
SPAN_FIELD = re.compile(r"\s*([^=]+?)\s*=([^,]+),([^,]+)")
# For each string option: a regular expression for its valid values, and their description.
CONSTRAINTS = {
    "delimiter": (r'[^"\r\n]', "one character, such as ';', or 'tab'"),
    "quote": (r"none|[^\s,;|]", "one character, such as \"'\", or 'none'"),
    "label_separator": (r"(?s).+", "the text between the tags, such as ','"),
    "label_prefix": (r"\s*\S+\s*", "the start of a word, such as '__class__'"),
    "format": ("|".join(FORMATS), f"one of {', '.join(FORMATS)}"),
    "task": ("|".join(TASKS), f"one of {', '.join(TASKS)}"),
    "decimal": ("[.,]", "'.' or ','"),
}


def get_suffix_format(file_name: str) -> str | None:
    """Return the table format that the suffix of `file_name` indicates, ignoring `.gz` and `.zip`."""
    return FORMAT_BY_SUFFIX.get(PurePath(file_name.lower().removesuffix(".zip").removesuffix(".gz")).suffix)


@dataclass(frozen=True)
class ReadOptions:
    """How to read a source. Options that are not set are detected from the file.

    Attributes:
        text_columns: The columns that are joined, separated by a blank line, to form the text.
        label_columns: The label column, or several 0/1 indicator columns whose names are the labels. For
            regression, a column for each target.
        group_column: Rows with equal values in this column stay on the same side of a split.
        label_separator: Splits a label cell into several labels.
        sheet: The name of a worksheet, or its number from 1.
        encoding: The encoding of text files.
        delimiter: The character between cells. `tab` and `\\t` both denote a tab.
        format: One of `FORMATS`.
        no_header: Whether the table has no header, so that its columns are numbered from 1.
        quote: The quote character, if it is not `"`, or `none` to disable quoting.
        label_prefix: The prefix that is removed from each label, if it is not fastText's `__label__`.
        span_fields: `NAME=START,END` adds the span field `NAME` from the offset columns `START` and `END`.
        label_ids: Whether to read Hugging Face `ClassLabel` columns as integer ids instead of names.
        schema: The `LabelledData.schema` of a model's training data. Its columns are used if the file has
            them, whereas the columns that other options name are required.
        task: What the labels are: classes or tags (`"classification"`), numbers (`"regression"`), or a label
            for each span (`"spans"`).
        pair_column: The column with the second text of a pair. The default is `text_pair`, if it exists.
        span_column: For the task `"spans"`, the column with the character offsets. The default is the column
            whose spans have labels, or else `spans`, if it exists.
        decimal: For the task `"regression"`, the decimal separator of the scores: `"."` or `","`.

    Raises:
        InputError: If an option has an invalid value.
    """

    text_columns: tuple[str, ...] = ()
    label_columns: tuple[str, ...] = ()
    group_column: str | None = None
    label_separator: str | None = None
    sheet: str | None = None
    encoding: str = "utf-8"
    delimiter: str | None = None
    format: str | None = None
    no_header: bool = False
    quote: str | None = None
    label_prefix: str | None = None
    span_fields: tuple[str, ...] = ()
    label_ids: bool = False
    schema: Mapping[str, Any] = field(default_factory=dict)
    task: str = "classification"
    pair_column: str | None = None
    span_column: str | None = None
    decimal: str | None = None

    def __post_init__(self) -> None:
        for option in ("text_columns", "label_columns", "span_fields"):
            names = getattr(self, option) or ()
            object.__setattr__(
                self, option, tuple(map(str, [names] if isinstance(names, str | int) else names))
            )
        for option in ("group_column", "pair_column", "span_column"):
            if getattr(self, option) is not None:
                object.__setattr__(self, option, str(getattr(self, option)))
        if self.delimiter in ("tab", "\\t"):
            object.__setattr__(self, "delimiter", "\t")
        for option, (pattern, description) in CONSTRAINTS.items():
            if (value := getattr(self, option)) is not None and not re.fullmatch(pattern, value):
                raise self._make_error(option, description)
        if not all(map(SPAN_FIELD.fullmatch, self.span_fields)):
            raise self._make_error("span_fields", "NAME=START,END, such as 'aspect=from,to'")
        if self.quote is not None and self.quote == self.delimiter:
            raise self._make_error("quote", "different from the delimiter")
        try:
            "a".encode(self.encoding)
        except LookupError:
            raise self._make_error("encoding", "a name such as utf-8, cp1252, utf-16 or gb18030") from None

    def _make_error(self, option: str, expected: str) -> InputError:
        return InputError(Option(option), f" must be {expected}, not {getattr(self, option)!r}")

    @property
    def prefix_pattern(self) -> str:
        """A regular expression for the prefix of a fastText label."""
        prefixes = {"__label__", self.label_prefix or self.schema.get("label_prefix") or "__label__"}
        longest_first = sorted(prefixes, key=len, reverse=True)  # One may be a prefix of the other.
        return f"(?:{'|'.join(map(re.escape, longest_first))})"

    def get_column_names(self, role: str) -> Sequence[str]:
        """Return the explicit column names for `role`, `"text"` or `"label"`, or else those in `schema`."""
        return getattr(self, f"{role}_columns") or self.schema.get(f"{role}_columns", ())

    def drop_saved_columns(self) -> Self:
        """Return a copy whose `schema` has no column names."""
        return replace(
            self, schema={key: value for key, value in self.schema.items() if "_column" not in key}
        )

    def apply_schema(self, schema: Any, classes: Sequence[Any] = ()) -> Self:
        """Return a copy that reads data consistently with a model's training data.

        Args:
            schema: The `LabelledData.schema` of the training data, as saved in the model's `metadata_`.
                Any other value is ignored, because `metadata_` may hold user data.
            classes: The model's classes or training labels. If all are integers, `label_ids` is enabled.
        """
        schema = schema if isinstance(schema, Mapping) and "text_columns" in schema else {}
        names = [str(label) for label in flatten_labels(classes) if label is not None]
        task = schema.get("task", self.task)
        has_integer_classes = (
            task != "regression" and bool(names) and all(name.lstrip("-").isdecimal() for name in names)
        )
        return replace(
            self,
            label_separator=self.label_separator or schema.get("label_separator"),
            span_fields=self.span_fields or schema.get("span_fields", ()),
            label_ids=self.label_ids or schema.get("label_ids") or has_integer_classes,
            task=task,
            schema=schema,
        )
