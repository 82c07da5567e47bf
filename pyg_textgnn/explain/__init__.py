"""Token attributions, their HTML page, and a trace of the forward pass for debugging."""

from pyg_textgnn.explain.adapters import AttributionAdapter, GraphAdapter, SentenceAdapter
from pyg_textgnn.explain.explainer import TextExplainer
from pyg_textgnn.explain.explanation import Explanation, Explanations
from pyg_textgnn.explain.spans import SpanExplainer, SpanExplanation

__all__ = [
    "AttributionAdapter",
    "Explanation",
    "Explanations",
    "GraphAdapter",
    "SentenceAdapter",
    "SpanExplainer",
    "SpanExplanation",
    "TextExplainer",
]
