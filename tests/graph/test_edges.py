import math
from itertools import count

import numpy as np
import pytest

from pyg_textgnn.graph import (
    Edges,
    EdgeType,
    PositionalEdgeType,
    TextGraphDataset,
    TextToGraph,
    check_edge_type,
    edges,
)
from pyg_textgnn.text import Tokenizer
from pyg_textgnn.utils.errors import InputError

TEXT_EDGE_SPECS = [
    "sequential",
    "sequential:directed",
    "passage",
    "window",
    "dilated",
    "same_word",
    "sentence",
    "pmi",
]
ARCS = {
    "text": "Ann Lee said  she left",
    "arcs": [[[14, 17], [0, 7], "same"], [[18, 22], [15, 16], "nsubj"]],
    "arcs_weights": [2, 3],
}


def get_edge_pairs(spec, record, **settings):
    to_graph = TextToGraph([spec], **settings).fit([record])
    graph = to_graph(record)
    pairs = graph.edge_index.T
    return {
        name: sorted(map(tuple, pairs[graph.edge_type == i].tolist()))
        for i, name in enumerate(to_graph.edge_type_names)
    }


def add_reverse_pairs(*pairs):
    return sorted([*pairs, *(pair[::-1] for pair in pairs)])


@pytest.mark.parametrize("spec", TEXT_EDGE_SPECS)
def test_contract_holds(spec):
    check_edge_type(spec)


@pytest.mark.parametrize("spec", ["spans", "spans:arcs:weighted", "spans:arcs:unlabelled:weighted"])
def test_contract_holds_for_spans(spec):
    check_edge_type(spec, [ARCS, {"text": "", "arcs": [], "arcs_weights": []}])


def test_contract_tests_cover_all_built_in_types():
    assert {getattr(edges, name).name for name in edges.__all__} <= {*TEXT_EDGE_SPECS, "spans", "shared_word"}


def test_contract_check_detects_violations():
    calls = count()
    with pytest.raises(AssertionError, match="change from one call"):
        check_edge_type(lambda document: Edges(Edges.PASSAGE, [Edges.PASSAGE] * next(calls)))
    with pytest.raises(InputError, match="out of range"):
        check_edge_type(lambda document: Edges(0, len(document) - 1))

    class UnsavedState(EdgeType):
        learned = 0

        def fit(self, documents):
            self.learned = 1

        def __call__(self, document):
            return Edges(Edges.PASSAGE, [Edges.PASSAGE] * self.learned)

        def state(self):
            return {}

    with pytest.raises(AssertionError, match="saved and loaded"):
        check_edge_type(UnsavedState)


@pytest.mark.parametrize(
    ("spec", "text", "expected"),
    [
        ("sequential", "a b c", {"sequential": add_reverse_pairs((0, 1), (1, 2))}),
        ("sequential:directed", "a b", {"sequential_forward": [(0, 1)], "sequential_backward": [(1, 0)]}),
        ("passage", "a b", {"passage": add_reverse_pairs((0, 2), (1, 2))}),
        ("window:2", "a b c d", {"window": add_reverse_pairs((0, 1), (1, 2), (2, 3), (0, 2), (1, 3))}),
        ("window:1000000000", "a b", {"window": add_reverse_pairs((0, 1))}),
        ("dilated", "a b c d e", {"dilated": add_reverse_pairs((0, 2), (1, 3), (2, 4), (0, 4))}),
        ("dilated:3", "a b c d e", {"dilated": add_reverse_pairs((0, 2), (1, 3), (2, 4))}),
        (
            "sentence",
            "Go! Now",
            {
                "sentence_word": add_reverse_pairs((0, 3), (1, 3), (2, 4)),
                "sentence_next": add_reverse_pairs((3, 4)),
                "sentence_passage": add_reverse_pairs((3, 5), (4, 5)),
            },
        ),
    ],
)
def test_known_edges(spec, text, expected):
    assert get_edge_pairs(spec, text) == expected


def test_same_word_forms_chain_and_distinguishes_unknown_words():
    assert get_edge_pairs("same_word", "a b A c a", min_count=99) == {
        "same_word": add_reverse_pairs((0, 2), (2, 4))
    }


def test_pmi_weights():
    # Of 12 ordered pairs of neighbours, "new york" has 3, and its words start 3 and 4.
    to_graph = TextToGraph(["pmi:1"]).fit(["new york"] * 3 + ["york is", "is it", "is it", "x y"])
    graph = to_graph("x y new york is")
    assert graph.edge_index.tolist() == [[2, 3], [3, 2]]
    expected = math.log((3 / 12) / (3 / 12 * 4 / 12)) / -math.log(3 / 12)
    assert graph.edge_weight.tolist() == pytest.approx([expected] * 2)
    assert TextToGraph(["pmi"]).fit([""])("a b").num_edges == 0


def test_spans_are_aligned_also_after_truncation():
    assert get_edge_pairs("spans:arcs", ARCS) == {"arcs": [(3, 0), (4, 3)], "arcs_reverse": [(0, 3), (3, 4)]}
    assert get_edge_pairs("spans:arcs", ARCS, tokenizer=Tokenizer(4))["arcs"] == [(3, 0)]
    assert get_edge_pairs("spans:arcs", ARCS, tokenizer=Tokenizer(4, "tail"))["arcs"] == [(2, 0), (3, 2)]
    graph = TextToGraph(["spans:arcs:weighted"], Tokenizer(2, "tail")).fit([ARCS])(ARCS)
    assert (graph.edge_index.tolist(), graph.edge_weight.tolist()) == ([[1, 0], [0, 1]], [3, 3])


@pytest.mark.parametrize(
    "arcs",
    [[[[0, 1], [2, 4]]], [[[-1, 1], [2, 3]]], [[[1, 1], [2, 3]]], [[0, 1]], [[[0, 1.5], [2, 3]]], "x", None],
)
def test_invalid_spans_are_rejected_in_truncated_text(arcs):
    with pytest.raises(InputError, match="'spans', row 0"):
        get_edge_pairs("spans", {"text": "a b", "arcs": arcs}, tokenizer=Tokenizer(1))


class SkipEdges(PositionalEdgeType):
    channels = 2

    def link(self, tokens):
        edges = tokens.hop(2)
        return Edges(edges.source, edges.target, attr=np.tile([2, -1], (len(edges), 1)))


class RepeatedWordEdges(EdgeType):
    """Links the first token to each other one, labelled by whether the words are equal."""

    labelled = True
    channels = 1

    def __call__(self, document):
        targets = range(1, len(document))
        labels = ["same" if document.tokens[i] == document.tokens[0] else None for i in targets]
        return Edges(0, targets, label=labels, attr=targets)


def test_labels_are_one_hot_and_unseen_labels_are_zero():
    to_graph = TextToGraph(["spans:arcs"]).fit([ARCS])
    assert to_graph.edge_channels == 2
    assert to_graph(ARCS).edge_attr.tolist() == [[0, 1], [1, 0]] * 2
    arcs = [[[0, 1], [2, 3], "new"], [[0, 1], [2, 3]], [[2, 3], [0, 1], "nsubj"]]
    assert to_graph({"text": "a b", "arcs": arcs}).edge_attr.tolist() == [[0, 0], [0, 0], [1, 0]] * 2
    assert to_graph({"text": "", "arcs": []}).edge_attr.shape == (0, 2)


def test_unlabelled_option_drops_only_labels():
    assert get_edge_pairs("spans:arcs:unlabelled", ARCS) == get_edge_pairs("spans:arcs", ARCS)
    assert "edge_attr" not in TextToGraph(["spans:arcs:unlabelled"]).fit([ARCS])(ARCS)


def test_edge_types_have_separate_attr_columns():
    to_graph = TextToGraph([SkipEdges, "sequential:directed", RepeatedWordEdges]).fit(["a a"])
    assert to_graph.edge_channels == 4
    assert to_graph("x y x").edge_attr.tolist() == [[2, -1, 0, 0], *[[0] * 4] * 4, [0, 0, 0, 1], [0, 0, 1, 2]]
    merged = TextToGraph([RepeatedWordEdges], merge_words=True).fit(["a a"])("x y x y y")
    assert merged.edge_attr.tolist() == [[1, 2], [0, pytest.approx(8 / 3)]]


@pytest.mark.parametrize("edge_type", [SkipEdges, RepeatedWordEdges])
def test_contract_holds_for_labels_and_vectors(edge_type):
    check_edge_type(edge_type)


def test_cache_key_includes_training_labels(tmp_path):
    for label, expected in [("same", [[1], [0]]), ("nsubj", [[0], [1]])]:
        to_graph = TextToGraph(["spans"]).fit([{**ARCS, "arcs": [[[0, 1], [4, 5], label]]}])
        assert TextGraphDataset([ARCS], to_graph, cache=tmp_path)[0].edge_attr[:2].tolist() == expected


@pytest.mark.parametrize(
    ("settings", "dropped_count"),
    [
        ({}, 0),
        ({"tokenizer": Tokenizer(4)}, 2),
        ({"window": 4, "stride": 1}, 0),
        ({"window": 2, "stride": 1}, 2),
    ],
)
def test_unmatched_arcs_are_counted_once(settings, dropped_count, caplog, tmp_path):
    for _ in range(2):  # The second time, the count comes from the cache.
        caplog.clear()
        to_graph = TextToGraph(["spans"], **settings).fit([ARCS])
        TextGraphDataset([ARCS, ARCS], to_graph, cache=tmp_path)
        to_graph(ARCS)
        expected = [f"{dropped_count} of 4 arcs of the edge type 'arcs' are dropped"] if dropped_count else []
        assert [message.partition(":")[0] for message in caplog.messages] == expected


def test_windows_contain_their_internal_arcs():
    node_pairs = np.random.default_rng(0).integers(0, 20, (200, 2)).tolist()
    record = {"text": "a " * 20, "arcs": [[[2 * i, 2 * i + 1], [2 * j, 2 * j + 1]] for i, j in node_pairs]}
    # Each window takes six nodes, with its PASSAGE.
    expected = sorted((i + i // 5, j + j // 5) for i, j in node_pairs if i // 5 == j // 5)
    assert get_edge_pairs("spans", record, window=5, stride=5)["arcs"] == expected


@pytest.mark.parametrize("spec", ["window:1000000", "pmi:1000000"])
def test_quadratic_edge_count_is_rejected_before_allocation(spec):
    long_text = "a " * 50_000
    with pytest.raises(InputError, match="50,000 tokens to up to 49,999 later tokens"):
        TextToGraph([spec]).fit([long_text])
    with pytest.raises(InputError, match="max_tokens"):
        TextToGraph([spec]).fit(["a b"])(long_text)
    assert TextToGraph([spec], Tokenizer(20)).fit([long_text])(long_text).num_nodes == 21


def test_pmi_fits_with_very_large_size():
    assert TextToGraph(["pmi:100000000"]).fit(["a b", "a b", "c d"])("a b").num_edges == 2


def test_excessive_window_overlap_is_rejected():
    with pytest.raises(InputError, match="stride=250 or more"):
        TextToGraph(window=25_000, stride=1).fit(["a b"])("a " * 50_000)


@pytest.mark.parametrize("value", [np.nan, np.inf, -1e30])
@pytest.mark.parametrize("name", ["weight", "attr"])
def test_non_finite_and_huge_edge_values_are_rejected(name, value):
    class Scored(EdgeType):
        weighted = True
        channels = 1

        def __call__(self, document):
            return Edges([0], [0], **{name: [value if len(document) == 2 else 1]})

    with pytest.raises(InputError, match=f"row 1 .* {name} value"):
        TextGraphDataset(["a", "a b"], TextToGraph([Scored]).fit(["a"]))


def test_private_pmi_counts_near_duplicates_as_one_document():
    message = "my password is tulip walrus and nobody at the station can tell me why it was blocked"
    texts = [message, f"Fwd: {message}", "new york is big", "we left new york", "walrus", "tulip"]
    for private, edge_count in [(False, 2), (True, 0)]:
        to_graph = TextToGraph(["pmi:1"]).fit(texts, private=private)
        assert to_graph("tulip walrus").num_edges == edge_count
        assert to_graph("new york").num_edges == 2
