"""Confidence intervals for the difference between two variants, over random seeds and test documents."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import stdtrit

SIGNIFICANCE_LEVEL = 0.05
MAX_BLOCKS = 200  # More jackknife blocks cost time and barely improve the variance estimate.
MIN_P_VALUE = 1e-12


class Difference(NamedTuple):
    """The difference between the scores of two variants.

    Attributes:
        value: The mean paired difference.
        interval: The lower and upper bound of its 95% confidence interval.
        p_value: The two-sided p-value of the hypothesis that the difference is 0.
    """

    value: float
    interval: tuple[float, float]
    p_value: float


def assign_blocks(groups: np.ndarray) -> np.ndarray:
    """Return each document's jackknife block: its group, or a random union of groups if there are many."""
    unique_groups, inverse = np.unique(groups, return_inverse=True)
    return np.random.default_rng(0).permutation(len(unique_groups))[inverse] % MAX_BLOCKS


def estimate_difference(
    by_seed: np.ndarray,
    jackknife: np.ndarray,
    label_count: float,
    cross_validated: bool = False,
    limit: float = 1.0,
) -> Difference:
    """Return the mean paired difference, with an interval that covers new seeds and new test documents.

    The seed variance has few degrees of freedom and the document variance has many, so each gets its own
    quantile of Student's t. Pooling the degrees of freedom, as Welch's test does, gives a false positive
    rate of up to 12% with two seeds.

    Args:
        by_seed: `(num_seeds,)` The difference on all documents.
        jackknife: `(num_seeds, num_blocks)` The leave-one-block-out differences.
        label_count: The number of labels in the blocks, divided by the range of the metric.
        cross_validated: Whether the scores come from cross-validation.
        limit: The largest possible absolute difference.
    """
    num_seeds, num_blocks = jackknife.shape
    value = float(by_seed.mean())
    # A pseudocount of half a disagreement in each direction keeps the variance positive on small test sets.
    document_variance = float(_compute_jackknife_variance(jackknife.mean(axis=0))) + 1 / label_count**2
    seed_variance = interaction_variance = 0.0
    if num_seeds > 1:
        seed_variance = by_seed.var(ddof=1) / num_seeds
        # The seed-by-document interaction is contained in both variances, and must be counted once.
        residual_variance = _compute_jackknife_variance(jackknife - jackknife.mean(axis=0)).sum()
        interaction_variance = min(document_variance, residual_variance / (num_seeds * (num_seeds - 1)))
    if cross_validated:
        # Folds share training data, so errors are correlated. This can double the variance that seeds share.
        document_variance += document_variance - interaction_variance

    def compute_margin(level: float) -> float:
        seed_factor = stdtrit(max(num_seeds - 1, 1), level / 2) ** 2
        document_factor = stdtrit(num_blocks - 1, level / 2) ** 2
        # The interval is never narrower than the interval from the document variance alone.
        seed_term = max(0.0, seed_factor * seed_variance - document_factor * interaction_variance)
        return float(np.sqrt(document_factor * document_variance + seed_term))

    # The p-value is the significance level at which a bound of the interval is 0.
    distance = np.clip(abs(value), compute_margin(1), compute_margin(MIN_P_VALUE))
    p_value = brentq(lambda level: compute_margin(level) - distance, MIN_P_VALUE, 1, xtol=MIN_P_VALUE / 100)
    margin = compute_margin(SIGNIFICANCE_LEVEL)
    return Difference(value, (max(-limit, value - margin), min(limit, value + margin)), p_value)


def adjust_holm(p_values: Sequence[float]) -> list[float]:
    """Return the p-values adjusted by Holm's method, which controls the family-wise error rate."""
    order = np.argsort(p_values)
    scaled = np.asarray(p_values)[order] * np.arange(len(order), 0, -1)
    return np.maximum.accumulate(scaled).clip(max=1)[np.argsort(order)].tolist()


def _compute_jackknife_variance(estimates: np.ndarray) -> np.ndarray:
    """Return the variance of a statistic from its leave-one-out `estimates` along the last axis."""
    return (estimates.shape[-1] - 1) * estimates.var(axis=-1)
