"""Selection and labelling of the nodes and edges to draw."""

import copy
from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np
from torch_geometric.data import Data

from pyg_textgnn.features.nodes import NodeFeatures
from pyg_textgnn.graph import TextGraphDataset, TextToGraph
from pyg_textgnn.graph.plugins import get_type_names
from pyg_textgnn.text import Record, TokenizedCorpus
from pyg_textgnn.utils.errors import InputError, Option

MAX_EDGES = 20_000


@dataclass(frozen=True)
class DrawnNode:
    """A node. `virtual_type` is an index into `TextToGraph.virtual_type_names`, or None for a word."""

    text: str
    window: int
    virtual_type: int | None
    is_marked: bool
    is_second_text: bool


@dataclass(frozen=True)
class DrawnEdge:
    """One edge, or an edge and its reverse of the same type."""

    type_id: int
    source: int
    target: int
    label: str
    weight: float
    both_ways: bool = field(default=False, compare=False)

    def reversed(self, type_id: int) -> "DrawnEdge":
        """Return the reverse edge, with the type `type_id`."""
        return DrawnEdge(type_id, self.target, self.source, self.label, self.weight)


class Subgraph:
    """Up to `limit` word nodes from token `start` on, the adjacent virtual nodes, and their edges.

    Attributes:
        nodes: The nodes that are shown, by node index.
        legend: The legend entry of each type id.
        reverse_type_ids: The type ids that only reverse the preceding type, and are not drawn.
    """

    def __init__(self, to_graph: TextToGraph, record: Record, start: int, limit: int) -> None:
        # Marks are the only features that are drawn. Skip the other sources, since an encoder is slow.
        to_graph = copy.copy(to_graph)
        to_graph.sources = [source for source in to_graph.sources if isinstance(source, NodeFeatures)]
        dataset = TextGraphDataset([record], to_graph, cache=None)
        data = dataset.collate([0])
        self.type_names = to_graph.edge_type_names
        self.num_windows = len(dataset.windows)
        token_count = len(dataset.corpus.word_ids)
        words = np.flatnonzero(data.position.numpy() >= start)[:limit]
        if start and not len(words):
            message = f"The text has {token_count:,} tokens and no node at index {start:,} or later: lower "
            raise InputError(message, Option("start"), ".")
        self.nodes = _collect_nodes(data, to_graph, dataset.corpus, words)

        shown_edges = np.flatnonzero(np.isin(data.edge_index.numpy(), list(self.nodes)).all(axis=0))
        if len(shown_edges) > MAX_EDGES:
            raise InputError(
                f"A drawing can show {MAX_EDGES:,} edges, not {len(shown_edges):,}: lower ",
                Option("limit"),
                ".",
            )
        edges = _collect_edges(data, to_graph, shown_edges)
        self.reverse_type_ids = _find_reverse_types(edges, to_graph)
        self.edges = _merge_directions([edge for edge in edges if edge.type_id not in self.reverse_type_ids])

        counts = np.bincount(data.edge_type.numpy(), minlength=len(self.type_names))
        self.legend = [
            f"{name} ({count:,}{', reversed, not drawn' * (type_id in self.reverse_type_ids)})"
            for type_id, (name, count) in enumerate(zip(self.type_names, counts, strict=True))
        ]
        self.caption = f"tokens: {token_count:,}, nodes: {len(data.x):,}, edges: {counts.sum():,}"
        if self.num_windows > 1:
            self.caption += f", windows: {self.num_windows:,}"
        if len(self.nodes) < len(data.x):
            self.caption += f". Shown: {len(self.nodes):,} nodes from token {start:,} on, and their edges."


def _collect_nodes(
    data: Data, to_graph: TextToGraph, corpus: TokenizedCorpus, words: np.ndarray
) -> dict[int, DrawnNode]:
    virtual_type = data.x.numpy() - to_graph.num_words
    is_passage = virtual_type == 0
    window = is_passage.cumsum() - is_passage
    source, target = data.edge_index.numpy()

    def find_neighbors(selection: np.ndarray) -> np.ndarray:
        is_neighbor = np.zeros(len(virtual_type), bool)
        is_neighbor[source[selection[target]]] = is_neighbor[target[selection[source]]] = True
        return is_neighbor

    # Omit a virtual node, such as a later sentence, if all its words are omitted.
    is_shown = np.isin(np.arange(len(virtual_type)), words)
    is_attached = find_neighbors(is_shown) | ~find_neighbors(virtual_type < 0) | is_passage
    is_shown |= (virtual_type >= 0) & is_attached & np.isin(window, window[words] if len(words) else 0)

    names = ["PASSAGE", *to_graph.virtual_type_names[1:]]
    nodes = {}
    for node in np.flatnonzero(is_shown).tolist():
        is_word = virtual_type[node] < 0
        nodes[node] = DrawnNode(
            text=corpus.words[corpus.word_ids[data.position[node]]] if is_word else names[virtual_type[node]],
            window=int(window[node]),
            virtual_type=None if is_word else int(virtual_type[node]),
            is_second_text=bool(is_word and data.position[node] >= corpus.first_lengths[0]),
            is_marked="mark" in data and bool(data.mark[node].any()),
        )
    return nodes


def _collect_edges(data: Data, to_graph: TextToGraph, selection: np.ndarray) -> list[DrawnEdge]:
    # The label of each column of `edge_attr`. Feature columns have an empty label.
    labels = [
        label for columns in to_graph.edge_encoders for label in [*columns.labels, *[""] * columns.channels]
    ]
    edges = []
    for edge in selection.tolist():
        columns = data.edge_attr[edge].nonzero().flatten().tolist() if labels else []
        label = ", ".join(labels[column] for column in columns if labels[column])
        weight = float(data.edge_weight[edge]) if "edge_weight" in data else 1.0
        source, target = data.edge_index[:, edge].tolist()
        edges.append(DrawnEdge(int(data.edge_type[edge]), source, target, label, weight))
    return edges


def _find_reverse_types(edges: list[DrawnEdge], to_graph: TextToGraph) -> set[int]:
    """Return the ids of the types that only reverse another type, such as `FIELD_reverse` of `spans`."""
    reverse_type_ids = set()
    for edge_type in to_graph.edge_types:
        if len(get_type_names(edge_type)) == 2:
            first, second = map(to_graph.edge_type_names.index, get_type_names(edge_type))
            reversed_edges = Counter(edge.reversed(second) for edge in edges if edge.type_id == first)
            if reversed_edges and reversed_edges == Counter(edge for edge in edges if edge.type_id == second):
                reverse_type_ids.add(second)
    return reverse_type_ids


def _merge_directions(edges: list[DrawnEdge]) -> list[DrawnEdge]:
    """Remove duplicate edges, and merge each edge and its reverse into one bidirectional edge."""
    distinct_edges = dict.fromkeys(edges)
    merged_edges = []
    for edge in distinct_edges:
        if edge.source == edge.target or edge.reversed(edge.type_id) not in distinct_edges:
            merged_edges.append(edge)
        elif edge.source < edge.target:
            merged_edges.append(replace(edge, both_ways=True))
    return merged_edges
