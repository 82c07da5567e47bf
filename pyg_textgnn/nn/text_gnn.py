import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Embedding, Linear, ModuleList
from torch_geometric.data import Data

from pyg_textgnn import ops
from pyg_textgnn.nn.batch import GraphBatch
from pyg_textgnn.nn.conv_adapter import ResidualStep
from pyg_textgnn.nn.node_embedding import NodeEmbedding, check_width, resolve_in_channels
from pyg_textgnn.nn.readout import READOUTS, ReadoutLike, make_readout
from pyg_textgnn.nn.typed_ggnn_conv import AGGREGATIONS, TypedGGNNConv
from pyg_textgnn.utils.errors import InputError, Option


class TextGNN(NodeEmbedding):
    """Classifies the graphs of :class:`TextToGraph`: embedding, GGNN steps, readout, one linear layer.

    The defaults are the network of the preset `passage`.

    Args:
        num_words: The size of the vocabulary. Higher ids are virtual node types, PASSAGE first.
        out_channels: The number of classes.
        num_edge_types: The number of edge types.
        num_virtual_types: The number of virtual node types. Each has a learned initial state.
        in_channels: The size of a word's embedding. By default that of the `Embedding` given, or else 300.
        hidden_channels: The size of a node's state.
        num_steps: The number of message passing steps.
        embedding: `"random"` for a trainable table, a `torch.nn.Embedding` to use (frozen or not), or None
            if batches provide `features`, one row of `in_channels` for each word node.
        encoder: A module in place of the embedding: `encoder(batch)` gives what `features` would hold.
        word_statistics: Target encodings `(tables, words, channels)` to add to the embeddings. A document
            reads the table that its `fold` names, or table 0. Words past the table read row 0. Table 0
            includes the labels of all training documents, so training on it is refused.
        pair_statistics: The same for pairs of words. The batch's `pair` gives each node's row.
        positions: Whether a word's initial state also depends on its position in the graph.
        node_channels: The width of the batch's `node_attr`, numbers that add to a node's initial state.
        num_categories: The number of ids in the batch's `node_category`. Each adds a learned vector to the
            node's initial state, except 0, which is none.
        num_marks: The width of the batch's `mark`, which is 1 at the nodes of a marked span. A mark adds a
            learned vector to their initial states, and the mean of their last states to the readout.
        edge_channels: The width of the batch's `edge_attr`.
        sweep: The ids of the edge types that use a gated scan. See :class:`TypedGGNNConv`.
        readout: `"passage"`, `"attention"`, `"sharp_attention"`, a PyG aggregation or its name, or your own
            module, class or function of `channels`. A module is copied, reinitialized, and called as
            `readout(x, index, dim_size=graphs)` with the words' last states and the graph of each. To read
            other nodes or earlier steps, subclass :class:`Readout`.
        attention_heads: The number of softmaxes in `"sharp_attention"`, by default `hidden_channels`.
        dropout: Dropout of the document vector.
        input_dropout: Dropout of the embeddings. Within a batch, equal words share a mask.
        state_dropout: Dropout of the nodes' initial states.
        share_steps: Whether all steps use the same weights.
        conv: Another PyG layer to use, such as `GATConv`. See :class:`ResidualStep`.
        backend: See :class:`TypedAdjacency`.
        **conv_options: Passed to :class:`TypedGGNNConv`.
    """

    def __init__(
        self,
        num_words: int,
        out_channels: int,
        num_edge_types: int = 2,
        num_virtual_types: int = 1,
        *,
        in_channels: int | None = None,
        hidden_channels: int = 128,
        num_steps: int = 3,
        embedding: Embedding | str | None = "random",
        encoder: torch.nn.Module | None = None,
        word_statistics: Tensor | None = None,
        pair_statistics: Tensor | None = None,
        positions: bool = False,
        node_channels: int = 0,
        num_categories: int = 0,
        num_marks: int = 0,
        edge_channels: int = 0,
        sweep: Sequence[int] = (),
        readout: ReadoutLike = "passage",
        attention_heads: int | None = None,
        dropout: float = 0.5,
        input_dropout: float = 0.0,
        state_dropout: float = 0.0,
        share_steps: bool = False,
        conv: Callable[..., torch.nn.Module] | None = None,
        backend: str = "torch",
        **conv_options: Any,
    ) -> None:
        super().__init__(
            num_words,
            num_virtual_types,
            resolve_in_channels(in_channels, embedding, encoder),
            hidden_channels,
            embedding if encoder is None else None,
            word_statistics,
            pair_statistics,
            positions,
            node_channels,
            num_categories,
            num_marks,
            input_dropout,
            state_dropout,
        )
        self.num_steps = num_steps
        self.edge_channels = edge_channels
        self.dropout = dropout
        self.backend = backend

        if len(sweep):
            conv_options["sweep"] = sweep
        if conv is not None and conv_options:
            raise InputError(
                f"{', '.join(conv_options)} would go to TypedGGNNConv, which ",
                Option("conv"),
                " replaces: check the spelling, or set your layer's options in a function that makes it",
            )

        def make_step() -> torch.nn.Module:
            if conv is not None:
                return ResidualStep(conv, hidden_channels, num_edge_types, edge_channels)
            return TypedGGNNConv(hidden_channels, num_edge_types, edge_channels=edge_channels, **conv_options)

        if num_steps == 0 and conv is None:
            with torch.device("meta"):
                make_step()  # No step is kept, but a misspelt option is still refused.
        self.convs: Any = ModuleList(
            make_step() for _ in range(min(num_steps, 1) if share_steps else num_steps)
        )
        self.readout = make_readout(readout, hidden_channels, num_steps, attention_heads)
        self.classify = Linear(self.readout.out_channels + num_marks * hidden_channels, out_channels)
        self.encoder = encoder
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Reinitialize all weights, except those of an embedding or an encoder that was passed in."""
        super().reset_parameters()
        for module in (*self.convs, self.readout, self.classify):
            module.reset_parameters()

    @property
    def reads_words(self) -> bool:
        """Whether any node other than PASSAGE is read after the last step."""
        return self.readout.reads_words or self.num_marks > 0

    def prepare(self, data: Data | GraphBatch) -> GraphBatch:
        """Validate a batch and move it to the device, to reuse it or to load it ahead of time.

        An invalid host batch raises an exception. For a batch that is already on a GPU, values are checked by
        asynchronous device-side assertions.
        """
        if isinstance(data, GraphBatch):
            return data
        attributes = data.to_dict()  # Lookups in a `Data` are slow.
        self._validate_node_inputs(attributes)
        check_width(attributes, "edge_attr", "edge_channels", self.edge_channels)
        with ops.allow_reuse_in_training():
            return GraphBatch(data, self.num_words, self.virtual.device, self.backend)

    def forward(
        self,
        x: Data | GraphBatch | Tensor,
        edge_index: Tensor | None = None,
        edge_type: Tensor | None = None,
        batch: Tensor | None = None,
        *,
        edge_weight: Tensor | None = None,
        edge_attr: Tensor | None = None,
        is_passage: Tensor | None = None,
        is_word: Tensor | None = None,
        features: Tensor | None = None,
        pair: Tensor | None = None,
        node_attr: Tensor | None = None,
        node_category: Tensor | None = None,
        mark: Tensor | None = None,
        **others: Any,
    ) -> Tensor:
        """Return the logits of each document, of shape `(documents, out_channels)`.

        `model(data)` runs the fused operators. If the batch has `is_passage`, a document consists of several
        windows, each ended by a PASSAGE node that this mask marks, and their vectors are averaged.

        `model(x, edge_index, edge_type, batch, ...)` computes the same function with torch and PyG operators
        alone. That is the form for `torch.export`, ONNX and PyG's `Explainer`; :meth:`get_forward_inputs`
        returns its arguments. There `x` holds ids, or the states from :meth:`embed`. With states, also pass
        the mask `is_word` if PASSAGE is not the only kind of virtual node.

        Args:
            x: A batch, or node ids `(N,)`, or initial states `(N, hidden_channels)`.
            edge_index: Sources and targets, `(2, E)`.
            edge_type: Type ids, `(E,)`.
            batch: Each node's document index, `(N,)`.
            edge_weight: Message factors, `(E,)`.
            edge_attr: Edge features, `(E, edge_channels)`.
            is_passage: The mask of PASSAGE nodes, `(N,)`.
            is_word: The mask of word nodes, `(N,)`.
            features: Input vectors of the word nodes, `(words, in_channels)`.
            pair: Each node's row of `pair_statistics`, `(N,)`.
            node_attr: Numeric node features, `(N, node_channels)`.
            node_category: Category ids, `(N, categorical features)`.
            mark: Marked span indicators, `(N, num_marks)`.
        """
        # Each tensor has its own argument, because `torch.export` cannot give `**others` dynamic sizes.
        tensors = {
            "edge_index": edge_index,
            "edge_type": edge_type,
            "batch": batch,
            "edge_weight": edge_weight,
            "edge_attr": edge_attr,
            "is_passage": is_passage,
            "is_word": is_word,
            "features": features,
            "pair": pair,
            "node_attr": node_attr,
            "node_category": node_category,
            "mark": mark,
            **others,
        }
        if isinstance(x, Tensor):
            with ops.use_reference_mode():
                return self._classify_batch(Data(x, **tensors).to(self.virtual.device))
        if any(tensor is not None for tensor in tensors.values()):
            raise TypeError("give either a batch or its tensors, not both")
        return self._classify_batch(x)

    def get_forward_inputs(self, data: Data) -> dict[str, Tensor]:
        """Return the tensors of `data` that :meth:`forward` takes as keyword arguments, for export."""
        return {name: data[name] for name in inspect.signature(self.forward).parameters if name in data}

    def encode(self, data: Data | GraphBatch) -> Tensor:
        """Return the document vectors that the last layer classifies, of shape `(documents, width)`."""
        batch = self.prepare(data)
        if self.num_steps == 0:
            return self.apply_readout([self.embed(batch)], batch)
        if batch.x.is_floating_point() or self._has_node_terms() or not self._can_fuse_steps(batch):
            return self.apply_readout(self._run_steps(self.embed(batch), batch, self.reads_words), batch)
        self._validate_folds(batch.source_fold, self.training and torch.is_grad_enabled())
        # The first step indexes the table, so that each distinct word is projected once.
        table, rows = self._embed_words(batch)
        return self.apply_readout(self._run_steps(table, batch, self.reads_words, rows), batch)

    def apply_readout(self, states: Sequence[Tensor], batch: GraphBatch) -> Tensor:
        """Return the document vectors from the states after each step, or the initial ones."""
        dtype = self.virtual.dtype
        vectors = batch.average_windows(self.readout(states, batch).to(dtype))
        if self.num_marks:
            vectors = torch.cat([vectors, batch.average_marked(states[-1]).to(dtype)], dim=1)
        return vectors

    def embed(self, data: Data | GraphBatch) -> Tensor:
        """Return the initial state of each node, of shape `(nodes, hidden_channels)`."""
        batch = self.prepare(data)
        if not batch.x.is_floating_point():
            self._validate_folds(batch.source_fold, self.training and torch.is_grad_enabled())
        return self._embed_nodes(batch)

    def node_states(self, data: Data | GraphBatch) -> list[Tensor]:
        """Return the initial node states and those after each step, each `(nodes, hidden_channels)`."""
        batch = self.prepare(data)
        initial = self.embed(batch)
        return [initial, *self._run_steps(initial, batch, all_nodes=True)]

    @torch.no_grad()
    def message_norms(self, data: Data | GraphBatch) -> Tensor:
        """Return `(steps, edge types)`: the norms of the messages of each type, summed over nodes."""
        batch = self.prepare(data)
        norms = []
        for step, states in enumerate(self.node_states(batch)[:-1]):
            messages = self.get_conv(step).typed_messages(states, **batch.edges)
            norms.append(messages.norm(dim=2).sum(dim=0))
        return torch.stack(norms)

    def get_conv(self, step: int) -> Any:
        """Return the layer of step `step`."""
        return self.convs[step % len(self.convs)]

    def supports_padding(self) -> bool:
        """Return whether only built-in modules without hooks see a batch, so that padding changes nothing."""
        builtin = (TextGNN, TypedGGNNConv, *AGGREGATIONS.values(), *READOUTS.values())
        builtin += (Embedding, Linear, ModuleList, torch.nn.GRUCell)
        return all(
            type(module) in builtin and not (module._forward_hooks or module._forward_pre_hooks)
            for module in self.modules()
        ) and all(conv.has_fast_path() or conv.edge_channels for conv in self.convs)

    def validate_training_batch(self, data: Data) -> None:
        """Run a training step's input validation on a CPU batch, without the forward pass."""
        attributes = data.to_dict()  # Lookups in a `Data` are slow.
        self._validate_node_inputs(attributes)
        self._validate_folds(attributes.get("fold"), is_training=True)
        check_width(attributes, "edge_attr", "edge_channels", self.edge_channels)
        adjacency = GraphBatch(data, self.num_words, data.x.device).adjacency
        for conv in self.convs[:1]:
            ops.check_edge_types(adjacency, conv.num_edge_types, conv.sweep)

    def _classify_batch(self, data: Data | GraphBatch) -> Tensor:
        vectors = ops.dropout(self.encode(data), self.dropout, self.training)
        with ops.disable_autocast(vectors):  # The product is so small that the casts would take longer.
            return self.classify(vectors)

    def _can_fuse_steps(self, batch: GraphBatch) -> bool:
        if ops.is_reference_mode() or not batch.has_constant_edges:
            return False
        return all(isinstance(conv, TypedGGNNConv) and conv.has_fast_path() for conv in self.convs)

    def _run_steps(
        self, x: Tensor, batch: GraphBatch, all_nodes: bool, rows: Tensor | None = None
    ) -> list[Tensor]:
        """Return the states after each step, starting from `x`, or from `x[rows]`.

        Without `all_nodes`, the results may hold only the PASSAGE nodes' states.
        """
        is_fused = self._can_fuse_steps(batch)
        inputs = {} if is_fused else batch.edges
        if any(isinstance(conv, ResidualStep) and "batch" in conv.argument_names for conv in self.convs):
            inputs["batch"] = batch.graph  # Without it, global attention would read other documents.
        states = []
        for step in range(self.num_steps):
            if is_fused:
                adjacency = (
                    batch.adjacency if all_nodes or step < self.num_steps - 1 else batch.passage_adjacency
                )
                if rows is not None and step == 0:
                    adjacency = adjacency.select_columns(rows, x.size(0))
                x = self.get_conv(step)(x, adjacency)
            else:
                x = self.get_conv(step)(x, **inputs)
            # Selecting now lets the backward pass allocate one dense gradient at a time.
            states.append(batch.select_passages(x) if is_fused and not all_nodes else x)
        return states
