"""Span labels: one list for each record, with one label for each span."""

from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

import numpy as np

from pyg_textgnn.labels.evaluation import check_consistent_length
from pyg_textgnn.labels.parsing import Label, is_missing, to_builtin_labels
from pyg_textgnn.text.records import is_null
from pyg_textgnn.utils.errors import InputError


def flatten_span_labels(
    labels: Any, span_counts: Sequence[int] | np.ndarray
) -> tuple[list[Label], np.ndarray]:
    """Validate the labels of spans, and concatenate them.

    Args:
        labels: A list of labels for each record. None, NaN and a blank string mark an unlabelled span.
        span_counts: The number of spans of each record.

    Returns:
        The labels that are present, and the mask of their spans among all spans.

    Raises:
        InputError: If a row is not a list of one string or number per span. The message names the row.
    """
    if isinstance(labels, str | bytes | Mapping | Set) or not isinstance(labels, Iterable):
        raise InputError("labels must be a list that has a list of span labels for each text")
    rows = list(labels)
    check_consistent_length(len(span_counts), len(rows), "lists of labels")
    flat: list[Any] = []
    for index, (row, span_count) in enumerate(zip(rows, span_counts, strict=True)):
        name = f"row {index} (counting from 0)"
        if isinstance(row, Set) or not isinstance(values := to_builtin_labels(row), list):
            raise InputError(f"{name} has the labels {row!r:.60}: give a list with one label for each span")
        if len(values) != span_count:
            raise InputError(
                f"{name} has {span_count:,} spans but {len(values):,} labels: give one label for each span, "
                'and None for an unlabelled one. Without "spans", the spans are the sentences'
            )
        for value in values:
            if not (isinstance(value, Label) or is_null(value)):
                raise InputError(f"{name} has the span label {value!r:.60}: give one string or number")
            flat.append(value if isinstance(value, Label) and not is_missing(value) else None)
    return [label for label in flat if label is not None], np.array([x is not None for x in flat], bool)
