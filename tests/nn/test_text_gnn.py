import copy
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.data import Batch
from torch_geometric.explain import Explainer, GNNExplainer
from torch_geometric.nn import GATConv, RGCNConv
from torch_geometric.transforms import AddRandomWalkPE, Constant

from pyg_textgnn.nn import DenseTwin, TextGNN
from pyg_textgnn.utils.errors import InputError
from tests.nn.graphs import (
    NODE_FEATURES,
    NUM_WORDS,
    add_node_features,
    assert_all_close,
    compute_outputs_and_gradients,
    get_tensors,
    make_batch,
    make_graph,
    merge_windows,
)

READOUTS = ["passage", "attention", "sharp_attention"]


def make_network(num_edge_types=2, **options):
    options = {"in_channels": 6, "hidden_channels": 8, **options}
    return TextGNN(NUM_WORDS, 3, num_edge_types, **options).eval()


def forward_reference(model, batch):
    """Run the reference path: raw edge tensors, and every node updated at every step."""
    return model(**get_tensors(batch))


@given(
    seed=st.integers(0, 2**31),
    lengths=st.lists(st.sampled_from([0, 1, 2, 9, 120]), min_size=1, max_size=4),
    num_edge_types=st.integers(2, 5),
    weighted=st.booleans(),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    inputs=st.sets(st.sampled_from(["windows", "node features", "statistics"])),
    options=st.fixed_dictionaries(
        {
            "readout": st.sampled_from([*READOUTS, "mean"]),
            "positions": st.booleans(),
            "num_steps": st.integers(1, 3),
            "aggr": st.sampled_from(["mean", "sum", "max"]),
            "type_weights": st.sampled_from(["matrix", "scalar"]),
            "share_steps": st.booleans(),
            "sweep": st.sampled_from([(), (0,)]),
        }
    ),
)
def test_fused_reference_and_dense_paths_agree(
    seed, lengths, num_edge_types, weighted, dtype, inputs, options
):
    torch.manual_seed(seed)
    graphs = [make_graph(length, num_edge_types, weighted) for length in lengths]
    if "windows" in inputs:
        graphs = [merge_windows(graphs), merge_windows(graphs[:1])]
    batch = Batch.from_data_list(graphs)
    if "node features" in inputs:
        batch = add_node_features(batch)
        options = options | NODE_FEATURES
    if "statistics" in inputs:
        batch.fold = torch.randint(3, (len(graphs),))
        options = options | {"word_statistics": torch.randn(3, NUM_WORDS - 5, 2)}
    if options["aggr"] == "max" or options["aggr"] == "sum":
        dtype = torch.float64  # In fp32, rounding breaks ties of a maximum, and long sums saturate the gates.
    model = make_network(num_edge_types, **options).to(dtype)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    expected = compute_outputs_and_gradients(lambda: forward_reference(model, batch), weights)
    for implementation in [model] if options["aggr"] == "max" else [model, DenseTwin(model).eval()]:
        actual = compute_outputs_and_gradients(partial(implementation, batch), weights)
        assert_all_close(actual, expected, 1e-5)


@pytest.mark.parametrize("readout", READOUTS)
def test_outputs_are_independent_of_batching(readout):
    torch.manual_seed(0)
    model, graphs = make_network(readout=readout), [make_graph(length) for length in (0, 1, 40, 3000)]
    unbatched = torch.cat([model(graph) for graph in graphs])
    torch.testing.assert_close(model(Batch.from_data_list(graphs)), unbatched, rtol=0, atol=1e-5)
    with torch.no_grad():
        torch.testing.assert_close(model(Batch.from_data_list(graphs)), unbatched, rtol=0, atol=1e-5)


@pytest.mark.parametrize("readout", READOUTS)
@pytest.mark.parametrize("compute", [TextGNN.__call__, forward_reference])
def test_bf16_gradients_of_a_long_document(readout, compute):
    torch.manual_seed(0)
    model, batch = make_network(readout=readout, hidden_channels=32, sweep=[0]), make_batch([4096])
    fp32_results = compute_outputs_and_gradients(lambda: compute(model, batch), model.parameters())

    def forward_bf16():
        with torch.autocast("cpu", torch.bfloat16):
            return compute(model, batch).float()

    max_norm = max(gradient.norm() for gradient in fp32_results)
    for rounded, expected in zip(
        compute_outputs_and_gradients(forward_bf16, model.parameters()), fp32_results, strict=True
    ):
        assert (rounded - expected).norm() < 0.05 * expected.norm() + 1e-3 * max_norm


def test_sharp_attention_does_not_overflow_fp16():
    torch.manual_seed(0)
    model, batch = make_network(readout="attention"), make_batch([200, 0, 3])
    model.embedding.weight.data.normal_()
    model.readout.score.weight.data *= 40
    with torch.autocast("cpu", torch.float16):
        out = model(batch).float()
    out.sum().backward()
    torch.testing.assert_close(out, model(batch), rtol=0, atol=0.02)
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("readout", READOUTS)
def test_windows_are_averaged(readout):
    model, graphs = (
        make_network(readout=readout, positions=True),
        [make_graph(length) for length in (4, 5, 6)],
    )
    windows = model.encode(Batch.from_data_list(graphs))
    batch = Batch.from_data_list([merge_windows(graphs[:2]), merge_windows(graphs[2:])])
    torch.testing.assert_close(model.encode(batch), torch.stack([windows[:2].mean(0), windows[2]]))
    torch.testing.assert_close(model.encode(batch[0]), windows[:2].mean(0, keepdim=True))


def test_node_features_are_added_to_initial_states():
    model, data = make_network(**NODE_FEATURES), make_graph(3)
    data.node_attr = torch.zeros(4, 2)
    data.node_category = torch.zeros(4, 2, dtype=torch.long)
    data.mark = torch.zeros(4, 2)
    baseline = model.embed(data)
    torch.testing.assert_close(baseline[:3], model.project(model.embedding(data.x[:3])))
    data.node_attr[0, 1] = 2
    data.node_category[3] = torch.tensor([1, 3])
    data.mark[1, 0] = 1
    added = [
        2 * model.project_node_attr.weight[:, 1],
        model.project_marks.weight[:, 0],
        torch.zeros(8),
        model.categories.weight[1] + model.categories.weight[3],
    ]
    torch.testing.assert_close(model.embed(data) - baseline, torch.stack(added))


@pytest.mark.parametrize("readout", READOUTS)
def test_readout_includes_marked_span_mean_across_windows(readout):
    model, data = (
        make_network(readout=readout, num_marks=2),
        merge_windows([make_graph(3), make_graph(4), make_graph(2)]),
    )
    data.mark = torch.zeros(data.num_nodes, 2)
    data.mark[[1, 2, 4], 0] = 1
    marked = model.node_states(data)[-1][[1, 2, 4]].mean(dim=0)
    torch.testing.assert_close(model.encode(data)[0, -16:], torch.cat([marked, torch.zeros(8)]))


def test_state_dropout_masks_nodes_independently():
    torch.manual_seed(0)
    model, data = make_network(state_dropout=0.25, dropout=0.0), make_graph(2000)
    data.x[:-1] = 1
    original_states, logits = model.embed(data), model(data)
    dropped = model.train().embed(data)
    assert (dropped == 0).float().mean() == pytest.approx(0.25, abs=0.02)
    assert (dropped[:-1] == 0).any(dim=0).all() and (dropped != 0).any(dim=0).all()
    torch.testing.assert_close(dropped[dropped != 0], original_states[dropped != 0] / 0.75)
    assert not torch.allclose(model(data), logits)


@pytest.mark.parametrize("compute", [TextGNN.__call__, forward_reference])
@pytest.mark.parametrize(
    ("num_tables", "fold"), [(6, None), (6, [1, 0]), (6, [1, 6]), (1, [1, 2]), (1, None)]
)
def test_training_requires_out_of_fold_statistics(compute, num_tables, fold):
    model, batch = make_network(word_statistics=torch.randn(num_tables, NUM_WORDS, 2)), make_batch([3, 4])
    assert compute(model, batch).shape == (2, 3)
    with torch.no_grad():
        assert compute(model.train(), batch).shape == (2, 3)
    batch.fold = fold and torch.tensor(fold)
    with pytest.raises(InputError, match=r"clf\.build\(texts, labels\)"):
        compute(model, batch)


def test_training_document_uses_statistics_of_its_fold():
    statistics = torch.randn(6, NUM_WORDS, 2)
    model, batch = make_network(word_statistics=statistics, dropout=0.0).train(), make_batch([3, 4])
    batch.fold = torch.tensor([1, 5])
    baseline = model(batch)
    statistics[5] += 1
    assert (model(batch) == baseline).all(dim=1).tolist() == [True, False]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"conv": GATConv, "hiden_channels": 3}, "hiden_channels"),
        ({"conv": GATConv, "aggr": "sum"}, "aggr"),
        ({"conv": GATConv, "sweep": [0]}, "sweep"),
        ({"hiden_channels": 3}, "hiden_channels"),
        ({"hiden_channels": 3, "num_steps": 0, "readout": "attention"}, "hiden_channels"),
        ({"embedding": "glove"}, "glove"),
        ({"embedding": torch.nn.Embedding(NUM_WORDS, 7)}, "in_channels"),
        ({"embedding": torch.nn.Embedding(NUM_WORDS, 6), "encoder": torch.nn.Identity()}, "only one"),
    ],
)
def test_unused_option_raises(options, message):
    with pytest.raises((InputError, TypeError), match=message):
        make_network(**options)


@pytest.mark.parametrize("compute", [TextGNN.__call__, forward_reference])
@pytest.mark.parametrize("name", ["node_attr", "node_category", "mark"])
def test_batch_attributes_must_match_network_inputs(compute, name):
    batch = add_node_features(make_batch([3]))
    options = dict(NODE_FEATURES)
    del options[{"node_attr": "node_channels", "node_category": "num_categories", "mark": "num_marks"}[name]]
    with pytest.raises(InputError, match=name):
        compute(make_network(**options), batch)
    del batch[name]
    with pytest.raises(InputError, match=name):
        compute(make_network(**NODE_FEATURES), batch)


class LookupEncoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter(torch.ones(NUM_WORDS, 6).cumsum(0).sin())

    def forward(self, data):
        return self.table[data.x[data.x < NUM_WORDS]]


@pytest.mark.parametrize("compute", [TextGNN.__call__, forward_reference])
def test_encoder_provides_features_and_receives_gradients(compute):
    model, batch = make_network(encoder=LookupEncoder()), make_batch([40, 0, 6])
    assert model.embedding is None
    torch.testing.assert_close(model.encoder.table, LookupEncoder().table)
    out = compute(model, batch)
    out.sum().backward()
    assert model.encoder.table.grad.abs().sum() > 0
    batch.features = model.encoder(batch)
    model.encoder = None
    torch.testing.assert_close(compute(model, batch), out)


def test_features_can_replace_the_embedding():
    model, batch = make_network(), make_batch([4, 0, 6])
    featureless_model = copy.deepcopy(model)
    featureless_model.embedding, expected = None, model(batch)
    batch.features = model.embedding(batch.x[batch.x < NUM_WORDS])
    torch.testing.assert_close(featureless_model(batch), expected)


@pytest.mark.parametrize(
    "conv", [GATConv, RGCNConv, lambda channels: GATConv(channels, channels // 2, heads=2)]
)
def test_pyg_layer_can_replace_default_conv(conv):
    model, batch = make_network(conv=conv), make_batch([4, 0, 6])
    model(batch).sum().backward()
    assert model.embedding.weight.grad.abs().sum() > 0
    torch.testing.assert_close(model(batch)[2:], model(batch[2]))


@pytest.mark.parametrize("readout", READOUTS)
def test_gnn_explainer_learns_node_and_edge_masks(readout):
    torch.manual_seed(0)
    model, data = make_network(readout=readout), make_graph(12)
    states, baseline = model.embed(data).detach(), model(data)
    torch.testing.assert_close(model(states, data.edge_index, edge_type=data.edge_type), baseline)
    explainer = Explainer(
        model,
        GNNExplainer(epochs=3),
        explanation_type="model",
        node_mask_type="object",
        edge_mask_type="object",
        model_config={"mode": "multiclass_classification", "task_level": "graph", "return_type": "raw"},
    )
    explanation = explainer(states, data.edge_index, edge_type=data.edge_type)
    assert explanation.edge_mask.shape == (data.num_edges,)
    assert (explanation.edge_mask[data.edge_type == 0] > 0).all()
    assert explanation.node_mask.shape == (13, 1)
    torch.testing.assert_close(model(data), baseline)


@pytest.mark.parametrize("readout", READOUTS)
def test_training_step_runs_on_meta_device(readout):
    """Meta tensors have no values, so a device-to-host read or a tensor on another device raises."""
    model = make_network(4, readout=readout, input_dropout=0.1).to("meta").train()
    out = model(make_batch([0, 1, 200], num_edge_types=4, weighted=True))
    out.sum().backward()
    assert out.shape == (3, 3)
    assert all(parameter.grad.is_meta for parameter in model.parameters())


@pytest.mark.cuda
@pytest.mark.parametrize("readout", READOUTS)
@pytest.mark.parametrize("aggr", ["mean", "sum", "max"])
def test_cuda_matches_cpu(readout, aggr):
    torch.manual_seed(0)
    model = make_network(5, readout=readout, aggr=aggr).double()
    batch = make_batch([0, 1, 50, 4096], num_edge_types=5, weighted=True)
    expected = compute_outputs_and_gradients(lambda: model(batch), model.parameters())
    model.cuda()
    for compute in (lambda: model(batch), lambda: forward_reference(model, batch.clone().cuda())):
        assert_all_close(compute_outputs_and_gradients(compute, model.parameters()), expected)


@pytest.mark.cuda
@pytest.mark.parametrize("readout", READOUTS)
def test_cuda_step_does_not_synchronize(readout):
    model, batch = make_network(readout=readout).cuda().train(), make_batch([50, 4096])
    for mode in ("default", "error"):  # The first use of a kernel verifies it, which synchronizes.
        torch.cuda.set_sync_debug_mode(mode)
        try:
            with torch.autocast("cuda", torch.bfloat16):
                model(batch).float().sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("transform", [Constant(), AddRandomWalkPE(2, attr_name=None)], ids=str)
def test_transform_that_widens_x_raises(transform):
    with pytest.raises(InputError, match="as one of the features"):
        make_network()(transform(make_graph(4)))


@pytest.mark.parametrize("compute", [TextGNN.__call__, forward_reference])
@pytest.mark.parametrize(
    ("name", "value"), [("x", -1), ("x", NUM_WORDS + 1), ("pair", 7), ("edge_type", 65536), ("edge_type", -1)]
)
def test_both_paths_reject_ids_out_of_range(compute, name, value):
    model, batch = make_network(pair_statistics=torch.randn(3, 7, 2)), make_batch([3, 4])
    batch.pair, batch.fold = torch.zeros_like(batch.x), torch.tensor([1, 1])
    batch[name][0] = value
    with pytest.raises(ValueError, match=f"^{name} .*ids"):
        compute(model, batch)


def test_both_paths_weight_a_fractional_mark():
    model, data = make_network(num_marks=1), make_graph(3)
    data.mark = torch.tensor([[0.2], [0], [0.3], [0]])
    states = model.node_states(data)[-1]
    torch.testing.assert_close(model.encode(data)[0, -8:], 0.2 * states[0] + 0.3 * states[2])
    torch.testing.assert_close(model(data), forward_reference(model, data))


def test_edge_weights_of_a_batch_can_be_learned():
    model, batch = make_network(), make_batch([3, 4], weighted=True)
    model(batch.requires_grad_("edge_weight")).sum().backward()
    assert batch.edge_weight.grad.abs().sum() > 0


def test_batch_prepared_in_inference_mode_supports_backward():
    model = make_network(readout="attention", num_marks=2, node_channels=2, num_categories=4)
    data = add_node_features(make_batch([3, 4]))
    with torch.inference_mode():
        batch = model.prepare(data)
        expected = model(batch)
    output = model(batch)
    output.sum().backward()
    torch.testing.assert_close(output, expected)
