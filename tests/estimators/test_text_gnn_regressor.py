"""What the regressor adds to the contract of test_contract.py."""

import random

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import is_regressor
from sklearn.metrics import r2_score
from torch_geometric.loader import DataLoader

from pyg_textgnn import InputError, TextGNNClassifier
from pyg_textgnn.ops import backend
from pyg_textgnn.settings import GraphSettings
from pyg_textgnn.text import Tokenizer
from pyg_textgnn.training import cuda_graphs
from pyg_textgnn.training.regression import RegressionData
from tests.estimators.tasks import CONVERGENT_SETTINGS, make_regression_task, make_regressor, save_and_load
from tests.ops.test_replay import NO_DROPOUT, SimulatedRecorder

TEXTS, SCORES = make_regression_task(60)
NEW_TEXTS, NEW_SCORES = make_regression_task(30, seed=1)


def make_frame(texts, scores):
    return pd.DataFrame(
        {"grade": scores, "price": [1e6 * len(text.split()) ** 0.5 + i for i, text in enumerate(texts)]}
    )


@pytest.fixture(scope="module")
def fitted():
    return make_regressor(**CONVERGENT_SETTINGS).fit(TEXTS, make_frame(TEXTS, SCORES))


def test_every_component_learns_targets_of_different_scales(fitted):
    frame = make_frame(NEW_TEXTS, NEW_SCORES)
    assert is_regressor(fitted)
    assert (r2_score(frame, fitted.predict(NEW_TEXTS), multioutput="raw_values") > 0.8).all()
    for scores in fitted.part_scores(NEW_TEXTS).values():
        assert (r2_score(frame, scores, multioutput="raw_values") > 0.3).all()
    weight = np.arange(30)
    expected = r2_score(frame, fitted.predict(NEW_TEXTS), sample_weight=weight)
    assert fitted.score(NEW_TEXTS, frame[["price", "grade"]], weight) == pytest.approx(expected)


@pytest.mark.parametrize("shape", [(60,), (60, 1)], ids=str)
def test_predictions_have_the_shape_of_the_labels(shape, tmp_path):
    model = save_and_load(make_regressor().fit(TEXTS, np.reshape(SCORES, shape)), tmp_path)
    assert model.predict(TEXTS).shape == model.evaluate(TEXTS, SCORES).y_true.shape == shape
    assert model.predict([]).shape == model.decide(model.predict([])).shape == (0, *shape[1:])


@pytest.mark.parametrize(("scale", "offset"), [(1e-12, 0), (1e100, 0), (1, 1e12)])
def test_predictions_are_equivariant_to_the_unit(scale, offset):
    expected = make_regressor().fit(TEXTS, SCORES).predict(NEW_TEXTS)
    actual = make_regressor().fit(TEXTS, np.multiply(SCORES, scale) + offset).predict(NEW_TEXTS)
    assert_allclose((actual - offset) / scale, expected, atol=0.05)


def test_constant_target_is_predicted_exactly():
    model = make_regressor().fit(TEXTS, np.c_[SCORES, np.full(60, 0.1)])
    assert_array_equal(model.predict(NEW_TEXTS)[:, 1], 0.1)


def test_decide_rounds_only_discrete_targets(fitted):
    predictions = fitted.predict(NEW_TEXTS)
    assert_array_equal(fitted.decide(predictions), np.c_[NEW_SCORES, predictions[:, 1]])


def test_network_reads_the_document_length():
    lengths = np.random.default_rng(0).integers(100, 400, 60)
    settings = {"lexical": False, "positions": False, "num_steps": 0, **CONVERGENT_SETTINGS}
    data = ["so " * length for length in lengths], np.log(lengths)
    assert make_regressor(**settings).fit(*data).score(*data) > 0.8
    assert make_regressor(log_length=False, **settings).fit(*data).score(*data) < 0.1


def test_target_encodings_are_out_of_fold():
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefgh", k=9)) for _ in range(100)]
    parts = make_regressor().build([f"{word} {word} the" for word in words], np.arange(100) ** 2)
    tables = parts.network.word_statistics.float()
    for graph in parts.dataset:
        # One document and a smoothing weight of 2 give a third of the z-score, and the gain is 2.
        assert tables[0, graph.x[0], 1].item() == pytest.approx(2 / 3 * graph.y.item(), abs=0.01)
        assert tables[graph.fold, graph.x[0], 1] == 0


def test_uncalibrated_estimator_returns_the_decoded_outputs_of_its_network():
    parts = make_regressor().build(TEXTS, SCORES)
    (batch,) = DataLoader(parts.graphs(NEW_TEXTS, NEW_SCORES), batch_size=30)
    assert_allclose(parts.target.decode(batch.y), NEW_SCORES, rtol=1e-6)
    expected = parts.target.decode(parts.network.eval()(batch).detach())
    assert_allclose(parts.to_estimator().predict(NEW_TEXTS), expected, rtol=1e-5)


def test_stacking_discounts_a_component_that_lacks_the_signal():
    values = np.random.default_rng(0).normal(size=300)
    records = [{"text": TEXTS[row % 60], "value": value} for row, value in enumerate(values.tolist())]
    model = make_regressor(features=["field:value"], **CONVERGENT_SETTINGS).fit(records, values)
    scores = model.validation_scores_
    assert scores["lexical"] < 0.2 and scores["whole"] > max(0.9, scores["graph"] - 0.01)


def test_splits_are_stratified_and_keep_groups_with_equal_scores():
    texts = [f"word{row}" for row in range(400)]
    settings = GraphSettings()
    data = RegressionData(texts, np.arange(400) ** 3, None, None, None, Tokenizer(), None, settings)
    assert np.bincount(data.validation // 40).tolist() == [4] * 10
    groups = np.arange(400) // 40
    data = RegressionData(texts, groups, None, groups, None, Tokenizer(), None, settings)
    assert len(data.validation) == 40 and len(set(groups[data.validation])) == 1
    folds = data.assign_folds(data.train, 5)
    assert len(set(folds)) == 5 and len(set(zip(folds, groups[data.train], strict=True))) == 9


def test_contributions_sum_to_the_difference_between_predictions(fitted):
    texts = ["soup bread the cheese", "goal match the team"]
    for label, column in ((None, 0), ("price", 1), (1, 1)):
        explanations = fitted.explain(texts, label)
        assert_allclose([each.prediction for each in explanations], fitted.predict(texts)[:, column])
    low, high = fitted.explain(texts)
    difference = high.contributions.sum() - low.contributions.sum()
    assert difference == pytest.approx(high.prediction - low.prediction, rel=0.1)
    assert high.top(1)[0][0] in ("goal", "match", "team")
    assert f"{high.prediction:.4g}" in high.to_html() and "log-odds" not in high.to_html()
    with pytest.raises(InputError, match="'grade', 'price'"):
        fitted.explain(texts, "weight")


def test_replayed_device_steps_match_host_steps(monkeypatch):
    def fit_and_predict():
        model = make_regressor(epochs=2, lexical=False, precision="fp32", **NO_DROPOUT)
        return model.fit(TEXTS, np.c_[SCORES, np.arange(60)]).predict(NEW_TEXTS)

    expected = fit_and_predict()
    monkeypatch.setattr(backend, "is_on_host", lambda tensor: False)
    monkeypatch.setattr(cuda_graphs, "make_recorder", lambda device: SimulatedRecorder())
    monkeypatch.setattr(SimulatedRecorder, "replay_count", 0)
    assert_allclose(fit_and_predict(), expected, atol=0.05)
    assert SimulatedRecorder.replay_count > 0


@pytest.mark.parametrize(
    "setting",
    [{"class_weight": "balanced"}, {"metric": "accuracy"}, {"label_smoothing": 0.1}, {"keep_labels": True}],
    ids=str,
)
def test_classification_settings_are_rejected(setting):
    with pytest.raises(InputError, match=f"{next(iter(setting))} applies only to classes"):
        make_regressor(**setting).fit(TEXTS, SCORES)


def test_invalid_validation_score_names_its_data_and_row():
    with pytest.raises(InputError, match=r"validation data, row 1 .*nan"):
        make_regressor().fit(TEXTS, SCORES, (["a", "b"], [1, np.nan]))


@pytest.mark.parametrize(
    ("labels", "estimator_name"),
    [
        (np.linspace(0, 1, 60), "TextGNNRegressor"),
        (np.arange(60) * 1000, "TextGNNRegressor"),
        (np.c_[SCORES, SCORES], "TextGNNRegressor"),
        ([[row / 7, 1.5] for row in range(60)], "TextGNNRegressor"),
        ([["intro", "body", "body"]] * 60, "TextGNNSpanClassifier"),
        ([["intro", None, "body"]] * 60, "TextGNNSpanClassifier"),
    ],
)
def test_classifier_names_the_estimator_that_the_labels_fit(labels, estimator_name):
    with pytest.raises(InputError, match=estimator_name):
        TextGNNClassifier().fit(TEXTS, labels)
