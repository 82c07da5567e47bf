"""Conversion of a text to a PyG graph."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Protocol, cast

import numpy as np
from torch_geometric.data import Data

from pyg_textgnn.graph.collation import BatchTransform, CorpusGraphs, Windowing, unbatch_graph
from pyg_textgnn.graph.edge_store import EdgeAttrEncoder, collect_labels
from pyg_textgnn.graph.edge_type import EDGE_TYPES, EdgeSpec, EdgeType, has_virtual_nodes, validate_edge_count
from pyg_textgnn.graph.plugins import (
    Arrays,
    EncodedDocuments,
    get_type_names,
    normalize_specs,
    parse_arguments,
    save_plugin,
)
from pyg_textgnn.text import Record, TokenizedCorpus, Tokenizer, Vocabulary
from pyg_textgnn.text.tokenizer import SplitFunction
from pyg_textgnn.utils.errors import InputError, Option
from pyg_textgnn.utils.validation import check_integer


class BatchTransformFactory(Protocol):
    """A source of graph attributes, such as a `pyg_textgnn.features.FeatureSource`."""

    def make_batch_transform(self, graphs: CorpusGraphs) -> BatchTransform | None:
        """Return the transform that adds the attributes to batches of `graphs`, or None."""


class TextToGraph:
    """Converts a document to a PyG `Data` with typed edges.

    The nodes are the words, then the virtual nodes of each edge type in order, then PASSAGE. A graph has:

    - `x` of shape `[num_nodes]`: a word's vocabulary id, or `num_words + k` for a virtual node of type `k`.
      PASSAGE has type 0.
    - `edge_index` of shape `[2, num_edges]`, and `edge_type` of shape `[num_edges]`.
    - `edge_weight` of shape `[num_edges]`, if an edge type is weighted.
    - `edge_attr` of shape `[num_edges, edge_channels]`, if an edge type has labels or feature vectors.

    Args:
        edges: Specs such as `"window:3"`, :class:`EdgeType` classes or instances, or functions of a document.
        tokenizer: A `Tokenizer`, or a function from a text to its tokens.
        merge_words: Whether each distinct word of a document gets one node, in order of first occurrence.
        min_count: The minimum frequency of a vocabulary word in the training texts.
        window: The number of tokens per sliding window. A document's graph is then the disjoint union of its
            windows. Each window ends with a PASSAGE node, which the boolean attribute `is_passage` marks.
        stride: The distance between the starts of windows. Defaults to three quarters of `window`.

    Attributes:
        sources: Fitted feature sources, which add attributes to every graph. :meth:`get_state` omits them.

    Raises:
        InputError: If an edge type is unknown, or `window` or `stride` is invalid.
    """

    def __init__(
        self,
        edges: EdgeSpec | Iterable[EdgeSpec] = ("sequential", "passage"),
        tokenizer: Tokenizer | SplitFunction | None = None,
        merge_words: bool = False,
        min_count: int = 2,
        *,
        window: int | None = None,
        stride: int | None = None,
    ) -> None:
        self.edges = normalize_specs(edges)
        self.tokenizer = tokenizer if isinstance(tokenizer, Tokenizer) else Tokenizer(split=tokenizer)
        self.merge_words = merge_words
        self.min_count = min_count
        self.windowing = None
        if window is not None:
            window = check_integer(window, Option("window"), 1)
            stride = max(1, window * 3 // 4) if stride is None else stride
            self.windowing = Windowing(window, check_integer(stride, Option("stride"), 1, window))
        elif stride is not None:
            raise InputError(
                Option("stride"), " is the distance between windows: set ", Option("window"), "."
            )
        self.sources: list[BatchTransformFactory] = []
        self.edge_types = list(map(EDGE_TYPES.create_plugin, self.edges))
        _validate_unique_names(self.edge_types)
        self.edge_encoders = list(map(EdgeAttrEncoder, self.edge_types))
        self._logged_warnings: set[tuple[str, ...]] = set()
        self._arguments = list(map(parse_arguments, self.edges))
        self._has_explicit_tokenizer = tokenizer is not None
        self._vocabulary: Vocabulary | None = None

    def fit(
        self,
        records: Iterable[Record] | TokenizedCorpus,
        vocabulary: Vocabulary | None = None,
        *,
        private: bool = False,
    ) -> "TextToGraph":
        """Build the vocabulary and fit the edge types.

        Args:
            records: The training documents. The tokenizer of a corpus is adopted unless one was passed.
            vocabulary: A vocabulary to use instead of building one.
            private: Whether to drop the tokens with digits, and the PMI word pairs, that occur in only one
                group of near-duplicate documents.

        Returns:
            This instance.
        """
        if isinstance(records, TokenizedCorpus) and not self._has_explicit_tokenizer:
            self.tokenizer = cast(Tokenizer, records.tokenizer)
        corpus = self.encode(records)
        if vocabulary is None:
            vocabulary = Vocabulary.build(corpus, self.min_count, private_numbers=private)
        edge_types = list(map(EDGE_TYPES.create_plugin, self.edges))
        documents = EncodedDocuments(corpus, vocabulary, private)
        max_length = int(corpus.lengths.max(initial=0))
        for edge_type in edge_types:
            validate_edge_count(edge_type, min(max_length, self.window or max_length))
            edge_type.fit(documents)
        _validate_unique_names(edge_types)  # `fit` may set `names`.
        self.edge_encoders = [EdgeAttrEncoder(each, collect_labels(each, documents)) for each in edge_types]
        self.edge_types = edge_types
        self._vocabulary = vocabulary
        self._logged_warnings = set()
        return self

    def __call__(self, record: Record) -> Data:
        """Return the graph of `record`, with the attributes that `sources` add."""
        graphs = self.build_graphs([record])
        add_features = self.make_batch_transform(graphs)
        batch = graphs.collate(np.arange(1))
        add_features(batch, np.arange(1))
        return unbatch_graph(batch)

    def build_graphs(
        self, records: Iterable[Record] | TokenizedCorpus, cache: Path | None = None
    ) -> CorpusGraphs:
        """Return the graph structure of `records` without node features. The edge types run lazily.

        Args:
            records: Texts, mappings, or a `TokenizedCorpus`.
            cache: The directory for tokens and edges, or None to keep them in memory.
        """
        return CorpusGraphs(
            self.encode(records, cache),
            self.vocabulary,
            self.edge_types,
            self.edge_encoders,
            self.merge_words,
            self.windowing,
            cache,
            self._logged_warnings,
        )

    def make_batch_transform(self, graphs: CorpusGraphs) -> BatchTransform:
        """Compute the edges and features of `graphs`, and return the transform that applies all `sources`."""
        graphs.compute_edges()
        transforms = [source.make_batch_transform(graphs) for source in self.sources]
        return partial(_apply_transforms, list(filter(None, transforms)))

    def encode(self, records: Iterable[Record] | TokenizedCorpus, cache: Any = None) -> TokenizedCorpus:
        """Tokenize `records` unless they are tokenized.

        Args:
            records: Texts, mappings, or a `TokenizedCorpus`.
            cache: The directory for the tokens, or None to keep them in memory.

        Returns:
            The tokenized corpus.

        Raises:
            InputError: If `records` was tokenized with other settings, apart from truncation.
        """
        if not isinstance(records, TokenizedCorpus):
            return self.tokenizer.encode(records, cache)
        ignored = {"max_tokens": None, "keep": None, "pairs": None}
        if self.tokenizer is not records.tokenizer and (
            self.tokenizer.get_state() | ignored != records.tokenizer.get_state() | ignored
        ):
            raise InputError("The corpus comes from another tokenizer: use to_graph.tokenizer.encode.")
        return records

    @property
    def vocabulary(self) -> Vocabulary:
        """The fitted vocabulary."""
        if self._vocabulary is None:
            raise InputError("This TextToGraph is not fitted: call fit(texts) first.")
        return self._vocabulary

    @property
    def window(self) -> int | None:
        """The number of tokens per window, or None."""
        return self.windowing.size if self.windowing else None

    @property
    def stride(self) -> int | None:
        """The distance between the starts of windows, or None."""
        return self.windowing.stride if self.windowing else None

    @property
    def edge_type_names(self) -> list[str]:
        """The name of each id in `edge_type`."""
        return [name for edge_type in self.edge_types for name in get_type_names(edge_type)]

    @property
    def num_edge_types(self) -> int:
        """The number of ids in `edge_type`."""
        return len(self.edge_type_names)

    @property
    def num_words(self) -> int:
        """The size of the vocabulary, including the unknown word."""
        return len(self.vocabulary)

    @property
    def virtual_type_names(self) -> list[str]:
        """The name of the edge type that adds each type of virtual node. The first entry is `"passage"`."""
        return ["passage", *(edge_type.name for edge_type in self.edge_types if has_virtual_nodes(edge_type))]

    @property
    def num_virtual_types(self) -> int:
        """The number of virtual node types, including PASSAGE."""
        return len(self.virtual_type_names)

    @property
    def edge_channels(self) -> int:
        """The number of columns of `edge_attr`, or 0 if the graphs have none."""
        return sum(encoder.column_count for encoder in self.edge_encoders)

    def get_state(self) -> tuple[dict[str, Any], Arrays]:
        """Return the JSON state and the named arrays that :meth:`from_state` needs. They contain no code."""
        arrays: Arrays = {}
        return {
            "tokenizer": self.tokenizer.get_state(),
            "merge_words": bool(self.merge_words),
            "min_count": int(self.min_count),
            "window": self.window,
            "stride": self.stride,
            "edge_types": list(map(partial(save_plugin, arrays=arrays), self.edge_types, self._arguments)),
            "edge_labels": [encoder.labels for encoder in self.edge_encoders],
            "edge_type_names": self.edge_type_names,
            "num_virtual_types": self.num_virtual_types,
            "words": self.vocabulary.words,
        }, arrays

    @classmethod
    def from_state(
        cls,
        state: Mapping[str, Any],
        arrays: Arrays,
        edges: EdgeSpec | Iterable[EdgeSpec] = (),
        split: SplitFunction | None = None,
    ) -> "TextToGraph":
        """Restore a fitted instance.

        Args:
            state: The JSON state from :meth:`get_state`.
            arrays: The arrays from :meth:`get_state`.
            edges: The custom edge types that are not registered.
            split: The custom tokenizer function, if one was used.

        Returns:
            The instance, without `sources`.

        Raises:
            InputError: If an edge type is missing, or its types differ from the saved ones.
        """
        tokenizer = Tokenizer.from_state(state["tokenizer"], split)
        to_graph = cls(
            (), tokenizer, **{k: state[k] for k in ("merge_words", "min_count", "window", "stride")}
        )
        specs = normalize_specs(edges)
        to_graph.edge_types = [EDGE_TYPES.load_plugin(saved, arrays, specs) for saved in state["edge_types"]]
        to_graph.edge_encoders = list(map(EdgeAttrEncoder, to_graph.edge_types, state["edge_labels"]))
        to_graph.edges = list(to_graph.edge_types)
        to_graph._arguments = [saved["arguments"] for saved in state["edge_types"]]
        to_graph._vocabulary = Vocabulary(state["words"])
        for key in ("edge_type_names", "num_virtual_types"):
            if getattr(to_graph, key) != state[key]:
                raise InputError(
                    f"The model was trained with {key} = {state[key]}, but its edge types now produce "
                    f"{getattr(to_graph, key)}: supply the code that it was trained with."
                )
        return to_graph

    def __repr__(self) -> str:
        return f"TextToGraph(edges={self.edge_type_names}, merge_words={self.merge_words})"


def _validate_unique_names(edge_types: list[EdgeType]) -> None:
    names = [name for edge_type in edge_types for name in get_type_names(edge_type)]
    if duplicates := [name for name in names if names.count(name) > 1]:
        raise InputError(f"Two edge types are named {duplicates[0]!r}: remove or rename one.")


def _apply_transforms(transforms: Sequence[BatchTransform], batch: Data, documents: np.ndarray) -> None:
    for transform in transforms:
        transform(batch, documents)
