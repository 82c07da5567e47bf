"""Vectorized construction of the batched graph of any documents of a corpus."""

import logging
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch_geometric.data import Batch, Data

from pyg_textgnn.graph.edge_store import EdgeAttrEncoder, EdgeStore
from pyg_textgnn.graph.edge_type import (
    Edges,
    EdgeType,
    PositionalEdgeType,
    Positions,
    expand_directions,
    group_edges,
    has_virtual_nodes,
    validate_edge_count,
)
from pyg_textgnn.graph.edges.sentence import Sentence, SentenceStore
from pyg_textgnn.graph.plugins import (
    DocumentPlugin,
    EncodedDocuments,
    compute_plugin_key,
    get_type_names,
    is_overridden,
)
from pyg_textgnn.text import TokenizedCorpus, Vocabulary
from pyg_textgnn.utils.arrays import concatenate_ranges
from pyg_textgnn.utils.errors import InputError, Option
from pyg_textgnn.utils.hashing import compute_fingerprint, format_cache_warning, make_temporary_key

logger = logging.getLogger("pyg_textgnn")

# The windows of a document may total MAX_OVERLAP times its length, or MIN_TOKEN_BUDGET tokens if greater.
MAX_OVERLAP = 100
MIN_TOKEN_BUDGET = 1_000_000

# Adds attributes to a batch in place, given the indices of its documents.
BatchTransform = Callable[[Data, np.ndarray], None]


class TextGraphBatch(Batch):
    """A PyG `Batch` whose edges are sorted by type, so that the edges of a document are not contiguous."""

    def get_example(self, idx: int) -> Data:
        """Return the graph of document `idx`, with the current attributes of the batch."""
        index = range(self.num_graphs)[idx]
        graph_ids = torch.arange(self.num_graphs, device=self.batch.device)
        # The document of each row, for the attributes whose length is ambiguous.
        document_ids = dict.fromkeys(("y", "fold", "subword_totals"), graph_ids)
        document_ids |= dict.fromkeys(("features", "subword_span"), self.batch[self.position >= 0])
        if "subword_id" in self:
            document_ids["subword_id"] = graph_ids.repeat_interleave(self.subword_totals[:, 0])
        if "span_size" in self:
            document_ids["span_node_index"] = self.batch[self.span_node_index]
            span_ids = document_ids["span_node_index"][self.span_size.cumsum(0) - 1]
            document_ids |= dict.fromkeys(("span_size", "span_attr", "span_shift", "y"), span_ids)
        edge_ids = self.batch[self.edge_index[0]]
        graph = Data(edge_index=self.edge_index[:, edge_ids == index] - self.ptr[index])
        for key, value in self.items():
            if key in ("batch", "ptr", "edge_index"):
                continue
            candidates = [edge_ids] if key.startswith("edge_") else [self.batch, graph_ids, edge_ids]
            candidates = [document_ids[key]] if key in document_ids else candidates
            ids = next((ids for ids in candidates if getattr(value, "shape", ())[:1] == ids.shape), None)
            graph[key] = value if ids is None else value[ids == index]
        if "span_size" in self:
            graph.span_node_index = graph.span_node_index - self.ptr[index]
        return graph


# Bypass PyG's metaclass, which creates a class and inspects a signature on each call.
_create_batch = partial(type.__call__, type(TextGraphBatch()))


class Windowing(NamedTuple):
    """Sliding windows of `size` tokens that start `stride` tokens apart."""

    size: int
    stride: int

    def split_corpus(self, corpus: TokenizedCorpus) -> tuple[TokenizedCorpus, np.ndarray]:
        """Return all windows, and `ptr` such that document i has the windows `ptr[i]:ptr[i + 1]`."""
        max_length = int(corpus.lengths.max(initial=0))
        token_count = (max_length - self.size) // self.stride * self.size
        if token_count > max(MIN_TOKEN_BUDGET, MAX_OVERLAP * max_length):
            raise InputError(
                f"The windows of a document of {max_length:,} tokens would contain {token_count:,} tokens, "
                f"above the limit of {MAX_OVERLAP} times its length: use ",
                Option("stride", -(-self.size // MAX_OVERLAP)),
                " or more.",
            )
        return corpus.split_windows(self.size, self.stride)


class CorpusGraphs:
    """The graph structure of a corpus, without node features. `TextToGraph.build_graphs` creates it.

    Attributes:
        corpus: The complete documents.
        windows: The inputs of the edge types: the windows of all documents, or the documents themselves.
        window_ptr: Document i has the windows `window_ptr[i]:window_ptr[i + 1]`.
        cache: The directory for results that are computed once per corpus, or None to keep them in memory.
        logged_warnings: The keys of the warnings that were logged for this or an earlier corpus.
    """

    def __init__(
        self,
        corpus: TokenizedCorpus,
        vocabulary: Vocabulary,
        edge_types: Sequence[EdgeType],
        encoders: Sequence[EdgeAttrEncoder],
        merge_words: bool,
        windowing: Windowing | None,
        cache: Path | None,
        logged_warnings: set[tuple[str, ...]],
    ) -> None:
        self.corpus = corpus
        self.vocabulary = vocabulary
        self.edge_types = edge_types
        self.encoders = encoders
        self.merge_words = merge_words
        self.cache = cache
        self.logged_warnings = logged_warnings
        self.has_windows = windowing is not None
        self.windows = corpus
        self.window_ptr: np.ndarray = np.arange(len(corpus) + 1)
        if windowing is not None:
            self.windows, self.window_ptr = windowing.split_corpus(corpus)
        for edge_type in edge_types:
            validate_edge_count(edge_type, int(self.windows.lengths.max(initial=0)))
        self.encoded_windows = EncodedDocuments(self.windows, vocabulary)

    def compute_edges(self) -> None:
        """Run the content-dependent edge types now, so that an invalid record is reported before batching."""
        for source in self._edge_sources:
            if isinstance(source, EdgeStore):
                self.warn_unmatched_spans(source.edge_type, "arcs", *source.span_counts)

    @cached_property
    def virtual_counts(self) -> list[np.ndarray]:
        """The number of nodes per window for each virtual node type. PASSAGE is the first type."""
        counts = [source.virtual_counts for source in self._edge_sources if not isinstance(source, EdgeType)]
        return [np.ones(len(self.windows), np.int64), *(array for array in counts if array is not None)]

    @cached_property
    def fingerprint(self) -> str | None:
        """A digest of all inputs of these graphs, or None if an edge type has no cache key."""
        keys = list(map(compute_plugin_key, self.edge_types))
        if None in keys:
            return None
        labels = [encoder.labels for encoder in self.encoders]
        return compute_fingerprint(self.encoded_windows.fingerprint, keys, labels, self.merge_words)

    def get_cache_directory(
        self, prefix: str, plugin: DocumentPlugin, compute_input_keys: Callable[[], list[Any]]
    ) -> Path | None:
        """Return the directory for the results of `plugin`, or None to keep them in memory.

        `compute_input_keys` returns the fingerprints of the plugin's inputs. It is called only if needed.
        """
        if self.cache is None:
            return None
        if key := make_temporary_key(self.cache):
            return self.cache / f"{prefix}-{key}"
        if (key := compute_plugin_key(plugin)) is None:
            description = f"The {plugin.plugin_kind} {plugin.name!r}"
            self._warn_once(("cache", description), format_cache_warning(description))
            return None
        keys = compute_input_keys()
        return None if None in keys else self.cache / f"{prefix}-{compute_fingerprint(key, keys)}"

    def warn_unmatched_spans(
        self, plugin: DocumentPlugin, item_name: str, unmatched_count: int, total_count: int
    ) -> None:
        """Log, once per plugin, how many of its spans or arcs overlap no token."""
        description = f"{item_name} of the {plugin.plugin_kind} {get_type_names(plugin)[0]!r}"
        if unmatched_count:
            self._warn_once(
                ("spans", description),
                f"{unmatched_count:,} of {total_count:,} {description} are dropped: a span overlaps no "
                "token, as after truncation, or the spans of an arc are in different windows.",
            )

    def count_nodes(self) -> np.ndarray:
        """Return the number of nodes of each document, summed over its windows."""
        word_counts = self.windows.lengths
        if self.merge_words:
            word_counts = np.concatenate(list(map(_count_distinct_words, self.windows.iter_chunks())))
        return np.diff(_counts_to_ptr(word_counts + self._total_virtual_counts)[self.window_ptr])

    def get_window_indices(self, documents: np.ndarray) -> np.ndarray:
        """Return the indices in `windows` of the windows of `documents`, in order."""
        starts = self.window_ptr[documents]
        return concatenate_ranges(starts, self.window_ptr[documents + 1] - starts)

    def collate(self, documents: np.ndarray) -> Batch:
        """Return the disjoint union of the graphs of `documents`, with `batch`, `ptr` and `position`."""
        arrays = self.build_window_arrays(self.get_window_indices(documents))
        if self.has_windows:
            arrays["is_passage"] = arrays["x"] == len(self.vocabulary)
            window_counts = self.window_ptr[documents + 1] - self.window_ptr[documents]
            arrays["ptr"] = arrays["ptr"][_counts_to_ptr(window_counts)]
        arrays["batch"] = np.arange(len(documents)).repeat(np.diff(arrays["ptr"]))
        return _create_batch(**{key: torch.from_numpy(array) for key, array in arrays.items()})

    def get_graph(self, index: int) -> Data:
        """Return the graph of document `index`."""
        return unbatch_graph(self.collate(np.array([index])))

    def build_window_arrays(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        """Return the attributes of the disjoint union of the windows `indices`, with `ptr` by window."""
        lengths = self.windows.lengths[indices]
        ptr = _counts_to_ptr(lengths + self._total_virtual_counts[indices])
        next_virtual = ptr[:-1] + lengths

        # Each token gets a node. Repeated words are merged afterwards.
        token_nodes = concatenate_ranges(ptr[:-1], lengths)
        token_positions = self.windows.get_positions(indices)
        word_ids = self.windows.word_ids[token_positions]
        x = np.full(ptr[-1], len(self.vocabulary))
        x[token_nodes] = self.encoded_windows.vocabulary_ids[word_ids]
        position = np.full(ptr[-1], -1)
        position[token_nodes] = token_positions

        remaining = (next_virtual - 1).repeat(lengths) - token_nodes
        if self.windows.pair_starts is not None:
            texts = self.windows.select(indices).split_sides()
            remaining = (texts.starts + texts.lengths - 1).repeat(texts.lengths) - token_positions
        tokens = Positions(token_nodes, remaining, (ptr[1:] - 1).repeat(lengths))
        edge_lists: list[list[Edges]] = []  # Indexed by type id.
        virtual_id = len(self.vocabulary)
        for source, encoder in zip(self._edge_sources, self.encoders, strict=True):
            if isinstance(source, PositionalEdgeType):
                for parts in map(expand_directions, group_edges(source, source.link(tokens))):
                    edge_lists.append(
                        list(map(encoder.encode_edges, parts)) if encoder.column_count else parts
                    )
                continue
            edge_lists += source.gather_edges(indices, ptr, lengths, next_virtual)
            if source.virtual_counts is not None:
                virtual_id += 1
                x[concatenate_ranges(next_virtual, source.virtual_counts[indices])] = virtual_id
                next_virtual = next_virtual + source.virtual_counts[indices]

        if self.merge_words:
            representative = np.arange(len(x))
            representative[token_nodes] = token_nodes[_find_first_occurrences(word_ids, lengths)]
            is_kept = representative == np.arange(len(x))
            new_indices = _counts_to_ptr(is_kept)
            node_map = new_indices[representative]
            edge_lists = [[_coalesce_edges(parts, node_map)] if parts else [] for parts in edge_lists]
            x = x[is_kept]
            position = position[is_kept]
            ptr = new_indices[ptr]
        return {"x": x, **self._concatenate_edges(edge_lists), "ptr": ptr, "position": position}

    @cached_property
    def _edge_sources(self) -> list[PositionalEdgeType | EdgeStore | SentenceStore]:
        return list(map(self._create_edge_source, self.edge_types, self.encoders))

    @cached_property
    def _total_virtual_counts(self) -> np.ndarray:
        return np.sum(self.virtual_counts, axis=0)

    def _create_edge_source(self, edge_type: EdgeType, encoder: EdgeAttrEncoder) -> Any:
        # A subclass of a positional edge type that overrides __call__ may read the document.
        if not is_overridden(edge_type, "__call__", PositionalEdgeType) and not has_virtual_nodes(edge_type):
            return edge_type
        windows = self.encoded_windows
        if type(edge_type) is Sentence:
            directory = self.get_cache_directory("sentences", edge_type, lambda: [self.windows.fingerprint])
            return SentenceStore(self.windows, directory)
        directory = self.get_cache_directory(
            "edges", edge_type, lambda: [windows.fingerprint, encoder.labels]
        )
        return EdgeStore(edge_type, encoder, windows, directory)

    def _warn_once(self, key: tuple[str, ...], message: str) -> None:
        if key not in self.logged_warnings:
            self.logged_warnings.add(key)
            logger.warning(message)

    def _concatenate_edges(self, edge_lists: list[list[Edges]]) -> dict[str, np.ndarray]:
        counts = [sum(map(len, parts)) for parts in edge_lists]
        arrays = {
            "edge_index": np.empty((2, sum(counts)), np.int64),
            "edge_type": np.arange(len(edge_lists)).repeat(counts),
        }
        if any(edge_type.weighted for edge_type in self.edge_types):
            arrays["edge_weight"] = np.ones(sum(counts), np.float32)
        first_columns = []  # Indexed by type id. The type names of one edge type share its columns.
        column_count = 0
        for edge_type, encoder in zip(self.edge_types, self.encoders, strict=True):
            first_columns += [column_count] * len(get_type_names(edge_type))
            column_count += encoder.column_count
        if column_count:
            arrays["edge_attr"] = np.zeros((sum(counts), column_count), np.float32)
        rows = slice(0, 0)
        for parts, column in zip(edge_lists, first_columns, strict=True):
            for edges in parts:
                rows = slice(rows.stop, rows.stop + len(edges))
                arrays["edge_index"][0, rows] = edges.source
                arrays["edge_index"][1, rows] = edges.target
                if edges.weight is not None:
                    arrays["edge_weight"][rows] = edges.weight
                if edges.attr is not None:
                    arrays["edge_attr"][rows, column : column + edges.attr.shape[1]] = edges.attr
        return arrays


def unbatch_graph(batch: Batch, keep_position: bool = False) -> Data:
    """Convert a batch of one document to a `Data` that PyG can batch with others."""
    excluded_keys = ("batch", "ptr") if keep_position else ("batch", "ptr", "position")
    return Data(**{key: value for key, value in batch.items() if key not in excluded_keys})


def get_token_nodes(windows: TokenizedCorpus, word_nodes: np.ndarray, merge_words: bool) -> np.ndarray:
    """Return the node of each token of `windows`, given the indices of the word nodes of their batch."""
    if not merge_words:
        return word_nodes
    first_occurrences = _find_first_occurrences(windows.word_ids[windows.get_positions()], windows.lengths)
    return word_nodes[np.unique(first_occurrences, return_inverse=True)[1]]


def compute_group_means(rows: np.ndarray, group_ids: np.ndarray, group_count: int) -> np.ndarray:
    """Return the float32 mean of the `rows` of each group, and 0 for an empty group."""
    sums = np.zeros((group_count, rows.shape[1]), np.float32)
    np.add.at(sums, group_ids, rows)
    return sums / np.bincount(group_ids, minlength=group_count).clip(min=1)[:, None].astype(np.float32)


def _counts_to_ptr(counts: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], counts.cumsum()])


def _find_first_occurrences(word_ids: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return, for each token of concatenated documents, its word's first index in the same document."""
    keys = (np.arange(len(lengths)) << 32).repeat(lengths) | word_ids
    _, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return first_indices[inverse]


def _count_distinct_words(corpus: TokenizedCorpus) -> np.ndarray:
    first_occurrences = _find_first_occurrences(corpus.word_ids[corpus.get_positions()], corpus.lengths)
    is_first = first_occurrences == np.arange(len(first_occurrences))
    return np.diff(_counts_to_ptr(is_first)[_counts_to_ptr(corpus.lengths)])


def _coalesce_edges(parts: list[Edges], node_map: np.ndarray) -> Edges:
    """Replace each node `i` with `node_map[i]`, and merge duplicate edges by averaging their values."""
    keys = np.concatenate([node_map[edges.source] << 32 | node_map[edges.target] for edges in parts])
    attrs = [edges.attr for edges in parts if edges.attr is not None]  # Either all parts have one or none.
    is_weighted = any(edges.weight is not None for edges in parts)
    weight = attr = None
    if attrs or is_weighted:
        keys, inverse = np.unique(keys, return_inverse=True)
    else:
        keys.sort()  # Several times faster than np.unique, which hashes.
        keys = keys[np.diff(keys, prepend=-1) != 0]
    if is_weighted:
        weights = np.concatenate([np.ones(len(e)) if e.weight is None else e.weight for e in parts])
        weight = np.bincount(inverse, weights) / np.bincount(inverse)
    if attrs:
        attr = compute_group_means(np.concatenate(attrs), inverse, len(keys))
    return Edges(keys >> 32, keys & 0xFFFFFFFF, weight, attr=attr)
