import logging
import pickle
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

from pyg_textgnn import HANClassifier, TextGNNClassifier, TextGNNRegressor
from pyg_textgnn.text import Tokenizer
from pyg_textgnn.utils.errors import InputError

WORDS = [first + second for first in "bdfgklmn" for second in "aeiou"]


def make_overlap_task(count, seed=0):
    """The label is whether the first text contains the second, so neither text alone predicts it."""
    rng = np.random.default_rng(seed)
    labels = np.arange(count) % 2
    samples = [rng.permutation(WORDS)[:8] for _ in labels]
    return [
        {"text": " ".join(words[:6]), "text_pair": " ".join(words[2:4] if label else words[6:])}
        for words, label in zip(samples, labels, strict=True)
    ], labels


def make_prompt_task(count, seed=0):
    """Each document occurs with two prompts, whose labels are opposite."""
    rng = np.random.default_rng(seed)
    texts = [" ".join([*rng.choice(WORDS, 6), ["up", "down"][row % 2]]) for row in range(count)]
    records = [{"text": text, "text_pair": prompt} for text in texts for prompt in ("rose", "fell")]
    return records, np.array([1, 0, 0, 1] * (count // 2))


RECORDS, LABELS = make_overlap_task(80)
TEST_RECORDS, TEST_LABELS = make_overlap_task(20, seed=1)


@pytest.fixture(scope="module")
def classifier():
    return TextGNNClassifier(epochs=4).fit(RECORDS, LABELS)


def test_both_components_learn_word_overlap(classifier):
    for scores in classifier.part_scores(TEST_RECORDS).values():
        assert (scores.argmax(axis=1) == TEST_LABELS).mean() >= 0.9


def test_both_components_learn_one_rule_per_prompt(caplog):
    with caplog.at_level(logging.INFO, "pyg_textgnn"):
        model = TextGNNClassifier(epochs=4).fit(*make_prompt_task(60))
    assert "0 duplicate texts, 0 with conflicting labels" in caplog.text
    records, labels = make_prompt_task(20, seed=1)
    for scores in pickle.loads(pickle.dumps(model)).part_scores(records).values():
        assert (scores.argmax(axis=1) == labels).mean() >= 0.9


@pytest.mark.parametrize(
    ("estimator_class", "settings"),
    [
        (TextGNNClassifier, {"window": 4}),
        (TextGNNClassifier, {"merge_words": True}),
        (TextGNNClassifier, {"max_tokens": 6, "keep": "tail"}),
        (TextGNNClassifier, {"encoder": True, "max_pieces": 20}),
        (TextGNNClassifier, {"encoder": True, "freeze_embeddings": False}),
        (TextGNNRegressor, {}),
        (HANClassifier, {"max_sentences": 1}),
    ],
    ids=str,
)
def test_loaded_model_reads_the_second_text_of_each_row(estimator_class, settings, request, tmp_path):
    if "encoder" in settings:
        settings = settings | {"encoder": request.getfixturevalue("tiny_bert")}
    model = estimator_class(epochs=1, **settings).fit(RECORDS[:40], LABELS[:40])
    model.save(tmp_path / "model")
    loaded = estimator_class.load(tmp_path / "model")
    records = [{"text": "ba de fi go ku", "text_pair": text} for text in ("de fi", "la me", "", None)]
    embeddings = model.embed(records)
    assert not np.allclose(embeddings[0], embeddings[1], atol=1e-4)
    for record, expected in zip(records, embeddings, strict=True):
        np.testing.assert_allclose(loaded.embed([record])[0], expected, atol=5e-3)
    assert "de fi" in loaded.explain(records)[0].text


def test_wrong_kind_of_record_names_the_row(classifier):
    with pytest.raises(InputError, match=r'Row 1 .*has no "text_pair"'):
        classifier.predict([RECORDS[0], "ba de"])
    with pytest.raises(InputError, match=r'Row 0 .*has no "text_pair"'):
        TextGNNClassifier().fit(["ba de", *RECORDS[1:]], LABELS)
    single = TextGNNClassifier(epochs=1).fit([record["text"] for record in RECORDS[:20]], LABELS[:20])
    with pytest.raises(InputError, match=r"Row 1 .*trained on single texts"):
        single.predict(["ba de", RECORDS[0]])


def test_text_pairs_false_ignores_the_field():
    model = TextGNNClassifier(epochs=1, text_pairs=False).fit(RECORDS[:20], LABELS[:20])
    np.testing.assert_array_equal(model.predict_proba(RECORDS[:1]), model.predict_proba([RECORDS[0]["text"]]))


@pytest.mark.parametrize(
    ("estimator_class", "name"), [(TextGNNClassifier, "default"), (HANClassifier, "han")]
)
def test_model_of_an_earlier_release_ignores_the_field(estimator_class, name):
    model = estimator_class.load(Path(__file__).parents[1] / "stored" / "v2" / name)
    records = [{"text": "a good film", "text_pair": "a dull film"}]
    np.testing.assert_array_equal(model.predict_proba(records), model.predict_proba(["a good film"]))


def test_explanation_covers_both_texts(classifier):
    (explanation,) = classifier.explain([{"text": "ba de fi", "text_pair": "de ku"}])
    assert [explanation.text[a:b] for a, b in explanation.offsets] == ["ba", "de", "fi", "de", "ku"]
    assert all(values[3:].any() for values in explanation.parts.values())


def test_resumed_run_matches_an_uninterrupted_run(classifier, tmp_path):
    def interrupt(metrics):
        if metrics["epoch"] == 2:
            raise KeyboardInterrupt

    options = {"checkpoint": tmp_path / "checkpoint"}
    with pytest.raises(KeyboardInterrupt):
        TextGNNClassifier(epochs=4).fit(RECORDS, LABELS, on_epoch=interrupt, **options)
    resumed = TextGNNClassifier(epochs=4).fit(RECORDS, LABELS, resume=True, **options)
    np.testing.assert_allclose(resumed.predict_proba(RECORDS), classifier.predict_proba(RECORDS), atol=1e-5)


def test_built_graphs_have_side_marks_and_truncated_field_values():
    records = [{"text": "la ba de fi go", "text_pair": "go ku", "tag": list("vwxyz")}] * 2
    components = TextGNNClassifier(features=["field:tag"], max_tokens=4, keep="tail").build(records, [0, 1])
    graph = components.dataset[0]
    assert graph.mark[:4].argmax(dim=1).tolist() == [0, 1, 3, 2]
    assert graph.node_category[:4, 0].tolist() == [1, 2, 0, 0]


def test_number_in_one_text_of_many_pairs_is_not_saved():
    records, labels = make_prompt_task(24)
    for record in records:
        record["text"] += " room 101"
        record["text_pair"] = record["text_pair"].replace("rose", "rose 88412907")

    def fit_model(number):
        replaced = [
            record | {"text_pair": record["text_pair"].replace("88412907", number)} for record in records
        ]
        return TextGNNClassifier(epochs=1, validation_fraction=0).fit(replaced, labels)

    classifier = fit_model("88412907")
    assert "101" in classifier.to_graph_.vocabulary.words
    assert "88412907" not in classifier.to_graph_.vocabulary.words
    # Without prompts, whose hash keys some features, the saved keys must not depend on the number.
    with patch("pyg_textgnn.text.pairs.MIN_PROMPT_FRACTION", 1.0):
        first, second = (
            fit_model(number).model_.lexical.key_index.keys for number in ("88412907", "53679134")
        )
    assert set(first) == set(second)


def test_frequent_longer_text_does_not_form_a_split_group():
    questions = [" ".join(WORDS[start : start + 10]) for start in (0, 10, 20)]
    records = [
        {"text": f"{a} {b}", "text_pair": questions[(i + j) % 3]}
        for i, a in enumerate(WORDS[:10])
        for j, b in enumerate(WORDS[30:])
    ]
    corpus = Tokenizer(pairs="require").encode(records)
    assert np.bincount(corpus.duplicate_groups).max() <= 20
