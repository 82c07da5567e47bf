"""The linear baselines for classification and for span labels."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import compress, islice
from typing import Any

import numpy as np
from scipy.sparse import csr_matrix
from sklearn.base import ClassifierMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.svm import LinearSVC

from pyg_textgnn.experiments.baselines.features import Sample
from pyg_textgnn.experiments.baselines.linear import LinearBaseline
from pyg_textgnn.graph.span_nodes import get_spans
from pyg_textgnn.graph.spans import find_token_ranges
from pyg_textgnn.labels.metrics import METRICS
from pyg_textgnn.labels.registry import infer_target, load_target
from pyg_textgnn.labels.spans import flatten_span_labels
from pyg_textgnn.text import Record
from pyg_textgnn.text.records import as_records

POSITION_BINS = 10
# The candidate margins for multilabel data. Among equally good ones, the nearest to 0 is chosen.
THRESHOLDS = sorted((step / 10 for step in range(-9, 4)), key=abs)


@dataclass(eq=False, repr=False)
class _OneVsRestSVM(LinearBaseline):
    """One binary SVM per class. Unlike scikit-learn's wrapper, it scores classes that a fold lacks."""

    kind = "svm"

    tokenizer: Callable[[str], list[str]] | None = None
    class_weight: str | Mapping[Any, float] | None = None
    metric: str | None = None
    keep_labels: bool = False

    def _fit_target(self, labels: Any) -> Any:
        self.threshold_ = 0.0  # Kept if there is no validation data.
        target = infer_target(labels, merge_spellings=not self.keep_labels)
        if target.exclusive:
            return target
        # Predict at least one label if every training document has one.
        return load_target(
            target.get_state() | {"at_least_one": bool(target.encode_known(labels).any(axis=1).all())}
        )

    def _get_strata(self, y: np.ndarray) -> Any:
        return self.target_.to_indicator_matrix(y)

    def _compute_weights(self, y: np.ndarray, train_rows: np.ndarray) -> np.ndarray:
        if self.class_weight is None:
            return np.ones(len(y))
        return self.target_.compute_sample_weights(y, train_rows, self.class_weight)

    def _fit_weights(self, x: csr_matrix, y: np.ndarray, weight: np.ndarray, c: float) -> tuple[Any, Any]:
        indicators = self._get_strata(y).toarray().T
        weights = np.zeros((x.shape[1], len(indicators)), np.float32)
        bias = np.where(indicators.all(axis=1), 10.0, -10.0)  # For a class with a constant indicator.
        for label in np.flatnonzero(indicators.any(axis=1) & ~indicators.all(axis=1)):
            with warnings.catch_warnings(category=ConvergenceWarning, action="ignore"):
                svm = LinearSVC(C=c, tol=0.01, random_state=0).fit(x, indicators[label], weight)
            weights[:, label] = svm.coef_[0]
            bias[label] = svm.intercept_[0]
        return weights, bias

    def _decide_classes(self, outputs: np.ndarray, threshold: float | None = None) -> np.ndarray:
        margins = outputs - (self.threshold_ if threshold is None else threshold)
        return self.target_.decide(self.target_.compute_probabilities(margins))

    def _tune_threshold(self, outputs: np.ndarray, y: np.ndarray) -> tuple[float, float]:
        """Return the margin above which a label applies, chosen by the metric, and that metric's value."""
        metric = METRICS[self.target_.validate_metric(self.metric)]
        scores = {
            threshold: metric(self.target_.count_decisions(self._decide_classes(outputs, threshold), y))
            for threshold in ([0.0] if self.target_.exclusive else THRESHOLDS)
        }
        return max(scores.items(), key=lambda item: item[1])

    def _score_outputs(self, outputs: np.ndarray, y: np.ndarray) -> float:
        return self._tune_threshold(outputs, y)[1]

    def _finish_validation(self, outputs: np.ndarray, y: np.ndarray) -> float:
        self.threshold_ = self._tune_threshold(outputs, y)[0]
        return self.target_.score(self._decide_classes(outputs), y)


@dataclass(eq=False, repr=False)
class TfidfSVM(ClassifierMixin, _OneVsRestSVM):
    """A linear SVM on the TF-IDF features of a text or a text pair.

    Args:
        tokenizer: A custom function from a text to its tokens.
        class_weight: `"balanced"`, or a weight for each class.
        metric: The metric by which the hyperparameters are selected.
        keep_labels: Whether different spellings of a label stay separate classes.
        max_tokens: The maximum number of tokens to read from each document.
        keep: Whether truncation keeps the `"head"` or the `"tail"`.
    """

    task = "classification"

    max_tokens: int | None = None
    keep: str = "head"

    def predict(self, texts: Iterable[Record]) -> Any:
        """Return the predicted labels of `texts`, in the format of the training labels."""
        return self.target_.decode(self._decide_classes(self._compute_outputs(self._make_samples(texts))))


class SpanSVM(_OneVsRestSVM):
    """A linear SVM on the TF-IDF features of a span and its two neighbors, and on its position and length.

    It takes the arguments of :class:`TfidfSVM`, except those for truncation.
    """

    task = "spans"

    def predict(self, texts: Iterable[Record]) -> list[list[Any]]:
        """Return a list with the predicted label of each span, for each of `texts`."""
        samples, counts = self._make_span_samples(texts)
        labels = iter(self.target_.decode(self._decide_classes(self._compute_outputs(samples))).tolist())
        return [list(islice(labels, count)) for count in counts]

    def _make_labelled_samples(self, texts: Iterable[Record], labels: Any) -> tuple[list[Sample], Any, Any]:
        samples, counts = self._make_span_samples(texts)
        labels, is_labelled = flatten_span_labels(labels, counts)
        return (
            list(compress(samples, is_labelled)),
            labels,
            np.arange(len(counts)).repeat(counts)[is_labelled],
        )

    def _make_span_samples(self, texts: Iterable[Record]) -> tuple[list[Sample], list[int]]:
        """Return the samples of all spans, and the span count of each text."""
        records, tokenizer = as_records(texts), self._create_tokenizer()
        all_spans = get_spans(records, tokenizer)
        samples = []
        for document, spans in zip(map(tokenizer, records), all_spans, strict=True):
            tokens = [
                document.tokens[first:stop]
                for first, stop in zip(*find_token_ranges(document, spans), strict=True)
            ]
            order = np.lexsort(spans.T[::-1])
            lines = ["", *(" ".join(tokens[index]) for index in order), ""]
            for words, rank in zip(tokens, order.argsort().tolist(), strict=True):
                position = [POSITION_BINS * rank // len(spans) == index for index in range(POSITION_BINS)]
                numbers = (*position, rank == 0, rank == len(spans) - 1, np.log1p(len(words)))
                samples.append(Sample((lines[rank + 1], lines[rank], lines[rank + 2]), numbers))
        return samples, list(map(len, all_spans))
