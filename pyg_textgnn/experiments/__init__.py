"""Paired comparison of model variants, with confidence intervals. The entry point is :func:`compare`."""

from pyg_textgnn.experiments.comparison import Comparison
from pyg_textgnn.experiments.experiment import compare
from pyg_textgnn.experiments.scorers import Metric

__all__ = ["Comparison", "Metric", "compare"]
