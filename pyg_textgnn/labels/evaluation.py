"""Evaluation of a classifier's predictions."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from pyg_textgnn.labels import metrics
from pyg_textgnn.labels.parsing import Label
from pyg_textgnn.labels.target import ClassTarget
from pyg_textgnn.utils.errors import InputError

__all__ = ["Evaluation"]

CALIBRATION_BINS = 15


@dataclass(frozen=True, eq=False)
class Evaluation:
    """Predictions and true labels. A label that was not seen in training counts as an error.

    Attributes:
        target: The model's target, extended by the `unseen` labels.
        true: Class indices `(documents,)`, or an indicator matrix `(documents, classes)`.
        predicted: The decisions, in the same encoding as `true`.
        probabilities: The probabilities `(documents, classes)` of the model's original classes.
    """

    target: ClassTarget
    true: np.ndarray
    predicted: np.ndarray
    probabilities: np.ndarray

    @classmethod
    def from_predictions(cls, target: ClassTarget, labels: Any, probabilities: np.ndarray) -> Self:
        """Compare `labels` with the decisions that `target` makes from `probabilities`."""
        true, extended = target.encode(labels)
        check_consistent_length(len(probabilities), len(true), "labels")
        if len(true) == 0:
            raise InputError("there are no texts to evaluate on")
        return cls(extended, true, extended.align_classes(target.decide(probabilities)), probabilities)

    @property
    def classes(self) -> list[Label]:
        """The model's classes, followed by the `unseen` labels."""
        return self.target.classes

    @property
    def unseen(self) -> list[Label]:
        """The labels that were not seen in training."""
        return self.classes[self.probabilities.shape[1] :]

    @property
    def never_predicted(self) -> list[Label]:
        """The model's classes that occur in the labels but were never predicted."""
        missed = (self._counts.true > 0) & (self._counts.given == 0)
        return [self.classes[i] for i in np.flatnonzero(missed[: self.probabilities.shape[1]])]

    @property
    def correct(self) -> np.ndarray:
        """A mask `(documents,)` of the exactly correct predictions."""
        return (self.true == self.predicted).reshape(len(self.true), -1).all(axis=1)

    @property
    def accuracy(self) -> float:
        """The fraction of documents whose labels are all predicted exactly."""
        return float(self.correct.mean())

    @property
    def micro_f1(self) -> float:
        """The micro-averaged F1."""
        return metrics.micro_f1(self._counts)

    @property
    def macro_f1(self) -> float:
        """The mean F1 of the classes that occur or were predicted."""
        return metrics.macro_f1(self._counts)

    @property
    def weighted_f1(self) -> float:
        """The mean F1 of the classes, weighted by their support."""
        return float(self._counts.f1 @ self._counts.true / max(self._counts.true.sum(), 1))

    @property
    def calibration_error(self) -> float:
        """The expected calibration error of the top class, or of every label in a multi-label task."""
        confidence, outcomes = self.target.get_confidences(self.probabilities, self.true)
        bins = np.minimum(confidence * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
        return float(np.abs(np.bincount(bins, confidence - outcomes)).sum() / len(bins))

    def per_class(self) -> list[dict[str, Any]]:
        """Return the precision, recall, F1 and support of each class that occurs or was predicted."""
        counts = self._counts
        columns = {"precision": counts.precision, "recall": counts.recall, "f1": counts.f1}
        columns["support"] = counts.true.astype(int)
        return [
            {"label": self.classes[i]} | {name: column[i].item() for name, column in columns.items()}
            for i in counts.active_classes
        ]

    def confusion_matrix(self) -> np.ndarray:
        """Return counts `(classes, classes)`, indexed by true class and then by predicted class."""
        if not self.target.exclusive:
            raise InputError("a confusion matrix needs one label per document, but this model is multi-label")
        size = len(self.classes)
        return np.bincount(self.true * size + self.predicted, minlength=size**2).reshape(size, size)

    def to_dict(self) -> dict[str, Any]:
        """Return all metrics as a JSON-serializable dictionary."""
        names = ("accuracy", "macro_f1", "micro_f1", "weighted_f1", "calibration_error", "never_predicted")
        scores = {"documents": len(self.true)} | {name: getattr(self, name) for name in names}
        return scores | {"unseen_labels": self.unseen, "classes": self.per_class()}

    @cached_property
    def _counts(self) -> metrics.ClassCounts:
        return self.target.count_decisions(self.predicted, self.true)


def check_consistent_length(text_count: int, value_count: int, name: str) -> None:
    """Raise `InputError` unless there is one value of `name` per text."""
    if text_count != value_count:
        raise InputError(f"there are {text_count:,} texts but {value_count:,} {name}: give one for each text")
