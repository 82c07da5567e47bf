"""Word vectors learned from the training corpus by truncated SVD. Row 0, for unknown words, is zero."""

import numpy as np
from scipy.sparse import coo_array, csr_array, vstack

from pyg_textgnn.features.base import count_terms, get_token_ids, sample_documents
from pyg_textgnn.text import TokenizedCorpus, Vocabulary

CHANNELS = 64
CONTEXT_WORDS = 1000  # Less frequent context words are mapped to the unknown word.
CONTEXT_RADIUS = 2  # The number of context words on each side.
NOISE_STD = 0.3  # Random noise distinguishes words with identical contexts.


def learn_ppmi_vectors(corpus: TokenizedCorpus, vocabulary: Vocabulary, seed: int | None) -> np.ndarray:
    """Factorize the positive PMI matrix of words and context words into `[len(vocabulary), CHANNELS]`."""
    counts = csr_array((len(vocabulary), 2 * CONTEXT_WORDS), dtype=np.float32)
    ids = vocabulary.lookup_ids(corpus.words).astype(np.int32)
    for chunk in sample_documents(corpus, seed).iter_chunks():
        counts += _count_contexts(get_token_ids(chunk, ids), len(vocabulary))
    pmi = counts[1:].tocoo()
    word_totals = pmi.sum(axis=1)
    context_totals = pmi.sum(axis=0) ** 0.75  # Smoothing reduces PMI's bias toward rare contexts.
    expected = word_totals[pmi.row] * context_totals[pmi.col] / max(context_totals.sum(), 1)
    pmi.data = np.log(pmi.data / expected).clip(min=0).astype(np.float32)
    pmi.eliminate_zeros()
    table = _factorize_matrix(pmi.tocsr(), seed)
    table[1:] += NOISE_STD * np.random.default_rng(seed).standard_normal(table[1:].shape, np.float32)
    return table


def learn_lsa_vectors(corpus: TokenizedCorpus, vocabulary: Vocabulary, seed: int | None) -> np.ndarray:
    """Factorize the TF-IDF matrix of documents and words into `[len(vocabulary), CHANNELS]`."""
    from sklearn.preprocessing import normalize

    sample = sample_documents(corpus, seed)
    ids = vocabulary.lookup_ids(corpus.words)
    parts = [count_terms(chunk, get_token_ids(chunk, ids), len(vocabulary)) for chunk in sample.iter_chunks()]
    counts = vstack(parts).tocsr()[:, 1:]
    idf = np.log((len(sample) + 1) / (np.bincount(counts.indices, minlength=counts.shape[1]) + 0.5))
    counts.data = ((1 + np.log(counts.data)) * idf[counts.indices]).astype(np.float32)
    return _factorize_matrix(normalize(counts) if counts.shape[1] else counts, seed, words_are_rows=False)


def _count_contexts(ids: np.ndarray, num_words: int) -> csr_array:
    """Count the left and right context words of each word, in separate columns."""
    context = ids * (ids < CONTEXT_WORDS)
    distances = range(1, CONTEXT_RADIUS + 1)
    words = [ids[distance:] for distance in distances] + [ids[:-distance] for distance in distances]
    contexts = [context[:-distance] for distance in distances] + [
        CONTEXT_WORDS + context[distance:] for distance in distances
    ]
    flat_indices, counts = np.unique(
        np.concatenate(words) * (2 * CONTEXT_WORDS) + np.concatenate(contexts), return_counts=True
    )
    entries = counts.astype(np.float32), np.divmod(flat_indices, 2 * CONTEXT_WORDS)
    return coo_array(entries, shape=(num_words, 2 * CONTEXT_WORDS)).tocsr()


def _factorize_matrix(matrix: csr_array, seed: int | None, words_are_rows: bool = True) -> np.ndarray:
    """Return a zero row followed by a standardized SVD vector for each word of `matrix`."""
    from sklearn.preprocessing import normalize  # Slow to import, and prediction does not need it.
    from sklearn.utils.extmath import randomized_svd

    num_words = matrix.shape[0 if words_are_rows else 1]
    table = np.zeros((1 + num_words, CHANNELS), np.float32)
    if num_words < 2:
        return table
    rank = min(CHANNELS, *matrix.shape)
    left, singular_values, right = randomized_svd(matrix, rank, n_iter=2, random_state=seed)
    vectors = normalize((left if words_are_rows else right.T) * np.sqrt(singular_values))
    vectors -= vectors.mean(axis=0)
    table[1:, :rank] = vectors / max(vectors.std(), 1e-3)
    return table


LEARNER_BY_CONTEXT = {"neighbours": learn_ppmi_vectors, "documents": learn_lsa_vectors}
