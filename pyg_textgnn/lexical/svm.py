"""One-vs-rest linear SVMs with the squared hinge loss, and ridge regression, by dual coordinate descent.

The solver reaches the same minimum as scikit-learn's `LinearSVC`, which copies the feature matrix for each
class and uses a random generator that all threads share.
"""

from functools import partial

import numpy as np
from scipy.sparse import csc_array, csr_array

from pyg_textgnn.lexical.ngrams import BIGRAMS, NUM_BLOCKS, WORDS, count_documents, replace_values
from pyg_textgnn.utils.jit import jit_kernel

COST = 1.5
TOLERANCE = 0.1
MAX_PASSES = 100  # Over all rows, and between two such passes, over the active set.
CONSTANT_CLASS_SCORE = 1.5  # The magnitude for a class that is never or always present: beyond the margin.

LARGE_CLASS_SIZE = 2000  # With more examples on both sides, a lower cost generalizes better.
SMOOTHING = 4.0  # Pseudo-counts, divided between a class and the rest in proportion to their sizes.
MIN_FEATURE_SCALE = 0.25  # An n-gram that is uninformative alone may still help in combination.
DENSE_BIAS_VARIANCE = 0.09

CENTROID_WEIGHT = 2.0
NUM_QUERY_FEATURES = 100  # The largest entries of a centroid, which retrieve the class's hard negatives.
MIN_NEGATIVES = 40
NEGATIVES_PER_POSITIVE = 3
SPARSE_BIAS_VARIANCE = 1.0

RIDGE_ALPHA = 1.0  # As in scikit-learn's `Ridge`.


def fit_dense_weights(
    features: csr_array, blocks: np.ndarray, targets: csr_array, weight: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Fit one SVM per class, on features scaled by that class's naive Bayes log-count ratios.

    The scaling follows Wang and Manning, "Baselines and Bigrams" (2012). It is folded into the weights, so
    prediction is one matrix product.

    Args:
        features: `(documents, features)`.
        blocks: `(features,)`: the block of each feature.
        targets: `(documents, classes)`, boolean.
        weight: `(documents,)`. Rows with weight 0 are ignored.
        rng: Shuffles the rows.

    Returns:
        The weights `(features, classes)` and the biases `(classes,)`.
    """
    rows = np.flatnonzero(weight)
    frequencies = count_documents(features, weight)
    squared_norms = weight.astype(np.float32) @ replace_values(features, np.square(features.data))
    # A small corpus repeats only bigrams such as "of the", which would then get their block's entire norm.
    block_sizes = np.bincount(blocks, frequencies, NUM_BLOCKS)
    bigram_scale = min(1, block_sizes[BIGRAMS] / max(block_sizes[WORDS], 1))
    block_scales = np.where(blocks == BIGRAMS, bigram_scale, 1).astype(np.float32)
    weights = np.zeros((targets.shape[1], features.shape[1]), np.float32)
    bias = np.zeros(targets.shape[1], np.float32)
    for class_index, column in enumerate(targets[rows].T.tocsr()):
        is_positive = column.toarray().ravel()
        minority_size = min(is_positive.sum(), (~is_positive).sum())
        if minority_size and squared_norms.any():
            class_frequencies = count_documents(features[rows[is_positive]], weight[rows[is_positive]])
            ratios = _compute_log_count_ratios(class_frequencies, frequencies)
            variances = block_scales * (np.abs(ratios) + MIN_FEATURE_SCALE) ** 2
            # Preserve the mean squared norm of the rows, so that one cost suits every class and corpus.
            variances *= squared_norms.sum() / (squared_norms @ variances)
            costs = COST * min(1, LARGE_CLASS_SIZE / minority_size) ** 0.5 * weight[rows]
            weights[class_index], bias[class_index] = fit_svm(
                features, rows, is_positive, costs, variances, DENSE_BIAS_VARIANCE, rng
            )
        elif len(rows):
            bias[class_index] = CONSTANT_CLASS_SCORE * (2 * np.average(is_positive, weights=weight[rows]) - 1)
    return np.ascontiguousarray(weights.T), bias


def _compute_log_count_ratios(class_counts: np.ndarray, total_counts: np.ndarray) -> np.ndarray:
    rest_counts = np.maximum(total_counts - class_counts, 0)
    class_size = class_counts.sum() + 1
    rest_size = rest_counts.sum() + 1
    total_size = class_size + rest_size
    class_rates = class_counts * (total_size / class_size) + SMOOTHING
    return np.log(class_rates / (rest_counts * (total_size / rest_size) + SMOOTHING))


def fit_sparse_weights(
    features: csr_array,
    targets: csr_array,
    weight: np.ndarray,
    exclusive: bool,
    max_weights: int,
    rng: np.random.Generator,
) -> tuple[csr_array, np.ndarray]:
    """Fit at most `max_weights` sparse weights, for classes that are too many or too small for dense ones.

    A class has weights only for the n-grams of its documents: its centroid plus an SVM against hard and
    random negatives. The centroid dominates in a class of two documents, and the SVM in a large one. Time
    and memory scale with the corpus, not with the corpus times the number of classes. The other arguments
    and the result are those of :func:`fit_dense_weights`.
    """
    num_classes = targets.shape[1]
    rows = np.flatnonzero(weight)
    class_rows = targets.T.tocsr()
    inverted_index = features.T.tocsr()
    supports = [np.zeros(0, np.int32)] * num_classes
    weights = [np.zeros(0, np.float32)] * num_classes
    bias = np.full(num_classes, -CONSTANT_CLASS_SCORE, np.float32)
    for class_index, positives in enumerate(np.split(class_rows.indices, class_rows.indptr[1:-1])):
        positives = positives[weight[positives] > 0]
        if len(positives) == 0:
            continue
        support, centroid = _compute_centroid(
            features[positives], weight[positives], max_weights // num_classes
        )
        similarities = centroid[:NUM_QUERY_FEATURES] @ inverted_index[support[:NUM_QUERY_FEATURES]]
        sample = np.concatenate([positives, _sample_negatives(positives, rows, similarities, rng)])
        indices = np.arange(len(sample))
        svm_weights, bias[class_index] = fit_svm(
            features[sample][:, support],
            indices,
            indices < len(positives),
            COST * weight[sample],
            np.ones(len(support)),
            SPARSE_BIAS_VARIANCE,
            rng,
        )
        supports[class_index] = support
        # Similarity to a centroid ranks classes, but unlike a margin does not say whether a label applies.
        weights[class_index] = svm_weights + CENTROID_WEIGHT * centroid if exclusive else svm_weights
    column_ptr = np.cumsum([0, *map(len, supports)], dtype=np.int32)
    arrays = np.concatenate(weights), np.concatenate(supports), column_ptr
    return csc_array(arrays, shape=(features.shape[1], num_classes)).tocsr(), bias


def _compute_centroid(rows: csr_array, weight: np.ndarray, max_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the `max_size` columns with the largest weighted sums, and the unit vector of those sums."""
    columns, inverse = np.unique(rows.indices, return_inverse=True)
    sums = np.bincount(inverse, rows.data * weight.repeat(np.diff(rows.indptr)))
    top_indices = np.argsort(-sums)[: min(max_size, np.count_nonzero(sums))]
    sums = sums[top_indices].astype(np.float32)
    return columns[top_indices], sums / np.linalg.norm(sums)


def _sample_negatives(
    positives: np.ndarray, rows: np.ndarray, similarities: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return the negatives among `rows` with the highest `similarities`, and equally many random ones."""
    count = min(MIN_NEGATIVES + NEGATIVES_PER_POSITIVE * len(positives), len(rows) - len(positives))
    similarities[positives] = -1
    hard_negatives = rows[np.argpartition(-similarities[rows], count)[:count]]
    return np.setdiff1d(np.concatenate([hard_negatives, rng.choice(rows, count)]), positives)


def fit_ridge_weights(
    features: csr_array, targets: np.ndarray, weight: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Fit a ridge regression to each column of the standardized `targets` `(documents, targets)`.

    The bias is regularized like the weight of a constant feature. The other arguments and the result are
    those of :func:`fit_dense_weights`.
    """
    rows = np.flatnonzero(weight)
    costs = 0.5 / RIDGE_ALPHA * weight[rows]
    variances = np.ones(features.shape[1])
    fits = [fit_svm(features, rows, y, costs, variances, 1.0, rng) for y in targets[rows].T]
    return np.stack([weights for weights, _ in fits], axis=1), np.array([bias for _, bias in fits])


def fit_svm(
    features: csr_array,
    rows: np.ndarray,
    y: np.ndarray,
    costs: np.ndarray,
    variances: np.ndarray,
    bias_variance: float,
    rng: np.random.Generator,
) -> tuple[np.ndarray, float]:
    """Return the weights `w` and bias `b` that minimize, over the `rows` `x` of `features`::

        (sum(w ** 2 / variances) + b ** 2 / bias_variance) / 2 + sum(costs * error ** 2)

    For a boolean `y`, `error` is the hinge loss `max(0, 1 - (2 * y - 1) * (x @ w + b))`. For a float `y` it
    is the residual `y - (x @ w + b)`. The solver stops when no dual gradient exceeds `TOLERANCE`.
    """
    is_hinge = y.dtype == bool
    weights = np.zeros(features.shape[1] + 1, np.float32)
    duals = np.zeros(len(rows))
    run_pass = partial(
        _run_descent_pass,
        features.indptr[rows],
        features.indptr[rows + 1],
        features.indices.astype(np.int32, copy=False).view(np.uint32),
        features.data,
        np.where(y, 1.0, -1.0) if is_hinge else np.ascontiguousarray(y, np.float64),
        is_hinge,
        0.5 / costs,
        np.append(variances, bias_variance).astype(np.float32),
        np.zeros(len(rows)),
        duals,
        weights,
    )
    for _ in range(MAX_PASSES):
        if run_pass(rng.permutation(len(rows))) < TOLERANCE:
            break
        # Shrinking: most rows, especially negatives, stay outside the margin with a dual variable of 0.
        for _ in range(MAX_PASSES):
            if run_pass(rng.permutation(np.flatnonzero(duals))) < TOLERANCE:
                break
    return weights[:-1], float(weights[-1])


@jit_kernel(fastmath=True)
def _run_descent_pass(
    starts: np.ndarray,
    stops: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    y: np.ndarray,
    is_hinge: bool,
    diagonal: np.ndarray,
    variances: np.ndarray,
    curvatures: np.ndarray,
    duals: np.ndarray,
    weights: np.ndarray,
    order: np.ndarray,
) -> float:
    """Minimize along the dual variable of each row in `order`, and return the largest absolute gradient.

    The last weight is the bias. `curvatures` are computed lazily, and are 0 until then.
    """
    max_gradient = 0.0
    for row in order:
        entries = range(np.uint64(starts[row]), np.uint64(stops[row]))  # Unsigned: no wraparound check.
        score = weights[-1]
        for entry in entries:
            score += weights[columns[entry]] * values[entry]
        sign = y[row] if is_hinge else 1.0
        gradient = sign * score - sign * y[row] + diagonal[row] * duals[row]
        if is_hinge and duals[row] == 0 and gradient >= 0:
            continue
        max_gradient = max(max_gradient, abs(gradient))
        if curvatures[row] == 0:
            curvature = variances[-1]
            for entry in entries:
                curvature += variances[columns[entry]] * values[entry] * values[entry]
            curvatures[row] = curvature + diagonal[row]
        delta = max(-gradient / curvatures[row], -duals[row] if is_hinge else -np.inf)
        duals[row] += delta
        step = np.float32(delta * sign)
        weights[-1] += step * variances[-1]
        for entry in entries:
            weights[columns[entry]] += step * variances[columns[entry]] * values[entry]
    return max_gradient
