from pyg_textgnn.graph.edge_type import Edges, EdgeType, register_edge_type
from pyg_textgnn.text import Document


@register_edge_type
class SameWord(EdgeType):
    """Links each token and the next occurrence of its word, in both directions. The cost is linear."""

    def __call__(self, document: Document) -> Edges:
        # Compare strings, because all unknown words share one id.
        last_indices: dict[str, int] = {}
        source = []
        target = []
        for index, token in enumerate(document.tokens):
            if token in last_indices:
                source.append(last_indices[token])
                target.append(index)
            last_indices[token] = index
        return Edges(source, target, both_ways=True)
