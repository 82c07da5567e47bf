"""Storage of content-dependent edges as flat arrays, and encoding of edge labels and features."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from pyg_textgnn.graph.edge_type import Edges, EdgeType, expand_directions, group_edges, has_virtual_nodes
from pyg_textgnn.graph.plugins import EncodedDocuments, get_type_names
from pyg_textgnn.graph.spans import SpanValidator
from pyg_textgnn.utils.arrays import Append, concatenate_ranges, store_arrays
from pyg_textgnn.utils.errors import InputError
from pyg_textgnn.utils.validation import check_integer

MAX_LABELS = 1000  # Each label takes 4 bytes per edge of a batch.

_DTYPES = {"nodes": np.int32, "weight": np.float32, "label": np.int16, "attr": np.float32, "counts": np.int64}


class EdgeAttrEncoder:
    """Builds the columns of `edge_attr` for one edge type: one-hot `labels`, then its feature vectors."""

    def __init__(self, edge_type: EdgeType, labels: Sequence[str] = ()) -> None:
        self.labels = list(labels)
        self.channels = edge_type.channels
        self.column_count = len(labels) + edge_type.channels
        self._label_ids = {label: index for index, label in enumerate(labels)}

    def extract_values(self, edges: Edges) -> tuple[np.ndarray, np.ndarray]:
        """Return the label id of each edge, -1 for a missing or unknown label, and its feature vector."""
        label_ids = np.full(len(edges), -1)
        if edges.label is not None:
            label_ids[:] = [
                -1 if name is None else self._label_ids.get(str(name), -1) for name in edges.label
            ]
        return label_ids, np.zeros((len(edges), self.channels)) if edges.attr is None else edges.attr

    def build_columns(self, label_ids: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        """Return the `[num_edges, column_count]` matrix for the result of `extract_values`."""
        return np.hstack([label_ids[:, None] == np.arange(len(self.labels)), vectors], dtype=np.float32)

    def encode_edges(self, edges: Edges) -> Edges:
        """Return `edges` with the encoded columns as `attr`."""
        attr = self.build_columns(*self.extract_values(edges))
        return Edges(edges.source, edges.target, edges.weight, attr=attr)


def collect_labels(edge_type: EdgeType, documents: EncodedDocuments) -> list[str]:
    """Return the sorted distinct labels that `edge_type` gives the edges of `documents`."""
    labels: set[str] = set()
    for index, document in enumerate(documents if edge_type.labelled else ()):
        with documents.annotate_errors(edge_type, index):
            labels.update(str(label) for label in edge_type.get_labels(document) if label is not None)
            if len(labels) > MAX_LABELS:
                raise InputError(
                    f"The edges exceed the limit of {MAX_LABELS:,} labels: merge the rare labels, "
                    "or drop all labels, as spans:FIELD:unlabelled does."
                )
    return sorted(labels)


class EdgeStore:
    """The edges of one edge type for all `documents`, at 8 bytes per edge plus any weight and features.

    The arrays are memory-mapped from `directory` and computed if absent. With None they stay in memory.

    Attributes:
        virtual_counts: The number of virtual nodes of each document, or None if the edge type adds none.
        span_counts: The number of arcs passed to `Edges.from_spans` that match no tokens, and of all arcs.
    """

    def __init__(
        self,
        edge_type: EdgeType,
        encoder: EdgeAttrEncoder,
        documents: EncodedDocuments,
        directory: Path | None,
    ) -> None:
        self.edge_type = edge_type
        self.encoder = encoder
        self.arrays = store_arrays(directory, _DTYPES, partial(self._write_documents, documents))
        self.span_counts = self.arrays["counts"][-2:].tolist()
        counts = np.array(self.arrays["counts"][:-2]).reshape(-1, 1 + len(get_type_names(edge_type)))
        self.virtual_counts = counts[:, 0] if has_virtual_nodes(edge_type) else None
        self._edge_counts = counts[:, 1:]  # [documents, type names]
        self._edge_starts = self._edge_counts.cumsum().reshape(self._edge_counts.shape) - self._edge_counts

    def gather_edges(
        self, indices: np.ndarray, ptr: np.ndarray, lengths: np.ndarray, first_virtual: np.ndarray
    ) -> list[list[Edges]]:
        """Return the edges of the documents `indices` for each type name, with batch-level node indices.

        Args:
            indices: The documents of the batch.
            ptr: The node boundaries of these documents in the batch.
            lengths: The number of tokens of each document.
            first_virtual: Each document's first virtual node of this edge type.
        """
        edge_lists = []
        for starts, counts in zip(self._edge_starts[indices].T, self._edge_counts[indices].T, strict=True):
            rows = concatenate_ranges(starts, counts)
            local_nodes = np.ascontiguousarray(self.arrays["nodes"].reshape(-1, 2).take(rows, axis=0).T)
            nodes = local_nodes + ptr[:-1].repeat(counts)
            if self.virtual_counts is not None:
                virtual_offsets = (first_virtual - ptr[:-1] - lengths).repeat(counts)
                nodes += (local_nodes >= lengths.repeat(counts)) * virtual_offsets
            if local_nodes.min(initial=0) == Edges.PASSAGE:
                nodes = np.where(local_nodes == Edges.PASSAGE, (ptr[1:] - 1).repeat(counts), nodes)
            edges = Edges(
                nodes[0], nodes[1], self.arrays["weight"][rows] if self.edge_type.weighted else None
            )
            if self.encoder.column_count:
                vectors = self.arrays["attr"].reshape(len(self.arrays["label"]), self.encoder.channels)
                edges.attr = self.encoder.build_columns(self.arrays["label"][rows], vectors[rows])
            edge_lists.append([edges])
        return edge_lists

    def _write_documents(self, documents: EncodedDocuments, append: Append) -> None:
        edge_type = self.edge_type
        validator = SpanValidator()
        for index, document in enumerate(documents):
            with documents.annotate_errors(edge_type, index):
                virtual_count = check_integer(edge_type.num_virtual_nodes(document), "num_virtual_nodes")
                edge_lists = group_edges(edge_type, edge_type(document))
                all_parts = [edges for parts in edge_lists for edges in parts]
                self._write_edges(expand_directions(all_parts), len(document), virtual_count, append)
            usages = [edges.span_usage for edges in all_parts if edges.span_usage]
            validator.add_usages(usages, document.text, documents.corpus.get_row_number(index))
            edge_counts = [sum(len(e) * (2 if e.both_ways else 1) for e in parts) for parts in edge_lists]
            append("counts", [virtual_count, *edge_counts])
        append("counts", validator.validate_offsets(f"edge type {get_type_names(edge_type)[0]!r}"))

    def _write_edges(self, parts: list[Edges], token_count: int, virtual_count: int, append: Append) -> None:
        if not parts:
            return
        nodes = np.concatenate([e.source for e in parts] + [e.target for e in parts])
        is_invalid = (nodes.view(np.uint64) >= token_count + virtual_count) & (nodes != Edges.PASSAGE)
        if is_invalid.any():
            raise InputError(
                f"Node {nodes[is_invalid][0]} is out of range for {token_count} tokens and {virtual_count} "
                "virtual nodes. The PASSAGE node is Edges.PASSAGE."
            )
        append("nodes", nodes.reshape(2, -1).T)
        for edges in parts:
            if self.edge_type.weighted:
                append("weight", np.ones(len(edges)) if edges.weight is None else edges.weight)
            if self.encoder.column_count:
                label_ids, vectors = self.encoder.extract_values(edges)
                append("label", label_ids)
                append("attr", vectors.ravel())
