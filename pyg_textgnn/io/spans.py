"""Parsing of cells that hold character spans, with or without labels."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from pyg_textgnn.labels.parsing import LIST_CELL, is_missing, split_tags
from pyg_textgnn.utils.errors import InputError

OFFSET = re.compile(r"\s*(\d{1,15})(\.0*)?\s*")
SPAN_FORMAT = 'write a list of [start, end], [start, end, label] or {"start": ..., "end": ..., "label": ...}'


def decode_container(cell: Any) -> Any:
    """Parse a list or an object that JSON, Python or NumPy serialized. Return any other cell unchanged."""
    if not isinstance(cell, str) or not cell.lstrip().startswith(("[", "(", "{")):
        return cell
    with suppress(ValueError, RecursionError):
        return json.loads(cell, strict=False)
    if LIST_CELL.fullmatch(cell.strip()):  # `literal_eval` would concatenate NumPy's `['a' 'b']`.
        return split_tags(cell, ",")
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(cell.strip())
    return cell


def parse_offsets(start: Any, end: Any) -> list[int] | None:
    """Return `[start, end]` as integers, or `None` unless both are non-negative integers."""
    first, second = OFFSET.fullmatch(str(start)), OFFSET.fullmatch(str(end))
    return [int(first[1]), int(second[1])] if first and second else None


def parse_spans(cell: Any) -> tuple[list[list[int]], list[Any]]:
    """Return the `[start, end]` of each span in a cell, and each span's label or `None`.

    Raises:
        InputError: If the cell is not a span or a list of spans.
    """
    items = decode_container(cell)
    if isinstance(items, dict) and len(items) == 1:  # spaCy's `{"entities": [...]}`, or one span group.
        [items] = items.values()
    if not isinstance(items, list | tuple) or (items and not isinstance(items[0], list | tuple | dict)):
        items = [] if is_missing(items) or items == {} else [items]
    spans = list(map(_parse_span, items))
    return [offsets for offsets, _ in spans], [label for _, label in spans]


def has_labelled_spans(cell: Any) -> bool:
    """Return whether a cell holds a list of spans that have their own labels."""
    if isinstance(cell := decode_container(cell), list) and cell and isinstance(cell[0], str | int | float):
        return False  # Three numeric tags are not a triple.
    with suppress(InputError):
        return isinstance(cell, list | dict) and any(label is not None for label in parse_spans(cell)[1])
    return False


def _parse_span(span: Any) -> tuple[list[int], Any]:
    parts = span
    if isinstance(span, dict):  # doccano writes `start_offset`, and Label Studio a list of `labels`.
        parts = [span.get(f"{key}_offset", span.get(key)) for key in ("start", "end")]
        parts.append(span.get("label", span.get("labels")))
    if isinstance(parts, list | tuple) and len(parts) in (2, 3) and (offsets := parse_offsets(*parts[:2])):
        label = parts[2] if len(parts) == 3 else None
        return offsets, label[0] if isinstance(label, list) and len(label) == 1 else label
    raise InputError(f"{span!r:.60} is not a span of two character offsets: {SPAN_FORMAT}")
