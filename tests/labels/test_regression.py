import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy.stats import rankdata
from sklearn import metrics

from pyg_textgnn import InputError, TextGNNRegressor
from pyg_textgnn.labels.regression import RegressionEvaluation, RegressionTarget, find_levels, parse_scores


@pytest.mark.parametrize(
    "labels",
    [[1, 2.5], ("1", " 2.5 "), iter([True, 2.5]), pd.Series([1, 2.5], index=[7, 3], dtype="Float64")],
)
def test_parse_scores_accepts_numbers_in_any_container(labels):
    assert parse_scores(labels).tolist() == [1, 2.5]


@pytest.mark.parametrize(
    "value", [np.nan, np.inf, None, pd.NA, "", "high", "nan", 10**400, 1j, [], [1, 2], {}]
)
def test_invalid_score_names_its_row(value):
    with pytest.raises(InputError, match=r"row 2 \(counting from 0\)"):
        parse_scores([1, 2, value, 4])


@pytest.mark.parametrize("labels", [None, 3, "123", {1, 2}, np.array(1.0)])
def test_unsupported_container_raises(labels):
    with pytest.raises(InputError, match="labels must be a list"):
        parse_scores(labels)


def test_equal_scores_raise():
    with pytest.raises(InputError, match=r"each is 3\.0"):
        RegressionTarget.from_labels([3, 3, 4], np.array([1, 1, 0]))


def test_other_columns_raise():
    target = RegressionTarget.from_labels(pd.DataFrame({"a": [1, 2], "b": [3, 5]}))
    with pytest.raises(InputError, match="this model's are 'a', 'b'"):
        target.parse_labels(pd.DataFrame({"a": [1], "c": [3]}))
    with pytest.raises(InputError, match="row 0 has 1"):
        target.parse_labels([1, 2])


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1, 2, 4], [1, 2, 3, 4]),
        ([1, 3, 6], [1, 2, 3, 4, 5, 6]),
        ([0.1, 0.2, 0.3], [0.1, 0.2, 0.3]),
        ([0, 0.5, 1.5], [0, 0.5, 1, 1.5]),
        ([0, 0.3, 1], None),
        ([0, 1, 1000], None),
    ],
)
def test_find_levels(values, expected):
    assert find_levels(np.array(values * 3, float)) == expected


def make_shrunken_predictions():
    rng = np.random.default_rng(0)
    signal = rng.normal(size=2000)
    scores = (3.5 + 0.7 * signal + 0.7 * rng.normal(size=2000)).round().clip(1, 6)
    return scores, 3.5 + 0.7 * signal


def test_metrics_match_scikit_learn():
    scores, predictions = make_shrunken_predictions()
    evaluation = RegressionEvaluation.from_predictions(
        RegressionTarget.from_labels(scores), scores, predictions
    )
    assert evaluation.metrics == pytest.approx(
        {
            "rmse": metrics.mean_squared_error(scores, predictions) ** 0.5,
            "mae": metrics.mean_absolute_error(scores, predictions),
            "r2": metrics.r2_score(scores, predictions),
            "spearman": np.corrcoef(rankdata(scores), rankdata(predictions))[0, 1],
            "kappa": metrics.cohen_kappa_score(scores, predictions.round().clip(1, 6), weights="quadratic"),
        }
    )
    assert f"{evaluation.metrics['kappa']:.4g}" in str(evaluation)


def test_variance_matching_raises_kappa():
    scores, predictions = make_shrunken_predictions()
    target = RegressionTarget.from_labels(scores)
    tuned = target.tune_rounding(predictions[:1000], scores[:1000])
    before, after = (
        RegressionEvaluation(each, scores[1000:], predictions[1000:]) for each in (target, tuned)
    )
    assert after.metrics["kappa"] > before.metrics["kappa"] + 0.02
    assert_array_equal(tuned.decide(np.array([-100, 100])), [1, 6])


def test_undefined_metrics_are_null_in_json():
    target = RegressionTarget.from_labels([[1, 0.3], [2, 0.7], [1, 0.1], [2, 9]])
    evaluation = RegressionEvaluation.from_predictions(target, [[1, 2]], np.array([[1.0, 4.0]]))
    result = json.loads(json.dumps(evaluation.to_dict(), allow_nan=False))
    assert (result["documents"], result["rmse"], result["spearman"]) == (1, 1, None)
    assert ["kappa" in row for row in (result, *result["targets"])] == [False, True, False]


def test_output_index_may_be_a_decimal_string():
    regressor = TextGNNRegressor(epochs=1).fit(["cold soup", "warm bread"], [[1.0, 2.0], [3.0, 5.0]])
    assert regressor.target_.get_output_index("1") == 1
