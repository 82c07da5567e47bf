"""Networks and layers, which operate on tensors only."""

import pyg_textgnn.utils.pyg_compat  # noqa: F401
from pyg_textgnn.nn.batch import GraphBatch
from pyg_textgnn.nn.dense_twin import DenseTwin
from pyg_textgnn.nn.readout import Readout
from pyg_textgnn.nn.span_gnn import SpanGNN
from pyg_textgnn.nn.text_gnn import TextGNN
from pyg_textgnn.nn.typed_ggnn_conv import TypedGGNNConv
from pyg_textgnn.ops import TypedAdjacency

__all__ = ["DenseTwin", "GraphBatch", "Readout", "SpanGNN", "TextGNN", "TypedAdjacency", "TypedGGNNConv"]
