import json

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn.metrics import f1_score

from pyg_textgnn.labels.calibration import EnsembleCalibrator, ValidationScores
from pyg_textgnn.labels.multiclass import MulticlassTarget
from pyg_textgnn.labels.multilabel import MultilabelTarget
from pyg_textgnn.labels.registry import load_target
from pyg_textgnn.utils.errors import InputError


def fit_calibrator(scores, y, sample_weight=None, out_of_fold=None):
    num_classes = next(iter(scores.values())).shape[1] if scores else 2
    target = (MulticlassTarget if y.ndim == 1 else MultilabelTarget)(list(range(num_classes)))
    validation = ValidationScores(scores, y, np.ones(len(y)) if sample_weight is None else sample_weight)
    if out_of_fold is None:
        return EnsembleCalibrator.fit(target, validation)
    extra, extra_y = out_of_fold
    return EnsembleCalibrator.fit(
        target, validation, ValidationScores({"lexical": extra}, extra_y, np.ones(len(extra_y)))
    )


def sample_scores(num_documents, bias, graph=0.7, lexical=3.0, multi_label=False, seed=0):
    """Scores, and labels drawn from a known mixture of them."""
    rng = np.random.default_rng(seed)
    shape = (num_documents, len(bias))
    scores = {"graph": rng.normal(0, 2, shape), "lexical": rng.normal(0, 0.5, shape)}
    logits = graph * scores["graph"] + lexical * scores["lexical"] + bias
    if multi_label:
        return scores, (rng.random(shape) < expit(logits)).astype(int)
    return scores, (logits + rng.gumbel(size=shape)).argmax(axis=1)


@pytest.mark.parametrize("multi_label", [False, True])
def test_recovers_true_weights_and_bias(multi_label):
    bias = np.array([-1.0, 0.0, 1.0])
    calibrator = fit_calibrator(*sample_scores(10_000, bias, multi_label=multi_label))
    assert calibrator.weights == pytest.approx({"graph": 0.7, "lexical": 3.0}, rel=0.06)
    np.testing.assert_allclose(calibrator.bias, bias, atol=0.1)


def test_single_component_is_temperature_scaling():
    scores, y = sample_scores(5000, np.zeros(4), graph=0.3, lexical=0)
    assert fit_calibrator({"graph": scores["graph"]}, y).weights == pytest.approx({"graph": 0.3}, rel=0.1)


def test_anticorrelated_component_gets_small_positive_weight():
    assert 0 < fit_calibrator(*sample_scores(2000, np.zeros(3), graph=-1)).weights["graph"] < 0.01


@pytest.mark.parametrize("num_documents", [0, 2, 13])
@pytest.mark.parametrize("sign", [1, -1])
def test_prior_bounds_weights_on_tiny_validation_sets(num_documents, sign):
    y = np.arange(num_documents) % 2
    margins = sign * (np.eye(2)[y] - 0.5)
    calibrator = fit_calibrator({"graph": 4 * margins, "lexical": margins}, y)
    probabilities = calibrator.compute_probabilities(
        {"graph": np.array([[-2.0, 2]]), "lexical": np.array([[-0.5, 0.5]])}
    )
    assert 0.55 < probabilities[0, 1] < 0.99


@pytest.mark.parametrize("bias", [np.array([0.0, -8.5]), -np.log(np.arange(1, 91))], ids=["99:1", "90"])
def test_calibrated_on_imbalanced_and_many_classes(bias):
    calibrator = fit_calibrator(*sample_scores(2000, bias))
    scores, y = sample_scores(4000, bias, seed=1)
    probabilities = calibrator.compute_probabilities(scores)
    confidence, correct = probabilities.max(axis=1), calibrator.target.decide(probabilities) == y
    assert np.abs(np.bincount((confidence * 10).astype(int), confidence - correct)).sum() / len(y) < 0.04
    np.testing.assert_allclose(probabilities.mean(axis=0), np.bincount(y) / len(y), atol=0.02)


def test_out_of_fold_scores_calibrate_without_validation_documents():
    extra, y = sample_scores(3000, np.zeros(3), graph=0, lexical=1.0)
    calibrator = fit_calibrator({"lexical": np.zeros((0, 3))}, y[:0], out_of_fold=(extra["lexical"], y))
    assert calibrator.weights == pytest.approx({"lexical": 1.0}, rel=0.15)


def test_class_deficits_remove_bias_from_lexical_weight():
    scores, y = sample_scores(3000, np.zeros(20), graph=0, lexical=8.0)
    class_deficits = (np.random.default_rng(1).random((3000, 20)) < 0.2) * 0.5
    held_out = ValidationScores({"lexical": scores["lexical"] - 2 * class_deficits}, y, np.ones(3000))
    target = MulticlassTarget(list(range(20)))
    assert EnsembleCalibrator.fit(target, held_out).weights["lexical"] < 4
    corrected = EnsembleCalibrator.fit(target, held_out._replace(class_deficits=class_deficits))
    assert corrected.weights == pytest.approx({"lexical": 8.0}, rel=0.1)


def test_sample_weights_shift_the_bias():
    y = np.arange(4000) % 2
    for component, expected in [
        ("lexical", [0.25, 0.75]),
        ("graph", [0.5, 0.5]),
    ]:  # One network gets no bias.
        calibrator = fit_calibrator({component: np.zeros((4000, 2))}, y, sample_weight=1 + 2.0 * y)
        np.testing.assert_allclose(
            calibrator.compute_probabilities({component: np.zeros((1, 2))}), [expected], atol=0.01
        )


def test_tuned_threshold_improves_f1_and_unseen_label_is_not_predicted():
    bias = np.array([-3.0] * 9 + [-30.0])
    scores, y = sample_scores(3000, bias, graph=0.3, lexical=1.5, multi_label=True)
    calibrator = fit_calibrator(scores, y)
    scores, y = sample_scores(3000, bias, graph=0.3, lexical=1.5, multi_label=True, seed=1)
    probabilities = calibrator.compute_probabilities(scores)
    predicted = calibrator.target.decide(probabilities)
    assert f1_score(y, predicted, average="micro") > f1_score(y, probabilities > 0.5, average="micro") + 0.1
    assert predicted[:, -1].mean() < 0.005


@pytest.mark.parametrize(("last", "expected"), [([0, 1], [0, 1]), ([0, 0], [0, 0])])
def test_at_least_one_label_only_if_every_document_had_one(last, expected):
    y = np.array([[1, 0], [1, 1], last])
    assert fit_calibrator({"lexical": 2.0 * y - 1}, y).target.decide(np.array([[0.01, 0.02]])).tolist() == [
        expected
    ]


def test_probabilities_are_exact_also_for_extreme_scores():
    scores = {"graph": np.array([[1e4, -1e4], [0.5, 0.0]], dtype=np.float32)}
    logits = np.array([[2e4, 1 - 2e4], [1.0, 1.0]])
    for target_class, expected in [
        (MulticlassTarget, softmax(logits, axis=1)),
        (MultilabelTarget, expit(logits)),
    ]:
        probabilities = EnsembleCalibrator(
            target_class([0, 1]), {"graph": 2.0}, np.array([0.0, 1.0])
        ).compute_probabilities(scores)
        assert probabilities.dtype == np.float64
        np.testing.assert_allclose(probabilities, expected)


@pytest.mark.parametrize("multi_label", [False, True])
def test_state_round_trips_through_json(multi_label):
    scores, y = sample_scores(50, np.zeros(3), multi_label=multi_label)
    calibrator = fit_calibrator(scores, y, out_of_fold=(scores["lexical"][:20], y[:20]))
    target, state = json.loads(json.dumps([calibrator.target.get_state(), calibrator.get_state()]))
    loaded = EnsembleCalibrator.from_state(load_target(target), state)
    probabilities = calibrator.compute_probabilities(scores)
    assert np.array_equal(loaded.compute_probabilities(scores), probabilities)
    assert np.array_equal(loaded.target.decide(probabilities), calibrator.target.decide(probabilities))


@pytest.mark.parametrize(
    "scores",
    [{}, {"other": np.zeros((1, 2))}, {"graph": np.zeros((2, 2))}, {"graph": np.full((1, 2), np.nan)}],
)
def test_invalid_scores_raise_input_error(scores):
    with pytest.raises(InputError, match="scores"):
        fit_calibrator(scores, np.array([0]))


def test_nonlinear_calibration_outperforms_temperature_and_preserves_ranking():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 3, (6000, 8))
    truth = softmax(-2 * np.sqrt(logits.max(axis=1, keepdims=True) - logits + 0.1), axis=1)
    calibrator = fit_calibrator(
        {"graph": logits}, (np.log(truth) + rng.gumbel(size=truth.shape)).argmax(axis=1)
    )
    ensemble_logits, probabilities = (
        calibrator.compute_logits({"graph": logits}),
        calibrator.compute_probabilities({"graph": logits}),
    )
    errors = [
        np.abs(each - truth).max(axis=1).mean() for each in (probabilities, softmax(ensemble_logits, axis=1))
    ]
    assert errors[0] < errors[1] / 2
    assert np.array_equal(probabilities.argsort(axis=1), ensemble_logits.argsort(axis=1))


@pytest.mark.parametrize("pretrained", [False, True])
@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize("informative", ["graph", "lexical"])
@pytest.mark.parametrize("num_documents", [100, 600])
def test_ensemble_matches_its_only_informative_component(num_documents, informative, multi_label, pretrained):
    rng = np.random.default_rng(0)
    target = (MultilabelTarget if multi_label else MulticlassTarget)([0, 1, 2])

    def sample_validation_scores(size, names=("graph", "lexical")):
        y = rng.integers(2, size=(size, 3)) if multi_label else rng.integers(3, size=size)
        signal = 2.0 * target.to_indicator_matrix(y).toarray() - 1
        scales = {"graph": 2.0, "lexical": 0.5}
        scores = {
            name: scales[name] * (signal * (name == informative) + rng.normal(0, 0.5, signal.shape))
            for name in names
        }
        return ValidationScores(scores, y, np.ones(size))

    test = sample_validation_scores(2000)
    component = test.scores[informative]
    expected = target.score(component > 0 if multi_label else component.argmax(axis=1), test.y)
    results = []
    for _ in range(5):
        validation = sample_validation_scores(num_documents // 10)
        out_of_fold = sample_validation_scores(num_documents * 9 // 10, ["lexical"])
        calibrator = EnsembleCalibrator.fit(target, validation, out_of_fold, pretrained)
        results.append(
            target.score(calibrator.target.decide(calibrator.compute_probabilities(test.scores)), test.y)
        )
    assert np.mean(results) > expected - 0.02


@pytest.mark.parametrize(("num_documents", "expected"), [(12, "lexical"), (300, "graph")])
def test_without_validation_only_many_out_of_fold_errors_select_the_network(num_documents, expected):
    y = np.arange(num_documents) % 2
    out_of_fold = ValidationScores({"lexical": 1 - 2 * np.eye(2)[y]}, y, np.ones(num_documents))
    validation = ValidationScores({"graph": np.zeros((0, 2)), "lexical": np.zeros((0, 2))}, y[:0], np.ones(0))
    weights = EnsembleCalibrator.fit(MulticlassTarget([0, 1]), validation, out_of_fold, False).weights
    assert max(weights, key=weights.get) == expected
