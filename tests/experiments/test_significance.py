"""Run this file to print the table of false positive rates in docs/compare.md."""

import numpy as np
import pytest
from scipy import stats

from pyg_textgnn.experiments.significance import adjust_holm, assign_blocks, estimate_difference

DOCUMENT_COUNT = 600
GROUPS = {"groups": np.arange(DOCUMENT_COUNT) // 15}
# For each noise source: the standard deviation of run quality, and the fraction of resampled predictions.
NOISE_SOURCES = {
    "seeds": (0.3, 0.05),
    "documents": (0, 0.002),
    "groups": (0, 0.002),
    "both": (0.1, 0.1),
    "predictions": (0, 1),
}


def estimate_accuracy_difference(first, second, groups=None, cross_validated=False):
    """Both arguments are `(num_seeds, num_documents)` indicators of correct predictions."""
    differences = second.astype(float) - first
    block_ids = assign_blocks(np.arange(differences.shape[1]) if groups is None else groups)
    by_block = np.array([np.bincount(block_ids, row) for row in differences])
    jackknife = (differences.sum(axis=1, keepdims=True) - by_block) / (
        len(block_ids) - np.bincount(block_ids)
    )
    return estimate_difference(differences.mean(axis=1), jackknife, len(block_ids), cross_validated)


def simulate_variant(noise, num_seeds, rng, shift=0.0):
    """Return the indicators of correct predictions. Difficulty varies by variant unless `noise` is seeds."""
    seed_std, resample_probability = NOISE_SOURCES[noise]
    difficulty = rng.normal(size=DOCUMENT_COUNT)
    if noise == "seeds":
        difficulty = stats.norm.ppf((np.arange(DOCUMENT_COUNT) + 0.5) / DOCUMENT_COUNT)
    if noise == "groups":
        difficulty = 0.7 * difficulty + 0.7 * rng.normal(size=DOCUMENT_COUNT)[GROUPS[noise]]
    shape = num_seeds, DOCUMENT_COUNT
    difficulty = np.where(rng.random(shape) < resample_probability, rng.normal(size=shape), difficulty)
    return difficulty < 0.8 + shift + seed_std * rng.normal(size=(num_seeds, 1))


def compute_rejection_rate(noise, num_seeds, trials, shift=0.0, grouped=True):
    rng = np.random.default_rng(0)
    rejection_count = 0
    for _ in range(trials):
        pair = [simulate_variant(noise, num_seeds, rng, variant_shift) for variant_shift in (0, shift)]
        rejection_count += (
            estimate_accuracy_difference(*pair, GROUPS.get(noise) if grouped else None).p_value < 0.05
        )
    return rejection_count / trials


def compute_cv_rejection_rate(num_seeds, trials, cross_validated=True):
    """Two nearest-centroid models on different features, which are equally weak, so both are unstable."""
    rng = np.random.default_rng(0)
    y = np.tile([-1, 1], 50)
    rejection_count = 0
    for _ in range(trials):
        x = rng.normal(size=(2, len(y), 50)) + 0.05 * y[:, None]
        similarity = x @ x.transpose(0, 2, 1)
        fold_assignments = [np.repeat(rng.permutation(len(y) // 2) % 5, 2) for _ in range(num_seeds)]
        is_correct = [np.sign(similarity * (fold[:, None] != fold) @ y) == y for fold in fold_assignments]
        rejection_count += (
            estimate_accuracy_difference(
                *np.stack(is_correct, axis=1), cross_validated=cross_validated
            ).p_value
            < 0.05
        )
    return rejection_count / trials


@pytest.mark.parametrize("num_seeds", [2, 3, 5])
@pytest.mark.parametrize("noise", NOISE_SOURCES)
def test_false_positive_rate_is_near_nominal(noise, num_seeds):
    min_rate = 0.025 if noise in ("seeds", "documents", "groups") else 0.002
    assert min_rate <= compute_rejection_rate(noise, num_seeds, 500) <= 0.07


def test_ignoring_seeds_or_groups_inflates_false_positive_rate():
    assert compute_rejection_rate("seeds", 1, 100) > 0.5
    assert compute_rejection_rate("groups", 3, 100, grouped=False) > 0.2


def test_cross_validation_accounts_for_shared_training_data():
    assert compute_cv_rejection_rate(5, 300) <= 0.06
    assert compute_cv_rejection_rate(5, 300, cross_validated=False) > 0.08


def test_true_difference_is_detected():
    assert compute_rejection_rate("both", 5, 100, shift=0.5) > 0.85


def test_one_seed_matches_paired_t_test_over_documents():
    first, second = np.random.default_rng(0).random((2, 1, 200)) < [[[0.6]], [[0.7]]]
    expected = stats.ttest_rel(second[0].astype(float), first[0])
    actual = estimate_accuracy_difference(first, second)
    assert actual.interval == pytest.approx(tuple(expected.confidence_interval()), abs=1e-3)
    assert actual.p_value == pytest.approx(expected.pvalue, rel=0.05)


def test_zero_document_variance_matches_t_test_over_seeds():
    by_seed = np.array([0.01, 0.03, 0.04])
    expected = stats.ttest_1samp(by_seed, 0)
    actual = estimate_difference(by_seed, np.repeat(by_seed[:, None], 50, axis=1), 10**6)
    assert actual.interval == pytest.approx(tuple(expected.confidence_interval()))
    assert actual.p_value == pytest.approx(expected.pvalue)


def test_small_test_set_without_disagreement_has_wide_interval():
    is_correct = np.ones((3, 10), bool)
    actual = estimate_accuracy_difference(is_correct, is_correct)
    assert (actual.value, actual.p_value) == (0, 1)
    assert actual.interval[1] > 0.2


def test_holm_adjustment():
    assert adjust_holm([0.04, 0.01, 0.03, 0.6]) == pytest.approx([0.09, 0.04, 0.09, 0.6])


if __name__ == "__main__":
    for noise in NOISE_SOURCES:
        print(noise, *(f"{compute_rejection_rate(noise, seeds, 3000):.1%}" for seeds in (2, 3, 5)))
    print("folds", *(f"{compute_cv_rejection_rate(seeds, 3000):.1%}" for seeds in (2, 3, 5)))
