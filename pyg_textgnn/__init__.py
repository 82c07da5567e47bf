"""Classify and score documents with sparse graph neural networks on PyTorch Geometric."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pyg_textgnn.version import __version__ as __version__

if TYPE_CHECKING:
    from pyg_textgnn.estimators import (
        HANClassifier,
        TextGNNClassifier,
        TextGNNRegressor,
        TextGNNSpanClassifier,
    )
    from pyg_textgnn.features.nodes import NodeFeature, register_node_feature
    from pyg_textgnn.graph import Edges, EdgeType, TextGraphDataset, TextToGraph, register_edge_type
    from pyg_textgnn.nn import TextGNN, TypedAdjacency, TypedGGNNConv
    from pyg_textgnn.utils.errors import InputError
    from pyg_textgnn.visualization import draw

__all__ = [
    "EdgeType",
    "Edges",
    "HANClassifier",
    "InputError",
    "NodeFeature",
    "TextGNN",
    "TextGNNClassifier",
    "TextGNNRegressor",
    "TextGNNSpanClassifier",
    "TextGraphDataset",
    "TextToGraph",
    "TypedAdjacency",
    "TypedGGNNConv",
    "draw",
    "register_edge_type",
    "register_node_feature",
]


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, and `pyg-textgnn --help` must not import it.
    if name in __all__:
        for submodule in ("utils.errors", "graph", "nn", "features.nodes", "estimators", "visualization"):
            module = import_module(f"{__name__}.{submodule}")
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
