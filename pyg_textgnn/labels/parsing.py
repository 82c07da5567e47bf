"""Parsing and normalization of label values, shared by `fit` and the file readers."""

import ast
import json
import logging
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from typing import Any

from pyg_textgnn.utils.errors import InputError, Option

logger = logging.getLogger("pyg_textgnn")

Label = str | int | float | bool

NUMBER = re.compile(r"[-+]?(?:\d++(?:\.\d*+)?|\.\d++)(?:[eE][-+]?\d++)?")
# A serialized list, tuple or set: `['a', 'b']` from Python, `['a' 'b']` and `[1. 0.]` from NumPy.
LIST_ITEM = re.compile(rf"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|{NUMBER.pattern}|(?i:true|false)""")
_ITEMS = rf"(?:[\s,]*+(?>{LIST_ITEM.pattern}))*[\s,]*"
LIST_CELL = re.compile(rf"\[{_ITEMS}\]|\({_ITEMS}\)|\{{{_ITEMS}\}}|set\(\)")
SEPARATORS = ",;|，；、"
# doccano joins tags with `#`, which also occurs in class names such as "C#" and "Issue #1".
HASH_SEPARATOR = re.compile(r"\S#\S")
_ZERO_SUFFIX = re.compile(r"-?\d+(?=\.0$)|\d{4}-\d\d-\d\d(?=[ T]00:00:00(\.0+)?$)")
_LONG_FRACTION = re.compile(r"-?\d{1,9}\.\d{9,}")


def is_missing(cell: Any) -> bool:
    """Return whether a cell is blank, `None` or NaN. Strings such as `NA` and `null` are values."""
    if isinstance(cell, str):
        return not cell or cell.isspace()
    return cell is None or cell != cell


def get_label_key(label: Any) -> str:
    """Return the string that identifies a label. `1`, `1.0` and `"1"` share a key, and `"01"` has another."""
    return str(int(label)) if isinstance(label, float) and label.is_integer() else str(label)


def normalize_label(label: object) -> str:
    """Return the label as a string without serialization artifacts.

    These are pandas' `1.0` for 1, Excel's `TRUE`, a date's midnight timestamp, the extra digits of a widened
    float32, and fastText's prefix.
    """
    text = str(label).removeprefix("__label__")
    if text.lower() in ("true", "false"):
        return text.lower()
    if _LONG_FRACTION.fullmatch(text):
        from numpy import float32  # Imported lazily to keep `--help` fast.

        return str(float32(text)) if float(float32(text)) == float(text) else text
    return match[0] if (match := _ZERO_SUFFIX.match(text)) else text


def fold_spelling(label: Any) -> str:
    """Return the key that spelling variants share, such as `Positive`, `positive` and `positive.`.

    A single letter keeps its case, and a label that consists of punctuation keeps its characters.
    """
    key = get_label_key(label)
    text = " ".join(unicodedata.normalize("NFKC", key).split()).rstrip(".,;。 ")
    return (text or key) if len(text) <= 1 else normalize_label(text).casefold()


def log_merged_spellings(merges: Iterable[tuple[Label, Label]]) -> None:
    """Log a warning that lists the `(spelling, class)` pairs in `merges`, if there are any."""
    if descriptions := [f"{spelling!r} as {label!r}" for spelling, label in merges]:
        listing = ", ".join(descriptions[:20]) + (", ..." if len(descriptions) > 20 else "")
        logger.warning(
            f"merged label spellings, reading {listing}. "
            "Training with keep_labels=True (--keep-labels) keeps them distinct"
        )


def parse_binary(value: Any) -> int | None:
    """Return 0 or 1 if `value` represents one, as `True`, `"1.00"` and `"0e+00"` do, or else `None`."""
    return _parse_binary_string(str(to_builtin_labels(value)))


@lru_cache(maxsize=256)
def _parse_binary_string(text: str) -> int | None:
    text = text.strip().lower()
    if re.fullmatch(r"[01](\.0*)?(e[+-]?0+)?", text):  # Excel writes `1.00`, and NumPy `1.0e+00`.
        return int(text[0])
    return {"false": 0, "true": 1, "-0.0": 0}.get(text)


def parse_indicator_matrix(rows: Sequence[Any]) -> list[list[Any]] | None:
    """Return `rows` as integers if they form a 0/1 matrix of two or more columns, or else `None`."""
    if not all(isinstance(row, list) and len(row) == len(rows[0]) > 1 for row in rows):
        return None
    matrix = [list(map(parse_binary, row)) for row in rows]
    return matrix if matrix and not any(None in row for row in matrix) else None


def to_label_list(labels: Iterable[Any]) -> list[Any]:
    """Convert labels to built-in types: one label per row, or one list per row if any row has a list.

    The rows of an indicator matrix become lists of the integers 0 and 1.
    """
    values = list(map(to_builtin_labels, labels))
    if not any(isinstance(value, list) for value in values):
        return values
    rows = [value if isinstance(value, list) else [value] for value in values]
    return parse_indicator_matrix(rows) or rows


def flatten_labels(rows: Iterable[Any]) -> Iterator[Any]:
    """Iterate over the labels of `rows`, each of which is a label or a list of labels."""
    return chain.from_iterable(row if isinstance(row, list) else [row] for row in rows)


def to_builtin_labels(value: Any) -> Any:
    """Convert a NumPy, torch, pyarrow or polars value to built-in types, and any collection to a list."""
    if type(value) is str:
        return value
    if getattr(getattr(value, "dtype", None), "kind", None) in ("M", "m") and value.ndim == 0:
        return value  # `tolist` would turn a timestamp into an integer, which is a valid label.
    for method in ("tolist", "as_py", "to_list"):
        if hasattr(value, method):
            return getattr(value, method)()
    return list(map(to_builtin_labels, value)) if isinstance(value, list | tuple | set | frozenset) else value


def split_tags(cell: str, separator: str) -> list[str]:
    """Return the tags in a cell such as `a|b` or `['a', 'b']`."""
    cell = cell.strip()
    if LIST_CELL.fullmatch(cell):
        tags = list(map(_unquote_item, LIST_ITEM.findall(cell)))
    elif re.fullmatch(r"\[[^[]*\]|\{[^{:]*\}", cell):  # PostgreSQL writes `{a,b}`.
        tags = cell[1:-1].split(separator)
    else:
        tags = cell.split(separator)
    return [tag.strip() for tag in tags if tag.strip()]


def _unquote_item(item: str) -> str:
    """Remove the JSON or Python quotes and escapes from an item of a serialized list."""
    if "\\" in item:
        with suppress(ValueError, SyntaxError):
            return json.loads(item) if item[0] == '"' else ast.literal_eval(item)
    return item[1:-1] if item[0] in "'\"" else item


def split_known_tags(cells: Iterable[Any], classes: Iterable[Label]) -> list[Any]:
    """Convert `cells` to lists of tags, splitting each string that joins any of `classes`."""
    known_keys = set(map(fold_spelling, classes))

    def split_cell(cell: Any) -> Any:
        if isinstance(cell, str) and fold_spelling(cell) not in known_keys:
            for separator in SEPARATORS + ("#" if HASH_SEPARATOR.search(cell) else ""):
                tags = split_tags(cell, separator)
                if LIST_CELL.fullmatch(cell) or known_keys.intersection(map(fold_spelling, tags)):
                    return tags
        return cell if isinstance(cell, list) else [cell]

    return to_label_list(map(split_cell, cells))


def split_prefixed_labels(cell: str, prefix_pattern: str) -> list[str]:
    """Return the labels in a cell such as `__label__a, __label__b` or `__label__a/__label__b`."""
    parts = [part.strip() for part in re.split(rf"(?:/ ?)?{prefix_pattern}", cell)]
    return [part.rstrip(SEPARATORS + " ") or part for part in parts if part]  # A comma can be a label.


def parse_label_object(cell: Any) -> list[Any] | None:
    """Return the labels in `{"choices": [...]}` or `{"label": 0 or 1, ...}`, or `None` for other cells.

    These are the formats of Label Studio and spaCy. The object may be serialized as JSON or a Python literal.
    """
    if isinstance(cell, str) and cell.lstrip().startswith("{") and ":" in cell:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            cell = json.loads(cell) if cell.lstrip("{ \n").startswith('"') else ast.literal_eval(cell)
    if not isinstance(cell, dict):
        return None
    return cell["choices"] if isinstance(cell.get("choices"), list) else parse_indicators(cell) or []


def parse_indicators(cells: dict[str, Any]) -> list[Label] | None:
    """Return the keys of `cells` whose value is 1, or `None` if every value is missing.

    Raises:
        InputError: If a value is neither 0, 1 nor missing.
    """
    indicators = {name: parse_binary(cell) for name, cell in cells.items() if not is_missing(cell)}
    for name, indicator in indicators.items():
        if indicator is None:
            raise InputError(
                f"{name!r} holds {cells[name]!r:.60}, but a label indicator must be 0 or 1: convert the "
                "values, or name only one column of class labels with ",
                Option("label_columns"),
                ". For several scores per text, use ",
                Option("task", "regression"),
            )
    return [name for name, indicator in indicators.items() if indicator] if indicators else None


class LabelParser:
    """Converts the cells of a label column to labels, and interns each distinct label.

    Args:
        separator: The string between the tags in a cell, if any.
        prefix_pattern: A regular expression for the fastText label prefix.
        class_names: The label of each integer id, if the cells hold Hugging Face `ClassLabel` ids.
    """

    def __init__(
        self, separator: str | None, prefix_pattern: str, class_names: Sequence[Label] | None
    ) -> None:
        self.separator = separator
        self.prefix_pattern = prefix_pattern
        self.class_names = class_names
        self.has_objects = False
        self.interned: dict[tuple[type, Label], Label] = {}  # Keyed by type too, because 1 == 1.0 == True.

    def parse_cell(self, cell: Any) -> Label | list[Label] | None:
        """Return the cell's label or tags. `None` means unlabelled, and `[]` that no tag applies."""
        if type(cell) is str and not self.separator and (str, cell) in self.interned:
            return self.interned[str, cell]
        if is_missing(cell) or cell == {} or (self.class_names and cell == [-1]):
            return None
        if (tags := parse_label_object(cell)) is not None:
            self.has_objects = True
            cell = tags
        if isinstance(cell, list):
            return [tag for item in cell for tag in self._parse_item(item)]
        items = split_tags(cell, self.separator) if self.separator and isinstance(cell, str) else [cell]
        tags = [tag for item in items for tag in self._parse_item(item)]
        return tags if self.separator or len(tags) > 1 else next(iter(tags), None)

    def unify_types(self, labels: list[Any]) -> list[Any]:
        """Return lists for all rows if any row has a list, and strings if the label types differ.

        If the cells were objects that select exactly one label in every row, return single labels.
        """
        if len({label_type for label_type, _ in self.interned}) > 1:
            labels = list(map(self._to_string, labels))
        labels = to_label_list(labels)
        is_multiclass = self.has_objects and all(len(row) == 1 for row in labels)
        return [row[0] for row in labels] if is_multiclass else labels

    def _to_string(self, label: Any) -> Any:
        """Keep the original spelling, except that `1.0` joins an existing class `1`."""
        if isinstance(label, list):
            return list(map(self._to_string, label))
        return get_label_key(label) if (int, label) in self.interned else str(label)

    def _parse_item(self, item: Any) -> list[Label]:
        if is_missing(item) or (self.class_names and item < 0):
            return []
        if self.class_names:
            if item >= len(self.class_names):
                raise InputError(
                    f"the label id {item} is out of range for {len(self.class_names)} class names"
                )
            item = self.class_names[item]
        if isinstance(item, str) and re.match(self.prefix_pattern, item.lstrip()):
            return list(map(self._intern_label, split_prefixed_labels(item, self.prefix_pattern)))
        return [self._intern_label(item)]

    def _intern_label(self, label: Any) -> Label:
        if isinstance(label, dict | list | bytes):
            raise InputError(
                "the label is not a string, a number or a list of them: choose another column with ",
                Option("label_columns"),
            )
        if type(label) not in (int, float, bool):
            label = unicodedata.normalize("NFC", str(label).strip())
        return self.interned.setdefault((type(label), label), label)
