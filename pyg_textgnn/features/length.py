"""The length of a document as a node feature."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch_geometric.data import Data

from pyg_textgnn.features.base import Arrays, FeatureSource, SavedSource, TrainingTexts
from pyg_textgnn.graph.collation import BatchTransform, CorpusGraphs

MIN_DEVIATION = 0.1  # If the training texts have nearly equal lengths, the differences are not amplified.
MAX_Z_SCORE = 5


class LogLength(FeatureSource):
    """The standardized logarithm of the document's token count, as a column of `node_attr` at every node.

    A readout that computes a weighted mean over the words cannot otherwise tell how many there are.
    """

    name = "log_length"

    def fit(self, training: TrainingTexts) -> None:
        values = np.log1p(training.corpus.lengths)
        self.state = {"mean": float(values.mean()), "deviation": max(float(values.std()), MIN_DEVIATION)}

    def network_options(self) -> dict[str, Any]:
        return {"node_channels": 1}

    def make_batch_transform(self, graphs: CorpusGraphs) -> BatchTransform:
        z_scores = (np.log1p(graphs.corpus.lengths) - self.state["mean"]) / self.state["deviation"]
        return partial(_append_column, z_scores.clip(-MAX_Z_SCORE, MAX_Z_SCORE).astype(np.float32))

    def get_state(self) -> tuple[dict[str, Any], Arrays]:
        return self.state, {}

    def load_state(self, saved: SavedSource) -> None:
        self.state = saved.state


def _append_column(values: np.ndarray, batch: Data, documents: np.ndarray) -> None:
    column = torch.from_numpy(values[documents][batch.batch.numpy(), None])
    batch.node_attr = torch.cat([batch.node_attr, column], dim=1) if "node_attr" in batch else column
