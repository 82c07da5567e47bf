"""The network that labels each span of a document."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Linear, ModuleList
from torch_geometric.data import Data

from pyg_textgnn import ops
from pyg_textgnn.nn.batch import GraphBatch
from pyg_textgnn.nn.node_embedding import check_width
from pyg_textgnn.nn.text_gnn import TextGNN
from pyg_textgnn.nn.typed_ggnn_conv import TypedGGNNConv
from pyg_textgnn.utils.device import move_to_device
from pyg_textgnn.utils.errors import InputError, Option

SPAN_KEYS = ("span_node_index", "span_size", "span_attr", "span_shift")


class SpanGNN(TextGNN):
    r"""A :class:`TextGNN` with one output row for each span, in place of one for each document.

    After the steps on the document's graph, each span becomes a node. It starts from the readout of its
    words, the states of its first and last word, and its features :math:`\mathbf{a}_s`:

    .. math::
        \mathbf{u}_s = \tanh \mathbf{W} \, [\mathrm{readout}(\mathbf{h}_{i \in s}) \, \Vert \,
        \mathbf{h}_{\mathrm{first}(s)} \, \Vert \, \mathbf{h}_{\mathrm{last}(s)} \, \Vert \, \mathbf{a}_s]

    The spans of a document form a chain in reading order, which :class:`TypedGGNNConv` sweeps in both
    directions. The last layer reads :math:`\mathbf{u}_s` and the span's last state. Batches need the
    attributes that :class:`pyg_textgnn.graph.span_nodes.SpanNodes` adds.

    Args:
        *args: Passed to :class:`TextGNN`.
        span_channels: The width of the batch's `span_attr`.
        num_span_steps: The number of sweeps along the spans.
        **kwargs: Passed to :class:`TextGNN`. The readout must pool words.
    """

    def __init__(
        self,
        *args: Any,
        span_channels: int = 5,
        num_span_steps: int = 2,
        readout: Any = "sharp_attention",
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, readout=readout, **kwargs)
        if not self.readout.reads_words:
            raise InputError(Option("readout"), " must pool the words of a span, as mean does")
        channels = self.virtual.size(1)
        self.span_channels = span_channels
        self.project_spans = Linear(self.readout.out_channels + 2 * channels + span_channels, 2 * channels)
        self.span_convs: Any = ModuleList(
            TypedGGNNConv(2 * channels, 1, update_bias=1.0, sweep=[0]) for _ in range(num_span_steps)
        )
        self.classify = Linear(4 * channels, self.classify.out_features)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if hasattr(self, "span_convs"):  # The constructor of TextGNN calls this before they exist.
            for module in (self.project_spans, *self.span_convs):
                module.reset_parameters()

    def get_forward_inputs(self, data: Data) -> dict[str, Tensor]:
        return super().get_forward_inputs(data) | {key: data[key] for key in SPAN_KEYS}

    def supports_padding(self) -> bool:
        return False

    def apply_readout(self, states: Sequence[Tensor], batch: GraphBatch) -> Tensor:
        """Return the span vectors, of shape `(spans, 4 * hidden_channels)`, in the order of the input."""
        data, device, dtype = batch.data, batch.device, self.virtual.dtype
        check_width(data.to_dict(), "span_attr", "span_channels", self.span_channels)
        if data.span_size.size(0) == 0:
            return states[-1].sum().to(dtype).expand(0, self.classify.in_features)

        # Indices are computed on the batch's own device, so that a host batch causes no synchronization.
        nodes, sizes = data.span_node_index, data.span_size
        ptr = F.pad(sizes.cumsum(0), (1, 0))
        passages = ptr[1:] - 1
        is_passage = torch.zeros_like(nodes).index_fill(0, passages, 1)
        # To the readout, a span is a graph of its own, with copies of its words and of PASSAGE.
        spans = GraphBatch(Data(is_passage, batch=is_passage.cumsum(0) - is_passage, ptr=ptr), 1, device)
        index = move_to_device(nodes, device)
        steps = [x.to(dtype).index_select(0, index) for x in states]
        boundaries = torch.stack([ptr[:-1], torch.maximum(passages - 1, ptr[:-1])], dim=1)
        boundary_states = steps[-1].index_select(0, move_to_device(boundaries.flatten(), device))
        inputs = [
            self.readout(steps, spans).to(dtype),
            boundary_states.view(sizes.size(0), -1),
            move_to_device(data.span_attr, device).to(dtype),
        ]
        x = ops.dropout(torch.cat(inputs, dim=1), self.dropout, self.training)
        x = initial = self.project_spans(x).to(dtype).tanh()

        edge_index, edge_type, edge_weight = _link_spans(nodes[passages])
        if ops.is_reference_mode():
            edges: tuple[Any, ...] = edge_index, edge_type, edge_weight
        else:
            edges = (ops.TypedAdjacency(edge_index, edge_type, len(x), edge_weight, backend=self.backend),)
        for conv in self.span_convs:
            x = conv(x, *edges).to(dtype)
        order = data.span_shift + torch.arange(data.span_shift.size(0), device=nodes.device)
        return torch.cat([initial, x], dim=1).index_select(0, move_to_device(order, device))


def _link_spans(document: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return edges between consecutive spans. Weight 0 cuts the chain where `document` changes."""
    index = torch.arange(document.size(0), device=document.device)
    edges = torch.stack([index[:-1], index[1:]])
    weight = (document[:-1] == document[1:]).float().repeat(2)
    return torch.cat([edges, edges.flip(0)], dim=1), torch.zeros_like(weight, dtype=torch.long), weight
