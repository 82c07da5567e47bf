from pyg_textgnn.graph.edge_type import EdgeResult, PositionalEdgeType, Positions, register_edge_type
from pyg_textgnn.utils.errors import InputError


@register_edge_type
class Sequential(PositionalEdgeType):
    """Links each token and the next, in both directions.

    Args:
        directed: Whether each direction is a separate type. The spec is `sequential:directed`.
    """

    def __init__(self, directed: bool | str = False) -> None:
        if directed not in (False, True, "directed"):
            raise InputError(f"The edge type {self.name!r} has the option 'directed', but not {directed!r}.")
        self.directed = bool(directed)
        if self.directed:
            self.names = ("sequential_forward", "sequential_backward")

    def link(self, tokens: Positions) -> EdgeResult:
        if not self.directed:
            return tokens.hop(1, both_ways=True)
        forward = tokens.hop(1)
        return {"sequential_forward": forward, "sequential_backward": forward.reversed()}
