import random

import pytest

from pyg_textgnn.experiments.baselines import TfidfSVM


def make_ordered_documents(count, seed):
    """Both classes have the same words, in opposite orders."""
    rng = random.Random(seed)
    labels = ["ab", "ba"] * (count // 2)
    return [
        f"w{rng.randrange(99)} {label[0] * 2} {label[1] * 2} w{rng.randrange(99)}" for label in labels
    ], labels


@pytest.mark.parametrize("validation_data", [None, make_ordered_documents(20, 2)])
def test_bigrams_are_selected_if_word_order_matters(validation_data):
    svm = TfidfSVM().fit(*make_ordered_documents(60, 0), validation_data)
    assert svm.settings_["svm_longest_ngram"] == 2
    assert svm.score(*make_ordered_documents(40, 1)) == 1


def test_truncation_settings_apply(make_documents):
    assert TfidfSVM(max_tokens=4).fit(*make_documents(60)).score(*make_documents(100, 1)) < 0.7
    assert TfidfSVM(max_tokens=2, keep="tail").fit(*make_documents(60)).score(*make_documents(100, 1)) == 1


def test_multilabel_with_constant_label(make_documents):
    texts, labels = make_documents(40)
    svm = TfidfSVM().fit(texts, [[label, "text"] for label in labels])
    assert svm.predict(["plum pear", "goal team"]) == [["fruit", "text"], ["sport", "text"]]


def test_character_terms_are_selected_for_chinese():
    """Each text is one out-of-vocabulary token for this tokenizer, so only characters are informative."""
    rng = random.Random(0)
    labels = ["球赛", "股票"] * 30
    texts = ["".join(rng.choices("天地人山水火", k=6)) + label for label in labels]
    svm = TfidfSVM(tokenizer=str.split).fit(texts, labels)
    assert svm.settings_["svm_terms"] == "characters"


def test_multilabel_threshold_is_tuned_on_validation_data():
    # In training, "rain" has the label "wet" in a third of its texts, and in validation always.
    texts = ["rain"] * 30 + ["sun"] * 30
    labels = [["weather", *["wet"] * (i < 10)] for i in range(60)]
    validation = ["rain", "sun"], [["weather", "wet"], ["weather"]]
    svm = TfidfSVM().fit(texts, labels, validation_data=validation)
    assert svm.threshold_ < 0
    assert list(svm.predict(validation[0])) == validation[1]
