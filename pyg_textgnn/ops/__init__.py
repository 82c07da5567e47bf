"""Operators on tensors. Each function selects a back end: Numba on a CPU, Triton on CUDA, or else torch."""

from pyg_textgnn.ops.adjacency import TypedAdjacency
from pyg_textgnn.ops.backend import (
    allow_reuse_in_training,
    check_chains,
    check_condition,
    check_range,
    check_segments,
    disable_autocast,
    is_reference_mode,
    skip_validation,
    use_reference_mode,
)
from pyg_textgnn.ops.cpu.int16 import Int16Linear
from pyg_textgnn.ops.cpu.tiles import get_thread_count, run_in_parallel
from pyg_textgnn.ops.functional import (
    bidirectional_gru,
    check_edge_types,
    compute_positions,
    count_saved_states,
    dropout,
    ggnn_step,
    index_unique,
    linear,
    prefers_fused_step,
    scatter_rows,
    softmax_pool,
    sum_projections,
)
from pyg_textgnn.ops.packing import Packing, move_fields
from pyg_textgnn.ops.reference import build_scan_index, solve_recurrence

__all__ = [
    "Int16Linear",
    "Packing",
    "TypedAdjacency",
    "allow_reuse_in_training",
    "bidirectional_gru",
    "build_scan_index",
    "check_chains",
    "check_condition",
    "check_edge_types",
    "check_range",
    "check_segments",
    "compute_positions",
    "count_saved_states",
    "disable_autocast",
    "dropout",
    "get_thread_count",
    "ggnn_step",
    "index_unique",
    "is_reference_mode",
    "linear",
    "move_fields",
    "prefers_fused_step",
    "run_in_parallel",
    "scatter_rows",
    "skip_validation",
    "softmax_pool",
    "solve_recurrence",
    "sum_projections",
    "use_reference_mode",
]
