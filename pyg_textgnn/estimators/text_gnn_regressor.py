"""The regression task."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils.metadata_routing import UNUSED

from pyg_textgnn.estimators.base import NON_METADATA_ARGUMENTS, accept_sklearn_keywords
from pyg_textgnn.estimators.graph_estimator import GraphEstimator
from pyg_textgnn.labels.regression import RegressionEvaluation, compute_r2
from pyg_textgnn.labels.sample_weight import validate_sample_weight
from pyg_textgnn.settings import presets
from pyg_textgnn.text import Record
from pyg_textgnn.utils.errors import Option

CLASSIFICATION_SETTINGS = ("class_weight", "metric", "label_smoothing", "keep_labels")


class TextGNNRegressor(RegressorMixin, GraphEstimator):
    """Predicts one or several numbers per document, with the network of :class:`TextGNNClassifier`.

    A setting of None takes the preset's value. `class_weight`, `metric`, `label_smoothing` and `keep_labels`
    apply only to classes, and are rejected.
    """

    task = "regression"
    kind = "ggnn-regressor"

    __metadata_request__score: ClassVar = NON_METADATA_ARGUMENTS
    __metadata_request__predict: ClassVar = {"texts": UNUSED}

    @accept_sklearn_keywords
    def predict(self, texts: Iterable[Record]) -> np.ndarray:
        """Predict the expected score of each text.

        Args:
            texts: The documents, as for `fit`.

        Returns:
            An array of shape `(num_texts,)` or `(num_texts, num_targets)`, like the labels passed to `fit`.
        """
        return self.mix(self.part_scores(texts))

    def part_scores(self, texts: Iterable[Record]) -> dict[str, np.ndarray]:
        """Compute the predictions of each ensemble component.

        Args:
            texts: The documents, as for `fit`.

        Returns:
            Arrays of shape `(num_texts, num_targets)`, in the units of the labels: `"graph"` for the network
            and, if the model has a linear component, `"lexical"`.
        """
        parts = super().part_scores(texts)
        return {name: self.target_.decode(scores).reshape(scores.shape) for name, scores in parts.items()}

    def mix(self, part_scores: Mapping[str, np.ndarray]) -> np.ndarray:
        """Combine the predictions of the ensemble components.

        Args:
            part_scores: A result of :meth:`part_scores`.

        Returns:
            The result of :meth:`predict` for the same texts.
        """
        z_scores = {name: self.target_.standardize(scores) for name, scores in part_scores.items()}
        return self.target_.decode(self._get_model().calibrator.compute_logits(z_scores))

    def decide(self, predictions: np.ndarray) -> np.ndarray:
        """Round predictions to the scale of the training scores, with the rule that `kappa` is computed with.

        Args:
            predictions: A result of :meth:`predict`.

        Returns:
            An array of the same shape. The predictions of a continuous target are unchanged.
        """
        return self.target_.decide(predictions)

    def evaluate(self, texts: Iterable[Record], labels: Any) -> RegressionEvaluation:
        """Compare the predictions for `texts` with their true scores.

        Args:
            texts: The documents, as for `fit`.
            labels: The true scores, as for `fit`.

        Returns:
            RMSE, MAE, R², Spearman's correlation and, for scores on a discrete scale, quadratic kappa.
        """
        return RegressionEvaluation.from_predictions(self.target_, labels, self.predict(texts))

    @accept_sklearn_keywords
    def score(self, texts: Iterable[Record], labels: Any, sample_weight: Any = None) -> float:
        """Compute the coefficient of determination, R².

        Args:
            texts: The documents, as for `fit`.
            labels: The true scores, as for `fit`.
            sample_weight: A non-negative weight per text.

        Returns:
            The mean R² of the targets.
        """
        evaluation = self.evaluate(texts, labels)
        weight = validate_sample_weight(sample_weight, len(evaluation.y_true))
        true, predicted = (y.reshape(len(weight), -1).T for y in (evaluation.y_true, evaluation.y_pred))
        return float(np.mean([compute_r2(*pair, weight) for pair in zip(true, predicted, strict=True)]))

    def get_preset_values(self) -> dict[str, Any]:
        return super().get_preset_values() | presets.REGRESSION[self.preset or "default"]

    def validate_combinations(self) -> None:
        super().validate_combinations()
        for name in CLASSIFICATION_SETTINGS:
            if getattr(self, name):
                self._reject(
                    name, " applies only to classes: remove it, or use ", Option("task", "classification")
                )

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
