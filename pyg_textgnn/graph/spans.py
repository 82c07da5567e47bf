"""Parsing and validation of character spans, and their alignment with tokens."""

import json
import reprlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from pyg_textgnn.text import Document
from pyg_textgnn.text.scanner import get_code_points
from pyg_textgnn.utils.errors import InputError, Option

_ARC_FORMAT = "An arc must be two spans and an optional label, [[start, end], [start, end], label]"


# The number of offset units that other programs give to a character above U+FFFF, and to CR and LF.
_ASTRAL_WIDTHS = (1, 2)
_LINE_END_WIDTHS = ((1, 1), (0, 1), (1, 2))
_MIN_ALIGNED_FRACTION = 0.8
_OFFSET_HINT = (
    "Offsets must count Unicode code points, as text[start:end] does in Python. Convert them if they count "
    "UTF-16 code units (JavaScript and Java count an emoji twice) or other line ends (LF instead of CR LF)."
)
TWO_COLUMN_HINT = (
    " If the start and end offsets are in two columns of a file, pass ",
    Option("span_fields", "NAME=START,END"),
)


class SpanUsage(NamedTuple):
    """The spans that a plugin read for a document, and which of them reached its tokens.

    Attributes:
        spans: Character offsets of shape `[items, 2]` for spans, or `[items, 2, 2]` for arcs.
        matched: The indices of the items whose spans all overlap a token.
    """

    spans: np.ndarray
    matched: np.ndarray


class SpanValidator:
    """Counts the spans of a corpus that overlap no token, and detects offsets in the wrong unit.

    A single span may legitimately start or end inside a word. The offsets are therefore rejected only if
    another unit aligns most of the spans that it would move with word boundaries, and more than now align.
    """

    def __init__(self) -> None:
        self._item_count = 0
        self._matched_count = 0
        self._row = -1
        self._is_matched: dict[tuple[int, int], np.ndarray] = {}
        self._counts: dict[tuple[int, ...], Counter[str]] = {}
        self._examples: dict[tuple[int, ...], str] = {}

    def add_usages(self, usages: Sequence[SpanUsage], text: str, row: int) -> None:
        """Record the spans of one document or window. The windows of a `row` must be consecutive."""
        if row != self._row:
            self._row = row
            self._is_matched.clear()
        for index, (spans, matched) in enumerate(usages):
            if (index, len(spans)) not in self._is_matched:
                self._is_matched[index, len(spans)] = np.zeros(len(spans), bool)
                self._item_count += len(spans)
                if len(spans) and (not text.isascii() or "\n" in text):
                    self._compare_units(spans.reshape(-1, 2), text)
            is_matched = self._is_matched[index, len(spans)]
            self._matched_count += int((~is_matched[matched]).sum())
            is_matched[matched] = True

    def validate_offsets(self, description: str) -> list[int]:
        """Return the number of unmatched items and of all items, or raise if the offset unit is wrong."""
        for widths, counts in self._counts.items():
            if counts["converted"] > max(counts["original"], _MIN_ALIGNED_FRACTION * counts["moved"]):
                raise InputError(
                    f"The spans of the {description} cut through words: {self._examples[widths]}. "
                    + _OFFSET_HINT
                )
        return [self._item_count - self._matched_count, self._item_count]

    def _compare_units(self, spans: np.ndarray, text: str) -> None:
        """Count the spans that align with word boundaries before and after each conversion of units."""
        # Index i + 1 holds text[i]. The padding gives each offset a character on both sides.
        codes = get_code_points(f" {text} ")
        conditions = [codes[1:-1] > 0xFFFF, codes[1:-1] == ord("\r"), codes[1:-1] == ord("\n")]
        positions = list(map(np.flatnonzero, conditions))
        if not any(map(len, positions)):
            return
        is_word = np.strings.isalnum(codes.view("U1"))
        is_space = np.strings.isspace(codes.view("U1"))

        def is_aligned(offsets: np.ndarray) -> np.ndarray:
            start, end = offsets.T
            cuts_word = (is_word[offsets] & is_word[offsets + 1]).any(axis=1)
            return ~(cuts_word | is_space[start + 1] | is_space[end])

        start, end = spans.T
        starts_word = ~(is_word[start] & is_word[start + 1]) & ~is_space[start + 1]
        # A span that includes its line break is valid, as for sections that partition a text.
        was_aligned = is_aligned(spans) | (starts_word & (codes[end] == ord("\n")))
        for astral_width, line_end_widths in product(_ASTRAL_WIDTHS, _LINE_END_WIDTHS):
            widths = (astral_width, *line_end_widths)
            counts = self._counts.setdefault(widths, Counter())
            changes = [
                (each, width)
                for each, width in zip(positions, widths, strict=True)
                if width != 1 and len(each)
            ]
            if not changes:
                continue
            unit_counts = np.ones(len(text) + 1, np.int64)
            unit_counts[0] = 0
            for indices, width in changes:
                unit_counts[indices + 1] = width
            converted = np.minimum(unit_counts.cumsum().searchsorted(spans), len(text))
            is_moved = (converted != spans).any(axis=1)
            is_repaired = is_moved & is_aligned(converted)
            counts.update(
                moved=is_moved.sum(), converted=is_repaired.sum(), original=was_aligned[is_moved].sum()
            )
            if widths not in self._examples and (indices := np.flatnonzero(is_repaired & ~was_aligned)).size:
                span = spans[indices[0]].tolist()
                self._examples[widths] = (
                    f"in row {self._row} (counting from 0), {span} selects {text[slice(*span)]!r} "
                    f"instead of {text[slice(*converted[indices[0]])]!r}"
                )


def split_span(span: Any) -> tuple[Any, Any]:
    """Return `[start, end]` and the label, or None, of a span in any accepted form.

    The forms are `[start, end]`, `[start, end, "label"]` and a mapping with `start`, `end` and optionally
    `label`. Any other value is returned unchanged, for the caller to reject.
    """
    if type(span) is list and len(span) != 3:  # The usual form avoids the slow check for a Mapping.
        return span, None
    if isinstance(span, Mapping) and "start" in span and "end" in span:
        return [span["start"], span["end"]], span.get("label")
    if is_list(span) and len(span) == 3 and isinstance(span[2], str) and not isinstance(span[0], str):
        return [span[0], span[1]], span[2]
    return span, None


def read_field(document: Document, field: str, example: str) -> Any:
    """Return a field of the record. A string with a JSON list or span is parsed, and a blank one is `[]`."""
    if field not in document.fields:
        raise InputError(
            f'The record has no field {field!r}: pass {{"text": ..., "{field}": {example}}}.',
            *(TWO_COLUMN_HINT if "," in field else ()),
        )
    value = document.fields[field]
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{", ""):
        with suppress(ValueError, RecursionError):
            parsed = json.loads(value.strip() or "[]")
            return parsed if is_list(split_span(parsed)[0]) else value
    return value


def is_list(value: Any) -> bool:
    """Return whether `value` is a list, tuple, range or non-scalar array."""
    return isinstance(value, (list, tuple, range)) or (isinstance(value, np.ndarray) and value.ndim > 0)


def to_integer_rows(values: Iterable[Any], width: int, expected_format: str) -> np.ndarray:
    """Convert `values` to an int64 array of shape `[rows, width]`, or raise with `expected_format`."""
    with suppress(TypeError, ValueError):
        # Parquet and pandas produce nested object arrays, which NumPy flattens only as lists.
        rows = [list(row) for row in values]
        array = np.array(rows).reshape(len(rows), width)
        if not array.size or array.dtype.kind in "iu":
            return array.astype(np.int64, copy=False)
    raise InputError(f"{expected_format}, in integers, not {reprlib.repr(values)}.")


def validate_spans(spans: np.ndarray, text: str) -> None:
    """Raise an `InputError` if a row of `spans`, of shape `[spans, 2]`, is empty or outside `text`."""
    start, end = spans.T
    is_invalid = (start < 0) | (end <= start) | (end > len(text))
    if is_invalid.any():
        raise InputError(
            f"The span {spans[is_invalid][0].tolist()} is empty or outside the text of {len(text)} "
            f"characters. {_OFFSET_HINT}"
        )


def find_token_ranges(document: Document, spans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `first` and `stop` such that span k overlaps the tokens `first[k]:stop[k]`, possibly none."""
    start, end = spans.T
    token_start, token_end = document.offsets.T
    # Among overlapping tokens, the second search finds the one that starts nearest to the span.
    first = np.maximum(token_end.searchsorted(start, "right"), token_start.searchsorted(start, "right") - 1)
    return first, token_start.searchsorted(end)


class ArcIndex:
    """The validated arcs of one text, sorted by source offset for lookup by window.

    Attributes:
        spans: The source and target span of each arc, of shape `[arcs, 2, 2]`.
        labels: The label of each arc or None, of shape `[arcs]`. None if no arc has a label.
    """

    def __init__(self, arcs: Iterable[Any], text: str) -> None:
        try:
            rows = [list(arc) for arc in arcs]
        except TypeError:
            raise InputError(f"{_ARC_FORMAT}, not {reprlib.repr(arcs)}.") from None
        self.labels = None
        if any(len(row) == 3 for row in rows):
            self.labels = np.fromiter((row.pop() if len(row) == 3 else None for row in rows), object)
        rows = [[split_span(span)[0] for span in row] for row in rows]
        self.spans = to_integer_rows(rows, 4, _ARC_FORMAT).reshape(-1, 2, 2)
        validate_spans(self.spans.reshape(-1, 2), text)
        self._order = self.spans[:, 0, 0].argsort()
        self._starts = self.spans[self._order, 0, 0]
        self._max_ends = np.maximum.accumulate(self.spans[self._order, 0, 1])

    def match_tokens(self, document: Document) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the arcs with both ends in `document`, and their tokens as `[arcs, 2]`."""
        if not len(self.spans) or not len(document):
            return np.zeros(0, np.int64), np.zeros((0, 2), np.int64)
        low = self._max_ends.searchsorted(document.offsets[0, 0], "right")
        high = self._starts.searchsorted(document.offsets[-1, 1], "right")
        candidates = np.sort(self._order[low:high])
        first, stop = find_token_ranges(document, self.spans[candidates].reshape(-1, 2))
        is_matched = (first < stop).reshape(-1, 2).all(axis=1)
        return candidates[is_matched], first.reshape(-1, 2)[is_matched]
