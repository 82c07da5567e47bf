"""The parts of a comparison that depend on the task: metrics, strata and stored predictions."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from pyg_textgnn.estimators import TextClassifier, TextEstimator
from pyg_textgnn.experiments.runs import FULL_MODEL, Run
from pyg_textgnn.labels.evaluation import Evaluation
from pyg_textgnn.labels.metrics import METRICS, ClassCounts
from pyg_textgnn.labels.parsing import to_label_list
from pyg_textgnn.labels.registry import infer_target, load_target
from pyg_textgnn.labels.regression import REGRESSION_METRICS, RegressionTarget
from pyg_textgnn.labels.spans import flatten_span_labels
from pyg_textgnn.utils.arrays import concatenate_ranges
from pyg_textgnn.utils.errors import InputError, Option, format_values
from pyg_textgnn.visualization.plots import METRIC_NAMES

logger = logging.getLogger("pyg_textgnn")

Rows = np.ndarray | slice

QUANTILE_COUNT = 10
# The metrics that are also a value of the estimators' setting `metric`.
TUNABLE_METRICS = ("accuracy", "micro_f1", "macro_f1", "balanced_accuracy")


class Metric(NamedTuple):
    """A custom metric for :func:`compare`.

    Attributes:
        name: The column header in the report.
        score: A function `score(counts, classes)` that returns a number from 0 to 1, where higher is better.
            `counts` has three arrays of shape `(num_classes,)`, in the order of `classes`: the true positives
            (`found`), the predicted counts (`given`) and the support (`true`). For regression, it is
            `score(y_true, y_pred)` on arrays in the shape of the labels.
    """

    name: str
    score: Callable[[Any, Any], float]


class Scorer(ABC):
    """Encodes predictions and scores them against the test labels.

    Every `rows` argument indexes the test documents, which are the resampling unit. Every `y_pred` argument
    holds the encoded predictions for all test documents.

    Attributes:
        y_true: The encoded test labels. Stored predictions have the same format.
        label_counts: The number of predictions that are scored for each document.
        strata: The sparse `(num_documents, num_strata)` matrix by which folds are stratified.
        encoding: Whatever determines the stored predictions beside the data. It is part of each run's key.
        is_percentage: Whether scores range from 0 to 1, and are reported in percent.
        score_range: The distance between a trivial and a perfect score.
    """

    metric: Metric
    y_true: np.ndarray
    label_counts: np.ndarray
    strata: csr_array
    encoding: list[Any]
    is_percentage = True
    score_range = 1.0

    @abstractmethod
    def predict_parts(self, estimator: Any, texts: list[Any], rows: np.ndarray) -> tuple[dict[str, Any], Any]:
        """Return the encoded predictions of the full model and of each component, and any probabilities."""

    @abstractmethod
    def decode_labels(self, y_pred: np.ndarray) -> Any:
        """Convert predictions to the format of the training labels."""

    @abstractmethod
    def compute_score(self, y_pred: np.ndarray, rows: Rows) -> float:
        """Return the metric on the test documents `rows`."""

    @abstractmethod
    def compute_jackknife_scores(self, y_pred: np.ndarray, rows: Rows, blocks: np.ndarray) -> np.ndarray:
        """Return the leave-one-block-out scores. `blocks` has a block index for each of `rows`."""

    def get_positions(self, rows: np.ndarray) -> np.ndarray:
        """Return the indices in `y_true` of the documents `rows`."""
        return rows

    def merge_folds(self, runs: Sequence[Run], part: str) -> np.ndarray:
        """Return the predictions of `part` for all test documents, from the runs of one seed."""
        y_pred = np.zeros_like(self.y_true)
        for run in runs:
            y_pred[self.get_positions(run.rows)] = run.predictions.get(part, run.predictions[FULL_MODEL])
        return y_pred


class ClassificationScorer(Scorer):
    """`y_true` holds class ids `(num_documents,)`, or a 0/1 matrix `(num_documents, num_classes)`.

    Attributes:
        target: The training classes, followed by the classes that occur only in the test labels.
    """

    def __init__(
        self, train_labels: Any, test_labels: Any, metric: str | Metric | None, merge_spellings: bool = True
    ) -> None:
        train_target = infer_target(train_labels, merge_spellings=merge_spellings)
        is_merged = merge_spellings and train_target.classes != infer_target(train_labels).classes
        self.encoding = train_target.classes if is_merged else []
        self.y_true, self.target = train_target.encode(test_labels)
        self.label_counts = np.ones(len(self.y_true), int)
        self.strata = self.target.to_indicator_matrix(self.y_true)
        if unseen := self.target.classes[len(train_target.classes) :]:
            if self.strata[:, : len(train_target.classes)].nnz == 0:
                raise InputError(
                    f"no test label ({format_values(unseen, 3)}) is a training label "
                    f"({format_values(train_target.classes, 3)}): use the same spelling in both"
                )
            logger.warning(
                "test labels that are absent from training count as errors: %s", format_values(unseen)
            )
        if metric == "weighted_f1":
            metric = Metric(
                "weighted-F1",
                lambda counts, _: float(counts.f1 @ counts.true / max(counts.true.sum(), 1)),
            )
        elif not isinstance(metric, Metric):
            name = self.target.validate_metric(metric)
            metric = Metric(
                name.replace("_f1", "-F1").replace("_", " "), lambda counts, _: METRICS[name](counts)
            )
        self.metric = metric

    def predict_parts(self, estimator: Any, texts: list[Any], rows: np.ndarray) -> tuple[dict[str, Any], Any]:
        if not isinstance(estimator, TextClassifier):
            return {
                FULL_MODEL: self._encode_labels(self._flatten_labels(estimator.predict(texts), rows))
            }, None
        part_scores = estimator.part_scores(texts)
        probabilities = estimator.mix(part_scores)
        predictions = {FULL_MODEL: estimator.decide(probabilities)}
        if len(part_scores) > 1:
            # The ensemble's calibration and thresholds do not apply to a component's raw scores.
            state = estimator.target_.get_state()
            untuned: Any = load_target(
                {name: state[name] for name in state.keys() & {"classes", "form", "at_least_one"}}
            )
            for part, scores in part_scores.items():
                predictions[part] = untuned.decode(untuned.decide(untuned.compute_probabilities(scores)))
        return {part: self._encode_labels(labels) for part, labels in predictions.items()}, probabilities

    def measure_calibration(self, estimator: Any, labels: Any, probabilities: np.ndarray) -> float:
        """Return the calibration error of the `probabilities` from :meth:`predict_parts`."""
        return Evaluation.from_predictions(estimator.target_, labels, probabilities).calibration_error

    def decode_labels(self, y_pred: np.ndarray) -> Any:
        return self.target.decode(y_pred)

    def compute_score(self, y_pred: np.ndarray, rows: Rows) -> float:
        return self.metric.score(
            self.target.count_decisions(y_pred[rows], self.y_true[rows]), self.target.classes
        )

    def compute_jackknife_scores(self, y_pred: np.ndarray, rows: Rows, blocks: np.ndarray) -> np.ndarray:
        membership = csr_array((np.ones(len(blocks)), (blocks, np.arange(len(blocks)))))
        predicted, true = (self.target.to_indicator_matrix(y[rows]) for y in (y_pred, self.y_true))
        block_counts = [
            (membership @ matrix).toarray() for matrix in (predicted.multiply(true), predicted, true)
        ]
        remaining = map(ClassCounts, *(counts.sum(axis=0) - counts for counts in block_counts))
        return np.array([self.metric.score(counts, self.target.classes) for counts in remaining])

    def _flatten_labels(self, labels: Any, rows: np.ndarray) -> Any:
        return labels

    def _encode_labels(self, labels: Any) -> np.ndarray:
        if getattr(labels, "ndim", 1) == 2:  # A predicted matrix has no columns for test-only classes.
            return self.target.align_classes(labels.astype(np.int8))
        return self.target.encode_known(labels)


class SpanScorer(ClassificationScorer):
    """`y_true` holds a class id for each span of each document, or -1 for an unlabelled span."""

    def __init__(
        self, train_labels: Any, test_labels: Any, metric: str | Metric | None, merge_spellings: bool = True
    ) -> None:
        labels, is_labelled = _flatten_spans(test_labels)
        super().__init__(_flatten_spans(train_labels)[0], labels, metric, merge_spellings)
        self.encoding = ["spans", *self.encoding]
        self.span_counts = np.array(list(map(len, to_label_list(test_labels))))
        self.starts = self.span_counts.cumsum() - self.span_counts
        documents = np.arange(len(self.starts)).repeat(self.span_counts)[is_labelled]
        self.label_counts = np.bincount(documents, minlength=len(self.starts))
        shape = len(self.starts), len(self.target.classes)
        self.strata = csr_array((np.ones(len(labels)), (documents, self.y_true)), shape).sign()
        class_ids, self.y_true = self.y_true, np.full(len(is_labelled), -1)
        self.y_true[is_labelled] = class_ids

    def measure_calibration(self, estimator: Any, labels: Any, probabilities: np.ndarray) -> float:
        labels, is_labelled = _flatten_spans(labels)
        return super().measure_calibration(estimator, labels, probabilities[is_labelled])

    def decode_labels(self, y_pred: np.ndarray) -> list[list[Any]]:
        labels = self.target.decode(y_pred).tolist()
        return [labels[start:stop] for start, stop in pairwise([*self.starts, len(labels)])]

    def compute_score(self, y_pred: np.ndarray, rows: Rows) -> float:
        return super().compute_score(y_pred, self._get_labelled_positions(rows))

    def compute_jackknife_scores(self, y_pred: np.ndarray, rows: Rows, blocks: np.ndarray) -> np.ndarray:
        """A document's spans are left out together."""
        span_blocks = blocks.repeat(self.label_counts[rows])
        return super().compute_jackknife_scores(y_pred, self._get_labelled_positions(rows), span_blocks)

    def get_positions(self, rows: Rows) -> np.ndarray:
        return concatenate_ranges(self.starts[rows], self.span_counts[rows])

    def _get_labelled_positions(self, rows: Rows) -> np.ndarray:
        positions = self.get_positions(rows)
        return positions[self.y_true[positions] >= 0]

    def _flatten_labels(self, labels: Any, rows: np.ndarray) -> list[Any]:
        return flatten_span_labels(labels, self.span_counts[rows])[0]


class RegressionScorer(Scorer):
    """`y_true` holds scores `(num_documents, num_targets)`.

    A built-in metric is the mean over the targets.
    """

    is_percentage = False

    def __init__(
        self, train_labels: Any, test_labels: Any, metric: str | Metric | None, merge_spellings: bool = True
    ) -> None:
        self.target = RegressionTarget.from_labels(train_labels)
        self.y_true = self.target.parse_labels(test_labels)
        self.label_counts = np.ones(len(self.y_true), int)
        self.strata = make_quantile_strata(self.target.standardize(self.y_true))
        self.is_rounded = metric == "kappa"
        self.encoding = ["rounded scores" if self.is_rounded else "scores"]
        if self.is_rounded and not all(self.target.levels):
            raise InputError(
                Option("metric", "kappa"), " requires scores on a discrete scale, such as 1 to 5"
            )
        if not isinstance(metric, Metric):
            if (name := metric or "r2") not in REGRESSION_METRICS:
                choices = " or ".join(REGRESSION_METRICS)
                raise InputError(Option("metric"), f" must be {choices} for regression, not {name}")
            metric = Metric(METRIC_NAMES[name], partial(_average_over_targets, REGRESSION_METRICS[name]))
        self.metric = metric
        baseline = np.broadcast_to(self.y_true.mean(axis=0), self.y_true.shape)
        perfect, trivial = (self.compute_score(y, slice(None)) for y in (self.y_true, baseline))
        self.score_range = abs(perfect - trivial) or 1.0

    def predict_parts(self, estimator: Any, texts: list[Any], rows: np.ndarray) -> tuple[dict[str, Any], Any]:
        parts = estimator.part_scores(texts) if isinstance(estimator, TextEstimator) else {}
        scores = estimator.mix(parts) if parts else estimator.predict(texts)
        if self.is_rounded and hasattr(estimator, "decide"):
            scores = estimator.decide(scores)
        predictions = {FULL_MODEL: scores} | (parts if len(parts) > 1 else {})
        encoded = {part: self.target.parse_labels(scores) for part, scores in predictions.items()}
        # Without a tuned rule, a prediction is rounded to the nearest level.
        return {part: self.target.decide(y) if self.is_rounded else y for part, y in encoded.items()}, None

    def decode_labels(self, y_pred: np.ndarray) -> np.ndarray:
        return self.target.format_scores(y_pred)

    def compute_score(self, y_pred: np.ndarray, rows: Rows) -> float:
        return float(
            self.metric.score(self.decode_labels(self.y_true[rows]), self.decode_labels(y_pred[rows]))
        )

    def compute_jackknife_scores(self, y_pred: np.ndarray, rows: Rows, blocks: np.ndarray) -> np.ndarray:
        rows = np.arange(len(y_pred))[rows]
        return np.array([self.compute_score(y_pred, rows[blocks != block]) for block in np.unique(blocks)])


def make_quantile_strata(z_scores: np.ndarray) -> csr_array:
    """Return the decile of each row's mean of `z_scores` `(documents, targets)`, as indicators."""
    rows = np.arange(len(z_scores))
    deciles = z_scores.mean(axis=1).argsort(kind="stable").argsort() * QUANTILE_COUNT // len(rows)
    return csr_array((np.ones(len(rows)), (rows, deciles)))


def _average_over_targets(
    compute_metric: Callable[..., float], y_true: np.ndarray, y_pred: np.ndarray
) -> float:
    """An undefined correlation, as for constant predictions, counts as 0."""
    true, predicted = (y.reshape(len(y), -1).T for y in (y_true, y_pred))
    return float(np.nan_to_num(list(map(compute_metric, true, predicted))).mean())


def _flatten_spans(labels: Any) -> tuple[list[Any], np.ndarray]:
    return flatten_span_labels(labels, list(map(len, to_label_list(labels))))


SCORERS: dict[str, Callable[..., Scorer]] = {
    "classification": ClassificationScorer,
    "regression": RegressionScorer,
    "spans": SpanScorer,
}
