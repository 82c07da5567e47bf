"""Tokenization, label encoding and splitting of the training data."""

import json
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from scipy.sparse import coo_array, csr_array

from pyg_textgnn.labels.evaluation import check_consistent_length
from pyg_textgnn.labels.registry import infer_target
from pyg_textgnn.labels.sample_weight import validate_sample_weight
from pyg_textgnn.settings import Settings
from pyg_textgnn.text import Record, TokenizedCorpus, Tokenizer
from pyg_textgnn.text.deduplication import compute_text_ids, find_duplicates, find_split_groups
from pyg_textgnn.text.records import as_records
from pyg_textgnn.training import split
from pyg_textgnn.utils.errors import InputError, format_values

logger = logging.getLogger("pyg_textgnn")


def _encode_json_field(value: Any) -> Any:
    """Convert a record field to JSON types. Other objects become their type name, which is stable."""
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__


class TrainingData:
    """The tokenized documents of one `fit`, their labels, and the validation split.

    Attributes:
        corpus: The documents passed as `texts`, followed by those of `validation_data`.
        train: The rows on which the network trains.
        validation: The rows on which it is validated.
        usable: The rows that any component may train on: `train`, and `validation` if it was held out.
        y: The labels, encoded by `target`.
        sample_weight: The user's weight per document. A document with weight 0 is not in `trainable_rows`.
        weight: The loss weight per document: `sample_weight` times the class weight.
    """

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
        records = as_records(texts)
        text_count = len(records)
        if text_count == 0:
            raise InputError("there are no texts to train on")
        self.seed = settings.random_state or 0
        labels = list(labels) if isinstance(labels, Iterator) else labels
        self.sample_weight = validate_sample_weight(sample_weight, text_count)
        self.target = self._create_target(labels, settings)
        self.y = self.target.encode_known(labels)
        check_consistent_length(text_count, len(self.y), "labels")
        self.trainable_rows = np.flatnonzero(self.sample_weight)
        group_ids = split.factorize_groups(groups)
        if group_ids is not None:
            check_consistent_length(text_count, len(group_ids), "groups")

        self.has_external_validation = validation_data is not None
        if validation_data is not None:
            validation_records, validation_y = self._encode_validation_data(validation_data)
            records = [*records, *validation_records]
            self.y = np.concatenate([self.y, validation_y])
            self.sample_weight = np.append(self.sample_weight, np.ones(len(validation_y)))
        self.weight = self.sample_weight
        if settings.class_weight is not None:
            weight = self.weight * self.target.compute_sample_weights(
                self.y, self.trainable_rows, settings.class_weight
            )
            self.weight = weight / weight[self.trainable_rows].mean()

        self.corpus = self._tokenize(records, tokenizer, cache)
        if not self.corpus.lengths[self.trainable_rows].any():
            raise InputError("every training text is empty")
        corpus = self.corpus.select(slice(text_count))
        self._text_ids, self._duplicate_ids = self._find_duplicates(corpus, settings)
        has_pairs = corpus.pair_starts is not None
        split_ids = (
            find_split_groups(corpus, bool(settings.near_copies)) if has_pairs else self._duplicate_ids
        )
        self._group_ids = split.merge_groups(split_ids, group_ids)
        self._split_by_groups = groups is not None and validation_data is None
        self.train = self.trainable_rows
        self.validation = np.arange(text_count, len(records))
        if validation_data is None:
            validation_mask = split.select_validation_rows(
                self._group_ids[self.trainable_rows],
                self._get_strata(self.trainable_rows),
                self.is_exclusive,
                settings.validation_fraction,
                np.random.default_rng(self.seed),
            )
            self.train = self.trainable_rows[~validation_mask]
            self.validation = self.trainable_rows[validation_mask]

    @property
    def is_exclusive(self) -> bool:
        """Whether each document has exactly one class."""
        return self.target.exclusive

    def _create_target(self, labels: Any, settings: Settings) -> Any:
        merge_spellings = not (settings.keep_labels or settings.legacy_preprocessing)
        target = infer_target(labels, validate=not settings.keep_labels, merge_spellings=merge_spellings)
        target.validate_metric(settings.metric)
        return target

    def _tokenize(
        self, records: Sequence[Record], tokenizer: Tokenizer, cache: Path | None
    ) -> TokenizedCorpus:
        return tokenizer.encode(records, cache)

    def _find_duplicates(self, corpus: TokenizedCorpus, settings: Settings) -> Sequence[np.ndarray]:
        """Return the ids that exact duplicates share, and the ids that near-duplicates share too."""
        return find_duplicates(corpus) if settings.near_copies else [compute_text_ids(corpus)] * 2

    def _encode_validation_data(self, validation_data: Any) -> tuple[Sequence[Record], np.ndarray]:
        if not isinstance(validation_data, tuple | list) or len(validation_data) != 2:
            raise InputError("validation_data must be a pair: (texts, labels)")
        records = as_records(validation_data[0])
        try:
            y = self._encode_validation_labels(validation_data[1])
        except InputError as error:
            raise InputError("in the validation data, ", *error.args) from None
        check_consistent_length(len(records), len(y), "validation labels")
        return records, y

    def _encode_validation_labels(self, labels: Any) -> np.ndarray:
        known = self.target.classes
        y, extended_target = self.target.encode(labels)
        y = self.target.align_classes(y)
        if unseen := extended_target.classes[len(known) :]:
            if self.target.to_indicator_matrix(y).nnz == 0:
                raise InputError(
                    f"no validation label ({format_values(unseen, 3)}) is a training label "
                    f"({format_values(known, 3)}): use the same spelling in both"
                )
            logger.warning("validation labels that training never saw: %s", format_values(unseen))
        return y

    def get_label_matrix(self, indices: np.ndarray) -> Any:
        """Return the `(len(indices), num_classes)` indicator matrix of these documents."""
        return self.target.to_indicator_matrix(self.y[indices])

    def _get_strata(self, indices: np.ndarray) -> csr_array:
        """Return the indicator matrix by which splits of these documents are stratified."""
        return self.get_label_matrix(indices)

    def _get_required_classes(self, indices: np.ndarray) -> csr_array:
        """Return the indicator matrix of the classes that must occur in several folds."""
        return self.get_label_matrix(indices)

    def compute_class_frequencies(self) -> np.ndarray:
        """Return the weighted frequency of each class among the usable documents, smoothed to be positive."""
        return (self.weight[self.trainable_rows] @ self.get_label_matrix(self.trainable_rows) + 0.5) / (
            len(self.trainable_rows) + 1
        )

    def assign_folds(self, indices: np.ndarray, fold_count: int) -> np.ndarray:
        """Assign a fold to each of these usable documents. Duplicates and groups share a fold.

        A group that contains most of a class is divided, so that the class occurs in the other folds.
        """
        group_ids = self._group_ids[indices]
        labels = self._get_required_classes(indices)
        rows, columns = labels.nonzero()
        counts = coo_array(
            (np.ones(len(rows)), (group_ids[rows], columns)), (group_ids.max() + 1, labels.shape[1])
        )
        counts.sum_duplicates()
        dominant = counts.row[counts.data > counts.sum(axis=0)[counts.col] / 2]
        group_ids = np.where(np.isin(group_ids, dominant), -1 - self._duplicate_ids[indices], group_ids)
        return split.assign_folds(
            group_ids, self._get_strata(indices), fold_count, np.random.default_rng([self.seed, fold_count])
        )

    def compute_calibration_weights(self, indices: np.ndarray) -> np.ndarray:
        """Return the weight of each of these held-out documents in calibration."""
        weight = self.weight[indices]
        if not self._split_by_groups or len(indices) == 0:
            return weight
        if self.is_exclusive:  # Correct the shift in class frequencies that a split by groups causes.
            label_matrix = self.get_label_matrix(indices)
            weight = weight * (
                label_matrix
                @ (self.get_label_matrix(self.trainable_rows).sum(axis=0) / label_matrix.sum(axis=0).clip(1))
            )
        # Errors within a group are correlated, so the effective sample size is the number of groups.
        return weight / weight.sum() * len(np.unique(self._group_ids[indices]))

    def compute_digest(self) -> str:
        """Return a digest of the data and the split. Checkpoints store it, so it must stay stable."""
        digest = xxhash.xxh3_128(json.dumps([self.target.classes, self.corpus.words]).encode())
        for record in self.corpus.records:
            digest.update(json.dumps(record, default=_encode_json_field, skipkeys=True).encode())
        for array in (self.corpus.word_ids, self.y, self._group_ids, self.validation):
            digest.update(np.ascontiguousarray(array).data)
        if (self.sample_weight != 1).any():
            digest.update(self.sample_weight.data)
        return digest.hexdigest()

    def log_summary(self, mark_fields: Sequence[str] = ()) -> None:
        """Log statistics of the data. Equal texts that differ in `mark_fields` do not count as duplicates."""
        lengths = self.corpus.lengths[self.trainable_rows]
        y = self.y[self.trainable_rows]
        self._log_labels(f"{len(self.train):,} to train on and {len(self.validation):,} to validate on")
        logger.info(
            f"{lengths.sum():,} tokens: median {np.median(lengths):,.0f} per document, "
            f"longest {lengths.max():,}, {(lengths == 0).sum():,} empty"
        )
        exact = self._text_ids[self.trainable_rows]
        near_duplicate_count = len(np.unique(exact)) - len(
            np.unique(self._duplicate_ids[self.trainable_rows])
        )
        records = [record if isinstance(record, Mapping) else {} for record in self.corpus.records]
        mark_values = (str([records[row].get(name) for name in mark_fields]) for row in self.trainable_rows)
        example_ids = split.factorize_values(zip(exact.tolist(), mark_values, strict=True))
        first = np.unique(example_ids, return_index=True)[1]
        conflicts = np.unique(example_ids[(y != y[first[example_ids]]).reshape(len(y), -1).any(axis=1)])
        logger.info(
            f"{len(y) - len(first):,} duplicate texts, {len(conflicts):,} with conflicting labels; "
            f"{near_duplicate_count:,} near-duplicates"
        )
        if self.has_external_validation:
            log_overlap(self.corpus, len(self._text_ids), "validation")

    def _log_labels(self, split_summary: str) -> None:
        class_sizes = self.get_label_matrix(self.trainable_rows).sum(axis=0)
        logger.info(
            f"{len(self.trainable_rows):,} documents in {len(class_sizes):,} classes "
            f"of {class_sizes.min():,} to {class_sizes.max():,}; {split_summary}"
        )
        logger.info("classes: %s", format_values(self.target.classes))


def log_overlap(corpus: TokenizedCorpus, num_training: int, name: str) -> None:
    """Log how many documents of the split `name` duplicate one of the first `num_training` in `corpus`."""
    exact, near = (np.isin(ids[num_training:], ids[:num_training]).sum() for ids in find_duplicates(corpus))
    logger.log(
        logging.WARNING if near else logging.INFO,
        f"{exact:,} of {len(corpus) - num_training:,} {name} texts also occur in training, "
        f"and {near - exact:,} more are near-duplicates of a training text",
    )
