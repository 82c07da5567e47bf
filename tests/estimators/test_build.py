"""`build` returns the components for a custom training loop."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose
from scipy.special import softmax
from torch_geometric.loader import DataLoader

from pyg_textgnn import InputError, TextGNN, TextGNNClassifier, TextGraphDataset
from tests.estimators.tasks import make_gnn_classifier, make_multilabel_task, make_task, save_and_load

TEXTS, LABELS = make_task(60)


def train_network(network, dataset, loss=F.cross_entropy, epochs=6):
    torch.manual_seed(0)
    optimizer = torch.optim.AdamW(network.train().parameters(), 0.02)
    for _ in range(epochs):
        for batch in DataLoader(dataset, batch_size=20, shuffle=True):
            optimizer.zero_grad()
            loss(network(batch), batch.y).backward()
            optimizer.step()


@torch.no_grad()
def compute_logits(network, dataset):
    return torch.cat([network.eval()(batch) for batch in DataLoader(dataset, batch_size=7)]).numpy()


@pytest.mark.parametrize("settings", [{}, {"window": 4}, {"preset": "passage"}], ids=str)
def test_custom_training_loop_learns(settings):
    estimator = make_gnn_classifier(hidden_channels=16, **settings)
    parts = estimator.build(TEXTS, LABELS)
    assert not hasattr(estimator, "classes_")
    assert parts.classes[parts.dataset.y].tolist() == LABELS
    train_network(parts.network, parts.dataset)
    texts, labels = make_task(30, seed=1)
    assert (
        parts.classes[compute_logits(parts.network, parts.graphs(texts)).argmax(axis=1)] == labels
    ).mean() >= 0.9


def test_multilabel_targets_match_binary_cross_entropy():
    texts, tags = make_multilabel_task()
    parts = make_gnn_classifier().build(texts, tags)
    train_network(parts.network, parts.dataset, F.binary_cross_entropy_with_logits, epochs=1)
    assert parts.graphs(["a"], [["tech", "food"]]).y.tolist() == [[1, 0, 1]]


def test_build_returns_the_initial_network_of_fit():
    settings = {"validation_fraction": 0, "lr": 1e-12, "window": 5, "precision": "fp32"}
    parts, fitted = (
        make_gnn_classifier(**settings).build(TEXTS, LABELS),
        make_gnn_classifier(**settings).fit(TEXTS, LABELS),
    )
    expected = fitted.part_scores(TEXTS)["graph"]
    assert_allclose(compute_logits(parts.network, parts.graphs(TEXTS)), expected, atol=1e-5)
    assert_allclose(compute_logits(fitted.network_, list(map(fitted.to_graph_, TEXTS))), expected, atol=1e-5)


@pytest.mark.parametrize("seed_of_network", [0, 1])
def test_training_graphs_use_out_of_fold_target_encodings(seed_of_network):
    # Each word occurs in one text, so its target encoding reveals that text's label.
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefgh", k=9)) for _ in range(200)]
    data = [f"{word} {word} the" for word in words], np.arange(200) % 2
    tables = make_gnn_classifier(random_state=seed_of_network).build(*data).network.word_statistics
    for graph in make_gnn_classifier(random_state=0).build(*data).dataset:
        assert tables[0, graph.x[0], 1 + graph.y] > 0.2
        assert tables[graph.fold, graph.x[0], 1:].abs().max() == 0


def test_training_on_graphs_without_folds_raises():
    parts, fitted = make_gnn_classifier().build(TEXTS, LABELS), make_gnn_classifier().fit(TEXTS, LABELS)
    to_graph, y = fitted.to_graph_, np.arange(60) % 3
    reused = TextGNN(to_graph.num_words, 3, word_statistics=fitted.network_.word_statistics)
    of_pairs = TextGNN(to_graph.num_words, 3, pair_statistics=fitted.network_.pair_statistics)
    for network, dataset in [
        (parts.network, parts.graphs(TEXTS, LABELS)),
        (fitted.network_, TextGraphDataset(TEXTS, to_graph, y)),
        (of_pairs, TextGraphDataset(TEXTS, to_graph, y)),
        (reused, TextGraphDataset(TEXTS, to_graph, y)),
    ]:
        with pytest.raises(InputError, match="build"):
            train_network(network, dataset)


def test_random_state_determines_the_initial_weights():
    first, second = (make_gnn_classifier(random_state=seed).build(TEXTS, LABELS).network for seed in (0, 1))
    assert not torch.equal(first.virtual, second.virtual)


def test_build_warns_when_the_preset_sweep_is_disabled(caplog):
    make_gnn_classifier(merge_words=True).build(TEXTS, LABELS)
    assert "sweeps are ordinary messages" in caplog.text


def test_uncalibrated_estimator_returns_the_softmax_of_its_network():
    parts = make_gnn_classifier(lexical=None).build(iter(TEXTS), iter(LABELS))
    model = parts.to_estimator()
    assert parts.network.training and not model.settings_["lexical"]
    expected = softmax(compute_logits(parts.network, parts.graphs(TEXTS)), axis=1)
    assert_allclose(model.predict_proba(TEXTS), expected, atol=1e-5)
    assert len(model.network_.word_statistics) == 1  # The out-of-fold tables are not saved.


def test_explicit_lexical_adds_the_linear_component():
    estimator = make_gnn_classifier(lexical=True)
    model = estimator.build(TEXTS, LABELS).to_estimator(make_task(30, seed=2))
    assert model.get_params() == estimator.get_params() and not hasattr(estimator, "model_")
    assert model.score(*make_task(30, seed=1)) >= 0.9  # The network is untrained.


@pytest.mark.parametrize("change", ["layer", "hook", "nan"])
def test_network_that_a_saved_model_cannot_reproduce_raises(change):
    parts = make_gnn_classifier().build(TEXTS, LABELS)
    if change == "layer":
        parts.network.classify = torch.nn.Sequential(parts.network.classify, torch.nn.Tanh())
    elif change == "hook":
        parts.network.readout.register_forward_hook(lambda module, inputs, output: output + 1)
    else:
        parts.network.classify.bias.data.fill_(torch.nan)
    with pytest.raises(
        InputError, match="weights are not finite" if change == "nan" else "changed after build"
    ):
        parts.to_estimator()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_lightning_loop_ends_in_an_estimator(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self, network):
            super().__init__()
            self.network = network

        def training_step(self, batch):
            return F.cross_entropy(self.network(batch), batch.y)

        def validation_step(self, batch):
            self.network(batch)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.02)

    torch.manual_seed(0)
    parts = make_gnn_classifier(hidden_channels=16).build(TEXTS, LABELS)
    validation_data = make_task(12, seed=2)
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    loaders = (DataLoader(each, batch_size=20) for each in (parts.dataset, parts.graphs(*validation_data)))
    lightning.Trainer(max_epochs=6, accelerator="cpu", **options).fit(Module(parts.network), *loaders)
    model = save_and_load(parts.to_estimator(validation_data), tmp_path)
    assert model.score(*make_task(30, seed=1)) >= 0.9


def test_build_accepts_dictionary_views():
    labels = {"cold soup": "food", "late goal": "sport"}
    assert len(TextGNNClassifier().build(list(labels), labels.values()).dataset) == 2
