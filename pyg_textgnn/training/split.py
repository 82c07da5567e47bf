"""Stratified data splits that keep duplicates and groups on one side."""

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
from scipy.sparse import coo_array, csr_array
from scipy.sparse.csgraph import connected_components

from pyg_textgnn.utils.errors import InputError

MAX_VALIDATION_SIZE = 10_000  # A larger validation set costs time and does not improve model selection.


def factorize_values(values: Iterable[Hashable]) -> np.ndarray:
    """Encode values as integer ids, from 0 in order of first occurrence."""
    ids: dict[Hashable, int] = {}
    return np.array([ids.setdefault(value, len(ids)) for value in values], np.int64)


def factorize_groups(groups: Iterable[Any] | None) -> np.ndarray | None:
    """Encode the user's `groups` as integer ids. Each missing value gets an id of its own."""
    if groups is None:
        return None
    if isinstance(groups, str) or not isinstance(groups, Iterable):
        raise InputError(f"groups must be a list with one value for each text, not {groups!r:.60}")
    return factorize_values(map(_get_group_key, groups))


def _get_group_key(value: Any) -> Hashable:
    missing_values = ("",) if isinstance(value, str) else ("None", "nan", "<NA>", "NaT")
    return object() if str(value).strip() in missing_values else str(value)


def merge_groups(text_ids: np.ndarray, group_ids: np.ndarray | None) -> np.ndarray:
    """Return each document's connected component, where equal `text_ids` or `group_ids` connect documents."""
    if group_ids is None:
        return text_ids
    size = len(text_ids)
    adjacency = coo_array((np.ones(size, bool), (text_ids, size + group_ids)), shape=(2 * size, 2 * size))
    return np.unique(connected_components(adjacency, directed=False)[1][text_ids], return_inverse=True)[1]


def draw_stratified_quantiles(
    group_ids: np.ndarray, labels: csr_array, rng: np.random.Generator
) -> np.ndarray:
    """Draw a value in [0, 1) per document, equal within a group and evenly spaced within a class."""
    strata = labels.multiply(1 / (1 + labels.sum(axis=0))).tocsr().argmax(axis=1)  # The rarest label.
    _, first, inverse, sizes = np.unique(
        group_ids, return_index=True, return_inverse=True, return_counts=True
    )
    order = rng.permutation(len(sizes))
    quantiles = np.empty(len(sizes))
    for stratum in np.unique(strata[first]):
        members = order[strata[first[order]] == stratum]
        size = sizes[members]
        # The random offset rounds each class's held-out count up or down without bias.
        quantiles[members] = (size.cumsum() - (size + 1) / 2 + rng.random()) / size.sum()
    return quantiles[inverse]


def select_validation_rows(
    group_ids: np.ndarray, labels: csr_array, exclusive: bool, fraction: float, rng: np.random.Generator
) -> np.ndarray:
    """Return the mask of validation documents. Every class stays in training, so it may select none.

    Args:
        group_ids: Documents with equal ids are not separated.
        labels: The `(num_documents, num_classes)` indicator matrix.
        exclusive: Whether each document has exactly one class.
        fraction: The requested fraction of documents.
        rng: The random generator.
    """
    fraction = min(fraction, MAX_VALIDATION_SIZE / len(group_ids))
    mask = draw_stratified_quantiles(group_ids, labels, rng) >= 1 - fraction
    group_sizes = np.bincount(group_ids)
    columns = labels.tocsc()
    class_rows = np.split(columns.indices, columns.indptr[1:-1])

    def find_missing_classes() -> np.ndarray:
        return np.flatnonzero((fraction * labels.sum(axis=0) >= 1) & (labels[mask].sum(axis=0) == 0))

    for label in find_missing_classes():  # All of its groups exceed its quota, so hold out the smallest.
        class_groups = group_ids[class_rows[label]]
        if not mask[class_rows[label]].any() and (class_groups != class_groups[0]).any():
            mask |= group_ids == class_groups[group_sizes[class_groups].argmin()]
    for label in np.flatnonzero(labels[mask].sum(axis=0)):
        if mask[class_rows[label]].all():
            mask &= group_ids != group_ids[class_rows[label][0]]
    # Calibrating on only one of several frequent classes would make the model always predict it.
    has_one_class = np.count_nonzero(labels[mask].sum(axis=0)) == 1
    is_degenerate = mask.all() or (exclusive and has_one_class and len(find_missing_classes()) > 0)
    return np.zeros_like(mask) if is_degenerate else mask


def assign_folds(
    group_ids: np.ndarray, labels: csr_array, fold_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Assign each document a stratified fold in `range(fold_count)`. A group is never divided."""
    return (draw_stratified_quantiles(group_ids, labels, rng) * fold_count).astype(np.int64)
