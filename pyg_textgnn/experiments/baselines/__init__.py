"""The baselines that `compare` accepts by name. Each is a scikit-learn estimator of texts."""

from typing import Any

from pyg_textgnn.estimators import HANClassifier
from pyg_textgnn.experiments.baselines.ridge import TfidfRidge
from pyg_textgnn.experiments.baselines.svm import SpanSVM, TfidfSVM

# By task and name. Run keys contain a class's name, so renaming one invalidates its stored runs.
BASELINES: dict[str, dict[str, type[Any]]] = {
    "classification": {"svm": TfidfSVM, "han": HANClassifier},
    "regression": {"ridge": TfidfRidge},
    "spans": {"svm": SpanSVM},
}
