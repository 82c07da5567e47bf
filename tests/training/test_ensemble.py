from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from benchmarks.ensemble_grid import MAX_DEFICIT, TASKS, measure_accuracies
from pyg_textgnn import TextGNNClassifier
from pyg_textgnn.training import ensemble


@pytest.mark.slow
@pytest.mark.parametrize("class_size", [1, 2])
def test_ensemble_of_tiny_classes_matches_best_component_and_is_calibrated(class_size):
    rng = np.random.default_rng(0)
    words = np.array(list(map("".join, rng.choice(list("abcdefghijklmnop"), (2000, 6)))))
    topics = rng.choice(words, (180, 8))

    def generate_texts(y):
        return [" ".join([*rng.choice(topics[label], 6), *rng.choice(words, 10)]) for label in y]

    y = np.arange(180).repeat(class_size)
    classifier = TextGNNClassifier(epochs=2, keep_labels=True).fit(generate_texts(y), y)
    texts = generate_texts(y)
    best_accuracy = max(
        (scores.argmax(axis=1) == y).mean() for scores in classifier.part_scores(texts).values()
    )
    probabilities = classifier.predict_proba(texts)
    accuracy = (probabilities.argmax(axis=1) == y).mean()
    assert accuracy >= best_accuracy - 0.02 > 0.7
    assert probabilities.max(axis=1).mean() == pytest.approx(accuracy, abs=0.2)


@pytest.mark.parametrize("task", ["field", "order", "suffix"])
def test_ensemble_matches_its_only_informative_component(task):
    *components, ensemble_accuracy = measure_accuracies(TASKS[task], size=100, seed=0, test_size=500)
    assert min(components) < 0.7 and max(components) > 0.9
    assert ensemble_accuracy >= max(components) - MAX_DEFICIT


def test_linear_model_fits_in_a_thread_without_torch(monkeypatch):
    class RejectTorchCalls(TorchFunctionMode):
        def __torch_function__(self, function, *args, **kwargs):
            raise AssertionError(f"unexpected call of {function}")

    def fit_without_torch(data):
        with RejectTorchCalls():
            return ensemble.fit_linear_part(data)

    captured = []
    select_folds = ensemble._select_calibration_folds
    monkeypatch.setattr(
        ensemble, "_select_calibration_folds", lambda data: captured.append(data) or select_folds(data)
    )
    classifier = TextGNNClassifier(epochs=1).fit(*TASKS["topic"].generate_dataset(40, "train"))
    rng_state, num_threads = torch.get_rng_state(), torch.get_num_threads()
    with ThreadPoolExecutor() as executor:
        result = executor.submit(fit_without_torch, captured[0]).result()
    assert np.array_equal(result.model.weights, classifier.model_.lexical.weights)
    assert torch.equal(torch.get_rng_state(), rng_state) and torch.get_num_threads() == num_threads
