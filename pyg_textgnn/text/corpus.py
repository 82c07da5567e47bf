"""Tokenized documents, corpora and vocabularies."""

import copy
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, repeat
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
import xxhash

from pyg_textgnn.text.deduplication import Duplicates, cluster_documents, cluster_texts, compute_text_ids
from pyg_textgnn.text.records import PAIR_SEPARATOR, Record
from pyg_textgnn.utils.arrays import concatenate_ranges
from pyg_textgnn.utils.errors import InputError, Option
from pyg_textgnn.utils.hashing import compute_fingerprint

Indices = Sequence[int] | np.ndarray | slice

UNKNOWN_WORD = "<UNK>"  # Tokens are lowercase, so none can equal it.


class Document:
    """One tokenized text: the input of edge types and node features.

    A `Tokenizer` or a `TokenizedCorpus` creates it.

    Attributes:
        text: The complete original text, even if the tokens are truncated or form a window. For a pair,
            it is the first text, a blank line and the second text.
        tokens: The lowercase tokens.
        ids: The vocabulary id of each token, 0 for unknown words. `TextToGraph` sets them.
        fields: The input record if it is a mapping, and otherwise empty.
        pair_start: The index in `tokens` at which a pair's second text starts. Otherwise `len(tokens)`.
        shared: A cache for results on the complete text, common to all of its windows.
    """

    ids: np.ndarray

    def __init__(
        self,
        text: str,
        tokens: list[str],
        fields: Mapping[str, Any],
        find_offsets: Callable[["Document"], np.ndarray],
        find_sentences: Callable[["Document"], np.ndarray],
    ) -> None:
        self.text = text
        self.tokens = tokens
        self.fields = fields
        self.pair_start = len(tokens)
        self.shared: dict[str, Any] = {}
        self._find_offsets = find_offsets
        self._find_sentences = find_sentences

    @classmethod
    def from_pair(cls, first: "Document", second: "Document") -> "Document":
        """Concatenate the two texts of a pair. No sentence contains tokens of both."""
        prefix = first.text + PAIR_SEPARATOR
        document = cls(
            prefix + second.text,
            first.tokens + second.tokens,
            first.fields,
            lambda _: np.concatenate([first.offsets, second.offsets + len(prefix)]),
            lambda _: np.concatenate([first.sentence_ptr, second.sentence_ptr + len(first)]),
        )
        document.pair_start = len(first)
        return document

    @property
    def sides(self) -> np.ndarray:
        """1 for each token of a pair's second text and 0 for any other, of shape `[num_tokens]`."""
        return (np.arange(len(self)) >= self.pair_start).astype(np.int64)

    @cached_property
    def offsets(self) -> np.ndarray:
        """The start and end of each token in `text`, of shape `[num_tokens, 2]`.

        Adjacent tokens overlap in scripts that are split into bigrams, such as Japanese and Thai.
        """
        return self._find_offsets(self)

    @cached_property
    def sentence_ptr(self) -> np.ndarray:
        """The sentence boundaries, of shape `[num_sentences + 1]`.

        Sentence `s` is `tokens[sentence_ptr[s] : sentence_ptr[s + 1]]`, and is never empty.
        """
        length = len(self)
        inner = [index for index in self._find_sentences(self).tolist() if 0 < index < length]
        return np.array(sorted({0, *inner, length}), np.int64)

    def slice_tokens(self, start: int, stop: int) -> "Document":
        """Return the window `tokens[start:stop]`, which reuses this document's offsets and sentences."""

        def find_sentences(_: Document) -> np.ndarray:
            first, last = np.searchsorted(self.sentence_ptr, [start, stop])
            return self.sentence_ptr[first:last] - start

        tokens = self.tokens[start:stop]
        window = Document(self.text, tokens, self.fields, lambda _: self.offsets[start:stop], find_sentences)
        window.pair_start = min(max(self.pair_start - start, 0), len(tokens))
        window.shared = self.shared
        return window

    def __len__(self) -> int:
        return len(self.tokens)

    def __repr__(self) -> str:
        return f"Document({len(self)} tokens)"


class TokenizedCorpus:
    """The tokens of many documents as flat arrays, independent of any vocabulary.

    `Tokenizer.encode` creates it. A view, which `select` and `windows` return, shares these arrays.

    Attributes:
        words: The distinct tokens.
        word_ids: All tokens of all documents as indices into `words`, of shape `[num_tokens]`.
        cases: The capitalization of each token: 0 lowercase, 1 title case, 2 uppercase, 3 mixed.
        starts: The offset of each document in `word_ids`, of shape `[num_documents]`.
        lengths: The token count of each document.
        rows: The index in `records` of each document.
        pair_starts: The offset in `word_ids` of each record's second text, or `None` if there are no pairs.
        records: The input records.
        first_row: The row number of the first record in error messages.
        tokenizer: The tokenizer that created the corpus.
        cache: The cache directory, or `None` if everything is kept in memory.
    """

    def __init__(
        self,
        words: list[str],
        word_ids: np.ndarray,
        cases: np.ndarray,
        lengths: np.ndarray,
        records: Sequence[Record],
        tokenizer: Any,  # A `Tokenizer`, whose module imports this one.
        cache: Path | None = None,
        key: str | None = None,
        first_lengths: np.ndarray | None = None,
        first_row: int = 0,
    ) -> None:
        self.words = words
        self.word_ids = word_ids
        self.cases = cases
        self.lengths = lengths
        self.starts = lengths.cumsum() - lengths
        self.rows = np.arange(len(lengths))
        self.pair_starts = None if first_lengths is None else self.starts + first_lengths
        self.records = records
        self.first_row = first_row
        self.tokenizer = tokenizer
        self.cache = cache
        self._key = key
        self._base: TokenizedCorpus | None = None  # For a view, the corpus that `encode` returned.
        self._last_document: tuple[int, Document] | None = None

    def __len__(self) -> int:
        return len(self.lengths)

    def select(self, indices: Indices) -> "TokenizedCorpus":
        """Return a view of the documents at `indices`."""
        index = as_index(indices)
        return self._create_view(self.rows[index], self.starts[index], self.lengths[index])

    def get_row_number(self, index: int) -> int:
        """Return the number by which error messages refer to the record of the document at `index`."""
        return int(self.first_row + self.rows[index])

    def get_positions(self, indices: Indices | None = None) -> np.ndarray:
        """Return the concatenated positions in `word_ids` of the documents at `indices`, by default all."""
        index = slice(None) if indices is None else as_index(indices)
        return concatenate_ranges(self.starts[index], self.lengths[index])

    @property
    def first_lengths(self) -> np.ndarray:
        """The token count of each document, excluding the second text of a pair."""
        if self.pair_starts is None:
            return self.lengths
        return (self.pair_starts[self.rows] - self.starts).clip(0, self.lengths)

    def redact_private_numbers(self, indices: Indices) -> "TokenizedCorpus":
        """Return a view that spells with zeros the numbers that only one text among `indices` has."""
        view = self.select(slice(None))
        view.words = [
            re.sub(r"\d", "0", word) if is_private else word
            for word, is_private in zip(self.words, find_private_numbers(self.select(indices)), strict=True)
        ]
        return view

    def find_unique_documents(self) -> np.ndarray:
        """Return the index of one copy of each document. Equal spans of different texts are not copies."""
        group_ids = self.duplicate_groups
        keys = compute_text_ids(self) * (group_ids.max(initial=0) + 1) + group_ids
        return np.unique(keys, return_index=True)[1]

    def split_sides(self) -> "TokenizedCorpus":
        """Return a view in which the documents `2 * i` and `2 * i + 1` are the two texts of pair `i`."""
        first_lengths = self.first_lengths
        starts = np.stack([self.starts, self.starts + first_lengths], axis=1).ravel()
        lengths = np.stack([first_lengths, self.lengths - first_lengths], axis=1).ravel()
        return self._create_view(self.rows.repeat(2), starts, lengths)

    def iter_chunks(self, num_tokens: int = 1 << 21) -> Iterator["TokenizedCorpus"]:
        """Yield consecutive views of about `num_tokens` tokens, to bound the memory of a pass."""
        boundaries = np.flatnonzero(np.diff(self.lengths.cumsum() // num_tokens)) + 1
        return map(self.select, np.split(np.arange(len(self)), boundaries))

    def get_document(self, index: int) -> Document:
        """Return the document or window at `index`."""
        base = self._base or self
        row = int(self.rows[index])
        if self.lengths[index] == base.lengths[row]:
            return base._build_document(row)
        cached = base._last_document  # Consecutive windows of one text compute its offsets once.
        if cached is None or cached[0] != row:
            cached = base._last_document = row, base._build_document(row)
        start = int(self.starts[index] - base.starts[row])
        return cached[1].slice_tokens(start, start + int(self.lengths[index]))

    def split_windows(self, size: int, stride: int) -> tuple["TokenizedCorpus", np.ndarray]:
        """Split the documents into sliding windows. A document's last window is aligned with its end.

        Args:
            size: The maximum number of tokens in a window.
            stride: The distance between window starts, from 1 to `size`.

        Returns:
            A view with one document per window, and `ptr`: document `i` has the windows `ptr[i]:ptr[i + 1]`.
        """
        if not 1 <= stride <= size:
            raise InputError(Option("stride"), f" must be from 1 to the window size {size}, not {stride}.")
        last_start = np.maximum(self.lengths - size, 0)
        counts = -(-last_start // stride) + 1
        view = self.select(np.arange(len(self)).repeat(counts))
        view.starts += np.minimum(concatenate_ranges(0 * counts, counts) * stride, last_start.repeat(counts))
        view.lengths = np.minimum(view.lengths, size)
        return view, np.append(0, counts.cumsum())

    def remove_overlap(self) -> "TokenizedCorpus":
        """Return a view in which each window excludes the tokens of the preceding window."""
        is_continuation = (np.diff(self.rows) == 0) & (np.diff(self.starts) > 0)
        overlap = np.zeros_like(self.lengths)
        overlap[1:] = is_continuation * (self.lengths[:-1] - np.diff(self.starts)).clip(min=0)
        return self._create_view(self.rows, self.starts + overlap, self.lengths - overlap)

    @property
    def duplicate_groups(self) -> np.ndarray:
        """An int64 group id per document, of shape `[num_documents]`. Privacy rules count these groups.

        Duplicates, near-duplicates, and a text with the texts that quote it share an id, as do pairs with a
        common text. The ids are computed once, for the corpus that `Tokenizer.encode` returned. Views and
        windows inherit them, so the ids of a view need not be consecutive.
        """
        if self.tokenizer.legacy:
            return compute_text_ids(self)
        return (self._base or self).clusters[1][self.rows]

    @cached_property
    def clusters(self) -> tuple[Duplicates, np.ndarray]:
        """The result of `cluster_documents` for the documents of this view alone."""
        base = self._base
        if base and np.array_equal(self.starts, base.starts) and np.array_equal(self.lengths, base.lengths):
            return base.clusters
        return cluster_documents(self)

    @cached_property
    def fingerprint(self) -> str:
        """A hex digest of the tokens, the records, the tokenizer's settings and this view."""
        base = self._base or self
        if base._key is None:  # The tokens identify a tokenizer function that has no cache key.
            tokens = xxhash.xxh3_128_digest(self.word_ids.data)
            base._key = compute_fingerprint(
                self.tokenizer.get_state(), self.words, tokens, hash_records(self.records)
            )
        return str(compute_fingerprint(base._key, np.stack([self.rows, self.starts, self.lengths]).tobytes()))

    @cached_property
    def _word_array(self) -> np.ndarray:
        return np.fromiter(self.words, object, len(self.words))

    def _build_document(self, row: int) -> Document:
        word_ids = self.word_ids[self.starts[row] : self.starts[row] + self.lengths[row]]
        tokens = self._word_array.take(word_ids).tolist()
        pair_start = None if self.pair_starts is None else int(self.pair_starts[row] - self.starts[row])
        return self.tokenizer.build_document(self.records[row], tokens, pair_start)

    def _create_view(self, rows: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> "TokenizedCorpus":
        view = copy.copy(self)
        view.rows = rows
        view.starts = starts
        view.lengths = lengths
        view._base = self._base or self
        return view

    def __getstate__(self) -> dict[str, Any]:
        """Exclude the cached results from copies and pickles. Another thread may be adding one."""
        cached = ("clusters", "fingerprint", "_word_array")
        state = {key: value for key, value in vars(self).copy().items() if key not in cached}
        return state | {"_last_document": None}

    def __repr__(self) -> str:
        return f"TokenizedCorpus({len(self)} documents, {self.lengths.sum()} tokens)"


class Vocabulary:
    """A mapping from words to ids. Id 0 represents every unknown word.

    Args:
        words: The words, which get consecutive ids from 1.

    Attributes:
        words: The word of each id. `words[0]` is the placeholder `"<UNK>"`.
    """

    def __init__(self, words: Iterable[str] = ()) -> None:
        self.words = list(dict.fromkeys(chain([UNKNOWN_WORD], words)))
        self._ids = dict(zip(self.words, range(len(self.words)), strict=True))

    @classmethod
    def build(
        cls,
        corpus: TokenizedCorpus,
        min_count: int = 2,
        max_size: int = 250_000,
        private_numbers: bool = False,
    ) -> "Vocabulary":
        """Build a vocabulary sorted by descending frequency, and alphabetically within ties.

        Args:
            corpus: The documents to count. Tokens outside a view are not counted.
            min_count: The minimum number of occurrences of a word.
            max_size: The maximum number of words, excluding the placeholder.
            private_numbers: Drop words with a digit that occur in only one of `corpus.duplicate_groups`, so
                that an account number in a message and its forward is not saved with the model.
        """
        counts = np.zeros(len(corpus.words), np.int64)
        for chunk in corpus.remove_overlap().iter_chunks():
            counts += np.bincount(corpus.word_ids[chunk.get_positions()], minlength=len(counts))
        if private_numbers:
            counts[find_private_numbers(corpus)] = 0
        # `corpus.words` of a view includes the words of excluded documents, whose count is 0.
        kept = np.flatnonzero(counts >= max(min_count, 1))
        ranked = sorted(zip((-counts[kept]).tolist(), map(corpus.words.__getitem__, kept), strict=True))
        return cls(word for _, word in ranked[:max_size])

    def lookup_ids(self, words: Collection[str]) -> np.ndarray:
        """Return the int64 id of each of `words`, with 0 for unknown words."""
        return np.fromiter(map(self._ids.get, words, repeat(0)), np.int64, len(words))

    def with_words(self, words: Iterable[str]) -> "Vocabulary":
        """Return a new vocabulary with the unknown ones of `words` appended. Existing ids do not change."""
        return Vocabulary(chain(self.words, words))

    def __len__(self) -> int:
        return len(self.words)

    def __repr__(self) -> str:
        return f"Vocabulary({len(self)} words)"


def has_digit(word: str) -> bool:
    """Return whether `word` contains a digit."""
    return not word.isalpha() and any(map(str.isdigit, word))


def find_private_numbers(corpus: TokenizedCorpus) -> np.ndarray:
    """Return a mask over `corpus.words` of those with a digit that only one text and its duplicates have."""
    is_shared = _find_words_in_several_groups(corpus, corpus.duplicate_groups)
    if corpus.pair_starts is not None:  # One text may occur in pairs of different groups.
        texts = corpus.split_sides()
        is_shared &= _find_words_in_several_groups(texts, cluster_texts(texts)[1])
    return np.fromiter(map(has_digit, corpus.words), bool, len(is_shared)) & ~is_shared


def _find_words_in_several_groups(corpus: TokenizedCorpus, groups: np.ndarray) -> np.ndarray:
    """Return a mask over `corpus.words` of those that occur in two or more of the documents' `groups`."""
    min_group = np.full(len(corpus.words), np.iinfo(np.int64).max)
    max_group = np.full(len(corpus.words), -1)
    for chunk in corpus.iter_chunks():
        word_ids = corpus.word_ids[chunk.get_positions()]
        token_groups = groups[: len(chunk)].repeat(chunk.lengths)
        np.minimum.at(min_group, word_ids, token_groups)
        np.maximum.at(max_group, word_ids, token_groups)
        groups = groups[len(chunk) :]
    return min_group < max_group


def as_index(indices: Indices) -> np.ndarray | slice:
    """Convert a list, tuple, range, mask or tensor to an index into the first axis of an array."""
    if isinstance(indices, slice):
        return indices
    return np.asarray(indices, dtype=None if len(indices) else np.int64)


def hash_records(records: Sequence[Record]) -> str:
    """Return a hex digest of `records` with all fields, or a random one if a field cannot be serialized."""
    digest = xxhash.xxh3_128()
    for record in records:
        if isinstance(record, str):
            digest.update(xxhash.xxh3_128_digest(record.encode("utf-8", "surrogatepass")))
        elif key := compute_fingerprint(record):
            digest.update(bytes.fromhex(key))
        else:
            return uuid4().hex
    return digest.hexdigest()
