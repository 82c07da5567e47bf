"""The contract tests for built-in and custom plugins."""

import copy
import json
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from torch_geometric.data import Batch, Data

from pyg_textgnn.graph.dataset import TextGraphDataset
from pyg_textgnn.graph.edge_type import Edges, EdgeSpec, expand_directions, group_edges
from pyg_textgnn.graph.plugins import DocumentPlugin
from pyg_textgnn.graph.text_to_graph import TextToGraph
from pyg_textgnn.text import Record, Tokenizer

SAMPLE_TEXTS = (
    "The cat sat on the mat. The cat slept, and Mr. Lee didn't wake it!",
    "",
    "One",
    "New York is big. New York is loud.\n\nIs New York (or Paris) the city for a cat?",
    "two words",
    "VPN连不上。请重启VPN！",
    "Cafe\u0301, café and İstanbul 🙂",
    " \n",
    "again " * 40,
    "...",
)


def check_edge_type(edge_type: EdgeSpec, records: Iterable[Record] | None = None) -> None:
    """Test that `edge_type` satisfies the contract of edge types.

    The edges must be in range, deterministic, independent of other documents, and unchanged by batching,
    copying and saving, including with truncation, windows and merged words.

    Args:
        edge_type: Any value that `edges=` accepts.
        records: The test documents. The default texts include empty, one-token and Chinese ones.

    Raises:
        AssertionError: If the edges violate the contract.
        InputError: If the edge type returns invalid edges.
    """
    records = list(SAMPLE_TEXTS if records is None else records)

    def fit_to_graph(**options: Any) -> TextToGraph:
        return TextToGraph([edge_type], **options).fit(records)

    def reload_to_graph(to_graph: TextToGraph) -> TextToGraph:
        state, arrays = to_graph.get_state()
        return TextToGraph.from_state(json.loads(json.dumps(state)), arrays, [edge_type])

    to_graph = fit_to_graph()
    (plugin,) = to_graph.edge_types
    for record in records:
        graph = to_graph(record)
        expected = []
        for type_id, parts in enumerate(group_edges(plugin, call_plugin(plugin, to_graph, record))):
            for edges in expand_directions(parts):
                nodes = np.stack([edges.source, edges.target])
                nodes[nodes == Edges.PASSAGE] = graph.num_nodes - 1
                weights = [1.0] * len(edges) if edges.weight is None else edges.weight.tolist()
                expected += [(type_id, *edge) for edge in zip(*nodes.tolist(), weights, strict=True)]
        actual = [edge[:4] for edge in _list_edges(graph)]
        _assert_contract(sorted(expected) == actual, "The edges change from one call to the next.")
    check_graphs(fit_to_graph, reload_to_graph, records, "edges")


def check_graphs(
    fit_to_graph: Callable[..., TextToGraph],
    reload_to_graph: Callable[[TextToGraph], TextToGraph],
    records: list[Record],
    output_name: str,
) -> None:
    """Assert that each record always gets the same graph, under each kind of `TextToGraph` option.

    Args:
        fit_to_graph: Fits a `TextToGraph` with the plugin under test and the given keyword arguments.
        reload_to_graph: Saves and loads a `TextToGraph`.
        records: The test documents.
        output_name: The term for the plugin's output in error messages.
    """
    for options in (
        {},
        {"merge_words": True},
        {"tokenizer": Tokenizer(max_tokens=5)},
        {"tokenizer": Tokenizer(max_tokens=5, keep="tail")},
        {"window": 4, "stride": 3},
        {"window": 4, "stride": 3, "merge_words": True},
    ):
        to_graph = fit_to_graph(**options)
        graphs = list(map(to_graph, records))
        variants = {
            "run again, on the documents in another order": to_graph,
            "fitted again on the same texts": fit_to_graph(**options),
            "copied": copy.deepcopy(to_graph),
            "saved and loaded": reload_to_graph(to_graph),
        }
        for action, variant in variants.items():
            is_unchanged = all(map(_are_graphs_equal, map(variant, records[::-1]), graphs[::-1]))
            _assert_contract(is_unchanged, f"The {output_name} change when the plugin is {action}.")
        batch = TextGraphDataset(records, to_graph, cache=None).collate(range(len(records)))
        is_unchanged = _are_graphs_equal(batch, Batch.from_data_list(graphs))
        _assert_contract(is_unchanged, f"A document's {output_name} depend on the rest of its batch.")


def call_plugin(plugin: DocumentPlugin, to_graph: TextToGraph, record: Record) -> Any:
    """Return the result of `plugin` for `record`, and assert that it does not modify the document."""
    document = to_graph.build_graphs([record]).encoded_windows[0]
    original = list(document.tokens), document.ids.tolist()
    result = plugin(document)
    _assert_contract(
        (document.tokens, document.ids.tolist()) == original, "The plugin modifies the document."
    )
    return result


def _are_graphs_equal(actual: Data, expected: Data) -> bool:
    """Return whether two graphs are equal except for the order of their edges."""
    node_keys = [key for key in expected.to_dict() if not key.startswith("edge_")]
    has_equal_nodes = all(actual[key].tolist() == expected[key].tolist() for key in node_keys)
    return has_equal_nodes and _list_edges(actual) == _list_edges(expected)


def _list_edges(graph: Data) -> list[tuple[Any, ...]]:
    """Return the edges as sorted `(type, source, target, weight, attr)` tuples."""
    weights = graph.edge_weight.tolist() if "edge_weight" in graph else [1.0] * graph.num_edges
    vectors = graph.edge_attr.tolist() if "edge_attr" in graph else [[]] * graph.num_edges
    return sorted(zip(graph.edge_type.tolist(), *graph.edge_index.tolist(), weights, vectors, strict=True))


def _assert_contract(condition: bool, message: str) -> None:
    if not condition:
        raise AssertionError(f"Contract violation: {message}")
