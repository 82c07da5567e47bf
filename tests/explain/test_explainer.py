import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.special import logsumexp
from sklearn.exceptions import NotFittedError
from torch_geometric.explain import Explainer, GNNExplainer

from benchmarks.faithfulness import compute_probability_drops
from pyg_textgnn import Edges, EdgeType, HANClassifier, InputError, TextGNNClassifier

MODELS = ["default", "passage", "han"]
TEXTS = [
    "We saw a birch near the old road.  The old road! A new, unheard-of house.",
    "",
    "apple",
    "VPN连不上。東京タワーはとてもきれいです ภาษาไทยง่าย 🦜",
    " \n",
    "Copper of the river, the river of copper.",
]


class Hub(EdgeType):
    def num_virtual_nodes(self, document):
        return 2

    def __call__(self, document):
        return Edges(range(len(document)), len(document) + np.arange(len(document)) % 2, both_ways=True)


CONFIGURATIONS = {
    "default": {},
    "passage": {"preset": "passage"},
    "no steps": {"num_steps": 0},
    "merged": {"merge_words": True},
    "windows": {"window": 5, "stride": 2},
    "merged windows": {"window": 6, "merge_words": True, "preset": "passage"},
    "virtual nodes": {"edges": [Hub, "sentence", "pmi", "passage"], "num_steps": 2, "share_steps": True},
    "sweeps": {"edges": ["sequential", "same_word", "passage"], "sweep": ["sequential", "same_word"]},
    "swept windows": {"sweep": ["sequential"], "window": 5, "stride": 2},
    "aggregation": {"readout": "max"},
    "max": {"aggr": "max"},
    "another layer": {"conv": "GATConv"},
    "tail": {"max_tokens": 4, "keep": "tail"},
    "bf16": {"precision": "bf16"},
    "encoder": {"encoder": "sentence-transformers/all-MiniLM-L6-v2"},
    "cuda": {"device": "cuda"},
    "han": {},
    "han with limits": {"max_sentences": 2, "max_sentence_tokens": 3},
    "han on cuda": {"device": "cuda"},
}
MARKS = {"encoder": pytest.mark.hub, "cuda": pytest.mark.cuda, "han on cuda": pytest.mark.cuda}


@pytest.fixture(scope="module", params=[pytest.param(n, marks=MARKS.get(n, ())) for n in CONFIGURATIONS])
def classifier(request, train_set):
    estimator_class = HANClassifier if request.param.startswith("han") else TextGNNClassifier
    settings = {"hidden_channels": 8, "epochs": 1, "device": "cpu"} | CONFIGURATIONS[request.param]
    return estimator_class(**settings).fit(train_set[0][:30], train_set[1][:30])


def test_explanation_matches_prediction(classifier):
    explanations = classifier.explain(TEXTS)
    assert [explanation.label for explanation in explanations] == classifier.predict(TEXTS).tolist()
    expected = classifier.predict_proba(TEXTS).max(axis=1)
    np.testing.assert_allclose([explanation.probability for explanation in explanations], expected, atol=1e-5)
    for text, explanation in zip(TEXTS, explanations, strict=True):
        assert explanation.text == text
        assert explanation.tokens == [text[start:end].lower() for start, end in explanation.offsets]
        assert explanation.contributions.shape == (len(explanation.tokens),)
        assert explanation.parts.keys() == classifier.model_.calibrator.weights.keys()
    assert explanations.to_html().count("<article>") == len(TEXTS)


def test_explanation_is_independent_of_batching(classifier):
    for text, batched in zip(TEXTS, classifier.explain(TEXTS, "tree"), strict=True):
        (unbatched,) = classifier.explain([text], "tree")
        for name in ("contributions", "similarity", "word_attention", "sentence_attention", "sentences"):
            if getattr(unbatched, name) is not None:
                np.testing.assert_allclose(getattr(batched, name), getattr(unbatched, name), atol=2e-3)


def test_every_configuration_is_traced(classifier):
    blocks = classifier.trace(TEXTS).split("\n\n")
    assert [block.splitlines()[0] for block in blocks] == [f"document {i}" for i in range(len(TEXTS))]
    assert not any("nan" in block for block in blocks)


@pytest.mark.parametrize("name", MODELS)
def test_keyword_ranks_first_and_its_deletion_lowers_probability(get_classifier, test_set, name):
    clf, (texts, labels, keywords) = get_classifier(name), test_set
    explanations = clf.explain(texts)
    assert [explanation.label for explanation in explanations] == labels
    assert [
        explanation.tokens[explanation.contributions.argmax()] for explanation in explanations
    ] == keywords
    # `top` sums over occurrences, so a repeated filler word can rank first.
    assert all(
        key in dict(explanation.top(2)) for explanation, key in zip(explanations, keywords, strict=True)
    )
    drops = compute_probability_drops(clf, explanations)
    assert drops["top"] > 0.4
    assert drops["top"] > 3 * drops["random"]


@pytest.mark.parametrize("name", MODELS)
def test_keyword_of_another_class_has_lowest_contribution(get_classifier, name):
    (explanation,) = get_classifier(name).explain(["We saw the old apple near a road."], label="metal")
    assert explanation.label == "metal"
    assert explanation.probability < 0.2
    assert explanation.tokens[explanation.contributions.argmin()] == "apple"


@pytest.mark.parametrize("settings", [{}, {"merge_words": True}, {"window": 5, "merge_words": True}])
def test_contributions_sum_to_log_odds_difference_from_baseline(train_set, settings):
    labels = [label == "tree" for label in train_set[1]]
    clf = TextGNNClassifier(hidden_channels=8, epochs=2, batch_size=16, **settings).fit(train_set[0], labels)
    (explanation,), scores = clf.explain(TEXTS[:1], label=False), clf.part_scores(TEXTS[:1])
    with torch.no_grad():
        adapter = clf.model_.create_attribution_adapter(clf.model_.tokenizer.encode(TEXTS[:1]))
        baseline_scores = {
            "graph": adapter.compute_logits(adapter.baseline)[0].cpu().numpy(),
            "lexical": clf.model_.lexical.bias,
        }
    for part, weight in clf.model_.calibrator.weights.items():
        false_delta, true_delta = weight * (scores[part][0] - baseline_scores[part])
        assert explanation.parts[part].sum() == pytest.approx(false_delta - true_delta, rel=0.02)
    np.testing.assert_allclose(
        explanation.contributions, explanation.parts["graph"] + explanation.parts["lexical"]
    )


def test_log_odds_gradients_match_finite_differences(get_classifier):
    calibrator, scores = get_classifier("passage").model_.calibrator, np.array([[0.3, -0.2, 0.1]])

    def compute_log_odds(logits):
        return logits[1] - logsumexp(logits[[0, 2]])

    logits = calibrator.compute_logits({"graph": scores})[0]
    expected = [
        (compute_log_odds(logits + 1e-6 * step) - compute_log_odds(logits)) / 1e-6 for step in np.eye(3)
    ]
    gradients = calibrator.target.compute_log_odds_gradients(logits[None], np.array([1]))
    np.testing.assert_allclose(gradients[0], expected, atol=1e-5)


def test_multilabel_attributions_depend_on_label(train_set):
    texts, labels = train_set
    pairs = [f"{a} {b}" for a, b in zip(texts, texts[::-1], strict=True)]
    tags = [sorted({a, b}) for a, b in zip(labels, labels[::-1], strict=True)]
    clf, text = TextGNNClassifier(hidden_channels=8, epochs=2).fit(pairs, tags), "Old apple near the birch."
    for column, label, key in [(0, "fruit", "apple"), (2, "tree", "birch")]:
        (explanation,) = clf.explain([text], label)
        assert explanation.top(1)[0][0] == key
        assert explanation.probability == pytest.approx(clf.predict_proba([text])[0, column])


def create_annotated_record(text):
    """Its first two letters are marked, its words have tags, and an arc with a label joins two of them."""
    spans = [match.span() for match in re.finditer(r"\w+", text)]
    tags = [[span, "long" if span[1] - span[0] > 3 else "short"] for span in spans]
    return {"text": text, "aspect": [0, 2], "tags": tags, "arcs": [[spans[0], spans[2], "near"]]}


@pytest.mark.parametrize("window", [None, 8])
def test_marks_node_features_and_arcs_are_explained(train_set, window):
    settings = {"edges": ["sequential", "passage", "spans:arcs"], "sweep": ["sequential"], "window": window}
    clf = TextGNNClassifier(hidden_channels=8, epochs=1, features=["mark:aspect", "field:tags"], **settings)
    records = list(map(create_annotated_record, train_set[0][:30]))
    clf.fit(records, train_set[1][:30])
    explanations = clf.explain(records[:2])
    expected = clf.predict_proba(records[:2]).max(axis=1)
    np.testing.assert_allclose([explanation.probability for explanation in explanations], expected, atol=1e-5)
    assert all(
        np.count_nonzero(explanation.parts["graph"]) == len(explanation.tokens)
        for explanation in explanations
    )
    assert all(name in clf.trace(records[:1]) for name in ("mark", "node_category", "edge_attr", "swept"))
    fractions = clf.edge_shares(records)
    assert min(fractions.values()) > 0 and sum(fractions.values()) == pytest.approx(1)

    model, graph = clf.network_, clf.to_graph_(records[0])
    states = model.embed(graph).detach()
    graph_kwargs = {name: tensor for name, tensor in graph if name not in ("x", "edge_index")}
    torch.testing.assert_close(model(states, graph.edge_index, **graph_kwargs), model(graph))
    config = {"mode": "multiclass_classification", "task_level": "graph", "return_type": "raw"}
    explainer = Explainer(model, GNNExplainer(epochs=2), "model", config, "object", "object")
    masks = explainer(states, graph.edge_index, **graph_kwargs)
    assert (masks.edge_mask[graph.edge_type == 0] > 0).all()


def test_similarity_is_the_cosine_to_passage(get_classifier):
    clf = get_classifier("passage")
    with torch.no_grad():
        steps = clf.network_.node_states(clf.to_graph_(TEXTS[0]))[1:]
    expected = torch.stack([F.cosine_similarity(h[:-1], h[-1:]) for h in steps])
    np.testing.assert_allclose(clf.explain(TEXTS)[0].similarity, expected, atol=1e-5)


def test_merged_words_share_their_node(train_set):
    clf = TextGNNClassifier(hidden_channels=8, epochs=1, merge_words=True, lexical=False).fit(*train_set)
    (explanation,) = clf.explain(["apple road apple house road"])
    for values in (explanation.contributions, explanation.similarity[0]):
        assert values[0] == values[2] != values[1] == values[4] != values[3]


def test_han_truncated_tokens_get_no_attention(train_set):
    clf = HANClassifier(hidden_channels=8, epochs=1, max_sentences=2, max_sentence_tokens=3).fit(*train_set)
    explanation = clf.explain(["Old road.", "We saw the old apple. A birch. Copper river."])[1]
    assert explanation.sentences.tolist() == [[0, 3], [6, 9]]
    for values in (explanation.word_attention, explanation.contributions):
        assert np.flatnonzero(values).tolist() == [0, 1, 2, 6, 7, 8]
    totals = [
        explanation.word_attention[:3].sum(),
        explanation.word_attention[6:].sum(),
        explanation.sentence_attention.sum(),
    ]
    assert totals == pytest.approx([1, 1, 1])


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_explain_ignores_grad_mode_and_preserves_model_state(get_classifier, name, mode):
    clf = get_classifier(name)
    clf.network_.zero_grad()
    weights = {key: value.clone() for key, value in clf.network_.state_dict().items()}
    expected, random_state = clf.explain(TEXTS)[0].contributions, torch.get_rng_state()
    with mode():
        np.testing.assert_array_equal(clf.explain(TEXTS)[0].contributions, expected)
    assert all(parameter.grad is None for parameter in clf.network_.parameters())
    torch.testing.assert_close(dict(clf.network_.state_dict()), weights, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_explanations_preserve_input_order(get_classifier):
    texts = [f"{key} {i}" for i in range(300) for key in ("apple", "birch")]
    assert [explanation.text for explanation in get_classifier("default").explain(texts)] == texts
    assert len(get_classifier("default").explain([])) == 0


def test_han_is_explained_with_fp32_precision_set(get_classifier, monkeypatch):
    monkeypatch.setattr(torch.backends, "fp32_precision", "ieee")
    assert get_classifier("han").explain(["We saw a birch."])[0].top(1)[0][0] == "birch"


def test_invalid_input_raises(get_classifier, monkeypatch):
    clf = get_classifier("default")
    with pytest.raises(InputError, match=r"pass \[text\]"):
        clf.explain("one text")
    with pytest.raises(InputError, match=r"no label 'stone'.*'fruit', 'metal', 'tree'"):
        clf.explain(TEXTS, "stone")
    with pytest.raises(NotFittedError):
        HANClassifier().explain(TEXTS)
    monkeypatch.setattr(
        clf.model_, "create_attribution_adapter", None
    )  # Lengths are validated before any document is processed.
    for method in (clf.explain, clf.trace):
        with pytest.raises(InputError, match=r"row 1 .* 250,001 tokens"):
            method(["short", "a " * 250_001])
