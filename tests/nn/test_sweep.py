import pickle
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks
from torch_geometric.nn import SimpleConv

from pyg_textgnn.nn import TypedAdjacency, TypedGGNNConv
from pyg_textgnn.utils.errors import SweepError
from tests.nn.graphs import assert_all_close, compute_outputs_and_gradients, make_batch


def compute_reference(conv, x, edge_index, edge_type, edge_weight):
    """Compute the layer's output, with each sweep as the fixed point of PyG's `SimpleConv`."""
    source, target = edge_index
    half = (conv.channels + 1) // 2
    message = 0
    for t, matrix in enumerate(conv.compute_type_matrices()):
        if t not in conv.sweep:
            edge_mask = edge_type == t
            message += SimpleConv(conv.aggr)(x, edge_index[:, edge_mask], edge_weight[edge_mask]) @ matrix
            continue
        gate, halves = conv.gates[conv.sweep.index(t)](x).sigmoid(), []
        for direction, part in [(source < target, slice(half)), (source > target, slice(half, None))]:
            edge_mask, received = direction & (edge_type == t), 0
            for _ in range(len(x)):
                state = gate * received + (1 - gate) * (x @ matrix)
                received = SimpleConv("sum")(state, edge_index[:, edge_mask], edge_weight[edge_mask])
            halves.append(received[:, part])
        message += torch.cat(halves, dim=1)
    return conv.gru(message, x)


def make_forest_edges(num_nodes, max_distance):
    """Types 0 and 2 are trees in both directions, and type 1 is random. The edges are shuffled."""
    node = torch.arange(num_nodes)
    parts = [(torch.randint(num_nodes, (2, num_nodes)), 1)]
    for t in (0, 2):
        for sign in (-1, 1):
            source = node + sign * torch.randint(1, max_distance + 1, (num_nodes,))
            is_valid = (source >= 0) & (source < num_nodes) & (torch.rand(num_nodes) < 0.95)
            parts.append((torch.stack([source, node])[:, is_valid], t))
    edge_type = torch.cat([torch.full((part.size(1),), t) for part, t in parts])
    order = torch.randperm(len(edge_type))
    return torch.cat([part for part, _ in parts], dim=1)[:, order], edge_type[order]


@given(
    seed=st.integers(0, 2**31),
    num_nodes=st.integers(1, 20),
    max_distance=st.sampled_from([1, 4]),
    channels=st.sampled_from([1, 2, 7, 16]),
    sweep=st.sampled_from([(0,), (2, 0), (0, 3)]),
    aggr=st.sampled_from(["mean", "sum"]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    select_rows=st.booleans(),
)
def test_sweep_equals_fixed_point_of_propagation(
    seed, num_nodes, max_distance, channels, sweep, aggr, dtype, select_rows
):
    torch.manual_seed(seed)
    conv = TypedGGNNConv(channels, 4, aggr, initial_gains=[0.5, 1, -2, 1], sweep=sweep).to(dtype)
    x = torch.randn(num_nodes, channels, dtype=dtype, requires_grad=True)
    edges = make_forest_edges(num_nodes, max_distance)
    weight = torch.rand(len(edges[1])).add(0.2).to(dtype).requires_grad_()
    rows = torch.randperm(num_nodes)[: num_nodes // 2] if select_rows else None
    tensors = [x, *conv.parameters(), weight]
    expected = compute_outputs_and_gradients(
        lambda: compute_reference(conv, x, *edges, weight)[rows if select_rows else ...], tensors
    )
    assert_all_close(compute_outputs_and_gradients(lambda: conv(x, *edges, weight, rows), tensors), expected)
    adjacency = TypedAdjacency(*edges, num_nodes, weight.detach())
    assert_all_close(
        compute_outputs_and_gradients(lambda: conv(x, adjacency, rows=rows), tensors[:-1]), expected[:-1]
    )


def make_chain_edges(num_nodes):
    node = torch.arange(num_nodes - 1)
    edge_index = torch.stack([torch.cat([node, node + 1]), torch.cat([node + 1, node])])
    return edge_index, torch.zeros(edge_index.size(1), dtype=torch.long)


def test_closed_gate_reduces_to_one_hop_message():
    conv, x = TypedGGNNConv(3, 1, sweep=[0]), torch.randn(4, 3)
    conv.gates[0].bias.data.fill_(-100)
    sent, received = x @ conv.weight[0], conv.typed_messages(x, *make_chain_edges(4))[:, 0]
    torch.testing.assert_close(received[1:, :2], sent[:-1, :2])
    torch.testing.assert_close(received[:-1, 2:], sent[1:, 2:])


def test_gate_biases_are_linearly_spaced_per_direction():
    assert TypedGGNNConv(5, 1, sweep=[0]).gates[0].bias.tolist() == [-1, 1, 3, -1, 3]
    assert [name for name, _ in TypedGGNNConv(5, 1).named_parameters()][:3] == [
        "gain",
        "weight",
        "gru.weight_ih",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_message_propagates_across_a_million_nodes(device, dtype):
    """Only the two end nodes have closed gates, so all others receive exactly their messages."""
    conv = TypedGGNNConv(2, 1, type_weights="scalar", sweep=[0]).to(device)
    conv.gates[0].weight.data.copy_(torch.tensor([[-256.0, 0], [-256, 0]]))
    conv.gates[0].bias.data.fill_(128)
    ends = torch.tensor([[1, 0.5], [1, -0.25]]).to(device)
    x = torch.cat([ends[:1], ends.new_zeros(10**6, 2), ends[1:]]).requires_grad_()
    with torch.autocast(device, torch.bfloat16, enabled=dtype == torch.bfloat16):
        out = conv(x, TypedAdjacency(*make_chain_edges(len(x)), len(x), device=device))[1:-1].float()
    expected = conv.gru(ends.diagonal()[None].contiguous(), ends.new_zeros(1, 2))
    assert (out - expected).abs().max() < (1e-6 if dtype == torch.float32 else 2e-2)
    (grad,) = torch.autograd.grad(out[-1, 0], x)
    assert grad[0, 0] != 0


@pytest.mark.parametrize("extra_edge", [(0, 2), (3, 1), (1, 2), (2, 2)])
def test_unsupported_topology_raises_sweep_error(extra_edge):
    conv, x = TypedGGNNConv(4, 2, sweep=[1]), torch.randn(4, 4)
    edges = (
        torch.cat([make_chain_edges(4)[0], torch.tensor(extra_edge)[:, None]], dim=1),
        torch.ones(7, dtype=torch.long),
    )
    for edge_arguments in (edges, [TypedAdjacency(*edges, 4)]):
        with pytest.raises(SweepError, match="edge type 1 cannot be swept") as error:
            conv(x, *edge_arguments)
        assert pickle.loads(pickle.dumps(error.value)).edge_type == 1


@pytest.mark.parametrize("sweep", [[2], [-1], [0, 0], "sequential"])
def test_sweep_requires_distinct_type_ids(sweep):
    with pytest.raises(ValueError, match="distinct type ids from 0 to 1"):
        TypedGGNNConv(4, 2, sweep=sweep)


def test_edge_mask_is_equivalent_to_edge_weight():
    conv, x, edges = TypedGGNNConv(4, 1, sweep=[0]), torch.randn(6, 4), make_chain_edges(6)
    mask = torch.rand(10, requires_grad=True)
    expected = compute_outputs_and_gradients(lambda: conv(x, *edges, mask), [mask])
    set_masks(conv, mask, edges[0], apply_sigmoid=False)
    assert_all_close(
        compute_outputs_and_gradients(lambda: conv(x, TypedAdjacency(*edges, 6)), [mask]), expected
    )
    clear_masks(conv)
    assert conv.has_fast_path()


@pytest.mark.slow
def test_exported_layer_accepts_longer_chains():
    conv = TypedGGNNConv(4, 1, sweep=[0])
    conv.gates[0].bias.data.fill_(6)
    dynamic = torch.export.Dim.DYNAMIC
    sizes = {0: dynamic}, {1: dynamic}, {0: dynamic}
    exported = torch.export.export(
        conv, (torch.randn(6, 4), *make_chain_edges(6)), dynamic_shapes=sizes
    ).module()
    inputs = torch.randn(300, 4), *make_chain_edges(300)
    torch.testing.assert_close(exported(*inputs), conv(*inputs))


@pytest.mark.cuda
@pytest.mark.parametrize("channels", [7, 16])
def test_cuda_matches_cpu(channels):
    torch.manual_seed(0)
    conv, batch = TypedGGNNConv(channels, 3, sweep=[0, 2]), make_batch([0, 1, 2, 129, 40])
    x = torch.randn(batch.num_nodes, channels, requires_grad=True)
    for edges in [(batch.edge_index, batch.edge_type), make_forest_edges(len(x), 3)]:
        conv.cpu()
        expected = compute_outputs_and_gradients(lambda: conv(x, *edges), [x, *conv.parameters()])  # noqa: B023
        conv.cuda()
        for device_edges in (
            [TypedAdjacency(*edges, len(x), device="cuda")],
            [part.cuda() for part in edges],
        ):
            forward = partial(conv, x.cuda(), *device_edges)
            actual = compute_outputs_and_gradients(forward, [x, *conv.parameters()])
            assert_all_close(actual, expected)
