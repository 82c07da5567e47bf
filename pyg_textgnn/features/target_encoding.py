"""Out-of-fold target encodings of words and of word bigrams."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from scipy.sparse import csr_array, issparse
from torch_geometric.data import Data

from pyg_textgnn.features.base import (
    FeatureSource,
    SavedSource,
    TrainingTexts,
    count_terms,
    get_token_ids,
    sample_documents,
)
from pyg_textgnn.graph.collation import BatchTransform, CorpusGraphs
from pyg_textgnn.graph.plugins import Arrays
from pyg_textgnn.lexical.ngrams import KeyIndex
from pyg_textgnn.text import TokenizedCorpus

NUM_FOLDS = 5
SMOOTHING = 2.0  # The weight of the class prior, in documents.
MAX_WORDS = 100_000
MAX_WORD_CHANNELS = 128
MAX_PAIR_CHANNELS = 32
MAX_PAIR_TABLE_SIZE = 6_000_000  # Entries per table. The most frequent pairs that fit are kept.
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # Odd, so multiplication modulo 2**64 is a bijection.

# Returns the term id of each token of a corpus. Term 0 is the unknown term.
TermEncoder = Callable[[TokenizedCorpus], np.ndarray]


class TargetEncoding(FeatureSource):
    """The base class of target encodings, whose tables the network stores under the source's `name`.

    Table 0 is computed from all training documents and is used for prediction. Table `1 + k` excludes fold
    `k`, whose documents are trained on it. Otherwise the rare terms of a document would leak its label.

    Attributes:
        tables: fp16 values of shape `[1 + NUM_FOLDS, num_terms, 1 + channels]`. Column 0 encodes the
            document frequency, and the other columns the smoothed class rates minus the class prior.
            For regression, they hold the smoothed mean score minus the mean of all term occurrences.
    """

    tables: torch.Tensor
    min_documents: ClassVar[int] = 0  # A table treats a term that fewer of its documents have as unknown.

    def network_options(self) -> dict[str, Any]:
        return {self.name: self.tables}

    def release_training_state(self, network: torch.nn.Module) -> None:
        self.tables = network.get_parameter(self.name)
        self.tables.data = self.tables[:1].clone()

    def load_state(self, saved: SavedSource) -> None:
        self.tables = saved.weights[self.name]

    def refit(self, training: TrainingTexts, network: torch.nn.Module) -> None:
        """Count table 0 again, for the same terms and channels."""
        counts = _count_by_fold(training, self._make_term_encoder(training), self.tables.size(1))
        network.get_parameter(self.name)[0].copy_(self._compute_table(training, *counts, excluded_fold=None))

    def _make_term_encoder(self, training: TrainingTexts) -> TermEncoder:
        raise NotImplementedError

    def _encode_frequencies(self, frequencies: torch.Tensor) -> torch.Tensor:
        """Return column 0 from the log document frequencies, as fractions of the log corpus size."""
        raise NotImplementedError

    def _fit_tables(self, training: TrainingTexts, term_count: int, max_channels: int) -> None:
        """Create `tables`. More than `max_channels` classes are randomly projected."""
        counts = _count_by_fold(training, self._make_term_encoder(training), term_count)
        class_count = training.labels.shape[1]
        if class_count <= max_channels:
            self._projection = np.eye(class_count, dtype=np.float32)
        else:
            self._projection = (torch.randn(class_count, max_channels) / class_count**0.5).numpy()
        self.tables = torch.empty(
            1 + NUM_FOLDS, term_count, 1 + self._projection.shape[1], dtype=torch.float16
        )
        for table, excluded_fold in enumerate([None, *range(NUM_FOLDS)]):
            self.tables[table] = self._compute_table(training, *counts, excluded_fold)

    def _compute_table(
        self,
        training: TrainingTexts,
        class_counts: list[csr_array],
        document_counts: np.ndarray,
        excluded_fold: int | None,
    ) -> torch.Tensor:
        """Return one table in fp32, from the result of `_count_by_fold`."""
        folds = [fold for fold in range(NUM_FOLDS) if fold != excluded_fold]
        counts = csr_array(sum(class_counts[fold] for fold in folds))
        totals = document_counts[folds].sum(axis=0)
        class_count = counts.shape[1]
        prior = (counts.sum(axis=0) + 1) / (totals.sum() + class_count)
        is_known = totals >= self.min_documents
        residuals = counts @ self._projection - np.outer(totals, prior.astype(np.float32) @ self._projection)
        gain = 2 * class_count**0.5 if issparse(training.labels) else 2  # To about unit magnitude.
        scale = is_known * gain / (totals + SMOOTHING)
        frequencies = torch.from_numpy(totals * is_known).log1p() / np.log(len(training.corpus) + 1)
        encodings = torch.from_numpy(residuals * scale[:, None].astype(np.float32))
        return torch.column_stack([self._encode_frequencies(frequencies), encodings])


class WordStatistics(TargetEncoding):
    """The inverse document frequency and the target encoding of each word."""

    name = "word_statistics"
    word_count: int

    def fit(self, training: TrainingTexts) -> None:
        self.word_count = MAX_WORDS
        ids = map(self._make_term_encoder(training), training.corpus.iter_chunks())
        self.word_count = 1 + int(max(chunk_ids.max(initial=0) for chunk_ids in ids))
        self._fit_tables(training, self.word_count, MAX_WORD_CHANNELS)
        self.tables[1:, :, 0] = self.tables[0, :, 0]  # It involves no label, so all folds can share it.

    def _make_term_encoder(self, training: TrainingTexts) -> TermEncoder:
        ids = training.countable_ids
        return partial(get_token_ids, ids=np.where(ids < self.word_count, ids, 0))

    def _encode_frequencies(self, frequencies: torch.Tensor) -> torch.Tensor:
        return 2 - 4 * frequencies


class PairStatistics(TargetEncoding):
    """The document frequency and the target encoding of the bigram that ends at each word.

    Graphs get the table row of each node as `pair`, where row 0 is the unknown bigram. The network stores
    the tables, so a graph contains no label information.
    """

    name = "pair_statistics"
    min_documents = 2
    num_words: int
    pair_index: KeyIndex

    def fit(self, training: TrainingTexts) -> None:
        self.num_words = len(training.vocabulary)
        ids = training.countable_ids
        channels = min(training.labels.shape[1], MAX_PAIR_CHANNELS)
        keys = self._select_frequent_pairs(training.corpus, ids, MAX_PAIR_TABLE_SIZE // (1 + channels))
        self.pair_index = KeyIndex(np.sort(keys.astype(np.uint64) * _HASH_MULTIPLIER))
        self._fit_tables(training, 1 + len(keys), channels)

    def make_batch_transform(self, graphs: CorpusGraphs) -> BatchTransform:
        return self._add_pair_rows

    def get_state(self) -> tuple[dict[str, Any], Arrays]:
        return {"num_words": self.num_words}, {"keys": self.pair_index.keys.view(np.int64)}

    def load_state(self, saved: SavedSource) -> None:
        super().load_state(saved)
        self.num_words = saved.state["num_words"]
        self.pair_index = KeyIndex(saved.arrays["keys"].view(np.uint64))

    def _make_term_encoder(self, training: TrainingTexts) -> TermEncoder:
        ids = training.countable_ids
        return lambda chunk: self._find_rows(self._compute_corpus_keys(chunk, ids))

    def _encode_frequencies(self, frequencies: torch.Tensor) -> torch.Tensor:
        return 4 * frequencies - 1

    def _add_pair_rows(self, batch: Data, documents: np.ndarray) -> None:
        # The node before a document's first word is virtual. The id `num_words` marks the start of a text.
        ids = batch.x.numpy().clip(max=self.num_words)
        keys = np.append(self.num_words, ids[:-1]) * (self.num_words + 1) + ids
        batch.pair = torch.from_numpy(self._find_rows(keys)).long()

    def _compute_corpus_keys(self, corpus: TokenizedCorpus, ids: np.ndarray) -> np.ndarray:
        """Return the key of the bigram that ends at each token."""
        token_ids = get_token_ids(corpus, ids)
        previous_ids = np.roll(token_ids, 1)
        previous_ids[(corpus.lengths.cumsum() - corpus.lengths)[corpus.lengths > 0]] = self.num_words
        return previous_ids * (self.num_words + 1) + token_ids

    def _find_rows(self, keys: np.ndarray) -> np.ndarray:
        return 1 + self.pair_index.find_columns(keys.view(np.uint64) * _HASH_MULTIPLIER)

    def _select_frequent_pairs(self, corpus: TokenizedCorpus, ids: np.ndarray, max_count: int) -> np.ndarray:
        """Return the most frequent bigram keys of known words that occur in several duplicate groups."""
        sample = sample_documents(corpus.select(corpus.find_unique_documents()), 0)
        document_indices = np.arange(len(sample)).repeat(sample.lengths)
        occurrences = np.sort(self._compute_corpus_keys(sample, ids) * len(sample) + document_indices)
        keys, document_indices = np.divmod(occurrences[np.diff(occurrences, prepend=-1) > 0], len(sample))
        keys, starts, counts = np.unique(keys, return_index=True, return_counts=True)
        group_ids = sample.duplicate_groups[document_indices]
        is_shared = np.minimum.reduceat(group_ids, starts) != np.maximum.reduceat(group_ids, starts)
        is_kept = is_shared & np.all(np.divmod(keys, self.num_words + 1), axis=0)
        return keys[is_kept][np.argsort(-counts[is_kept], kind="stable")[:max_count]]


def _count_by_fold(
    training: TrainingTexts, encode_terms: TermEncoder, term_count: int
) -> tuple[list[csr_array], np.ndarray]:
    """Return each fold's weighted document frequency of each term, by class and in total."""
    targets = csr_array(training.labels.astype(np.float32))
    if issparse(training.labels):
        label_counts = np.diff(targets.indptr)
        targets.data /= label_counts.repeat(label_counts)
    class_counts = [csr_array((term_count, targets.shape[1]), dtype=np.float32) for _ in range(NUM_FOLDS)]
    document_counts = np.zeros((NUM_FOLDS, term_count), np.float32)
    for fold in range(NUM_FOLDS):
        remaining_rows = np.flatnonzero(training.folds == fold)
        for chunk in training.corpus.select(remaining_rows).iter_chunks():
            rows, remaining_rows = np.split(remaining_rows, [len(chunk)])
            occurrences = count_terms(chunk, encode_terms(chunk), term_count)
            weight = training.weight[rows].repeat(np.diff(occurrences.indptr))
            occurrences.data = (weight * (occurrences.indices > 0)).astype(np.float32)
            class_counts[fold] += occurrences.T @ targets[rows]
            document_counts[fold] += occurrences.sum(axis=0)
    return class_counts, document_counts
