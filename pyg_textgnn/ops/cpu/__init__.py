"""The Numba back end, for fp32 tensors on a CPU."""

from pyg_textgnn.ops.cpu.functional import (
    apply_dropout,
    compute_positions,
    index_unique,
    scatter_rows,
    softmax_pool,
    sum_projections,
)
from pyg_textgnn.ops.cpu.ggnn import ggnn_step
from pyg_textgnn.ops.cpu.recurrent import bidirectional_gru

__all__ = [
    "apply_dropout",
    "bidirectional_gru",
    "compute_positions",
    "ggnn_step",
    "index_unique",
    "scatter_rows",
    "softmax_pool",
    "sum_projections",
]
