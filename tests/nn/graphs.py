"""Synthetic document graphs, so that network tests need no tokenizer."""

import torch
from torch_geometric.data import Batch, Data

NUM_WORDS = 30


def make_graph(length, num_edge_types=2, weighted=False, num_words=NUM_WORDS):
    """Return a graph with sequential (0) and passage (1) edges. Further types are random, the last empty."""
    words = torch.arange(length)
    pairs = [torch.stack([words[:-1], words[1:]]), torch.stack([words, torch.full_like(words, length)])]
    edges_by_type = [torch.cat([pair, pair.flip(0)], dim=1) for pair in pairs]
    edges_by_type += [torch.randint(length + 1, (2, 2 * length)) for _ in range(num_edge_types - 3)]
    data = Data(
        x=torch.cat([torch.randint(num_words, (length,)), torch.tensor([num_words])]),
        edge_index=torch.cat(edges_by_type, dim=1),
        edge_type=torch.cat([torch.full((edges.size(1),), t) for t, edges in enumerate(edges_by_type)]),
    )
    if weighted:
        data.edge_weight = torch.rand(data.num_edges) + 0.5
    return data


def merge_windows(windows):
    """Merge the graphs `windows` into one multi-window document."""
    batch = Batch.from_data_list(windows)
    data = Data(**{name: batch[name] for name, _ in windows[0]})
    data.is_passage = torch.zeros(data.num_nodes, dtype=torch.bool).index_fill(0, batch.ptr[1:] - 1, True)
    return data


# The `TextGNN` arguments for the attributes that `add_node_features` sets.
NODE_FEATURES = {"node_channels": 2, "num_categories": 4, "num_marks": 2}


def add_node_features(data):
    data.node_attr = torch.randn(data.num_nodes, 2)
    data.node_category = torch.randint(4, (data.num_nodes, 3))
    data.mark = (torch.rand(data.num_nodes, 2) < 0.3).float()
    return data


def get_tensors(data):
    """Return the keyword arguments of a network's reference path."""
    return {name: tensor for name, tensor in data if name != "ptr"}


def make_batch(lengths, **options):
    return Batch.from_data_list([make_graph(length, **options) for length in lengths])


def compute_outputs_and_gradients(compute, tensors):
    out = compute()
    output_gradient = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(out)
    return [out, *torch.autograd.grad(out, list(tensors), output_gradient, materialize_grads=True)]


def assert_all_close(actual, expected, tolerance=1e-4):
    for a, b in zip(actual, expected, strict=True):
        scale = max(1.0, float(b.detach().abs().max())) if b.numel() else 1.0
        torch.testing.assert_close(a.cpu(), b.cpu(), rtol=0, atol=tolerance * scale)
