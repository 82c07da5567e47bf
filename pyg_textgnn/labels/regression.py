"""The regression target, and the evaluation of its predictions."""

import math
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.sparse import issparse
from torch import Tensor

from pyg_textgnn.labels.containers import get_column_names
from pyg_textgnn.labels.evaluation import check_consistent_length
from pyg_textgnn.labels.target import Target
from pyg_textgnn.utils.errors import InputError, Option, format_values

__all__ = ["RegressionEvaluation"]

MAX_LEVELS = 101  # A scale from 0 to 100 in steps of 1.
MAX_STRETCH = 2.0  # Uninformative predictions have almost no variance, and matching it would amplify noise.


def parse_scores(labels: Any) -> np.ndarray:
    """Convert regression labels to a float64 array of shape `(documents,)` or `(documents, targets)`.

    Args:
        labels: One number or one sequence of numbers per document. A number may be a string.

    Raises:
        InputError: If a score is not a finite number, or the rows differ in length. The message names the
            row.
    """
    if issparse(labels):
        labels = labels.toarray()
    elif hasattr(labels, "__array__"):
        labels = np.asarray(labels)
    is_iterable = isinstance(labels, Iterable) and getattr(labels, "ndim", 1) > 0
    if isinstance(labels, str | bytes | Mapping | Set) or not is_iterable:
        raise InputError("labels must be a list with one score, or one list of scores, for each text")
    rows: list[np.ndarray] = []
    advice: list[object]
    for index, value in enumerate(labels.tolist() if isinstance(labels, np.ndarray) else labels):
        try:
            row, advice = np.asarray(value, np.float64), [": correct the value, or remove the row"]
        except (TypeError, ValueError, OverflowError):
            row, advice = np.array(np.nan), [". For classes, use ", Option("task", "classification")]
        if row.ndim > 1 or row.size == 0 or not np.isfinite(row).all():
            subject = f"row {index} (counting from 0) has the score {value!r:.60}"
            raise InputError(f"{subject}, but regression requires finite numbers", *advice)
        if rows and row.shape != rows[0].shape:
            raise InputError(
                f"row {index} (counting from 0) has the scores {value!r:.60}, but row 0 has "
                f"{rows[0].tolist()!r:.60}: give each text one score for each target"
            )
        rows.append(row)
    return np.array(rows, np.float64)


def find_levels(scores: np.ndarray) -> list[float] | None:
    """Return the evenly spaced scale on which `scores` `(documents,)` lie, or None if they are continuous."""
    values = np.unique(scores)
    if not 2 <= len(values) <= min(MAX_LEVELS, len(scores) / 2):
        return None
    for step in (np.diff(values).min(), 1.0, 0.5):
        indices = (values - values[0]) / step
        if 1 <= round(indices[-1]) < MAX_LEVELS and np.allclose(indices, indices.round(), 0, 1e-4):
            levels = np.linspace(values[0], values[-1], round(indices[-1]) + 1)
            levels[indices.round().astype(int)] = values  # Exactly the user's values, such as 0.3.
            return levels.tolist()
    return None


@dataclass
class RegressionTarget(Target):
    """Each document has a number for each target. `y` `(documents, targets)` holds standardized scores.

    `form` is `"score"` for labels of shape `(documents,)`, and `"scores"` for `(documents, targets)`.

    Attributes:
        mean: The training mean of each target.
        scale: The training standard deviation of each target.
        levels: The discrete scale of each target, or None for a continuous target.
        stretch: For each target, the factor by which `decide` scales deviations from `mean` before rounding.
    """

    mean: list[float]
    scale: list[float]
    levels: list[list[float] | None]
    stretch: list[float]

    measure = "R²"

    @classmethod
    def from_labels(cls, labels: Any, weight: np.ndarray | None = None) -> Self:
        """Create the target of these training labels. Rows with `weight` 0 are ignored.

        Raises:
            InputError: If the labels fail :func:`parse_scores`, or are all equal.
        """
        scores = parse_scores(labels)
        weight = np.ones(len(scores)) if weight is None else weight
        check_consistent_length(len(weight), len(scores), "labels")
        columns = scores.reshape(len(scores), -1)[weight > 0]
        is_constant = (columns == columns[0]).all(axis=0)
        if is_constant.all():
            raise InputError(f"training needs different scores, but each is {scores[weight > 0][0].tolist()}")
        unit = np.where(is_constant, 1, np.abs(columns).max(axis=0))  # So that no square overflows.
        mean = np.average(columns / unit, axis=0, weights=weight[weight > 0])
        variance = np.average((columns / unit - mean) ** 2, axis=0, weights=weight[weight > 0])
        names = ["score"] if scores.ndim == 1 else get_column_names(labels) or list(range(len(mean)))
        return cls(
            list(names),
            "score" if scores.ndim == 1 else "scores",
            np.where(is_constant, columns[0], mean * unit).tolist(),
            np.where(is_constant, 0, np.sqrt(variance) * unit).tolist(),
            list(map(find_levels, columns.T)),
            [1.0] * len(mean),
        )

    def parse_labels(self, labels: Any) -> np.ndarray:
        """Return `labels` as scores `(documents, targets)`. Named columns are matched to the targets."""
        scores = parse_scores(labels)
        if len(scores) == 0:
            return np.zeros((0, len(self.classes)))
        scores = scores.reshape(len(scores), -1)
        if scores.shape[1] != len(self.classes):
            raise InputError(
                f"this model predicts {len(self.classes)} score(s) per text, but row 0 has {scores.shape[1]}"
            )
        names = get_column_names(labels)
        if not names or len(names) == 1 or self.classes == list(range(len(names))):
            return scores
        if set(names) != set(self.classes):
            expected = format_values(self.classes)
            raise InputError(f"the score columns are {format_values(names)}, but this model's are {expected}")
        return scores[:, list(map(names.index, self.classes))]

    def standardize(self, scores: np.ndarray) -> np.ndarray:
        """Convert `scores` `(documents, targets)` to z-scores, which are 0 for a constant target."""
        return (scores - self.mean) / np.where(self.scale, self.scale, np.inf)

    def encode_known(self, labels: Any) -> np.ndarray:
        # The limit keeps the loss finite for an outlier that the statistics exclude, as with weight 0.
        return self.standardize(self.parse_labels(labels)).clip(-1e6, 1e6).astype(np.float32)

    def decode(self, y: np.ndarray) -> np.ndarray:
        return self.format_scores(np.asarray(y, np.float64) * self.scale + self.mean)

    def format_scores(self, scores: np.ndarray) -> np.ndarray:
        """Return `scores` `(documents, targets)` in the shape of the training labels."""
        return scores[:, 0] if self.form == "score" else scores

    def compute_losses(self, logits: Tensor, y: Tensor, smoothing: float = 0.0) -> Tensor:
        return (logits - y).square().mean(dim=1)

    def compute_initial_bias(self, y: np.ndarray) -> np.ndarray:
        return np.zeros(len(self.classes))

    def score_outputs(self, outputs: np.ndarray, y: np.ndarray, weight: np.ndarray | None = None) -> float:
        outputs = outputs * np.not_equal(self.scale, 0)
        return float(np.mean([compute_r2(*pair, weight) for pair in zip(y.T, outputs.T, strict=True)]))

    def get_output_index(self, label: Any) -> int:
        if isinstance(label, str) and label.isdecimal() and label not in self.classes:
            label = int(label)  # The command line passes strings.
        is_index = label not in self.classes and label in range(len(self.classes))
        return int(label) if is_index else super().get_output_index(label)

    def tune_rounding(self, predictions: np.ndarray, scores: np.ndarray, weight: Any = None) -> Self:
        """Return a copy whose `stretch` gives held-out `predictions` the variance of their true `scores`.

        A conditional mean varies less than the scores. Quadratic kappa is highest when the two vary equally.
        """
        predicted, true = (
            np.diagonal(np.atleast_2d(np.cov(values.T, aweights=weight, ddof=0)))
            for values in (self.standardize(each.reshape(len(each), -1)) for each in (predictions, scores))
        )
        return replace(self, stretch=np.sqrt(true / predicted.clip(1e-12)).clip(1, MAX_STRETCH).tolist())

    def decide(self, predictions: np.ndarray) -> np.ndarray:
        """Round `predictions` to `levels`, after applying `stretch`. Continuous targets are unchanged."""
        columns = np.array(predictions, np.float64).reshape(-1, len(self.classes))
        for column, levels, mean, stretch in zip(
            columns.T, self.levels, self.mean, self.stretch, strict=True
        ):
            if levels is not None:
                thresholds = np.add(levels[:-1], levels[1:]) / 2
                column[:] = np.take(levels, thresholds.searchsorted(mean + stretch * (column - mean)))
        return columns.reshape(np.shape(predictions))


def compute_rmse(y_true: np.ndarray, y_pred: np.ndarray) -> float:
    """Return the root mean squared error."""
    return float(np.sqrt(np.mean((y_true - y_pred) ** 2)))


def compute_mae(y_true: np.ndarray, y_pred: np.ndarray) -> float:
    """Return the mean absolute error."""
    return float(np.abs(y_true - y_pred).mean())


def compute_r2(y_true: np.ndarray, y_pred: np.ndarray, weight: np.ndarray | None = None) -> float:
    """Return R². As in scikit-learn, constant `y_true` gives 1 if it is predicted exactly, and else 0."""
    error = np.average((y_true - y_pred) ** 2, weights=weight)
    shifted = y_true - y_true[0]  # So that equal values have a variance of exactly 0.
    variance = np.average((shifted - np.average(shifted, weights=weight)) ** 2, weights=weight)
    return float(1 - error / variance if variance else error == 0)


def compute_spearman(y_true: np.ndarray, y_pred: np.ndarray) -> float:
    """Return Spearman's rank correlation, or NaN if an argument is constant."""
    from scipy.stats import spearmanr  # Slow to import, and prediction does not need it.

    return float(spearmanr(y_true, y_pred).statistic) if np.ptp(y_true) and np.ptp(y_pred) else math.nan


def compute_kappa(y_true: np.ndarray, y_pred: np.ndarray) -> float:
    """Return Cohen's kappa with quadratic weights for rounded `y_pred`, or NaN if all values are equal."""
    expected_error = y_true.var() + y_pred.var() + (y_true.mean() - y_pred.mean()) ** 2
    return float(1 - np.mean((y_true - y_pred) ** 2) / expected_error) if expected_error else math.nan


# Each takes the true and the predicted scores of one target, of shape `(documents,)`.
REGRESSION_METRICS: dict[str, Callable[[np.ndarray, np.ndarray], float]] = {
    "rmse": compute_rmse,
    "mae": compute_mae,
    "r2": compute_r2,
    "spearman": compute_spearman,
    "kappa": compute_kappa,
}


@dataclass(frozen=True, eq=False)
class RegressionEvaluation:
    """Predicted and true scores. `str()` gives a report.

    Attributes:
        target: The model's target.
        y_true: The true scores, of shape `(documents,)` or `(documents, targets)`.
        y_pred: The predictions, of the same shape.
    """

    target: RegressionTarget
    y_true: np.ndarray
    y_pred: np.ndarray

    @classmethod
    def from_predictions(cls, target: RegressionTarget, labels: Any, predictions: np.ndarray) -> Self:
        """Validate `labels`, and pair them with `predictions`."""
        scores = target.parse_labels(labels)
        check_consistent_length(len(predictions), len(scores), "labels")
        if len(scores) == 0:
            raise InputError("there are no texts to evaluate on")
        return cls(target, target.format_scores(scores), predictions)

    @cached_property
    def metrics(self) -> dict[str, float]:
        """`rmse`, `mae`, `r2`, `spearman` and, if every target has a scale, `kappa`: means over targets."""
        rows = self.per_target()
        names = (name for name in REGRESSION_METRICS if all(name in row for row in rows))
        return {name: float(np.mean([row[name] for row in rows])) for name in names}

    def per_target(self) -> list[dict[str, Any]]:
        """Return the name and the metrics of each target. Only `kappa` uses rounded predictions."""
        arrays = self.y_true, self.y_pred, self.target.decide(self.y_pred)
        true, predicted, rounded = (array.reshape(len(array), -1).T for array in arrays)
        return [
            {"target": target_name}
            | {
                name: compute_metric(true[i], rounded[i] if name == "kappa" else predicted[i])
                for name, compute_metric in REGRESSION_METRICS.items()
                if name != "kappa" or self.target.levels[i]
            }
            for i, target_name in enumerate(self.target.classes)
        ]

    def to_dict(self) -> dict[str, Any]:
        """Return all metrics as a JSON-serializable dictionary, with None for an undefined value."""
        overall, *rows = (
            {name: None if value != value else value for name, value in row.items()}
            for row in (self.metrics, *self.per_target())
        )
        return {"documents": len(self.y_true), **overall, "targets": rows}

    def __str__(self) -> str:
        rows = self.per_target()
        rows += [{"target": "mean", **self.metrics}] * (len(rows) > 1)
        names = [name for name in REGRESSION_METRICS if any(name in row for row in rows)]
        cells = [["target", *names]]
        cells += [[str(row["target"]), *(f"{row[n]:.4g}" if n in row else "" for n in names)] for row in rows]
        width = max(len(row[0]) for row in cells)
        lines = (row[0].ljust(width) + "".join(cell.rjust(11) for cell in row[1:]) for row in cells)
        return "\n".join([f"{len(self.y_true):,} documents", *lines])
