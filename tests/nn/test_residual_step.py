import pytest
import torch
import torch.nn.functional as F
from torch_geometric.data import Batch
from torch_geometric.nn import CGConv, GATConv, GATv2Conv, GCNConv, GPSConv, SAGEConv, TransformerConv

from pyg_textgnn.nn import TextGNN, TypedGGNNConv
from pyg_textgnn.utils.errors import InputError
from tests.nn.graphs import NUM_WORDS, get_tensors, make_graph


def make_network(conv, **options):
    return TextGNN(NUM_WORDS, 3, in_channels=6, hidden_channels=8, num_steps=1, conv=conv, **options).eval()


@pytest.mark.parametrize(
    "conv", [GATv2Conv, TransformerConv, lambda channels: GATv2Conv(channels, channels, edge_dim=2)]
)
def test_layer_receives_edge_attr(conv):
    model, data = make_network(conv, edge_channels=2), make_graph(5)
    data.edge_attr = torch.randn(data.num_edges, 2)
    initial_states, final_states = model.node_states(data)
    layer = model.convs[0].layer
    assert layer.edge_dim == 2
    torch.testing.assert_close(
        final_states, initial_states + F.elu(layer(initial_states, data.edge_index, data.edge_attr))
    )


@pytest.mark.parametrize(
    ("conv", "message"),
    [
        (GCNConv, "cannot read: use conv='GATv2Conv'.*spans:FIELD:unlabelled"),
        (CGConv, r"is called as layer\(x, edge_index\)"),
        (lambda channels: GATConv(channels, channels, heads=2, edge_dim=2), r"gave the shape \(2, 16\)"),
        (lambda channels: GATConv(channels, channels), "with edge_dim=2"),
        (lambda channels: GATConv(channels, channels, edge_dim=3), "with edge_dim=2"),
        (GATConv(8, 8), "not a layer"),
    ],
)
def test_incompatible_layer_raises(conv, message):
    with pytest.raises(InputError, match=message):
        make_network(conv, edge_channels=2)


def test_unused_edge_inputs_warn():
    with pytest.warns(UserWarning, match="weights are not used"):
        make_network(GATConv)(make_graph(5, weighted=True))
    with pytest.warns(UserWarning, match="no vectors"):
        make_network(lambda channels: GATConv(channels, channels, edge_dim=2))


def test_typed_ggnn_conv_receives_edge_channels():
    assert make_network(TypedGGNNConv, edge_channels=2).convs[0].layer.edge_channels == 2


def test_lazy_layer_is_initialized_at_construction():
    assert make_network(lambda channels: SAGEConv(-1, channels)).convs[0].layer.lin_l.weight.shape == (8, 8)


def test_global_attention_stays_within_a_document():
    model = make_network(lambda channels: GPSConv(channels, GCNConv(channels, channels)), readout="mean")
    graphs = [make_graph(5), make_graph(0), make_graph(9)]
    batch = Batch.from_data_list(graphs)
    unbatched = torch.cat([model(graph) for graph in graphs])
    torch.testing.assert_close(model(batch), unbatched)
    torch.testing.assert_close(model(**get_tensors(batch)), unbatched)
