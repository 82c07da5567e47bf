import random

import numpy as np
import pytest
from scipy.stats import spearmanr
from sklearn import metrics
from sklearn.dummy import DummyRegressor

from pyg_textgnn import InputError, TextGNNRegressor
from pyg_textgnn.experiments import Metric, compare
from pyg_textgnn.experiments.baselines import SpanSVM, TfidfRidge, TfidfSVM
from pyg_textgnn.experiments.scorers import RegressionScorer, SpanScorer

pytestmark = pytest.mark.usefixtures("quick_comparisons")

SETTINGS = {"epochs": 1, "hidden_channels": 8}


def make_essays(count, seed=0):
    """The score, from 1 to 4, determines only the length."""
    rng = random.Random(seed)
    scores = [1 + row % 4 for row in range(count)]
    return [" ".join(f"w{rng.randrange(10**6)}" for _ in range(2 * 2**score)) for score in scores], scores


def make_spans(count, seed=0):
    """A span's label is the word of the preceding span, and the first span is unlabelled."""
    rng = random.Random(seed)
    rows = [rng.choices(["aa", "bb"], k=rng.randint(3, 8)) for _ in range(count)]
    records = [
        {
            "text": " ".join([*row, f"id{seed}x{number}"]),
            "spans": [[3 * i, 3 * i + 2] for i in range(len(row))],
        }
        for number, row in enumerate(rows)
    ]
    return records, [[None, *row[:-1]] for row in rows]


def make_pairs(count, seed, with_prompts):
    """The label says whether the first text has the second text's word, or the prompt's topic."""
    rng = random.Random(seed)
    records, labels = [], []
    for row in range(count):
        words = [f"w{rng.randrange(10**6)}" for _ in range(6)]
        topic = rng.choice(["cats", "dogs"])
        prompt = rng.choice(["meow", "bark"])
        second = prompt if with_prompts else words[0] if row % 2 else f"w{rng.randrange(10**6)}"
        records.append({"text": " ".join([*words, topic]), "text_pair": second})
        labels.append(int((topic == "cats") == (prompt == "meow")) if with_prompts else row % 2)
    return records, labels


def test_ridge_uses_length():
    assert TfidfRidge().fit(*make_essays(80)).score(*make_essays(40, 1)) > 0.9


@pytest.mark.parametrize("with_prompts", [False, True])
@pytest.mark.parametrize("model", [TfidfSVM, TfidfRidge])
def test_baselines_relate_the_texts_of_a_pair(model, with_prompts):
    records, labels = make_pairs(40, 1, with_prompts)
    assert model().fit(*make_pairs(120, 0, with_prompts)).predict(records).round().tolist() == labels


def test_span_svm_uses_neighbors_in_reading_order():
    records, labels = make_spans(20, 1)
    reversed_records = [record | {"spans": record["spans"][::-1]} for record in records]
    predictions = SpanSVM().fit(*make_spans(60)).predict(reversed_records)
    assert [row[::-1][1:] for row in predictions] == [row[1:] for row in labels]


@pytest.mark.parametrize(
    ("name", "oracle"),
    [
        ("rmse", metrics.root_mean_squared_error),
        ("mae", metrics.mean_absolute_error),
        ("r2", metrics.r2_score),
        ("spearman", lambda *y: spearmanr(*y).statistic),
        ("kappa", lambda *y: metrics.cohen_kappa_score(*y, labels=range(4), weights="quadratic")),
    ],
)
def test_regression_jackknife_matches_scikit_learn(name, oracle):
    true, predicted = np.random.default_rng(0).integers(4, size=(2, 40))
    blocks = np.arange(40) % 7
    actual = RegressionScorer(true, true, name).compute_jackknife_scores(
        predicted[:, None], slice(None), blocks
    )
    assert actual == pytest.approx([oracle(true[blocks != b], predicted[blocks != b]) for b in range(7)])


def test_span_jackknife_leaves_out_documents_and_ignores_unlabelled_spans():
    labels = [["a", None, "b"], ["b"], ["a", "a", "b", None]]
    scorer, predicted = SpanScorer(labels, labels, None), np.array([0, 1, 0, 1, 0, 1, 1, 0])
    assert scorer.compute_score(predicted, slice(None)) == pytest.approx(4 / 6)
    assert scorer.compute_jackknife_scores(predicted, slice(None), np.arange(3)) == pytest.approx(
        [3 / 4, 3 / 5, 2 / 3]
    )


def test_regression_intervals_scale_with_the_scores():
    def compute_difference(factor):
        (texts, scores), (test_texts, test_scores) = make_essays(40), make_essays(20, 1)
        test_data = test_texts, factor * np.array(test_scores)
        variants = {"mean": DummyRegressor(), "ridge": "ridge"}
        result = compare(
            texts, factor * np.array(scores), variants, task="regression", test_data=test_data, metric="rmse"
        )
        assert "A lower RMSE is better" in result.to_markdown()
        return np.array(result.difference("ridge", "mean").interval) / factor

    assert compute_difference(1e-4) == pytest.approx(compute_difference(1e4), rel=1e-3)


def test_regression_runs_resume_and_kappa_equals_evaluate(tmp_path, trained_runs):
    (texts, scores), test_data = make_essays(40), make_essays(20, 1)
    arguments = {
        "task": "regression",
        "test_data": test_data,
        "settings": SETTINGS,
        "seeds": 1,
        "out": tmp_path,
    }
    expected = TextGNNRegressor(**SETTINGS, random_state=0).fit(texts, scores).evaluate(*test_data).metrics
    for metric in ("r2", "mae", "kappa"):
        result = compare(texts, scores, {"default": {}}, baselines=["ridge"], metric=metric, **arguments)
        assert result.scores("default") == pytest.approx([expected[metric]])
    assert len(trained_runs) == 4  # Only kappa needs other predictions.
    assert result.get_parts("default") == ["whole", "graph", "lexical"]
    assert set(result.predictions("ridge", 0)) <= {1, 2, 3, 4}


def test_several_targets_with_custom_metric():
    texts, scores = make_essays(40)
    y = np.column_stack([scores, np.negative(scores)])
    metric = Metric("max error", lambda true, predicted: np.abs(true - predicted).max())
    result = compare(texts, y, ["ridge"], task="regression", folds=2, seeds=1, metric=metric)
    assert result.scores("ridge") == [np.abs(result.predictions("ridge", 0) - y).max()]


def test_span_runs_resume_and_count_documents(tmp_path, trained_runs):
    records, labels = make_spans(30)
    arguments = {"task": "spans", "baselines": ["svm"], "settings": SETTINGS, "folds": 2, "seeds": 1}
    for _ in range(2):
        result = compare(records, labels, {"default": {}}, metric="weighted_f1", out=tmp_path, **arguments)
    assert len(trained_runs) == 4
    assert result.to_dict()["groups"] <= 30
    true, predicted = (
        [x for row in rows for x in row[1:]] for rows in (labels, result.predictions("default", 0))
    )
    assert result.scores("default") == pytest.approx([metrics.f1_score(true, predicted, average="weighted")])


def test_pairs_with_a_common_text_share_a_fold_and_count_once():
    texts = make_essays(20)[0]
    records = [{"text": text, "text_pair": claim} for text in texts for claim in ("it is good", "so bad")]
    result = compare(records, [0, 1] * 20, ["svm"], folds=2, seeds=1)
    assert result.to_dict()["groups"] == 20
    assert all((run.rows[::2] + 1 == run.rows[1::2]).all() for run in result.runs["svm"][0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"task": "ranking"}, "must be one of classification, regression, spans"),
        ({"baselines": ["svm"]}, "among ridge for regression"),
        ({"variants": [TfidfSVM()]}, "task='classification'"),
        ({"metric": "f1"}, "rmse or mae"),
        ({"metric": "kappa"}, "discrete scale"),
    ],
)
def test_invalid_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        compare(
            make_essays(20)[0], np.arange(20) ** 0.5, **{"task": "regression", "variants": [{}]} | arguments
        )
