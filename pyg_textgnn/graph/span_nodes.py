"""The spans to label: their offsets, their tokens, and the graph attributes that describe their nodes."""

import logging
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple, Self, cast
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch_geometric.data import Batch, Data

from pyg_textgnn.graph.collation import BatchTransform, CorpusGraphs
from pyg_textgnn.graph.dataset import TextGraphDataset
from pyg_textgnn.graph.spans import (
    SpanUsage,
    SpanValidator,
    find_token_ranges,
    is_list,
    read_field,
    split_span,
    to_integer_rows,
    validate_spans,
)
from pyg_textgnn.graph.text_to_graph import TextToGraph
from pyg_textgnn.text import Record, TokenizedCorpus, Tokenizer
from pyg_textgnn.text.corpus import Indices, as_index
from pyg_textgnn.text.records import as_records, is_null, read_second_text
from pyg_textgnn.utils.arrays import concatenate_ranges
from pyg_textgnn.utils.errors import InputError, Option

logger = logging.getLogger("pyg_textgnn")

_SPANS_EXAMPLE = "[[start, end], ...]"


def get_spans(records: Iterable[Record], tokenizer: Tokenizer | None = None) -> list[np.ndarray]:
    """Return each record's `spans`, or its sentences if it has no such field.

    Args:
        records: Strings, or mappings with `"text"` and optionally `"spans"`.
        tokenizer: Determines the sentences. Its truncation does not apply.

    Returns:
        For each record, character offsets of shape `[num_spans, 2]`.

    Raises:
        InputError: If a record is invalid, or a span is empty or outside its text. The message names the row.
    """
    tokenizer = _disable_truncation(tokenizer or Tokenizer())
    spans = []
    for row, record in enumerate(as_records(records)):
        try:
            spans.append(_read_spans(record, tokenizer))
        except InputError as error:
            raise InputError(f"Row {row} (counting from 0): ", *error.args) from None
    return spans


def attach_spans(records: Iterable[Record], tokenizer: Tokenizer) -> list[dict[str, Any]]:
    """Return copies of `records` whose `spans` are the validated arrays from :func:`get_spans`."""
    records = as_records(records)
    return [
        {**(record if isinstance(record, Mapping) else {"text": record}), "spans": spans}
        for record, spans in zip(records, get_spans(records, tokenizer), strict=True)
    ]


def _disable_truncation(tokenizer: Tokenizer) -> Tokenizer:
    return Tokenizer.from_state(tokenizer.get_state() | {"max_tokens": None}, tokenizer.split)


def _read_spans(record: Record, tokenizer: Tokenizer) -> np.ndarray:
    fields = record if isinstance(record, Mapping) else {}
    if tokenizer.pairs != "ignore" and fields and read_second_text(fields):
        raise InputError(
            'The record has "text_pair", but span labels apply to one text: append it to "text", or set ',
            Option("text_pairs", False),
        )
    spans = fields.get("spans")
    if is_null(spans):
        document = tokenizer(record)
        ptr = document.sentence_ptr
        spans = np.stack([document.offsets[ptr[:-1], 0], document.offsets[ptr[1:] - 1, 1]], axis=1)
        return spans[spans[:, 0] < spans[:, 1]]  # The placeholder token of an empty text is no sentence.
    document = tokenizer.build_document(record, [])
    if not (isinstance(spans, np.ndarray) and spans.dtype == np.int64 and spans.shape[1:] == (2,)):
        spans = read_field(document, "spans", _SPANS_EXAMPLE)
        spans = [split_span(span)[0] for span in spans] if is_list(spans) else spans
        spans = to_integer_rows(spans, 2, f'"spans" must be {_SPANS_EXAMPLE}')
    validate_spans(spans, document.text)
    return spans


class SpanTable(NamedTuple):
    """All spans of a tokenized corpus, in the order of the input.

    Attributes:
        ptr: Record `i` has the spans `ptr[i]:ptr[i + 1]`.
        offsets: The character offsets, of shape `[num_spans, 2]`.
        first: The index of each span's first token in its document.
        lengths: The number of tokens that each span overlaps, which may be 0.
    """

    ptr: np.ndarray
    offsets: np.ndarray
    first: np.ndarray
    lengths: np.ndarray

    def get_span_ids(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the concatenated span indices of the records `rows`, and each record's span count."""
        counts = self.ptr[rows + 1] - self.ptr[rows]
        return concatenate_ranges(self.ptr[rows], counts), counts


_tables: WeakKeyDictionary[TokenizedCorpus, SpanTable] = WeakKeyDictionary()


def _align_spans(corpus: TokenizedCorpus) -> SpanTable:
    """Return the table of the complete `corpus`."""
    spans = get_spans(corpus.records, corpus.tokenizer)
    validator = SpanValidator()
    ranges = [np.zeros((2, 0), np.int64)]
    for row, offsets in enumerate(spans):
        document = corpus.get_document(row)
        first, stop = find_token_ranges(document, offsets)
        ranges.append(np.stack([first, (stop - first).clip(min=0)]))
        usage = SpanUsage(offsets, np.flatnonzero(stop > first))
        validator.add_usages([usage], document.text, corpus.get_row_number(row))
    empty_count, count = validator.validate_offsets("records")
    if empty_count:
        logger.warning(
            f"{empty_count:,} of {count:,} spans overlap no token, because they are blank or truncated: "
            "their labels depend only on their position and on the other spans"
        )
    offsets = np.concatenate([np.zeros((0, 2), np.int64), *spans])
    return SpanTable(np.cumsum([0, *map(len, spans)]), offsets, *np.concatenate(ranges, axis=1))


class SpanCorpus(TokenizedCorpus):
    """A view with one entry per span, on which target encodings and the linear model work as on documents.

    Attributes:
        table: All spans of all records.
        span_ids: The index in `table` of each entry. Selections must keep them in ascending order.
    """

    table: SpanTable
    span_ids: np.ndarray
    _base: TokenizedCorpus

    @classmethod
    def from_documents(cls, documents: TokenizedCorpus) -> Self:
        """Return the view of all spans of `documents`. Each corpus is aligned with its spans only once."""
        base = documents._base or documents
        if base not in _tables:
            _tables[base] = _align_spans(base)
        view = cls.__new__(cls)
        view.table = _tables[base]
        view.span_ids, counts = view.table.get_span_ids(documents.rows)
        vars(view).update(vars(base.select(documents.rows.repeat(counts))))
        view.starts = view.starts + view.table.first[view.span_ids]
        view.lengths = view.table.lengths[view.span_ids]
        return view

    def select(self, indices: Indices) -> "SpanCorpus":
        view = cast(SpanCorpus, super().select(indices))
        view.span_ids = self.span_ids[as_index(indices)]
        return view

    def remove_overlap(self) -> TokenizedCorpus:
        """Return the spans' documents, which contain each token once however the spans overlap."""
        return self.get_documents()[0]

    def get_all_documents(self) -> TokenizedCorpus:
        """Return the documents of all records, which `rows` indexes."""
        return self._base

    def get_documents(self) -> tuple[TokenizedCorpus, np.ndarray]:
        """Return the documents that have a span in this view, and `ptr`, the first entry of each."""
        rows, starts = np.unique(self.rows, return_index=True)
        return self._base.select(rows), np.append(starts, len(self))

    def include_preceding_tokens(self) -> "SpanCorpus":
        """Return a view in which each span starts one token earlier, unless it starts its document."""
        view = self.select(slice(None))
        shift = (self.table.first[self.span_ids] > 0) & (self.lengths > 0)
        view.starts, view.lengths = view.starts - shift, view.lengths + shift
        return view


class SpanNodes:
    """Adds a document's spans to its graph. For S spans in reading order, the attributes are:

    - `span_node_index`: the word nodes of each span, each time followed by the document's PASSAGE node.
    - `span_size` of shape `[S]`: each span's number of entries in `span_node_index`.
    - `span_attr` of shape `[S, 5]`: each span's position, length and distance to the last.
    - `span_shift` of shape `[S]`: span `i` of the input is span `i + span_shift[i]` in reading order. Unlike
      an index, this stays valid when PyG concatenates graphs.
    """

    def make_batch_transform(self, graphs: CorpusGraphs) -> BatchTransform:
        return partial(_add_span_nodes, SpanCorpus.from_documents(graphs.corpus).table, graphs.corpus.rows)


def _add_span_nodes(table: SpanTable, rows: np.ndarray, batch: Data, documents: np.ndarray) -> None:
    span_ids, counts = table.get_span_ids(rows[documents])
    document = np.arange(len(documents)).repeat(counts)
    order = np.lexsort([*table.offsets[span_ids].T[::-1], document])
    first, lengths = table.first[span_ids[order]], table.lengths[span_ids[order]]
    ptr = batch.ptr.numpy()
    nodes = concatenate_ranges(ptr[document] + first, lengths + 1)
    nodes[(lengths + 1).cumsum() - 1] = ptr[document + 1] - 1

    index = concatenate_ranges(0 * counts, counts)
    remaining = counts[document] - 1 - index
    gap = (first - np.roll(first + lengths, 1) * (index > 0)).clip(min=0)
    logs = np.log1p([index, remaining, lengths, gap]).clip(max=7) / 2 - 1
    relative = (index - remaining) / counts[document]
    batch.span_node_index = torch.from_numpy(nodes)
    batch.span_size = torch.from_numpy(lengths + 1)
    batch.span_attr = torch.from_numpy(np.stack([*logs, relative], axis=1, dtype=np.float32))
    batch.span_shift = torch.from_numpy(order.argsort() - np.arange(len(order)))


class SpanGraphDataset(TextGraphDataset):
    """A :class:`TextGraphDataset` whose `y` has one entry per span, and -1 for a span without a label.

    Args:
        documents: The tokenized records.
        to_graph: A converter whose `sources` include :class:`SpanNodes`.
        y: The class index of every span in the :class:`SpanTable` of the corpus, or None.
        folds: As for :class:`TextGraphDataset`.
    """

    def __init__(
        self, documents: TokenizedCorpus, to_graph: TextToGraph, y: np.ndarray | None, folds: Any = None
    ) -> None:
        super().__init__(documents, to_graph, cache=documents.cache, folds=folds)
        self._table = SpanCorpus.from_documents(documents).table
        self._span_y = y

    @property
    def y(self) -> torch.Tensor | None:
        """The targets of the spans of all documents, concatenated, or None."""
        return None if self._span_y is None else torch.from_numpy(self._span_y[self.get_span_ids(self._rows)])

    def get_span_ids(self, rows: np.ndarray) -> np.ndarray:
        """Return the indices in the :class:`SpanTable` of the spans of the documents `rows`."""
        return self._table.get_span_ids(self._graphs.corpus.rows[rows])[0]

    def make_collator(self, span_ids: np.ndarray) -> Callable[[np.ndarray], Batch]:
        """Return a `collate` whose batches contain all spans, but have outputs only for `span_ids`."""
        is_selected = np.zeros(len(self._table.first), bool)
        is_selected[span_ids] = True

        def collate(indices: np.ndarray) -> Batch:
            batch = self.collate(indices)
            selected = np.flatnonzero(is_selected[self.get_span_ids(self._rows[indices])])
            shift = batch.span_shift.numpy()[selected] + selected - np.arange(len(selected))
            batch.span_shift = torch.from_numpy(shift)
            return batch

        return collate

    def _collate_rows(self, rows: np.ndarray) -> Batch:
        batch = super()._collate_rows(rows)
        if self._span_y is not None:
            batch.y = torch.from_numpy(self._span_y[self.get_span_ids(rows)])
        return batch
