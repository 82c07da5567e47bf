"""Node features of text pairs: token types, and target encodings by prompt."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch_geometric.data import Data

from pyg_textgnn.features.base import FeatureSource, SavedSource, TrainingTexts, get_token_ids
from pyg_textgnn.features.target_encoding import PairStatistics
from pyg_textgnn.graph.collation import BatchTransform, CorpusGraphs, get_token_nodes
from pyg_textgnn.graph.plugins import Arrays
from pyg_textgnn.text import TokenizedCorpus
from pyg_textgnn.text.pairs import NUM_TOKEN_TYPES, find_prompts, get_prompt_keys, get_token_types


class PairFeatures(FeatureSource):
    """Adds a mark for each of the `get_token_types`, so that the readout gets the mean state of each."""

    name = "text_pairs"

    def network_options(self) -> dict[str, Any]:
        return {"num_marks": NUM_TOKEN_TYPES}

    def make_batch_transform(self, graphs: CorpusGraphs) -> BatchTransform:
        return partial(self._add_marks, graphs)

    def _add_marks(self, graphs: CorpusGraphs, batch: Data, documents: np.ndarray) -> None:
        nodes, tokens = _align_nodes(graphs, batch, documents)
        marks = torch.zeros(len(batch.x), NUM_TOKEN_TYPES)
        marks.numpy()[nodes, get_token_types(graphs.corpus.select(documents))[tokens]] = 1
        batch.mark = torch.cat([batch.mark, marks], dim=1) if "mark" in batch else marks


class CrossedStatistics(PairStatistics):
    """The target encoding of each word, separately for each prompt. It replaces that of bigrams.

    A document that occurs with many hypotheses has many labels, so its words alone predict none of them.
    """

    prompts: np.ndarray

    def fit(self, training: TrainingTexts) -> None:
        self.prompts = find_prompts(training.corpus)
        super().fit(training)

    def make_batch_transform(self, graphs: CorpusGraphs) -> BatchTransform:
        return partial(self._add_crossed_rows, graphs)

    def get_state(self) -> tuple[dict[str, Any], Arrays]:
        state, arrays = super().get_state()
        return state, arrays | {"prompts": self.prompts.view(np.int64)}

    def load_state(self, saved: SavedSource) -> None:
        super().load_state(saved)
        self.prompts = saved.arrays["prompts"].view(np.uint64)

    def _add_crossed_rows(self, graphs: CorpusGraphs, batch: Data, documents: np.ndarray) -> None:
        nodes, tokens = _align_nodes(graphs, batch, documents)
        keys = self._compute_corpus_keys(
            graphs.corpus.select(documents), graphs.encoded_windows.vocabulary_ids
        )
        batch.pair = torch.zeros_like(batch.x)
        batch.pair.numpy()[nodes] = self._find_rows(keys)[tokens]

    def _compute_corpus_keys(self, corpus: TokenizedCorpus, ids: np.ndarray) -> np.ndarray:
        """Return the key of each token's word and prompt. Without a prompt, it is not in the table."""
        prompt_ids = self.prompts.searchsorted(get_prompt_keys(corpus, self.prompts), side="right")
        return prompt_ids.repeat(corpus.lengths) * (self.num_words + 1) + get_token_ids(corpus, ids)


def _align_nodes(graphs: CorpusGraphs, batch: Data, documents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the node of each token of the batch's windows, and its index in the concatenated `documents`."""
    pairs = graphs.corpus.select(documents)
    windows = graphs.windows.select(graphs.get_window_indices(documents))
    nodes = get_token_nodes(windows, np.flatnonzero(batch.position.numpy() >= 0), graphs.merge_words)
    offsets = pairs.lengths.cumsum() - pairs.lengths - pairs.starts
    return nodes, windows.get_positions() + offsets[batch.batch.numpy()[nodes]]
