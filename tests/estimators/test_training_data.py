"""Validation, encoding and splitting of the training data."""

import logging
import random
from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array
from sklearn.preprocessing import MultiLabelBinarizer

from pyg_textgnn import InputError
from pyg_textgnn.settings import Settings
from pyg_textgnn.text import Tokenizer
from pyg_textgnn.training.data import TrainingData
from tests.estimators.tasks import (
    CLASSIFIER_FACTORIES,
    CONVERGENT_SETTINGS,
    EDGE_CASE_TEXTS,
    FILLER,
    have_equal_weights,
    make_gnn_classifier,
    make_multilabel_task,
    make_task,
    save_and_load,
)

TEXTS, LABELS = make_task()


class Column:
    """A sequence that is neither a list nor an array, like a column of Hugging Face `datasets`."""

    def __init__(self, values):
        self.values = values

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return self.values[index]

    def __iter__(self):
        return iter(self.values)


def make_series_converter(dtype):
    return lambda values: pd.Series(values, random.Random(0).sample(range(len(values)), len(values)), dtype)


def test_input_containers_are_equivalent_to_lists(make_classifier):
    expected = make_classifier().fit(TEXTS, LABELS, (TEXTS[:5], LABELS[:5]))
    for wrap in (np.array, iter, Column, make_series_converter("string"), make_series_converter("category")):
        model = make_classifier().fit(wrap(TEXTS), wrap(LABELS), (wrap(TEXTS[:5]), wrap(LABELS[:5])))
        assert_array_equal(model.predict_proba(wrap(TEXTS)), expected.predict_proba(TEXTS))
        assert model.score(wrap(TEXTS), wrap(LABELS)) == expected.score(TEXTS, LABELS)


@pytest.mark.parametrize("classes", [[False, True], ["007", "7", "NA", "体育"], [2.5, 3, "x"]], ids=repr)
def test_label_types_are_preserved(make_classifier, classes, tmp_path):
    model = make_classifier().fit(TEXTS, classes * (24 // len(classes)))
    for each in (model, save_and_load(model, tmp_path)):
        assert repr(each.classes_.tolist()) == repr(classes)
        assert set(map(repr, each.predict(TEXTS).tolist())) <= set(map(repr, classes))


def test_two_documents(make_classifier):
    texts = ["good good", "bad bad"]
    model = make_classifier(**CONVERGENT_SETTINGS | {"epochs": 15}).fit(texts, [1, 0])
    assert model.predict(texts).tolist() == [1, 0]
    assert model.validation_scores_ == {}


def test_twenty_documents(make_classifier):
    assert make_classifier(**CONVERGENT_SETTINGS).fit(*make_task(20)).score(*make_task(30, seed=1)) >= 0.8


@pytest.mark.slow
def test_twenty_documents_with_default_settings():
    assert CLASSIFIER_FACTORIES["default"].func().fit(*make_task(20)).score(*make_task(30, seed=1)) >= 0.9


def test_singleton_class_stays_in_the_training_split(make_classifier):
    model = make_classifier(**CONVERGENT_SETTINGS).fit(
        [*TEXTS, "violin violin cello cello"], [*LABELS, "music"]
    )
    assert model.predict_proba(["violin cello", *TEXTS])[:, 1].argmax() == 0


@pytest.mark.parametrize("count", [90, 200])
def test_many_classes(make_classifier, count):
    names = [f"{chr(97 + i // 26)}{chr(97 + i % 26)}x" for i in range(count)]
    texts = [f"{name} {word} {name}" for word in ("a", "b") for name in names]
    model = make_classifier(**CONVERGENT_SETTINGS | {"batch_size": 64, "precision": "fp32"}).fit(
        texts, names * 2
    )
    assert model.classes_.tolist() == names
    assert model.score([f"{name} a {name}" for name in names], names) > 0.4


def test_imbalance_of_99_to_1(make_classifier):
    texts, labels = (
        a + b for a, b in zip(make_task(198, 0, ["food"]), make_task(2, 0, ["tech"]), strict=True)
    )
    model = make_classifier(**CONVERGENT_SETTINGS | {"batch_size": 50}, class_weight="balanced").fit(
        texts, labels
    )
    assert model.predict([texts[0], *texts[-2:]]).tolist() == ["food", "tech", "tech"]


def test_class_weight_breaks_ties(make_classifier):
    for favored_label in "ab":
        model = make_classifier(**CONVERGENT_SETTINGS, class_weight={favored_label: 9}).fit(
            ["so so"] * 16, ["a", "b"] * 8
        )
        assert model.predict(["so so"]).tolist() == [favored_label]


def test_fit_accepts_empty_texts(make_classifier):
    model = make_classifier(batch_size=1).fit(
        EDGE_CASE_TEXTS + TEXTS[:6], [0, 1] * 6, validation_data=([""], [0])
    )
    assert_allclose(model.predict_proba(EDGE_CASE_TEXTS).sum(axis=1), 1)


def test_fit_accepts_a_corpus_without_repeated_words(make_classifier):
    assert_allclose(
        make_classifier().fit(["one", "two", "three"], [0, 1, 0]).predict_proba(["one", "x"]).sum(axis=1), 1
    )


def test_multilabel_input_formats_are_equivalent(make_classifier, tmp_path):
    (texts, tags), (new_texts, new_tags) = make_multilabel_task(60), make_multilabel_task(20, seed=1)
    model = save_and_load(make_classifier(**CONVERGENT_SETTINGS).fit(texts, tags), tmp_path)
    assert model.evaluate(new_texts, new_tags).micro_f1 > 0.85
    right = [true for true, guess in zip(new_tags, model.predict(new_texts), strict=True) if guess == true]
    assert len(right) >= 15 and {len(true) for true in right} == {1, 2}
    assert model.predict([]) == []

    texts, tags = texts[:16], tags[:16]
    matrix, from_lists = MultiLabelBinarizer().fit_transform(tags), make_classifier().fit(texts, tags)
    for labels in (matrix, csr_array(matrix)):
        model = make_classifier().fit(texts, labels)
        assert have_equal_weights(model, from_lists)
        assert [from_lists.classes_[row > 0].tolist() for row in model.predict(texts)] == from_lists.predict(
            texts
        )
        assert model.score(texts, labels) == from_lists.score(texts, tags)


def test_multilabel_matrix_with_empty_rows_and_columns(make_classifier):
    matrix = np.array([[label == "food", False] for label in LABELS])
    model = make_classifier(**CONVERGENT_SETTINGS, class_weight="balanced").fit(TEXTS, matrix)
    assert model.predict(TEXTS[:2]).tolist() == [[1, 0], [0, 0]]


UNSPACED_LANGUAGES = {
    "Chinese": (["今天", "我们", "真的", "然后"], ["足球比赛", "球队进球"], ["股票市场", "银行利率"]),
    "Japanese": (
        ["きょうは", "とても", "そして", "これは"],
        ["サッカーの試合", "野球の選手"],
        ["株式の市場", "銀行の金利"],
    ),
    "Thai": (["วันนี้", "มาก", "และ", "เรา"], ["ฟุตบอล", "นักกีฬา"], ["ธนาคาร", "ตลาดหุ้น"]),
}


@pytest.mark.parametrize("language", UNSPACED_LANGUAGES)
def test_scripts_without_spaces(make_classifier, language):
    (filler, *topics), rng, labels = UNSPACED_LANGUAGES[language], random.Random(0), [0, 1] * 38
    texts = ["".join([*rng.choices(filler, k=2), rng.choice(topics[y]), rng.choice(filler)]) for y in labels]
    assert (
        make_classifier(**CONVERGENT_SETTINGS).fit(texts[:64], labels[:64]).score(texts[64:], labels[64:])
        >= 0.9
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([], []), "no texts"),
        (("one text", LABELS), "list of texts"),
        ((pd.DataFrame({"text": TEXTS}), LABELS), "one column"),
        (([*TEXTS[1:], 7], LABELS), "Row 23"),
        ((["", " "], [0, 1]), "every training text is empty"),
        ((TEXTS, None), "labels must be a list"),
        ((TEXTS, LABELS[1:]), "24 texts but 23 labels"),
        ((TEXTS, ["a"] * 24), "only the class 'a'"),
        ((TEXTS, LABELS, TEXTS), "must be a pair"),
        ((TEXTS, LABELS, (TEXTS, LABELS[1:])), "23 validation labels"),
        ((TEXTS, LABELS, None, [1, 2]), "24 texts but 2 groups"),
    ],
)
def test_invalid_training_data_raises(make_classifier, arguments, message):
    with pytest.raises(InputError, match=message):
        make_classifier().fit(*arguments)


def test_invalid_prediction_input_raises(fitted):
    for texts, message in (("one text", r"pass \[text\]"), (["a", 7], "Row 1")):
        with pytest.raises(InputError, match=message):
            fitted.predict(texts)
    with pytest.raises(InputError, match="no texts"):
        fitted.evaluate([], [])


@pytest.mark.parametrize(
    "group_of", [lambda i: i // 4, lambda i: ("site", i // 4), lambda i: f"author {i // 4}"]
)
def test_splits_preserve_groups_and_duplicates(group_of):
    texts, labels = make_task(80)
    texts[79] = texts[0].upper()
    settings = Settings(validation_fraction=0.3)
    data = TrainingData(texts, labels, None, map(group_of, range(80)), None, Tokenizer(), None, settings)
    validation_mask, folds = np.isin(range(80), data.validation), data.assign_folds(data.trainable_rows, 5)
    assert 0 < validation_mask.sum() < 40
    for side in (validation_mask, folds):
        assert_array_equal(side, side[::4].repeat(4))
        assert side[0] == side[79]


def test_large_groups_do_not_bias_calibration():
    # The texts are uninformative and the classes balanced, but class 0 gets 100 validation rows, not 20.
    rng, groups = random.Random(0), [i // 100 for i in range(200)] + [2 + i // 20 for i in range(200)]
    texts = [" ".join(rng.choices(FILLER, k=8)) for _ in groups]
    model = CLASSIFIER_FACTORIES["default"](batch_size=100).fit(texts, [0] * 200 + [1] * 200, groups=groups)
    assert model.predict_proba(texts)[:, 0].mean() == pytest.approx(0.5, abs=0.1)


def test_fit_logs_a_data_summary(caplog):
    with caplog.at_level(logging.INFO, "pyg_textgnn"):
        CLASSIFIER_FACTORIES["han"]().fit(["a b", "A  b", "c", "c", ""], [0, 1, 0, 0, 1])
    assert "5 documents in 2 classes of 2 to 3" in caplog.text
    assert "6 tokens: median 1 per document, longest 2, 1 empty" in caplog.text
    assert "2 duplicate texts, 1 with conflicting labels" in caplog.text


def test_single_group_class_occurs_in_every_fold():
    texts, labels = make_task(90)
    groups = ["all food" if label == "food" else f"pair {i // 6}" for i, label in enumerate(labels)]
    settings = Settings(validation_fraction=0)
    data = TrainingData(texts, labels, None, groups, None, Tokenizer(), None, settings)
    folds, is_food = data.assign_folds(data.train, 5), np.equal(labels, "food")
    assert np.bincount(folds[is_food]).tolist() == [6] * 5
    assert len(set(zip(np.array(groups)[~is_food], folds[~is_food], strict=True))) == 15


def test_calibration_weights_sum_to_one_per_group():
    texts, labels = make_task(300)
    settings = Settings(validation_fraction=0.1)
    data = TrainingData(texts, labels, None, np.arange(300) % 30, None, Tokenizer(), None, settings)
    assert_allclose(data.compute_calibration_weights(data.validation), [0.1] * 30)


def test_unseen_validation_labels_are_reported(caplog):
    with pytest.raises(InputError, match=r"no validation label \('meal'\)"):
        make_gnn_classifier().fit(TEXTS, LABELS, validation_data=(["soup"], ["meal"]))
    make_gnn_classifier().fit(TEXTS, LABELS, validation_data=(["soup", "song"], ["food", "music"]))
    assert "never saw: 'music'" in caplog.text


@pytest.mark.parametrize("missing", [None, float("nan"), ""])
def test_missing_group_values_form_separate_groups(missing):
    texts, labels = make_task(60)
    assert make_gnn_classifier().fit(texts, labels, groups=[missing] * 60).validation_scores_


def test_near_duplicates_do_not_inflate_the_validation_score(caplog):
    # The labels are random, so only a near-duplicate in the training split can reveal a label.
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefgh", k=5)) for _ in range(500)]
    originals = [" ".join(rng.choices(words, k=15)) for _ in range(150)]
    texts = [f"{text} ticket {rng.randrange(10**6)}" for text in originals for _ in range(4)]
    fit = partial(CLASSIFIER_FACTORIES["default"], batch_size=200, validation_fraction=0.3)
    labels = np.arange(600) // 4 % 2
    with caplog.at_level(logging.INFO, "pyg_textgnn"):
        model = fit(near_copies=None).fit(texts, labels)
    assert "0 duplicate texts, 0 with conflicting labels; 450 near-duplicates" in caplog.text
    assert model.validation_scores_["whole"] < 0.7
    assert fit(near_copies=False).fit(texts, labels).validation_scores_["whole"] > 0.9


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (np.random.default_rng(0).random(24), "continuous"),
        (range(24), "id column"),
        (["a|b", "a", "b"] * 8, "tags"),
    ],
)
def test_non_categorical_labels_require_keep_labels(labels, message):
    with pytest.raises(InputError, match=f"{message}.*keep_labels=True"):
        make_gnn_classifier().fit(TEXTS, labels)
    assert set(make_gnn_classifier(keep_labels=True).fit(TEXTS, labels).classes_) == set(labels)


def test_rows_of_digit_strings_are_parsed_as_a_matrix():
    matrix = np.eye(3, dtype=int)[np.arange(24) % 3]
    expected = make_gnn_classifier().fit(TEXTS, matrix)
    for labels in (matrix.astype(str).tolist(), matrix.astype(str)):
        assert have_equal_weights(make_gnn_classifier().fit(TEXTS, labels), expected)


def test_metric_changes_decisions_but_not_probabilities(tmp_path, caplog):
    # "odd" raises the rare class's probability, but not above 0.5. The unique numbers are uninformative.
    texts = [f"{'odd' if i % 10 == 0 else 'so'} {i}" for i in range(1200)]
    labels = np.where(np.arange(1200) % 40 == 0, "rare", "usual")
    fit = partial(make_gnn_classifier, batch_size=50, epochs=2, lr=0.02, validation_fraction=0.4)
    baseline = fit().fit(texts, labels)
    assert "never predicted in validation: 'rare'" in caplog.text
    tuned = save_and_load(fit(metric="macro_f1").fit(texts, labels), tmp_path)
    test_texts = ["so 5000", "odd 5000"]
    assert_array_equal(tuned.predict_proba(test_texts), baseline.predict_proba(test_texts))
    assert baseline.predict(test_texts).tolist() == ["usual", "usual"]
    assert tuned.predict(test_texts).tolist() == ["usual", "rare"]


def test_marks_distinguish_identical_texts(caplog, tmp_path):
    rng = random.Random(0)
    records, labels = [], []
    for _ in range(40):
        first, second = rng.sample(["soup", "goal"], 2)
        text = f"{first} {' '.join(rng.choices(FILLER, k=5))} {second}"
        records += [{"text": text, "at": [0, 4]}, {"text": text, "at": [len(text) - 4, len(text)]}]
        labels += [first, second]
    with caplog.at_level(logging.INFO, "pyg_textgnn"):
        model = CLASSIFIER_FACTORIES["default"](**CONVERGENT_SETTINGS, features=["mark:at"]).fit(
            records[:60], labels[:60]
        )
    assert "0 duplicate texts, 0 with conflicting labels" in caplog.text
    assert list(model.part_scores(records)) == ["graph"]
    assert save_and_load(model, tmp_path).score(records[60:], labels[60:]) == 1
