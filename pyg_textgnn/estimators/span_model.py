"""The model of the span classifier."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch

from pyg_textgnn.estimators.graph_model import GraphModel
from pyg_textgnn.features.base import FeatureSource, TrainingTexts
from pyg_textgnn.features.nodes import NodeFeatures
from pyg_textgnn.features.target_encoding import PairStatistics, TargetEncoding
from pyg_textgnn.graph.span_nodes import SpanCorpus, SpanGraphDataset, SpanNodes
from pyg_textgnn.nn import SpanGNN
from pyg_textgnn.settings import presets
from pyg_textgnn.text import TokenizedCorpus, Vocabulary
from pyg_textgnn.utils.batching import BatchSource

if TYPE_CHECKING:
    from pyg_textgnn.training.data import TrainingData

MIN_STEPS = 240
TARGET_STEPS = 1200
MAX_BATCH_TOKENS = 65_536


class SpanModel(GraphModel):
    """A :class:`SpanGNN` with its graphs.

    A method that takes a corpus accepts documents, which stand for all of their spans, or a
    :class:`SpanCorpus`, whose documents are read completely.
    """

    network_class = SpanGNN

    def choose_schedule(self, data: "TrainingData") -> tuple[int, int]:
        """Count labels in spans and batches in documents, so that a few long documents give enough steps."""
        documents, _ = cast(SpanCorpus, data.corpus).select(data.train).get_documents()
        count, token_count = len(documents), int(documents.lengths.sum())
        epochs = max(presets.choose_epochs(len(data.train), token_count), min(50, MIN_STEPS // count))
        if self.settings.fine_tunes:
            epochs = presets.choose_fine_tuning_epochs(count)
        batch_size = min(32, count * epochs // TARGET_STEPS, MAX_BATCH_TOKENS * count // max(token_count, 1))
        return epochs, max(1, batch_size)

    def adapt_network_size(self, data: "TrainingData") -> None:
        """Keep the preset's size, since a span model has a label for every few tokens."""

    def make_dataset(self, corpus: TokenizedCorpus, y: Any = None, folds: Any = None) -> SpanGraphDataset:
        if isinstance(corpus, SpanCorpus):
            if y is not None:
                y, values = np.full(len(corpus.table.first), -1), y
                y[corpus.span_ids] = values
            corpus, ptr = corpus.get_documents()
            folds = folds[ptr[:-1]] if folds is not None and self.settings.word_statistics else None
        return SpanGraphDataset(corpus, self.to_graph, y, folds)

    def make_batch_source(self, corpus: TokenizedCorpus, folds: np.ndarray | None = None) -> BatchSource:
        dataset = self.make_dataset(corpus, folds=folds)
        spans = SpanCorpus.from_documents(dataset.corpus)
        selected = corpus if isinstance(corpus, SpanCorpus) else spans
        rows = dataset.corpus.rows
        # Overlapping spans copy a word's state once each, which can exceed the document's own size.
        span_tokens = np.bincount(rows.searchsorted(spans.rows), spans.lengths, len(rows)).astype(np.int64)
        return BatchSource(
            np.maximum(dataset.corpus.lengths, span_tokens),
            dataset.make_collator(selected.span_ids),
            np.append(selected.rows.searchsorted(rows), len(selected)),
        )

    def compute_part_scores(self, corpus: TokenizedCorpus, logits: np.ndarray) -> dict[str, np.ndarray]:
        return super().compute_part_scores(SpanCorpus.from_documents(corpus), logits)

    def check_finite(self, outputs: np.ndarray, corpus: TokenizedCorpus) -> None:
        spans = corpus if isinstance(corpus, SpanCorpus) else SpanCorpus.from_documents(corpus)
        super().check_finite(outputs, spans.get_all_documents().select(spans.rows))

    def _create_sources(self, node_features: NodeFeatures) -> None:
        super()._create_sources(node_features)
        self.to_graph.sources.append(SpanNodes())

    def _fit_sources(self, training: TrainingTexts) -> TrainingTexts:
        """Count the target encodings by span. Everything else is fitted on whole documents."""
        spans = cast(SpanCorpus, training.corpus)
        corpus, ptr = spans.get_documents()
        vocabulary = Vocabulary.build(corpus, private_numbers=bool(self.settings.private_numbers))
        first = ptr[:-1]
        documents = TrainingTexts(
            corpus, vocabulary, training.labels[first], training.weight[first], training.folds[first]
        )
        for source in self.sources:
            documents = replace(documents, vocabulary=source.build_vocabulary(documents))
        self._fit_preprocessing(documents)
        training = replace(training, vocabulary=documents.vocabulary)
        for source in self.sources:
            is_by_span = isinstance(source, TargetEncoding)
            source.fit(self._adapt_texts(source, training) if is_by_span else documents)
        return training

    def _adapt_texts(self, source: FeatureSource, training: TrainingTexts) -> TrainingTexts:
        if not isinstance(source, PairStatistics):
            return training
        # The bigram at a span's first token begins before the span.
        return replace(training, corpus=cast(SpanCorpus, training.corpus).include_preceding_tokens())

    def _check_memory(self, corpus: TokenizedCorpus, device: torch.device) -> None:
        super()._check_memory(cast(SpanCorpus, corpus).get_documents()[0], device)
