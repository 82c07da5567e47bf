"""Rejection of training labels that cannot be classes."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from pyg_textgnn.labels.parsing import (
    HASH_SEPARATOR,
    LIST_CELL,
    NUMBER,
    SEPARATORS,
    flatten_labels,
    get_label_key,
    parse_indicator_matrix,
    split_tags,
    to_label_list,
)
from pyg_textgnn.utils.errors import InputError, Option

# A separator used as punctuation: "Yes, partly", "$1,000", "是，部分".
PUNCTUATION = re.compile(r"[,;]\s|\d,\d|[，；、]")
SCORE = re.compile(r"[-+]?[\d.,]*\d(e[-+]?\d+)?")  # Also with a decimal comma.
MAX_RATING_LEVELS = 21  # A scale from 0 to 10 in steps of 0.5.


def check_labels(labels: Iterable[Any]) -> None:
    """Reject training labels that look like score vectors, joined tags, measurements or ids.

    Args:
        labels: One label, or one collection of labels, for each text.

    Raises:
        InputError: With an example, the usual fix, and `keep_labels=True` as the override.
    """
    rows = to_label_list(labels)
    if not rows or parse_indicator_matrix(rows):
        return
    counts = Counter(map(get_label_key, flatten_labels(rows)))
    classes = list(counts)
    is_multilabel = isinstance(rows[0], list)
    advice = [". For scores, use ", Option("task", "regression")] * all(map(SCORE.fullmatch, classes))
    if vector := _find_vector(rows, classes) if is_multilabel else _find_serialized_vector(classes):
        raise _make_error(
            f"Labels such as {vector!r:.60} look like probabilities, counts or a sequence, but a label "
            "matrix must hold only 0 and 1, in rows of equal length. For several scores per text, use ",
            Option("task", "regression"),
            ", and for one label per span, ",
            Option("task", "spans"),
            ". Otherwise give each text its class or its tags",
        )
    for separator in "" if is_multilabel else SEPARATORS + "#":
        if label := _find_joined_tags(classes, separator):
            raise _make_error(
                f"Labels such as {label[:60]!r} look like several tags in one cell: give each text a list of "
                "its tags, which reading a file with ",
                Option("label_separator", separator),
                " does",
                *advice,
                *[". For one label per span, use ", Option("task", "spans")]
                * bool(LIST_CELL.fullmatch(label)),
            )
    numbers = _parse_numbers(classes)
    # A few classes may be placeholders such as "n/a".
    if len(numbers) >= 0.9 * len(classes) and _is_continuous(numbers, counts.total()):
        raise _make_error(
            f"The labels are {len(numbers):,} distinct numbers from {min(numbers):g} to {max(numbers):g}, "
            "which look like continuous measurements, and this model predicts classes: use ",
            Option("task", "regression"),
            ", or round or bin them",
        )
    # In a small multi-label set, every tag may be unique.
    if (not is_multilabel or len(rows) >= 20) and _is_nearly_unique(len(classes), counts.total()):
        raise _make_error(
            f"{len(classes):,} of the {counts.total():,} labels are distinct, such as {classes[0][:60]!r}, "
            "which looks like an id column: take the labels from another column",
            *advice,
        )


def _make_error(*message: object) -> InputError:
    return InputError(*message, ", or pass ", Option("keep_labels", True), " if these values are the classes")


def _parse_numbers(texts: Iterable[str]) -> list[float]:
    return [float(text) for text in texts if NUMBER.fullmatch(text.strip())]


def _has_fractions(numbers: list[float]) -> bool:
    return not all(number.is_integer() for number in numbers)


def _find_vector(rows: list[list[Any]], classes: list[str]) -> list[Any] | None:
    """Return a row whose values are positional: probabilities, counts or per-token labels."""
    numbers = _parse_numbers(classes)
    repeating = [row for row in rows if len(set(map(str, row))) < len(row)]
    if 2 * len(repeating) > len(rows):
        return repeating[0]
    if len(numbers) < len(classes) or max(map(len, rows)) < 2:
        return None
    is_vector_like = len(set(map(len, rows))) == 1 or all(0 <= number <= 1 for number in numbers)
    if is_vector_like and (repeating or _has_fractions(numbers)):
        return repeating[0] if repeating else max(rows, key=len)
    return None


def _find_serialized_vector(classes: list[str]) -> str | None:
    """Return a label such as `[0.9, 0.1]`, which `label_separator` would not turn into tags."""
    for label in classes:
        parts = re.split(r"[\s,;|]+", label.strip("[]() "))
        numbers = _parse_numbers(parts)
        if len(numbers) < len(parts):
            break
        if len(parts) > 1 and _has_fractions(numbers) and all(0 <= number <= 1 for number in numbers):
            return label
    return None


def _find_joined_tags(classes: list[str], separator: str) -> str | None:
    """Return a label whose parts recur in other labels. A separator alone ("Food, drink") is no evidence."""
    split_labels = {label: tags for label in classes if (tags := split_tags(label, separator))}
    counts = Counter(tag for tags in split_labels.values() for tag in set(tags))
    # A tag can be first or last, whereas each part of "Salem, OR" has a fixed position.
    movable = {tags[0] for tags in split_labels.values()} & {tags[-1] for tags in split_labels.values()}
    for label, tags in split_labels.items():
        recurring = {tag for tag in tags if counts[tag] > 1}
        if separator == "#":
            is_joined = bool(HASH_SEPARATOR.search(label) and recurring & movable)
        else:
            is_joined = bool(
                len(recurring) > 1 and recurring & movable if PUNCTUATION.search(label) else recurring
            )
        splits_parentheses = any(tag.count("(") > tag.count(")") for tag in tags)  # As in "Cause(e1,e2)".
        if len(tags) > 1 and ((is_joined and not splits_parentheses) or LIST_CELL.fullmatch(label)):
            return label
    return None


def _is_continuous(numbers: list[float], label_count: int) -> bool:
    """Distinguish measurements from ratings, which have few levels, and recurring codes such as 401.9."""
    if len(numbers) <= MAX_RATING_LEVELS:
        return len(numbers) > max(2, label_count / 2) and any(round(n, 2) != n for n in numbers)
    return _has_fractions(numbers) and (max(numbers) - min(numbers) <= 100 or len(numbers) > label_count / 4)


def _is_nearly_unique(class_count: int, label_count: int) -> bool:
    return class_count == label_count >= 5 or (label_count >= 20 and class_count > 0.8 * label_count)
