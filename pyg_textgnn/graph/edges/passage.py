from pyg_textgnn.graph.edge_type import Edges, PositionalEdgeType, Positions, register_edge_type


@register_edge_type
class Passage(PositionalEdgeType):
    """Links each token and the PASSAGE node, in both directions."""

    def link(self, tokens: Positions) -> Edges:
        return Edges(tokens.node, tokens.passage, both_ways=True)
