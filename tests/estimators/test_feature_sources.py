import pickle
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pyg_textgnn import InputError, TextGNNClassifier
from pyg_textgnn.features import word_vectors
from pyg_textgnn.pretrained.encoder import Encoder
from tests.estimators.tasks import (
    CLASSIFIER_FACTORIES,
    CONVERGENT_SETTINGS,
    EDGE_CASE_TEXTS,
    FILLER,
    TOPICS,
    have_equal_weights,
    make_gnn_classifier,
    make_task,
    save_and_load,
)

TEXTS, LABELS = make_task()
HUB_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture
def vector_file(tmp_path):
    """A vector file in which `broth`, absent from the training texts, has the vector of `soup`."""
    rng, words = np.random.default_rng(0), FILLER + [word for topic in TOPICS.values() for word in topic]
    table = {word: rng.normal(size=6).round(2) for word in words}
    table["broth"] = table["soup"]
    path = tmp_path / "vectors.txt"
    path.write_text("".join(f"{word} {' '.join(map(str, row))}\n" for word, row in table.items()))
    return path


@pytest.mark.parametrize(("kind", "options"), [("default", {"word_statistics": False}), ("han", {})])
def test_unseen_word_uses_its_pretrained_vector(kind, options, vector_file, tmp_path):
    CLASSIFIER_FACTORIES[kind](vectors=vector_file, **options).fit(TEXTS, LABELS).save(tmp_path / "model")
    vector_file.unlink()
    soup, broth, unknown = (
        CLASSIFIER_FACTORIES[kind].func.load(tmp_path / "model").embed(["soup", "broth", "zzz"])
    )
    assert_allclose(broth, soup, atol=1e-6)
    assert np.abs(broth - unknown).max() > 1e-3


def test_trainable_embeddings_are_initialized_from_the_file(vector_file):
    model = CLASSIFIER_FACTORIES["passage"](vectors=vector_file, lr=1e-9).fit(TEXTS, LABELS)
    (row,) = model.to_graph_.vocabulary.lookup_ids(["the"])
    expected = np.array(vector_file.read_text().split()[1:7], float)
    assert_allclose(model.network_.embedding.weight[row].detach(), expected, atol=1e-3)


def test_vectors_without_vocabulary_overlap_raise(make_classifier, vector_file):
    with pytest.raises(InputError, match="check its language"):
        make_classifier(vectors=vector_file).fit(["un un", "deux deux"], [0, 1])


def test_resume_rejects_changed_vectors(vector_file, tmp_path):
    options = {"checkpoint": tmp_path / "checkpoint", "resume": True}
    make_gnn_classifier(vectors=vector_file).fit(TEXTS, LABELS, **options)
    vector_file.write_text(vector_file.read_text().replace("soup", "stew"))
    for vectors in (vector_file, None):
        with pytest.raises(InputError, match="the vectors changed"):
            make_gnn_classifier(vectors=vectors).fit(TEXTS, LABELS, **options)


def test_resume_tolerates_rounding_in_estimated_vectors(vector_file, tmp_path, monkeypatch):
    options = {"checkpoint": tmp_path / "checkpoint", "resume": True}
    vector_file.write_text(vector_file.read_text().replace("soup", "stew"))
    first = make_gnn_classifier(vectors=vector_file).fit(TEXTS, LABELS, **options)
    exact = word_vectors._regress_vectors
    monkeypatch.setattr(word_vectors, "_regress_vectors", lambda *arguments: 1.002 * exact(*arguments))
    second = make_gnn_classifier(vectors=vector_file).fit(TEXTS, LABELS, **options)
    assert second.history_ == first.history_


@pytest.mark.slow
@pytest.mark.hub
def test_hugging_face_embedding_table(tmp_path):
    model = save_and_load(
        make_gnn_classifier(**CONVERGENT_SETTINGS, vectors=HUB_MODEL, word_statistics=False).fit(
            *make_task(60)
        ),
        tmp_path,
    )
    assert model.predict(["pasta butter rice", "software computer internet"]).tolist() == ["food", "tech"]
    assert not list(tmp_path.glob("encoder*"))


@pytest.mark.slow
@pytest.mark.hub
def test_frozen_encoder_is_cached_and_saved(tmp_path, monkeypatch):
    source, directory = tmp_path / "source", tmp_path / "model"
    Encoder(HUB_MODEL).save(source)
    model = make_gnn_classifier(**CONVERGENT_SETTINGS, encoder=source, cache=tmp_path / "cache").fit(
        TEXTS, LABELS
    )
    test_texts = ["The soup bread. Was cheese.", "The chip code. Was wifi.", *EDGE_CASE_TEXTS]
    expected = model.predict_proba(test_texts)
    assert model.decide(expected)[:2].tolist() == ["food", "tech"]
    assert_allclose(model.predict_proba(test_texts[:1]), expected[:1], atol=1e-5)
    first, second = model.embed(["the a " * 270 + ending * 20 for ending in ("soup ", "chip ")])
    assert np.abs(first - second).max() > 1e-2  # They differ only after 540 tokens.

    with monkeypatch.context() as patch:
        patch.delattr(Encoder, "_fill")  # The states must now come from the cache.
        assert have_equal_weights(make_gnn_classifier(**model.get_params()).fit(TEXTS, LABELS), model)

    model.save(directory)
    shutil.rmtree(source)
    shutil.rmtree(tmp_path / "cache")
    loaded = save_and_load(TextGNNClassifier.load(directory, device="cpu"), directory)
    assert {path.suffix for path in directory.rglob("*") if path.is_file()} == {".json", ".safetensors"}
    assert len(list(directory.glob("encoder*"))) == 1
    assert_array_equal(pickle.loads(pickle.dumps(loaded)).predict_proba(test_texts), expected)
