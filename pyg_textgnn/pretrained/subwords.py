"""Subword tokenization with Hugging Face tokenizers, and sliding windows over the subwords."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from pyg_textgnn.text.offsets import align_tokens
from pyg_textgnn.text.scanner import normalize_text
from pyg_textgnn.utils.arrays import concatenate_ranges
from pyg_textgnn.utils.errors import InputError, format_values

# The affixes with which vocabularies mark the start, continuation or end of a word.
_BOUNDARY_MARKER = re.compile(r"^(##|▁|Ġ)|(@@|</w>)$")
_WORD_WITH_SPACE = re.compile(r"\s?\S+")


class Subwords(NamedTuple):
    """The subword ids of a text, and the start and end offset of each subword in the text."""

    ids: list[int]
    offsets: Sequence[tuple[int, int]] | np.ndarray


class SubwordTokenizer:
    """Base class of the adapters for Hugging Face tokenizers. They never pad or truncate.

    Attributes:
        definition: A serialization that identifies the tokenization.
        vocabulary: The id of each subword.
        unknown_id: The id for text outside the vocabulary, if there is one.
        special_ids: The ids of the special tokens.
        escapes_special_tokens: Whether special tokens in a text are split into characters. It is `False` only
            for models from earlier releases.
    """

    definition: str
    vocabulary: dict[str, int]
    unknown_id: int | None
    special_ids: set[int]
    escapes_special_tokens = True

    def encode_texts(self, texts: Iterable[str]) -> list[Subwords]:
        """Tokenize each of `texts`, without adding special tokens."""
        texts = [text.encode(errors="replace").decode() for text in texts]  # A lone surrogate becomes "?".
        return list(map(self._escape_special_tokens, texts, self._encode_batch(texts)))

    def decode_ids(self, ids: list[int]) -> list[str]:
        """Return the text of each subword in `ids`, which is empty for a special token."""
        raise NotImplementedError

    def validate_size(self, row_count: int, model_name: object) -> None:
        """Raise an `InputError` if a text can produce an id that an embedding of `row_count` rows lacks."""
        extra = [
            token for token, i in self.vocabulary.items() if i >= row_count and i not in self.special_ids
        ]
        if extra:
            raise InputError(
                f"The tokenizer of {model_name} has tokens ({format_values(sorted(extra), 3)}) beyond its "
                f"{row_count:,} embeddings: call model.resize_token_embeddings(len(tokenizer)) and save it"
            )

    def _encode_batch(self, texts: list[str]) -> Iterable[Subwords]:
        raise NotImplementedError

    def _escape_special_tokens(self, text: str, subwords: Subwords) -> Subwords:
        """Split special tokens into characters: a Unigram model matches `</s>` as an ordinary subword."""
        special_ids = self.special_ids.intersection(subwords.ids) - {self.unknown_id}
        if not (special_ids and self.escapes_special_tokens):
            return subwords
        ids: list[int] = []
        offsets = []
        for subword_id, (start, end) in zip(*subwords, strict=True):
            if subword_id not in special_ids:
                ids.append(subword_id)
                offsets.append((start, end))
                continue
            for position in range(start, end):
                character_id = self.vocabulary.get(text[position], self.unknown_id)
                if character_id is not None and not text[position].isspace():
                    ids.append(character_id)
                    offsets.append((position, position + 1))
        return Subwords(ids, offsets)


class FastSubwordTokenizer(SubwordTokenizer):
    """Adapter for a `tokenizers.Tokenizer`, which is copied so that `tokenizer` is not modified."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer = type(tokenizer).from_str(tokenizer.to_str())
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = True  # "[SEP]" in a document is ordinary text.
        self.definition = tokenizer.to_str()
        self.vocabulary = tokenizer.get_vocab()
        model = json.loads(self.definition)["model"]
        self.unknown_id = model.get("unk_id", self.vocabulary.get(model.get("unk_token")))
        self.special_ids = {i for i, token in tokenizer.get_added_tokens_decoder().items() if token.special}

    def decode_ids(self, ids: list[int]) -> list[str]:
        return self._tokenizer.decode_batch([[i] for i in ids])

    def _encode_batch(self, texts: list[str]) -> Iterable[Subwords]:
        encodings = self._tokenizer.encode_batch(texts, add_special_tokens=False)
        return (Subwords(encoding.ids, encoding.offsets) for encoding in encodings)


class SlowSubwordTokenizer(SubwordTokenizer):
    """Adapter for a pure Python `tokenizer`, such as BERTweet's, whose offsets are recovered by alignment."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.vocabulary = tokenizer.get_vocab()
        self.definition = json.dumps([type(tokenizer).__name__, sorted(self.vocabulary.items())])
        self.unknown_id = tokenizer.unk_token_id
        self.special_ids = set(tokenizer.all_special_ids)

    def decode_ids(self, ids: list[int]) -> list[str]:
        return [self._tokenizer.decode([i], skip_special_tokens=True) for i in ids]

    def _encode_batch(self, texts: list[str]) -> Iterable[Subwords]:
        for text in texts:
            ids: list[int] = []
            offsets = [np.zeros((0, 2), np.int64)]
            for word in _WORD_WITH_SPACE.finditer(text):  # This confines an alignment error to one word.
                subwords = self._tokenizer.tokenize(word[0], split_special_tokens=True)
                ids += self._tokenizer.convert_tokens_to_ids(subwords)
                normalized = [normalize_text(_BOUNDARY_MARKER.sub("", subword)) for subword in subwords]
                offsets.append(word.start() + align_tokens(word[0], normalized))
            yield Subwords(ids, np.concatenate(offsets))


class SubwordWindow(NamedTuple):
    """One encoder input, with the sparse matrix (in COO format) that pools its states into token states.

    Attributes:
        ids: Consecutive subword ids of one document.
        tokens: The row of each matrix entry: a token index.
        positions: The column of each entry: an index into `ids`.
        weights: The value of each entry: the reciprocal of the token's subword count.
    """

    ids: np.ndarray
    tokens: np.ndarray
    positions: np.ndarray
    weights: np.ndarray


def find_subword_spans(subwords: Subwords, token_offsets: np.ndarray) -> np.ndarray:
    """Return the first subword that each token overlaps and the overlap count, of shape `[num_tokens, 2]`."""
    starts, ends = np.maximum.accumulate(np.reshape(subwords.offsets, (-1, 2))).T
    first = np.searchsorted(ends, token_offsets[:, 0], side="right")
    counts = np.maximum(np.searchsorted(starts, token_offsets[:, 1]) - first, 0)
    return np.stack([first, counts], axis=1)


def make_subword_windows(
    ids: np.ndarray, spans: np.ndarray, first_token: int, size: int, overlap: int
) -> Iterator[SubwordWindow]:
    """Split one document into overlapping windows, and skip those that no token needs.

    Args:
        ids: The subword ids of the document.
        spans: The result of `find_subword_spans`.
        first_token: The index of the document's first token in the output.
        size: The maximum number of subwords in a window.
        overlap: The minimum number of subwords that adjacent windows have in common.
    """
    first, counts = spans.T
    positions = concatenate_ranges(first, counts)
    order = np.argsort(positions, kind="stable")
    positions = positions[order]
    tokens = np.arange(len(spans)).repeat(counts)[order]
    weights = (1 / counts[tokens]).astype(np.float32)
    tokens += first_token

    # Minimize the window count and then the window size, because attention is quadratic in the size.
    count = max(1, -(-(len(ids) - overlap) // (size - overlap)))
    size = overlap + -(-(len(ids) - overlap) // count)
    starts = np.linspace(0, len(ids) - size, count).round().astype(np.int64)
    # A subword has the most context in the window with the nearest center.
    boundaries = np.searchsorted(positions, [0, *(starts[:-1] + starts[1:] + size) // 2, len(ids)])
    for start, (a, b) in zip(starts, pairwise(boundaries), strict=True):
        if a < b:
            yield SubwordWindow(ids[start : start + size], tokens[a:b], positions[a:b] - start, weights[a:b])


def batch_by_length(
    windows: Iterable[SubwordWindow], max_subwords: int, max_padding: int
) -> list[list[SubwordWindow]]:
    """Batch `windows` by descending length, within `max_subwords` positions and `max_padding` padded ones."""
    batches: list[list[SubwordWindow]] = []
    padding = max_length = 0
    for window in sorted(windows, key=lambda window: -len(window.ids)):
        padding += max_length - len(window.ids)
        if not batches or padding > max_padding or max_length * (len(batches[-1]) + 1) > max_subwords:
            batches.append([])
            padding, max_length = 0, len(window.ids)
        batches[-1].append(window)
    return batches
