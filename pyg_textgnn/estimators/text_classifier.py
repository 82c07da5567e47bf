"""The classification task."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils.metadata_routing import UNUSED

from pyg_textgnn.estimators.base import NON_METADATA_ARGUMENTS, TextEstimator, accept_sklearn_keywords
from pyg_textgnn.labels.evaluation import Evaluation
from pyg_textgnn.labels.sample_weight import validate_sample_weight
from pyg_textgnn.text import Record


class TextClassifier(ClassifierMixin, TextEstimator):
    """The base class of the classifiers, such as :class:`TextGNNClassifier`. Its `load` opens any of them."""

    task = "classification"

    __metadata_request__score: ClassVar = NON_METADATA_ARGUMENTS
    __metadata_request__predict: ClassVar = {"texts": UNUSED}
    __metadata_request__predict_proba: ClassVar = {"texts": UNUSED}
    __metadata_request__decision_function: ClassVar = {"texts": UNUSED}

    @property
    def classes_(self) -> np.ndarray:
        """The labels, in the order of the columns of `predict_proba`."""
        return self.target_.class_array

    @accept_sklearn_keywords
    def predict(self, texts: Iterable[Record]) -> Any:
        """Predict the labels of texts.

        Args:
            texts: The documents, as for `fit`.

        Returns:
            An array of shape `(num_texts,)`. For multilabel data, a list of labels per text or a 0/1 matrix,
            matching the form passed to `fit`.
        """
        return self.decide(self.predict_proba(texts))

    @accept_sklearn_keywords
    def predict_proba(self, texts: Iterable[Record]) -> np.ndarray:
        """Predict calibrated class probabilities.

        Args:
            texts: The documents, as for `fit`.

        Returns:
            An array of shape `(num_texts, num_classes)`. For multilabel data, the columns are independent.
        """
        return self.mix(self.part_scores(texts))

    @accept_sklearn_keywords
    def decision_function(self, texts: Iterable[Record]) -> np.ndarray:
        """Compute log-scale scores for scikit-learn's ranking metrics.

        Args:
            texts: The documents, as for `fit`.

        Returns:
            An array of shape `(num_texts, num_classes)`, or `(num_texts,)` for binary classification.
        """
        return self.target_.compute_decision_scores(self.predict_proba(texts))

    def mix(self, part_scores: Mapping[str, np.ndarray]) -> np.ndarray:
        """Combine the scores of the ensemble components into calibrated probabilities.

        Args:
            part_scores: A result of :meth:`part_scores`.

        Returns:
            The result of :meth:`predict_proba` for the same texts.
        """
        return self._get_model().calibrator.compute_probabilities(part_scores)

    def decide(self, probabilities: np.ndarray) -> Any:
        """Convert probabilities to labels with the tuned decision rule.

        Args:
            probabilities: A result of :meth:`predict_proba`.

        Returns:
            The result of :meth:`predict` for the same texts.
        """
        return self.target_.decode(self.target_.decide(probabilities))

    def evaluate(self, texts: Iterable[Record], labels: Any) -> Evaluation:
        """Compare the predictions for `texts` with their true labels.

        Args:
            texts: The documents, as for `fit`.
            labels: The true labels, as for `fit`.

        Returns:
            Accuracy, F1 scores, calibration error, per-class metrics and the confusion matrix.
        """
        return Evaluation.from_predictions(self.target_, labels, self.predict_proba(texts))

    @accept_sklearn_keywords
    def score(self, texts: Iterable[Record], labels: Any, sample_weight: Any = None) -> float:
        """Compute the accuracy, which for multilabel data is the subset accuracy.

        Args:
            texts: The documents, as for `fit`.
            labels: The true labels, as for `fit`.
            sample_weight: A non-negative weight per text.

        Returns:
            The weighted fraction of texts whose labels are all predicted correctly.
        """
        is_correct = self.evaluate(texts, labels).correct
        return float(np.average(is_correct, weights=validate_sample_weight(sample_weight, len(is_correct))))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags
