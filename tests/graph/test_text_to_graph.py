import copy
import json
import pickle
import re
from collections import Counter, defaultdict

import numpy as np
import pytest
import torch

from pyg_textgnn.graph import Edges, EdgeType, TextToGraph, register_edge_type
from pyg_textgnn.graph.edges import Window
from pyg_textgnn.text import Tokenizer, Vocabulary
from pyg_textgnn.utils.errors import InputError

TEXTS = ["a a a b b c", "Go on. A b"]


class HubNode(EdgeType):
    """One virtual node, linked to the commonest training word."""

    weighted = True

    def __init__(self, weight=1.0):
        self.weight = weight

    def fit(self, documents):
        self.counts = Counter(token for document in documents for token in document.tokens)

    def num_virtual_nodes(self, document):
        return 1

    def __call__(self, document):
        top = self.counts.most_common(1)[0][0]
        return Edges(
            [i for i, token in enumerate(document.tokens) if token == top], len(document), self.weight
        )


def link_to_first_token(document, step=1):
    return Edges(range(1, len(document), step), 0)


def reload_to_graph(to_graph, **supplied):
    state, arrays = to_graph.get_state()
    return TextToGraph.from_state(json.loads(json.dumps(state)), arrays, **supplied)


def graph_to_lists(graph):
    return {key: value.tolist() for key, value in graph.to_dict().items()}


def test_default_graph_has_expected_arrays():
    to_graph = TextToGraph().fit(TEXTS)
    assert graph_to_lists(to_graph("B c")) == {
        "x": [2, 0, 3],
        "edge_index": [[0, 1, 0, 1, 2, 2], [1, 0, 2, 2, 0, 1]],
        "edge_type": [0, 0, 1, 1, 1, 1],
    }
    assert graph_to_lists(to_graph("")) == {"x": [3], "edge_index": [[], []], "edge_type": []}
    assert {value.dtype for value in to_graph("").to_dict().values()} == {torch.long}


def test_virtual_nodes_follow_words_and_precede_passage():
    to_graph = TextToGraph(["sentence", HubNode(0.5)]).fit(TEXTS)
    graph = to_graph("A! B")
    assert (to_graph.num_words, to_graph.num_virtual_types, to_graph.num_edge_types) == (3, 3, 4)
    assert graph.x.tolist() == [1, 0, 2, 4, 4, 5, 3]
    assert graph.edge_index[:, graph.edge_type == 3].tolist() == [[0], [5]]
    assert graph.edge_weight.tolist() == [1.0] * 12 + [0.5]
    assert to_graph("").edge_weight.shape == (0,)


def test_merged_words_share_a_node_and_unknown_words_do_not():
    def link_by_index(document):
        return Edges([0, 2], [1, 1], weight=[1, 2])

    register_edge_type(weighted=True)(link_by_index)
    to_graph = TextToGraph(["sequential", link_by_index], merge_words=True).fit(TEXTS)
    assert graph_to_lists(to_graph("x a x y")) == {
        "x": [0, 1, 0, 3],
        "edge_index": [[0, 0, 1, 2, 0], [1, 2, 0, 0, 1]],
        "edge_type": [0, 0, 0, 0, 1],
        "edge_weight": [1, 1, 1, 1, 1.5],
    }


def test_explicit_vocabulary_is_used():
    assert TextToGraph().fit(TEXTS, vocabulary=Vocabulary(["c"]))("a c").x.tolist() == [0, 1, 2]


def test_fit_adopts_corpus_tokenizer():
    corpus = Tokenizer(split=str.split).encode(["a-b a-b"])
    assert TextToGraph().fit(corpus)("a-b").x.tolist() == [1, 2]
    with pytest.raises(InputError, match="another tokenizer"):
        TextToGraph(tokenizer=Tokenizer()).fit(corpus)


def test_fit_does_not_modify_edge_type_instance():
    hub = HubNode()
    TextToGraph([hub]).fit(TEXTS)
    assert vars(hub) == {"weight": 1.0}


def test_copy_pickle_and_reload_preserve_graph():
    register_edge_type("first")(link_to_first_token)
    to_graph = TextToGraph(["pmi:2:1", Window(2), HubNode(0.5), "first:2", "sentence"], Tokenizer(5)).fit(
        TEXTS
    )
    loaded = reload_to_graph(to_graph, edges=[HubNode])
    for other in (
        copy.deepcopy(to_graph),
        pickle.loads(pickle.dumps(to_graph)),
        reload_to_graph(loaded, edges=[HubNode]),
    ):
        assert graph_to_lists(other("a b. A b c d")) == graph_to_lists(to_graph("a b. A b c d"))
    assert to_graph("a b c d").edge_index[0, to_graph("a b c d").edge_type == 3].tolist() == [1, 3]


def test_load_error_names_missing_edge_type():
    to_graph = TextToGraph([HubNode]).fit(TEXTS)
    with pytest.raises(InputError, match=r"'hub_node'.*import the module.*edges=\[.*--plugin"):
        reload_to_graph(to_graph)
    register_edge_type(HubNode)
    assert graph_to_lists(reload_to_graph(to_graph)("a")) == graph_to_lists(to_graph("a"))


def test_custom_type_is_not_loaded_as_built_in_type():
    def window(document):
        return Edges()

    with pytest.raises(InputError, match="'window', which is not registered"):
        reload_to_graph(TextToGraph([window]).fit(TEXTS))
    with pytest.raises(InputError, match="built in"):
        register_edge_type(window)
    with pytest.raises(InputError, match="already registered as 'window'"):
        register_edge_type("wide")(Window)


def test_load_rejects_changed_virtual_types():
    to_graph = TextToGraph([HubNode]).fit(TEXTS)
    with pytest.raises(InputError, match="num_virtual_types"):
        reload_to_graph(to_graph, edges=[type("HubNode", (EdgeType,), {})])


def test_serialization_preserves_value_types():
    hub = HubNode()
    hub.data = [{(1, 2): {"a"}}, defaultdict(list, a=[None]), re.compile("a", re.I), np.float32(0.5)]
    hub.table = np.eye(2, dtype=np.float16)
    (loaded,) = reload_to_graph(TextToGraph([hub]).fit(TEXTS), edges=[HubNode]).edge_types
    assert loaded.data == hub.data
    assert loaded.data[1]["new"] == []
    assert (loaded.table.dtype, loaded.table.tolist()) == (np.float16, [[1, 0], [0, 1]])


def test_unserializable_attribute_requires_instance_on_load():
    @register_edge_type
    class Parsed(EdgeType):
        def __init__(self, parser=None, label="parsed"):
            self.parser, self.names = parser, [label]

        def __call__(self, document):
            return self.parser(document)

    instances = [Parsed(link_to_first_token, "one"), Parsed(lambda document: Edges(), "two")]
    to_graph = TextToGraph(instances).fit(TEXTS)
    with pytest.raises(InputError, match="'parser'"):
        reload_to_graph(to_graph)
    assert graph_to_lists(reload_to_graph(to_graph, edges=instances[::-1])("a b")) == graph_to_lists(
        to_graph("a b")
    )


def test_unserializable_fitted_state_raises():
    with pytest.raises(InputError, match="cannot be saved because of its attribute 'weight'"):
        TextToGraph([HubNode(object())]).fit(TEXTS).get_state()


@pytest.mark.parametrize(
    ("edges", "message"),
    [
        (["nope"], "no edge type 'nope'. Choose from dilated"),
        (["window:0"], "must be an integer"),
        (["window:x"], "must be an integer"),
        (["passage:1"], "Wrong arguments"),
        (["sequential:direct"], "option 'directed'"),
        ("window:2,window:3", "Two edge types"),
        ([3], "not a valid edge type"),
        ([lambda document: Edges(0, -1)], "Node -1 is out of range"),
        ([lambda document: Edges(0, 2)], "Node 2 is out of range"),
        ([lambda document: Edges([0, 1], [1])], "one value for each"),
        ([lambda document: Edges(0.5, 1)], "must be integers"),
        ([lambda document: Edges(0, 1, 2.0)], "weighted=True"),
        ([lambda document: Edges(0, 1, label="a")], "labelled=True"),
        ([lambda document: Edges(0, 1, attr=[[1, 2]])], "channels=2"),
        ([lambda document: Edges(0, 1, attr=[1, 2])], "one vector for each"),
        (["spans:arcs:plain"], "has the options 'weighted', 'unlabelled'"),
        ([lambda document: {"other": Edges()}], "`names`"),
        ([lambda document: [(0, 1)]], "from_pairs"),
        ([HubNode(np.nan)], "NaN"),
    ],
)
def test_invalid_edge_type_error_messages(edges, message):
    with pytest.raises(InputError, match=message):
        TextToGraph(edges).fit(TEXTS)("a b")


def test_call_before_fit_raises():
    with pytest.raises(InputError, match="not fitted"):
        TextToGraph()("a")
