"""A PyG dataset of document graphs."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch_geometric.data import Batch, Data, Dataset
from torch_geometric.transforms import Compose

from pyg_textgnn.graph.collation import unbatch_graph
from pyg_textgnn.graph.text_to_graph import TextToGraph
from pyg_textgnn.text import Record, TokenizedCorpus
from pyg_textgnn.text.corpus import Indices, as_index
from pyg_textgnn.text.records import MIN_CACHED_CHARACTERS, as_records, get_text_sizes
from pyg_textgnn.utils.cache import get_cache_root
from pyg_textgnn.utils.errors import InputError


class TextGraphDataset(Dataset):
    """A dataset with one graph per record. Batch it with PyG's `DataLoader`, or faster with :meth:`collate`.

    Args:
        records: Texts, mappings, or a `TokenizedCorpus`.
        to_graph: A fitted :class:`TextToGraph`.
        y: The targets: class indices of shape `[num_records]`, or numbers of shape `[num_records, k]`.
        cache: A directory for memory-mapped tokens and edges, which later and concurrent jobs reuse while
            the records, settings and code are unchanged. None keeps them in memory. `"auto"` uses the
            user's cache directory from 100 million characters up, or the cache of a `TokenizedCorpus`.
        transform: A PyG transform, applied to a document's graph on each access.
        folds: For training documents, the target encoding fold of each record, counted from 0. A graph's
            attribute `fold` is `1 + folds[i]`: the index of the table that excludes its fold.

    Raises:
        InputError: If a record is invalid, or `y` or `folds` lacks a numeric entry for each record. On
            access, if `transform` corrupts `edge_type`.
    """

    def __init__(
        self,
        records: Iterable[Record] | TokenizedCorpus,
        to_graph: TextToGraph,
        y: Any = None,
        cache: str | Path | None = "auto",
        transform: Callable[[Data], Data] | None = None,
        *,
        folds: np.ndarray | None = None,
    ) -> None:
        super().__init__(transform=transform)
        records = records if isinstance(records, TokenizedCorpus) else as_records(records)
        if cache == "auto" and isinstance(records, TokenizedCorpus):
            cache = records.cache
        elif cache == "auto" and not isinstance(records, TokenizedCorpus):
            cache = (
                get_cache_root() / "graphs"
                if get_text_sizes(records).sum() >= MIN_CACHED_CHARACTERS
                else None
            )
        self.to_graph = to_graph
        self._y = None if y is None else _to_document_tensor(y, "y", len(records))
        self._folds = None if folds is None else _to_document_tensor(folds, "folds", len(records))
        self._graphs = to_graph.build_graphs(records, None if cache is None else Path(cache).expanduser())
        self._add_features = to_graph.make_batch_transform(self._graphs)
        self._rows = np.arange(len(records))  # The documents of this subset.
        self._node_counts: np.ndarray | None = None

    @property
    def corpus(self) -> TokenizedCorpus:
        """The complete tokenized documents."""
        return self._graphs.corpus if self._indices is None else self._graphs.corpus.select(self._rows)

    @property
    def windows(self) -> TokenizedCorpus:
        """The windows of the documents in node order, or the documents if there are no windows."""
        return self._graphs.windows.select(self._graphs.get_window_indices(self._rows))

    @property
    def y(self) -> torch.Tensor | None:
        """The targets of the documents, or None."""
        return self._y if self._y is None or self._indices is None else self._y[self._rows]

    @property
    def num_nodes(self) -> np.ndarray:
        """The number of nodes of each document, summed over its windows, of shape `[num_documents]`."""
        if self._node_counts is None:
            self._node_counts = self._graphs.count_nodes()
        return self._node_counts if self._indices is None else self._node_counts[self._rows]

    def len(self) -> int:
        """Return the number of documents in the complete dataset."""
        return len(self._graphs.corpus)

    def get(self, idx: int) -> Data:
        """Return the graph of document `idx` of the complete dataset, without applying `transform`."""
        return unbatch_graph(self._collate_rows(np.array([range(self.len())[idx]])))

    def __getitem__(self, idx: Any) -> Any:
        if self.transform is not None and not isinstance(idx, slice) and np.ndim(idx) == 0:
            return _apply_transform(self.transform, self.get(self.indices()[idx]))
        return super().__getitem__(idx)

    def collate(self, indices: Indices) -> Batch:
        """Build the batch of some documents, without a loop over them unless there is a `transform`.

        Args:
            indices: The documents, as a sequence of indices, a boolean mask or a slice.

        Returns:
            The `Batch` that PyG's `DataLoader` would build, except for the order of the edges. It also has
            `position` of shape `[num_nodes]`: the index of each word node in `corpus.word_ids`, and -1 for
            virtual nodes.
        """
        rows = self._rows[as_index(indices)]
        if self.transform is None:
            return self._collate_rows(rows)
        graphs = (unbatch_graph(self._collate_rows(row), keep_position=True) for row in rows[:, None])
        return Batch.from_data_list([_apply_transform(self.transform, graph) for graph in graphs])

    def index_select(self, idx: Any) -> "TextGraphDataset":
        """Return the subset `idx`, which shares this dataset's storage."""
        subset = super().index_select(idx)
        subset._rows = np.array(subset.indices(), np.int64)
        return subset

    def _collate_rows(self, rows: np.ndarray) -> Batch:
        batch = self._graphs.collate(rows)
        self._add_features(batch, rows)
        if self._y is not None:
            batch.y = self._y[torch.tensor(rows)]
        if self._folds is not None:
            batch.fold = 1 + self._folds[torch.tensor(rows)]
        return batch


def _apply_transform(transform: Any, graph: Data) -> Data:
    """Apply `transform`, and raise an `InputError` that names it if it corrupts `edge_type`."""
    if type(transform) is Compose:
        for part in transform.transforms:
            graph = _apply_transform(part, graph)
        return graph
    # A transform may modify its argument.
    original = Data(num_nodes=graph.num_nodes)
    original.update({key: graph[key].clone() for key in ("edge_index", "edge_type") if key in graph})
    result = transform(graph)
    if not isinstance(result, Data) or any(
        key not in original or key not in result for key in ("edge_index", "edge_type")
    ):
        return result
    is_from_pyg = type(transform).__module__.startswith("torch_geometric.")
    if result.num_edges != len(result.edge_type):
        problem = f"left {result.num_edges} edges with {len(result.edge_type)} edge types"
    elif is_from_pyg and result.num_nodes > original.num_nodes:
        problem = "adds nodes after PASSAGE, with edge type ids that depend on the document"
    elif (
        result.num_nodes == original.num_nodes
        and (is_from_pyg or not torch.equal(result.edge_index, original.edge_index))
        and (changed_count := _count_changed_types(original, result))
    ):
        problem = f"changed the type of {changed_count} edges"
    else:
        return result
    name = getattr(transform, "__name__", type(transform).__name__)
    raise InputError(
        f"The transform {name} {problem}: remove it, or use a transform that updates edge_type together "
        "with edge_index. To add edges, write an edge type."
    )


def _count_changed_types(original: Data, result: Data) -> int:
    """Count the node pairs that are linked in both graphs, but by no common edge type."""
    before, after = (
        set(zip(*graph.edge_index.tolist(), graph.edge_type.tolist(), strict=True))
        for graph in (original, result)
    )
    common_pairs = {edge[:2] for edge in before} & {edge[:2] for edge in after}
    return len(common_pairs - {edge[:2] for edge in before & after})


def _to_document_tensor(values: Any, name: str, document_count: int) -> torch.Tensor:
    if not isinstance(values, torch.Tensor):
        array = np.array(values)
        if array.dtype.kind not in "biuf":
            raise InputError(f"{name} must be numeric: convert labels to indices, as LabelEncoder does.")
        # The dtypes that torch's losses expect.
        values = torch.from_numpy(array.astype(np.float32 if array.dtype.kind == "f" else np.int64))
    if values.shape[:1] != (document_count,):
        raise InputError(
            f"{name} must have {document_count} entries, one per document, not shape {tuple(values.shape)}."
        )
    return values
