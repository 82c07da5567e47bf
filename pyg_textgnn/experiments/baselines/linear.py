"""The base class of the linear baselines, which selects their hyperparameters on validation data."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import regex
from scipy.sparse import csr_matrix
from sklearn.base import BaseEstimator

from pyg_textgnn.experiments.baselines.features import (
    Features,
    FeatureScaler,
    PairTermCounter,
    Sample,
    TermCounter,
)
from pyg_textgnn.experiments.data import compute_group_ids, make_fold_splits
from pyg_textgnn.text import Record, Tokenizer
from pyg_textgnn.text.records import as_records, contains_pairs
from pyg_textgnn.training.split import factorize_groups
from pyg_textgnn.utils.errors import InputError

# Regular expressions for the terms in a line of tokens. Here and in `c_values`, the first entry wins a tie.
TERM_PATTERNS = {
    "tokens": r"\S+",
    "bare words": r"\w\w+",  # Drops punctuation and single letters, and splits compounds at hyphens.
    "characters": r"\S",  # In Chinese, characters are often more informative than segmented words.
}
NUM_FOLDS = 5
MIN_VALIDATION_SIZE = 1000  # Folds are added until this many documents are held out.


class _Hyperparameters(NamedTuple):
    terms: str
    longest_ngram: int
    c: float = 1.0


class LinearBaseline(BaseEstimator, ABC):
    """A deterministic linear model on sublinear TF-IDF features of the same tokens as the networks.

    `fit` selects the term type, the n-gram range and the inverse regularization strength `C` in turn on
    held-out data, and then refits on all training documents.
    """

    kind: ClassVar[str]
    task: ClassVar[str]
    c_values: ClassVar[tuple[float, ...]] = (1.0, 0.25, 4.0, 16.0)

    tokenizer: Callable[[str], list[str]] | None
    target_: Any

    def fit(
        self,
        texts: Iterable[Record],
        labels: Any,
        validation_data: tuple[Iterable[Record], Any] | None = None,
        groups: Iterable[Any] | None = None,
    ) -> Self:
        """Select the hyperparameters and fit the model.

        Args:
            texts: The training documents.
            labels: Their labels, as for the `fit` of the task's network.
            validation_data: The `(texts, labels)` to select on. The default is cross-validation.
            groups: A group id for each document. A group stays in one fold.

        Returns:
            The fitted estimator.
        """
        records = as_records(texts)
        self.has_pairs_ = contains_pairs(records)
        samples, sample_labels, documents = self._make_labelled_samples(records, labels)
        if not any(any(sample.lines) for sample in samples):
            raise InputError("every training text is empty")
        self.target_ = self._fit_target(sample_labels)
        y = self.target_.encode_known(sample_labels)
        train_rows = np.arange(len(y))
        if validation_data is None:
            group_ids = compute_group_ids(records, factorize_groups(groups))[documents]
            splits = _make_validation_splits(group_ids, self._get_strata(y))
        else:
            more_samples, more_labels, _ = self._make_labelled_samples(*validation_data)
            samples += more_samples
            y = np.concatenate([y, self.target_.encode_known(more_labels)])
            splits = [(train_rows, np.arange(len(train_rows), len(y)))]
        weight = self._compute_weights(y, train_rows)
        held_out_y = y[np.concatenate([train_rows[:0], *(rows for _, rows in splits)])]

        @cache
        def count_terms(terms: str, longest_ngram: int) -> tuple[TermCounter, Features]:
            is_pair = len(samples[0].lines) == 2
            counter = (PairTermCounter if is_pair else TermCounter)(TERM_PATTERNS[terms], longest_ngram)
            return counter, counter.count_terms(samples, len(train_rows))

        def fit_model(candidate: _Hyperparameters, rows: np.ndarray) -> _LinearModel:
            _, features = count_terms(*candidate[:2])
            scaler = FeatureScaler(features, rows)
            x = scaler.transform(features, rows)
            return _LinearModel(scaler, *self._fit_weights(x, y[rows], weight[rows], candidate.c))

        @cache
        def predict_held_out(candidate: _Hyperparameters) -> np.ndarray:
            _, features = count_terms(*candidate[:2])
            return np.concatenate([fit_model(candidate, fit).predict(features, rows) for fit, rows in splits])

        def score_candidate(candidate: _Hyperparameters) -> float:
            return self._score_outputs(predict_held_out(candidate), held_out_y) if splits else 0.0

        # Character unigrams are weak features, so characters start with bigrams.
        term_types = _find_term_types([sample.lines[0] or sample.lines[-1] for sample in samples])
        best = max(
            (_Hyperparameters(terms, 1 + (terms == "characters")) for terms in term_types),
            key=score_candidate,
        )
        best = max((best._replace(longest_ngram=length) for length in (1, 2)), key=score_candidate)
        best = max((best._replace(c=c) for c in self.c_values), key=score_candidate)
        self.settings_ = self.get_params() | {
            f"{self.kind}_{name}": value for name, value in best._asdict().items()
        }
        self.validation_scores_ = (
            {"whole": self._finish_validation(predict_held_out(best), held_out_y)} if splits else {}
        )
        self.counter_, _ = count_terms(*best[:2])
        self.model_ = fit_model(best, train_rows)
        return self

    def _create_tokenizer(self) -> Tokenizer:
        limits = getattr(self, "max_tokens", None), getattr(self, "keep", "head")
        return Tokenizer(*limits, self.tokenizer, pairs="require" if self.has_pairs_ else "reject")

    def _make_samples(self, texts: Iterable[Record]) -> list[Sample]:
        samples = []
        for document in map(self._create_tokenizer(), as_records(texts)):
            sides = document.tokens[: document.pair_start], document.tokens[document.pair_start :]
            numbers = (np.log1p(len(document)),) if self.task == "regression" else ()
            samples.append(Sample(tuple(map(" ".join, sides[: 1 + self.has_pairs_])), numbers))
        return samples

    def _make_labelled_samples(self, texts: Iterable[Record], labels: Any) -> tuple[list[Sample], Any, Any]:
        """Return the samples that have a label, their labels, and the index of each one's document."""
        return self._make_samples(texts), labels, slice(None)

    def _compute_outputs(self, samples: Sequence[Sample]) -> np.ndarray:
        if not samples:
            return np.zeros((0, len(self.target_.classes)))
        return self.model_.predict(self.counter_.count_terms(samples), slice(None))

    def _compute_weights(self, y: np.ndarray, train_rows: np.ndarray) -> np.ndarray:
        return np.ones(len(y))

    @abstractmethod
    def _fit_target(self, labels: Any) -> Any:
        """Return the target of the training `labels`."""

    @abstractmethod
    def _get_strata(self, y: np.ndarray) -> Any:
        """Return the sparse indicator matrix by which the folds are stratified."""

    @abstractmethod
    def _fit_weights(self, x: csr_matrix, y: np.ndarray, weight: np.ndarray, c: float) -> tuple[Any, Any]:
        """Return the weights `(features, outputs)` and the bias `(outputs,)`."""

    @abstractmethod
    def _score_outputs(self, outputs: np.ndarray, y: np.ndarray) -> float:
        """Return the score by which the hyperparameters are selected."""

    @abstractmethod
    def _finish_validation(self, outputs: np.ndarray, y: np.ndarray) -> float:
        """Tune the target on the held-out `outputs` of the selected model, and return the score to report."""


class _LinearModel(NamedTuple):
    scaler: FeatureScaler
    weights: np.ndarray
    bias: np.ndarray

    def predict(self, features: Features, rows: np.ndarray | slice) -> np.ndarray:
        return self.scaler.transform(features, rows) @ self.weights + self.bias


def _find_term_types(lines: list[str]) -> list[str]:
    is_chinese = 2 * sum(bool(regex.search(r"\p{Han}", line)) for line in lines) > len(lines)
    matching = [
        name for name, pattern in TERM_PATTERNS.items() if any(re.search(pattern, line) for line in lines)
    ]
    return [name for name in matching if is_chinese or name != "characters"]


def _make_validation_splits(groups: np.ndarray, strata: Any) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the first cross-validation splits that together hold out `MIN_VALIDATION_SIZE` samples."""
    splits = make_fold_splits(groups, strata, NUM_FOLDS, seed=0)
    count = np.searchsorted(np.cumsum([len(held_out) for _, held_out in splits]), MIN_VALIDATION_SIZE) + 1
    return splits[:count] if len(splits) > 1 else []
