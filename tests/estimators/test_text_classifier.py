"""What document classifiers add to the contract of test_contract.py."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer

from pyg_textgnn import InputError
from pyg_textgnn.estimators import TextClassifier
from tests.estimators.tasks import (
    CONVERGENT_SETTINGS,
    EDGE_CASE_TEXTS,
    have_equal_weights,
    make_task,
    save_and_load,
)

TEXTS, LABELS = make_task()
NEW_TEXTS, NEW_LABELS = make_task(30, seed=1)
TEST_TEXTS = NEW_TEXTS[:6] + EDGE_CASE_TEXTS


def test_fit_learns_a_separable_task(fitted):
    assert fitted.classes_.tolist() == ["food", "sport", "tech"]
    assert fitted.score(NEW_TEXTS, NEW_LABELS) >= 0.9
    assert (fitted.part_scores(NEW_TEXTS)["graph"].argmax(axis=1) == np.arange(30) % 3).mean() >= 0.9
    assert [entry["epoch"] for entry in fitted.history_] == list(range(1, len(fitted.history_) + 1))
    assert fitted.history_[-1]["loss"] < fitted.history_[0]["loss"]
    assert fitted.validation_scores_.keys() == {"whole", *fitted.part_scores([])}


def test_prediction_methods_are_consistent(fitted):
    probabilities = fitted.predict_proba(TEST_TEXTS)
    assert_allclose(probabilities.sum(axis=1), np.ones(len(TEST_TEXTS)))
    assert_array_equal(fitted.predict(TEST_TEXTS), fitted.classes_[probabilities.argmax(axis=1)])
    logits = fitted.network_.classify(torch.from_numpy(fitted.embed(TEST_TEXTS))).detach()
    assert_allclose(logits, fitted.part_scores(TEST_TEXTS)["graph"], atol=1e-5)


def test_classifier_base_class_loads_either_kind(fitted, tmp_path):
    fitted.save(tmp_path)
    loaded = TextClassifier.load(tmp_path, device="cpu")
    assert is_classifier(loaded) and type(loaded) is type(fitted)


def test_empty_input_returns_empty_arrays(fitted):
    assert fitted.predict([]).shape == (0,)
    assert fitted.predict_proba([]).shape == (0, 3)
    assert fitted.embed([]).shape == (0, fitted.embed(["a"]).shape[1])


def test_pipeline_grid_search_and_cross_validation(make_classifier):
    pipeline = Pipeline(
        [("shout", FunctionTransformer(np.char.upper)), ("model", make_classifier(**CONVERGENT_SETTINGS))]
    )
    search = GridSearchCV(pipeline, {"model__lr": [1e-9, 0.02]}, cv=[(np.arange(18), np.arange(18, 24))])
    search.set_params(scoring="neg_log_loss", error_score="raise").fit(np.array(TEXTS), LABELS)
    assert search.best_params_ == {"model__lr": 0.02}
    assert search.predict(["soup bread cheese"]).tolist() == ["food"]
    halves = [(np.arange(12), np.arange(12, 24))]
    expected = make_classifier().fit(TEXTS[:12], LABELS[:12]).score(TEXTS[12:], LABELS[12:])
    assert cross_val_score(make_classifier(), TEXTS, LABELS, cv=halves, error_score="raise").tolist() == [
        expected
    ]


def test_loaded_model_can_be_saved_and_refitted(make_classifier, tmp_path):
    model = make_classifier(class_weight={1: 2.0}).fit(TEXTS, np.arange(24) % 3)
    model.metadata_["columns"] = ["subject", "body"]
    loaded = save_and_load(save_and_load(model, tmp_path), tmp_path)
    assert loaded.metadata_ == {"columns": ["subject", "body"]}
    assert_array_equal(loaded.predict_proba(TEST_TEXTS), model.predict_proba(TEST_TEXTS))
    assert have_equal_weights(save_and_load(loaded.fit(TEXTS, np.arange(24) % 3), tmp_path), model)


def test_validation_data_does_not_leak_into_training(make_classifier):
    leaky = (["secret secret soup word word"] * 6 + TEXTS[:3], ["tech"] * 8 + ["unseen"])
    first, second = (make_classifier().fit(TEXTS, LABELS, pair) for pair in (leaky, (NEW_TEXTS, NEW_LABELS)))
    assert first.classes_.tolist() == ["food", "sport", "tech"]
    assert have_equal_weights(first, second)  # Word statistics and embeddings are among them.
    test_texts = [*TEST_TEXTS, "secret word"]
    for part, scores in first.part_scores(test_texts).items():
        assert_array_equal(scores, second.part_scores(test_texts)[part])
    assert first.validation_scores_["whole"] == pytest.approx(first.score(*leaky))


@pytest.mark.parametrize(("keep", "kept"), [("head", "soup was goal"), ("tail", "the chip code")])
def test_truncation(make_classifier, keep, kept, tmp_path):
    model = save_and_load(make_classifier(max_tokens=3, keep=keep).fit(TEXTS, LABELS), tmp_path)
    assert_allclose(*model.predict_proba(["soup was goal team the chip code", kept]), atol=1e-6)


def split_on_pipes(text):
    return text.split("|")


def test_custom_tokenizer(make_classifier, tmp_path):
    texts = [text.replace(" ", "|") for text in TEXTS]
    model = make_classifier(tokenizer=split_on_pipes).fit(texts, LABELS)
    assert_allclose(*model.embed(["soup|was", {"tokens": ["soup", "was"]}]), atol=1e-6)
    assert_allclose(*model.embed(["soup was", "unknown"]), atol=1e-6)
    with pytest.raises(InputError, match="tokenizer="):
        save_and_load(model, tmp_path)
    loaded = save_and_load(model, tmp_path, tokenizer=split_on_pipes)
    assert_array_equal(loaded.predict_proba(texts), model.predict_proba(texts))
    assert have_equal_weights(loaded.fit(texts, LABELS), model)


def test_evaluate_reports_unseen_labels_as_errors(fitted):
    result = fitted.evaluate(["soup bread cheese"] * 2, ["food", "music"])
    assert (result.accuracy, result.unseen) == (0.5, ["music"])
    assert fitted.score(["soup bread cheese"] * 2, ["food", "music"], sample_weight=[3, 1]) == 0.75


def test_decide_and_mix_require_a_fitted_model(make_classifier):
    for method in (make_classifier().decide, make_classifier().mix):
        with pytest.raises(NotFittedError):
            method({})


def test_score_applies_and_validates_sample_weight(fitted):
    texts = ["soup", "soup"]
    labels = [fitted.predict(texts)[0], "music"]
    assert fitted.score(texts, labels, sample_weight=[3, 1]) == 0.75
    with pytest.raises(InputError, match="give one for each text"):
        fitted.score(texts, labels, sample_weight=[1])
