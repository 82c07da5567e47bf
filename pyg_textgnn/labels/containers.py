"""Conversion of label containers (lists, arrays, sparse matrices and data frames) to one representation."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import issparse

from pyg_textgnn.labels.parsing import (
    Label,
    flatten_labels,
    fold_spelling,
    get_label_key,
    is_missing,
    log_merged_spellings,
    parse_binary,
    parse_indicator_matrix,
    to_label_list,
)
from pyg_textgnn.utils.errors import InputError, Option

MAX_CLASSES = 10_000


class ParsedLabels(NamedTuple):
    """The labels of a set of documents.

    Attributes:
        rows: A list of labels for each document, or an indicator matrix `(documents, classes)`.
        form: The input format: `"single"`, `"lists"` or `"matrix"`.
        column_names: The names of the matrix columns, if they have names.
    """

    rows: Sequence[Any] | np.ndarray
    form: str
    column_names: list[Label] | None = None

    def get_classes(self, merge_spellings: bool = False) -> list[Label]:
        """Return the distinct labels in sorted order, numbers before strings.

        Args:
            merge_spellings: Whether to represent spelling variants by the most frequent one.

        Raises:
            InputError: If there are too few classes to train on, or more than `MAX_CLASSES`.
        """
        if self.form == "matrix":
            classes = self.column_names or list(range(np.shape(self.rows)[1]))
        else:
            classes = _find_distinct_labels(list(flatten_labels(self.rows)), merge_spellings)
        if len(classes) < (2 if self.form == "single" else 1):
            description = f"only the class {classes[0]!r}" if classes else "no labels"
            raise InputError(f"training needs at least two classes, but the data has {description}")
        if len(classes) > MAX_CLASSES:
            raise InputError(
                f"the {len(classes):,} distinct labels exceed the limit of {MAX_CLASSES:,}. For scores, use ",
                Option("task", "regression"),
            )
        return classes


def _find_distinct_labels(labels: list[Label], merge_spellings: bool) -> list[Label]:
    by_key = {get_label_key(label): label for label in reversed(labels)}  # The first occurrence wins.
    if merge_spellings:
        counts = Counter(map(get_label_key, labels))
        merged: dict[str, Label] = {}
        for key in sorted(counts, key=lambda key: (-counts[key], len(key), key)):
            merged.setdefault(fold_spelling(key), by_key[key])
        pairs = ((by_key[key], merged[fold_spelling(key)]) for key in counts)
        log_merged_spellings(pair for pair in pairs if pair[0] is not pair[1])
        by_key = merged
    return sorted(by_key.values(), key=lambda label: (isinstance(label, str), label))


def parse_labels(labels: Any, binary_lists_are_tags: bool = False) -> ParsedLabels:
    """Convert any supported label container to `ParsedLabels`.

    Args:
        labels: One label or one collection of labels per document, or an indicator matrix.
        binary_lists_are_tags: Whether lists of 0 and 1 are tags instead of rows of an indicator matrix.

    Raises:
        InputError: If the container is not supported, or a label is missing or has an invalid type.
    """
    if hasattr(labels, "__array__") and not hasattr(labels, "__iter__") and not hasattr(labels, "shape"):
        labels = np.asarray(labels)
    if len(getattr(labels, "shape", ())) == 2:
        matrix = labels.toarray() if issparse(labels) else np.asarray(labels)
        if matrix.shape[1] > 1:
            return ParsedLabels(_binarize_matrix(matrix), "matrix", get_column_names(labels))
        labels = matrix[:, 0]
    if isinstance(labels, str | bytes | Mapping | Set) or not isinstance(labels, Iterable):
        raise InputError("labels must be a list with one label, or one list of labels, for each text")
    values = to_label_list(labels)
    has_lists = bool(values) and isinstance(values[0], list)
    rows = values if has_lists else [[value] for value in values]
    for index, row in enumerate(rows):
        for label in row:
            if not isinstance(label, Label) or is_missing(label):
                advice = [". For one label per span, use ", Option("task", "spans")] * has_lists
                raise InputError(
                    f"row {index} (counting from 0) has the label {label!r}: give a string or a number",
                    *advice,
                )
    if not has_lists:
        return ParsedLabels(rows, "single")
    is_matrix = not binary_lists_are_tags and parse_indicator_matrix(rows)
    return ParsedLabels(rows, "matrix" if is_matrix else "lists")


def get_column_names(table: Any) -> list[Label] | None:
    """Return a data frame's column names, unless they are a default range or are not valid labels."""
    names = list(getattr(table, "column_names", getattr(table, "columns", ())))
    are_valid = all(isinstance(name, Label) for name in names) and names != list(range(len(names)))
    return names if are_valid and len(set(map(get_label_key, names))) == len(names) else None


def _binarize_matrix(matrix: np.ndarray) -> np.ndarray:
    # Parse each distinct value once where the dtype allows it, because the matrix may be large.
    values = matrix.ravel() if matrix.dtype == object else np.unique(matrix)
    indicators: list[Any] = list(map(parse_binary, values))
    if None in indicators:
        row, value = next(
            (i, v) for i, row in enumerate(matrix) for v in row.tolist() if parse_binary(v) is None
        )
        raise InputError(
            f"a label matrix must hold only 0 and 1, but row {row} (counting from 0) has {value!r:.60}: give "
            "a list of labels for each text or, for several scores per text, use ",
            Option("task", "regression"),
        )
    if matrix.dtype == object:
        return np.reshape(indicators, matrix.shape)
    return np.isin(matrix, values[np.equal(indicators, 1)])
