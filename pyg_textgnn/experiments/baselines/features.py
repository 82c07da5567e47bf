"""The features of the linear baselines, for single texts, text pairs and spans."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_matrix, hstack
from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer

from pyg_textgnn.text.pairs import MIN_PROMPT_FRACTION, MIN_PROMPT_ROWS

CONTEXT_WEIGHT = 0.5  # Of each block after the first, such as a neighboring span.
DENSE_WEIGHT = 0.3  # Of each standardized dense feature. A TF-IDF block has norm 1.
MIN_STD = 0.1  # Keeps a nearly constant dense feature from amplifying noise.
CROSSED_COLUMNS = 2**22


class Sample(NamedTuple):
    """What is predicted from: one or more lines of space-separated tokens, and numeric features."""

    lines: tuple[str, ...]
    numbers: tuple[float, ...] = ()


class Features(NamedTuple):
    """Blocks of term counts `(samples, terms)`, and dense features `(samples, features)`."""

    blocks: list[csr_matrix]
    dense: np.ndarray


class TermCounter:
    """Counts the terms of each line of a sample as one block. A repeated line is analyzed once."""

    def __init__(self, pattern: str, longest_ngram: int) -> None:
        self.vectorizer = CountVectorizer(
            lowercase=False, token_pattern=pattern, ngram_range=(1, longest_ngram)
        )
        self.analyze = self.vectorizer.build_analyzer()

    def count_terms(self, samples: Sequence[Sample], training_count: int = 0) -> Features:
        """Return the features of `samples`. Fit if the first `training_count` of them are training data."""
        lines = chain.from_iterable(sample.lines for sample in samples)
        row_by_line = {line: row for row, line in enumerate(dict.fromkeys(lines))}
        counts = (self.vectorizer.fit_transform if training_count else self.vectorizer.transform)(row_by_line)
        rows = np.array([[row_by_line[line] for line in sample.lines] for sample in samples])
        return Features(
            [counts[column] for column in rows.T], np.array([sample.numbers for sample in samples])
        )


class PairTermCounter(TermCounter):
    """Counts the shared and one-sided terms of text pairs, and measures their overlap.

    If the shorter text is a prompt, such as a fixed hypothesis, the terms of the longer text get separate
    columns for that prompt. This amounts to one model per prompt.
    """

    def count_terms(self, samples: Sequence[Sample], training_count: int = 0) -> Features:
        (first, second), numbers = super().count_terms(samples, training_count)
        shorter_lines = [min(sample.lines, key=len) for sample in samples]
        if training_count:
            min_count = max(MIN_PROMPT_ROWS, MIN_PROMPT_FRACTION * training_count)
            counts = Counter(shorter_lines[:training_count])
            self.prompts = {line: i for i, line in enumerate(k for k, n in counts.items() if n >= min_count)}
            lines = {line for sample in samples[:training_count] for line in sample.lines}
            self.frequencies = Counter(chain.from_iterable(set(self.analyze(line)) for line in lines))
            self.line_count = len(lines)
        prompt_ids = np.array([self.prompts.get(line, -1) for line in shorter_lines])
        has_prompt = prompt_ids >= 0

        shared = first.minimum(second)
        sizes = self._measure_sizes(samples).T
        overlaps = [sizes[2] / (1 + size) for size in (sizes[0], sizes[1], sizes[0] + sizes[1] - sizes[2])]
        one_sided = [_mask_rows(block - shared, ~has_prompt) for block in (first, second)]
        crossed = _mask_rows(first + second, has_prompt).tocoo()
        columns = (
            crossed.col.astype(np.int64) * len(self.prompts) + prompt_ids[crossed.row]
        ) % CROSSED_COLUMNS
        width = min(CROSSED_COLUMNS, first.shape[1] * len(self.prompts))
        crossed = csr_matrix((crossed.data, (crossed.row, columns)), (len(samples), width))
        terms = hstack([shared, *one_sided, one_sided[0] + one_sided[1], crossed], "csr")
        indicators = prompt_ids[:, None] == np.arange(len(self.prompts))
        return Features([terms], np.column_stack([numbers, *overlaps, *np.log1p(sizes[:2]), indicators]))

    def _measure_sizes(self, samples: Sequence[Sample]) -> np.ndarray:
        """Return the total IDF of the first, second and shared terms `(samples, 3)`, seen or unseen."""

        def sum_idf(terms: set[str]) -> float:
            # A training pair counts its own terms up to twice, so rarer terms get the same weight.
            return math.fsum(math.log1p(self.line_count / max(2, self.frequencies[term])) for term in terms)

        @lru_cache(1024)
        def analyze_line(line: str) -> tuple[set[str], float]:
            return (terms := set(self.analyze(line))), sum_idf(terms)

        pairs = (map(analyze_line, sample.lines) for sample in samples)
        return np.array([(size, other_size, sum_idf(a & b)) for (a, size), (b, other_size) in pairs])


class FeatureScaler:
    """Applies sublinear TF-IDF to each block and standardizes the dense features, as fitted on `rows`."""

    def __init__(self, features: Features, rows: np.ndarray) -> None:
        self.transformers = []
        for counts in (block[rows] for block in features.blocks):
            # Terms that occur only in held-out documents would inflate the norms of their vectors.
            term_ids = np.flatnonzero(counts.getnnz(axis=0) + (counts.nnz == 0))
            self.transformers.append((term_ids, TfidfTransformer(sublinear_tf=True).fit(counts[:, term_ids])))
        self.mean = features.dense[rows].mean(axis=0)
        self.std = features.dense[rows].std(axis=0).clip(min=MIN_STD)

    def transform(self, features: Features, rows: np.ndarray | slice) -> csr_matrix:
        """Return the design matrix of the samples `rows`."""
        first, *others = (
            tfidf.transform(block[rows][:, term_ids])
            for block, (term_ids, tfidf) in zip(features.blocks, self.transformers, strict=True)
        )
        if not self.mean.size:
            return first
        dense = csr_matrix(DENSE_WEIGHT * (features.dense[rows] - self.mean) / self.std)
        return hstack([first, *(CONTEXT_WEIGHT * block for block in others), dense], "csr")


def _mask_rows(counts: csr_matrix, mask: np.ndarray) -> csr_matrix:
    """Return `counts` without the entries of the rows where `mask` is false."""
    masked = counts.multiply(mask[:, None]).tocsr()
    masked.eliminate_zeros()
    return masked
