import pytest
import torch
from torch_geometric.data import Batch

from pyg_textgnn.nn import DenseTwin, TextGNN
from tests.nn.graphs import (
    NODE_FEATURES,
    NUM_WORDS,
    add_node_features,
    assert_all_close,
    compute_outputs_and_gradients,
    make_graph,
    merge_windows,
)


@pytest.mark.parametrize("readout", ["passage", "attention"])
@pytest.mark.parametrize("aggr", ["mean", "sum"])
@pytest.mark.parametrize(("sweep", "edge_channels"), [([0], 0), ([], 2), ([0], 2)])
def test_dense_twin_matches_sparse_network(readout, aggr, sweep, edge_channels):
    torch.manual_seed(0)
    documents = [
        [make_graph(length, 4, weighted=True) for length in lengths] for lengths in ([0], [40, 1, 9])
    ]
    batch = add_node_features(Batch.from_data_list(list(map(merge_windows, documents))))
    if edge_channels:
        batch.edge_attr = torch.randn(batch.num_edges, edge_channels)
    options = {"readout": readout, "aggr": aggr, "sweep": sweep, "edge_channels": edge_channels}
    model = TextGNN(NUM_WORDS, 3, 4, hidden_channels=7, num_steps=2, **options, **NODE_FEATURES).double()
    twin = DenseTwin(model).eval()
    assert_all_close(
        compute_outputs_and_gradients(lambda: twin(batch), model.parameters()),
        compute_outputs_and_gradients(lambda: model(batch), model.parameters()),
        1e-6,
    )
