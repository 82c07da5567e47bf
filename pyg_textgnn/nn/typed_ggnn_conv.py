from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import GRUCell, Linear, ModuleList, Parameter
from torch_geometric.nn import MaxAggregation, MeanAggregation, MessagePassing, SumAggregation
from torch_geometric.nn.inits import glorot
from torch_geometric.typing import OptTensor

from pyg_textgnn import ops
from pyg_textgnn.ops import TypedAdjacency
from pyg_textgnn.utils.device import move_to_device

AGGREGATIONS = {"mean": MeanAggregation, "sum": SumAggregation, "max": MaxAggregation}
TYPE_WEIGHTS = ("matrix", "scalar")
_HOOKS = [
    f"_{stage}_forward{when}_hooks"
    for stage in ("propagate", "message", "aggregate")
    for when in ("_pre", "")
]


class TypedGGNNConv(MessagePassing):
    r"""One step of a gated graph neural network (`Li et al., 2016 <https://arxiv.org/abs/1511.05493>`_)
    with weights for each edge type.

    .. math::
        \mathbf{m}_i &= \sum_t g_t \mathbf{W}_t \, \mathrm{mean}_{j \in \mathcal{N}_t(i)} \,
        e_{j,i} \mathbf{h}_j

        \mathbf{h}^{\prime}_i &= \mathrm{GRU}(\mathbf{m}_i, \mathbf{h}_i)

    A reduction over no edges is 0.

    A type in `sweep` replaces one-hop aggregation by a gated scan along its chains. The first half of
    the channels follows the edges from earlier nodes, and the rest follows those from later nodes. In each
    direction a node may have one predecessor :math:`p`, and it receives :math:`\mathbf{r}_i`, or else 0:

    .. math::
        \mathbf{r}_i = e_{p,i} \, (\mathbf{z}_p \odot \mathbf{r}_p + (1 - \mathbf{z}_p) \odot
        g_t \mathbf{W}_t \mathbf{h}_p), \quad \mathbf{z}_p = \sigma(\mathbf{U}_t \mathbf{h}_p + \mathbf{b}_t)

    A weight applies at every hop, so 0 cuts a chain, and weights above 1 can grow without bound. A second
    predecessor or a self-loop raises :class:`SweepError`.

    With `edge_channels`, an edge's vector :math:`\mathbf{a}` scales and shifts the state that the edge sends:
    :math:`\mathbf{h}_j` becomes :math:`(1 + \mathbf{Aa}) \odot \mathbf{h}_j + \mathbf{Ba}`.

    The reference path is a single :meth:`propagate`. Where :meth:`has_fast_path`, a fused operator computes
    the same result for a :class:`TypedAdjacency`, and on CUDA also for raw edges whose weights need no
    gradient.

    Args:
        channels: The size of a node's state.
        num_edge_types: The number of edge types.
        aggr: `"mean"`, `"sum"` or `"max"`, within each type.
        type_weights: `"matrix"` learns :math:`\mathbf{W}_t`. `"scalar"` keeps it at the identity.
        initial_gains: The initial value of each learned scalar :math:`g_t`. By default 1.
        update_bias: Added to the initial bias of the GRU's update gate. Above 0, nodes start by keeping
            their state.
        sweep: The ids of the types to sweep.
        edge_channels: The size of `edge_attr`, or 0 for none.
        **kwargs: Passed to :class:`torch_geometric.nn.conv.MessagePassing`.

    Shapes:
        - **input:** states :math:`(N, C)`, `edge_index` :math:`(2, E)`, `edge_type` :math:`(E,)`,
          `edge_weight` :math:`(E,)` *(optional)*, `rows` :math:`(R,)` *(optional)*,
          `edge_attr` :math:`(E, D)` *(with edge_channels)*
        - **output:** states :math:`(N, C)`, or :math:`(R, C)` for the nodes in `rows`
    """

    def __init__(
        self,
        channels: int,
        num_edge_types: int,
        aggr: str = "mean",
        type_weights: str = "matrix",
        initial_gains: Sequence[float] | None = None,
        update_bias: float = 0.0,
        sweep: Sequence[int] = (),
        edge_channels: int = 0,
        **kwargs: Any,
    ) -> None:
        if aggr not in AGGREGATIONS:
            raise ValueError(f"aggr must be one of {', '.join(AGGREGATIONS)}, not {aggr!r}")
        if type_weights not in TYPE_WEIGHTS:
            raise ValueError(f"type_weights must be one of {', '.join(TYPE_WEIGHTS)}, not {type_weights!r}")
        if initial_gains is not None and len(initial_gains) != num_edge_types:
            raise ValueError(f"initial_gains needs {num_edge_types} values, one for each edge type")
        if len(set(sweep)) < len(sweep) or not set(sweep) <= set(range(num_edge_types)):
            raise ValueError(f"sweep must hold distinct type ids from 0 to {num_edge_types - 1}, not {sweep}")
        super().__init__(aggr=aggr, node_dim=0, **kwargs)
        self.channels = channels
        self.num_edge_types = num_edge_types
        self.update_bias = update_bias
        self.sweep = tuple(map(int, sweep))
        self.edge_channels = edge_channels
        self.initial_gains = [1.0] * num_edge_types if initial_gains is None else list(initial_gains)
        self.gain = Parameter(torch.empty(num_edge_types))
        shape = (num_edge_types, channels, channels)
        self.weight = Parameter(torch.empty(shape)) if type_weights == "matrix" else None
        self.gru = GRUCell(channels, channels)
        self.gates: Any = ModuleList(Linear(channels, channels) for _ in self.sweep)
        self.edge_encoder = Linear(edge_channels, 2 * channels, bias=False) if edge_channels else None
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        super().reset_parameters()
        glorot(self.weight)
        self.gain.copy_(torch.tensor(self.initial_gains))
        self.gru.reset_parameters()
        self.gru.bias_hh[self.channels : 2 * self.channels] += self.update_bias
        for gate in self.gates:
            gate.reset_parameters()
            # In each direction, the initial receptive fields range from 1 to about 20 nodes.
            for half in gate.bias.tensor_split(2):
                half.copy_(torch.linspace(-1, 3, len(half)))
        if self.edge_encoder is not None:
            self.edge_encoder.reset_parameters()

    def compute_type_matrices(self) -> Tensor:
        """Return `g_t W_t` for each type, of shape `(types, channels, channels)`, to multiply row vectors."""
        weight = torch.diag(self.gain.new_ones(self.channels)) if self.weight is None else self.weight
        return self.gain[:, None, None] * weight

    def get_sweep_gates(self) -> list[tuple[int, Tensor, Tensor]]:
        """Return each swept type with its gate's `U`, to multiply row vectors, and its `b`."""
        return [(t, gate.weight.t(), gate.bias) for t, gate in zip(self.sweep, self.gates, strict=True)]

    def forward(
        self,
        x: Tensor,
        edge_index: Tensor | TypedAdjacency,
        edge_type: Tensor | None = None,
        edge_weight: Tensor | None = None,
        rows: Tensor | None = None,
        edge_attr: Tensor | None = None,
    ) -> Tensor:
        """Compute one message passing step.

        Args:
            x: Node states, `(N, channels)`.
            edge_index: Sources and targets, `(2, E)`, or a :class:`TypedAdjacency` with all edge tensors.
            edge_type: Type ids, `(E,)`. Required with a raw `edge_index`.
            edge_weight: Message factors, `(E,)`.
            rows: The nodes to update, `(R,)`. By default all.
            edge_attr: Edge features, `(E, edge_channels)`.

        Returns:
            The new states, `(N, channels)`, or `(R, channels)` with `rows`.
        """
        if isinstance(edge_index, TypedAdjacency):
            if edge_type is not None or edge_weight is not None:
                raise ValueError("a TypedAdjacency already holds edge_type and edge_weight")
            adjacency = edge_index if rows is None else edge_index.select_rows(rows)
            if edge_attr is None and adjacency.edge_attr is not None:
                edge_attr = move_to_device(adjacency.edge_attr, x.device)
            if edge_attr is None and self.has_fast_path():
                return self._run_fused_step(x, adjacency)
            x = x if adjacency.columns is None else x[adjacency.columns]
            (edge_index, edge_type, edge_weight), rows = adjacency.get_edges(x.device), adjacency.rows
        elif edge_type is None:
            raise ValueError("edge_type is needed with a raw edge_index")
        elif ops.prefers_fused_step(x, edge_weight) and edge_attr is None and self.has_fast_path():
            output = self._run_fused_step(x, TypedAdjacency(edge_index, edge_type, len(x), edge_weight))
            return output if rows is None else output[rows]
        message = self.typed_messages(x, edge_index, edge_type, edge_weight, edge_attr).sum(dim=1)
        output = self.gru(message, x.to(self.gain.dtype))
        return output if rows is None else output[rows]

    def typed_messages(
        self,
        x: Tensor,
        edge_index: Tensor,
        edge_type: Tensor,
        edge_weight: Tensor | None = None,
        edge_attr: Tensor | None = None,
    ) -> Tensor:
        """Return each node's message per type, `(N, types, channels)`.

        Arguments are as in :meth:`forward`.
        """
        width = 0 if edge_attr is None else edge_attr.size(-1)
        if width != self.edge_channels:
            raise ValueError(f"edge_attr has {width} channels, but edge_channels is {self.edge_channels}")
        error = ValueError(f"edge_type must hold ids from 0 to {self.num_edge_types - 1}")
        ops.check_range(edge_type, 0, self.num_edge_types, error)
        x = x.to(self.gain.dtype)  # In bf16, a sum over a long document's words stops growing at 256.
        if self.sweep:
            return self._propagate_sweeps(x, edge_index, edge_type, edge_weight, edge_attr)
        return self._propagate_one_hop(x, edge_index, edge_type, edge_weight, edge_attr)

    def _propagate_one_hop(
        self, x: Tensor, edge_index: Tensor, edge_type: Tensor, edge_weight: OptTensor, edge_attr: OptTensor
    ) -> Tensor:
        # propagate_type: (x: Tensor, edge_type: Tensor, edge_weight: OptTensor, edge_attr: OptTensor)
        reduced = self.propagate(
            edge_index, x=x, edge_type=edge_type, edge_weight=edge_weight, edge_attr=edge_attr
        )
        return torch.einsum("ntc,tcd->ntd", reduced, self.compute_type_matrices())

    def _propagate_sweeps(
        self, x: Tensor, edge_index: Tensor, edge_type: Tensor, edge_weight: OptTensor, edge_attr: OptTensor
    ) -> Tensor:
        num_nodes = x.size(0)
        order = 1 if self.flow == "source_to_target" else -1
        source, target = edge_index.unbind()[::order]
        is_backward_edge = source > target
        # The two directions must not be averaged, so swept edges from later nodes go to a copy of the nodes.
        is_redirected = is_backward_edge & torch.stack([edge_type == type_id for type_id in self.sweep]).any(
            dim=0
        )
        redirected = torch.stack([source, torch.where(is_redirected, target + num_nodes, target)][::order])
        directional_messages = self._propagate_one_hop(
            torch.cat([x, x]), redirected, edge_type, edge_weight, edge_attr
        ).to(x.dtype)
        messages = list(directional_messages[:num_nodes].unbind(dim=1))

        weight = x.new_ones(edge_type.size(0)) if edge_weight is None else edge_weight.to(x.dtype)
        if self.explain:  # A masked edge also stops what would travel on through it.
            weight = self.explain_message(weight, num_nodes)
        half = (self.channels + 1) // 2
        for type_id, gate_layer in zip(self.sweep, self.gates, strict=True):
            ops.check_chains(source, target, edge_type, type_id, num_nodes)
            predecessor, link = ops.build_scan_index(source, target, weight, edge_type == type_id, num_nodes)
            gate = gate_layer(x).to(x.dtype).sigmoid()
            forward = (
                directional_messages[:num_nodes, type_id, :half],
                gate[:, :half],
                predecessor[:, 0],
                link[:, 0],
            )
            backward = (
                directional_messages[num_nodes:, type_id, half:],
                gate[:, half:],
                predecessor[:, 1],
                link[:, 1],
            )
            messages[type_id] = torch.cat(
                [ops.solve_recurrence(*forward), ops.solve_recurrence(*backward)], dim=1
            )
        return torch.stack(messages, dim=1)

    def message(self, x_j: Tensor, edge_weight: OptTensor, edge_attr: OptTensor = None) -> Tensor:
        if edge_attr is not None and self.edge_encoder is not None:
            scale, shift = self.edge_encoder(edge_attr.to(x_j.dtype)).to(x_j.dtype).chunk(2, dim=1)
            x_j = (1 + scale) * x_j + shift
        return x_j if edge_weight is None else edge_weight[:, None] * x_j

    def aggregate(self, inputs: Tensor, index: Tensor, edge_type: Tensor, dim_size: int) -> Tensor:
        types = self.num_edge_types
        reduced = self.aggr_module(inputs, index * types + edge_type, dim_size=dim_size * types, dim=0)
        return reduced.view(dim_size, types, self.channels)

    def has_fast_path(self) -> bool:
        """Return whether the fused operator computes this layer. It would skip any override or hook."""
        if self.explain or self.edge_channels or self.flow != "source_to_target":
            return False
        for name in ("typed_messages", "message", "aggregate", "update"):
            if getattr(getattr(self, name), "__func__", None) is not getattr(TypedGGNNConv, name):
                return False
        # PyG gives each class a `propagate` of its own, in a module that it generates.
        generated = f"{type(self).__module__}_{type(self).__name__}_propagate"
        if self.propagate.__module__ not in (generated, MessagePassing.__module__):
            return False
        hooks = [getattr(self, name) for name in _HOOKS]
        for part in (self.aggr_module, self.gru, *self.gates):
            hooks += [part._forward_pre_hooks, part._forward_hooks]
        return (
            type(self.gru) is GRUCell and type(self.aggr_module) is AGGREGATIONS[self.aggr] and not any(hooks)
        )

    def _run_fused_step(self, x: Tensor, adjacency: TypedAdjacency) -> Tensor:
        return ops.ggnn_step(
            x, adjacency, self.aggr, self.compute_type_matrices(), self.get_sweep_gates(), self.gru
        )

    def __repr__(self) -> str:
        swept = f", sweep={list(self.sweep)}" if self.sweep else ""
        return f"{type(self).__name__}({self.channels}, num_edge_types={self.num_edge_types}{swept})"
