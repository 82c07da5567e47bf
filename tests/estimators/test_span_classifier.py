import pickle
import random
from functools import partial
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from sklearn.base import clone
from torch_geometric.loader import DataLoader

from pyg_textgnn import InputError, TextGNNSpanClassifier
from pyg_textgnn.estimators import TextEstimator, base
from pyg_textgnn.labels.spans import flatten_span_labels
from tests.estimators.tasks import FILLER, SMALL_SETTINGS, TOPICS, have_equal_weights, save_and_load

make_tagger = partial(TextGNNSpanClassifier, **SMALL_SETTINGS)
TEXT = "The soup was very good. It was a goal. Then wifi."
UNUSUAL_RECORDS = [
    "",
    TEXT,
    {"text": TEXT, "spans": []},
    {"text": TEXT, "spans": [[24, 38], [0, 49], [4, 8], [4, 8], [3, 4], [5, 6]]},
    {"text": "🦜", "spans": [[0, 1]]},
    {"sentences": ["soup", "team"]},
]


def make_context_task(size=24, seed=0):
    """A sentence without a topic word has the label of the preceding sentence."""
    rng = random.Random(seed)
    texts, labels = [], []
    for _ in range(size):
        sentences = []
        labels.append([])
        for topic in rng.choices(list(TOPICS), k=rng.randint(1, 3)):
            for words in ([rng.choice(TOPICS[topic])], [])[: rng.randint(1, 2)]:
                sentences.append(" ".join(["It", *rng.choices(FILLER, k=3), *words, "here"]) + ".")
                labels[-1].append(topic)
        texts.append(" ".join(sentences))
    return texts, labels


def create_training_data(texts, labels, groups=None, sample_weight=None, **settings):
    tagger = make_tagger(**settings)
    model = tagger._create_model()
    return tagger._create_training_data(
        texts, labels, None, groups, sample_weight, model, None, model.settings
    )


@pytest.fixture(scope="module")
def tagger():
    return make_tagger(epochs=8, lr=0.02, hidden_channels=16).fit(*make_context_task(120))


def test_labels_depend_on_the_other_spans(tagger):
    texts, labels = make_context_task(40, seed=1)
    assert tagger.score(texts, labels) > 0.95
    lexical = tagger.classes_[tagger.part_scores(texts)["lexical"].argmax(axis=1)]
    assert np.mean(lexical == np.concatenate(labels)) < 0.9


def test_default_spans_are_the_untruncated_sentences():
    spans = TextGNNSpanClassifier(max_tokens=2).get_spans([TEXT, " ", {"text": "a b", "spans": None}])
    assert [each.tolist() for each in spans] == [[[0, 23], [24, 38], [39, 49]], [], [[0, 3]]]


@pytest.mark.parametrize(
    "spans", [[(4, 8)], np.array([[4, 8]], np.int32), "[[4, 8]]", [{"start": 4, "end": 8}], [[4, 8, "X"]]]
)
def test_span_formats(spans):
    assert TextGNNSpanClassifier().get_spans([{"text": TEXT, "spans": spans}])[0].tolist() == [[4, 8]]


def test_pandas_missing_values():
    pd = pytest.importorskip("pandas")
    assert len(TextGNNSpanClassifier().get_spans([{"text": TEXT, "spans": pd.NA}])[0]) == 3
    labels, is_labelled = flatten_span_labels(pd.Series([["a", pd.NA], np.array(["", "b"])]), [2, 2])
    assert labels == ["a", "b"]
    assert is_labelled.tolist() == [True, False, False, True]


def test_outputs_have_one_entry_per_span_in_any_batch(tagger, monkeypatch):
    counts = [0, 3, 0, 6, 1, 2]
    probabilities = tagger.predict_proba(UNUSUAL_RECORDS)
    assert [each.shape for each in probabilities] == [(count, 3) for count in counts]
    assert list(map(len, tagger.predict(UNUSUAL_RECORDS))) == counts
    assert list(map(len, tagger.decision_function(UNUSUAL_RECORDS))) == counts
    assert len(tagger.embed(UNUSUAL_RECORDS)) == sum(counts)
    assert tagger.predict([]) == []
    assert tagger.edge_shares(UNUSUAL_RECORDS) == {"sequential": 1.0}
    assert "span vectors" in tagger.trace(UNUSUAL_RECORDS)
    monkeypatch.setattr(base, "PREDICTION_CHUNK_SIZE", 1)
    for single, batched in zip(tagger.predict_proba(UNUSUAL_RECORDS), probabilities, strict=True):
        np.testing.assert_allclose(single, batched, atol=1e-5)


def test_span_order_only_permutes_the_outputs(tagger):
    spans = np.array([[0, 23], [4, 8], [24, 38], [39, 49]])
    order = [2, 0, 3, 1]
    expected, actual = tagger.predict_proba([{"text": TEXT, "spans": each} for each in (spans, spans[order])])
    np.testing.assert_allclose(actual, expected[order], atol=1e-5)


def test_trains_on_unsorted_tokens_with_missing_labels():
    rng = random.Random(0)
    topic_of_word = {word: topic for topic, words in TOPICS.items() for word in words}
    records, labels = [], []
    for _ in range(60):
        words = rng.choices([*topic_of_word, *FILLER], k=8)
        starts = np.cumsum([0, *(len(word) + 1 for word in words)])
        order = rng.sample(range(8), 8)
        records.append({"text": " ".join(words), "spans": [[starts[i], starts[i + 1] - 1] for i in order]})
        labels.append([topic_of_word.get(words[i]) for i in order])
    tagger = make_tagger(epochs=8, lr=0.02, hidden_channels=32, lexical=False).fit(records[:45], labels[:45])
    evaluation = tagger.evaluate(records[45:], labels[45:])
    assert tagger.classes_.tolist() == list(TOPICS)
    assert len(evaluation.true) == sum(label is not None for row in labels[45:] for label in row)
    assert evaluation.accuracy > 0.95


def test_score_weights_the_spans_of_each_text(tagger):
    first, second = tagger.predict([TEXT, TEXT])
    labels = [first, [second[0], "unseen", float("nan")]]
    assert tagger.score([TEXT, TEXT], labels) == pytest.approx(4 / 5)
    assert tagger.score([TEXT, TEXT], labels, sample_weight=[1, 3]) == pytest.approx(6 / 9)


@pytest.mark.parametrize("near_copies", [False, True])
@pytest.mark.parametrize("group_size", [1, 4])
def test_splits_keep_documents_and_groups_whole(near_copies, group_size):
    _, labels = make_context_task(60)
    texts = [
        " ".join(["Heading one.", *(f"Item w{i}x{k}." for k in range(len(row)))])
        for i, row in enumerate(labels)
    ]
    labels = [["food", *row] for row in labels]
    groups = np.arange(60) // group_size
    weight = np.arange(60) > 0
    data = create_training_data(
        texts, labels, groups if group_size > 1 else None, weight, near_copies=near_copies
    )
    rows = data.corpus.rows
    assert 0 not in rows[data.trainable_rows]
    assert 0 < len(data.validation) < len(data.train) / 3
    assert not set(groups[rows[data.train]]) & set(groups[rows[data.validation]])
    folds = data.assign_folds(data.train, 5)
    assert len(set(zip(groups[rows[data.train]], folds, strict=True))) == len(set(groups[rows[data.train]]))


def test_target_encodings_count_spans_and_vocabulary_counts_documents():
    records = [{"text": f"context soup and team w{i}", "spans": [[8, 12], [17, 21]]} for i in range(20)]
    parts = make_tagger().build(records, [["food", "sport"]] * 20)
    context, soup, team = parts.to_graph.vocabulary.lookup_ids(["context", "soup", "team"])
    rates = parts.network.word_statistics[0, :, 1]
    assert context > 0
    assert rates[soup] > 1 > rates[context].abs()
    assert rates[team] < -1


@pytest.mark.parametrize(
    ("record", "labels", "message"),
    [
        ({"text": "soup", "spans": [[0, 5]]}, ["food"], r"Row 1 .*\[0, 5\] is empty or outside"),
        ({"text": "soup", "spans": [0, 4]}, ["food"], r'Row 1 .*"spans" must be'),
        ({"text": "soup", "spans": 4}, ["food"], r'Row 1 .*"spans" must be'),
        ({"text": "soup", "text_pair": "team"}, ["food"], r"Row 1 .*text_pair"),
        ("soup", ["food", "food"], r"row 1 .*1 spans but 2 labels"),
        ("soup", "food", r"row 1 .*give a list"),
        ("soup", [["food", "sport"]], r"row 1 .*one string or number"),
    ],
)
def test_invalid_rows_are_named(tagger, record, labels, message):
    data = ["team", record], [["sport"], labels]
    for call in (make_tagger().fit, tagger.evaluate):
        with pytest.raises(InputError, match=message):
            call(*data)
    with pytest.raises(InputError, match=f"validation data, {message}"):
        make_tagger().fit(*make_context_task(), validation_data=data)


def test_utf16_offsets_are_rejected(tagger):
    with pytest.raises(InputError, match="UTF-16"):
        tagger.predict([{"text": "🦜🦜 soup was team stuff", "spans": [[5, 9], [14, 18]]}])


@pytest.mark.parametrize(
    "settings", [{"window": 4}, {"merge_words": True}, {"readout": "passage"}, {"text_pairs": True}]
)
def test_unsupported_settings_are_named(settings):
    with pytest.raises(InputError) as error:
        make_tagger(**settings).check_settings()
    assert error.value.setting in settings


@pytest.mark.parametrize(
    "settings",
    [
        {"preset": "passage", "class_weight": "balanced", "metric": "macro_f1"},
        {"edges": ["sequential", "sentence"], "readout": "attention", "log_length": True, "max_tokens": 8},
        {"conv": "GraphConv", "readout": "max", "freeze_embeddings": False, "precision": "bf16"},
        {"num_steps": 0, "features": ["mark:aspect"]},
    ],
)
def test_saving_preserves_predictions(settings, tmp_path):
    texts, labels = make_context_task()
    records = [{"text": text, "aspect": [0, 2]} for text in texts]
    tagger = make_tagger(**settings, cache=tmp_path / "cache").fit(records, labels, (records[:4], labels[:4]))
    expected = np.concatenate(tagger.predict_proba(records))
    tagger.save(tmp_path / "model")
    for restored in (
        TextEstimator.load(tmp_path / "model", device="cpu"),
        pickle.loads(pickle.dumps(tagger)),
    ):
        np.testing.assert_array_equal(np.concatenate(restored.predict_proba(records)), expected)
    assert len(tagger.explain(records[:2])) == 2


def test_resumed_run_equals_uninterrupted_run(tmp_path):
    def interrupt(entry):
        raise KeyboardInterrupt

    data, tagger, path = make_context_task(), make_tagger(epochs=2, lexical=False), tmp_path / "checkpoint"
    with pytest.raises(KeyboardInterrupt):
        clone(tagger).fit(*data, checkpoint=path, on_epoch=interrupt)
    assert have_equal_weights(clone(tagger).fit(*data, checkpoint=path, resume=True), tagger.fit(*data))
    records = [
        {"text": text, "spans": spans} for text, spans in zip(data[0], tagger.get_spans(data[0]), strict=True)
    ]
    records[0]["spans"][0, 0] += 3
    with pytest.raises(InputError, match="data"):
        tagger.fit(records, data[1], checkpoint=path, resume=True)


def test_custom_loop_becomes_an_estimator(tmp_path):
    texts, labels = make_context_task()
    labels[0][0] = None
    parts = make_tagger().build(texts, labels)
    assert parts.dataset.y[0] == -1
    assert torch.equal(parts.graphs(texts, labels).y, parts.dataset.y)
    optimizer = torch.optim.Adam(parts.network.parameters())
    for batch in DataLoader(parts.dataset, 8):
        parts.target.compute_losses(parts.network(batch), batch.y).mean().backward()
        optimizer.step()
    tagger = save_and_load(parts.to_estimator(make_context_task(seed=1)), tmp_path)
    graphs = parts.graphs(UNUSUAL_RECORDS)
    with torch.no_grad():
        logits = parts.network.eval()(next(iter(DataLoader(graphs, len(graphs)))))
    np.testing.assert_allclose(tagger.part_scores(UNUSUAL_RECORDS)["graph"], logits, atol=1e-5)
    assert torch.equal(graphs.collate([1, 3])[1].span_node_index, graphs[3].span_node_index)


def test_explanation_matches_the_prediction(tagger):
    explanations = tagger.explain(UNUSUAL_RECORDS)
    assert [each.labels for each in explanations] == tagger.predict(UNUSUAL_RECORDS)
    assert explanations.to_html().count("data-label=") == 12
    single = [tagger.explain([TEXT], span=index)[0] for index in range(3)]
    assert [each.top(1)[0][0] for each in single] == ["soup", "goal", "wifi"]
    total = sum(each.contributions for each in single)
    np.testing.assert_allclose(total, explanations[1].contributions, atol=1e-3)
    assert tagger.explain([TEXT], "tech", span=0)[0].explained == {0: "tech"}
    with pytest.raises(InputError, match=r"row 0 .*3 spans"):
        tagger.explain([TEXT], span=3)


def test_page_keeps_text_and_labels_as_text():
    markup = '"><script>x</script>'
    texts, labels = make_context_task()
    tagger = make_tagger().fit(texts, [[markup + label for label in row] for row in labels])
    text = f"soup {markup} & team"
    tags, content = [], []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append(tag)
    parser.handle_data = content.append
    parser.feed(tagger.explain([{"text": text, "spans": [[0, 10], [7, 30]]}], span=0).to_html())
    assert "script" not in tags
    assert "".join(content).count(text) == 2
