"""TF-IDF features of hashed n-grams: tokens to 64-bit keys, keys to counts, and counts to feature values.

A key identifies an n-gram in any corpus and process. Saved models depend on the hash functions and on the
constants of this module.
"""

import copy
import re

import numpy as np
from scipy.sparse import csr_array
from xxhash import xxh3_64_intdigest

from pyg_textgnn.text import TokenizedCorpus
from pyg_textgnn.text.corpus import has_digit
from pyg_textgnn.text.scanner import get_code_points
from pyg_textgnn.utils.jit import jit_kernel

# The top two bits of a key are its feature block.
WORDS, CHAR_NGRAMS, BIGRAMS, SHAPES = range(4)
NUM_BLOCKS = 4
# The L2 norm of each block of a row. Under one joint norm, the many bigrams would dominate the words.
BLOCK_NORMS = np.array([0.6, 0.6, 0.53, 0.2])

CHAR_NGRAM_LENGTH = 4
MAX_WORD_LENGTH = 24  # Later characters give no n-grams: the rest of a long hash or URL is noise.
FIRST_IDEOGRAPH = 0x2E80  # From this code point on (Chinese, Japanese, Korean), n-grams are unigrams.
MAX_SHAPE_LENGTH = 40

# Titles and openings are the most informative: the first token counts 1 + POSITION_BONUS times, and the
# bonus decays exponentially with a scale of POSITION_DECAY_TOKENS.
POSITION_BONUS = 3.0
POSITION_DECAY_TOKENS = 15.0
_POSITION_WEIGHTS = (1 + POSITION_BONUS * np.exp(-np.arange(300) / POSITION_DECAY_TOKENS)).astype(np.float32)

CHUNK_TOKENS = 2**19  # The number of tokens counted at once, at about 100 bytes of temporary memory each.

_DIGIT = re.compile(r"\d")
_LETTER = re.compile(r"[^\W\d]")
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_BLOCK_SHIFT = 62
_PADDING_KEY = 0  # Replaces the bigram keys of a document's first token.


def get_blocks(keys: np.ndarray) -> np.ndarray:
    """Return the feature block of each key."""
    return (keys >> _BLOCK_SHIFT).astype(np.intp)


def _make_keys(hashes: np.ndarray, block: int | np.ndarray) -> np.ndarray:
    keys = hashes * _HASH_MULTIPLIER
    keys >>= 2
    keys |= block << _BLOCK_SHIFT
    return keys


def hash_words(words: list[str]) -> np.ndarray:
    """Return the key of each word."""
    digests = map(xxh3_64_intdigest, map(str.encode, words))
    return _make_keys(np.fromiter(digests, np.uint64, len(words)), WORDS)


def hash_bigrams(
    first_keys: np.ndarray, second_keys: np.ndarray, block: int | np.ndarray = BIGRAMS
) -> np.ndarray:
    """Return the key of each ordered pair of word keys or shape keys."""
    return _make_keys(first_keys * _HASH_MULTIPLIER + second_keys, block)


def get_word_shape(word: str) -> str:
    """Mask the letters and digits of `word`: "cats" gives "a", and "lh441" gives "aa000"."""
    if not has_digit(word):
        return "a" if _LETTER.search(word) else word[:1]
    pattern = _DIGIT.sub("0", _LETTER.sub("a", word[:MAX_SHAPE_LENGTH]))
    # Where letters and digits alternate at random, as in a hash, only the length generalizes.
    return pattern if pattern.count("a0") + pattern.count("0a") <= 2 else "?" * len(pattern)


def hash_shapes(words: list[str], word_indices: np.ndarray, cases: np.ndarray) -> np.ndarray:
    """Return the key of each token's shape and letter case. Token `t` is `words[word_indices[t]]`."""
    non_alphabetic = np.flatnonzero(~np.fromiter(map(str.isalpha, words), bool, len(words)))
    keys = hash_words(["a", *(get_word_shape(words[index]) for index in non_alphabetic.tolist())])
    word_shape_keys = keys[:1].repeat(len(words))
    word_shape_keys[non_alphabetic] = keys[1:]
    return _make_keys(word_shape_keys.take(word_indices) + cases, SHAPES)


def hash_char_ngrams(words: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return the concatenated keys of the words' character n-grams, and the number of keys per word.

    Each word is padded with a space at both ends, so "cats" gives " cat", "cats" and "ats ". "猫咪" gives
    "猫" and "咪". Any other one-character word has no n-gram.
    """
    prefixes = [word[:MAX_WORD_LENGTH] for word in words]
    text = " " + "  ".join(prefixes) + " " * CHAR_NGRAM_LENGTH
    code_points = get_code_points(text).astype(np.uint64)
    lengths = np.fromiter(map(len, prefixes), dtype=np.intp, count=len(prefixes)) + 2
    ends = lengths.cumsum()
    total_length = lengths.sum()

    unigrams = code_points[:total_length]
    hashes = unigrams
    for offset in range(1, CHAR_NGRAM_LENGTH):
        hashes = hashes * _HASH_MULTIPLIER + code_points[offset : offset + total_length]
    is_ideograph = unigrams >= FIRST_IDEOGRAPH
    is_within_word = np.arange(CHAR_NGRAM_LENGTH, total_length + CHAR_NGRAM_LENGTH) <= ends.repeat(lengths)
    is_valid = is_ideograph | (is_within_word & (code_points[1 : total_length + 1] < FIRST_IDEOGRAPH))
    keys = _make_keys(np.where(is_ideograph, unigrams, hashes)[is_valid], CHAR_NGRAMS)
    return keys, np.add.reduceat(is_valid, ends - lengths, dtype=np.intp)


class KeyIndex:
    """Maps 64-bit hashes to column indices.

    Args:
        keys: Sorted, unique `uint64` hashes. Column `i` belongs to `keys[i]`.
    """

    def __init__(self, keys: np.ndarray) -> None:
        self.keys = keys
        self.block_starts = get_blocks(keys).searchsorted(np.arange(1, NUM_BLOCKS))
        # The top bits of a hash are uniform, so a bucket rarely has more than two keys.
        num_bits = len(keys).bit_length() + 1
        self._shift = np.uint64(64 - num_bits)
        bucket_sizes = np.bincount((keys >> self._shift).astype(np.intp), minlength=2**num_bits)
        self._bucket_ptr = np.append(0, bucket_sizes.cumsum()).astype(np.int32)

    def find_columns(self, query_keys: np.ndarray) -> np.ndarray:
        """Return the column index of each of `query_keys`, or -1 for an unknown key."""
        columns = np.full(query_keys.shape, -1, np.int32)
        if len(self.keys):
            _search_buckets(query_keys.ravel(), self.keys, self._bucket_ptr, self._shift, columns.ravel())
        return columns

    def __len__(self) -> int:
        return len(self.keys)


@jit_kernel
def _search_buckets(
    query_keys: np.ndarray, keys: np.ndarray, bucket_ptr: np.ndarray, shift: np.uint64, out: np.ndarray
) -> None:
    """Write each query's index in `keys`, or -1, to `out`. Bucket `key >> shift` starts at `bucket_ptr`."""
    last_index = len(keys) - 1
    for query_index in range(len(query_keys)):
        key = query_keys[query_index]
        index = min(bucket_ptr[np.int64(key >> shift)], last_index)
        # Most searches end after this branchless step, which avoids branch mispredictions.
        index = min(index + (keys[index] < key), last_index)
        while keys[index] < key and index < last_index:
            index += 1
        out[query_index] = (index + 1) * (keys[index] == key) - 1


class NGramBatch:
    """The n-gram keys of the documents of `corpus`.

    Attributes:
        words: The unique words.
        word_indices: `(tokens,)`: each token's index in `words`.
        word_keys: For each word, its key and those of its character n-grams, in CSR layout with `word_ptr`.
        token_keys: `(3, tokens)`: the keys of a token's shape, and of the word bigram and the shape bigram
            that end at the token.
    """

    def __init__(self, corpus: TokenizedCorpus) -> None:
        token_indices = corpus.get_positions()
        word_ids = corpus.word_ids.take(token_indices)
        is_used = np.zeros(len(corpus.words), bool)
        is_used[word_ids] = True
        self.words = list(map(corpus.words.__getitem__, np.flatnonzero(is_used).tolist()))
        self.word_indices = (is_used.cumsum(dtype=np.int32) - 1).take(word_ids)
        self.token_ptr = np.append(0, corpus.lengths.cumsum())
        positions = token_indices - corpus.starts.repeat(corpus.lengths)
        self.token_weights = _POSITION_WEIGHTS.take(positions, mode="clip")

        unigram_keys = hash_words(self.words)
        char_ngram_keys, char_ngram_counts = hash_char_ngrams(self.words)
        self.word_key_counts = char_ngram_counts + 1
        self.word_ptr = np.append(0, self.word_key_counts.cumsum())
        self.word_keys = unigram_keys.repeat(self.word_key_counts)
        is_char_ngram = np.ones(len(self.word_keys), bool)
        is_char_ngram[self.word_ptr[:-1]] = False
        self.word_keys[is_char_ngram] = char_ngram_keys

        token_unigrams = unigram_keys.take(self.word_indices)
        shape_keys = hash_shapes(self.words, self.word_indices, corpus.cases.take(token_indices))
        self.token_keys = np.empty((3, len(token_unigrams)), np.uint64)
        self.token_keys[0] = shape_keys
        self.token_keys[1, 1:] = hash_bigrams(token_unigrams[:-1], token_unigrams[1:])
        self.token_keys[2, 1:] = hash_bigrams(shape_keys[:-1], shape_keys[1:], SHAPES)
        self.token_keys[1:, np.flatnonzero(positions == 0)] = _PADDING_KEY

    def get_unique_keys(self) -> np.ndarray:
        """Return the sorted, unique keys of all n-grams."""
        keys = np.sort(np.concatenate([self.word_keys, self.token_keys.ravel()]))
        return keys[np.diff(keys, prepend=np.uint64(_PADDING_KEY)) != 0]

    def get_digit_free_keys(self) -> np.ndarray:
        """Return the keys of the words without a digit, and of their character n-grams."""
        is_digit_free = ~np.fromiter(map(has_digit, self.words), bool, len(self.words))
        return self.word_keys[is_digit_free.repeat(self.word_key_counts)]

    def count_ngrams(self, key_index: KeyIndex, per_token: bool = False) -> csr_array:
        """Return position-weighted counts `(documents or tokens, columns)`, with unsorted column indices."""
        token_ptr = np.arange(len(self.word_indices) + 1) if per_token else self.token_ptr
        arrays = _count_rows(
            token_ptr,
            self.word_indices,
            self.token_weights,
            key_index.find_columns(self.token_keys),
            self.word_ptr,
            key_index.find_columns(self.word_keys),
            np.empty(len(key_index), np.int32),
            self.token_keys.size + self.word_key_counts.take(self.word_indices).sum(),
        )
        return csr_array(arrays, shape=(len(token_ptr) - 1, len(key_index)))


@jit_kernel
def _count_rows(
    token_ptr: np.ndarray,
    word_indices: np.ndarray,
    token_weights: np.ndarray,
    token_columns: np.ndarray,
    word_ptr: np.ndarray,
    word_columns: np.ndarray,
    entry_indices: np.ndarray,
    max_entries: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the CSR arrays `(values, columns, row_ptr)`. Row `r` sums tokens `token_ptr[r:r + 2]`.

    Token `t` adds its weight to the columns `token_columns[:, t]`, and to those of its word `w`, which are
    `word_columns[word_ptr[w] : word_ptr[w + 1]]`. A column of -1 is skipped. `entry_indices` is a workspace
    that maps a column to its entry in the current row. It is validated on use, so it needs no initialization.
    """
    values = np.empty(max_entries, np.float32)
    columns = np.empty(max_entries, np.int32)
    row_ptr = np.zeros(len(token_ptr), np.int32)
    word_totals = np.zeros(len(word_ptr), np.float32)

    def add_entry(column: int, value: float, start: int, stop: int) -> int:
        """Add `value` to `column` of the row with entries `start:stop`, and return the new `stop`."""
        if column < 0:
            return stop
        entry = entry_indices[column]
        if start <= entry < stop and columns[entry] == column:
            values[entry] += value
            return stop
        entry_indices[column] = stop
        columns[stop] = column
        values[stop] = value
        return stop + 1

    stop = 0
    for row in range(len(token_ptr) - 1):
        start = stop
        for token in range(token_ptr[row], token_ptr[row + 1]):
            word_totals[word_indices[token]] += token_weights[token]
            for key_type in range(len(token_columns)):
                stop = add_entry(token_columns[key_type, token], token_weights[token], start, stop)
        # Expand a word into its character n-grams once per row, not once per token.
        for token in range(token_ptr[row], token_ptr[row + 1]):
            word = word_indices[token]
            total = word_totals[word]
            if total > 0:
                word_totals[word] = 0
                for index in range(word_ptr[word], word_ptr[word + 1]):
                    stop = add_entry(word_columns[index], total, start, stop)
        row_ptr[row + 1] = stop
    return values[:stop], columns[:stop], row_ptr


def compute_tfidf(
    counts: csr_array, key_index: KeyIndex, idf: np.ndarray, norms: np.ndarray = BLOCK_NORMS
) -> csr_array:
    """Return `(1 + log(counts)) * idf`, with each block of each row scaled to its entry of `norms`."""
    values = np.log(counts.data)
    _normalize_blocks(counts.indptr, counts.indices, values, idf, key_index.block_starts, norms)
    return replace_values(counts, values)


@jit_kernel
def _normalize_blocks(
    row_ptr: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    idf: np.ndarray,
    block_starts: np.ndarray,
    norms: np.ndarray,
) -> None:
    """Compute TF-IDF in place from log counts. `block_starts` has the first columns of blocks 1 to 3."""
    second, third, fourth = block_starts[0], block_starts[1], block_starts[2]
    scales = np.empty(NUM_BLOCKS)
    for row in range(len(row_ptr) - 1):
        scales[:] = 1e-24
        for entry in range(row_ptr[row], row_ptr[row + 1]):
            column = columns[entry]
            value = (1 + values[entry]) * idf[column]
            values[entry] = value
            scales[(column >= second) + (column >= third) + (column >= fourth)] += value * value
        for block in range(NUM_BLOCKS):
            scales[block] = norms[block] / scales[block] ** 0.5
        for entry in range(row_ptr[row], row_ptr[row + 1]):
            column = columns[entry]
            values[entry] *= scales[(column >= second) + (column >= third) + (column >= fourth)]


def replace_values(matrix: csr_array, values: np.ndarray) -> csr_array:
    """Return a matrix with new `values` that shares the indices of `matrix`, and skips their validation."""
    result = copy.copy(matrix)
    result.data = values
    return result


def count_documents(counts: csr_array, weight: np.ndarray) -> np.ndarray:
    """Return each column's document frequency: the total `weight` of the rows with an entry in it."""
    return weight.astype(np.float32) @ replace_values(counts, np.ones(counts.nnz, np.float32))
