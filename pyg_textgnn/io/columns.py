"""Selection of the text, pair, label, group and span columns of a table."""

import logging
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

from pyg_textgnn.io.options import SPAN_FIELD, ReadOptions
from pyg_textgnn.io.spans import has_labelled_spans
from pyg_textgnn.io.table import Hint, Table
from pyg_textgnn.utils.errors import InputError, Option, format_values

logger = logging.getLogger("pyg_textgnn")

# A column is recognized if its name consists only of a role's keywords, as `Review Text` does.
KEYWORDS = {
    "text": {"text", "texts", "content", "body", "document", "sentence", "review", "comment", "message"}
    | {"tweet", "文本", "内容", "正文"},
    "label": {"label", "labels", "class", "category", "categories", "target", "sentiment", "topic", "tag"}
    | {"tags", "cats", "标签", "类别", "分类"},
}
SCORE_KEYWORDS = {"score", "scores", "rating", "grade", "stars", "分数", "评分"}
PRETOKENIZED_COLUMNS = ("tokens", "sentences")
SPAN_NAMES = ("spans", "entities", "ents", "annotations")
NO_HEADER = Option("no_header", True)
SINGLE_QUOTE = Option("quote", "'")
SPAN_TASK = Option("task", "spans")


@dataclass(frozen=True)
class ColumnRoles:
    """The role of each column, by the table's own column names.

    Attributes:
        text: The columns that form the text.
        labels: The label column, or the indicator columns.
        group: The group column, if any.
        excluded: The columns that do not become record fields.
        span_fields: The start and end column of each span field.
        pair: The column with the second text of a pair, if any.
        span: The column or span field with the spans to label, if any.
    """

    text: tuple[str, ...]
    labels: tuple[str, ...]
    group: str | None
    excluded: frozenset[str]
    span_fields: dict[str, list[str]]
    pair: str | None
    span: str | None


def normalize_name(name: str) -> str:
    """Normalize the case, whitespace, hyphens and underscores of a column name."""
    return re.sub(r"[\s_\-\ufeff]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


def match_columns(columns: Sequence[str], names: Sequence[str | None]) -> list[str]:
    """Return the columns whose normalized name equals that of any of `names`."""
    keys = {normalize_name(name) for name in names if name}
    return [column for column in columns if normalize_name(column) in keys]


def find_candidates(columns: Sequence[str], options: ReadOptions, role: str) -> list[str]:
    """Return the best matching columns for `role`, which is `"text"` or `"label"`."""
    named = match_columns(columns, options.get_column_names(role))
    if named or getattr(options, f"{role}_columns"):
        return named
    other_role = options.label_columns if role == "text" else find_candidates(columns, options, "text")
    reserved = match_columns(
        columns, [*other_role, options.group_column, options.pair_column, options.span_column]
    )
    keywords = KEYWORDS[role] | (SCORE_KEYWORDS if (role, options.task) == ("label", "regression") else set())
    available = [column for column in columns if column not in reserved]
    return match_columns(available, [role]) or [
        column for column in available if keywords.issuperset(normalize_name(column).split(" "))
    ]


def has_single_quotes(cells: Sequence[object]) -> bool:
    """Return whether a row appears to contain a single-quoted text."""
    texts = [str(cell).strip() for cell in cells]
    return any(text.startswith("'") for text in texts) and any(text.endswith("'") for text in texts)


def assign_roles(table: Table, options: ReadOptions, labelled: bool) -> ColumnRoles:
    """Assign a role to each column. A label column is required only if `labelled` is true.

    Raises:
        InputError: If a column is missing or ambiguous. The message names the option to set.
    """
    # Saved column numbers apply only to a table of equal width, and saved names only to one with a header.
    if (table.layout or {}).get("width") != (options.schema.get("layout") or {}).get("width"):
        options = options.drop_saved_columns()
    for option, task in (("span_column", "spans"), ("decimal", "regression")):
        if getattr(options, option) and options.task != task:
            raise InputError(Option(option), " applies only to a model trained with ", Option("task", task))
    selector = _ColumnSelector(table, options, labelled)
    spans = {}
    pair = span = None
    text: tuple[str, ...]
    labels: tuple[str, ...]
    if table.has_fixed_columns:
        if labelled and "label" not in table.columns:
            raise InputError(f"{table.name} reads as plain lines, with no labels: ", *table.hint)
        text, labels, excluded = ("text",), ("label",), table.columns
    else:
        text = selector.select_text()
        pair = selector.select_optional("pair_column", "text_pair", text)
        for name, *offset_columns in (SPAN_FIELD.findall(field)[0] for field in options.span_fields):
            if match_columns(table.columns, offset_columns) or name not in table.columns:
                spans[name] = [selector.select_named(column, "span_fields") for column in offset_columns]
        if options.task == "spans":
            labels, span = selector.select_span_columns(text, list(spans))
        else:
            labels = selector.select_labels(text, table.annotation_columns) if labelled else ()
        if pair in (*text, *labels):
            raise InputError(f"{pair!r} is already the text or the label: change ", Option("pair_column"))
        # If the model's label column is absent, a column named "tags" or "target" may be an input field.
        names = options.get_column_names("label")
        unused = (
            match_columns(table.columns, names) if names else find_candidates(table.columns, options, "label")
        )
        excluded = ["text", *text, *labels, *unused, *(name for name in table.columns if not name.strip())]
        excluded += filter(None, [pair, span])
    if table.header_is_suspect and options.text_columns:
        logger.warning("%s: its header looks like data, which the no-header option would keep", table.name)
    group = "group" if table.has_fixed_columns and "group" in table.columns else None
    if labelled and options.group_column:
        group = selector.select_named(options.group_column, "group_column", [*text, *labels])
    return ColumnRoles(text, labels, group, frozenset(excluded), spans, pair, span)


@dataclass
class _ColumnSelector:
    """Selects the columns for each role, or raises an error that names the option to set."""

    table: Table
    options: ReadOptions
    labelled: bool

    def select_text(self) -> tuple[str, ...]:
        columns = self.table.columns
        if selected := self._select_configured("text", ()):
            return selected
        if self.table.layout and len(columns) == 1:
            return tuple(columns)
        candidates = find_candidates(columns, self.options, "text")
        if not candidates and any(column in columns for column in PRETOKENIZED_COLUMNS):
            return ()
        column = self._select_one(
            candidates, "text_columns", match_columns(columns, self.options.label_columns)
        )
        if saved := self.options.get_column_names("text"):
            logger.warning(
                f"{self.table.name} has no column {format_values(saved)}: reading the text from {column!r}"
            )
        return (column,)

    def select_labels(self, text_columns: tuple[str, ...], annotated: Sequence[str]) -> tuple[str, ...]:
        candidates = annotated or find_candidates(self.table.columns, self.options, "label")
        labels = self._select_configured("label", text_columns) or (
            self._select_one(candidates, "label_columns", text_columns),
        )
        if overlap := set(labels) & set(text_columns):
            message = f"{min(overlap)!r} cannot be both text and label: change "
            raise InputError(message, Option("text_columns"), " or ", Option("label_columns"))
        return labels

    def select_span_columns(
        self, text: tuple[str, ...], span_fields: list[str]
    ) -> tuple[tuple[str, ...], str | None]:
        """Return the label column and the span column, which are one column if the spans have labels."""
        options, sample = self.options, self.table.peek_rows()
        explicit = options.span_column
        annotated = [
            column
            for column in self.table.columns
            if not explicit or match_columns([column], [explicit, *options.label_columns])
            if any(has_labelled_spans(cells.get(column)) for _, cells in sample)
        ]
        labels = self.select_labels(text, annotated) if self.labelled else ()
        if len(labels) > 1:
            raise InputError("each span has one label: pass ", Option("label_columns"), " only once")
        if (name := explicit or options.schema.get("span_column") or "spans") in span_fields:
            return labels, name
        if not explicit and labels and labels[0] in annotated:
            return labels, labels[0]
        span = self.select_optional("span_column", "spans", text) or next(iter(annotated), None)
        if span is None and (saved := options.schema.get("span_column")):
            logger.warning(f"{self.table.name} has no column {saved!r}: its sentences are the spans")
        return labels, span

    def select_optional(self, option: str, default: str, reserved: Sequence[str]) -> str | None:
        """Select the column that `option` names, or else the saved one, or else `default` if it exists."""
        if name := getattr(self.options, option):
            return self.select_named(name, option, reserved)
        available = [column for column in self.table.columns if column not in reserved]
        saved = self.options.schema.get(option)
        candidates = match_columns(available, [saved]) or match_columns(available, [default])
        is_required = saved and option == "pair_column"
        return self._select_one(candidates, option, reserved, saved) if candidates or is_required else None

    def select_named(self, name: str, option: str, reserved: Sequence[str] = ()) -> str:
        # A column number must not match a numeric label in a data row that was read as the header.
        is_number = name.isdecimal() and self.table.header_is_suspect
        candidates = [] if is_number else match_columns(self.table.columns, [name])
        return name if name in candidates else self._select_one(candidates, option, reserved, name)

    def _select_configured(self, role: str, reserved: Sequence[str]) -> tuple[str, ...]:
        """Select the explicit columns for `role`, or the saved ones if the table has any of them."""
        names = self.options.get_column_names(role)
        if not getattr(self.options, f"{role}_columns") and not match_columns(self.table.columns, names):
            return ()
        return tuple(dict.fromkeys(self.select_named(name, f"{role}_columns", reserved) for name in names))

    def _select_one(
        self, candidates: Sequence[str], option: str, reserved: Sequence[str], name: str | None = None
    ) -> str:
        if len(candidates) == 1:
            return candidates[0]
        role = option.partition("_")[0]
        if candidates:
            raise InputError(
                f"{self.table.name} has several columns that could be the {role}: choose from "
                f"{_format_names(candidates)} with ",
                Option(option),
            )
        missing = f"column {name!r}" if name else f"{role} column with a recognized name"
        raise InputError(f"{self.table.name} has no {missing}: ", *self._build_hint(option, reserved))

    def _build_hint(self, option: str, reserved: Sequence[str]) -> Hint:
        """List every option that is still required, so that the next attempt succeeds."""
        table = self.table
        is_text = option == "text_columns"  # A matched text column confirms the header.
        if table.hint and (is_text or table.layout):
            return table.hint
        if is_text and table.first_row and all(re.fullmatch(r"\s*'.*'\s*", name) for name in table.columns):
            return "its cells are in single quotes, so pass ", SINGLE_QUOTE
        if self.labelled and len(table.columns) == 1 and table.delimiter:
            return "it has only one column, so add another, or set the delimiter with ", Option("delimiter")
        choices = [column for column in table.columns if column.strip() and column not in reserved]
        if not choices:
            return ("add such a column",)
        required: Hint = (" with ", Option(option))
        if is_text and self.labelled and not find_candidates(table.columns, self.options, "label"):
            required += (" and ", Option("label_columns"))
        samples = ", ".join(
            f"{n} ({cell[:30]!r})" for n, cell in enumerate(table.first_row[:50], 1) if str(n) not in reserved
        )
        if table.layout:
            return f"choose from {samples}", *required
        hint: Hint = (f"choose from {_format_names(choices)}", *required)
        if is_text and table.header_is_suspect:
            hint = (
                "it seems to have no header, so pass ",
                NO_HEADER,
                f" and choose from {samples}",
                *required,
            )
            if has_single_quotes(table.first_row):
                hint += (". Its texts are in single quotes, so also pass ", SINGLE_QUOTE)
        elif is_text and table.first_row:
            hint += (". If it has no header, pass ", NO_HEADER, " and use column numbers, from 1")
        if option == "label_columns" and self.options.task != "spans" and match_columns(choices, SPAN_NAMES):
            hint += (". If its spans have the labels, pass ", SPAN_TASK)
        if is_text and table.delimiter and not self.labelled:
            hint += (". If each line is one text, pass ", Option("format", "lines"))
        return hint


def _format_names(names: Sequence[str]) -> str:
    """Format column names untruncated, with a space for each line break, so that they can be typed."""
    return format_values([re.sub(r"\s", " ", name) for name in names], 50, width=None)
