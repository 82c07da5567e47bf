"""The initial state of each node, from its word and its features."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Embedding, Linear, Parameter

from pyg_textgnn import ops
from pyg_textgnn.nn.batch import GraphBatch
from pyg_textgnn.utils.errors import InputError, Option

EMBEDDING_STD = 0.1  # Small, so that a rare word's few updates outweigh its random initialization.


class NodeEmbedding(torch.nn.Module):
    """The base class of :class:`TextGNN`, which documents the arguments. It computes the initial states.

    Equal words have equal embeddings, so word states are computed as a table, with a row for each distinct
    word (or for each word node, if vectors depend on context) and then one for each kind of virtual node.
    """

    encoder: torch.nn.Module | None

    def __init__(
        self,
        num_words: int,
        num_virtual_types: int,
        in_channels: int,
        hidden_channels: int,
        embedding: Embedding | str | None,
        word_statistics: Tensor | None,
        pair_statistics: Tensor | None,
        positions: bool,
        node_channels: int,
        num_categories: int,
        num_marks: int,
        input_dropout: float,
        state_dropout: float,
    ) -> None:
        super().__init__()
        self.num_words = num_words
        self.node_channels = node_channels
        self.num_marks = num_marks
        self.input_dropout = input_dropout
        self.state_dropout = state_dropout

        def make_projection(width: int) -> Linear | None:
            return Linear(width, hidden_channels, bias=False) if width else None

        self.owns_embedding = embedding == "random"
        self.embedding: Any = Embedding(num_words, in_channels) if self.owns_embedding else embedding
        self.project = Linear(in_channels, hidden_channels)
        self.word_statistics, self.pair_statistics = (
            None if table is None else Parameter(table, requires_grad=False)
            for table in (word_statistics, pair_statistics)
        )
        self.project_statistics = make_projection(0 if word_statistics is None else word_statistics.size(2))
        self.project_pairs = make_projection(0 if pair_statistics is None else pair_statistics.size(2))
        self.project_positions = make_projection(3 if positions else 0)
        self.project_node_attr = make_projection(node_channels)
        self.project_marks = make_projection(num_marks)
        self.categories = Embedding(num_categories, hidden_channels, 0) if num_categories else None
        self.virtual = Parameter(torch.empty(num_virtual_types, hidden_channels))

    @torch.no_grad()
    def reset_parameters(self) -> None:
        if self.owns_embedding and self.embedding is not None:
            self.embedding.weight.normal_(std=EMBEDDING_STD)
        self.virtual.normal_(std=EMBEDDING_STD)
        if self.categories is not None:
            self.categories.weight.normal_(std=EMBEDDING_STD)
            self.categories.weight[0] = 0
        word_projections = (self.project, self.project_statistics, self.project_positions)
        for module in (*word_projections, self.project_pairs, self.project_node_attr, self.project_marks):
            if module is not None:
                module.reset_parameters()

    def _has_node_terms(self) -> bool:
        """Return whether the initial states of equal words can differ."""
        modules = self.project_positions, self.project_pairs, self.project_node_attr, self.project_marks
        has_dropout = self.training and self.state_dropout > 0
        return has_dropout or any(module is not None for module in (*modules, self.categories))

    def _embed_words(self, batch: GraphBatch) -> tuple[Tensor, Tensor]:
        """Return the table of word and virtual-node states, and each node's row of it."""
        dtype = self.virtual.dtype
        statistics = self.word_statistics
        keys = batch.x.masked_fill(~batch.is_word, 0)
        num_keys = self.num_words
        has_folds = statistics is not None and "fold" in batch.features
        if has_folds and statistics is not None:
            keys = keys.add_(batch.features["fold"].index_select(0, batch.document), alpha=self.num_words)
            num_keys *= len(statistics)
        if self.embedding is not None:
            has_dropout = self.training and self.input_dropout > 0
            keys, rows = ops.index_unique(keys, batch.is_word, num_keys, share_rows=has_dropout)
            vectors = self.embedding(keys % self.num_words if has_folds else keys)
        else:
            vectors = batch.features["features"] if self.encoder is None else self.encoder(batch.data)
            rows = batch.is_word.cumsum(0) - 1
            slots = (rows + 1).masked_fill(~batch.is_word, 0)
            error = ValueError("features must have one row for each word node")
            ops.check_condition(lambda: rows[-1:] + 1 == vectors.size(0), error)
            keys = keys.new_zeros(vectors.size(0) + 1).scatter(0, slots, keys)[1:]

        projections = [
            (ops.dropout(vectors.to(dtype), self.input_dropout, self.training), self.project.weight)
        ]
        if statistics is not None and self.project_statistics is not None:
            words = keys % self.num_words
            index = words.masked_fill(words >= statistics.size(1), 0)
            if has_folds:
                index = index.add_(keys // self.num_words, alpha=statistics.size(1))
            values = statistics.flatten(0, 1).index_select(0, index)
            projections.append((values.to(dtype), self.project_statistics.weight))
        table = ops.sum_projections(projections, self.project.bias)
        rows = torch.where(batch.is_word, rows, batch.x + (table.size(0) - self.num_words))
        return torch.cat([table.to(dtype), self.virtual]), rows

    def _embed_nodes(self, batch: GraphBatch) -> Tensor:
        if batch.x.is_floating_point():
            return batch.x
        features = batch.features
        positions = pair_values = None
        if self.project_positions is not None:
            positions = ops.compute_positions(batch.is_word, batch.graph, batch.passage_nodes)
        if self.pair_statistics is not None:
            index = features["pair"]
            if "fold" in features:
                folds = features["fold"].index_select(0, batch.document)
                index = index.add(folds, alpha=self.pair_statistics.size(1))
            pair_values = self.pair_statistics.flatten(0, 1).index_select(0, index)
        inputs: list[tuple[Any, Linear | None]] = [
            (positions, self.project_positions),
            (pair_values, self.project_pairs),
            (features.get("node_attr"), self.project_node_attr),
            (features.get("mark"), self.project_marks),
        ]
        projections = [
            (x.to(self.virtual.dtype), linear.weight) for x, linear in inputs if linear is not None
        ]
        states = ops.sum_projections(projections, lookup=self._embed_words(batch))
        if self.categories is not None:
            states = states.add_(self.categories(features["node_category"]).sum(dim=1))
        return ops.dropout(states, self.state_dropout, self.training)

    def _validate_node_inputs(self, attributes: Mapping[str, Any]) -> None:
        """Reject a batch with missing attributes, unused attributes or out-of-range ids."""
        x = attributes["x"]
        if x.shape[1:] != (self.virtual.shape[1:] if x.is_floating_point() else ()):
            raise InputError(
                f"x must hold an id for each node, or the states from embed(), not the shape "
                f"{tuple(x.shape)}: give a transform that adds to x as one of the ",
                Option("features"),
            )
        check_width(attributes, "mark", "num_marks", self.num_marks)
        if x.is_floating_point():  # Initial states already include the rest.
            return
        reads_features = self.embedding is None and self.encoder is None
        check_width(
            attributes,
            "features",
            "embedding=None and in_channels",
            reads_features * self.project.in_features,
        )
        check_width(attributes, "node_attr", "node_channels", self.node_channels)
        if ("node_category" in attributes) != (self.categories is not None):
            raise InputError("a batch's `node_category` and a TextGNN's num_categories need each other")
        if self.pair_statistics is not None and "pair" not in attributes:
            raise InputError("a TextGNN with pair_statistics needs batches with `pair`")
        num_ids = {
            "x": self.num_words + len(self.virtual),
            "pair": 0 if self.pair_statistics is None else self.pair_statistics.size(1),
            "node_category": 0 if self.categories is None else self.categories.num_embeddings,
        }
        for name, count in num_ids.items():
            if count:
                error = ValueError(f"{name} holds ids outside this model's range, 0 to {count - 1}")
                ops.check_range(attributes[name], 0, count, error)

    def _validate_folds(self, fold: Tensor | None, is_training: bool) -> None:
        """Reject training on a target encoding that includes the document's own label."""
        counts = [len(table) for table in (self.word_statistics, self.pair_statistics) if table is not None]
        if not counts:
            return
        error = InputError(
            "this network's word statistics have counted the training labels, so training on them would "
            "leak the labels. Each training document needs a `fold` that names an out-of-fold table, and a "
            "fitted model keeps none. To train, take the network and the dataset from "
            "clf.build(texts, labels). To predict, call eval() and use graphs that have no `fold`."
        )
        if fold is not None:
            ops.check_range(fold, int(is_training), min(counts), error)
        elif is_training:
            raise error


def resolve_in_channels(in_channels: int | None, embedding: Embedding | str | None, encoder: Any) -> int:
    """Return the size of a word's vector, if the arguments that determine it agree."""
    if not isinstance(embedding, Embedding):
        if embedding not in ("random", None):
            raise InputError(f"embedding must be 'random', a torch.nn.Embedding or None, not {embedding!r}")
        return in_channels or 300
    if encoder is not None:
        raise InputError("embedding and encoder are two sources of the same vectors: give only one")
    if in_channels and in_channels != embedding.embedding_dim:
        raise InputError(f"in_channels is {in_channels}, but the embedding has {embedding.embedding_dim}")
    return embedding.embedding_dim


def check_width(data: Mapping[str, Any], name: str, argument: str, width: int) -> None:
    """Reject `data[name]` unless it has `width` columns, which the network's `argument` sets."""
    if name not in data:
        if width:
            raise InputError(f"this TextGNN needs batches with `{name}` of {width} columns")
    elif data[name].shape[1:] != (width,):
        raise InputError(
            f"the batch's `{name}` has the shape {tuple(data[name].shape)}, but this TextGNN reads "
            f"{width} columns of it: make one with {argument}={data[name].size(-1)}"
        )
