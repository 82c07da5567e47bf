import numpy as np
import pytest

from pyg_textgnn import InputError
from tests.estimators.tasks import CLASSIFIER_FACTORIES, CONVERGENT_SETTINGS, make_task

TEXTS, LABELS = make_task()


def test_sample_weight_breaks_ties_in_every_component(make_classifier):
    for favored_label in (0, 1):
        y = np.arange(16) % 2
        model = make_classifier(**CONVERGENT_SETTINGS).fit(
            ["so so"] * 16, y, sample_weight=np.where(y == favored_label, 9, 1)
        )
        for scores in model.part_scores(["so so"]).values():
            assert scores.argmax() == favored_label


def test_calibration_uses_sample_weight():
    texts, y = (
        [f"so {first}{second}" for first in "abcdefghijklmnopqrst" for second in "abcdefghij"],
        np.arange(200) % 2,
    )
    model = CLASSIFIER_FACTORIES["default"](batch_size=50).fit(texts, y, sample_weight=1 + 2 * y)
    assert model.predict_proba(["so zz"])[0, 1] == pytest.approx(0.75, abs=0.07)


@pytest.mark.parametrize(
    "weights", [[1] * 23, [-1] + [1] * 23, [np.nan] * 24, [0] * 24, ["a"] * 24, np.ones((24, 2))]
)
def test_invalid_sample_weight_raises(weights):
    with pytest.raises(InputError, match="sample_weight"):
        CLASSIFIER_FACTORIES["default"]().fit(TEXTS, LABELS, sample_weight=weights)
