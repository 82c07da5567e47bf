"""Training data whose rows are labelled spans."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pyg_textgnn.graph.span_nodes import SpanCorpus, attach_spans
from pyg_textgnn.labels.evaluation import check_consistent_length
from pyg_textgnn.labels.sample_weight import validate_sample_weight
from pyg_textgnn.labels.spans import flatten_span_labels
from pyg_textgnn.settings import Settings
from pyg_textgnn.text import Record, TokenizedCorpus, Tokenizer
from pyg_textgnn.training import split
from pyg_textgnn.training.data import TrainingData, log_overlap
from pyg_textgnn.utils.errors import InputError, format_values

logger = logging.getLogger("pyg_textgnn")


class SpanTrainingData(TrainingData):
    """Has one row for each labelled span. The spans of a document stay on one side of every split.

    The arguments are those of :class:`TrainingData`, with a list of labels for each text.
    """

    corpus: SpanCorpus

    def __init__(
        self,
        texts: Iterable[Record],
        labels: Any,
        validation_data: tuple[Iterable[Record], Any] | None,
        groups: Iterable[Any] | None,
        sample_weight: Any,
        tokenizer: Tokenizer,
        cache: Path | None,
        settings: Settings,
    ) -> None:
        records, labels, is_labelled, rows = _read_labelled_spans(texts, labels, tokenizer)
        self._document_count = len(records)
        weight = validate_sample_weight(sample_weight, len(records))[rows]
        if (group_ids := split.factorize_groups(groups)) is not None:
            check_consistent_length(len(records), len(group_ids), "groups")
            group_ids = group_ids[rows]
        span_records = [records[row] for row in rows]
        if isinstance(validation_data, tuple | list) and len(validation_data) == 2:
            try:
                others, other_labels, mask, rows = _read_labelled_spans(*validation_data, tokenizer)
            except InputError as error:
                raise InputError("in the validation data, ", *error.args) from None
            validation_data = [others[row] for row in rows], other_labels
            records, is_labelled = records + others, np.append(is_labelled, mask)
        self.corpus = SpanCorpus.from_documents(tokenizer.encode(records, cache)).select(is_labelled)
        super().__init__(span_records, labels, validation_data, group_ids, weight, tokenizer, cache, settings)

    def _tokenize(self, records: Sequence[Record], tokenizer: Tokenizer, cache: Path | None) -> SpanCorpus:
        return self.corpus

    def _find_duplicates(self, corpus: TokenizedCorpus, settings: Settings) -> Any:
        """Compare whole documents: equal spans, such as a common heading, must not join their documents."""
        documents, ptr = self.corpus.select(slice(len(corpus))).get_documents()
        return [ids.repeat(np.diff(ptr)) for ids in super()._find_duplicates(documents, settings)]

    def log_summary(self, mark_fields: Sequence[str] = ()) -> None:
        documents, _ = self.corpus.select(self.trainable_rows).get_documents()
        logger.info(
            f"{len(self.trainable_rows):,} labelled spans in {len(documents):,} documents of "
            f"{documents.lengths.sum():,} tokens; {len(self.train):,} spans to train on and "
            f"{len(self.validation):,} to validate on"
        )
        logger.info("classes: %s", format_values(self.target.classes))
        if self.has_external_validation:
            log_overlap(self.corpus.get_all_documents(), self._document_count, "validation")


def _read_labelled_spans(
    texts: Iterable[Record], labels: Any, tokenizer: Tokenizer
) -> tuple[list[dict[str, Any]], list[Any], np.ndarray, np.ndarray]:
    """Return the records with `spans`, the results of `flatten_span_labels`, and each label's record."""
    records = attach_spans(texts, tokenizer)
    counts = [len(record["spans"]) for record in records]
    labels, is_labelled = flatten_span_labels(labels, counts)
    if not labels:
        raise InputError("no span has a label" if records else "there are no texts")
    return records, labels, is_labelled, np.arange(len(records)).repeat(counts)[is_labelled]
