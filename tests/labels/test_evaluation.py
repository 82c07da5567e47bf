import json

import numpy as np
import pytest

from pyg_textgnn.labels.evaluation import Evaluation
from pyg_textgnn.labels.multiclass import MulticlassTarget
from pyg_textgnn.labels.multilabel import MultilabelTarget


def test_single_labels():
    probabilities = np.array([[0.9, 0.1], [0.3, 0.7], [0.3, 0.7], [0.9, 0.1]])
    result = Evaluation(
        MulticlassTarget(["a", "b", "new"]),
        np.array([0, 0, 1, 2]),
        probabilities.argmax(axis=1),
        probabilities,
    )
    assert (result.accuracy, result.micro_f1, result.unseen) == (0.5, 0.5, ["new"])
    assert result.macro_f1 == pytest.approx((1 / 2 + 2 / 3 + 0) / 3)
    assert result.calibration_error == pytest.approx((0.4 + 0.2) / 2)
    assert result.confusion_matrix().tolist() == [[1, 1, 0], [0, 1, 0], [1, 0, 0]]
    row = json.loads(json.dumps(result.to_dict()))["classes"][1]
    assert row == {"label": "b", "precision": 0.5, "recall": 1, "f1": pytest.approx(2 / 3), "support": 1}


def test_multilabel():
    true, predicted = np.array([[1, 1, 0], [0, 1, 0]]), np.array([[1, 0, 0], [0, 1, 0]])
    result = Evaluation(MultilabelTarget(["a", "b", "c"]), true, predicted, predicted.astype(float))
    assert (result.accuracy, result.micro_f1) == (0.5, 0.8)
    assert result.macro_f1 == pytest.approx((1 + 2 / 3) / 2)


def test_one_tag():
    true, predicted = np.array([[1], [1], [0]]), np.array([[1], [0], [0]])
    (row,) = Evaluation(MultilabelTarget(["a"]), true, predicted, predicted.astype(float)).per_class()
    assert (row["precision"], row["recall"], row["support"]) == (1, 0.5, 2)


def test_never_predicted_classes():
    result = Evaluation.from_predictions(
        MulticlassTarget(["a", "b", "c"]), ["a", "b", "new"], np.array([[0.8, 0.1, 0.1]] * 3)
    )
    assert (result.never_predicted, result.unseen) == (["b"], ["new"])
