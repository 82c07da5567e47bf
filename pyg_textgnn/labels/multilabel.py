"""The multi-label classification target."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch.nn.functional as F
from scipy.sparse import csr_array
from scipy.special import expit, logit
from torch import Tensor

from pyg_textgnn.labels.containers import parse_labels
from pyg_textgnn.labels.parsing import parse_binary, split_known_tags
from pyg_textgnn.labels.target import ClassTarget
from pyg_textgnn.utils.errors import InputError

THRESHOLDS = sorted(np.linspace(0.15, 0.7, 23).tolist(), key=lambda threshold: abs(threshold - 0.5))
# For macro-F1, a label's threshold is scaled by its prior to one of these powers.
PRIOR_EXPONENTS = (0.2, 0.1, 0.3, 0.0, 0.5)


@dataclass
class MultilabelTarget(ClassTarget):
    """Each document has any number of classes. `y` is an indicator matrix `(documents, classes)`.

    Attributes:
        threshold: The probability from which a label applies: one for all labels, or one for each.
        at_least_one: Whether a document that reaches no threshold gets its most probable label.
    """

    form: str = "lists"
    threshold: float | list[float] = 0.5
    at_least_one: bool = False

    exclusive = False
    measure = "micro-F1"
    metrics = ("micro_f1", "macro_f1")

    @cached_property
    def class_array(self) -> np.ndarray:
        # scikit-learn's scorers treat two numeric classes as a binary problem and may negate the scores,
        # unless the dtype is object.
        looks_binary = len(self.classes) == 2 and self.classes != [0, 1]
        return np.array(self.classes, object) if looks_binary else super().class_array

    def encode(self, labels: Any, log_merges: bool = True) -> tuple[np.ndarray, Self]:
        has_binary_tags = self.form == "lists" and any(parse_binary(tag) is not None for tag in self.classes)
        rows, form, names = parse_labels(labels, has_binary_tags)
        if form == "single":  # A table cell may join several tags.
            rows, form, names = parse_labels(
                split_known_tags((row[0] for row in rows), self.classes), has_binary_tags
            )
        if names and self.classes != list(range(len(self.classes))):
            rows = [[names[i] for i in np.flatnonzero(row)] for row in rows]
        elif form == "matrix":
            if np.shape(rows)[1] != len(self.classes):
                raise InputError(f"a label matrix for this model needs its {len(self.classes)} columns")
            return np.asarray(rows, np.int8), self
        indices, classes = self.get_class_indices((label for row in rows for label in row), log_merges)
        y = np.zeros((len(rows), len(classes)), np.int8)
        y[np.repeat(np.arange(len(rows)), list(map(len, rows))), indices] = 1
        return y, replace(self, classes=classes)

    def align_classes(self, y: np.ndarray) -> np.ndarray:
        known = y[:, : len(self.classes)]
        return np.pad(known, [(0, 0), (0, len(self.classes) - known.shape[1])])

    def decode(self, y: np.ndarray) -> Any:
        return y if self.form == "matrix" else [self.class_array[row > 0].tolist() for row in y]

    def to_indicator_matrix(self, y: np.ndarray) -> csr_array:
        return csr_array(y != 0)

    def compute_initial_bias(self, y: np.ndarray) -> np.ndarray:
        """Return the log-odds of each label's frequency, so that training need not learn the priors."""
        return logit((y.sum(axis=0) + 0.5) / (len(y) + 1))

    def cast_for_loss(self, y: np.ndarray) -> np.ndarray:
        return y.astype(np.float32)

    def compute_losses(self, logits: Tensor, y: Tensor, smoothing: float = 0.0) -> Tensor:
        # Divide the smoothing mass among the labels, because a fixed amount would dominate rare labels.
        soft_labels = y.to(logits.dtype) * (1 - smoothing) + smoothing / max(2, len(self.classes))
        return F.binary_cross_entropy_with_logits(logits, soft_labels, reduction="none").sum(dim=1)

    def compute_probabilities(self, logits: np.ndarray) -> np.ndarray:
        return expit(logits)

    def _apply_decision_rule(self, probabilities: np.ndarray) -> np.ndarray:
        decisions = probabilities >= np.asarray(self.threshold)
        if self.at_least_one:
            empty_rows = np.flatnonzero(~decisions.any(axis=1))
            decisions[empty_rows, probabilities[empty_rows].argmax(axis=1)] = True
        return decisions.astype(np.int64)

    def compute_decision_scores(self, probabilities: np.ndarray) -> np.ndarray:
        return logit(probabilities.clip(1e-300, 1 - 1e-16)) - logit(self.threshold)

    def get_confidences(self, probabilities: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return probabilities.ravel(), y[:, : probabilities.shape[1]].ravel()

    def compute_log_odds_gradients(self, logits: np.ndarray, class_indices: np.ndarray) -> np.ndarray:
        return (np.arange(logits.shape[1]) == class_indices[:, None]).astype(np.float64)

    def _generate_decision_rules(
        self, metric: str, y: np.ndarray, class_priors: np.ndarray
    ) -> Iterator[Self]:
        base = replace(self, at_least_one=len(y) > 0 and bool(y.any(axis=1).all()))
        # A free threshold for each label would overfit the rare labels.
        for threshold in THRESHOLDS:
            if metric == "micro_f1":
                yield replace(base, threshold=threshold)
                continue
            for power in PRIOR_EXPONENTS:
                yield replace(base, threshold=(threshold * class_priors**power).tolist())
