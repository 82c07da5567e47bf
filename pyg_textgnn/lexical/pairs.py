"""The n-gram keys of text pairs. Saved models depend on the constants of this module."""

import numpy as np

from pyg_textgnn.lexical.ngrams import SHAPES, WORDS, NGramBatch, get_blocks, hash_bigrams
from pyg_textgnn.text import TokenizedCorpus
from pyg_textgnn.text.pairs import NUM_TOKEN_TYPES, find_substitutions, get_prompt_keys, get_token_types
from pyg_textgnn.utils.arrays import concatenate_ranges

PAIR_BLOCK_NORMS = np.array([0.6, 0.3, 0.4, 0.6])
OVERLAP_BINS = 8
MAX_UNSHARED_COUNT = 6
MAX_SUBSTITUTIONS = 4


class PairNGramBatch(NGramBatch):
    """The n-gram keys of the pairs of `corpus`, with the attributes of `NGramBatch`.

    An n-gram has separate keys for each side, and for whether the other text has its word. If a pair has one
    of the `prompts`, its words and bigrams are also crossed with that prompt, which amounts to one linear
    model per prompt. The last block has the overlap of the texts, and the words that replace each other.
    """

    def __init__(self, corpus: TokenizedCorpus, prompts: np.ndarray) -> None:
        texts = corpus.split_sides()
        super().__init__(texts)
        self.token_ptr = self.token_ptr[::2].copy()
        token_types = get_token_types(corpus)
        unigrams = self.word_keys[self.word_ptr[self.word_indices]]
        word_sizes = np.fromiter(map(len, self.words), np.int64, len(self.words))[self.word_indices]
        self._split_words_by_type(token_types)

        prompt_keys = get_prompt_keys(corpus, prompts).repeat(2)
        keys = [
            hash_bigrams(prompt_keys + (index + 1), values.astype(np.uint64), SHAPES).repeat(texts.lengths)
            for index, values in enumerate(_measure_overlap(texts.lengths, token_types % 2, word_sizes))
        ]

        # Multiplying a key by False gives the padding key.
        prompt_keys = prompt_keys.repeat(texts.lengths)
        bigram_types = (NUM_TOKEN_TYPES * np.roll(token_types, 1) + token_types).astype(np.uint64)
        bigrams = self.token_keys[1]
        keys.append(hash_bigrams(bigrams, np.where(prompt_keys, prompt_keys, bigram_types)) * (bigrams > 0))
        keys.append(hash_bigrams(unigrams, prompt_keys, WORDS) * (prompt_keys > 0))

        tokens, candidates = find_substitutions(corpus, token_types, MAX_SUBSTITUTIONS)
        if len(tokens):
            typed_words = self.word_keys[self.word_ptr[self.word_indices[tokens]], None]
            substitutions = hash_bigrams(typed_words, unigrams[candidates] * (candidates >= 0), SHAPES)
            substitutions[:, 1:] *= candidates[:, 1:] >= 0  # A word that replaces nothing keeps one key.
            rows = np.zeros((MAX_SUBSTITUTIONS, len(unigrams)), np.uint64)
            rows[:, tokens] = substitutions.T
            keys += list(rows)
        self.token_keys = np.stack(keys)

    def _split_words_by_type(self, token_types: np.ndarray) -> None:
        """Replace each word with one entry per token type that it occurs with, each with its own keys."""
        typed_words = NUM_TOKEN_TYPES * self.word_indices + token_types
        is_used = np.bincount(typed_words) > 0
        word_indices, types = np.divmod(np.flatnonzero(is_used), NUM_TOKEN_TYPES)
        self.words = list(map(self.words.__getitem__, word_indices.tolist()))
        self.word_indices = (is_used.cumsum(dtype=np.int32) - 1).take(typed_words)
        self.word_key_counts = self.word_key_counts[word_indices]
        keys = self.word_keys[concatenate_ranges(self.word_ptr[word_indices], self.word_key_counts)]
        blocks = get_blocks(keys).astype(np.uint64)
        self.word_keys = hash_bigrams(keys, types.repeat(self.word_key_counts).astype(np.uint64), blocks)
        self.word_ptr = np.append(0, self.word_key_counts.cumsum())


def _measure_overlap(lengths: np.ndarray, is_shared: np.ndarray, word_sizes: np.ndarray) -> list[np.ndarray]:
    """Return categorical features for each text of `split_sides`, given its token count in `lengths`."""
    texts = np.arange(len(lengths))
    text_ids = texts.repeat(lengths)
    # Weighting by word length discounts function words.
    shared_sizes = np.bincount(text_ids, word_sizes * is_shared, len(texts))
    fractions = shared_sizes / np.bincount(text_ids, word_sizes, len(texts)).clip(min=1)
    counts = np.bincount(text_ids, 1 - is_shared, len(texts))
    clipped_counts = counts.clip(max=MAX_SUBSTITUTIONS)
    features = [
        np.round(fractions * OVERLAP_BINS),
        counts.clip(max=MAX_UNSHARED_COUNT),
        np.floor((fractions + fractions[texts ^ 1]) / 2 * OVERLAP_BINS + texts % 2 / 2),
        clipped_counts * (MAX_SUBSTITUTIONS + 1) + clipped_counts[texts ^ 1],
    ]
    return [2 * values + texts % 2 for values in features]
