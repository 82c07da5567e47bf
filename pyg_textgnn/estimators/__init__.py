"""scikit-learn estimators that take raw text."""

from pyg_textgnn.estimators.base import TextEstimator
from pyg_textgnn.estimators.components import TrainingComponents
from pyg_textgnn.estimators.graph_estimator import GraphEstimator
from pyg_textgnn.estimators.han_classifier import HANClassifier
from pyg_textgnn.estimators.span_classifier import TextGNNSpanClassifier
from pyg_textgnn.estimators.text_classifier import TextClassifier
from pyg_textgnn.estimators.text_gnn_classifier import TextGNNClassifier
from pyg_textgnn.estimators.text_gnn_regressor import TextGNNRegressor

__all__ = [
    "GraphEstimator",
    "HANClassifier",
    "TextClassifier",
    "TextEstimator",
    "TextGNNClassifier",
    "TextGNNRegressor",
    "TextGNNSpanClassifier",
    "TrainingComponents",
]
