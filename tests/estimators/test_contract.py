"""The contract of every estimator: the classifiers, the regressor and the span classifier."""

import copy
import pickle
import random
from functools import partial

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score
from sklearn.utils import estimator_checks
from torch_geometric.loader import DataLoader

from pyg_textgnn import InputError, TextGNNSpanClassifier
from pyg_textgnn.estimators import TextEstimator, base, fitting
from pyg_textgnn.utils import batching
from tests.estimators import tasks
from tests.estimators.tasks import CONVERGENT_SETTINGS, EDGE_CASE_TEXTS, have_equal_weights, save_and_load

# The other checks feed arrays of numbers.
CHECKS = [
    "check_estimator_cloneable",
    "check_estimator_repr",
    "check_estimator_tags_renamed",
    "check_valid_tag_types",
    "check_mixin_order",
    "check_no_attributes_set_in_init",
    "check_do_not_raise_errors_in_init_or_set_params",
    "check_parameters_default_constructible",
    "check_get_params_invariance",
    "check_set_params",
    "check_estimators_unfitted",
]


class Case:
    """An estimator factory with data for its task."""

    def __init__(self, make_estimator, make_data):
        self.make_estimator = make_estimator
        self.make_data = make_data
        self.data = make_data()
        self.new_data = make_data(30, seed=1)
        self.test_texts = self.new_data[0][:6] + EDGE_CASE_TEXTS

    def fit(self, **settings):
        return self.make_estimator(**settings).fit(*self.data)

    def compute_outputs(self, model):
        return model.mix(model.part_scores(self.test_texts))

    def assert_equal_outputs(self, first, second, atol=0):
        assert_allclose(self.compute_outputs(first), self.compute_outputs(second), rtol=0, atol=atol)


CASES = {name: Case(factory, tasks.make_task) for name, factory in tasks.CLASSIFIER_FACTORIES.items()} | {
    "regressor": Case(tasks.make_regressor, tasks.make_regression_task),
    "spans": Case(partial(TextGNNSpanClassifier, **tasks.SMALL_SETTINGS), tasks.make_span_task),
}
for_each_task = pytest.mark.parametrize("case", ["default", "regressor", "spans"], indirect=True)


@pytest.fixture(scope="module", params=CASES)
def case(request):
    return CASES[request.param]


@pytest.fixture(scope="module")
def fitted(case):
    """A fitted estimator that the tests share, so they must not modify it."""
    return case.make_estimator(**CONVERGENT_SETTINGS).fit(*case.make_data(60))


@pytest.mark.parametrize("check", [name for name in CHECKS if hasattr(estimator_checks, name)])
def test_estimator_checks(case, check):
    estimator = case.make_estimator()
    getattr(estimator_checks, check)(type(estimator).__name__, estimator)


def test_texts_and_labels_are_not_routed_as_metadata(case):
    routing = case.make_estimator().get_metadata_routing()
    for method in ("fit", "score", "predict", "predict_proba", "decision_function"):
        assert not {"texts", "labels"} & getattr(routing, method).requests.keys()


def test_fit_learns_a_separable_task(case, fitted):
    assert fitted.task in ("classification", "regression", "spans")
    assert fitted.score(X=case.new_data[0], y=case.new_data[1]) >= 0.85
    assert fitted.validation_scores_["graph"] >= 0.8
    assert fitted.validation_scores_.keys() == {"whole", *fitted.part_scores([])}


def test_every_text_gets_a_finite_prediction(case, fitted):
    assert len(fitted.predict([])) == 0
    assert len(fitted.predict(iter(case.test_texts))) == len(case.test_texts)
    outputs = case.compute_outputs(fitted)
    assert np.isfinite(outputs).all()
    assert len(fitted.embed(case.test_texts)) == len(outputs)


def test_predictions_are_independent_of_batching(case, fitted, monkeypatch):
    together = case.compute_outputs(fitted)
    separate = [fitted.mix(fitted.part_scores([text])) for text in case.test_texts]
    assert_allclose(np.concatenate(separate), together, atol=1e-5, rtol=1e-5)
    monkeypatch.setattr(base, "PREDICTION_CHUNK_SIZE", 500)
    monkeypatch.setattr(batching, "get_node_budget", lambda device: 20)
    assert_allclose(case.compute_outputs(fitted), together, atol=1e-5, rtol=1e-5)


def test_explain_and_trace_accept_every_text(case, fitted):
    explanations = fitted.explain(case.test_texts)
    assert len(explanations) == len(case.test_texts)
    assert explanations.to_html().count("<article") == len(case.test_texts)
    assert "graph scores" in fitted.trace(case.test_texts[:1])


def test_random_state_determines_the_weights(case):
    first, second, other = (case.fit(random_state=seed) for seed in (3, np.int64(3), None))
    assert have_equal_weights(first, second)
    case.assert_equal_outputs(first, second)
    assert not have_equal_weights(first, other)
    assert have_equal_weights(other, case.fit(random_state=other.settings_["random_state"]))


def test_cross_validation_matches_fit_and_score(case):
    texts, labels = case.data
    expected = case.make_estimator().fit(texts[:12], labels[:12]).score(texts[12:], labels[12:])
    halves = [(np.arange(12), np.arange(12, 24))]
    assert cross_val_score(case.make_estimator(), texts, labels, cv=halves, error_score="raise") == [expected]


def test_clone_has_the_parameters_and_is_unfitted(fitted, tmp_path):
    unfitted = clone(fitted)
    assert unfitted.get_params() == fitted.get_params()
    for method in (unfitted.predict, unfitted.part_scores, unfitted.embed, unfitted.explain):
        with pytest.raises(NotFittedError):
            method(["a"])
    with pytest.raises(NotFittedError):
        unfitted.save(tmp_path)


def test_loaded_pickled_and_copied_models_predict_identically(case, fitted, tmp_path):
    loaded = save_and_load(fitted, tmp_path)
    copies = [pickle.loads(pickle.dumps(model)) for model in (fitted, loaded)]
    for model in (loaded, TextEstimator.load(tmp_path, device="cpu"), copy.deepcopy(fitted), *copies):
        assert type(model) is type(fitted)
        assert model.get_params() == fitted.get_params()
        assert (model.history_, model.validation_scores_) == (fitted.history_, fitted.validation_scores_)
        case.assert_equal_outputs(model, fitted)


def test_load_of_another_class_names_the_saved_class(fitted, tmp_path):
    fitted.save(tmp_path)
    for other in {type(case.make_estimator()) for case in CASES.values()} - {type(fitted)}:
        with pytest.raises(InputError, match=rf"{type(fitted).__name__}\.load"):
            other.load(tmp_path)


def get_global_state():
    return (
        torch.get_rng_state().tolist(),
        pickle.dumps(np.random.get_state()),
        random.getstate(),
        torch.get_num_threads(),
        torch.are_deterministic_algorithms_enabled(),
        torch.is_grad_enabled(),
        torch.get_float32_matmul_precision(),
    )


def test_fit_and_predict_preserve_global_state(case, tmp_path):
    before, during = get_global_state(), []

    def record_deterministic_mode(module, *_):
        if module.training:
            during.append(torch.are_deterministic_algorithms_enabled())

    with torch.nn.modules.module.register_module_forward_hook(record_deterministic_mode):
        model = case.fit(deterministic=True)
    save_and_load(model, tmp_path).predict(case.test_texts)
    assert set(during) == {True}
    assert get_global_state() == before


def test_fit_works_in_inference_mode(case):
    with torch.inference_mode():
        model = case.fit()
    assert have_equal_weights(model, case.fit())


def test_failed_fit_preserves_the_previous_model(case, fitted):
    model, before = copy.deepcopy(fitted), get_global_state()
    with pytest.raises(InputError, match=r"finite.*lower lr"):
        model.set_params(lr=1e30, deterministic=True).fit(*case.data)
    assert get_global_state() == before
    case.assert_equal_outputs(model, fitted)


def test_different_counts_of_texts_and_labels_raise(case, fitted):
    texts, labels = case.data
    for method in (case.make_estimator().fit, fitted.evaluate, fitted.score):
        with pytest.raises(InputError, match="24 texts but 23"):
            method(texts, labels[:-1])


def test_interrupted_fit_resumes_to_the_same_model(case, tmp_path):
    def interrupt(entry):
        raise KeyboardInterrupt

    options, entries = {"checkpoint": tmp_path / "run.ckpt", "resume": True}, []
    with pytest.raises(KeyboardInterrupt):
        case.make_estimator(epochs=2).fit(*case.data, on_epoch=interrupt, **options)
    with pytest.raises(InputError, match="data changed"):
        case.make_estimator(epochs=2).fit(case.data[0], case.data[1][::-1], **options)
    resumed = case.make_estimator(epochs=2).fit(*case.data, on_epoch=entries.append, **options)
    assert entries == resumed.history_[1:]
    assert entries[0].keys() == {"epoch", "loss", "seconds", "tokens_per_second", "val_loss", "val_score"}
    case.assert_equal_outputs(resumed, case.fit(epochs=2))


def test_validation_data_is_not_trained_on(case):
    first, second = (case.make_estimator().fit(*case.data, case.make_data(9, seed)) for seed in (1, 2))
    assert have_equal_weights(first, second)  # Word statistics and embeddings are among them.
    for name, scores in first.part_scores(case.test_texts).items():
        assert_array_equal(scores, second.part_scores(case.test_texts)[name])
    assert first.validation_scores_["whole"] == pytest.approx(first.score(*case.make_data(9, 1)), abs=1e-5)


def test_weights_are_scale_invariant_and_zero_excludes_a_text(case):
    (texts, labels), (extra_texts, extra_labels) = case.data, case.make_data(2, seed=5)
    weights = [5] * 24 + [0] * 2
    weighted = case.make_estimator().fit(texts + extra_texts, labels + extra_labels, sample_weight=weights)
    baseline = case.fit()
    assert have_equal_weights(weighted, baseline)
    case.assert_equal_outputs(weighted, baseline, atol=1e-5)


def test_groups_stay_on_one_side_of_the_split(case, monkeypatch):
    def record_data(model, data, params):
        datasets.append(data)
        resolve_schedule(model, data, params)

    datasets, resolve_schedule = [], fitting.resolve_schedule
    monkeypatch.setattr(fitting, "resolve_schedule", record_data)
    groups = np.arange(60) // 5
    case.make_estimator(validation_fraction=0.3).fit(*case.make_data(60), groups=groups)
    (data,) = datasets
    row_groups = groups.repeat(len(data.y) // 60)
    assert len(data.validation) > 0
    assert not set(row_groups[data.train]) & set(row_groups[data.validation])


def test_cache_is_reused_and_invalidated(case, tmp_path):
    baseline = case.fit()
    assert have_equal_weights(case.fit(cache=tmp_path), baseline)
    files = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    assert have_equal_weights(case.fit(cache=tmp_path), baseline)
    assert files and files == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    assert not have_equal_weights(case.make_estimator(cache=tmp_path).fit(*case.make_data(seed=1)), baseline)


def test_temporary_files_of_a_large_corpus_are_removed(case, tmp_path, monkeypatch):
    baseline = case.fit()
    monkeypatch.setenv("PYG_TEXTGNN_CACHE", str(tmp_path))
    monkeypatch.setattr(fitting, "MIN_CACHED_CHARACTERS", 10)
    mapped = case.make_estimator().fit(*case.data, on_epoch=lambda _: next(tmp_path.glob("fit-*/tokens-*")))
    case.assert_equal_outputs(mapped, baseline)
    assert list(tmp_path.iterdir()) == []


@for_each_task
@pytest.mark.parametrize("source", ["vectors", "frozen encoder", "fine-tuned encoder"])
def test_pretrained_features_are_saved_with_the_model(case, source, tiny_bert, tmp_path):
    vectors = tmp_path / "vectors.txt"
    vectors.write_text("soup 1 0 0\ngoal 0 1 0\nchip 0 0 1\nthe 1 1 1\n")
    encoder_settings = {"encoder": tiny_bert, "freeze_embeddings": source == "frozen encoder"}
    settings = {"vectors": vectors} if source == "vectors" else encoder_settings
    models = case.fit(**settings), case.make_estimator(**settings).build(*case.data).to_estimator()
    vectors.unlink()
    for model in models:
        case.assert_equal_outputs(save_and_load(model, tmp_path / "model"), model, atol=1e-2)


@for_each_task
def test_custom_training_loop_ends_in_an_estimator(case, tmp_path):
    parts = case.make_estimator(hidden_channels=32).build(*case.make_data(60))
    optimizer = torch.optim.AdamW(parts.network.parameters(), 0.02)

    def train_epoch():
        for batch in DataLoader(parts.dataset, batch_size=10):
            optimizer.zero_grad()
            parts.target.compute_losses(parts.network(batch), batch.y).mean().backward()
            optimizer.step()

    torch.manual_seed(0)
    for _ in range(6):
        train_epoch()
    uncalibrated, model = parts.to_estimator(), parts.to_estimator(case.make_data(12, seed=2))
    assert type(model) is type(case.make_estimator())
    assert have_equal_weights(model, uncalibrated)
    assert (uncalibrated.validation_scores_.keys(), model.validation_scores_.keys()) == (
        set(),
        {"graph", "whole"},
    )
    assert model.score(*case.new_data) >= 0.85
    assert len(model.explain(case.test_texts[:2])) == 2
    loaded = save_and_load(model, tmp_path)
    train_epoch()  # The components still train, and the estimator has its own weights.
    assert not have_equal_weights(parts.to_estimator(), model)
    case.assert_equal_outputs(model, loaded)


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_cuda(case, precision, tmp_path):
    before = torch.cuda.get_rng_state()
    settings = {**CONVERGENT_SETTINGS, "device": "cuda", "precision": precision, "deterministic": True}
    model, again = (case.make_estimator(**settings).fit(*case.make_data(60)) for _ in range(2))
    assert model.network_.classify.weight.is_cuda
    assert torch.equal(torch.cuda.get_rng_state(), before)
    assert have_equal_weights(model, again)
    assert model.score(*case.new_data) >= 0.85
    on_cpu = save_and_load(model, tmp_path).set_params(precision="fp32")
    expected = case.compute_outputs(model.set_params(precision="fp32"))
    assert_allclose(case.compute_outputs(on_cpu), expected, atol=2e-3, rtol=2e-3)  # cuDNN's GRU uses TF32.
