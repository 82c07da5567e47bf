"""The networks and document batches of the speed benchmarks."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.corpora import generate_split, read_corpus
from pyg_textgnn import TextGNNClassifier
from pyg_textgnn.graph import Edges, TextGraphDataset, TextToGraph
from pyg_textgnn.nn import TextGNN
from pyg_textgnn.settings.presets import DEFAULT, PASSAGE
from pyg_textgnn.text import Document, Tokenizer, Vocabulary
from pyg_textgnn.training.optimizer import Schedule

# Constant across cases, so that each `torch.compile` baseline is compiled once.
NUM_WORDS, NUM_CLASSES, VECTOR_CHANNELS = 30_000, 20, 300
BATCH_SIZE = 32


def link_same_initial(document: Document) -> Edges:
    """A custom edge type that chains the tokens with the same first character."""
    initials = np.array([ord(token[0]) for token in document.tokens], int)
    order = initials.argsort(kind="stable")
    is_same = np.diff(initials[order]) == 0
    return Edges(order[:-1][is_same], order[1:][is_same], both_ways=True)


def make_passage_settings(edges: Sequence[Any]) -> dict[str, Any]:
    """Return the settings of the `passage` preset with `edges` replaced."""
    return PASSAGE | {"edges": tuple(edges)}


NETWORKS: dict[str, dict[str, Any]] = {
    "default": DEFAULT,
    "passage": PASSAGE,
    "five-types": make_passage_settings(
        ["sequential", "passage", "window:2", "same_word", link_same_initial]
    ),
}


@dataclass
class Workload:
    """A network with random weights, and batches as arrays of indices into the datasets.

    Attributes:
        datasets: The training dataset (key True) and the inference dataset (key False) of the same documents.
        shuffled_batches: The timed batches, followed by an equal number of warm-up batches.
        sorted_batches: Batches at evenly spaced quantiles of the length-sorted corpus. None if generated.
    """

    settings: dict[str, Any]
    model: TextGNN
    datasets: dict[bool, TextGraphDataset]
    shuffled_batches: list[np.ndarray]
    sorted_batches: list[np.ndarray] | None

    @property
    def lengths(self) -> np.ndarray:
        return self.datasets[True].corpus.lengths

    @property
    def schedule(self) -> Schedule:
        return Schedule(**{field.name: self.settings.get(field.name) for field in fields(Schedule)})

    @property
    def has_stock_equivalent(self) -> bool:
        """Whether stock PyG can express the network: it has no scan and no relational edge features."""
        return not self.settings["sweep"] and not self.model.edge_channels

    def compute_mean_tokens(self, batches: list[np.ndarray]) -> float:
        return float(np.mean([self.lengths[batch].sum() for batch in batches]))


def parse_batch_shape(case: str) -> tuple[int, int] | None:
    """Return the batch size and document length of a case such as `32x128`, or None for a corpus name."""
    match = re.fullmatch(r"(\d+)x(\d+)", case)
    return (int(match[1]), int(match[2])) if match else None


def make_workload(settings: dict[str, Any], case: str, directory: Path | None, num_batches: int) -> Workload:
    """Build the workload of `case`: `DOCUMENTSxTOKENS`, `CORPUS`, or `CORPUS:N` to truncate at N tokens."""
    max_tokens = sorted_batches = None
    if shape := parse_batch_shape(case):
        texts = generate_split(2 * num_batches * shape[0], shape[1]).texts
        corpus = Tokenizer().encode(texts)
        shuffled_batches = np.split(np.arange(len(texts)), 2 * num_batches)
    else:
        name, _, limit = case.partition(":")
        max_tokens = int(limit) if limit else None
        texts = read_corpus(directory, name).train.texts
        corpus = Tokenizer(max_tokens).encode(texts)
        order = np.random.default_rng(0).permutation(len(texts))
        random_rows = np.resize(order, (2 * num_batches, BATCH_SIZE))
        starts = ((np.arange(num_batches) + 0.5) / num_batches * (len(texts) - BATCH_SIZE)).astype(int)
        sorted_rows = corpus.lengths.argsort()[starts[:, None] + np.arange(BATCH_SIZE)]
        used_rows = np.union1d(random_rows, sorted_rows)  # Only these need graphs.
        shuffled_batches = list(used_rows.searchsorted(random_rows))
        sorted_batches = list(used_rows.searchsorted(sorted_rows)) * 2
        texts = [texts[row] for row in used_rows]

    torch.manual_seed(0)
    if settings is DEFAULT:
        return Workload(
            settings, *_build_default_network(texts, max_tokens), shuffled_batches, sorted_batches
        )
    words = Vocabulary.build(corpus).with_words([f"<{i}>" for i in range(NUM_WORDS)]).words[:NUM_WORDS]
    corpus = Tokenizer(max_tokens).encode(texts)
    to_graph = TextToGraph(settings["edges"]).fit(corpus, vocabulary=Vocabulary(words))
    sizes = NUM_WORDS, NUM_CLASSES, to_graph.num_edge_types, to_graph.num_virtual_types
    model = TextGNN(*sizes, edge_channels=to_graph.edge_channels)  # Its defaults are those of `passage`.
    datasets = dict.fromkeys((True, False), TextGraphDataset(corpus, to_graph))
    return Workload(settings, model, datasets, shuffled_batches, sorted_batches)


def _build_default_network(
    texts: list[Any], max_tokens: int | None
) -> tuple[TextGNN, dict[bool, TextGraphDataset]]:
    """Build the default estimator's network and datasets, with frozen embeddings of GloVe's dimension."""
    classifier = TextGNNClassifier(max_tokens=max_tokens, device="cpu", keep_labels=True, verbose=False)
    components = classifier.build(texts, np.arange(len(texts)) % NUM_CLASSES)
    model = components.network
    vectors = torch.randn(model.num_words, VECTOR_CHANNELS).half()
    model.embedding = torch.nn.Embedding.from_pretrained(vectors)
    model.project = torch.nn.Linear(VECTOR_CHANNELS, model.project.out_features)
    return model, {True: components.dataset, False: components.graphs(texts)}
