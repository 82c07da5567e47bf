import json
import sys
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch_geometric.data import Batch
from torch_geometric.nn import GATConv, GINConv, MaxAggregation, MeanAggregation, MultiAggregation, RGCNConv

from pyg_textgnn import Edges, EdgeType, InputError, TextGNNClassifier, register_edge_type
from pyg_textgnn.estimators import graph_model
from pyg_textgnn.graph.edge_type import EDGE_TYPES
from pyg_textgnn.nn import DenseTwin
from pyg_textgnn.settings import presets
from tests.estimators.tasks import (
    CLASSIFIER_FACTORIES,
    CONVERGENT_SETTINGS,
    EDGE_CASE_TEXTS,
    have_equal_weights,
    make_gnn_classifier,
    make_task,
    save_and_load,
)

TEXTS, LABELS = make_task()
TEST_TEXTS = make_task(4, seed=1)[0] + EDGE_CASE_TEXTS


def link_first_to_last(document):
    return Edges(0, len(document) - 1) if len(document) else Edges()


class InverseFrequencyEdges(EdgeType):
    """Weighted, learned, and with a virtual node."""

    weighted = True

    def __init__(self, floor=1):
        self.floor, self.counts = floor, Counter()

    def fit(self, documents):
        self.counts = Counter(token for document in documents for token in document.tokens)

    def num_virtual_nodes(self, document):
        return 1

    def __call__(self, document):
        weight = [1 / (self.floor + self.counts[token]) for token in document.tokens]
        return Edges(range(len(document)), len(document), weight, both_ways=True)


def add_arcs(texts):
    """Adds an arc from the first letter to the last, for the edge type `spans`."""
    ends = (len(text.rstrip()) for text in texts)
    arcs = ([[[0, 1], [end - 1, end]]] if end else [] for end in ends)
    return [{"text": t, "arcs": a, "arcs_weights": [0.5] * len(a)} for t, a in zip(texts, arcs, strict=True)]


def assert_save_and_refit_reproduce(model, directory, texts=TEXTS, test_texts=TEST_TEXTS, **code):
    loaded = save_and_load(model, directory, **code)
    assert_array_equal(loaded.predict_proba(test_texts), model.predict_proba(test_texts))
    assert_allclose(loaded.predict_proba(test_texts[:1]), model.predict_proba(test_texts)[:1], atol=1e-5)
    assert have_equal_weights(save_and_load(loaded.fit(texts, LABELS), directory, **code), model)


BUILT_IN = [
    "sequential:directed",
    "window:2",
    "dilated",
    "same_word",
    "sentence",
    "pmi",
    "spans:arcs:weighted",
]


@pytest.mark.parametrize(
    "edge",
    [*BUILT_IN, link_first_to_last, InverseFrequencyEdges, InverseFrequencyEdges(3)],
    ids=lambda edge: getattr(edge, "__name__", str(edge)),
)
def test_edge_types(edge, tmp_path):
    texts, test_texts = add_arcs(TEXTS), add_arcs(TEST_TEXTS)
    model = make_gnn_classifier(edges=[edge, "passage"], num_steps=2).fit(texts, LABELS)
    fractions = model.edge_shares(test_texts)
    assert list(fractions) == model.to_graph_.edge_type_names
    assert min(fractions.values()) > 0 and sum(fractions.values()) == pytest.approx(1)
    dense = DenseTwin(model.network_).eval()(Batch.from_data_list(list(map(model.to_graph_, test_texts))))
    assert_allclose(dense.detach(), model.part_scores(test_texts)["graph"], atol=1e-5)
    assert_save_and_refit_reproduce(
        model, tmp_path, texts, test_texts, edges=[] if isinstance(edge, str) else [edge]
    )


def test_edge_type_is_fitted_on_training_texts_only():
    edge_type_instance = InverseFrequencyEdges()
    model = make_gnn_classifier(edges=[edge_type_instance]).fit(TEXTS, LABELS, (["secret"], ["food"]))
    assert model.to_graph_.edge_types[0].counts["."] == 48
    assert "secret" not in model.to_graph_.edge_types[0].counts
    assert not edge_type_instance.counts


def test_load_does_not_import_edge_type_modules(tmp_path, monkeypatch):
    source = "from pyg_textgnn import Edges\ndef loops(d): return Edges(range(len(d)), range(len(d)))\n"
    (tmp_path / "loops.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    function = __import__("loops").loops
    model = make_gnn_classifier(edges=[function]).fit(TEXTS, LABELS)
    del sys.modules["loops"]
    with pytest.raises(InputError, match=r"'loops', which is not registered.*edges=.*--plugin"):
        save_and_load(model, tmp_path / "model")
    assert "loops" not in sys.modules

    monkeypatch.setitem(EDGE_TYPES, "loops", function)  # So that it is removed afterwards.
    register_edge_type(function)
    assert_save_and_refit_reproduce(model, tmp_path / "model")


OPTIONS = [
    {"merge_words": True},
    {"window": 4, "stride": 2},
    {"window": 4, "merge_words": True, "edges": "sentence,pmi", "max_tokens": 9, "keep": "tail"},
    {"sweep": []},
    {"sweep": [], "aggr": "sum"},
    {"sweep": [], "aggr": "max"},
    {"pair_statistics": False},
    {"vector_context": "documents"},
    {"state_dropout": 0.5},
    {"update_bias": 2},
    {"readout": "max"},
    {"type_weights": "scalar"},
    {"initial_gains": {"passage": 3}},
    {"share_steps": True},
    {"num_steps": 0},
    {"edges": []},
    {"readout": "passage"},
    {"freeze_embeddings": False},
    {"word_statistics": False},
    {"positions": False},
    {"precision": "bf16"},
    {"conv": "GCNConv"},
    {"conv": GATConv},
    {"conv": RGCNConv},
]


@pytest.fixture(scope="module")
def baseline_scores():
    return (
        make_gnn_classifier(num_steps=2, precision="fp32").fit(TEXTS, LABELS).part_scores(TEST_TEXTS)["graph"]
    )


@pytest.mark.parametrize(
    "options", OPTIONS, ids=lambda options: json.dumps(options, default=lambda c: c.__name__)
)
def test_each_option_changes_the_scores_and_is_saved(options, baseline_scores, tmp_path):
    model = make_gnn_classifier(**{"num_steps": 2, "precision": "fp32"} | options).fit(TEXTS, LABELS)
    if "aggr" in options:
        baseline_scores = (
            make_gnn_classifier(num_steps=2, precision="fp32", sweep=[])
            .fit(TEXTS, LABELS)
            .part_scores(TEST_TEXTS)["graph"]
        )
    assert np.abs(model.part_scores(TEST_TEXTS)["graph"] - baseline_scores).max() > 1e-4
    loaded = save_and_load(model, tmp_path)
    assert_array_equal(loaded.predict_proba(TEST_TEXTS), model.predict_proba(TEST_TEXTS))
    assert have_equal_weights(loaded.fit(TEXTS, LABELS), model)


def test_initial_gains_are_matched_by_edge_type_name():
    model = CLASSIFIER_FACTORIES["passage"](initial_gains={"passage": 0.2}, lr=1e-9).fit(TEXTS, LABELS)
    assert_allclose(model.network_.convs[0].gain.detach(), [1, 0.2], atol=1e-6)


def make_gin_conv(channels):
    return GINConv(torch.nn.Sequential(torch.nn.Linear(channels, channels), torch.nn.BatchNorm1d(channels)))


def test_conv_accepts_a_factory_function(tmp_path):
    model = make_gnn_classifier(conv=make_gin_conv).fit(TEXTS, LABELS)
    with pytest.raises(InputError, match=r"needs your conv <make_gin_conv>.*conv="):
        save_and_load(model, tmp_path)
    with pytest.raises(InputError, match="same layer"):
        save_and_load(model, tmp_path, conv=GATConv)
    with pytest.raises(InputError, match="TypedGGNNConv"):
        model.edge_shares(TEXTS)
    assert_save_and_refit_reproduce(model, tmp_path, conv=make_gin_conv)


def test_custom_conv_with_a_pyg_class_name_is_required_on_load(tmp_path):
    model = make_gnn_classifier(conv=type("GATConv", (GATConv,), {})).fit(TEXTS, LABELS)
    with pytest.raises(InputError, match="needs your conv <GATConv>"):
        save_and_load(model, tmp_path)


def test_windows_are_averaged():
    model = CLASSIFIER_FACTORIES["passage"](window=3, stride=2).fit(TEXTS, LABELS)
    document_embedding, *windows = model.embed(["soup was the goal of", "soup was the", "the goal of"])
    assert_allclose(document_embedding, np.mean(windows, axis=0), atol=1e-6)


def test_documents_are_not_truncated_by_default():
    model = CLASSIFIER_FACTORIES["default"](**CONVERGENT_SETTINGS).fit(*make_task(60))
    texts = ["the a of it " * 5000 + ending * 300 for ending in ("soup bread ", "chip code ")]
    for first, second in model.part_scores(texts).values():
        assert first[0] > second[0] and first[2] < second[2]


def test_lexical_false_disables_the_linear_model():
    mixed, alone = (CLASSIFIER_FACTORIES["default"](lexical=on).fit(TEXTS, LABELS) for on in (True, False))
    assert have_equal_weights(mixed, alone)
    assert (list(mixed.part_scores(TEST_TEXTS)), list(alone.part_scores(TEST_TEXTS))) == (
        ["graph", "lexical"],
        ["graph"],
    )
    assert alone.model_.lexical is None


def test_memory_error_suggests_a_feasible_max_tokens(monkeypatch):
    monkeypatch.setattr(graph_model, "get_free_memory", lambda device: 20_000_000)
    monkeypatch.setattr(graph_model, "MEMORY_CHECK_MIN_TOKENS", 20_000)
    texts = ["soup", "the goal " * 50_000]
    with pytest.raises(InputError, match=r"row 1 .* 100,000 tokens.*max_tokens=") as error:
        make_gnn_classifier().fit(texts, [0, 1])
    assert 20_000 < error.value.args[1].value < 100_000
    assert len(make_gnn_classifier(max_tokens=error.value.args[1].value).fit(texts, [0, 1]).history_) == 1


@pytest.mark.parametrize("cause", [{"merge_words": True}, {"conv": "GCNConv"}], ids=str)
def test_unsupported_preset_sweep_is_disabled_with_a_warning(cause, caplog):
    assert make_gnn_classifier().check_settings()["sweep"] == ["sequential"]
    assert make_gnn_classifier(edges=["window"]).check_settings()["sweep"] == []
    assert make_gnn_classifier(**cause).fit(TEXTS, LABELS).settings_["sweep"] == []
    assert "the preset's sweeps are ordinary messages" in caplog.text


@pytest.mark.parametrize("readout", ["max", MaxAggregation])
def test_pyg_aggregation_is_saved_by_name(readout, tmp_path):
    texts, labels = make_task()
    model = make_gnn_classifier(readout=readout).fit(texts, labels)
    assert_array_equal(save_and_load(model, tmp_path).embed(texts), model.embed(texts))


def test_aggregation_instance_is_required_on_load(tmp_path):
    texts, labels = make_task()
    model = make_gnn_classifier(readout=MultiAggregation(["max", "mean"])).fit(texts, labels)
    with pytest.raises(InputError, match="pass it again with readout="):
        save_and_load(model, tmp_path, readout=None)
    loaded = save_and_load(model, tmp_path, readout=model.readout, conv=None, edges=None)
    assert_array_equal(loaded.embed(texts), model.embed(texts))


class CustomConstructorClassifier(TextGNNClassifier):
    def __init__(self, epochs=1):
        super().__init__(epochs=epochs, hidden_channels=4)


@dataclass(eq=False, repr=False)
class ExtraFieldClassifier(TextGNNClassifier):
    record_deterministic_mode: str = ""


@pytest.mark.parametrize("kind", [CustomConstructorClassifier, ExtraFieldClassifier])
def test_subclass_supports_fit_save_and_load(kind, tmp_path):
    texts, labels = make_task()
    model = kind(epochs=2).fit(texts, labels)
    loaded = save_and_load(model, tmp_path)
    assert type(loaded) is kind and loaded.epochs == 2
    assert_array_equal(loaded.predict_proba(texts), model.predict_proba(texts))


@pytest.mark.parametrize(("private", "secret_edges"), [(None, 0), (False, 2)])
def test_pmi_drops_pairs_that_occur_in_one_document(private, secret_edges, tmp_path):
    secret = "ann lee owes tax . ann lee is away"
    texts = [secret, secret, "new york is far", "we left new york"]
    model = make_gnn_classifier(edges=["pmi:1"], private_numbers=private, validation_fraction=0).fit(
        texts, [0, 0, 1, 1]
    )
    to_graph = save_and_load(model, tmp_path).to_graph_
    assert to_graph("new york").num_edges == 2
    assert to_graph("ann lee").num_edges == secret_edges


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (48, 16)),
        ({"attention_heads": 8}, (48, 8)),
        ({"readout": "attention"}, (48, None)),
        ({"hidden_channels": 64}, (64, None)),
        ({"readout": MeanAggregation()}, (64, None)),
        ({"preset": "passage"}, (128, None)),
    ],
)
def test_large_corpus_with_few_classes_gets_a_narrow_network(options, expected, monkeypatch, tmp_path):
    monkeypatch.setattr(presets, "LARGE_CORPUS_TOKENS", 100)
    texts, labels = make_task()
    model = make_gnn_classifier(**{"hidden_channels": None} | options).fit(texts, labels)
    assert (model.settings_["hidden_channels"], model.settings_["attention_heads"]) == expected
    if not options:
        model.save(tmp_path)
        assert (type(model).load(tmp_path).predict_proba(texts) == model.predict_proba(texts)).all()
        assert model.fit(texts, [i % 5 for i in range(len(texts))]).settings_["hidden_channels"] == 64


@pytest.mark.parametrize(
    ("options", "expected"), [({}, 16), ({"batch_size": 7}, 7), ({"hidden_channels": 64}, 4)]
)
def test_narrow_network_gets_larger_batches(options, expected, monkeypatch):
    monkeypatch.setattr(presets, "LARGE_CORPUS_TOKENS", 100)
    monkeypatch.setattr("pyg_textgnn.training.trainer.Trainer.run", lambda *_: [])
    texts, labels = [f"word {i}" for i in range(700)], [0, 1] * 350
    model = TextGNNClassifier(validation_fraction=0, lexical=False, **options).fit(texts, labels)
    assert model.settings_["batch_size"] == expected


@pytest.mark.parametrize(("first", "second", "channels"), [(100, 10**6, 48), (10**6, 100, 64)])
def test_resumed_run_keeps_its_network_size(first, second, channels, monkeypatch, tmp_path):
    for threshold in (first, second):
        monkeypatch.setattr(presets, "LARGE_CORPUS_TOKENS", threshold)
        model = make_gnn_classifier(hidden_channels=None)
        model.fit(*make_task(), checkpoint=tmp_path / "checkpoint", resume=True)
        assert model.settings_["hidden_channels"] == channels
