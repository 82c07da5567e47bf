from pyg_textgnn.graph.edge_type import Edges, PositionalEdgeType, Positions, register_edge_type
from pyg_textgnn.utils.validation import check_integer


@register_edge_type
class Window(PositionalEdgeType):
    """Links all tokens within a sliding window, in both directions.

    Args:
        size: The maximum distance between linked tokens.
    """

    def __init__(self, size: int = 3) -> None:
        self.size = check_integer(size, f"The size of the edge type {self.name!r}", 1)

    def get_forward_degree(self, token_count: int) -> int:
        return self.size

    def link(self, tokens: Positions) -> list[Edges]:
        max_distance = min(self.size, tokens.longest_hop)
        return [tokens.hop(distance, both_ways=True) for distance in range(1, max_distance + 1)]
