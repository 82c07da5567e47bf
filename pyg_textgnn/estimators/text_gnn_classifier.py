"""The graph classifier."""

from pyg_textgnn.estimators.graph_estimator import GraphEstimator
from pyg_textgnn.estimators.text_classifier import TextClassifier


class TextGNNClassifier(GraphEstimator, TextClassifier):
    """A classifier for documents of any length, based on a gated graph neural network over their tokens.

    A setting of None takes the preset's value. The methods are those of :class:`TextClassifier` and
    :class:`GraphEstimator`.
    """

    kind = "ggnn"
