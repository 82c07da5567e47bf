"""Detection of duplicate and near-duplicate documents, in time linear in the number of tokens.

A text is represented by its set of token bigrams. A bigram's weight decreases with its document frequency, to
0 for frequent ones, so that boilerplate and templates do not link texts. Two texts are near-duplicates if
their weighted Dice coefficient is at least 0.5. The threshold rises if they share under five bigrams.
"""

import re
from typing import Any, NamedTuple

import numpy as np
import xxhash
from scipy.sparse import coo_array

from pyg_textgnn.text.pairs import group_pairs
from pyg_textgnn.utils.jit import jit_kernel

Corpus = Any  # A `TokenizedCorpus`, whose module imports this one.

MAX_TOKENS = 2**16  # Longer texts are compared by their prefixes.
MAX_COUNTERS = 2**25  # Beyond this, hash collisions slightly overestimate document frequencies.
MIN_FREQUENCY = 4  # Caps the weight, so that one changed name cannot outweigh the shared bigrams.
NUMBER_WEIGHT = 0.25  # Near-duplicates mostly differ in numbers, such as ticket ids, dates and amounts.
MIN_QUOTED_TOKENS = 3  # Shorter texts occur inside others by chance.
PROBE_COUNT = 16  # The maximum number of candidates that a text is compared with.


class Duplicates(NamedTuple):
    """Two cluster ids per document, each numbered from 0 in order of first occurrence.

    Attributes:
        exact: Equal for documents with the same tokens, regardless of case and spacing.
        near: Equal for duplicates and near-duplicates, transitively. Pairs must match in both texts.
    """

    exact: np.ndarray
    near: np.ndarray


def compute_text_ids(corpus: Corpus) -> np.ndarray:
    """Return an id per document, equal for equal tokens. Stored checkpoints depend on this numbering."""
    if corpus.pair_starts is not None:
        return _combine_sides(_compute_token_sequence_ids(corpus.split_sides()))
    return _compute_token_sequence_ids(corpus)


def _combine_sides(text_ids: np.ndarray) -> np.ndarray:
    """Return an id per pair, in order of first occurrence, from the ids of the texts of `split_sides`."""
    keys = text_ids[::2] * len(text_ids) + text_ids[1::2]
    _, first_rows, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return np.unique(first_rows[inverse], return_inverse=True)[1]


def _compute_token_sequence_ids(corpus: Corpus) -> np.ndarray:
    word_ids = np.asarray(corpus.word_ids)
    id_by_digest: dict[int, int] = {}
    ids = np.empty(len(corpus), np.int64)
    for i, (start, length) in enumerate(zip(corpus.starts.tolist(), corpus.lengths.tolist(), strict=True)):
        digest = xxhash.xxh3_128_intdigest(word_ids[start : start + length].data)
        ids[i] = id_by_digest.setdefault(digest, len(id_by_digest))
    return ids


def find_duplicates(corpus: Corpus) -> Duplicates:
    """Find the duplicates and near-duplicates in `corpus`, in time linear in its tokens."""
    return corpus.clusters[0]


def find_split_groups(corpus: Corpus, near_duplicates: bool = True) -> np.ndarray:
    """Return an id per document, equal for those that a split must not separate.

    These are duplicates, optionally near-duplicates, and pairs with a common text (see `group_pairs`).
    """
    if corpus.pair_starts is None:
        return find_duplicates(corpus).near if near_duplicates else compute_text_ids(corpus)
    if near_duplicates:
        return corpus.clusters[1]
    exact = _compute_token_sequence_ids(corpus.split_sides())
    return group_pairs(corpus, _combine_sides(exact), [exact])


def cluster_documents(corpus: Corpus) -> tuple[Duplicates, np.ndarray]:
    """Return the duplicates in `corpus`, and coarser group ids that also join a text with its quotations."""
    if corpus.pair_starts is None:
        return cluster_texts(corpus)
    (exact, near), groups = cluster_texts(corpus.split_sides())
    duplicates = Duplicates(_combine_sides(exact), _combine_sides(near))
    return duplicates, group_pairs(corpus, duplicates.exact, [exact, near, groups])


def cluster_texts(corpus: Corpus) -> tuple[Duplicates, np.ndarray]:
    exact = _compute_token_sequence_ids(corpus)
    texts = corpus.select(np.unique(exact, return_index=True)[1])
    size = len(texts)
    # A bigram with this document frequency also occurs in new data, so learning it is not leakage.
    max_count = min(max(size // 10, 10), 1000)
    word_ids = np.asarray(texts.word_ids).view()
    word_ids.flags.writeable = False  # Avoids a second Numba specialization for writable arrays.
    stops = texts.starts + np.minimum(texts.lengths, MAX_TOKENS)
    has_digit = np.array([bool(re.search(r"\d", word)) for word in texts.words], bool)
    weight_by_count = np.log(max_count / np.arange(max_count + 1).clip(min=MIN_FREQUENCY))

    counts = np.zeros(min(16 << int(texts.lengths.sum()).bit_length(), MAX_COUNTERS), np.uint16)
    table = np.zeros(4 * MAX_TOKENS, np.int64)
    _count_bigrams(word_ids, texts.starts, stops, table, counts, max_count)
    matches = np.full((size, PROBE_COUNT), -1, np.int32)
    last_text = np.full(PROBE_COUNT << (size + 1000).bit_length(), -1, np.int32)
    _find_near_duplicates(
        word_ids, texts.starts, stops, table, counts, weight_by_count, has_digit, last_text, matches
    )

    near = _merge_clusters(np.arange(size), matches, max_count)

    matches.fill(-1)
    last_text.fill(-1)
    _find_quotations(word_ids, texts.starts, stops, counts, max_count, last_text, matches)
    return Duplicates(exact, near[exact]), _merge_clusters(near, matches, max_count)[exact]


def _merge_clusters(clusters: np.ndarray, matches: np.ndarray, max_size: int) -> np.ndarray:
    """Merge the cluster of each text i with those of the texts `matches[i]`, where -1 is padding.

    A component of more than `max_size` clusters is a chain of pairwise similarities, and is not merged.
    """
    from scipy.sparse.csgraph import connected_components  # Slow to import, and unused in prediction.

    size = len(clusters)
    rows, columns = np.nonzero(matches >= 0)
    links = np.ones(len(rows), bool), (clusters[rows], clusters[matches[rows, columns]])
    components = connected_components(coo_array(links, shape=(size, size)), directed=False)[1]
    first = np.unique(components, return_index=True)[1][components]
    is_chain = np.bincount(components)[components] > max_size
    return np.unique(np.where(is_chain, np.arange(size), first)[clusters], return_inverse=True)[1]


@jit_kernel
def _pack_bigram(word_ids: np.ndarray, position: int) -> int:
    """Pack the bigram at `position` into one positive integer, with the first token in the upper half."""
    return ((np.int64(word_ids[position]) + 1) << 32) + word_ids[position + 1]


@jit_kernel
def _hash_integer(value: int) -> int:
    """Return a 62-bit hash of `value`. The multiplications overflow by design."""
    value *= 0x2545F4914F6CDD1D
    value = (value ^ (value >> 32)) * 0x2545F4914F6CDD1D
    return (value ^ (value >> 29)) & (2**62 - 1)


@jit_kernel
def _find_slot(table: np.ndarray, size: int, bigram: int) -> int:
    """Return the slot of `bigram` in the hash set `table[:size]`, or the empty slot to insert it in."""
    slot = _hash_integer(bigram) & (size - 1)
    while table[slot] != 0 and table[slot] != bigram:
        slot = (slot + 1) & (size - 1)
    return slot


@jit_kernel
def _build_bigram_set(table: np.ndarray, word_ids: np.ndarray, start: int, stop: int) -> int:
    """Build the hash set of one text's bigrams in a prefix of `table`, and return the prefix size."""
    size = 4
    while size < 3 * (stop - start):
        size *= 2
    table[:size] = 0
    for position in range(start, stop - 1):
        bigram = _pack_bigram(word_ids, position)
        table[_find_slot(table, size, bigram)] = bigram
    return size


@jit_kernel
def _count_bigrams(
    word_ids: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    table: np.ndarray,
    counts: np.ndarray,
    max_count: int,
) -> None:
    """Accumulate each bigram's document frequency in `counts`, saturating at `max_count`."""
    for text in range(len(starts)):
        for slot in range(_build_bigram_set(table, word_ids, starts[text], stops[text])):
            if table[slot] != 0:
                counter = _hash_integer(table[slot]) & (len(counts) - 1)
                counts[counter] = min(counts[counter] + 1, max_count)


@jit_kernel
def _find_near_duplicates(
    word_ids: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    table: np.ndarray,
    counts: np.ndarray,
    weight_by_count: np.ndarray,
    has_digit: np.ndarray,
    last_text: np.ndarray,
    matches: np.ndarray,
) -> None:
    """Write into `matches[i]` earlier texts of which text i is a near-duplicate.

    Each text selects probe bigrams by weighted min-hashing, which prefers rare ones. Near-duplicates
    select mostly the same probes. The hash table `last_text` stores the last text that selected each bigram.
    """
    total_weights = np.zeros(len(starts))
    compared_with = np.zeros(len(starts), np.int64)  # The most recent comparison partner of each text.
    weights = np.zeros(len(table))
    last_comparison = np.zeros(len(table), np.int64)  # The last comparison that counted each slot.
    probes = np.zeros(PROBE_COUNT, np.int64)
    ranks = np.zeros(PROBE_COUNT)
    comparison = 0
    for text in range(len(starts)):
        size = _build_bigram_set(table, word_ids, starts[text], stops[text])
        ranks[:] = np.inf
        for slot in range(size):
            bigram = table[slot]
            weights[slot] = 0
            if bigram == 0:
                continue
            digest = _hash_integer(bigram)
            count = counts[digest & (len(counts) - 1)]
            is_number = has_digit[(bigram >> 32) - 1] or has_digit[bigram & 0xFFFFFFFF]
            weights[slot] = weight_by_count[count] * (NUMBER_WEIGHT if is_number else 1.0)
            total_weights[text] += weights[slot]
            probe = (digest >> 32) % PROBE_COUNT
            rank = (digest >> 40) * count
            if count > 1 and weights[slot] > 0 and rank < ranks[probe]:
                ranks[probe] = rank
                probes[probe] = digest & (len(last_text) - 1)

        for probe in range(PROBE_COUNT):
            if ranks[probe] == np.inf:
                continue
            other = last_text[probes[probe]]
            last_text[probes[probe]] = text
            if other < 0 or other == text or compared_with[other] == text:
                continue
            compared_with[other] = text
            if stops[other] - starts[other] > 4 * (stops[text] - starts[text]) + 200:
                continue  # Comparing many short texts with one long text would take quadratic time.
            comparison += 1
            shared_weight = 0.0
            shared_count = 0
            for position in range(starts[other], stops[other] - 1):
                slot = _find_slot(table, size, _pack_bigram(word_ids, position))
                if weights[slot] > 0 and last_comparison[slot] != comparison:
                    last_comparison[slot] = comparison
                    shared_weight += weights[slot]
                    shared_count += 1
            min_similarity = max(0.5, 1 - shared_count / 10)
            if shared_weight >= min_similarity * (total_weights[text] + total_weights[other]) / 2:
                matches[text, probe] = other


@jit_kernel
def _find_quotations(
    word_ids: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    counts: np.ndarray,
    max_count: int,
    anchors: np.ndarray,
    quotes: np.ndarray,
) -> None:
    """Write into `quotes[i]` texts that text i contains, as a contiguous sequence of tokens.

    A quoted text has no unique bigram. Such texts are indexed by their rarest bigram in the hash table
    `anchors`, with separate chaining. Every bigram of every text is then looked up.
    """
    anchor_offsets = np.zeros(len(starts), np.int64)
    next_in_bucket = np.full(len(starts), -1, np.int64)
    for text in range(len(starts)):
        min_count = max_count
        anchor = -1
        for position in range(starts[text], stops[text] - 1):
            digest = _hash_integer(_pack_bigram(word_ids, position))
            if counts[digest & (len(counts) - 1)] < min_count:
                min_count = counts[digest & (len(counts) - 1)]
                anchor = digest & (len(anchors) - 1)
                anchor_offsets[text] = position - starts[text]
        if anchor >= 0 and min_count > 1 and stops[text] - starts[text] >= MIN_QUOTED_TOKENS:
            next_in_bucket[text] = anchors[anchor]
            anchors[anchor] = text

    for text in range(len(starts)):
        quote_count = 0
        for position in range(starts[text], stops[text] - 1):
            other = anchors[_hash_integer(_pack_bigram(word_ids, position)) & (len(anchors) - 1)]
            while other >= 0:
                start = position - anchor_offsets[other]
                length = stops[other] - starts[other]
                if other != text and start >= starts[text] and start + length <= stops[text]:
                    matched = 0
                    while matched < length and word_ids[start + matched] == word_ids[starts[other] + matched]:
                        matched += 1
                    if matched == length:
                        quotes[text, quote_count % PROBE_COUNT] = other
                        quote_count += 1
                other = next_in_bucket[other]
