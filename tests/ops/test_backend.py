"""Complete networks on the device backends, and each fallback to the torch operators."""

import copy
import sys

import pytest
import torch
from torch_geometric.data import Batch

from pyg_textgnn import TextGNNClassifier, ops
from pyg_textgnn.nn import TextGNN, TypedGGNNConv
from pyg_textgnn.ops import backend, functional, reference
from pyg_textgnn.utils.errors import SweepError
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

NETWORKS = {
    "passage": {},
    "max": {"aggr": "max", "num_steps": 1, "readout": "attention"},
    "swept": {"sweep": [0], "readout": "sharp_attention", "positions": True, "num_steps": 1},
    "features": {"sweep": [0], "word_statistics": torch.linspace(-1, 1, 6 * NUM_WORDS).view(3, -1, 2)}
    | NODE_FEATURES
    | {"num_steps": 1},
}
TEXTS = ["the soup was cold. the bread was not", "", "a late goal. a goal in the match", "soup"]


def make_case(name, lengths=(0, 1, 40), channels=7):
    torch.manual_seed(0)
    model = TextGNN(NUM_WORDS, 3, 4, in_channels=6, hidden_channels=channels, **NETWORKS[name]).eval()
    graphs = [make_graph(length, 4, weighted=True) for length in lengths]
    if name != "features":
        return model, Batch.from_data_list(graphs)
    batch = add_node_features(Batch.from_data_list([merge_windows(graphs), merge_windows(graphs[:2])]))
    batch.fold = torch.tensor([1, 2])
    return model, batch


def evaluate_model(model, batch):
    return compute_outputs_and_gradients(
        lambda: model(batch).float(), [w for w in model.parameters() if w.requires_grad]
    )


@pytest.mark.parametrize("name", NETWORKS)
def test_network_on_triton_kernels_matches_reference(name, triton_device):
    model, batch = make_case(name)
    with ops.use_reference_mode():
        expected = evaluate_model(model, batch)
    functional._verified_kernels.clear()
    assert_all_close(evaluate_model(model.to(triton_device), batch), expected)
    assert "gru_cell" in {key[0] for key in functional._verified_kernels} and backend.fallback_reason is None


def test_raw_edges_use_the_kernels_unless_weights_are_learned(triton_device, monkeypatch):
    conv, batch = (
        TypedGGNNConv(5, 4, sweep=[0]).to(triton_device),
        make_batch([9, 3], num_edge_types=4).to(triton_device),
    )
    x, weight = torch.randn(14, 5).to(triton_device), torch.rand(batch.num_edges).to(triton_device)
    calls = []
    monkeypatch.setattr(ops, "ggnn_step", lambda *args, step=ops.ggnn_step: calls.append(1) or step(*args))
    fused = conv(x, batch.edge_index, batch.edge_type, weight)
    assert len(calls) == 1
    propagated = conv(x, batch.edge_index, batch.edge_type, weight.requires_grad_())
    assert len(calls) == 1 and torch.autograd.grad(propagated.sum(), weight)[0].any()
    assert_all_close([fused], [propagated])


@pytest.mark.parametrize("preset", ["default", "passage"])
@pytest.mark.parametrize("extra_edges", [[], ["same_word", "sentence"]], ids=["preset", "more edges"])
def test_training_step_runs_on_meta_device(preset, extra_edges):
    edges = ["sequential", "passage", *extra_edges] if extra_edges else None
    sweep = ["sequential", "same_word"] if extra_edges and preset == "default" else None
    components = TextGNNClassifier(preset=preset, edges=edges, sweep=sweep, device="cpu").build(
        TEXTS, [0, 1, 0, 1]
    )
    model, batch = components.network.to("meta").train(), Batch.from_data_list(list(components.dataset))
    for data in (batch, batch.clone().to("meta")):
        model.zero_grad()
        logits = model(data)
        logits.sum().backward()
        assert logits.shape == (4, 2)
        assert all(weight.grad.is_meta for weight in model.parameters() if weight.requires_grad)


def test_cpu_batch_is_validated_before_transfer():
    model, batch = make_case("swept")
    batch.edge_type[:] = 0
    with pytest.raises(SweepError):
        model.to("meta")(batch)
    batch.x[0] = -1
    with pytest.raises(ValueError, match="x holds ids outside"):
        model(batch)


def remove_triton(monkeypatch):
    monkeypatch.delattr(ops, "cuda", raising=False)
    monkeypatch.setitem(sys.modules, "pyg_textgnn.ops.cuda", None)


def corrupt_kernel(monkeypatch):
    monkeypatch.setattr("pyg_textgnn.ops.cuda.gru_cell", lambda *inputs: 1.1 * reference.gru_cell(*inputs))


def corrupt_gradient(monkeypatch):
    def compute_with_wrong_gradient(*inputs):
        output = reference.gru_cell(*inputs)
        return 2 * output - output.detach()

    monkeypatch.setattr("pyg_textgnn.ops.cuda.gru_cell", compute_with_wrong_gradient)


@pytest.mark.parametrize("break_backend", [remove_triton, corrupt_kernel, corrupt_gradient])
def test_unusable_kernel_falls_back_and_warns_once(break_backend, triton_device, monkeypatch, caplog):
    model, batch = make_case("swept")
    with ops.use_reference_mode():
        expected = evaluate_model(model, batch)
    monkeypatch.setattr(functional, "_verified_kernels", set())
    break_backend(monkeypatch)
    for _ in range(2):
        assert_all_close(evaluate_model(model.to(triton_device), batch), expected)
    assert caplog.text.count("Continuing eagerly with torch operators") == 1


def test_deterministic_mode_does_not_use_the_kernel_with_atomics(triton_device, monkeypatch):
    model, batch = make_case("passage")
    monkeypatch.setattr(functional, "_verified_kernels", set())
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    model.to(triton_device)(batch)
    assert {key[0] for key in functional._verified_kernels} == {"gru_cell"}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("name", NETWORKS)
def test_empty_documents_have_finite_gradients(name, device):
    model, batch = make_case(name, lengths=(0, 0))
    model.input_dropout = 0.1
    with torch.autocast(device, torch.bfloat16):
        assert all(result.isfinite().all() for result in evaluate_model(model.to(device).train(), batch))


@pytest.mark.cuda
@pytest.mark.parametrize("name", NETWORKS)
def test_cuda_bf16_approximates_fp32_on_long_document(name):
    model, batch = make_case(name, lengths=(0, 3, 3000), channels=64)
    expected = torch.cat([result.flatten() for result in evaluate_model(model, batch)])
    with torch.autocast("cuda", torch.bfloat16):
        actual = torch.cat([result.flatten().cpu() for result in evaluate_model(model.cuda(), batch)])
    assert (actual - expected).norm() < (0.15 if name == "max" else 0.05) * expected.norm()
    assert backend.fallback_reason is None


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["passage", "swept"])
def test_cuda_batch_does_not_synchronize(name):
    model, batch = make_case(name, lengths=(50, 4096), channels=64)
    model, batch = model.cuda().train(), batch.cuda()
    conv, states = copy.deepcopy(model.convs[0]), torch.randn(batch.num_nodes, 64, device="cuda")
    for mode in ("default", "error"):  # The first use of a kernel verifies it, which synchronizes.
        torch.cuda.set_sync_debug_mode(mode)
        try:
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(batch).sum() + conv(states, batch.edge_index, batch.edge_type).sum()
            loss.backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite() and backend.fallback_reason is None
    assert_all_close([model.eval()(batch)], [model(**get_tensors(batch))])
