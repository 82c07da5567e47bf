"""The GGNN step on a CPU: the choice of matrix products, the sweep and the GRU update."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import GRUCell

from pyg_textgnn.ops.adjacency import TypedAdjacency
from pyg_textgnn.ops.cpu import loops
from pyg_textgnn.ops.cpu.sparse import ScanIndex, get_factorization, get_scan_index, get_selectors
from pyg_textgnn.ops.cpu.tiles import (
    LinearExpression,
    MatmulTerm,
    TiledOperation,
    TileWorker,
    evaluate_expression,
    project,
)

_MAX_SHARED_FRACTION = 0.6  # Below this ratio of input rows to nodes, project before aggregating.


def ggnn_step(
    x: Tensor,
    adjacency: TypedAdjacency,
    aggr: str,
    matrices: Tensor,
    gates: Sequence[tuple[int, Tensor, Tensor]],
    gru: GRUCell,
) -> Tensor:
    channels = gru.hidden_size
    node_selector, row_selector, self_selector = get_selectors(adjacency)
    swept = [type_id for type_id, *_ in gates]
    factorizations = {
        type_id: factors
        for type_id in range(len(matrices))
        if type_id not in swept and (factors := get_factorization(adjacency, type_id, aggr))
    }
    is_shared = len(x) < _MAX_SHARED_FRACTION * adjacency.num_rows and aggr != "max"
    # Multiplying a type's matrix into the GRU's saves a product for each node if that type is the only one
    # with a message for each node. With more types, the wider sums would cost more than that.
    num_unfactorized = sum(factors.gather is None for factors in factorizations.values())
    input_weight = gru.weight_ih.t()
    is_folded = bool(factorizations) and not gates and num_unfactorized <= 1
    is_folded &= adjacency.num_rows > 4 * channels * len(matrices)
    if is_folded:
        matrices = project(matrices.flatten(0, 1), input_weight).unflatten(0, (-1, channels))
    weights = matrices.unbind()

    terms = []
    for type_id, (gather, scatter) in factorizations.items():
        if aggr == "max":
            terms.append(MatmulTerm(scatter.reduce_max(x), None, weights[type_id]))
        elif gather is not None or is_shared:
            terms.append(
                MatmulTerm(
                    evaluate_expression(LinearExpression([MatmulTerm(x, gather, weights[type_id])])), scatter
                )
            )
        else:
            terms.append(MatmulTerm(x, scatter, weights[type_id]))
    for type_id, gate_weight, gate_bias in gates:
        states = (
            x
            if node_selector is None
            else evaluate_expression(LinearExpression([MatmulTerm(x, node_selector)]))
        )
        scan_index = get_scan_index(adjacency, type_id)
        terms.append(
            MatmulTerm(_run_sweep(states, weights[type_id], gate_weight, gate_bias, scan_index), row_selector)
        )
    if not terms:  # A product with 0 gives each weight a gradient, as in the reference.
        terms.append(MatmulTerm(x, self_selector, 0 * matrices.sum(dim=0)))
    inputs = LinearExpression(
        terms if is_folded else [MatmulTerm(LinearExpression(terms), None, input_weight)], gru.bias_ih
    )

    hidden = LinearExpression([MatmulTerm(x, self_selector, gru.weight_hh.t())], gru.bias_hh)
    if is_shared:
        hidden = LinearExpression([MatmulTerm(project(x, gru.weight_hh.t(), gru.bias_hh), self_selector)])
    return _GRUUpdate()(LinearExpression([MatmulTerm(x, self_selector)]), inputs, hidden)


def _run_sweep(
    states: Tensor, matrix: Tensor, gate_weight: Tensor, gate_bias: Tensor, scan_index: ScanIndex
) -> Tensor:
    """Return what each node receives from a gated scan of `states @ matrix`."""
    channels = len(matrix)
    if channels % 2:  # The second direction gets a padding channel.
        matrix, gate_weight, gate_bias = (F.pad(part, (0, 1)) for part in (matrix, gate_weight, gate_bias))
    # For each direction, a node sends the gate logit, and then the value.
    weights = torch.cat([gate_weight.view(channels, 2, -1), matrix.view(channels, 2, -1)], dim=2)
    biases = F.pad(gate_bias.view(2, -1), (0, len(gate_bias) // 2))
    # The directions visit the tiles in opposite orders, so each has its own product.
    directions = zip(weights.unbind(1), biases.unbind(), strict=True)
    received = _GatedScan(scan_index)(
        *(LinearExpression([MatmulTerm(states, None, weight)], bias) for weight, bias in directions)
    )
    return received[:, :channels] if channels % 2 else received


class _GatedScan(TiledOperation):
    reads_output = True

    def __init__(self, scan_index: ScanIndex) -> None:
        self.scan_index = scan_index

    def partition_rows(self, num_threads: int) -> list[int]:
        """Partition the rows at chain boundaries, so that no chain spans two threads."""
        uniform_boundaries = super().partition_rows(num_threads)
        if num_threads == 1:
            return uniform_boundaries
        split_points = np.flatnonzero(self.scan_index.crossing_changes.cumsum() == 0)
        nearest = ((split_points[:-1] + split_points[1:]) / 2).searchsorted(uniform_boundaries)
        return sorted(set(split_points[nearest].tolist()))

    def forward(self, worker: TileWorker, out: np.ndarray) -> None:
        for direction, expression in enumerate(self.expressions):
            loop_arguments = self._get_loop_arguments(worker, direction, out)
            for tile in reversed(worker.tiles) if direction else worker.tiles:
                loops.scan_tile(
                    _split_halves(worker.evaluate_and_save(expression, tile)), tile.start, *loop_arguments
                )
            del loop_arguments  # Else both directions' states would be in memory at once.

    def backward(self, worker: TileWorker, out: np.ndarray, grad: np.ndarray) -> None:
        for direction, expression in enumerate(self.expressions):
            loop_arguments = self._get_loop_arguments(worker, direction, out)
            for tile in worker.tiles if direction else reversed(worker.tiles):
                projected = worker.evaluate(expression, tile)
                loops.scan_tile_backward(
                    _split_halves(projected), tile.start, *loop_arguments, _split_halves(grad)
                )
                worker.add_gradient(expression, tile, projected)
            del loop_arguments

    def _get_loop_arguments(self, worker: TileWorker, direction: int, out: np.ndarray) -> tuple:
        """Return the scan kernel's arguments that are common to all tiles of one direction."""
        offset = worker.rows.start - 1
        states = np.zeros((worker.rows.stop - offset, out.shape[1] // 2), np.float32)
        return (
            direction,
            self.scan_index.predecessor,
            self.scan_index.weight,
            states,
            offset,
            _split_halves(out),
        )


def _split_halves(values: np.ndarray) -> np.ndarray:
    return values.reshape(len(values), 2, values.shape[1] // 2)


class _GRUUpdate(TiledOperation):
    """`torch.nn.GRUCell`, from the old state and the products with its input and its hidden weights."""

    def forward(self, worker: TileWorker, out: np.ndarray) -> None:
        for tile in worker.tiles:
            state, inputs, hidden = (
                worker.evaluate_and_save(expression, tile) for expression in self.expressions
            )
            loops.update_gru(_split_gates(inputs), _split_gates(hidden), state, out[tile])

    def backward(self, worker: TileWorker, out: None, grad: np.ndarray) -> None:
        for tile in worker.tiles:
            state, inputs, hidden = (worker.evaluate(expression, tile) for expression in self.expressions)
            state_grad = np.empty_like(state)
            loops.update_gru_backward(
                _split_gates(inputs), _split_gates(hidden), state, grad[tile], state_grad
            )
            for expression, expression_grad in zip(
                self.expressions, (state_grad, inputs, hidden), strict=True
            ):
                worker.add_gradient(expression, tile, expression_grad)


def _split_gates(values: np.ndarray) -> np.ndarray:
    return values.reshape(len(values), 3, -1)
