from pyg_textgnn.graph.edge_type import Edges, PositionalEdgeType, Positions, register_edge_type
from pyg_textgnn.utils.validation import check_integer


@register_edge_type
class Dilated(PositionalEdgeType):
    """Links tokens at distances 2, 4, 8 and so on, in both directions.

    Args:
        longest: The maximum distance.
    """

    def __init__(self, longest: int = 256) -> None:
        self.longest = check_integer(longest, f"The distance of the edge type {self.name!r}", 2)

    def get_forward_degree(self, token_count: int) -> int:
        return min(self.longest, token_count).bit_length() - 1

    def link(self, tokens: Positions) -> list[Edges]:
        max_distance = min(self.longest, tokens.longest_hop)
        return [tokens.hop(2**power, both_ways=True) for power in range(1, max_distance.bit_length())]
