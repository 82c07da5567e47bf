import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.data import Batch
from torch_geometric.loader import DataLoader
from torch_geometric.transforms import (
    AddRandomWalkPE,
    AddSelfLoops,
    Compose,
    RemoveDuplicatedEdges,
    RemoveIsolatedNodes,
    ToUndirected,
    VirtualNode,
)

from pyg_textgnn.graph import Edges, EdgeType, TextGraphDataset, TextToGraph
from pyg_textgnn.utils.cache import create_temporary_directory
from pyg_textgnn.utils.errors import InputError

TEXTS = ["a b a. C d", "", "b", "c c! A b"]
EDGE_SPECS = ["sequential:directed", "same_word", "passage", "window:2", "sentence", "dilated", "pmi:2:1"]


class TokenPairNodes(EdgeType):
    """A virtual node for each two tokens."""

    cache_key = "1"

    def num_virtual_nodes(self, document):
        return (len(document) + 1) // 2

    def __call__(self, document):
        words = np.arange(len(document))
        return [Edges(words, len(document) + words // 2), Edges(Edges.PASSAGE, words[:1])]


def list_edges(graph):
    weights = graph.edge_weight.tolist() if "edge_weight" in graph else [None] * graph.num_edges
    return sorted(zip(graph.edge_type.tolist(), *graph.edge_index.tolist(), weights, strict=True))


def list_cache_directories(cache, kind):
    return [path for path in cache.glob(f"{kind}-*") if path.is_dir()]


@pytest.mark.slow
@given(
    st.lists(st.lists(st.sampled_from([*"abcdxy", "!"]), max_size=9).map(" ".join), min_size=1, max_size=4),
    st.lists(st.sampled_from([*EDGE_SPECS, TokenPairNodes]), unique=True),
    st.booleans(),
    st.sampled_from([None, 1, 4]),
)
def test_collate_matches_pyg_dataloader(texts, edges, merge_words, window):
    to_graph = TextToGraph(edges, merge_words=merge_words, window=window).fit(TEXTS)
    dataset = TextGraphDataset(texts, to_graph, y=range(len(texts)))
    order = [*reversed(range(len(texts))), 0]
    actual, expected = dataset.collate(order), next(iter(DataLoader(dataset[order], batch_size=9)))
    for key in ("x", "batch", "ptr", "y", *["is_passage"] * bool(window)):
        assert torch.equal(actual[key], expected[key])
    assert list_edges(actual) == list_edges(expected)
    assert (actual.edge_type.diff() >= 0).all()
    assert torch.equal(actual.batch[actual.edge_index[0]], actual.batch[actual.edge_index[1]])
    assert dataset.num_nodes[order].tolist() == actual.ptr.diff().tolist()
    assert list_edges(dataset[0]) == list_edges(to_graph(texts[0]))


@pytest.mark.parametrize(
    ("merge_words", "expected"), [(False, [3, 4, -1, 0, 1, 2, -1]), (True, [3, -1, 0, 1, -1])]
)
def test_position_indexes_corpus_tokens(merge_words, expected):
    dataset = TextGraphDataset(["a b a", "a a"], TextToGraph(merge_words=merge_words).fit(TEXTS))
    assert dataset.collate([1, 0]).position.tolist() == expected


def test_document_graph_contains_all_windows():
    to_graph = TextToGraph(["sequential"], min_count=1, window=3, stride=2).fit(["a b c d"])
    graph = to_graph("a b c d")
    assert graph.x.tolist() == [1, 2, 3, 5, 2, 3, 4, 5]
    assert graph.is_passage.nonzero().flatten().tolist() == [3, 7]
    assert graph.edge_index[:, :4].tolist() == [[0, 1, 4, 5], [1, 2, 5, 6]]
    dataset = TextGraphDataset(["a", "a b c d"], to_graph)
    assert dataset.corpus.lengths.tolist() == [1, 4]
    assert dataset.windows.lengths.tolist() == [1, 3, 3]
    assert dataset[1:].windows.get_document(1).tokens == ["b", "c", "d"]
    assert TextToGraph.from_state(*to_graph.get_state())("a b c d").x.tolist() == graph.x.tolist()


@pytest.mark.parametrize("options", [{"stride": 2}, {"window": 0}, {"window": 2, "stride": 3}])
def test_invalid_window_options_are_rejected(options):
    with pytest.raises(InputError, match=list(options)[-1]):
        TextToGraph(**options)


def test_sources_apply_to_call_getitem_and_collate():
    class LengthSource:
        def make_batch_transform(self, graphs):
            def add_lengths(data, documents):
                data.length = torch.from_numpy(graphs.corpus.lengths[documents])[data.batch]

            return add_lengths

    to_graph = TextToGraph().fit(TEXTS)
    to_graph.sources.append(LengthSource())
    subset = TextGraphDataset(["a", "a b", ""], to_graph)[1:]
    assert to_graph("a b").length.tolist() == subset[0].length.tolist() == [2, 2, 2]
    assert subset.collate([1, 0]).length.tolist() == [0, 2, 2, 2]


def test_collate_runs_the_transform_on_each_graph():
    to_graph = TextToGraph().fit(TEXTS)
    dataset = TextGraphDataset(TEXTS, to_graph, y=range(4), transform=AddRandomWalkPE(3))[1:]
    expected = Batch.from_data_list([AddRandomWalkPE(3)(to_graph(text)) for text in TEXTS[1:]])
    for batch in (dataset.collate(range(3)), next(iter(DataLoader(dataset, batch_size=3)))):
        assert torch.equal(batch.random_walk_pe, expected.random_walk_pe)
        assert batch.y.tolist() == [1, 2, 3]
    assert dataset.collate([1]).position.tolist() == [6, -1]


def test_transform_that_adds_untyped_edges_is_rejected():
    dataset = TextGraphDataset(TEXTS, TextToGraph().fit(TEXTS), transform=AddSelfLoops())
    for get_graph in (lambda: dataset[2], lambda: dataset.collate([2])):
        with pytest.raises(InputError, match="4 edges with 2 edge types"):
            get_graph()


def test_subset_uses_relative_indices():
    dataset = TextGraphDataset(TEXTS, TextToGraph().fit(TEXTS), y=np.eye(4))
    subset = dataset[[3, 2, 1]][1:]
    assert subset.num_nodes.tolist() == [2, 1]
    assert subset.corpus.get_document(0).text == "b"
    assert subset.collate([0]).y.tolist() == subset[0].y.tolist() == subset.y[:1].tolist() == [[0, 0, 1, 0]]


@pytest.mark.parametrize("y", [[0, 1], list("abcd")])
def test_invalid_targets_are_rejected(y):
    with pytest.raises(InputError, match="y must"):
        TextGraphDataset(TEXTS, TextToGraph().fit(TEXTS), y)


def test_concurrent_jobs_share_cache_without_positional_edges(tmp_path):
    to_graph = TextToGraph([*EDGE_SPECS, TokenPairNodes]).fit(TEXTS)
    with ThreadPoolExecutor(3) as pool:
        datasets = list(pool.map(lambda _: TextGraphDataset(TEXTS, to_graph, cache=tmp_path), range(3)))
    expected = list_edges(TextGraphDataset(TEXTS, to_graph, cache=None).collate(range(4)))
    assert all(list_edges(dataset.collate(range(4))) == expected for dataset in datasets)
    counts = [len(list_cache_directories(tmp_path, prefix)) for prefix in ("tokens", "edges", "sentences")]
    assert counts == [1, 3, 1]


def get_cached_targets(directory, edge_type, record="a b c", training=TEXTS):
    to_graph = TextToGraph([edge_type]).fit(training)
    return TextGraphDataset([record], to_graph, cache=directory)[0].edge_index[1].tolist()


def set_cache_key(key, function):
    function.cache_key = key
    return function


def test_missing_cache_key_disables_cache_and_warns_once(tmp_path, caplog):
    to_graph = TextToGraph([lambda document: Edges()]).fit(TEXTS)
    TextGraphDataset(TEXTS, to_graph, cache=None)
    assert not caplog.messages
    for _ in range(2):
        TextGraphDataset(TEXTS, to_graph, cache=tmp_path)
    (message,) = caplog.messages
    assert "'lambda' has no cache_key" in message
    assert not list_cache_directories(tmp_path, "edges")


def test_temporary_directory_needs_no_cache_key(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("PYG_TEXTGNN_CACHE", str(tmp_path))
    with create_temporary_directory() as directory:
        for target in (1, 2):
            to_graph = TextToGraph([lambda document, target=target: Edges(0, target)], str.split).fit(TEXTS)
            assert TextGraphDataset(["a b c"], to_graph, cache=directory)[0].edge_index[1].tolist() == [
                target
            ]
        assert (
            len(list_cache_directories(directory, "tokens"))
            == len(list_cache_directories(directory, "edges"))
            == 2
        )
    assert not caplog.messages


def test_cache_key_identifies_code_version(tmp_path):
    assert get_cached_targets(tmp_path, set_cache_key("1", lambda document: Edges(0, 1))) == [1]
    assert get_cached_targets(tmp_path, set_cache_key("1", lambda document: Edges(0, 2))) == [1]
    assert get_cached_targets(tmp_path, set_cache_key("2", lambda document: Edges(0, 2))) == [2]


def test_cache_key_includes_fields_vocabulary_and_fitted_state(tmp_path):
    link_by_field = set_cache_key("field", lambda document: Edges(0, document.fields["k"]))
    link_by_id = set_cache_key("id", lambda document: Edges(0, document.ids[0]))
    for value, training in [(1, ["a a"]), (2, ["b b b a a"])]:
        assert get_cached_targets(tmp_path, link_by_field, {"text": "a b c", "k": value}) == [value]
        assert get_cached_targets(tmp_path, link_by_id, training=training) == [value]
    assert get_cached_targets(tmp_path, "pmi:1", training=["a b", "a b", "c", "c"]) == [1, 0]
    assert get_cached_targets(tmp_path, "pmi:1", training=["b c", "b c", "a", "a"]) == [2, 1]


def test_auto_cache_applies_only_to_large_input(tmp_path, monkeypatch):
    monkeypatch.setenv("PYG_TEXTGNN_CACHE", str(tmp_path))
    to_graph = TextToGraph(["same_word"]).fit(TEXTS)
    TextGraphDataset(TEXTS, to_graph)
    assert not list(tmp_path.iterdir())
    monkeypatch.setattr("pyg_textgnn.graph.dataset.MIN_CACHED_CHARACTERS", 10)
    assert isinstance(TextGraphDataset(TEXTS, to_graph).corpus.word_ids, np.memmap)
    assert not isinstance(TextGraphDataset(TEXTS, to_graph, cache=None).corpus.word_ids, np.memmap)


@pytest.mark.slow
def test_spawned_worker_returns_identical_batches(tmp_path):
    texts = ["One two. Three one.", "", "Two four"]
    dataset = TextGraphDataset(texts, TextToGraph(["sequential", "sentence"]).fit(texts), cache=tmp_path)
    (expected,) = DataLoader(dataset, batch_size=3)
    (batch,) = DataLoader(dataset, batch_size=3, num_workers=1, multiprocessing_context="spawn")
    assert all(torch.equal(batch[name], tensor) for name, tensor in expected)


@pytest.mark.parametrize("transform", [RemoveDuplicatedEdges(), ToUndirected(), VirtualNode()])
def test_transform_that_corrupts_edge_types_is_rejected_by_name(transform):
    for wrapper in (transform, Compose([AddRandomWalkPE(2), transform])):
        dataset = TextGraphDataset(TEXTS, TextToGraph().fit(TEXTS), transform=wrapper)
        with pytest.raises(InputError, match=f"transform {type(transform).__name__} "):
            dataset[0]
        with pytest.raises(InputError, match=f"transform {type(transform).__name__} "):
            dataset.collate([0])


def test_transform_that_updates_edge_types_is_accepted():
    def add_typed_edge(graph):
        graph.edge_index = torch.cat([torch.tensor([[0], [1]]), graph.edge_index], dim=1)
        graph.edge_type = torch.cat([torch.tensor([2]), graph.edge_type])
        return graph

    to_graph = TextToGraph().fit(TEXTS)
    dataset = TextGraphDataset(TEXTS, to_graph, transform=Compose([RemoveIsolatedNodes(), add_typed_edge]))
    assert list_edges(dataset[0]) == [*list_edges(to_graph(TEXTS[0])), (2, 0, 1, None)]


@pytest.mark.parametrize("window", [None, 3])
def test_collate_returns_pyg_batch(window):
    to_graph = TextToGraph(EDGE_SPECS, window=window).fit(TEXTS)
    dataset = TextGraphDataset(TEXTS, to_graph, y=np.eye(4), folds=np.array([3, 0, 1, 1]))
    batch = pickle.loads(pickle.dumps(dataset.collate(range(4)).clone()))
    assert isinstance(batch, Batch)
    assert batch.num_graphs == len(batch) == 4
    assert batch.fold.tolist() == [4, 1, 2, 2]
    graphs = [*batch.to_data_list(), batch[-1], *batch[1:3]]
    for graph, index in zip(graphs, [0, 1, 2, 3, 3, 1, 2], strict=True):
        assert set(graph.keys()) == {*dataset[index].keys(), "position"}
        assert all(torch.equal(graph[key], value) for key, value in dataset[index])


def test_batch_indexing_splits_encoder_attributes():
    batch = TextGraphDataset(["a b", ""], TextToGraph().fit(TEXTS)).collate([0, 1])
    batch.features = torch.tensor([[1.0], [2.0]])  # As many words as graphs.
    batch.subword_id = torch.tensor([7, 8, 9, 5])  # As many subwords as nodes.
    batch.subword_totals = torch.tensor([[2, 2], [2, 0]])
    graphs = batch.to_data_list()
    assert [graph.features.tolist() for graph in graphs] == [[[1], [2]], []]
    assert [graph.subword_id.tolist() for graph in graphs] == [[7, 8], [9, 5]]
