"""Pickles hold the versioned model format."""

import copy
import io
import pickle
from pathlib import Path

import joblib
import pytest
from numpy.testing import assert_array_equal
from sklearn.base import clone
from torch_geometric.transforms import LocalDegreeProfile

from pyg_textgnn import Edges, EdgeType, InputError, NodeFeature, register_node_feature
from tests.estimators.tasks import make_gnn_classifier, make_task, save_and_load

TEXTS, LABELS = make_task()
STORED = Path(__file__).parents[1] / "stored"


def round_trip(estimator):
    return pickle.loads(pickle.dumps(estimator))


def link_first_to_last(document):
    return Edges(0, len(document) - 1)


def get_token_lengths(document):
    return [float(len(token)) for token in document.tokens]


class UnserializableEdges(EdgeType):
    def fit(self, documents):
        self.targets = range(2)  # The model format has no encoding for a range.

    def __call__(self, document):
        return Edges(0, self.targets[1])


def test_pickle_references_only_the_estimator_class(fitted):
    class RecordingUnpickler(pickle.Unpickler):
        def find_class(self, module, name):
            references.add((module, name))
            return super().find_class(module, name)

    references = set()
    RecordingUnpickler(io.BytesIO(pickle.dumps(fitted))).load()
    # Stored pickles contain these paths, so the classes must stay importable from them.
    assert len(references) == 1
    assert references < {
        ("pyg_textgnn.estimators.text_gnn_classifier", "TextGNNClassifier"),
        ("pyg_textgnn.estimators.han_classifier", "HANClassifier"),
    }


def test_pickled_model_of_an_older_format_is_migrated():
    directory = STORED / "v1" / "default"
    expected = make_gnn_classifier.func.load(directory, device="cpu")
    state = expected.__getstate__()
    state["model_"]["files"] = {path.name: path.read_bytes() for path in directory.iterdir()}
    restored = make_gnn_classifier()
    restored.__setstate__(state)
    assert_array_equal(restored.predict_proba(TEXTS), expected.predict_proba(TEXTS))


def test_user_code_and_metadata_are_pickled_with_the_model(tmp_path):
    features = [get_token_lengths, LocalDegreeProfile()]
    model = make_gnn_classifier(
        edges=["sequential", link_first_to_last], features=features, tokenizer=str.split
    )
    model.fit(TEXTS, LABELS).metadata_ = {1: range(3)}
    joblib.dump(model, tmp_path / "model.joblib")
    for restored in (
        round_trip(round_trip(model)),
        joblib.load(tmp_path / "model.joblib"),
        copy.deepcopy(model),
    ):
        assert_array_equal(restored.predict_proba(TEXTS), model.predict_proba(TEXTS))
        assert restored.metadata_ == {1: range(3)}
        assert restored.edges == ["sequential", link_first_to_last]


def test_deepcopy_supports_lambdas():
    model = make_gnn_classifier(
        edges=[lambda document: Edges(0, 1)], tokenizer=lambda text: text.split()
    ).fit(TEXTS, LABELS)
    assert_array_equal(copy.deepcopy(model).predict_proba(TEXTS), model.predict_proba(TEXTS))


def test_model_that_cannot_be_saved_is_still_picklable(tmp_path):
    model = make_gnn_classifier(edges=[UnserializableEdges]).fit(TEXTS, LABELS)
    with pytest.raises(InputError, match="cannot be saved"):
        model.save(tmp_path)
    assert_array_equal(round_trip(model).predict_proba(TEXTS), model.predict_proba(TEXTS))


def test_pickle_of_version_0_2_raises_with_the_upgrade_step():
    # The opcodes with which such a pickle starts: the estimator, and then the class of its `model_`.
    content = (
        b"cpyg_textgnn.estimators.text_gnn_classifier\nTextGNNClassifier\n)\x81"
        b"}Vmodel_\ncpyg_textgnn.estimators.model\nModel\n)\x81sb."
    )
    with pytest.raises(InputError, match=r"0\.2\.0.*save\(directory\).*load\(directory\)"):
        pickle.loads(content)


def test_loaded_and_unpickled_models_with_custom_features_can_be_refitted(tmp_path):
    records = [{"text": text, "year": index, "month": index % 12} for index, text in enumerate(TEXTS)]
    model = make_gnn_classifier(features=["field:year", "field:month", get_token_lengths]).fit(
        records, LABELS
    )
    model.save(tmp_path)
    loaded = type(model).load(tmp_path, device="cpu", features=[get_token_lengths])
    for restored in (loaded, round_trip(loaded), clone(loaded).fit(records, LABELS)):
        assert_array_equal(restored.predict_proba(records), model.predict_proba(records))


class PrefixFeature(NodeFeature):
    name = "test_prefix"

    def __init__(self, length=1):
        self.length = int(length)

    def __call__(self, document):
        return [token[: self.length] for token in document.tokens]


def test_loaded_model_with_two_uses_of_a_feature_class_can_be_refitted(tmp_path, monkeypatch):
    register_node_feature(PrefixFeature)
    model = make_gnn_classifier(features=["test_prefix:1", "test_prefix:2", get_token_lengths]).fit(
        TEXTS, LABELS
    )
    loaded = save_and_load(model, tmp_path, features=[get_token_lengths])
    for restored in (loaded, round_trip(loaded), round_trip(model)):
        assert_array_equal(
            clone(restored).fit(TEXTS, LABELS).predict_proba(TEXTS), model.predict_proba(TEXTS)
        )
