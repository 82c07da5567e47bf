import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.sparse import csr_matrix
from sklearn.metrics import balanced_accuracy_score, f1_score

from pyg_textgnn import InputError
from pyg_textgnn.labels.containers import MAX_CLASSES
from pyg_textgnn.labels.metrics import METRICS
from pyg_textgnn.labels.multiclass import MulticlassTarget
from pyg_textgnn.labels.registry import infer_target, load_target

MATRIX = [[1, 0, 1], [0, 0, 0], [0, 1, 0]]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([10, 2, 10], [10, 2, 10]),
        ([2**70, 1], [2**70, 1]),
        (["1.0", "1", "01"], ["1.0", "1", "01"]),
        ([1, "1", 1.0, True], [1, 1, 1, True]),
        (np.array([0.5, 2]), [0.5, 2.0]),
        (np.array([["b"], ["a"]]), ["b", "a"]),
        (torch.tensor([3, 1]), [3, 1]),
        (pd.Series([3, 1], [1, 0], "Int64"), [3, 1]),
        (pd.Series([True, False], dtype="boolean"), [True, False]),
        (pd.Series([3, 1], dtype="int64[pyarrow]"), [3, 1]),
        (pd.Categorical([3, 1], categories=[3, 2, 1]), [3, 1]),
        (pd.DataFrame({"label": ["b", "a"]}), ["b", "a"]),
        ([["b", "a"], [], ["b", "b"]], [["a", "b"], [], ["b"]]),
        ([{2, 1}, (3,), np.array([1]), 2], [[1, 2], [3], [1], [2]]),
        (pd.Series([["a"], ["b"]], [1, 0]), [["a"], ["b"]]),
        *[(form(MATRIX), MATRIX) for form in (list, np.array, csr_matrix, pd.DataFrame, torch.tensor)],
        (np.array(MATRIX, bool), MATRIX),
        (list(np.array(MATRIX, float)), MATRIX),
        (list(torch.tensor(MATRIX)), MATRIX),
        (pd.DataFrame(MATRIX, dtype="Int64"), MATRIX),
    ],
)
def test_round_trip(labels, expected):
    target = infer_target(labels)
    decoded = target.decode(target.encode_known(labels))
    assert repr(decoded if isinstance(decoded, list) else decoded.tolist()) == repr(expected)


@pytest.mark.parametrize(
    "missing", [None, float("nan"), pd.NA, "", "  ", b"a", ["a", None], [np.ones(2)]], ids=repr
)
def test_a_missing_label_is_never_a_class(missing):
    with pytest.raises(InputError, match="row 2"):
        infer_target(["a", "b", missing])


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ("ab", "must be a list"),
        ({"a", "b"}, "must be a list"),
        ({0: "a", 1: "b"}, "must be a list"),
        ([[], []], "no labels"),
        (np.array([[0, 2], [1, 0]]), "only 0 and 1"),
        (pd.DataFrame([[0, None], [1, 0]], dtype="Int64"), "only 0 and 1"),
        (range(MAX_CLASSES + 1), "limit"),
        (np.ones((2, MAX_CLASSES + 1)), "limit"),
    ],
)
def test_invalid_containers_are_rejected(labels, message):
    with pytest.raises(InputError, match=message):
        infer_target(labels)


def test_labels_match_by_string_form():
    y, widened = infer_target([1, 2]).encode(["2", 1.0, "02", "02"])
    assert (y.tolist(), widened.classes) == ([1, 0, 2, 2], [1, 2, "02"])
    assert infer_target(["1.0", "2.0"]).encode_known([2.0, 3]).tolist() == [1, -1]
    assert infer_target([["a"], ["b"]]).encode_known([["b", "new"]]).tolist() == [[0, 1]]


def test_labels_match_despite_serialization_artifacts():
    y, widened = infer_target([1, "true"]).encode(["1.0", "TRUE", True, "01", "3.0"])
    assert (y.tolist(), widened.classes[2:]) == ([0, 1, 1, 2, 3], ["01", "3.0"])
    assert infer_target(["1", "1.0"]).encode_known(["1.0", "1"]).tolist() == [1, 0]
    assert infer_target(np.float32([0.1, 0.2])).encode_known(["0.2", 0.1, "0.3"]).tolist() == [1, 0, -1]
    days = infer_target(["2024-01-01 00:00:00", "2024-01-02 09:00:00"])
    assert days.encode_known(["2024-01-01", "2024-01-02"]).tolist() == [0, -1]


def test_a_data_frames_columns_match_by_name():
    frame = pd.DataFrame(MATRIX, columns=["c", "a", "b"])
    labels = infer_target(frame)
    assert labels.classes == ["c", "a", "b"]
    for same in (frame, frame[["a", "b", "c"]], np.array(MATRIX)):
        assert labels.encode_known(same).tolist() == MATRIX
    y, widened = labels.encode(pd.get_dummies(["new", "a"]))
    assert (y.tolist(), widened.classes[3:]) == ([[0, 0, 0, 1], [0, 1, 0, 0]], ["new"])


def test_mismatched_label_format_is_rejected():
    with pytest.raises(InputError, match="one label"):
        infer_target(["a", "b"]).encode([["a", "b"]])
    with pytest.raises(InputError, match="3 columns"):
        infer_target(MATRIX).encode(np.eye(2))


def test_weights():
    labels, y, everyone = infer_target([7, 8]), np.array([0, 0, 0, 1]), np.arange(4)
    assert_allclose(labels.compute_sample_weights(y, everyone, "balanced"), [2 / 3, 2 / 3, 2 / 3, 2])
    assert_allclose(labels.compute_sample_weights(y, everyone, {"8": 5}), [1, 1, 1, 5])
    assert_allclose(
        infer_target(MATRIX).compute_sample_weights(np.array(MATRIX), everyone[:3], {0: 7}), [4, 1, 1]
    )
    with pytest.raises(InputError, match="names 9"):
        labels.compute_sample_weights(y, everyone, {9: 1})


@pytest.mark.parametrize("shape", [(50,), (50, 4)], ids=["single", "several"])
def test_metrics_match_scikit_learn(shape):
    rng = np.random.default_rng(0)
    y, decisions = rng.integers(4 if len(shape) == 1 else 2, size=(2, *shape))
    weight, target = rng.random(50), infer_target(y)
    counts = target.count_decisions(decisions, y, weight)
    for average in ("micro", "macro"):
        expected = f1_score(y, decisions, average=average, sample_weight=weight)
        assert METRICS[f"{average}_f1"](counts) == pytest.approx(expected)
    assert target.score(decisions, y, weight) == pytest.approx(METRICS["micro_f1"](counts))
    if target.exclusive:
        expected = balanced_accuracy_score(y, decisions, sample_weight=weight)
        assert METRICS["balanced_accuracy"](counts) == pytest.approx(expected)


@pytest.mark.parametrize("metric", ["macro_f1", "balanced_accuracy"])
def test_decisions_tuned_for_a_metric_find_a_rare_class(metric):
    rng = np.random.default_rng(0)
    chance = 1 / (1 + np.exp(rng.normal(5, 1.5, 20_000)))
    y, probabilities = (rng.random(20_000) < chance).astype(int), np.stack([1 - chance, chance], axis=1)
    plain = MulticlassTarget([0, 1])
    tuned = plain.tune_decisions(
        metric, probabilities[:300], y[:300], np.ones(300), probabilities.mean(axis=0)
    )
    before, after = (
        METRICS[metric](plain.count_decisions(rule.decide(probabilities), y)) for rule in (plain, tuned)
    )
    assert after > before + 0.05


def test_unsupported_metric_is_rejected():
    with pytest.raises(InputError, match="metric must be micro_f1 or macro_f1"):
        infer_target(MATRIX).validate_metric("balanced_accuracy")


def test_binary_lists_are_a_matrix_unless_classes_are_binary():
    assert infer_target([["a"], ["b", "c"]]).encode_known(MATRIX).tolist() == MATRIX
    assert infer_target([[0], [1, 2]]).encode_known([[0, 1], [1, 0]]).tolist() == [[1, 1, 0]] * 2


@pytest.mark.parametrize("kind", ["datetime64[ns]", "datetime64[D]", "timedelta64[ns]"])
def test_temporal_labels_are_rejected(kind):
    with pytest.raises(InputError, match="give a string or a number"):
        infer_target(np.array([1, 2] * 5).astype(kind))


def test_spellings_merge_under_the_most_frequent(caplog):
    labels = ["Positive", "positive", "positive.", "positive", "Very  bad", "very bad ", "Very  bad"]
    target = infer_target(labels, validate=True)
    assert target.classes == ["Very  bad", "positive"]
    assert target.encode_known(labels).tolist() == [1, 1, 1, 1, 0, 0, 0]
    assert "'Positive' as 'positive', 'positive.' as 'positive'" in caplog.text
    y, extended = load_target(target.get_state()).encode(["POSITIVE", "new", "New"])
    assert (y.tolist(), extended.classes[2:]) == ([1, 2, 2], ["new"])
    assert "'POSITIVE' as 'positive'" in caplog.text


def test_tag_spellings_merge():
    target = infer_target([["Bug", "bug"], ["bug", "fee"]], merge_spellings=True)
    assert target.classes == ["bug", "fee"]
    assert target.encode_known(["BUG|Fee", "Bug"]).tolist() == [[1, 1], [1, 0]]


def test_single_letters_and_punctuation_stay_distinct():
    assert infer_target(["a", "A", ".", ","], merge_spellings=True).classes == [",", ".", "A", "a"]


def test_spellings_stay_distinct_if_disabled_or_absent_from_saved_state():
    classes = ["Yes", "no", "yes"]
    for target in (infer_target(classes), load_target({"classes": classes, "form": "single"})):
        assert target.encode_known([*classes, "No"]).tolist() == [0, 1, 2, -1]


@pytest.mark.parametrize("labels", [["a", "b"], [["a"], ["b"]]])
def test_nan_probabilities_have_no_decision(labels):
    with pytest.raises(InputError, match=r"row 1 .*NaN"):
        infer_target(labels).decide(np.array([[0.2, 0.8], [np.nan, np.nan]]))


@pytest.mark.parametrize("library", ["pyarrow", "polars"])
def test_arrow_and_polars_label_columns(library):
    module = pytest.importorskip(library)
    make_column, make_table = (
        (module.array, module.table) if library == "pyarrow" else (module.Series, module.DataFrame)
    )
    for labels in (["b", "a"], [3, 1], [["a", "b"], ["b"]]):
        for container in (make_column(labels), make_table({"y": labels})["y"], make_table({"y": labels})):
            target = infer_target(container)
            assert list(target.decode(target.encode_known(container))) == labels
    assert infer_target(make_table({"rude": [0, 1], "spam": [1, 1]})).classes == ["rude", "spam"]
    with pytest.raises(InputError, match=r"row 1 .*None"):
        infer_target(make_column(["a", None, "b"]))
