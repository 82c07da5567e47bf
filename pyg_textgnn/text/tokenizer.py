"""Tokenization, truncation and sentence segmentation of records."""

import json
import logging
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain, count
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, Protocol

import numpy as np

from pyg_textgnn.text.corpus import Document, TokenizedCorpus, hash_records
from pyg_textgnn.text.offsets import align_tokens
from pyg_textgnn.text.records import (
    Record,
    RecordContent,
    as_records,
    join_sentence,
    read_record,
    read_second_text,
    validate_strings,
)
from pyg_textgnn.text.scanner import TokenPatterns, TokenSpans, normalize_text, remove_dot_above_i
from pyg_textgnn.text.sentences import find_sentence_ends, may_have_inner_boundary
from pyg_textgnn.utils.arrays import Append, store_arrays
from pyg_textgnn.utils.errors import CODE_PLACEHOLDER, InputError, Option
from pyg_textgnn.utils.hashing import (
    compute_fingerprint,
    format_cache_warning,
    get_code_key,
    make_temporary_key,
)

logger = logging.getLogger("pyg_textgnn")

SplitFunction = Callable[[str], list[str]]
PairMode = Literal["auto", "require", "reject", "ignore"]

MAX_DOCUMENT_TOKENS = 10_000_000
BATCH_CHARACTERS = 1_000_000  # The amount of text whose tokens are factorized in one kernel call.

_ARRAY_DTYPES = {"word_ids": np.int32, "cases": np.uint8, "side_lengths": np.int64, "words": np.uint8}

_ABBREVIATIONS = """
    mr mrs ms messrs dr prof sr jr st mt ft rev hon gen gov sen rep pres lt col capt sgt maj adm
    inc ltd co corp bros dept univ assn ave blvd rd vs etc e.g i.e cf al approx ca fig figs eq vol pp
    jan feb apr jun jul aug sep sept oct nov dec a.m p.m u.s u.s.a u.k u.n d.c l.a n.y ph.d m.d p.s
"""
ABBREVIATIONS = tuple(_ABBREVIATIONS.split())


class LengthLimit(Protocol):
    """An additional limit on document length. Limits with an equal `key` keep the same tokens."""

    key: Any

    def count_kept_tokens(self, texts: Sequence[Document], keep: str) -> list[int]:
        """Return how many tokens to keep at the `"head"` or `"tail"` of one text, or of each of a pair."""


class Tokenizer:
    """Splits text into lowercase words, punctuation marks and emoji. It needs no download.

    Args:
        max_tokens: The maximum number of tokens per document. `None` disables truncation. The two texts
            of a pair share them, as `divide_budget` describes.
        keep: The end of a longer document to keep, `"head"` or `"tail"`.
        split: A function from a text to its tokens, which replaces the built-in rules.
        legacy: Reproduce earlier releases: `İ` lowercases to `i` and a combining dot, `pad_empty` is off, and
            only exact duplicates share a duplicate group.
        pad_empty: Give a mapping with an empty text the single token `""`, so that one node carries the
            features computed from its other fields.
        pairs: How to treat the field `"text_pair"`: read it where present (`"auto"`), `"require"` it,
            `"reject"` it, or `"ignore"` it.

    Attributes:
        limit: An optional `LengthLimit`, applied after `max_tokens`. It is not part of `state`.

    Raises:
        InputError: If an argument is invalid.
    """

    def __init__(
        self,
        max_tokens: int | None = None,
        keep: str = "head",
        split: SplitFunction | None = None,
        *,
        legacy: bool = False,
        pad_empty: bool = False,
        pairs: PairMode = "auto",
    ) -> None:
        if max_tokens is not None and not (isinstance(max_tokens, Integral) and max_tokens > 0):
            raise InputError(
                Option("max_tokens"), f" must be a positive integer or None, not {max_tokens!r}."
            )
        if keep not in ("head", "tail"):
            raise InputError(Option("keep"), f' must be "head" or "tail", not {keep!r}.')
        if split is not None and not callable(split):
            raise InputError(f"A tokenizer must be a function from a text to its tokens, not {split!r}.")
        self.max_tokens = None if max_tokens is None else int(max_tokens)
        self.keep = keep
        self.split = split
        self.legacy = legacy
        self.pad_empty = pad_empty and not legacy
        self.pairs = pairs
        self.limit: LengthLimit | None = None
        self.patterns = TokenPatterns()
        self.abbreviations = ABBREVIATIONS

    def __call__(self, record: Record) -> Document:
        """Tokenize one record."""
        sides = self._tokenize_record(record)
        tokens = self._fold_words(_get_tokens(chain.from_iterable(sides)))
        return self.build_document(record, tokens, _count_tokens(sides[0]))

    def encode(
        self, records: Iterable[Record], cache: str | Path | None = None, first_row: int = 0
    ) -> TokenizedCorpus:
        """Tokenize many records.

        Args:
            records: Strings, or mappings with `"text"`, `"tokens"` or `"sentences"`, and for a pair
                `"text_pair"`.
            cache: A directory in which the tokens are stored, memory-mapped and reused. `None` keeps them in
                memory.
            first_row: The row number of the first record in error messages.

        Returns:
            The tokens of all records, as flat arrays.

        Raises:
            InputError: If a record is invalid or has more than `MAX_DOCUMENT_TOKENS` tokens.
        """
        records = as_records(records)
        root = key = directory = None
        if cache is not None:
            root = Path(cache).expanduser()  # Derived data is cached here even if the tokens cannot be.
            split_key = self.split and (get_code_key(self.split) or make_temporary_key(root))
            if self.split and not split_key:
                logger.warning(format_cache_warning("The tokenizer function"))
            else:
                key = compute_fingerprint(
                    self.get_state(), split_key, self.limit and self.limit.key, hash_records(records)
                )
                directory = root / f"tokens-{key}"
        arrays = store_arrays(directory, _ARRAY_DTYPES, partial(self._write_arrays, records, first_row))
        words = json.loads(arrays["words"].tobytes())
        first_lengths, second_lengths = np.array(arrays["side_lengths"]).reshape(-1, 2).T
        has_pairs = self.pairs == "require" or second_lengths.any()
        columns = arrays["word_ids"], arrays["cases"], first_lengths + second_lengths
        return TokenizedCorpus(
            words, *columns, records, self, root, key, first_lengths if has_pairs else None, first_row
        )

    def build_document(self, record: Record, tokens: list[str], pair_start: int | None = None) -> Document:
        """Build the `Document` of a `record` that this tokenizer has already split into `tokens`.

        For a pair, `pair_start` is the token count of the first text.
        """
        contents = self._read_contents(record)
        fields = record if isinstance(record, Mapping) else {}
        if len(contents) == 1 or pair_start is None:
            return self._build_text(contents[0], tokens, fields)
        first = self._build_text(contents[0], tokens[:pair_start], fields)
        return Document.from_pair(first, self._build_text(contents[1], tokens[pair_start:], fields))

    def get_state(self) -> dict[str, Any]:
        """Return the settings and token patterns as JSON values, so that a saved model keeps its tokens."""
        return {
            "max_tokens": self.max_tokens,
            "keep": self.keep,
            "own_split": self.split is not None,
            "legacy": self.legacy,
            "pad_empty": self.pad_empty,
            "pairs": self.pairs,
            "patterns": list(self.patterns),
            "abbreviations": list(self.abbreviations),
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any], split: SplitFunction | None = None) -> "Tokenizer":
        """Restore a tokenizer.

        Args:
            state: The result of `state`.
            split: The custom tokenizer function, if one was used. The state does not store code.

        Raises:
            InputError: If `split` is missing, or is passed for the built-in tokenizer.
        """
        if state["own_split"] and split is None:
            raise InputError(
                "This model was trained with a custom tokenizer function, which is not saved: pass it with ",
                Option("tokenizer", CODE_PLACEHOLDER),
            )
        if split is not None and not state["own_split"]:
            raise InputError("This model was trained with the built-in tokenizer: omit ", Option("tokenizer"))
        tokenizer = cls(state["max_tokens"], state["keep"], split, legacy=state.get("legacy", True))
        tokenizer.pad_empty = state.get("pad_empty", False)
        tokenizer.pairs = state.get("pairs", "ignore")
        tokenizer.patterns = TokenPatterns(*state["patterns"])
        tokenizer.abbreviations = tuple(state["abbreviations"])
        return tokenizer

    def _write_arrays(self, records: Sequence[Record], first_row: int, append: Append) -> None:
        word_ids: dict[str, int] = defaultdict(count().__next__)
        lengths = []
        buffer: list[TokenSpans] = []
        buffer_size = 0

        def flush_buffer() -> None:
            batch = TokenSpans.concatenate(buffer)
            words, token_ids = batch.factorize_tokens()
            append(
                "word_ids",
                np.fromiter(map(word_ids.__getitem__, self._fold_words(words)), np.int32).take(token_ids),
            )
            append("cases", batch.classify_case())
            buffer.clear()

        for row, record in enumerate(records, first_row):
            try:
                sides = self._tokenize_record(record)
            except InputError as error:
                raise InputError(f"Row {row} (counting from 0): ", *error.args) from None
            lengths += [_count_tokens(sides[0]), _count_tokens(sides[1]) if len(sides) > 1 else 0]
            for chunk in chain.from_iterable(sides):
                buffer.append(chunk)
                buffer_size += len(chunk.text) + 10  # The constant is the overhead of a chunk.
                if buffer_size >= BATCH_CHARACTERS:
                    flush_buffer()
                    buffer_size = 0
        if buffer:
            flush_buffer()
        append("side_lengths", lengths)
        append("words", bytearray(json.dumps(list(word_ids)), "ascii"))

    def _read_contents(self, record: Record) -> list[RecordContent]:
        """Return the content of one text, or of both texts of a pair."""
        content = read_record(record)
        if isinstance(record, str) and self.pairs != "require":
            return [content]
        if self.pad_empty and isinstance(record, Mapping) and not content.tokens and not content.text.strip():
            content = RecordContent(content.text, [""])
        second_text = None if self.pairs == "ignore" else read_second_text(record)
        if second_text is None and self.pairs == "require":
            raise InputError(
                'This model is trained on text pairs, but the record has no "text_pair": '
                'pass {"text": ..., "text_pair": ...}.'
            )
        if second_text and self.pairs == "reject":
            raise InputError(
                'The record has a "text_pair", but this model is trained on single texts: '
                "remove that field, or train on pairs."
            )
        if second_text is None or self.pairs == "reject":
            return [content]
        return [content, RecordContent(second_text)]

    def _build_text(self, content: RecordContent, tokens: list[str], fields: Mapping[str, Any]) -> Document:
        find_offsets = partial(self._find_offsets, content)
        return Document(content.text, tokens, fields, find_offsets, partial(self._find_sentences, content))

    def _fold_words(self, words: list[str]) -> list[str]:
        return words if self.legacy else list(map(remove_dot_above_i, words))

    def _scan_segment(self, segment: str | list[str]) -> Iterable[TokenSpans]:
        if isinstance(segment, str):
            if self.split is None:
                return self.patterns.scan_text(segment)
            segment = validate_strings(self.split(segment), "The result of the tokenizer function")
        return [TokenSpans.from_tokens(segment)]

    def _scan_content(self, content: RecordContent) -> Iterable[TokenSpans]:
        """Yield all tokens of `content` lazily, without truncation."""
        if content.tokens is None and content.sentences is not None:
            return chain.from_iterable(map(self._scan_segment, content.sentences))
        return self._scan_segment(content.text if content.tokens is None else content.tokens)

    def _tokenize_record(self, record: Record) -> list[Sequence[TokenSpans]]:
        """Return the truncated tokens of one text, or of both texts of a pair."""
        contents = self._read_contents(record)
        sides = [self._truncate_chunks(self._scan_content(content), self.max_tokens) for content in contents]
        if len(sides) == 2 and self.max_tokens is not None:
            counts = divide_budget(self.max_tokens, list(map(_count_tokens, sides)), "max_tokens")
            sides = list(map(self._truncate_chunks, sides, counts))
        if self.limit is None:
            return sides
        texts = [self._build_text(c, _get_tokens(side), {}) for c, side in zip(contents, sides, strict=True)]
        return list(map(self._truncate_chunks, sides, self.limit.count_kept_tokens(texts, self.keep)))

    def _truncate_chunks(self, chunks: Iterable[TokenSpans], max_tokens: int | None) -> Sequence[TokenSpans]:
        """Keep `max_tokens` tokens at the end that `keep` selects, without holding the others in memory."""
        kept: deque[TokenSpans] = deque()
        total = 0
        for chunk in chunks:
            kept.append(chunk)
            total += len(chunk.spans)
            if min(total, max_tokens or total) > MAX_DOCUMENT_TOKENS:
                raise InputError(
                    f"The document exceeds the limit of {MAX_DOCUMENT_TOKENS:,} tokens: split it, or set ",
                    Option("max_tokens"),
                )
            while max_tokens is not None and total > max_tokens:
                if self.keep == "head":
                    kept[-1] = chunk.select(slice(max_tokens - total))
                    return kept
                first = kept.popleft()
                if total - len(first.spans) < max_tokens:
                    kept.appendleft(first.select(slice(total - max_tokens, None)))
                total = max(max_tokens, total - len(first.spans))
        return kept

    def _scans_text(self, content: RecordContent) -> bool:
        """Return whether the built-in rules split `content.text` as a whole."""
        return self.split is None and content.tokens is None and content.sentences is None

    def _find_offsets(self, content: RecordContent, document: Document) -> np.ndarray:
        if self._scans_text(content):
            chunks = self._truncate_chunks(self._scan_content(content), len(document))
            return np.concatenate([np.zeros((0, 2), int), *(c.start + c.original_spans for c in chunks)])
        offsets = align_tokens(content.text, _get_tokens(self._scan_content(content)))
        return offsets[: len(document)] if self.keep == "head" else offsets[len(offsets) - len(document) :]

    def _find_sentences(self, content: RecordContent, document: Document) -> np.ndarray:
        """Return the token indices at which a sentence ends."""
        if not document or (self._scans_text(content) and not may_have_inner_boundary(content.text)):
            return np.zeros(0, np.int64)
        if content.sentences is None:
            start, stop = document.offsets[0, 0], document.offsets[-1, 1]
            ends = start + np.array(find_sentence_ends(content.text[start:stop], self.abbreviations))
        elif content.tokens is None:
            ends = np.cumsum([_count_tokens(self._scan_segment(sentence)) for sentence in content.sentences])
            return ends - (ends[-1] - len(document) if self.keep == "tail" else 0)
        else:  # The sentences and the tokens are related only through their offsets in the text.
            words = [normalize_text(join_sentence(sentence)).split() for sentence in content.sentences]
            word_ends = align_tokens(content.text, list(chain.from_iterable(words)))[:, 1]
            ends = np.append(0, word_ends)[np.cumsum([0, *map(len, words)])]
        return np.searchsorted(document.offsets[:, 0], ends)

    def __repr__(self) -> str:
        return f"Tokenizer(max_tokens={self.max_tokens}, keep={self.keep!r}, split={self.split!r})"


def divide_budget(budget: int, sizes: Sequence[int], setting: str) -> list[int]:
    """Return how much of a length `budget` each text of a pair gets, given their `sizes`.

    The shorter text is kept whole if it needs at most three quarters of the budget, and otherwise gets half.
    The longer text gets the rest.

    Raises:
        InputError: If `budget`, which comes from `setting`, cannot hold a part of each text.
    """
    if budget < 2:
        raise InputError(Option(setting), " leaves no room for both texts of a pair: increase it.")
    size = min(sizes) if sum(sizes) <= budget or 4 * min(sizes) <= 3 * budget else budget // 2
    return [size, budget - size] if sizes[0] < sizes[1] else [budget - size, size]


def _get_tokens(chunks: Iterable[TokenSpans]) -> list[str]:
    return [token for chunk in chunks for token in chunk.get_tokens()]


def _count_tokens(chunks: Iterable[TokenSpans]) -> int:
    return sum([len(chunk.spans) for chunk in chunks])
