"""Initial node features. Each source is fitted on the training data, attached to graphs, and saved."""

from pyg_textgnn.features.base import FeatureSource, TrainingTexts

__all__ = ["FeatureSource", "TrainingTexts"]
