"""The CPU operators other than the GGNN step and the recurrent layer."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyg_textgnn.ops.backend import disable_autocast
from pyg_textgnn.ops.cpu import loops, pooling
from pyg_textgnn.ops.cpu.sparse import SparseMatrix
from pyg_textgnn.ops.cpu.tiles import (
    LinearExpression,
    MatmulTerm,
    TiledOperation,
    TileWorker,
    evaluate_expression,
)
from pyg_textgnn.utils.jit import jit_kernel

# Position features by a node's index in its graph. Later nodes get the last value.
_POSITIONS = np.arange(8193, dtype=np.float32)  # Bounded, for texts longer than any in training.
_LOG_POSITIONS = np.log1p(_POSITIONS) / 2 - 1.5
_START_PROXIMITY = 2 * np.exp(_POSITIONS[:513] / -16)  # Later values would be denormal, which is slow.


def sum_projections(
    projections: Sequence[tuple[Tensor, Tensor]], bias: Tensor | None, lookup: tuple[Tensor, Tensor] | None
) -> Tensor:
    terms = [MatmulTerm(x, None, weight.t()) for x, weight in projections]
    if lookup is not None:
        table, index = lookup
        terms.insert(0, MatmulTerm(table, SparseMatrix.from_index(index.numpy(), len(table))))
    return evaluate_expression(LinearExpression(terms, bias))


def scatter_rows(values: Tensor, source: Tensor, target: Tensor, weight: Tensor, num_rows: int) -> Tensor:
    valid_entries = np.flatnonzero(target.numpy() >= 0)
    row, col, value = (tensor.numpy()[valid_entries] for tensor in (target, source, weight))
    return evaluate_expression(
        LinearExpression(
            [MatmulTerm(values, SparseMatrix.from_coo(row, col, value, (num_rows, len(values))))]
        )
    )


def index_unique(keys: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    array = keys.numpy()
    is_present = np.zeros(array.max(initial=0) + 1, bool)
    is_present[array[mask.numpy()]] = True
    values = np.flatnonzero(is_present)
    row_of_key = np.empty(len(is_present), np.int64)
    row_of_key[values] = np.arange(len(values))
    return torch.from_numpy(values), torch.from_numpy(row_of_key[array])


def compute_positions(mask: Tensor, last_nodes: Tensor) -> Tensor:
    positions = np.zeros((len(mask), 3), np.float32)
    _fill_positions(last_nodes.numpy(), mask.numpy(), _LOG_POSITIONS, _START_PROXIMITY, positions)
    return torch.from_numpy(positions)


@jit_kernel
def _fill_positions(
    last_nodes: np.ndarray,
    mask: np.ndarray,
    log_positions: np.ndarray,
    start_proximity: np.ndarray,
    positions: np.ndarray,
) -> None:
    first = 0
    for last in last_nodes:
        length = 0
        for node in range(first, last + 1):
            length += mask[node]
        for index in range(last + 1 - first):
            if mask[first + index]:
                positions[first + index, 0] = log_positions[min(index, len(log_positions) - 1)]
                positions[first + index, 1] = 2 * index / length - 1
                positions[first + index, 2] = start_proximity[min(index, len(start_proximity) - 1)]
        first = last + 1


_EPSILON = 2.0**-90  # Far below any node's weight. It makes a graph with no unmasked node give 0.
# With this many channels per softmax, it is faster to pool the states, and project one vector per softmax.
_MIN_GROUPS_TO_POOL_STATES = 4


def softmax_pool(
    x: Tensor, weight: Tensor, num_scores: int, mask: Tensor, graph: Tensor, last_nodes: Tensor
) -> Tensor:
    """Scores are clamped to `MAX_EXPONENT`, so the softmax needs no pass to find each graph's maximum."""
    num_groups = len(weight) // num_scores
    if num_groups >= _MIN_GROUPS_TO_POOL_STATES:
        score_weight, value_weight = weight[:num_scores], weight[num_scores:]
        sums = _StateTotals(mask.numpy(), graph.numpy(), len(last_nodes))(
            LinearExpression([MatmulTerm(x)]), LinearExpression([MatmulTerm(x, None, score_weight.t())])
        ).sum(dim=0)
        with disable_autocast(x):
            values = torch.einsum("gcs,ksc->gks", sums[:, :-1], value_weight.unflatten(0, (-1, num_scores)))
        return (values / (sums[:, -1:] + _EPSILON)).flatten(1)
    operation = _SoftmaxTotals(mask.numpy(), graph.numpy(), len(last_nodes), num_groups)
    total, weighted = (
        operation(LinearExpression([MatmulTerm(x, None, weight.t())]))
        .sum(dim=0)
        .split([1, num_groups - 1], dim=1)
    )
    return (weighted / (total + _EPSILON)).flatten(1)


class _SoftmaxTotals(TiledOperation):
    """`(workers, graphs, groups, scores)`: the sums of `exp(score)`, then of that times each value group."""

    def __init__(self, mask: np.ndarray, graph: np.ndarray, num_graphs: int, num_groups: int) -> None:
        self.graph = graph
        self.masked_graph = np.where(mask, graph, np.int64(-1))
        self.num_graphs = num_graphs
        self.num_groups = num_groups

    def allocate_output(self) -> Tensor:
        shape = (
            len(self.workers),
            self.num_graphs,
            self.num_groups,
            self.expressions[0].width // self.num_groups,
        )
        return torch.zeros(shape, dtype=torch.float32, device="cpu")

    def forward(self, worker: TileWorker, out: np.ndarray) -> None:
        graph = self.graph
        for tile in worker.tiles:
            # Per-tile partial sums limit the rounding error over millions of terms.
            first = int(graph[tile.start])
            totals = out[worker.index, first : graph[tile.stop - 1] + 1]
            tile_totals = np.zeros_like(totals)
            projected = worker.evaluate_and_save(self.expressions[0], tile).reshape(-1, *totals.shape[1:])
            loops.pool_tile(projected, self.masked_graph[tile], tile_totals, first)
            totals += tile_totals

    def backward(self, worker: TileWorker, out: None, grad: np.ndarray) -> None:
        for tile in worker.tiles:
            projected = worker.evaluate(self.expressions[0], tile)
            by_group = projected.reshape(-1, *grad.shape[2:])
            loops.pool_tile_backward(by_group, self.masked_graph[tile], grad[worker.index])
            worker.add_gradient(self.expressions[0], tile, projected)


class _StateTotals(TiledOperation):
    """`(workers, graphs, C + 1, scores)`: the sums of `exp(score)` times the states, and then times 1."""

    def __init__(self, mask: np.ndarray, graph: np.ndarray, num_graphs: int) -> None:
        self.mask = np.ascontiguousarray(mask)
        self.graph = np.ascontiguousarray(graph)
        self.num_graphs = num_graphs

    def allocate_output(self) -> Tensor:
        states, scores = self.expressions
        shape = len(self.workers), self.num_graphs, states.width + 1, scores.width
        return torch.zeros(shape, dtype=torch.float32, device="cpu")

    def forward(self, worker: TileWorker, out: np.ndarray) -> None:
        for tile in worker.tiles:
            states, scores = (worker.evaluate_and_save(expression, tile) for expression in self.expressions)
            pooling.pool_states(states, scores, self.mask[tile], self.graph[tile], out[worker.index])

    def backward(self, worker: TileWorker, out: None, grad: np.ndarray) -> None:
        for tile in worker.tiles:
            states, scores = (worker.evaluate(expression, tile) for expression in self.expressions)
            state_grads = np.empty_like(states)
            segments = self.mask[tile], self.graph[tile]
            pooling.pool_states_backward(states, scores, *segments, grad[worker.index], state_grads)
            worker.add_gradient(self.expressions[0], tile, state_grads)
            worker.add_gradient(self.expressions[1], tile, scores)


def apply_dropout(x: Tensor, p: float) -> Tensor:
    """The mask is a hash, recomputed for backward. torch's CPU generator draws one number at a time."""
    return _Dropout.apply(x, p, int(torch.randint(2**62, ())))


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, p: float, seed: int) -> Tensor:
        ctx.mask = p, seed
        inputs = x.detach().contiguous()
        out = torch.empty_like(inputs)
        _apply_mask(inputs.numpy().reshape(-1), out.numpy().reshape(-1), float(p), seed)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Dropout.apply(grad, *ctx.mask), None, None


@jit_kernel
def _apply_mask(x: np.ndarray, out: np.ndarray, p: float, seed: int) -> None:
    """Drop each element by a counter-based hash of its index and `seed`, so that the loop vectorizes."""
    threshold = np.uint32(p * 2**32)
    scale = np.float32(1 / (1 - p))
    for i in range(len(x)):
        # A multiply-xorshift mixing function.
        hash_value = np.uint32((i + seed) * 0x9E3779B1)
        hash_value = np.uint32((hash_value ^ (hash_value >> 16) ^ (seed >> 32)) * 0x85EBCA6B)
        hash_value = np.uint32((hash_value ^ (hash_value >> 13)) * 0xC2B2AE35)
        out[i] = x[i] * (scale if hash_value >= threshold else np.float32(0))
