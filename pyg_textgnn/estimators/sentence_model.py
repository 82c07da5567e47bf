"""The model of the HAN baseline, and its sentence-level batching."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch_geometric.data import Data

from pyg_textgnn.estimators.model import TextModel
from pyg_textgnn.features.base import Arrays, TrainingTexts
from pyg_textgnn.features.encoder import EncoderSource
from pyg_textgnn.nn.han import HAN, SentenceBatch
from pyg_textgnn.settings import HANSettings
from pyg_textgnn.text import TokenizedCorpus, Tokenizer, Vocabulary
from pyg_textgnn.text.pairs import NUM_TOKEN_TYPES, get_token_types
from pyg_textgnn.utils.arrays import concatenate_ranges
from pyg_textgnn.utils.batching import BatchSource

if TYPE_CHECKING:
    from pyg_textgnn.explain import AttributionAdapter

# Longer sentences are split, since text without punctuation would otherwise be one slow GRU sequence.
MAX_SENTENCE_LENGTH = 64


class SentenceModel(TextModel):
    """A :class:`HAN` with its vocabulary."""

    settings_class = HANSettings
    settings: HANSettings
    network: HAN

    def make_batch_source(self, corpus: TokenizedCorpus, folds: np.ndarray | None = None) -> BatchSource:
        return BatchSource(corpus.lengths, SentenceCollator(corpus, self))

    def create_attribution_adapter(self, corpus: TokenizedCorpus) -> "AttributionAdapter":
        from pyg_textgnn.explain import SentenceAdapter

        collator = SentenceCollator(corpus, self)
        return SentenceAdapter(corpus, self.network, collator(np.arange(len(corpus))), collator.starts)

    def get_preprocessing_state(self) -> tuple[dict[str, Any], Arrays]:
        return {"tokenizer": self.tokenizer.get_state(), "words": self.vocabulary.words}, {}

    def load_preprocessing_state(self, state: dict[str, Any], arrays: Arrays, code: Mapping) -> None:
        self.tokenizer = Tokenizer.from_state(state["tokenizer"], code.get("tokenizer"))
        self.vocabulary = Vocabulary(state["words"])

    def _fit_preprocessing(self, training: TrainingTexts) -> None:
        self.vocabulary = training.vocabulary

    def _create_network(self, num_outputs: int, **source_kwargs: Any) -> HAN:
        kwargs = {
            name: getattr(self.settings, name) for name in ("hidden_channels", "dropout", "input_dropout")
        }
        if self.settings.text_pairs:
            kwargs["num_token_types"] = NUM_TOKEN_TYPES
        return HAN(out_channels=num_outputs, **kwargs, **source_kwargs)


class SentenceCollator:
    """Segments a corpus into sentences once, and collates batches of its documents for `model`.

    Attributes:
        starts: Each sentence's offset in `corpus.word_ids`.
        lengths: Each sentence's token count.
        counts: Each document's sentence count.
    """

    def __init__(self, corpus: TokenizedCorpus, model: SentenceModel) -> None:
        self.corpus = corpus
        self.network = model.network
        self.vocabulary_ids = model.vocabulary.lookup_ids(corpus.words)
        source = model.word_source
        self.transform = (
            source.make_corpus_transform(corpus, corpus.cache) if isinstance(source, EncoderSource) else None
        )
        max_sentences = model.settings.max_sentences
        segments = []
        for index, offset in enumerate(corpus.starts):
            document = corpus.get_document(index)
            ptr = document.sentence_ptr
            # `max_sentences` applies to each text of a pair.
            sides = np.split(np.arange(len(ptr) - 1), [ptr.searchsorted(document.pair_start)])
            kept = np.concatenate([sentences[:max_sentences] for sentences in sides])
            lengths = np.diff(ptr)[kept].clip(max=model.settings.max_sentence_tokens or ptr[-1])
            segments.append(_split_long_sentences(offset + ptr[kept], lengths))
        self.counts = np.array([len(starts) for starts, _ in segments], np.int64)
        self.starts, self.lengths = np.concatenate(segments, axis=1, dtype=np.int64)
        self._first_sentences = self.counts.cumsum() - self.counts

    def __call__(self, indices: np.ndarray) -> SentenceBatch:
        sentences = concatenate_ranges(self._first_sentences[indices], self.counts[indices])
        lengths = self.lengths[sentences]
        positions = concatenate_ranges(self.starts[sentences], lengths)
        token_ids = self.vocabulary_ids[self.corpus.word_ids[positions]]
        batch = SentenceBatch.build(token_ids, lengths, self.counts[indices])
        if self.corpus.pair_starts is not None:
            pairs = self.corpus.select(indices)
            offsets = (pairs.lengths.cumsum() - pairs.lengths - pairs.starts).repeat(self.counts[indices])
            token_types = get_token_types(pairs)[positions + offsets.repeat(lengths)]
            batch = replace(batch, token_type=torch.from_numpy(token_types))
        if self.transform is not None:
            document_index = batch.sentences.sequence[batch.words.sequence]
            tokens = Data(position=torch.from_numpy(positions), batch=document_index)
            self.transform(tokens, indices)
            if "features" in tokens:
                batch = replace(batch, features=tokens.features)
            else:
                batch = replace(batch, pieces=tokens)
        return batch.to(self.network.classify.weight.device)


def _split_long_sentences(starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split sentences above `MAX_SENTENCE_LENGTH` into near-equal segments, and return starts and lengths."""
    counts = -(-lengths // MAX_SENTENCE_LENGTH)
    segment_index = concatenate_ranges(np.zeros_like(counts), counts)
    sentence_length = lengths.repeat(counts)
    segment_count = counts.repeat(counts)
    offsets = segment_index * sentence_length // segment_count
    return starts.repeat(counts) + offsets, (segment_index + 1) * sentence_length // segment_count - offsets
