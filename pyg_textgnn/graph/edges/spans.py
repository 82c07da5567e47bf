from collections.abc import Iterable

import numpy as np

from pyg_textgnn.graph.edge_type import Edges, EdgeType, register_edge_type
from pyg_textgnn.graph.spans import ArcIndex, read_field
from pyg_textgnn.text import Document
from pyg_textgnn.utils.errors import InputError, format_values

_OPTIONS = ("weighted", "unlabelled")


@register_edge_type
class Spans(EdgeType):
    """Reads precomputed arcs, such as dependencies or coreference links, from a field of each record.

    The type names are `FIELD` and `FIELD_reverse`. A spec lists the options by name, in any order, as in
    `spans:FIELD:unlabelled:weighted`.

    Args:
        field: The field with a list of `[[start, end], [start, end]]` character offsets. An optional third
            item is the arc's label.
        weighted: Whether the field `FIELD_weights` contains a weight for each arc.
        unlabelled: Whether to ignore the labels.
    """

    def __init__(
        self, field: str = "arcs", weighted: bool | str = False, unlabelled: bool | str = False
    ) -> None:
        arguments = zip(_OPTIONS, (weighted, unlabelled), strict=True)
        options = [name if value is True else value for name, value in arguments if value is not False]
        if unknown := [option for option in options if option not in _OPTIONS]:
            raise InputError(
                f"The edge type {self.name!r} has the options {format_values(_OPTIONS)}, not {unknown[0]!r}."
            )
        self.field = str(field)
        self.weighted = "weighted" in options
        self.labelled = "unlabelled" not in options
        self.names = (self.field, f"{self.field}_reverse")

    def __call__(self, document: Document) -> dict[str, Edges]:
        key = f"spans:{self.field}:{self.weighted}"
        if key not in document.shared:  # Parsing all arcs for each window would take quadratic time.
            document.shared[key] = self._read_arcs(document), self._read_weights(document)
        arcs, weights = document.shared[key]
        edges = Edges.from_spans(document, arcs, weights, keep_labels=self.labelled)
        return {self.field: edges, f"{self.field}_reverse": edges.reversed()}

    def get_labels(self, document: Document) -> Iterable[str | None]:
        labels = self._read_arcs(document).labels if self.field in document.fields else None
        return () if labels is None else labels

    def _read_arcs(self, document: Document) -> ArcIndex:
        return ArcIndex(read_field(document, self.field, "[arc, ...] or []"), document.text)

    def _read_weights(self, document: Document) -> np.ndarray | None:
        if not self.weighted:
            return None
        weights = read_field(document, f"{self.field}_weights", "[number, ...]")
        try:
            return np.asarray(weights, np.float32)
        except (TypeError, ValueError):
            raise InputError(f"The field '{self.field}_weights' must contain a number per arc.") from None
