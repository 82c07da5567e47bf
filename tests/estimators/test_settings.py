import inspect

import numpy as np
import pytest
from torch_geometric.nn import GATConv

from pyg_textgnn import HANClassifier, InputError, TextGNNClassifier
from pyg_textgnn.settings import presets
from tests.estimators.tasks import CLASSIFIER_FACTORIES, have_equal_weights, make_gnn_classifier, make_task

TEXTS, LABELS = make_task(12)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("epochs", value) for value in (0, 1.5, True, "3")],
        *[("lr", value) for value in (0, float("nan"), "fast")],
        *[("device", value) for value in ("gpu", "cuda:99", "cuda:x")],
        *[("class_weight", value) for value in ("even", {"food": -1}, {"music": 2})],
        ("batch_size", -1),
        ("hidden_channels", 10**9),
        ("dropout", 1),
        ("validation_fraction", 1.0),
        ("max_tokens", 0),
        ("keep", "middle"),
        ("precision", "fp16"),
        ("random_state", "seed"),
        ("tokenizer", "spacy"),
        ("vectors", {"a": [1.0]}),
        ("optimizer", "sgd"),
        ("weight_decay", -1),
        ("patience", -1),
        ("metric", "auc"),
        ("encoder", ""),
        ("cache", ""),
        ("max_pieces", 512),
        ("encoder_lr", 1e-5),
    ],
)
def test_invalid_setting_raises_a_one_line_error_with_its_name(make_classifier, name, value):
    with pytest.raises(InputError, match=name) as error:
        make_classifier(**{name: value}).fit(TEXTS, LABELS)
    assert "\n" not in str(error.value)
    assert error.value.setting == name


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"preset": "best"}, "one of default, passage"),
        ({"edges": ["sequentail"]}, "no edge type 'sequentail'"),
        ({"edges": ["passage", "passage"]}, "Two edge types"),
        ({"edges": ["sequential"], "readout": "passage"}, "no edge leads to it"),
        ({"num_steps": 0, "readout": "passage"}, "0 steps"),
        ({"vectors": "a", "encoder": "b"}, "only one"),
        ({"stride": 2}, "set window"),
        ({"window": 2, "stride": 3}, "stride must be"),
        ({"aggr": "min"}, "one of mean, sum, max"),
        ({"lexical": "no"}, "lexical must be"),
        ({"initial_gains": {"pasage": 0.2}}, "names 'pasage'"),
        ({"conv": "NoConv"}, "such as GATConv"),
        ({"conv": "ChebConv"}, "'K'.*function"),
        ({"conv": GATConv(8, 8)}, "conv must be"),
        ({"conv": "GATConv", "aggr": "max"}, "that conv replaces"),
        ({"conv": "GATConv", "sweep": ["sequential"]}, "sweep configures the layer that conv replaces"),
        ({"merge_words": True, "sweep": ["sequential"]}, "sweep requires at most one predecessor"),
        ({"sweep": ["sequentail"]}, "sweep names 'sequentail'"),
        ({"sweep": "sequential"}, "a list of names"),
        ({"edges": ["window:2"], "sweep": ["window"]}, "'window' cannot be swept"),
        ({"edges": iter(["sequential"])}, "edges must be a list"),
        ({"edges": np.array(["sequential", "passage"])}, "edges must be a list"),
        ({"conv": "GATConv", "update_bias": 0}, "update_bias configures the layer"),
        ({"features": ["mrak:a"]}, "'mrak'"),
        ({"readout": "best"}, "readout"),
    ],
)
def test_invalid_graph_settings_raise(settings, message):
    with pytest.raises(InputError, match=message):
        make_gnn_classifier(**settings).fit(TEXTS, LABELS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"resume": True}, "requires checkpoint"),
        ({"on_epoch": []}, "on_epoch"),
        ({"checkpoint": "."}, "directory"),
    ],
)
def test_invalid_fit_arguments_raise(options, message):
    with pytest.raises(InputError, match=message):
        make_gnn_classifier().fit(TEXTS, LABELS, **options)


def test_passage_preset_builds_the_baseline_network():
    model = TextGNNClassifier("passage", epochs=1).fit(TEXTS, LABELS)
    network, settings = model.network_, model.settings_
    assert model.to_graph_.edge_type_names == ["sequential", "passage"]
    assert network.embedding.embedding_dim == 300 and network.embedding.weight.requires_grad
    assert (len(network.convs), network.classify.in_features, network.dropout) == (3, 3 * 128, 0.5)
    assert (settings["optimizer"], settings["lr"], settings["batch_size"]) == ("adam", 1e-3, 32)
    assert model.model_.lexical is None and model.hidden_channels is None


def test_load_rejects_another_model_type_and_unknown_keywords(tmp_path):
    CLASSIFIER_FACTORIES["han"]().fit(TEXTS, LABELS).save(tmp_path)
    with pytest.raises(InputError, match=r"HANClassifier\.load"):
        TextGNNClassifier.load(tmp_path)
    with pytest.raises(InputError, match="leave out edges"):
        HANClassifier.load(tmp_path, edges=[])
    with pytest.raises(TypeError, match="egdes"):
        HANClassifier.load(tmp_path, egdes=[])


def test_only_preset_is_positional():
    def get_positional_names(estimator_class):
        parameters = inspect.signature(estimator_class).parameters.values()
        return [parameter.name for parameter in parameters if parameter.kind is not parameter.KEYWORD_ONLY]

    assert get_positional_names(HANClassifier) == []
    assert get_positional_names(TextGNNClassifier) == ["preset"]


@pytest.mark.parametrize(
    "overrides",
    [
        {"optimizer": "adam"},
        {"weight_decay": 5},
        {"warmup": 0.9},
        {"label_smoothing": 0.5},
        {"input_dropout": 0.9},
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", ["default", "han"])
def test_each_optimization_setting_changes_the_weights(kind, overrides):
    baseline, changed = (
        CLASSIFIER_FACTORIES[kind](hidden_channels=32, **values).fit(TEXTS, LABELS)
        for values in ({}, overrides)
    )
    assert not have_equal_weights(baseline, changed)
    assert overrides.items() <= changed.settings_.items()


def test_multilabel_label_smoothing_is_opt_in():
    tags = [[label] for label in LABELS]
    baseline, smoothed = (
        make_gnn_classifier(label_smoothing=smoothing).fit(TEXTS, tags) for smoothing in (None, 0.5)
    )
    assert baseline.settings_["label_smoothing"] == 0
    assert not have_equal_weights(baseline, smoothed)


def test_patience_zero_disables_early_stopping():
    mislabeled = TEXTS, LABELS[1:] + LABELS[:1]  # So that the validation score stalls.
    stopped, completed = (
        CLASSIFIER_FACTORIES["passage"](epochs=12, lr=0.05, patience=n).fit(TEXTS, LABELS, mislabeled)
        for n in (None, 0)
    )
    assert len(stopped.history_) < len(completed.history_) == 12


@pytest.mark.parametrize(
    "unused_settings",
    [
        {"keep": "tail"},
        {"aggr": "sum", "num_steps": 0},
        {"edges": ["same_word"], "num_steps": 0},
        {"share_steps": True, "num_steps": 1},
        {"validation_fraction": 0.5},
    ],
    ids=str,
)
def test_unused_setting_logs_a_warning(unused_settings, caplog):
    make_gnn_classifier().fit(TEXTS, LABELS, make_task(3, seed=1))
    assert "no effect" not in caplog.text
    make_gnn_classifier(**unused_settings).fit(TEXTS, LABELS, make_task(3, seed=1))
    assert f"{next(iter(unused_settings))} has no effect" in caplog.text


def test_patience_without_validation_data_logs_a_warning(caplog):
    make_gnn_classifier(patience=2, validation_fraction=0).fit(TEXTS, LABELS)
    assert "patience has no effect" in caplog.text


@pytest.mark.parametrize("settings", [{"sweep": ["same_word"]}, {"initial_gains": {"same_word": 2}}], ids=str)
def test_check_settings_rejects_unknown_edge_type_names(settings):
    with pytest.raises(InputError, match="names 'same_word'"):
        make_gnn_classifier(**settings).check_settings()


@pytest.mark.parametrize("off", [False, 0, np.False_], ids=repr)
def test_falsy_freeze_embeddings_enables_fine_tuning(off, tiny_bert):
    settings = make_gnn_classifier(encoder=tiny_bert, freeze_embeddings=off, encoder_lr=1e-5).check_settings()
    assert settings["warmup"] == 0.1


def test_precision_set_after_fit_is_validated():
    model = make_gnn_classifier().fit(TEXTS, LABELS).set_params(precision="fp16")
    with pytest.raises(InputError, match="precision must be one of"):
        model.predict(TEXTS)


@pytest.mark.parametrize(
    ("documents", "length", "epochs", "batch_size"),
    [(20, 10, 48, 4), (6400, 22, 10, 32), (3000, 200, 6, 15), (22_500, 290, 3, 32), (1800, 10_000, 5, 6)],
)
def test_automatic_epochs_and_batch_size(documents, length, epochs, batch_size):
    size = documents, documents * length
    assert (presets.choose_epochs(*size), presets.choose_batch_size(*size)) == (epochs, batch_size)
