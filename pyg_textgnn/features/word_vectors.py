"""The vocabulary and the initial embedding: random, pretrained, or learned from the training corpus."""

import logging
from typing import Any

import numpy as np
import torch
import xxhash

from pyg_textgnn.features.base import FeatureSource, SavedSource, TrainingTexts, get_token_ids
from pyg_textgnn.features.corpus_vectors import LEARNER_BY_CONTEXT
from pyg_textgnn.nn.node_embedding import EMBEDDING_STD
from pyg_textgnn.pretrained.loading import resolve_model_name
from pyg_textgnn.pretrained.word_vectors import is_vector_file, read_vectors
from pyg_textgnn.settings import Settings
from pyg_textgnn.text import Vocabulary
from pyg_textgnn.utils.errors import InputError

logger = logging.getLogger("pyg_textgnn")

RANDOM_CHANNELS = 300
MIN_IMPUTED_COUNT = 5  # A missing pretrained vector is imputed for words with at least this training count.
EXTRA_WORD_COUNT = 200_000  # Additional frozen vectors, for words that first occur at prediction time.


class WordVectors(FeatureSource):
    """A vector per word: pretrained, learned from the training corpus, or random.

    The vocabulary starts with the training words, by descending frequency.

    Args:
        settings: The resolved estimator settings.
    """

    name = "vectors"
    embedding: torch.nn.Embedding
    digest: str  # A hash of the pretrained vectors.

    def __init__(self, settings: Settings) -> None:
        self.source = settings.vectors
        self.revision = settings.encoder_revision
        self.is_pretrained = settings.vectors is not None
        self.frozen = bool(settings.freeze_embeddings)
        self.seed = settings.random_state
        self.context = settings.vector_context or "neighbours"
        self.imputes_missing = bool(settings.fill_vectors)
        self.private_numbers = bool(settings.private_numbers)

    def validate_settings(self) -> None:
        if self.source is not None and (self.revision is not None or not is_vector_file(self.source)):
            resolve_model_name(self.source, self.revision)

    def build_vocabulary(self, training: TrainingTexts) -> Vocabulary:
        """Build the vocabulary with its embedding, because it depends on which words have a vector."""
        vocabulary = training.vocabulary
        if self.source is not None:
            vocabulary, table = self._load_pretrained(training)
            # Imputed rows are excluded: their rounding depends on the thread count.
            self.digest = xxhash.xxh3_128_hexdigest(table.numpy().data)
            if self.frozen and self.imputes_missing:
                self._impute_missing(table, training)
        elif self.frozen:
            table = self._learn_vectors(training).half()
        else:
            table = torch.randn(len(vocabulary), RANDOM_CHANNELS) * EMBEDDING_STD
        self.embedding = torch.nn.Embedding.from_pretrained(table, freeze=self.frozen)
        return vocabulary

    def network_options(self) -> dict[str, Any]:
        return {"embedding": self.embedding}

    def compute_fingerprints(self) -> dict[str, str]:
        """Identify the vectors by content, because the file may be moved or overwritten."""
        return {} if self.source is None else {"vectors": self.digest}

    def load_state(self, saved: SavedSource) -> None:
        self.embedding = torch.nn.Embedding.from_pretrained(saved.weights["embedding.weight"], self.frozen)

    def _learn_vectors(self, training: TrainingTexts) -> torch.Tensor:
        return torch.from_numpy(
            LEARNER_BY_CONTEXT[self.context](training.corpus, training.vocabulary, self.seed)
        )

    def _impute_missing(self, table: torch.Tensor, training: TrainingTexts) -> None:
        """Impute missing rows of `table`. If frozen at zero, those words would be indistinguishable."""
        size = len(training.vocabulary)
        ids = training.vocabulary.lookup_ids(training.corpus.words)
        counts = sum(
            np.bincount(get_token_ids(chunk, ids), minlength=size) for chunk in training.corpus.iter_chunks()
        )
        is_frequent = torch.from_numpy(counts >= MIN_IMPUTED_COUNT)
        is_frequent[0] = False  # Unknown words.
        has_vector = table[:size].any(dim=1)
        missing = is_frequent & ~has_vector
        known = is_frequent & has_vector
        if missing.any():
            learned = self._learn_vectors(training)
            imputed = _regress_vectors(learned[missing], learned[known], table[:size][known].float())
            table[:size][missing] = imputed.half()

    def _load_pretrained(self, training: TrainingTexts) -> tuple[Vocabulary, torch.Tensor]:
        assert self.source is not None
        corpus = training.corpus
        vocabulary = candidates = training.vocabulary
        if self.frozen:  # A word that occurs once is too rare to train, but its pretrained vector is usable.
            candidates = Vocabulary.build(corpus, min_count=1, private_numbers=self.private_numbers)
        words = candidates.words[1:]
        extra_count = EXTRA_WORD_COUNT if self.frozen else 0
        vectors = read_vectors(self.source, words, extra_count, self.revision, corpus.tokenizer.legacy)
        known = set(vectors.words)
        if self.frozen:
            vocabulary = vocabulary.with_words([word for word in words if word in known] + vectors.words)
        has_vector = np.array([word in known for word in corpus.words], bool)
        covered = sum(int(get_token_ids(chunk, has_vector).sum()) for chunk in corpus.iter_chunks())
        if covered == 0 and words:
            raise InputError(
                f"{self.source} has a vector for no word of the training texts: check its language"
            )
        logger.info(
            "vectors cover %.1f%% of the training tokens", 100 * covered / max(corpus.lengths.sum(), 1)
        )

        rows = torch.from_numpy(vocabulary.lookup_ids(vectors.words))
        values = torch.from_numpy(vectors.table).float()
        if self.frozen:  # Standardization unifies the scale, and makes zero neutral for unknown words.
            sample = values[rows < len(training.vocabulary)]
            std, mean = torch.std_mean(sample if len(sample) >= 100 else values, dim=0, correction=0)
            values = values.sub_(mean).div_(std.where(std > 0, 1)).clamp_(-100, 100).half()
            table = values.new_zeros(len(vocabulary), values.size(1))
        else:
            table = torch.randn(len(vocabulary), values.size(1)) * EMBEDDING_STD
        table[rows] = values
        return vocabulary, table


def _regress_vectors(queries: torch.Tensor, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Map `queries` by a ridge regression from `inputs` to `targets`, and scale the result to unit RMS."""
    channels = queries.size(1)
    if len(inputs) < channels:  # Underdetermined. A random projection still distinguishes the words.
        mapping = torch.randn(channels, targets.size(1))
    else:
        mapping = torch.linalg.solve(inputs.T @ inputs + 10 * torch.eye(channels), inputs.T @ targets)
    predictions = queries @ mapping
    return predictions / predictions.square().mean().sqrt().clamp(min=1e-6)
