"""TextGCN (Yao et al. 2019): two `GCNConv` layers on one graph of all documents and words.

It is transductive: the test texts are in the graph, so a new document needs a new graph and new training.
`benchmarks.accuracy` trains it. This command compares the cost of its graph with that of per-document graphs:

    python -m benchmarks.text_gcn CORPORA r8 ohsumed
"""

import argparse
import math
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer
from torch import Tensor
from torch_geometric.nn import GCNConv

from benchmarks.corpora import Corpus, read_corpus
from benchmarks.tables import format_table
from benchmarks.timing import time_call
from pyg_textgnn import TextGNNClassifier, TextGraphDataset, TextToGraph

# The paper's settings.
WINDOW, MIN_COUNT, HIDDEN_CHANNELS, DROPOUT, LR, EPOCHS, EARLY_STOPPING_WINDOW = (
    20,
    5,
    200,
    0.5,
    0.02,
    200,
    10,
)


class TextGCN(BaseEstimator):
    """A transductive classifier of class ids, which can predict only the `test_texts` in its graph."""

    def __init__(self, test_texts: list[str], random_state: int = 0) -> None:
        self.test_texts = test_texts
        self.random_state = random_state

    def fit(self, texts: list[str], labels: list[int]) -> Self:
        logits = _train_gcn(
            build_corpus_graph(texts + self.test_texts), torch.tensor(labels), self.random_state
        )
        self.predicted_ = logits[len(texts) :][: len(self.test_texts)].argmax(dim=1).numpy()
        return self

    def predict(self, texts: list[str]) -> np.ndarray:
        if texts != self.test_texts:
            raise ValueError("TextGCN can predict only the texts that were in its graph")
        return self.predicted_


def build_corpus_graph(texts: list[str]) -> Tensor:
    """Return the normalized adjacency (documents, then words) with TF-IDF and positive PMI weights."""
    vectorizer = CountVectorizer(stop_words="english")
    counts = vectorizer.fit_transform(texts)
    frequent_words = np.flatnonzero(counts.sum(axis=0).A1 >= MIN_COUNT)
    ids = {word: i for i, word in enumerate(vectorizer.get_feature_names_out()[frequent_words])}
    documents = [[ids[w] for w in words if w in ids] for words in map(vectorizer.build_analyzer(), texts)]
    tfidf = TfidfTransformer(norm=None, smooth_idf=False).fit_transform(counts[:, frequent_words])
    adjacency = sparse.block_array([[None, tfidf], [tfidf.T, compute_positive_pmi(documents, len(ids))]])
    adjacency = adjacency + sparse.eye_array(adjacency.shape[0])
    scale = sparse.diags_array(adjacency.sum(axis=1) ** -0.5)
    adjacency = (scale @ adjacency @ scale).tocsr().astype(np.float32)
    adjacency.sort_indices()
    csr_arrays = map(torch.from_numpy, (adjacency.indptr, adjacency.indices, adjacency.data))
    return torch.sparse_csr_tensor(*csr_arrays, adjacency.shape, check_invariants=True)


def compute_positive_pmi(documents: list[list[int]], num_words: int) -> sparse.coo_array:
    """Return the positive pointwise mutual information of distinct words in sliding windows."""
    windows = [
        np.lib.stride_tricks.sliding_window_view(np.array(ids, np.int32), min(WINDOW, len(ids)))
        for ids in documents
        if ids
    ]
    ptr = np.cumsum(np.concatenate([[0], *(np.full(*rows.shape) for rows in windows)]))
    words = np.concatenate([rows.ravel() for rows in windows])
    occurrences = sparse.csr_array((np.ones(len(words), np.float32), words, ptr), (len(ptr) - 1, num_words))
    occurrences.sum_duplicates()
    occurrences.data[:] = 1
    cooccurrences, word_counts = (occurrences.T @ occurrences).tocoo(), occurrences.sum(axis=0)
    pmi = np.log(
        cooccurrences.data
        * occurrences.shape[0]
        / (word_counts[cooccurrences.row] * word_counts[cooccurrences.col])
    )
    is_positive = (pmi > 0) & (cooccurrences.row != cooccurrences.col)
    return sparse.coo_array(
        (pmi[is_positive], (cooccurrences.row[is_positive], cooccurrences.col[is_positive])),
        cooccurrences.shape,
    )


class _SymmetricProduct(torch.autograd.Function):
    """A sparse product whose backward pass uses symmetry to avoid transposing the adjacency."""

    @staticmethod
    def forward(ctx: Any, adjacency: Tensor, x: Tensor) -> Tensor:
        ctx.adjacency = adjacency
        return adjacency @ x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, ctx.adjacency @ grad


class _SymmetricGCNConv(GCNConv):
    def message_and_aggregate(self, adj_t: Tensor, x: Tensor) -> Tensor:
        return _SymmetricProduct.apply(adj_t, x.contiguous())


def _train_gcn(adjacency: Tensor, y: Tensor, seed: int) -> Tensor:
    """Train until the validation loss exceeds its moving average, and return each node's logits."""
    torch.manual_seed(seed)
    num_nodes = adjacency.size(0)
    one_hot = torch.sparse.spdiags(torch.ones(num_nodes), torch.tensor([0]), (num_nodes, num_nodes))
    first_conv = _SymmetricGCNConv(num_nodes, HIDDEN_CHANNELS, normalize=False)
    second_conv = _SymmetricGCNConv(HIDDEN_CHANNELS, int(y.max()) + 1, normalize=False)
    optimizer = torch.optim.Adam([*first_conv.parameters(), *second_conv.parameters()], LR, fused=True)
    validation, train = torch.randperm(len(y)).tensor_split([math.ceil(len(y) / 10)])
    losses: list[float] = []
    for _ in range(EPOCHS):
        hidden = first_conv(one_hot, adjacency).relu()
        with torch.no_grad():
            logits = second_conv(hidden, adjacency)
        losses.append(float(F.cross_entropy(logits[validation], y[validation])))
        if len(losses) > EARLY_STOPPING_WINDOW and losses[-1] > np.mean(
            losses[-EARLY_STOPPING_WINDOW - 1 : -1]
        ):
            break
        optimizer.zero_grad()
        F.cross_entropy(second_conv(F.dropout(hidden, DROPOUT), adjacency)[train], y[train]).backward()
        optimizer.step()
    return logits


def _build_document_graphs(corpus: Corpus) -> Any:
    to_graph = TextToGraph(TextGNNClassifier().check_settings()["edges"])
    tokens = to_graph.encode(corpus.train.texts + corpus.test.texts)
    to_graph.fit(tokens.select(np.arange(len(corpus.train.y))))
    return TextGraphDataset(tokens, to_graph).collate(np.arange(len(tokens)))


def _format_cost(seconds: float, edge_values: Tensor, *other_tensors: Tensor) -> list[str]:
    megabytes = sum(tensor.nbytes for tensor in (edge_values, *other_tensors)) / 1e6
    return [f"{seconds:.1f}", f"{len(edge_values):,}", f"{megabytes:.0f}"]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("corpora", nargs="+")
    args = parser.parse_args(argv)
    rows = []
    for name in args.corpora:
        corpus = read_corpus(args.directory, name)
        corpus_graph, seconds = time_call(build_corpus_graph, corpus.train.texts + corpus.test.texts)
        cost = _format_cost(
            seconds, corpus_graph.values(), corpus_graph.col_indices(), corpus_graph.crow_indices()
        )
        rows.append([name, "one for the corpus (TextGCN)", *cost])
        document_graphs, seconds = time_call(_build_document_graphs, corpus)
        cost = _format_cost(seconds, document_graphs.edge_type, document_graphs.edge_index, document_graphs.x)
        rows.append([name, "one for each document, all held at once", *cost])
    print(
        format_table(
            "Graphs of the training and test texts", ["corpus", "graph", "seconds", "edges", "MB"], rows
        )
    )


if __name__ == "__main__":
    main()
