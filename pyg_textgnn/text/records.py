"""Validation of input records: strings, or mappings with a text, tokens or sentences and other fields."""

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pyg_textgnn.utils.errors import InputError

Record = str | Mapping[str, Any]

PAIR_FIELD = "text_pair"
PAIR_SEPARATOR = "\n\n"  # Between the two texts in `Document.text`.

MIN_CACHED_CHARACTERS = 100_000_000  # A smaller corpus tokenizes in seconds and is not cached on disk.


class RecordContent(NamedTuple):
    """The part of a record that is tokenized. If it has no text, `text` joins its tokens or sentences."""

    text: str
    tokens: list[str] | None = None
    sentences: list[str | list[str]] | None = None


def as_records(records: Iterable[Record]) -> Sequence[Record]:
    """Convert an iterable, or a pandas, polars or pyarrow column, to a sequence indexed by position.

    Raises:
        InputError: If `records` is a single record or a table, which iterate over characters or columns.
    """
    is_iterable = isinstance(records, Iterable) or hasattr(records, "__getitem__")
    is_table = getattr(records, "ndim", 1) != 1 or hasattr(type(records), "schema")
    if isinstance(records, str | bytes | Mapping) or is_table or not is_iterable:
        raise InputError(
            f"Expected a list of texts but got one {type(records).__name__}: "
            "pass [text] for one document, or one column of a table."
        )
    if hasattr(records, "to_pylist"):  # Iterating over a pyarrow array yields Arrow scalars.
        return records.to_pylist()
    return records if isinstance(records, Sequence) and not isinstance(records, list) else list(records)


def get_text_sizes(records: Sequence[Record]) -> np.ndarray:
    """Estimate the number of characters in each record. An invalid record counts as 0."""
    return np.fromiter(map(_count_characters, records), np.int64, len(records))


def read_record(record: Record) -> RecordContent:
    """Validate `record` and extract its content. A missing value is an empty text.

    Raises:
        InputError: If `record` has no text, tokens or sentences, or they have the wrong type.
    """
    if isinstance(record, str):
        return RecordContent(record)
    if is_null(record):
        return RecordContent("")
    if not isinstance(record, Mapping):
        hint = ', or {"text": ..., "text_pair": ...} for a pair' * isinstance(record, tuple | list)
        raise InputError(f"Expected a text but got {_format_value(record)}: pass a str{hint}.")
    text = record.get("text")
    tokens = record.get("tokens")
    sentences = record.get("sentences")
    if tokens is not None:
        tokens = validate_strings(tokens, '"tokens"')
    if sentences is not None:
        if not isinstance(sentences, list | tuple | np.ndarray):
            raise InputError(f'"sentences" must be a list, not {_format_value(sentences)}.')
        sentences = [s if isinstance(s, str) else validate_strings(s, "A sentence") for s in sentences]
    if text is None and sentences is not None:
        text = "\n".join(map(join_sentence, sentences))
    elif text is None and tokens is not None:
        text = " ".join(tokens)
    if "text" in record and is_null(text):
        text = ""
    if not isinstance(text, str):
        found = _format_value(text) if "text" in record else f"only the fields {reprlib.repr(list(record))}"
        raise InputError(f'A record needs a str under "text", or "tokens" or "sentences", but has {found}.')
    return RecordContent(text, tokens, sentences)


def read_second_text(record: Record) -> str | None:
    """Return the `"text_pair"` of `record`, or `None` without that field.

    A missing value is an empty text.
    """
    if not isinstance(record, Mapping) or PAIR_FIELD not in record:
        return None
    text = "" if is_null(record[PAIR_FIELD]) else record[PAIR_FIELD]
    if not isinstance(text, str):
        raise InputError(f'"{PAIR_FIELD}" must be a str, not {_format_value(text)}.')
    return text


def contains_pairs(records: Sequence[Record]) -> bool:
    """Return whether any of `records` has a non-empty `"text_pair"`."""
    values = (record.get(PAIR_FIELD) for record in records if isinstance(record, Mapping))
    return any(bool(value) if isinstance(value, str) else not is_null(value) for value in values)


def join_sentence(sentence: str | list[str]) -> str:
    """Return the text of a sentence that is a string or a list of tokens."""
    return sentence if isinstance(sentence, str) else " ".join(sentence)


def validate_strings(value: Any, name: str) -> list[str]:
    """Return `value` as a list of strings, or raise an `InputError` that refers to it as `name`."""
    if not isinstance(value, list | tuple | np.ndarray) or not all(isinstance(item, str) for item in value):
        raise InputError(f"{name} must be a list of str, not {_format_value(value)}.")
    return list(value)


def _count_characters(value: Any) -> int:
    if isinstance(value, str):
        return len(value)
    if isinstance(value, Mapping):
        size = max(_count_characters(value.get(field)) for field in RecordContent._fields)
        return size + _count_characters(value.get(PAIR_FIELD))
    return sum(map(_count_characters, value)) if isinstance(value, list) else 0


def is_null(value: Any) -> bool:
    """Return whether `value` is `None`, NaN or `pandas.NA`."""
    return value is None or (isinstance(value, float) and np.isnan(value)) or type(value).__name__ == "NAType"


def _format_value(value: Any) -> str:
    return f"{reprlib.repr(value)} ({type(value).__name__})"
