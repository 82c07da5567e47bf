"""Graphs that stay on the device, and their collation there into batches of a fixed shape."""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.data import Data

BUCKET_RATIO = 1.2  # Between the sizes of successive padded shapes.
MIN_BUCKET = 256

# What each attribute has one row for. Attributes that are not named here have one for each node.
LEVELS = {
    **dict.fromkeys(("source", "target", "edge_type", "edge_weight", "edge_attr"), "edges"),
    **dict.fromkeys(("fold", "y", "weight"), "documents"),
    "features": "words",
}
_COPIED = ("x", "pair", "node_attr", "node_category", "mark", "is_passage", "fold", "features")


class BatchShape(NamedTuple):
    """The real documents, and the nodes, edges and windows with padding, of a batch."""

    documents: int
    nodes: int
    edges: int
    graphs: int


class FlatGraphs(NamedTuple):
    """Host tensors whose rows are grouped by document, and each document's row count at each level."""

    tensors: dict[str, Tensor]
    counts: dict[str, np.ndarray]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())


def flatten_batch(data: Data, y: Tensor, weight: Tensor, num_words: int) -> FlatGraphs:
    """Group the edges of the host batch `data` by document, with node ids that start at 0 in each."""
    document, ptr = data.batch.numpy(), data.ptr.numpy()
    edge_document = document[data.edge_index[0].numpy()]
    order = np.argsort(edge_document, kind="stable")
    edge_counts = np.bincount(edge_document, minlength=len(y))
    ends = (data.edge_index.numpy().take(order, axis=1) - ptr[:-1].repeat(edge_counts)).astype(np.int32)
    tensors = {name: data[name] for name in _COPIED if name in data}
    for name in ("edge_type", "edge_weight", "edge_attr"):
        if name in data:
            tensors[name] = torch.from_numpy(data[name].numpy().take(order, axis=0))
    tensors["edge_type"] = tensors["edge_type"].short()
    tensors |= {
        "source": torch.from_numpy(ends[0]),
        "target": torch.from_numpy(ends[1]),
        "y": y,
        "weight": weight,
    }
    counts = {"nodes": np.diff(ptr), "edges": edge_counts}
    if "features" in data:
        counts["words"] = np.bincount(document[data.x.numpy() < num_words], minlength=len(y))
    if "is_passage" in data:
        counts["graphs"] = np.bincount(document[data.is_passage.numpy()], minlength=len(y))
    return FlatGraphs(tensors, counts)


class DeviceCorpus:
    """Holds one shard of a corpus at a time, in buffers whose addresses a CUDA graph can rely on.

    Args:
        device: Where the graphs are kept.
        padding_id: The id of padding nodes, which must be that of a virtual node.
    """

    def __init__(self, device: torch.device, padding_id: int) -> None:
        self.device = device
        self.padding_id = padding_id
        self.buffers: dict[str, Tensor] = {}
        self.counts: dict[str, np.ndarray] = {}
        self._rows_per_node: dict[str, float] = {}

    def load(self, parts: list[FlatGraphs], headroom: float = 1.0) -> bool:
        """Replace the shard with `parts`, and return whether a buffer had to be reallocated."""
        self.counts = {
            level: np.concatenate([part.counts[level] for part in parts]) for level in parts[0].counts
        }
        if not self._rows_per_node:  # Tying the other sizes to the node count keeps the shapes few.
            node_count = self.counts["nodes"].sum()
            self._rows_per_node = {
                level: 1.03 * counts.sum() / node_count for level, counts in self.counts.items()
            }
        columns = {name: [part.tensors[name] for part in parts] for name in parts[0].tensors}
        for level, counts in self.counts.items():
            columns[f"{level}_ptr"] = [torch.from_numpy(np.append(0, counts.cumsum()))]
        return any([self.write(name, tensors, headroom) for name, tensors in columns.items()])  # noqa: C419

    def write(self, name: str, tensors: list[Tensor], headroom: float = 1.0) -> bool:
        """Concatenate `tensors` into the buffer `name`, and return whether it had to be reallocated."""
        row_count = sum(map(len, tensors))
        is_new = name not in self.buffers or len(self.buffers[name]) < row_count
        if is_new:
            self.buffers.pop(name, None)
            shape = int(headroom * row_count) + 1, *tensors[0].shape[1:]  # Padding reads row 0.
            self.buffers[name] = torch.zeros(shape, dtype=tensors[0].dtype, device=self.device)
        for rows, tensor in zip(
            self.buffers[name][:row_count].split(list(map(len, tensors))), tensors, strict=True
        ):
            rows.copy_(tensor)
        return is_new

    def get_shape(self, documents: np.ndarray, round_up: bool) -> BatchShape:
        """Return a shape that holds `documents` and some padding, with `round_up` one of a few sizes."""
        totals = {level: int(counts[documents].sum()) for level, counts in self.counts.items()}
        # Padding edges need two nodes, and each padding graph needs one.
        nodes, edges, graphs = totals["nodes"] + 2, totals["edges"], totals.get("graphs", len(documents)) + 1
        if round_up:
            if "graphs" in totals:
                nodes += (padded_graphs := _round_up_to_bucket(graphs, 8)) - graphs
                graphs = padded_graphs
            edges_per_node = max(self._rows_per_node["edges"], 1e-3)
            nodes = _round_up_to_bucket(max(nodes, edges / edges_per_node), MIN_BUCKET)
            edges = math.ceil(nodes * edges_per_node)
        return BatchShape(len(documents), nodes, max(edges, 1), graphs)

    def collate(self, documents: Tensor, shape: BatchShape) -> Data:
        """Return a batch of exactly `shape`, without synchronizing. `documents` index the current shard.

        The padding nodes form one more document. Padding edges are self-loops of the last node with the type
        -1, which every operator skips. `y` and `weight` have no row for the padding.
        """
        buffers = self.buffers
        node_rows, document, node_stops = _expand_ranges(buffers["nodes_ptr"], documents, shape.nodes)
        edge_rows, edge_document, _ = _expand_ranges(buffers["edges_ptr"], documents, shape.edges)
        rows = {"nodes": node_rows, "edges": edge_rows, "documents": documents}
        if "features" in buffers:
            rows["words"] = _expand_ranges(buffers["words_ptr"], documents, shape.nodes)[0]
        batch = {
            name: buffer.index_select(0, rows[LEVELS.get(name, "nodes")])
            for name, buffer in buffers.items()
            if name in LEVELS or name in _COPIED
        }
        is_padding, is_padding_edge = document == shape.documents, edge_document == shape.documents
        batch["x"].masked_fill_(is_padding, self.padding_id)
        batch["edge_type"] = batch["edge_type"].long().masked_fill_(is_padding_edge, -1)
        ptr = F.pad(F.pad(node_stops, (1, 0)), (0, 1), value=shape.nodes)
        ends = torch.stack([batch.pop("source"), batch.pop("target")]) + ptr.index_select(0, edge_document)
        batch["edge_index"] = ends.masked_fill_(is_padding_edge, shape.nodes - 1)
        if "fold" in batch:
            batch["fold"] = F.pad(batch["fold"], (0, 1))
        if "is_passage" in batch:  # The last nodes are the PASSAGE nodes of the padding graphs.
            is_passage = batch["is_passage"].masked_fill_(is_padding, False)
            distance = torch.arange(shape.nodes, 0, -1, device=self.device)
            is_passage |= distance <= shape.graphs - is_passage.sum()
            graphs = torch.arange(shape.graphs, device=self.device)
            batch["passage_index"] = torch.searchsorted(is_passage.cumsum(0), graphs, right=True)
        return Data(batch=document, ptr=ptr, **batch)


def _round_up_to_bucket(size: float, minimum: int) -> int:
    exponent = math.ceil(math.log(max(size / minimum, 1), BUCKET_RATIO))
    return max(8 * math.ceil(minimum * BUCKET_RATIO**exponent / 8), math.ceil(size))


def _expand_ranges(ptr: Tensor, documents: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the corpus row and the document of each of `size` batch rows, and where each document stops."""
    corpus_stops = ptr[1:].index_select(0, documents)
    stops = (corpus_stops - ptr.index_select(0, documents)).cumsum(0)
    index = torch.arange(size, device=documents.device)
    document = torch.searchsorted(stops, index, right=True)
    shift = F.pad(corpus_stops - stops, (0, 1), value=-size)
    return index.add_(shift.index_select(0, document)).clamp_(min=0), document, stops
