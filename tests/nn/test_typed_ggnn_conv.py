import sys
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.nn import MessagePassing

from pyg_textgnn.nn import TypedAdjacency, TypedGGNNConv
from pyg_textgnn.ops.cpu.sparse import get_factorization
from tests.nn.graphs import assert_all_close, compute_outputs_and_gradients, make_batch

AGGRS = ["mean", "sum", "max"]


def evaluate_both_paths(conv, x, edge_index, edge_type, edge_weight=None, rows=None, backend="torch"):
    adjacency = TypedAdjacency(edge_index, edge_type, len(x), edge_weight, backend=backend)
    tensors = [x.requires_grad_(), *conv.parameters()]
    return (
        compute_outputs_and_gradients(lambda: conv(x, adjacency, rows=rows), tensors),
        compute_outputs_and_gradients(lambda: conv(x, edge_index, edge_type, edge_weight, rows), tensors),
    )


@pytest.mark.parametrize(("aggr", "first_message"), [("mean", 4.0), ("sum", 8.0), ("max", 6.0)])
def test_messages_of_a_four_node_graph(aggr, first_message):
    conv = TypedGGNNConv(1, 3, aggr=aggr, type_weights="scalar", initial_gains=[1, 0.5, 1])
    x = torch.tensor([[1.0], [2.0], [3.0], [4.0]])
    edge_index, edge_type = torch.tensor([[1, 2, 3, 0], [0, 0, 0, 1]]), torch.tensor([0, 0, 1, 1])
    edge_weight = torch.tensor([1.0, 2.0, 1.0, 1.0])
    expected = torch.tensor([[first_message, 2, 0], [0, 0.5, 0], [0, 0, 0], [0, 0, 0]])
    assert torch.equal(conv.typed_messages(x, edge_index, edge_type, edge_weight)[..., 0], expected)
    for out, *_ in evaluate_both_paths(conv, x, edge_index, edge_type, edge_weight):
        torch.testing.assert_close(out, conv.gru(expected.sum(1, keepdim=True), x))
    assert repr(conv) == "TypedGGNNConv(1, num_edge_types=3)"


@given(
    seed=st.integers(0, 2**31),
    num_nodes=st.integers(1, 150),
    num_edges=st.integers(0, 400),
    hub_endpoint=st.sampled_from([None, 0, 1]),
    aggr=st.sampled_from(AGGRS),
    type_weights=st.sampled_from(["matrix", "scalar"]),
    weighted=st.booleans(),
    select_rows=st.booleans(),
)
def test_paths_agree_on_any_graph(
    seed, num_nodes, num_edges, hub_endpoint, aggr, type_weights, weighted, select_rows
):
    torch.manual_seed(seed)
    conv = TypedGGNNConv(8, 4, aggr, type_weights, initial_gains=[1, 0.2, -1, 2])
    edge_index, edge_type = torch.randint(num_nodes, (2, num_edges)), torch.randint(3, (num_edges,))
    if hub_endpoint is not None:
        edge_index[hub_endpoint, edge_type == 1] %= 3
    edge_weight = torch.randn(num_edges) if weighted else None
    rows = torch.randperm(num_nodes)[: num_nodes // 2] if select_rows else None
    assert_all_close(
        *evaluate_both_paths(conv, torch.randn(num_nodes, 8), edge_index, edge_type, edge_weight, rows)
    )


@pytest.mark.parametrize("aggr", AGGRS)
def test_paths_agree_on_high_degree_nodes(aggr):
    torch.manual_seed(0)
    batch = make_batch([0, 1, 9000, 5], num_edge_types=5)
    conv, x = TypedGGNNConv(8, 5, aggr).double(), torch.randn(batch.num_nodes, 8).double()
    assert_all_close(*evaluate_both_paths(conv, x, batch.edge_index, batch.edge_type), tolerance=1e-6)


@pytest.mark.parametrize("aggr", AGGRS)
def test_scatter_backend_matches_reference(aggr):
    pytest.importorskip("torch_scatter")
    torch.manual_seed(0)
    batch = make_batch([0, 1, 300], num_edge_types=4, weighted=True)
    edges = batch.edge_index, batch.edge_type, batch.edge_weight
    conv, x = TypedGGNNConv(8, 4, aggr), torch.randn(batch.num_nodes, 8)
    assert_all_close(*evaluate_both_paths(conv, x, *edges, backend="scatter"))


def test_scatter_backend_calls_torch_scatter(monkeypatch):
    """torch-scatter needs a compiler to install, so a stub records the calls."""
    calls = []

    def scatter(entries, index, dim, dim_size, reduce):
        calls.append(reduce)
        return entries.new_zeros(dim_size, entries.size(1)).scatter_add(dim, index, entries)

    monkeypatch.setitem(sys.modules, "torch_scatter", SimpleNamespace(scatter=scatter))
    batch = make_batch([0, 1, 100], num_edge_types=4, weighted=True)
    edges = batch.edge_index, batch.edge_type, batch.edge_weight
    conv, x = TypedGGNNConv(8, 4, sweep=[0]), torch.randn(batch.num_nodes, 8)
    evaluate_both_paths(conv, x, *edges)
    assert not calls
    assert_all_close(*evaluate_both_paths(conv, x, *edges, backend="scatter"))
    assert calls


def test_passage_adjacency_has_rank_two_per_document():
    batch = make_batch([50, 60, 70])
    adjacency = TypedAdjacency(batch.edge_index, batch.edge_type, batch.num_nodes)
    assert get_factorization(adjacency, 0, "mean").gather is None
    assert len(get_factorization(adjacency, 1, "mean").gather) == 6


def test_backward_can_run_twice():
    batch = make_batch([5, 6])
    x = torch.randn(batch.num_nodes, 4, requires_grad=True)
    out = TypedGGNNConv(4, 2)(x, TypedAdjacency(batch.edge_index, batch.edge_type, len(x))).sum()
    assert torch.equal(torch.autograd.grad(out, x, retain_graph=True)[0], torch.autograd.grad(out, x)[0])


def test_adjacency_cached_in_inference_mode_supports_backward():
    batch, conv = make_batch([5, 6]), TypedGGNNConv(4, 2, "max")
    x, adjacency = torch.randn(13, 4), TypedAdjacency(batch.edge_index, batch.edge_type, 13)
    with torch.inference_mode():
        expected = conv(x, adjacency)
    out = conv(x.requires_grad_(), adjacency)
    out.sum().backward()
    assert torch.equal(out, expected)


def test_target_to_source_flow_reverses_edges():
    conv, x = TypedGGNNConv(4, 1, flow="target_to_source"), torch.randn(3, 4)
    edge_index, edge_type = torch.tensor([[0, 1], [1, 2]]), torch.zeros(2, dtype=torch.long)
    assert conv.typed_messages(x, edge_index, edge_type)[:, 0].any(dim=1).tolist() == [True, True, False]
    assert torch.equal(conv(x, TypedAdjacency(edge_index, edge_type, 3)), conv(x, edge_index, edge_type))


class DoubledMessageConv(TypedGGNNConv):
    def message(self, x_j, edge_weight):
        return 2 * super().message(x_j, edge_weight)


class DoubledAggregateConv(TypedGGNNConv):
    def aggregate(self, inputs, index, edge_type, dim_size):
        return 2 * super().aggregate(inputs, index, edge_type, dim_size)


class DoubledUpdateConv(TypedGGNNConv):
    def update(self, inputs):
        return 2 * inputs


class DoubledPropagateConv(TypedGGNNConv):
    def propagate(self, edge_index, **kwargs):
        return 2 * MessagePassing.propagate(self, edge_index, **kwargs)


class UnmodifiedSubclass(TypedGGNNConv):
    pass


@pytest.mark.parametrize("sweep", [(), (0,)])
@pytest.mark.parametrize(
    "override",
    [
        DoubledMessageConv,
        DoubledAggregateConv,
        DoubledUpdateConv,
        DoubledPropagateConv,
        "propagate",
        "message",
        "aggregate",
    ],
)
def test_overrides_and_hooks_disable_fast_path(override, sweep):
    batch, x = make_batch([5, 6]), torch.randn(13, 4)
    adjacency = TypedAdjacency(batch.edge_index, batch.edge_type, 13)
    conv = (TypedGGNNConv if isinstance(override, str) else override)(4, 2, sweep=sweep)
    if isinstance(override, str):
        getattr(conv, f"register_{override}_forward_hook")(lambda module, inputs, output: 2 * output)
    doubled = UnmodifiedSubclass(4, 2, sweep=sweep)
    doubled.load_state_dict(conv.state_dict() | {"gain": 2 * conv.gain})
    assert doubled.has_fast_path()
    torch.testing.assert_close(conv(x, adjacency), doubled(x, adjacency))


@pytest.mark.parametrize("sweep", [(), (0,)])
def test_edge_attr_scales_and_shifts_messages(sweep):
    conv = TypedGGNNConv(1, 1, type_weights="scalar", sweep=sweep, edge_channels=2)
    conv.edge_encoder.weight.data = torch.tensor([[1.0, -2.0], [0.5, 0.0]])
    for gate in conv.gates:
        gate.bias.data.fill_(-100)
    x, edge_attr = torch.full((4, 1), 3.0), torch.tensor([[1.0, 0], [0, 1], [0, 0]])
    edges = torch.tensor([[0, 1, 2], [1, 2, 3]]), torch.zeros(3, dtype=torch.long)
    assert conv.typed_messages(x, *edges, edge_attr=edge_attr).flatten().tolist() == [0, 6.5, -3, 3]
    adjacency = TypedAdjacency(*edges, 4)
    assert torch.equal(conv(x, adjacency, edge_attr=edge_attr), conv(x, *edges, edge_attr=edge_attr))
    with pytest.raises(ValueError, match="edge_attr has 0 channels, but edge_channels is 2"):
        conv(x, adjacency)
    with pytest.raises(ValueError, match="edge_attr has 2 channels, but edge_channels is 0"):
        TypedGGNNConv(1, 1)(x, adjacency, edge_attr=edge_attr)


def test_unknown_argument_raises():
    with pytest.raises(TypeError, match="swep"):
        TypedGGNNConv(4, 2, swep=[0])


def test_invalid_edges_raise():
    conv, x, edge_index = TypedGGNNConv(4, 2), torch.randn(3, 4), torch.tensor([[0, 1], [1, 0]])
    for edges in [(edge_index, torch.tensor([0, 2])), (TypedAdjacency(edge_index, torch.tensor([0, 2]), 3),)]:
        with pytest.raises((ValueError, RuntimeError), match="ids from 0 to 1"):
            conv(x, *edges)
    with pytest.raises(ValueError, match="node ids from 0 to 0"):
        TypedAdjacency(edge_index, torch.tensor([0, 1]), 1)
    with pytest.raises(ValueError, match="learn edge_weight"):
        TypedAdjacency(edge_index, torch.tensor([0, 1]), 3, torch.ones(2, requires_grad=True))


@pytest.mark.parametrize("aggr", AGGRS)
def test_empty_row_selection_has_zero_gradients(aggr):
    batch, conv = make_batch([5, 6]), TypedGGNNConv(4, 2, aggr)
    x = torch.randn(13, 4, requires_grad=True)
    out = conv(x, TypedAdjacency(batch.edge_index, batch.edge_type, 13), rows=torch.arange(0))
    assert out.shape == (0, 4)
    assert not any(grad.any() for grad in torch.autograd.grad(out.sum(), [x, *conv.parameters()]))


@pytest.mark.parametrize("row", [-1, 13])
def test_out_of_range_rows_raise(row):
    batch = make_batch([5, 6])
    with pytest.raises(ValueError, match="node ids from 0 to 12"):
        TypedAdjacency(batch.edge_index, batch.edge_type, 13).select_rows(torch.tensor([0, row]))
