import numpy as np
import pytest
from sklearn.metrics import accuracy_score, f1_score

from pyg_textgnn.experiments.scorers import ClassificationScorer


@pytest.mark.parametrize(
    ("shape", "name"), [((), "accuracy"), ((), "macro_f1"), ((3,), "micro_f1"), ((3,), "macro_f1")]
)
def test_jackknife_scores_match_scikit_learn(shape, name):
    rng = np.random.default_rng(0)
    true, predicted = rng.integers(2 if shape else 4, size=(2, 40, *shape))
    blocks = np.arange(40) % 7
    oracle = accuracy_score if name == "accuracy" else lambda *y: f1_score(*y, average=name[:5])
    actual = ClassificationScorer(true, true, name).compute_jackknife_scores(predicted, slice(None), blocks)
    assert actual == pytest.approx([oracle(true[blocks != b], predicted[blocks != b]) for b in range(7)])
