"""Softmax pooling of node states with a few attention heads, as small matrix products for each graph.

A *segment* is the rows of one graph within a tile. `scores` is `(rows, heads)`, and `states` is `(rows, C)`.
"""

import numpy as np

from pyg_textgnn.ops.cpu.lanes import LANES, exp, load, store, vector_kernel
from pyg_textgnn.ops.cpu.matrix_product import multiply


@vector_kernel
def _compute_weights(scores: np.ndarray, mask: np.ndarray) -> np.ndarray:
    weights = np.empty(scores.shape, np.float32)
    for i in range(len(scores)):
        is_included = 1.0 if mask[i] else 0.0
        for k in range(0, scores.shape[1], LANES):
            store(weights, (i, k), is_included * exp(load(scores, (i, k))))
    return weights


@vector_kernel
def pool_states(
    states: np.ndarray, scores: np.ndarray, mask: np.ndarray, graph: np.ndarray, totals: np.ndarray
) -> None:
    """Add the sums of `exp(scores)` times the states, and then times 1, to `totals`: `(graphs, C + 1,
    heads)`.
    """
    weights = _compute_weights(scores, mask)
    start = 0
    while start < len(graph):
        stop = np.searchsorted(graph, graph[start], side="right")
        # Per-segment partial sums limit the rounding error over millions of terms.
        sums = np.zeros(totals.shape[1:], np.float32)
        multiply(
            states[start:stop], weights[start:stop], sums[-1:], sums[:-1], np.bool_(False), np.bool_(True)
        )
        for i in range(start, stop):
            for k in range(0, sums.shape[1], LANES):
                store(sums, (len(sums) - 1, k), load(sums, (len(sums) - 1, k)) + load(weights, (i, k)))
        totals[graph[start]] += sums
        start = stop


@vector_kernel
def pool_states_backward(
    states: np.ndarray,
    scores: np.ndarray,
    mask: np.ndarray,
    graph: np.ndarray,
    grad: np.ndarray,
    state_grads: np.ndarray,
) -> None:
    """Fill `state_grads` from `grad`, the gradient of `totals`. Replace `scores` by their gradient."""
    false = np.bool_(False)  # A literal would make Numba compile another specialization of `multiply`.
    weights = _compute_weights(scores, mask)
    zeros = np.zeros((1, states.shape[1]), np.float32)
    start = 0
    while start < len(graph):
        stop = np.searchsorted(graph, graph[start], side="right")
        rows, graph_grad = slice(start, stop), grad[graph[start]]
        multiply(weights[rows], graph_grad[:-1].T.copy(), zeros, state_grads[rows], false, false)
        multiply(states[rows], graph_grad[:-1], graph_grad[-1:], scores[rows], false, false)
        start = stop
    scores *= weights  # The gradient ignores the score clamp, so that saturated scores can recover.
