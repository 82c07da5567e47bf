"""The linear baseline for regression."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from scipy.sparse import csr_matrix
from sklearn.base import RegressorMixin
from sklearn.linear_model import Ridge

from pyg_textgnn.experiments.baselines.linear import LinearBaseline
from pyg_textgnn.experiments.scorers import make_quantile_strata
from pyg_textgnn.labels.regression import RegressionTarget
from pyg_textgnn.text import Record


@dataclass(eq=False, repr=False)
class TfidfRidge(RegressorMixin, LinearBaseline):
    """Ridge regression on the TF-IDF features and the log length of a text or a text pair.

    Args:
        max_tokens: The maximum number of tokens to read from each document.
        keep: Whether truncation keeps the `"head"` or the `"tail"`.
        tokenizer: A custom function from a text to its tokens.
    """

    kind = "ridge"
    task = "regression"
    c_values: ClassVar = (1.0, 0.5, 0.25, 0.1, 0.03, 4.0)

    max_tokens: int | None = None
    keep: str = "head"
    tokenizer: Callable[[str], list[str]] | None = None

    def predict(self, texts: Iterable[Record]) -> np.ndarray:
        """Return the predicted scores of `texts`, in the shape of the training labels."""
        return self.target_.decode(self._compute_outputs(self._make_samples(texts)))

    def decide(self, predictions: np.ndarray) -> np.ndarray:
        """Round `predictions` to the scale of the training scores, by the same method as the network."""
        return self.target_.decide(predictions)

    def _fit_target(self, labels: Any) -> RegressionTarget:
        return RegressionTarget.from_labels(labels)

    def _get_strata(self, y: np.ndarray) -> Any:
        return make_quantile_strata(y)

    def _fit_weights(self, x: csr_matrix, y: np.ndarray, weight: np.ndarray, c: float) -> tuple[Any, Any]:
        ridge = Ridge(1 / c, solver="sparse_cg").fit(x, y.astype(np.float64))
        return np.atleast_2d(ridge.coef_).T, ridge.intercept_

    def _score_outputs(self, outputs: np.ndarray, y: np.ndarray) -> float:
        return self.target_.score_outputs(outputs, y)

    def _finish_validation(self, outputs: np.ndarray, y: np.ndarray) -> float:
        self.target_ = self.target_.tune_rounding(self.target_.decode(outputs), self.target_.decode(y))
        return self._score_outputs(outputs, y)
