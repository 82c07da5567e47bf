"""Combines the scores of the network and of the linear model into calibrated probabilities."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from pyg_textgnn.labels.target import ClassTarget, Target
from pyg_textgnn.utils.errors import InputError

Scores = Mapping[str, np.ndarray]  # "graph", "lexical" or both, each with shape (documents, classes).

# The priors dominate when there are few held-out documents, and lose influence as there are more.
WEIGHT_PRIOR_SHAPE = 5.0  # The shape of each weight's gamma prior: roughly, its equivalent sample size.
BIAS_PRIOR_SCALE = 0.3  # For each class's bias.
OFFSET_PRIOR_SCALE = 1.0  # For the bias that all labels of a multi-label problem share.
CLASS_DEFICIT_WEIGHT = 4.0  # The expected loss in a class's logit, per fraction of its examples held out.

# The prior on the weights of two components has two modes, given as fractions of the weight that each
# component has alone. The joint mode suits most corpora. Its fractions sum to more than 1 because agreement
# adds confidence. The network mode covers signals that only the network receives, such as node features.
PRETRAINED_FRACTIONS = {"graph": 0.4, "lexical": 0.7}
FROM_SCRATCH_FRACTIONS = {"graph": 0.2, "lexical": 0.85}
NETWORK_MODE_FRACTION = 0.5
# The prior odds of the network mode are NETWORK_MODE_ODDS / reliability ** NETWORK_MODE_EXPONENT, where the
# linear model's reliability is its out-of-fold weight relative to the default, capped at 1.
NETWORK_MODE_ODDS = 0.01
NETWORK_MODE_EXPONENT = 3
MIN_RELIABILITY_DOCUMENTS = 50  # With fewer out-of-fold documents, those odds are capped at 1/2.

MAX_SCORE_ENTRIES = 1_000_000  # Documents times classes. More would only make the fit slower.


class ValidationScores(NamedTuple):
    """The components' scores for documents that they were not trained on.

    Attributes:
        scores: `(documents, classes)` for each component.
        y: The encoded labels.
        weight: `(documents,)`. A mean below 1 reduces the effective sample size.
        class_deficits: `(documents, classes)`: the fraction of each class's examples, in excess of the
            overall fraction, that was held out when a document was scored. Holding out one of two examples
            halves exactly the correct class. The fit corrects for that, because the final model has both.
    """

    scores: Scores
    y: np.ndarray
    weight: np.ndarray
    class_deficits: np.ndarray | None = None

    def subsample_rows(self, num_classes: int) -> "ValidationScores":
        """Validate the scores, bound their number, and cap the mean weight at 1.

        Any `class_deficits` become one more entry of `scores`, so that their coefficient is fitted too.
        """
        shape = (len(self.y), num_classes)
        for name, values in self.scores.items():
            if values.shape != shape or not np.isfinite(values).all():
                raise InputError(f"the {name} scores must be finite, with shape {shape}")
        rows = np.sort(np.random.default_rng(0).permutation(len(self.y))[: MAX_SCORE_ENTRIES // num_classes])
        scores = {name: values[rows].astype(np.float64) for name, values in self.scores.items()}
        if self.class_deficits is not None and self.class_deficits.any():
            scores["class_deficits"] = self.class_deficits[rows].astype(np.float64)
        weight = self.weight[rows]
        return ValidationScores(scores, self.y[rows], weight / max(1.0, weight.sum() / max(len(rows), 1)))


@dataclass
class EnsembleCalibrator:
    """Computes `logits = sum(weights[name] * scores[name]) + bias`: temperature scaling, for one network.

    Attributes:
        target: Converts the logits to probabilities, and probabilities to decisions.
        weights: A positive weight for each component, `"graph"` or `"lexical"`. For regression, a list with a
            non-negative weight for each target, and the logits are standardized predictions.
        bias: `(classes,)`.
    """

    target: Any
    weights: dict[str, Any]
    bias: np.ndarray

    @classmethod
    def fit(
        cls,
        target: ClassTarget,
        validation: ValidationScores,
        out_of_fold: ValidationScores | None = None,
        pretrained: bool = True,
        metric: str | None = None,
        class_frequencies: np.ndarray | None = None,
    ) -> "EnsembleCalibrator":
        """Minimize the regularized log loss on held-out documents, and tune the decision rule.

        Args:
            target: The uncalibrated target.
            validation: Documents with the scores of every component. It may be empty.
            out_of_fold: Further documents, with `"lexical"` scores only.
            pretrained: Whether the network has pretrained features, which raises its prior weight.
            metric: The metric that the decision rule maximizes. By default, the target's first.
            class_frequencies: `(classes,)`: the fraction of documents in each class. By default, uniform.

        Returns:
            The fitted calibrator.

        Raises:
            InputError: If the scores have unknown names, the wrong shape or non-finite values.
        """
        names = list(validation.scores)
        if not names or not set(names) <= set(PRETRAINED_FRACTIONS):
            raise InputError(f"scores must have the keys 'graph', 'lexical' or both, not {names}")
        num_classes = len(target.classes)
        # SVM margins of 1 and -1 need a steep slope, and a steeper one for more competing classes.
        lexical_weight = 2.7 * math.log(num_classes) if target.exclusive else 4.5
        weights = {"graph": 1.0, "lexical": lexical_weight, "class_deficits": CLASS_DEFICIT_WEIGHT}
        prior: EnsembleCalibrator = cls(target, weights, np.zeros(num_classes))

        stages = []  # Calibrators, each with the documents that it was fitted on.
        if out_of_fold is not None and "lexical" in names:
            out_of_fold = out_of_fold.subsample_rows(num_classes)
            lexical, _ = _maximize_posterior(prior, out_of_fold)
            stages.append((lexical, out_of_fold))
            prior = replace(lexical, weights=weights | lexical.weights)
        validation = validation.subsample_rows(num_classes)
        if len(names) == 1:
            calibrator, _ = _maximize_posterior(prior, validation)
        else:
            reliability = min(1, prior.weights["lexical"] / lexical_weight)
            odds = NETWORK_MODE_ODDS / reliability**NETWORK_MODE_EXPONENT
            if out_of_fold is None or len(out_of_fold.y) < MIN_RELIABILITY_DOCUMENTS:
                odds = min(odds, 0.5)
            calibrator = _select_mode(prior, validation, reliability, odds, pretrained)
            # Out-of-fold scores represent the ensemble only as far as the linear model determines it.
            fraction = calibrator._compute_lexical_fraction(validation.scores)
            stages = [(fitted, data._replace(weight=fraction * data.weight)) for fitted, data in stages]
        stages.append((calibrator, validation))

        calibrator.target = calibrator.target.tune_decisions(
            metric,
            np.concatenate([fitted.compute_probabilities(data.scores) for fitted, data in stages]),
            np.concatenate([data.y for _, data in stages]),
            np.concatenate([data.weight for _, data in stages]),
            np.full(num_classes, 1 / num_classes) if class_frequencies is None else class_frequencies,
        )
        calibrator.weights.pop("class_deficits", None)
        return calibrator

    def compute_logits(self, scores: Scores) -> np.ndarray:
        """Return the float64 ensemble logits `(documents, classes)` for the components' `scores`."""
        terms = (np.asarray(scores[name], dtype=np.float64) * weight for name, weight in self.weights.items())
        return sum(terms, self.bias)

    def compute_probabilities(self, scores: Scores) -> np.ndarray:
        """Return the calibrated probabilities `(documents, classes)` for the components' `scores`."""
        return self.target.compute_probabilities(self.compute_logits(scores))

    def get_state(self) -> dict[str, Any]:
        """Return the JSON-serializable weights and bias. The target is saved separately."""
        return {"weights": dict(self.weights), "bias": self.bias.tolist()}

    @classmethod
    def from_state(cls, target: Target, state: dict[str, Any]) -> Self:
        """Restore a calibrator from its calibrated `target` and the result of :meth:`get_state`."""
        return cls(target, state["weights"], np.array(state["bias"], dtype=np.float64))

    def _scale_weights(self, fractions: Mapping[str, float]) -> Self:
        weights = {name: fractions.get(name, 1) * weight for name, weight in self.weights.items()}
        return replace(self, weights=weights, bias=fractions["lexical"] * self.bias)

    def _compute_lexical_fraction(self, scores: Scores) -> float:
        """Return the linear model's fraction of the logits' variation between documents, or 1 if none."""
        graph, lexical = (
            self.weights[name] * np.abs(np.diff(scores[name], axis=0)).sum() for name in ("graph", "lexical")
        )
        return lexical / (graph + lexical) if lexical else 1.0


def _select_mode(
    prior: EnsembleCalibrator,
    data: ValidationScores,
    reliability: float,
    network_odds: float,
    pretrained: bool,
) -> EnsembleCalibrator:
    """Fit two components under each mode of the prior, and return the fit with the higher posterior."""
    # Without pretrained features, the joint mode expects the network to fail where n-grams do.
    from_scratch = FROM_SCRATCH_FRACTIONS | {"graph": FROM_SCRATCH_FRACTIONS["graph"] * reliability}
    fractions = PRETRAINED_FRACTIONS if pretrained else from_scratch
    joint, joint_loss = _maximize_posterior(prior._scale_weights(fractions), data)
    fractions = {"graph": NETWORK_MODE_FRACTION, "lexical": NETWORK_MODE_FRACTION * reliability}
    network, network_loss = _maximize_posterior(prior._scale_weights(fractions), data)
    return network if network_loss - math.log(network_odds) < joint_loss else joint


@torch.enable_grad()
def _maximize_posterior(
    prior: EnsembleCalibrator, data: ValidationScores
) -> tuple[EnsembleCalibrator, float]:
    """Return the MAP calibrator under priors centered on `prior`, and its negative log posterior."""
    from scipy.optimize import minimize  # Slow to import, and prediction does not need it.

    names = list(data.scores)
    scores = torch.from_numpy(np.stack(list(data.scores.values()), axis=2))
    prior_weights = torch.tensor([prior.weights[name] for name in names], dtype=torch.float64)
    # The parameters are each weight's log ratio to its prior, a shared offset, and each class's bias shift.
    prior_scales = np.append(OFFSET_PRIOR_SCALE, np.full(len(prior.bias), BIAS_PRIOR_SCALE))
    # Preconditioning with approximate standard errors equalizes the curvature, and saves most iterations.
    class_sizes = data.weight @ prior.target.to_indicator_matrix(data.y)
    sample_sizes = np.append(np.full(len(names) + 1, class_sizes.sum()), class_sizes)
    prior_precisions = np.append(np.full(len(names), WEIGHT_PRIOR_SHAPE), prior_scales**-2)
    standard_errors = (prior_precisions + 0.2 * sample_sizes) ** -0.5

    def unpack_parameters(parameters: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the weights, the bias and their negative log prior."""
        log_ratios, shifts = (parameters * torch.from_numpy(standard_errors)).tensor_split([len(names)])
        penalty = WEIGHT_PRIOR_SHAPE * (log_ratios.exp() - log_ratios).sum()
        # Student's t with 3 degrees of freedom suppresses noise, but allows large shifts given evidence.
        penalty += 2 * (torch.from_numpy(3 * prior_scales**2) + shifts**2).log().sum()
        bias = torch.from_numpy(prior.bias) + shifts[0] + shifts[1:]
        return prior_weights * log_ratios.exp(), bias, penalty

    def compute_loss_and_gradient(values: np.ndarray) -> tuple[float, np.ndarray]:
        parameters = torch.tensor(values, requires_grad=True)
        weights, bias, penalty = unpack_parameters(parameters)
        losses = prior.target.compute_losses(scores @ weights + bias, torch.from_numpy(data.y))
        loss = losses @ torch.from_numpy(data.weight) + penalty
        return loss.item(), torch.autograd.grad(loss, parameters)[0].numpy()

    bounds = [(-20 / error, 20 / error) for error in standard_errors]  # The line search must not overflow.
    if names == ["graph"] and prior.target.exclusive:  # Without a bias, a single network keeps its ranking.
        bounds[1:] = [(0, 0)] * len(prior_scales)
    result = minimize(
        compute_loss_and_gradient, np.zeros(len(bounds)), jac=True, method="L-BFGS-B", bounds=bounds
    )
    weights, bias, _ = unpack_parameters(torch.from_numpy(result.x))
    fitted = EnsembleCalibrator(prior.target, dict(zip(names, weights.tolist(), strict=True)), bias.numpy())
    fitted.target = prior.target.calibrate(fitted.compute_logits(data.scores), data.y, data.weight)
    return fitted, result.fun
