"""The single-label classification target."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch.nn.functional as F
from scipy.sparse import csr_array
from scipy.special import softmax
from torch import Tensor

from pyg_textgnn.labels.containers import parse_labels
from pyg_textgnn.labels.target import ClassTarget
from pyg_textgnn.utils.errors import InputError

CURVE_PRIOR_STD = 0.35  # Of the Gaussian prior on the logarithms of the two `curve` parameters.
# For a macro-averaged metric, a class's decision weight is about its prior to the negative of this power.
DEFAULT_EXPONENTS = {"macro_f1": 0.5, "balanced_accuracy": 1.0}


@dataclass
class MulticlassTarget(ClassTarget):
    """Each document has one class. `y` `(documents,)` holds class indices, and -1 for an unseen class.

    Attributes:
        curve: The scale and power applied to each class's gap to the best logit, before the softmax. With
            many classes, one temperature cannot calibrate both small and large margins. The ranking of the
            classes is preserved, and (1, 1) is the standard softmax.
        preferences: Per-class weights that multiply the probabilities before the argmax. `None` means all 1.
    """

    form: str = "single"
    curve: Sequence[float] = (1.0, 1.0)
    preferences: list[float] | None = None

    exclusive = True
    measure = "accuracy"
    metrics = ("accuracy", "micro_f1", "macro_f1", "balanced_accuracy")

    def encode(self, labels: Any, log_merges: bool = True) -> tuple[np.ndarray, Self]:
        rows = parse_labels(labels).rows
        for index, row in enumerate(rows):
            if len(row) != 1:
                raise InputError(
                    f"this model predicts one label per document, but row {index} (counting from 0) has "
                    f"{'several' if len(row) else 'none'}"
                )
        y, classes = self.get_class_indices((row[0] for row in rows), log_merges)
        return y, replace(self, classes=classes)

    def align_classes(self, y: np.ndarray) -> np.ndarray:
        return np.where(y < len(self.classes), y, -1)

    def decode(self, y: np.ndarray) -> np.ndarray:
        return self.class_array[y]

    def to_indicator_matrix(self, y: np.ndarray) -> csr_array:
        rows = np.flatnonzero(y >= 0)
        return csr_array((np.ones(len(rows), bool), (rows, y[rows])), shape=(len(y), len(self.classes)))

    def compute_losses(self, logits: Tensor, y: Tensor, smoothing: float = 0.0) -> Tensor:
        return F.cross_entropy(logits, y, reduction="none", label_smoothing=smoothing, ignore_index=-1)

    def compute_probabilities(self, logits: np.ndarray) -> np.ndarray:
        scale, power = self.curve
        # The offset keeps the derivative finite at a tie, where rounding errors would be amplified.
        gaps = logits.max(axis=1, keepdims=True) - logits + 0.1
        return softmax(-2 * scale * (gaps / 2) ** power, axis=1)

    def _apply_decision_rule(self, probabilities: np.ndarray) -> np.ndarray:
        return np.multiply(probabilities, self.preferences or 1).argmax(axis=1)

    def compute_decision_scores(self, probabilities: np.ndarray) -> np.ndarray:
        logs = np.log(np.multiply(probabilities, self.preferences or 1).clip(min=1e-300))
        return logs[:, 1] - logs[:, 0] if len(self.classes) == 2 else logs

    def score(self, decisions: np.ndarray, y: np.ndarray, weight: np.ndarray | None = None) -> float:
        return float(np.average(decisions == y, weights=weight))

    def get_confidences(self, probabilities: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return probabilities.max(axis=1), probabilities.argmax(axis=1) == y

    def compute_log_odds_gradients(self, logits: np.ndarray, class_indices: np.ndarray) -> np.ndarray:
        """The gradient is 1 for the selected logit, and minus the softmax of the others elsewhere."""
        is_selected = np.arange(logits.shape[1]) == class_indices[:, None]
        return is_selected - softmax(np.where(is_selected, -np.inf, logits), axis=1)

    def calibrate(self, logits: np.ndarray, y: np.ndarray, weight: np.ndarray) -> Self:
        """Fit `curve` so that the top probability estimates the accuracy."""
        from scipy.optimize import minimize  # Slow to import, and prediction does not need it.

        def scale_curve(log_ratios: np.ndarray) -> Any:
            return replace(self, curve=(np.exp(log_ratios) * self.curve).tolist())

        def compute_loss(log_ratios: np.ndarray) -> float:
            confidence, is_correct = self.get_confidences(
                scale_curve(log_ratios).compute_probabilities(logits), y
            )
            likelihoods = np.where(is_correct, confidence, 1 - confidence) + 1e-6
            penalty = ((log_ratios / CURVE_PRIOR_STD) ** 2).sum() / 2
            return (penalty - weight @ np.log(likelihoods)) / (len(y) + 1)

        return scale_curve(
            minimize(compute_loss, np.zeros(2), method="L-BFGS-B", bounds=[(-1, 1)] * 2, tol=1e-6).x
        )

    def _generate_decision_rules(
        self, metric: str, y: np.ndarray, class_priors: np.ndarray
    ) -> Iterator[Self]:
        if metric not in DEFAULT_EXPONENTS:
            yield self
            return
        # One power for all classes: a free weight per class would overfit the rare classes.
        for offset in sorted(np.linspace(-0.5, 0.5, 21), key=abs):
            yield replace(self, preferences=(class_priors ** -(DEFAULT_EXPONENTS[metric] + offset)).tolist())
