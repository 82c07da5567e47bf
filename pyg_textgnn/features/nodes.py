"""The feature sources that encode node features and word positions."""

import json
import logging
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any, cast

import numpy as np
import torch
import xxhash
from torch_geometric.data import Data

from pyg_textgnn.features.base import FeatureSource, SavedSource, TrainingTexts
from pyg_textgnn.features.node_feature import (
    KINDS,
    NODE_FEATURES,
    FeatureSpec,
    Field,
    Mark,
    NodeFeature,
    SpanValues,
    TransformFeature,
    register_node_feature,
)
from pyg_textgnn.features.node_store import NodeStore
from pyg_textgnn.graph import EdgeSpec, TextToGraph
from pyg_textgnn.graph.checks import SAMPLE_TEXTS, call_plugin, check_graphs
from pyg_textgnn.graph.collation import BatchTransform, CorpusGraphs, compute_group_means
from pyg_textgnn.graph.plugins import (
    Arrays,
    EncodedDocuments,
    get_type_names,
    normalize_specs,
    parse_arguments,
    save_plugin,
)
from pyg_textgnn.text import Record, TokenizedCorpus
from pyg_textgnn.text.corpus import has_digit
from pyg_textgnn.utils.errors import InputError, Option, format_values

__all__ = [
    "NODE_FEATURES",
    "FeatureSpec",
    "Field",
    "Mark",
    "NodeFeature",
    "NodeFeatures",
    "SpanValues",
    "WordPositions",
    "check_node_feature",
    "register_node_feature",
]

logger = logging.getLogger("pyg_textgnn")

MAX_Z_SCORE = 10  # Clipping keeps an outlier from dominating a node's other inputs.
PROXIMITY_SCALE = 4  # The distance in tokens over which the proximity to a mark decays by a factor of e.
_CHUNK_ROWS = 1 << 16


@dataclass
class FeatureEncoding:
    """The fitted encoding of one node feature: a category vocabulary, or standardization statistics.

    Attributes:
        categories: The training categories. Any other category is encoded as missing.
        mean: The mean of each channel.
        deviation: The standard deviation of each channel.
        missing_channels: The channels that get a missing-value indicator. None imputes 0 before
            standardization, as in models that were saved without this key.
    """

    categories: list[str] = field(default_factory=list)
    mean: list[float] = field(default_factory=list)
    deviation: list[float] = field(default_factory=list)
    missing_channels: list[int] | None = None

    @classmethod
    def from_store(cls, store: NodeStore, missing_indicators: bool, private: bool) -> "FeatureEncoding":
        """Fit the encoding on the training values. See :class:`NodeFeatures` for the options."""
        if not store.channels:
            is_shared = store.count_groups() > 1 if private else [True] * len(store.categories)
            pairs = zip(store.categories, is_shared, strict=True)
            categories = sorted(category for category, shared in pairs if shared or not has_digit(category))
            return cls(categories, missing_channels=[] if missing_indicators else None)
        chunks = np.split(store.rows, range(_CHUNK_ROWS, len(store.rows), _CHUNK_ROWS))
        present_counts = sum((~np.isnan(chunk)).sum(axis=0) for chunk in chunks)
        counts = np.maximum(present_counts, 1) if missing_indicators else store.node_count
        mean: Any = sum(np.nansum(chunk, axis=0, dtype=np.float64) for chunk in chunks) / counts
        squares = sum(np.nansum((chunk - mean) ** 2, axis=0) for chunk in chunks)
        deviation = np.sqrt((squares + (counts - present_counts) * mean**2) / counts)
        deviation[deviation <= 1e-6 * np.abs(mean)] = 1  # A constant channel is not scaled.
        missing_channels = np.flatnonzero(present_counts < store.node_count).tolist()
        return cls([], mean.tolist(), deviation.tolist(), missing_channels if missing_indicators else None)

    def validate_store(self, name: str, store: NodeStore) -> None:
        """Raise an `InputError` if the values of the feature `name` differ in kind or size from training."""
        expected = _describe_values(self.categories, len(self.mean))
        actual = _describe_values(store.categories, store.channels)
        if expected and actual and expected != actual:
            raise InputError(f"The node feature {name!r} returned {expected} in training, but now {actual}.")

    def encode_numbers(self, store: NodeStore, batch: Data, documents: np.ndarray) -> np.ndarray:
        """Return the z-scores and missing-value indicators of each node, averaged over merged tokens."""
        nodes, numbers = store.gather_values(batch, documents, np.full(len(self.mean), np.nan, np.float32))
        is_missing = np.isnan(numbers)
        numbers = np.where(is_missing, 0 if self.missing_channels is None else self.mean, numbers)
        z_scores = ((numbers - self.mean) / self.deviation).clip(-MAX_Z_SCORE, MAX_Z_SCORE)
        columns = np.hstack([z_scores, is_missing[:, self.missing_channels or []]], dtype=np.float32)
        return compute_group_means(columns, nodes, len(batch.x))


def _describe_values(categories: list[str], channels: int) -> str | None:
    return f"numbers of size {channels}" if channels else "categories" if categories else None


def _encode_mark(store: NodeStore, batch: Data, documents: np.ndarray) -> np.ndarray:
    nodes, values = store.gather_values(batch, documents, np.zeros(1))
    column = np.zeros((len(batch.x), 1), np.float32)
    column[nodes[values[:, 0] > 0]] = 1
    return column


def _encode_categories(store: NodeStore, ids: np.ndarray, batch: Data, documents: np.ndarray) -> np.ndarray:
    """Return the category id of each node. `ids` maps `store.categories`, and its last entry is 0."""
    nodes, indices = store.gather_values(batch, documents, np.array(-1))
    is_known = ids[indices] > 0
    # A merged word node takes the first known category of its tokens.
    nodes, first_indices = np.unique(nodes[is_known], return_index=True)
    column = np.zeros((len(batch.x), 1), np.int64)
    column[nodes, 0] = ids[indices[is_known][first_indices]]
    return column


def _append_columns(encoders: list[tuple[str, Any]], batch: Data, documents: np.ndarray) -> None:
    """Append the result of each `(attribute name, encoder)` pair to that attribute of `batch`."""
    for key, encode in encoders:
        columns = torch.from_numpy(encode(batch, documents))
        batch[key] = torch.cat([batch[key], columns], dim=1) if key in batch else columns


class NodeFeatures(FeatureSource):
    """Adds the values of node features to graphs. Append a fitted instance to `to_graph.sources`.

    Graphs get `node_attr` of shape `[num_nodes, node_channels]` for numbers, `node_category` of shape
    `[num_nodes, num_categorical_features]` for categories, and `mark` of shape `[num_nodes, num_marks]`.

    Args:
        specs: Specs such as `"mark:aspect"`, functions, :class:`NodeFeature` classes or instances, or PyG
            transforms.
        to_graph: The converter that builds the graphs. It must be fitted before :meth:`learn` is called.
        supplied: The unregistered custom features that :meth:`load_state` needs.
        missing_indicators: Whether missing numbers are excluded from the statistics and get an indicator.
            With False, a missing number is 0 before standardization.
        private: Whether to drop the categories with a digit that occur in only one group of near-duplicates.

    Raises:
        InputError: If a spec is invalid, or two features have the same name and arguments.
    """

    name = "nodes"

    def __init__(
        self,
        specs: FeatureSpec | Iterable[FeatureSpec],
        to_graph: TextToGraph,
        supplied: FeatureSpec | Iterable[FeatureSpec] = (),
        *,
        missing_indicators: bool = True,
        private: bool = False,
    ) -> None:
        self.specs = normalize_specs(specs)
        self.to_graph = to_graph
        self.missing_indicators = missing_indicators
        self.private = private
        self.features = self._create_features()
        self._supplied_specs = normalize_specs(supplied)
        self._arguments = list(map(parse_arguments, self.specs))
        self._encodings: list[FeatureEncoding] | None = None
        self._training_stores: list[NodeStore] = []
        self._digest = ""

    @property
    def num_marks(self) -> int:
        """The number of features of kind `"mark"`."""
        return sum(feature.kind == "mark" for feature in self.features)

    @property
    def encodings(self) -> list[FeatureEncoding]:
        """The fitted encoding of each feature."""
        if self._encodings is None:
            raise InputError("These NodeFeatures are not fitted: call learn(texts) first.")
        return self._encodings

    def learn(self, records: Iterable[Record] | TokenizedCorpus) -> "NodeFeatures":
        """Fit the features and their encodings. No labels are needed.

        Args:
            records: The training documents.

        Returns:
            This instance.
        """
        corpus = self.to_graph.encode(records)
        graphs = self.to_graph.build_graphs(corpus, corpus.cache)
        self.features = self._create_features()
        for feature in self.features:
            feature.fit(EncodedDocuments(corpus, graphs.vocabulary))
        stores = self._create_stores(graphs)
        self._encodings = [
            FeatureEncoding.from_store(s, self.missing_indicators, self.private) for s in stores
        ]
        digest = xxhash.xxh3_128()
        for feature, store, encoding in zip(self.features, stores, self._encodings, strict=True):
            for chunk in np.split(store.rows, range(_CHUNK_ROWS, len(store.rows), _CHUNK_ROWS)):
                digest.update(np.nan_to_num(chunk).data)
            if not (
                encoding.categories or encoding.missing_channels or (store.channels and store.rows.any())
            ):
                reason = "no category that several documents share" if store.categories else "no value"
                logger.warning(f"The node feature {get_type_names(feature)[0]!r} has {reason} in training.")
        self._digest = digest.hexdigest()
        # Memoize the values: the next dataset is usually of this corpus, and a feature may be slow.
        self._training_stores = stores if corpus is records else []
        return self

    def fit(self, training: TrainingTexts) -> None:
        self.learn(training.corpus)

    def network_options(self) -> dict[str, Any]:
        """Return the `node_channels`, `num_categories` and `num_marks` arguments of `TextGNN`."""
        numeric = [e for f, e in zip(self.features, self.encodings, strict=True) if f.kind != "mark"]
        category_count = sum(len(encoding.categories) for encoding in self.encodings)
        return {
            "node_channels": sum(len(e.mean) + len(e.missing_channels or ()) for e in numeric),
            "num_categories": category_count + 1 if category_count else 0,  # Id 0 is the missing category.
            "num_marks": self.num_marks,
        }

    def make_batch_transform(self, graphs: CorpusGraphs) -> BatchTransform | None:
        stores = self._training_stores
        if stores and stores[0].graphs.corpus is graphs.corpus:
            self._training_stores = []
        else:
            stores = self._create_stores(graphs)
        encoders: list[tuple[str, Any]] = []
        first_id = 1
        for feature, encoding, store in zip(self.features, self.encodings, stores, strict=True):
            encoding.validate_store(get_type_names(feature)[0], store)
            if feature.kind == "mark":
                encoders.append(("mark", partial(_encode_mark, store)))
            elif encoding.mean:
                encoders.append(("node_attr", partial(encoding.encode_numbers, store)))
            elif encoding.categories:
                ids = {category: index for index, category in enumerate(encoding.categories, first_id)}
                store_ids = np.array([*(ids.get(category, 0) for category in store.categories), 0])
                encoders.append(("node_category", partial(_encode_categories, store, store_ids)))
                first_id += len(ids)
        return partial(_append_columns, encoders) if encoders else None

    def release_training_state(self, network: torch.nn.Module) -> None:
        self._training_stores = []

    def compute_fingerprints(self) -> dict[str, str]:
        return {"values of the node features": self._digest} if self.features else {}

    def get_state(self) -> tuple[dict[str, Any], Arrays]:
        arrays: Arrays = {}
        features = list(map(partial(save_plugin, arrays=arrays), self.features, self._arguments))
        return {"features": features, "encodings": list(map(asdict, self.encodings))}, arrays

    def load_state(self, saved: SavedSource) -> None:
        entries = saved.state["features"]
        self.features = [NODE_FEATURES.load_plugin(e, saved.arrays, self._supplied_specs) for e in entries]
        for feature, entry in zip(self.features, entries, strict=True):
            if get_type_names(feature) != entry["names"]:
                raise InputError(
                    f"The model was trained with the node feature {entry['names'][0]}, but was given "
                    f"{get_type_names(feature)[0]}: supply the one that it was trained with."
                )
        self._arguments = [entry["arguments"] for entry in entries]
        # For refitting. Only string specs, such as "shape:1" and "shape:2", distinguish uses of one feature.
        self.specs = [
            ":".join(map(str, [feature.name, *arguments])) if arguments else feature
            for feature, arguments in zip(self.features, self._arguments, strict=True)
        ]
        self._encodings = [FeatureEncoding(**encoding) for encoding in saved.state["encodings"]]
        self.missing_indicators = all(encoding.missing_channels is not None for encoding in self._encodings)

    def _create_stores(self, graphs: CorpusGraphs) -> list[NodeStore]:
        type_names = self.to_graph.virtual_type_names
        virtual_types = [None if f.nodes == "tokens" else type_names.index(f.nodes) for f in self.features]
        pairs = zip(self.features, virtual_types, strict=True)
        return [NodeStore(feature, graphs, index) for feature, index in pairs]

    def _create_features(self) -> list[NodeFeature]:
        features = list(map(NODE_FEATURES.create_plugin, self.specs))
        node_types = ["tokens", *self.to_graph.virtual_type_names]
        keys = []
        for feature, spec in zip(features, self.specs, strict=True):
            name = get_type_names(feature)[0]
            if feature.kind not in (None, *KINDS):
                raise InputError(
                    f"The kind of the node feature {name!r} must be one of {format_values(KINDS)}, "
                    f"not {feature.kind!r}."
                )
            if feature.nodes not in node_types:
                raise InputError(
                    f"The node feature {name!r} has nodes={feature.nodes!r}, but the graphs have only "
                    f"{format_values(node_types)}: add the edge type that creates these nodes to ",
                    Option("edges"),
                    ".",
                )
            if isinstance(feature, TransformFeature) and (feature.kind or feature.nodes != "tokens"):
                raise InputError(f"The transform {name} gives numbers to all nodes: omit kind and nodes.")
            keys.append((name, parse_arguments(spec) or []))
            if keys.count(keys[-1]) > 1:  # Loading could not distinguish them.
                raise InputError(f"Two node features are named {name!r}: remove or rename one.")
        return features


class WordPositions(FeatureSource):
    """The position of each word in its document or window, and relative to each mark of `nodes`.

    The network computes the absolute positions from the node order.
    """

    name = "positions"

    def __init__(self, nodes: NodeFeatures) -> None:
        self.nodes = nodes

    def network_options(self) -> dict[str, Any]:
        return {"positions": True, "node_channels": 2 * self.nodes.num_marks}

    def make_batch_transform(self, graphs: CorpusGraphs) -> BatchTransform | None:
        encoder = partial(_encode_mark_distances, len(graphs.vocabulary))
        return partial(_append_columns, [("node_attr", encoder)]) if self.nodes.num_marks else None


def _encode_mark_distances(passage_id: int, batch: Data, documents: np.ndarray) -> np.ndarray:
    """Return, for each mark, the proximity and side of its nearest token, or zeros in a window without it."""
    ids = batch.x.numpy()
    window_indices = np.append(0, (ids[:-1] == passage_id).cumsum())
    # The gap between windows ensures that a mark in another window is never the nearest.
    positions = np.arange(len(ids)) + 2 * len(ids) * window_indices
    columns = []
    for mark in batch.mark.numpy().T:
        mark_positions = np.concatenate([[-np.inf], positions[mark > 0], [np.inf]])
        next_indices = np.searchsorted(mark_positions, positions)
        from_previous = positions - mark_positions[next_indices - 1]
        from_next = positions - mark_positions[next_indices]
        distance = np.where(from_previous <= -from_next, from_previous, from_next)
        is_valid = (np.abs(distance) < len(ids)) & (ids < passage_id)
        proximity = 2 * np.exp(-np.abs(distance).clip(max=20 * PROXIMITY_SCALE) / PROXIMITY_SCALE)
        columns += [proximity * is_valid, np.sign(distance) * is_valid]
    return np.stack(columns, axis=1, dtype=np.float32)


def check_node_feature(
    feature: FeatureSpec,
    records: Iterable[Record] | None = None,
    edges: Iterable[EdgeSpec] = ("sequential", "passage", "sentence"),
) -> None:
    """Test that `feature` satisfies the contract of node features.

    It must return one value of one kind per node. The values must be deterministic, independent of other
    documents, and unchanged by batching, copying and saving, including with truncation, windows and merged
    words.

    Args:
        feature: Any value that `features=` accepts.
        records: The test documents. The default texts include empty, one-token and Chinese ones.
        edges: The edge types of the graphs, including the one whose virtual nodes the feature describes.

    Raises:
        AssertionError: If the values violate the contract.
        InputError: If the feature returns invalid values.
    """
    records = list(SAMPLE_TEXTS if records is None else records)
    edges = list(edges)

    def fit_to_graph(**options: Any) -> TextToGraph:
        to_graph = TextToGraph(edges, **options).fit(records)
        to_graph.sources.append(NodeFeatures([feature], to_graph).learn(records))
        return to_graph

    def reload_to_graph(to_graph: TextToGraph) -> TextToGraph:
        loaded = TextToGraph.from_state(*to_graph.get_state(), edges)
        state, arrays = cast(NodeFeatures, to_graph.sources[0]).get_state()
        source = NodeFeatures((), loaded, supplied=[feature])
        source.load_state(SavedSource(json.loads(json.dumps(state)), arrays, {}, None))
        loaded.sources.append(source)
        return loaded

    to_graph = fit_to_graph()
    (plugin,) = cast(NodeFeatures, to_graph.sources[0]).features
    for record in () if isinstance(plugin, TransformFeature) else records:
        call_plugin(plugin, to_graph, record)
    check_graphs(fit_to_graph, reload_to_graph, records, "values")
