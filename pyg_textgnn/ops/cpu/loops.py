"""The elementwise work between a tile's matrix products, and its derivatives, as compiled loops.

Each takes the products' results with a row for each node. A backward loop computes the gates again, which
is faster than loading them, and overwrites the products' results with their gradients.
"""

import numpy as np

from pyg_textgnn.ops.cpu.lanes import LANES, exp, load, prefetch, sigmoid, store, vector_kernel

# Software prefetch distances in rows. The hardware prefetcher handles several simultaneous streams poorly,
# especially in reverse order.
_GRU_PREFETCH_ROWS = 6
_SWEEP_PREFETCH_ROWS = 24


@vector_kernel
def add_rows(rows: np.ndarray, total: np.ndarray) -> None:
    for i in range(len(rows)):
        for k in range(0, len(total), LANES):
            store(total, (k,), load(total, (k,)) + load(rows, (i, k)))


@vector_kernel
def update_gru(inputs: np.ndarray, hidden: np.ndarray, state: np.ndarray, out: np.ndarray) -> None:
    """`torch.nn.GRUCell`. `inputs` and `hidden` are `(rows, 3, channels)`, with their biases."""
    for i in range(state.shape[0]):
        for k in range(0, state.shape[1], LANES):
            reset = sigmoid(load(inputs, (i, 0, k)) + load(hidden, (i, 0, k)))
            update = sigmoid(load(inputs, (i, 1, k)) + load(hidden, (i, 1, k)))
            gated_hidden = reset * load(hidden, (i, 2, k))
            new = 2 * sigmoid(2 * (load(inputs, (i, 2, k)) + gated_hidden)) - 1  # That is tanh.
            prefetch(out, (i + _GRU_PREFETCH_ROWS, k))
            store(out, (i, k), new + update * (load(state, (i, k)) - new))


@vector_kernel
def update_gru_backward(
    inputs: np.ndarray, hidden: np.ndarray, state: np.ndarray, grad: np.ndarray, state_grad: np.ndarray
) -> None:
    for i in range(state.shape[0]):
        for k in range(0, state.shape[1], LANES):
            reset = sigmoid(load(inputs, (i, 0, k)) + load(hidden, (i, 0, k)))
            update = sigmoid(load(inputs, (i, 1, k)) + load(hidden, (i, 1, k)))
            gated_hidden = reset * load(hidden, (i, 2, k))
            new = 2 * sigmoid(2 * (load(inputs, (i, 2, k)) + gated_hidden)) - 1
            for gate in range(3):
                prefetch(inputs, (i + _GRU_PREFETCH_ROWS, gate, k))
                prefetch(hidden, (i + _GRU_PREFETCH_ROWS, gate, k))
            prefetch(state, (i + _GRU_PREFETCH_ROWS, k))
            prefetch(grad, (i + _GRU_PREFETCH_ROWS, k))
            prefetch(state_grad, (i + _GRU_PREFETCH_ROWS, k))
            grad_output = load(grad, (i, k))
            grad_state = grad_output * update
            grad_new = (grad_output - grad_state) * (1 - new * new)
            grad_update = grad_state * (1 - update) * (load(state, (i, k)) - new)
            grad_reset = grad_new * gated_hidden * (1 - reset)
            store(inputs, (i, 0, k), grad_reset)
            store(hidden, (i, 0, k), grad_reset)
            store(inputs, (i, 1, k), grad_update)
            store(hidden, (i, 1, k), grad_update)
            store(inputs, (i, 2, k), grad_new)
            store(hidden, (i, 2, k), grad_new * reset)
            store(state_grad, (i, k), grad_state)


@vector_kernel
def scan_tile(
    projected: np.ndarray,
    first: int,
    direction: int,
    predecessor: np.ndarray,
    weight: np.ndarray,
    states: np.ndarray,
    offset: int,
    received: np.ndarray,
) -> None:
    """Scan one direction of a tile that starts at node `first`. `direction=1` runs in reverse.

    `projected` is `(rows, 2, half)`: the gate logit, and the value. Node `i` has row `i - offset` of
    `states`, and row 0 holds zeros for the nodes with no predecessor to read.
    """
    prefetch_offset = -_SWEEP_PREFETCH_ROWS if direction else _SWEEP_PREFETCH_ROWS
    for step in range(len(projected)):
        i = len(projected) - 1 - step if direction else step
        node = first + i
        previous = max(predecessor[node, direction] - offset, 0)
        factor = weight[node, direction]
        for k in range(0, projected.shape[2], LANES):
            prefetch(received, (node + prefetch_offset, direction, k))
            incoming = factor * load(states, (previous, k))
            value = load(projected, (i, 1, k))
            store(
                states, (node - offset, k), value + sigmoid(load(projected, (i, 0, k))) * (incoming - value)
            )
            store(received, (node, direction, k), incoming)


@vector_kernel
def scan_tile_backward(
    projected: np.ndarray,
    first: int,
    direction: int,
    predecessor: np.ndarray,
    weight: np.ndarray,
    state_grads: np.ndarray,
    offset: int,
    received: np.ndarray,
    grad: np.ndarray,
) -> None:
    prefetch_offset = _SWEEP_PREFETCH_ROWS if direction else -_SWEEP_PREFETCH_ROWS
    for step in range(len(projected)):
        i = step if direction else len(projected) - 1 - step
        node = first + i
        previous = max(predecessor[node, direction] - offset, 0)
        factor = weight[node, direction]
        for k in range(0, projected.shape[2], LANES):
            prefetch(projected, (i + prefetch_offset, 0, k))
            prefetch(projected, (i + prefetch_offset, 1, k))
            prefetch(state_grads, (node + prefetch_offset - offset, k))
            prefetch(grad, (node + prefetch_offset, direction, k))
            prefetch(received, (node + prefetch_offset, direction, k))
            gate = sigmoid(load(projected, (i, 0, k)))
            grad_state = load(state_grads, (node - offset, k))
            grad_incoming = load(grad, (node, direction, k)) + gate * grad_state
            store(state_grads, (previous, k), load(state_grads, (previous, k)) + factor * grad_incoming)
            grad_value = grad_state * (1 - gate)
            store(
                projected,
                (i, 0, k),
                grad_value * gate * (load(received, (node, direction, k)) - load(projected, (i, 1, k))),
            )
            store(projected, (i, 1, k), grad_value)


@vector_kernel
def pool_tile(projected: np.ndarray, graph: np.ndarray, totals: np.ndarray, first_graph: int) -> None:
    """Add each row's exp(score), and that times its value, to its graph's row of `totals`.

    `projected` is `(rows, groups, channels)`: the score, and then the values that it weights. A row whose
    graph is negative is skipped.
    """
    for i in range(len(projected)):
        row = graph[i] - first_graph
        for k in range(0, projected.shape[2] if row >= 0 else 0, LANES):
            exp_score = exp(load(projected, (i, 0, k)))
            store(totals, (row, 0, k), load(totals, (row, 0, k)) + exp_score)
            for group in range(1, projected.shape[1]):
                weighted = exp_score * load(projected, (i, group, k))
                store(totals, (row, group, k), load(totals, (row, group, k)) + weighted)


@vector_kernel
def pool_tile_backward(projected: np.ndarray, graph: np.ndarray, grad: np.ndarray) -> None:
    for i in range(len(projected)):
        row = max(graph[i], 0)
        is_included = 1.0 if graph[i] >= 0 else 0.0
        for k in range(0, projected.shape[2], LANES):
            # The gradient ignores the score clamp, so that saturated scores can recover.
            exp_score = is_included * exp(load(projected, (i, 0, k)))
            grad_score = exp_score * load(grad, (row, 0, k))
            for group in range(1, projected.shape[1]):
                grad_value = exp_score * load(grad, (row, group, k))
                grad_score = grad_score + grad_value * load(projected, (i, group, k))
                store(projected, (i, group, k), grad_value)
            store(projected, (i, 0, k), grad_score)
