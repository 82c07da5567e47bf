"""scikit-learn's conventions."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose
from sklearn.metrics import average_precision_score, get_scorer, roc_auc_score
from sklearn.model_selection import GridSearchCV, GroupKFold

from pyg_textgnn import InputError
from tests.estimators.tasks import have_equal_weights, make_gnn_classifier, make_task

TEXTS, LABELS = make_task()


def test_groups_and_weights_are_routed_through_a_search():
    extras = {"groups": np.arange(24) // 3, "sample_weight": 1 + np.arange(24) % 4}
    with sklearn.config_context(enable_metadata_routing=True):
        model = (
            make_gnn_classifier().set_fit_request(sample_weight=True).set_score_request(sample_weight=True)
        )
        search = GridSearchCV(model, {"lr": [0.01]}, cv=GroupKFold(2), error_score="raise")
        search.fit(TEXTS, LABELS, **extras)
    assert have_equal_weights(
        search.best_estimator_, make_gnn_classifier(lr=0.01).fit(TEXTS, LABELS, **extras)
    )
    for name, values in extras.items():
        assert not have_equal_weights(
            search.best_estimator_, make_gnn_classifier(lr=0.01).fit(TEXTS, LABELS, **{name: values})
        )


@pytest.mark.parametrize("columns", [0, 2, 3], ids=["two classes", "two tags", "three tags"])
def test_ranking_scorers(columns):
    y = np.eye(3, dtype=int)[np.arange(24) % 3]
    y = y[:, :columns] if columns else y[:, 0]
    model = make_gnn_classifier().fit(TEXTS, y)
    probabilities = model.predict_proba(TEXTS) if columns else model.predict_proba(TEXTS)[:, 1]
    for name, metric in (("roc_auc", roc_auc_score), ("average_precision", average_precision_score)):
        assert_allclose(get_scorer(name)(model, TEXTS, y), metric(y, probabilities))


@pytest.mark.parametrize("names", [[1, 2], [7, 3]], ids=str)
def test_two_integer_label_columns_are_scored_as_multilabel(names):
    y = pd.DataFrame(np.eye(3, 2, dtype=int)[np.arange(24) % 3], columns=names)
    model = make_gnn_classifier().fit(TEXTS, y)
    expected = average_precision_score(y, model.predict_proba(TEXTS))
    assert_allclose(get_scorer("average_precision")(model, TEXTS, y), expected)


def test_x_and_y_are_accepted_as_keywords(make_classifier):
    expected = make_classifier().fit(texts=TEXTS, labels=LABELS)
    model = make_classifier().fit(X=TEXTS, y=LABELS)
    assert have_equal_weights(model, expected)
    for method in ("predict", "predict_proba", "decision_function"):
        assert getattr(model, method)(X=TEXTS).tolist() == getattr(expected, method)(texts=TEXTS).tolist()
    assert model.score(X=TEXTS, y=LABELS) == expected.score(TEXTS, labels=LABELS)
    with pytest.raises(TypeError, match="multiple values"):
        model.predict(X=TEXTS, texts=TEXTS)


def test_random_state_instance_provides_a_seed_per_fit(tmp_path):
    model = make_gnn_classifier(random_state=np.random.RandomState(0))
    first_seed, second_seed = (model.fit(TEXTS, LABELS).settings_["random_state"] for _ in range(2))
    assert first_seed != second_seed
    repeated = make_gnn_classifier(random_state=np.random.RandomState(0)).fit(TEXTS, LABELS)
    assert have_equal_weights(repeated, make_gnn_classifier(random_state=first_seed).fit(TEXTS, LABELS))
    model.save(tmp_path)
    assert type(model).load(tmp_path).random_state == second_seed
    with pytest.raises(InputError, match="set random_state to an integer"):
        model.fit(TEXTS, LABELS, checkpoint=tmp_path / "checkpoint", resume=True)
