import json
import pickle
from collections import Counter
from itertools import count
from unittest.mock import patch

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.base import clone
from torch_geometric import transforms

from pyg_textgnn import (
    InputError,
    NodeFeature,
    TextGNN,
    TextGNNClassifier,
    TextGraphDataset,
    TextToGraph,
    register_node_feature,
)
from pyg_textgnn.features.base import SavedSource
from pyg_textgnn.features.nodes import NODE_FEATURES, NodeFeatures, check_node_feature
from pyg_textgnn.text import Tokenizer

RECORD = {
    "text": "Good food, bad wine and bad food",
    "aspect": [5, 9],
    "both": [[0, 9], [24, 27]],
    "pos": ["ADJ", "NOUN", None, "ADJ", "NOUN", "CONJ", "ADV", "NOUN"],
    "entity": [[[5, 9], "dish"], [[11, 19], "drink"]],
    "score": [[[11, 14], -2.0]],
    "author": "ann",
}
EMPTY = {"text": "", "aspect": [], "both": [], "pos": [], "entity": [], "score": [], "author": "bob"}


@pytest.fixture(autouse=True)
def restore_registry():
    with patch.dict(NODE_FEATURES):
        yield


def fit_to_graph(specs, records=(RECORD,), edges=("sequential", "passage"), **options):
    to_graph = TextToGraph(edges, **options).fit(records)
    to_graph.sources.append(NodeFeatures(specs, to_graph).learn(records))
    return to_graph


def reload_to_graph(to_graph, supplied=()):
    state, arrays = to_graph.sources[0].get_state()
    loaded = TextToGraph.from_state(*to_graph.get_state())
    loaded.sources.append(NodeFeatures((), loaded, supplied))
    loaded.sources[0].load_state(SavedSource(json.loads(json.dumps(state)), arrays, {}, None))
    return loaded


def get_marked_nodes(graph, column=0):
    return graph.mark[:, column].nonzero().flatten().tolist()


def standardize_values(values):
    values = np.array(values, float)
    return (values - values.mean(axis=0)) / values.std(axis=0)


def get_token_lengths(document):
    return [len(token) for token in document.tokens]


class TokenFrequency(NodeFeature):
    cache_key = "1"

    def fit(self, documents):
        self.counts = Counter(token for document in documents for token in document.tokens)

    def __call__(self, document):
        return [str(self.counts[token]) for token in document.tokens]


class SentenceLength(NodeFeature):
    nodes = "sentence"

    def __call__(self, document):
        return np.diff(document.sentence_ptr)


@pytest.mark.parametrize("spec", ["mark:aspect", "mark:both", "field:pos", "field:score", "field:author"])
def test_contract_holds_for_fields(spec):
    check_node_feature(spec, [RECORD, EMPTY])


@pytest.mark.parametrize(
    "spec", [get_token_lengths, TokenFrequency, SentenceLength, transforms.AddRandomWalkPE(2)]
)
def test_contract_holds(spec):
    check_node_feature(spec, ["One. Two words, two more!", "", "请重启VPN"])


def test_contract_check_detects_violations():
    calls = count()
    with pytest.raises(AssertionError, match="values change when the plugin is run again"):
        check_node_feature(lambda document: next(calls))
    with pytest.raises(AssertionError, match="modifies the document"):
        check_node_feature(lambda document: document.tokens.reverse())


@pytest.mark.parametrize(
    ("options", "aspect", "both"),
    [
        ({}, [1], [0, 1, 6]),
        ({"merge_words": True}, [1], [0, 1, 3]),  # The marked "bad" is the second one.
        ({"window": 4, "stride": 1}, [1, 5], [0, 1, 5, 18, 22]),
        ({"tokenizer": Tokenizer(7, "tail")}, [0], [0, 5]),
    ],
)
def test_marks_select_expected_nodes(options, aspect, both):
    graph = fit_to_graph("mark:aspect,mark:both", **options)(RECORD)
    assert get_marked_nodes(graph, 0) == aspect
    assert get_marked_nodes(graph, 1) == both


def test_mark_accepts_json_strings_and_arrays():
    to_graph = fit_to_graph(["mark:aspect"])
    for span in ("[5, 9]", np.array([5, 9]), np.array([[6, 7]])):
        assert get_marked_nodes(to_graph({**RECORD, "aspect": span})) == [1]
    assert get_marked_nodes(to_graph({**RECORD, "aspect": ""})) == []


def test_truncated_mark_warns_once(caplog):
    graph = fit_to_graph(["mark:both"], tokenizer=Tokenizer(3))(RECORD)
    assert get_marked_nodes(graph) == [0, 1]
    (message,) = caplog.messages
    assert message.startswith("1 of 2 spans of the node feature 'mark:both' are dropped")


def test_categories_share_id_space_and_unseen_ids_are_zero():
    to_graph = fit_to_graph(["field:pos", "field:entity", "field:author"])
    assert to_graph.sources[0].network_options() == {
        "node_channels": 0,
        "num_categories": 8,
        "num_marks": 0,
    }
    assert to_graph(RECORD).node_category.T.tolist() == [
        [1, 4, 0, 1, 4, 3, 2, 4, 0],
        [0, 5, 0, 6, 6, 0, 0, 0, 0],
        [7, 7, 7, 7, 7, 7, 7, 7, 0],
    ]
    new = {"text": "a b", "pos": ["VERB", "NOUN"], "entity": [], "author": None}
    assert to_graph(new).node_category.T.tolist() == [[0, 4, 0], [0, 0, 0], [0, 0, 0]]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"tokenizer": Tokenizer(2)}, ["ADJ", "NOUN", None]),
        ({"tokenizer": Tokenizer(2, "tail")}, ["ADV", "NOUN", None]),
        ({"merge_words": True}, ["ADJ", "NOUN", None, "ADJ", "NOUN", "CONJ", None]),
        ({"window": 5}, [*RECORD["pos"][:5], None, *RECORD["pos"][3:], None]),
    ],
)
def test_token_values_stay_aligned(options, expected):
    to_graph = fit_to_graph(["field:pos"], **options)
    names = [None, *to_graph.sources[0].encodings[0].categories]
    assert [names[i] for i in to_graph(RECORD).node_category[:, 0]] == expected


def test_kind_overrides_value_type():
    record = {"text": "a b", "tag": [7, 3.0], "size": "4.5"}
    graph = fit_to_graph(["field:tag:categories", "field:size:numbers"], [record, {**record, "size": "1.5"}])(
        record
    )
    assert graph.node_category.tolist() == [[2], [1], [0]]
    assert graph.node_attr.tolist() == [[1], [1], [0]]


def test_numbers_are_standardized_by_the_training_texts():
    other = {"text": "so so", "score": 0}
    record = {**RECORD, "score": [0, 0, 0, -2, 0, 0, 0, 0]}
    to_graph = fit_to_graph([get_token_lengths, "field:score"], [record, other])
    expected = standardize_values(
        [[4, 0], [4, 0], [1, 0], [3, -2], [4, 0], [3, 0], [3, 0], [4, 0], [2, 0], [2, 0]]
    )
    assert_allclose(to_graph(record).node_attr, [*expected[:8], [0, 0]], atol=1e-6)
    assert_allclose(to_graph(other).node_attr, [*expected[8:], [0, 0]], atol=1e-6)
    assert to_graph({"text": "x" * 90, "score": []}).node_attr[0, 0] == 10


def test_merged_words_average_numbers():
    graph = fit_to_graph([lambda document: range(len(document))], ["a b c a a"], merge_words=True)(
        "a b c a a"
    )
    positions = standardize_values(range(5))
    assert_allclose(
        graph.node_attr[:, 0], [positions[[0, 3, 4]].mean(), positions[1], positions[2], 0], atol=1e-6
    )


def test_features_apply_to_virtual_nodes():
    register_node_feature("opening", nodes="passage")(lambda document: document.tokens[0])
    text = "A! B c d e"
    graph = fit_to_graph([SentenceLength, "opening"], [text], ["sentence"], window=3, stride=3)(text)
    # The windows are "a ! b" with two sentences, and "c d e" with one.
    first, second, third = standardize_values([2, 1, 3])
    assert_allclose(graph.node_attr[:, 0], [0, 0, 0, first, second, 0, 0, 0, 0, third, 0], atol=1e-6)
    assert graph.node_category[:, 0].tolist() == [0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 2]


@pytest.mark.parametrize("attr_name", ["walks", None])
def test_transform_attributes_become_node_attr(attr_name):
    base_graph = TextToGraph().fit([RECORD])(RECORD)
    expected = standardize_values(transforms.AddRandomWalkPE(3)(base_graph).random_walk_pe[:, 1:].numpy())
    graph = fit_to_graph([transforms.AddRandomWalkPE(3, attr_name)])(RECORD)
    assert_allclose(graph.node_attr[:, 1:], expected, atol=1e-4)
    assert torch.equal(graph.x, base_graph.x)


def test_random_transform_is_deterministic_and_preserves_rng_state():
    before = torch.get_rng_state()
    to_graph = fit_to_graph([transforms.AddLaplacianEigenvectorPE(4, is_undirected=True)])
    assert all(torch.equal(to_graph(RECORD).node_attr, to_graph(RECORD).node_attr) for _ in range(3))
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("is_undirected", [False, True])
def test_laplacian_encodings_support_long_and_short_texts(is_undirected):
    laplacian = transforms.AddLaplacianEigenvectorPE(3, is_undirected=is_undirected)
    to_graph = fit_to_graph([transforms.Compose([laplacian])])
    first, *repetitions = (to_graph("a b " * 60).node_attr for _ in range(3))
    assert all(torch.equal(first, other) for other in repetitions)
    assert to_graph("a").node_attr.shape == (2, 3)
    assert laplacian.kwargs == {}


def test_the_network_reads_a_pickled_dataset():
    to_graph = fit_to_graph(["mark:aspect", "field:pos", get_token_lengths], window=5)
    dataset = pickle.loads(pickle.dumps(TextGraphDataset([RECORD, EMPTY], to_graph)))
    model = TextGNN(to_graph.num_words, 3, hidden_channels=8, **to_graph.sources[0].network_options())
    assert model(dataset.collate([1, 0])).shape == (2, 3)


def test_a_feature_runs_once_on_the_training_corpus():
    seen = []
    corpus = Tokenizer().encode(["a", "b c"])
    to_graph = fit_to_graph([lambda document: seen.append(document.text) or 1], corpus)
    TextGraphDataset(corpus, to_graph)
    assert seen == ["a", "b c"]


def test_cache_key_includes_fields_edges_and_fitted_state(tmp_path, caplog):
    specs = ["mark:aspect", TokenFrequency, transforms.AddRandomWalkPE(2), get_token_lengths]
    for record, training, edges in [
        (RECORD, RECORD, ["sequential"]),
        ({**RECORD, "aspect": [0, 4]}, RECORD, ["sequential"]),
        (RECORD, {**RECORD, "text": RECORD["text"] + " bad food"}, ["sequential"]),
        (RECORD, RECORD, ["window"]),
    ]:
        to_graph = fit_to_graph(specs, [training], edges)
        cached = TextGraphDataset([record], to_graph, cache=tmp_path)[0]
        for key in ("mark", "node_category", "node_attr"):
            assert torch.equal(cached[key], to_graph(record)[key])
    assert sum(path.is_dir() for path in tmp_path.glob("features-*")) == 2 + 3 + 3
    assert {message.partition(",")[0] for message in caplog.messages} == {
        "The node feature 'get_token_lengths' has no cache_key"
    }


def test_custom_features_must_be_supplied_on_load():
    to_graph = fit_to_graph(["mark:aspect", get_token_lengths, transforms.AddRandomWalkPE(2)])
    with pytest.raises(InputError, match=r"node feature 'get_token_lengths'.*features=\[.*--plugin"):
        reload_to_graph(to_graph)
    register_node_feature(get_token_lengths)
    with pytest.raises(InputError, match=r"walk_length=2.*but was given.*walk_length=3"):
        reload_to_graph(to_graph, [transforms.AddRandomWalkPE(3)])
    register_node_feature(transforms.AddRandomWalkPE(2))
    assert torch.equal(
        reload_to_graph(reload_to_graph(to_graph))(RECORD).node_attr, to_graph(RECORD).node_attr
    )


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        (["nope"], "no node feature 'nope'. Choose from field, mark"),
        (["mark"], "Wrong arguments"),
        (["field:pos:tags"], "must be one of 'categories'"),
        (["mark:aspect", "mark:aspect"], "Two node features"),
        ([SentenceLength], "add the edge type that creates these nodes to edges"),
    ],
)
def test_invalid_specs_are_rejected_before_fit(specs, message):
    with pytest.raises(InputError, match=message):
        NodeFeatures(specs, TextToGraph())


@pytest.mark.parametrize(
    ("spec", "value", "message"),
    [
        ("mark:other", [0, 1], "row 0.*no field 'other'"),
        ("mark:f", "a", r"must contain \[start, end\].*not 'a'"),
        ("mark:f", [0, 9], "outside the text"),
        ("mark:f", [0, 1, 2], r"must be \[start, end\]"),
        ("mark:f", [0.5, 1], "in integers"),
        ("field:f", ["x"], r"1 values for the 2 tokens \['a', 'b'\]"),
        ("field:f", ["x", 1], "both strings and other"),
        ("field:f", [1, "2"], "both strings and other"),
        ("field:f", [[1], [1, 2]], "vectors of one size"),
        ("field:f", [1, float("inf")], "infinite"),
        ("field:f", 1e39, "row 0.*too large"),
        ("field:f", 10**400, "row 0.*too large"),
        (transforms.RemoveDuplicatedEdges(), None, "remove_duplicated_edges.*changes the nodes or edges"),
        (transforms.ToUndirected(), None, "to_undirected.*changes the nodes or edges"),
        ("field:f", [[[0, 1], "x"], "y"], "mixes .* pairs"),
        ("field:f", {"a": 1}, "Expected a list"),
        ("field:f:mark", [0, 2], "true or false"),
        (transforms.AddSelfLoops(), None, "changes the nodes or edges"),
        (transforms.Compose([]), None, "adds no attribute"),
        (transforms.OneHotDegree(0), None, "failed on a graph of 3 nodes"),
    ],
)
def test_invalid_value_error_messages(spec, value, message):
    with pytest.raises(InputError, match=message):
        fit_to_graph([spec], [{"text": "a b", "f": value}])


def test_value_kind_mismatch_is_rejected():
    with pytest.raises(InputError, match="returned categories in training, but now numbers"):
        fit_to_graph(["field:author"])({**RECORD, "author": 3})


@pytest.mark.slow
def test_classifier_trains_saves_and_loads_with_node_features(tmp_path):
    register_node_feature("ending")(lambda document, size: [token[-size:] for token in document.tokens])
    arcs = [[[0, 4], [5, 9], "amod"]]
    records = [{**RECORD, "aspect": span, "arcs": arcs} for span in ([5, 9], [15, 19])] * 8
    labels = ["food", "wine"] * 8
    custom_features = [get_token_lengths, transforms.AddRandomWalkPE(2)]
    clf = TextGNNClassifier(
        edges=["sequential", "spans:arcs"],
        features=["mark:aspect", "ending:1", "ending:2", *custom_features],
        window=6,
        lexical=False,
        epochs=8,
    ).fit(records, labels)
    assert clf.predict(records[:2]).tolist() == labels[:2]
    assert len(clf.explain(records[:2])) == 2

    clf.save(tmp_path)
    loaded = TextGNNClassifier.load(tmp_path, features=custom_features)
    assert_allclose(loaded.predict_proba(records[:2]), clf.predict_proba(records[:2]), atol=1e-6)
    graph = clone(loaded).build(records, labels).to_graph(records[0])
    assert torch.equal(graph.node_category, clf.to_graph_(records[0]).node_category)


YEARS = [{"text": "a", "year": year} for year in (1990, 2010, None, float("nan"), "")]


def test_missing_numbers_are_excluded_from_statistics_and_get_an_indicator():
    to_graph = reload_to_graph(fit_to_graph(["field:year"], YEARS))
    assert to_graph.sources[0].network_options()["node_channels"] == 2
    assert [to_graph(record).node_attr[0].tolist() for record in YEARS] == [[-1, 0], [1, 0], *[[0, 1]] * 3]


def test_number_that_is_missing_only_in_prediction_gets_the_mean():
    assert fit_to_graph(["field:year"], YEARS[:2])(YEARS[2]).node_attr.tolist() == [[0], [0]]


def test_missing_numbers_are_zero_without_indicators():
    to_graph = TextToGraph().fit(YEARS)
    to_graph.sources.append(NodeFeatures(["field:year"], to_graph, missing_indicators=False).learn(YEARS))
    values = [reload_to_graph(to_graph)(record).node_attr[0].item() for record in YEARS]
    assert_allclose(values, standardize_values([1990, 2010, 0, 0, 0]), atol=1e-6)


def test_huge_numbers_give_finite_features():
    records = [{"text": "a", "size": size} for size in (3e38, -3e38, 1)]
    to_graph = fit_to_graph(["field:size"], records)
    assert_allclose(
        [to_graph(record).node_attr[0, 0] for record in records], [1.5**0.5, -(1.5**0.5), 0], atol=1e-6
    )


def test_padding_token_takes_the_fields_of_an_empty_text():
    records = [{"text": "", "year": 1990, "author": "bob"}, {"text": "a", "year": 2010, "author": "ann"}]
    to_graph = fit_to_graph(
        ["field:year", "field:author", lambda document: document.text.split()],
        records,
        tokenizer=Tokenizer(pad_empty=True),
    )
    batch = TextGraphDataset(records, to_graph).collate([1, 0])
    assert batch.node_attr[:, 0].tolist() == [1, 0, -1, 0]
    assert batch.node_category[:, 0].tolist() == [1, 0, 2, 0]


def test_private_categories_count_near_duplicates_as_one_document():
    message = "my card was blocked yesterday at the station and nobody can tell me why"
    rows = [(message, "4111"), (f"Fwd: {message}", "4111"), ("a", "v2"), ("b", "v2"), ("c", "rare")]
    records = [{"text": text, "tag": tag} for text, tag in rows]
    features = NodeFeatures(["field:tag"], TextToGraph().fit(records), private=True).learn(records)
    assert features.encodings[0].categories == ["rare", "v2"]
