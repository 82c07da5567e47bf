"""The documents of a comparison, and their train/test splits."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn.utils import _safe_indexing

from pyg_textgnn.experiments.fingerprint import compute_digest
from pyg_textgnn.experiments.scorers import Scorer
from pyg_textgnn.graph.span_nodes import get_spans
from pyg_textgnn.labels.evaluation import check_consistent_length
from pyg_textgnn.labels.spans import flatten_span_labels
from pyg_textgnn.text import Record, Tokenizer
from pyg_textgnn.text.deduplication import find_split_groups
from pyg_textgnn.text.records import as_records, contains_pairs
from pyg_textgnn.training import split
from pyg_textgnn.utils.errors import InputError, Option

LabeledTexts = tuple[Iterable[Record], Any]


class Partition:
    """The validated records, labels and optional group ids of the argument `name`."""

    def __init__(self, name: str, pair: LabeledTexts, groups: Iterable[Any] | None = None) -> None:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise InputError(Option(name), " must be a pair: (texts, labels)")
        self.name = name
        self.records = as_records(pair[0])
        labels = pair[1].toarray() if issparse(pair[1]) else pair[1]
        if getattr(labels, "ndim", 1) == 1 and not isinstance(labels, str):
            labels = labels.tolist() if hasattr(labels, "tolist") else list(labels)
        self.labels = labels
        self.groups = split.factorize_groups(groups)
        check_consistent_length(len(self.records), len(labels), "labels")
        if self.groups is not None:
            check_consistent_length(len(self.records), len(self.groups), f"groups for {name}")
        if len(self.records) == 0:
            raise InputError(Option(name), " has no texts")

    def validate_spans(self, tokenizer: Tokenizer) -> None:
        """Check the spans and their label counts now, because an error in a fold would name another row."""
        try:
            flatten_span_labels(self.labels, list(map(len, get_spans(self.records, tokenizer))))
        except InputError as error:
            raise InputError(f"in the {self.name.replace('_', ' ')}, ", *error.args) from None

    def select_rows(self, rows: np.ndarray) -> tuple[list[Record], Any]:
        """Return the records and labels at `rows`. The labels keep their container type."""
        return [self.records[row] for row in rows.tolist()], _safe_indexing(self.labels, rows)


@dataclass
class ExperimentData:
    """The data that all runs of a comparison share.

    Attributes:
        validation_data: The `(records, labels)` to pass to `fit`, if any.
        test: The documents that are scored. In cross-validation this is `train`.
        folds: The number of cross-validation folds, or None if there is a test set.
        near_duplicates: Whether near-duplicates stay in one fold, as exact duplicates do.
    """

    train: Partition
    validation_data: LabeledTexts | None
    test: Partition
    scorer: Scorer
    folds: int | None
    near_duplicates: bool

    @cached_property
    def test_groups(self) -> np.ndarray:
        """A group id for each test document. Documents with equal ids are not independent samples."""
        return compute_group_ids(self.test.records, self.test.groups)

    @cached_property
    def lengths(self) -> np.ndarray:
        """The token count of each test document before any truncation."""
        return Tokenizer().encode(self.test.records).lengths

    @cached_property
    def fingerprint(self) -> str:
        """A digest of all data that a run reads."""
        test = None if self.folds else (self.test.records, self.scorer.y_true)
        pairs = ["pairs"] * contains_pairs(self.train.records)  # The runs of 0.2.0 ignored `text_pair`.
        return compute_digest(
            self.train.records, self.train.labels, self.train.groups, self.validation_data, test, *pairs
        )

    def make_splits(self, seed: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return the `(train_rows, test_rows)` of each fold. Each `seed` gives another fold assignment."""
        if not self.folds:
            return [(np.arange(len(self.train.records)), np.arange(len(self.test.records)))]
        groups = self.test_groups
        if not self.near_duplicates:
            groups = compute_group_ids(self.train.records, self.train.groups, near_duplicates=False)
        splits = make_fold_splits(groups, self.scorer.strata, self.folds, seed)
        if len(splits) < self.folds:
            raise InputError(
                f"there are too few distinct texts or groups for {self.folds} folds: lower ",
                Option("folds"),
                ", or pass ",
                Option("test_data"),
            )
        return splits


def compute_group_ids(
    records: Sequence[Record], groups: np.ndarray | None, near_duplicates: bool = True
) -> np.ndarray:
    """Return an id for each record, equal for duplicates, pairs with a common text, and a group's members."""
    return split.merge_groups(find_split_groups(Tokenizer().encode(records), near_duplicates), groups)


def make_fold_splits(
    groups: np.ndarray, strata: Any, fold_count: int, seed: int
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the `(train_rows, test_rows)` of each non-empty fold of a stratified, grouped k-fold split."""
    fold_ids = split.assign_folds(groups, strata, fold_count, np.random.default_rng(seed))
    return [
        (np.flatnonzero(fold_ids != fold), np.flatnonzero(fold_ids == fold)) for fold in np.unique(fold_ids)
    ]
