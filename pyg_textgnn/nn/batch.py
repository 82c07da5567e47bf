"""A batch of document graphs, validated and on the network's device."""

import copy
from functools import cached_property
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.data import Data

from pyg_textgnn import ops
from pyg_textgnn.utils.device import move_to_device

EDGE_KEYS = ("edge_index", "edge_type", "edge_weight", "edge_attr")
FEATURE_KEYS = ("fold", "pair", "features", "node_attr", "node_category", "mark")


class GraphBatch:
    """The input of :class:`TextGNN` and of its readout. :meth:`TextGNN.prepare` returns one.

    A *graph* is a document or one of its windows, and its last node is PASSAGE. Building a batch
    synchronizes no GPU, unless it is already on the GPU and either has windows or lacks `ptr`.

    Args:
        data: A PyG batch or a single graph, on any device.
        num_words: The vocabulary size. Higher ids are virtual nodes.
        device: The network's device.
        backend: See :class:`TextGNN`.

    Attributes:
        data: The batch as it was passed.
        source_fold: Its `fold` or None, on the original device, where it is validated.
        x: Node ids `(N,)`, or initial states `(N, C)`.
        document: Each node's document index, `(N,)`.
        graph: Each node's graph index, `(N,)`.
        passage_nodes: Each graph's PASSAGE node.
        is_word: Which nodes are words, `(N,)`.
        features: The attributes among `FEATURE_KEYS` that the batch has.
    """

    def __init__(self, data: Data, num_words: int, device: torch.device, backend: str = "torch") -> None:
        attributes = data.to_dict()
        x = attributes["x"]
        document = (
            attributes["batch"].long() if "batch" in attributes else x.new_zeros(x.size(0), dtype=torch.long)
        )
        if "ptr" in attributes:
            last_nodes = attributes["ptr"][1:] - 1
        elif "batch" in attributes:
            last_nodes = (document != F.pad(document, (-1, 1), value=-1)).nonzero()[:, 0]
        else:
            last_nodes = document.new_full((1,), x.size(0) - 1)
        error = ValueError(
            "a batch needs each document's nodes to be contiguous, and each graph's PASSAGE node last"
        )
        if document.size(0) != x.size(0):
            raise error
        ops.check_segments(document, last_nodes, error)

        graph, passage_nodes = document, last_nodes
        if (is_passage := attributes.get("is_passage")) is not None:
            ops.check_condition(lambda: is_passage[last_nodes], error)
            graph = is_passage.cumsum(0) - is_passage.long()
            passage_nodes = (
                attributes["passage_index"] if "passage_index" in attributes else is_passage.nonzero()[:, 0]
            )
        if x.is_floating_point():
            is_word = attributes.get("is_word", torch.ones_like(document, dtype=torch.bool))
            is_word = is_word.index_fill(0, passage_nodes, False)
        else:
            x = x.long()
            is_word = x < num_words

        self.data = data
        self.source_fold = attributes.get("fold")
        self.device = device
        self.backend = backend
        self.has_windows = is_passage is not None
        self.num_documents = last_nodes.size(0)
        self._source_is_word = is_word
        self.x, self.document, self.passage_nodes, self.is_word = (
            move_to_device(tensor, device) for tensor in (x, document, passage_nodes, is_word)
        )
        self.graph = move_to_device(graph, device) if self.has_windows else self.document
        self.features = {
            key: move_to_device(attributes[key], device) for key in FEATURE_KEYS if key in attributes
        }
        self._edges = {key: attributes[key] for key in EDGE_KEYS if key in attributes}

    @property
    def edges(self) -> dict[str, Tensor]:
        """The raw edges on the device, as keyword arguments of a layer."""
        return {key: move_to_device(tensor, self.device) for key, tensor in self._edges.items()}

    @property
    def has_constant_edges(self) -> bool:
        return "edge_weight" not in self._edges or not self._edges["edge_weight"].requires_grad

    @cached_property
    def adjacency(self) -> ops.TypedAdjacency:
        """The edges for the fused step."""
        edges = self._edges
        return ops.TypedAdjacency(num_nodes=self.x.size(0), backend=self.backend, **edges)

    @cached_property
    def passage_adjacency(self) -> ops.TypedAdjacency:
        """The edges for a fused step that updates only the PASSAGE nodes."""
        return self.adjacency.select_rows(self.passage_nodes, validate=False)

    @property
    def word_nodes(self) -> Tensor:
        """The indices of the word nodes. If the batch arrived on a GPU, this synchronizes it."""
        return move_to_device(self._source_is_word.nonzero()[:, 0], self.device)

    @property
    def word_graphs(self) -> Tensor:
        """The graph index of each of `word_nodes`."""
        return self.graph[self.word_nodes]

    def replace_states(self, states: Tensor) -> Self:
        """Return this batch with the initial `states` in place of its ids. Both share the adjacency."""
        batch = copy.copy(self)
        batch.x, batch.adjacency = states, self.adjacency
        return batch

    def select_passages(self, states: Tensor) -> Tensor:
        """Return the PASSAGE nodes' rows of `states`.

        `states` is returned unchanged if it already has only those rows.
        """
        return states.index_select(0, self.passage_nodes) if states.size(0) == self.x.size(0) else states

    def average_windows(self, vectors: Tensor) -> Tensor:
        """Average `vectors`, one for each graph, over each document's windows."""
        if not self.has_windows:
            return vectors
        document = self.document.index_select(0, self.passage_nodes)
        return self._average_by_document(vectors, document, vectors.new_ones(vectors.size(0)))

    def average_marked(self, states: Tensor) -> Tensor:
        """Return `(documents, marks * C)`: the mean of `states`, weighted by each mark."""
        marks = self.features["mark"].float().unbind(1)
        return torch.cat([self._average_by_document(states, self.document, mark) for mark in marks], dim=1)

    def _average_by_document(self, values: Tensor, document: Tensor, weight: Tensor) -> Tensor:
        totals = weight.new_zeros(self.num_documents).scatter_add(0, document, weight).clamp(min=1)
        source = torch.arange(values.size(0), device=values.device)
        target = document if weight.requires_grad else document.masked_fill(weight == 0, -1)
        return ops.scatter_rows(values, source, target, weight / totals[document], self.num_documents)
