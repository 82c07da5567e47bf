"""The interface of feature sources, and the corpus statistics that they share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from pyg_textgnn.graph.collation import BatchTransform, CorpusGraphs
from pyg_textgnn.graph.plugins import Arrays
from pyg_textgnn.text import TokenizedCorpus, Tokenizer, Vocabulary
from pyg_textgnn.text.corpus import find_private_numbers

MAX_SAMPLE_TOKENS = 10_000_000


@dataclass(frozen=True)
class TrainingTexts:
    """The data on which a source is fitted. It contains no validation document, except in `refit`.

    Attributes:
        corpus: The documents that the network trains on.
        vocabulary: The words that have ids. A source of word vectors may extend it.
        labels: The class indicator matrix, of shape `[num_documents, num_classes]`. For regression, a
            dense array of standardized scores.
        weight: The `sample_weight` of each document, with a mean of 1.
        folds: The target encoding fold of each document. Duplicates and groups share a fold.
        hides_private_numbers: Whether `countable_ids` must check for private numbers. Frozen pretrained
            vectors add their own words to `vocabulary`, and so may restore a number that was dropped.
    """

    corpus: TokenizedCorpus
    vocabulary: Vocabulary
    labels: csr_array | np.ndarray
    weight: np.ndarray
    folds: np.ndarray
    hides_private_numbers: bool = False

    @cached_property
    def countable_ids(self) -> np.ndarray:
        """The vocabulary id of each of `corpus.words`, or 0 if the model must store no count of it."""
        ids = self.vocabulary.lookup_ids(self.corpus.words)
        return np.where(find_private_numbers(self.corpus), 0, ids) if self.hides_private_numbers else ids


@dataclass(frozen=True)
class SavedSource:
    """The data of a source in a saved model.

    Attributes:
        state: The JSON state from `get_state`.
        arrays: The named arrays from `get_state`.
        weights: The network's weights, which include the tables that the source passed to it.
        files: The directory that the function from `get_file_writer` wrote, or None.
    """

    state: dict[str, Any]
    arrays: Arrays
    weights: Mapping[str, Tensor]
    files: Path | None


class FeatureSource:
    """The base class of sources of initial node features. A subclass overrides the methods that it needs.

    Attributes:
        name: The key of the source in a saved model.
        is_pretrained: Whether the source uses data other than the training texts.
    """

    name: ClassVar[str]
    is_pretrained = False

    def validate_settings(self) -> None:
        """Raise an `InputError`, before any text is read, if the source cannot be fitted."""

    def configure_tokenizer(self, tokenizer: Tokenizer) -> None:
        """Set any length limit of this source on `tokenizer`."""

    def build_vocabulary(self, training: TrainingTexts) -> Vocabulary:
        """Return the vocabulary with the words that this source adds. Runs before any source's `fit`."""
        return training.vocabulary

    def fit(self, training: TrainingTexts) -> None:
        """Fit the source on the training documents."""

    def refit(self, training: TrainingTexts, network: torch.nn.Module) -> None:
        """Update what the trained `network` reads, from the training and the validation documents."""

    def network_options(self) -> dict[str, Any]:
        """Return the keyword arguments that make a network read this source."""
        return {}

    def make_batch_transform(self, graphs: CorpusGraphs) -> BatchTransform | None:
        """Return the transform that adds attributes to batches of `graphs`, or None if word ids suffice."""
        return None

    def release_training_state(self, network: torch.nn.Module) -> None:
        """Free the data that only training needs, in this source and in `network`."""

    def compute_fingerprints(self) -> dict[str, str]:
        """Return digests of the inputs that the settings only name, such as the content of a file."""
        return {}

    def get_state(self) -> tuple[dict[str, Any], Arrays]:
        """Return the JSON state and named arrays that `load_state` needs besides the network's weights."""
        return {}, {}

    def get_file_writer(self) -> Callable[[Path], None] | None:
        """Return a function that writes a directory, for state that is neither JSON nor arrays."""
        return None

    def load_state(self, saved: SavedSource) -> None:
        """Restore the fitted state from a saved model."""


def sample_documents(corpus: TokenizedCorpus, seed: int | None) -> TokenizedCorpus:
    """Return documents of `corpus` in random order, up to about `MAX_SAMPLE_TOKENS` tokens."""
    order = np.random.default_rng(seed).permutation(len(corpus))
    return corpus.select(order[: np.searchsorted(corpus.lengths[order].cumsum(), MAX_SAMPLE_TOKENS) + 1])


def get_token_ids(corpus: TokenizedCorpus, ids: np.ndarray) -> np.ndarray:
    """Return the id of each token of `corpus`, where `ids` has the id of each entry of `corpus.words`."""
    return ids[corpus.word_ids[corpus.get_positions()]]


def count_terms(corpus: TokenizedCorpus, term_ids: np.ndarray, term_count: int) -> csr_array:
    """Return the `[num_documents, term_count]` document-term matrix, given the term id of each token."""
    ptr = np.append(0, corpus.lengths.cumsum())
    counts = csr_array((np.ones(len(term_ids), np.float32), term_ids, ptr), shape=(len(corpus), term_count))
    return counts.tocsc().tocsr().tocoo().tocsr()  # Two linear-time transposes sort, and COO sums duplicates.
