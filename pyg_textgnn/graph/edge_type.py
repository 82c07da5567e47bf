"""The interface and registry of edge types."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from pyg_textgnn.graph.plugins import DocumentPlugin, FunctionPlugin, Registry, get_type_names, is_overridden
from pyg_textgnn.graph.spans import ArcIndex, SpanUsage, to_integer_rows
from pyg_textgnn.text import Document
from pyg_textgnn.utils.errors import InputError, Option

MAX_MAGNITUDE = 1e15  # Of an edge weight or attribute. Larger values overflow float32 in a sum of squares.
MAX_FORWARD_DEGREE = 500  # The number of later tokens that one edge type may link to a token.
MAX_EDGES = 250_000_000  # Per edge type and document. A batch stores this many in 6 GB.


class Edges:
    """The edges `source[e] -> target[e]` of one type in one document.

    Token `i` is node `i`, the edge type's virtual node `k` is node `len(document) + k`, and the PASSAGE node
    is `Edges.PASSAGE`. A scalar `source`, `target`, `weight` or `label` is broadcast to all edges.

    Args:
        source: The source nodes, of shape `[num_edges]`.
        target: The target nodes, of shape `[num_edges]`.
        weight: A factor for each edge's message. The edge type must declare `weighted = True`.
        both_ways: Whether to add the reverse of each edge.
        label: A string or None for each edge. The edge type must declare `labelled = True`.
        attr: Edge features of shape `[num_edges, channels]`. The edge type must declare `channels`.

    Raises:
        InputError: If a node index is not an integer, or the shapes do not match.
    """

    PASSAGE = -(2**31)  # Not -1, so that an accidental negative index is an error.

    span_usage: SpanUsage | None = None  # Set by `from_spans`.

    def __init__(
        self,
        source: ArrayLike = (),
        target: ArrayLike = (),
        weight: ArrayLike | None = None,
        both_ways: bool = False,
        *,
        label: Any = None,
        attr: ArrayLike | None = None,
    ) -> None:
        self.source = _to_node_indices(source)
        self.target = _to_node_indices(target)
        if self.source.ndim != 1 or self.source.shape != self.target.shape:
            edge_count = next((nodes.size for nodes in (self.source, self.target) if nodes.ndim), 1)
            self.source = _broadcast_values(self.source, np.int64, edge_count)
            self.target = _broadcast_values(self.target, np.int64, edge_count)
        self.weight = None if weight is None else _broadcast_values(weight, np.float32, len(self))
        self.both_ways = both_ways
        self.label = None if label is None else _broadcast_values(label, object, len(self))
        self.attr = None if attr is None else _to_attr_matrix(attr, len(self))

    @classmethod
    def from_pairs(
        cls,
        pairs: Iterable[tuple[int, int]],
        weight: ArrayLike | None = None,
        both_ways: bool = False,
        *,
        label: Any = None,
        attr: ArrayLike | None = None,
    ) -> "Edges":
        """Create edges from pairs of nodes.

        Args:
            pairs: The `(source, target)` pair of each edge.
            weight: See :class:`Edges`.
            both_ways: See :class:`Edges`.
            label: See :class:`Edges`.
            attr: See :class:`Edges`.

        Returns:
            The edges, in the order of `pairs`.
        """
        source, target = to_integer_rows(pairs, 2, "An edge must be a pair (source, target)").T
        return cls(source, target, weight, both_ways, label=label, attr=attr)

    @classmethod
    def from_spans(
        cls,
        document: Document,
        arcs: Iterable[Any] | ArcIndex,
        weight: ArrayLike | None = None,
        both_ways: bool = False,
        *,
        attr: ArrayLike | None = None,
        keep_labels: bool = True,
    ) -> "Edges":
        """Create edges between the first tokens of pairs of character spans.

        Args:
            document: The document whose `text` the spans index.
            arcs: `(source span, target span)` or `(source span, target span, label)` for each arc.
            weight: A factor for each arc's message.
            both_ways: Whether to add the reverse of each edge.
            attr: Edge features of shape `[num_arcs, channels]`.
            keep_labels: Whether the arcs' labels become edge labels.

        Returns:
            An edge for each arc whose spans both overlap a token. A warning counts the other arcs.

        Raises:
            InputError: If a span is empty or outside the text.
        """
        if not isinstance(arcs, ArcIndex):
            arcs = ArcIndex(arcs, document.text)
        matched, tokens = arcs.match_tokens(document)
        edges = cls(
            tokens[:, 0],
            tokens[:, 1],
            None if weight is None else _broadcast_values(weight, np.float32, len(arcs.spans))[matched],
            both_ways,
            label=arcs.labels[matched] if keep_labels and arcs.labels is not None else None,
            attr=None if attr is None else _to_attr_matrix(attr, len(arcs.spans))[matched],
        )
        edges.span_usage = SpanUsage(arcs.spans, matched)
        return edges

    def reversed(self) -> "Edges":
        """Return the edges with `source` and `target` swapped."""
        return Edges(self.target, self.source, self.weight, self.both_ways, label=self.label, attr=self.attr)

    def __len__(self) -> int:
        return len(self.source)

    def __repr__(self) -> str:
        return f"Edges({self.source}, {self.target}, weight={self.weight}, both_ways={self.both_ways})"


def _to_node_indices(values: ArrayLike) -> np.ndarray:
    array = np.asarray(values)
    if array.size and array.dtype.kind not in "iu":
        raise InputError(f"source and target must be integers, not {array.dtype} such as {array.flat[0]}.")
    return array.astype(np.int64, copy=False)


def _broadcast_values(values: Any, dtype: type, edge_count: int) -> np.ndarray:
    array: np.ndarray = np.asarray(values, dtype)
    if array.shape not in ((), (edge_count,)):
        raise InputError(f"Expected one value for each of {edge_count} edges, but got shape {array.shape}.")
    return array if array.ndim else np.full(edge_count, array)


def _to_attr_matrix(values: ArrayLike, edge_count: int) -> np.ndarray:
    try:
        array = np.asarray(values, np.float32)
    except (TypeError, ValueError):
        raise InputError("attr must contain a numeric vector of the same size for each edge.") from None
    if array.ndim not in (1, 2) or len(array) != edge_count:
        raise InputError(f"Expected one vector for each of {edge_count} edges, but got shape {array.shape}.")
    return array if array.ndim == 2 else array[:, None]


# A list of Edges is their union. A mapping has an entry for each type name.
EdgeResult = Edges | list[Edges] | Mapping[str, Edges | list[Edges]]


class EdgeType(DocumentPlugin):
    """The base class of edge types. A subclass implements `__call__`, and optionally the other methods.

    Attributes:
        names: The type names that `__call__` returns, if not just `name`. May be set in `__init__` or `fit`.
        weighted: Whether the edges have weights.
        labelled: Whether the edges have labels.
        channels: The size of the edges' feature vectors, or 0.
    """

    plugin_kind = "edge type"
    declared_attributes = ("names", "weighted", "labelled", "channels")

    weighted: bool = False
    labelled: bool = False
    channels: int = 0

    def __call__(self, document: Document) -> EdgeResult:
        """Return the edges of `document`: `Edges`, a list of them, or a dict of either by type name."""
        raise NotImplementedError

    def num_virtual_nodes(self, document: Document) -> int:
        """Return the number of virtual nodes that this edge type adds to `document`."""
        return 0

    def get_labels(self, document: Document) -> Iterable[str | None]:
        """Return the edge labels of a training document. Override this if it needs no `__call__`."""
        edge_lists = group_edges(self, self(document))
        return [label for parts in edge_lists for e in parts if e.label is not None for label in e.label]

    def get_forward_degree(self, token_count: int) -> int:
        """Return how many later tokens may be linked to one token, so that the cost can be bounded."""
        return 0


class FunctionEdgeType(FunctionPlugin, EdgeType):
    """An edge type that calls a function of a document."""


class Positions(NamedTuple):
    """The token positions of one document or of a batch. Each array has shape `[num_tokens]`.

    Attributes:
        node: The node of each token. The nodes of one document are consecutive.
        remaining: The number of later tokens in the same text. Each text of a pair counts separately.
        passage: The PASSAGE node of each token's document.
    """

    node: np.ndarray
    remaining: np.ndarray
    passage: np.ndarray

    @property
    def longest_hop(self) -> int:
        """The maximum distance between two tokens of one document."""
        return int(self.remaining.max(initial=0))

    def hop(self, distance: int, both_ways: bool = False) -> Edges:
        """Return the edges from each token to the token `distance` positions later in its text.

        With `both_ways`, the reverse edges are included.
        """
        source = self.node[self.remaining >= distance]
        return Edges(source, source + distance, both_ways=both_ways)


class PositionalEdgeType(EdgeType):
    """An edge type that depends only on token positions. Its edges are built per batch and not stored."""

    def link(self, tokens: Positions) -> EdgeResult:
        """Return the edges between `tokens`, which belong to one document or to a whole batch."""
        raise NotImplementedError

    def __call__(self, document: Document) -> EdgeResult:
        node = np.arange(len(document))
        remaining = np.where(document.sides, len(document), document.pair_start) - 1 - node
        return self.link(Positions(node, remaining, np.full_like(node, Edges.PASSAGE)))


EdgeSpec = str | EdgeType | type[EdgeType] | Callable[..., EdgeResult]
EDGE_TYPES = Registry(EdgeType, FunctionEdgeType, "edges")


def register_edge_type(
    name: Any = None,
    *,
    names: Sequence[str] = (),
    weighted: bool = False,
    labelled: bool = False,
    channels: int = 0,
    cache_key: str | None = None,
) -> Any:
    """Register a class or function, so that `edges=`, `--edges` and saved models find it by name.

    Use it as `@register_edge_type` or as `@register_edge_type(name, ...)`.

    Args:
        name: Defaults to the function's name, or to the class name in snake case.
        names: The type names that the edge type returns, if it returns several.
        weighted: Whether the edges have weights.
        labelled: Whether the edges have labels.
        channels: The size of the edges' feature vectors.
        cache_key: A version string to change whenever the edges change. None disables caching.

    Returns:
        The decorated class or function, or the decorator.

    Raises:
        InputError: If `name` is invalid or belongs to a built-in edge type.
    """
    return EDGE_TYPES.register_plugin(
        name, names=names, weighted=weighted, labelled=labelled, channels=channels, cache_key=cache_key
    )


def has_virtual_nodes(edge_type: EdgeType) -> bool:
    """Return whether `edge_type` adds nodes."""
    return is_overridden(edge_type, "num_virtual_nodes", EdgeType)


def validate_edge_count(edge_type: EdgeType, token_count: int) -> None:
    """Raise an `InputError` if `edge_type` would give `token_count` tokens too many edges."""
    degree = min(edge_type.get_forward_degree(token_count), token_count - 1)
    if degree > MAX_FORWARD_DEGREE or 2 * degree * token_count > MAX_EDGES:
        raise InputError(
            f"The edge type {edge_type.name!r} would link each of a document's {token_count:,} tokens to up "
            f"to {degree:,} later tokens. The limits are {MAX_FORWARD_DEGREE} tokens and {MAX_EDGES:,} "
            "edges: lower its size, or set ",
            Option("max_tokens"),
            ".",
        )


def group_edges(edge_type: EdgeType, result: Any) -> list[list[Edges]]:
    """Validate the `result` of `edge_type`, and return a list of `Edges` for each of its type names."""
    names = get_type_names(edge_type)
    if not isinstance(result, Mapping):
        if len(names) > 1:
            raise InputError(f"With the names {names}, the result must be a dict from name to Edges.")
        result = {names[0]: result}
    if undeclared := [name for name in result if name not in names]:
        raise InputError(f"The result has the undeclared type {undeclared[0]!r}: add it to `names`, {names}.")
    values = [result.get(name, []) for name in names]
    edge_lists = [value if isinstance(value, list) else [value] for value in values]
    for parts in edge_lists:
        for edges in parts:
            _validate_edges(edge_type, edges)
    return edge_lists


def expand_directions(parts: Sequence[Edges]) -> list[Edges]:
    """Return the non-empty `parts`, each followed by its reverse if it has `both_ways`."""
    directed_parts = []
    for edges in filter(len, parts):
        directed_parts += [edges, edges.reversed()] if edges.both_ways else [edges]
    return directed_parts


def _validate_edges(edge_type: EdgeType, edges: Any) -> None:
    if not isinstance(edges, Edges):
        raise InputError(
            f"The result has type {type(edges).__name__}: "
            "return Edges(source, target), Edges.from_pairs(pairs), or Edges() for no edges."
        )
    channels = edge_type.channels if edges.attr is None else edges.attr.shape[1]
    for is_undeclared, declaration in (
        (edges.weight is not None and not edge_type.weighted, "weighted=True"),
        (edges.label is not None and not edge_type.labelled, "labelled=True"),
        (channels != edge_type.channels, f"channels={channels}"),
    ):
        if is_undeclared and len(edges):
            raise InputError(
                f"The edges require {declaration}: set it on the class or in register_edge_type."
            )
    for name, values in (("weight", edges.weight), ("attr", edges.attr)):
        if values is not None and not (is_valid := np.abs(values) <= MAX_MAGNITUDE).all():
            raise InputError(
                f"The edge type {edge_type.name!r} returned the {name} value {values[~is_valid][0]:g}: "
                f"values must not be NaN, infinite or above {MAX_MAGNITUDE:g} in magnitude."
            )
