"""Conversion of tokenized documents to PyG graphs with typed edges."""

from pyg_textgnn.graph import edges
from pyg_textgnn.graph.checks import check_edge_type
from pyg_textgnn.graph.dataset import TextGraphDataset
from pyg_textgnn.graph.edge_type import (
    Edges,
    EdgeSpec,
    EdgeType,
    PositionalEdgeType,
    Positions,
    register_edge_type,
)
from pyg_textgnn.graph.text_to_graph import TextToGraph

__all__ = [
    "EdgeSpec",
    "EdgeType",
    "Edges",
    "PositionalEdgeType",
    "Positions",
    "TextGraphDataset",
    "TextToGraph",
    "check_edge_type",
    "edges",
    "register_edge_type",
]
