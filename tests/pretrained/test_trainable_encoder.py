import copy

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch_geometric.data import Batch

from pyg_textgnn import TextGraphDataset, TextToGraph
from pyg_textgnn.features.encoder import EncoderSource
from pyg_textgnn.pretrained.subwords import batch_by_length
from pyg_textgnn.settings import Settings
from tests.pretrained.tiny_models import tiny_model

SHORT = ["The cat xyz the cat.", "", "\ufffd", "A bank, the soup."]
LONG = "the cat xyz. a soup bank " * 20


def build_module_and_dataset(model, texts, trainable=True, **options):
    source = EncoderSource(Settings(encoder=model, freeze_embeddings=not trainable))
    to_graph = TextToGraph(["sequential", "sentence", "passage"], **options).fit(texts)
    to_graph.sources.append(source)
    return source.network_options()["encoder"], TextGraphDataset(texts, to_graph)


def compute_gradients(module, batch):
    module.zero_grad()
    torch.manual_seed(0)
    states = module(batch)
    states.backward(torch.randn(states.shape).to(states.device))
    return {name: weight.grad for name, weight in module.named_parameters()}


@pytest.mark.parametrize("options", [{}, {"merge_words": True}, {"window": 3, "stride": 2}])
def test_initial_states_match_the_frozen_encoder(tiny_bert, options):
    module, dataset = build_module_and_dataset(tiny_bert, SHORT, **options)
    frozen = (
        build_module_and_dataset(tiny_bert, SHORT, trainable=False, **options)[1]
        .collate([3, 1, 0, 2])
        .features
    )
    assert_close(module.eval()(dataset.collate([3, 1, 0, 2])), frozen.float(), atol=0.01, rtol=0)


def test_pyg_batching_matches_single_documents(tiny_bert):
    module, dataset = build_module_and_dataset(tiny_bert, [*SHORT, LONG])
    expected = torch.cat([module.eval()(graph) for graph in dataset])
    assert (expected[-100:].std(dim=1) > 0.1).all()
    assert_close(module(Batch.from_data_list(list(dataset))), expected, atol=1e-4, rtol=0)


def test_corpus_view_uses_the_selected_documents(tiny_bert, tmp_path):
    _, dataset = build_module_and_dataset(tiny_bert, [LONG, *SHORT])
    view = TextGraphDataset(dataset.corpus.select([4, 2, 1]), dataset.to_graph, cache=tmp_path)
    assert_close(view.collate([2, 0]).subword_span, dataset.collate([1, 4]).subword_span)
    assert_close(view.collate([2, 0]).subword_id, dataset.collate([1, 4]).subword_id)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("bf16", [False, True])
def test_checkpointing_gives_the_same_gradients_with_dropout(tiny_bert, device, bf16, monkeypatch):
    module, dataset = build_module_and_dataset(tiny_bert, [*SHORT, LONG])
    batch = dataset.collate(np.arange(5))
    module.to(device)
    # Dropout's masks depend on how the windows are batched.
    monkeypatch.setattr(module.encoder, "batch_windows", lambda windows, _: batch_by_length(windows, 100, 10))
    with torch.autocast(device, torch.bfloat16, enabled=bf16):
        assert not torch.equal(module(batch), module(batch))
        kept = compute_gradients(module, batch)
        monkeypatch.setattr("pyg_textgnn.pretrained.trainable_encoder.CPU_ACTIVATION_BUDGET", 0)
        monkeypatch.setattr("pyg_textgnn.pretrained.trainable_encoder.GPU_ACTIVATION_BUDGET", 0)
        recomputed = compute_gradients(module, batch)
    assert all(gradient.abs().max() > 0 for name, gradient in kept.items() if "key.bias" not in name)
    assert_close(recomputed, kept, atol=0.1 if bf16 else 1e-4, rtol=0.02 if bf16 else 0)


def test_activation_memory_is_independent_of_document_length(tiny_bert, monkeypatch):
    monkeypatch.setattr("pyg_textgnn.pretrained.trainable_encoder.CPU_ACTIVATION_BUDGET", 50 * 2 * 16)
    module, dataset = build_module_and_dataset(tiny_bert, [LONG * 2, LONG * 6])

    def count_saved_values(graph):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()), lambda x: x):
            module(graph)
        return sum(sizes)

    short, long = map(count_saved_values, dataset)
    added_subwords = len(dataset[1].subword_id) - len(dataset[0].subword_id)
    assert long - short < 3 * 16 * added_subwords  # Output rows only, without layer activations.


def test_deepcopy_preserves_trained_weights_and_standardization(tiny_bert):
    module, dataset = build_module_and_dataset(tiny_bert, SHORT)
    batch = dataset.collate([0, 3])
    before = module.eval()(batch)
    compute_gradients(module, batch)
    torch.optim.SGD(module.parameters(), 0.01).step()
    copied = copy.deepcopy(module)
    assert not torch.allclose(module(batch), before, atol=0.01)
    assert_close(copied(batch), module(batch))
    assert all(weight.requires_grad for weight in copied.parameters())


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["RobertaModel", "XLNetModel", "T5Model", "DPRContextEncoder"])
def test_other_architectures_train_and_serialize(architecture, tmp_path):
    module, dataset = build_module_and_dataset(tiny_model(tmp_path, architecture), SHORT)
    batch = dataset.collate([0, 3])
    with torch.autocast("cpu", torch.bfloat16):
        learned = compute_gradients(module, batch)
    assert not any("decoder" in name for name in learned)
    assert module.model.get_input_embeddings().weight.grad.abs().max() > 0
    torch.optim.SGD(module.parameters(), 0.01).step()
    assert_close(copy.deepcopy(module).eval()(batch), module.eval()(batch))
