"""The interface and registry of node features, and the built-in node features."""

import copy
import reprlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
import torch_geometric
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.transforms import AddLaplacianEigenvectorPE, BaseTransform, Compose
from torch_geometric.transforms.add_positional_encoding import add_node_attr

from pyg_textgnn.graph.plugins import DocumentPlugin, FunctionPlugin, Registry, to_snake_case
from pyg_textgnn.graph.spans import (
    TWO_COLUMN_HINT,
    SpanUsage,
    find_token_ranges,
    is_list,
    read_field,
    split_span,
    to_integer_rows,
    validate_spans,
)
from pyg_textgnn.text import Document
from pyg_textgnn.utils.errors import InputError
from pyg_textgnn.utils.rng import isolate_rng

KINDS = ("categories", "numbers", "mark")


class NodeFeature(DocumentPlugin):
    """The base class of node features. A subclass implements `__call__(document)`.

    The result has a value for each token: a string for a category, a number, a vector, or None for a missing
    value. A scalar result is broadcast to all tokens, and :class:`SpanValues` assigns values by span.

    Attributes:
        kind: `"categories"` or `"numbers"` to override the type of the values, or `"mark"` for booleans that
            the readout also receives. By default, strings are categories and other values are numbers.
        nodes: `"tokens"`, `"passage"`, or the name of the edge type whose virtual nodes get the values.
    """

    plugin_kind = "node feature"
    declared_attributes = ("names", "kind", "nodes")

    kind: str | None = None
    nodes: str = "tokens"


class FunctionNodeFeature(FunctionPlugin, NodeFeature):
    """A node feature that calls a function of a document."""


class TransformFeature(FunctionNodeFeature):
    """A numeric node feature made of the node attributes that a PyG transform adds to a window's graph."""

    def __init__(self, transform: BaseTransform) -> None:
        super().__init__(transform)
        class_name = type(transform).__name__
        self.name = to_snake_case(class_name)
        options = [f"{key}={value!r}" for key, value in vars(transform).items() if _has_stable_repr(value)]
        # Loading uses this name to select among transforms, and to verify that the options are unchanged.
        self.names = (f"{class_name}({', '.join(options)})",)
        if type(transform).__module__.startswith("torch_geometric.") and len(options) == len(vars(transform)):
            self.cache_key = f"{torch_geometric.__version__} {self.names}"

    def state(self) -> dict[str, Any]:
        return {}

    def compute_values(self, arrays: dict[str, np.ndarray]) -> np.ndarray:
        """Return the `[num_nodes, channels]` attributes that the transform adds to the graph of `arrays`."""
        graph = Data(**{key: torch.from_numpy(arrays[key]) for key in arrays if key.startswith("edge_")})
        graph.x = torch.from_numpy(arrays["x"]).float()[:, None]  # Some transforms append columns to `x`.
        node_count = len(graph.x)
        # Laplacian encodings have random signs, but a document's features must be deterministic.
        with isolate_rng(0):
            try:
                result = _apply_transform(self.function, graph.clone())
            except (RuntimeError, ValueError, IndexError) as error:
                raise InputError(f"The transform failed on a graph of {node_count} nodes: {error}") from error
        if result.num_nodes != node_count or not torch.equal(result.edge_index, graph.edge_index):
            raise InputError("The transform changes the nodes or edges, but may only add node attributes.")
        new_values = [
            result[key] for key in sorted(result.keys()) if key != "x" and not key.startswith("edge_")
        ]
        columns = [v for v in new_values if isinstance(v, Tensor) and v.shape[:1] == (node_count,)]
        x = graph.x if result.x is None else result.x.reshape(node_count, -1)
        columns.append(x[:, 1:] if torch.equal(x[:, :1], graph.x) else x)
        values = torch.cat([column.reshape(node_count, -1).float() for column in columns], dim=1)
        if not values.size(1):
            raise InputError("The transform adds no attribute with a row for each node.")
        return values.detach().numpy()


def _apply_transform(transform: Any, graph: Data) -> Data:
    """Return `transform(graph)`, with Laplacian encodings made deterministic and valid for any graph size."""
    if type(transform) is Compose:
        for part in transform.transforms:
            graph = _apply_transform(part, graph)
        return graph
    if isinstance(transform, AddLaplacianEigenvectorPE):
        if graph.num_nodes <= transform.k:  # The graph has too few eigenvectors.
            return add_node_attr(graph, torch.zeros(graph.num_nodes, transform.k), transform.attr_name)
        # SciPy's sparse eigensolver would start from an unseeded random vector.
        transform = copy.copy(transform)
        transform.kwargs = {"v0": np.random.default_rng(0).normal(size=graph.num_nodes)} | transform.kwargs
    return transform(graph)


def _has_stable_repr(value: Any) -> bool:
    """Return whether the `repr` of `value` is complete and identical in every process."""
    if isinstance(value, dict | list | tuple):
        return all(map(_has_stable_repr, value.items() if isinstance(value, dict) else value))
    return value is None or isinstance(value, str | int | float)


def _wrap_function(function: Callable[..., Any]) -> NodeFeature:
    return (TransformFeature if isinstance(function, BaseTransform) else FunctionNodeFeature)(function)


FeatureSpec = str | NodeFeature | type[NodeFeature] | BaseTransform | Callable[..., Any]
NODE_FEATURES = Registry(NodeFeature, _wrap_function, "features")


def register_node_feature(
    name: Any = None, *, kind: str | None = None, nodes: str | None = None, cache_key: str | None = None
) -> Any:
    """Register a class, function or PyG transform, so that `features=` and saved models find it by name.

    Use it as `@register_node_feature` or as `@register_node_feature(name, ...)`.

    Args:
        name: Defaults to the function's name, or to the class name in snake case.
        kind: `"categories"`, `"numbers"` or `"mark"`. By default it is inferred from the values.
        nodes: `"tokens"` (the default), `"passage"`, or the name of an edge type that adds virtual nodes.
        cache_key: A version string to change whenever the values change. None disables caching.

    Returns:
        The decorated object, or the decorator.

    Raises:
        InputError: If `name` is invalid or belongs to a built-in node feature.
    """
    return NODE_FEATURES.register_plugin(name, kind=kind, nodes=nodes, cache_key=cache_key)


class SpanValues:
    """The result of a node feature that assigns values by character span.

    Each token that a span overlaps gets its value, and a later span overrides an earlier one. A warning
    counts the spans that overlap no token, as after truncation.

    Args:
        document: The document whose `text` the spans index.
        pairs: `(span, value)` pairs. A span is `[start, end]`, or a mapping with `start` and `end`.

    Attributes:
        values: The value of each token, or None.

    Raises:
        InputError: If a span is empty or outside the text.
    """

    def __init__(self, document: Document, pairs: Iterable[tuple[Any, Any]]) -> None:
        pairs = list(pairs)
        spans = to_integer_rows([split_span(span)[0] for span, _ in pairs], 2, "A span must be [start, end]")
        validate_spans(spans, document.text)
        starts, stops = find_token_ranges(document, spans)
        self.span_usage = SpanUsage(spans, np.flatnonzero(starts < stops))
        self.values = [None] * len(document)
        for start, stop, (_, value) in zip(starts.tolist(), stops.tolist(), pairs, strict=True):
            self.values[start:stop] = [value] * (stop - start)


@register_node_feature
class Field(NodeFeature):
    """Reads precomputed values, such as part-of-speech tags, from a field of each record.

    Args:
        field: The field with `[span, value]` pairs, labelled spans, a value per token, or one scalar.
        kind: `"categories"` or `"numbers"` to override the type of the values.
    """

    def __init__(self, field: str, kind: str | None = None) -> None:
        self.field = str(field)
        self.kind = kind
        self.names = (f"{self.name}:{field}",)

    def __call__(self, document: Document) -> Any:
        values = read_field(document, self.field, "[[[start, end], value], ...]")
        if split_span(values)[0] is not values:
            values = [values]
        if not is_list(values) or (len(values) and not _parse_pair(values[0])):
            return values
        pairs = [pair for pair in map(_parse_pair, values) if pair]
        if len(pairs) < len(values):
            raise InputError(f"The field {self.field!r} mixes [[start, end], value] pairs with other values.")
        return SpanValues(document, pairs)


def _parse_pair(item: Any) -> tuple[Any, Any] | None:
    """Return the span and value of a `[span, value]` pair or a labelled span, or None for any other item."""
    span, label = split_span(item)
    if span is not item:
        return span, True if label is None else label
    return tuple(item) if is_list(item) and len(item) == 2 and is_list(split_span(item[0])[0]) else None


@register_node_feature
class Mark(NodeFeature):
    """Marks the tokens that overlap the character spans in a field of each record.

    Args:
        field: The field with a span or a list of spans.
    """

    kind = "mark"

    def __init__(self, field: str) -> None:
        self.field = str(field)
        self.names = (f"{self.name}:{field}",)

    def __call__(self, document: Document) -> SpanValues:
        spans = read_field(document, self.field, "[start, end]")
        spans = [] if spans is None else split_span(spans)[0]
        if not is_list(spans):
            raise InputError(
                f"The field {self.field!r} must contain [start, end] in characters, a list of such spans, "
                f"or [] for no span, not {reprlib.repr(spans)}.",
                *TWO_COLUMN_HINT,
            )
        if len(spans) and not is_list(split_span(spans[0])[0]):
            spans = [spans]
        return SpanValues(document, [(span, True) for span in spans])
