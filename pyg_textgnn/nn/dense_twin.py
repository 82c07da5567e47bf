import copy
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.utils import to_dense_batch

from pyg_textgnn.nn.batch import GraphBatch
from pyg_textgnn.nn.text_gnn import TextGNN
from pyg_textgnn.nn.typed_ggnn_conv import TypedGGNNConv


class DenseBatch(NamedTuple):
    """Documents that are padded to `n` nodes.

    Attributes:
        mask: `(documents, n)`: False at padding.
        adjacency: `(types, 1 + edge channels, documents, n, n)`. Entry `[t, 0, b, i, j]` weighs the message
            from `j` to `i`, and `[t, 1 + k, b, i, j]` is that times channel `k` of the edge's vector.
        passages: The document and the position of each PASSAGE node.
        sparse: For the embedding and the readout, which involve no edges.
    """

    mask: Tensor
    adjacency: Tensor
    passages: tuple[Tensor, Tensor]
    sparse: GraphBatch


class DenseTwin(torch.nn.Module):
    """A :class:`TextGNN`'s function and weights on padded, dense adjacency matrices.

    It is a reference implementation and a benchmark baseline. Memory is quadratic in the length of the
    longest document in the batch.

    Args:
        model: The network whose parameters are shared. Its `aggr` must be `"mean"` or `"sum"`.
    """

    def __init__(self, model: TextGNN) -> None:
        super().__init__()
        self.model = model
        self.convs = [conv for conv in model.convs if type(conv) is TypedGGNNConv and conv.aggr != "max"]
        if not 0 < len(self.convs) == len(model.convs):
            raise ValueError("the dense twin needs steps of TypedGGNNConv with a mean or a sum")

    def prepare(self, data: Data, dtype: torch.dtype | None = None) -> DenseBatch:
        """Pad a batch, on the model's device. `dtype` is that of the adjacency."""
        conv = self.convs[0]
        sparse = self.model.prepare(data)
        data = copy.copy(data).to(self.model.virtual.device)
        document = torch.zeros_like(data.x) if data.batch is None else data.batch
        _, mask = to_dense_batch(data.x, document)
        position = mask.nonzero()[:, 1]
        source, target = data.edge_index

        value = torch.ones_like(source, dtype=torch.float32) if data.edge_weight is None else data.edge_weight
        if conv.aggr == "mean":
            bucket = data.edge_type * len(document) + target
            counts = torch.bincount(bucket)[bucket]
            for swept in conv.sweep:  # Each direction has at most one edge per node.
                counts[data.edge_type == swept] = 1
            value = value / counts
        values = [value] if data.edge_attr is None else [value, *(value * data.edge_attr.t())]

        shape = (conv.num_edge_types, len(values), *mask.shape, mask.size(1))
        adjacency = self.model.virtual.new_zeros(shape, dtype=dtype)
        entries = (data.edge_type, document[target], position[target], position[source])
        for matrices, value in zip(adjacency.unbind(1), values, strict=True):
            matrices.index_put_(entries, value.to(adjacency.dtype), accumulate=True)
        passages = document[sparse.passage_nodes], position[sparse.passage_nodes]
        return DenseBatch(mask, adjacency, passages, sparse)

    def forward(self, data: Data | DenseBatch) -> Tensor:
        """Return the logits of each document, of shape `(documents, out_channels)`."""
        mask, adjacency, passages, sparse = data if isinstance(data, DenseBatch) else self.prepare(data)
        model = self.model
        initial_states = model.embed(sparse)
        h = initial_states.new_zeros(*mask.shape, initial_states.size(1)).index_put_((mask,), initial_states)
        states = []
        for conv in map(model.get_conv, range(model.num_steps)):
            h = self.step(conv, adjacency, h)
            states.append(h[mask if model.reads_words else passages])
        return model.classify(F.dropout(model.apply_readout(states, sparse), model.dropout, self.training))

    @staticmethod
    def step(conv: TypedGGNNConv, adjacency: Tensor, h: Tensor) -> Tensor:
        """Return the layer's update of the states `h`, of shape `(documents, n, channels)`."""
        gates = {swept: (h @ weight + bias).sigmoid() for swept, weight, bias in conv.get_sweep_gates()}
        messages = []
        for edge_type, (matrices, weight) in enumerate(
            zip(adjacency, conv.compute_type_matrices(), strict=True)
        ):
            if edge_type not in gates:
                messages.append(_aggregate_messages(conv, matrices, h) @ weight)
                continue
            # The first half of the channels reads earlier nodes, whose edges lie below the diagonal.
            directions = matrices.tril(), matrices.triu()
            halves = weight.tensor_split(2, dim=1), gates[edge_type].tensor_split(2, dim=2)
            swept = [
                _scan_messages(direction[0], _aggregate_messages(conv, direction, h) @ half_weight, half_gate)
                for direction, half_weight, half_gate in zip(directions, *halves, strict=True)
            ]
            messages.append(torch.cat(swept, dim=2))
        message = sum(messages[1:], messages[0])
        return conv.gru(message.flatten(0, 1), h.flatten(0, 1)).view_as(h)


def _aggregate_messages(conv: TypedGGNNConv, matrices: Tensor, h: Tensor) -> Tensor:
    """Return the weighted sum of what one type's edges send, each scaled and shifted by its vector."""
    total = matrices[0] @ h
    if conv.edge_encoder is not None:
        for matrix, column in zip(matrices[1:], conv.edge_encoder.weight.t(), strict=True):
            scale, shift = column.chunk(2)
            total = total + matrix @ (scale * h + shift)
    return total


def _scan_messages(matrix: Tensor, one_hop: Tensor, gate: Tensor) -> Tensor:
    """Propagate `one_hop` by a gated scan along `matrix`, which has at most one nonzero per row."""
    weight = matrix.sum(dim=2, keepdim=True)
    predecessor = matrix.abs().argmax(dim=2, keepdim=True)
    gate = gate.float() if gate.element_size() < 4 else gate  # Long products of gates need fp32.
    predecessor_gate = gate.take_along_dim(predecessor, dim=1)
    total = (1 - predecessor_gate) * one_hop
    carry = weight * predecessor_gate
    for _ in range(matrix.size(1).bit_length()):  # Pointer doubling.
        total = total + carry * total.take_along_dim(predecessor, dim=1)
        carry = carry * carry.take_along_dim(predecessor, dim=1)
        predecessor = predecessor.take_along_dim(predecessor, dim=1)
    return total.to(one_hop.dtype)
