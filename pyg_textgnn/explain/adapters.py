"""Integrated gradients and intermediate tensors of each kind of network, mapped to tokens."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.data import Data

from pyg_textgnn.graph import TextGraphDataset
from pyg_textgnn.graph.collation import get_token_nodes
from pyg_textgnn.nn import TextGNN
from pyg_textgnn.nn.han import HAN, SentenceBatch
from pyg_textgnn.text import TokenizedCorpus
from pyg_textgnn.utils.arrays import concatenate_ranges

# One point ranks tokens as well as eight do, but attributions need a few to sum to the change in the logits.
NUM_QUADRATURE_POINTS = 4
TRACED_ATTRIBUTES = (
    "edge_index",
    "edge_weight",
    "edge_attr",
    "x",
    "pair",
    "node_attr",
    "node_category",
    "mark",
)
MAX_TRACED_EDGES = 6


class AttributionAdapter(ABC):
    """One batch of a network, made of all documents of a newly tokenized corpus.

    Attributes:
        embeddings: `(rows, channels)`: the input vector of each row, which is a node or a token.
        baseline: The same shape, with zeros for the words.
        tokens: Token indices into the corpus, of shape `(K,)`.
        rows: The row that represents each of `tokens`, of shape `(K,)`.
    """

    corpus: TokenizedCorpus
    network: Any
    batch: Any
    embeddings: Tensor
    baseline: Tensor
    tokens: np.ndarray
    rows: np.ndarray

    @abstractmethod
    def compute_logits(self, embeddings: Tensor) -> Tensor:
        """Return the network's logits `(documents, classes)` for the input vectors `embeddings`."""

    @abstractmethod
    def compute_diagnostics(self) -> list[dict[str, np.ndarray]]:
        """Return, for each document, the fields of :class:`Explanation` that are specific to this network."""

    @abstractmethod
    def iter_stages(self) -> Iterator[tuple[str, Tensor | str]]:
        """Yield the name and the tensor or description of each stage before the document vector."""

    def compute_integrated_gradients(self, logit_weights: np.ndarray) -> list[np.ndarray]:
        """Attribute `(logit_weights * logits).sum(axis=1)` to the tokens (Sundararajan et al. 2017).

        Args:
            logit_weights: `(documents, classes)`.

        Returns:
            An array `(tokens,)` for each document. Tokens that share a row divide its attribution equally.
        """
        delta = self.embeddings - self.baseline
        total = delta.new_zeros(len(delta))
        logits_grad = torch.from_numpy(logit_weights).to(delta)
        # Gauss-Legendre quadrature, mapped from [-1, 1] to [0, 1], needs fewer passes than a Riemann sum.
        for point, weight in zip(*np.polynomial.legendre.leggauss(NUM_QUADRATURE_POINTS), strict=True):
            with torch.enable_grad():
                inputs = self.baseline.add(delta, alpha=(point + 1) / 2).requires_grad_()
                (gradient,) = torch.autograd.grad(self.compute_logits(inputs), inputs, logits_grad)
            total.add_(torch.einsum("nc,nc->n", gradient, delta), alpha=weight / 2)
            del inputs, gradient  # Free them before the next pass allocates new ones.
        tokens_per_row = np.bincount(self.rows, minlength=len(total)).clip(1)
        return self._split_by_document(self._sum_by_token(total.cpu().numpy() / tokens_per_row))

    def _sum_by_token(self, row_values: np.ndarray) -> np.ndarray:
        return np.bincount(self.tokens, row_values[self.rows], len(self.corpus.word_ids)).astype(np.float64)

    def _split_by_document(self, token_values: np.ndarray) -> list[np.ndarray]:
        return np.split(token_values, self.corpus.starts[1:], axis=-1)


class GraphAdapter(AttributionAdapter):
    """Adapts a :class:`TextGNN`. Merged tokens share a node, and a token has one node per window it is in.

    Args:
        corpus: The documents.
        network: The network, in evaluation mode.
        dataset: The graphs of `corpus`.
        data: All graphs of `dataset`, collated.
    """

    def __init__(
        self, corpus: TokenizedCorpus, network: TextGNN, dataset: TextGraphDataset, data: Data
    ) -> None:
        self.corpus = corpus
        self.network = network
        self.data = data
        self.edge_type_names = dataset.to_graph.edge_type_names
        self.batch = network.prepare(data)
        self.tokens = dataset.windows.get_positions()
        word_nodes = np.flatnonzero(self.batch.is_word.cpu().numpy())
        self.rows = get_token_nodes(dataset.windows, word_nodes, dataset.to_graph.merge_words)
        self.embeddings = network.embed(self.batch)
        self.baseline = self.embeddings.masked_fill(self.batch.is_word[:, None], 0)

    def compute_logits(self, embeddings: Tensor) -> Tensor:
        return self.network(self.batch.replace_states(embeddings))

    def compute_diagnostics(self) -> list[dict[str, np.ndarray]]:
        passage_index = self.batch.passage_nodes[self.batch.graph]
        similarity = np.zeros((self.network.num_steps, len(self.corpus.word_ids)))
        for step, h in enumerate(self.network.node_states(self.batch.replace_states(self.embeddings))[1:]):
            cosines = F.cosine_similarity(h, h[passage_index]).cpu().numpy()
            similarity[step] = self._sum_by_token(cosines) / np.bincount(self.tokens)
        return [{"similarity": values} for values in self._split_by_document(similarity)]

    def iter_stages(self) -> Iterator[tuple[str, Tensor | str]]:
        data = self.data
        num_words = int(self.batch.is_word.sum())
        num_graphs = len(self.batch.passage_nodes)
        swept_types = {edge_type for conv in self.network.convs for edge_type in getattr(conv, "sweep", ())}
        words = f"{num_words} words ({int((data.x == 0).sum())} unknown)"
        num_other = data.num_nodes - num_words - num_graphs
        yield "nodes", f"{data.num_nodes}: {words}, {num_graphs} PASSAGE, {num_other} other virtual"
        for edge_type, name in enumerate(self.edge_type_names):
            edges = data.edge_index[:, data.edge_type == edge_type].t()
            preview = " ".join(f"{source}>{target}" for source, target in edges[:MAX_TRACED_EDGES].tolist())
            title = f"{name} edges, swept" if edge_type in swept_types else f"{name} edges"
            yield title, f"{len(edges)}  {preview}{' ...' * (len(edges) > MAX_TRACED_EDGES)}"
        yield from ((name, data[name]) for name in TRACED_ATTRIBUTES if name in data)
        if "features" in data:
            yield "encoder features", data.features
        for step, h in enumerate(self.network.node_states(self.batch.replace_states(self.embeddings))):
            yield f"step {step}" if step else "initial states", h
            yield "  PASSAGE", h[self.batch.passage_nodes]


class SentenceAdapter(AttributionAdapter):
    """Adapts a :class:`HAN`. Tokens that its sentence limits truncate get attribution 0 and attention 0.

    Args:
        corpus: The documents.
        network: The network, in evaluation mode.
        batch: All documents of `corpus`.
        starts: `(sentences,)`: the index in `corpus` of each sentence's first token.
    """

    def __init__(
        self, corpus: TokenizedCorpus, network: HAN, batch: SentenceBatch, starts: np.ndarray
    ) -> None:
        self.corpus = corpus
        self.network = network
        self.batch = batch
        lengths = batch.words.lengths.cpu().numpy()
        self.tokens = concatenate_ranges(starts, lengths)
        self.rows = np.arange(len(self.tokens))
        self.spans = np.stack([starts, starts + lengths], axis=1)
        self.embeddings = network.embed(batch)
        self.baseline = self.embeddings.new_zeros(()).expand_as(self.embeddings)

    def compute_logits(self, embeddings: Tensor) -> Tensor:
        return self.network(self.batch, embeddings)

    def compute_diagnostics(self) -> list[dict[str, np.ndarray]]:
        word_weights, sentence_weights = (each.cpu().numpy() for each in self.network.attention(self.batch))
        boundaries = self.batch.sentences.lengths.cpu().numpy().cumsum()[:-1]
        return [
            {"word_attention": words, "sentence_attention": sentences, "sentences": spans - start}
            for words, sentences, spans, start in zip(
                self._split_by_document(self._sum_by_token(word_weights)),
                np.split(sentence_weights, boundaries),
                np.split(self.spans, boundaries),
                self.corpus.starts,
                strict=True,
            )
        ]

    def iter_stages(self) -> Iterator[tuple[str, Tensor | str]]:
        network = self.network
        batch = self.batch
        yield "words read", f"{len(batch.x)} ({int((batch.x == 0).sum())} unknown)"
        yield "sentence lengths", batch.words.lengths
        yield "x", batch.x
        yield "embedding", self.embeddings
        yield "word GRU", (words := network.word_gru(self.embeddings, batch.words))
        pooled, attention = network.word_pooling(words, batch.words)
        yield "word attention", attention
        yield "sentence vectors", pooled
        yield "sentence GRU", (sentences := network.sentence_gru(pooled, batch.sentences))
        yield "sentence attention", network.sentence_pooling(sentences, batch.sentences)[1]
