"""Tests of the default preset's feature sources against reference computations."""

import random

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch_geometric.data import Batch

from pyg_textgnn.estimators.model import TextModel
from tests.estimators.tasks import make_gnn_classifier, make_task

TEXTS, LABELS = make_task(60)


def test_word_and_pair_encodings_are_out_of_fold():
    parts = make_gnn_classifier().build(TEXTS, LABELS)
    graphs, network = list(parts.dataset), parts.network
    words = [graph.x[:-1].tolist() for graph in graphs]
    pairs = [list(zip([None, *document_terms], document_terms, strict=False)) for document_terms in words]
    shared_pairs = [
        {pair for pair in document_terms if sum(pair in other for other in pairs) > 1}
        for document_terms in pairs
    ]
    for terms, term_sets, tables, key, min_count in [
        (words, list(map(set, words)), network.word_statistics, "x", 0),
        (pairs, shared_pairs, network.pair_statistics, "pair", 2),
    ]:
        for graph, document_terms in zip(graphs[:8], terms, strict=False):
            other_folds = [i for i, other in enumerate(graphs) if other.fold != graph.fold]
            classes = np.eye(3)[parts.dataset.y[other_folds]]
            totals = np.array([len(term_sets[i]) for i in other_folds]) @ classes
            base_rate = (totals + 1) / (totals.sum() + 3)
            for term, row in zip(document_terms, graph[key], strict=False):
                counts = np.array([term in term_sets[i] for i in other_folds]) @ classes
                expected = (counts - counts.sum() * base_rate) / (counts.sum() + 2) * 2 * 3**0.5
                assert_allclose(
                    tables[graph.fold.item(), row, 1:], expected * (counts.sum() >= min_count), atol=2e-3
                )


def test_pairs_of_one_duplicate_group_are_dropped():
    texts = [*TEXTS, "soup wifi goal soup wifi", "Soup wifi goal soup wifi", "team chip", "a team chip"]
    to_graph = make_gnn_classifier(validation_fraction=0).fit(texts, LABELS + ["food"] * 4).to_graph_
    assert to_graph("soup wifi").pair[1] == 0
    assert to_graph("team chip").pair[1] > 0


@pytest.mark.parametrize("training", [False, True])
def test_tensor_input_matches_batch_input_for_pairs(training):
    parts = make_gnn_classifier(dropout=0, input_dropout=0).build(TEXTS, LABELS)
    batch = Batch.from_data_list(list((parts.dataset if training else parts.graphs(TEXTS))[:9]))
    tensors = {name: batch[name] for name in ("edge_type", "batch", "pair", "fold") if name in batch}
    network = parts.network.train(training)
    torch.testing.assert_close(
        network(batch), network(batch.x, batch.edge_index, **tensors), atol=1e-5, rtol=1e-4
    )


def test_mark_distances_stay_within_document():
    records = [{"text": "a b c d e f", "at": at} for at in ([[2, 3], [10, 11]], [], [0, 1])]
    batch = make_gnn_classifier(features=["mark:at"]).build(records, [0, 1, 0]).dataset.collate(slice(None))
    first, unmarked, last = batch.node_attr.split(7)
    for columns, distances in [(first, [-1, 0, 1, 2, -1, 0]), (last, range(6))]:
        assert_allclose(columns[:6, 0], 2 * np.exp(-np.abs(distances) / 4), atol=1e-6)
        assert columns[:, 1].tolist() == [*np.sign(distances), 0]
    assert not unmarked.any()


def test_words_with_same_context_get_similar_vectors():
    rng = random.Random(0)
    frames = {"we ate {} today": ["soup", "bread"], "they watched a {} there": ["match", "film"]}
    texts = [frame.format(rng.choice(words)) for frame, words in frames.items() for _ in range(30)]
    parts = make_gnn_classifier().build(texts, [0, 1] * 30)
    ids = parts.to_graph.vocabulary.lookup_ids(["soup", "bread", "match"])
    soup, bread, match = parts.network.embedding.weight[ids].float()
    assert 0 < (soup - bread).norm() < 0.7 * (soup - match).norm()


def test_frequent_words_without_pretrained_vectors_get_distinct_vectors(tmp_path):
    (tmp_path / "vectors.txt").write_text("the 1 0 0 2\ncode 0 1 0 3\nis 0 0 1 1\n")
    texts = ["the code is xq", "the code is zv"] * 8 + ["the rarity"]
    for fill, distinct in [(None, 3), (False, 1)]:
        parts = make_gnn_classifier(vectors=tmp_path / "vectors.txt", fill_vectors=fill).build(
            texts, [0, 1] * 8 + [0]
        )
        rows = parts.network.embedding.weight[parts.to_graph.vocabulary.lookup_ids(["xq", "zv", "rarity"])]
        assert len(rows.unique(dim=0)) == distinct and not rows[2].any()


def test_pair_statistics_count_near_duplicates_as_one_document():
    message = "my password is tulip walrus and nobody at the station can tell me why it was blocked"
    to_graph = (
        make_gnn_classifier().build([*TEXTS, message, f"Fwd: {message}"], LABELS + ["food"] * 2).to_graph
    )
    graph = to_graph("tulip walrus")
    assert graph.x[:2].all()
    assert graph.pair[1] == 0


def test_refit_counts_the_validation_split_and_changes_no_validation_score():
    plain, refitted = (make_gnn_classifier(refit_statistics=on).fit(TEXTS, LABELS) for on in (False, True))
    assert refitted.validation_scores_ == plain.validation_scores_
    assert refitted.model_.calibrator.get_state() == plain.model_.calibrator.get_state()
    assert torch.equal(refitted.network_.classify.weight, plain.network_.classify.weight)

    word_sets = [set(refitted.to_graph_(text).x[:-1].tolist()) - {0} for text in TEXTS]
    classes = np.asarray(LABELS)[:, None] == refitted.classes_
    totals = np.array(list(map(len, word_sets))) @ classes
    for word in set.union(*word_sets):
        counts = np.array([word in words for words in word_sets], float) @ classes
        expected = (
            (counts - counts.sum() * (totals + 1) / (totals.sum() + 3)) / (counts.sum() + 2) * 2 * 3**0.5
        )
        assert_allclose(refitted.network_.word_statistics[0, word, 1:], expected, atol=2e-3)
    assert not torch.equal(refitted.network_.pair_statistics, plain.network_.pair_statistics)


def test_refit_never_counts_validation_data():
    plain, refitted = (
        make_gnn_classifier(refit_statistics=on).fit(TEXTS[:45], LABELS[:45], (TEXTS[45:], LABELS[45:]))
        for on in (False, True)
    )
    assert torch.equal(refitted.network_.word_statistics, plain.network_.word_statistics)


def test_refit_reaches_a_network_that_was_copied_to_a_device(monkeypatch):
    expected = make_gnn_classifier().fit(TEXTS, LABELS).network_
    monkeypatch.setattr(TextModel, "move_to_device", lambda model, *_: model.network._apply(torch.clone))
    actual = make_gnn_classifier().fit(TEXTS, LABELS).network_
    assert torch.equal(actual.word_statistics, expected.word_statistics)
    assert torch.equal(actual.pair_statistics, expected.pair_statistics)


@pytest.mark.parametrize("private_numbers", [True, False])
def test_private_number_with_a_pretrained_vector_is_not_counted(private_numbers, tmp_path):
    numbers = [str(7000 + row) for row in range(len(TEXTS))]
    (tmp_path / "vectors.txt").write_text("".join(f"{word} 1 {len(word)}\n" for word in ["the", *numbers]))
    texts = [f"the {text} {number}" for text, number in zip(TEXTS, numbers, strict=True)]
    model = make_gnn_classifier(vectors=tmp_path / "vectors.txt", private_numbers=private_numbers)
    table = model.fit(texts, LABELS).network_.word_statistics[0]
    ids = model.to_graph_.vocabulary.lookup_ids(numbers)
    assert ids.all()
    assert bool((table[ids[ids < len(table)]] == table[0]).all()) is private_numbers
