"""Relations within and between the text pairs of a corpus: shared words, and shared texts."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import xxhash

from pyg_textgnn.utils.jit import jit_kernel

Corpus = Any  # A `TokenizedCorpus`, whose module imports this one.

NUM_TOKEN_TYPES = 4

# A prompt is a short text that many rows share, such as a fixed hypothesis, question or topic.
MIN_PROMPT_ROWS = 20
MIN_PROMPT_FRACTION = 0.01
MAX_CHAIN_FRACTION = 0.02  # Of all rows, in a group that several shared texts connect.
MAX_TEXT_FRACTION = 0.1  # Of all rows, in the group of one shared text.
MIN_CHAIN_LIMIT = 4


def get_token_types(corpus: Corpus) -> np.ndarray:
    """Return `2 * side + is_shared` for each token of complete pairs, of shape `[num_tokens]`.

    `side` is 1 in the second text, and `is_shared` is 1 if the other text has the same word.
    """
    sides = (np.arange(2 * len(corpus)) % 2).repeat(corpus.split_sides().lengths)
    return 2 * sides + find_shared_terms(corpus, corpus.word_ids[corpus.get_positions()])


def find_shared_terms(corpus: Corpus, term_ids: np.ndarray) -> np.ndarray:
    """Return whether the other text of each token's pair contains its term, of shape `[num_tokens]`.

    Args:
        corpus: Complete pairs.
        term_ids: A small non-negative id for each token of `corpus`, such as the index of its word.
    """
    is_shared = np.empty(len(term_ids), bool)
    last_text = np.full((2, term_ids.max(initial=0) + 1), -1, np.int32)
    ptr = np.append(0, corpus.split_sides().lengths.cumsum())
    _mark_shared_terms(term_ids.astype(np.int64), ptr, last_text, is_shared)
    return is_shared


@jit_kernel
def _mark_shared_terms(term_ids: np.ndarray, ptr: np.ndarray, last_pair: np.ndarray, out: np.ndarray) -> None:
    """Text `2 * pair + side` has the tokens from `ptr` on. `last_pair[side, term]` is a workspace."""
    for pair in range(len(ptr) // 2):
        for side in range(2):
            for token in range(ptr[2 * pair + side], ptr[2 * pair + side + 1]):
                last_pair[side, term_ids[token]] = pair
        for token in range(ptr[2 * pair], ptr[2 * pair + 2]):
            out[token] = last_pair[0, term_ids[token]] == last_pair[1, term_ids[token]]


def find_substitutions(
    corpus: Corpus, token_types: np.ndarray, max_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Find the unshared tokens of pairs that differ in few words, and the tokens that may replace them.

    Args:
        corpus: Complete pairs.
        token_types: The result of `get_token_types`.
        max_count: Pairs in which a text has more unshared tokens are skipped.

    Returns:
        Token indices of shape `[n]`, and for each the unshared tokens of the other text, of shape
        `[n, max_count]` and padded with -1.
    """
    tokens = np.flatnonzero(token_types % 2 == 0)
    ptr = tokens.searchsorted(np.append(0, corpus.split_sides().lengths.cumsum()))
    counts = np.diff(ptr)
    is_similar = (counts.reshape(-1, 2).max(axis=1) <= max_count).repeat(2)
    other_texts = (np.flatnonzero(is_similar) ^ 1).repeat(counts[is_similar])[:, None]
    ranks = np.arange(max_count)
    candidates = np.where(ranks < counts[other_texts], tokens.take(ptr[other_texts] + ranks, mode="clip"), -1)
    return tokens[is_similar.repeat(counts)], candidates


def hash_shorter_texts(corpus: Corpus) -> np.ndarray:
    """Return a uint64 hash of the tokens of each pair's shorter text, which is the same in any corpus."""
    sides = corpus.split_sides()
    texts = sides.select(2 * np.arange(len(corpus)) + (sides.lengths[1::2] <= sides.lengths[::2]))
    words = (corpus._base or corpus).words  # Those of a view may be redacted.
    hashes = (
        xxhash.xxh3_64_intdigest(
            " ".join([words[i] for i in corpus.word_ids[start : start + size].tolist()]).encode()
        )
        for start, size in zip(texts.starts, texts.lengths, strict=True)
    )
    return np.fromiter(hashes, np.uint64, len(corpus))


def find_prompts(corpus: Corpus) -> np.ndarray:
    """Return the sorted hashes of the texts that are the shorter one in many pairs of `corpus`."""
    hashes, counts = np.unique(hash_shorter_texts(corpus), return_counts=True)
    return hashes[counts >= max(MIN_PROMPT_ROWS, MIN_PROMPT_FRACTION * len(corpus))]


def get_prompt_keys(corpus: Corpus, prompts: np.ndarray) -> np.ndarray:
    """Return the hash of each pair's shorter text if it is one of `prompts`, and otherwise 0."""
    if len(prompts) == 0:
        return np.zeros(len(corpus), np.uint64)
    hashes = hash_shorter_texts(corpus)
    return hashes * np.isin(hashes, prompts)


def group_pairs(corpus: Corpus, pair_ids: np.ndarray, clusterings: Iterable[np.ndarray]) -> np.ndarray:
    """Return a group id per pair, such that the pairs that share a text are in one group where possible.

    Longer texts take precedence. A text joins no groups if it is a prompt, which new data contains too, if it
    occurs in more than `MAX_TEXT_FRACTION` of the rows, or if it would extend a chain of shared texts beyond
    `MAX_CHAIN_FRACTION` of the rows.

    Args:
        corpus: Complete pairs.
        pair_ids: An id per pair, below `len(corpus)`. Pairs with equal ids always share a group.
        clusterings: From fine to coarse, a cluster id for each text of `corpus.split_sides()`.
    """
    from scipy.cluster.hierarchy import DisjointSet  # Slow to import, and unused in prediction.

    lengths = corpus.split_sides().lengths
    is_prompt = np.zeros((len(corpus), 2), bool)
    shorter_sides = (lengths[1::2] <= lengths[::2]).astype(int)
    is_prompt[np.arange(len(corpus)), shorter_sides] = np.isin(
        hash_shorter_texts(corpus), find_prompts(corpus)
    )
    texts = np.flatnonzero(~is_prompt.ravel() & (lengths > 0))
    max_size = max(MIN_CHAIN_LIMIT, MAX_CHAIN_FRACTION * len(corpus))
    max_text_rows = min(len(corpus) / 2, max(MIN_PROMPT_ROWS, MAX_TEXT_FRACTION * len(corpus)))
    groups = DisjointSet(range(len(corpus)))
    first_rows = np.unique(pair_ids, return_index=True)[1]
    for row, first_row in enumerate(first_rows[pair_ids].tolist()):
        groups.merge(first_row, row)
    for level, cluster_ids in enumerate(clusterings):
        shared = texts[np.bincount(cluster_ids[texts])[cluster_ids[texts]] > 1]
        rows_by_cluster: dict[int, list[int]] = {}
        for text in shared[np.argsort(-lengths[shared], kind="stable")].tolist():
            rows_by_cluster.setdefault(cluster_ids[text], []).append(text // 2)
        for rows in rows_by_cluster.values():
            roots = {groups[row] for row in rows}
            size = sum(map(groups.subset_size, roots))
            if size <= max_size or (level == 0 and size <= min(len(rows), max_text_rows)):
                for root in roots:
                    groups.merge(rows[0], root)
    return np.unique([groups[row] for row in range(len(corpus))], return_inverse=True)[1]
