"""The model of the graph estimators."""

import copy
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
import torch_geometric.nn.conv
import xxhash

from pyg_textgnn.estimators.model import TextModel
from pyg_textgnn.features.base import Arrays, TrainingTexts
from pyg_textgnn.features.length import LogLength
from pyg_textgnn.features.nodes import Mark, NodeFeatures, WordPositions
from pyg_textgnn.features.pairs import CrossedStatistics, PairFeatures
from pyg_textgnn.features.target_encoding import PairStatistics, WordStatistics
from pyg_textgnn.features.word_vectors import WordVectors
from pyg_textgnn.graph import TextGraphDataset, TextToGraph
from pyg_textgnn.graph.plugins import get_type_names, is_built_in
from pyg_textgnn.labels.target import ClassTarget
from pyg_textgnn.nn import TextGNN
from pyg_textgnn.nn.memory import estimate_training_bytes
from pyg_textgnn.nn.readout import get_readout_class
from pyg_textgnn.settings import GraphSettings, presets
from pyg_textgnn.text import TokenizedCorpus
from pyg_textgnn.utils.batching import BatchSource
from pyg_textgnn.utils.device import get_free_memory
from pyg_textgnn.utils.errors import InputError, Option, SweepError

if TYPE_CHECKING:
    from pyg_textgnn.explain import AttributionAdapter
    from pyg_textgnn.training.data import TrainingData

CUSTOM_EDGES_KEY = "code of the edge types"
FINGERPRINT_DOCUMENT_COUNT = 100  # The edges of this many documents identify custom edge types.
MEMORY_CHECK_MIN_TOKENS = 100_000  # A shorter document fits in the memory of any machine.
MEMORY_SAMPLE_TOKENS = 10_000


class GraphModel(TextModel):
    """A :class:`TextGNN` with the :class:`TextToGraph` that builds its input graphs."""

    settings_class = GraphSettings
    network_class: ClassVar[type[TextGNN]] = TextGNN
    settings: GraphSettings
    network: TextGNN

    def configure(self, fixed_names: Collection[str]) -> None:
        settings = self.settings
        if settings.text_pairs:
            values = presets.TEXT_PAIRS | {"edges": (*(settings.edges or ()), presets.TEXT_PAIR_EDGE_TYPE)}
            vars(settings).update({name: value for name, value in values.items() if name not in fixed_names})
        windowing: dict[str, Any] = {"window": settings.window, "stride": settings.stride}
        self.to_graph = TextToGraph(settings.edges or (), self.tokenizer, settings.merge_words, **windowing)
        is_current = not settings.legacy_preprocessing
        options = {"missing_indicators": is_current, "private": is_current and bool(settings.private_numbers)}
        self._create_sources(NodeFeatures(settings.features or (), self.to_graph, **options))

        # Adapt the preset to the edge types and node features.
        names = self.to_graph.edge_type_names
        if "initial_gains" not in fixed_names:
            gains = settings.initial_gains or {}
            settings.initial_gains = {name: gain for name, gain in gains.items() if name in names}
        if "sweep" not in fixed_names:
            settings.sweep = [name for name in settings.sweep or () if name in names and settings.can_sweep]
        if settings.num_steps is None:
            settings.num_steps = presets.choose_num_steps(
                self.to_graph.num_virtual_types, bool(settings.text_pairs)
            )
        if "lexical" not in fixed_names and self.node_features.num_marks:
            settings.lexical = (
                False  # The linear model ignores marks, so it cannot tell a text's spans apart.
            )

        self._fixed_names = set(fixed_names)

        super().configure(fixed_names)
        if isinstance(settings.readout, str):
            get_readout_class(settings.readout)
        self._get_layer_kwargs()  # Raises for unknown layer and edge type names.

    def adapt_network_size(self, data: "TrainingData") -> None:
        settings = self.settings
        # A custom module may be built for the preset's width.
        is_custom = settings.conv is not None or not isinstance(settings.readout, str)
        if settings.preset != "default" or "hidden_channels" in self._fixed_names or is_custom:
            return
        if settings.encoder or settings.text_pairs or not isinstance(data.target, ClassTarget):
            return
        token_count = int(data.corpus.lengths[data.train].sum())
        if presets.allows_narrow_network(token_count, len(data.target.classes)):
            if "batch_size" not in self._fixed_names:
                settings.batch_size = presets.choose_batch_size(len(data.train), token_count, is_narrow=True)
            settings.hidden_channels = presets.NARROW_CHANNELS
            if settings.readout == "sharp_attention":
                settings.attention_heads = settings.attention_heads or presets.NARROW_ATTENTION_HEADS

    def fit_features(self, data: "TrainingData", device: torch.device, dtype: torch.dtype) -> TrainingTexts:
        training = super().fit_features(data, device, dtype)
        if self.settings.readout == "passage" and not self._has_passage_edges(training.corpus):
            raise InputError(
                "the readout reads PASSAGE, but no edge leads to it: add passage to ", Option("edges")
            )
        self._check_memory(training.corpus, device)
        return training

    def make_dataset(self, corpus: TokenizedCorpus, y: Any = None, folds: Any = None) -> TextGraphDataset:
        """Return the graphs of `corpus`. With `folds`, they use out-of-fold target encodings."""
        folds = folds if self.settings.word_statistics or self.settings.pair_statistics else None
        return TextGraphDataset(corpus, self.to_graph, y, cache=corpus.cache, folds=folds)

    def make_batch_source(self, corpus: TokenizedCorpus, folds: np.ndarray | None = None) -> BatchSource:
        dataset = self.make_dataset(corpus, folds=folds)
        sizes = corpus.lengths if self.to_graph.window is None else dataset.num_nodes
        return BatchSource(sizes, dataset.collate)

    def create_attribution_adapter(self, corpus: TokenizedCorpus) -> "AttributionAdapter":
        from pyg_textgnn.explain import GraphAdapter

        dataset = self.make_dataset(corpus)
        return GraphAdapter(corpus, self.network, dataset, dataset.collate(slice(None)))

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        try:
            yield
        except SweepError as error:
            raise SweepError.for_edge_type(
                error.edge_type, self.to_graph.edge_type_names[error.edge_type]
            ) from None

    def supports_threads(self) -> bool:
        settings = self.settings
        return (
            self.network.classify.weight.is_cpu
            and not (settings.encoder or settings.tokenizer)
            and self.network.supports_padding()  # No custom module and no hook.
            and all(map(is_built_in, self.to_graph.edge_types))
            and all(type(feature) is Mark for feature in self.node_features.features)
        )

    def get_mark_fields(self) -> list[str]:
        return [feature.field for feature in self.node_features.features if isinstance(feature, Mark)]

    def get_plugins(self) -> dict[str, list[Any]]:
        return {"edges": list(self.to_graph.edge_types), "features": list(self.node_features.features)}

    def get_plugin_specs(self) -> dict[str, list[Any]]:
        return {"edges": self.to_graph.edges, "features": self.node_features.specs}

    def compute_fingerprints(self, corpus: TokenizedCorpus) -> dict[str, str]:
        fingerprints = super().compute_fingerprints(corpus)
        if not all(map(is_built_in, self.to_graph.edge_types)):
            fingerprints[CUSTOM_EDGES_KEY] = xxhash.xxh3_128_hexdigest(b"".join(self.sample_edges(corpus)))
        return fingerprints

    def sample_edges(self, corpus: TokenizedCorpus, use_windows: bool = True) -> list[bytes]:
        """Return the edge tensors of the first documents of `corpus`, as bytes."""
        to_graph = copy.copy(self.to_graph)
        if not use_windows:
            to_graph.windowing = None
        sample = to_graph.build_graphs(corpus.select(slice(FINGERPRINT_DOCUMENT_COUNT)))
        batch = sample.collate(np.arange(len(sample.corpus)))
        return [tensor.numpy().tobytes() for name, tensor in batch.items() if name.startswith("edge_")]

    def get_preprocessing_state(self) -> tuple[dict[str, Any], Arrays]:
        state, arrays = self.to_graph.get_state()
        return {"graph": state}, arrays

    def load_preprocessing_state(self, state: dict[str, Any], arrays: Arrays, code: Mapping) -> None:
        edges = code.get("edges", ())
        self.to_graph = TextToGraph.from_state(state["graph"], arrays, edges, code.get("tokenizer"))
        self.tokenizer = self.to_graph.tokenizer
        self._create_sources(NodeFeatures((), self.to_graph, code.get("features", ())))

    def _diagnose_overflow(self) -> tuple[object, ...]:
        weighted = (
            name for item in self.to_graph.edge_types if item.weighted for name in get_type_names(item)
        )
        if names := [name for name in weighted if name in (self.settings.sweep or ())]:
            cause = (
                f"the weights of the edge type {names[0]!r} are multiplied along each chain, and overflowed: "
            )
            return cause, "keep their magnitude at most 1, or remove that type from ", Option("sweep")
        return super()._diagnose_overflow()

    def _create_sources(self, node_features: NodeFeatures) -> None:
        """Add the feature sources. Their order matters: each may read the attributes of earlier ones."""
        self.node_features = node_features
        if self.settings.word_statistics:
            self.sources.append(WordStatistics())
        if self.settings.pair_statistics:
            self.sources.append(CrossedStatistics() if self.settings.text_pairs else PairStatistics())
        self.sources.append(node_features)
        if self.settings.positions:
            self.sources.append(WordPositions(node_features))
        if self.settings.text_pairs:
            self.sources.append(PairFeatures())
        if self.settings.log_length:
            self.sources.append(LogLength())
        # These sources add nothing to a batch.
        unused = (
            WordVectors,
            WordStatistics,
            *(() if self.settings.features else (NodeFeatures, WordPositions)),
        )
        self.to_graph.sources = [source for source in self.sources if not isinstance(source, unused)]

    def _fit_preprocessing(self, training: TrainingTexts) -> None:
        self.to_graph.fit(training.corpus, training.vocabulary, private=bool(self.settings.private_numbers))

    def _create_network(self, num_outputs: int, **source_kwargs: Any) -> TextGNN:
        names = ["hidden_channels", "num_steps", "share_steps", "readout", "attention_heads", "backend"]
        names += ["dropout", "input_dropout", "state_dropout"]
        return self.network_class(
            self.to_graph.num_words,
            num_outputs,
            self.to_graph.num_edge_types,
            self.to_graph.num_virtual_types,
            edge_channels=self.to_graph.edge_channels,
            **{name: getattr(self.settings, name) for name in names},
            **self._get_layer_kwargs(),
            **source_kwargs,
        )

    def _get_layer_kwargs(self) -> dict[str, Any]:
        settings = self.settings
        if settings.conv is not None:
            return {"conv": _resolve_conv(settings.conv)}
        gains = settings.initial_gains or {}
        initial_gains = np.ones(self.to_graph.num_edge_types)
        initial_gains[self._get_edge_type_ids("initial_gains", gains)] = list(gains.values())
        return {
            "aggr": settings.aggr,
            "type_weights": settings.type_weights,
            "update_bias": settings.update_bias,
            "initial_gains": initial_gains.tolist(),
            "sweep": sorted(set(self._get_edge_type_ids("sweep", settings.sweep or ()))),
        }

    def _get_edge_type_ids(self, setting: str, names: Iterable[str]) -> list[int]:
        known = self.to_graph.edge_type_names
        if unknown := [name for name in names if name not in known]:
            raise InputError(
                Option(setting), f" names {unknown[0]!r}, but the edge types are {', '.join(known)}"
            )
        return list(map(known.index, names))

    def _check_memory(self, corpus: TokenizedCorpus, device: torch.device) -> None:
        """Raise if the longest document does not fit in memory, as extrapolated from a prefix of it."""
        longest = corpus.select([int(corpus.lengths.argmax())])
        token_count = int(longest.lengths[0])
        if token_count < MEMORY_CHECK_MIN_TOKENS:
            return
        prefix = longest.split_windows(MEMORY_SAMPLE_TOKENS, MEMORY_SAMPLE_TOKENS)[0].select([0])
        graph = self.to_graph.build_graphs(prefix).get_graph(0)
        size = (count * token_count // MEMORY_SAMPLE_TOKENS for count in (graph.num_nodes, graph.num_edges))
        required_bytes = estimate_training_bytes(self.network, *size)
        free_bytes = get_free_memory(device)
        if required_bytes > free_bytes:
            raise InputError(
                f"training on row {longest.rows[0]} (counting from 0), with {token_count:,} tokens, requires "
                f"about {required_bytes / 1e9:.1f} GB, and {free_bytes / 1e9:.1f} GB are free: "
                "split it, or set ",
                Option("max_tokens", int(0.8 * token_count * free_bytes / required_bytes)),
            )

    def _has_passage_edges(self, corpus: TokenizedCorpus) -> bool:
        """Return whether PASSAGE has an incoming edge in any of the first 1,000 non-empty documents."""
        rows = np.flatnonzero(corpus.lengths)[:1000]
        graphs = (self.to_graph.build_graphs(corpus.select([row])).get_graph(0) for row in rows)
        return any((graph.edge_index[1] == graph.num_nodes - 1).any() for graph in graphs)


def _resolve_conv(conv: Any) -> Callable[..., torch.nn.Module]:
    factory: Any = getattr(torch_geometric.nn.conv, conv, None) if isinstance(conv, str) else conv
    is_unknown = isinstance(conv, str) and not isinstance(factory, type)
    if is_unknown or isinstance(factory, torch.nn.Module):
        expected = "a class or factory function, or a name in torch_geometric.nn.conv such as GATConv"
        raise InputError(Option("conv"), f" must be {expected}, not {conv!r:.60}")
    return factory
