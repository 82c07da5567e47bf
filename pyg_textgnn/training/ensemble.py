"""Fits the linear model, and the calibrator that combines it with the network."""

import logging
from typing import NamedTuple

import numpy as np

from pyg_textgnn.labels.calibration import EnsembleCalibrator, ValidationScores
from pyg_textgnn.labels.metrics import macro_f1
from pyg_textgnn.labels.target import ClassTarget
from pyg_textgnn.lexical import LexicalModel
from pyg_textgnn.training.data import TrainingData
from pyg_textgnn.training.regression import RegressionData, fit_stack
from pyg_textgnn.utils.errors import format_values

logger = logging.getLogger("pyg_textgnn")

MIN_VALIDATION_DOCUMENTS = 200  # With fewer, the calibrator also gets out-of-fold scores.
MIN_OUT_OF_FOLD_DOCUMENTS = 600  # Folds are added until they have this many, since each costs one fit.
NUM_FOLDS = 5
MAX_TINY_CLASS_SIZE = 10  # A larger class loses about the same fraction to a fold as any other.


class LexicalFitResult(NamedTuple):
    """The linear model of all usable documents, its validation scores, and any out-of-fold scores."""

    model: LexicalModel
    validation_scores: np.ndarray
    out_of_fold: ValidationScores | None


def fit_linear_part(data: TrainingData) -> LexicalFitResult:
    """Fit the linear model, and score held-out documents with models that were fitted without them.

    It uses neither torch nor a global random generator, so it may run in a thread while the network trains.
    """
    is_split_off = len(data.validation) > 0 and not data.has_external_validation
    folds = _select_calibration_folds(data) if isinstance(data.target, ClassTarget) else []
    model = LexicalModel(data.seed).fit(
        data.corpus.select(data.trainable_rows),
        data.get_label_matrix(data.trainable_rows),
        data.is_exclusive,
        data.weight[data.trainable_rows],
        [
            np.asarray(data.trainable_rows.searchsorted(fold))
            for fold in folds + [data.validation] * is_split_off
        ],
    )
    scores = model.fold_scores
    validation = scores.pop() if is_split_off else model.predict_scores(data.corpus.select(data.validation))
    if not folds:
        return LexicalFitResult(model, validation, None)
    mask = np.concatenate([_has_known_classes(data, fold) for fold in folds])
    rows = np.concatenate(folds)[mask]
    deficits = np.concatenate([_compute_class_deficits(data, fold) for fold in folds])[mask]
    out_of_fold = ValidationScores(
        {"lexical": np.concatenate(scores)[mask]},
        data.y[rows],
        data.compute_calibration_weights(rows),
        deficits,
    )
    return LexicalFitResult(model, validation, out_of_fold)


def _select_calibration_folds(data: TrainingData) -> list[np.ndarray]:
    """Return as many folds of the training documents as are needed to supplement a small validation set."""
    folds: list[np.ndarray] = []
    if data.compute_calibration_weights(data.validation).sum() < MIN_VALIDATION_DOCUMENTS:
        fold_ids = data.assign_folds(data.train, NUM_FOLDS)
        for fold in (data.train[fold_ids == index] for index in range(NUM_FOLDS)):
            is_needed = (
                sum(data.compute_calibration_weights(rows).sum() for rows in folds)
                < MIN_OUT_OF_FOLD_DOCUMENTS
            )
            if is_needed and len(fold) < len(data.train) and _has_known_classes(data, fold).any():
                folds.append(fold)
    return folds


def _has_known_classes(data: TrainingData, fold: np.ndarray) -> np.ndarray:
    """Return a mask of the documents of `fold` whose classes all occur outside it.

    The final model is fitted on every class, so errors on the other documents would bias its calibration.
    """
    labels = data.get_label_matrix(fold)
    is_unknown = labels.sum(axis=0) == data.get_label_matrix(data.trainable_rows).sum(axis=0)
    return ~(labels @ is_unknown)


def _compute_class_deficits(data: TrainingData, fold: np.ndarray) -> np.ndarray:
    """Return `ValidationScores.class_deficits` for the documents of `fold`."""
    sizes = data.get_label_matrix(data.trainable_rows).sum(axis=0)
    excess = data.get_label_matrix(fold).sum(axis=0) / sizes.clip(1) - len(fold) / len(data.trainable_rows)
    deficits = excess.clip(0) * (sizes <= MAX_TINY_CLASS_SIZE) * data.target.exclusive
    return np.broadcast_to(deficits.astype(np.float32), (len(fold), len(sizes)))


def fit_calibrator(
    data: TrainingData,
    logits: np.ndarray,
    linear: LexicalFitResult | None,
    pretrained: bool,
    metric: str | None,
) -> tuple[EnsembleCalibrator, dict[str, float]]:
    """Fit the ensemble's calibrator, and log the validation scores.

    Args:
        data: The labels and the split.
        logits: `(validation documents, classes)`: the network's output.
        linear: The result of :func:`fit_linear_part`, or None if the model has no linear component.
        pretrained: Whether the network has pretrained features.
        metric: The metric that the decision rule maximizes.

    Returns:
        The calibrator, and the validation score of each component and of the ensemble (`"whole"`). The
        scores are empty if there are no validation documents.
    """
    target = data.target
    scores = {"graph": logits} if linear is None else {"graph": logits, "lexical": linear.validation_scores}
    if isinstance(data, RegressionData):
        return fit_stack(data, scores, pretrained)
    y = data.y[data.validation]
    mask = (
        target.to_indicator_matrix(y).sum(axis=1) >= target.exclusive
    )  # Exclude classes that training never saw.
    weight = data.compute_calibration_weights(data.validation)[mask]
    deficits = None if data.has_external_validation else _compute_class_deficits(data, data.validation)[mask]
    out_of_fold = None if linear is None else linear.out_of_fold

    def fit_components(*names: str) -> EnsembleCalibrator:
        selected = {name: scores[name][mask] for name in names}
        validation = ValidationScores(selected, y[mask], weight, deficits if "lexical" in names else None)
        return EnsembleCalibrator.fit(
            target, validation, out_of_fold, pretrained, metric, data.compute_class_frequencies()
        )

    ensemble = fit_components(*scores)
    if len(y) == 0:
        return ensemble, {}
    calibrators = {name: ensemble if linear is None else fit_components(name) for name in scores}
    decisions = {
        name: calibrator.target.decide(calibrator.compute_probabilities(scores))
        for name, calibrator in (calibrators | {"whole": ensemble}).items()
    }
    results = {name: target.score(predicted, y) for name, predicted in decisions.items()}
    logged = {"network": results["graph"]} if linear is None else results
    summary = ", ".join(f"{name} {value:.2%}" for name, value in logged.items())
    counts = target.count_decisions(decisions["whole"], y)
    logger.info(f"validation {target.measure}: {summary}; macro-F1 {macro_f1(counts):.2%}")
    if missing := [target.classes[i] for i in np.flatnonzero((counts.true > 0) & (counts.given == 0))]:
        advice = "; to favour rare classes, set the metric to macro_f1" * (metric is None)
        logger.warning(f"classes that were never predicted in validation: {format_values(missing)}{advice}")
    return ensemble, results
