"""The hierarchical attention network baseline."""

from pyg_textgnn.estimators.sentence_model import SentenceModel
from pyg_textgnn.estimators.text_classifier import TextClassifier
from pyg_textgnn.settings import HANSettings


class HANClassifier(HANSettings, TextClassifier):
    """A baseline classifier: the hierarchical attention network of Yang et al. (2016).

    A setting of None takes its default value. The methods are those of :class:`TextClassifier`.
    """

    kind = "han"
    model_class = SentenceModel
