import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyg_textgnn import InputError
from pyg_textgnn.labels.multiclass import MulticlassTarget
from pyg_textgnn.labels.multilabel import MultilabelTarget
from pyg_textgnn.training import split

ROWS = st.lists(st.tuples(st.integers(0, 30), st.integers(0, 15), st.integers(0, 7)), min_size=1, max_size=60)


def make_label_matrix(y):
    return (MulticlassTarget if np.ndim(y) == 1 else MultilabelTarget)(list(range(8))).to_indicator_matrix(
        np.asarray(y)
    )


def select_validation_rows(group_ids, y, fraction=0.1, seed=0):
    return split.select_validation_rows(
        np.asarray(group_ids), make_label_matrix(y), np.ndim(y) == 1, fraction, np.random.default_rng(seed)
    )


@given(ROWS, st.booleans(), st.booleans(), st.floats(0, 0.99), st.integers(0, 99))
def test_split_preserves_groups_and_keeps_every_class_in_training(rows, grouped, multi_label, fraction, seed):
    texts, groups, y = np.array(rows).T
    texts, groups = split.factorize_values(texts), split.factorize_values(groups) if grouped else None
    y = (y[:, None] >> np.arange(3)) & 1 if multi_label else y
    group_ids = split.merge_groups(texts, groups)
    validation_mask, folds = (
        select_validation_rows(group_ids, y, fraction, seed),
        split.assign_folds(group_ids, make_label_matrix(y), 5, np.random.default_rng(seed)),
    )
    for tied_ids in (texts, groups) if grouped else (texts,):
        assert len(set(zip(tied_ids, validation_mask, folds, strict=True))) == len(set(tied_ids))
    assert (
        (y[~validation_mask].any(axis=0) == y.any(axis=0)).all()
        if multi_label
        else set(y[~validation_mask]) == set(y)
    )
    assert not validation_mask.all() and set(folds) <= set(range(5))


@given(st.lists(st.integers(2, 200), min_size=2, max_size=6), st.integers(0, 99))
def test_validation_split_is_stratified(sizes, seed):
    y = np.arange(len(sizes)).repeat(sizes)  # Sorted by class, as many corpora are.
    validation_mask = select_validation_rows(np.arange(len(y)), y, 0.2, seed)
    assert np.abs(np.bincount(y, validation_mask) - 0.2 * np.array(sizes)).max() < 1
    folds = split.assign_folds(np.arange(len(y)), make_label_matrix(y), 5, np.random.default_rng(seed))
    assert all(np.ptp(np.bincount(folds[y == label], minlength=5)) <= 1 for label in set(y))


def test_rare_label_is_stratified():
    y = np.stack([np.ones(200, int), np.arange(200) < 10], axis=1)
    assert all(
        y[select_validation_rows(np.arange(200), y, seed=seed)].sum(axis=0).tolist() == [20, 1]
        for seed in range(5)
    )


def test_seed_determines_the_split():
    first, same, other = (
        select_validation_rows(range(100), np.arange(100) % 2, seed=seed).tolist() for seed in (0, 0, 1)
    )
    assert first == same != other


def test_degenerate_inputs_give_no_validation_rows():
    assert not select_validation_rows([0, 1], [0, 1]).any()
    assert not select_validation_rows([0] * 10, [0, 1] * 5).any()
    assert not select_validation_rows(range(10), [0, 1] * 5, fraction=0).any()


@pytest.mark.parametrize("sizes", [(950, 50), (300, 300, 400), (700, 150, 150)])
def test_large_groups_hold_out_at_most_half(sizes):
    group_ids = np.arange(len(sizes)).repeat(sizes)
    for seed in range(20):
        assert 0 < select_validation_rows(group_ids, np.arange(1000) % 2, seed=seed).sum() <= 500


@pytest.mark.parametrize(
    ("groups", "expected"),
    [((2, 2), [30, 30]), ((6, 4), [30, 30]), ((3, 3, 1), [30, 30, 0]), ((9, 1), [0, 0])],
)
def test_single_class_groups_never_give_a_single_class_validation_set(groups, expected):
    group_ids, y = np.arange(sum(groups)).repeat(30), np.arange(len(groups)).repeat(groups).repeat(30)
    for seed in range(20):
        assert np.bincount(y, select_validation_rows(group_ids, y, seed=seed)).tolist() == expected


def test_validation_size_is_bounded(monkeypatch):
    monkeypatch.setattr(split, "MAX_VALIDATION_SIZE", 10)
    assert select_validation_rows(range(1000), np.arange(1000) % 2).sum() == 10


def test_duplicates_and_groups_merge_transitively():
    texts = np.array([0, 1, 0, 2, 3])
    assert split.merge_groups(texts, np.array([0, 1, 1, 2, 0])).tolist() == [0, 0, 0, 1, 0]


@pytest.mark.parametrize("groups", [3, "author"])
def test_scalar_groups_raise(groups):
    with pytest.raises(InputError, match="one value for each text"):
        split.factorize_groups(groups)
