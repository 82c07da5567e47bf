"""The parts of `fit` that differ for regression: stratification, and stacking of the components."""

import logging
from typing import Any

import numpy as np
from scipy.optimize import lsq_linear
from scipy.sparse import csr_array

from pyg_textgnn.labels.calibration import EnsembleCalibrator, Scores
from pyg_textgnn.labels.regression import RegressionTarget
from pyg_textgnn.settings import Settings
from pyg_textgnn.training.data import TrainingData

logger = logging.getLogger("pyg_textgnn")

MAX_STRATA = 10
MIN_STRATUM_GROUPS = 20

# Gaussian priors on the stacking coefficients, which dominate when there are few validation documents.
PRETRAINED_WEIGHTS = {"graph": 0.55, "lexical": 0.45}
FROM_SCRATCH_WEIGHTS = {"graph": 0.4, "lexical": 0.6}
WEIGHT_PRIOR_SCALE = 0.25
BIAS_PRIOR_SCALE = 0.1


class RegressionData(TrainingData):
    """Training data with numeric labels. Splits are stratified by quantiles of the scores."""

    is_exclusive = False

    def get_label_matrix(self, indices: np.ndarray) -> np.ndarray:
        """Return the standardized scores `(len(indices), targets)` of these documents."""
        return self.y[indices]

    def _create_target(self, labels: Any, settings: Settings) -> RegressionTarget:
        return RegressionTarget.from_labels(labels, self.sample_weight)

    def _encode_validation_labels(self, labels: Any) -> np.ndarray:
        return self.target.encode_known(labels)

    def _get_strata(self, indices: np.ndarray) -> csr_array:
        # A stratum with few groups could not be divided in the requested proportions.
        count = int(np.clip(len(np.unique(self._group_ids[indices])) // MIN_STRATUM_GROUPS, 1, MAX_STRATA))
        ranks = self.y[indices].mean(axis=1).argsort(kind="stable").argsort()
        return csr_array(np.eye(count, dtype=bool)[ranks * count // len(indices)])

    def _get_required_classes(self, indices: np.ndarray) -> csr_array:
        return csr_array(np.ones((len(indices), 1), bool))

    def _log_labels(self, split_summary: str) -> None:
        logger.info(f"{len(self.trainable_rows):,} documents; {split_summary}")
        target = self.target
        for name, mean, scale in list(zip(target.classes, target.mean, target.scale, strict=True))[:10]:
            logger.info(f"target {name!r}: mean {mean:.4g}, standard deviation {scale:.4g}")


def fit_stack(
    data: RegressionData, scores: Scores, pretrained: bool
) -> tuple[EnsembleCalibrator, dict[str, float]]:
    """Combine the components' validation `scores` by regularized non-negative least squares.

    Returns:
        The calibrator, and the validation R² of each component and of the ensemble (`"whole"`).
    """
    target = data.target
    y = data.y[data.validation]
    weight = data.compute_calibration_weights(data.validation)
    priors = PRETRAINED_WEIGHTS if pretrained else FROM_SCRATCH_WEIGHTS
    prior = np.array([priors[name] for name in scores] if len(scores) > 1 else [1.0])
    inputs = np.stack(list(scores.values()), axis=2, dtype=np.float64)
    columns = (_fit_coefficients(inputs[:, i], y[:, i], weight, prior) for i in range(y.shape[1]))
    *weights, bias = np.column_stack(list(columns))
    calibrator = EnsembleCalibrator(target, dict(zip(scores, np.array(weights).tolist(), strict=True)), bias)
    if len(y) == 0:
        return calibrator, {}
    outputs = {**scores, "whole": calibrator.compute_logits(scores)}
    calibrator.target = target.tune_rounding(target.decode(outputs["whole"]), target.decode(y), weight)
    results = {name: target.score_outputs(values, y) for name, values in outputs.items()}
    summary = ", ".join(f"{name} {value:.4f}" for name, value in results.items())
    logger.info(f"validation {target.measure}: {summary}")
    return calibrator, results


def _fit_coefficients(inputs: np.ndarray, y: np.ndarray, weight: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """Return the MAP weights of `inputs` `(documents, components)` for one target, followed by its bias."""
    # The noise variance is the best component's error. One pseudo-document with error 1 keeps it positive.
    noise = (1 + (weight @ (inputs - y[:, None]) ** 2).min()) / (1 + weight.sum())
    row_scales = np.sqrt(weight / noise)
    prior_scales = np.append(np.full(len(prior), WEIGHT_PRIOR_SCALE), BIAS_PRIOR_SCALE)
    matrix = np.vstack([np.c_[inputs, np.ones(len(y))] * row_scales[:, None], np.diag(1 / prior_scales)])
    values = np.append(y * row_scales, np.append(prior, 0) / prior_scales)
    return lsq_linear(matrix, values, (np.append(0 * prior, -np.inf), np.inf), method="bvls").x
