"""Classification metrics, computed from per-class counts."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.sparse import csr_array

__all__ = ["ClassCounts"]


class ClassCounts(NamedTuple):
    """Per-class counts, each of shape `(classes,)`.

    Attributes:
        found: The true positives.
        given: The predicted positives.
        true: The support.
    """

    found: np.ndarray
    given: np.ndarray
    true: np.ndarray

    @classmethod
    def from_indicators(cls, predicted: csr_array, true: Any, weight: np.ndarray | None = None) -> Self:
        """Count from `(documents, classes)` indicator matrices. `true` may be dense and hold soft labels."""
        weight = np.ones(predicted.shape[0]) if weight is None else weight
        return cls(weight @ predicted.multiply(true).tocsr(), weight @ predicted, weight @ true)

    @property
    def precision(self) -> np.ndarray:
        return _safe_divide(self.found, self.given)

    @property
    def recall(self) -> np.ndarray:
        return _safe_divide(self.found, self.true)

    @property
    def f1(self) -> np.ndarray:
        return _safe_divide(2 * self.found, self.given + self.true)

    @property
    def active_classes(self) -> np.ndarray:
        """The indices of the classes that occur or were predicted."""
        return np.flatnonzero(self.given + self.true)


def micro_f1(counts: ClassCounts) -> float:
    """Return the micro-averaged F1, which equals the accuracy for single-label data."""
    return float(_safe_divide(2 * counts.found.sum(), counts.given.sum() + counts.true.sum()))


def macro_f1(counts: ClassCounts) -> float:
    """Return the mean F1 of the classes that occur or were predicted."""
    return float(_safe_divide(counts.f1.sum(), len(counts.active_classes)))


def balanced_accuracy(counts: ClassCounts) -> float:
    """Return the mean recall of the classes that occur."""
    return float(_safe_divide(counts.recall.sum(), np.count_nonzero(counts.true)))


METRICS: dict[str, Callable[[ClassCounts], float]] = {
    "accuracy": micro_f1,
    "micro_f1": micro_f1,
    "macro_f1": macro_f1,
    "balanced_accuracy": balanced_accuracy,
}


def _safe_divide(numerator: Any, denominator: Any) -> np.ndarray:
    """Divide, treating a zero denominator as 1."""
    return numerator / np.where(denominator == 0, 1, denominator)
