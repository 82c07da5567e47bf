"""The settings of the graph network."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pyg_textgnn.settings import constraints, presets
from pyg_textgnn.settings.base import Settings
from pyg_textgnn.settings.constraints import BOOLEAN, LENGTH, PLUGINS, require_choice, require_integer
from pyg_textgnn.settings.spec import define_setting
from pyg_textgnn.utils.errors import Option

# Settings that may hold a callable, of which a saved model stores only the name.
CODE_SETTINGS = ("tokenizer", "conv", "readout")
# Arguments of TypedGGNNConv, which do not apply to a custom `conv`.
LAYER_SETTINGS = ("aggr", "type_weights", "initial_gains", "update_bias", "sweep")


@dataclass(eq=False, repr=False)
class GraphSettings(Settings):
    """The settings of the estimators that use :class:`TextGNN`."""

    preset: str = define_setting(
        require_choice(*presets.GRAPH),
        "The values of unset settings. default is the most accurate; passage is the basic GGNN baseline.",
        "default",
        kw_only=False,
    )

    # Graph construction
    edges: Sequence[Any] | None = define_setting(
        PLUGINS,
        "The edge types of the document graph, such as sequential or window:3. Replaces the preset's.",
    )
    window: int | None = define_setting(
        LENGTH, "Split each document into sliding windows of this many tokens, and average their embeddings."
    )
    stride: int | None = define_setting(
        LENGTH, "The number of tokens between window starts. By default, three quarters of the window."
    )
    merge_words: bool = define_setting(
        BOOLEAN, "Create one node per distinct word of a document, instead of one per token.", False
    )

    # Node features
    features: Sequence[Any] | None = define_setting(
        PLUGINS, "Additional node features, such as mark:aspect (a span flag) or field:pos (token values)."
    )
    word_statistics: bool | None = define_setting(
        BOOLEAN, "Add each word's inverse document frequency and out-of-fold target encoding as features."
    )
    pair_statistics: bool | None = define_setting(
        BOOLEAN, "Add the target encoding of the bigram that ends at each token.", legacy_default=False
    )
    refit_statistics: bool | None = define_setting(
        BOOLEAN,
        "After validation, count the target encodings again with the documents that were held out.",
        legacy_default=False,
    )
    positions: bool | None = define_setting(
        BOOLEAN, "Add each token's position in the document, and relative to marked spans, as features."
    )
    log_length: bool | None = define_setting(
        BOOLEAN, "Add the logarithm of the document's token count as a feature. On by default for regression."
    )
    state_dropout: float | None = define_setting(
        constraints.FRACTION, "The dropout rate of the initial node states.", legacy_default=0.0
    )

    # Message passing
    num_steps: int | None = define_setting(require_integer(0, 256), "The number of message passing steps.")
    sweep: Sequence[str] | None = define_setting(
        constraints.NAMES,
        "Edge types aggregated by a gated linear recurrence (scan), which crosses a whole chain in one step.",
        legacy_default=(),
    )
    aggr: str = define_setting(
        require_choice("mean", "sum", "max"), "The aggregation of a node's messages, per edge type.", "mean"
    )
    type_weights: str = define_setting(
        require_choice("matrix", "scalar"), "The learned message transform of each edge type.", "matrix"
    )
    initial_gains: Mapping[str, float] | None = define_setting(
        constraints.NUMBER_MAPPING, "The initial message scale by edge type name. Other types start at 1."
    )
    update_bias: float | None = define_setting(
        constraints.NUMBER,
        "Added to the initial bias of the GRU update gate. Above 0, nodes keep more state.",
    )
    share_steps: bool = define_setting(BOOLEAN, "Share weights between message passing steps.", False)
    conv: str | Callable[..., Any] | None = define_setting(
        constraints.NAME_OR_CALLABLE,
        "A layer to use instead of the gated one: a PyG name such as GATConv, a class, or a factory function "
        "that takes the number of channels.",
    )
    backend: str = define_setting(
        require_choice("torch", "scatter"),
        "The aggregation back end. scatter requires the torch-scatter package.",
        "torch",
        runtime_only=True,
    )

    # Output
    readout: Any = define_setting(
        constraints.NAME_OR_CALLABLE,
        "The pooling of node states into a document embedding: sharp_attention, attention, passage (the "
        "document node's states), a PyG aggregation, or a custom module.",
    )
    attention_heads: int | None = define_setting(
        require_integer(1, 4096),
        "The number of softmaxes in the readout sharp_attention. Unset, it is hidden_channels.",
    )
    lexical: bool | None = define_setting(
        BOOLEAN, "Ensemble the network with a linear model of words, bigrams and character n-grams."
    )

    @property
    def can_sweep(self) -> bool:
        """Whether the layer and the graph support a scan along chains of edges."""
        return self.conv is None and not self.merge_words

    def get_preset_values(self) -> dict[str, Any]:
        values = self._preset | super().get_preset_values()
        values["pair_statistics"] &= self._supports_pair_statistics
        needs_passage = self.readout == "passage" or "passage" in (self.initial_gains or ())
        if needs_passage and "passage" not in values["edges"]:
            values["edges"] = (*values["edges"], "passage")
        return values

    def validate_combinations(self) -> None:
        super().validate_combinations()
        if self.conv is not None:
            for name in LAYER_SETTINGS:
                self._reject(name, " configures the layer that ", Option("conv"), " replaces: set only one")
        if (self.readout or self._preset["readout"]) != "sharp_attention":
            self._reject("attention_heads", " requires ", Option("readout", "sharp_attention"))
        unmerged = Option("merge_words", False)
        if self.pair_statistics and not self._supports_pair_statistics:
            self._reject("pair_statistics", " requires ", Option("word_statistics", True), " and ", unmerged)
        if self.merge_words:
            self._reject("sweep", " requires at most one predecessor per node, and therefore ", unmerged)

    def find_unused_settings(self) -> Iterator[tuple[str, str]]:
        yield from super().find_unused_settings()
        if self.num_steps == 0:
            for name in (*LAYER_SETTINGS, "conv", "backend"):
                yield name, "num_steps is 0"
            if not self.features:  # A node feature, such as a random walk encoding, can read the edges.
                yield "edges", "num_steps is 0"
        if not (self.word_statistics or self.pair_statistics):
            yield "refit_statistics", "there are no target encodings"
        if self.num_steps in (0, 1):
            yield "share_steps", "num_steps is below 2"
        if self.sweep and isinstance(self.edges, list | tuple) and all(e in self.sweep for e in self.edges):
            for name in ("aggr", "backend"):
                yield name, "every edge type is in sweep"
        if self.conv is not None:
            yield "backend", "conv is set"

    def get_warnings(self, resolved: Settings) -> Iterator[str]:
        yield from super().get_warnings(resolved)
        if self.sweep is None and self._preset["sweep"] and not self.can_sweep:
            cause = "merge_words" if self.conv is None else "conv"
            yield f"the preset's sweeps are ordinary messages here, because {cause} is set"

    @property
    def _preset(self) -> dict[str, Any]:
        return presets.GRAPH[self.preset or "default"]

    @property
    def _supports_pair_statistics(self) -> bool:
        enabled = self._preset["word_statistics"] if self.word_statistics is None else self.word_statistics
        return bool(enabled) and not self.merge_words
